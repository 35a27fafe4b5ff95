"""Distinct values, and membership."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.api.creation import zeros
from ndfold.api.distinct import UniqueAll, counted, distinct
from ndfold.array import Array, ArrayLike, as_lazy, expression
from ndfold.array.sorting import comparable
from ndfold.forms.searching import is_member

FEW_NUMBERS = 32


def isin(x: ArrayLike, values: ArrayLike, /, *, invert: bool = False) -> Array:
    """Whether each element of `x` is among `values`.

    Examples
    --------
    >>> nf.isin([1, 2, 3], [3, 1]).compute()
    array([ True, False,  True])
    """
    data = as_lazy(x)
    if type(values) in (list, tuple, np.ndarray) and are_few_numbers(listed := np.asarray(values), data):
        found: Array = reduce(operator.or_, (data == each for each in listed.flat))
    elif (table := comparable(as_lazy(values)).ravel()).size:
        found = Array(is_member(expression(table), expression(comparable(data))))
    else:
        found = zeros(data.shape, bool)
    return ~found if invert else found


def are_few_numbers(values: NDArray[Any], x: Array) -> bool:
    """Whether to compare `x` with each of `values` in turn is quicker than to search, and means the same."""
    is_real = values.dtype.kind in "biuf" and x.dtype.kind in "biuf"
    return is_real and 0 < values.size <= FEW_NUMBERS and not np.isnan(values).any()


class UniqueCounts(NamedTuple):
    values: Array
    counts: Array


class UniqueInverse(NamedTuple):
    values: Array
    inverse_indices: Array


def unique_all(x: ArrayLike, /) -> UniqueAll:
    """The sorted distinct values, their first positions, each element's index among them, and their counts.

    It reads `x` when called, since that decides the shape, and the results need not fit in
    memory. No NaN equals another.

    Examples
    --------
    >>> nf.compute(*nf.unique_all([7, 5, 7]))
    (array([5, 7]), array([1, 0]), array([1, 0, 1]), array([1, 2]))
    """
    return distinct(x, equal_nan=False)


def unique_counts(x: ArrayLike, /) -> UniqueCounts:
    """The distinct values and how often each occurs. See `unique_all`.

    Examples
    --------
    >>> nf.unique_counts([7, 5, 7]).counts.compute()
    array([1, 2])
    """
    values, count = counted(x, equal_nan=False)
    return UniqueCounts(values, count())


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """The distinct values, and each element's index among them. See `unique_all`.

    Examples
    --------
    >>> nf.unique_inverse([7, 5, 7]).inverse_indices.compute()
    array([1, 0, 1])
    """
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: ArrayLike, /) -> Array:
    """The distinct values in order. See `unique_all`.

    Examples
    --------
    >>> nf.unique_values([7, 5, 7]).compute()
    array([5, 7])
    """
    return counted(x, equal_nan=False)[0]
