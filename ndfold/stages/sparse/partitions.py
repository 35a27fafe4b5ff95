"""Cutting a pattern into partitions of about a page, and reading one of them.

A stage sees the entries of all its operands in one order of its own, so that an output slice is a
run of neighbours. Operands that lie in another order are sorted into that one first.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from ndfold.ir.indexing import IndexMap, Shape, identity
from ndfold.stages.sparse.sort import Carried
from ndfold.stages.stage import Intermediate
from ndfold.storage.sparse.entries import Entries, Key, keeps_order, seen_through
from ndfold.storage.sparse.sorting import between, in_order, sorting_bytes, spooled
from ndfold.storage.sparse.sources import Ordered, Sparse

FEWEST_SPANS = 4

T = TypeVar("T")
Operand = tuple[Sparse, IndexMap]  # with the map from the stage's axes into it
Extent = int | tuple[Key | None, Key | None]  # a page, or the entries from one key up to another
WHOLE: Extent = None, None


class Partition(NamedTuple):
    """Some entries of an operand, to be seen through `index_map`."""

    source: Ordered
    index_map: IndexMap
    extent: Extent

    @property
    def entries(self) -> Entries:
        source, _, extent = self
        return source.page_entries(extent) if isinstance(extent, int) else between(source, *extent)

    def read(self, shape: Shape) -> Entries:
        entries = self.entries
        return (
            entries
            if is_whole(self.source, self.index_map, shape)
            else seen_through(entries, self.index_map, shape)
        )

    def portable(self) -> Partition:
        """The same part, with its entries inside it if another machine could not read them."""
        if not self.source.is_process_local:
            return self
        copy = Ordered.from_entries(self.entries, self.source.shape, self.source.fill)
        return Partition(copy, self.index_map, WHOLE)


Span = list[list[Partition]]  # consecutive partitions of all the operands, which work takes in one go


def rearranged(operands: Sequence[Operand], shape: Shape) -> list[bool]:
    """For each, whether its entries are copied into the stage's order and coordinates."""
    if len(operands) == 1:
        return [not keeps_order(operands[0][1])]
    return [not is_whole(*operand, shape) for operand in operands]


def is_whole(source: Sparse, index_map: IndexMap, shape: Shape) -> bool:
    return (source.shape, index_map) == (shape, identity(shape))


class Partitioning(NamedTuple):
    """Operands that are all in the stage's order, and the extent of each partition."""

    operands: Sequence[Operand]
    extents: Sequence[Extent]

    def spans(self, longest: int, share: int = 0, shares: int = 1) -> list[Span]:
        """All the spans, or one of some equal `shares` of them."""
        found = [
            [Partition(array.ordered(0), index_map, extent) for array, index_map in self.operands]
            for extent in self.extents
        ]
        spans = _shared_out(found, span_count(len(found), longest))
        return _shared_out(spans, shares)[share]


def span_count(partitions: int, longest: int) -> int:
    """How many spans of up to `longest` partitions to make, so that a few threads share them evenly."""
    return min(-(-partitions // (longest * FEWEST_SPANS)) * FEWEST_SPANS, partitions)


def _shared_out(items: list[T], count: int) -> list[list[T]]:
    return [items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count)]


def partitioning(given: Sequence[Operand], shape: Shape, memory: int) -> Partitioning:
    """Operands in another order are sorted now. `shape` and the maps are in the stage's order."""
    operands = [(array.ordered(memory), index_map) for array, index_map in given]
    if len(operands) == 1 and keeps_order(operands[0][1]):
        return Partitioning(given, pages_seen(*operands[0]))
    aligned = [
        _rearranged(*operand, shape, memory // len(operands)) if is_copied else array
        for (array, _), operand, is_copied in zip(given, operands, rearranged(given, shape), strict=True)
    ]
    fences = sorted({key for array in aligned for key in _fences(array.ordered(0))})
    bounds = list(zip(fences, [*fences[1:], None], strict=False))
    return Partitioning([(array, identity(shape)) for array in aligned], bounds)


def _fences(array: Ordered) -> set[Key]:
    return set(map(array.fence, range(len(array.fences[0]))))


def pages_seen(source: Sparse, index_map: IndexMap) -> range:
    return source.pages(tuple(each.source for each in index_map))


def bytes_seen(source: Sparse, index_map: IndexMap) -> int:
    """What one read of those pages counts for. An intermediate in memory counts for nothing."""
    is_free = isinstance(source, Intermediate) and not source.is_in_files
    return 0 if is_free else source.page_bytes(pages_seen(source, index_map))


def partition_reads(operands: Sequence[Operand], shape: Shape, memory: int) -> int:
    """The bytes that are read to make the partitions, and by their tasks."""
    total, share, copied = 0, memory // len(operands), rearranged(operands, shape)
    known, unknown = set[Key](), 0  # the fences at which partitions are cut, and how many more a sort adds
    for (array, index_map), is_copied in zip(operands, copied, strict=True):
        if isinstance(array, Ordered) and not is_copied:
            known |= _fences(array) if len(operands) > 1 else set()
        else:
            unknown += -(-_entries_seen(array, index_map) // array.page)
    for (array, index_map), is_copied in zip(operands, copied, strict=True):
        total += bytes_seen(array, index_map)
        count, is_in_files = _entries_seen(array, index_map), array.is_in_files
        if is_copied:
            sorts = not keeps_order(index_map)
            is_in_files = (sorting_bytes(array, count) if sorts else 2 * count * array.entry_bytes) > share
            if is_in_files:  # a sort reads its runs too
                total += count * array.entry_bytes * (1 + sorts)
        if is_in_files and len(operands) > 1:  # a page is read again for each other fence that cuts it
            others = max(len(known) + unknown - -(-count // array.page), 0)
            total += others * min(array.page, count) * array.entry_bytes
    return total


def _entries_seen(source: Sparse, index_map: IndexMap) -> int:
    """About how many, if the entries of a page are spread evenly over all axes but the first."""
    part, whole = math.prod(len(each.source) for each in index_map[1:]), math.prod(source.shape[1:])
    steps = abs(index_map[0].source.step) if index_map else 1
    return source.entries_in(pages_seen(source, index_map)) * part // max(whole, 1) // steps


def seen(source: Ordered, index_map: IndexMap, shape: Shape) -> Iterator[Entries]:
    """The entries that a space of this `shape` sees, from only the pages that may hold some."""
    return (Partition(source, index_map, page).read(shape) for page in pages_seen(source, index_map))


def _rearranged(source: Ordered, index_map: IndexMap, shape: Shape, memory: int) -> Sparse:
    arrange = spooled if keeps_order(index_map) else in_order
    like = Sparse(shape, source.dtype, source.fill, source.label)
    return Carried(arrange(seen(source, index_map, shape), like, memory, source.page))
