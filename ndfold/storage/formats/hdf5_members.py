"""Finding the arrays in HDF5, and in NetCDF-4, which is a convention on top of it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndfold.errors import FormatError
from ndfold.ir.dtypes import DType, supported
from ndfold.ir.indexing import Box, Shape, as_slice, checked_shape
from ndfold.storage.blobs import Blob
from ndfold.storage.formats import Groups, Members, NotNumericError, OpenRequest, cf, dtype_refusal
from ndfold.storage.formats.hdf5_decoding import ChunkedDataset, is_decodable
from ndfold.storage.formats.hdf5_descriptions import (
    ONLY_A_DIMENSION,
    RENAMED,
    Describer,
    attributes,
    has_fill_value,
)
from ndfold.storage.formats.hdf5_library import (
    LibraryDataset,
    check_filters,
    has_plain_type,
    opened,
    translated,
)
from ndfold.storage.formats.text import STRINGS, Text, TextError
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.strided import Strided

Lengths = dict[Any, int]  # of netCDF's unlimited dimensions


def members(blob: Blob, request: OpenRequest) -> Members:
    with opened(blob) as file:
        describe = Describer(file, request.detail)
        # The length of an unlimited dimension takes a look at every variable. Otherwise one will do.
        with suppress(FormatError), translated(blob.label):
            path = (request.name or "").strip("/").encode()
            item = _item(file, path, blob.label) if path and b"\0" not in path else None
            if _is_variable(item) and not _unlimited(item):
                return {_name(path): _member(blob, path, item, {}, describe)}

        lengths: Lengths = {}
        found: Members = {}
        growing = []
        for path, item in _walk(file, blob, _top(file, request)):
            if isinstance(item, FormatError):
                found[_name(path)] = item
            elif _is_variable(item):
                found[_name(path)] = _member(blob, path, item, {}, describe)
                for axis, dimension in _unlimited(item).items():
                    lengths[dimension] = max(lengths.get(dimension, 0), item.shape[axis])
                    growing.append((path, dimension, item.shape[axis]))
        for path in dict.fromkeys(path for path, dimension, n in growing if n < lengths[dimension]):
            found[_name(path)] = _member(blob, path, file[path], lengths, describe)
        return found


def groups(blob: Blob, request: OpenRequest) -> Groups:
    with opened(blob) as file:
        found = (
            (path, item)
            for path, item in _walk(file, blob, _top(file, request))
            if isinstance(item, h5py.Group)
        )
        return {_name(path.rstrip(b"/")): attributes(group) for path, group in found}


def _top(file: h5py.File, request: OpenRequest) -> bytes:
    """The group to look through: the whole file, unless the name is that of a sparse matrix."""
    path = (request.name or "").strip("/").encode()
    with suppress(FormatError):
        item = _item(file, path, request.location.label) if path and b"\0" not in path else None
        if isinstance(item, h5py.Group) and "indptr" in item:
            return path + b"/"
    return b""


def _name(path: bytes) -> str:
    folder, slash, name = path.decode(errors="backslashreplace").rpartition("/")
    return folder + slash + name.removeprefix(RENAMED)


def _walk(file: h5py.File, blob: Blob, top: bytes) -> Iterator[tuple[bytes, Any]]:
    """Everything in a group. One with several names is listed under one, a hard link's if it can be."""
    pending, seen = [top], dict[int, bytes]()
    linked: list[bytes] = []
    while pending or linked:
        prefix = (pending or linked).pop(0)
        group = file[prefix or b"/"]
        if (address := h5py.h5o.get_info(group.id).addr) in seen:
            alias, first = _name(prefix.rstrip(b"/")), _name(seen[address].rstrip(b"/")) or "/"
            problem = f"{blob.label}[{alias!r}] is another name for the group {first!r}."
            yield prefix.rstrip(b"/"), NotNumericError(problem)
            continue
        seen[address] = prefix
        yield prefix, group
        for name in list(group.id):
            path = prefix + name
            try:
                item = _item(group, name, f"{blob.label}[{_name(path)!r}]")
            except FormatError as error:
                item = error
            if not isinstance(item, h5py.Group):
                yield path, item
            else:
                is_hard = group.id.links.get_info(name).type == h5py.h5l.TYPE_HARD
                (pending if is_hard else linked).append(path + b"/")


def _item(group: h5py.Group, path: bytes, label: str) -> Any:
    with translated(label):
        kind = group.id.links.get_info(path).type
        if kind == h5py.h5l.TYPE_EXTERNAL:
            file, name = (text.decode(errors="replace") for text in group.id.links.get_val(path))
            raise FormatError(f"{label} is a link to {name!r} in another file, {file}. Open that one.")
        item = group.get(path) if kind == h5py.h5l.TYPE_SOFT else group[path]
        if item is None or item.id.fileno != group.id.fileno:
            raise FormatError(f"{label} is a link to something that is not in this file.")
        return item


def _is_variable(item: Any) -> bool:
    if not isinstance(item, h5py.Dataset):
        return False
    name = item.attrs.get("NAME")
    return not (isinstance(name, bytes) and name.startswith(ONLY_A_DIMENSION))


