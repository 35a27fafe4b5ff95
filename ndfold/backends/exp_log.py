"""exp, log and their relatives as branch-free polynomials. LLVM's own become a library call for each lane.

They reduce the argument as in Cody and Waite, "Software Manual for the Elementary Functions"
(1980), and then sum a Taylor series that Chebyshev economisation has shortened.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ndfold.backends.polynomials import economised, multiply_add, polynomial
from ndfold.ir.dtypes import F32, F64, I32, I64, DType
from ndfold.ir.functions import equal
from ndfold.ir.node import Expr, apply, bitcast, cast, coerce, elementwise, where
from ndfold.ir.ops import Op

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436")
_HALF_LN2 = 0.3466
_LARGEST_S = 0.1716  # (√2 - 1) / (√2 + 1)
_BEYOND_SINGLE = 160.0  # 2 to this power overflows float32, and its reciprocal rounds to 0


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


def _split_exp(x: Expr, bias: int) -> tuple[Expr, Expr]:
    """`r`, and bits whose lowest are ``n + bias``, where ``x = n ln 2 + r``."""
    form = _FORMATS[x.dtype]
    # Adding this leaves the nearest integer to x / ln 2 in the lowest bits.
    rounder = coerce(1.5 * 2.0**form.fraction_bits + bias, x.dtype)
    shifted = multiply_add(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    return multiply_add(n, -form.ln2[1], multiply_add(n, -form.ln2[0], x)), bitcast(shifted, form.integer)


def _reduced(x: Expr, bias: int, scale: float) -> tuple[Expr, Expr]:
    """``scale * exp(r)`` and the bits, for the parts that `_split_exp` gives."""
    rest, bits = _split_exp(x, bias)
    return _small_exp(rest, scale), bits


def _small_exp(x: Expr, scale: float) -> Expr:
    """``scale * exp(x)``, within half of ln 2 of 0."""
    terms = _FORMATS[x.dtype].exp_terms
    taylor = [Fraction(scale) / math.factorial(k) for k in range(terms + 3)]
    return polynomial(x, economised(taylor, -_HALF_LN2, _HALF_LN2, terms))


def _vanishes(x: Expr) -> Expr:
    """Where exp gives 0. Those lanes compute exp(0) instead: underflow is slow on many processors."""
    form = _FORMATS[x.dtype]
    return x < -(form.bias + form.fraction_bits + 1) * math.log(2)


def exp(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    overflows = (form.bias + 2) * math.log(2)
    value, bits = _reduced(where(_vanishes(x), 0.0, where(x > overflows, overflows, x)), 0, 1.0)
    return where(_vanishes(x), 0.0, _times_two_to(bits, value))


def exp2(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    vanishes, rounder = x < -(form.bias + form.fraction_bits + 1), 1.5 * 2.0**form.fraction_bits
    x = where(vanishes, 0.0, where(x > form.bias + 2, form.bias + 2, x))
    shifted = x + rounder
    value = _small_exp((x - (shifted - rounder)) * math.log(2), 1.0)
    return where(vanishes, 0.0, _times_two_to(bitcast(shifted, form.integer), value))


def _times_two_to(bits: Expr, value: Expr) -> Expr:
    """``value * 2**n``, for the lowest `bits`. That may not be a normal float, so it comes in two halves."""
    form = _FORMATS[value.dtype]
    for part in (bits >> 1, bits - (bits >> 1)):
        value = value * bitcast((part + form.bias) << form.fraction_bits, value.dtype)
    return value


def exp_nonpositive(x: Expr) -> Expr:
    """exp with one scale factor: ``2**(n + lift)`` is normal, or exactly 0 once the result vanishes."""
    form = _FORMATS[x.dtype]
    lift = form.fraction_bits + 1
    lowest = -(form.bias + lift) * math.log(2)
    value, bits = _reduced(where(x < lowest, lowest, x), form.bias + lift, 2.0**-lift)
    return value * bitcast(bits << form.fraction_bits, x.dtype)


def scaled_expm1(x: Expr, power: int) -> Expr:
    """``2**power * expm1(x)``, where ``2**power * exp(x)`` is about the size of a normal float."""
    form = _FORMATS[x.dtype]
    rest, bits = _split_exp(x, form.bias + power)
    taylor = [Fraction(1, math.factorial(k + 2)) for k in range(form.exp_terms + 3)]
    series = polynomial(rest, economised(taylor, -_HALF_LN2, _HALF_LN2, form.exp_terms - 1))
    scale = bitcast(bits << form.fraction_bits, x.dtype)
    return multiply_add(scale, multiply_add(rest * rest, series, rest), scale - 2.0**power)


def expm1(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    lowest, overflows = -(form.fraction_bits + 3) * math.log(2), (form.bias + 1.25) * math.log(2)
    # Near overflow 2**n is no float, but half of it is. Halving would round a subnormal, though.
    half = scaled_expm1(where(x < lowest, lowest, where(x > overflows, overflows, x)), -1)
    return where(abs(x) < 2.0 ** -(form.fraction_bits + 2), x, half + half)


def _log_near_one(m: Expr, largest_s: float) -> Expr:
    # log(1 + f) = 2 atanh(s) = 2s + 2s³/3 + ..., and 2s = f - s f keeps the first term exact.
    f, terms = m - 1, _FORMATS[m.dtype].log_terms
    s = f / (m + 1)
    taylor = [Fraction(2, 2 * k + 3) for k in range(terms + 4)]
    series = polynomial(s * s, economised(taylor, 0, largest_s**2, terms))
    return multiply_add(s, multiply_add(s * s, series, -f), f)


def _split(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `m`, where ``x = m * 2**n`` and `m` lies between √½ and √2."""
    form = _FORMATS[x.dtype]
    subnormal, lift = x < 2.0 ** (1 - form.bias), form.fraction_bits + 1
    bits = bitcast(where(subnormal, x * 2.0**lift, x), form.integer)
    power = (bits - bitcast(coerce(math.sqrt(0.5), x.dtype), form.integer)) >> form.fraction_bits
    m, n = bitcast(bits - (power << form.fraction_bits), x.dtype), cast(cast(power, I32), x.dtype)
    return where(subnormal, n - lift, n), m


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    n, m = _split(x)
    return n, _log_near_one(m, _LARGEST_S)


