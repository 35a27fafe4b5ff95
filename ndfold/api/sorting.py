"""Sorting, searching and distinct values: NumPy's algorithms on dask.array's chunks."""

from __future__ import annotations

import itertools
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from dask.delayed import delayed
from numpy.typing import NDArray

from ndfold.api.delegating import array_of, chunk_bytes, chunked, flattened, memory_limit, slabs, taken_back
from ndfold.array import Array, ArrayLike, method
from ndfold.errors import ImplicitComputeError, MemoryLimitError
from ndfold.expr.dtypes import F32, I64, NARROW
from ndfold.expr.indexing import checked_axis
from ndfold.runtime.foreign import dask_array
from ndfold.settings import Settings
from ndfold.sizes import size_text

MERGED_AT_ONCE = 4


def _comparable(x: ArrayLike) -> Array:
    """NumPy does not know where NaN goes among the narrow floats that it lacks."""
    array = array_of(x)
    return array.astype(F32) if array.dtype in NARROW else array


def sort(x: ArrayLike, /, *, axis: int = -1, descending: bool = False, stable: bool = True) -> Array:
    """The values in order along an axis, with NaN as the largest. Each slice must fit in memory.

    Examples
    --------
    >>> nf.sort([[3, 1], [2, 4]], axis=0, descending=True).compute()
    array([[3, 4],
           [2, 1]])
    """
    array = array_of(x)
    return _ordered("sort", array, axis, descending, stable).astype(array.dtype)


@method
def argsort(x: ArrayLike, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The positions that sort along an axis. If `stable`, equal values keep their order.

    Examples
    --------
    >>> nf.argsort([5, 7, 5], descending=True).compute()
    array([1, 0, 2])
    """
    return _ordered("argsort", x, axis, descending, stable)


def _ordered(name: str, x: ArrayLike, axis: int, descending: bool, stable: bool) -> Array:
    array = _comparable(x)
    axis, dtype = checked_axis(axis, array.ndim), array.dtype if name == "sort" else I64
    given = slabs(name, array, [axis], dtype.itemsize / array.dtype.itemsize)
    each = partial(_order, positions=name == "argsort", axis=axis, descending=descending, stable=stable)
    result = given.map_blocks(each, meta=np.empty((0,) * array.ndim, dtype), token=name)
    return taken_back(name, result, [array], chunk_bytes(given, result))


def _order(values: NDArray[Any], positions: bool, axis: int, descending: bool, stable: bool) -> NDArray[Any]:
    # Reversing both before and after keeps equal values in their order.
    values = np.flip(values, axis) if descending else values
    if positions:
        found = np.argsort(values, axis, stable=stable)
        return np.flip(values.shape[axis] - 1 - found, axis) if descending else found
    # A stable sort is far slower, and only zeros of both signs can show the difference.
    mixed = values.dtype.kind == "c" or (values.dtype.kind == "f" and np.signbit(values[values == 0]).any())
    found = np.sort(values, axis, stable=bool(stable and mixed))
    return np.flip(found, axis) if descending else found


@method
def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, side: Literal["left", "right"] = "left", sorter: ArrayLike = None
) -> Array:
    """Where each value of `x2` belongs in the sorted vector `x1`.

    `sorter` gives the positions that sort `x1`, which must then fit in memory.

    Examples
    --------
    >>> nf.searchsorted([1, 3, 3, 8], [3, 9], side="right").compute()
    array([3, 4])
    """
    sequence, values = _comparable(x1), _comparable(x2)
    if sequence.ndim != 1:
        raise ValueError(f"searchsorted looks in a vector, not in shape {sequence.shape}.")
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', not {side!r}.")
    if not sequence.size or not values.size:
        return array_of(np.broadcast_to(np.int64(0), values.shape))
    if sorter is None:
        ordered = chunked(sequence)
    else:
        order = array_of(sorter, "sorter")
        if order.shape != sequence.shape or order.dtype.kind not in "iu":
            raise ValueError(f"sorter must be {sequence.size} integers, not {order!r}.")
        wholes = (slabs("searchsorted", each, [0]) for each in (sequence, order.astype(I64)))
        ordered = dask_array().map_blocks(np.take, *wholes, meta=np.empty(0, sequence.dtype))
    found = dask_array().searchsorted(ordered, chunked(values)[None], side)[0]
    return taken_back("searchsorted", found.astype(I64), [sequence, values])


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
    """The distinct values in order, where each first is, which one each element is, and their counts.

    It reads `x` when called, since that decides the shape, and the distinct values must fit in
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
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: ArrayLike, /) -> UniqueInverse:
    """The distinct values, and which of them each element is. See `unique_all`.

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
    return unique_all(x).values


class _Seen(NamedTuple):
    values: NDArray[Any]
    first: NDArray[Any]
    counts: NDArray[Any]


def distinct(x: ArrayLike, equal_nan: bool) -> UniqueAll:
    """dask.array's own `unique` takes time in proportion to elements times distinct values."""
    original = array_of(x)
    if Settings.current().prevent_unpack:
        raise ImplicitComputeError(
            f"unique would compute {original!r} to find its result's shape, which prevent_unpack forbids."
        )
    if not original.size:
        none = array_of(np.empty(0, I64))
        return UniqueAll(
            none.astype(original.dtype), none, array_of(np.empty(original.shape, I64)), none.copy()
        )
    array = _comparable(original)
    flat = flattened(array)
    starts = [0, *itertools.accumulate(flat.chunks[0])]
    chunks = zip(flat.to_delayed(), starts, strict=False)
    parts = [delayed(_seen)(chunk, start, equal_nan) for chunk, start in chunks]
    merged = delayed(partial(_merged, equal_nan=equal_nan, limit=memory_limit()), name="unique")
    while len(parts) > 1:
        parts = [merged(*parts[i : i + MERGED_AT_ONCE]) for i in range(0, len(parts), MERGED_AT_ONCE)]
    seen = parts[0].compute()
    known = delayed(seen, traverse=False)
    inverse = flat.map_blocks(_inverse, known, starts, equal_nan, meta=np.empty(0, I64))
    return UniqueAll(
        array_of(seen.values).astype(original.dtype),
        array_of(seen.first),
        taken_back("unique", inverse.reshape(array.shape) if array.ndim else inverse[0], [array]),
        array_of(seen.counts),
    )


