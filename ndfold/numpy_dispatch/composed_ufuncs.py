"""Ufuncs that are a few of ndfold's put together. Each takes lazy arrays of the dtypes that NumPy would."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ndfold.api.elementwise import where
from ndfold.array import Array, expression
from ndfold.ir import functions, node
from ndfold.ir.dtypes import F16, F64, I32, I64, NARROW, precision, unsigned
from ndfold.ir.node import bitcast, cast
from ndfold.ir.ops import Op


def _heaviside(x: Any, at_zero: Array) -> Any:
    return where(x == 0, at_zero, where(np.isnan(x), x, x > 0))


def _modf(x: Any) -> Any:
    whole = np.trunc(x)
    return np.copysign(where(np.isinf(x), 0, x - whole), x), whole


def _logaddexp2(x: Any, y: Any) -> Any:
    wide = np.promote_types(x.dtype, np.float32)
    gap = where(x == y, 0, abs(x.astype(wide) - y))  # equal infinities have none
    return (np.maximum(x, y) + np.log1p(np.exp2(-gap)) / math.log(2)).astype(x.dtype)


def _bitwise_count(x: Any) -> Any:
    """By adding neighbouring fields of 1, 2 and 4 bits (Warren, "Hacker's Delight", section 5-1)."""
    bits = 8 * x.itemsize
    x, ones = abs(x).astype(f"u{x.itemsize}"), 2**bits - 1
    for width in 1, 2, 4:
        lower = ones // (2**width + 1)
        x = (x & lower) + (x >> width & lower)
    return (x * (ones // 255) >> bits - 8).astype(np.uint8)


def _frexp(x: Array) -> tuple[Any, Any]:
    wide = functions.widened(expression(x))
    info, digits = np.finfo(wide.dtype), precision(wide.dtype)
    is_subnormal, word = abs(wide) < float(info.tiny), I64 if wide.dtype == F64 else I32
    bits = bitcast(node.where(is_subnormal, wide * 2.0**digits, wide), word)
    field = (2**info.nexp - 1) << info.nmant
    half = (info.maxexp - 2) << info.nmant  # the bits of 0.5
    exponent = cast(((bits & field) - half) >> info.nmant, I32) - cast(is_subnormal, I32) * digits
    fraction = cast(bitcast(bits & ~field | half, wide.dtype), x.dtype)
    has_parts = np.isfinite(x) & (x != 0)
    return where(has_parts, Array(fraction), x), where(has_parts, Array(exponent), 0)


def _ldexp(x: Array, n: Array) -> Array:
    return Array(cast(functions.ldexp(cast(expression(x), F64), cast(expression(n), I64)), x.dtype))


def _spacing(x: Any) -> Any:
    """The step away from zero. NumPy takes it upward from -0.0, and from any float16."""
    if x.dtype == F16:
        return np.nextafter(x, np.inf) - where(np.isinf(x), np.nan, x)
    x = x if x.dtype in NARROW else x + 0  # which makes 0.0 of -0.0
    return Array(bitcast(bitcast(expression(x), unsigned(x.dtype)) + 1, x.dtype)) - x


def _gcd(x: Array, y: Array) -> Array:
    sizes = [functions.magnitude(expression(each)) for each in (x, y)]
    return Array(cast(node.elementwise(Op.GCD, sizes, sizes[0].dtype), x.dtype))


def _lcm(x: Array, y: Array) -> Array:
    """One that does not fit wraps around, as in NumPy."""
    a, b = (Array(functions.magnitude(expression(each))) for each in (x, y))
    return (a // _gcd(a, b) * b).astype(x.dtype)


COMPOSED_UFUNCS: dict[np.ufunc, Callable[..., Any]] = {
    np.heaviside: _heaviside,
    np.divmod: divmod,
    np.modf: _modf,
    np.logaddexp2: _logaddexp2,
    np.bitwise_count: _bitwise_count,
    np.frexp: _frexp,
    np.ldexp: _ldexp,
    np.spacing: _spacing,
    np.gcd: _gcd,
    np.lcm: _lcm,
    np.matvec: lambda a, v: (a @ v[..., None])[..., 0],
    np.vecmat: lambda v, a: (v.conj()[..., None, :] @ a)[..., 0, :],
}
