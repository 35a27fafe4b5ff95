"""Reductions of truth values, and ND4J's sixteen conditions."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral
from typing import Any

from ndfold.errors import Message, Parameter
from ndfold.ir.dtypes import BOOL, F64, FLOAT8, I64, DType, bounds, is_exact
from ndfold.ir.functions import isfinite, isinf, isnan, magnitude, maximum, minimum, separation, widened
from ndfold.ir.node import Expr, Operand, cast, common_dtype, require, where
from ndfold.ir.operations import operate
from ndfold.ir.ops import Op
from ndfold.reductions.declaration import Reduction, Tile
from ndfold.reductions.extremes import NOWHERE, found


class CountNonzero(Reduction):
    """How many values are not zero. NaN is not zero.

    >>> nf.count_nonzero([0.0, 2.0, np.nan]).compute()
    np.int64(2)
    """

    name = "count_nonzero"

    def fold(self, tile: Tile, x: Expr) -> Expr:
        return tile.count(cast(x, BOOL))

    def finish(self, state: Expr) -> Expr:
        if state.dtype == I64:
            return state
        message = "A count over 2**63 elements or more is exact only up to 2**53, and this one is larger."
        return require(state <= 2.0**53, state, OverflowError, message)

    def result_dtype(self, dtype: DType) -> DType:
        return I64


class AnyTrue(CountNonzero):
    """Whether any value is not zero.

    >>> nf.any([0, 0, 3]).compute()
    np.True_
    """

    name = "any"

    def finish(self, state: Expr) -> Expr:
        return state > 0

    def result_dtype(self, dtype: DType) -> DType:
        return BOOL


class AllTrue(AnyTrue):
    """Whether no value is zero.

    >>> nf.all([[1, 0], [2, 3]], axis=1).compute()
    array([False,  True])
    """

    name = "all"

    def fold(self, tile: Tile, x: Expr) -> Expr:
        return tile.count(~cast(x, BOOL))

    def finish(self, state: Expr) -> Expr:
        return state < 1


class MatchCondition(CountNonzero):
    """How many values meet a condition.

    >>> nf.match_condition([1, -5, 7], "abs_gt", 4).compute()
    np.int64(2)
    """

    name = "match_condition"


class FirstIndex(MatchCondition):
    """The first position that meets a condition, or -1. Over several axes it is flat, in C order.

    >>> nf.first_index([1, 5, 7], "gt", 4).compute()
    np.int64(1)
    """

    name = "first_index"

    def fold(self, tile: Tile, x: Expr) -> Expr:
        return tile.smallest(where(x, tile.position, NOWHERE))

    def merge(self, a: Expr, b: Expr) -> Expr:
        return minimum(a, b)

    def finish(self, state: Expr) -> Expr:
        return found(state)


class LastIndex(MatchCondition):
    """The last position that meets a condition, or -1. Over several axes it is flat, in C order.

    >>> nf.last_index([1.0, 5.0], "nan").compute()
    np.int64(-1)
    """

    name = "last_index"

    def fold(self, tile: Tile, x: Expr) -> Expr:
        return tile.largest(where(x, tile.position, -1))

    def merge(self, a: Expr, b: Expr) -> Expr:
        return maximum(a, b)

    def finish(self, state: Expr) -> Expr:
        return maximum(state, -1)


# In the order of ND4J's modes 0 to 15.
CONDITIONS = (
    *("eps_eq", "eps_ne", "lt", "gt", "le", "ge", "abs_lt", "abs_gt"),
    *("inf", "nan", "eq", "ne", "abs_ge", "abs_le", "finite", "not_finite"),
)
_TESTS: dict[str, Callable[[Expr], Expr]] = {
    "inf": isinf,
    "nan": isnan,
    "finite": isfinite,
    "not_finite": lambda x: ~isfinite(x),
}
_COMPARISONS = {
    "lt": Op.LESS,
    "gt": Op.GREATER,
    "le": Op.LESS_EQUAL,
    "ge": Op.GREATER_EQUAL,
    "eq": Op.EQUAL,
    "ne": Op.NOT_EQUAL,
}


def matches(x: Expr, condition: Any, value: Operand | None, eps: float) -> Expr:
    """Where `x` meets a condition, given by name or by ND4J's number."""
    is_mode = isinstance(condition, Integral) and not isinstance(condition, bool)
    if is_mode and 0 <= int(condition) < len(CONDITIONS):
        condition = CONDITIONS[int(condition)]
    if not isinstance(condition, str) or condition not in CONDITIONS:
        raise ValueError(f"Unknown condition {condition!r}. Choose from: {', '.join(CONDITIONS)}.")
    if condition in _TESTS:
        return _TESTS[condition](x)
    if value is None:
        needed = Parameter("value", wording="a value")
        raise ValueError(Message(f"The condition {condition!r} needs ", needed, " to compare with."))
    if x.dtype in FLOAT8:  # rounded to one, the value could become NaN
        x = widened(x)
    family, _, comparison = condition.rpartition("_")
    if family == "eps":
        gap = _distance(x, value)
        if comparison == "ne":
            return operate(Op.GREATER, gap, eps)
        # Equal infinities have no gap. They are compared in the precision that the gap is.
        same = operate(Op.EQUAL, x if is_exact(x.dtype) else widened(x), value)
        return operate(Op.LESS_EQUAL, gap, eps) | same
    if family == "abs":
        x = magnitude(x) if is_exact(x.dtype) else abs(x)
    elif x.dtype.kind == "c" and comparison not in ("eq", "ne"):
        raise TypeError(f"The condition {condition!r} is not defined for {x.dtype}.")
    return operate(_COMPARISONS[comparison], x, value)


def _distance(x: Expr, value: Operand) -> Expr:
    dtype = common_dtype(x, value)
    if not is_exact(dtype):
        return abs(operate(Op.SUBTRACT, widened(x), value))
    low, high = map(int, bounds(dtype))
    if isinstance(value, int) and not low <= value <= high:
        edge = low if value < low else high
        return operate(Op.ADD, cast(_distance(x, edge), F64), float(abs(value - edge)))
    return separation(operate(Op.MAXIMUM, x, value), operate(Op.MINIMUM, x, value))
