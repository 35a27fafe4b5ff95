"""The stages in which each piece of the result takes a slice from every run of an earlier result.

An earlier stage puts each run in order by itself. The runs wait in memory or on disk, and a task is handed
only its slices of them, so a worker never needs more than a few runs' worth of memory.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import TaskRef

from ndfold.backends.sorting import ORDER_BYTES, sort_in_place, sorted_with_order
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape
from ndfold.runtime.context import TaskContext
from ndfold.runtime.graph import Graph, Key
from ndfold.runtime.partitions import Partitioned, PieceFormat
from ndfold.runtime.spilling import boxes_of, spilled
from ndfold.sizes import counted, size_text
from ndfold.stages.stage import THREAD_OVERHEAD, Intermediate, Stage
from ndfold.storage.pieces import cells, regular_cuts
from ndfold.storage.protocol import Stored, Values

# Takes a piece's bounds, and its slices of each column end to end. It gives that piece of each output.
Combine = Callable[..., list[Values]]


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


def exchange_output(shape: Shape, dtype: DType, axis: int, is_thinned: bool = False) -> Intermediate:
    """Readers take its pieces a block at a time, unless they want only a little of each."""
    output = Intermediate.exchanged(shape, dtype)
    if math.prod(shape[:axis]) == 1 and not is_thinned:
        output.order = None
    return output


@dataclass(eq=False)
class Exchange(Stage):
    """The `columns` have one shape: some axes that are handled apart, the runs, a run, and a row's axes.

    The `outputs` have one axis in the place of the runs and the run. A lane is one position along the axes
    before that. Its table of bounds has, for each piece of an output, the start and the stop of that piece's
    slice in each run.
    """

    columns: Sequence[Intermediate]
    outputs: Sequence[Intermediate] = field()
    axis: int  # of the runs
    piece: int  # the rows that a task makes

    memory_use = "the pieces of an exchange", "Raise the limit."

    def __post_init__(self) -> None:
        shape, axis = self.columns[-1].shape, self.axis
        self.lanes, (self.runs, self.run), self.row = shape[:axis], shape[axis : axis + 2], shape[axis + 2 :]
        self.cuts = regular_cuts(self.outputs[0].shape, (*[1] * axis, self.piece, *self.row))
        self.inputs, self.task_count = self.columns, math.prod(len(edges) - 1 for edges in self.cuts)

    def finer(self) -> Exchange | None:
        return replace(self, piece=max(self.piece // 2, self.run)) if self.piece > self.run else None

    def cut_outputs(self) -> None:
        for output in self.outputs:
            output.cuts = self.cuts

    @property
    def taken_rows(self) -> int:
        """The most that one task takes from the runs."""
        return self.piece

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
        name, context = self.task_name(graph), graph.context(self.label)
        spills = [not output.in_memory for output in self.outputs]
        tables = {lane: TaskRef(self.add_bounds(graph, lane)) for lane in np.ndindex(self.lanes)}
        for index, box in cells(self.cuts):
            lane, number = index[: self.axis], index[self.axis]
            wanted = (*box[: self.axis], *map(range, (self.runs, self.run, *self.row)))
            parts = [
                graph.part(key, _slices, place, lane, tables[lane], number)
                for column in self.columns
                for key, place in graph.pieces(column, wanted)
            ]
            how = self.combine(box[self.axis]), len(self.columns), box, spills
            graph.add((name, *index), _pieces, context, *how, tables[lane], number, *parts)
        for n, output in enumerate(self.outputs):
            own = name if len(self.outputs) == 1 else graph.name(output, "exchange-column")
            made = Partitioned(own, self.cuts, PieceFormat(output.dtype, tuple(range(len(output.shape)))))
            for key in made.piece_keys() if len(self.outputs) > 1 else ():
                graph.add(key, operator.getitem, TaskRef((name, *key[1:])), n)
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


def _pieces(
    context: TaskContext,
    combine: Combine,
    columns: int,
    box: Box,
    spills: Sequence[bool],
    table: Values,
    number: int,
    *parts: list[Values],
) -> Any:
    """The piece of the only output, or a list of those of several."""
    with context.running(lambda: ", ".join(f"{r.start}:{r.stop}" for r in box)):
        made = combine(table[number], *_joined(parts, columns, len(table[number])))
        made = [values.reshape([*map(len, box)]) for values in made]
        made = [spilled(x, context.limiter) if on else x for x, on in zip(made, spills, strict=True)]
        return made if len(made) > 1 else made[0]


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
    given: Sequence[int]  # the column of each output

    def __post_init__(self) -> None:
        super().__post_init__()
        self.inputs = [*self.columns, self.samples]
        self.spacing = self.run // self.samples.shape[-1]

    @property
    def label(self) -> str:
        return "merge"

    @property
    def taken_rows(self) -> int:
        return self.piece + 2 * (self.runs + 1) * self.spacing

    def working_bytes(self) -> int:
        copies = sum(each.dtype.itemsize for each in self.columns)
        return copies + (ORDER_BYTES if len(self.columns) > 1 else 2)

    def memory(self, threads: int) -> int:
        ranking = math.prod(self.samples.shape[-2:]) * (ORDER_BYTES + self.samples.dtype.itemsize)
        return max(super().memory(threads), min(threads, math.prod(self.lanes)) * ranking)

    def output_memory(self, output: Intermediate, workers: int) -> int:
        """A piece may be a view of all the keys that its task took."""
        return super().output_memory(output, workers) * (self.taken_rows - self.piece + self.run) // self.run

    def add_bounds(self, graph: Graph, lane: Shape) -> Key:
        box = (*(range(i, i + 1) for i in lane), *map(range, self.samples.shape[-2:]))
        key, edges = (graph.name(self, "merge-bounds"), *lane, 0), self.cuts[self.axis]
        return graph.add(key, _sampled_bounds, graph.input(self.samples, [box]), box, self.spacing, edges)

    def combine(self, rows: range) -> Combine:
        return partial(_merged, rows, self.given)


def _sampled_bounds(samples: Stored, box: Box, spacing: int, edges: Sequence[int]) -> Values:
    """The sample of rank t has from t to t + runs times `spacing` keys before it."""
    runs, each = map(len, box[-2:])
    ranks = np.empty(runs * each, np.int64)
    ranks[np.argsort(samples.load(box).ravel(), stable=True)] = np.arange(ranks.size)
    dropped, reached = np.array(edges[:-1]) // spacing - runs, -(-np.array(edges[1:]) // spacing)
    counts = [run.searchsorted(np.stack([dropped, reached], -1)) for run in ranks.reshape(runs, each)]
    bounds: Values = np.minimum(np.stack(counts, 1) + np.array([0, 1]), each)
    return bounds * spacing


def _merged(
    rows: range, given: Sequence[int], bounds: Values, keys: Values, *carried: Values
) -> list[Values]:
    own = slice(start := rows.start - int(bounds[:, 0].sum()), start + len(rows))
    if not carried:
        sort_in_place(keys)
        return [keys[own]]
    keys, order = sorted_with_order(keys)
    return [carried[n - 1][order[own]] if n else keys[own] for n in given]


@dataclass(eq=False)
class Shuffle(Exchange):
    """Each run has its rows in the order of the output. `origins` gives the run of each row there."""

    origins: Values

    @property
    def label(self) -> str:
        return "shuffle"

    def working_bytes(self) -> int:
        return math.prod(self.row) * self.outputs[0].dtype.itemsize + ORDER_BYTES

    def add_bounds(self, graph: Graph, lane: Shape) -> Key:
        pieces = np.split(self.origins, self.cuts[0][1:-1])
        counts = np.array([np.bincount(each, minlength=self.runs) for each in pieces])
        stops = counts.cumsum(0)
        return graph.add_value((graph.name(self, "shuffle-bounds"), 0), np.stack([stops - counts, stops], -1))

    def combine(self, rows: range) -> Combine:
        return partial(_interleaved, self.origins[rows.start : rows.stop])


def _interleaved(origins: Values, _: Values, values: Values) -> list[Values]:
    places = np.empty(len(origins), np.intp)
    places[np.argsort(origins, stable=True)] = np.arange(len(origins))
    return [values.reshape(len(origins), -1).take(places, 0)]
