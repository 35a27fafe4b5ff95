"""Polynomials that stand in for functions: deriving their coefficients, and evaluating them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from decimal import Context, Decimal, localcontext
from fractions import Fraction

import numpy as np

from ndfold.ir.node import Expr, Operand, coerce, elementwise
from ndfold.ir.ops import Op

PI = Decimal("3.14159265358979323846264338327950288419716939937510582097494459230781640628620899")
_DIGITS = 80


def interpolated(
    function: Callable[[Decimal], Decimal], width: float, terms: int, start: float = 0
) -> list[float]:
    """The polynomial that meets `function` at the Chebyshev points of the `width` from `start`."""
    with localcontext(Context(prec=_DIGITS)):
        points = [
            Decimal(start + width * math.sin(math.pi * (k + 0.5) / (2 * terms)) ** 2) for k in range(terms)
        ]
        differences = [function(point) for point in points]
        for order in range(1, terms):  # Newton's divided differences
            for k in reversed(range(order, terms)):
                differences[k] = (differences[k] - differences[k - 1]) / (points[k] - points[k - order])
        found = list[Decimal]()
        for point, difference in zip(reversed(points), reversed(differences), strict=True):
            found = [a - point * b for a, b in zip([difference, *found], [*found, Decimal(0)], strict=True)]
    return [float(coefficient) for coefficient in found]


def economised(series: Sequence[Fraction], low: float, high: float, terms: int) -> list[float]:
    """The first `terms` of a power series, adjusted to stand in for the rest on an interval."""
    slope, middle = 2 / (Fraction(high) - Fraction(low)), (Fraction(high) + Fraction(low)) / 2
    chebyshev = [np.array([Fraction(1)]), np.array([-slope * middle, slope])]
    while len(chebyshev) < len(series):
        chebyshev.append(2 * np.convolve(chebyshev[1], chebyshev[-1]) - np.append(chebyshev[-2], [0, 0]))
    left = np.array(series)
    for top in reversed(chebyshev[terms:]):
        left = (left - top * (left[-1] / top[-1]))[:-1]
    return [float(coefficient) for coefficient in left]


def multiply_add(a: Expr, b: Operand, c: Operand) -> Expr:
    return elementwise(Op.MULTIPLY_ADD, [a, coerce(b, a.dtype), coerce(c, a.dtype)], a.dtype)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients run from the constant term upward."""
    value = coerce(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = multiply_add(value, x, coefficient)
    return value
