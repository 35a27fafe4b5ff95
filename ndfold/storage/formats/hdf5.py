"""HDF5. To save, the library lays out a draft, and tasks fill it by position without the library."""

from __future__ import annotations

import itertools
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from ndfold import system
from ndfold.errors import FormatError, Message, Parameter
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import as_slice
from ndfold.storage.blobs import Blob, LocalFile
from ndfold.storage.drafts import write_at
from ndfold.storage.formats import HDF5_SIGNATURE, OpenRequest, SaveOptions, cf, check_recordable, replacing
from ndfold.storage.formats.hdf5_chunks import ChunkedTarget
from ndfold.storage.formats.hdf5_descriptions import (
    LABELS,
    attach_dimensions,
    attributes,
    check_portable,
    set_attributes,
)
from ndfold.storage.formats.hdf5_index import chunk_places
from ndfold.storage.formats.hdf5_library import opened
from ndfold.storage.formats.hdf5_members import groups as groups, members as members
from ndfold.storage.formats.text import STRINGS
from ndfold.storage.location import Location, naming
from ndfold.storage.pieces import slabs
from ndfold.storage.protocol import ArraySpec, Description, Stored
from ndfold.storage.publish import already_exists, existing, published, sized
from ndfold.storage.strided import Strided

UNNAMED = "data"
_TEXT_SLAB = 2**16  # strings that are written at once
_IS_DIMENSION = "other members use it as a dimension"

Attributes = Mapping[str, Any]
Offsets = int | NDArray[np.int64]  # where a dataset's values go, or those of each of its chunks


@contextmanager
def create(
    location: Location, arrays: Mapping[str | None, ArraySpec], options: SaveOptions, is_netcdf: bool = False
) -> Iterator[dict[str | None, Stored]]:
    label = location.label
    for wanted in arrays.values():
        check_recordable(wanted.dtype, label, "HDF5")
        if wanted.origin.given is not None:
            check_portable(wanted.origin.given.attrs, label)
    for attrs in options.groups.values():
        check_portable(attrs, label)
    old = existing(location)
    _check_closed(location)
    kept = old if old is not None and old.size and not options.replace else None
    if old is not None and kept is None and not options.overwrite:
        raise already_exists(label)
    try:
        paths = _paths(arrays, kept, location)
        placed = {paths[name]: wanted for name, wanted in arrays.items()}
        replaced = _replaced(kept, placed, options.overwrite) if kept else {}
    except FormatError as error:
        raise FormatError(f"{error} Its members cannot be kept: remove it, or save elsewhere.") from None

    with published(location, old is not None, based_on=old, dependent=True) as draft:
        # The library extends a file without asking whether the disk has room.
        added = sum(math.prod(wanted.shape) * wanted.dtype.itemsize for wanted in arrays.values())
        sized(draft, (kept.size if kept else 0) + added, label)
        with naming(label):
            start, offsets = _lay_out(draft, kept, replaced, placed, options.groups, is_netcdf)
        # The signature goes last, so the draft that a killed process leaves does not open.
        write_at(draft, start, bytes(len(HDF5_SIGNATURE)))
        blob = LocalFile.for_writing(draft, label)
        yield {
            name: _target(blob, offset, wanted, f"{label}[{paths[name]!r}]").described(
                Description(name, None, replaced.get(paths[name], {}), "cf")
            )
            for (name, wanted), offset in zip(arrays.items(), offsets, strict=True)
            if wanted.text is None
        }
        write_at(draft, start, HDF5_SIGNATURE)
        _check_closed(location)


def _target(blob: Blob, offsets: Offsets, wanted: ArraySpec, label: str) -> Stored:
    if isinstance(offsets, int):
        return Strided.dense(blob, offsets, wanted.shape, wanted.dtype, label)
    return ChunkedTarget(blob, offsets, wanted.shape, wanted.dtype, wanted.chunks, label)


def _check_closed(location: Location) -> None:
    """Refuse a file that HDF5 has open for writing. Publishing would wait for it, perhaps in this process."""
    if location.is_local:
        try:
            with open(location.path, "r+b") as file:
                system.flock(file, shared=True, wait=False)
        except OSError as error:
            if isinstance(error, BlockingIOError):  # otherwise there is no file, or no lock to wait for
                cause = "The file is open for writing, here or in another program. Close it, and save again"
                raise BlockingIOError(error.errno, cause, location.label) from None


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
    found = members(kept, OpenRequest(location)) if kept else {}
    if len(found) > 1:
        problem = f"{location.label} holds {len(found):,} members, such as {min(found)!r} and {max(found)!r}."
        raise ValueError(Message(problem, " Say which array to save, by ", Parameter("name", ""), "."))
    return next((name for name, member in found.items() if isinstance(member, Stored)), UNNAMED)


def _replaced(kept: Blob, arrays: Mapping[str, ArraySpec], overwrite: bool) -> dict[str, Attributes]:
    """The attributes to keep for each array that is replaced. Raises if anything else would be lost."""
    with opened(kept) as file:
        obstacles = {path: _obstacle(file, path) for path in arrays}
        taken = [path for path in arrays if not obstacles[path] and path in file]
        old = {path: (attributes(file[path]), file[path].dtype) for path in taken}
    for path, obstacle in obstacles.items():
        if obstacle == _IS_DIMENSION and not overwrite:
            taken.append(path)
        elif obstacle:
            problem = f"{kept.label}: cannot save as {path!r}, because {obstacle}. Use another name, or pass "
            raise ValueError(Message(problem, Parameter("replace", True), " to replace the whole file."))
    if taken and not overwrite:
        raise already_exists(f"{kept.label}[{taken[0]!r}]")
    return {
        path: replacing.kept(
            f"{kept.label}[{path!r}]", attrs, stored, arrays[path].dtype, arrays[path].origin
        )
        for path, (attrs, stored) in old.items()
    }


