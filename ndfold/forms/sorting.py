"""Sorts along an axis of any length. A block sorts a slice that it can hold, and runs of a longer one."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ndfold.forms.blocks import with_slices_together
from ndfold.forms.runs import Runs, positions_along, sliced, whole_along
from ndfold.ir.attributes import LibraryPart, Merge
from ndfold.ir.dtypes import F32, I64, NARROW, U64, DType, bounds, is_exact, unsigned
from ndfold.ir.node import Expr, apply, cast, const, elementwise, node, where
from ndfold.ir.operations import transpose, with_grid
from ndfold.ir.ops import LibraryName, Op
from ndfold.ir.reinterpreting import reinterpreted
from ndfold.plan.exchanges import run_length
from ndfold.reductions.order import key_bits, masked_key, value_of


def sort(x: Expr, axis: int, descending: bool = False) -> Expr:
    """Equal values keep their order. NaN is the largest."""
    if descending:  # reversing both before and after keeps that order
        return _reversed(sort(_reversed(x, axis), axis), axis)
    # NumPy misplaces NaN among the narrow floats that it lacks.
    return cast(_sorted([cast(x, F32) if x.dtype in NARROW else x], axis)[0], x.dtype)


def argsort(x: Expr, axis: int, descending: bool = False) -> Expr:
    n = x.shape[axis]
    if descending:
        return n - 1 - _reversed(argsort(_reversed(x, axis), axis), axis)
    return lexsort([x], axis)


def lexsort(keys: Sequence[Expr], axis: int) -> Expr:
    """The positions that sort by the last key, then by the one before it, and so on.

    Keys that fit in one word share a sort. Each sort is stable, and carries the later words with it.
    """
    n, words = keys[0].shape[axis], list[tuple[Expr, int]]()
    for x in keys:
        x, bits = _together(x, axis), key_bits(x.dtype)
        if x.dtype.kind == "c":
            words.append((x, 128))
        elif words and words[-1][1] + bits <= 64:
            lower, shift = words.pop()
            words.append((cast(masked_key(x, None), U64) << shift | cast(lower, U64), shift + bits))
        else:
            words.append((masked_key(x, None), bits))
    order = positions_along(keys[0].shape, axis)
    if len(words) == 1:
        return _pairs(*words[0], order, n, axis)[1]
    columns = [*(word for word, _ in words), order]
    while len(columns) > 1:
        columns = _sorted(columns, axis)[1:]
    return columns[0]


def with_positions(x: Expr, axis: int) -> list[Expr]:
    """The sorted values and where each was, from one sort."""
    n, order = x.shape[axis], positions_along(x.shape, axis)
    if x.dtype.kind == "c":
        return _sorted([x, order], axis)
    x = _together(x, axis)
    keys, bits = masked_key(x, None), key_bits(x.dtype)
    if is_exact(x.dtype):
        keys, order = _pairs(keys, bits, order, n, axis)
        return [value_of(keys, x.dtype), order]
    # Both zeros have one key, so the sign goes in the last bit of the position.
    keys, signed = _pairs(keys, bits, order << 1 | cast(apply(Op.SIGNBIT, x), I64), 2 * n, axis)
    values = value_of(keys, x.dtype)
    return [cast(where(signed & 1, -abs(values), values), x.dtype), signed >> 1]


def keys_with_positions(keys: Expr, axis: int) -> list[Expr]:
    """Unsigned keys in order, and where each was."""
    order, bits = positions_along(keys.shape, axis), key_bits(keys.dtype)
    ascending, order = _pairs(_together(keys, axis), bits, order, keys.shape[axis], axis)
    return [cast(ascending, keys.dtype), order]


def with_values(x: Expr, values: Expr, axis: int) -> list[Expr]:
    """Two real arrays, in the order of the first. Ties are in no set order, and -0.0 becomes 0.0."""
    keys, carried = (masked_key(_together(each, axis), None) for each in (x, values))
    if key_bits(x.dtype) + (shift := key_bits(values.dtype)) > 64:
        keys, carried = _sorted([keys, carried], axis)
    else:
        [words] = _sorted([cast(keys, U64) << shift | cast(carried, U64)], axis)
        keys, carried = words >> shift, words & (1 << shift) - 1
    return [cast(value_of(key, each.dtype), each.dtype) for key, each in ((keys, x), (carried, values))]


def unsorted(integers: Expr, limit: int, order: Expr) -> Expr:
    """A vector of integers from 0 up to `limit`, each moved to the position that `order` has beside it."""
    return _pairs(cast(order, U64), (order.shape[0] - 1).bit_length(), integers, limit, 0)[1]


def sorted_positions(x: Expr, limit: int) -> list[Expr]:
    """A vector of integers from 0 up to `limit` in order, and where each was."""
    keys, order = _pairs(cast(x, U64), (limit - 1).bit_length(), positions_along(x.shape, 0), x.shape[0], 0)
    return [cast(keys, I64), order]


def put_back(values: Expr, order: Expr) -> Expr:
    """As `unsorted`, for values of any dtype. They keep their bits."""
    if values.dtype.itemsize > 4:
        return _sorted([order, values], 0)[1]
    words = reinterpreted(values, unsigned(values.dtype))
    moved = unsorted(words, 2 ** (8 * words.dtype.itemsize), order)
    return reinterpreted(cast(moved, words.dtype), values.dtype)


def _pairs(keys: Expr, bits: int, integers: Expr, limit: int, axis: int) -> list[Expr]:
    """Unsigned keys that have so many `bits` in order, and some integers from 0 up to `limit` with them.

    Among equal keys the integers must rise. Where both fit in one word, that word alone is sorted.
    """
    if bits + (shift := max(limit - 1, 1).bit_length()) > 64:
        return _sorted([keys, integers], axis)
    [words] = _sorted([cast(keys, U64) << shift | cast(integers, U64)], axis)
    return [words >> shift, cast(words & (1 << shift) - 1, I64)]


def _together(x: Expr, axis: int) -> Expr:
    return with_slices_together(x, (axis,), min(x.shape[axis], run_length(x.shape[axis])))


def _reversed(x: Expr, axis: int) -> Expr:
    return sliced(x, axis, None, None, -1)


def _sorted(columns: Sequence[Expr], axis: int) -> list[Expr]:
    """The columns, in the order of the first."""
    shape, n = columns[0].shape, columns[0].shape[axis]
    if n == 1 or not math.prod(shape):
        return list(columns)
    columns = [_together(x, axis) for x in columns]
    if n <= run_length(n):
        return _in_blocks(columns, axis)
    order = [*(k for k in range(len(shape)) if k != axis), axis]
    keys, *rest = columns = [transpose(x, order) for x in columns]
    count = -(-n // run_length(n))
    spacing = math.isqrt(n // count // 4)  # all the samples are then a few times what one task leaves over
    runs = Runs(len(shape) - 1, count, -(-n // (count * spacing)) * spacing)
    keys, *rest = runs.cut(columns, len(columns))
    keys = where(runs.within(columns[0].shape, 0, n), keys, _largest(keys.dtype))
    ordered = _in_blocks([keys, *rest], len(shape))
    if math.prod(shape) == n:  # a second run in a block would only take more memory
        ordered = [with_grid(x, (*[1] * len(shape), -1)) for x in ordered]
    merged = [
        node(Op.MERGE, tuple(ordered), x.dtype, Merge(spacing, n), x.shape) for n, x in enumerate(columns)
    ]
    merged = [node(Op.DENSE, (x,), x.dtype, None, x.shape) if x.sparse else x for x in merged]
    return [transpose(x, np.argsort(order).tolist()) for x in merged]


def _in_blocks(columns: Sequence[Expr], axis: int) -> list[Expr]:
    name = LibraryName.SORT if len(columns) == 1 else LibraryName.SORT_PAIRS
    parts = (LibraryPart(name, frozenset(), frozenset({axis}), n) for n in range(len(columns)))
    return [
        whole_along(elementwise(Op.LIBRARY, columns, x.dtype, part), axis)
        for x, part in zip(columns, parts, strict=True)
    ]


def _largest(dtype: DType) -> Expr:
    """What the last run is filled up with. It comes after every value that equals it."""
    nan = complex(math.nan, math.nan) if dtype.kind == "c" else math.nan
    return const(bounds(dtype)[1] if is_exact(dtype) else nan, dtype)
