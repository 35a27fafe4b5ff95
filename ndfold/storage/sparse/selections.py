"""Sparse arrays that are made of others' entries: several end to end, one reshaped, or listed positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ndfold.ir.dtypes import I64, DType
from ndfold.ir.indexing import IndexMap, Shape, along, identity
from ndfold.ordering import stable_order
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.copying import in_turns, threads
from ndfold.storage.sparse.entries import (
    Entries,
    flat,
    index_dtype,
    keeps_order,
    located,
    rows_of,
    seen_through,
    unflat,
)
from ndfold.storage.sparse.filtering import Choice, Filtered, filtered
from ndfold.storage.sparse.rows import Rows, shifted
from ndfold.storage.sparse.sorting import in_order, spooled
from ndfold.storage.sparse.sources import PAGE, Ordered, Sparse

BATCH = 2**17  # entries that are gathered at once, however often a list repeats a position
WHOLE_SHARE = 16  # an array in memory is one batch, if there is room for so many copies of it


class Part(NamedTuple):
    """What a space of this `shape` sees of an array."""

    array: Sparse
    index_map: IndexMap
    shape: Shape

    @classmethod
    def of(cls, array: Sparse) -> Part:
        return cls(array, identity(array.shape), array.shape)

    @property
    def pages(self) -> range:
        return self.array.pages(tuple(each.source for each in self.index_map))

    @property
    def most_entries(self) -> int:
        return self.array.entries_in(self.pages)

    @property
    def bytes_read(self) -> int:
        return _bytes_read(self.array, [self.pages])

    @property
    def is_whole(self) -> bool:
        return (self.array.shape, self.index_map) == (self.shape, identity(self.shape))

    @property
    def is_plainly_finite(self) -> bool:
        """Whether its pages are in memory, and all their values are finite."""
        if not isinstance(array := self.array, Ordered) or array.whole is None:
            return False
        return all(np.isfinite(array.page_entries(page).values).all() for page in self.pages)

    def seen(self, entries: Entries) -> Entries:
        return entries if self.is_whole else seen_through(entries, self.index_map, self.shape)

    def at_once(self, memory: int) -> Entries | None:
        """All its entries, if they are whole rows in memory and there is room to work on them together."""
        array = self.array
        if not isinstance(array, Ordered) or (whole := array.whole) is None:
            return None
        has_whole_rows = tuple(len(each.source) for each in self.index_map[1:]) == array.shape[1:]
        is_quick = self.is_whole or (has_whole_rows and isinstance(whole.coords[0], Rows))
        if not is_quick or WHOLE_SHARE * self.most_entries * array.entry_bytes > memory:
            return None
        return self.seen(whole.select(slice(None)))  # views, which no result takes for its own

    def batches(self, memory: int) -> Iterator[Entries]:
        array = self.array.ordered(memory)
        if (entries := (part := self._replace(array=array)).at_once(memory)) is not None:
            return iter([entries])
        return (self.seen(array.page_entries(page)) for page in part.pages)


class Derived(Sparse):
    """Its entries are copied from its parts whenever they are needed, so it keeps none alive."""

    def __init__(self, parts: Sequence[Part], shape: Shape, dtype: DType, fill: Any, label: str) -> None:
        super().__init__(shape, dtype, fill, label)
        self._parts = parts
        self.page = min(PAGE, max(part.array.page for part in parts))
        self.is_process_local = any(part.array.is_process_local for part in parts)

    def _batches(self, memory: int) -> Iterator[Entries]:
        raise NotImplementedError

    @property
    def _is_in_order(self) -> bool:
        """Whether the batches need no sort."""
        raise NotImplementedError

    def ordered(self, memory: int) -> Ordered:
        if not all(isinstance(part.array, Ordered) for part in self._parts):
            memory //= 2  # the parts take the rest
        arrange = spooled if self._is_in_order else in_order
        made = arrange(self._batches(memory // len(self._parts)), self, memory, self.page)
        made.may_store_fill = any(p.array.may_store_fill or p.array.dtype != self.dtype for p in self._parts)
        return made


class Concatenated(Derived):
    """Parts that have one fill value, end to end along an axis."""

    action = "joining"

    def __init__(self, parts: Sequence[Part], axis: int, shape: Shape, dtype: DType, fill: Any) -> None:
        super().__init__(parts, shape, dtype, fill, f"{len(parts)} sparse arrays")
        self._axis = axis
        self.source_bytes = sum(part.bytes_read for part in parts)

    @property
    def most_entries(self) -> int:
        return sum(part.most_entries for part in self._parts)

    @property
    def _is_in_order(self) -> bool:
        is_slowest = math.prod(self.shape[: self._axis]) == 1
        return is_slowest and all(keeps_order(part.index_map) for part in self._parts)

    def _batches(self, memory: int) -> Iterator[Entries]:
        start, axis = 0, self._axis
        for part in self._parts:
            for coords, values in part.batches(memory):
                dtype, column = index_dtype(self.shape[axis]), coords[axis]
                moved = shifted(column, start, dtype)
                yield Entries(coords, values.astype(self.dtype, copy=False)).with_coordinates(axis, moved)
            start += part.shape[axis]


class Reshaped(Derived):
    """A part whose axes from `start`, of lengths `old`, hold the same elements as axes of lengths `new`."""

    action = "reshaping"

    def __init__(self, part: Part, start: int, old: Shape, new: Shape, dtype: DType) -> None:
        shape = (*part.shape[:start], *new, *part.shape[start + len(old) :])
        super().__init__([part], shape, dtype, part.array.fill, part.array.label)
        self._axes, self._old, self._new = slice(start, start + len(old)), old, new
        self.source_bytes = part.bytes_read

    @property
    def most_entries(self) -> int:
        return self._parts[0].most_entries

    @property
    def _is_in_order(self) -> bool:
        return keeps_order(self._parts[0].index_map)

    def _batches(self, memory: int) -> Iterator[Entries]:
        for entries in self._parts[0].batches(memory):
            coords = list(entries.coords)
            coords[self._axes] = unflat(flat(entries.coords[self._axes], self._old, entries.size), self._new)
            yield Entries(tuple(coords), entries.values.astype(self.dtype, copy=False))


class Taken(Derived):
    """A box of an array, with `positions` in the place of the box's range along one axis."""

    action = "choosing from"

    def __init__(self, array: Sparse, box: Sequence[range], axis: int, positions: Values) -> None:
        box = [range(array.shape[k]) if k == axis else span for k, span in enumerate(box)]
        part = Part(array, tuple(itertools.starmap(along, enumerate(box))), tuple(map(len, box)))
        shape = (*part.shape[:axis], len(positions), *part.shape[axis + 1 :])
        super().__init__([part], shape, array.dtype, array.fill, array.label)
        self._part, self._axis = part, axis
        self._positions = positions.astype(index_dtype(array.shape[axis]))

    @cached_property
    def _places(self) -> Values:
        """The order that sorts the positions."""
        return stable_order(self._positions).astype(index_dtype(len(self._positions)))

    @cached_property
    def _ascending(self) -> Values:
        return self._positions[self._places]

    def _wanted(self, array: Sparse) -> dict[int, slice]:
        """The pages to read, each with the part of the ascending positions that it may hold."""
        pages = self._part._replace(array=array).pages
        if self._axis or not isinstance(array, Ordered):
            return dict.fromkeys(pages, slice(None))
        return _pages_with(array, pages, self._ascending)

    @property
    def source_bytes(self) -> int:  # type: ignore[override]
        array = self._part.array
        return _bytes_read(array, [range(page, page + 1) for page in self._wanted(array)])

    @cached_property
    def most_entries(self) -> int:
        array, repeats = self._part.array, np.unique(self._positions, return_counts=True)[1].max()
        read = sum(array.entries_in(range(page, page + 1)) for page in self._wanted(array))
        return min(read * int(repeats), math.prod(self.shape))

    @cached_property
    def _ascends(self) -> bool:
        return bool((self._positions[1:] > self._positions[:-1]).all())

    @property
    def _is_looked_up(self) -> bool:
        """Whether each position's entries are a run in memory, so that they can be taken in any order."""
        array = self._part.array
        return not self._axis and isinstance(array, Ordered) and array.whole is not None

    @property
    def _is_in_order(self) -> bool:
        return keeps_order(self._part.index_map) and (self._ascends or self._is_looked_up)

    @cached_property
    def already_ordered(self) -> Ordered | None:
        """Ascending positions need no copy. Rows in memory get one all the same, since that is so quick."""
        array = self._part.array.already_ordered
        return None if array is None or self._is_looked_up else self._filtered(array)

    def _filtered(self, array: Ordered) -> Filtered | None:
        box = [each.source for each in self._part.index_map]
        if not self._ascends or any(span.step < 0 for span in box):
            return None
        return Filtered(array, [*box[: self._axis], self._positions, *box[self._axis + 1 :]])

    def ordered(self, memory: int) -> Ordered:
        return self.already_ordered or super().ordered(memory)

    def _batches(self, memory: int) -> Iterator[Entries]:
        array, part, axis = self._part.array.ordered(memory), self._part, self._axis
        if self._is_looked_up and (whole := array.whole) is not None:
            found = self._rows(whole, memory // 2 // self.entry_bytes)
        elif axis:
            found = self._matches(array, memory)
        else:
            found = self._rows_by_page(array)
        if axis:
            return found
        # The other axes are cut last, so that only the chosen rows are looked at.
        index_map = (along(0, range(self.shape[0])), *part.index_map[1:])
        chosen = Sparse((self.shape[0], *array.shape[1:]), self.dtype, self.fill, self.label)
        return map(Part(chosen, index_map, self.shape).seen, found)

    def _rows(self, entries: Entries, room: int) -> Iterator[Entries]:
        """In one batch, if they are compressed and there is `room` for so many entries."""
        rows, positions = entries.coords[0], self._positions
        if isinstance(rows, Rows):
            firsts, counts = _found(rows, positions)
            if counts.sum() <= room:
                return iter([rows_of(entries, firsts, counts, 0, index_dtype(len(positions)))])
        else:  # a search for ascending positions stays in the cache
            firsts, counts = np.empty((2, len(positions)), I64)
            firsts[self._places], counts[self._places] = _found(rows, self._ascending)
        return _runs(entries, np.arange(len(firsts), dtype=index_dtype(len(firsts))), firsts, counts)

    def _rows_by_page(self, array: Ordered) -> Iterator[Entries]:
        for page, some in self._wanted(array).items():
            entries = array.page_entries(page)
            yield from _runs(entries, self._places[some], *_found(entries.coords[0], self._ascending[some]))

    def _matches(self, array: Ordered, memory: int) -> Iterator[Entries]:
        """Each entry, once for every place at which the list has its position."""
        axis, choices = self._axis, [Choice(range(n), n) for n in self._part.shape]
        distinct, firsts, counts = np.unique(self._ascending, return_index=True, return_counts=True)
        is_once = len(distinct) == len(self._positions)
        choices[axis] = Choice(distinct, self._part.shape[axis], self._places if is_once else None)

        def read(page: int) -> Entries:
            return filtered(self._part.seen(array.page_entries(page)), choices)

        for entries in in_turns(
            read, list(self._wanted(array)), memory // 2 // max(array.handle_bytes(0), 1)
        ):
            at = entries.coords[axis]
            if is_once:
                yield entries
            elif entries.size:
                for which, places in _expanded(np.arange(entries.size), firsts[at], counts[at]):
                    yield entries.select(which).with_coordinates(axis, self._places.take(places))


class Picked(Derived):
    """A vector of single elements of a part, at these flat `positions` in it."""

    action = "choosing from"

    def __init__(self, part: Part, positions: Values, dtype: DType) -> None:
        super().__init__([part], positions.shape, dtype, part.array.fill, part.array.label)
        self._positions, self.source_bytes = positions, part.bytes_read

    @property
    def most_entries(self) -> int:
        return len(self._positions)

    @property
    def _is_in_order(self) -> bool:
        array = self._parts[0].array
        return isinstance(array, Ordered) and array.whole is not None

    def _batches(self, memory: int) -> Iterator[Entries]:
        array, count = self._parts[0].array.ordered(memory), len(self._positions)
        places = np.arange(count, dtype=index_dtype(count))
        if (whole := array.whole) is not None:
            batches = (places[start : start + BATCH] for start in range(0, count, BATCH))
            return in_turns(partial(self._among, whole), batches, threads())
        rows = self._points(places)[0]
        order = places.take(stable_order(rows))
        pages = _pages_with(array, self._parts[0]._replace(array=array).pages, rows.take(order))
        return (self._among(array.page_entries(page), order[some]) for page, some in pages.items())

    def _points(self, places: Values) -> list[Values]:
        """Where these elements of the vector lie in the part's array."""
        array, index_map, shape = self._parts[0]
        seen = unflat(self._positions.take(places), shape)
        return [
            np.full(len(places), span.start, index_dtype(n))
            if axis is None
            else (span.start + span.step * seen[axis].astype(I64)).astype(index_dtype(n))
            for (axis, span, _), n in zip(index_map, array.shape, strict=True)
        ]

    def _among(self, entries: Entries, places: Values) -> Entries:
        which, found = located(entries, tuple(self._points(places)))
        return Entries((places.take(which),), entries.values.take(found).astype(self.dtype, copy=False))


def _pages_with(array: Ordered, pages: range, ascending: Values) -> dict[int, slice]:
    """Those of the pages that may hold some of these first coordinates, each with its part of them."""
    firsts = array.fences[0].astype(ascending.dtype)
    starts = ascending.searchsorted(firsts)
    stops = np.append(ascending.searchsorted(firsts[1:], "right"), len(ascending))
    return {page: slice(starts[page], stops[page]) for page in pages if starts[page] < stops[page]}


def _bytes_read(array: Sparse, pages: Sequence[range]) -> int:
    return sum(map(array.page_bytes, pages)) if isinstance(array, Ordered) else array.source_bytes


def _found(ascending: Values | Rows, wanted: Values) -> tuple[Values, Values]:
    """Where each wanted value first is, and how many times."""
    firsts = ascending.searchsorted(wanted).astype(I64, copy=False)
    return firsts, ascending.searchsorted(wanted, "right") - firsts


def _runs(entries: Entries, rows: Values, firsts: Values, counts: Values) -> Iterator[Entries]:
    """Runs of entries, each with one of `rows` as its first coordinate."""
    for row, which in _expanded(rows, firsts, counts):
        yield Entries((row, *(c.take(which) for c in entries.coords[1:])), entries.values.take(which))


def _expanded(labels: Values, firsts: Values, counts: Values) -> Iterator[tuple[Values, Values]]:
    """The numbers in some runs, a batch at a time, each beside the label of its run."""
    if (counts == 1).all():
        for start in range(0, len(labels), BATCH):
            yield labels[start : start + BATCH], firsts[start : start + BATCH]
        return
    ends = np.cumsum(counts)
    for start in range(0, int(ends[-1]), BATCH):
        stop = min(start + BATCH, int(ends[-1]))
        some = slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
        begins = ends[some] - counts[some]
        lengths = np.minimum(ends[some], stop) - np.maximum(begins, start)
        numbers = np.repeat(firsts[some] - begins, lengths)
        numbers += np.arange(start, stop)
        yield np.repeat(labels[some], lengths), numbers
