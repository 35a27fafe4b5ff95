"""Operations on whole tiles, which no monoid expresses: products, counts and selections.

Each function takes a `BlockPosition` and its arguments' tiles, and returns the parts of its result.
The bins of a count and the ranks of a selection lie along the `across` axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.backends import sorting, tables, window_selection
from ndfold.backends.memory_space import MemorySpace
from ndfold.devices import assign, to_host
from ndfold.ir.indexing import MAX_SIZE, Axes, Box
from ndfold.ir.ops import LibraryName
from ndfold.ir.program import Instruction

Tile = NDArray[Any]

BY_BLAS = {LibraryName.MATMUL, LibraryName.CORRELATE, LibraryName.NEAREST}

_BATCH = 2**17  # elements; temporaries of this size stay in the cache
_MARKS = 2**16  # the size of the table that sieves keys for many ranges at once


class BlockPosition(NamedTuple):
    """Where a block lies in the domain, and what an operation does with its axes."""

    box: Box
    folded: Axes
    across: int | None  # None if it has length 1
    shape: tuple[int, ...]  # of the result
    into: dict[int, Tile]  # the tiles for the parts of its result, if it can fill those itself
    compiles: bool  # whether the operation may generate code

    @property
    def width(self) -> int:
        return 1 if self.across is None else len(self.box[self.across])

    @property
    def start(self) -> int:
        """Where the block starts along its one folded axis."""
        return sum(self.box[axis].start for axis in self.folded)

    def spanning(self, x: Tile) -> Tile:
        """`x`, broadcast along the whole of the folded axes, even if it is a constant."""
        shape = tuple([len(self.box[k]) if k in self.folded else n for k, n in enumerate(x.shape)])
        return x if shape == x.shape else np.broadcast_to(x, shape)

    def rows(self, x: Tile) -> Tile:
        """`x` with the folded axes flattened into a new last axis, and themselves left with length 1."""
        x, folded = self.spanning(x), sorted(self.folded)
        kept = [1 if k in folded else n for k, n in enumerate(x.shape)]
        moved = x.transpose([*(k for k in range(x.ndim) if k not in folded), *folded])
        return moved.reshape(*kept, math.prod(x.shape[k] for k in folded))

    def ranked(self, x: Tile) -> Tile:
        """`x` with `across` moved to a new last axis, and itself left with length 1."""
        return x[..., None] if self.across is None else x[..., None].swapaxes(self.across, -1)

    def unranked(self, x: Tile) -> Tile:
        return (x if self.across is None else x.swapaxes(self.across, -1))[..., 0]


def run(
    instructions: Sequence[Instruction],
    args: Sequence[Any],
    outs: Sequence[Tile],
    box: Box,
    memory_space: MemorySpace,
    compiles: bool,
) -> None:
    attr = instructions[0].attr
    into = {} if memory_space.on_device else {i.attr.part: x for i, x in zip(instructions, outs, strict=True)}
    block = BlockPosition(box, attr.folded, next(iter(attr.across), None), outs[0].shape, into, compiles)
    # Only matrix products run on a device.
    tiles = [memory_space.xp.asarray(x) if attr.name is LibraryName.MATMUL else to_host(x) for x in args]
    parts = OPERATIONS[attr.name].function(
        block, *(x if x.ndim else x.reshape((1,) * len(box)) for x in tiles)
    )
    for instruction, out in zip(instructions, outs, strict=True):
        if (part := parts[instruction.attr.part]) is not out:
            assign(out, part)


def working_bytes(name: LibraryName, first: int, itemsizes: Sequence[int], result: int, width: int) -> int:
    """What an operation allocates, given the elements of its first argument, its result and `across`."""
    operation = OPERATIONS[name]
    per_element = operation.copies * itemsizes[0] + operation.bytes_per_element
    if name is LibraryName.HISTOGRAM:
        per_element += sum(itemsizes[4:])  # a copy of the weights
    batches = 40 * min(first, _BATCH) if name in (LibraryName.HISTOGRAM, LibraryName.TALLY) else 0
    if name is LibraryName.SELECT_IN_WINDOWS:
        batches = window_selection.working_bytes(first, width) + 2 * itemsizes[0] * result
    if name in (LibraryName.SORT, LibraryName.SORT_PAIRS):
        batches = (2 * itemsizes[0] + sum(itemsizes[2:]) + 2) * result
    if name is LibraryName.IS_MEMBER:
        batches = tables.WIDEST_MARKS
    return per_element * first + operation.bytes_per_result * result + batches


def _matmul(block: BlockPosition, a: Tile, b: Tile) -> list[Tile]:
    """Σ a b, by BLAS."""
    a, b, inner = block.spanning(a), block.spanning(b), sorted(block.folded)
    # NumPy takes a quicker routine, which rounds differently, for an array times its own transpose. Whether
    # two tiles share memory depends on how they were read, so the choice is made by their values.
    if isinstance(a, np.ndarray) and _have_equal_bits(a, b):
        b = a.reshape(b.shape)
    kept = [k for k in range(a.ndim) if k not in inner]
    batch = [k for k in kept if a.shape[k] == b.shape[k]]
    rows, columns = ([k for k in kept if k not in batch and x.shape[k] != 1] for x in (a, b))

    def stacked(x: Tile, first: list[int], second: list[int], absent: list[int]) -> Tile:
        lengths = [math.prod(x.shape[k] for k in axes) for axes in (batch, first, second)]
        return x.transpose([*batch, *first, *second, *absent]).reshape(lengths)

    left, right = stacked(a, rows, inner, columns), stacked(b, inner, columns, rows)
    order = [*batch, *rows, *columns, *inner]
    if 0 in block.into and block.into[0].transpose(order).flags.c_contiguous:
        np.matmul(left, right, out=stacked(block.into[0], rows, columns, inner))
        return [block.into[0]]
    product = left @ right
    return [product.reshape([block.shape[k] for k in order]).transpose(np.argsort(order).tolist())]


def _have_equal_bits(a: Tile, b: Tile) -> bool:
    if a.size != b.size or a.dtype != b.dtype or not (a.flags.c_contiguous and b.flags.c_contiguous):
        return False
    if a.ctypes.data == b.ctypes.data:
        return True
    first, second = (x.reshape(-1).view(f"u{min(x.itemsize, 8)}") for x in (a, b))
    return np.array_equal(first[:64], second[:64]) and np.array_equal(first, second)


def _correlate(block: BlockPosition, taps: Tile, runs: Tile, starts: Tile, stops: Tile) -> list[Tile]:
    """The sum of the taps times the values from each place on, in runs that lie along `across`.

    A run has values only from its start to its stop. Where the taps would pass its end, the sum is 0.
    """
    taps, rows = block.spanning(taps).ravel().conj(), block.ranked(np.broadcast_to(runs, block.shape))
    found, reach = np.zeros(rows.shape, rows.dtype), len(taps) - 1
    for at in np.ndindex(rows.shape[:-1]):
        start, stop = (np.broadcast_to(end, rows.shape[:-1])[at] for end in (starts, stops))
        if stop - start == block.width:
            sums = np.correlate(rows[at], taps)
        else:
            sums = np.correlate(rows[at][start:stop], taps, "full")[reach - start : block.width - start]
        found[at][: len(sums)] = sums
    return [block.unranked(found)]


def _take(block: BlockPosition, x: Tile, index: Tile) -> list[Tile]:
    """The values at `index` along the folded axis, and whether they are in this block."""
    rows, local = block.rows(x), index[..., None] - block.start
    found = (local >= 0) & (local < rows.shape[-1])
    if rows.flags.c_contiguous:  # or a flat take would first copy them
        values = sorting.take_in_rows(rows, local, mode="clip")
    else:
        values = np.take_along_axis(rows, np.where(found, local, 0), -1)
    return [values[..., 0], found[..., 0]]


def _select(block: BlockPosition, keys: Tile, *ranks: Tile) -> list[Tile]:
    """The key that has each rank."""
    moved = block.rows(keys)
    assign(rows := np.empty(moved.shape, moved.dtype), moved)
    sorting.place(rows, np.unique(np.concatenate([rank.ravel() for rank in ranks])).tolist())
    return [np.take_along_axis(rows, rank[..., None], -1)[..., 0] for rank in ranks]


def _select_in_windows(
    block: BlockPosition, keys: Tile, twice: Tile, before: Tile, after: Tile
) -> list[Tile]:
    """The keys just below and above half of `twice`, a rank within each element's window along `across`.

    They are 0 where a window would pass an end.
    """
    found = [block.into[n] if n in block.into else np.empty(block.shape, keys.dtype) for n in range(2)]
    keys = block.ranked(keys)
    keys = np.broadcast_to(keys, (*keys.shape[:-1], block.width))
    own = slice(before.item(), block.width - after.item())
    for x in map(block.ranked, found):
        x[..., : own.start] = x[..., own.stop :] = 0
    twice, *out = (block.ranked(x)[..., own] for x in (np.broadcast_to(twice, block.shape), *found))
    window_selection.select_in_windows(keys, twice, out, block.compiles)
    return found


def _sort(block: BlockPosition, values: Tile) -> list[Tile]:
    """The values in order along `across`."""
    out = block.into[0] if block.into else np.empty(block.shape, values.dtype)
    rows = block.ranked(out)
    rows = rows if rows.flags.c_contiguous else np.empty(rows.shape, rows.dtype)
    assign(block.unranked(rows), values)
    sorting.sort_in_place(rows)
    return [out if np.may_share_memory(rows, out) else block.unranked(rows)]


def _sort_pairs(block: BlockPosition, keys: Tile, *carried: Tile) -> list[Tile]:
    """The keys in order along `across`, and the values that go with them."""
    rows = np.empty(block.ranked(np.broadcast_to(0, block.shape)).shape, keys.dtype)
    assign(block.unranked(rows), keys)
    keys, order = sorting.sorted_with_order(rows)
    spread = (np.broadcast_to(x, (*x.shape[:-1], block.width)) for x in map(block.ranked, carried))
    return [block.unranked(x) for x in (keys, *(sorting.take_in_rows(x, order) for x in spread))]


def _tally(block: BlockPosition, keys: Tile, base: Tile) -> list[Tile]:
    """How many keys equal ``base + bin``, for each bin. `base` is a multiple of the bins' number."""
    keys, width = block.spanning(keys), block.width
    counts = np.zeros((*block.ranked(np.broadcast_to(0, block.shape)).shape[:-1], width), np.int64)
    slices = [1 if k in block.folded else n for k, n in enumerate(keys.shape)]
    if math.prod(slices) == 1:
        bases, which = np.unique(base, return_inverse=True)
        counts[...] = _tally_one(keys.ravel(), bases, width)[which.reshape(base.shape)]
        return [block.unranked(counts)]
    offsets, last = np.arange(math.prod(slices)).reshape(slices) * width, None
    own = [k for k, n in enumerate(slices) if n == 1 and base.shape[k] > 1]
    for position in np.ndindex(*(base.shape[k] for k in own)):
        chosen = {k: slice(i, i + 1) for k, i in zip(own, position, strict=True)}
        at = tuple(chosen.get(k, slice(None)) for k in range(base.ndim))
        if last is None or not np.array_equal(base[at], base[last]):
            bins = keys - base[at]
            inside = bins < width
            flat = np.broadcast_to(offsets, bins.shape)[inside]
            np.add(flat, bins[inside], out=flat, dtype=flat.dtype, casting="unsafe")
            tallied = np.bincount(flat, minlength=offsets.size * width).reshape(*slices, width)
        counts[at], last = tallied, at
    return [block.unranked(counts)]


