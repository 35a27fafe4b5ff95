"""Ops that compilers have no instruction for, written in terms of those that they have."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import ml_dtypes
import numpy as np

from ndfold.backends import error_function, exp_log, float_division, hyperbolic, integer_division, polar
from ndfold.ir.dtypes import (
    BF16,
    BOOL,
    E5M2,
    E8M0,
    F16,
    F32,
    F64,
    FLOAT8,
    I64,
    NARROW,
    U16,
    U32,
    U64,
    DType,
    unsigned,
)
from ndfold.ir.functions import equal, exp, isnan, log1p, maximum, minimum, not_equal
from ndfold.ir.node import Expr, bitcast, cast, const, elementwise, where
from ndfold.ir.ops import ELEMENTWISE, Op

_NOT_EXPANDED = {
    (Op.POWER, F64),  # there is no wider float for its logarithm
    (Op.LOG10, F64),  # likewise
    (Op.FLOOR_DIVIDE, I64),  # without AVX-512, NumPy divides these by a constant several times as fast
    (Op.FLOOR_DIVIDE, U64),
}


def by_kind(**templates: str) -> dict[str, str]:
    """For a code generator's table: ``by_kind(iu=x)`` is x under the kinds "i" and "u"."""
    return {letter: template for kinds, template in templates.items() for letter in kinds}


def has_rule(templates: Mapping[Op, Mapping[str, str]], op: Op, takes: tuple[DType, ...]) -> bool:
    """Whether a generator with these templates, helped by the expansions, can emit an op."""
    if len(set(takes)) > 1 or takes[0] in NARROW or (op, takes[0]) in _NOT_EXPANDED:
        return False
    return takes[0].kind in templates.get(op, {}) or takes[0].kind in EXPANSIONS.get(op, {})


def _shift(op: Op, x: Expr, count: Expr) -> Expr:
    """As in NumPy, a count that is negative or past the width shifts every bit out."""
    width = 8 * x.dtype.itemsize
    count = cast(count, unsigned(x.dtype))
    shifted = elementwise(op, [x, cast(minimum(count, width - 1), x.dtype)], x.dtype)
    return shifted if op is Op.SHIFT_DOWN and x.dtype.kind == "i" else where(count < width, shifted, 0)


def _sign(x: Expr) -> Expr:
    return where(x > 0, 1, where(x < 0, -const(1, x.dtype), abs(x)))


def logaddexp(a: Expr, b: Expr, may_widen: bool = True) -> Expr:
    """A result near 0 magnifies the errors of exp and log1p, so float32 takes those in float64."""
    gap = -abs(a - b)
    excess = exp_log.single_softplus(gap) if may_widen and a.dtype == F32 else log1p(exp(gap))
    return where(equal(a, b), a + math.log(2), maximum(a, b) + excess)  # equal infinities have no difference


def _signbit(x: Expr) -> Expr:
    return bitcast(x, unsigned(x.dtype)) >= 1 << (8 * x.dtype.itemsize - 1)


def _converted_angle(above: float, below: float) -> Callable[[Expr], Expr]:
    """As in NumPy, the factor is itself worked out in the angle's dtype."""
    return lambda x: x * float(x.dtype.type(above) / x.dtype.type(below))


def _never(x: Expr) -> Expr:
    return const(False, BOOL)


_RULES: list[tuple[list[Op], str, Callable[..., Expr]]] = [
    ([Op.POSITIVE, Op.CONJUGATE], "fiu", lambda x: x),
    ([Op.FLOOR, Op.CEIL, Op.TRUNC], "iub", lambda x: x),
    ([Op.ABSOLUTE], "ub", lambda x: x),
    ([Op.ABSOLUTE], "i", lambda x: maximum(x, -x)),
    ([Op.SQUARE], "fiu", lambda x: x * x),
    ([Op.RECIPROCAL], "f", lambda x: 1 / x),
    ([Op.SIGN], "fiu", _sign),
    # The inner choice is one instruction on x86, and takes b whenever either is NaN.
    ([Op.MAXIMUM], "f", lambda a, b: where(isnan(a), a, where(a > b, a, b))),
    ([Op.MINIMUM], "f", lambda a, b: where(isnan(a), a, where(a < b, a, b))),
    ([Op.FMAX], "f", lambda a, b: where(isnan(b), a, where(a > b, a, b))),
    ([Op.FMIN], "f", lambda a, b: where(isnan(b), a, where(a < b, a, b))),
    ([Op.ISINF], "f", lambda x: equal(abs(x), np.inf)),
    ([Op.ISFINITE], "f", lambda x: abs(x) < np.inf),
    ([Op.ISNAN, Op.ISINF], "iub", _never),
    ([Op.ISFINITE], "iub", lambda x: const(True, BOOL)),
    ([Op.INVERT], "b", lambda x: x ^ True),
    ([Op.INVERT], "iu", lambda x: x ^ -const(1, x.dtype)),
    ([Op.LOGICAL_NOT], "fiub", lambda x: ~cast(x, BOOL)),
    ([Op.LOGICAL_AND], "fiub", lambda a, b: cast(a, BOOL) & cast(b, BOOL)),
    ([Op.LOGICAL_OR], "fiub", lambda a, b: cast(a, BOOL) | cast(b, BOOL)),
    ([Op.LOGICAL_XOR], "fiub", lambda a, b: cast(a, BOOL) ^ cast(b, BOOL)),
    ([Op.LEFT_SHIFT], "iu", lambda x, count: _shift(Op.SHIFT_UP, x, count)),
    ([Op.RIGHT_SHIFT], "iu", lambda x, count: _shift(Op.SHIFT_DOWN, x, count)),
    ([Op.EXP], "f", exp_log.exp),
    ([Op.EXP_NONPOSITIVE], "f", exp_log.exp_nonpositive),
    ([Op.LOG_FINITE], "f", exp_log.log_finite),
    ([Op.LOG], "f", exp_log.log),
    ([Op.LOG2], "f", exp_log.log2),
    ([Op.LOG1P], "f", exp_log.log1p),
    ([Op.EXPM1], "f", exp_log.expm1),
    ([Op.EXP2], "f", exp_log.exp2),
    ([Op.LOG10], "f", exp_log.single_log10),
    ([Op.SINH], "f", hyperbolic.sinh),
    ([Op.COSH], "f", hyperbolic.cosh),
    ([Op.TANH], "f", hyperbolic.tanh),
    ([Op.ARCSINH], "f", hyperbolic.arcsinh),
    ([Op.ARCCOSH], "f", hyperbolic.arccosh),
    ([Op.ARCTANH], "f", hyperbolic.arctanh),
    ([Op.POWER], "f", exp_log.single_power),
    ([Op.ERF], "f", error_function.erf),
    ([Op.ERFC], "f", error_function.erfc),
    ([Op.LOGADDEXP], "f", logaddexp),
    ([Op.HYPOT], "f", polar.hypot),
    ([Op.ARCSIN], "f", polar.arcsin),
    ([Op.ARCCOS], "f", polar.arccos),
    ([Op.ARCTAN], "f", polar.arctan),
    ([Op.ARCTAN2], "f", polar.arctan2),
    ([Op.DEG2RAD], "f", _converted_angle(math.pi, 180)),
    ([Op.RAD2DEG], "f", _converted_angle(180, math.pi)),
    ([Op.SIGNBIT], "f", _signbit),
    ([Op.FLOOR_DIVIDE], "f", float_division.floor_divide),
    ([Op.REMAINDER], "f", float_division.remainder),
    ([Op.FLOOR_DIVIDE], "iu", integer_division.floor_divide),
    ([Op.REMAINDER], "iu", integer_division.remainder),
]

