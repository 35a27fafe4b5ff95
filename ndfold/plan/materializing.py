"""Choosing the intermediate arrays that an earlier stage computes and keeps.

A stage computes each value wherever it is wanted. In a loop whose steps each see the last one
through several shifted views, that multiplies the work at every step. So does a reshape whose blocks
each want a little of the axis of a sort or a scan, since they would each walk all of it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from ndfold.ir import rearranging
from ndfold.ir.node import Expr
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import REARRANGEMENTS
from ndfold.ir.rewriting import nodes, rewrite
from ndfold.plan.layout import LONGEST_SPAN, Layouts, chunk_span

SMALL = 2**24  # in bytes
# How many times over an array may be computed: a small one, and a reshape or join of any size.
SMALL_REPEATS, REARRANGEMENT_REPEATS = 12, 100
WALK_REPEATS = 8  # to walk an axis of this length once for each position costs about as much as to spill it
SMALL_NESTING, MAX_NESTING = 6, 24  # of reshapes and joins, which are read by recursion
_COSTLY = {Op.UPDATE, Op.WHOLE, *REARRANGEMENTS}


def with_materialized(roots: Sequence[Expr]) -> list[Expr]:
    """Equal expressions, with a `MATERIALIZE` node above each array that would be computed too often."""
    order = nodes(*roots)
    # For each array, how many of its elements are wanted through each view above it.
    wanted: dict[Expr, dict[Expr, float]] = defaultdict(dict)
    nesting: dict[Expr, int] = defaultdict(int)
    costly, materialized = set[Expr](), _cut_walks(order)
    for x in order:  # a formula of plain sources is no dearer to repeat than to read back
        if x.op in _COSTLY or any(arg in costly or (x.op is Op.VIEW and arg.args) for arg in x.args):
            costly.add(x)
    for x in reversed(order):
        size, ways = max(math.prod(x.shape), 1), wanted.pop(x, {})
        repeats, small = sum(ways.values()) / size, size * x.dtype.itemsize <= SMALL
        deepest = SMALL_NESTING if small else MAX_NESTING
        if (x.op in REARRANGEMENTS and (repeats > REARRANGEMENT_REPEATS or nesting[x] > deepest)) or (
            small and repeats > SMALL_REPEATS and x in costly and x.op not in (Op.VIEW, Op.REDUCE)
        ):
            materialized.add(x)
            nesting[x] = 0
        if not ways or x in materialized or x.op is Op.REDUCE:
            ways, repeats = {x: math.prod((x.args[0] if x.op is Op.REDUCE else x).shape)}, 1
        for place, arg in enumerate(x.args):
            nesting[arg] = max(nesting[arg], nesting[x] + (x.op in REARRANGEMENTS))
            if x.op is Op.VIEW:
                wanted[arg][x] = repeats * math.prod(len(axis_map.source) for axis_map in x.attr)
            elif x.op in REARRANGEMENTS or (x.op is Op.UPDATE and place):
                wanted[arg][x] = wanted[arg].get(x, 0) + repeats * min(math.prod(arg.shape), size)
            elif x.op is Op.REDUCE:  # siblings share their work
                wanted[arg][arg] = ways[x]
            else:
                wanted[arg].update(ways)
    if not materialized:
        return list(roots)

    def rule(x: Expr, args: list[Expr]) -> Expr:
        same = x.with_args(args)
        return rearranging.materialized(same) if x in materialized else same

    return rewrite(roots, rule)


def _cut_walks(order: Sequence[Expr]) -> set[Expr]:
    """The arrays that are made by a walk, and reshaped so that no block can hold the walk's axis."""
    layouts, walked, found = Layouts(), set[Expr](), set[Expr]()
    for x in order:
        if x.op is Op.WHOLE or (x.op not in (Op.REDUCE, Op.MATERIALIZE) and not walked.isdisjoint(x.args)):
            walked.add(x)
        if x.op is Op.REGROUP and x in walked and x.attr.listed is None:
            start, old, *_ = x.attr
            chunk, stop = layouts.of(x.args[0]).storage_chunks, start + len(old)
            span = chunk_span(old, chunk[start:stop]) * math.prod(chunk[:start] + chunk[stop:])
            is_deep = max(chunk[start : stop - 1], default=1) > WALK_REPEATS
            if is_deep and span > 2 * max(LONGEST_SPAN, math.prod(chunk)):
                found.add(x.args[0])
                walked.remove(x)
    return found
