"""Sparse arrays as sources. To the dense engine they are arrays like any other."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, along
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides
from ndfold.storage.sparse.entries import Coordinates, Entries, Key, index_dtype, search, seen_through

PAGE = 2**19  # entries: the unit of reading and of work


class Sparse(Stored):
    """An array that is `fill` everywhere but at its entries."""

    sparse = True
    page = PAGE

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

    def ordered(self, memory: int) -> Ordered:
        """Its entries sorted and summed, which may take reading them, in about so many bytes."""
        raise NotImplementedError


class Ordered(Sparse):
    """Entries in C order, none repeated, in a flat array for each axis and one for the values.

    `fences` are the coordinates of the first entry of each page.
    """

    def __init__(
        self, shape: Shape, fill: Any, columns: Sequence[Stored], fences: Coordinates, page: int, label: str
    ) -> None:
        super().__init__(shape, columns[-1].dtype, fill, label)
        self.columns, self.fences, self.page = tuple(columns), fences, page
        [self.nnz] = columns[-1].shape
        # Other machines cannot read it if it is in memory, or in temporary files.
        self.is_process_local = isinstance(columns[0], InMemory)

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
        columns = [InMemory(column) for column in (*entries.coords, entries.values)]
        return cls(shape, fill, columns, tuple(c[::page] for c in entries.coords), page, label)

    @property
    def most_entries(self) -> int:
        return self.nnz

    def ordered(self, memory: int) -> Ordered:
        return self

    def fence(self, page: int) -> Key:
        return tuple(int(column[page]) for column in self.fences)

    def page_of(self, key: Key, repeats: bool = False) -> int:
        """The first page that may hold an entry at or after `key`."""
        return max(search(self.fences, key, after=len(key) == len(self.shape) and not repeats) - 1, 0)

    def pages(self, low: Key, high: Key) -> range:
        """The pages that may hold an entry from `low` to `high`, both included."""
        return range(self.page_of(low), search(self.fences, high, after=True))

    def page_entries(self, page: int) -> Entries:
        box = (range(page * self.page, min((page + 1) * self.page, self.nnz)),)
        read = []
        with ExitStack() as closing:
            for column in self.columns:
                handle = closing.enter_context(column.open())
                values = handle.view(box)
                if values is None:
                    handle.read(box, values := np.empty(len(box[0]), column.dtype))
                read.append(values)
        return Entries(tuple(read[:-1]), read[-1])

    def handle_bytes(self, box_bytes: int) -> int:
        return 4 * min(self.page, self.nnz) * self.entry_bytes

    def open(self) -> Handle:
        return _Densifying(self)


def bounds(box: Box) -> tuple[Key, Key]:
    """The first and the last position of a box that is not empty."""
    return tuple(min(r[0], r[-1]) for r in box), tuple(max(r[0], r[-1]) for r in box)


class _Densifying(Handle):
    def __init__(self, source: Ordered) -> None:
        self._source = source
        self._last: tuple[int, Entries] | None = None  # many blocks may lie within one page

    def _pages(self, low: Key, high: Key) -> Iterator[Entries]:
        for page in self._source.pages(low, high):
            if self._last is None or self._last[0] != page:
                self._last = page, self._source.page_entries(page)
            entries = self._last[1]
            yield entries.select(slice(search(entries.coords, low), search(entries.coords, high, after=True)))

    def read(self, box: Box, out: Values) -> None:
        out[...] = self._source.fill
        index_map = tuple(along(axis, span) for axis, span in enumerate(box))
        for entries in self._pages(*bounds(box)):
            coords, values = seen_through(entries, index_map, out.shape)
            out[coords] = values
