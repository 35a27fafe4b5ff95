"""HDF5. To save, the library lays out a draft, and tasks fill it by position without the library."""

from __future__ import annotations

import fcntl
import itertools
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import h5py

from ndfold.errors import FormatError
from ndfold.expr.dtypes import DType
from ndfold.storage.blobs import Blob, LocalFile
from ndfold.storage.formats import Asked, dispatch
from ndfold.storage.formats.hdf5_library import opened
from ndfold.storage.formats.hdf5_members import members as members
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored, Wanted
from ndfold.storage.publish import already_exists, existing, published, sized
from ndfold.storage.strided import Strided

SIGNATURE = b"\x89HDF\r\n\x1a\n"
UNNAMED = "data"


@contextmanager
def create(
    location: Location, arrays: Mapping[str | None, Wanted], overwrite: bool
) -> Iterator[dict[str | None, Stored]]:
    label = location.label
    for wanted in arrays.values():
        _check_dtype(wanted.dtype, label)
    old = existing(location)
    _check_closed(location)
    kept = old if old is not None and old.size else None
    if old is not None and kept is None and not overwrite:
        raise already_exists(label)
    try:
        paths = _paths(arrays, kept, location)
        replaced = _replaced(kept, list(paths.values()), overwrite) if kept else []
    except FormatError as error:
        raise FormatError(f"{error} Its members cannot be kept: remove it, or save elsewhere.") from None

    with published(location, old is not None, based_on=old) as draft:
        # The library extends a file without asking whether the disk has room.
        added = sum(math.prod(wanted.shape) * wanted.dtype.itemsize for wanted in arrays.values())
        sized(draft, (kept.size if kept else 0) + added, label)
        try:
            start, offsets = _lay_out(draft, kept, replaced, {paths[n]: arrays[n] for n in arrays})
        except OSError as error:
            raise (OSError(error.errno, os.strerror(error.errno), label) if error.errno else error) from None
        # The signature goes last, so the draft that a killed process leaves does not open.
        _put(draft, start, bytes(len(SIGNATURE)))
        blob = LocalFile.for_writing(draft, label)
        yield {
            name: Strided.dense(blob, offset, wanted.shape, wanted.dtype, f"{label}[{paths[name]!r}]")
            for (name, wanted), offset in zip(arrays.items(), offsets, strict=True)
        }
        _put(draft, start, SIGNATURE)
        _check_closed(location)


def _check_closed(location: Location) -> None:
    """HDF5 locks a file while it is open. Publishing would wait for that, perhaps on its own process."""
    if location.is_local:
        try:
            with open(location.path, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError):  # otherwise there is no file, or no lock to wait for
                cause = "The file is open in this program or another. Close it, and save again"
                raise BlockingIOError(error.errno, cause, location.label) from None


def _check_dtype(dtype: DType, label: str) -> None:
    if dtype.type.__module__ != "numpy":  # h5py would store them as opaque bytes
        raise TypeError(
            f"{label}: HDF5 cannot record the dtype {dtype}. Save x.astype('float32'), or use .safetensors."
        )


def _paths(names: Iterable[str | None], kept: Blob | None, location: Location) -> dict[str | None, str]:
    label = location.label
    paths = {name: _only_array(kept, location) if name is None else name.strip("/") for name in names}
    for name, path in paths.items():
        if "\0" in path or {"", ".", ".."} & set(path.split("/")):
            raise ValueError(f"{label}: {name!r} is not a name that HDF5 allows. Use one like 'group/x'.")
    for first, second in itertools.pairwise(sorted(path + "/" for path in paths.values())):
        if second.startswith(first):
            raise ValueError(f"{label}: the names {first[:-1]!r} and {second[:-1]!r} clash.")
    return paths


def _only_array(kept: Blob | None, location: Location) -> str:
    found = members(kept, Asked(location, decode=False)) if kept else {}
    arrays = {name: member for name, member in found.items() if isinstance(member, Stored)}
    return dispatch.chosen(arrays, None, location.label) if arrays else UNNAMED


def _replaced(kept: Blob, paths: list[str], overwrite: bool) -> list[str]:
    """Those that exist, once it is known that nothing else would be lost with them."""
    with opened(kept) as file:
        obstacles = {path: _obstacle(file, path) for path in paths}
        taken = [path for path in paths if not obstacles[path] and path in file]
    for path, obstacle in obstacles.items():
        if obstacle:
            raise ValueError(f"{kept.label}: cannot save as {path!r}, because {obstacle}. Use another name.")
    if taken and not overwrite:
        raise already_exists(f"{kept.label}[{taken[0]!r}]")
    return taken


def _obstacle(file: h5py.File, path: str) -> str | None:
    for part in itertools.accumulate(path.split("/"), "{}/{}".format):
        link = file.get(part, getlink=True)
        if link is None:
            return None
        if not isinstance(link, h5py.HardLink):
            return f"{part!r} is a link"
        if not isinstance(file[part], h5py.Dataset if part == path else h5py.Group):
            return f"{part!r} is a {type(file[part]).__name__.lower()}"
    return "other members use it as a dimension" if "REFERENCE_LIST" in file[path].attrs else None


def _lay_out(
    draft: str, kept: Blob | None, replaced: list[str], arrays: Mapping[str, Wanted]
) -> tuple[int, list[int]]:
    """Where the signature is, and where the values of each array go."""
    if kept is not None:
        with kept.stream() as source, open(draft, "wb") as copy:
            shutil.copyfileobj(source, copy, kept.staging_bytes)
    with open(draft, "r+b" if kept else "w+b") as stream, h5py.File(stream, "r+" if kept else "w") as file:
        for path in replaced:  # all of them first, so that their space is used again
            _remove(file, path)
        return file.userblock_size, [_allocate(file, path, wanted) for path, wanted in arrays.items()]


def _allocate(file: h5py.File, path: str, wanted: Wanted) -> int:
    """By the low-level interface, because the other ignores these properties for a scalar."""
    early, link = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5p.create(h5py.h5p.LINK_CREATE)
    early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    early.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    early.set_obj_track_times(False)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5py.h5t.CSET_ASCII if path.isascii() else h5py.h5t.CSET_UTF8)
    kind, space = h5py.h5t.py_create(wanted.dtype, logical=True), h5py.h5s.create_simple(wanted.shape)
    dataset = h5py.h5d.create(file.id, path.encode(), kind, space, dcpl=early, lcpl=link)
    return int(dataset.get_offset()) if math.prod(wanted.shape) else 0


def _remove(file: h5py.File, path: str) -> None:
    dataset = file[path]
    if "DIMENSION_LIST" in dataset.attrs and h5py.h5o.get_info(dataset.id).rc == 1:  # its last name
        for axis in dataset.dims:
            for scale in axis.values():
                axis.detach_scale(scale)
    del file[path]


def _put(path: str, position: int, data: bytes) -> None:
    with open(path, "r+b") as file:
        file.seek(position)
        file.write(data)
