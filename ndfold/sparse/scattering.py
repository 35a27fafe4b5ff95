"""Reductions whose slices lie across the stored order, planned with no sort."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from ndfold.backends.columns import Segmentwise, column
from ndfold.forms.monoids import Monoid, counter, monoid_of
from ndfold.forms.simplifying import simplified
from ndfold.ir.dtypes import BOOL, I32
from ndfold.ir.indexing import MAX_SIZE
from ndfold.ir.node import Expr, const
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES, SLICES
from ndfold.reductions.declaration import traced
from ndfold.sparse.formula import Formula, is_constant
from ndfold.sparse.pattern import Pattern
from ndfold.sparse.reducing import dense_output, has_few_slices, stored_order
from ndfold.stages.sparse.scattering import Scatterer
from ndfold.stages.sparse.slices import Finisher
from ndfold.stages.sparse.stage import Sizes, SparseStage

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


def _monoid(reduce: Expr, length: int) -> Monoid:
    masked = reduce.attr.masked
    return monoid_of(reduce.attr.reduction, reduce.args[:-1] if masked else reduce.args, masked, length)


def scattering_stages(pattern: Pattern, reduces: Sequence[Expr]) -> Iterator[SparseStage]:
    """Stages for sibling `reduces`, whose arguments are the formula's values, one after another.

    The pattern is in the stored order, and the outputs have those of its axes that are kept. Each stage
    takes as long a band of the first as fits, which changes no bit.
    """
    formula, axes = pattern.formula, reduces[0].attr.axes
    length = math.prod(formula.shape[axis] for axis in axes)
    monoids = [_monoid(r, length) for r in reduces]
    states, singles = (
        [m.lifted([next(each) for _ in r.args]) for m, r in zip(monoids, reduces, strict=True)]
        for each in (
            iter(pattern.columns(formula.values, ENTRIES)),
            iter(pattern.columns(formula.backgrounds, SLICES)),
        )
    )
    count = counter(min(length, pattern.entries))
    fold = _segments([*monoids, count], [*states, simplified(count.lifted([const(True, BOOL)]))])
    finisher = Finisher(length, monoids, singles, all(map(is_constant, formula.backgrounds)))
    kept = [n for n, axis in enumerate(pattern.order) if axis not in axes]
    names = list(dict.fromkeys(r.attr.reduction.name for r in reduces))
    rows, *others = (pattern.shape[axis] for axis in kept)
    row_bytes = math.prod(others) * sum(dtype.itemsize for dtype in fold.dtypes)
    step = max(pattern.resources.memory_limit // STATE_SHARE // row_bytes, 1)
    for start in range(0, rows, step):
        scatterer = Scatterer(pattern.shape, kept, range(start, min(start + step, rows)), fold, finisher)
        size, state = scatterer.size, fold.state_bytes(scatterer.size)
        batch, task = pattern.task([fold, finisher.double, finisher.finish], size)
        result = state + size * (8 + sum(r.dtype.itemsize for r in reduces))
        sizes = Sizes(batch, task, state, state * pattern.spans, result)  # a task returns its own state
        outputs = [dense_output(scatterer.shape, r.dtype) for r in reduces]
        yield pattern.stage(names, scatterer.folded, sizes, scatterer.results, outputs, has_long_spans=True)


def _segments(monoids: Sequence[Monoid], states: Sequence[Sequence[Expr]]) -> Segmentwise:
    given = [column(("label", 0), I32, ENTRIES), const(0, I32)]
    walks = (m.walked(Op.SEGMENT, state, given=given) for m, state in zip(monoids, states, strict=True))
    return Segmentwise([field for fields in walks for field in fields])