def _obstacle(file: h5py.File, path: str) -> str | None:
    for part in itertools.accumulate(path.split("/"), "{}/{}".format):
        link = file.get(part, getlink=True)
        if link is None:
            return None
        if not isinstance(link, h5py.HardLink):
            return f"{part!r} is a link"
        if not isinstance(file[part], h5py.Dataset if part == path else h5py.Group):
            return f"{part!r} is a {type(file[part]).__name__.lower()}"
    return _IS_DIMENSION if "REFERENCE_LIST" in file[path].attrs else None


def _lay_out(
    draft: str,
    kept: Blob | None,
    replaced: Mapping[str, Attributes],
    arrays: Mapping[str, ArraySpec],
    groups: Mapping[str, Attributes],
    is_netcdf: bool,
) -> tuple[int, list[Offsets]]:
    """Where the signature is, and where the values of each array go."""
    if kept is not None:
        with kept.stream() as source, open(draft, "wb") as copy:
            shutil.copyfileobj(source, copy, kept.staging_bytes)
    given = {path: wanted.origin.given for path, wanted in arrays.items() if wanted.origin.given is not None}
    attrs = {path: description.attrs for path, description in given.items()} | dict(replaced)
    # Tracking the order of attributes also makes room for those of more than 64 KiB. Without it,
    # netCDF opens a file only for reading.
    ordered = {"track_order": True} if (groups.get("") or is_netcdf) and not kept else {}
    with (
        open(draft, "r+b" if kept else "w+b") as stream,
        h5py.File(stream, "r+" if kept else "w", **ordered) as file,
    ):
        # All of them go first, so that their space is used again.
        scales = {path: _remove(file, path, arrays[path]) for path in replaced}
        for path in sorted(groups):
            is_new = path and path not in file
            set_attributes(
                file.create_group(path, track_order=True) if is_new else file[path or "/"], groups[path]
            )
        offsets = [
            _allocate(file, path, wanted, bool(attrs.get(path)), is_netcdf) for path, wanted in arrays.items()
        ]
        for path in arrays:
            fits = len(attrs.get(path, {}).get(LABELS, ())) == len(arrays[path].shape)
            set_attributes(file[path], {k: v for k, v in attrs.get(path, {}).items() if k != LABELS or fits})
        named = {
            path: description.dimensions for path, description in given.items() if description.dimensions
        }
        attach_dimensions(file, named)
        for path in scales.keys() - named.keys():
            for axis, scale in scales[path]:
                file[path].dims[axis].attach_scale(scale)
        return file.userblock_size, offsets


def _allocate(
    file: h5py.File, path: str, wanted: ArraySpec, has_attributes: bool, is_netcdf: bool
) -> Offsets:
    """Make a dataset and give its offset. h5py's high-level interface ignores these options for a scalar."""
    early, link = h5py.h5p.create(h5py.h5p.DATASET_CREATE), h5py.h5p.create(h5py.h5p.LINK_CREATE)
    early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    if wanted.text is None:
        early.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    early.set_obj_track_times(False)
    given = wanted.origin.given
    if given is not None and (fill := cf.implied_fill(given, wanted.dtype)) is not None:
        early.set_fill_value(np.array([fill]))
    if has_attributes or is_netcdf:  # which also makes room for those of more than 64 KiB
        early.set_attr_creation_order(h5py.h5p.CRT_ORDER_TRACKED | h5py.h5p.CRT_ORDER_INDEXED)
    link.set_create_intermediate_group(True)
    link.set_char_encoding(h5py.h5t.CSET_ASCII if path.isascii() else h5py.h5t.CSET_UTF8)
    limits = wanted.shape
    if wanted.chunks_chosen and wanted.shape:
        early.set_chunk(wanted.chunks)
        names, growing = (given.dimensions, given.unlimited) if given else (None, ())
        axes = itertools.zip_longest(wanted.shape, names or ())
        limits = tuple(h5py.h5s.UNLIMITED if name in growing or not n else n for n, name in axes)
    dtype = h5py.string_dtype() if wanted.dtype == STRINGS else wanted.dtype
    kind = h5py.h5t.py_create(np.dtype("i1") if is_netcdf and dtype == BOOL else dtype, logical=True)
    space = h5py.h5s.create_simple(wanted.shape, limits)
    dataset = h5py.Dataset(h5py.h5d.create(file.id, path.encode(), kind, space, dcpl=early, lcpl=link))
    if not math.prod(wanted.shape):
        return 0
    if wanted.text is not None:
        for box in slabs(wanted.text, _TEXT_SLAB):
            dataset[tuple(map(as_slice, box))] = wanted.text.load(box)
    if not dataset.chunks:
        return int(dataset.id.get_offset())
    offsets: NDArray[np.int64] = chunk_places(dataset)["offset"].copy()
    assert offsets.all()
    return offsets


def _remove(file: h5py.File, path: str, wanted: ArraySpec) -> list[tuple[int, h5py.Dataset]]:
    """Delete a dataset, and give its dimension scales by axis if they suit the new array."""
    dataset, scales = file[path], []
    if "DIMENSION_LIST" in dataset.attrs:
        scales = [(axis, scale) for axis, attached in enumerate(dataset.dims) for scale in attached.values()]
    if h5py.h5o.get_info(dataset.id).rc == 1:  # its last name
        for axis, scale in scales:
            dataset.dims[axis].detach_scale(scale)
    suited = dataset.shape == wanted.shape
    del file[path]
    return scales if suited else []
