"""An expression as a graph with one task for each chunk, which any of Dask's schedulers can run."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, Task, TaskRef

from ndfold.errors import MemoryLimitError, Message, Parameter, Remedy
from ndfold.execution.computation import Computation
from ndfold.execution.planning import planned
from ndfold.execution.running import summarized
from ndfold.interop.dask_import import DaskArray, chunk_lengths, dask_array
from ndfold.interop.upstream import ExportedTasks
from ndfold.ir import listing
from ndfold.ir.indexing import Box, Shape, as_slice, axes_of, volume
from ndfold.ir.node import Expr
from ndfold.ir.operations import indexed, with_grid
from ndfold.runtime import clients
from ndfold.runtime.partitions import Partitioned, PieceFormat, join
from ndfold.runtime.scheduler import foreseen
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.sparse.one_graph import OneGraphRewriter
from ndfold.sparse.recognizing import looks_sparse
from ndfold.stages.map_reduce.stage import MapReduce
from ndfold.stages.stage import Request, Stage
from ndfold.storage.pieces import Pieces, regular_cuts
from ndfold.storage.protocol import Values

MANY_CHUNKS = 2**14


class Planned(NamedTuple):
    made: Partitioned  # the chunks
    graph: HighLevelGraph


class Export:
    """An expression under a name. It is planned when its tasks are first needed, since most never are."""

    def __init__(self, expr: Expr, chunking: Callable[[Expr], tuple[Shape, ...]]) -> None:
        self.expr, self._chunking, self.name = expr, chunking, f"ndfold-{uuid.uuid4().hex}"

    @classmethod
    def of_dask_array(cls, expr: Expr, array: DaskArray) -> Export:
        """For an expression that is just this dask array, whose own tasks then serve."""
        export = cls(expr, lambda _: array.chunks)
        export.name = array.name
        export.planned = Planned(export._in_c_order(), array.dask)
        return export

    @cached_property
    def chunks(self) -> tuple[Shape, ...]:
        return self._chunking(self.expr)

    @cached_property
    def planned(self) -> Planned:
        made, tasks = _with_tasks(self.expr, self._in_c_order())
        return Planned(made, HighLevelGraph.from_collections(self.name, tasks))

    def _in_c_order(self) -> Partitioned:
        cuts = tuple((0, *itertools.accumulate(lengths)) for lengths in self.chunks)
        return Partitioned(self.name, cuts, PieceFormat(self.expr.dtype, tuple(range(len(cuts)))))

    @cached_property
    def keys(self) -> list[Any]:
        """Those of the chunks, in lists that nest as the axes do."""
        return _nested_keys((self.name,), self.chunks) if self.chunks else [(self.name,)]

    def array(self) -> DaskArray:
        meta = np.empty((0,) * len(self.chunks), self.expr.dtype)
        return dask_array().Array(self.planned.graph, self.name, self.chunks, meta=meta)

    def check_room(self) -> None:
        """Raise unless the workers can hold all its chunks at once."""
        resources = foreseen(Settings.current()).resources
        share = math.prod(self.expr.shape) * self.expr.dtype.itemsize // resources.workers
        if share > resources.memory_limit:
            where = " on each worker" if resources.remote else ""
            needs = f"The result takes {size_text(share)}{where}, and "
            limit = f" is {size_text(resources.memory_limit)}. "
            raise MemoryLimitError(Message(needs, Parameter("memory_limit"), limit, Remedy.SAVE_RESULT))


class DeferredGraph(HighLevelGraph):
    """An export's graph, planned on first use. Dask asks for a graph just to recognise a collection."""

    def __init__(self, export: Export) -> None:
        self._export = export

    def __getattr__(self, name: str) -> Any:
        if name not in ("layers", "dependencies", "key_dependencies"):  # Dask probes for others
            raise AttributeError(name)
        return getattr(self._export.planned.graph, name)

    def copy(self) -> HighLevelGraph:
        """Dask starts to compute with this. A vast result is refused before its graph is made."""
        if math.prod(map(len, self._export.chunks)) > MANY_CHUNKS:
            self._export.check_room()
        return self._export.planned.graph.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return HighLevelGraph, (self.layers, self.dependencies)


def check_dense(expr: Expr) -> None:
    if looks_sparse(expr):
        raise TypeError("This needs a dense array, and the array is sparse. Call .todense() on it first.")


def to_dask(expr: Expr, chunk: Shape) -> DaskArray:
    """A dask array in equal chunks of the shape `chunk`."""
    check_dense(expr)
    return Export(expr, lambda x: chunk_lengths(regular_cuts(x.shape, tuple(n or 1 for n in chunk)))).array()


