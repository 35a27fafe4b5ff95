"""Named functions for writing declarations, and exact scaling by powers of two."""

from __future__ import annotations

from functools import partial

from ndfold.ir.dtypes import F64, I64, floating, is_exact, unsigned
from ndfold.ir.node import Expr, Operand, apply, bitcast, cast, elementwise, imag, real, where
from ndfold.ir.ops import Op

equal = partial(apply, Op.EQUAL)
not_equal = partial(apply, Op.NOT_EQUAL)
maximum = partial(apply, Op.MAXIMUM)
minimum = partial(apply, Op.MINIMUM)
isnan = partial(apply, Op.ISNAN)
isinf = partial(apply, Op.ISINF)
isfinite = partial(apply, Op.ISFINITE)
sqrt = partial(apply, Op.SQRT)
exp = partial(apply, Op.EXP)
log = partial(apply, Op.LOG)
log1p = partial(apply, Op.LOG1P)

# The widest range over which both 2**n and 2**-n are normal float64 values.
EXPONENT_LIMIT = 1022


def exp_nonpositive(x: Expr) -> Expr:
    """exp in half the instructions, for a float that is NaN or at most 0. Above 0 it is anything."""
    return elementwise(Op.EXP_NONPOSITIVE, [x], x.dtype)


def log_finite(x: Expr) -> Expr:
    """log for a factor of x: at 0 it is finite, at infinity positive, and at NaN anything."""
    return elementwise(Op.LOG_FINITE, [x], x.dtype)


def erf(x: Expr) -> Expr:
    return elementwise(Op.ERF, [x], x.dtype)


def erfc(x: Expr) -> Expr:
    return elementwise(Op.ERFC, [x], x.dtype)


def logistic(x: Expr) -> Expr:
    """``1 / (1 + exp(-x))``, arranged so that nothing overflows."""
    small = exp_nonpositive(-abs(x))
    return where(x < 0, small, 1.0) / (1 + small)


def clip(x: Expr, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(x, low), high)


def widened(x: Expr) -> Expr:
    """`x` as float32 or wider. Integers become float64."""
    return cast(x, floating(x.dtype))


def magnitude(x: Expr) -> Expr:
    """``|x|``, which for a signed integer is unsigned, so that the lowest value has one."""
    if x.dtype.kind == "i":
        return cast(abs(x), unsigned(x.dtype))
    return x if is_exact(x.dtype) else abs(widened(x))


def separation(x: Expr, y: Expr) -> Expr:
    """``|x - y|`` for integers of one dtype, unsigned and so never wrapped."""
    dtype = unsigned(x.dtype)
    return cast(maximum(x, y), dtype) - cast(minimum(x, y), dtype)


def components(x: Expr) -> list[Expr]:
    """The real part and, if there is one, the imaginary part, in float64."""
    return [cast(part, F64) for part in ([real(x), imag(x)] if x.dtype.kind == "c" else [x])]


def exponent(x: Expr) -> Expr:
    """``floor(log2(|x|))`` of a float64, clipped to ``±EXPONENT_LIMIT``, even for 0, inf and NaN."""
    return clip(((bitcast(x, I64) >> 52) & 0x7FF) - 1023, -EXPONENT_LIMIT, EXPONENT_LIMIT)


def power_of_two(n: Expr) -> Expr:
    """``2.0**n`` for an int64 within ``±EXPONENT_LIMIT``."""
    return bitcast((n + 1023) << 52, F64)


def ldexp(x: Expr, n: Expr) -> Expr:
    """``x * 2**n`` for any int64 `n`. The largest factor goes last, so only that step rounds."""
    factors = []
    for _ in range(3):  # three steps reach from the smallest subnormal to infinity
        step = clip(n, -EXPONENT_LIMIT, EXPONENT_LIMIT)
        factors.append(power_of_two(step))
        n = n - step
    return x * factors[2] * factors[1] * factors[0]


def two_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The rounded sum and its exact error (Knuth, TAOCP vol. 2, section 4.2.2)."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)
