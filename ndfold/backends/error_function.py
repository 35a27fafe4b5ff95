"""erf and erfc as branch-free polynomials.

erf takes its own series below 1, and that of ``log(erfc)`` from there on. erfc must keep its relative
accuracy far out, so it is ``exp(-x²)`` times a function that varies slowly.
"""

from __future__ import annotations

from decimal import Decimal
from typing import NamedTuple

from ndfold.backends.polynomials import PI, interpolated, multiply_add, polynomial
from ndfold.ir.dtypes import F32, F64, unsigned
from ndfold.ir.functions import exp_nonpositive
from ndfold.ir.node import Expr, apply, bitcast, coerce, where
from ndfold.ir.ops import Op

_SERIES_TERMS = 200  # at 6, the next is under 1e-60
_FRACTION_FROM, _FRACTION_TERMS = 4, 200  # the continued fraction is then right to 1e-60


class _Fit(NamedTuple):
    saturates: float  # from here on, erf rounds to 1
    near_terms: int
    far_terms: int


_FITS = {F32: _Fit(4.0, 7, 8), F64: _Fit(6.0, 13, 24)}


class _ComplementFit(NamedTuple):
    vanishes: float  # from here on, erfc rounds to 0
    middle: int  # the polynomial is in (x - middle) / (x + middle)
    terms: int
    low_bits: int  # a float without these has an exact square


_COMPLEMENT_FITS = {F32: _ComplementFit(10.125, 2, 10, 12), F64: _ComplementFit(27.25, 4, 23, 27)}


def _erf_over_x(square: Decimal) -> Decimal:
    total, term = Decimal(0), Decimal(1)
    for k in range(_SERIES_TERMS):
        total, term = total + term / (2 * k + 1), -term * square / (k + 1)
    return 2 * total / PI.sqrt()


def _log_erfc(x: Decimal) -> Decimal:
    return (1 - x * _erf_over_x(x * x)).ln()


def _scaled_erfc(x: Decimal) -> Decimal:
    """``exp(x²) erfc(x)``. Far out, it is Laplace's continued fraction."""
    if x < _FRACTION_FROM:
        return (x * x + _log_erfc(x)).exp()
    denominator = x
    for k in range(_FRACTION_TERMS, 0, -1):
        denominator = x + k / (2 * denominator)
    return 1 / (denominator * PI.sqrt())


def erf(x: Expr) -> Expr:
    fit = _FITS[x.dtype]
    size = where(abs(x) > fit.saturates, fit.saturates, abs(x))
    excess = polynomial(size * size, interpolated(lambda s: _erf_over_x(s) - 1, 1, fit.near_terms))
    # In powers of x - 1, the terms are large only where erfc is too small for their rounding to show.
    tail = polynomial(size - 1, interpolated(lambda t: _log_erfc(t + 1), fit.saturates - 1, fit.far_terms))
    return apply(Op.COPYSIGN, where(size < 1, multiply_add(size, excess, size), 1 - exp_nonpositive(tail)), x)


def erfc(x: Expr) -> Expr:
    vanishes, middle, terms, low_bits = _COMPLEMENT_FITS[x.dtype]

    def slope(ratio: Decimal) -> Decimal:
        """``(1 + 2x) exp(x²) erfc(x)`` stays from 1 to 1.3. This is its excess, over ``x / (x + middle)``."""
        at = middle * (1 + ratio) / (1 - ratio)
        return ((1 + 2 * at) * _scaled_erfc(at) - 1) * (at + middle) / at

    # Lanes that vanish compute erfc(0) instead, since underflow is slow on many processors.
    is_far = abs(x) > where(x < 0, coerce(_FITS[x.dtype].saturates, x.dtype), vanishes)
    size = where(is_far, 0.0, abs(x))
    share = size / (size + middle)
    coefficients = interpolated(slope, 2 * vanishes / (vanishes + middle), terms, start=-1)
    scaled = multiply_add(share, polynomial(2 * share - 1, coefficients), 1) / (2 * size + 1)
    # exp would magnify the rounding error of the square, so that error is found and made up for.
    high = bitcast(bitcast(size, unsigned(x.dtype)) >> low_bits << low_bits, x.dtype)
    square = size * size
    excess = (square - high * high) - (size - high) * (size + high)
    value = where(is_far, 0.0, multiply_add(scaled, excess, scaled) * exp_nonpositive(-square))
    return where(x < 0, 2 - value, value)
