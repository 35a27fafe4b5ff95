"""Moving many entries at the speed of memory: on every thread, and by a backend's compiled loops."""

from __future__ import annotations

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import TypeVar

import numpy as np
from dask.system import CPU_COUNT

from ndfold.backends.entry_loops import LONGEST_SORTED, SPARE
from ndfold.settings import Settings
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.loops import loops_for
from ndfold.storage.sparse.rows import Rows, index_dtype

S = TypeVar("S")
T = TypeVar("T")

SMALLEST_SHARE = 2**18  # entries; to move fewer is quicker than to wake a thread
MOST_SHARES = 64


def threads() -> int:
    return min(Settings.current().threads or CPU_COUNT, int(CPU_COUNT))


def in_turns(work: Callable[[S], T], items: Iterable[S], most: int) -> Iterator[T]:
    """What `work` gives for each item, in order. It runs on up to so many at once."""
    count, submit, rest = max(min(most, threads()), 1), _pool(os.getpid()).submit, iter(items)
    running = deque(submit(work, item) for item in itertools.islice(rest, count))
    for item in rest:
        result = running.popleft().result()
        running.append(submit(work, item))
        yield result
    yield from (future.result() for future in running)


def in_shares(work: Callable[[int, int], T], size: int, most: int = MOST_SHARES) -> list[T]:
    """What `work` gives for up to `most` spans that cover so many entries, in no order. All threads help."""
    if (count := size // SMALLEST_SHARE) <= 2:
        return [work(0, size)]  # as for a page, whose task has a thread already
    count = min(count + count % 2, most)
    spans = iter(list(itertools.pairwise(size * n // count for n in range(count + 1))))

    def some() -> list[T]:
        return [work(*span) for span in spans]

    helpers = [_pool(os.getpid()).submit(some) for _ in range(min(count, threads()) - 1)]
    # A helper that has not started is not waited for, since this may be the very thread that it needs.
    return [*some(), *(result for helper in helpers if not helper.cancel() for result in helper.result())]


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


def looked_up(table: Values, places: Values | Rows, out: Values | None = None) -> Values:
    """``table[places]``, for places within it. It goes into `out`, if that suits."""
    if out is None or (out.dtype, len(out)) != (table.dtype, len(places)):
        out = np.empty(len(places), table.dtype)
    loops, table = loops_for(len(places)), np.ascontiguousarray(table)
    if isinstance(places, Rows):
        loops.fill_runs(table[places.first : places.stop], np.ascontiguousarray(places.offsets), out)
    else:
        loops.look_up(np.ascontiguousarray(places), table, out)
    return out


def bisected(column: Values, wanted: Values, low: Values, high: Values) -> Values:
    """What `EntryLoops.bisect` finds."""
    wanted, low, high, column = map(np.ascontiguousarray, (wanted, low, high, column))
    loops_for(len(wanted)).bisect(wanted, low, high, column, found := np.empty(len(wanted), np.intp))
    return found


def true_places(mask: Values) -> Values:
    """As `numpy.flatnonzero`, which is several times slower on a mask that is 1% to 10% true."""
    if not len(mask) // 64 < (count := np.count_nonzero(mask)) <= len(mask) // 10:
        return np.flatnonzero(mask)
    return np.flatnonzero(np.append(mask, np.ones(len(mask) // 8 - count, bool)))[:count]


def _by_runs(work: Callable[[int, int], None], edges: Values) -> None:
    """Share out the runs between `edges`, which start at 0. `work` is given the numbers of some."""
    in_shares(lambda *span: work(*edges.searchsorted(np.array(span, edges.dtype))), int(edges[-1]))


def copy_runs(
    starts: Values, places: Values, edges: Values, columns: Sequence[Values], outs: Sequence[Values]
) -> None:
    """As `EntryLoops.copy_runs`, from each column to one of `outs`."""
    loops = loops_for(edges[-1])
    starts, places, edges = (np.ascontiguousarray(each, np.int64) for each in (starts, places, edges))
    pairs = [(np.ascontiguousarray(x, out.dtype), out) for x, out in zip(columns, outs, strict=True)]

    def copy(low: int, high: int) -> None:
        for pair in pairs:
            loops.copy_runs(starts[low:high], places[low:high], edges[low : high + 1], *pair)

    _by_runs(copy, edges)


def kept_in_runs(starts: Values, stops: Values, chooser: Values, *entries: Values) -> list[Values]:
    """The edges, columns and values of what `EntryLoops.copy_kept` keeps of some runs of `entries`."""
    columns, values = entries
    size, edges = int((stops - starts).sum()), np.zeros(len(starts) + 1, starts.dtype)
    copies = [
        np.empty(size + SPARE, x.dtype) for x in (columns if chooser.dtype == bool else chooser, values)
    ]
    given = [*map(np.ascontiguousarray, (starts, stops, chooser, columns, values)), edges[1:], *copies]
    loops_for(size).copy_kept(*given)
    for each in copies:
        each.resize(edges[-1], refcheck=False)  # in place, which gives the rest back
    return [edges, *copies]


def dealt(length: int, *entries: Values) -> list[Values]:
    """The offsets, columns and values of `entries` that are put in so many rows, each in their old order."""
    rows, *given = map(np.ascontiguousarray, entries)
    loops, dtype, copies = loops_for(len(rows)), index_dtype(len(rows)), list(map(np.empty_like, given))
    most = max(min(threads(), len(rows) // length), 1)  # each share has a count for every row

    def count(start: int, stop: int) -> tuple[int, Values]:
        loops.count(rows[start:stop], counts := np.zeros(length, dtype))
        return start, counts

    shares, offsets = dict(in_shares(count, len(rows), most)), np.zeros(length + 1, dtype)
    np.cumsum(reduce(np.add, shares.values()), out=offsets[1:], dtype=dtype)
    places = offsets[:-1].copy()
    for start in sorted(shares):  # its counts give way to its first place in each row
        shares[start], places = places, places + shares[start]

    def deal(start: int, stop: int) -> None:
        loops.deal(rows[start:stop], shares[start], *(each[start:stop] for each in given), *copies)

    in_shares(deal, len(rows), most)
    return [offsets, *copies]


def merged_runs(a_edges: Values, b_edges: Values, a: Values, b: Values) -> list[Values]:
    """The edges of the unions that `EntryLoops.merge_runs` finds, and then all that it has found."""
    size = len(a) + len(b)
    edges, dtype = np.zeros(len(a_edges), np.int64), index_dtype(size)
    found = [np.empty(size + 1, each) for each in (a.dtype, dtype, dtype)]
    loops_for(size).merge_runs(a_edges, b_edges, *(np.append(x, x[:1]) for x in (a, b)), edges[1:], *found)
    return [edges, *(each[: edges[-1]] for each in found)]


def sorted_in_rows(offsets: Values, keys: Values, values: Values) -> list[Values]:
    """Copies in which each row's signed `keys` ascend, with their `values`. Equal keys come in any order."""
    loops, (offsets, keys, values) = loops_for(len(keys)), map(np.ascontiguousarray, (offsets, keys, values))
    copies = [np.empty_like(keys), np.empty_like(values)]

    def sort(low: int, high: int) -> None:
        edges = offsets[low : high + 1]
        is_long, span = np.diff(edges) > LONGEST_SORTED, slice(edges[0], edges[-1])
        if is_long.any():
            starts, stops = ((ends[is_long] - edges[0]).tolist() for ends in (edges[:-1], edges[1:]))
            order = _order_in_runs(keys[span], map(slice, starts, stops))
            copies[0][span], copies[1][span] = keys[span].take(order), values[span].take(order)
        if not is_long.all():
            loops.sort_runs(edges, keys, values, *copies)

    _by_runs(sort, offsets)
    return copies


def _order_in_runs(keys: Values, runs: Iterable[slice]) -> Values:
    """The order that sorts these runs of `keys`, and leaves the rest in place."""
    order = np.arange(len(keys), dtype=np.int64)
    if keys.itemsize > 4 or len(keys) > 2**32:
        for run in runs:
            order[run] = keys[run].argsort() + run.start
        return order
    order |= keys.astype(np.int64) << 32  # a plain sort is twice as quick
    for run in runs:
        order[run].sort()
    return order & 2**32 - 1
