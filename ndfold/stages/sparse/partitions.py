"""Cutting a pattern into partitions of about a page, and reading one of them.

A stage sees the entries of all its operands in one order of its own, so that an output slice is a
run of neighbours. Operands that lie in another order are sorted into that one first.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ndfold.ir.indexing import IndexMap, Shape, identity
from ndfold.storage.sparse.entries import Entries, Key, seen_through
from ndfold.storage.sparse.sorting import between, in_order, spooled
from ndfold.storage.sparse.sources import Ordered, Sparse, bounds


class Partition(NamedTuple):
    """The entries of an operand from `low` up to `high`, to be seen through `index_map`."""

    source: Ordered
    index_map: IndexMap
    low: Key | None
    high: Key | None

    def read(self, shape: Shape) -> Entries:
        entries = between(self.source, self.low, self.high)
        return (
            entries
            if _is_whole(self.source, self.index_map, shape)
            else seen_through(entries, self.index_map, shape)
        )

    def portable(self) -> Partition:
        """The same part, with its entries inside it if another machine could not read them."""
        if not self.source.is_process_local:
            return self
        copy = Ordered.from_entries(
            between(self.source, self.low, self.high), self.source.shape, self.source.fill
        )
        return Partition(copy, self.index_map, None, None)


def keeps_order(index_map: IndexMap) -> bool:
    moving = [axis_map for axis_map in index_map if axis_map.axis is not None]
    return [p.axis for p in moving] == sorted(p.axis or 0 for p in moving) and all(
        p.source.step > 0 or len(p.source) < 2 for p in moving
    )


def rearranges(operands: Sequence[tuple[Sparse, IndexMap]], shape: Shape) -> bool:
    """Whether the entries of some are copied into the stage's order and coordinates."""
    if len(operands) == 1:
        return not keeps_order(operands[0][1])
    return not all(_is_whole(*operand, shape) for operand in operands)


def _is_whole(source: Sparse, index_map: IndexMap, shape: Shape) -> bool:
    return (source.shape, index_map) == (shape, identity(shape))


def partitions(given: Sequence[tuple[Sparse, IndexMap]], shape: Shape, memory: int) -> list[list[Partition]]:
    """For each task, a page or less of each operand. `shape` and the maps are in the stage's order."""
    operands = [(array.ordered(memory), index_map) for array, index_map in given]
    if len(operands) == 1 and keeps_order(operands[0][1]):
        [(source, index_map)] = operands
        return [[Partition(source, index_map, *keys)] for keys in _page_keys(source, index_map)]
    share = memory // len(operands)
    aligned = [s if _is_whole(s, p, shape) else _rearranged(s, p, shape, share) for s, p in operands]
    fences = sorted({source.fence(page) for source in aligned for page in range(len(source.fences[0]))})
    pairs = itertools.pairwise([*fences, None])
    return [[Partition(source, identity(shape), *pair) for source in aligned] for pair in pairs]


def pages_seen(source: Ordered, index_map: IndexMap) -> range:
    box = tuple(each.source for each in index_map)
    return source.pages(*bounds(box)) if all(box) else range(0)


def _page_keys(source: Ordered, index_map: IndexMap) -> list[tuple[Key, Key | None]]:
    last = len(source.fences[0]) - 1
    return [
        (source.fence(n), None if n == last else source.fence(n + 1)) for n in pages_seen(source, index_map)
    ]


def seen(source: Ordered, index_map: IndexMap, shape: Shape) -> Iterator[Entries]:
    """The entries that a space of this `shape` sees, from only the pages that may hold some."""
    return (Partition(source, index_map, *keys).read(shape) for keys in _page_keys(source, index_map))


def _rearranged(source: Ordered, index_map: IndexMap, shape: Shape, memory: int) -> Ordered:
    batches = seen(source, index_map, shape)
    arrange = spooled if keeps_order(index_map) else in_order
    made = arrange(batches, Sparse(shape, source.dtype, source.fill, source.label), memory, source.page)
    made.is_process_local = True
    return made
