"""The entries at ascending positions along each axis, which are picked out of each page as it is read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ndfold.ir.dtypes import I64
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.copying import looked_up
from ndfold.storage.sparse.entries import Coordinates, Entries, nothing, rows_of
from ndfold.storage.sparse.rows import Rows, index_dtype
from ndfold.storage.sparse.sources import Ordered

Kept = range | Values  # ascending positions along an axis

LONGEST_TABLE = 2**20  # positions. Along a longer axis, each entry's is searched for


class Filtered(Ordered):
    """Its pages are those of `array` that may hold something. So `nnz` and the fences are only bounds."""

    def __init__(self, array: Ordered, kept: Sequence[Kept]) -> None:
        if isinstance(array, Filtered):
            kept, array = list(map(_within, array._kept, kept)), array._array
        self._array: Ordered = array
        self._kept: Sequence[Kept] = kept
        self._choices = [Choice(*each) for each in zip(kept, array.shape, strict=True)]
        self.shape = shape = tuple(map(len, kept))
        fences = np.array(self._moved(array.fences))
        following = np.column_stack([fences[:, 1:], [shape[0], *[0] * (len(shape) - 1)]])
        self._pages = np.flatnonzero((fences != following).any(axis=0))
        firsts = tuple(c[self._pages].astype(index_dtype(n)) for c, n in zip(fences, shape, strict=True))
        super().__init__(shape, array.fill, array.columns, firsts, array.page, array.label)
        self.may_store_fill = array.may_store_fill
        self.nnz, self.is_process_local = self.entries_in(range(len(self._pages))), array.is_process_local

    def _moved(self, coords: Coordinates) -> list[Values]:
        """For each position, a key of this array that has the same entries before it."""
        moved, is_exact = [], np.ones(len(coords[0]), bool)
        for column, kept in zip(coords, self._kept, strict=True):
            before, is_kept = _searched(kept, column)
            moved.append(np.where(is_exact, before, 0))
            is_exact &= is_kept
        return moved

    def _own(self, pages: range) -> list[range]:
        return [range(page, page + 1) for page in self._pages[pages.start : pages.stop].tolist()]

    def entries_in(self, pages: range) -> int:
        return sum(map(self._array.entries_in, self._own(pages)))

    def page_bytes(self, pages: range) -> int:
        return sum(map(self._array.page_bytes, self._own(pages)))

    @property
    def files(self) -> tuple[str, ...]:
        return self._array.files

    @property
    def longest_row(self) -> int:
        return self._array.longest_row

    @property
    def whole(self) -> None:
        return None

    def page_entries(self, page: int) -> Entries:
        entries = filtered(self._array.page_entries(int(self._pages[page])), self._choices)
        return entries if entries.size else nothing(self.shape, self.dtype)


def _within(outer: Kept, inner: Kept) -> Kept:
    if isinstance(inner, range):
        return outer[inner.start : inner.stop : inner.step]
    return outer.start + outer.step * inner.astype(I64) if isinstance(outer, range) else outer[inner]


def _searched(kept: Kept, coords: Values) -> tuple[Values, Values]:
    """For each coordinate: how many kept positions come before it, and whether it is one."""
    if isinstance(kept, range):
        before = np.clip(-((kept.start - coords.astype(I64)) // kept.step), 0, len(kept))
        return before, kept.start + kept.step * np.minimum(before, len(kept) - 1) == coords
    before = kept.searchsorted(coords)
    return before, kept.take(before, mode="clip") == coords


class Choice:
    """The positions that are `kept` along an axis of this `length`. They get new `numbers`, or 0, 1, 2..."""

    def __init__(self, kept: Kept, length: int, numbers: Values | None = None) -> None:
        self.kept, self.length, self._numbers = kept, length, numbers
        self.dtype, self.is_whole = index_dtype(len(kept)), len(kept) == length and numbers is None

    def __reduce__(self) -> tuple[object, ...]:
        return Choice, (self.kept, self.length, self._numbers)

    @cached_property
    def table(self) -> Values:
        """Each position's new number, or -1."""
        table = np.full(self.length, -1, self.dtype)
        table[self.kept] = np.arange(len(self.kept)) if self._numbers is None else self._numbers
        return table

    def renumbered(self, coords: Values) -> Values:
        if self.length <= LONGEST_TABLE:
            return looked_up(self.table, coords)
        places, is_kept = _searched(self.kept, coords)
        places = places if self._numbers is None else self._numbers.take(places, mode="clip")
        return np.where(is_kept, places, -1).astype(self.dtype)


def filtered(entries: Entries, choices: Sequence[Choice]) -> Entries:
    """The entries that every axis's choice keeps. That of the first axis gives no `numbers`."""
    if not entries.size:
        return Entries(tuple(np.empty(0, choice.dtype) for choice in choices), entries.values)
    rows, left = entries.coords[0], dict(enumerate(choices))
    if isinstance(rows, Rows):
        places, is_kept = _searched(left.pop(0).kept, rows.numbers)
        first, which = int(places[0]), np.flatnonzero(is_kept)
        if entries.is_compressed and not choices[1].is_whole and choices[1].length <= LONGEST_TABLE:
            found = entries.chosen(choices[1].table, which, first)
            return found.with_coordinates(0, found.coords[0].astype(choices[0].dtype))
        counts, dtype = rows.counts[which], choices[0].dtype
        if counts.sum() < entries.size:
            entries = rows_of(entries, rows.offsets[which], counts, first, dtype)
        else:
            entries = entries.with_coordinates(0, Rows.of_counts(first, counts, dtype))
    for axis, choice in left.items():
        if entries.size and not choice.is_whole:
            places = choice.renumbered(entries.coords[axis])
            entries = entries.with_coordinates(axis, places).where(places >= 0)
    return entries
