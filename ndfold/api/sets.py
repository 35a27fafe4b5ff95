"""Distinct values, and membership."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from dask.delayed import delayed
from numpy.typing import NDArray

from ndfold.api.creation import arange, zeros
from ndfold.api.rearranging import concat
from ndfold.api.sorting import sort
from ndfold.array import Array, ArrayLike, array_of, as_lazy, expression
from ndfold.array.computing import computed
from ndfold.array.delegating import flattened, from_delegate
from ndfold.array.sorting import comparable
from ndfold.array.summaries import label_totals
from ndfold.errors import ImplicitComputeError, MemoryLimitError
from ndfold.execution.pinning import keep_values
from ndfold.forms.sorting import carried_by
from ndfold.ir.dtypes import I64, U64, unsigned
from ndfold.ir.rearranging import looked_up, materialized
from ndfold.reductions.tables import IsMember
from ndfold.runtime.scheduler import current
from ndfold.settings import Settings
from ndfold.storage.pieces import tile_shape

FEW_NUMBERS = 32
MERGED_AT_ONCE = 4
SAMPLE = 2**17
KEPT_SHARE = 8  # of the memory limit
MERGED_SHARE = 16  # likewise. A merge makes three copies, and others wait at each level of the tree
WIDEST_TABLE = 2**20  # integers that lie closer together are counted, and not sorted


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
        ordered = materialized(expression(sort(table)))
        found = Array(IsMember().applied(ordered, expression(comparable(data))))
    else:
        found = zeros(data.shape, bool)
    return ~found if invert else found


def are_few_numbers(values: NDArray[Any], x: Array) -> bool:
    """Whether to compare `x` with each of `values` in turn is quicker than to search, and means the same."""
    is_real = values.dtype.kind in "biuf" and x.dtype.kind in "biuf"
    return is_real and 0 < values.size <= FEW_NUMBERS and not np.isnan(values).any()


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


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
    return counted(x, equal_nan=False)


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
    return unique_counts(x).values


class _Distinct(NamedTuple):
    values: NDArray[Any]
    first: NDArray[Any]  # empty, if it is not wanted
    counts: NDArray[Any]


def _to_be_read(x: ArrayLike) -> Array:
    array = array_of(x)
    if Settings.current().prevent_unpack:
        raise ImplicitComputeError(
            f"unique would compute {array!r} to find its result's shape, which prevent_unpack forbids."
        )
    keep_values([expression(array)])  # it may be read again
    return array


def counted(x: ArrayLike, equal_nan: bool) -> UniqueCounts:
    """Far quicker than `distinct`, since it keeps no positions."""
    array = _to_be_read(x)
    if not array.size:
        return UniqueCounts(array_of(np.empty(0, array.dtype)), array_of(np.empty(0, I64)))
    if (narrow := _by_counting(array)) is not None:
        return narrow[0]
    if _repeats_much(array):
        with suppress(MemoryLimitError):
            flat = flattened(comparable(array))
            seen = _in_all_chunks(flat, [None] * flat.numblocks[0], equal_nan)
            return UniqueCounts(array_of(seen.values).astype(array.dtype), array_of(seen.counts))
    ordered = _kept(sort(array, axis=None))
    is_first = _starts_a_value(ordered, equal_nan)
    return UniqueCounts(ordered[is_first], _counts(is_first))


def _by_counting(x: Array) -> tuple[UniqueCounts, Array] | None:
    """Of integers in a narrow range, with which of the values each element is."""
    if x.dtype.kind not in "biu" or expression(x).sparse:
        return None
    integers = x.astype(np.uint8) if x.dtype.kind == "b" else x
    low, high = computed([integers.min(), integers.max()])
    if (span := int(high) - int(low) + 1) > min(WIDEST_TABLE, _memory_limit() // 256):
        return None
    # The difference may wrap, and is right once it is taken as unsigned.
    labels = (integers - low).astype(unsigned(integers.dtype))
    counts = label_totals(Array, expression(labels.ravel()), span, None).compute()
    found = np.flatnonzero(counts)
    values = (found.astype(integers.dtype) + low).astype(x.dtype)
    inverse = looked_up(expression(np.cumsum(counts > 0) - 1), expression(labels))
    return UniqueCounts(array_of(values), array_of(counts[found])), Array(inverse)


def _repeats_much(x: Array) -> bool:
    """Whether its chunks' distinct values are likely to be few, so that to merge them beats one sort."""
    if x.size <= SAMPLE or expression(x).sparse:
        return True
    corner = tuple(map(slice, tile_shape(x.shape, None, range(x.ndim), SAMPLE)))
    sample = comparable(x[corner]).compute()
    return 2 * len(np.unique(sample)) < int(sample.size)


