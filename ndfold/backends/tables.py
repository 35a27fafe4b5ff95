"""Looking each element of a tile up in a sorted table, by NumPy. `library.py` lists these operations."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Tile = NDArray[Any]

WIDEST_MARKS = 2**22  # integers that lie closer together are marked in a table of every value between them


def count_before(table: Tile, x: Tile, is_right: Tile) -> Tile:
    return np.searchsorted(table, x, "right" if is_right.item() else "left")


def is_member(table: Tile, x: Tile) -> Tile:
    are_integers = table.dtype.kind in "iu" and x.dtype.kind in "iu"
    if are_integers:  # a search would compare signed with unsigned 64-bit integers as floats
        table = table[(np.iinfo(x.dtype).min <= table) & (table <= np.iinfo(x.dtype).max)].astype(x.dtype)
    if not len(table):
        return np.zeros(x.shape, bool)
    if are_integers and (width := int(table[-1]) - int(table[0])) < WIDEST_MARKS:
        # Any other integer is clipped to one of the two ends, which are not marked.
        marks, start = np.zeros(width + 3, bool), table[:1].astype(np.int64) - 1
        marks[table.astype(np.int64) - start] = True
        return marks.take(np.subtract(x, start, dtype=np.int64, casting="unsafe"), mode="clip")
    found: Tile = table.take(np.searchsorted(table, x), mode="clip") == x
    return found


def interpolate(table: Tile, x: Tile, values: Tile) -> Tile:
    return np.asarray(np.interp(x, table, np.broadcast_to(values.ravel(), table.shape)))
