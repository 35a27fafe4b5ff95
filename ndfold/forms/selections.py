"""A reduction of what a mask selects, as in ``x[x > 0].mean()``, with the mask as its ``where``.

The selected elements are then never gathered.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from ndfold.ir.indexing import axes_of, identity
from ndfold.ir.node import Expr, node, view
from ndfold.ir.ops import COMPARISONS, NUMBERS, Op
from ndfold.ir.rearranging import arrays_in, with_leaves_changed
from ndfold.ir.rewriting import nodes, walk
from ndfold.reductions.declaration import LibraryOp, traced

_ROUNDED_ALIKE = {
    *(Op.SOURCE, Op.VIEW, Op.REGROUP, Op.INDEX, Op.CAST, Op.ABSOLUTE, Op.ISNAN, Op.ISFINITE),
    *(Op.INVERT, Op.BITWISE_AND, Op.BITWISE_OR, *COMPARISONS, *NUMBERS),
}


def rounds_alike(mask: Expr) -> bool:
    """Whether a mask has the same values in any loop, on any backend."""
    return all(x.op in _ROUNDED_ALIKE for x in nodes(mask))


def may_raise(formulas: Sequence[Expr], leaves: Collection[Expr]) -> bool:
    """Whether some values of their `leaves` would make formulas raise."""
    steps = walk(formulas, lambda x: () if x in leaves else x.args)
    return any(x.op is Op.REQUIRE or (x.op is Op.POWER and x.dtype.kind == "i") for x in steps)


def by_mask(result: Expr) -> Expr | None:
    """What a `REDUCE` gives, if it is over all that one mask selects."""
    (reduction, axes, masked), operands = result.attr, result.args
    arrays = [x for x in arrays_in(operands) if x.op is not Op.VIEW or 0 in axes_of(x.attr)]
    if 0 not in axes or not arrays or any(x.op is not Op.COMPRESS for x in arrays):
        return None
    rows, mask, totals = arrays[0].args
    if any(x.args[1] is not mask for x in arrays) or not rounds_alike(mask) or _skips_most_runs(totals):
        return None
    if isinstance(reduction, LibraryOp) or traced(result).positional or may_raise(operands, arrays):
        return None

    def unselected(x: Expr) -> Expr:
        return x.args[0] if x in arrays else view(x.args[0], x.attr, rows.shape)

    args = with_leaves_changed(operands, [], unselected)
    counts = view(mask, identity(mask.shape), rows.shape)
    args = [*args[:-1], args[-1] & counts] if masked else [*args, counts]
    return node(Op.REDUCE, tuple(args), result.dtype, result.attr._replace(masked=True), result.shape)


def _skips_most_runs(totals: Expr) -> bool:
    """Then to gather the selection reads much less of the array."""
    counts = np.diff(totals.attr.load())
    return 2 * int(np.count_nonzero(counts)) < len(counts)
