"""Sums, distances and products whose background varies within a slice, at the cost of their entries."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from ndfold.forms.products import matrix_product
from ndfold.ir.dtypes import F64, I64, DType, is_exact
from ndfold.ir.functions import equal, isfinite, isnan, ldexp, maximum, minimum, not_equal
from ndfold.ir.node import Expr, broadcast, cast, const, scalar, where
from ndfold.ir.operations import transpose
from ndfold.ir.ops import Op
from ndfold.reductions import pairs, sums
from ndfold.reductions.apply import reduced
from ndfold.reductions.declaration import Reduction, Tile
from ndfold.reductions.extremes import Max
from ndfold.reductions.products import MatMul
from ndfold.reductions.totals import Total, checked_integer, total_of_products, total_of_squares
from ndfold.sparse.excess import excess_total, outweighing_total
from ndfold.sparse.formula import Formula, is_zero, raised, varying
from ndfold.sparse.implicit import LONGEST, exact_sum, implicit_total

AnyTrue = Callable[[Expr], bool]

# An entry is near its background if their difference is under this part of the background. A product may be
# taken as a difference of two while such entries hold no more than the second part of any row's background.
NEAR, NEAR_SHARE = 1 / 4, 3 / 4


class Split(NamedTuple):
    """A formula as arrays: its backgrounds, which are smaller than it, and where it differs from those."""

    backgrounds: list[Expr]
    is_stored: Expr

    @classmethod
    def of(cls, formula: Formula) -> Split | None:
        spanned = frozenset().union(*map(varying, formula.backgrounds))
        shape = tuple(n if axis in spanned else 1 for axis, n in enumerate(formula.shape))
        if not formula.operands or math.prod(shape) >= math.prod(formula.shape):
            return None
        backgrounds = [found for each in formula.backgrounds if (found := raised(each, shape)) is not None]
        is_stored = raised(reduce(operator.or_, map(_differs, formula.loads)), formula.shape)
        is_whole = len(backgrounds) == len(formula.backgrounds)
        return cls(backgrounds, is_stored) if is_whole and is_stored is not None else None


def _differs(load: Expr) -> Expr:
    fill = load.attr.array.fill
    return not_equal(load, scalar(fill, load.dtype)) if fill == fill else ~isnan(load)


@dataclass(frozen=True)
class _Field(Reduction):
    """One field of the total of a term, or of its square. A term is a product of the inputs."""

    label: str
    power: int
    field: str

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.label

    def fold(self, tile: Tile, *factors: Expr) -> Total:
        return total_of_squares(tile, *factors) if self.power == 2 else total_of_products(tile, factors)

    def finish(self, state: Total) -> Expr:
        found: Expr = getattr(state, self.field)
        return found

    def result_dtype(self, dtype: DType) -> DType:
        return I64 if self.field == "power" else F64


def _unequal(x: Expr, y: Expr) -> Expr:
    return where(isnan(x) | isnan(y), math.nan, cast(not_equal(x, y), F64))


# The factors of each reduction's term. All of them give 0 for inputs of 0.
_TERMS: dict[type[Reduction], Callable[..., list[Expr]]] = {
    sums.Sum: lambda x: [x],
    sums.Mean: lambda x: [x],
    sums.Norm2: lambda x: [x],
    sums.AbsSum: lambda x: [abs(cast(x, F64))],
    sums.AbsMean: lambda x: [abs(cast(x, F64))],
    pairs.VecDot: lambda x, y: [x, y],
    MatMul: lambda x, y: [x, y],
    pairs.EuclideanDistance: lambda x, y: [pairs.difference(x, y)],
    pairs.ManhattanDistance: lambda x, y: [abs(pairs.difference(x, y))],
    pairs.HammingDistance: lambda x, y: [_unequal(x, y)],
    pairs.JaccardDistance: lambda x, y: [abs(pairs.difference(x, y))],
}
_ROOTS = (sums.Norm2, pairs.EuclideanDistance)
_MEANS = (sums.Mean, pairs.HammingDistance)
_LARGEST_EXACT = 2.0**53


def is_summed(x: Expr) -> bool:
    """Whether a `REDUCE` is one that `reduced_apart` knows."""
    return type(x.attr.reduction) in _TERMS and x.args[0].dtype.kind != "c"


def _is_never_negative(x: Expr) -> bool:
    """Whether that is so of a `REDUCE`'s terms."""
    if type(x.attr.reduction) in (sums.Sum, sums.Mean):
        return x.args[0].op in (Op.SQUARE, Op.ABSOLUTE)
    return isinstance(x.attr.reduction, sums.AbsSum | sums.AbsMean | pairs.ManhattanDistance)


