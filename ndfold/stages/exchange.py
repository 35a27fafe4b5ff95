"""The stages in which each piece of the result takes a slice from every run of an earlier result.

An earlier stage puts each run in order by itself. The runs wait in memory or on disk, and a task is handed
only its slices of them, so a worker never needs more than a few runs' worth of memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import TaskRef

from ndfold.backends.sorting import ORDER_BYTES, sort_in_place, sorted_with_order
from ndfold.ir.indexing import Box, Shape
from ndfold.runtime.context import TaskContext
from ndfold.runtime.graph import Graph, Key
from ndfold.runtime.partitions import Partitioned, PieceFormat
from ndfold.runtime.spilling import boxes_of, spilled
from ndfold.sizes import counted, size_text
from ndfold.stages.stage import THREAD_OVERHEAD, Intermediate, Stage
from ndfold.storage.pieces import cells, regular_cuts
from ndfold.storage.protocol import Stored, Values

Combine = Callable[..., Values]  # takes a piece's bounds, and its slices of each column end to end


class ExchangeSummary(NamedTuple):
    action: str
    runs: int
    tasks: int
    bytes_exchanged: int
    bytes_read: int
    reductions: tuple[str, ...] = ()

    def __str__(self) -> str:
        return (
            f"{self.action} {counted(self.runs, 'run')}: {counted(self.tasks, 'task')}, "
            f"exchanges {size_text(self.bytes_exchanged)}, reads {size_text(self.bytes_read)}"
        )


@dataclass(eq=False)
class Exchange(Stage):
    """The `columns` have one shape: some axes that are handled apart, the runs, a run, and a row's axes.

    The output has the last column's dtype, and `length` rows in the place of the runs. A lane is one
    position along the axes before them. Its table of bounds has, for each piece of the output, the start
    and the stop of that piece's slice in each run.
    """

    columns: Sequence[Intermediate]
    axis: int  # of the runs
    length: int

    memory_use = "the pieces of an exchange", "Raise the limit."

    def __post_init__(self) -> None:
        runs, axis = self.columns[-1], self.axis
        self.lanes, self.row = runs.shape[:axis], runs.shape[axis + 2 :]
        self.runs, self.run = runs.shape[axis : axis + 2]
        shape = (*self.lanes, self.length, *self.row)
        cuts = regular_cuts(shape, (*[1] * axis, self.run, *self.row))
        self.output = Intermediate.exchanged(shape, runs.dtype)
        self.output.cuts = cuts
        if math.prod(self.lanes) == 1:  # no reader cuts across the pieces, so it takes them a block at a time
            self.output.order = None
        self.inputs, self.outputs = list(self.columns), [self.output]
        self.task_count = math.prod(len(edges) - 1 for edges in cuts)

    @property
    def taken_rows(self) -> int:
        """The most that one task takes from the runs."""
        return self.run

    def working_bytes(self) -> int:
        """What `combine` allocates for each row that it is given."""
        raise NotImplementedError

    def add_bounds(self, graph: Graph, lane: Shape) -> Key:
        raise NotImplementedError

    def combine(self, rows: range) -> Combine:
        """The function that makes these rows of the output."""
        raise NotImplementedError

    def memory(self, threads: int) -> int:
        row = math.prod(self.row) * sum(each.dtype.itemsize for each in self.columns)
        task = THREAD_OVERHEAD + self.taken_rows * (2 * row + self.working_bytes())
        return min(threads, self.task_count) * task

    @property
    def part_count(self) -> int:
        return self.task_count * sum(len(each.cuts[self.axis]) - 1 for each in self.columns)

    def add_tasks(self, graph: Graph) -> None:
        output, context = self.output, graph.context(self.label)
        order = tuple(range(len(output.shape)))
        made = Partitioned(self.task_name(graph), output.cuts, PieceFormat(output.dtype, order))
        tables = {lane: TaskRef(self.add_bounds(graph, lane)) for lane in np.ndindex(self.lanes)}
        for index, box in cells(output.cuts):
            lane, number = index[: self.axis], index[self.axis]
            wanted = (*box[: self.axis], *map(range, (self.runs, self.run, *self.row)))
            parts = [
                graph.part(key, _slices, place, lane, tables[lane], number)
                for column in self.columns
                for key, place in graph.pieces(column, wanted)
            ]
            how = self.combine(box[self.axis]), len(self.columns), box, not output.in_memory
            graph.add((made.name, *index), _piece, context, *how, tables[lane], number, *parts)
        output.provide(graph, made)

    @property
    def bytes_read(self) -> int:
        return sum(each.nbytes for each in self.columns if not each.in_memory)

    def summary(self) -> ExchangeSummary:
        exchanged, runs = sum(each.nbytes for each in self.columns), math.prod(self.lanes) * self.runs
        return ExchangeSummary(self.label, runs, self.task_count, exchanged, self.bytes_read)


def _slices(piece: Any, place: Box, lane: Shape, table: Values, number: int) -> list[Values]:
    """What one piece of the output takes from the runs in one piece of a column."""
    runs, _, *row = place[len(lane) :]
    own = [range(i - span.start, i - span.start + 1) for i, span in zip(lane, place, strict=False)]
    bounds = enumerate(table[number, runs.start : runs.stop].tolist())
    return boxes_of(piece, [(*own, range(i, i + 1), range(*ends), *row) for i, ends in bounds])


def _piece(
    context: TaskContext,
    combine: Combine,
    columns: int,
    box: Box,
    spills: bool,
    table: Values,
    number: int,
    *parts: list[Values],
) -> Any:
    with context.running(lambda: ", ".join(f"{r.start}:{r.stop}" for r in box)):
        values = combine(table[number], *_joined(parts, columns, len(table[number]))).reshape(
            [*map(len, box)]
        )
        return spilled(values, context.limiter) if spills else values


def _joined(parts: Sequence[list[Values]], columns: int, runs: int) -> Iterator[Values]:
    """Each column's slices, flat and end to end."""
    slices = [each.reshape(-1) for part in parts for each in part]
    return (np.concatenate(slices[n * runs :][:runs]) for n in range(columns))


