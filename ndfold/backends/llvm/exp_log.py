"""exp and log as branch-free polynomials. LLVM's own become a library call for each lane.

Both reduce the argument as in Cody and Waite, "Software Manual for the Elementary Functions"
(1980), and then sum a Taylor series until the next term is below a tenth of the last place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from ndfold.expr.dtypes import F32, F64, I32, I64, DType
from ndfold.expr.functions import equal
from ndfold.expr.node import Expr, Operand, bitcast, cast, coerce, elementwise, where

_LN2 = Fraction("0.69314718055994530941723212145817656807550013436")


class _Format(NamedTuple):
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


_FORMATS = {F32: _Format(I32, 23, 127, 8, 4), F64: _Format(I64, 52, 1023, 14, 10)}


def _multiply_add(a: Expr, b: Operand, c: Operand) -> Expr:
    return elementwise("multiply_add", [a, coerce(b, a.dtype), coerce(c, a.dtype)], a.dtype)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The coefficients run from the constant term upward."""
    value = coerce(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        value = _multiply_add(value, x, coefficient)
    return value


def exp(x: Expr) -> Expr:
    form = _FORMATS[x.dtype]
    vanishes = x < -(form.bias + form.fraction_bits + 1) * math.log(2)
    overflows = (form.bias + 2) * math.log(2)
    # A lane that gives 0 computes exp(0) instead: underflow is slow on many processors.
    x = where(vanishes, 0.0, where(x > overflows, overflows, x))
    # Adding this leaves the nearest integer to x / ln 2 in the lowest bits.
    rounder = coerce(1.5 * 2.0**form.fraction_bits, x.dtype)
    shifted = _multiply_add(x, 1 / math.log(2), rounder)
    n, power = shifted - rounder, bitcast(shifted, form.integer) - bitcast(rounder, form.integer)
    rest = _multiply_add(n, -form.ln2[1], _multiply_add(n, -form.ln2[0], x))
    value = _polynomial(rest, [1 / math.factorial(k) for k in range(form.exp_terms)])
    for part in (power >> 1, power - (power >> 1)):  # 2**power itself may not be a normal float
        value = value * bitcast((part + form.bias) << form.fraction_bits, x.dtype)
    return where(vanishes, 0.0, value)


def _split_log(x: Expr) -> tuple[Expr, Expr]:
    """`n` and ``log(m)``, where ``x = m * 2**n`` and `m` lies between √½ and √2."""
    form = _FORMATS[x.dtype]
    subnormal, lift = x < 2.0 ** (1 - form.bias), form.fraction_bits + 1
    bits = bitcast(where(subnormal, x * 2.0**lift, x), form.integer)
    power = (bits - bitcast(coerce(math.sqrt(0.5), x.dtype), form.integer)) >> form.fraction_bits
    f = bitcast(bits - (power << form.fraction_bits), x.dtype) - 1
    n = cast(cast(power, I32), x.dtype)
    # log(1 + f) = 2 atanh(s) = 2s + 2s³/3 + ..., and 2s = f - s f keeps the first term exact.
    s = f / (f + 2)
    series = _polynomial(s * s, [2 / (2 * k + 3) for k in range(form.log_terms)])
    return where(subnormal, n - lift, n), _multiply_add(s, _multiply_add(s * s, series, -f), f)


def _with_edges(x: Expr, logarithm: Expr) -> Expr:
    not_positive = where(equal(x, 0), coerce(-np.inf, x.dtype), np.nan)
    return where(x > 0, where(x < np.inf, logarithm, x), not_positive)


def log(x: Expr) -> Expr:
    (n, small), (high, low) = _split_log(x), _FORMATS[x.dtype].ln2
    return _with_edges(x, _multiply_add(n, high, _multiply_add(n, low, small)))


def log2(x: Expr) -> Expr:
    n, small = _split_log(x)
    return _with_edges(x, _multiply_add(small, 1 / math.log(2), n))


def log1p(x: Expr) -> Expr:
    rounded = x + 1
    lost = where((rounded > 0) & (rounded < np.inf), (x - (rounded - 1)) / rounded, 0.0)
    return where(equal(rounded, 1), x, log(rounded) + lost)