# By op, then by the kind of its arguments.
EXPANSIONS = {
    op: {kind: rule for ops, kinds, rule in _RULES if op in ops for kind in kinds} for op in ELEMENTWISE
}


def _bits(narrow: Expr) -> Expr:
    return cast(bitcast(narrow, unsigned(narrow.dtype)), U32)


def _rounded_off(bits: Expr, dropped: int) -> Expr:
    """`bits` without its lowest ones, rounded to the nearest, with ties to even."""
    return (bits + ((1 << (dropped - 1)) - 1) + ((bits >> dropped) & 1)) >> dropped


def _to_bfloat16(x: Expr) -> Expr:
    return bitcast(cast(where(isnan(x), 0x7FC0, _rounded_off(bitcast(x, U32), 16)), U16), BF16)


_HALF_REBIAS = (127 - 15) << 23  # the difference between the two formats' exponent biases


def _from_float16(x: Expr) -> Expr:
    size = _bits(x) & 0x7FFF
    normal = (size << 13) + where(size >= 0x7C00, const(2 * _HALF_REBIAS, U32), _HALF_REBIAS)
    subnormal = bitcast(cast(size, F32) * 2.0**-24, U32)
    return bitcast(where(size < 0x400, subnormal, normal) | ((_bits(x) & 0x8000) << 16), F32)


def _to_float16(x: Expr) -> Expr:
    normal = minimum(_rounded_off(bitcast(abs(x), U32) - _HALF_REBIAS, 13), 0x7C00)
    # Floats just above 0.5 are 2**-24 apart, as float16's subnormals are, so adding it rounds.
    subnormal = bitcast(abs(x) + 0.5, U32) & 0x7FF
    size = where(not_equal(x, x), 0x7E00, where(abs(x) < 2.0**-14, subnormal, normal))
    return bitcast(cast(size | ((bitcast(x, U32) >> 16) & 0x8000), U16), F16)


def _from_float8(x: Expr) -> Expr:
    """Decode one of the 8-bit floats that have a sign and no infinity."""
    info, size = ml_dtypes.finfo(x.dtype), _bits(x) & 0x7F
    normal = (size << (23 - info.nmant)) + ((126 + info.minexp) << 23)
    subnormal = bitcast(cast(size, F32) * float(info.smallest_subnormal), U32)
    value = bitcast(where(size < (1 << info.nmant), subnormal, normal) | ((_bits(x) & 0x80) << 24), F32)
    # NaN takes the place of either the largest magnitude or the negative zero.
    nan = np.array(np.nan, x.dtype).view(np.uint8).item()
    return where(equal(size if nan & 0x7F else _bits(x), nan), np.nan, value)


def _from_e5m2(x: Expr) -> Expr:
    """An E5M2 is the upper half of a float16."""
    return cast(bitcast(cast(_bits(x) << 8, U16), F16), F32)


def _from_e8m0(x: Expr) -> Expr:
    """An E8M0 is a float32's exponent, except that 0 is 2**-127 and 255 is NaN."""
    return where(equal(_bits(x), 0xFF), np.nan, bitcast(maximum(_bits(x) << 23, 1 << 22), F32))


# For these, LLVM may call a runtime library that is not loaded, and NVRTC needs headers.
PORTABLE_CASTS: dict[tuple[DType, DType], Callable[[Expr], Expr]] = {
    (BF16, F32): lambda x: bitcast(_bits(x) << 16, F32),
    (F32, BF16): _to_bfloat16,
    (F16, F32): _from_float16,
    (F32, F16): _to_float16,
    **{(dtype, F32): _from_float8 for dtype in FLOAT8 - {E5M2, E8M0}},
    (E5M2, F32): _from_e5m2,
    (E8M0, F32): _from_e8m0,
}
