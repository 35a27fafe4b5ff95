"""Exact nearest neighbours."""

from __future__ import annotations

import operator
from typing import Literal

from ndfold.api import reductions
from ndfold.api.rearranging import array_list
from ndfold.array import Array, ArrayLike
from ndfold.array.base import expression
from ndfold.sparse.searching import scores_by_product

_SCORES = {
    "cosine": reductions.cosine_similarity,
    "dot": reductions.vecdot,
    "euclidean": reductions.euclidean_distance,
}


def nearest(
    data: ArrayLike, queries: ArrayLike, k: int = 10, metric: Literal["cosine", "dot", "euclidean"] = "cosine"
) -> tuple[Array, Array]:
    """The scores and the positions of the `k` rows of `data` that are nearest to each query, best first.

    The search is exact. Ties go to the lowest position, and NaN comes after every number. Compute the two
    results together, and they take one read.

    Parameters
    ----------
    data : array_like
        A matrix, with a row for each item.
    queries : array_like
        A vector as long as those rows, or any array of such vectors along its last axis.
    k : int
        It takes the place of that last axis in the results.
    metric : {"cosine", "dot", "euclidean"}
        The nearest has the largest `cosine_similarity` or `vecdot`, or the smallest `euclidean_distance`.

    Examples
    --------
    >>> nf.compute(*nf.nearest([[0, 0], [3, 4], [6, 9]], [[6, 8]], k=2, metric="euclidean"))
    (array([[1., 5.]]), array([[2, 1]]))
    """
    rows, asked = array_list((data, queries), "nearest")
    if not isinstance(metric, str) or metric not in _SCORES:
        raise ValueError(f"metric must be 'cosine', 'dot' or 'euclidean', not {metric!r:.80}.")
    if rows.ndim != 2:
        raise ValueError(f"nearest searches the rows of a matrix, not shape {rows.shape}. Reshape it first.")
    if asked.shape[-1:] != rows.shape[1:]:
        raise ValueError(
            f"nearest: the data's rows have {rows.shape[1]} values, so the queries' last axis must too. "
            f"Their shape is {asked.shape}."
        )
    if "c" in (rows.dtype.kind, asked.dtype.kind):
        raise TypeError("nearest takes real numbers. Put the real and imaginary parts side by side first.")
    if not 0 <= operator.index(k) <= len(rows):
        raise ValueError(f"k must be from 0 to {len(rows)}, the number of rows in the data, not {k}.")
    scores = _SCORES[metric](rows, asked[..., None, :], axis=-1)
    if (product := scores_by_product(expression(rows), expression(asked), metric, scores.dtype)) is not None:
        scores = Array(product)
    return scores.top_k(k, largest=metric != "euclidean")
