"""Sparse arrays as sources. To the dense engine they are arrays like any other."""

from __future__ import annotations

import math
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ndfold.errors import SourceChangedError
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, along
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides
from ndfold.storage.sparse.entries import Coordinates, Entries, Key, index_dtype, search, seen_through
from ndfold.storage.sparse.rows import Rows, StoredRows, compressed

PAGE = 2**19  # entries: the unit of reading and of work


class Sparse(Stored):
    """An array that is `fill` everywhere but at its entries."""

    sparse = True
    page = PAGE
    is_process_local = False  # it is in memory or in temporary files, so other machines cannot read it
    is_in_files = False  # its pages are read, rather than found in memory
    may_store_fill = True  # some entry may have the fill value, which a result must leave out
    source_bytes = 0  # what `ordered` reads
    action = "sorting"  # what `ordered` does, as `explain` says it

    def __init__(self, shape: Shape, dtype: DType, fill: Any, label: str) -> None:
        self.shape, self.dtype, self.label = shape, dtype, label
        self.fill = np.asarray(fill, dtype)[()]
        self.strides = byte_strides(shape, dtype)
        self.token = uuid.uuid4().hex

    @property
    def most_entries(self) -> int:
        """An upper bound on the number of entries, known without reading them."""
        raise NotImplementedError

    @property
    def entry_bytes(self) -> int:
        return self.dtype.itemsize + sum(index_dtype(n).itemsize for n in self.shape)

    @property
    def stored_bytes(self) -> int:
        return self.most_entries * self.entry_bytes

    @property
    def already_ordered(self) -> Ordered | None:
        """What `ordered` gives, if that takes no work."""
        return None

    @property
    def longest_row(self) -> int:
        """An upper bound on the entries that share a first coordinate, known without reading them."""
        return math.prod(self.shape[1:])

    def ordered(self, memory: int) -> Ordered:
        """Its entries sorted and summed, which may take reading them, in about so many bytes."""
        raise NotImplementedError

    def pages(self, box: Box) -> range:
        """The pages that may hold an entry of `box`."""
        return range(-(-self.most_entries // self.page))

    def entries_in(self, pages: range) -> int:
        return max(min(pages.stop * self.page, self.most_entries) - pages.start * self.page, 0)

    def page_bytes(self, pages: range) -> int:
        """What reading them moves."""
        return self.entries_in(pages) * self.entry_bytes

    def handle_bytes(self, box_bytes: int) -> int:
        return 4 * min(self.page, self.most_entries) * self.entry_bytes


class Ordered(Sparse):
    """Entries in C order, none repeated, in a flat array for each axis and one for the values.

    `fences` are where each page starts: the coordinates of its first entry, or a place before that.
    """

    cached_chunks = 1  # a handle keeps the page that it read last
    shared_count: Values | None = None  # a view of the number of entries in a matrix whose memory it shares

    def __init__(
        self, shape: Shape, fill: Any, columns: Sequence[Stored], fences: Coordinates, page: int, label: str
    ) -> None:
        super().__init__(shape, columns[-1].dtype, fill, label)
        self.columns, self.fences, self.page = tuple(columns), fences, page
        [self.nnz] = columns[-1].shape
        for column in columns:  # now, since which pages a computation reads is settled only as it runs
            column.record([(range(self.nnz),)])
        self.is_in_files = not isinstance(columns[-1], InMemory)
        self.is_process_local = not self.is_in_files

    @classmethod
    def from_entries(
        cls,
        entries: Entries,
        shape: Shape,
        fill: Any,
        page: int | None = None,
        label: str = "sparse array in memory",
    ) -> Ordered:
        """An array in memory, from entries that are sorted and not repeated."""
        page = page or PAGE
        first, *others = entries.coords
        coords = compressed(first) if others else np.asarray(first), *others
        columns = [StoredRows(c) if isinstance(c, Rows) else InMemory(c) for c in (*coords, entries.values)]
        return cls(shape, fill, columns, tuple(np.array(c[::page]) for c in coords), page, label)

    @property
    def whole(self) -> Entries | None:
        """All its entries, if they lie in memory."""
        if self.is_in_files:
            return None
        if self.shared_count is not None and self.shared_count[0] != self.nnz:
            raise SourceChangedError(
                "A SciPy matrix has had its stored values moved, as by eliminate_zeros, since nf.asarray "
                "took it. Call nf.asarray again, or pass it copy=True."
            )
        columns: Any = self.columns
        *coords, values = (c.rows if isinstance(c, StoredRows) else c.values for c in columns)
        return Entries(tuple(coords), np.asarray(values))

    @property
    def most_entries(self) -> int:
        return self.nnz

    @property
    def already_ordered(self) -> Ordered:
        return self

    def ordered(self, memory: int) -> Ordered:
        return self

    @property
    def longest_row(self) -> int:
        first = self.columns[0]
        return int(first.rows.counts.max(initial=0)) if isinstance(first, StoredRows) else super().longest_row

    def fence(self, page: int) -> Key:
        return tuple(int(column[page]) for column in self.fences)

    def page_of(self, key: Key, repeats: bool = False) -> int:
        """The first page that may hold an entry at or after `key`."""
        return max(search(self.fences, key, after=len(key) == len(self.shape) and not repeats) - 1, 0)

    def pages(self, box: Box) -> range:
        if not all(box):
            return range(0)
        low, high = _bounds(box)
        return range(self.page_of(low), search(self.fences, high, after=True))

    def page_bytes(self, pages: range) -> int:
        is_padded = self.columns[-1].storage_chunks is not None  # then the last page is a whole chunk too
        return len(pages) * self.page * self.entry_bytes if is_padded else super().page_bytes(pages)

    def batches(self) -> Iterator[Entries]:
        return map(self.page_entries, range(len(self.fences[0])))

    def page_entries(self, page: int) -> Entries:
        start, stop = page * self.page, min((page + 1) * self.page, self.nnz)
        if (whole := self.whole) is not None:
            return whole.select(slice(start, stop))
        *coords, values = (column.load((range(start, stop),)) for column in self.columns)
        return Entries(tuple(coords), values)

    def open(self) -> Handle:
        return _Densifying(self)


def _bounds(box: Box) -> tuple[Key, Key]:
    """The first and the last position of a box that is not empty."""
    return tuple(min(r[0], r[-1]) for r in box), tuple(max(r[0], r[-1]) for r in box)


class _Densifying(Handle):
    def __init__(self, source: Ordered) -> None:
        self._source = source
        self._last: tuple[int, Entries] | None = None  # many blocks may lie within one page

    def _pages(self, box: Box) -> Iterator[Entries]:
        low, high = _bounds(box)
        for page in self._source.pages(box):
            if self._last is None or self._last[0] != page:
                self._last = page, self._source.page_entries(page)
            entries = self._last[1]
            yield entries.select(slice(search(entries.coords, low), search(entries.coords, high, after=True)))

    def read(self, box: Box, out: Values) -> None:
        out[...] = self._source.fill
        index_map = tuple(along(axis, span) for axis, span in enumerate(box))
        for entries in self._pages(box):
            coords, values = seen_through(entries, index_map, out.shape)
            out[coords] = values
