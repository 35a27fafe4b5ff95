"""Matrix products, as sums over the axis before the last, along which both factors are broadcast."""

from __future__ import annotations

from ndfold.ir import dtypes
from ndfold.ir.dtypes import C128, F64, DType
from ndfold.ir.functions import widened
from ndfold.ir.node import Expr, apply, cast
from ndfold.ir.ops import LibraryName, Op
from ndfold.reductions.declaration import LibraryOp, State, Tile, library_call
from ndfold.reductions.pairs import VecDot


class MatMul(VecDot):
    """A matrix product summed as `vecdot` is, for integers, for vectors and for sparse factors."""

    name = "matmul"

    def fold(self, tile: Tile, x: Expr, y: Expr) -> State:
        return super().fold(tile, apply(Op.CONJUGATE, x) if x.dtype.kind == "c" else x, y)


class BlockProduct(LibraryOp):
    """A matrix product summed by BLAS within a block, and in float64 across blocks."""

    name = "matmul"

    def fold(self, tile: Tile, x: Expr, y: Expr) -> Expr:
        x, y = widened(x), widened(y)
        [product] = library_call(LibraryName.MATMUL, [x, y], [x.dtype])
        return cast(product, C128 if x.dtype.kind == "c" else F64)

    def finish(self, state: Expr) -> Expr:
        return state

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.summed(dtype)


class Correlation(LibraryOp):
    """Taps times the values from each place on, in runs along the last axis. BLAS sums it in float64."""

    name, trailing, walks, whole_slices = "correlate", 1, True, True

    def fold(self, tile: Tile, taps: Expr, runs: Expr, starts: Expr, stops: Expr) -> Expr:
        wide = C128 if taps.dtype.kind == "c" else F64
        given = [cast(taps, wide), cast(runs, wide), starts, stops]
        return library_call(LibraryName.CORRELATE, given, [wide], across=True)[0]

    def finish(self, state: Expr) -> Expr:
        return state

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.summed(dtype)
