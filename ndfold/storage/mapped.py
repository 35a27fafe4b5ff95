"""Telling which file lies behind a memory map."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ndfold import system
from ndfold.storage.blobs import blob_at
from ndfold.storage.location import Location
from ndfold.storage.protocol import ANY_FILE, Values
from ndfold.storage.strided import Strided, nests


class Mapping(NamedTuple):
    path: str  # or `ANY_FILE`, for memory that the system does not tell us about
    offset: int  # of the array's first element
    shared: bool  # the array and the file are known to be the same bytes, now


def mapping(values: Values) -> Mapping | None:
    root: Any = values
    while hasattr(getattr(root, "base", None), "__array_interface__"):  # as_strided's base is no ndarray
        root = root.base
    address = values.ctypes.data
    if isinstance(root, np.memmap) and root.filename is not None:
        # The file may have been replaced since it was mapped. Only Linux can tell us that it was not.
        path, start = Location.of(root.filename).path, root.ctypes.data
        shared = root.mode != "c" and (now := _mapped_at(start)) is not None and now.path == path
        return Mapping(path, root.offset + address - start, shared)
    if isinstance(root, np.ndarray) and (root.flags.owndata or isinstance(root.base, bytes)):
        return None
    return _mapped_at(address)  # another library's memory, such as an `mmap.mmap`


def _mapped_at(address: int) -> Mapping | None:
    try:
        found = system.mapped_at(address)
    except OSError:
        return Mapping(ANY_FILE, 0, False)
    return None if found is None else Mapping(*found, False)


def as_file(values: Values) -> Strided | None:
    """The same values as a source that workers open by path, if there is one."""
    found = mapping(values)
    if found is None or not found.shared or not nests(values.shape, values.strides, values.itemsize):
        return None
    blob = blob_at(Location.of(found.path))
    return Strided(blob, found.offset, values.shape, values.dtype, values.strides, found.path)
