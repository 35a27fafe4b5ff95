"""An array's bytes, taken as values of another dtype. Every supported processor is little-endian."""

from __future__ import annotations

import operator
from functools import reduce

import numpy as np

from ndfold.ir import dtypes
from ndfold.ir.dtypes import BOOL, DType, unsigned
from ndfold.ir.node import Expr, bitcast, cast, elementwise, imag, real, where
from ndfold.ir.operations import indexed, positions
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import reshape


def reinterpreted(x: Expr, dtype: DType) -> Expr:
    """As `numpy.ndarray.view`: if the two dtypes differ in size, the last axis takes up the difference."""
    if x.dtype == dtype:
        return x
    if x.dtype.itemsize != dtype.itemsize and (
        not x.shape or x.shape[-1] * x.dtype.itemsize % dtype.itemsize
    ):
        raise ValueError(
            f"view: the last axis of shape {x.shape} in {x.dtype} holds no whole number of {dtype}."
        )
    if not x.shape and "c" in (x.dtype.kind, dtype.kind):
        return reshape(reinterpreted(reshape(x, (1,)), dtype), ())
    if x.dtype.kind == "c":
        first, second = (indexed(part(x), (..., None)) for part in (real, imag))
        return reinterpreted(_joined(where(positions((2,)) < 1, first, second)), dtype)
    if dtype.kind == "c":
        return elementwise(Op.COMPLEX, _dealt(reinterpreted(x, dtypes.real(dtype)), 2), dtype)
    words = _resized(_as(x, unsigned(x.dtype)), unsigned(dtype))
    return _as(words, dtype)


def _as(x: Expr, dtype: DType) -> Expr:
    """The same bits in a dtype of the same size."""
    return cast(x, dtype) if x.dtype == dtype or BOOL in (x.dtype, dtype) else bitcast(x, dtype)


def _resized(words: Expr, dtype: DType) -> Expr:
    old, new = words.dtype.itemsize, dtype.itemsize
    if old > new:
        shifts = cast(positions((old // new,)) * (8 * new), words.dtype)
        return _joined(cast(indexed(words, (..., None)) >> shifts, dtype))
    if old == new:
        return words
    parts = _dealt(words, new // old)
    return reduce(operator.or_, (cast(x, dtype) << 8 * old * n for n, x in enumerate(parts)))


def _dealt(x: Expr, count: int) -> list[Expr]:
    """The last axis, dealt out to `count` arrays in turn."""
    return [indexed(x, np.s_[..., n::count]) for n in range(count)]


def _joined(x: Expr) -> Expr:
    """With its last two axes as one."""
    return reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1]))
