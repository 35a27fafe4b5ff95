"""Moving many entries at the speed of memory: on every thread, and by SciPy's compiled loops.

Those loops are called directly, since only then do they write in place. They check no index.
"""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import numpy as np
from dask.system import CPU_COUNT

from ndfold.settings import Settings
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.rows import Rows, index_dtype

T = TypeVar("T")

SMALLEST_SHARE = 2**18  # entries; to move fewer is quicker than to wake a thread


def loops() -> Any:
    from scipy.sparse import _sparsetools  # only now: it is slow to import

    return _sparsetools


def threads() -> int:
    return min(Settings.current().threads or CPU_COUNT, int(CPU_COUNT))


def in_turns(work: Callable[[int], T], pages: Sequence[int], most: int) -> Iterator[T]:
    """What `work` gives for each page, in order. It runs on up to so many at once."""
    count = max(min(most, threads()), 1)
    with ThreadPoolExecutor(count) as pool:
        running = deque(pool.submit(work, page) for page in pages[:count])
        for page in pages[count:]:
            result = running.popleft().result()
            running.append(pool.submit(work, page))
            yield result
        yield from (future.result() for future in running)


def in_shares(work: Callable[[int, int], T], size: int) -> list[T]:
    """What `work` gives for consecutive spans of so many entries, each on a thread of its own."""
    count = size // SMALLEST_SHARE
    if count <= 2 or (count := min(count, threads())) == 1:
        return [work(0, size)]  # as for a page, whose task has a thread already
    first, *others = itertools.pairwise(size * n // count for n in range(count + 1))
    futures = [_pool(os.getpid()).submit(work, *span) for span in others]
    return [work(*first), *(future.result() for future in futures)]


@cache
def _pool(_process: int) -> ThreadPoolExecutor:
    """To start a thread takes as long as a short copy. A forked process needs threads of its own."""
    return ThreadPoolExecutor(CPU_COUNT, "ndfold-sparse")


def end_to_end(parts: Sequence[Values]) -> Values:
    """As `numpy.concatenate`."""
    edges = list(itertools.accumulate(map(len, parts), initial=0))
    result = np.empty(edges[-1], np.result_type(*{part.dtype for part in parts}))

    def copy(start: int, stop: int) -> None:
        for part, (low, high) in zip(parts, itertools.pairwise(edges), strict=True):
            if (first := max(start, low)) < (last := min(stop, high)):
                result[first:last] = part[first - low : last - low]

    in_shares(copy, len(result))
    return result


def _as_bits(values: Values) -> Values:
    """SciPy's loops know no narrow floats, but they only move them."""
    return values.view(f"u{values.itemsize}") if values.itemsize <= 8 else values


def looked_up(table: Values, places: Values) -> Values:
    """``table[places]``, for places within it. NumPy would first widen them to 64 bits."""
    if table.itemsize > 8 or len(places) < len(table) or places.dtype.kind != "i":
        return table.take(places)
    bits = _as_bits(np.ascontiguousarray(table))
    found, ends = np.ones(len(places), bits.dtype), np.array([0, len(places)], places.dtype)
    loops().csr_scale_columns(1, len(table), ends, places, found, bits)
    return found.view(table.dtype)


def true_places(mask: Values) -> Values:
    """As `numpy.flatnonzero`, which is several times slower on a mask that is 1% to 10% true."""
    if not len(mask) // 64 < (count := np.count_nonzero(mask)) <= len(mask) // 10:
        return np.flatnonzero(mask)
    return np.flatnonzero(np.append(mask, np.ones(len(mask) // 8 - count, bool)))[:count]


def chosen_rows(rows: Rows, columns: Values, values: Values, which: Values, found: Rows) -> list[Values]:
    """The columns and values of the rows `which`, counted from the first, which fill those of `found`."""
    dtype = np.result_type(columns, rows.offsets, index_dtype(len(rows.offsets)))
    offsets, which, indices = (np.ascontiguousarray(each, dtype) for each in (rows.offsets, which, columns))
    results = [np.empty(found.size, each) for each in (dtype, values.dtype)]
    given, made = (indices, _as_bits(values)), (results[0], _as_bits(results[1]))
    edges = found.edges

    def copy(*span: int) -> None:
        low, high = edges.searchsorted(span)
        into = (each[edges[low] : edges[high]] for each in made)
        loops().csr_row_index(high - low, which[low:high], offsets, *given, *into)

    in_shares(copy, found.size)
    return [results[0].astype(columns.dtype, copy=False), results[1]]


def sorted_in_rows(offsets: Values, keys: Values, values: Values) -> list[Values]:
    """Copies in which each row's integer `keys` ascend, with their `values`. Equal keys come in any order."""
    keys = keys.astype(np.promote_types(keys.dtype, offsets.dtype))
    offsets, values = offsets.astype(keys.dtype, copy=False), values.copy()

    def sort(*span: int) -> None:
        low, high = offsets.searchsorted(np.array(span, offsets.dtype))
        loops().csr_sort_indices(high - low, offsets[low : high + 1], keys, _as_bits(values))

    in_shares(sort, len(keys))
    return [keys, values]
