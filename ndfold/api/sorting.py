"""Sorting, searching and order statistics."""

from __future__ import annotations

from ndfold.api.from_methods import function_of
from ndfold.array import Array, ArrayLike, array_of
from ndfold.array.sorting import sorted_along
from ndfold.forms import sorting

argsort = function_of(Array.argsort)
searchsorted = function_of(Array.searchsorted, first="x1")
quantile = function_of(Array.quantile)
median = function_of(Array.median)
top_k = function_of(Array.top_k)


def sort(x: ArrayLike, /, *, axis: int | None = -1, descending: bool = False, stable: bool = True) -> Array:
    """The values sorted along `axis`. With None, the array is flattened first. NaN is the largest.

    The sort is always stable. A slice that is too long for memory is sorted through temporary files.

    Examples
    --------
    >>> nf.sort([[3, 1], [2, 4]], axis=0, descending=True).compute()
    array([[3, 4],
           [2, 1]])
    """
    return sorted_along(sorting.sort, array_of(x), axis, descending)
