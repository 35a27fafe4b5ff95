"""A join of many slices of one array, as one list of positions.

Each part of a join takes a search for its entries, or a plan if it is computed. A list takes one for all.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np

from ndfold.ir.indexing import AxisMap, IndexMap, along, axes_of, identity
from ndfold.ir.node import Expr, as_one_view, view
from ndfold.ir.ops import ELEMENTWISE, Op
from ndfold.ir.rearranging import take
from ndfold.ir.rewriting import rewrite, walk

FEWEST_PARTS = 16
# Positions in a part, on average, and in all. Longer parts are as quick one by one, and need no list.
LONGEST_PART, LONGEST_LIST = 2**11, 2**22

Parts = tuple[Expr, ...]  # what each part of the join has in the same place of its formula


def as_listed(join: Expr) -> Expr | None:
    """The same values, if all its parts are one elementwise formula of slices of the same arrays."""
    axis, count = join.attr, len(join.args)
    if count < FEWEST_PARTS or join.shape[axis] > min(LONGEST_PART * count, LONGEST_LIST):
        return None
    operands = cache(_operands)
    leaves: dict[Parts, Expr] = {}
    for parts in walk([join.args], operands):
        if not operands(parts):
            if (listed := _listed(parts, axis, join)) is None:
                return None
            leaves[parts] = listed

    def build(parts: Parts, args: list[Expr]) -> Expr:
        return _seen(parts[0])[0].with_args(args, join.shape) if args else leaves[parts]

    return rewrite([join.args], build, operands)[0]


def _seen(x: Expr) -> tuple[Expr, IndexMap]:
    """What lies beneath its views, and how it sees that."""
    x = as_one_view(x)
    return (x.args[0], x.attr) if x.op is Op.VIEW else (x, identity(x.shape))


def _operands(parts: Parts) -> Sequence[Parts]:
    """Their operands, if the parts are the same elementwise op of different ones."""
    first = _seen(parts[0])[0]
    if first.op not in ELEMENTWISE:
        return ()
    seen = list(map(_seen, parts))
    is_alike = all((x.op, x.dtype, x.attr) == (first.op, first.dtype, first.attr) for x, _ in seen)
    if not is_alike or all(x is first for x, _ in seen):
        return ()
    rows = (
        x.args if x is part else [view(arg, index_map, part.shape) for arg in x.args]
        for part, (x, index_map) in zip(parts, seen, strict=True)
    )
    return list(zip(*rows, strict=True))


def _listed(parts: Parts, axis: int, join: Expr) -> Expr | None:
    """The parts joined, if they are views of one array that differ only in what they show along `axis`."""
    arrays, maps = zip(*map(_seen, parts), strict=True)
    if len(set(arrays)) > 1:
        return None
    array, first = arrays[0], maps[0]
    columns: list[tuple[AxisMap, ...]] = list(zip(*maps, strict=True))
    moving = [k for k, column in enumerate(columns) if first[k].axis == axis or len(set(column)) > 1]
    if not moving:
        return view(array, first, join.shape)
    [k, *others], lengths = moving, [part.shape[axis] for part in parts]
    spans = [p.source for p in columns[k]]
    if others or not axes_of(columns[k]) <= {axis} or list(map(len, spans)) != lengths:
        return None
    starts, steps = np.array([(span.start, span.step) for span in spans]).T
    within = np.arange(join.shape[axis]) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    positions = np.repeat(starts, lengths) + np.repeat(steps, lengths) * within
    box = [range(array.shape[k]) if n == k else p.source for n, p in enumerate(first)]
    taken = take(view(array, tuple(map(along, range(len(box)), box)), tuple(map(len, box))), positions, k)
    placed = (along(axis if n == k else p.axis or 0, range(taken.shape[n])) for n, p in enumerate(first))
    return view(taken, tuple(placed), join.shape)
