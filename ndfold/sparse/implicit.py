"""Totals over the positions that have no entry, where each has a term of its own, as in ``s - vector``.

Such a total is that of all the terms, less that of the terms at the entries. So that the difference is exact,
each term is cut into levels whose sums never round (Rump, Ogita and Oishi, "Accurate floating-point
summation", 2008).
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from functools import reduce

from ndfold.ir.dtypes import F64, I64
from ndfold.ir.functions import EXPONENT_LIMIT, equal, exponent, isfinite, isnan, not_equal, power_of_two
from ndfold.ir.indexing import Axes
from ndfold.ir.node import Expr, cast, const, where
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import materialized
from ndfold.ir.rewriting import walk
from ndfold.reductions.apply import reduced
from ndfold.reductions.declaration import Reduction, Tile
from ndfold.reductions.extremes import Max
from ndfold.reductions.totals import Total

LONGEST = 2**44  # terms; a level of more would have too few bits
_PRECISION = 53
_BAND = 36  # bits. Terms whose sizes are within at least so many of the largest share their levels
# They round alike on every backend.
_PORTABLE = {
    Op.ADD,
    Op.SUBTRACT,
    Op.MULTIPLY,
    Op.DIVIDE,
    Op.NEGATIVE,
    Op.ABSOLUTE,
    Op.SQUARE,
    Op.CAST,
    Op.WHERE,
}
_PORTABLE |= {Op.MAXIMUM, Op.MINIMUM, Op.VIEW, Op.SOURCE, Op.REDUCE, Op.CONST, Op.SCALAR}


class ExactSum(Reduction):
    """Σ x, for terms whose sums never round."""

    name = "sum"

    def fold(self, tile: Tile, x: Expr) -> Expr:
        return tile.total(x)

    def finish(self, state: Expr) -> Expr:
        return state


def exact_sum(x: Expr, axes: Axes) -> Expr:
    return reduced(ExactSum(), [x], None, tuple(axes), keepdims=True)


def implicit_total(
    x: Expr, power: int, count: int, left_out: Callable[[Expr], Expr], any_true: Callable[[Expr], bool]
) -> Total:
    """The total of ``x ** power``, for a `power` of 1 or 2, over up to `count` positions that have no entry.

    Given terms of the shape of `x`, `left_out` gives their sum over all positions less that over the entries.
    """
    if any(each.op not in _PORTABLE for each in walk([x], lambda e: () if e.op is Op.REDUCE else e.args)):
        x = materialized(x)
    return reduce(operator.add, _bands(x, power, count, left_out, any_true))


def _bands(
    x: Expr, power: int, count: int, left_out: Callable[[Expr], Expr], any_true: Callable[[Expr], bool]
) -> Iterator[Total]:
    """Totals of the largest terms, and then of smaller and smaller ones, while there are any."""
    width = _PRECISION - 1 - count.bit_length()
    levels = -(-(_PRECISION + 2 + _BAND) // width)
    least = 2.0 ** -((levels * width - _PRECISION - 2) // power)
    rest, is_first = where(isfinite(x), x, 0.0), True
    while True:
        scale = exponent(reduced(Max(), [abs(rest)], None, None, keepdims=True))
        scaled = rest * power_of_two(-scale)
        is_inside = (abs(scaled) >= least) | equal(scale, -EXPONENT_LIMIT)
        term = where(is_inside, scaled if power == 1 else scaled * scaled, 0.0)
        total = reduce(operator.add, (_plain(left_out(level)) for level in _levels(term, levels, width)))
        # A total of 0 must not scale another down as they are added.
        total.power = where(equal(total.unscaled, 0), -2 * EXPONENT_LIMIT, scale * power)
        yield total
        rest = where(is_inside, 0.0, rest)
        if not any_true(not_equal(rest, 0) | (~isfinite(x) if is_first else False)):
            return
        if is_first and any_true(~isfinite(x)):
            yield _not_finite(x if power == 1 else abs(x), left_out)
        is_first = False


def _levels(term: Expr, count: int, width: int) -> Iterator[Expr]:
    """Parts of terms below 4. Each is a whole multiple of a unit that is `width` bits below the last."""
    for n in range(1, count):
        shift = 1.5 * 2.0 ** (_PRECISION + 1 - n * width)
        level = (term + shift) - shift
        yield level
        term = term - level
    yield term


def _plain(x: Expr) -> Total:
    return Total(high=x, low=const(0, F64), power=None)


def _not_finite(x: Expr, left_out: Callable[[Expr], Expr]) -> Total:
    kinds = (isnan(x), math.nan), (equal(x, math.inf), math.inf), (equal(x, -math.inf), -math.inf)
    total = _plain(reduce(operator.add, (where(left_out(cast(k, F64)) > 0, v, 0.0) for k, v in kinds)))
    total.power = const(-2 * EXPONENT_LIMIT, I64)
    return total