def _kept(x: Array) -> Array:
    """It is used several times, so it is computed only once if there is ample room for it."""
    return x.persist() if KEPT_SHARE * x.nbytes <= _memory_limit() else x


def _starts_a_value(ordered: Array, equal_nan: bool) -> Array:
    before, after = ordered[:-1], ordered[1:]
    differs = (before != after) & (before == before) if equal_nan else before != after
    return concat([array_of([True]), differs])


def _counts(is_first: Array) -> Array:
    starts = arange(is_first.size + 1)[concat([is_first, array_of([True])])]
    return starts[1:] - starts[:-1]


def _memory_limit() -> int:
    return current(Settings.current()).resources.memory_limit


def _in_all_chunks(flat: Any, starts: Sequence[int | None], equal_nan: bool) -> _Distinct:
    """Find each chunk's distinct values and merge them. dask.array's `unique` takes quadratic time."""
    chunks = zip(flat.to_delayed(), starts, strict=False)
    parts = [delayed(_distinct_in)(chunk, start, equal_nan) for chunk, start in chunks]
    merged = delayed(partial(_merged, equal_nan=equal_nan, limit=_memory_limit()), name="unique")
    while len(parts) > 1:
        parts = [merged(*parts[i : i + MERGED_AT_ONCE]) for i in range(0, len(parts), MERGED_AT_ONCE)]
    seen: _Distinct = parts[0].compute()
    return seen


def distinct(x: ArrayLike, equal_nan: bool) -> UniqueAll:
    original = _to_be_read(x)
    if not original.size:
        none = array_of(np.empty(0, I64))
        return UniqueAll(
            none.astype(original.dtype), none, array_of(np.empty(original.shape, I64)), none.copy()
        )
    if (narrow := _by_counting(original)) is not None:
        (values, counts), inverse = narrow
        first = arange(inverse.size).groupby(inverse.ravel(), groups=len(values)).min()
        return UniqueAll(values, first, inverse, counts)
    if _repeats_much(original):
        with suppress(MemoryLimitError):
            return _by_chunks(original, equal_nan)
    return _by_sorting(original, equal_nan)


def _by_sorting(x: Array, equal_nan: bool) -> UniqueAll:
    ordered, order = _kept(sort(x, axis=None)), _kept(x.argsort(None))
    is_first = _starts_a_value(ordered, equal_nan)
    numbers, places = expression(is_first.cumsum() - 1), expression(order.astype(U64))
    inverse = Array(carried_by(places, (x.size - 1).bit_length(), numbers, x.size, 0))
    return UniqueAll(ordered[is_first], order[is_first], inverse.reshape(x.shape), _counts(is_first))


def _by_chunks(original: Array, equal_nan: bool) -> UniqueAll:
    array = comparable(original)
    flat = flattened(array)
    starts = [0, *itertools.accumulate(flat.chunks[0])]
    seen = _in_all_chunks(flat, starts, equal_nan)
    known = delayed(seen, traverse=False)
    inverse = flat.map_blocks(_inverse, known, starts, equal_nan, meta=np.empty(0, I64))
    return UniqueAll(
        array_of(seen.values).astype(original.dtype),
        array_of(seen.first),
        from_delegate("unique", inverse.reshape(array.shape) if array.ndim else inverse[0], [array]),
        array_of(seen.counts),
    )


def _distinct_in(chunk: NDArray[Any], start: int | None, equal_nan: bool) -> _Distinct:
    if start is None:
        values, counts = np.unique(chunk, return_counts=True, equal_nan=equal_nan)
        return _Distinct(values, np.empty(0, I64), counts)
    values, first, counts = np.unique(chunk, return_index=True, return_counts=True, equal_nan=equal_nan)
    return _Distinct(values, first + start, counts)


def _merged(*parts: _Distinct, equal_nan: bool, limit: int) -> _Distinct:
    if MERGED_SHARE * sum(each.nbytes for part in parts for each in part) > limit:
        raise MemoryLimitError("The distinct values do not fit in memory, so the array must be sorted.")
    joined = _Distinct(*map(np.concatenate, zip(*parts, strict=True)))
    values, first, which = np.unique(joined.values, True, True, equal_nan=equal_nan)
    counts = np.zeros(len(values), I64)
    np.add.at(counts, which, joined.counts)
    return _Distinct(values, joined.first[first] if len(joined.first) else joined.first, counts)


def _inverse(
    chunk: NDArray[Any], seen: _Distinct, starts: list[int], equal_nan: bool, block_id: Any = None
) -> NDArray[Any]:
    found = np.searchsorted(seen.values, chunk)
    if equal_nan:
        found[chunk != chunk] = len(seen.values) - 1
    else:  # each NaN is the first of its kind
        places = seen.first - starts[block_id[0]]
        here = np.flatnonzero((seen.values != seen.values) & (places >= 0) & (places < len(chunk)))
        found[places[here]] = here
    return found
