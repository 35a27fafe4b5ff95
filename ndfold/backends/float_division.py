"""Floored division of floats and its remainder, from `fmod`, as NumPy computes them."""

from __future__ import annotations

from functools import partial

import numpy as np

from ndfold.ir.functions import equal, isinf, not_equal
from ndfold.ir.node import Expr, apply, cast, where
from ndfold.ir.ops import Op

_fmod = partial(apply, Op.FMOD)
_copysign = partial(apply, Op.COPYSIGN)


def overshoots(rest: Expr, divisor: Expr) -> Expr:
    """Where the quotient that is rounded toward zero, and leaves `rest`, lies above the floor."""
    return not_equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


def remainder(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b)
    return where(equal(rest, 0), _copysign(0.0, b), where(overshoots(rest, b), rest + b, rest))


def floor_divide(a: Expr, b: Expr) -> Expr:
    """``floor(a / b)`` would be one too many where the quotient rounds up to an integer."""
    rest = _fmod(a, b)
    nearly_whole = (a - rest) / b - cast(overshoots(rest, b), a.dtype)
    below = apply(Op.FLOOR, nearly_whole)
    whole = where(nearly_whole - below > 0.5, below + 1, below)
    return where(equal(b, 0), a / b, where(equal(nearly_whole, 0), _copysign(0.0, a / b), whole))


def fmod_terms(a: Expr, b: Expr) -> tuple[Expr, ...]:
    """Three terms whose exact multiply-add `fmod_from` takes, and where that does not hold."""
    quotient = apply(Op.TRUNC, abs(a) / abs(b))
    return -quotient, abs(b), abs(a), (quotient >= 2.0 ** np.finfo(a.dtype).nmant) | isinf(b)


def fmod_from(rest: Expr, a: Expr, b: Expr) -> Expr:
    """A quotient that was rounded up to a whole number leaves a negative `rest`."""
    return _copysign(where(rest < 0, rest + abs(b), rest), a)
