"""Dealing a list of positions out to the parts of a join, so that each part can read its rows together."""

from __future__ import annotations

import math

import numpy as np

from ndfold.ir.indexing import Box
from ndfold.ir.node import Expr
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import concat, materialized, take, take_in_place
from ndfold.ir.regrouping import is_short
from ndfold.ordering import stable_order

# Beneath a list, a join takes Python's time for each position. To plan a part takes as long as so many.
POSITIONS_PER_PART = 32
LARGEST_DEALT = 2**28  # in bytes. A larger result is left to an exchange


def may_be_dealt(x: Expr) -> bool:
    """Whether it is a list along a join that has enough positions, and yet wants few of the join's."""
    if x.op is not Op.REGROUP or x.sparse or not is_short(x.attr):
        return False
    [joined], (axis, old, new, _) = x.args, x.attr
    is_along = joined.op is Op.CONCAT and joined.attr == axis and len(old) == 1
    return is_along and math.prod(new) >= POSITIONS_PER_PART * len(joined.args)


def repays_dealing(x: Expr, wanted: Box) -> bool:
    """All of the list is computed, so most of it must be wanted."""
    axis, _, new, _ = x.attr
    is_most = 2 * math.prod(map(len, wanted[axis : axis + len(new)])) >= math.prod(new)
    return is_most and math.prod(map(len, wanted)) * x.dtype.itemsize <= LARGEST_DEALT


def dealt(x: Expr) -> Expr:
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
