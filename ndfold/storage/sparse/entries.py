"""Stored values with their coordinates, and the operations on them that need no arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ndfold.ir.dtypes import BOOL, C128, F64, I32, I64, DType, is_exact
from ndfold.ir.indexing import MAX_SIZE, IndexMap, Shape, dense_strides
from ndfold.ordering import stable_order
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.copying import (
    bisected,
    copy_runs,
    dealt,
    end_to_end,
    in_shares,
    kept_in_runs,
    sorted_in_rows,
    true_places,
)
from ndfold.storage.sparse.rows import ROWS_PER_ENTRY, Rows, are_in_order, index_dtype as index_dtype, joined

Coordinates = tuple[Any, ...]  # an array for each axis. Where they are in order, the first may be `Rows`
Key = tuple[int, ...]  # one position; a shorter one stands for the first that begins so

_SHORTEST_RUN = 4  # entries, on average. Shorter rows are as quick to move an entry at a time
_SAMPLE = 2**12  # so many entries show most disorder


class Entries(NamedTuple):
    coords: Coordinates
    values: Values

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in (*self.coords, self.values))

    def select(self, which: Any) -> Entries:
        return Entries(tuple(column[which] for column in self.coords), self.values[which])

    def with_coordinates(self, axis: int, column: Any) -> Entries:
        return Entries((*self.coords[:axis], column, *self.coords[axis + 1 :]), self.values)

    @property
    def is_compressed(self) -> bool:
        """Whether they are those of a CSR matrix."""
        return len(self.coords) == 2 and isinstance(self.coords[0], Rows)

    def where(self, mask: Values) -> Entries:
        if self.is_compressed:
            return self.chosen(mask)
        hits = true_places(mask)
        coords = (c.among(hits) if isinstance(c, Rows) else c.take(hits) for c in self.coords)
        return Entries(tuple(coords), self.values.take(hits))

    def chosen(self, chooser: Values, which: Any = slice(None), first: int | None = None) -> Entries:
        """What `kept_in_runs` keeps of the compressed rows `which`. They are numbered again from `first`."""
        (rows, columns), values = self
        starts, stops = rows.offsets[:-1][which], rows.offsets[1:][which]
        offsets, columns, values = kept_in_runs(starts, stops, chooser, columns, values)
        return Entries((Rows(rows.first if first is None else first, offsets, rows.dtype), columns), values)


def nothing(shape: Shape, dtype: DType) -> Entries:
    return Entries(tuple(np.empty(0, index_dtype(n)) for n in shape), np.empty(0, dtype))


def concatenated(parts: Sequence[Entries]) -> Entries:
    if len(parts) == 1:
        return parts[0]
    parts = [part for part in parts if part.size] or parts
    firsts, *others = zip(*((*part.coords, part.values) for part in parts), strict=True)
    rows = joined(firsts)
    *coords, values = end_to_end(firsts) if rows is None else rows, *map(end_to_end, others)
    return Entries(tuple(coords), values)


def rows_of(entries: Entries, starts: Values, counts: Values, first: int, dtype: DType) -> Entries:
    """Runs of entries whose first coordinate is compressed, as the rows from `first`."""
    edges = np.zeros(len(counts) + 1, I64)
    np.cumsum(counts, out=edges[1:])
    columns = *entries.coords[1:], entries.values
    *others, values = outs = [np.empty(edges[-1], column.dtype) for column in columns]
    copy_runs(starts, edges, edges, columns, outs)
    return Entries((Rows(first, edges, dtype), *others), values)


def interleaved(parts: Sequence[Entries], length: int) -> Entries:
    """The parts together. Compressed ones are put row by row, if their rows are long enough to repay that."""
    parts = [part for part in parts if part.size] or parts
    rows, size = [part.coords[0] for part in parts], sum(part.size for part in parts)
    if not all(part.is_compressed for part in parts) or are_in_order(rows):
        return concatenated(parts)
    if _SHORTEST_RUN * max(length, sum(len(each.offsets) for each in rows)) > size:
        return concatenated(parts)
    offsets = np.zeros(length + 1, I64)
    for each in rows:
        offsets[each.first + 1 : each.stop + 1] += each.counts
    places = np.cumsum(offsets, out=offsets).copy()  # of each row's next entry
    moved = [(part.coords[1], part.values) for part in parts]
    outs = [np.empty(size, np.result_type(*{x.dtype for x in same})) for same in zip(*moved, strict=True)]
    for each, columns in zip(rows, moved, strict=True):
        copy_runs(each.offsets, own := places[each.first : each.stop], each.offsets, columns, outs)
        own += each.counts
    return Entries((Rows(0, offsets, index_dtype(length)), outs[0]), outs[1])


def search(coords: Coordinates, key: Key, after: bool = False) -> int:
    """In sorted `coords`, where `key` would go: before those equal to it, or `after` them."""
    low, high = 0, len(coords[0])
    for column, value in zip(coords, key, strict=False):
        # A Python integer would have NumPy convert the whole column to int64.
        part, wanted = column[low:high], column.dtype.type(value)
        high = low + int(part.searchsorted(wanted, "right"))
        low += int(part.searchsorted(wanted, "left"))
    return high if after else low


def located(entries: Entries, points: Coordinates) -> tuple[Values, Values]:
    """Which of the points are among sorted entries, and where. All of them are searched for at once."""
    first, *others = entries.coords
    low, high = first.searchsorted(points[0]), first.searchsorted(points[0], "right")
    for axis, (column, wanted) in enumerate(zip(others, points[1:], strict=True), 1):
        low = bisected(column, wanted, low, high)
        if axis < len(others):
            high = bisected(column, wanted + 1, low, high)
    which = np.flatnonzero(low < high)
    if others:
        which = which[others[-1].take(low.take(which)) == points[-1].take(which)]
    return which, low.take(which)


def starts(coords: Coordinates, size: int) -> Values:
    """Where each run of equal coordinates begins, and then `size`."""
    if len(coords) == 1 and isinstance(rows := coords[0], Rows):
        return rows.edges
    words = np.zeros(size // 8 + 1, I64)
    begins = words.view(BOOL)
    for column in coords:
        if isinstance(column, Rows):
            begins[column.offsets] = True
        else:
            begins[1:size] |= column[1:] != column[:-1]
    begins[[0, size]] = True
    # NumPy searches a mask that is mostly false at half the speed, so leave out the empty words.
    marked = np.flatnonzero(words != 0)
    found = np.flatnonzero(words[marked].view(BOOL))
    places: Values = marked[found >> 3] << 3
    found &= 7
    places |= found
    return places


def lines(ascending: Values | Rows) -> tuple[slice | Values, Values]:
    """The rows that these coordinates span, and the edges of each. Only a slice has empty ones."""
    if isinstance(ascending, Rows):
        return slice(ascending.first, ascending.stop), ascending.offsets
    edges = starts((ascending,), len(ascending))
    return ascending[edges[:-1]], edges


def keys_at(coords: Coordinates, firsts: Values) -> Coordinates:
    """The coordinates of each run, given where all of them begin."""
    if len(coords) == 1 and isinstance(rows := coords[0], Rows):
        return ((rows.filled + rows.first).astype(rows.dtype),)
    return tuple(column[firsts] for column in coords)


def as_index(ascending: Values) -> Values | slice:
    """A slice if the positions are neighbours, since NumPy then copies nothing."""
    count = len(ascending)
    is_run = count and int(ascending[-1]) - int(ascending[0]) == count - 1
    return slice(int(ascending[0]), int(ascending[0]) + count) if is_run else ascending


def is_canonical(coords: Coordinates) -> bool:
    """Whether coordinates ascend, with none repeated."""
    *slower, last = *coords[:-1], np.asarray(coords[-1])
    if len(last) > _SAMPLE and not is_canonical(tuple(c[:_SAMPLE] for c in coords)):
        return False
    if len(slower) == 1 and isinstance(rows := slower[0], Rows):
        descends = last[1:] <= last[:-1]
        descends[rows.offsets[1:-1] - 1] = False
        return not descends.any()
    ascends = np.ones(len(last) + 1, BOOL)
    inner = np.greater(last[1:], last[:-1], out=ascends[1:-1])
    for column in reversed(slower):
        if isinstance(column, Rows):
            ascends[column.offsets] = True
        else:
            inner[...] = (column[1:] > column[:-1]) | ((column[1:] == column[:-1]) & inner)
    return bool(ascends.all())


def flat(coords: Coordinates, shape: Shape, size: int) -> Values:
    """Positions in C order, in a shape of fewer than 2**63 elements."""
    positions = np.zeros(size, I64)
    for column, stride in zip(coords, dense_strides(shape), strict=True):
        positions += np.multiply(column, stride, dtype=I64)
    return positions


def unflat(positions: Values, shape: Shape) -> list[Values]:
    """As `numpy.unravel_index`, which is several times slower than NumPy's division by one number."""
    coords = []
    for n in shape[:0:-1]:
        quotients = positions // n
        coords.append((positions - quotients * n).astype(index_dtype(n)))
        positions = quotients
    return [positions.astype(index_dtype(shape[0])), *reversed(coords)]


