"""How far a score can be from its estimate, when that comes from a product of 16-bit integers.

Each segment of a vector is scaled to the length `SCALE` and rounded. By Cauchy and Schwarz, no product of two
segments of n values then overflows 32 bits, and it is off by at most √n / `SCALE` times their lengths.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ndfold.ir.attributes import Metric

SCALE = 32_000
SEGMENT = 2**8  # values. A longer one would round worse, and a panel of them would not fit the nearest cache
PANEL = 64  # queries that are screened together, so that one word marks those which a row may be nearest to
LARGEST_SQUARE = 2.0**100  # of a vector's length, so that nothing overflows float32
LEAST_SQUARE = 2.0**-100  # is added to each, and then outweighs whatever underflows
_ROUNDINGS = 48  # in float32: of casts, of sums of squares, of these bounds, and of the exact score


class Bounds(NamedTuple):
    """Its methods take arrays or expressions."""

    metric: Metric
    features: int

    @property
    def segments(self) -> int:
        return -(-self.features // SEGMENT)

    def holds(self, square: Any) -> Any:
        """Whether they hold for a vector of this squared length. If not, give its length as NaN."""
        # A cosine is divided by a length, so what is added to that must not show.
        return (square <= LARGEST_SQUARE) & (square >= 2**22 * LEAST_SQUARE * (self.metric == "cosine"))

    def of(self, product: Any, row_square: Any, row_length: Any, square: Any, length: Any) -> tuple[Any, Any]:
        """The least and the most of a pair's dot product, |query| times cosine, or -distance² / 2."""
        rounding = (_ROUNDINGS + 2 * self.segments) * 2.0**-24
        share = 1.01 * math.sqrt(min(self.features, SEGMENT)) / SCALE + rounding
        if self.metric == "cosine":
            estimate = product * (1 / row_length)
            return estimate - share * length, estimate + share * length
        error = share * row_length * length
        if self.metric == "dot":
            return product - error, product + error

        def shifted(estimate: Any, margin: float) -> Any:
            estimate = estimate + (margin * row_length * row_length - 0.5 * row_square)
            return estimate + (margin * length * length - 0.5 * square)

        return shifted(product - error, -rounding), shifted(product + error, rounding)
