"""Covariances in one read: each block's product about its own means, by BLAS, moved to common means."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ndfold.ir.dtypes import F64, DType
from ndfold.ir.node import Expr, cast, where
from ndfold.ir.operations import indexed, squeeze, transpose
from ndfold.ir.ops import LibraryName
from ndfold.reductions.apply import reduced
from ndfold.reductions.declaration import LibraryOp, State, Tile, library_call


@dataclass(frozen=True)
class Covariance(LibraryOp):
    """Σ (x - mean) (y - mean) / (n - ddof). As in `Var`, a side's `bias` holds what its centre is off by.

    A third input weighs each term, and n is then the sum of the weights.
    """

    name = "cov"
    ddof: float = 1

    def fold(self, tile: Tile, *inputs: Expr) -> State:
        def weighed(x: Expr) -> Expr:
            return x * inputs[2] if inputs[2:] else x

        count, sides, gaps = tile.total(inputs[2]) if inputs[2:] else cast(tile.count(), F64), [], []
        for x in (cast(each, F64) for each in inputs[:2]):
            centre = _share(tile.total(weighed(x)), count)
            gaps.append(x - centre)
            sides.append(State(centre=centre, bias=tile.total(weighed(gaps[-1]))))
        [products] = library_call(LibraryName.MATMUL, [weighed(gaps[0]), gaps[1]], [F64])
        return State(count=count, sides=sides, products=products)

    def merge(self, a: State, b: State) -> State:
        count = a.count + b.count
        pairs = zip(a.sides, b.sides, strict=True)
        centres = [p.centre + (q.centre - p.centre) * _share(b.count, count) for p, q in pairs]
        moved = _about(centres, a) + _about(centres, b)
        sides = [State(centre=centres[0], bias=moved.left), State(centre=centres[1], bias=moved.right)]
        return State(count=count, sides=sides, products=moved.products)

    def finish(self, state: State) -> Expr:
        (left, right), freedom = state.sides, state.count - self.ddof
        return where(freedom > 0, (state.products - left.bias * right.bias / state.count) / freedom, np.nan)

    def result_dtype(self, dtype: DType) -> DType:
        return F64


def _share(part: Expr, whole: Expr) -> Expr:
    return part / where(whole > 0, whole, 1)


def _about(centres: list[Expr], state: State) -> State:
    """The biases and the products of the same values about other centres."""
    (left, right), count = state.sides, state.count
    down, across = left.centre - centres[0], right.centre - centres[1]
    products = state.products + (down * right.bias + across * left.bias) + count * (down * across)
    return State(left=left.bias + count * down, right=right.bias + count * across, products=products)


def covariances(x: Expr, ddof: float, weights: Expr | None = None) -> Expr:
    """Of each pair of rows of a matrix."""
    whole = slice(None)
    rows, columns = indexed(x, (whole, whole, None)), indexed(transpose(x, [1, 0]), (None, whole, whole))
    inputs = [rows, columns] if weights is None else [rows, columns, indexed(weights, (whole, None))]
    return squeeze(reduced(Covariance(ddof), inputs, None, 1, keepdims=True), [1])
