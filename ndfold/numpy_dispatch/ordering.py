"""NumPy's sorts, partitions, quantiles and sets."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ndfold.api import creation, distinct, namespace, rearranging, sets, sorting, views
from ndfold.array import Array, ArrayLike, Axis, as_lazy, expression
from ndfold.array.views import sliced
from ndfold.forms.sorting import lexsort
from ndfold.interop.intake import numpy_array
from ndfold.ir.indexing import checked_axis
from ndfold.numpy_dispatch.calling import Function
from ndfold.numpy_dispatch.weighting import weighted_quantile
from ndfold.reductions.order import masked_key, value_of

# A partition selects its first or last few, if they are at most so many, and this share of the axis.
MOST_SELECTED, SELECTED_SHARE = 2**10, 8


def _sorted(
    function: Function, x: ArrayLike, axis: int | None = -1, kind: Any = None, stable: Any = None
) -> Any:
    return function(x, axis=axis, stable=bool(stable) or kind in ("stable", "mergesort"))


def _lexsort(keys: Any, axis: int = -1) -> Array:
    listed = rearranging.array_list(keys, "lexsort")
    if len(shapes := dict.fromkeys(x.shape for x in listed)) > 1:
        raise ValueError(f"lexsort needs keys of one shape, not {' and '.join(map(str, shapes))}.")
    return Array(lexsort([*map(expression, listed)], checked_axis(axis, listed[0].ndim)))


def _partitioned(x: ArrayLike, kth: ArrayLike, /, axis: int | None = -1, *, gives_positions: bool) -> Array:
    """A sort is a partition. Near an end, it is a join of `top_k` and the rest, which is seldom wanted."""
    given = as_lazy(x).ravel() if axis is None else as_lazy(x)
    axis, ranks = checked_axis(axis or 0, given.ndim), numpy_array(kth, "kth")
    n = given.shape[axis]
    if ranks.dtype.kind not in "iu":
        raise TypeError(f"partition: kth must be integers, not {ranks.dtype}.")
    if given.size and not ((-n <= ranks) & (ranks < n)).all():
        raise ValueError(f"partition: kth={kth} is out of bounds for axis {axis} with size {n}.")
    ordered = given.argsort(axis) if gives_positions else sorting.sort(given, axis=axis)
    if not (given.size and ranks.size) or given.dtype.kind == "c":
        return ordered
    ranks = ranks.astype(np.int64) % n
    first, last = int(ranks.max()) + 1, n - int(ranks.min())
    if (count := min(first, last)) > min(MOST_SELECTED, n // SELECTED_SHARE):
        return ordered
    if first == count:
        values, places = given.top_k(count, axis, largest=False)
    else:  # as keys, NaN is the largest
        keys, places = Array(masked_key(expression(given), None)).top_k(count, axis)
        values = Array(value_of(expression(keys), given.dtype)).astype(given.dtype)
    if gives_positions:
        ends, rest = places, _other_positions(places, axis, n)
    else:
        ends, rest = values, sliced(ordered, axis, slice(count, None) if first == count else slice(-count))
    return rearranging.concat([ends, rest] if first == count else [rest, views.flip(ends, axis)], axis)


def _other_positions(places: Array, axis: int, length: int) -> Array:
    """Those that are not among a few distinct `places`, in order."""
    few = views.moveaxis(sorting.sort(places, axis=axis), axis, -1)
    gaps, index = few - creation.arange(few.shape[-1]), creation.arange(length - few.shape[-1])
    return views.moveaxis(index + (gaps[..., None, :] <= index[:, None]).sum(-1), -1, axis)


def _quantiles(whole: int, skipna: bool) -> Function:
    def function(
        x: ArrayLike,
        q: ArrayLike,
        axis: Axis = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        weights: ArrayLike = None,
    ) -> Array:
        # A Python number stays one, so that it leaves the dtype to `x`.
        fractions = (q if type(q) in (int, float) else numpy_array(q, "q")) / whole
        if weights is None:
            return sorting.quantile(x, fractions, axis, method=method, keepdims=keepdims, skipna=skipna)
        if method != "inverted_cdf":
            raise ValueError(f"Weights need method='inverted_cdf', not {method!r:.80}.")
        return weighted_quantile(as_lazy(x), fractions, axis, weights, keepdims, skipna)

    return function


def _median(
    x: ArrayLike, axis: Axis = None, overwrite_input: bool = False, keepdims: bool = False, *, skipna: bool
) -> Array:
    return sorting.median(x, axis, keepdims=keepdims, skipna=skipna)


def _unique(
    x: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    if axis is not None and (np.ndim(x) != 1 or checked_axis(axis, 1)):
        values, *more = distinct.distinct_along(x, axis)
    elif return_index or return_inverse:
        values, *more = distinct.distinct(x, equal_nan)
    else:
        values, count = distinct.counted(x, equal_nan)
        return (values, count()) if return_counts else values
    wanted = [
        each for each, on in zip(more, (return_index, return_inverse, return_counts), strict=True) if on
    ]
    return (values, *wanted) if wanted else values


def _isin(
    x: ArrayLike, values: ArrayLike, /, assume_unique: bool = False, invert: bool = False, kind: Any = None
) -> Any:
    if np.ndim(assume_unique):
        raise TypeError("isin: assume_unique is true or false. Give all the values as one array.")
    return sets.isin(x, values, invert=invert)


def _setdiff(a: ArrayLike, b: ArrayLike, /, assume_unique: bool = False) -> Array:
    values = as_lazy(a).ravel() if assume_unique else _unique(a)
    return values[sets.isin(values, b, invert=True)]


def _intersect(a: ArrayLike, b: ArrayLike, /, assume_unique: bool = False) -> Array:
    small, large = sorted(map(as_lazy, (a, b)), key=lambda x: x.size)
    found: Array = _unique(large[sets.isin(large, small)].astype(namespace.result_type(small, large)))
    return found


def _setxor(a: ArrayLike, b: ArrayLike, /, assume_unique: bool = False) -> Array:
    return sorting.sort(rearranging.concat([_setdiff(a, b, assume_unique), _setdiff(b, a, assume_unique)]))


ORDERING: dict[Function, Function] = {
    np.sort: partial(_sorted, sorting.sort),
    np.argsort: partial(_sorted, sorting.argsort),
    np.lexsort: _lexsort,
    np.partition: partial(_partitioned, gives_positions=False),
    np.argpartition: partial(_partitioned, gives_positions=True),
    np.searchsorted: sorting.searchsorted,
    np.median: partial(_median, skipna=False),
    np.nanmedian: partial(_median, skipna=True),
    np.quantile: _quantiles(1, False),
    np.percentile: _quantiles(100, False),
    np.nanquantile: _quantiles(1, True),
    np.nanpercentile: _quantiles(100, True),
    np.unique: _unique,
    np.unique_all: sets.unique_all,
    np.unique_counts: sets.unique_counts,
    np.unique_inverse: sets.unique_inverse,
    np.unique_values: sets.unique_values,
    np.intersect1d: _intersect,
    np.setdiff1d: _setdiff,
    np.setxor1d: _setxor,
    np.isin: _isin,
    np.union1d: lambda a, b, /: _unique(rearranging.concat([a, b], None)),
}
