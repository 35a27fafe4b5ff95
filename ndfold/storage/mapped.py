"""Telling which file lies behind a memory map."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np

from ndfold.storage.blobs import blob_at
from ndfold.storage.location import Location
from ndfold.storage.protocol import Values
from ndfold.storage.strided import Strided, nests

_MAPS = "/proc/self/maps"


class Mapping(NamedTuple):
    path: str
    offset: int  # of the array's first element
    shared: bool  # the array and the file are known to be the same bytes, now


def mapping(values: Values) -> Mapping | None:
    root: Any = values
    while hasattr(getattr(root, "base", None), "__array_interface__"):  # as_strided's base is no ndarray
        root = root.base
    address = values.ctypes.data
    if isinstance(root, np.memmap) and root.filename is not None:
        # The file may have been replaced since it was mapped. Only Linux can tell us that it was not.
        path, start = os.path.realpath(root.filename), root.ctypes.data
        shared = root.mode != "c" and (now := _mapped_at(start)) is not None and now.path == path
        return Mapping(path, root.offset + address - start, shared)
    if isinstance(root, np.ndarray) and root.flags.owndata:
        return None
    return _mapped_at(address)  # another library's memory, such as an `mmap.mmap`


def _mapped_at(address: int) -> Mapping | None:
    if not os.path.exists(_MAPS):
        return None
    with open(_MAPS, "rb") as maps:
        for line in maps:
            span, _, offset, *_, name = line.rstrip(b"\n").split(maxsplit=5)
            low, high = (int(end, 16) for end in span.split(b"-"))
            if low <= address < high and name.startswith(b"/") and os.path.isfile(name):
                return Mapping(os.fsdecode(name), int(offset, 16) + address - low, False)
    return None


def as_file(values: Values) -> Strided | None:
    """The same values as a source that workers open by path, if there is one."""
    found = mapping(values)
    if found is None or not found.shared or not nests(values.shape, values.strides, values.itemsize):
        return None
    blob = blob_at(Location.of(found.path))
    return Strided(blob, found.offset, values.shape, values.dtype, values.strides, found.path)
