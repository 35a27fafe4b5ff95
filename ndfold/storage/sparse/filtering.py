"""The entries at ascending positions along each axis, which are picked out of each page as it is read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ndfold.ir.dtypes import I64
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.copying import chosen_rows, looked_up
from ndfold.storage.sparse.entries import Coordinates, Entries, nothing
from ndfold.storage.sparse.rows import Rows, index_dtype
from ndfold.storage.sparse.sources import Ordered

Kept = range | Values  # ascending positions along an axis


class Filtered(Ordered):
    """Its pages are those of `array` that may hold something. So `nnz` and the fences are only bounds."""

    def __init__(self, array: Ordered, kept: Sequence[Kept]) -> None:
        if isinstance(array, Filtered):
            kept, array = list(map(_within, array._kept, kept)), array._array
        self._array: Ordered = array
        self._kept: Sequence[Kept] = kept
        self.shape = shape = tuple(map(len, kept))
        fences = np.array(self._moved(array.fences))
        following = np.column_stack([fences[:, 1:], [shape[0], *[0] * (len(shape) - 1)]])
        self._pages = np.flatnonzero((fences != following).any(axis=0))
        firsts = tuple(c[self._pages].astype(index_dtype(n)) for c, n in zip(fences, shape, strict=True))
        super().__init__(shape, array.fill, array.columns, firsts, array.page, array.label)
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
    def whole(self) -> None:
        return None

    def page_entries(self, page: int) -> Entries:
        entries = self._array.page_entries(int(self._pages[page]))
        lengths, rows = self._array.shape, entries.coords[0]
        axes = [axis for axis, kept in enumerate(self._kept) if len(kept) < lengths[axis]]
        among = None
        if isinstance(rows, Rows) and len(axes) > 1 and 2 * len(self._kept[0]) > lengths[0]:
            # Most rows stay, so the others are left out along with the columns, in one copy.
            among = np.repeat(_searched(self._kept[0], rows.numbers)[1], rows.counts)
            axes.reverse()
        for axis in axes:
            if entries.size:
                entries, among = along_axis(entries, axis, self._kept[axis], lengths[axis], among), None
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


def along_axis(entries: Entries, axis: int, kept: Kept, length: int, among: Values | None = None) -> Entries:
    """The entries whose coordinate along an axis of this `length` is kept, with its place in `kept`.

    `among` is a mask that leaves out some more.
    """

    def chosen(some: Entries, mask: Values) -> Entries:
        return some.where(mask if among is None else np.logical_and(mask, among, out=mask))

    coords, dtype = entries.coords[axis], index_dtype(len(kept))
    if isinstance(coords, Rows):
        places, is_kept = _searched(kept, coords.numbers)
        found = Rows.of_counts(int(places[0]), counts := coords.counts[is_kept], dtype)
        if found.size == entries.size:
            return entries.with_coordinates(0, found)
        return rows_of(entries, np.flatnonzero(is_kept)[counts > 0], found)
    if length > len(coords):
        places, is_kept = _searched(kept, coords)
        return chosen(entries.with_coordinates(axis, places.astype(dtype)), is_kept)
    table = np.full(length, -1, dtype)  # which is quicker than a search for each entry
    table[kept] = np.arange(len(kept))
    if 2 * len(kept) > length:
        places = looked_up(table, coords)
        return chosen(entries.with_coordinates(axis, places), places >= 0)
    entries = chosen(entries, looked_up(table >= 0, coords))
    places = looked_up(table, entries.coords[axis])
    return entries.with_coordinates(axis, places)


def rows_of(entries: Entries, which: Values, found: Rows) -> Entries:
    """The compressed rows `which`, counted from the first, as the rows of `found` that are not empty."""
    (rows, *others), values = entries
    moved = [chosen_rows(rows, column, values, which, found) for column in others[:1]]
    moved += [chosen_rows(rows, column, column, which, found) for column in others[1:]]
    return Entries((found, *(column for column, _ in moved)), moved[0][1])
