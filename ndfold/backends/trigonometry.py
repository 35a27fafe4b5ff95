"""sin, cos and tan of moderate arguments, by branch-free polynomials after Cody and Waite's reduction by π/2.

They are not among the expansions, because a backend that uses them must mend what lies beyond `LIMIT`.
"""

from __future__ import annotations

import math
from fractions import Fraction

from ndfold.backends.polynomials import PI, economised, multiply_add, polynomial
from ndfold.ir.dtypes import F32, F64, I32, I64
from ndfold.ir.functions import equal
from ndfold.ir.node import Expr, bitcast, cast, where
from ndfold.ir.ops import Op

LIMIT = 2.0**23
_PART_BITS = 30  # so that a part's product with any count of quarter turns is exact
_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in the lowest bits
_LARGEST_SQUARE = 0.617  # (π/4)²
_TERMS = {F32: 3, F64: 6}


def _quarter_turn(short_parts: int) -> list[float]:
    """π/2 as a sum of some short parts, and one for the rest."""
    parts, left = [], Fraction(PI) / 2
    for k in range(1, short_parts + 1):
        scale = 2 ** (_PART_BITS * k - 1)
        parts.append(Fraction(round(left * scale), scale))
        left -= parts[-1]
    return [float(part) for part in (*parts, left)]


def _reduced(x: Expr) -> tuple[Expr, Expr]:
    """`r`, and bits whose lowest are `n`, where ``x = n π/2 + r``."""
    shifted = multiply_add(cast(x, F64), 2 / math.pi, _ROUNDER)
    n, (first, *middle, last) = shifted - _ROUNDER, _quarter_turn(1 if x.dtype == F32 else 3)
    rest, lost = multiply_add(n, -first, cast(x, F64)), n * -last
    for part in middle:
        before, rest = rest, multiply_add(n, -part, rest)
        lost = lost + multiply_add(n, -part, before - rest)
    return cast(rest + lost, x.dtype), cast(bitcast(shifted, I64), I32 if x.dtype == F32 else I64)


def _series(square: Expr, first_power: int) -> Expr:
    """``1/p! - x²/(p + 2)! + ...``, where `p` is `first_power`."""
    terms = _TERMS[square.dtype]
    taylor = [Fraction((-1) ** k, math.factorial(first_power + 2 * k)) for k in range(terms + 4)]
    return polynomial(square, economised(taylor, 0, _LARGEST_SQUARE, terms))


def _sine(rest: Expr, quarter_turns: Expr) -> Expr:
    square = rest * rest
    sine = multiply_add(-rest * square, _series(square, 3), rest)
    cosine = multiply_add(square, multiply_add(square, _series(square, 4), -0.5), 1.0)
    value = where(equal(quarter_turns & 1, 0), sine, cosine)
    return where(equal(quarter_turns & 2, 0), value, -value)


def sin(x: Expr) -> Expr:
    return where(equal(x, 0), x, _sine(*_reduced(x)))


def cos(x: Expr) -> Expr:
    rest, quarter_turns = _reduced(x)
    return _sine(rest, quarter_turns + 1)


def tan(x: Expr) -> Expr:
    return sin(x) / cos(x)


WITHIN_LIMIT = {Op.SIN: sin, Op.COS: cos, Op.TAN: tan}
