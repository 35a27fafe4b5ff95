"""Rearrangements that an index map cannot express: reshapes, lists of positions, windows and joins."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.ir.attributes import Positions, Regroup, Windows
from ndfold.ir.indexing import MAX_SIZE, Shape, along, axes_of, checked_shape, identity, point
from ndfold.ir.node import Expr, as_one_view, broadcast, const, node, scalar, view
from ndfold.ir.operations import positions, source
from ndfold.ir.ops import ELEMENTWISE, Op
from ndfold.ir.regrouping import is_short, regroup_node, regrouped
from ndfold.ir.rewriting import rewrite, walk

# A stage reads these as it reads a source.
REARRANGEMENTS = (Op.REGROUP, Op.CONCAT, Op.WINDOWS, Op.STITCH, Op.COMPRESS, Op.INSERT, Op.LOOKUP)


def _operands(x: Expr) -> Sequence[Expr]:
    return x.args if x.op in ELEMENTWISE else ()


def _with_leaves(formula: Expr, leaves: Mapping[Expr, Expr], shape: Shape) -> Expr:
    """An elementwise formula on other arrays, which have this shape."""

    def rule(x: Expr, args: list[Expr]) -> Expr:
        if x in leaves:
            return leaves[x]
        return view(x.args[0], x.attr, shape) if _is_number(x) else x.with_args(args, shape)

    return rewrite([formula], rule, _operands)[0]


def _is_number(x: Expr) -> bool:
    """Whether `x` is one value, broadcast."""
    return x.op is Op.VIEW and all(axis_map.axis is None for axis_map in x.attr)


def reshape(x: Expr, shape: Shape) -> Expr:
    """The same elements in C order."""
    if math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"Cannot reshape {math.prod(x.shape):,} elements of shape {x.shape} into {shape}.")
    if not math.prod(shape):
        return broadcast(const(0, x.dtype), shape)
    while x.op is Op.REGROUP and x.attr.listed is None:
        x = x.args[0]
    long = [axis for axis, n in enumerate(shape) if n != 1]
    if [shape[axis] for axis in long] == [n for n in x.shape if n != 1]:
        targets = iter(long)
        return view(x, tuple(point(0) if n == 1 else along(next(targets), range(n)) for n in x.shape), shape)
    if (direct := _with_reshaped_leaves(x, shape)) is not None:
        return direct
    start = 0
    for old, new in _groups(x.shape, shape):
        x = x if old == new else regrouped(x, Regroup(start, old, new))
        start += len(new)
    return x


def _groups(old: Shape, new: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The shortest runs of axes that hold the same elements in both shapes."""
    while old:
        i = j = 1
        while (a := math.prod(old[:i])) != (b := math.prod(new[:j])):
            i, j = i + (a < b), j + (b < a)
        if math.prod(old[i:]) == 1:
            i, j = len(old), len(new)
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]


def _with_reshaped_leaves(root: Expr, shape: Shape) -> Expr | None:
    """The same formula on leaves that take the new shape themselves, if all of them can."""
    leaves: dict[Expr, Expr] = {}
    for x in walk([root], _operands):
        if x.op is Op.INDEX and x is positions(x.shape):
            leaves[x] = positions(shape)
        elif x.op is Op.SOURCE and (stored := x.attr.reshaped(shape)) is not None:
            leaves[x] = source(stored)
        elif x.op not in ELEMENTWISE and not _is_number(x):
            return None
    return _with_leaves(root, leaves, shape)


def take(x: Expr, indices: NDArray[Any], axis: int) -> Expr:
    """`x` with `axis` replaced by the axes of `indices`, which must lie within it."""
    shape = checked_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), itemsize=0)
    if not math.prod(shape):
        return broadcast(scalar(0, x.dtype), shape)
    if not 0 <= indices.min() <= indices.max() < x.shape[axis]:
        raise IndexError(f"An index is out of bounds for axis {axis} with size {x.shape[axis]}.")
    how = Regroup(axis, (x.shape[axis],), indices.shape, Positions(indices))
    if not axis and is_short(how) and _merges_first_axes(x):
        found = _points_beneath(x.args[0], np.unravel_index(indices, x.attr.old))
        if found is not None:
            return found
    return regrouped(x, how)


def _merges_first_axes(x: Expr) -> bool:
    """Whether it is a reshape that makes one axis of the first few, and leaves the rest."""
    if x.op is not Op.REGROUP or x.attr.listed is not None:
        return False
    return not x.attr.start and len(x.attr.new) == 1 < len(x.attr.old)


def at_points(x: Expr, indices: Sequence[NDArray[Any]]) -> Expr:
    """``x[*indices]``, for valid indices of one shape."""
    count = len(indices)
    if count == 1:
        return take(x, indices[0], 0)
    if not indices[0].size:
        return broadcast(scalar(0, x.dtype), (*indices[0].shape, *x.shape[count:]))
    if (found := _points_beneath(x, indices)) is not None:
        return found
    if math.prod(x.shape[:count]) > MAX_SIZE:  # the positions that are named have fewer combinations
        distinct, indices = zip(*(np.unique(each, return_inverse=True) for each in indices), strict=True)
        for axis, listed in enumerate(distinct):
            x = take(x, listed, axis)
    lengths = x.shape[:count]
    flat = np.asarray(np.ravel_multi_index(indices, lengths))
    if x.sparse and count == len(x.shape):  # where a reshape would copy every entry
        return regroup_node(x, Regroup(0, lengths, flat.shape, Positions(flat)))
    return take(reshape(x, (math.prod(lengths), *x.shape[count:])), flat, 0)


