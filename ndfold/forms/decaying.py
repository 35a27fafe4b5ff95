"""Means whose weights decay exponentially, as a scan."""

from __future__ import annotations

import math
from functools import cache

from ndfold.forms.monoids import Factor, Monoid
from ndfold.forms.prefixes import scanned
from ndfold.forms.runs import positions_along
from ndfold.ir.dtypes import F64, DType
from ndfold.ir.functions import isnan
from ndfold.ir.node import Expr, broadcast, cast, const, scalar, where
from ndfold.ir.program import arguments, flatten, trace

# A smaller factor counts as 0. It would otherwise stay among the subnormal numbers, which are slow.
_LEAST_DECAY = 2.0**-1000


def decaying_mean(x: Expr, axis: int, alpha: float, min_weight: float) -> Expr:
    """For real floats, the mean of each prefix in which an element weighs ``alpha * (1 - alpha)**age``.

    NaN weighs nothing. The result is NaN where the weights add up to less than `min_weight`.
    """

    def finish(state: list[Expr], _: Expr | None) -> list[Expr]:
        total, count, _decay = state
        is_enough = count * scalar(alpha, F64) >= scalar(min_weight, F64)
        return [cast(where(is_enough, total / count, math.nan), x.dtype)]

    operands = [x, broadcast(scalar(1 - alpha, F64), x.shape), positions_along(x.shape, axis)]
    return scanned(_decaying(x.dtype), operands, axis, finish)[0]


@cache
def _decaying(dtype: DType) -> Monoid:
    """Its state is a decayed total and count, and the factor by which all that came before them decays."""
    x, decay = arguments([dtype, F64])
    lift = [where(isnan(x), 0.0, cast(x, F64)), cast(~isnan(x), F64), decay]
    empty = flatten([const(each, F64) for each in (0, 0, 1)])
    identity = tuple(empty.instructions[n] for n in empty.results)
    factors = (Factor(0, 3, trace(_merged, *[F64] * 6)),)
    return Monoid("decaying_mean", 1, None, flatten(lift), identity, factors, flatten(arguments([F64])))


def _merged(total: Expr, count: Expr, decay: Expr, *later: Expr) -> list[Expr]:
    new_total, new_count, by = later
    decay = decay * by
    return [total * by + new_total, count * by + new_count, where(decay < _LEAST_DECAY, 0.0, decay)]
