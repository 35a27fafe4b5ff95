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
MOST_QUERIES, QUERY_ELEMENTS = 2**13, 2**20  # in one batch
LONG_ROW = 2**12  # beyond this, float32's bound would rule out too little
LEAST_SQUARE, LARGEST_SQUARE = 2.0**-100, 2.0**100  # between these, overflow and underflow do not matter
OTHER_ROUNDING = 16 * 2.0**-24  # of casts, of the bounds themselves, and of the exact score to float32
SAMPLED_ROWS = 9
FAR = 8  # a squared distance from the origin, over that of the rows from their centre


class _Factor(NamedTuple):
    """Rows as the product takes them."""

    matrix: Tile
    squares: Tile  # of their lengths
    unbounded: Tile  # which rows the error's bound does not hold for.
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
    sizes = rows * features * itemsize, queries * features * itemsize, pairs * itemsize, pairs
    return sum(map(aligned, sizes))


class Screen:
    """Some rows of data, ready for one batch of queries after another. It lasts for a workspace's scope."""

    def __init__(self, data: Tile, metric: Metric, k: int) -> None:
        rows, features = data.shape
        self.dtype = _precision(features)
        self.batch = min(max(PAIRS // rows, 1), most_queries(features, k))
        self._metric, self._rounding = metric, features * float(np.finfo(self.dtype).epsneg) + OTHER_ROUNDING
        self._centre = _centre(data, self.dtype) if metric == "euclidean" else None
        self._data = self._factor(data)

    def _factor(self, rows: Tile) -> _Factor:
        matrix, is_cosine = rows, self._metric == "cosine"
        if self._centre is not None:
            matrix = np.subtract(rows, self._centre, out=WORKSPACE.take(rows.shape, self.dtype))
        elif rows.dtype != self.dtype:
            np.copyto(matrix := WORKSPACE.take(rows.shape, self.dtype), rows)
        squares = np.vecdot(matrix, matrix)
        unbounded = np.flatnonzero(~((squares <= LARGEST_SQUARE) & (squares >= LEAST_SQUARE * is_cosine)))
        is_nan = np.isnan(squares[unbounded])
        if is_cosine and unbounded.size:
            is_nan |= ~np.logical_or.reduce(rows, 1)[unbounded]
        squares[unbounded] = LEAST_SQUARE
        return _Factor(matrix, squares, unbounded, unbounded[is_nan])

    def _errors(self, squares: Tile) -> tuple[Tile, Tile]:
        """How far off each query's products may be: an amount, and a share of the true value."""
        squares, longest = (np.maximum(x, LEAST_SQUARE) for x in (squares, self._data.squares.max()))
        rounding, zeros = self._rounding, np.zeros_like(squares)
        if self._metric == "cosine":
            return 3 * rounding * np.sqrt(squares), zeros
        if self._metric == "dot":
            return rounding * np.sqrt(longest) * np.sqrt(squares), zeros
        # It is within 1.5 roundings of |x|² + |q|². For far rows, |x|² ≤ 2 |q|² + 2 distance².
        has_far = (longest > 4 * squares).astype(self.dtype)
        return 1.6 * rounding * (squares + np.minimum(longest, 4 * squares)), 7 * rounding * has_far

    def candidates(self, queries: Tile, assured: Tile) -> Tile:
        """Whether each row may be among the nearest of each query.

        For each query, `assured` has products that k different rows are sure to reach. It is raised.
        """
        data, asked, k = self._data, self._factor(queries), assured.shape[1]
        products, chosen = (_longer_last(len(queries), len(data.matrix), t) for t in (self.dtype, BOOL))
        np.matmul(asked.matrix, data.matrix.T, out=products)
        offset: Any = 0  # with this, a product is the dot product, |q| times the cosine, or -distance² / 2
        if self._metric == "cosine":
            products *= 1 / np.sqrt(data.squares)
        elif self._metric == "euclidean":
            products -= data.squares / 2
            offset = -asked.squares / 2
        products[asked.unbounded] = products[:, data.unbounded] = -np.inf
        error, share = self._errors(asked.squares)
        reached = (_peaks(products, k) + (offset - error)[:, None]) / (1 - share[:, None])
        if k == 1:
            np.maximum(assured, reached, out=assured)
        else:
            assured[...] = np.partition(np.concatenate([assured, reached], 1), -k)[:, -k:]
        np.greater_equal(products, (assured[:, 0] * (1 + share) - error - offset)[:, None], out=chosen)
        chosen[asked.unbounded] = chosen[:, data.unbounded] = True
        chosen[asked.nans, k:] = chosen[:, data.nans[k:]] = False  # NaN ties with NaN, so the first k will do
        return chosen


def _centre(data: Tile, dtype: DType) -> Tile | None:
    """A point among the rows, if they are so far from the origin that |x|² - 2 x q + |q|² would cancel."""
    sample = data[:: -(-len(data) // SAMPLED_ROWS)].astype(np.result_type(data.dtype, dtype))
    middle: Tile = np.sort(sample, 0)[len(sample) // 2]
    middle[~np.isfinite(middle)] = 0
    spread = np.sort(np.vecdot(sample - middle, sample - middle))[len(sample) // 2]
    return None if np.vecdot(middle, middle) < FAR * spread else middle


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
