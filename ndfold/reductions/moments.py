"""Variance and standard deviation."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import reduce

import numpy as np

from ndfold.ir.dtypes import F64, U64, is_exact
from ndfold.ir.functions import (
    EXPONENT_LIMIT,
    components,
    ldexp,
    maximum,
    minimum,
    power_of_two,
    separation,
    sqrt,
)
from ndfold.ir.node import Expr, cast, where
from ndfold.reductions.declaration import Reduction, State, Tile
from ndfold.reductions.totals import Total, bounded_total, near_one


@dataclass(frozen=True)
class Var(Reduction):
    """The variance, Σ |x - mean|² / (n - ddof), or NaN where n ≤ ddof.

    >>> nf.var([1e12 + 1, 1e12 + 3]).compute()
    np.float64(1.0)
    """

    # The corrected two-pass algorithm of Chan, Golub and LeVeque (1983). Each real component
    # keeps a centre near its mean, the bias Σ(x - centre) and the squares Σ(x - centre)², in
    # units of 2**power. The bias holds what the centre is off by. A 64-bit integer does not
    # fit a float64, so those are measured from an `origin`, the smallest of them.
    name = "var"
    ddof: float = 0

    def fold(self, tile: Tile, x: Expr) -> State:
        count, origin, power = tile.count(), None, None
        if not is_exact(x.dtype):
            parts, power = near_one(tile, components(x))
        elif x.dtype.itemsize == 8:
            origin = tile.smallest(x)
            parts = components(cast(x - origin, U64))
        else:
            parts = components(x)
        moments = []
        for part in parts:
            centre = tile.centre(part)
            gap = part - centre
            squares = Total.of(tile, bounded_total(tile, gap * gap).value())
            # A mean in float64 is as good as exact for 32 bits, and a merge for each element must be cheap.
            bias = None if tile.stepwise and not tile.precise else tile.total(gap)
            moments.append(State(centre=centre, bias=bias, squares=squares))
        return State(count=count, origin=origin, power=power if tile.precise else None, moments=moments)

    def merge(self, a: State, b: State) -> State:
        count = a.count + b.count
        power = None if a.power is None else maximum(a.power, b.power)
        origin = None if a.origin is None else minimum(a.origin, b.origin)
        moments = []
        for p, q in zip(_in_frame(a, origin, power), _in_frame(b, origin, power), strict=True):
            centre = p.centre + (q.centre - p.centre) * (b.count / maximum(count, 1))
            moved = _about(centre, p, a.count) + _about(centre, q, b.count)
            moments.append(State(**{"centre": centre, "bias": None, **vars(moved)}))
        return State(count=count, origin=origin, power=power, moments=moments)

    def _unscaled(self, state: State) -> Expr:
        spreads = (
            m.squares.value() if m.bias is None else m.squares.value() - m.bias * (m.bias / state.count)
            for m in state.moments
        )
        freedom = cast(state.count, F64) - self.ddof
        return where(freedom > 0, maximum(reduce(operator.add, spreads), 0.0) / freedom, np.nan)

    def finish(self, state: State) -> Expr:
        variance = self._unscaled(state)
        return variance if state.power is None else ldexp(variance, state.power * 2)


class Std(Var):
    """The standard deviation, which is the square root of the variance.

    >>> nf.std([-1e300, 1e300]).compute()
    np.float64(1e+300)
    """

    name = "std"

    def finish(self, state: State) -> Expr:
        deviation = sqrt(self._unscaled(state))
        return deviation if state.power is None else ldexp(deviation, state.power)


def _in_frame(state: State, origin: Expr | None, power: Expr | None) -> list[State]:
    """The moments of `state`, measured from another origin or in other units."""
    if origin is not None:
        offset = where(state.count > 0, cast(separation(state.origin, origin), F64), 0.0)
        return [State(centre=m.centre + offset, bias=m.bias, squares=m.squares) for m in state.moments]
    if power is None:
        return list(state.moments)
    # Beyond this limit, the values are nothing beside those of the other state.
    scale = power_of_two(maximum(state.power - power, -EXPONENT_LIMIT))
    return [
        State(
            centre=m.centre * scale,
            bias=m.bias * scale,
            squares=m.squares.changed(lambda x: x * scale * scale),
        )
        for m in state.moments
    ]


def _about(centre: Expr, moment: State, count: Expr) -> State:
    """The bias and the squares of the same values about another centre."""
    step = moment.centre - centre
    if moment.bias is None:
        return State(squares=moment.squares.plus(count * step * step))
    bias = moment.bias + count * step
    return State(bias=bias, squares=moment.squares.plus(step * (moment.bias + bias)))
