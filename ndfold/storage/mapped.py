"""Telling which file lies behind a NumPy memory map."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import numpy as np

from ndfold.storage.protocol import Values
from ndfold.storage.strided_file import StridedFile, Version

_MAPS = "/proc/self/maps"


class Mapping(NamedTuple):
    path: str
    offset: int  # of the array's first element
    shared: bool  # the array and the file are known to be the same bytes, now


def mapping(values: Values) -> Mapping | None:
    root: Any = values
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or root.filename is None:
        return None
    path, start = os.path.realpath(root.filename), root.ctypes.data
    return Mapping(
        path, root.offset + values.ctypes.data - start, root.mode != "c" and _still_maps(start, path)
    )


def _still_maps(address: int, path: str) -> bool:
    """The file may have been replaced since it was mapped. Only Linux can tell us that it was not."""
    if not os.path.exists(_MAPS):
        return False
    with open(_MAPS, "rb") as maps:
        for line in maps:
            span, *_, name = line.rstrip(b"\n").split(maxsplit=5)
            low, high = (int(end, 16) for end in span.split(b"-"))
            if low <= address < high:
                return name == os.fsencode(path)
    return False


def as_file(values: Values) -> StridedFile | None:
    """The same values as a source that workers open by path, if there is one."""
    found = mapping(values)
    if found is None or not found.shared or not _nested(values):
        return None
    version = Version.of(found.path)
    return StridedFile(
        found.path, found.offset, values.shape, values.dtype, values.strides, version, found.path
    )


def _nested(values: Values) -> bool:
    """Whether each axis steps forward over all of the faster ones, as a file's do."""
    span = values.itemsize
    for stride, n in sorted(zip(values.strides, values.shape, strict=True)):
        if (stride < span and n > 1) or stride <= 0:
            return False
        span += stride * (n - 1)
    return True
