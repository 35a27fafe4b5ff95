"""One array as Dask's collection protocol wants it: a graph, keys, and ways to rebuild it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dask.task_spec import Task, TaskRef

from ndfold.errors import MemoryLimitError
from ndfold.execution.computation import Computation
from ndfold.execution.running import disk_refusal
from ndfold.ir import listing
from ndfold.ir.indexing import Box, Shape, as_slice
from ndfold.ir.node import Expr
from ndfold.ir.operations import indexed
from ndfold.plan.planner import Planner
from ndfold.runtime import clients
from ndfold.runtime.backend_choice import selected
from ndfold.runtime.partitions import Partitioned, PieceFormat, join
from ndfold.runtime.scheduler import Scheduler, current
from ndfold.settings import Settings
from ndfold.sparse.rewriting import SparseRewriter
from ndfold.stages.stage import Request
from ndfold.storage.protocol import Values


def checked_scheduler() -> Scheduler:
    """The scheduler in force, for a graph that Dask will run. Its workers must be able to run our tasks."""
    scheduler = current(Settings.current())
    if scheduler.client is not None:
        clients.check(scheduler.client)
    return scheduler


def circumstances() -> tuple[Any, ...]:
    """What a graph depends on beside its expression. Free memory, which wavers, is left out."""
    scheduler = checked_scheduler()
    return scheduler.settings, scheduler.resources.remote, scheduler.client and scheduler.client.id


class Collection(NamedTuple):
    made: Partitioned
    graph: Mapping[Any, Any]


def collection_of(expr: Expr) -> Collection:
    """It raises no refusal yet, because Dask also asks for a graph just to see whether there is one."""
    scheduler = current(Settings.current())
    planner = Planner(scheduler.settings, scheduler.resources, *selected(scheduler, [expr]))
    if expr.sparse:
        return _sparse_collection(expr, planner, scheduler)
    plan = planner.plan([Request(expr)])
    if refusal := plan.refusal or disk_refusal(plan):
        return _in_one_task(expr, {}, _refuse, refusal)
    graph = plan.graph({})
    return Collection(graph.results[0], graph.tasks)


def _sparse_collection(expr: Expr, planner: Planner, scheduler: Scheduler) -> Collection:
    """Dask's graph cannot stop to plan again, so it checks what its plan supposed.

    If that was wrong, or the client would have to take part, one task plans and runs the work.
    """
    rewriter, listed = SparseRewriter(planner, scheduler), listing.listed(expr)
    try:
        exprs = rewriter.rewritten([expr])
        for condition in rewriter.suppositions:  # to which these may add
            exprs += rewriter.rewritten([condition])
        plan = planner.plan([Request(x) for x in exprs])
    except (MemoryLimitError, OverflowError):
        plan = None
    if plan is None or plan.refusal or rewriter.refusal or rewriter.needs_client:
        return _in_one_task(expr, {}, computed_here, listed)
    graph = plan.graph({})
    made, *checks = (graph.results[n] for n in range(len(exprs)))
    if not checks:
        return Collection(made, graph.tasks)
    key = graph.name(made.name, "sparse-supposed"), 0
    graph.add(key, join, made.output, expr.shape, made.boxes(), inputs=made.piece_keys())
    keys = [key, *(each for check in checks for each in check.piece_keys())]
    return _in_one_task(expr, graph.tasks, _checked, listed, *map(TaskRef, keys))


def _in_one_task(
    expr: Expr, tasks: Mapping[Any, Any], function: Callable[..., Any], *args: Any
) -> Collection:
    whole = PieceFormat(expr.dtype, tuple(range(len(expr.shape))))
    made = Partitioned(f"whole-{uuid.uuid4().hex}", tuple((0, n) for n in expr.shape), whole)
    return Collection(made, {**tasks, **{key: Task(key, function, *args) for key in made.piece_keys()}})


def _checked(listed: listing.Listing, supposed: Values, *conditions: Values) -> Values:
    return computed_here(listed) if any(conditions) else supposed


def computed_here(listed: listing.Listing, box: Box | None = None) -> Values:
    """Plan and compute an expression, or a box of it, inside one task."""
    expr = listing.restored(listed)
    part = expr if box is None else indexed(expr, tuple(map(as_slice, box)))
    return Computation([part], [None], scheduler="sync").run()[0]


def _refuse(refusal: str) -> None:
    raise MemoryLimitError(refusal)


def assembled(pieces: Sequence[Values], output: PieceFormat, shape: Shape, boxes: Sequence[Box]) -> Any:
    return unboxed(join(output, shape, boxes, *pieces))


def unboxed(values: Values) -> Any:
    """A NumPy scalar at rank 0."""
    return values if values.ndim else values[()]