def _tally_one(keys: Tile, bases: Tile, width: int) -> Tile:
    """For the keys of one slice, a row of counts for each of the distinct, ascending `bases`."""
    shift = width.bit_length() - 1
    counts = np.zeros(len(bases) * width, np.int64)
    if len(bases) > 2:
        marks = np.zeros(_MARKS, bool)
        marks[(bases >> shift).astype(np.uint16)] = True
    for start in range(0, len(keys), _BATCH):
        some = keys[start : start + _BATCH]
        if len(bases) > 2:
            some = some[marks.take((some >> shift).astype(np.uint16))]
            row = np.searchsorted(bases, some, "right") - 1
            bins = some - bases[row]
            np.add.at(counts, (row * width + bins.astype(np.int64))[bins < width], 1)
            continue
        for n, base in enumerate(bases):
            bins = some - base if base else some
            inside = bins < width
            np.add.at(counts[n * width :], bins if inside.all() else bins[inside], 1)
    return counts.reshape(-1, width)


def _locate(block: BlockPosition, counts: Tile, rank: Tile) -> list[Tile]:
    """The bin that holds each rank, and the rank within that bin."""
    below = np.cumsum(block.ranked(counts), -1)
    passed = below <= rank[..., None]
    return [passed.sum(-1), rank - np.max(np.broadcast_to(below, passed.shape), -1, where=passed, initial=0)]


