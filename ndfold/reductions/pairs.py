"""Reductions of two inputs, which arrive with one shape and one dtype."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndfold.ir import dtypes
from ndfold.ir.dtypes import C128, F64, DType
from ndfold.ir.functions import (
    clip,
    components,
    equal,
    isnan,
    ldexp,
    maximum,
    minimum,
    not_equal,
    separation,
    sqrt,
)
from ndfold.ir.node import Expr, cast, where
from ndfold.reductions.declaration import Reduction, State, Tile
from ndfold.reductions.totals import (
    ComplexTotal,
    Total,
    bounded_total,
    checked_integer,
    integer_total,
    near_one,
    total,
    total_of_products,
    total_of_squares,
)


def difference(x: Expr, y: Expr) -> Expr:
    """``x - y`` up to its sign, without wrapping, and in 64 bits for floats."""
    if dtypes.is_exact(x.dtype):
        return separation(x, y)
    wide = C128 if x.dtype.kind == "c" else F64
    return cast(x, wide) - cast(y, wide)


class VecDot(Reduction):
    """The dot product, Σ conj(x) y. For integers it is exact or raises OverflowError.

    >>> nf.vecdot([[1, 2], [3, 4]], [10, 1]).compute()
    array([12, 34])
    """

    name = "vecdot"

    def fold(self, tile: Tile, x: Expr, y: Expr) -> State:
        if dtypes.is_exact(x.dtype):
            dtype = dtypes.summed(x.dtype)
            product = cast(x, dtype) * cast(y, dtype)
            state = State(total=integer_total(tile, product, dtype))
            if x.dtype.itemsize == 8:
                error = cast(x, F64) * cast(y, F64) - cast(product, F64)
                state.wrapped = tile.count(abs(error) > 2.0**63)
            return state
        if x.dtype.kind != "c":
            return State(total=total_of_products(tile, [cast(x, F64), cast(y, F64)]))
        (a, b), (c, d) = components(x), components(y)
        real, imag = total_of_products(tile, [a, c], [b, d]), total_of_products(tile, [a, d], [-b, c])
        return State(total=ComplexTotal(real=real, imag=imag))

    def finish(self, state: State) -> Expr:
        value: Expr = state.total.value()
        if hasattr(state, "wrapped"):
            return checked_integer(equal(state.wrapped, 0), value, value.dtype, "product")
        return value

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.summed(dtype)


class EuclideanDistance(Reduction):
    """The Euclidean distance, √Σ |x - y|².

    >>> nf.euclidean_distance([0, 0], [3, 4]).compute()
    np.float64(5.0)
    """

    name = "euclidean_distance"

    def fold(self, tile: Tile, x: Expr, y: Expr) -> Total:
        return total_of_squares(tile, difference(x, y))

    def finish(self, state: Total) -> Expr:
        return state.root()


class ManhattanDistance(Reduction):
    """The Manhattan distance, Σ |x - y|. For integers it is exact or raises OverflowError.

    >>> nf.manhattan_distance([0, 9], [3, 4]).compute()
    np.int64(8)
    """

    name = "manhattan_distance"

    def fold(self, tile: Tile, x: Expr, y: Expr) -> Any:
        return total(tile, abs(difference(x, y)), dtypes.summed(x.dtype))

    def finish(self, state: Total) -> Expr:
        return state.value()

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.real(dtypes.summed(dtype))


class CosineSimilarity(Reduction):
    """The cosine of the angle, Σ x y / (‖x‖ ‖y‖), or NaN where either is all zeros.

    >>> nf.cosine_similarity([[1e200, 0], [0, 1e-200]], [5, 0], axis=1).compute()
    array([1., 0.])
    """

    name, takes_complex = "cosine_similarity", False

    def fold(self, tile: Tile, x: Expr, y: Expr) -> State:
        ([a], m), ([b], n) = near_one(tile, components(x)), near_one(tile, components(y))
        dot = bounded_total(tile, a * b, m + n)
        return State(dot=dot, xx=total_of_squares(tile, x), yy=total_of_squares(tile, y))

    def finish(self, state: State) -> Expr:
        dot, xx, yy = state.dot, state.xx, state.yy
        cosine = dot.unscaled / sqrt(xx.unscaled * yy.unscaled)
        if dot.power is not None:
            cosine = ldexp(cosine, dot.power - ((xx.power + yy.power) >> 1))
        return clip(cosine, -1.0, 1.0)


class CosineDistance(CosineSimilarity):
    """1 minus the cosine similarity.

    >>> nf.cosine_distance([1, 0], [-2, 0]).compute()
    np.float64(2.0)
    """

    name = "cosine_distance"

    def finish(self, state: State) -> Expr:
        return 1 - super().finish(state)


class JaccardDistance(Reduction):
    """The Jaccard distance, 1 - Σ min(x, y) / Σ max(x, y), or NaN where both are all zeros.

    >>> nf.jaccard_distance([0, 1, 0, 0, 1], [1, 1, 0, 1, 0]).compute()
    np.float64(0.75)
    """

    name, takes_complex = "jaccard_distance", False

    def fold(self, tile: Tile, x: Expr, y: Expr) -> State:
        # Σ|x - y| / Σ max is the same quantity, and does not cancel when x is close to y.
        upper = cast(maximum(x, y), F64)
        if x.dtype == F64:  # the difference can overflow, so it is taken after any scaling
            apart = total_of_products(tile, [upper], [-minimum(x, y)])
        else:
            apart = total_of_products(tile, [abs(cast(difference(x, y), F64))])
        return State(apart=apart, union=total_of_products(tile, [upper]))

    def finish(self, state: State) -> Expr:
        ratio: Expr = state.apart.unscaled / state.union.unscaled
        return ratio if state.apart.power is None else ldexp(ratio, state.apart.power - state.union.power)


class HammingDistance(Reduction):
    """The fraction of positions at which x and y differ.

    >>> nf.hamming_distance([1, 2, 3, 4], [1, 0, 3, 4]).compute()
    np.float64(0.25)
    """

    name = "hamming_distance"

    def fold(self, tile: Tile, x: Expr, y: Expr) -> State:
        unequal = cast(not_equal(x, y), F64)
        if not dtypes.is_exact(x.dtype):
            unequal = where(isnan(x) | isnan(y), np.nan, unequal)
        return State(unequal=tile.total(unequal), count=tile.count())

    def finish(self, state: State) -> Expr:
        fraction: Expr = state.unequal / state.count
        return fraction
