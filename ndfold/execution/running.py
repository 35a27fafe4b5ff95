"""Handing the graph of a plan to a scheduler."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from ndfold.monitoring.summary import StageProgress, Summary
from ndfold.plan.explain import explain
from ndfold.plan.plan import Plan
from ndfold.runtime import clients
from ndfold.runtime.graph import Graph
from ndfold.runtime.scheduler import Scheduler
from ndfold.stages.stage import Intermediate, Stage
from ndfold.storage.pieces import Persisted
from ndfold.storage.protocol import Stored


def run_graph(
    scheduler: Scheduler,
    plan: Plan,
    graph: Graph,
    keys: list[Any],
    targets: Iterable[Stored] = (),
    keep: bool = False,
    is_announced: bool = False,
) -> Any:
    """The values of `keys` or, to `keep` them on a cluster's workers, their finished futures."""
    if plan.settings.verbose and not is_announced:
        print(explain(plan, len(graph.tasks)), file=sys.stderr)
    inputs = [array for stage in plan.stages for array in stage.inputs]
    for array in inputs:
        if isinstance(array, Persisted):
            clients.check_held(array.graph, scheduler.client)
    summary = summarized(plan, graph, targets, is_watched=scheduler.client is not None)
    results = scheduler.run(graph.tasks, keys, graph.limiter, summary, keep)
    if scheduler.client is None:
        graph.release()
    return results


def summarized(plan: Plan, graph: Graph, targets: Iterable[Stored] = (), is_watched: bool = True) -> Summary:
    """Only the dashboard shows the bytes, which take time to count. They are 0 unless it `is_watched`."""
    return Summary(
        ", ".join(dict.fromkeys([name for stage in plan.stages for name in stage.names]))
        or plan.stages[0].label,
        plan.backend,
        tuple(dict.fromkeys([label for stage in plan.stages for label in stage.source_labels()])),
        tuple(dict.fromkeys([target.label for target in targets])),
        tuple(_progress(stage, graph, is_watched) for stage in plan.stages if stage.task_count),
    )


def _progress(stage: Stage, graph: Graph, is_watched: bool) -> StageProgress:
    counted = ", ".join(stage.names) or stage.label, stage.task_name(graph), stage.task_count
    if not is_watched:
        return StageProgress(*counted, 0)
    exchanged = sum(x.nbytes for x in stage.inputs if isinstance(x, Intermediate) and x.is_exchanged)
    spilled = sum(x.nbytes for x in stage.outputs if not x.in_memory)
    return StageProgress(*counted, stage.bytes_read, exchanged, spilled)
