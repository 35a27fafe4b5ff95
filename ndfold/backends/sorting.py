"""Selection and stable sorts along the last axis, by way of those of NumPy's routines that use SIMD."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

ORDER_BYTES = 34  # that `sorted_with_order` allocates for each key, beside the sorted keys
# To select takes about a third as long as to sort a slice of this length, and little less for a short one.
LONG_SLICE, MOST_SELECTED = 2**9, 2


def place(keys: NDArray[Any], ranks: list[int]) -> None:
    """Move the integers of these ascending ranks to their places. NumPy uses SIMD for one rank at a time."""
    n = keys.shape[-1]
    apart = set(ranks) - {rank + 1 for rank in ranks} - {n - 1}
    if n < LONG_SLICE or len(ranks) > 2 * MOST_SELECTED + 1 or len(apart) > MOST_SELECTED:
        return keys.sort()
    done = 0
    for rank in ranks:
        rest = keys[..., done:]
        if rank in apart:
            rest.partition(rank - done)
        else:  # the least or the greatest of what is left
            at = (rest.argmin if rank == done else rest.argmax)(-1, keepdims=True)
            found = np.take_along_axis(rest, at, -1)
            np.put_along_axis(rest, at, keys[..., rank, None].copy(), -1)
            keys[..., rank, None] = found
        done = rank + 1


def sort_in_place(values: NDArray[Any]) -> None:
    """Of real numbers, only zeros of both signs can show whether a sort was stable."""
    if values.dtype.kind != "f":
        return values.sort(stable=values.dtype.kind == "c" or values.itemsize == 1)
    bits = values.view(f"i{values.itemsize}")
    has_negative_zero = bits.min(initial=0) == np.iinfo(bits.dtype).min
    zeros = values[values == 0] if has_negative_zero else None
    values.sort()
    if zeros is not None:
        values[values == 0] = zeros


def sorted_with_order(keys: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.intp]]:
    """Integers or complex numbers in order, and where each was. A slice has fewer than 2**31."""
    order = np.argsort(keys, stable=keys.dtype.kind == "c")
    keys = take_in_rows(keys, order)
    if keys.dtype.kind != "c" and not (rises := keys[..., 1:] != keys[..., :-1]).all():
        # Ties are put back in their order, by sorting on the number of each key and then on its place.
        order[..., 1:] |= np.cumsum(rises, -1) << 32
        order.sort()
        order &= 2**32 - 1
    return keys, order


def take_in_rows(values: NDArray[Any], places: NDArray[np.intp], mode: Any = "raise") -> NDArray[Any]:
    """As `numpy.take_along_axis` along the last axis, and about three times as fast.

    Only the flat position is checked or, as `mode` says, clipped. So a place past its row reads another row.
    """
    *slices, n = values.shape
    starts = np.arange(math.prod(slices)).reshape(*slices, 1) * n
    return values.take(places + starts if starts.size > 1 else places, mode=mode)
