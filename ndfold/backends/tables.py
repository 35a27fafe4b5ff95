"""Looking each element of a tile up in a sorted table, by NumPy. `library.py` lists these operations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

Tile = NDArray[Any]

WIDEST_MARKS = 2**22  # integers that lie closer together are marked in a table of every value between them
BATCH = 2**16  # elements that are looked up at once
LONG_TABLE = 2**8  # in a longer one, to sort the elements saves more than it costs


def _in_batches(function: Callable[[Tile], Tile], x: Tile, dtype: DTypeLike) -> Tile:
    flat, found = x.ravel(), np.empty(x.size, dtype)
    for start in range(0, x.size, BATCH):
        found[start : start + BATCH] = function(flat[start : start + BATCH])
    return found.reshape(x.shape)


def _searched(table: Tile, x: Tile, side: Literal["left", "right"] = "left") -> Tile:
    """`numpy.searchsorted`. Of a table in many blocks, each element is searched for in only one."""
    if len(table) < LONG_TABLE or x.dtype.kind == "c":
        return np.searchsorted(table, x, side)
    is_beyond = x > table[-1]
    found: Tile = is_beyond * len(table)
    within = np.flatnonzero(~(is_beyond | (x < table[0])))
    within = within[np.argsort(x[within])]
    found[within] = np.searchsorted(table, x[within], side)
    return found


def count_before(table: Tile, x: Tile, is_right: Tile) -> Tile:
    """`table` and `x` have one dtype."""
    return _in_batches(
        lambda some: _searched(table, some, "right" if is_right.item() else "left"), x, np.int64
    )


def is_member(table: Tile, x: Tile) -> Tile:
    """`table` and `x` have one dtype, or are both integers."""
    are_integers = table.dtype.kind in "iu"
    if are_integers:  # only what both dtypes hold can be equal
        ranges = np.iinfo(table.dtype), np.iinfo(x.dtype)
        low, high = max(each.min for each in ranges), min(each.max for each in ranges)
        ends = np.array([low, high], table.dtype)
        table = table[table.searchsorted(ends[0]) : table.searchsorted(ends[1], "right")]
    if not len(table):
        return np.zeros(x.shape, bool)
    if are_integers and (width := int(table[-1]) - int(table[0])) < WIDEST_MARKS:
        # Any other integer is clipped to one of the two ends, which are not marked.
        marks, start = np.zeros(width + 3, bool), table[:1].astype(np.int64) - 1
        places = partial(np.subtract, dtype=np.int64, casting="unsafe")
        for first in range(0, len(table), BATCH):
            marks[places(table[first : first + BATCH], start)] = True
        return _in_batches(lambda some: marks.take(places(some, start), mode="clip"), x, bool)

    def are_found(some: Tile) -> Tile:
        found: Tile = table.take(_searched(table, some.astype(table.dtype)), mode="clip") == some
        return found

    return _in_batches(are_found, x, bool)


def interpolate(table: Tile, x: Tile, values: Tile) -> Tile:
    return np.asarray(np.interp(x, table, np.broadcast_to(values.ravel(), table.shape)))