def _with_tasks(expr: Expr, chunks: Partitioned) -> tuple[Partitioned, dict[Any, Any]]:
    """The tasks that make `chunks`, and those again with the layout that the plan gives them.

    A graph cannot stop to plan again, so it checks what the plan of sparse work supposed. If that was
    wrong, or the work fits in memory only when it is streamed, each chunk's task plans and runs its part.
    """
    if not math.prod(expr.shape):
        return chunks, {key: Task(key, _joined, chunks.output, box, []) for key, box in chunks.pieces()}
    scheduler = foreseen(Settings.current())
    if scheduler.addresses:
        clients.check(scheduler.client)
    # Any scheduler may run it, so nothing stays behind in this process. Its pieces are never all
    # held at once, which to the planner is as if countless workers shared them.
    resources = scheduler.resources._replace(workers=2**64, remote=True, is_exported=True)
    chunk = tuple(map(max, chunk_lengths(chunks.cuts)))
    requests = [Request(expr if chunk == expr.shape else with_grid(expr, chunk))]
    anywhere = scheduler._replace(resources=resources)
    plan, sparse = planned(requests, anywhere, rewriter=OneGraphRewriter, checks=True)
    whole = DataNode(f"expression-{chunks.name}", listing.listed(expr)) if sparse else None
    if whole is not None and plan.refusal:
        parts = {key: Task(key, _computed_here, whole.ref(), box) for key, box in chunks.pieces()}
        return chunks, {whole.key: whole, **parts}

    plan = replace(plan, stages=[_finer(stage, math.prod(chunk)) for stage in plan.stages])
    graph = plan.graph({}, scheduler.resources.remote)
    if plan.threads == resources.threads:
        graph.limiter.limit = None
    if scheduler.client is not None and plan.stages:
        clients.announce(scheduler.client, summarized(plan, graph))
    made, *checks = (graph.results[n] for n in sorted(graph.results))
    conditions = [TaskRef(key) for check in checks for key in check.piece_keys()]
    for key, box in chunks.pieces():
        task = _chunk_task(key, box, made)
        if whole is not None and conditions:
            graph.tasks[whole.key], task = whole, Task(key, _checked, whole.ref(), box, task, *conditions)
        graph.tasks[key] = task
    return chunks._replace(output=made.output), ExportedTasks(plan, graph)


def _finer(stage: Stage, elements: int) -> Stage:
    """The stage, split until a task's piece of the result has at most so many elements, or one block."""
    if not isinstance(stage, MapReduce):
        return stage
    split = stage.split
    for axes in (axes_of(each.index_map) for each in stage.all_outputs if isinstance(each.key, int)):
        while volume(split.extent, axes) > elements and (finer := split.halved(sorted(axes))):
            split = finer
    return replace(stage, split=split)


def _chunk_task(key: Any, box: Box, made: Partitioned) -> Alias | Task:
    pieces = dict(made.pieces(box))
    if list(pieces.values()) == [box]:
        return Alias(key, *pieces)
    return Task(key, _joined, made.output, box, list(pieces.values()), *map(TaskRef, pieces))


def _joined(output: PieceFormat, box: Box, places: Sequence[Box], *pieces: Values) -> Values:
    """A box of an array, from the pieces that it touches."""
    chunk = output.allocate(tuple(map(len, box)))
    if pieces:
        Pieces(list(zip(places, pieces, strict=True))).read(box, chunk)
    return chunk


def _checked(listed: listing.Listing, box: Box, supposed: Values, *conditions: Values) -> Values:
    return _computed_here(listed, box) if any(conditions) else supposed


def _computed_here(listed: listing.Listing, box: Box) -> Values:
    """Plan and compute a box of an expression inside one task."""
    part = indexed(listing.restored(listed), tuple(map(as_slice, box)))
    return Computation([part], [None], scheduler="sync").run()[0]


def assembled(chunks: list[Any], made: Partitioned) -> Any:
    """The whole array, or a NumPy scalar at rank 0, from nested lists of its chunks."""
    shape = tuple(edges[-1] for edges in made.cuts)
    return unboxed(join(made.output, shape, made.boxes(), *flatten(chunks)))


def unboxed(values: Values) -> Any:
    """A NumPy scalar at rank 0."""
    return values if values.ndim else values[()]


def _nested_keys(first: tuple[Any, ...], chunks: Sequence[Sequence[int]]) -> Any:
    return [_nested_keys((*first, n), chunks[1:]) for n in range(len(chunks[0]))] if chunks else first