def _unlimited(dataset: h5py.Dataset) -> dict[int, Any]:
    """For each axis along which a netCDF variable can grow, what identifies its dimension."""
    axes = [axis for axis, limit in enumerate(dataset.maxshape or ()) if limit is None]
    if not axes:
        return {}
    attrs, file = dataset.attrs, dataset.file
    if "_Netcdf4Coordinates" in attrs:
        return dict(pair for pair in enumerate(attrs["_Netcdf4Coordinates"]) if pair[0] in axes)
    # Older writers record only the dimension scales that are attached.
    attached = attrs.get("DIMENSION_LIST", ())
    scales = {axis: file[each[0]] for axis, each in enumerate(attached) if axis in axes and len(each)}
    if dataset.is_scale and 0 in axes:
        scales[0] = dataset
    return {
        axis: int(scale.attrs["_Netcdf4Dimid"])
        if "_Netcdf4Dimid" in scale.attrs
        else ("at", h5py.h5o.get_info(scale.id).addr)
        for axis, scale in scales.items()
        if "_Netcdf4Dimid" in scale.attrs or "_NCProperties" in file.attrs or not _is_variable(scale)
    }


def _member(
    blob: Blob, path: bytes, dataset: h5py.Dataset, lengths: Lengths, describe: Describer
) -> Stored | FormatError:
    label = f"{blob.label}[{_name(path)!r}]"
    try:
        with translated(label):
            if (text := _text(blob, path, dataset, label)) is not None:
                described = text.described(describe(dataset, _name(path)))
                return TextError(f"{label} holds text, which is not a numeric dtype.", described)
            return _array(blob, path, dataset, lengths, label).described(describe(dataset, _name(path)))
    except FormatError as error:
        return type(error)(str(error))  # its traceback would keep the library's objects alive


def _text(blob: Blob, path: bytes, dataset: h5py.Dataset, label: str) -> Text | None:
    is_text = dataset.id.get_type().get_class() == h5py.h5t.STRING
    if not is_text or dataset.shape is None or dataset.is_virtual or dataset.external:
        return None

    def read(box: Box) -> Values:
        with opened(blob) as file:
            dtype = file[path].dtype
            found = file[path].asstr("utf-8") if dtype == STRINGS else file[path]
            return np.asarray(found[tuple(map(as_slice, box))], STRINGS if dtype == STRINGS else dtype)

    return Text(dataset.shape, dataset.dtype, label, read)


def _refusal(dataset: h5py.Dataset, message: str) -> FormatError:
    try:
        return dtype_refusal(dataset.dtype, message)
    except TypeError:  # NumPy has no such dtype, as for 128-bit integers
        is_numeric = dataset.id.get_type().get_class() in (h5py.h5t.INTEGER, h5py.h5t.FLOAT)
        return FormatError(message) if is_numeric else NotNumericError(message)


def _array(blob: Blob, path: bytes, dataset: h5py.Dataset, lengths: Lengths, label: str) -> Stored:
    if dataset.shape is None:
        raise NotNumericError(f"{label} has no shape and no values.")
    if dataset.is_virtual or dataset.external:
        kind = "a virtual dataset" if dataset.is_virtual else "in external storage"
        raise FormatError(
            f"{label} is {kind}, whose values lie elsewhere. Open the files that hold them, "
            "or copy it into an ordinary dataset."
        )
    grown = {axis: lengths[key] for axis, key in _unlimited(dataset).items()} if lengths else {}
    try:
        dtype = supported(dataset.dtype, label)
        shape = checked_shape([grown.get(a, n) for a, n in enumerate(dataset.shape)], label, dtype.itemsize)
    except (TypeError, ValueError) as error:
        cause = str(error) if str(error).startswith(label) else f"{label}: {error}"
        raise _refusal(dataset, cause) if isinstance(error, TypeError) else FormatError(cause) from None
    check_filters(dataset, label)
    if (offset := _offset(dataset, shape)) is None:
        fill = _fill(dataset, dtype) if shape != dataset.shape else None
        kind_of_array = ChunkedDataset if is_decodable(dataset, blob) else LibraryDataset
        return kind_of_array(dataset, blob, path, shape, dtype, fill, label)
    stored = Strided.dense(blob, offset, shape, np.dtype(dataset.dtype.str), label)
    if offset + stored.nbytes > blob.size:
        raise FormatError(f"{label} is damaged or truncated: its values run past the end of the file.")
    return stored


def _offset(dataset: h5py.Dataset, shape: Shape) -> int | None:
    """Where a dataset's values start, if they lie in the file just as NumPy would hold them."""
    plain = (
        dataset.id.get_create_plist().get_layout() == h5py.h5d.CONTIGUOUS
        and shape == dataset.shape
        and 0 < dataset.id.get_storage_size() == dataset.nbytes
        and has_plain_type(dataset)
    )
    return dataset.id.get_offset() if plain else None


def _fill(dataset: h5py.Dataset, dtype: DType) -> Any:
    """What netCDF gives for the records that a variable lacks."""
    if "_FillValue" in dataset.attrs:
        return np.ravel(dataset.attrs["_FillValue"])[0]
    if has_fill_value(dataset) or dtype.kind not in "iuf":
        return dataset.fillvalue
    return cf.default_fill(dtype)