def _histogram(
    block: BlockPosition, x: Tile, left: Tile, last: Tile, counted: Tile, *weights: Tile
) -> list[Tile]:
    """The count or the weight of the values from each edge up to the next. The last bin is closed."""
    x, edges = block.spanning(x), np.append(np.broadcast_to(left.ravel(), block.width), last)
    chosen = ... if counted.all() else np.broadcast_to(counted, x.shape)
    values = x[chosen].ravel()
    if not weights:
        return [np.histogram(values, edges)[0].reshape(block.shape)]
    totals = np.zeros(len(edges) + 1, weights[0].dtype)
    given = np.broadcast_to(weights[0], x.shape)[chosen].ravel()
    for some in (slice(start, start + _BATCH) for start in range(0, len(values), _BATCH)):
        bins = np.searchsorted(edges, values[some], "right") - (values[some] == edges[-1])
        np.add.at(totals, bins, given[some])
    return [totals[1:-1].reshape(block.shape)]


def _top(block: BlockPosition, keys: Tile) -> list[Tile]:
    """The largest keys in order and their positions, the first of equals first. The rest is padding."""
    rows = np.ascontiguousarray(block.rows(keys))
    n, k = rows.shape[-1], min(block.width, rows.shape[-1])
    least = np.partition(rows, n - k)[..., n - k, None].copy()
    chosen = rows >= least
    if np.count_nonzero(chosen) > least.size * k:
        tied = rows == least
        room = k - np.count_nonzero(rows > least, -1, keepdims=True)
        chosen ^= tied & (np.cumsum(tied, -1, np.int32) > room)
    found = np.flatnonzero(chosen).reshape(*rows.shape[:-1], k)
    best = _in_order([rows.take(found), found % n + block.start], k)
    if k < block.width:
        padding = [(0, 0)] * (rows.ndim - 1) + [(0, block.width - k)]
        best = [np.pad(x, padding, constant_values=c) for x, c in zip(best, (0, MAX_SIZE), strict=True)]
    return [block.unranked(x) for x in best]


