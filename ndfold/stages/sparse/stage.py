"""The sparse stage: a task for each partition of a pattern, and one that assembles what they find."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import getitem
from typing import Any, NamedTuple

from dask.task_spec import List, Task, TaskRef

from ndfold.backends.discovery import named
from ndfold.ir.indexing import IndexMap, Shape
from ndfold.runtime.context import TaskContext
from ndfold.runtime.graph import Graph, Key
from ndfold.sizes import counted, size_text
from ndfold.stages.sparse.factors import Factor
from ndfold.stages.sparse.partitions import (
    WHOLE,
    Partition,
    Partitioning,
    Span,
    pages_seen,
    partition_reads,
    partitioning,
    rearranged,
    span_count,
)
from ndfold.stages.sparse.sort import SparseIntermediate, argument
from ndfold.stages.sparse.tasks import SparseSpec, Work, run_spans
from ndfold.stages.stage import Intermediate, Stage
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.entries import keeps_order
from ndfold.storage.sparse.sorting import SORTING_COPIES
from ndfold.storage.sparse.sources import Ordered, Sparse

PARTITIONS_PER_THREAD = 2  # that are in flight while results are streamed

# Given the backend, the factors and all that the tasks found, in order, it gives the outputs' values.
Assemble = Callable[..., Sequence[Any]]


class Sizes(NamedTuple):
    """The bytes that a stage holds, if it takes a `batch` of so many entries at a time."""

    batch: int
    task: int  # in each running task
    returned: int  # in what one task returns
    returned_in_all: int
    result: int = 0  # where those are assembled


@dataclass(frozen=True)
class SparseSummary:
    """One read of the stored values of sparse arrays."""

    reductions: tuple[str, ...]
    shape: Shape
    entries: int
    tasks: int
    bytes_read: int
    sorts: bool

    def __str__(self) -> str:
        return (
            f"{', '.join(self.reductions)} over the {counted(self.entries, 'stored value')} of sparse "
            f"{self.shape}{', sorted first' if self.sorts else ''}: {counted(self.tasks, 'task')}, "
            f"reads {size_text(self.bytes_read)}"
        )


@dataclass(eq=False)
class SparseStage(Stage):
    """Runs `work` on the entries of its `operands`, in C order over `shape`.

    A stage that `is_streamed` cannot be part of one graph, because the client must send its partitions or
    take their results a few at a time. It runs at a point of replanning.
    """

    names: Sequence[str] = field()
    full_shape: Shape  # as users see it
    shape: Shape
    operands: Sequence[tuple[Sparse, IndexMap]]
    factors: Sequence[Factor]
    work: Work
    sizes: Sizes
    assemble: Assemble
    outputs: Sequence[Intermediate] = field()
    backend: str
    sorting_room: int
    remote: bool
    is_streamed: bool = False
    longest_span: int = 1
    is_batchwise: bool = False  # its work may be called for each batch, rather than for each span

    memory_use = (
        "the sparse blocks in progress and their dense operands",
        "Raise the limit, or save the sparse array in smaller chunks.",
    )

    def __post_init__(self) -> None:
        self.inputs: list[Stored] = [array for array in self.arrays if isinstance(array, Intermediate)]
        # A slice of an operand reads only the pages that may hold some of it.
        pages = [(array, pages_seen(array, index_map)) for array, index_map in self.operands]
        self.task_count = span_count(sum(len(seen) for _, seen in pages), self.longest_span)
        self.entries = sum(array.entries_in(seen) for array, seen in pages)
        self._entry_bytes = sum(array.entries_in(seen) * array.entry_bytes for array, seen in pages)
        self.sorts = any(rearranged(self.operands, self.shape))

    @property
    def arrays(self) -> list[Stored]:
        return [*(array for array, _ in self.operands), *(factor.array for factor in self.factors)]

    def unstreamed(self) -> SparseStage:
        """The stage as part of one graph, which then carries all its entries that are in memory."""
        stage = replace(self, is_streamed=False)
        sent = (array for array in self.arrays if isinstance(array, Ordered) and not array.is_in_files)
        stage.inputs += [column for array in sent for column in array.columns]
        return stage

    @property
    def bytes_read(self) -> int:
        factors = sum(factor.bytes_read for factor in self.factors)
        return factors + partition_reads(self.operands, self.shape, self.sorting_room)

    @property
    def runs_alone(self) -> bool:
        return self.is_streamed

    def source_labels(self) -> list[str]:
        return [array.label for array, _ in self.operands]

    def memory(self, threads: int) -> int:
        sizes = self.sizes
        each = sizes.task + (sizes.returned * PARTITIONS_PER_THREAD if self.is_streamed else 0)
        tasks = max(min(threads, self.task_count), 1) * each + sum(factor.nbytes for factor in self.factors)
        tasks -= sum(self.output_memory(output, 1) for output in self.outputs)  # which do not exist yet
        if self.remote and self.is_streamed:  # then the client sorts and assembles
            return max(tasks, 0)
        tasks += sizes.result
        tasks += 0 if self.is_streamed else sizes.returned_in_all
        if not self.sorts:
            return tasks
        sorting = min(self.sorting_room, SORTING_COPIES * self._entry_bytes)
        if len(self.operands) == 1:  # the sorted entries stay in memory only if they could be sorted there
            return max(sorting, tasks + (self._entry_bytes if sorting < self.sorting_room else 0))
        return max(sorting, tasks + min(self.sorting_room // 2, self._entry_bytes))

    def output_memory(self, output: Intermediate, workers: int) -> int:
        if isinstance(output, SparseIntermediate):
            return 0 if self.remote and self.is_streamed else output.stored_bytes
        return output.nbytes

    def task_name(self, graph: Graph) -> str:
        return graph.name(self, f"{self.label}-sparse")

    def add_tasks(self, graph: Graph) -> None:
        factors = [
            factor.add_to(graph, (graph.name(self, "factor"), n)) for n, factor in enumerate(self.factors)
        ]
        if self.sorts or not all(isinstance(array, Ordered) for array, _ in self.operands):
            found = self._add_after_sorting(graph, factors)
        else:
            found = self.add_spans(graph, self.spans(), factors)
        context = graph.context(self.label, self.backend)
        whole = graph.name(self, f"{self.label}-assemble"), 0
        maps = [factor.index_map for factor in self.factors]
        graph.add(whole, _assemble, context, self.assemble, maps, inputs=[*factors, *found])
        for n, output in enumerate(self.outputs):
            name = f"{graph.name(self, f'{self.label}-result')}-{n}"
            graph.add(graph.provide_whole(output, name), getitem, TaskRef(whole), n)

    def spans(self) -> list[Span]:
        """One for each task. Operands in another order are sorted now."""
        return partitioning(self.operands, self.shape, self.sorting_room).spans(self.longest_span)

    def add_spans(self, graph: Graph, spans: Sequence[Span], factors: Sequence[Key]) -> list[Key]:
        def given(span: Span) -> Any:
            if not graph.remote:
                return [span]
            if self.is_streamed:
                return [[[each.portable() for each in parts] for parts in span]]
            return List(List(*(List(*(_sent_once(graph, each) for each in parts)) for parts in span)))

        spec, name = self._spec(graph), self.task_name(graph)
        return [
            graph.add((name, n), run_spans, spec, given(span), inputs=factors) for n, span in enumerate(spans)
        ]

    def _add_after_sorting(self, graph: Graph, factors: Sequence[Key]) -> list[Key]:
        """How many partitions the sort will give is not known yet, so each task takes a share of them."""
        spec, name, count = self._spec(graph), self.task_name(graph), self.task_count
        key = graph.name(self, f"{self.label}-sort"), 0
        arrays = List(*(argument(graph, array) for array, _ in self.operands))
        maps = [index_map for _, index_map in self.operands]
        inputs = [graph.add(key, _partitioning, arrays, maps, self.shape, self.sorting_room), *factors]
        return [
            graph.add((name, n), _run_share, spec, (self.longest_span, n, count), inputs=inputs)
            for n in range(count)
        ]

    def _spec(self, graph: Graph) -> SparseSpec:
        maps = tuple(factor.index_map for factor in self.factors)
        return SparseSpec(
            graph.context(self.label, self.backend), self.work, self.shape, maps, self.sizes.batch
        )

    def summary(self) -> SparseSummary:
        sorts = not all(keeps_order(index_map) for _, index_map in self.operands)
        return SparseSummary(
            tuple(self.names), self.full_shape, self.entries, self.task_count, self.bytes_read, sorts
        )


def _sent_once(graph: Graph, part: Partition) -> Any:
    """An argument that reaches a task as `part`. A graph's stages share the entries that it sends."""
    if not part.source.is_process_local:
        return part
    key = graph.name((part.source, part.extent), "entries"), 0
    if key not in graph.tasks:
        graph.add_value(key, part.portable().source)
    return Task(None, Partition, TaskRef(key), part.index_map, WHOLE)


def _partitioning(
    arrays: Sequence[Sparse], maps: Sequence[IndexMap], shape: Shape, room: int
) -> Partitioning:
    return partitioning(list(zip(arrays, maps, strict=True)), shape, room)


def _run_share(
    spec: SparseSpec, share: tuple[int, int, int], whole: Partitioning, *factors: Any
) -> list[Any]:
    return run_spans(spec, whole.spans(*share), *factors)


def _assemble(
    context: TaskContext, assemble: Assemble, maps: Sequence[IndexMap], *values: Any
) -> Sequence[Any]:
    assert context.backend is not None
    found: Iterator[Any] = itertools.chain.from_iterable(values[len(maps) :])
    with context.running(lambda: "results"):
        return assemble(named(context.backend), list(zip(values, maps, strict=False)), found)
