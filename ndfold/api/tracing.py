"""What a user's declaration computes with: values that record NumPy's operations, and their folds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from ndfold.ir import dtypes, functions
from ndfold.ir.dtypes import BOOL, DType
from ndfold.ir.node import Expr, Operand, cast, const, imag, real, where
from ndfold.ir.operations import definite, operate
from ndfold.ir.ops import UFUNCS, Op
from ndfold.reductions import declaration, totals

_OFFERED = (
    "A declaration may use operators, NumPy's elementwise ufuncs, np.where and np.clip, "
    "and may fold with tile.total, tile.largest, tile.smallest and tile.count."
)


class Value(NDArrayOperatorsMixin):
    """One element, or one field of a state, whose number is not known yet.

    Operators, NumPy's elementwise ufuncs, `numpy.where` and `numpy.clip` give new values.
    """

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    @property
    def dtype(self) -> DType:
        return self.expr.dtype

    @property
    def real(self) -> Value:
        return Value(real(self.expr))

    @property
    def imag(self) -> Value:
        return Value(imag(self.expr))

    def astype(self, dtype: DTypeLike) -> Value:
        return Value(cast(self.expr, dtypes.supported(dtype, "astype")))

    def __repr__(self) -> str:
        return f"<a {self.dtype} value>"

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Value:
        # `out` is how ``a += b`` arrives, which only rebinds the name here.
        in_place = isinstance(options.get("out", [None])[0], Value)
        if method != "__call__" or len(options) > in_place or ufunc not in UFUNCS.values():
            raise TypeError(f"This use of {ufunc.__name__} cannot be compiled. {_OFFERED}")
        return Value(operate(Op(ufunc.__name__), *map(unwrapped, inputs)))

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, options: Any) -> Value:
        if function is np.where and len(args) == 3:
            condition, a, b = map(unwrapped, args)
            return Value(where(definite(condition), a, b))
        if function is np.clip and len(args) == 3 and not options:
            x, low, high = args
            x = x if low is None else np.maximum(x, low)
            return Value(definite(unwrapped(x if high is None else np.minimum(x, high))))
        raise TypeError(f"This use of numpy.{function.__name__} cannot be compiled. {_OFFERED}")

    def __bool__(self) -> bool:
        raise TypeError(
            "A value in a declaration is not known yet, so if, and, or, min and max cannot look at it. "
            "Use np.where, &, |, np.minimum and np.maximum."
        )

    def __float__(self) -> float:
        raise TypeError(f"A value in a declaration is not known yet, so it is no Python number. {_OFFERED}")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        raise TypeError(f"A value in a declaration is not an array. {_OFFERED}")


def unwrapped(value: Any) -> Operand:
    if isinstance(value, Value):
        return value.expr
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return const(value, dtypes.supported(value.dtype))
    if isinstance(value, bool | int | float | complex):
        return value
    raise TypeError(
        f"A declaration computes with its values and with single numbers, not with a {type(value).__name__}. "
        "Make an array another input of fold."
    )


class Tile:
    """The elements that one call of `fold` reduces. Whatever `where` or `skipna` excludes is skipped."""

    def __init__(self, tile: declaration.Tile) -> None:
        self._tile = tile
        self.additive: set[Expr] = set()  # the results that merge by addition

    @property
    def position(self) -> Value:
        """Each element's flat C-order index within the whole slice."""
        return Value(self._tile.position)

    def total(self, x: Value) -> Value:
        """The sum, in 64 bits and as accurate as `ndfold.sum`'s. It is 0 for no elements."""
        expr = definite(unwrapped(x))
        return self._added(totals.total(self._tile, expr, dtypes.summed(expr.dtype)).value())

    def count(self, condition: Value | None = None) -> Value:
        """How many elements meet `condition`, or how many there are."""
        met = None if condition is None else cast(definite(unwrapped(condition)), BOOL)
        return self._added(self._tile.count(met))

    def largest(self, x: Value) -> Value:
        """The maximum. For no elements it is -inf, or an integer's lowest value."""
        return Value(self._tile.largest(_ordered(x)))

    def smallest(self, x: Value) -> Value:
        """The minimum. For no elements it is inf, or an integer's highest value."""
        return Value(self._tile.smallest(_ordered(x)))

    def _added(self, expr: Expr) -> Value:
        self.additive.add(expr)
        return Value(expr)


def _ordered(x: Value) -> Expr:
    expr = definite(unwrapped(x))
    if expr.dtype.kind == "c":
        raise TypeError("Complex values have no order. Take the real part or the magnitude first.")
    return functions.widened(expr) if expr.dtype in dtypes.NARROW else expr
