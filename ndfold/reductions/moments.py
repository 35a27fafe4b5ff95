"""Variance and standard deviation."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ndfold.expr.dtypes import F64, is_exact
from ndfold.expr.functions import components, ldexp, maximum, sqrt
from ndfold.expr.node import Expr, cast, where
from ndfold.reductions.declaration import Reduction, State, Tile
from ndfold.reductions.totals import bounded_total, near_one

# An int64 without these low bits converts to float64 exactly.
_LOW_BITS = 0x7FF


@dataclass(frozen=True)
class Var(Reduction):
    """Σ |x - mean|² / (n - ddof), or NaN where n ≤ ddof.

    >>> nf.var([1e12 + 1, 1e12 + 3]).compute()
    np.float64(1.0)
    """

    # The corrected two-pass algorithm of Chan, Golub and LeVeque (1983). Each real component
    # keeps a centre near its mean, the bias Σ(x - centre) and the squares Σ(x - centre)², in
    # units of 2**power. The bias holds what rounding the centre lost.
    name = "var"
    ddof: float = 0

    def fold(self, tile: Tile, x: Expr) -> State:
        count, fine = tile.count(), None
        if is_exact(x.dtype):  # integers need no scaling, but 64 bits do not fit a float64
            parts, power = components(x), None
            if x.dtype.itemsize == 8:
                parts, fine = components(x - (x & _LOW_BITS)), cast(x & _LOW_BITS, F64)
        else:
            parts, power = near_one(tile, components(x))
        moments = []
        for part in parts:
            centre = tile.total(part if fine is None else part + fine) / maximum(count, 1)
            gap = part - centre if fine is None else part - centre + fine
            squares = bounded_total(tile, gap * gap).value()
            moments.append(State(centre=centre, bias=tile.total(gap), squares=squares))
        return State(count=count, power=power if tile.precise else None, moments=moments)

    def merge(self, a: State, b: State) -> State:
        count = a.count + b.count
        power = None if a.power is None else maximum(a.power, b.power)
        moments = []
        for p, q in zip(_in_units(a, power), _in_units(b, power), strict=True):
            centre = p.centre + (q.centre - p.centre) * (b.count / maximum(count, 1))
            moved = _about(centre, p, a.count) + _about(centre, q, b.count)
            moments.append(State(centre=centre, **vars(moved)))
        return State(count=count, power=power, moments=moments)

    def _unscaled(self, state: State) -> Expr:
        spreads = (m.squares - m.bias * (m.bias / state.count) for m in state.moments)
        freedom = cast(state.count, F64) - self.ddof
        return where(freedom > 0, maximum(reduce(operator.add, spreads), 0.0) / freedom, np.nan)

    def finish(self, state: State) -> Expr:
        variance = self._unscaled(state)
        return variance if state.power is None else ldexp(variance, state.power * 2)


class Std(Var):
    """The square root of the variance.

    >>> nf.std([-1e300, 1e300]).compute()
    np.float64(1e+300)
    """

    name = "std"

    def finish(self, state: State) -> Expr:
        deviation = sqrt(self._unscaled(state))
        return deviation if state.power is None else ldexp(deviation, state.power)


def _in_units(state: State, power: Expr | None) -> list[State]:
    if power is None:
        return list(state.moments)
    shift = state.power - power
    return [
        State(centre=ldexp(m.centre, shift), bias=ldexp(m.bias, shift), squares=ldexp(m.squares, shift * 2))
        for m in state.moments
    ]


def _about(centre: Expr, moment: State, count: Expr) -> State:
    """The bias and the squares of the same values about another centre."""
    step = moment.centre - centre
    bias = moment.bias + count * step
    return State(bias=bias, squares=moment.squares + step * (moment.bias + bias))
