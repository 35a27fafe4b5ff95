"""The stage that reads sources once, in pieces, for tasks that would each have read them again."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from ndfold.ir.indexing import Box, Shape, slowest_first
from ndfold.monitoring.meter import THREAD
from ndfold.runtime.context import TaskContext
from ndfold.runtime.graph import Graph, Key
from ndfold.runtime.spilling import spilled
from ndfold.stages.stage import THREAD_OVERHEAD, Intermediate, Residence, Stage
from ndfold.storage.protocol import Stored
from ndfold.storage.read_costs import ReadCounter


class Piece(NamedTuple):
    source: Stored
    index: Shape  # type: ignore[assignment]
    box: Box
    after: int = 0  # it is read only when so many of the readers have ended

    @property
    def nbytes(self) -> int:
        return math.prod(map(len, self.box)) * self.source.dtype.itemsize


@dataclass(eq=False)
class SharedRead(Stage):
    """Dask drops a piece when its last reader ends, and no piece is read long before its first one starts.

    So at most `window` bytes wait in memory, however large the sources are.
    """

    copies: Mapping[Stored, Intermediate]  # what the readers get in place of each source
    pieces: Sequence[Piece]
    readers: Sequence[tuple[Stage, Shape]]  # tasks of later stages, in the order in which they are to run
    window: int

    def __post_init__(self) -> None:
        self.inputs, self.outputs = list(self.copies), list(self.copies.values())
        self.task_count = len(self.pieces)
        self._largest = max(self.pieces, key=lambda piece: piece.nbytes).nbytes

    @property
    def label(self) -> str:
        return "read"

    def needs(self, task: Box | None = None) -> Iterator[tuple[Stored, Box]]:
        for source, copy in self.copies.items():
            yield source, tuple(range(edges[0], edges[-1]) for edges in copy.cuts)

    def reads(self) -> Iterator[tuple[Stored, Box]]:
        return ((piece.source, piece.box) for piece in self.pieces)

    def memory(self, threads: int) -> int:
        opened = max(source.handle_bytes(self._largest) for source in self.inputs)
        return min(threads, self.task_count) * (THREAD_OVERHEAD + opened + self._largest)

    def output_memory(self, output: Intermediate, workers: int) -> int:
        return self.window // len(self.outputs)

    def add_tasks(self, graph: Graph) -> None:
        name, context = self.task_name(graph), graph.context(self.label)
        barriers = self._barriers(graph)
        numbers = {source: n for n, source in enumerate(self.copies)}
        for source, index, box, after in self.pieces:
            spills = self.copies[source].residence is Residence.SPILLED
            awaited = [barriers[after]] if after else []
            key = graph.add(
                (name, numbers[source], *index), _read, context, source, box, spills, inputs=awaited
            )
        graph.verify_before(key, self.needs())
        for source, copy in self.copies.items():
            graph.provide(copy, name, copy.cuts, numbers[source])

    def _barriers(self, graph: Graph) -> dict[int, Key]:
        """For each count that a piece waits for, a task that ends after so many of the readers."""
        barriers: dict[int, Key] = {}
        ended, name = 0, graph.name(self, "read-ready")
        for count in sorted({piece.after for piece in self.pieces} - {0}):
            readers = [(stage.task_name(graph), *index) for stage, index in self.readers[ended:count]]
            if graph.remote:  # so that their results need not move to one worker
                readers = [graph.add_barrier((name, ended, n), [key]) for n, key in enumerate(readers)]
            barriers[count] = graph.add_barrier(
                (name, count), [*readers, *([barriers[ended]] if ended else [])]
            )
            ended = count
        return barriers

    @property
    def bytes_read(self) -> int:
        return sum(ReadCounter(piece.source).add(piece.box).nbytes for piece in self.pieces)


def _read(context: TaskContext, source: Stored, box: Box, spills: bool, *_: None) -> Any:
    with context.running(lambda: ", ".join(f"{r.start}:{r.stop}" for r in box)):
        start = perf_counter()
        values = source.load(box, slowest_first(source.strides))
        THREAD.counts.read_seconds += perf_counter() - start
        return spilled(values, context.limiter) if spills else values
