"""The length and the angle of a vector in the plane, without branches."""

from __future__ import annotations

from decimal import Decimal
from fractions import Fraction

import numpy as np

from ndfold.backends.polynomials import PI, interpolated, multiply_add, polynomial
from ndfold.ir.dtypes import F32, F64
from ndfold.ir.functions import equal, exponent, isinf, maximum, minimum, power_of_two, sqrt
from ndfold.ir.node import Expr, apply, cast, coerce, where
from ndfold.ir.ops import Op

_TERMS = {F32: 9, F64: 21}
_SERIES_TERMS = 250  # each is at most half the last


def hypot(x: Expr, y: Expr) -> Expr:
    """Floats are widened, or scaled by a power of two, so that their squares are in range."""
    if x.dtype == F32:
        a, b = cast(x, F64), cast(y, F64)
        length = cast(sqrt(a * a + b * b), F32)
    else:
        power = exponent(maximum(abs(x), abs(y)))
        a, b = x * power_of_two(-power), y * power_of_two(-power)
        length = sqrt(multiply_add(a, a, b * b)) * power_of_two(power)
    return where(isinf(x) | isinf(y), np.inf, length)


def _arctan_excess(square: Decimal) -> Decimal:
    """``(arctan(t) - t) / t³`` for ``t² = square``, by Euler's series."""
    total, term = Decimal(0), 1 / (1 + square)
    for k in range(1, _SERIES_TERMS):
        total, term = total + term, term * 2 * k * square / ((2 * k + 1) * (1 + square))
    return (total - 1) / square


def _taken_from(whole: Fraction, angle: Expr) -> Expr:
    """``whole - angle``, with the part of `whole` that the dtype cannot hold."""
    high = float(angle.dtype.type(whole))
    return high - (angle - float(whole - Fraction(high)))


def arctan2(y: Expr, x: Expr) -> Expr:
    """The angle in the first octant, reflected into the vector's own."""
    small, large = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    slope = where(equal(large, 0), 0.0, where(equal(small, large), 1.0, small / large))
    square = slope * slope
    excess = polynomial(square, interpolated(_arctan_excess, 1, _TERMS[x.dtype]))
    angle = where(equal(slope, 1), float(PI / 4), multiply_add(slope * square, excess, slope))
    angle = where(abs(y) > abs(x), _taken_from(Fraction(PI) / 2, angle), angle)
    is_left = apply(Op.COPYSIGN, coerce(1, x.dtype), x) < 0
    return apply(Op.COPYSIGN, where(is_left, _taken_from(Fraction(PI), angle), angle), y)


def arctan(x: Expr) -> Expr:
    return arctan2(x, coerce(1, x.dtype))


def arcsin(x: Expr) -> Expr:
    return arctan2(x, _other_side(x))


def arccos(x: Expr) -> Expr:
    return arctan2(_other_side(x), x)


def _other_side(x: Expr) -> Expr:
    """``sqrt(1 - x²)``, in a form that does not cancel near 1."""
    return sqrt(where(abs(x) < 0.5, 1 - x * x, (1 - x) * (1 + x)))