def reduced_apart(x: Expr, formula: Formula, any_true: AnyTrue) -> Expr | None:
    """A `REDUCE` whose arguments are the formula's values, from its entries and its background apart."""
    reduction, axes, masked = x.attr
    count, term = math.prod(formula.shape[axis] for axis in axes), _TERMS[type(reduction)]
    if count > LONGEST or not (split := Split.of(formula)):
        return None

    def inputs(given: Sequence[Expr], *masks: Expr) -> list[Expr]:
        values, masks = (given[:-1], (*masks, given[-1])) if masked else (given, masks)
        return [reduce(lambda v, mask: where(mask, v, const(0, v.dtype)), masks, each) for each in values]

    def left_out(terms: Expr) -> Expr:
        repeats = float(count // math.prod(terms.shape[axis] for axis in axes))
        return exact_sum(terms, axes) * repeats - exact_sum(where(split.is_stored, terms, 0.0), axes)

    stored, backgrounds = inputs(x.args, split.is_stored), inputs(split.backgrounds)

    def implicit(term: Callable[..., list[Expr]], power: int = 1) -> Total:
        product = reduce(operator.mul, (cast(factor, F64) for factor in term(*backgrounds)))
        return implicit_total(product, power, count, left_out, any_true)

    def total(term: Callable[..., list[Expr]], power: int = 1) -> Total:
        factors = [cast(factor, F64) for factor in term(*stored)]
        fields = {
            name: reduced(_Field(reduction.name, power, name), factors, None, axes, keepdims=True)
            for name in ("high", "low", "power")
        }
        return Total(**fields) + implicit(term, power)

    def by_excess(power: int) -> Total | None:
        if (longest := _longest_slice(formula, axes)) == count:
            return None
        [everywhere], [own] = (
            [cast(factor, F64) for factor in term(*each)] for each in (backgrounds, stored)
        )
        if (whole := outweighing_total(everywhere, power, axes, count, longest, any_true)) is None:
            return None
        return excess_total(reduction.name, own, where(split.is_stored, everywhere, 0.0), whole, power, axes)

    if isinstance(reduction, _ROOTS):
        return cast((by_excess(2) or total(term, 2)).root(), x.dtype)
    if isinstance(reduction, pairs.JaccardDistance):
        apart, union = total(term), total(lambda a, b: [maximum(a, b)])
        assert apart.power is not None and union.power is not None
        return cast(ldexp(apart.unscaled / union.unscaled, apart.power - union.power), x.dtype)
    if not is_exact(x.args[0].dtype) or isinstance(reduction, pairs.HammingDistance):
        whole = (_is_never_negative(x) and by_excess(1)) or total(term)
    elif any_true(
        abs(reduce(operator.mul, (cast(f, F64) for f in term(*backgrounds)))) > _LARGEST_EXACT / count
    ):
        return None
    elif is_exact(x.dtype):
        own, rest = (
            reduced(reduction, stored, None, axes, keepdims=True),
            cast(implicit(term).value(), x.dtype),
        )
        return checked_integer(equal(own + rest < own, rest < 0), own + rest, x.dtype, "sum")
    else:
        whole = total(term)
    if not isinstance(reduction, _MEANS):
        return cast(whole.value(), x.dtype)
    counted = (
        reduced(sums.Sum(), [cast(x.args[-1], F64)], None, axes, keepdims=True) if masked else float(count)
    )
    return cast(whole.over(counted), x.dtype)


def multiplied_apart(matrix: Expr, formula: Formula, dense: Expr, any_true: AnyTrue) -> Expr | None:
    """``matrix @ dense`` for finite `dense`, where the matrix's background varies along at most one axis."""
    count = dense.shape[0]
    if (
        matrix.dtype.kind == "c"
        or is_exact(matrix.dtype)
        or count > LONGEST
        or not (split := Split.of(formula))
    ):
        return None
    background, values, dense = (cast(each, F64) for each in (split.backgrounds[0], matrix, dense))
    # The background's share of the product is `scale` times the total of `terms` down each column.
    by_rows = background.shape[0] > 1
    scale, terms = (background, dense) if by_rows else (1.0, transpose(background, (1, 0)) * dense)
    if by_rows and any_true(~isfinite(background)):
        return None

    def down(reduction: Reduction, x: Expr) -> Expr:
        return reduced(reduction, [x], None, 0, keepdims=True)

    size = down(sums.AbsSum(), terms)
    shares = reduced(Max(), [abs(terms) / where(size > 0, size, 1.0)], None, 1, keepdims=True)
    is_near = split.is_stored & (abs(values) < NEAR * abs(background))
    near = exact_sum(where(is_near, transpose(minimum(shares, 1.0), (1, 0)), 0.0), frozenset([1]))
    cancels = (near > NEAR_SHARE) | ~isfinite(reduced(Max(), [size], None, None, keepdims=True))
    # Short rows settle it with no pass over the entries. A share is NaN if a term is not finite.
    is_safe = (longest := _longest_slice(formula, [1])) < count and not any_true(
        ~(shares * float(longest) <= NEAR_SHARE)
    )
    if is_safe or not any_true(cancels):
        lifted = _without_background(formula)
        lifted = where(split.is_stored, values - background, 0.0) if lifted is None else cast(lifted, F64)
        return matrix_product(lifted, dense) + scale * down(sums.Sum(), terms)

    def left_out(level: Expr) -> Expr:
        return exact_sum(level, frozenset([0])) - matrix_product(cast(split.is_stored, F64), level)

    implicit = implicit_total(broadcast(terms, dense.shape), 1, count, left_out, any_true).value()
    return matrix_product(where(split.is_stored, values, 0.0), dense) + scale * implicit


def _longest_slice(formula: Formula, axes: Collection[int]) -> int:
    """A bound on the entries in one slice along these axes."""
    length = math.prod(formula.shape[axis] for axis in axes)
    rows = (length if seen[0].axis in axes else array.longest_row for array, seen in formula.operands)
    return min(sum(rows), length)


def _without_background(formula: Formula) -> Expr | None:
    """The sparse operand, if the formula only adds its background to that."""
    [value], [background] = formula.values, formula.backgrounds
    if value.op not in (Op.ADD, Op.SUBTRACT) or background.op is not value.op:
        return None
    is_plain = is_zero(background.args[0]) and background.args[1] is value.args[1]
    return raised(value.args[0], formula.shape) if is_plain else None
