"""Sorting, and searching in what is sorted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, Self, TypeVar

import numpy as np

from ndfold.array.base import ArrayLike, expression
from ndfold.array.elementwise import Elementwise
from ndfold.array.reshaping import Reshaping
from ndfold.forms import sorting
from ndfold.forms.searching import count_before
from ndfold.ir.dtypes import F32, NARROW
from ndfold.ir.indexing import checked_axis
from ndfold.ir.node import Expr
from ndfold.ir.rearranging import looked_up, materialized

ArrayT = TypeVar("ArrayT", bound="Sorting")


class Sorting(Reshaping, Elementwise):
    def argsort(
        self,
        /,
        axis: int | None = -1,
        kind: str | None = None,
        *,
        descending: bool = False,
        stable: bool = True,
    ) -> Self:
        """The positions that sort the array along `axis`. With None, it is flattened first.

        Ties keep their order, whatever `kind` and `stable` say.

        Examples
        --------
        >>> nf.argsort([5, 7, 5], descending=True).compute()
        array([1, 0, 2])
        """
        return sorted_along(sorting.argsort, self, axis, descending)

    def searchsorted(
        self, x2: ArrayLike, /, side: Literal["left", "right"] = "left", sorter: ArrayLike = None
    ) -> Self:
        """Where each value of `x2` belongs in the sorted vector `x1`.

        `sorter` gives the positions that sort `x1`. Either array may be larger than memory.

        Examples
        --------
        >>> nf.searchsorted([1, 3, 3, 8], [3, 9], side="right").compute()
        array([3, 4])
        """
        sequence, values = comparable(self), comparable(type(self)(expression(x2)))
        if sequence.ndim != 1:
            raise ValueError(f"searchsorted looks in a vector, not in shape {sequence.shape}.")
        if side not in ("left", "right"):
            raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
        if not sequence.size or not values.size:
            return type(self)(expression(np.broadcast_to(np.int64(0), values.shape)))
        table = expression(sequence)
        if sorter is not None:
            order = type(self)(expression(sorter, "sorter"))
            if order.shape != sequence.shape or order.dtype.kind not in "iu":
                raise ValueError(f"sorter must be {sequence.size} integers, not {order!r}.")
            table = materialized(looked_up(table, expression(order)))
        return type(self)(count_before(table, expression(values), side == "right"))


def comparable(x: ArrayT) -> ArrayT:
    """`x` in a dtype that NumPy can sort. It misplaces NaN among the narrow floats that it lacks."""
    return x.astype(F32) if x.dtype in NARROW else x


def sorted_along(
    sort: Callable[[Expr, int, bool], Expr], x: ArrayT, axis: int | None, descending: bool
) -> ArrayT:
    flat = x.ravel() if axis is None else x
    return type(x)(sort(expression(flat), checked_axis(axis or 0, flat.ndim), bool(descending)))
