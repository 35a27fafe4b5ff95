"""The stage that copies staged tiles into their target, so that each stored chunk has one writer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ndfold.errors import Remedy
from ndfold.ir.indexing import IndexMap, Shape, slowest_first
from ndfold.runtime.context import TaskContext
from ndfold.runtime.graph import Graph
from ndfold.stages.blocks import grid_of
from ndfold.stages.map_reduce.splitter import TASKS_PER_THREAD, USUAL_TASKS
from ndfold.stages.stage import Stage
from ndfold.storage import journal
from ndfold.storage.pieces import run_length
from ndfold.storage.protocol import Stored
from ndfold.storage.staging import Staged

LARGE_TARGET = 2**22  # in bytes
SHORT_WRITE_BYTES = 2**10  # a call for each of these takes longer than staging and copying


@dataclass(eq=False)
class Copy(Stage):
    """Copies the staging file of the request `number` into `target`, once tasks have filled it."""

    number: int
    staged: Staged
    target: Stored
    all_threads: int  # of all workers
    is_filled: bool = False  # an earlier plan has filled the staging file

    def __post_init__(self) -> None:
        tiles = self.staged.tiles
        self.task_count = min(tiles, max(TASKS_PER_THREAD * self.all_threads, min(tiles // 16, USUAL_TASKS)))
        self.memory_use = f"writing the chunks of {self.target.label}", Remedy.SHRINK_CHUNKS

    @property
    def label(self) -> str:
        return "store-tiles"

    def memory(self, threads: int) -> int:
        tile = math.prod(self.staged.largest_tile) * self.staged.dtype.itemsize
        return min(threads, self.task_count) * (tile + self.target.handle_bytes(tile))

    def add_tasks(self, graph: Graph) -> None:
        shared = graph.context(self.label), graph.targets[self.number], self.target, self.is_filled
        name, writers = self.task_name(graph), graph.writers[self.number]
        assert writers or self.is_filled, "the stage that fills it must come first"
        filled = [graph.add_barrier((graph.name(self, "store-ready"), 0), writers)] if writers else []
        graph.writers[self.number] = [
            graph.add((name, i), _copy, *shared, range(i, self.staged.tiles, self.task_count), inputs=filled)
            for i in range(self.task_count)
        ]


def _copy(
    context: TaskContext, staged: Staged, target: Stored, is_journal: bool, numbers: range, *_: None
) -> None:
    def until_stopped() -> Iterator[int]:
        for number in numbers:
            context.limiter.check()
            yield number

    with context.running(lambda: f"{len(numbers)} of {staged.tiles} tiles") as cleanup:
        if is_journal:
            cleanup.enter_context(journal.copying(staged))
        staged.copy_into(target, until_stopped())


def block_in_target(block: Shape, index_map: IndexMap) -> Shape:
    return tuple(1 if seen.axis is None else block[seen.axis] for seen in index_map)


def suits(target: Stored, shape: Shape, block: Shape, phase: Shape, index_map: IndexMap) -> bool:
    """Whether tasks can write such blocks straight into `target`.

    They must not share a stored chunk, nor fill a large array a few bytes at a time, as columns do a file
    of rows.
    """
    if target.storage_chunks is None:
        run = run_length(block_in_target(block, index_map), target.shape, slowest_first(target.strides))
        return target.nbytes <= LARGE_TARGET or run * target.dtype.itemsize >= SHORT_WRITE_BYTES
    grid = grid_of(shape, block, phase)
    return not any(
        seen.axis is not None and grid[seen.axis] > 1 and (block[seen.axis] % n or phase[seen.axis] % n)
        for seen, n in zip(index_map, target.storage_chunks, strict=True)
    )
