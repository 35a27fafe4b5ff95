"""Quantiles and the best few values of a sparse array, as the keys at some ranks of each slice."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ndfold.backends.columns import Columnwise
from ndfold.ir.dtypes import BOOL, I64, U64, DType, is_exact
from ndfold.ir.functions import equal, isnan
from ndfold.ir.indexing import MAX_SIZE
from ndfold.ir.node import Expr, bitcast, broadcast, cast, const, scalar, where
from ndfold.ir.operations import indexed, positions
from ndfold.ir.program import ENTRIES
from ndfold.ir.rearranging import concat
from ndfold.reductions import order
from ndfold.reductions.apply import reduced
from ndfold.reductions.conditions import AnyTrue
from ndfold.reductions.quantile_methods import rank_of
from ndfold.reductions.sums import Sum
from ndfold.sparse.formula import Formula, is_constant, value_of
from ndfold.sparse.pattern import Pattern
from ndfold.sparse.reducing import dense_output, stored_order
from ndfold.stages.sparse.batches import BATCH_SLICES
from ndfold.stages.sparse.ranking import Ranker
from ndfold.stages.sparse.stage import Sizes, SparseStage

RANKED = (order.Select, order.FirstDigit, order.TopK)
SORTING_BYTES = 80  # for each entry of the slices that are being sorted
RANK_BYTES = 64  # for each of their ranks
_SIGN = 2**63

# Given ranks along a last axis and whether positions are wanted, it gives what each slice has there.
Finder = Callable[[Expr, bool], list[Expr]]


def keys_of(x: Expr) -> Expr:
    """For one of the `RANKED` reductions, int64 keys that ascend in its order, without its trailing axes."""
    reduction, (values, mask) = x.attr.reduction, _inputs(x)
    key = order.masked_key(values, mask)
    if isinstance(reduction, order.TopK) and reduction.largest:
        turned = _last(values.dtype) - key
        key = turned if is_exact(values.dtype) else where(isnan(values), key, turned)
    return bitcast(cast(key, U64) ^ const(_SIGN, U64), I64)


def _inputs(x: Expr) -> tuple[Expr, Expr | None]:
    first = (..., *[0] * x.attr.reduction.trailing)
    return indexed(x.args[0], first), indexed(x.args[-1], first) if x.attr.masked else None


def _last(dtype: DType) -> int:
    return (1 << order.key_bits(dtype)) - 1


def _unsigned(key: Expr) -> Expr:
    return bitcast(key, U64) ^ const(_SIGN, U64)


def can_rank(formula: Formula, axes: Sequence[int], room: int) -> bool:
    """Whether the formula of some keys has one background, and its fullest slice can be sorted in `room`."""
    length = math.prod(formula.shape[axis] for axis in axes)
    return (
        bool(formula.operands)
        and is_constant(formula.backgrounds[0])
        and 1 < length <= MAX_SIZE
        and SORTING_BYTES * min(length, sum(array.most_entries for array, _ in formula.operands)) <= room
    )


def by_ranks(x: Expr, find: Finder) -> Expr:
    """The value of one of the `RANKED` reductions.

    The first pass of a radix selection is given whole keys, which the later ones then only hand on.
    """
    (reduction, axes, _), (values, mask) = x.attr, _inputs(x)
    rank, dtype = len(values.shape), values.dtype
    if isinstance(reduction, order.TopK):
        key, places = find(positions(x.shape[-1:]), True)
        key = _unsigned(key)
        value = order.value_of(_last(dtype) - key if reduction.largest else key, dtype)
        value = value if is_exact(dtype) else where(equal(key, _last(dtype)), math.nan, value)
        return places if reduction.positions else cast(value, x.dtype)

    def given(number: int) -> Expr:
        """An argument that varies only along the first of the trailing axes."""
        return indexed(x.args[number], (*[0] * rank, slice(None), *[0] * (reduction.trailing - 1)))

    count = scalar(math.prod(values.shape[axis] for axis in axes), I64)
    if mask is not None:
        count = indexed(reduced(Sum(), [mask], None, axes, keepdims=True), (..., None))
    if reduction.wanted == "count":
        is_nan = broadcast(const(False, BOOL), values.shape) if is_exact(dtype) else isnan(values)
        has_nan = reduced(AnyTrue(), [is_nan if mask is None else is_nan & mask], None, axes, keepdims=True)
        found = where(indexed(has_nan, (..., None)), 0, count)
    elif isinstance(reduction, order.NextDigit):
        return (
            indexed(x.args[1], tuple(slice(n) for n in x.shape)) if reduction.wanted == "key" else _unused(x)
        )
    elif isinstance(reduction, order.Select):
        ranks = [rank_of(reduction.method, given(1), upper, count) for upper in (0, 1)]
        [both], half = find(concat(ranks, len(ranks[0].shape) - 1), False), x.shape[-1]
        found = _unsigned(
            indexed(both, (..., slice(half) if reduction.wanted == "low" else slice(half, None)))
        )
    elif reduction.wanted == "rank":
        return _unused(x)
    else:
        found = _unsigned(find(rank_of(reduction.method, given(1), given(2), count), False)[0])
    return broadcast(indexed(cast(found, x.dtype), (..., *[None] * (reduction.trailing - 1))), x.shape)


def _unused(x: Expr) -> Expr:
    return broadcast(const(0, x.dtype), x.shape)


def ranking_order(formula: Formula, axes: Sequence[int], with_positions: bool) -> tuple[list[int], int]:
    """The kept axes in the result's order and then the reduced ones; and how many are kept."""
    stored = stored_order(formula)
    kept, inner = sorted(set(stored) - set(axes)), [axis for axis in stored if axis in axes]
    return [*kept, *(sorted(inner) if with_positions else inner)], len(kept)


def ranking_stage(pattern: Pattern, kept: int, ranks: Expr, with_positions: bool) -> SparseStage:
    """A stage whose outputs have a row for each slice. `ranks` has that too, or one row for all."""
    formula, width = pattern.formula, ranks.shape[1]
    program = Columnwise(pattern.columns(formula.values, ENTRIES), ENTRIES)
    ranker = Ranker(pattern.shape, kept, program, int(value_of(formula.backgrounds[0])), with_positions)
    slices, length = math.prod(pattern.shape[:kept]), math.prod(pattern.shape[kept:])
    outputs = [dense_output((slices, width), I64) for _ in range(1 + with_positions)]
    batch, task = pattern.task([program], 1)
    entries, each = min(batch, pattern.partition_entries), 8 * len(outputs)
    returned = each * (
        min(slices, pattern.partition_entries) * (width + 1) + min(2 * length, pattern.partition_entries)
    )
    sizes = Sizes(
        batch,
        task + SORTING_BYTES * entries + RANK_BYTES * width * min(slices, entries, BATCH_SLICES),
        returned,
        returned * pattern.pages,
        each * slices * width + SORTING_BYTES * min(length, pattern.entries) + RANK_BYTES * width,
    )
    name = "top_k" if with_positions else "quantile"
    return pattern.stage([name], ranker.ranked, sizes, ranker.results, outputs, [ranks])
