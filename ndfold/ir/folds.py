"""The primitive folds, each a commutative monoid written in the expression language.

A backend needs one loop for them all: start from the identity and combine, in any fixed order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from ndfold.ir.dtypes import DType, bounds
from ndfold.ir.functions import exponent, maximum, minimum, power_of_two, two_sum
from ndfold.ir.indexing import Axes, Shape
from ndfold.ir.node import Expr
from ndfold.ir.ops import FoldName, Op


class Fold(NamedTuple):
    """`combine` takes the running value's parts, then the new value's."""

    identity: Callable[[DType], tuple[Any, ...]]  # given the first part's dtype
    combine: Callable[..., Sequence[Expr]]
    ufunc: Op | None = None  # the op whose NumPy reduction is this fold, if there is one


def sampled(shape: Shape, reduced: Axes) -> Shape:
    """The leading part of a block that holds a sixteenth or more of each slice.

    The cut axis stays longer than 1, so that its loop is not dropped and the last one has no gaps.
    """
    cut = min((axis for axis in reduced if shape[axis] > 1), default=None)
    return tuple(max(-(-n // 16), 2) if axis == cut else n for axis, n in enumerate(shape))


def normalised(parts: Sequence[Expr]) -> tuple[Expr, ...]:
    """A real or complex number's parts scaled to lie near 1, then the exponent taken out."""
    power = exponent(reduce(maximum, map(abs, parts)) if len(parts) > 1 else parts[0])
    return *(part * power_of_two(-power) for part in parts), power


def _add_compensated(high: Expr, low: Expr, new_high: Expr, new_low: Expr) -> tuple[Expr, ...]:
    # Sum2 of Ogita, Rump and Oishi, "Accurate sum and dot product" (2005).
    total, error = two_sum(high, new_high)
    return total, low + (error + new_low)


def _multiply_scaled(a: Expr, a_power: Expr, b: Expr, b_power: Expr) -> tuple[Expr, ...]:
    mantissa, power = normalised([a * b])
    return mantissa, a_power + b_power + power


def _multiply_complex(a: Expr, b: Expr, m: Expr, c: Expr, d: Expr, n: Expr) -> tuple[Expr, ...]:
    real, imag, power = normalised([a * c - b * d, a * d + b * c])
    return real, imag, m + n + power


FOLDS = {
    FoldName.SUM: Fold(lambda _: (0,), lambda a, b: [a + b], Op.ADD),
    FoldName.WEIGHTS: Fold(lambda _: (0,), lambda a, b: [a + b], Op.ADD),
    FoldName.SAMPLE: Fold(lambda _: (0,), lambda a, b: [a + b], Op.ADD),
    FoldName.PRODUCT: Fold(lambda _: (1,), lambda a, b: [a * b], Op.MULTIPLY),
    # The new value goes first: its NaN test is then off the running value's critical path.
    FoldName.MAX: Fold(lambda dtype: bounds(dtype)[:1], lambda a, b: [maximum(b, a)], Op.MAXIMUM),
    FoldName.MIN: Fold(lambda dtype: bounds(dtype)[1:], lambda a, b: [minimum(b, a)], Op.MINIMUM),
    FoldName.COMPENSATED_SUM: Fold(lambda _: (0.0, 0.0), _add_compensated),
    FoldName.SCALED_PRODUCT: Fold(lambda _: (1.0, 0), _multiply_scaled),
    FoldName.COMPLEX_PRODUCT: Fold(lambda _: (1.0, 0.0, 0), _multiply_complex),
}
