"""Operators, and the other elementwise methods."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from ndfold.array.base import (
    ArrayBase,
    ArrayLike,
    ArrayT,
    Out,
    expression,
    lazy_or_stored,
    operand,
    takes_priority,
)
from ndfold.array.dask_fallback import falls_to_dask, ours_or_dasks
from ndfold.array.protocols import check_device
from ndfold.errors import UnsupportedError
from ndfold.forms.products import matrix_product
from ndfold.ir import dtypes, node
from ndfold.ir.dtypes import bounds, is_exact
from ndfold.ir.node import broadcast
from ndfold.ir.operations import narrowed, operate
from ndfold.ir.ops import UFUNCS, Op
from ndfold.ir.reinterpreting import reinterpreted


def _unary(op: Op) -> Callable[[ArrayT], ArrayT]:
    return lambda x: type(x)(operate(op, x._expr))


def _applied(op: Op, kind: type[ArrayT], x: ArrayLike, y: ArrayLike) -> Any:
    return ours_or_dasks(lambda a, b: kind(operate(op, operand(a), operand(b))), UFUNCS[op], x, y)


def _binary(op: Op) -> Callable[[ArrayT, ArrayLike], ArrayT]:
    def forward(x: ArrayT, y: ArrayLike) -> Any:
        return NotImplemented if takes_priority(y) else _applied(op, type(x), x, y)

    return forward


def _arithmetic(op: Op) -> tuple[Callable[[ArrayT, ArrayLike], ArrayT], ...]:
    """An operator, its reflection, and its in-place form, which keeps the shape and the dtype."""

    def in_place(x: ArrayT, y: ArrayLike) -> ArrayT:
        x._binding.rebind(broadcast(narrowed(operate(op, x._expr, operand(y)), x.dtype, op), x.shape))
        return x

    return _binary(op), lambda x, y: _applied(op, type(x), y, x), in_place


def operands(out: Any, *given: ArrayLike) -> list[node.Operand]:
    """The arguments as operands. With `out` the work is done at once, so they are not copied."""
    return [operand(x, share=out is not None) for x in given]


class Elementwise(ArrayBase):
    __add__, __radd__, __iadd__ = _arithmetic(Op.ADD)
    __sub__, __rsub__, __isub__ = _arithmetic(Op.SUBTRACT)
    __mul__, __rmul__, __imul__ = _arithmetic(Op.MULTIPLY)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(Op.DIVIDE)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(Op.FLOOR_DIVIDE)
    __mod__, __rmod__, __imod__ = _arithmetic(Op.REMAINDER)
    __pow__, __rpow__, __ipow__ = _arithmetic(Op.POWER)
    __and__, __rand__, __iand__ = _arithmetic(Op.BITWISE_AND)
    __or__, __ror__, __ior__ = _arithmetic(Op.BITWISE_OR)
    __xor__, __rxor__, __ixor__ = _arithmetic(Op.BITWISE_XOR)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(Op.LEFT_SHIFT)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(Op.RIGHT_SHIFT)
    __lt__, __le__ = _binary(Op.LESS), _binary(Op.LESS_EQUAL)
    __gt__, __ge__ = _binary(Op.GREATER), _binary(Op.GREATER_EQUAL)
    __eq__, __ne__ = _binary(Op.EQUAL), _binary(Op.NOT_EQUAL)  # type: ignore[assignment]
    __neg__, __pos__ = _unary(Op.NEGATIVE), _unary(Op.POSITIVE)
    __abs__, __invert__ = _unary(Op.ABSOLUTE), _unary(Op.INVERT)
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: ArrayLike) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Self, Self]:
        return other // self, other % self

    def __matmul__(self, other: ArrayLike) -> Self:
        if takes_priority(other):
            return NotImplemented
        return type(self)(matrix_product(self._expr, expression(other)))

    def __rmatmul__(self, other: ArrayLike) -> Self:
        return type(self)(matrix_product(expression(other), self._expr))

    def __imatmul__(self, other: ArrayLike) -> Self:
        product = matrix_product(self._expr, expression(other))
        if product.shape != self.shape:
            raise ValueError(f"@= would change shape {self.shape} to {product.shape}. Write x = x @ y.")
        self._binding.rebind(narrowed(product, self.dtype, "matmul"))
        return self

    def conj(self, /, out: Out | None = None) -> Self | Out:
        """The complex conjugate.

        Examples
        --------
        >>> nf.conj([1 + 2j]).compute()
        array([1.-2.j])
        """
        return lazy_or_stored(type(self), operate(Op.CONJUGATE, self._expr), out)

    conjugate = conj

    def round(self, /, decimals: int = 0, out: Out | None = None) -> Self | Out:
        """`x` rounded to `decimals` places, with halves going to the even neighbour.

        Examples
        --------
        >>> nf.round([0.25, 1.5, 2.5]).compute(), nf.round([1250], -2).compute()
        (array([0., 2., 2.]), array([1200]))
        """
        expr, places = self._expr, operator.index(decimals)
        if is_exact(expr.dtype) and places >= 0:
            return lazy_or_stored(type(self), expr, out)
        if not places:
            return lazy_or_stored(type(self), operate(Op.RINT, expr), out)
        with np.errstate(over="ignore"):
            scale = float(np.float64(10) ** np.abs(places))
        there, back = (Op.MULTIPLY, Op.DIVIDE) if places > 0 else (Op.DIVIDE, Op.MULTIPLY)
        parts = [node.real(expr), node.imag(expr)] if expr.dtype.kind == "c" else [expr]
        parts = [operate(back, operate(Op.RINT, operate(there, part, scale)), scale) for part in parts]
        rounded = node.from_parts(*(node.cast(part, dtypes.F64) for part in parts))
        return lazy_or_stored(type(self), node.cast(rounded, expr.dtype), out)

    def clip(self, min: ArrayLike = None, max: ArrayLike = None, out: Out | None = None) -> Self | Out:
        """`x` limited to the range between two bounds, either of which may be None.

        Examples
        --------
        >>> nf.clip([1, 5, 9], 2, 6).compute()
        array([2, 5, 6])
        """
        expr = self._expr
        low, high = bounds(expr.dtype)
        # As in NumPy, an integer bound beyond the dtype's range is no bound.
        if min is not None and not (is_exact(expr.dtype) and type(min) is int and min < low):
            expr = operate(Op.MAXIMUM, expr, *operands(out, min))
        if max is not None and not (is_exact(expr.dtype) and type(max) is int and max > high):
            expr = operate(Op.MINIMUM, expr, *operands(out, max))
        return lazy_or_stored(type(self), expr, out)

    @falls_to_dask
    def astype(
        self,
        dtype: DTypeLike,
        *,
        copy: bool = True,
        casting: Any = "unsafe",
        order: str = "K",
        device: str | None = None,
    ) -> Self:
        """The values converted as by `numpy.ndarray.astype`.

        With ``copy=False``, an array that has the dtype already is returned itself. `order` is ignored.

        Examples
        --------
        >>> nf.astype([1.7, -1.7], "int8").compute()
        array([ 1, -1], dtype=int8)
        """
        check_device(device)
        wanted = dtypes.supported(dtype, "astype")
        if casting != "unsafe" and not np.can_cast(self.dtype, wanted, casting):
            raise TypeError(f"astype: {self.dtype} does not convert to {wanted} with casting={casting!r}.")
        return self if self.dtype == wanted and not copy else type(self)(node.cast(self._expr, wanted))

    @falls_to_dask
    def view(self, dtype: DTypeLike | None = None) -> Self:
        """The same bytes as values of another dtype. Unlike NumPy's, the result is an independent array.

        If the two dtypes differ in size, the last axis becomes longer or shorter.

        Examples
        --------
        >>> nf.asarray([1.0, -2.0], dtype="bfloat16").view("uint16").compute()
        array([16256, 49152], dtype=uint16)
        """
        given = self.dtype if dtype is None else np.dtype(dtype)
        if not given.isnative:
            raise UnsupportedError(f"view: {given} is not in this machine's byte order.")
        return type(self)(reinterpreted(self._expr, dtypes.supported(given, "view")))
