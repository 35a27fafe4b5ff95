"""Running totals that neither drift nor overflow. Most reductions keep one or more of them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import reduce

from ndfold.ir.dtypes import F64, I64, U64, DType, is_exact
from ndfold.ir.folds import FOLDS
from ndfold.ir.functions import (
    clip,
    components,
    equal,
    exponent,
    isfinite,
    isnan,
    ldexp,
    magnitude,
    maximum,
    power_of_two,
    sqrt,
)
from ndfold.ir.node import Expr, Operand, cast, const, from_parts, require, where
from ndfold.ir.ops import FoldName
from ndfold.reductions.declaration import State, Tile

# Fewer than 2**63 terms of this size cannot overflow. Larger ones are scaled down first.
_SAFE_TERM = 2.0**959
# Products below this size may have been rounded as subnormals. They are lifted by 2**_LIFT first.
_SMALL_TERM, _LIFT = 2.0**-900, 100
_HEADROOM = 32  # a tile has fewer than 2**31 elements
# Counts of wraps and exponents stop here, so that doubling a state cannot overflow them.
SATURATED = 2**61


class Total(State):
    """``(high + low) * 2**power``. For float32 inputs `high` is enough, and the rest are None."""

    high: Expr
    low: Expr | None
    power: Expr | None

    def __add__(self, other: Total) -> Total:
        if self.low is None:
            return Total(high=self.high + other.high, low=None, power=None)
        power = None if self.power is None or other.power is None else maximum(self.power, other.power)
        high, low = FOLDS[FoldName.COMPENSATED_SUM].combine(*self._at(power), *other._at(power))
        return Total(high=high, low=low, power=power)

    def _at(self, power: Expr | None) -> list[Expr]:
        parts = [part for part in (self.high, self.low) if part is not None]
        return parts if power is None or self.power is None else [ldexp(x, self.power - power) for x in parts]

    @classmethod
    def of(cls, tile: Tile, value: Expr) -> Total:
        """A float64 that merges add to. It keeps their errors, if there will be a merge for each element."""
        return cls(high=value, low=const(0, F64) if tile.precise and tile.stepwise else None, power=None)

    def plus(self, term: Expr) -> Total:
        return self + Total(high=term, low=None if self.low is None else const(-0.0, F64), power=None)

    def changed(self, high: Callable[[Expr], Expr], low: Callable[[Expr], Expr] | None = None) -> Total:
        """With a function applied to each part."""
        return Total(
            high=high(self.high), low=None if self.low is None else (low or high)(self.low), power=self.power
        )

    def __neg__(self) -> Total:
        return self.changed(operator.neg)

    @property
    def unscaled(self) -> Expr:
        if self.low is None:
            return self.high
        # Beside an infinite total, the error term is NaN.
        return where(isfinite(self.high), self.high + self.low, self.high)

    def value(self) -> Expr:
        return self.unscaled if self.power is None else ldexp(self.unscaled, self.power)

    def over(self, divisor: Operand) -> Expr:
        quotient = self.unscaled / divisor
        return quotient if self.power is None else ldexp(quotient, self.power)

    def root(self) -> Expr:
        """The square root of a sum of squares, whose power is even."""
        root = sqrt(self.unscaled)
        return root if self.power is None else ldexp(root, self.power >> 1)


class ComplexTotal(State):
    real: Total
    imag: Total

    def __neg__(self) -> ComplexTotal:
        return ComplexTotal(real=-self.real, imag=-self.imag)

    def value(self) -> Expr:
        return from_parts(self.real.value(), self.imag.value())

    def over(self, divisor: Operand) -> Expr:
        return from_parts(self.real.over(divisor), self.imag.over(divisor))


class IntegerTotal(State):
    """``wrapped + wraps * 2**64``, both int64. Only the result has to fit `dtype`."""

    wrapped: Expr
    wraps: Expr
    dtype: DType

    def __add__(self, other: IntegerTotal) -> IntegerTotal:
        a, b = self.wrapped, other.wrapped
        wrapped = a + b
        carry = where(((a ^ wrapped) & (b ^ wrapped)) < 0, (a >> 63) | 1, 0)
        return IntegerTotal(
            wrapped=wrapped,
            wraps=clip(self.wraps + other.wraps + carry, -SATURATED, SATURATED),
            dtype=self.dtype,
        )

    def value(self) -> Expr:
        fits = equal(self.wraps, cast(self.wrapped < 0, I64) if self.dtype == U64 else 0)
        return checked_integer(fits, self.wrapped, self.dtype, "sum")

    def over(self, divisor: Operand) -> Expr:
        return (cast(self.wraps, F64) * 2.0**64 + cast(self.wrapped, F64)) / divisor


def checked_integer(fits: Expr, value: Expr, dtype: DType, what: str) -> Expr:
    message = f"An integer {what} does not fit {dtype}. For a rounded result, use astype('float64') first."
    return require(fits, cast(value, dtype), OverflowError, message)


def integer_total(tile: Tile, x: Expr, dtype: DType) -> IntegerTotal:
    # A tile has far fewer than 2**31 elements, so sums of 32-bit pieces cannot wrap within it.
    wrapped = tile.total(cast(x, I64))
    if x.dtype.itemsize < 8:
        return IntegerTotal(wrapped=wrapped, wraps=const(0, I64), dtype=dtype)
    upper = tile.total(cast(x >> 32, I64))
    upper = upper + ((wrapped - (upper << 32)) >> 32)
    return IntegerTotal(wrapped=wrapped, wraps=(upper + 2**31) >> 32, dtype=dtype)


def bounded_total(tile: Tile, term: Expr, power: Expr | None = None) -> Total:
    """``Σ term * 2**power``, for terms too small for their sum to overflow."""
    term = cast(term, F64)
    if not tile.precise:
        return Total(high=tile.total(term), low=None, power=None)
    # Adding -0.0 changes no value, so compilers drop the addition.
    high, low = tile.fold(FoldName.COMPENSATED_SUM, term, const(-0.0, F64))
    return Total(high=high, low=low, power=power)


def _either(condition: Expr, a: Total, b: Total, power: int) -> Total:
    """`a` where `condition` holds, and elsewhere ``b * 2**power``."""
    assert a.low is not None and b.low is not None
    high, low = where(condition, a.high, b.high), where(condition, a.low, b.low)
    return Total(high=high, low=low, power=where(condition, 0, power))


def total_of_weighted(tile: Tile, x: Expr, weight: Expr) -> Total:
    """``Σ x * weight`` in one loop, for terms whose sum does not cancel its way back from an overflow."""
    x, weight = cast(x, F64), cast(weight, F64)
    plain = bounded_total(tile, x * weight)
    if not tile.precise:
        return plain
    lifted = bounded_total(tile, x * 2.0**_LIFT * weight)
    return _either(~(abs(lifted.high) < _SMALL_TERM), plain, lifted, -_LIFT)


def _total_in_steps(tile: Tile, x: Expr) -> Total:
    """``Σ x`` with one compensated total, since a merge for each element makes a second one costly.

    The terms are scaled down, so that it cannot overflow. What that rounds off the tiniest is added apart.
    """
    scaled, unit = x * 2.0**-_HEADROOM, 2.0**_HEADROOM
    total, lost = bounded_total(tile, scaled), tile.total(x - scaled * unit)
    restored = total.changed(lambda high: high * unit, lambda low: low * unit + lost)
    return _either(abs(total.high) <= _SAFE_TERM / unit, restored, total, _HEADROOM)


def total_of_products(tile: Tile, *terms: Sequence[Expr]) -> Total:
    """The total of every term, each the product of one or two float64 factors."""

    def products(scale: Expr | None) -> list[Expr]:
        scaled = [[x if scale is None else x * scale for x in factors] for factors in terms]
        return [reduce(operator.mul, factors) for factors in scaled]

    plain = reduce(operator.add, products(None))
    if not tile.precise:
        return bounded_total(tile, plain)
    degree = len(terms[0])
    drop = {1: 64, 2: 546}[degree]  # brings the largest possible term under _SAFE_TERM
    if degree == len(terms) == 1 and tile.stepwise:
        return _total_in_steps(tile, plain)
    if degree == 1:  # a second total is hidden by the wait for memory, and a second loop is not
        total = bounded_total(tile, plain)
        scaled = bounded_total(tile, reduce(operator.add, products(const(2.0**-drop, F64))))
        assert total.low is not None
        return _either(abs(total.high) + abs(total.low) <= _SAFE_TERM, total, scaled, drop)
    size = maximum(tile.largest(plain), -tile.smallest(plain))
    widest = size if len(terms) == 1 else tile.largest(reduce(maximum, map(abs, products(None))))
    small = widest < _SMALL_TERM
    shift = where(small, -_LIFT, where(size <= _SAFE_TERM, 0, drop))
    # A lifted factor overflows only beside a zero.
    lifted = (where(small & isnan(product), 0.0, product) for product in products(power_of_two(-shift)))
    total = bounded_total(tile, reduce(operator.add, lifted), shift * degree)
    # Scaling can turn inf * tiny into inf * 0, and then the extremes tell the truth.
    total.high = where(isnan(total.high), tile.largest(plain) + tile.smallest(plain), total.high)
    return total


def float_total(tile: Tile, x: Expr) -> Total | ComplexTotal:
    if x.dtype in (I64, U64):
        upper, lower = (total_of_products(tile, components(part)) for part in (x >> 32 << 32, x & 0xFFFFFFFF))
        return upper + lower  # each half converts to float64 exactly
    totals = [total_of_products(tile, [part]) for part in components(x)]
    return totals[0] if len(totals) == 1 else ComplexTotal(real=totals[0], imag=totals[1])


def total(tile: Tile, x: Expr, dtype: DType) -> Total | ComplexTotal | IntegerTotal:
    """``Σ x``. For integers it is exact, and its value has the given `dtype`."""
    return integer_total(tile, x, dtype) if is_exact(x.dtype) else float_total(tile, x)


def near_one(tile: Tile, parts: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """A number's parts, scaled to bring the tile's largest near 1, and the exponent taken out.

    Squares of float32 values are safe in float64, so those are left as they are.
    """
    if not tile.precise:
        return list(parts), const(0, I64)
    power = exponent(maximum(tile.largest(reduce(maximum, map(abs, parts))), 0.0))
    return [part * power_of_two(-power) for part in parts], power


def _squared(tile: Tile, x: Expr) -> tuple[Expr, Expr]:
    """``|x / 2**power|²`` and `power`."""
    parts, power = near_one(tile, components(x))
    return reduce(operator.add, (part * part for part in parts)), power


def total_of_squares(tile: Tile, x: Expr) -> Total:
    """``Σ |x|²``."""
    square, power = _squared(tile, x)
    return bounded_total(tile, square, power * 2)


def total_of_magnitudes(tile: Tile, x: Expr, dtype: DType) -> Total | ComplexTotal | IntegerTotal:
    """``Σ |x|``, even where a complex number's magnitude is too large for a float."""
    if x.dtype.kind != "c":  # a float is widened first, which the other totals of `x` in a loop then share
        return total(tile, magnitude(x if is_exact(x.dtype) else cast(x, F64)), dtype)
    square, power = _squared(tile, x)
    return bounded_total(tile, sqrt(square), power)
