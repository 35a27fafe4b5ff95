"""A grid of blocks, and the programs that run on each."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ndfold.backends.discovery import named
from ndfold.backends.fused_loop import FusedLoop
from ndfold.backends.interpreter import StateLayout
from ndfold.backends.library import BY_BLAS
from ndfold.backends.schedule import Schedule
from ndfold.ir.indexing import Axes, Box, Shape, axes_of, volume
from ndfold.ir.ops import Op
from ndfold.stages.halos import Read, ReadGroup


@dataclass(frozen=True, eq=False)
class BlockProgram:
    """All that a worker needs in order to compute any block. It serves any sources of one layout."""

    backend: str
    shape: Shape
    block: Shape
    phase: Shape  # how much the first block along each axis falls short
    merged: Axes  # the reduced axes that blocks cut
    reads: tuple[Read, ...]
    groups: tuple[ReadGroup, ...]  # of the reads that share one read of their source
    states: StateLayout
    each_block: Schedule
    merge: Schedule
    finish: Schedule
    token: str  # the same wherever this program goes, and quicker to compare
    spread: int = 1  # how many positions, along axes of ranks and bins, stand for one element of data
    leaf: int = 0  # if its blocks merge into a state in place: the most that a leaf of the merge tree has
    is_resident: bool = False  # its data is on its backend's device
    wanted: NDArray[np.bool_] | None = None  # which blocks need reading. It broadcasts to the grid

    @cached_property
    def grid(self) -> Shape:
        """How many blocks there are along each axis. An empty axis has one."""
        return grid_of(self.shape, self.block, self.phase)

    @cached_property
    def native(self) -> bool:
        """Whether folding and merging leave nothing to NumPy."""
        return self.each_block.native and self.merge.native

    @cached_property
    def calls_blas(self) -> bool:
        return any(
            i.op is Op.LIBRARY and i.attr.name in BY_BLAS for i in self.each_block.program.instructions
        )

    @cached_property
    def only_copies(self) -> bool:
        """Whether a block's one result is a tile just as it is read."""
        code = self.each_block.program.instructions
        return [i.op for i in code] == [Op.READ, Op.OUTPUT] and code[0].attr.axes == code[1].attr.axes

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        return self.each_block, self.merge, self.finish

    def edge(self, axis: int, blocks: int) -> int:
        """Where so many blocks end along an axis."""
        return min(max(blocks * self.block[axis] - self.phase[axis], 0), self.shape[axis])

    def touched(self, box: Box) -> Box:
        """The blocks that hold a gapless box of positions."""
        ends = zip(box, self.phase, self.block, strict=True)
        return tuple(range((span[0] + p) // n, (span[-1] + p) // n + 1) for span, p, n in ends)

    def blocks_of(self, axis: int, span: range) -> list[range]:
        """A gapless span of positions, cut where blocks end. An empty one still takes a block."""
        if not span:
            return [span]
        first, last = ((end + self.phase[axis]) // self.block[axis] for end in (span[0], span[-1]))
        edges = [span.start, *(self.edge(axis, n + 1) for n in range(first, last)), span.stop]
        return [range(a, b) for a, b in itertools.pairwise(edges)]

    def elements(self, span: Box) -> Box:
        """The positions that a box of blocks covers."""
        return tuple([range(self.edge(a, r.start), self.edge(a, r.stop)) for a, r in enumerate(span)])

    def largest_reads(self) -> list[tuple[int, int]]:
        """The number of a source and the most elements that it gives at once, for each read and group."""
        tiles = [(read.source, volume(self.block, axes_of(read.index_map))) for read in self.reads]
        return tiles + [(group.source, group.largest_read) for group in self.groups]

    def is_wanted(self, block: Box) -> bool:
        """Whether a block may have an element of one of its groups."""
        if self.wanted is None:
            return True
        return bool(
            self.wanted[tuple(span.start % n for span, n in zip(block, self.wanted.shape, strict=True))]
        )

    def ungrouped(self) -> BlockProgram:
        return replace(self, groups=()) if self.groups else self

    def kernels(self) -> list[str]:
        loops = (step for each in self.schedules for step in each.steps if isinstance(step, FusedLoop))
        return [text for loop in loops for text in named(self.backend).sources(loop, self.block)]


def grid_of(shape: Shape, block: Shape, phase: Shape) -> Shape:
    return tuple(max(-(-(n + p) // length), 1) for n, length, p in zip(shape, block, phase, strict=True))
