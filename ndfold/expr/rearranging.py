"""Rearrangements that picks cannot express: reshaping, taking by a list of positions, and joining."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.expr.indexing import Shape, along, checked_shape, dense_strides, point
from ndfold.expr.node import Expr, broadcast, const, node, scalar, view, walk
from ndfold.expr.operations import positions, source
from ndfold.expr.ops import UFUNCS

FEEDS = ("regroup", "concat")  # a pass reads these as it reads a source
_ELEMENTWISE = {*UFUNCS, "cast", "bitcast", "where", "real", "imag", "complex"}


class Listed:
    """Positions that no one else can change. They are neither hashed nor compared."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = np.array(values, np.int64, order="C")
        self.token = np.random.SeedSequence().entropy

    def __repr__(self) -> str:
        return f"Listed({self.token})"


class Regroup(NamedTuple):
    """The axes from `start`, with lengths `old`, become `new`.

    The flat position p among the new ones shows the flat position ``listed[p]``, or p, among the old.
    """

    start: int
    old: Shape
    new: Shape
    listed: Listed | None = None


def regrouped(x: Expr, how: Regroup) -> Expr:
    shape = (*x.shape[: how.start], *how.new, *x.shape[how.start + len(how.old) :])
    shape = checked_shape(shape, itemsize=0)
    # A formula of one stored array, such as its decoding, is applied afterwards, where it fuses.
    base = x.args[0] if x.op == "view" else x
    formula = walk([base], lambda e: e.args if e.op in _ELEMENTWISE else ())
    arrays = [e for e in formula if e.op not in _ELEMENTWISE and not _is_number(e)]
    if base.op not in _ELEMENTWISE or x.sparse or [e.op for e in arrays] != ["source"]:
        return node("regroup", (x,), x.dtype, how, shape)
    seen = view(arrays[0], x.attr, x.shape) if x.op == "view" else arrays[0]
    made = {arrays[0]: node("regroup", (seen,), seen.dtype, how, shape)}
    for e in formula:
        if e.op in _ELEMENTWISE:
            made[e] = node(e.op, tuple(made[arg] for arg in e.args), e.dtype, e.attr, shape)
        elif _is_number(e):
            made[e] = view(e.args[0], e.attr, shape)
    return made[base]


def _is_number(x: Expr) -> bool:
    """Whether it is one value, broadcast."""
    return x.op == "view" and all(pick.axis is None for pick in x.attr)


def reshape(x: Expr, shape: Shape) -> Expr:
    """The same elements in C order."""
    if math.prod(shape) != math.prod(x.shape):
        raise ValueError(f"Cannot reshape {math.prod(x.shape):,} elements of shape {x.shape} into {shape}.")
    if not math.prod(shape):
        return broadcast(const(0, x.dtype), shape)
    while x.op == "regroup" and x.attr.listed is None:
        x = x.args[0]
    long = [axis for axis, n in enumerate(shape) if n != 1]
    if [shape[axis] for axis in long] == [n for n in x.shape if n != 1]:
        places = iter(long)
        return view(x, tuple(point(0) if n == 1 else along(next(places), range(n)) for n in x.shape), shape)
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
    made: dict[Expr, Expr] = {}
    for x in walk([root], lambda e: e.args if e.op in _ELEMENTWISE else ()):
        if x.op in _ELEMENTWISE:
            made[x] = node(x.op, tuple(made[arg] for arg in x.args), x.dtype, x.attr, shape)
        elif _is_number(x):
            made[x] = view(x.args[0], x.attr, shape)
        elif x.op == "index" and x.attr == (0, tuple(enumerate(dense_strides(x.shape)))):
            made[x] = positions(shape)
        elif x.op == "source" and (stored := x.attr.reshaped(shape)) is not None:
            made[x] = source(stored)
        else:
            return None
    return made[root]


def take(x: Expr, indices: NDArray[Any], axis: int) -> Expr:
    """`x` with `axis` replaced by the axes of `indices`, which must lie within it."""
    shape = checked_shape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), itemsize=0)
    if not math.prod(shape):
        return broadcast(scalar(0, x.dtype), shape)
    if not 0 <= indices.min() <= indices.max() < x.shape[axis]:
        raise IndexError(f"An index is out of bounds for axis {axis} with size {x.shape[axis]}.")
    return regrouped(x, Regroup(axis, (x.shape[axis],), indices.shape, Listed(indices)))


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
    flat = (each for p in parts for each in (p.args if (p.op, p.attr) == ("concat", axis) else [p]))
    args = tuple(part for part in flat if part.shape[axis])
    return args[0] if len(args) == 1 else node("concat", args, parts[0].dtype, axis, shape)