def _merge_top(block: BlockPosition, *states: Tile) -> list[Tile]:
    """The best of two results of `_top`."""
    both = [np.concatenate([block.ranked(x) for x in states[part::2]], -1) for part in (0, 1)]
    return [block.unranked(x) for x in _in_order(both, block.width)]


def _in_order(entries: Sequence[Tile], k: int) -> list[Tile]:
    """The best k keys and their positions. Where both fit in one word, that is sorted, by SIMD."""
    (keys, found), last = entries, 2**32 - 1
    if keys.itemsize == 4 and found.max(where=found != MAX_SIZE, initial=0) < last:
        words = np.left_shift(~keys, 32, dtype=np.uint64)
        words |= found.astype(np.uint32)  # padding has every bit set
        words.sort()
        found = (words[..., :k] & last).view(np.int64)
        return [~(words[..., :k] >> 32).astype(keys.dtype), np.where(found == last, MAX_SIZE, found)]
    found, order = sorting.sorted_with_order(found)  # two sorts by SIMD beat `numpy.lexsort`
    worst, order = sorting.sorted_with_order(~sorting.take_in_rows(keys, order))
    return [~worst[..., :k], sorting.take_in_rows(found, order[..., :k])]


def _distinct(block: BlockPosition, x: Tile) -> list[Tile]:
    """The least distinct values of one slice, and their counts. The rest is zeros. All NaNs are one value."""
    return _filled_up(block, *np.unique(block.spanning(x), return_counts=True))


