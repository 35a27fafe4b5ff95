"""The values of given ranks in each group, by a radix selection, which needs no list of positions.

Each pass counts the next digit of those keys that start as the wanted one does. That is a grouped count,
whose label is made of the element's group and its digit.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ndfold.forms.groups import Groups
from ndfold.forms.monoids import counter
from ndfold.forms.prefixes import Prefixes
from ndfold.forms.runs import sliced
from ndfold.forms.segments import Labels, segmented
from ndfold.ir.dtypes import BOOL, F64, I32, is_exact
from ndfold.ir.functions import equal, isnan, maximum
from ndfold.ir.indexing import Shape, along
from ndfold.ir.node import Expr, broadcast, cast, const, scalar, view, where
from ndfold.ir.operations import indexed, positions, transpose
from ndfold.ir.rearranging import concat, looked_up, materialized, reshape
from ndfold.reductions.apply import reduced
from ndfold.reductions.order import key_bits, masked_key, value_of
from ndfold.reductions.quantile_methods import rank_of
from ndfold.reductions.sums import Sum

MOST_BINS = 2**22  # of one pass, over all groups and ranks
WIDEST = 16  # the bits of a digit


def digit_bits(slices: int, quantiles: int) -> int:
    """The widest digit for which there is room."""
    return min((MOST_BINS // (2 * quantiles * slices)).bit_length() - 1, WIDEST)


def neighbours_by_digits(form: Groups, x: Expr, mask: Expr | None, q: list[float], method: str) -> list[Expr]:
    """The values below and above each quantile of each group, along a new last axis, and how many count."""
    kept = [k for k in range(len(x.shape)) if k not in form.axes]
    shape = (*(x.shape[k] for k in kept), form.groups)
    labels = cast(_placed(form.labels, form.axes, x.shape), I32)
    counts, own = labels >= 0 if mask is None else (labels >= 0) & mask, maximum(labels, 0)
    if math.prod(shape[:-1]) > 1:
        own += cast(_placed(positions(shape[:-1]), kept, x.shape), I32) * scalar(form.groups, I32)
    keys, count = _selected(x, counts, own, math.prod(shape), q, method)
    columns = [indexed(each, (..., None)) for each in (*keys, count)]
    low, high = (value_of(concat(columns[n : n + len(q)], 1), x.dtype) for n in (0, len(q)))
    order = [*range(form.place), len(kept), *range(form.place, len(kept)), len(shape)]
    return [transpose(reshape(each, (*shape, each.shape[1])), order) for each in (low, high, columns[-1])]


def _placed(x: Expr, axes: Sequence[int], shape: Shape) -> Expr:
    return view(x, tuple(along(k, range(shape[k])) for k in axes), shape)


def _selected(
    x: Expr, counts: Expr, own: Expr, slices: int, q: list[float], method: str
) -> tuple[list[Expr], Expr]:
    """For each slice, the keys below each quantile and then those above. `own` is each element's slice."""
    key, left = masked_key(x, None), key_bits(x.dtype)

    def tallied(chosen: Expr, digit: Expr, bins: int) -> Expr:
        labels = where(chosen, own * scalar(bins, I32) + digit, -1)
        operands = [broadcast(const(True, BOOL), x.shape), positions(x.shape)]
        joint = Labels(labels, tuple(range(len(x.shape))), slices * bins)
        return reshape(materialized(segmented(counter(math.prod(x.shape)), operands, joint)), (slices, bins))

    known: list[Expr] = []
    for passes in range(-(-left // digit_bits(slices, len(q))), 0, -1):
        bits = -(-left // passes)
        left, bins = left - bits, 2**bits
        digit = cast(key >> left, I32) & (bins - 1)
        if not known:  # NaN has a bin of its own, after the others, and makes the count 0
            first = tallied(counts, digit if is_exact(x.dtype) else where(isnan(x), bins, digit), bins + 1)
            count = materialized(where(indexed(first, (..., -1)) > 0, 0, _total(first)))
            ranks = [rank_of(method, scalar(each, F64), upper, count) for upper in (0, 1) for each in q]
            known, tallies = [const(0, key.dtype)] * len(ranks), [sliced(first, 1, 0, -1)] * len(ranks)
        else:
            starts = (equal(key >> (left + bits), looked_up(each, own)) for each in known)
            tallies = [tallied(counts & each, digit, bins) for each in starts]
        for n, tally in enumerate(tallies):
            totals = Prefixes(tally.shape, 1).reduced(Sum(), [tally], None)
            is_passed = totals <= indexed(ranks[n], (..., None))
            known[n] = materialized(known[n] << bits | cast(_total(is_passed), key.dtype))
            ranks[n] = materialized(ranks[n] - _total(tally, is_passed))
    return known, count


def _total(bins: Expr, mask: Expr | None = None) -> Expr:
    return reduced(Sum(), [bins], mask, 1, keepdims=False)
