"""The threshold splitter: halving a pass's grid of blocks into tasks, as ND4J's fork/join did.

Every split, here and inside a task, is a cut by `halves`. So a task is always a whole subtree
of one fixed merge tree, and how the work is shared out changes no bit of the result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple

from ndfold.backends.fused_loop import FusedLoop, cost
from ndfold.ir.indexing import Axes, Box, Shape, volume
from ndfold.ir.node import Expr
from ndfold.plan.passes import BlockProgram, Pass
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import Cuts

# A task costs Dask 1 to 2 ms, and covers at least this many elements where there are so many.
SMALLEST_TASK = 2**22
# Tasks stay under a second or so, for progress and retries, until there would be too many.
LARGEST_TASK = 2**27
TASKS_PER_THREAD = 4
PLAIN_TASK = 2**28  # in bytes: some 10 ms of plain work. Sharing that out more finely only costs
_OPS_PER_BYTE = 8  # that a core does while it reads
USUAL_TASKS = 4096
MAX_TASKS = 2**20
LARGE_STATE = 2**20  # in bytes


def halves(span: Box, merged: Axes) -> tuple[Box, Box] | None:
    """A node's children in the merge tree: it is cut along its slowest merged axis."""
    for axis, blocks in enumerate(span):
        if len(blocks) > 1 and axis in merged:
            half, before, after = len(blocks) // 2, span[:axis], span[axis + 1 :]
            return (*before, blocks[:half], *after), (*before, blocks[half:], *after)
    return None


def default_threshold(work: Pass, threads: int, on_device: bool, writes: bool) -> int:
    """A device is so much faster, and its blocks so much larger, that its tasks scale with them."""
    routine, each = work.routine, TASKS_PER_THREAD
    size = math.prod(routine.shape) // routine.spread
    scale = max(math.prod(routine.block) // routine.spread // 2**20, 1) if on_device else 1
    if not on_device and not writes and (effort := _plain_effort(work)) is not None:
        each = min(max(effort // (PLAIN_TASK * threads), 1), each)
    shared_out = -(-size // (each * threads))
    return max(min(max(shared_out, SMALLEST_TASK * scale), LARGEST_TASK * scale), 2 * size // USUAL_TASKS)


def _plain_effort(work: Pass) -> int | None:
    """A pass's time as that of reading so many bytes, if it only runs kernels on local, raw data."""
    routine = work.routine
    raw = (isinstance(s, Expr | InMemory) or (s.files and not s.storage_chunks) for s in work.sources)
    if not routine.native or not all(raw):
        return None
    fused_loops = (step for step in routine.each_block.steps if isinstance(step, FusedLoop))
    arithmetic = sum(
        volume(routine.shape, fused_loop.axes) * cost(fused_loop.body) for fused_loop in fused_loops
    )
    return max(work.bytes_read, arithmetic // _OPS_PER_BYTE)


class Split(NamedTuple):
    """How many times the grid is halved along each axis."""

    routine: BlockProgram
    depths: tuple[int, ...]

    @classmethod
    def by_thresholds(cls, routine: BlockProgram, elements: int, tads: int) -> Split:
        split = cls(routine, (0,) * len(routine.shape))
        while math.prod(split.extent) > elements * routine.spread:
            across = volume(split.extent, split.kept) > tads
            first, second = (split.kept, split.merged) if across else (split.merged, split.kept)
            finer = split.halved(first) or split.halved(second)
            if finer is None:
                break
            split = finer
        return split

    @property
    def merged(self) -> list[int]:
        return sorted(self.routine.merged)

    @property
    def kept(self) -> list[int]:
        """The axes across which output slices (ND4J's TADs) are independent, where blocks cut."""
        return [a for a, n in enumerate(self.routine.grid) if a not in self.routine.merged and n > 1]

    @property
    def blocks(self) -> Shape:
        """The most blocks that a task has along each axis."""
        return tuple(-(-n // 2**depth) for n, depth in zip(self.routine.grid, self.depths, strict=True))

    @property
    def extent(self) -> Shape:
        return tuple(map(min, map(int.__mul__, self.blocks, self.routine.block), self.routine.shape))

    @property
    def counts(self) -> Shape:
        """How many tasks there are along each axis."""
        return tuple(min(n, 1 << depth) for n, depth in zip(self.routine.grid, self.depths, strict=True))

    @property
    def tasks(self) -> int:
        return math.prod(self.counts)

    @property
    def state_bytes(self) -> int:
        """What a task hands on to be merged."""
        partial = volume(self.counts, self.merged) > 1
        return volume(self.blocks, self.kept) * self.routine.states.nbytes if partial else 0

    @property
    def merge_levels(self) -> int:
        """How many levels of the tree one merging task covers. Large states should not wait."""
        return 1 if self.state_bytes > LARGE_STATE else 3

    def halved(self, axes: Iterable[int]) -> Split | None:
        """Halved once more along the slowest of `axes` that can be."""
        for axis in axes:
            if self.blocks[axis] > 1:
                return Split(self.routine, tuple(d + (a == axis) for a, d in enumerate(self.depths)))
        return None

    def cuts(self) -> Cuts:
        """Where tasks start along each axis, in blocks."""
        found = []
        for n, depth in zip(self.routine.grid, self.depths, strict=True):
            edges = [0, n]
            for _ in range(depth):
                edges = sorted({*edges, *((a + b) // 2 for a, b in itertools.pairwise(edges))})
            found.append(tuple(edges))
        return tuple(found)
