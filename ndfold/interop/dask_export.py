"""An expression as a dask array, whose chunks our own tasks compute."""

from __future__ import annotations

import math
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from ndfold.errors import MemoryLimitError
from ndfold.execution.computation import Computation
from ndfold.interop.collection import checked_scheduler
from ndfold.interop.dask_import import DaskArray, chunk_lengths, dask_array
from ndfold.ir import listing
from ndfold.ir.indexing import (
    Box,
    Shape,
    as_slice,
    axes_of,
    volume,
)
from ndfold.ir.node import Expr
from ndfold.ir.operations import indexed, with_grid
from ndfold.plan.jobs import Request
from ndfold.plan.passes import Pass
from ndfold.plan.planner import make_plan
from ndfold.plan.splitter import Split
from ndfold.runtime.backend_choice import selected
from ndfold.runtime.graph import Graph
from ndfold.sparse.resolver import looks_sparse
from ndfold.storage.pieces import Cuts, cells, regular_cuts
from ndfold.storage.protocol import Values


def to_dask(expr: Expr, chunk: Shape) -> DaskArray:
    """A dask array in equal chunks of the shape `chunk`."""
    if looks_sparse(expr):
        raise TypeError("This needs a dense array, and the array is sparse. Call .todense() on it first.")
    if not math.prod(expr.shape):
        return dask_array().empty(expr.shape, dtype=expr.dtype, chunks=-1)
    name, cuts, tasks = (_sparse_pieces if expr.sparse else _pieces)(expr, chunk)
    array = dask_array().Array(tasks, name, chunk_lengths(cuts), meta=np.empty((0,) * len(cuts), expr.dtype))
    return array.rechunk(chunk, method="tasks")  # Zarr's writers want equal chunks


def _pieces(expr: Expr, chunk: Shape) -> tuple[str, Cuts, Mapping[Any, Any]]:
    scheduler = checked_scheduler()
    # Any scheduler may run it, so nothing stays behind in this process. Its pieces are never all
    # held at once, which to the planner is as if countless workers shared them.
    resources = scheduler.resources._replace(workers=2**64, remote=True)
    plan = make_plan(
        [Request(with_grid(expr, chunk))], scheduler.settings, resources, *selected(scheduler, [expr])
    )
    if plan.refusal:
        raise MemoryLimitError(plan.refusal)
    most = math.prod(chunk)
    passes = [(work, _finer(work, split, most)) for work, split in plan.passes]
    graph = Graph(replace(plan, passes=passes), {}, scheduler.resources.remote)
    if plan.threads == resources.threads:
        graph.limiter.limit = None
    return graph.collected[0].name, graph.collected[0].cuts, graph.tasks


def _finer(work: Pass, split: Split, elements: int) -> Split:
    """`split`, halved until a task's piece of the result has at most so many elements, or one block."""
    for product in work.direct + work.finished:
        axes = axes_of(product.index_map)
        while isinstance(product.key, int) and volume(split.extent, axes) > elements:
            finer = split.halved(sorted(axes))
            if finer is None:
                break
            split = finer
    return split


def _sparse_pieces(expr: Expr, chunk: Shape) -> tuple[str, Cuts, Mapping[Any, Any]]:
    """Sparse work has no graph until part of it has run, so each task plans its own piece."""
    name, cuts = f"sparse-{uuid.uuid4().hex}", regular_cuts(expr.shape, chunk)
    tasks: dict[Any, Any] = {name: DataNode(name, listing.listed(expr))}
    for index, box in cells(cuts):
        tasks[name, *index] = Task((name, *index), _piece, TaskRef(name), box)
    return name, cuts, tasks


def _piece(listed: listing.Listing, box: Box) -> Values:
    part = indexed(listing.restored(listed), tuple(map(as_slice, box)))
    return Computation([part], [None], scheduler="sync").run()[0]
