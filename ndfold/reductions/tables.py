"""Looking values up in a sorted table, as reductions along the table. So it too may be larger than memory."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ndfold.ir.dtypes import BOOL, F64, I64, DType
from ndfold.ir.node import Expr, cast, const
from ndfold.ir.operations import indexed
from ndfold.ir.ops import LibraryName
from ndfold.reductions.apply import reduced
from ndfold.reductions.declaration import LibraryOp, Tile, library_call


def _promoted(table: Expr, x: Expr) -> list[Expr]:
    return [cast(each, np.promote_types(table.dtype, x.dtype)) for each in (table, x)]


class _InTable(LibraryOp):
    def finish(self, state: Expr) -> Expr:
        return state

    def applied(self, table: Expr, x: Expr, *more: Expr) -> Expr:
        """For each element of `x`. The others are vectors of one length, which is not 0."""
        given = [table, indexed(x, (..., None)), *more]
        return reduced(self, given, None, -1, keepdims=False)


@dataclass(frozen=True)
class CountBefore(_InTable):
    """How many of the table's values are less than each element or, if `is_right`, no greater."""

    name = "searchsorted"
    is_right: bool

    def fold(self, tile: Tile, table: Expr, x: Expr) -> Expr:
        return library_call(
            LibraryName.COUNT_BEFORE, [*_promoted(table, x), const(self.is_right, BOOL)], [I64]
        )[0]

    def result_dtype(self, dtype: DType) -> DType:
        return I64


class IsMember(_InTable):
    name = "isin"

    def fold(self, tile: Tile, table: Expr, x: Expr) -> Expr:
        are_integers = table.dtype.kind in "iu" and x.dtype.kind in "iu"  # which promotion could round
        return library_call(
            LibraryName.IS_MEMBER, [table, x] if are_integers else _promoted(table, x), [BOOL]
        )[0]

    def merge(self, a: Expr, b: Expr) -> Expr:
        return a | b

    def result_dtype(self, dtype: DType) -> DType:
        return BOOL


class Interpolate(_InTable):
    """The line through the `values` of the table's two nearest points."""

    name, takes_complex, whole_slices = "interp", False, True

    def fold(self, tile: Tile, table: Expr, x: Expr, values: Expr) -> Expr:
        return library_call(LibraryName.INTERPOLATE, [table, x, values], [F64])[0]

    def result_dtype(self, dtype: DType) -> DType:
        return F64
