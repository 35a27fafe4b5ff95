"""exp and log as branch-free polynomials. LLVM's own become a library call for each lane.

Both reduce the argument as in Cody and Waite, "Software Manual for the Elementary Functions"
(1980), and then sum a Taylor series that Chebyshev economisation has shortened.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ndfold.ir.dtypes import F32, F64, I32, I64, DType
from ndfold.ir.functions import equal
from ndfold.ir.node import Expr, Operand, bitcast, cast, coerce, elementwise, where
from ndfold.ir.ops import Op

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436")
_HALF_LN2 = 0.3466
_LARGEST_S = 0.1716  # (√2 - 1) / (√2 + 1)


class _FloatFormat(NamedTuple):
    integer: DType
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int

    @property
    def ln2(self) -> tuple[float, float]:
        """ln 2 in two parts. The first is short, so its product with any exponent is exact."""
        scale = 2 ** (self.fraction_bits - self.bias.bit_length() - 1)
        high = Fraction(round(_LN2 * scale), scale)
        return float(high), float(_LN2 - high)


_FORMATS = {F32: _FloatFormat(I32, 23, 127, 7, 3), F64: _FloatFormat(I64, 52, 1023, 12, 7)}


def _economised(series: Sequence[Fraction], low: float, high: float, terms: int) -> list[float]:
    """The first `terms` of a power series, adjusted to stand in for the rest on an interval."""
    slope, middle = 2 / (Fraction(high) - Fraction(low)), (Fraction(high) + Fraction(low)) / 2
    chebyshev = [np.array([Fraction(1)]), np.array([-slope * middle, slope])]
    while len(chebyshev) < len(series):
        chebyshev.append(2 * np.convolve(chebyshev[1], chebyshev[-1]) - np.append(chebyshev[-2], [0, 0]))
    left = np.array(series)
    for top in reversed(chebyshev[terms:]):
        left = (left - top * (left[-1] / top[-1]))[:-1]
    return [float(coefficient) for coefficient in left]


def _multiply_add(a: Expr, b: Operand, c: Operand) -> Expr:
    return elementwise(Op.MULTIPLY_ADD, [a, coerce(b, a.dtype), coerce(c, a.dtype)], a.dtype)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients run from the constant term upward."""
    value = coerce(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = _multiply_add(value, x, coefficient)
    return value


def _reduced(x: Expr, bias: int, scale: float) -> tuple[Expr, Expr]:
    """``scale * exp(r)``, and bits whose lowest are ``n + bias``, where ``x = n ln 2 + r``."""
    form = _FORMATS[x.dtype]
    # Adding this leaves the nearest integer to x / ln 2 in the lowest bits.
    rounder = coerce(1.5 * 2.0**form.fraction_bits + bias, x.dtype)
    shifted = _multiply_add(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    rest = _multiply_add(n, -form.ln2[1], _multiply_add(n, -form.ln2[0], x))
    taylor = [Fraction(scale) / math.factorial(k) for k in range(form.exp_terms + 3)]
    value = _polynomial(rest, _economised(taylor, -_HALF_LN2, _HALF_LN2, form.exp_terms))
    return value, bitcast(shifted, form.integer)


def _vanishes(x: Expr) -> Expr:
    """Where exp gives 0. Those lanes compute exp(0) instead: underflow is slow on many processors."""
    form = _FORMATS[x.dtype]
    return x < -(form.bias + form.fraction_bits + 1) * math.log(2)


def exp(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    overflows = (form.bias + 2) * math.log(2)
    value, bits = _reduced(where(_vanishes(x), 0.0, where(x > overflows, overflows, x)), 0, 1.0)
    # 2**n itself may not be a normal float, so it is applied in two halves.
    for part in (bits >> 1, bits - (bits >> 1)):
        value = value * bitcast((part + form.bias) << form.fraction_bits, x.dtype)
    return where(_vanishes(x), 0.0, value)


def exp_nonpositive(x: Expr) -> Expr:
    """exp with one scale factor: ``2**(n + lift)`` is normal, or exactly 0 once the result vanishes."""
    form = _FORMATS[x.dtype]
    lift = form.fraction_bits + 1
    lowest = -(form.bias + lift) * math.log(2)
    value, bits = _reduced(where(x < lowest, lowest, x), form.bias + lift, 2.0**-lift)
    return value * bitcast(bits << form.fraction_bits, x.dtype)


def _log_near_one(m: Expr, largest_s: float) -> Expr:
    # log(1 + f) = 2 atanh(s) = 2s + 2s³/3 + ..., and 2s = f - s f keeps the first term exact.
    f, terms = m - 1, _FORMATS[m.dtype].log_terms
    s = f / (m + 1)
    taylor = [Fraction(2, 2 * k + 3) for k in range(terms + 4)]
    series = _polynomial(s * s, _economised(taylor, 0, largest_s**2, terms))
    return _multiply_add(s, _multiply_add(s * s, series, -f), f)


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """`n` and ``log(m)``, where ``x = m * 2**n`` and `m` lies between √½ and √2."""
    form = _FORMATS[x.dtype]
    subnormal, lift = x < 2.0 ** (1 - form.bias), form.fraction_bits + 1
    bits = bitcast(where(subnormal, x * 2.0**lift, x), form.integer)
    power = (bits - bitcast(coerce(math.sqrt(0.5), x.dtype), form.integer)) >> form.fraction_bits
    m, n = bitcast(bits - (power << form.fraction_bits), x.dtype), cast(cast(power, I32), x.dtype)
    return where(subnormal, n - lift, n), _log_near_one(m, _LARGEST_S)


def _with_edges(x: Expr, logarithm: Expr) -> Expr:
    not_positive = where(equal(x, 0), coerce(-np.inf, x.dtype), np.nan)
    return where(x > 0, where(x < np.inf, logarithm, x), not_positive)


def log(x: Expr) -> Expr:
    (n, small), (high, low) = _split_log(x), _FORMATS[x.dtype].ln2
    return _with_edges(x, _multiply_add(n, high, _multiply_add(n, low, small)))


def log_finite(x: Expr) -> Expr:
    n, small = _split_log(x)
    return where(x < 0, np.nan, _multiply_add(n, math.log(2), small))


def log_finite_avx512(x: Expr) -> Expr:
    """`log_finite` for float32. AVX-512 takes any number apart, with a mantissa from 3/4 to 3/2."""
    m = elementwise(Op.GETMANT, [x], F32)
    n = elementwise(Op.GETEXP, [x], F32) - elementwise(Op.GETEXP, [m], F32)
    return _multiply_add(where(n < -256, -256.0, n), math.log(2), _log_near_one(m, 1 / 5))


def log2(x: Expr) -> Expr:
    n, small = _split_log(x)
    return _with_edges(x, _multiply_add(small, 1 / math.log(2), n))


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < np.inf), (x - (rounded - 1)) / rounded, 0.0)
    return where(equal(rounded, 1), x, log(rounded) + lost)