def ordering(coords: Coordinates, shape: Shape) -> Values:
    """The stable order that sorts `coords`."""
    if math.prod(shape) > MAX_SIZE:
        return np.lexsort(coords[::-1])
    return stable_order(flat(coords, shape, len(coords[0])))


def canonical(entries: Entries, shape: Shape, keep_last: bool = False) -> Entries:
    """The entries sorted, with the values at one position summed or, with `keep_last`, the last kept."""
    if is_canonical(entries.coords):
        return entries
    if len(shape) == 2 and not entries.is_compressed and shape[0] <= ROWS_PER_ENTRY * entries.size:
        offsets, columns, values = dealt(shape[0], *entries.coords, entries.values)
        entries = Entries((Rows(0, offsets, index_dtype(shape[0])), columns), values)
        if is_canonical(entries.coords):  # as in a transpose
            return entries
    if entries.is_compressed:
        rows, columns = entries.coords
        columns, values = sorted_in_rows(rows.offsets, columns, entries.values)
        if is_canonical((rows, columns)):  # or else the order of the repeated ones matters
            return Entries((rows, columns), values)
    entries = entries.select(ordering(entries.coords, shape))
    edges = starts(entries.coords, entries.size)
    if len(edges) - 1 == entries.size:
        return entries
    last = entries.select(edges[1:] - 1)
    return last if keep_last else last._replace(values=_summed(entries.values, edges[:-1]))


