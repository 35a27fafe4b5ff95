"""Short lists of positions that could not move down to a stored array.

Beneath such a list, a join or a formula runs once for each stretch of positions. Only the planner knows
whether most of the list is wanted, so that something else is quicker.
"""

from __future__ import annotations

import math

import numpy as np

from ndfold.ir.indexing import Box
from ndfold.ir.node import Expr
from ndfold.ir.ops import ELEMENTWISE, Op
from ndfold.ir.rearranging import concat, materialized, take, take_in_place
from ndfold.ir.regrouping import is_short
from ndfold.ir.rewriting import walk
from ndfold.ordering import stable_order
from ndfold.plan.domain import LARGE_BLOCK
from ndfold.plan.jobs import WALKED
from ndfold.plan.lowering import EARLIER
from ndfold.stages.regroup import COMPUTE_COST

POSITIONS_PER_PART = 32  # to plan a part of a join takes as long as to read so many one by one
LARGEST_DEALT, LARGEST_KEPT = 2**28, 2**30  # in bytes
WALK_COST = 2**23  # as `COMPUTE_COST`, for a walk, which takes all of its axis for any part of it


def is_stranded(x: Expr) -> bool:
    """Whether it takes a short list of positions from a dense array that is computed, and not stored."""
    return x.op is Op.REGROUP and not x.sparse and is_short(x.attr) and bool(x.args[0].args)


def with_list_served(x: Expr, wanted: Box) -> Expr:
    """For an `x` that `is_stranded`, the same values in the form that gives the `wanted` box soonest."""
    [whole], (axis, old, new, _) = x.args, x.attr
    if 2 * math.prod(map(len, wanted[axis : axis + len(new)])) < math.prod(new):
        return x
    if whole.op is Op.CONCAT and whole.attr == axis and len(old) == 1:
        is_small = math.prod(map(len, wanted)) * x.dtype.itemsize <= LARGEST_DEALT
        return _dealt(x) if is_small and math.prod(new) >= POSITIONS_PER_PART * len(whole.args) else x
    return x.with_args([_kept(whole)]) if _computes_it_all(x) else x


def _kept(x: Expr) -> Expr:
    """It is computed before any reshape, in the blocks that suit it."""
    is_reshape = x.op is Op.REGROUP and x.attr.listed is None
    return x.with_args([_kept(x.args[0])]) if is_reshape else materialized(x)


def _computes_it_all(x: Expr) -> bool:
    """Whether one or two tasks would take longer for the stretches than all threads would for the whole."""
    [whole], (_, old, _, listed) = x.args, x.attr
    size = math.prod(whole.shape)
    if not math.prod(x.shape) <= LARGE_BLOCK < size <= LARGEST_KEPT // x.dtype.itemsize:
        return False
    ops = {each.op for each in walk([whole], lambda each: () if each.op in EARLIER else each.args)}
    if ops.isdisjoint([*ELEMENTWISE, *WALKED, Op.UPDATE]):
        return False
    each = COMPUTE_COST if ops.isdisjoint(WALKED) else WALK_COST
    gaps = np.diff(np.sort(listed.values, None)) * (size // math.prod(old))
    return 2 * int(np.minimum(gaps, each).sum()) >= size


def _dealt(x: Expr) -> Expr:
    """Each part gives its rows in ascending order. Those are kept, and then put in the list's order."""
    [joined], (axis, _, new, listed) = x.args, x.attr
    order = stable_order(listed.values.ravel())
    ascending = listed.values.ravel()[order]
    starts = np.cumsum([0, *(part.shape[axis] for part in joined.args[:-1])])
    lists = np.split(ascending, ascending.searchsorted(starts[1:]))
    parts = [
        take(part, own - start, axis) for part, own, start in zip(joined.args, lists, starts, strict=True)
    ]
    return take_in_place(materialized(concat(parts, axis)), stable_order(order).reshape(new), axis)
