"""Sources that a pass makes from its other sources as it reads them.

A feed knows its parts by their numbers among the pass's sources. `runtime/feeding.py` reads it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, IndexMap, Shape, axes_of, dense_strides, footprint, volume
from ndfold.ir.ops import Op
from ndfold.storage.pieces import Cuts, overlaps
from ndfold.storage.protocol import Stored

if TYPE_CHECKING:
    from ndfold.plan.passes import BlockProgram

WINDOW = 2**20  # the most elements that are read at once in order to pick some of them

MOST_COMPUTED = 2**17  # positions that a reshape lists at once

Touched = Iterator[tuple[int, Box]]


@dataclass(eq=False)
class VirtualSource(Stored):
    shape: Shape
    dtype: DType
    parts: tuple[int, ...]

    def touched(self, box: Box, sources: Sequence[Any]) -> Touched:
        """Boxes of its parts that hold all that `box` needs."""
        raise NotImplementedError

    def requests(self, elements: int) -> list[tuple[int, int]]:
        """The most elements that it reads at once from each part, for a box of so many."""
        return [(part, elements) for part in self.parts]


@dataclass(eq=False)
class Concatenated(VirtualSource):
    axis: int
    cuts: Cuts

    def touched(self, box: Box, sources: Sequence[Any]) -> Touched:
        return ((self.parts[index[self.axis]], within) for index, within, _ in overlaps(self.cuts, box))


@dataclass(eq=False)
class Regrouped(VirtualSource):
    """See `Regroup`. A second part lists positions. A stored chunk spans `chunk` flat positions."""

    axes: slice
    old: Shape
    chunk: int
    faster: tuple[int, ...]  # the other axes of its first part, along which that lies closer together

    def handle_bytes(self, box_bytes: int) -> int:
        # A window and what is picked from it, and a few integers for each position.
        listed = min(box_bytes // self.dtype.itemsize, math.prod(self.shape[self.axes]))
        listed = listed if len(self.parts) > 1 else min(listed, MOST_COMPUTED)
        whole = math.prod(self.shape) // math.prod(self.shape[self.axes]) * math.prod(self.old)
        window = max(box_bytes, min(WINDOW, whole) * self.dtype.itemsize)
        return window + 2 * box_bytes + 32 * listed

    def requests(self, elements: int) -> list[tuple[int, int]]:
        return super().requests(max(elements, WINDOW))

    def touched(self, box: Box, sources: Sequence[Any]) -> Touched:
        group = box[self.axes]
        if len(self.parts) > 1:
            yield self.parts[1], group
            listed = sources[self.parts[1]].view(group)
            first, last = int(listed.min()), int(listed.max())
        else:
            strides = dense_strides(self.shape[self.axes])
            first, last = (sum(r[end] * s for r, s in zip(group, strides, strict=True)) for end in (0, -1))
        for inner in flat_boxes(self.old, first, last + 1):
            yield self.parts[0], self.inner(box, inner)

    def inner(self, box: Box, group: Box) -> Box:
        return (*box[: self.axes.start], *group, *box[self.axes.stop :])


@dataclass(eq=False)
class Viewed(VirtualSource):
    """A view of a source, which needs no routine."""

    index_map: IndexMap

    def touched(self, box: Box, sources: Sequence[Any]) -> Touched:
        yield self.parts[0], footprint(self.index_map, box)


@dataclass(eq=False)
class Evaluated(VirtualSource):
    """An expression. `index_map` lead from its routine's domain into it, and the routine reads `parts`."""

    routine: BlockProgram
    index_map: IndexMap

    def handle_bytes(self, box_bytes: int) -> int:
        return self.routine.each_block.allocated_bytes

    def requests(self, elements: int) -> list[tuple[int, int]]:
        return [
            (self.parts[n], volume(self.routine.block, axes_of(index_map)))
            for n, index_map in self.routine.reads
        ]

    def domain(self, box: Box) -> Box:
        """The least gapless box of the domain that can give `box`."""
        wanted = {axis: span for (axis, _, _), span in zip(self.index_map, box, strict=True)}
        return tuple(
            range(n)
            if axis in self._folded or axis not in wanted
            else range(wanted[axis][0], wanted[axis][-1] + 1)
            for axis, n in enumerate(self.routine.shape)
        )

    @cached_property
    def _folded(self) -> set[int]:
        code = self.routine.each_block.program.instructions
        spans = [i.attr if i.op is Op.SIZE else i.attr.axes for i in code if i.op in (Op.SIZE, Op.FOLD)]
        return set[int]().union(*spans, *(i.attr.folded | i.attr.across for i in code if i.op is Op.LIBRARY))

    def touched(self, box: Box, sources: Sequence[Any]) -> Touched:
        domain = self.domain(box)
        return (
            (self.parts[n], footprint(index_map, domain, windowed=True))
            for n, index_map in self.routine.reads
        )


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest boxes that hold these flat positions, in order."""
    strides = dense_strides(shape)
    while start < stop:
        axis = next(k for k, stride in enumerate(strides) if not start % stride and stride <= stop - start)
        place = [start // stride % n for stride, n in zip(strides, shape, strict=True)]
        count = min((stop - start) // strides[axis], shape[axis] - place[axis])
        before = (range(i, i + 1) for i in place[:axis])
        yield (*before, range(place[axis], place[axis] + count), *map(range, shape[axis + 1 :]))
        start += count * strides[axis]


def reached(sources: Sequence[Any], number: int, box: Box) -> Touched:
    """Boxes of the sources, other than feeds, that a box of one source needs."""
    pending, seen = [(number, box)], set()
    while pending:
        number, box = each = pending.pop()
        if all(box) and each not in seen:
            seen.add(each)
            if isinstance(sources[number], VirtualSource):
                pending += sources[number].touched(box, sources)
            else:
                yield each


def cuts_along(shape: Shape, axis: int, lengths: Sequence[int]) -> Cuts:
    edges = tuple(itertools.accumulate(lengths, initial=0))
    return tuple(edges if k == axis else (0, n) for k, n in enumerate(shape))