def _summed(values: Values, firsts: Values) -> Values:
    dtype = values.dtype
    with np.errstate(all="ignore"):
        wide = np.add.reduceat(values.astype(C128 if dtype.kind == "c" else F64), firsts)
        if not is_exact(dtype) or dtype == BOOL:
            return wide.astype(dtype)
        wrapped: Values = np.add.reduceat(values, firsts, dtype=dtype)
    if (abs(wide - wrapped) > 2.0 ** (8 * dtype.itemsize - 1)).any():
        raise OverflowError(f"The values given for one position have a sum that does not fit {dtype}.")
    return wrapped


def keeps_order(index_map: IndexMap) -> bool:
    moving = [axis_map for axis_map in index_map if axis_map.axis is not None]
    return [p.axis for p in moving] == sorted(p.axis or 0 for p in moving) and all(
        p.source.step > 0 or len(p.source) < 2 for p in moving
    )


def seen_through(entries: Entries, index_map: IndexMap, shape: Shape) -> Entries:
    """The entries that a space of this `shape` sees, at its own coordinates, in order if it `keeps_order`."""
    if index_map and isinstance(rows := entries.coords[0], Rows) and (source := index_map[0].source):
        low, high = sorted((source[0], source[-1]))
        entries = entries.select(slice(int(rows.searchsorted(low)), int(rows.searchsorted(high, "right"))))
    if index_map and isinstance(rows := entries.coords[0], Rows) and index_map[0].source.step != 1:
        entries = _every_few_rows(entries, source := index_map[0].source)
        index_map = (index_map[0]._replace(source=range(len(source))), *index_map[1:])
    conditions = []
    for column, (_, source, _) in zip(entries.coords, index_map, strict=True):
        if not source:
            return nothing(shape, entries.values.dtype)
        low, high = sorted((source[0], source[-1]))
        if column.size and (column.min() < low or column.max() > high):
            conditions += [column >= low, column <= high]
        if len(source) > 1 and abs(source.step) > 1:
            conditions.append((column - low) % abs(source.step) == 0)
    entries = entries.where(reduce(np.logical_and, conditions)) if conditions else entries
    coords = [np.broadcast_to(I32.type(0), entries.size)] * len(shape)
    for column, (axis, source, window) in zip(entries.coords, index_map, strict=True):
        if axis is not None:
            if isinstance(column, Rows) and source.step == window.step == 1:
                column = column.moved(window.start - source.start, index_dtype(shape[axis]))
            elif (
                source != window
                and source.step == window.step == 1
                and column.dtype == index_dtype(shape[axis])
            ):
                column = column + (window.start - source.start)
            elif source != window:
                step = source.step if len(source) > 1 else 1
                new_step = window.step if len(window) > 1 else 1
                column = (np.asarray(column, I64) - source.start) // step * new_step + window.start
            column = np.asarray(column) if axis and isinstance(column, Rows) else column
            coords[axis] = column.astype(index_dtype(shape[axis]), copy=False)
    return Entries(tuple(coords), entries.values)


def _every_few_rows(entries: Entries, wanted: range) -> Entries:
    """Some compressed rows, numbered by their places among those `wanted`."""
    rows = entries.coords[0]
    ends = (rows.first, rows.stop) if wanted.step > 0 else (rows.stop - 1, rows.first - 1)
    first, stop = (min(len(range(wanted.start, end, wanted.step)), len(wanted)) for end in ends)
    numbers = wanted.start + wanted.step * np.arange(first, stop)
    firsts = rows.searchsorted(numbers)
    return rows_of(entries, firsts, rows.searchsorted(numbers, "right") - firsts, first, rows.dtype)


def differs(values: Values, fill: Any) -> Values:
    """As ``values != fill``, but NaN is equal to NaN."""
    return np.asarray(values != fill if fill == fill else values == values)


def has_fill(values: Values, fill: Any) -> bool:
    return not all(in_shares(lambda start, stop: differs(values[start:stop], fill).all(), len(values)))


def without(entries: Entries, fill: Any) -> Entries:
    """The entries whose values differ from the fill value."""
    return entries.where(differs(entries.values, fill)) if has_fill(entries.values, fill) else entries
