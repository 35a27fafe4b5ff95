"""Whole-array operations on users' operands, with NumPy's special cases."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import ml_dtypes
import numpy as np

from ndfold.errors import Message, Parameter
from ndfold.ir.attributes import Affine
from ndfold.ir.dtypes import F64, FLOAT8, I64, DType, bounds, is_exact, supported
from ndfold.ir.indexing import Shape, along, dense_strides, point, subscript
from ndfold.ir.node import (
    Expr,
    Operand,
    apply,
    broadcast,
    cast,
    coerce,
    common_dtype,
    node,
    scalar,
    view,
)
from ndfold.ir.ops import COMPARISONS, NUMBERS, Op, signature
from ndfold.ir.powers import whole_power

# NumPy's own shortcuts for x ** n, which are also ops that backends compile.
_POWERS = {2: Op.SQUARE, 0.5: Op.SQRT, -1: Op.RECIPROCAL}


def definite(x: Operand) -> Expr:
    """`x`, with NumPy's default dtype if it is a Python number."""
    return x if isinstance(x, Expr) else scalar(x, supported(np.asarray(x).dtype, repr(x)))


def operate(op: Op, *operands: Operand) -> Expr:
    """One of `ops.UFUNCS`. Python numbers become parameters, so one kernel serves any value of them."""
    arrays = [x for x in operands if isinstance(x, Expr)]
    if not arrays:
        # The widest kind of number sets the dtype. Of two integers, the smaller is sure to have one.
        lead = max(operands, key=_precedence)
        return operate(op, *(definite(x) if x is lead else x for x in operands))
    if op in COMPARISONS and is_exact(arrays[0].dtype):
        # An integer outside the dtype is no error here: it compares as an infinity would.
        low, high = bounds(I64 if arrays[0].dtype.kind == "b" else arrays[0].dtype)
        operands = tuple(
            (math.inf if x > 0 else -math.inf) if isinstance(x, int) and not low <= x <= high else x
            for x in operands
        )
    if op in COMPARISONS and arrays[0].dtype in FLOAT8:
        # Most of these dtypes have no infinity, so a number beyond their range would become NaN.
        limits = ml_dtypes.finfo(arrays[0].dtype)
        if any(
            isinstance(x, int | float) and not float(limits.min) <= x <= float(limits.max) for x in operands
        ):
            operands = tuple(cast(x, F64) if isinstance(x, Expr) else x for x in operands)
    if op is Op.POWER and type(operands[1]) in (int, float) and operands[1] in _POWERS:
        dtype = signature(op, (arrays[0].dtype, type(operands[1]).__name__))[1]
        if operands[1] == 2 or not is_exact(dtype):
            return apply(_POWERS[operands[1]], cast(arrays[0], dtype))  # type: ignore[index]
    result = apply(op, *operands, literal=Op.SCALAR)
    if op is Op.POWER and isinstance(operands[0], Expr) and (n := _whole(operands[1])) is not None:
        quicker = whole_power(cast(operands[0], result.dtype), n)
        return result if quicker is None else quicker
    return result


def _whole(x: Operand) -> int | None:
    """The value of `x`, if it is a single whole number that is known already."""
    if isinstance(x, Expr):
        is_known = x.op in NUMBERS and not x.shape
        return _whole(np.frombuffer(x.attr, x.dtype)[0].item()) if is_known else None
    return int(x) if isinstance(x, int) or (isinstance(x, float) and x.is_integer()) else None


def _precedence(number: Any) -> tuple[int, int]:
    rank = [isinstance(number, kind) for kind in (bool, int, float, complex)].index(True)
    return rank, -abs(number) if isinstance(number, int) else 0


def narrowed(
    value: Operand, dtype: DType, owner: str, casting: Literal["same_kind", "safe"] = "same_kind"
) -> Expr:
    """`value` cast for an existing array, by default by NumPy's rule for ``out=``."""
    if not isinstance(value, Expr):
        value = scalar(value, common_dtype(scalar(0, dtype), value))
    if not np.can_cast(value.dtype, dtype, casting):
        raise TypeError(
            f"{owner}: cannot put {value.dtype} values in an array of {dtype}. Convert them with astype."
        )
    return cast(value, dtype)


def source(stored: Any) -> Expr:
    return node(Op.SOURCE, (), stored.dtype, stored, stored.shape)


def positions(shape: Shape) -> Expr:
    """Each element's flat index in C order."""
    return node(Op.INDEX, (), I64, Affine(0, tuple(enumerate(dense_strides(shape)))), shape)


def indexed(x: Expr, key: Any) -> Expr:
    """``x[key]``, for a key of integers, slices, None and an ellipsis."""
    return view(x, *subscript(key, x.shape))


def transpose(x: Expr, order: Sequence[int]) -> Expr:
    index_map = tuple(along(order.index(axis), range(n)) for axis, n in enumerate(x.shape))
    return view(x, index_map, tuple(x.shape[axis] for axis in order))


def squeeze(x: Expr, axes: Sequence[int]) -> Expr:
    """`x` without `axes`, which have length 1."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    index_map = (point(0) if a in axes else along(kept.index(a), range(n)) for a, n in enumerate(x.shape))
    return view(x, tuple(index_map), tuple(x.shape[axis] for axis in kept))


def fitted(value: Expr, shape: Shape) -> Expr:
    """`value` broadcast for assignment, which also drops leading axes of length 1."""
    extra = range(len(value.shape) - len(shape))
    if all(value.shape[axis] == 1 for axis in extra):
        value = squeeze(value, extra)
    return broadcast(value, shape)


def assign(x: Expr, key: Any, value: Operand) -> Expr:
    """What `x` is after ``x[key] = value``."""
    region, shape = subscript(key, x.shape)
    value = fitted(coerce(value, x.dtype, Op.SCALAR), shape)
    return node(Op.UPDATE, (x, value), x.dtype, region, x.shape) if math.prod(shape) else x


def checked_chunks(chunks: Any, shape: Shape, parameter: str = "chunks") -> Shape:
    """One length for each axis. In `chunks`, -1 or None is a whole axis."""
    lengths = chunks if isinstance(chunks, tuple | list) else [chunks] * len(shape)
    valid = all(c is None or (isinstance(c, int | np.integer) and (c > 0 or c == -1)) for c in lengths)
    if not valid or isinstance(chunks, bool) or len(lengths) != len(shape):  # h5py's True is no length of 1
        raise ValueError(
            Message(
                Parameter(parameter),
                f" must be a positive integer, or one for each axis of shape {shape}, not {chunks!r}.",
            )
        )
    return tuple(max(n, 1) if c in (None, -1) else int(c) for c, n in zip(lengths, shape, strict=True))


def with_grid(x: Expr, chunks: Any) -> Expr:
    """`x`, to be computed in blocks of shape `chunks`."""
    return x if chunks is None else node(Op.GRID, (x,), x.dtype, checked_chunks(chunks, x.shape), x.shape)
