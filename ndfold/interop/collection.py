"""One array as Dask's collection protocol wants it: a graph, keys, and ways to rebuild it."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dask.task_spec import Task

from ndfold.errors import MemoryLimitError
from ndfold.ir.indexing import Box, Shape, identity
from ndfold.ir.node import Expr
from ndfold.ir.operations import source
from ndfold.plan.jobs import Request
from ndfold.plan.planner import make_plan
from ndfold.runtime import clients, tasks
from ndfold.runtime.backend_choice import selected
from ndfold.runtime.graph import Collected, Graph
from ndfold.runtime.scheduler import Scheduler, current
from ndfold.runtime.work import Output
from ndfold.settings import Settings
from ndfold.storage.pieces import Persisted
from ndfold.storage.protocol import Values, byte_strides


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


class Collection:
    def __init__(self, expr: Expr, whole: Callable[[], Values] | None = None) -> None:
        """Sparse work has no graph until part of it has run, so one task calls `whole` for it."""
        if whole is not None:
            output = Output(identity(expr.shape), expr.dtype, None)
            self.made = Collected(f"sparse-{uuid.uuid4().hex}", tuple((0, n) for n in expr.shape), output)
            self.graph = {key: Task(key, whole) for key in self.made.piece_keys()}
            return
        settings = Settings.current()
        scheduler = current(settings)
        plan = make_plan([Request(expr)], settings, scheduler.resources, *selected(scheduler, [expr]))
        graph = Graph(plan, {})
        self.made, self.graph = graph.collected[0], graph.tasks
        if plan.refusal:  # Dask also asks for a graph just to see if there is one, so do not raise yet
            self.graph = {key: Task(key, _refuse, plan.refusal) for key in self.made.piece_keys()}


def _refuse(refusal: str) -> None:
    raise MemoryLimitError(refusal)


def assembled(pieces: Sequence[Values], output: Output, shape: Shape, boxes: Sequence[Box]) -> Any:
    return unboxed(tasks.join(output, shape, boxes, *pieces))


def unboxed(values: Values) -> Any:
    """A NumPy scalar at rank 0."""
    return values if values.ndim else values[()]


def persisted(
    graph: Mapping[Any, Any], made: Collected, shape: Shape, rename: Mapping[str, str] | None
) -> Expr:
    dtype, name = made.output.dtype, (rename or {}).get(made.name, made.name)
    strides = byte_strides(shape, dtype, made.output.order)
    return source(Persisted(name, shape, dtype, strides, made.cuts, graph, made.output.on_device))
