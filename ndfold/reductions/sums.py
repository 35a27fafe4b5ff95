"""Sums, means, norms and products."""

from __future__ import annotations

from typing import Any

from ndfold.ir import dtypes
from ndfold.ir.dtypes import F64, DType
from ndfold.ir.folds import FOLDS, normalised
from ndfold.ir.functions import clip, components, ldexp
from ndfold.ir.node import Expr, cast, from_parts
from ndfold.ir.ops import FoldName
from ndfold.reductions.declaration import Reduction, State, Tile
from ndfold.reductions.totals import (
    SATURATED,
    Total,
    checked_integer,
    float_total,
    total,
    total_of_magnitudes,
    total_of_squares,
)


class Sum(Reduction):
    """The sum, Σ x. An integer sum is exact or raises OverflowError.

    >>> nf.sum([1, 1e17, -1e17, 1]).compute()
    np.float64(2.0)
    """

    name = "sum"

    def fold(self, tile: Tile, x: Expr) -> Any:
        return total(tile, x, dtypes.summed(x.dtype))

    def finish(self, state: Total) -> Expr:
        return state.value()

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.summed(dtype)


class WideSum(Sum):
    """A sum that later work goes on from, so that floats stay in the float64 in which they were added."""

    def result_dtype(self, dtype: DType) -> DType:
        return {dtypes.F32: F64, dtypes.C64: dtypes.C128}.get(dtypes.summed(dtype), dtypes.summed(dtype))


class AbsSum(Sum):
    """The sum of magnitudes, Σ |x|, which is the entrywise 1-norm.

    >>> nf.abssum([3, -4]).compute()
    np.int64(7)
    """

    name = "abssum"

    def fold(self, tile: Tile, x: Expr) -> Any:
        return total_of_magnitudes(tile, x, dtypes.summed(x.dtype))

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.real(dtypes.summed(dtype))


class Mean(Reduction):
    """The mean, Σ x / n.

    >>> nf.mean([1e308, 1e308]).compute()
    np.float64(1e+308)
    """

    name = "mean"

    def fold(self, tile: Tile, x: Expr) -> State:
        return State(total=total(tile, x, dtypes.summed(x.dtype)), count=tile.count())

    def finish(self, state: State) -> Expr:
        mean: Expr = state.total.over(state.count)
        return mean

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.floating(dtype)


class AbsMean(Mean):
    """The mean magnitude, Σ |x| / n.

    >>> nf.absmean([3, -4]).compute()
    np.float64(3.5)
    """

    name = "absmean"

    def fold(self, tile: Tile, x: Expr) -> State:
        return State(total=total_of_magnitudes(tile, x, dtypes.summed(x.dtype)), count=tile.count())

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.real(dtypes.floating(dtype))


class Bias(Reduction):
    """The sum of deviations, Σ (x - mean). From the data's own mean it is 0, or NaN if that is not finite.

    >>> nf.bias([1.0, 2.0, 6.0], mean=2).compute()
    np.float64(3.0)
    """

    name = "bias"

    def fold(self, tile: Tile, x: Expr, mean: Expr | None = None) -> Any:
        values: State = float_total(tile, x)
        return values + -float_total(tile, x if mean is None else mean)

    def finish(self, state: Total) -> Expr:
        return state.value()

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.floating(dtype)


class Norm2(Reduction):
    """The entrywise 2-norm, √Σ |x|². For a matrix, that is the Frobenius norm.

    >>> nf.norm2(np.array([300, 400], "float16")).compute()
    np.float32(500.0)
    """

    name = "norm2"

    def fold(self, tile: Tile, x: Expr) -> Total:
        return total_of_squares(tile, x)

    def finish(self, state: Total) -> Expr:
        return state.root()


class Prod(Reduction):
    """The product, Π x. An integer product is exact or raises OverflowError.

    >>> nf.prod([2.0**900, 2.0**900, 2.0**-900, 2.0**-900]).compute()
    np.float64(1.0)
    """

    name = "prod"

    def fold(self, tile: Tile, x: Expr) -> State:
        fold = FoldName.COMPLEX_PRODUCT if x.dtype.kind == "c" else FoldName.SCALED_PRODUCT
        wrapped = None
        if dtypes.is_exact(x.dtype):
            [wrapped] = tile.fold(FoldName.PRODUCT, cast(x, dtypes.summed(x.dtype)))
        return State(fold=fold, scaled=tile.fold(fold, *normalised(components(x))), wrapped=wrapped)

    def merge(self, a: State, b: State) -> State:
        *parts, power = FOLDS[a.fold].combine(*a.scaled, *b.scaled)
        scaled = [*parts, clip(power, -SATURATED, SATURATED)]
        wrapped = None if a.wrapped is None else a.wrapped * b.wrapped
        return State(fold=a.fold, scaled=scaled, wrapped=wrapped)

    def finish(self, state: State) -> Expr:
        *parts, power = state.scaled
        rounded = from_parts(*(ldexp(part, power) for part in parts))
        if state.wrapped is None:
            return rounded
        # A product that wrapped is off by a multiple of 2**64, far more than rounding explains.
        fits = abs(rounded - cast(state.wrapped, F64)) < 2.0**63
        return checked_integer(fits, state.wrapped, state.wrapped.dtype, "product")

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.summed(dtype)
