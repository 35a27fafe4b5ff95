"""The hyperbolic functions and their inverses, from expm1 and log1p, which keep small values accurate."""

from __future__ import annotations

import math

import numpy as np

from ndfold.backends.exp_log import log1p, scaled_expm1
from ndfold.ir.functions import sqrt
from ndfold.ir.node import Expr, apply, coerce, where
from ndfold.ir.ops import Op

_LN2 = math.log(2)


def tanh(x: Expr) -> Expr:
    saturates, twice = (np.finfo(x.dtype).nmant + 5) * _LN2, abs(x + x)
    grown = scaled_expm1(where(twice > saturates, saturates, twice), 0)
    return apply(Op.COPYSIGN, grown / (grown + 2), x)


def _quarter_expm1(x: Expr) -> Expr:
    """A quarter of ``expm1(|x|)``, which is finite wherever sinh and cosh are."""
    overflows = (np.finfo(x.dtype).maxexp + 1.25) * _LN2
    return scaled_expm1(where(abs(x) > overflows, overflows, abs(x)), -2)


def sinh(x: Expr) -> Expr:
    quarter = _quarter_expm1(x)
    size = 2 * quarter + quarter / (2 * quarter + 0.5)
    return where(abs(x) < float(np.finfo(x.dtype).eps), x, apply(Op.COPYSIGN, size, x))


def cosh(x: Expr) -> Expr:
    half = 2 * _quarter_expm1(x) + 0.5
    return half + 0.25 / half


def _log1p_or_doubled(near: Expr, x: Expr) -> Expr:
    """``log1p(near)`` or, where `x` is so large that 1 is lost beside it, ``log(2x)``."""
    is_far = x > 4 / float(np.finfo(x.dtype).eps)
    return log1p(where(is_far, x, near)) + where(is_far, coerce(_LN2, x.dtype), 0.0)


def arcsinh(x: Expr) -> Expr:
    size = abs(x)
    return apply(Op.COPYSIGN, _log1p_or_doubled(size + x * x / (1 + sqrt(1 + x * x)), size), x)


def arccosh(x: Expr) -> Expr:
    excess = where(x < 1, np.nan, x - 1)
    return _log1p_or_doubled(excess + sqrt(excess * (excess + 2)), x)


def arctanh(x: Expr) -> Expr:
    return apply(Op.COPYSIGN, 0.5 * log1p(2 * abs(x) / (1 - abs(x))), x)
