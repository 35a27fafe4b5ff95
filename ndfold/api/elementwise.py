"""Elementwise functions. With ``out=`` they are ND4J's buffer ops."""

from __future__ import annotations

import operator
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ndfold.api.namespace import check_device
from ndfold.array import Array, ArrayLike, Result, as_lazy, delivered, expression, method, operand
from ndfold.ir import dtypes, node
from ndfold.ir.dtypes import I64, bounds, is_exact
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
    def __call__(self, x: ArrayLike, /, out: Result | None = None) -> Result: ...


class Binary(Protocol):
    def __call__(self, x: ArrayLike, y: ArrayLike, /, out: Result | None = None) -> Result: ...


def operands(out: Any, *given: ArrayLike) -> list[node.Operand]:
    """With `out`, the work is done at once, so nothing needs copying."""
    return [operand(x, share=out is not None) for x in given]


def _describe(function: Any, name: str, op: Op, example: tuple[Any, ...], summary: str | None) -> None:
    function.__name__ = function.__qualname__ = str(name)
    function.__doc__ = _DOC.format(
        summary=summary or f"Lazy `numpy.{op}`, with its broadcasting, dtypes and values.",
        operands=", ".join("xy"[: len(example)]),
        name=name,
        example=", ".join(map(str, example)),
        dtype=signature(op, (I64,) * len(example))[1],
    )


def _unary(op: Op) -> Unary:
    def function(x: ArrayLike, /, out: Result | None = None) -> Result:
        return delivered(operate(op, *operands(out, x)), out)

    _describe(function, op, op, ([1, 2],), None)
    return function


def _binary(op: Op, reversed_as: str | None = None) -> Binary:
    def function(x: ArrayLike, y: ArrayLike, /, out: Result | None = None) -> Result:
        first, second = (y, x) if reversed_as else (x, y)
        return delivered(operate(op, *operands(out, first, second)), out)

    summary = reversed_as and f"Lazy ``numpy.{op}(y, x)``: ND4J's reversed op."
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


@method
def conj(x: ArrayLike, /, out: Result | None = None) -> Result:
    """The complex conjugate.

    Examples
    --------
    >>> nf.conj([1 + 2j]).compute()
    array([1.-2.j])
    """
    return conjugate(x, out)  # which type checkers would not bind as a method


method(conj, "conjugate")


@method
def round(x: ArrayLike, /, decimals: int = 0, out: Result | None = None) -> Result:
    """`x` rounded to `decimals` places, with halves going to the even neighbour.

    Examples
    --------
    >>> nf.round([0.25, 1.5, 2.5]).compute(), nf.round([1250], -2).compute()
    (array([0., 2., 2.]), array([1200]))
    """
    expr, places = definite(*operands(out, x)), operator.index(decimals)
    if is_exact(expr.dtype) and places >= 0:
        return delivered(expr, out)
    if not places:
        return delivered(operate(Op.RINT, expr), out)
    with np.errstate(over="ignore"):
        scale = float(np.float64(10) ** np.abs(places))
    there, back = (Op.MULTIPLY, Op.DIVIDE) if places > 0 else (Op.DIVIDE, Op.MULTIPLY)
    parts = [node.real(expr), node.imag(expr)] if expr.dtype.kind == "c" else [expr]
    parts = [operate(back, operate(Op.RINT, operate(there, part, scale)), scale) for part in parts]
    return delivered(node.cast(node.from_parts(*(node.cast(p, dtypes.F64) for p in parts)), expr.dtype), out)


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


def copy(x: ArrayLike, /, out: Result | None = None) -> Result:
    """The same values. With ``out=``, ND4J's Copy.

    Examples
    --------
    >>> z = np.arange(4)
    >>> nf.copy(z[:-1], out=z[1:])
    array([0, 1, 2])
    """
    return delivered(operands(out, x)[0], out)


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /, out: Result | None = None) -> Result:
    """`x` where `condition` holds, and `y` elsewhere.

    Examples
    --------
    >>> nf.where([True, False], [1, 2], -1).compute()
    array([ 1, -1])
    """
    mask, a, b = operands(out, condition, x, y)
    return delivered(node.where(definite(mask), a, b, Op.SCALAR), out)


@method
def clip(x: ArrayLike, min: ArrayLike = None, max: ArrayLike = None, out: Result | None = None) -> Result:
    """`x` held between two bounds, either of which may be None.

    Examples
    --------
    >>> nf.clip([1, 5, 9], 2, 6).compute()
    array([2, 5, 6])
    """
    expr = definite(*operands(out, x))
    low, high = bounds(expr.dtype)
    # As in NumPy, an integer bound beyond the dtype's range is no bound.
    if min is not None and not (is_exact(expr.dtype) and type(min) is int and min < low):
        expr = operate(Op.MAXIMUM, expr, *operands(out, min))
    if max is not None and not (is_exact(expr.dtype) and type(max) is int and max > high):
        expr = operate(Op.MINIMUM, expr, *operands(out, max))
    return delivered(expr, out)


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


@method
def astype(
    x: ArrayLike, dtype: DTypeLike, *, copy: bool = True, casting: Any = "unsafe", device: str | None = None
) -> Array:
    """The values converted as by `numpy.ndarray.astype`.

    With ``copy=False``, an array that has the dtype already is returned itself.

    Examples
    --------
    >>> nf.astype([1.7, -1.7], "int8").compute()
    array([ 1, -1], dtype=int8)
    """
    check_device(device)
    given, wanted = as_lazy(x), dtypes.supported(dtype, "astype")
    if casting != "unsafe" and not np.can_cast(given.dtype, wanted, casting):
        raise TypeError(f"astype: {given.dtype} does not convert to {wanted} with casting={casting!r}.")
    return given if given.dtype == wanted and not copy else Array(node.cast(expression(given), wanted))