def _merge_distinct(block: BlockPosition, *states: Tile) -> list[Tile]:
    """Of two results of `_distinct`."""
    values, counts = (np.concatenate(states[part::2], None) for part in (0, 1))
    values, which = np.unique(values[counts > 0], return_inverse=True)
    np.add.at(totals := np.zeros(len(values), counts.dtype), which, counts[counts > 0])
    return _filled_up(block, values, totals)


def _filled_up(block: BlockPosition, *vectors: Tile) -> list[Tile]:
    padding = 0, max(block.width - len(vectors[0]), 0)
    return [np.pad(x[: block.width], padding).reshape(block.shape) for x in vectors]


def _in_table(function: Callable[..., Tile], block: BlockPosition, table: Tile, *more: Tile) -> list[Tile]:
    """A function of `tables.py`, whose table lies along the folded axis."""
    return [function(block.spanning(table).ravel(), *more)]


class _Operation(NamedTuple):
    """A function, and the most that it allocates."""

    function: Callable[..., list[Tile]]
    copies: int  # of its first argument
    bytes_per_element: int  # of its first argument, beside those copies
    bytes_per_result: int


OPERATIONS = {
    LibraryName.MATMUL: _Operation(_matmul, 1, 0, 24),
    LibraryName.CORRELATE: _Operation(_correlate, 3, 0, 64),
    LibraryName.TAKE: _Operation(_take, 0, 0, 40),
    LibraryName.SELECT: _Operation(_select, 2, 0, 32),
    LibraryName.SELECT_IN_WINDOWS: _Operation(_select_in_windows, 0, 0, 0),
    LibraryName.SORT: _Operation(_sort, 0, 0, 0),
    LibraryName.SORT_PAIRS: _Operation(_sort_pairs, 0, 0, sorting.ORDER_BYTES + 8),
    LibraryName.TALLY: _Operation(_tally, 2, 10, 24),
    LibraryName.LOCATE: _Operation(_locate, 1, 2, 32),
    LibraryName.HISTOGRAM: _Operation(_histogram, 1, 0, 48),
    LibraryName.TOP: _Operation(_top, 2, 8, 64),
    LibraryName.MERGE_TOP: _Operation(_merge_top, 0, 0, 96),
    LibraryName.DISTINCT: _Operation(_distinct, 2, 26, 24),
    LibraryName.MERGE_DISTINCT: _Operation(_merge_distinct, 8, 100, 24),
    LibraryName.COUNT_BEFORE: _Operation(partial(_in_table, tables.count_before), 0, 0, 24),
    LibraryName.IS_MEMBER: _Operation(partial(_in_table, tables.is_member), 0, 0, 18),
    LibraryName.INTERPOLATE: _Operation(partial(_in_table, tables.interpolate), 3, 0, 16),
}