def _points_beneath(x: Expr, indices: Sequence[NDArray[Any]]) -> Expr | None:
    """Points of a view, as a view of points. Flat positions in the view would be read one at a time."""
    if x.op is not Op.VIEW or x.sparse:
        return None
    count, shape = len(indices), indices[0].shape
    leading = max((k + 1 for k, p in enumerate(x.attr) if p.axis in range(count)), default=0)
    if not leading or any(p.axis not in (None, *range(count)) for p in x.attr[:leading]):
        return None
    beneath = [
        np.full(shape, p.source.start) if p.axis is None else p.source.start + p.source.step * indices[p.axis]
        for p in x.attr[:leading]
    ]
    rest = (p if p.axis is None else p._replace(axis=p.axis - count + len(shape)) for p in x.attr[leading:])
    return view(
        at_points(x.args[0], [*map(np.asarray, beneath)]),
        (*identity(shape), *rest),
        (*shape, *x.shape[count:]),
    )


def take_in_place(x: Expr, indices: NDArray[Any], axis: int) -> Expr:
    """As `take`, for valid positions that lie close together. The list stays above all the work in `x`."""
    return regroup_node(x, Regroup(axis, (x.shape[axis],), indices.shape, Positions(indices)))


def compress(x: Expr, mask: Expr, totals: Expr, run: int, count: int) -> Expr:
    """The `count` rows that `mask` selects. `totals` says how many come before each run of `run` rows."""
    shape = (count, *x.shape[1:])
    if not math.prod(shape):
        return broadcast(scalar(0, x.dtype), shape)
    return node(Op.COMPRESS, (x, mask, totals), x.dtype, run, shape)


def insert(old: Expr, new: Expr, places: Expr) -> Expr:
    """The rows of two arrays that are not empty. The new ones have these ascending `places` in the result."""
    shape = checked_shape((old.shape[0] + new.shape[0], *old.shape[1:]), itemsize=0)
    return node(Op.INSERT, (old, new, places), old.dtype, None, shape)


def looked_up(table: Expr, index: Expr) -> Expr:
    """``table[index]``, where the index is not known yet. The table is computed first, and kept."""
    kept = table if table.op is Op.SOURCE and table.attr.in_memory else materialized(table)
    return looked_up_in_place(kept, index)


def looked_up_in_place(table: Expr, index: Expr, ascends: bool = False) -> Expr:
    """As `looked_up`, but each block of the index reads the parts of the table that it names."""
    shape = checked_shape((*index.shape, *table.shape[1:]), itemsize=0)
    return node(Op.LOOKUP, (table, index), table.dtype, ascends, shape)


def materialized(x: Expr) -> Expr:
    return node(Op.MATERIALIZE, (x,), x.dtype, None, x.shape)


def exchanged(x: Expr, order: Sequence[int]) -> Expr:
    """`x`, materialized for readers whose blocks lie across its own. Its axes lie in `order`."""
    return node(Op.MATERIALIZE, (x,), x.dtype, tuple(order), x.shape)


def windows(x: Expr, axis: int, count: int, length: int, start: int = 0, step: int = 1) -> Expr:
    """`x` with two axes in the place of one: `count` windows that start `step` apart, and their elements."""
    shape = checked_shape((*x.shape[:axis], count, length, *x.shape[axis + 1 :]), itemsize=0)
    if not math.prod(shape):
        return broadcast(const(0, x.dtype), shape)
    # Runs of what is the same all along the axis are a broadcast. A view of windows stays recognisable.
    if step > 1 and x.op is Op.VIEW and axis not in axes_of(x.attr):
        moved = (p._replace(axis=p.axis + 1) if (p.axis or 0) > axis else p for p in x.attr)
        return view(x.args[0], tuple(moved), shape)
    return node(Op.WINDOWS, (x,), x.dtype, Windows(axis, start, step), shape)


def arrays_in(formulas: Sequence[Expr]) -> list[Expr]:
    """What some elementwise formulas are made from, other than numbers."""
    return [x for x in walk(formulas, _operands) if x.op not in ELEMENTWISE and not _is_number(x)]


def with_leaves_changed(
    roots: Sequence[Expr], leaves: Sequence[Expr], change: Callable[[Expr], Expr]
) -> list[Expr]:
    """Elementwise formulas of one shape, with `change` applied to `leaves` and to any other array in them."""

    def operands(x: Expr) -> Sequence[Expr]:
        return () if x in leaves else _operands(x)

    return rewrite(roots, lambda x, args: x.with_args(args, args[0].shape) if args else change(x), operands)


def concat(parts: Sequence[Expr], axis: int) -> Expr:
    """Arrays of one dtype, end to end along `axis`."""
    first = parts[0].shape
    for part in parts:
        others = zip(part.shape, first, strict=False)
        if len(part.shape) != len(first) or any(n != m for k, (n, m) in enumerate(others) if k != axis):
            raise ValueError(f"Shapes {first} and {part.shape} cannot be joined along axis {axis}.")
    length = sum(part.shape[axis] for part in parts)
    shape = checked_shape((*first[:axis], length, *first[axis + 1 :]), itemsize=0)
    if not math.prod(shape):
        return broadcast(const(0, parts[0].dtype), shape)
    # Appending in a loop stays one level deep.
    flat = (each for p in parts for each in (p.args if p.op is Op.CONCAT and p.attr == axis else [p]))
    # A join reads one view of a source as it is, where a view of a view would take a program.
    args = tuple(as_one_view(part) for part in flat if part.shape[axis])
    return args[0] if len(args) == 1 else node(Op.CONCAT, args, parts[0].dtype, axis, shape)
