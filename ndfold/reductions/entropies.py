"""Reductions through exp and log: logsumexp and the entropies."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ndfold.errors import Message, Parameter
from ndfold.ir.dtypes import F64
from ndfold.ir.functions import (
    equal,
    exp_nonpositive,
    isfinite,
    log,
    log1p,
    log_finite,
    maximum,
    two_sum,
    widened,
)
from ndfold.ir.node import Expr, cast, require, where
from ndfold.ir.ops import FoldName
from ndfold.reductions.declaration import Reduction, State, Tile
from ndfold.reductions.totals import Total, bounded_total, total_of_weighted


class _Weights(Reduction):
    """Weights relative to the largest, so that nothing overflows.

    The mass is ``ties + rest``: how many weights are exactly 1, and the total of the others.
    Keeping them apart saves a `rest` far below 1 from being rounded away (Blanchard, Higham and
    Higham, "Accurately computing the log-sum-exp and softmax functions", 2021). `surprise`, if
    wanted, is ``-Σ weight * log(weight)``.
    """

    takes_complex = False
    with_surprise: ClassVar[bool] = False

    def relative(self, x: Expr, peak: Expr) -> tuple[Expr, Expr]:
        """The weight of `x` beside `peak`, and its logarithm."""
        return exp_nonpositive(x - peak), x - peak

    def fold(self, tile: Tile, x: Expr) -> State:
        x = widened(x)
        peak = tile.largest(x)
        top = equal(x, peak)
        weight, logarithm = self.relative(x, peak)
        weight = where(top, 0.0, weight)
        rest = (
            bounded_total(tile, weight).value()
            if tile.precise
            else tile.fold(FoldName.WEIGHTS, cast(weight, F64))[0]
        )
        surprise = None
        if self.with_surprise:
            surprise = Total.of(tile, -bounded_total(tile, _times(weight, logarithm)).value())
        return State(peak=peak, ties=tile.count(top), rest=Total.of(tile, rest), surprise=surprise)

    def merge(self, a: State, b: State) -> State:
        peak = maximum(a.peak, b.peak)
        return State(**{"surprise": None, **vars(self._under(peak, a) + self._under(peak, b))}, peak=peak)

    def _under(self, peak: Expr, state: State) -> State:
        """The sums of `state`, relative to a peak that is at least as high as its own."""
        same, mass = equal(state.peak, peak), _mass(state)
        weight, logarithm = self.relative(cast(state.peak, F64), cast(peak, F64))
        weight = where(equal(mass, 0), 0.0, weight)

        def moved(total: Total, lowered: Expr) -> Total:
            return total.changed(lambda high: where(same, high, lowered), lambda low: where(same, low, 0.0))

        under = State(ties=where(same, state.ties, 0), rest=moved(state.rest, mass * weight))
        if self.with_surprise:
            lowered = state.surprise.value() * weight - mass * _times(weight, logarithm)
            under.surprise = moved(state.surprise, lowered)
        return under


def _times(weight: Expr, logarithm: Expr) -> Expr:
    """``weight * logarithm`` in float64, where 0 * log 0 is 0."""
    return cast(weight, F64) * cast(where(equal(weight, 0), 0.0, logarithm), F64)


def _mass(state: State) -> Expr:
    mass: Expr = state.ties + state.rest.value()
    return mass


def _log_mass(state: State) -> Expr:
    return log1p((state.ties - 1) + state.rest.value())


def _entropy(state: State) -> Expr:
    """``-Σ p log p`` for ``p = weight / mass``. Both terms are positive, so nothing cancels."""
    entropy = _log_mass(state) + state.surprise.value() / _mass(state)
    return where(isfinite(state.peak), entropy, np.nan)


class LogSumExp(_Weights):
    """The logarithm of a sum of exponentials, log Σ exp(x), with no overflow.

    >>> nf.logsumexp([1000.0, -np.inf]).compute()
    np.float64(1000.0)
    """

    name = "logsumexp"

    def finish(self, state: State) -> Expr:
        peak: Expr = state.peak
        return _log_mass(state) + peak


class Peak(_Weights):
    """The value that `softmax` subtracts."""

    name = "softmax"

    def finish(self, state: State) -> Expr:
        peak: Expr = state.peak
        return peak


class InverseMass(Peak):
    """1 / Σ exp(x - peak), or NaN beside an infinite peak."""

    def finish(self, state: State) -> Expr:
        return where(isfinite(state.peak), 1 / _mass(state), np.nan)


class LogMass(Peak):
    """log Σ exp(x - peak), or NaN beside an infinite peak."""

    def finish(self, state: State) -> Expr:
        return where(isfinite(state.peak), _log_mass(state), np.nan)


class CrossEntropy(_Weights):
    """logsumexp(x) - x[label]. The peak is taken from x[label] first, which keeps a small loss exact."""

    name = "cross_entropy"

    def fold(self, tile: Tile, x: Expr, label: Expr) -> State:  # type: ignore[override]
        hit = equal(tile.position, label)
        chosen = State(logit=tile.total(where(hit, widened(x), 0.0)), hits=tile.count(hit))
        return State(weights=super().fold(tile, x), chosen=chosen)

    def merge(self, a: State, b: State) -> State:
        return State(weights=super().merge(a.weights, b.weights), chosen=a.chosen + b.chosen)

    def finish(self, state: State) -> Expr:
        peak = cast(state.weights.peak, F64)
        loss = where(isfinite(peak), (peak - state.chosen.logit) + _log_mass(state.weights), np.nan)
        message = Message(
            "cross_entropy: a label is no class of the logits. If it marks padding, pass ",
            Parameter("ignore_index", ""),
            ".",
        )
        return require(state.chosen.hits > 0, loss, IndexError, message)


class SoftmaxEntropy(_Weights):
    """The entropy, in nats, of softmax(x). A logit of -inf has probability 0.

    >>> round(float(nf.softmax_entropy([2, 2, -np.inf])), 6)
    0.693147
    """

    name, with_surprise = "softmax_entropy", True

    def relative(self, x: Expr, peak: Expr) -> tuple[Expr, Expr]:
        # Far below the peak, rounding the gap moves a weight by many last places, and such
        # weights are all that the entropy of a confident slice consists of.
        gap, lost = two_sum(x, -peak)
        weight = exp_nonpositive(gap)
        return weight + weight * where(abs(lost) < 1, lost, 0.0), gap

    def finish(self, state: State) -> Expr:
        return _entropy(state)


@dataclass(frozen=True)
class Entropy(_Weights):
    """The entropy in nats, -Σ x ln x, where 0 ln 0 is 0. A negative value gives NaN.

    >>> round(float(nf.entropy([5, 5, 0], normalize=True)), 6)
    0.693147
    """

    name, with_surprise = "entropy", True
    normalize: bool = False

    def relative(self, x: Expr, peak: Expr) -> tuple[Expr, Expr]:
        # Under a far larger peak a negative value would round to -0.0, and pass for a zero.
        weight = where(x < 0, np.nan, x / peak)
        return weight, log(weight)

    def fold(self, tile: Tile, x: Expr) -> State:
        if self.normalize:
            return super().fold(tile, x)
        x = widened(x)
        return total_of_weighted(tile, x, log_finite(x))

    def merge(self, a: State, b: State) -> State:
        return super().merge(a, b) if self.normalize else a + b

    def finish(self, state: State) -> Expr:
        return where(state.peak > 0, _entropy(state), np.nan) if self.normalize else 0 - state.value()


class ShannonEntropy(Entropy):
    """The entropy in bits, -Σ x log₂ x.

    >>> round(float(nf.shannon_entropy([0.25, 0.25, 0.25, 0.25])), 6)
    2.0
    """

    name = "shannon_entropy"

    def finish(self, state: State) -> Expr:
        return super().finish(state) / math.log(2)


class LogEntropy(Entropy):
    """The logarithm of the entropy, ln(-Σ x ln x).

    >>> round(float(nf.log_entropy([0.1, 0.2, 0.3, 0.4])), 6)
    0.246746
    """

    name = "log_entropy"

    def finish(self, state: State) -> Expr:
        return log(super().finish(state))
