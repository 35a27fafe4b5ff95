"""Copying between arrays whose fastest axes differ, by tiles that fit in the cache."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

SMALLEST_PLANE = 2**14  # elements; a smaller one stays in the cache anyway
SHORTEST_SIDE = 8
TILE_BYTES, TILE_ROW_BYTES = 2**18, 2**10
CACHE_LINE = 64


def copy(target: NDArray[Any], values: NDArray[Any]) -> None:
    """``target[...] = values``."""
    if target.size >= SMALLEST_PLANE and target.shape == values.shape:
        down, across = _fastest_axis(target), _fastest_axis(values)
        is_large = suits_tiles(target.shape[down], target.shape[across])
        if down != across and is_large and values.strides[across] and not np.may_share_memory(target, values):
            order = [axis for axis in range(target.ndim) if axis not in (down, across)] + [down, across]
            return _copy_by_tiles(target.transpose(order), values.transpose(order))
    target[...] = values


def suits_tiles(rows: int, columns: int) -> bool:
    return min(rows, columns) >= SHORTEST_SIDE and rows * columns >= SMALLEST_PLANE


def _fastest_axis(x: NDArray[Any]) -> int:
    return min((abs(stride), axis) for axis, stride in enumerate(x.strides) if x.shape[axis] > 1)[1]


def _copy_by_tiles(target: NDArray[Any], values: NDArray[Any]) -> None:
    """The last axis is the fastest of `values`, and the one before it is the fastest of `target`."""
    *outer, rows, columns = target.shape
    width = min(max(TILE_ROW_BYTES // values.itemsize, 1), columns)
    # Rows that are an odd number of lines apart fall in different sets of the cache.
    row_bytes = (-(-width * values.itemsize // CACHE_LINE) | 1) * CACHE_LINE
    height = min(max(TILE_BYTES // row_bytes, 1), rows)
    buffer = np.empty((height, -(-row_bytes // values.itemsize)), values.dtype)
    for plane in itertools.product(*map(range, outer)):
        for i in range(0, rows, height):
            for j in range(0, columns, width):
                place: Any = (*plane, slice(i, i + height), slice(j, j + width))
                part = values[place]
                tile = buffer[: part.shape[0], : part.shape[1]]
                tile[...] = part
                target[place] = tile
