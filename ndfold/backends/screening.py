"""Ruling out, by one matrix product, the rows that cannot be among a query's nearest.

The product is rounded, but its error has a bound (Higham, "Accuracy and Stability of Numerical Algorithms",
section 3.1). A row is ruled out only if k others are sure to be nearer.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.backends.workspace import WORKSPACE, aligned
from ndfold.ir.attributes import Metric
from ndfold.ir.dtypes import BOOL, F32, F64, DType

Tile = NDArray[Any]

PAIRS = 2**21  # in one product, so that it stays in the cache
MOST_QUERIES, QUERY_ELEMENTS = 2**14, 2**20  # in one batch
LONG_ROW = 2**12  # beyond this, float32's bound would rule out too little
LEAST_SQUARE, LARGEST_SQUARE = 2.0**-100, 2.0**100  # between these, overflow and underflow do not matter
OTHER_ROUNDING = 16 * 2.0**-24  # of casts, of the bounds themselves, and of the exact score to float32
SAMPLED_ROWS = 9


class _Factor(NamedTuple):
    """Rows as the product takes them."""

    matrix: Tile
    squares: Tile  # of their lengths
    unbounded: Tile  # which rows the error's bound does not hold for. Those are zeros in `matrix`
    nans: Tile  # those of them whose every score is NaN


def _precision(features: int) -> DType:
    return F32 if features <= LONG_ROW else F64


def most_queries(features: int, k: int) -> int:
    """How many queries are screened at once, at most."""
    return max(min(max(QUERY_ELEMENTS // features, 256), 2**16 // k, MOST_QUERIES), 1)


def peak_sets(rows: int, k: int) -> int:
    """Into how many sets the rows are dealt. With so many, few of the best k share one."""
    return 1 if k == 1 else min(max(8 * k, 128), rows)


def spare_bytes(rows: int, queries: int, features: int, k: int) -> int:
    """What a `Screen` takes from the workspace."""
    queries, itemsize = min(queries, most_queries(features, k)), _precision(features).itemsize
    pairs = min(queries * rows, max(PAIRS, rows))
    sizes = rows * (features + 2) * itemsize, queries * (features + 2) * itemsize, pairs * itemsize, pairs
    return sum(map(aligned, sizes))


class Screen:
    """Some rows of data, ready for one batch of queries after another. It lasts for a workspace's scope."""

    def __init__(self, data: Tile, metric: Metric, k: int) -> None:
        rows, features = data.shape
        self.dtype = _precision(features)
        self.batch = min(max(PAIRS // rows, 1), most_queries(features, k))
        self._metric, self._rounding = metric, features * float(np.finfo(self.dtype).epsneg) + OTHER_ROUNDING
        self._centre = np.zeros(features, np.result_type(data.dtype, self.dtype))
        if metric == "euclidean":  # far from the origin, |x|² - 2 x q + |q|² would cancel
            sample = np.sort(data[:: -(-rows // SAMPLED_ROWS)], 0)
            self._centre[...] = np.nan_to_num(sample[len(sample) // 2], posinf=0, neginf=0)
        self._data = self._factor(data, 0)

    def _factor(self, rows: Tile, side: int) -> _Factor:
        """The product of two sides' matrices is the dot product, the cosine, or -distance² / 2."""
        features, is_cosine = rows.shape[1], self._metric == "cosine"
        matrix = WORKSPACE.take((len(rows), features + 2 * (self._metric == "euclidean")), self.dtype)
        values = np.subtract(rows, self._centre, out=matrix[:, :features], casting="same_kind")
        squares = np.vecdot(values, values)
        unbounded = np.flatnonzero(~((squares <= LARGEST_SQUARE) & (squares >= LEAST_SQUARE * is_cosine)))
        is_nan = np.isnan(squares[unbounded])
        if is_cosine and unbounded.size:
            is_nan |= ~rows.any(1)[unbounded]
        values[unbounded], squares[unbounded] = 0, LEAST_SQUARE
        if is_cosine:
            values *= (1 / np.sqrt(squares))[:, None]
        elif self._metric == "euclidean":
            matrix[:, features + side], matrix[:, features + 1 - side] = -0.5 * squares, 1
        return _Factor(matrix, np.maximum(squares, LEAST_SQUARE), unbounded, unbounded[is_nan])

    def _errors(self, squares: Tile) -> tuple[Tile, Tile]:
        """How far off each query's products may be: an amount, and a share of the true value."""
        rounding, longest, zeros = self._rounding, self._data.squares.max(), np.zeros_like(squares)
        if self._metric == "cosine":
            return zeros + 3 * rounding, zeros
        if self._metric == "dot":
            return rounding * np.sqrt(longest) * np.sqrt(squares), zeros
        # It is within 1.5 roundings of |x|² + |q|². For far rows, |x|² ≤ 2 |q|² + 2 distance².
        has_far = (longest > 4 * squares).astype(self.dtype)
        return 1.6 * rounding * (squares + np.minimum(longest, 4 * squares)), 7 * rounding * has_far

    def candidates(self, queries: Tile, assured: Tile) -> Tile:
        """Whether each row may be among the nearest of each query.

        For each query, `assured` has products that k different rows are sure to reach. It is raised.
        """
        data, asked, k = self._data, self._factor(queries, 1), assured.shape[1]
        products, chosen = (_longer_last(len(queries), len(data.matrix), t) for t in (self.dtype, BOOL))
        np.matmul(asked.matrix, data.matrix.T, out=products)
        products[asked.unbounded] = products[:, data.unbounded] = -np.inf
        error, share = self._errors(asked.squares)
        reached = (_peaks(products, k) - error[:, None]) / (1 - share[:, None])
        if k == 1:
            np.maximum(assured, reached, out=assured)
        else:
            assured[...] = np.partition(np.concatenate([assured, reached], 1), -k)[:, -k:]
        np.greater_equal(products, (assured[:, 0] * (1 + share) - error)[:, None], out=chosen)
        chosen[asked.unbounded] = chosen[:, data.unbounded] = True
        chosen[asked.nans, k:] = chosen[:, data.nans[k:]] = False  # NaN ties with NaN, so the first k will do
        return chosen


def _longer_last(queries: int, rows: int, dtype: DType) -> Tile:
    """A matrix whose longer axis is the fastest, since NumPy is slow over short runs."""
    if queries <= rows:
        return WORKSPACE.take((queries, rows), dtype)
    return WORKSPACE.take((rows, queries), dtype).T


def _peaks(products: Tile, k: int) -> Tile:
    """The best product in each set of rows."""
    queries, rows = products.shape
    sets = peak_sets(rows, k)
    peaks: Tile = products[:, : rows // sets * sets].reshape(queries, -1, sets).max(1)
    return peaks