@dataclass(eq=False)
class MergeRuns(Exchange):
    """Merges sorted runs. The first column has their keys, and any second goes along with those.

    The last key of every few is a sample. Sorted, the samples say where each piece starts in every run to
    within that spacing, whatever the keys are. A task sorts its slices, and drops the few that are over.
    """

    samples: Intermediate

    def __post_init__(self) -> None:
        super().__post_init__()
        self.inputs = [*self.columns, self.samples]
        self.spacing = self.run // self.samples.shape[-1]

    @property
    def label(self) -> str:
        return "merge"

    @property
    def taken_rows(self) -> int:
        return self.run + 2 * (self.runs + 1) * self.spacing

    def working_bytes(self) -> int:
        copies = sum(each.dtype.itemsize for each in self.columns)
        return copies + (ORDER_BYTES if len(self.columns) > 1 else 2)

    def memory(self, threads: int) -> int:
        ranking = math.prod(self.samples.shape[-2:]) * (ORDER_BYTES + self.samples.dtype.itemsize)
        return max(super().memory(threads), min(threads, math.prod(self.lanes)) * ranking)

    def output_memory(self, output: Intermediate, workers: int) -> int:
        """A piece may be a view of all the keys that its task took."""
        return super().output_memory(output, workers) * self.taken_rows // self.run

    def add_bounds(self, graph: Graph, lane: Shape) -> Key:
        box = (*(range(i, i + 1) for i in lane), *map(range, self.samples.shape[-2:]))
        key, edges = (graph.name(self, "merge-bounds"), *lane, 0), self.output.cuts[self.axis]
        return graph.add(key, _sampled_bounds, graph.input(self.samples, [box]), box, self.spacing, edges)

    def combine(self, rows: range) -> Combine:
        return partial(_merged, rows)


def _sampled_bounds(samples: Stored, box: Box, spacing: int, edges: Sequence[int]) -> Values:
    """The sample of rank t has from t to t + runs times `spacing` keys before it."""
    runs, each = map(len, box[-2:])
    ranks = np.empty(runs * each, np.int64)
    ranks[np.argsort(samples.load(box).ravel(), stable=True)] = np.arange(ranks.size)
    dropped, reached = np.array(edges[:-1]) // spacing - runs, -(-np.array(edges[1:]) // spacing)
    counts = [run.searchsorted(np.stack([dropped, reached], -1)) for run in ranks.reshape(runs, each)]
    bounds: Values = np.minimum(np.stack(counts, 1) + np.array([0, 1]), each)
    return bounds * spacing


def _merged(rows: range, bounds: Values, keys: Values, carried: Values | None = None) -> Values:
    own = slice(start := rows.start - int(bounds[:, 0].sum()), start + len(rows))
    if carried is not None:
        return carried[sorted_with_order(keys)[1][own]]
    sort_in_place(keys)
    return keys[own]


@dataclass(eq=False)
class Shuffle(Exchange):
    """Each run has its rows in the order of the output. `origins` gives the run of each row there."""

    origins: Values

    @property
    def label(self) -> str:
        return "shuffle"

    def working_bytes(self) -> int:
        return math.prod(self.row) * self.output.dtype.itemsize + ORDER_BYTES

    def add_bounds(self, graph: Graph, lane: Shape) -> Key:
        pieces = np.split(self.origins, self.output.cuts[0][1:-1])
        counts = np.array([np.bincount(each, minlength=self.runs) for each in pieces])
        stops = counts.cumsum(0)
        return graph.add_value((graph.name(self, "shuffle-bounds"), 0), np.stack([stops - counts, stops], -1))

    def combine(self, rows: range) -> Combine:
        return partial(_interleaved, self.origins[rows.start : rows.stop])


def _interleaved(origins: Values, _: Values, values: Values) -> Values:
    places = np.empty(len(origins), np.intp)
    places[np.argsort(origins, stable=True)] = np.arange(len(origins))
    return values.reshape(len(origins), -1).take(places, 0)
