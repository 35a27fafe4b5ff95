"""Ops on complex128 as NumPy computes them, where CuPy's own differ or are missing.

Within the rule for an op, that same op on complex values is CuPy's own.
"""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from ndfold.backends.complex_arithmetic import ARITHMETIC, scaled
from ndfold.backends.device_expansions import Rule
from ndfold.backends.expansions import EXPANSIONS
from ndfold.ir.dtypes import C128, F64, I32
from ndfold.ir.functions import components, equal, exp, isinf, isnan, log, not_equal
from ndfold.ir.node import Expr, apply, cast, const, from_parts, imag, real, where
from ndfold.ir.ops import Op

_LEAST_LARGE_EXPONENT = 100  # NumPy multiplies out the whole powers that are smaller
_NAN = complex(np.nan, np.nan)


def _sign(z: Expr) -> Expr:
    x, y = components(z)
    size, sign = apply(Op.HYPOT, x, y), partial(apply, Op.SIGN)
    along_axis = from_parts(where(isinf(x), sign(x), 0), where(isinf(x), 0, sign(y)))
    infinite = where(isinf(x) & isinf(y), _NAN, along_axis)
    return where(isinf(size), infinite, where(equal(size, 0), 0, from_parts(x / size, y / size)))


def _log(z: Expr) -> Expr:
    """An infinite part makes the modulus infinite, even beside a NaN."""
    return from_parts(where(isinf(z), np.inf, real(log(z))), imag(log(z)))


def _log1p(z: Expr) -> Expr:
    x, y = components(z)
    return from_parts(log(apply(Op.HYPOT, x + 1, y)), apply(Op.ARCTAN2, y, x + 1))


def _expm1(z: Expr) -> Expr:
    x, y = components(z)
    half = apply(Op.SIN, y / 2)
    return from_parts(apply(Op.EXPM1, x) * apply(Op.COS, y) - 2 * half * half, exp(x) * apply(Op.SIN, y))


def _unfused_product(a: Expr, b: Expr) -> Expr:
    """CuPy's product rounds once fewer than the C library's, and an exp after it would magnify the gap."""
    (x, y), (u, v) = components(a), components(b)
    return from_parts(x * u - y * v, x * v + y * u)


def _product_keeping_infinity(a: Expr, b: Expr) -> Expr:
    """The product of C99's Annex G, in which an infinite factor outweighs a NaN."""

    def direction(z: Expr) -> Expr:
        sizes = (where(isinf(z), cast(isinf(x), F64), where(isnan(x), 0, x)) for x in components(z))
        return from_parts(*map(partial(apply, Op.COPYSIGN), sizes, components(z)))

    product = _unfused_product(a, b)
    is_lost = isnan(real(product)) & isnan(imag(product)) & (isinf(a) | isinf(b))
    return where(is_lost, scaled(direction(a) * direction(b), np.inf), product)


def _whole_power(z: Expr, n: Expr) -> Expr:
    """By repeated squaring. The first three powers have no factor of 1, which would spoil an infinity."""
    product, square = const(1, C128), z
    for bit in range(_LEAST_LARGE_EXPONENT.bit_length()):
        product, square = where(abs(n) & (1 << bit), product * square, product), square * square
    for small, power in enumerate([z, z * z, z * (z * z)], 1):
        product = where(equal(n, small), power, product)
    return where(n < 0, 1 / product, product)


def _power(a: Expr, b: Expr) -> Expr:
    n = cast(where(abs(real(b)) < _LEAST_LARGE_EXPONENT, real(b), 0), I32)
    power = where(not_equal(b, n), exp(_product_keeping_infinity(b, log(a))), _whole_power(a, n))
    return where(equal(b, 0), 1, where(equal(a, 0), where(real(b) > 0, 0, _NAN), power))


def _ordered(strict: Op, on_a_tie: Op, a: Expr, b: Expr) -> Expr:
    """By the real parts and then the imaginary ones. A NaN in any part is in no order."""
    (x, y), (u, v) = components(a), components(b)
    return apply(strict, x, u) & ~(isnan(y) | isnan(v)) | equal(x, u) & apply(on_a_tie, y, v)


_LOGICAL = (Op.LOGICAL_NOT, Op.LOGICAL_AND, Op.LOGICAL_OR, Op.LOGICAL_XOR)

COMPLEX_RULES: dict[Op, Rule] = {
    **{op: ARITHMETIC[op] for op in (Op.DIVIDE, Op.RECIPROCAL)},
    Op.SIGN: _sign,
    Op.POWER: _power,
    Op.EXP2: lambda z: exp(scaled(z, math.log(2))),
    Op.EXPM1: _expm1,
    Op.LOG: _log,
    Op.LOG2: lambda z: scaled(log(z), math.log2(math.e)),
    Op.LOG10: lambda z: scaled(log(z), math.log10(math.e)),
    Op.LOG1P: _log1p,
    Op.LESS: partial(_ordered, Op.LESS, Op.LESS),
    Op.LESS_EQUAL: partial(_ordered, Op.LESS, Op.LESS_EQUAL),
    Op.GREATER: partial(_ordered, Op.GREATER, Op.GREATER),
    Op.GREATER_EQUAL: partial(_ordered, Op.GREATER, Op.GREATER_EQUAL),
    Op.MAXIMUM: lambda a, b: where(isnan(a) | (a >= b), a, b),
    Op.MINIMUM: lambda a, b: where(isnan(a) | (a <= b), a, b),
    Op.FMAX: lambda a, b: where(isnan(b) | (a >= b), a, b),
    Op.FMIN: lambda a, b: where(isnan(b) | (a <= b), a, b),
    **{op: EXPANSIONS[op]["f"] for op in _LOGICAL},  # these only take their arguments' truth
}
