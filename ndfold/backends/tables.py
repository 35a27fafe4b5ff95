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
    if table.dtype.kind in "iu" and x.dtype.kind in "iu":
        if int(table[-1]) - int(table[0]) < WIDEST_MARKS:
            return np.isin(x, table, kind="table")
        # A search would compare signed with unsigned 64-bit integers as floats.
        table = table[(np.iinfo(x.dtype).min <= table) & (table <= np.iinfo(x.dtype).max)].astype(x.dtype)
    found: Tile = (
        table.take(np.searchsorted(table, x), mode="clip") == x if len(table) else np.zeros_like(x, bool)
    )
    return found


def interpolate(table: Tile, x: Tile, values: Tile) -> Tile:
    return np.interp(x, table, np.broadcast_to(values.ravel(), table.shape))
