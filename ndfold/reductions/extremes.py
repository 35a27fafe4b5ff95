"""The largest and smallest values, and where they are."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from ndfold.ir import dtypes
from ndfold.ir.dtypes import C128, F64, I64, DType
from ndfold.ir.folds import FOLDS
from ndfold.ir.functions import components, equal, isnan, magnitude, maximum, minimum, widened
from ndfold.ir.indexing import MAX_SIZE
from ndfold.ir.node import Expr, bitcast, cast, const, from_parts, require, where
from ndfold.ir.ops import FoldName
from ndfold.reductions.declaration import Reduction, State, Tile

NOWHERE = MAX_SIZE  # later than every position


class _Extreme(Reduction):
    """The best of the values or, if `absolute`, of their magnitudes."""

    best: ClassVar[FoldName]
    absolute: ClassVar[bool] = False
    takes_complex = False
    needs_elements = True

    def key(self, x: Expr) -> Expr:
        if self.absolute:
            return magnitude(x)
        return x if dtypes.is_exact(x.dtype) else widened(x)

    def better(self, a: Expr, b: Expr) -> Expr:
        return FOLDS[self.best].combine(a, b)[0]


class Max(_Extreme):
    """The largest value.

    >>> nf.max([1.0, np.nan, 3.0], skipna=True).compute()
    np.float64(3.0)
    """

    name, best = "max", FoldName.MAX

    def fold(self, tile: Tile, x: Expr) -> State:
        [value] = tile.fold(self.best, self.key(x))
        return State(value=value, count=None if tile.mask is None else tile.count())

    def merge(self, a: State, b: State) -> State:
        count = None if a.count is None else a.count + b.count
        return State(value=self.better(a.value, b.value), count=count)

    def finish(self, state: State) -> Expr:
        value: Expr = state.value
        if state.count is None:
            return value
        if not dtypes.is_exact(value.dtype):
            return where(state.count > 0, value, np.nan)
        message = (
            f"{self.name}: a slice of integers is empty, because of where= or because no element has some "
        )
        message += "label from 0 up. Cast to a float to get NaN there."
        return require(state.count > 0, value, ValueError, message)

    def result_dtype(self, dtype: DType) -> DType:
        if not self.absolute:
            return dtype
        if dtypes.is_exact(dtype):
            return dtypes.unsigned(dtype) if dtype.kind == "i" else dtype
        return dtypes.real(dtypes.floating(dtype))


class Min(Max):
    """The smallest value.

    >>> nf.min([[4, 2], [1, 3]], axis=0).compute()
    array([1, 2])
    """

    name, best = "min", FoldName.MIN


class AbsMax(Max):
    """The largest magnitude, which is the entrywise maximum norm. It is 0 for an empty slice.

    >>> nf.absmax(np.array([-128, 5], "int8")).compute()
    np.uint8(128)
    """

    name, absolute, takes_complex, needs_elements = "absmax", True, True, False

    def fold(self, tile: Tile, x: Expr) -> State:
        return State(value=maximum(tile.largest(self.key(x)), False), count=None)


class AbsMin(Min):
    """The smallest magnitude.

    >>> nf.absmin([-1.5, 2.0]).compute()
    np.float64(1.5)
    """

    name, absolute, takes_complex = "absmin", True, True


class ArgMax(_Extreme):
    """The first position of the largest value. Over several axes it is flat, in C order.

    >>> nf.argmax([[0, 7], [7, 0]]).compute()
    np.int64(1)
    """

    name, best = "argmax", FoldName.MAX

    def key(self, x: Expr) -> Expr:
        return _rank_of_magnitude(x) if x.dtype.kind == "c" else super().key(x)

    def fold(self, tile: Tile, x: Expr) -> State:
        key = self.key(x)
        [value] = tile.fold(self.best, key)
        return State(value=value, position=tile.smallest(_if_best(key, value, tile.position)))

    def merge(self, a: State, b: State) -> State:
        value = self.better(a.value, b.value)
        candidates = (_if_best(side.value, value, side.position) for side in (a, b))
        return State(value=value, position=minimum(*candidates))

    def finish(self, state: State) -> Expr:
        return found(state.position)

    def result_dtype(self, dtype: DType) -> DType:
        return I64


class ArgMin(ArgMax):
    """The first position of the smallest value. Over several axes it is flat, in C order.

    >>> nf.argmin([3, 1, 1]).compute()
    np.int64(1)
    """

    name, best = "argmin", FoldName.MIN


class ArgAbsMax(ArgMax):
    """The first position of the largest magnitude. Over several axes it is flat, in C order.

    >>> nf.argabsmax([3, -5, 4]).compute()
    np.int64(1)
    """

    name, absolute, takes_complex = "argabsmax", True, True


class ArgAbsMin(ArgMin):
    """The first position of the smallest magnitude. Over several axes it is flat, in C order.

    >>> nf.argabsmin([3, -5, 2]).compute()
    np.int64(2)
    """

    name, absolute, takes_complex = "argabsmin", True, True


def _rank_of_magnitude(x: Expr) -> Expr:
    """A float64 that is ordered as the complex ``|x|`` is, even where that overflows."""
    size = abs(cast(x, C128))
    if x.dtype != C128:
        return size
    # Halving would merge subnormals, so sizes under 1 go, bit for bit, to the negative floats.
    below_one = -bitcast(bitcast(const(1, F64), I64) - bitcast(size, I64), F64)
    return where(size < 1, below_one, abs(from_parts(*(part / 2 for part in components(x)))))


def _if_best(key: Expr, best: Expr, position: Expr) -> Expr:
    # Where there is a NaN, the best is NaN too.
    wins = equal(key, best) if dtypes.is_exact(key.dtype) else equal(key, best) | isnan(key)
    return where(wins, position, NOWHERE)


def found(position: Expr) -> Expr:
    return where(equal(position, NOWHERE), -1, position)
