"""Ufuncs that are a few of ndfold's put together. Each takes lazy arrays of the dtypes that NumPy would."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ndfold.api.elementwise import where
from ndfold.array import Array


def _heaviside(x: Any, at_zero: Array) -> Any:
    return where(x == 0, at_zero, where(np.isnan(x), x, x > 0))


def _modf(x: Any) -> Any:
    whole = np.trunc(x)
    return np.copysign(where(np.isinf(x), 0, x - whole), x), whole


def _logaddexp2(x: Any, y: Any) -> Any:
    wide = np.promote_types(x.dtype, np.float32)
    gap = where(x == y, 0, abs(x.astype(wide) - y))  # equal infinities have none
    return (np.maximum(x, y) + np.log1p(np.exp2(-gap)) / math.log(2)).astype(x.dtype)


def _bitwise_count(x: Any) -> Any:
    """By adding neighbouring fields of 1, 2 and 4 bits (Warren, "Hacker's Delight", section 5-1)."""
    bits = 8 * x.itemsize
    x, ones = abs(x).astype(f"u{x.itemsize}"), 2**bits - 1
    for width in 1, 2, 4:
        lower = ones // (2**width + 1)
        x = (x & lower) + (x >> width & lower)
    return (x * (ones // 255) >> bits - 8).astype(np.uint8)


COMPOSED_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.heaviside: _heaviside,
    np.modf: _modf,
    np.logaddexp2: _logaddexp2,
    np.bitwise_count: _bitwise_count,
    np.matvec: lambda a, v: (a @ v[..., None])[..., 0],
    np.vecmat: lambda v, a: (v.conj()[..., None, :] @ a)[..., 0, :],
}
