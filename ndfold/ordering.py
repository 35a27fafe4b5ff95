"""The order of a list of positions."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

FEWEST_PACKED = 2**9


def stable_order(positions: NDArray[Any]) -> NDArray[np.intp]:
    """As a stable `numpy.argsort`, for integers that are not negative."""
    count, spare = len(positions), len(positions).bit_length()
    if count < FEWEST_PACKED or int(positions.max()) << spare >= 2**63:
        return positions.argsort(stable=True)
    # With each one's number in the low bits, a plain sort, which is much the faster, is stable.
    packed: NDArray[np.intp] = np.left_shift(positions, spare, dtype=np.int64)
    packed |= np.arange(count, dtype=np.min_scalar_type(-count))
    packed.sort()
    packed &= 2**spare - 1
    return packed