def _with_edges(x: Expr, logarithm: Expr) -> Expr:
    not_positive = where(equal(x, 0), coerce(-np.inf, x.dtype), np.nan)
    return where(x > 0, where(x < np.inf, logarithm, x), not_positive)


def log(x: Expr) -> Expr:
    (n, small), (high, low) = _split_log(x), _FORMATS[x.dtype].ln2
    return _with_edges(x, multiply_add(n, high, multiply_add(n, low, small)))


def log_finite(x: Expr) -> Expr:
    n, small = _split_log(x)
    return where(x < 0, np.nan, multiply_add(n, math.log(2), small))


def log_finite_avx512(x: Expr) -> Expr:
    """`log_finite` for float32. AVX-512 takes any number apart, with a mantissa from 3/4 to 3/2."""
    m = elementwise(Op.GETMANT, [x], F32)
    n = elementwise(Op.GETEXP, [x], F32) - elementwise(Op.GETEXP, [m], F32)
    return multiply_add(where(n < -256, -256.0, n), math.log(2), _log_near_one(m, 1 / 5))


def log2(x: Expr) -> Expr:
    n, small = _split_log(x)
    return _with_edges(x, multiply_add(small, 1 / math.log(2), n))


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < np.inf), (x - (rounded - 1)) / rounded, 0.0)
    return where(equal(rounded, 1), x, log(rounded) + lost)


def _wide_log2(x: Expr) -> Expr:
    """log2 of a float32, as a float64 that is right to about 36 bits."""
    n, m = _split(x)
    s = cast(m - 1, F64) / (cast(m, F64) + 1)
    taylor = [Fraction(2, 2 * k + 1) / _LN2 for k in range(9)]
    series = polynomial(s * s, economised(taylor, 0, _LARGEST_S**2, 5))
    return multiply_add(s, series, cast(_with_edges(x, n), F64))


def _narrow_exp2(x: Expr) -> Expr:
    """exp2 of a float64, as a float32."""
    form = _FORMATS[F64]
    x = where(x < -_BEYOND_SINGLE, -_BEYOND_SINGLE, where(x > _BEYOND_SINGLE, _BEYOND_SINGLE, x))
    rounder = 1.5 * 2.0**form.fraction_bits + form.bias
    shifted = x + rounder
    taylor = [_LN2**k / math.factorial(k) for k in range(11)]
    value = polynomial(x - (shifted - rounder), economised(taylor, -0.5, 0.5, 7))
    return cast(value * bitcast(bitcast(shifted, I64) << form.fraction_bits, F64), F32)


def single_log10(x: Expr) -> Expr:
    """log10 for float32, through a wider logarithm, so that powers of ten give whole numbers."""
    return cast(_wide_log2(x) * math.log10(2), F32)


def single_softplus(x: Expr) -> Expr:
    """``log1p(exp(x))`` for a float32 that is not positive. Each step is all but correctly rounded."""
    share = cast(_narrow_exp2(cast(x, F64) * math.log2(math.e)), F64)
    s = share / (share + 2)
    taylor = [Fraction(2, 2 * k + 1) for k in range(11)]
    return cast(s * polynomial(s * s, economised(taylor, 0, 1 / 9, 6)), F32)


def single_power(x: Expr, y: Expr) -> Expr:
    """``x ** y`` for float32, whose logarithm needs more digits than the result has."""
    size = _narrow_exp2(cast(y, F64) * _wide_log2(abs(x)))
    size = where(equal(abs(x), 1) | equal(y, 0), 1.0, size)
    is_whole, is_even = (equal(apply(Op.TRUNC, each), each) for each in (y, y * 0.5))
    signed = where(is_whole & ~is_even, apply(Op.COPYSIGN, size, x), size)
    return where((x < 0) & (x > -np.inf) & ~is_whole, np.nan, signed)
