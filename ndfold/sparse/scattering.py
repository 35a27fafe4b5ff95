"""Reductions whose slices lie across the stored order, and groups, planned with no sort."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from ndfold.backends.columns import Segmentwise, column
from ndfold.forms.monoids import Monoid, counter, monoid_of
from ndfold.forms.segments import Grouped, Labels, segmented
from ndfold.forms.simplifying import simplified
from ndfold.ir.dtypes import BOOL, I64
from ndfold.ir.indexing import MAX_SIZE
from ndfold.ir.node import Expr, broadcast, cast, const, scalar
from ndfold.ir.operations import indexed, positions
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES, SLICES
from ndfold.ir.rewriting import nodes
from ndfold.reductions.declaration import traced
from ndfold.sparse.formula import Formula, varying
from ndfold.sparse.pattern import Pattern
from ndfold.sparse.reducing import KEPT_PROGRAMS, dense_output, has_few_slices, stored_order
from ndfold.stages.sparse.scattering import Scatterer
from ndfold.stages.sparse.slices import Finisher
from ndfold.stages.sparse.stage import Sizes, SparseStage
from ndfold.storage.sparse.rows import index_dtype

STATE_SHARE = 8  # the states of one task take at most this part of the memory limit


def scatters(formula: Formula, reduce: Expr) -> bool:
    """Whether its slices are not runs of neighbours, and a state for each can take the place of a sort.

    A position needs to know where a slice's gaps are, which only its entries in order show.
    """
    is_reduced = [axis in reduce.attr.axes for axis in stored_order(formula)]
    length = math.prod(formula.shape[axis] for axis in reduce.attr.axes)
    return (
        is_reduced != sorted(is_reduced)
        and has_few_slices(formula, math.prod(reduce.shape))
        and length <= MAX_SIZE
        and not traced(reduce).positional
    )


def group_inputs(reduce: Expr) -> list[Expr]:
    """The operands of a `Grouped` reduction and then its labels, without the axis of the groups."""
    labels, _, *operands = (indexed(arg, (..., 0)) for arg in reduce.args)
    return [*operands, labels]


def scatters_groups(formula: Formula, reduce: Expr) -> bool:
    """Whether the formula of its `group_inputs` has one background within each group."""
    axes, (*backgrounds, labels) = set(reduce.attr.axes), formula.backgrounds
    return (
        bool(formula.operands)
        and math.prod(formula.shape) > 1
        and labels is formula.values[-1]
        and not any(varying(each) & axes for each in backgrounds)
        and not reduce.attr.reduction.monoid.is_positional
    )


def group_sizes(reduce: Expr) -> Expr:
    """How many positions have each label. To count them also checks the labels."""
    (reduction, axes, _), labels = reduce.attr, group_inputs(reduce)[-1]
    own = indexed(labels, tuple(slice(None) if axis in axes else 0 for axis in range(len(labels.shape))))
    grouping = Labels(own, tuple(range(len(axes))), reduce.shape[-1], reduction.groups is None)
    operands = [broadcast(const(True, BOOL), own.shape), positions(own.shape)]
    return segmented(counter(math.prod(own.shape)), operands, grouping)


class _Folded(NamedTuple):
    monoid: Monoid
    inputs: int


def _folded(reduce: Expr, length: int) -> _Folded:
    reduction, _, masked = reduce.attr
    if isinstance(reduction, Grouped):
        return _Folded(reduction.monoid, len(reduce.args) - 1)
    return _Folded(
        monoid_of(reduction, reduce.args[:-1] if masked else reduce.args, masked, length), len(reduce.args)
    )


def _lifted(folded: Sequence[_Folded], inputs: Sequence[Expr]) -> list[list[Expr]]:
    given = iter(inputs)
    return [monoid.lifted([next(given) for _ in range(count)]) for monoid, count in folded]


@lru_cache(KEPT_PROGRAMS)
def _finisher(folded: tuple[_Folded, ...], backgrounds: tuple[Expr, ...], length: int) -> Finisher:
    singles = _lifted(folded, backgrounds)
    is_uniform = not any(x.op is Op.READ for x in nodes(*(field for state in singles for field in state)))
    return Finisher(length, [each.monoid for each in folded], singles, is_uniform)


@lru_cache(KEPT_PROGRAMS)
def _segments(
    folded: tuple[_Folded, ...], values: tuple[Expr, ...], count: Monoid, place: Expr, first: int
) -> Segmentwise:
    """The reductions' states and then the `count` of entries, for the places from `first`."""
    states = [*_lifted(folded, values), simplified(count.lifted([const(True, BOOL)]))]
    monoids, given = [*(each.monoid for each in folded), count], [place, scalar(first, I64)]
    fields = [
        x for m, state in zip(monoids, states, strict=True) for x in m.walked(Op.SEGMENT, state, given=given)
    ]
    # One count serves all. That in the longest state is kept, since a state cannot be walked in part.
    counts = sorted(filter(_is_count, fields), key=lambda x: len(x.attr.identity))
    spare = [x for x in counts if len(x.attr.identity) == 1]
    return Segmentwise([counts[-1] if x in spare else x for x in fields])


