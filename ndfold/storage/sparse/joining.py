"""Several sparse files as one array."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from ndfold.ir.dtypes import I64
from ndfold.storage.joined import JoinLayout, check_unrounded
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.entries import Entries
from ndfold.storage.sparse.rows import index_dtype, shifted
from ndfold.storage.sparse.sorting import Unordered
from ndfold.storage.sparse.sources import Ordered


def joined_sparse(parts: Sequence[Stored], axis: int, stack: bool) -> Stored:
    joined = JoinedSparse(parts, axis, stack)
    ordered = [part for part in parts if isinstance(part, Ordered) and part.is_in_files]
    is_in_order = len(ordered) == len(parts) and joined.layout.axis == 0 and not stack
    return JoinedPages(ordered, joined) if is_in_order else joined


class JoinedSparse(Unordered):
    def __init__(self, parts: Sequence[Stored], axis: int, stack: bool) -> None:
        self._parts = [part for part in parts if isinstance(part, Ordered | Unordered)]
        first = self._parts[0]
        for part in parts:
            if not isinstance(part, Ordered | Unordered):
                raise ValueError(
                    f"{first.label} is read as a list of entries and {part.label} is not, so they cannot "
                    "be joined. Save one in the other's format first."
                )
            if not np.array_equal(part.fill, first.fill, equal_nan=True):
                raise ValueError(
                    f"{part.label} has the fill value {part.fill} and {first.label} has {first.fill}, "
                    "so they cannot be joined."
                )
        self.layout = layout = JoinLayout(parts, axis, stack)
        dtype = reduce(np.promote_types, (part.dtype for part in parts))
        super().__init__(layout.shape, dtype, first.fill, layout.label)
        self.token = tuple(part.token for part in parts), layout.axis, stack
        self.source_bytes = sum(part.source_bytes or part.stored_bytes for part in self._parts)
        self.dense = all(isinstance(part, Unordered) and part.dense for part in parts)

    @property
    def most_entries(self) -> int:
        return sum(part.most_entries for part in self._parts)

    def batches(self) -> Iterator[Entries]:
        layout = self.layout
        for part, edge in zip(self._parts, layout.edges, strict=False):
            for coords, values in part.batches():
                check_unrounded(values, self.dtype, part.label)
                moved = np.full(len(values), edge, I64) + (0 if layout.stack else coords[layout.axis])
                yield Entries(layout.with_joined(coords, moved), values.astype(self.dtype, copy=False))


class JoinedPages(Ordered):
    """Files that are in order, end to end along the first axis. Its pages are theirs, so it needs no sort."""

    def __init__(self, parts: Sequence[Ordered], joined: JoinedSparse) -> None:
        self._parts, self._rows = parts, joined.layout.edges
        self._firsts = list(itertools.accumulate((len(part.fences[0]) for part in parts), initial=0))
        moved = (
            (part.fences[0].astype(I64) + row, *part.fences[1:])
            for part, row in zip(parts, self._rows, strict=False)
        )
        columns = zip(zip(*moved, strict=True), joined.shape, strict=True)
        fences = tuple(np.concatenate(column).astype(index_dtype(n)) for column, n in columns)
        page = max(part.page for part in parts)
        super().__init__(joined.shape, parts[0].fill, parts[0].columns, fences, page, joined.label)
        self.dtype, self.fill, self.strides = joined.dtype, joined.fill, joined.strides
        self.nnz, self.token = joined.most_entries, joined.token
        self.is_process_local = any(part.is_process_local for part in parts)

    def _own(self, pages: range) -> Iterator[tuple[int, range]]:
        """The number of each part that has some of these pages, and which of its own they are."""
        firsts = self._firsts
        start, stop = bisect.bisect(firsts, pages.start) - 1, bisect.bisect_left(firsts, pages.stop)
        for number in range(start, min(stop, len(self._parts))):
            first, end = firsts[number : number + 2]
            yield number, range(max(pages.start - first, 0), min(pages.stop, end) - first)

    def entries_in(self, pages: range) -> int:
        return sum(self._parts[number].entries_in(own) for number, own in self._own(pages))

    def page_bytes(self, pages: range) -> int:
        return sum(self._parts[number].page_bytes(own) for number, own in self._own(pages))

    @property
    def longest_row(self) -> int:
        return max(part.longest_row for part in self._parts)

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(file for part in self._parts for file in part.files)

    def page_entries(self, page: int) -> Entries:
        [(number, [own])] = self._own(range(page, page + 1))
        part, start, dtype = self._parts[number], self._rows[number], self.fences[0].dtype
        (rows, *others), values = part.page_entries(own)
        check_unrounded(values, self.dtype, part.label)
        moved = shifted(rows, start, dtype)
        return Entries((moved, *others), values.astype(self.dtype, copy=False))
