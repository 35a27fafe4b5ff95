"""Finding distinct values. A few are tallied as the array is read, and many are sorted."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.api.creation import arange
from ndfold.api.rearranging import concat, stack
from ndfold.array import Array, ArrayLike, array_of, expression
from ndfold.array.computing import computed, run
from ndfold.array.sorting import comparable
from ndfold.array.subscripts import check_fits
from ndfold.array.summaries import label_totals
from ndfold.errors import ImplicitComputeError, MemoryLimitError
from ndfold.execution.computation import Computation
from ndfold.execution.entries import first_positions, sparse_entries
from ndfold.execution.pinning import keep_values
from ndfold.forms.sorting import sort, unsorted, with_positions
from ndfold.ir.dtypes import I64, unsigned
from ndfold.ir.indexing import MAX_SIZE, checked_axis
from ndfold.ir.node import Expr, broadcast, cast
from ndfold.ir.rearranging import looked_up
from ndfold.reductions.apply import reduced
from ndfold.reductions.order import Distinct, masked_key
from ndfold.runtime.scheduler import current
from ndfold.settings import Settings
from ndfold.storage.pieces import tile_shape
from ndfold.storage.sparse.entries import differs

SAMPLE = 2**17  # elements
# A tally has room for so many times the values in the sample, within these limits.
TALLY_GROWTH, LEAST_TALLY, LARGEST_TALLY = 8, 2**12, 2**18
WIDEST_TABLE = 2**20  # integers that lie closer together are tallied in a table of every value between them
KEPT_SHARE = 8  # of the memory limit, for what is sorted
BYTES_PER_ROW, BAND_COPIES, FIRST_BAND = 80, 8, 16  # to rank rows. The last is in columns


class UniqueAll(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class _Tally(NamedTuple):
    values: NDArray[Any]
    counts: Callable[[], NDArray[Any]]  # they are often not wanted
    inverse: Array | None = None  # if there is a quicker way to it than a search


def counted(x: ArrayLike, equal_nan: bool) -> tuple[Array, Callable[[], Array]]:
    """The values, and a function that counts them. It is quicker than `distinct`, which sorts positions."""
    array = _to_be_read(x)
    if (tally := _tallied(array, equal_nan)) is not None:
        return array_of(tally.values).astype(array.dtype), lambda: array_of(tally.counts())
    [ordered] = _kept(sort(expression(array.ravel()), 0))
    is_first = _starts_a_value(ordered, equal_nan)
    return ordered[is_first], partial(_counts, is_first)


def distinct(x: ArrayLike, equal_nan: bool) -> UniqueAll:
    array = _to_be_read(x)
    if (tally := _tallied(array, equal_nan)) is not None:
        values, counts, inverse = tally
        if inverse is None:  # a complex NaN may come after the one that stands for them all
            inverse = array_of(values).searchsorted(array).clip(max=len(values) - 1)
        first = arange(array.size)
        if array.is_sparse and (found := sparse_entries(expression(comparable(array)))):
            first = array_of(first_positions(*found, values))
        elif array.size:
            first = first.groupby(inverse.ravel(), groups=len(values)).min()
        return UniqueAll(array_of(values).astype(array.dtype), first, inverse, array_of(counts()))
    ordered, order = _kept(*with_positions(expression(array.ravel()), 0))
    is_first = _starts_a_value(ordered, equal_nan)
    inverse = Array(unsorted(expression(is_first.cumsum() - 1), array.size, expression(order)))
    return UniqueAll(ordered[is_first], order[is_first], inverse.reshape(array.shape), _counts(is_first))


def _to_be_read(x: ArrayLike) -> Array:
    array = array_of(x)
    if Settings.current().prevent_unpack:
        raise ImplicitComputeError(
            f"unique would compute {array!r} to find its result's shape, which prevent_unpack forbids."
        )
    keep_values([expression(array)])  # it may be read again
    return array


def _memory_limit() -> int:
    return current(Settings.current()).resources.memory_limit


# Few values


def _tallied(array: Array, equal_nan: bool) -> _Tally | None:
    """The distinct values, unless there are many."""
    x = comparable(array)
    tally = _of_stored_values(x) or _of_elements(x.todense())
    if tally is None or equal_nan or not (is_nan := tally.values != tally.values).any():
        return tally
    return tally if tally.counts()[is_nan].sum() < 2 else None  # each NaN is a value of its own


def _of_stored_values(x: Array) -> _Tally | None:
    """Those of a sparse array, if they fit in memory."""
    if not x.is_sparse or (found := sparse_entries(expression(x))) is None:
        return None
    if x.size > MAX_SIZE:
        raise OverflowError(f"unique counts in int64, which cannot hold the size of shape {x.shape}.")
    like, batches = found
    parts, count, room = list[NDArray[Any]](), 0, _memory_limit() // (KEPT_SHARE * 8)
    for batch in batches:
        parts.append(batch.values)
        if (count := count + batch.size) > room:
            return None
    fills = min(x.size - count, 1)  # one stands for all the elements that have no entry
    ordered = np.concatenate([*parts, np.full(fills, like.fill)])
    ordered.sort()
    is_first = np.ones(len(ordered) + 1, bool)  # and the end
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:-1])
    if (ordered[-1:] != ordered[-1:]).any():  # NaNs come last, and count as one value
        is_first[1:-1] &= ordered[:-1] == ordered[:-1]
    values = ordered if is_first.all() else ordered[is_first[:-1]]

    def counts() -> NDArray[Any]:
        found = np.diff(np.flatnonzero(is_first))
        found[~differs(values, like.fill)] += x.size - count - fills
        return found

    return _Tally(values, counts)


def _of_elements(x: Array) -> _Tally | None:
    corner = x[tuple(map(slice, tile_shape(x.shape, None, range(x.ndim), SAMPLE)))] if x.size > SAMPLE else x
    seen, counts = np.unique(corner.compute(), return_counts=True)
    return _Tally(seen, lambda: counts) if corner is x else _in_a_table(x, seen) or _in_a_list(x, len(seen))


def _in_a_table(x: Array, sample: NDArray[Any]) -> _Tally | None:
    widest = min(WIDEST_TABLE, _memory_limit() // 256)
    if x.dtype.kind not in "biu" or int(sample[-1]) - int(sample[0]) >= widest:
        return None
    integers = x.astype(np.uint8) if x.dtype.kind == "b" else x
    low, high = computed([integers.min(), integers.max()])
    if (span := int(high) - int(low) + 1) > widest:
        return None
    # The difference may wrap, and is right once it is taken as unsigned.
    labels = (integers - low).astype(unsigned(integers.dtype))
    counts = label_totals(Array, expression(labels.ravel()), span, None).compute()
    found = np.flatnonzero(counts)
    inverse = looked_up(expression(np.cumsum(counts > 0) - 1), expression(labels))
    values = (found.astype(integers.dtype) + low).astype(x.dtype)
    return _Tally(values, lambda: counts[found], Array(inverse))


def _in_a_list(x: Array, sampled: int) -> _Tally | None:
    if 2 * sampled > SAMPLE:
        return None
    room = min(max(TALLY_GROWTH * sampled, LEAST_TALLY), LARGEST_TALLY)
    spread, axes = broadcast(expression(x[..., None]), (*x.shape, room)), tuple(range(x.ndim))
    with suppress(MemoryLimitError):
        values, counts = run([reduced(Distinct(each), [spread], None, axes, False) for each in (False, True)])
        if not counts[-1]:
            return _Tally(values[counts > 0], lambda: counts[counts > 0])
    return None


# Many values


def _kept(*columns: Expr) -> list[Array]:
    """They are used several times, so they are computed only once if there is ample room for them."""
    if KEPT_SHARE * sum(x.shape[0] * x.dtype.itemsize for x in columns) > _memory_limit():
        return [Array(x) for x in columns]
    return [Array(x) for x in Computation(columns, [None] * len(columns), stays_on_device=True).persist()]


def _starts_a_value(ordered: Array, equal_nan: bool) -> Array:
    before, after = ordered[:-1], ordered[1:]
    changes = (before != after) & (before == before) if equal_nan else before != after
    return concat([array_of([True]), changes])


def _counts(is_first: Array) -> Array:
    starts = arange(is_first.size + 1)[concat([is_first, array_of([True])])]
    return starts[1:] - starts[:-1]


# Slices


def distinct_along(x: ArrayLike, axis: int) -> UniqueAll:
    """The distinct slices. As in NumPy, one with a NaN equals no other."""
    array = _to_be_read(x)
    axis = checked_axis(axis, array.ndim)
    rows = array.transpose(axis, *(k for k in range(array.ndim) if k != axis)).todense()
    rows = stack([rows.real, rows.imag], -1) if rows.dtype.kind == "c" else comparable(rows)
    ranks = _ranks(rows.reshape(len(rows), math.prod(rows.shape[1:])))
    _, *found = np.unique(ranks, return_index=True, return_inverse=True, return_counts=True)
    return UniqueAll(array.take(found[0], axis), *map(array_of, found))


def _ranks(rows: Array) -> NDArray[Any]:
    """Numbers in the order of a matrix's rows. Each band of columns breaks ties that those before it left."""
    (count, columns), word = rows.shape, unsigned(rows.dtype)
    check_fits(BYTES_PER_ROW * count, f"To find which of {count:,} slices are distinct", "Raise the limit.")
    widest = max(_memory_limit() // max(BAND_COPIES * count * word.itemsize, 1), 1)
    ranks, has_nan, start = np.zeros(count, I64), np.zeros(count, bool), 0
    while start < columns and count and ranks.max() < count - 1:
        band = rows[:, start : start + min(widest if start else FIRST_BAND, widest)]
        [keys] = run([cast(masked_key(expression(band), None), word)])
        if rows.dtype.kind == "f":
            has_nan |= (keys == np.iinfo(word).max).any(1)
        ranks, start = _in_order(ranks[:, None], keys), start + band.shape[1]
    return _in_order(ranks[:, None], np.arange(count)[:, None] * has_nan[:, None]) if has_nan.any() else ranks


def _in_order(*keys: NDArray[Any]) -> NDArray[Any]:
    """The rank of each row of some matrices side by side. Their integers are not negative."""
    octets = np.concatenate(
        [np.ascontiguousarray(x, x.dtype.newbyteorder(">")).view(np.uint8) for x in keys], 1
    )
    return np.unique(octets.view(f"V{octets.shape[1]}")[:, 0], return_inverse=True)[1]
