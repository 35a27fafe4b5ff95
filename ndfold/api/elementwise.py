"""Elementwise functions. With ``out=`` they are ND4J's buffer ops."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from ndfold.api.from_methods import function_of
from ndfold.array import Array, ArrayLike, as_lazy
from ndfold.array.base import Out, lazy_or_stored
from ndfold.array.elementwise import operands
from ndfold.ir import dtypes, node
from ndfold.ir.dtypes import I64, is_exact
from ndfold.ir.operations import definite, operate
from ndfold.ir.ops import Op, signature

_DOC = """{summary}

    Parameters
    ----------
    {operands} : array_like
    out : numpy.ndarray, optional
        Compute now, into this array or view, and return it. See `store`.

    Examples
    --------
    >>> nf.{name}({example})
    ndfold.Array(shape=(2,), dtype={dtype})
    """


class Unary(Protocol):
    def __call__(self, x: ArrayLike, /, out: Out | None = None) -> Array | Out: ...


class Binary(Protocol):
    def __call__(self, x: ArrayLike, y: ArrayLike, /, out: Out | None = None) -> Array | Out: ...


def _describe(function: Any, name: str, op: Op, example: tuple[Any, ...], summary: str | None) -> None:
    function.__name__ = function.__qualname__ = str(name)
    function.__doc__ = _DOC.format(
        summary=summary or "NumPy's function of the same name, with its broadcasting, dtypes and values.",
        operands=", ".join("xy"[: len(example)]),
        name=name,
        example=", ".join(map(str, example)),
        dtype=signature(op, (I64,) * len(example))[1],
    )


def _unary(op: Op) -> Unary:
    def function(x: ArrayLike, /, out: Out | None = None) -> Array | Out:
        return lazy_or_stored(Array, operate(op, *operands(out, x)), out)

    _describe(function, op, op, ([1, 2],), None)
    return function


def _binary(op: Op, reversed_as: str | None = None) -> Binary:
    def function(x: ArrayLike, y: ArrayLike, /, out: Out | None = None) -> Array | Out:
        first, second = (y, x) if reversed_as else (x, y)
        return lazy_or_stored(Array, operate(op, *operands(out, first, second)), out)

    summary = reversed_as and f"``{op}(y, x)``, with the operands reversed as in ND4J."
    _describe(function, reversed_as or op, op, ([1, 2], 3), summary)
    return function


add = _binary(Op.ADD)
subtract = _binary(Op.SUBTRACT)
multiply = _binary(Op.MULTIPLY)
divide = _binary(Op.DIVIDE)
floor_divide = _binary(Op.FLOOR_DIVIDE)
remainder = _binary(Op.REMAINDER)
fmod = _binary(Op.FMOD)
power = _binary(Op.POWER)
hypot = _binary(Op.HYPOT)
copysign = _binary(Op.COPYSIGN)
maximum = _binary(Op.MAXIMUM)
minimum = _binary(Op.MINIMUM)
fmax = _binary(Op.FMAX)
fmin = _binary(Op.FMIN)
nextafter = _binary(Op.NEXTAFTER)
logaddexp = _binary(Op.LOGADDEXP)
arctan2 = _binary(Op.ARCTAN2)
logical_and = _binary(Op.LOGICAL_AND)
logical_or = _binary(Op.LOGICAL_OR)
logical_xor = _binary(Op.LOGICAL_XOR)
bitwise_and = _binary(Op.BITWISE_AND)
bitwise_or = _binary(Op.BITWISE_OR)
bitwise_xor = _binary(Op.BITWISE_XOR)
left_shift = _binary(Op.LEFT_SHIFT)
right_shift = _binary(Op.RIGHT_SHIFT)
equal = _binary(Op.EQUAL)
not_equal = _binary(Op.NOT_EQUAL)
less = _binary(Op.LESS)
less_equal = _binary(Op.LESS_EQUAL)
greater = _binary(Op.GREATER)
greater_equal = _binary(Op.GREATER_EQUAL)
rsub = _binary(Op.SUBTRACT, "rsub")
rdiv = _binary(Op.DIVIDE, "rdiv")

negative = _unary(Op.NEGATIVE)
positive = _unary(Op.POSITIVE)
reciprocal = _unary(Op.RECIPROCAL)
absolute = _unary(Op.ABSOLUTE)
sign = _unary(Op.SIGN)
square = _unary(Op.SQUARE)
sqrt = _unary(Op.SQRT)
cbrt = _unary(Op.CBRT)
conjugate = _unary(Op.CONJUGATE)
exp = _unary(Op.EXP)
exp2 = _unary(Op.EXP2)
expm1 = _unary(Op.EXPM1)
log = _unary(Op.LOG)
log2 = _unary(Op.LOG2)
log10 = _unary(Op.LOG10)
log1p = _unary(Op.LOG1P)
floor = _unary(Op.FLOOR)
ceil = _unary(Op.CEIL)
trunc = _unary(Op.TRUNC)
rint = _unary(Op.RINT)
deg2rad = _unary(Op.DEG2RAD)
rad2deg = _unary(Op.RAD2DEG)
sin = _unary(Op.SIN)
cos = _unary(Op.COS)
tan = _unary(Op.TAN)
arcsin = _unary(Op.ARCSIN)
arccos = _unary(Op.ARCCOS)
arctan = _unary(Op.ARCTAN)
sinh = _unary(Op.SINH)
cosh = _unary(Op.COSH)
tanh = _unary(Op.TANH)
arcsinh = _unary(Op.ARCSINH)
arccosh = _unary(Op.ARCCOSH)
arctanh = _unary(Op.ARCTANH)
isnan = _unary(Op.ISNAN)
isinf = _unary(Op.ISINF)
isfinite = _unary(Op.ISFINITE)
signbit = _unary(Op.SIGNBIT)
logical_not = _unary(Op.LOGICAL_NOT)
invert = _unary(Op.INVERT)
abs = absolute

# The Array API's names
acos, asin, atan, atan2 = arccos, arcsin, arctan, arctan2
acosh, asinh, atanh = arccosh, arcsinh, arctanh
bitwise_invert, bitwise_left_shift, bitwise_right_shift = invert, left_shift, right_shift
pow = power

conj = function_of(Array.conj)
round = function_of(Array.round)
clip = function_of(Array.clip)
astype = function_of(Array.astype, as_lazy)


def isclose(
    a: ArrayLike, b: ArrayLike, rtol: ArrayLike = 1e-5, atol: ArrayLike = 1e-8, equal_nan: bool = False
) -> Array:
    """Where ``|a - b| <= atol + rtol * |b|``, as `numpy.isclose` gives it.

    Examples
    --------
    >>> nf.isclose([1.0, np.inf, np.nan], [1.000001, np.inf, np.nan]).compute()
    array([ True,  True, False])
    """
    if type(b) in (int, float, complex):
        b = float(b) if type(b) is int else b
        size = np.abs(b).item()
    else:
        b = copy(b)
        b = b.astype(dtypes.F64) if is_exact(b.dtype) else b
        size = absolute(b)
    close: Array = less_equal(absolute(subtract(a, b)), atol + rtol * size) & isfinite(b) | equal(a, b)
    return close | isnan(a) & isnan(b) if equal_nan else close


def copy(x: ArrayLike, /, out: Out | None = None) -> Array | Out:
    """A lazy copy of `x`. With ``out=``, the values are copied into that array now.

    Examples
    --------
    >>> z = np.arange(4)
    >>> nf.copy(z[:-1], out=z[1:])
    array([0, 1, 2])
    """
    return lazy_or_stored(Array, operands(out, x)[0], out)


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /, out: Out | None = None) -> Array | Out:
    """`x` where `condition` holds, and `y` elsewhere.

    Examples
    --------
    >>> nf.where([True, False], [1, 2], -1).compute()
    array([ 1, -1])
    """
    mask, a, b = operands(out, condition, x, y)
    return lazy_or_stored(Array, node.where(definite(mask), a, b, Op.SCALAR), out)


def real(x: ArrayLike, /) -> Array:
    """The real part.

    Examples
    --------
    >>> nf.real([1 + 2j]).compute()
    array([1.])
    """
    return as_lazy(x).real


def imag(x: ArrayLike, /) -> Array:
    """The imaginary part.

    Examples
    --------
    >>> nf.imag([1 + 2j]).compute()
    array([2.])
    """
    return as_lazy(x).imag
