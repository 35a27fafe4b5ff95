"""Packing flags into the bits of bytes, and unpacking them."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from ndfold.api import rearranging
from ndfold.array import Array, ArrayLike, as_lazy
from ndfold.array.views import sliced
from ndfold.ir.dtypes import is_exact
from ndfold.ir.indexing import checked_axis


def packbits(a: ArrayLike, /, axis: int | None = None, bitorder: str = "big") -> Array:
    x, axis = _along(a, axis)
    if not is_exact(x.dtype):
        raise TypeError(f"packbits takes booleans or integers, not {x.dtype}.")
    padded = _padded(x, axis, -x.shape[axis] % 8)
    flags = (sliced(padded, axis, slice(n, None, 8)) != 0 for n in range(8))
    bits = (flag.astype(np.uint8) << shift for flag, shift in zip(flags, _shifts(bitorder), strict=True))
    packed: Array = reduce(operator.or_, bits)
    return packed


def unpackbits(
    a: ArrayLike, /, axis: int | None = None, count: int | None = None, bitorder: str = "big"
) -> Array:
    x, axis = _along(a, axis)
    if x.dtype != np.uint8:
        raise TypeError(f"unpackbits takes uint8, not {x.dtype}.")
    length, later = 8 * x.shape[axis], x.shape[axis + 1 :]
    if count is not None and count < -length:
        raise ValueError(f"unpackbits: count={count} leaves out more than the {length} bits that there are.")
    shifts = np.array(_shifts(bitorder), np.uint8).reshape(8, *[1] * len(later))
    bits = (x[(*[slice(None)] * (axis + 1), None)] >> shifts) & 1
    joined = bits.reshape(*x.shape[:axis], length, *later)
    return sliced(_padded(joined, axis, max((count or 0) - length, 0)), axis, slice(count))


def _along(a: ArrayLike, axis: int | None) -> tuple[Array, int]:
    x = as_lazy(a)
    x = x.ravel() if axis is None or not x.ndim else x
    return x, checked_axis(axis or 0, x.ndim)


def _shifts(bitorder: str) -> range:
    if bitorder not in ("big", "little"):
        raise ValueError(f"bitorder must be 'big' or 'little', not {bitorder!r}.")
    return range(8)[:: -1 if bitorder == "big" else 1]


def _padded(x: Array, axis: int, zeros: int) -> Array:
    return rearranging.pad(x, [(0, zeros if k == axis else 0) for k in range(x.ndim)]) if zeros else x