def _is_count(field: Expr) -> bool:
    """Whether a field of a segment starts at 0, and only ever adds 1."""
    combine, identity, part = field.attr[:3]
    merged, element = combine.instructions[combine.results[part]], field.args[2 + part]
    added = [combine.instructions[n][::3] for n in merged.args] if merged.op is Op.ADD else []
    is_sum = added == [(Op.ARGUMENT, part), (Op.ARGUMENT, len(identity) + part)]
    return is_sum and element is const(1, field.dtype) and identity[part].value == 0


def scattering_stages(
    pattern: Pattern, reduces: Sequence[Expr], sizes_of_groups: Expr | None = None
) -> Iterator[SparseStage]:
    """Stages for sibling `reduces`, whose inputs are the formula's values, one after another.

    The pattern is in the stored order. The outputs have an axis for any groups, and then the axes that are
    kept. Each stage takes as long a band of the first as fits, which changes no bit.
    """
    formula, axes = pattern.formula, reduces[0].attr.axes
    length = math.prod(formula.shape[axis] for axis in axes)
    folded = tuple(_folded(r, length) for r in reduces)
    values = tuple(pattern.columns(formula.values, ENTRIES))
    finisher = _finisher(folded, tuple(pattern.columns(formula.backgrounds, SLICES)), length)
    is_grouped = sizes_of_groups is not None
    kept = [n for n, axis in enumerate(pattern.order) if axis not in axes]
    keys = [values[-1]] * is_grouped + [
        column(("coordinate", n), index_dtype(pattern.shape[n]), ENTRIES) for n in kept
    ]
    rows, *others = [reduces[0].shape[-1]] * is_grouped + [pattern.shape[n] for n in kept]
    # A label of -1, like one outside the band, gives a place out of range. A segment leaves those out.
    place = keys[0]
    for key, n in zip(keys[1:], others, strict=True):
        place = cast(place, I64) * scalar(n, I64) + cast(key, I64)
    count, each_row = counter(min(length, pattern.entries)), math.prod(others)
    names, first = (
        list(dict.fromkeys(r.attr.reduction.name for r in reduces)),
        _segments(folded, values, count, place, 0),
    )
    step = max(
        pattern.resources.memory_limit // STATE_SHARE // (each_row * sum(t.itemsize for t in first.dtypes)), 1
    )
    for start in range(0, rows, step):
        fold = _segments(folded, values, count, place, start * each_row) if start else first
        shape = (min(step, rows - start), *others)
        scatterer = Scatterer(len(pattern.shape), kept, start, shape, fold, finisher)
        size, state = scatterer.size, fold.state_bytes(scatterer.size)
        batch, task = pattern.task([fold, finisher.double, finisher.finish], size, size)
        result = state + size * (8 + sum(r.dtype.itemsize for r in reduces))
        sizes = Sizes(batch, task, state, state * pattern.spans, result)  # a task returns its own state
        outputs = [dense_output(shape, r.dtype) for r in reduces]
        last = [] if sizes_of_groups is None else [sizes_of_groups]
        yield pattern.stage(
            names, scatterer.folded, sizes, scatterer.results, outputs, last, has_long_spans=True
        )
