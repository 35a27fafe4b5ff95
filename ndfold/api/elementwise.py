"""Elementwise functions. With ``out=`` they are ND4J's buffer ops."""

from __future__ import annotations

from typing import Any, Protocol

from numpy.typing import DTypeLike, NDArray

from ndfold.array import Array, ArrayLike, delivered, expression, method, operand
from ndfold.expr import node
from ndfold.expr.dtypes import I64, bounds, is_exact
from ndfold.expr.operations import operate
from ndfold.expr.ops import signature

Out = NDArray[Any] | None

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
    def __call__(self, x: ArrayLike, /, out: Out = None) -> Any: ...


class Binary(Protocol):
    def __call__(self, x: ArrayLike, y: ArrayLike, /, out: Out = None) -> Any: ...


def _describe(function: Any, name: str, op: str, example: tuple[Any, ...], summary: str | None) -> None:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = _DOC.format(
        summary=summary or f"Lazy `numpy.{op}`, with its broadcasting, dtypes and values.",
        operands=", ".join("xy"[: len(example)]),
        name=name,
        example=", ".join(map(str, example)),
        dtype=signature(op, (I64,) * len(example))[1],
    )


def _unary(op: str) -> Unary:
    def function(x: ArrayLike, /, out: Out = None) -> Any:
        return delivered(operate(op, operand(x)), out)

    _describe(function, op, op, ([1, 2],), None)
    return function


def _binary(op: str, reversed_as: str | None = None) -> Binary:
    def function(x: ArrayLike, y: ArrayLike, /, out: Out = None) -> Any:
        first, second = (y, x) if reversed_as else (x, y)
        return delivered(operate(op, operand(first), operand(second)), out)

    summary = reversed_as and f"Lazy ``numpy.{op}(y, x)``: ND4J's reversed op."
    _describe(function, reversed_as or op, op, ([1, 2], 3), summary)
    return function


add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide")
floor_divide = _binary("floor_divide")
remainder = _binary("remainder")
fmod = _binary("fmod")
power = _binary("power")
hypot = _binary("hypot")
copysign = _binary("copysign")
maximum = _binary("maximum")
minimum = _binary("minimum")
fmax = _binary("fmax")
fmin = _binary("fmin")
nextafter = _binary("nextafter")
logaddexp = _binary("logaddexp")
arctan2 = _binary("arctan2")
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
logical_xor = _binary("logical_xor")
bitwise_and = _binary("bitwise_and")
bitwise_or = _binary("bitwise_or")
bitwise_xor = _binary("bitwise_xor")
left_shift = _binary("left_shift")
right_shift = _binary("right_shift")
equal = _binary("equal")
not_equal = _binary("not_equal")
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
rsub = _binary("subtract", "rsub")
rdiv = _binary("divide", "rdiv")

negative = _unary("negative")
positive = _unary("positive")
reciprocal = _unary("reciprocal")
absolute = _unary("absolute")
sign = _unary("sign")
square = _unary("square")
sqrt = _unary("sqrt")
cbrt = _unary("cbrt")
conjugate = _unary("conjugate")
exp = _unary("exp")
exp2 = _unary("exp2")
expm1 = _unary("expm1")
log = _unary("log")
log2 = _unary("log2")
log10 = _unary("log10")
log1p = _unary("log1p")
floor = _unary("floor")
ceil = _unary("ceil")
trunc = _unary("trunc")
rint = _unary("rint")
deg2rad = _unary("deg2rad")
rad2deg = _unary("rad2deg")
sin = _unary("sin")
cos = _unary("cos")
tan = _unary("tan")
arcsin = _unary("arcsin")
arccos = _unary("arccos")
arctan = _unary("arctan")
sinh = _unary("sinh")
cosh = _unary("cosh")
tanh = _unary("tanh")
arcsinh = _unary("arcsinh")
arccosh = _unary("arccosh")
arctanh = _unary("arctanh")
isnan = _unary("isnan")
isinf = _unary("isinf")
isfinite = _unary("isfinite")
signbit = _unary("signbit")
logical_not = _unary("logical_not")
invert = _unary("invert")
abs = absolute
conj = method(conjugate, "conj")


def copy(x: ArrayLike, /, out: Out = None) -> Any:
    """The same values. With ``out=``, ND4J's Copy.

    Examples
    --------
    >>> z = np.arange(4)
    >>> nf.copy(z[:-1], out=z[1:])
    array([0, 1, 2])
    """
    return delivered(operand(x), out)


def where(condition: ArrayLike, x: ArrayLike, y: ArrayLike, /, out: Out = None) -> Any:
    """`x` where `condition` holds, and `y` elsewhere.

    Examples
    --------
    >>> nf.where([True, False], [1, 2], -1).compute()
    array([ 1, -1])
    """
    return delivered(node.where(expression(condition, "condition"), operand(x), operand(y), "scalar"), out)


@method
def clip(x: ArrayLike, min: ArrayLike = None, max: ArrayLike = None, out: Out = None) -> Any:
    """`x` held between two bounds, either of which may be None.

    Examples
    --------
    >>> nf.clip([1, 5, 9], 2, 6).compute()
    array([2, 5, 6])
    """
    expr = expression(x)
    low, high = bounds(expr.dtype)
    # As in NumPy, an integer bound beyond the dtype's range is no bound.
    if min is not None and not (is_exact(expr.dtype) and type(min) is int and min < low):
        expr = operate("maximum", expr, operand(min))
    if max is not None and not (is_exact(expr.dtype) and type(max) is int and max > high):
        expr = operate("minimum", expr, operand(max))
    return delivered(expr, out)


def real(x: ArrayLike, /) -> Array:
    """The real part.

    Examples
    --------
    >>> nf.real([1 + 2j]).compute()
    array([1.])
    """
    return Array(expression(x)).real


def imag(x: ArrayLike, /) -> Array:
    """The imaginary part.

    Examples
    --------
    >>> nf.imag([1 + 2j]).compute()
    array([2.])
    """
    return Array(expression(x)).imag


def astype(x: ArrayLike, dtype: DTypeLike, /) -> Array:
    """The values converted as by `numpy.ndarray.astype`.

    Examples
    --------
    >>> nf.astype([1.7, -1.7], "int8").compute()
    array([ 1, -1], dtype=int8)
    """
    return Array(expression(x)).astype(dtype)
