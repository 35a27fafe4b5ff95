"""Finding where only the best few of all pairs' distances, cosines or products are kept.

However that is spelled, it becomes `Nearest`, which runs at the speed of BLAS. The spelling's own formula
still gives the scores that are kept, and so decides ties.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ndfold.ir.attributes import Metric
from ndfold.ir.dtypes import F32, F64, I64, NARROW
from ndfold.ir.functions import widened
from ndfold.ir.indexing import Axes, IndexMap, Shape, along, axes_of, compose, identity, point, volume
from ndfold.ir.node import Expr, apply, const, view
from ndfold.ir.operations import positions, squeeze
from ndfold.ir.ops import ELEMENTWISE, Op
from ndfold.ir.program import Program, arguments, flatten
from ndfold.ir.rearranging import with_leaves_changed
from ndfold.ir.rewriting import rewrite
from ndfold.plan.domain import MANY_KEPT
from ndfold.reductions import extremes, pairs, products, sums
from ndfold.reductions.apply import reduced
from ndfold.reductions.declaration import Reduction, traced_for
from ndfold.reductions.nearest import FEATURES, Nearest
from ndfold.reductions.order import TopK

# These were measured. With fewer queries, rows, values in those rows, or rows for each one that is kept,
# it is as quick to score every pair.
FEWEST_QUERIES, FEWEST_ROWS, FEWEST_VALUES, ROWS_PER_KEPT = 4, 12, 256, 4
ROWS_PER_MANY_KEPT = 32  # for a large k, whose scores are then made apart from the selection
MOST_FEATURES = 2**17  # so that a block holds several whole rows
# Where BLAS gives the scores anyway, only selection is saved, and that matters in fewer cases.
PRODUCT_SIDE, PRODUCT_FEATURES, PRODUCT_ROWS_PER_KEPT = 64, 2**10, 256

_SELECTIONS = {  # whether each keeps the largest, and whether it gives positions
    extremes.Max: (True, False),
    extremes.Min: (False, False),
    extremes.ArgMax: (True, True),
    extremes.ArgMin: (False, True),
}
_METRICS: dict[type[Reduction], tuple[Metric, bool]] = {  # and whether the nearest has the largest score
    pairs.EuclideanDistance: ("euclidean", False),
    pairs.CosineDistance: ("cosine", False),
    pairs.CosineSimilarity: ("cosine", True),
    **dict.fromkeys([pairs.VecDot, products.MatMul, products.BlockProduct], ("dot", True)),
}


class _Comparison(NamedTuple):
    """A reduction of two operands along one axis."""

    metric: Metric
    nearest_is_largest: bool
    operands: Sequence[Expr]


def with_searches(roots: Sequence[Expr]) -> list[Expr]:
    """Equal expressions, with `Nearest` in the place of each selection that it suits."""

    def rule(x: Expr, args: list[Expr]) -> Expr:
        x = x.with_args(args)
        found = _search(x) if x.op is Op.REDUCE else None
        return x if found is None else found

    return rewrite(roots, rule)


def _search(selected: Expr) -> Expr | None:
    selection, axes, masked = selected.attr
    is_top = type(selection) is TopK
    if masked or len(axes) != 1 or not (is_top or type(selection) in _SELECTIONS):
        return None
    largest, gives_positions = (
        (selection.largest, selection.positions) if is_top else _SELECTIONS[type(selection)]
    )
    scores, seen, outer = _beneath(selected.args[0])
    if (comparison := _comparison(scores)) is None:
        return None
    metric, nearest_is_largest, operands = comparison
    allowed = [[], [Op.NEGATIVE]] + ([[Op.SQRT], [Op.NEGATIVE, Op.SQRT]] if metric == "euclidean" else [])
    if outer not in allowed or largest != (nearest_is_largest != (Op.NEGATIVE in outer)):
        return None
    if outer and scores.dtype.kind != "f":  # integers wrap
        return None

    # The search's axes are the scores', then the features, and then the ranks.
    given, [rows], [summed] = selected.args[0].shape, axes, scores.attr.axes
    features, length = len(given) - is_top, operands[0].shape[summed]
    shape = (*given[:features], length, given[-1] if is_top else 1)
    seen = (*seen[:summed], along(features, range(length)), *seen[summed + 1 :])
    sides = [view(x, seen, shape) for x in operands]
    varying = rewrite(sides, _varying, lambda x: x.args if x.op is Op.VIEW or x.op in ELEMENTWISE else ())
    data, queries = (0, 1) if rows in varying[0] else (1, 0)
    if varying[data] != {rows, features} or rows in varying[queries]:
        return None
    if not _pays(scores, shape[rows], volume(shape, varying[queries] - {features}), length, shape[-1]):
        return None

    score = _score(scores, [operands[data], operands[queries]], outer)
    inputs = [_along_only(sides[n], varying[n]) for n in (data, queries)]
    inputs.append(view(positions((shape[rows],)), (along(rows, range(shape[rows])),), shape))
    search = Nearest(largest, gives_positions, metric, score, nan_wins=not is_top)
    found = reduced(search, inputs, None, (rows, features), keepdims=True)
    return squeeze(found, [features] if is_top else [features, features + 1])


def _beneath(x: Expr) -> tuple[Expr, IndexMap, list[Op]]:
    """What lies beneath views, negations and roots; how `x` sees it; and those ops, outermost first."""
    seen, outer = identity(x.shape), list[Op]()
    while x.op in (Op.VIEW, Op.NEGATIVE, Op.SQRT):
        if x.op is Op.VIEW:
            seen = compose(x.attr, seen)
        else:
            outer.append(x.op)
        x = x.args[0]
    return x, seen, outer


def _comparison(x: Expr) -> _Comparison | None:
    if x.op is not Op.REDUCE or x.attr.masked or len(x.attr.axes) != 1:
        return None
    kind, term = type(x.attr.reduction), x.args[0]
    if kind in _METRICS:  # the screen takes floats, and integers that are exact as float32
        is_taken = term.dtype in (F32, F64, *NARROW) or (term.dtype.kind in "iu" and term.dtype.itemsize <= 2)
        return _Comparison(*_METRICS[kind], x.args) if is_taken else None
    if kind not in (sums.Sum, sums.Mean, sums.Norm2) or term.dtype not in (F32, F64):
        return None
    if kind is not sums.Norm2:
        if term.op is Op.MULTIPLY and term.args[0] is not term.args[1]:
            return _Comparison("dot", True, term.args)
        if term.op not in (Op.SQUARE, Op.MULTIPLY):
            return None
        term = term.args[0]
    return _Comparison("euclidean", False, term.args) if term.op is Op.SUBTRACT else None


def _varying(x: Expr, args: list[Axes]) -> Axes:
    """The axes along which an array may vary."""
    if x.op is Op.VIEW:
        return axes_of(tuple(x.attr[axis] for axis in args[0]))
    return frozenset[int]().union(*args) if args else axes_of(identity(x.shape))


def _pays(scores: Expr, rows: int, queries: int, features: int, k: int) -> bool:
    if not (k > 0 and 1 < features <= MOST_FEATURES):
        return False
    if isinstance(scores.attr.reduction, products.BlockProduct):
        is_wide = min(rows, queries) >= PRODUCT_SIDE
        return is_wide and features <= PRODUCT_FEATURES and rows >= PRODUCT_ROWS_PER_KEPT * (k - 1)
    per_kept = ROWS_PER_KEPT if k < MANY_KEPT else ROWS_PER_MANY_KEPT
    return queries >= FEWEST_QUERIES and rows >= max(FEWEST_ROWS, FEWEST_VALUES / features, per_kept * k)


def _along_only(x: Expr, axes: Axes) -> Expr:
    """`x` as a broadcast along all its other axes, which tells the planner how small its tiles are."""
    own: Shape = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    seen = tuple(along(axis, range(n)) if axis in axes else point(0) for axis, n in enumerate(x.shape))
    part = view(x, seen, own)
    return view(widened(part) if x.dtype in NARROW else part, seen, x.shape)


def _score(scores: Expr, operands: Sequence[Expr], outer: Sequence[Op]) -> Program:
    """The score of a row and a query."""
    reduction = scores.attr.reduction
    reduction = pairs.VecDot() if isinstance(reduction, products.BlockProduct) else reduction
    dtype = F32 if operands[0].dtype in NARROW else operands[0].dtype
    given = dict(zip(operands, arguments([dtype, dtype]), strict=True))
    terms = with_leaves_changed(scores.args, operands, given.__getitem__)
    programs = traced_for(reduction, tuple(x.dtype for x in terms), False)
    score = programs.finished(programs.folded(terms, FEATURES, const(0, I64)))
    for op in reversed(outer):
        score = apply(op, score)
    return flatten([score])
