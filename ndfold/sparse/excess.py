"""A total of terms that are never negative, as that of the background and what the entries add to it.

Where no slice has enough entries to replace half of the background's total, that difference cannot cancel.
It is then accurate as it stands, and takes one total where `implicit.py` takes several.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ndfold.ir.functions import isfinite
from ndfold.ir.node import Expr, where
from ndfold.reductions.apply import reduced
from ndfold.reductions.declaration import Reduction, State, Tile
from ndfold.reductions.extremes import Max
from ndfold.reductions.sums import Sum
from ndfold.reductions.totals import Total, bounded_total

_RANGE = 2.0**400  # the background's total lies between this and its inverse
# Should the plain total overflow, the large terms alone are added, scaled down (Blue, 1978).
_LARGE, _DROP = 2.0**450, 600


def _raised(x: Expr, power: int) -> Expr:
    return x * x if power == 2 else x


@dataclass(frozen=True)
class _Excess(Reduction):
    """Σ (x**power - background**power), or else the scaled total of the large terms."""

    label: str
    power: int
    is_scaled: bool

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.label

    def fold(self, tile: Tile, x: Expr, background: Expr) -> State:
        plain = bounded_total(tile, _raised(x, self.power) - _raised(background, self.power))
        large = where(abs(x) < _LARGE, 0.0, x) * 2.0**-_DROP
        return State(plain=plain, scaled=tile.total(_raised(large, self.power)))

    def finish(self, state: State) -> Expr:
        found: Expr = state.scaled if self.is_scaled else state.plain.value()
        return found


def outweighing_total(
    background: Expr,
    power: int,
    axes: Collection[int],
    count: int,
    longest: int,
    any_true: Callable[[Expr], bool],
) -> Expr | None:
    """Σ background**power over slices of `count`, if no `longest` of those terms are half of it."""
    terms, repeats = _raised(background, power), count // math.prod(background.shape[axis] for axis in axes)
    whole, largest = (reduced(each, [terms], None, tuple(axes), keepdims=True) for each in (Sum(), Max()))
    whole = whole * float(repeats)
    is_safe = (largest * float(2 * longest) <= whole) & (whole > 1 / _RANGE) & (whole < _RANGE)
    return None if any_true(~is_safe) else whole


def excess_total(
    name: str, x: Expr, background: Expr, whole: Expr, power: int, axes: Collection[int]
) -> Total:
    """Σ x**power. Both inputs are 0 except at the entries, and `whole` is all the background's total."""
    excess, scaled = (
        reduced(_Excess(name, power, is_scaled), [x, background], None, tuple(axes), keepdims=True)
        for is_scaled in (False, True)
    )
    fits = isfinite(plain := whole + excess)
    return Total(high=where(fits, plain, scaled), low=None, power=where(fits, 0, _DROP * power))
