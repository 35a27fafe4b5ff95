"""Arithmetic on complex values, in terms of their parts and in their own precision, as NumPy does it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from ndfold.ir.dtypes import C64, C128, F32
from ndfold.ir.functions import equal, exp, isfinite, isinf, isnan, maximum, minimum, not_equal, sqrt
from ndfold.ir.node import Expr, apply, const, elementwise, imag, real, where
from ndfold.ir.ops import Op


def _parts(z: Expr) -> tuple[Expr, Expr]:
    return real(z), imag(z)


def _joined(x: Expr, y: Expr) -> Expr:
    return elementwise(Op.COMPLEX, [x, y], C64 if x.dtype == F32 else C128)


def _multiply_add(*terms: Expr) -> Expr:
    return elementwise(Op.MULTIPLY_ADD, terms, terms[0].dtype)


def _by_parts(op: Op, *operands: Expr) -> Expr:
    return _joined(apply(op, *map(real, operands)), apply(op, *map(imag, operands)))


def scaled(z: Expr, factor: float) -> Expr:
    """Each part alone, since a complex product would multiply an infinite part by zero."""
    return _joined(real(z) * factor, imag(z) * factor)


def _multiply(a: Expr, b: Expr) -> Expr:
    (x, y), (u, v) = _parts(a), _parts(b)
    return _joined(_multiply_add(x, u, -(y * v)), _multiply_add(x, v, y * u))


def _smith(z: Expr) -> tuple[Expr, Expr, Expr]:
    """Whether the real part is the larger, the ratio of the smaller to that, and ``|z|²`` over that.

    From Smith, "Algorithm 116: Complex division" (1962).
    """
    x, y = _parts(z)
    is_flat = abs(x) >= abs(y)
    large, small = where(is_flat, x, y), where(is_flat, y, x)
    ratio = small / large
    return is_flat, ratio, large + small * ratio


def _divide(a: Expr, b: Expr) -> Expr:
    (x, y), (is_flat, ratio, size) = _parts(a), _smith(b)
    above = where(is_flat, x + y * ratio, x * ratio + y), where(is_flat, y - x * ratio, y * ratio - x)
    quotient = _joined(*(part * (1 / size) for part in above))
    return where(equal(b, 0), scaled(a, np.inf), quotient)


def _reciprocal(z: Expr) -> Expr:
    is_flat, ratio, size = _smith(z)
    return _joined(where(is_flat, 1, ratio) / size, -where(is_flat, ratio, 1) / size)


def _absolute(z: Expr) -> Expr:
    """The larger part times a factor of at most √2, so that nothing overflows or underflows on the way."""
    x, y = map(abs, _parts(z))
    large = maximum(x, y)
    ratio = where(equal(large, 0), 0, minimum(x, y) / large)
    return where(isinf(z), np.inf, large * sqrt(_multiply_add(ratio, ratio, const(1, x.dtype))))


def _exp(z: Expr) -> Expr:
    """A modulus that would overflow is applied a fourth at a time, since a part may still be in range."""
    x, y = _parts(z)
    is_large = x > math.floor(math.log(np.finfo(x.dtype).max))
    first = exp(where(is_large, x / 4, x))
    other = where(is_large, first, 1)
    along, across = (apply(op, y) * first * other * other * other for op in (Op.COS, Op.SIN))
    has_no_angle = isinf(x) & ~isfinite(y)
    across = where(equal(y, 0), y, where(has_no_angle & (x < 0), 0, across))
    return _joined(where(has_no_angle, first, along), across)


ARITHMETIC: dict[Op, Callable[..., Expr]] = {
    **{op: partial(_by_parts, op) for op in (Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.POSITIVE)},
    Op.CONJUGATE: lambda z: _joined(real(z), -imag(z)),
    Op.MULTIPLY: _multiply,
    Op.SQUARE: lambda z: _multiply(z, z),
    Op.DIVIDE: _divide,
    Op.RECIPROCAL: _reciprocal,
    Op.ABSOLUTE: _absolute,
    Op.EXP: _exp,
    Op.WHERE: lambda chosen, a, b: _joined(where(chosen, real(a), real(b)), where(chosen, imag(a), imag(b))),
    Op.EQUAL: lambda a, b: equal(real(a), real(b)) & equal(imag(a), imag(b)),
    Op.NOT_EQUAL: lambda a, b: not_equal(real(a), real(b)) | not_equal(imag(a), imag(b)),
    Op.ISNAN: lambda z: isnan(real(z)) | isnan(imag(z)),
    Op.ISINF: lambda z: isinf(real(z)) | isinf(imag(z)),
    Op.ISFINITE: lambda z: isfinite(real(z)) & isfinite(imag(z)),
}
