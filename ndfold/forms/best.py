"""The best values along an axis: by merging each block's best, or by a sort if very many are wanted."""

from __future__ import annotations

from ndfold.forms.runs import sliced
from ndfold.forms.sorting import keys_with_positions
from ndfold.ir.node import Expr, broadcast, cast
from ndfold.ir.operations import indexed, squeeze, transpose
from ndfold.reductions.apply import reduced
from ndfold.reductions.order import TopK, merit_of, value_of_merit

MOST_MERGED = 2**18  # with more, to merge once for every block takes longer than to sort
MOST_SORTED = 2**10  # values for each one that is kept, since a sort needs temporary room for them all


def best(x: Expr, k: int, axis: int, largest: bool) -> list[Expr]:
    """The `k` best values in order, and their positions."""
    if k > MOST_MERGED and x.shape[axis] <= MOST_SORTED * k and not x.sparse:
        keys, places = (sliced(each, axis, 0, k) for each in keys_with_positions(~merit_of(x, largest), axis))
        return [cast(value_of_merit(~keys, x.dtype, largest), x.dtype), places]
    rank, spread = len(x.shape), broadcast(indexed(x, (..., None)), (*x.shape, k))
    swapped = [{axis: rank, rank: axis}.get(each, each) for each in range(rank + 1)]
    ranked = (reduced(TopK(largest, positions), [spread], None, axis, True) for positions in (False, True))
    return [squeeze(transpose(each, swapped), [rank]) for each in ranked]