def _seen(chunk: NDArray[Any], start: int, equal_nan: bool) -> _Seen:
    values, first, counts = np.unique(chunk, return_index=True, return_counts=True, equal_nan=equal_nan)
    return _Seen(values, first + start, counts)


def _merged(*parts: _Seen, equal_nan: bool, limit: int) -> _Seen:
    # Joining, sorting and picking each make a copy.
    if (needed := 4 * sum(each.nbytes for part in parts for each in part)) > limit:
        raise MemoryLimitError(
            f"unique needs at least {size_text(needed)} for the distinct values, and memory_limit is "
            f"{size_text(limit)}. Raise the limit, or round the values first."
        )
    joined = _Seen(*map(np.concatenate, zip(*parts, strict=True)))
    values, first, which = np.unique(joined.values, True, True, equal_nan=equal_nan)
    counts = np.zeros(len(values), I64)
    np.add.at(counts, which, joined.counts)
    return _Seen(values, joined.first[first], counts)


def _inverse(
    chunk: NDArray[Any], seen: _Seen, starts: list[int], equal_nan: bool, block_id: Any = None
) -> NDArray[Any]:
    found = np.searchsorted(seen.values, chunk)
    if equal_nan:
        found[chunk != chunk] = len(seen.values) - 1
    else:  # each NaN is the first of its kind
        places = seen.first - starts[block_id[0]]
        here = np.flatnonzero((seen.values != seen.values) & (places >= 0) & (places < len(chunk)))
        found[places[here]] = here
    return found
