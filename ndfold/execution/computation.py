"""Planning and running computations."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from dask.task_spec import DataNode

from ndfold.backends.discovery import named
from ndfold.errors import MemoryLimitError, Message, Remedy
from ndfold.interop.collection import persisted
from ndfold.ir.dtypes import BF16
from ndfold.ir.node import Expr
from ndfold.ir.operations import source
from ndfold.ir.rewriting import walk
from ndfold.monitoring.summary import Summary
from ndfold.plan.explain import Explanation, explain
from ndfold.plan.jobs import Request
from ndfold.plan.planner import Plan, make_plan
from ndfold.runtime import clients
from ndfold.runtime.backend_choice import selected, supposed
from ndfold.runtime.graph import Graph
from ndfold.runtime.rereading import keep_pieces, spill_tasks
from ndfold.runtime.scheduler import Scheduler, current, free_memory
from ndfold.runtime.work import Output
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.sparse.resolver import Resolver
from ndfold.storage.memory import InMemory
from ndfold.storage.origins import sources_of
from ndfold.storage.pieces import DaskSource, Persisted, cells
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.sparse.entries import Entries, concatenated, nothing
from ndfold.storage.sparse.sources import Sparse


class Computation:
    """Expressions with a plan. Each goes to its target or, where that is None, to a new array."""

    def __init__(
        self,
        exprs: Sequence[Expr],
        targets: Sequence[Stored | None],
        resident: bool = False,
        supposing: str | None = None,
        sparse: Literal["run", "plan", "done"] = "run",
        **scheduling: Any,
    ) -> None:
        """`resident` results stay on a device. `supposing` plans for a backend that need not run.

        Work on `sparse` arrays is run at once, since the rest of the plan depends on what it finds.
        """
        settings = Settings.current()
        self._scheduler: Scheduler = current(settings, **scheduling)
        self._targets = targets
        self._resolver = Resolver(
            self._scheduler, partial(_densely, **scheduling) if sparse == "run" else None
        )
        if sparse != "done" and any(expr.sparse for expr in exprs):
            if sparse == "run":
                keep_values([source(each) for each in varying_sources(*exprs)], **scheduling)
            exprs = self._resolver.resolved(exprs)
        remote = self._scheduler.resources.remote
        # Dask loses the dtype of bfloat16 when it moves a CuPy array.
        resident = resident and not (remote and any(expr.dtype == BF16 for expr in exprs))
        # Workers cannot write to this process's memory, so they send back what belongs there.
        requests = [
            Request(expr, target, remote and (target is None or isinstance(target, InMemory)), resident)
            for expr, target in zip(exprs, targets, strict=True)
        ]
        backend = selected(self._scheduler, exprs) if supposing is None else supposed(settings, supposing)
        self.plan: Plan = make_plan(requests, settings, self._scheduler.resources, *backend)
        self.plan = replace(self.plan, refusal=self._resolver.refusal or self.plan.refusal)
        self._planner_refusal = self.plan.refusal
        returned = sum(
            math.prod(r.expr.shape) * r.expr.dtype.itemsize * (1 + (r.target is None))
            for r in requests
            if r.collected
        )
        if returned > 2**24 and returned > free_memory() and not self.plan.refusal:
            refusal = Message(
                f"Gathering the result takes {size_text(returned)}, more than this machine has free. ",
                Remedy.SAVE_RESULT,
            )
            self.plan = replace(self.plan, refusal=refusal)

    def explain(self, source: bool = False) -> Explanation:
        written = {n: _NOWHERE for n, request in enumerate(self.plan.requests) if not request.collected}
        return explain(self.plan, len(Graph(self.plan, written).tasks), source, self._resolver.summaries)

    def run(self) -> list[Values]:
        """Fill the targets, and give the new arrays."""
        if self.plan.refusal:
            raise MemoryLimitError(self.plan.refusal)
        for stored in (each for work, _ in self.plan.passes for each in work.sources):
            if isinstance(stored, Persisted):
                clients.check_held(stored.graph, self._scheduler.client)
        requests, arrays = self.plan.requests, {}
        targets = {n: target for n, target in enumerate(self._targets) if target is not None}
        for work, _ in self.plan.passes:
            for key, expr, index_map in work.direct + work.finished:
                if isinstance(key, int) and key not in targets:
                    output = Output(index_map, expr.dtype, None, key in self.plan.resident)
                    arrays[key] = output.allocate(expr.shape, named(self.plan.backend).memory_space)
                    targets[key] = InMemory(arrays[key])
        graph = Graph(self.plan, {n: target for n, target in targets.items() if not requests[n].collected})
        keys = [*(made.piece_keys() for made in graph.collected.values()), graph.writers]
        *results, _ = self._scheduler.run(
            graph.tasks, keys, graph.limiter, self.plan.threads, self._summary(graph)
        )
        for (number, made), pieces in zip(graph.collected.items(), results, strict=True):
            for box, piece in zip(made.boxes(), pieces, strict=True):
                targets[number].open().write(box, piece)
        for target in targets.values():
            target.settle()
        return [arrays[number] for number in sorted(arrays)]

    def persist(self) -> Expr:
        """Compute the one expression into the workers' memory, and give it as a source."""
        request = self.plan.requests[0]
        if self._scheduler.client is None:
            return source(InMemory(self.run()[0]))
        if self._planner_refusal:
            raise MemoryLimitError(self._planner_refusal)
        graph = Graph(self.plan, {})
        made, summary = graph.collected[0], self._summary(graph)
        keys, progress = made.piece_keys(), self.plan.settings.progress
        futures = clients.run(
            self._scheduler.client, graph.tasks, keys, graph.limiter, summary, progress, keep=True
        )
        return persisted(dict(zip(keys, futures, strict=True)), made, request.expr.shape, None)

    def keep(self, sources: Sequence[DaskSource]) -> None:
        """Compute the pieces of `sources` that the plan reads, and have all later plans use these values."""
        graph = Graph(self.plan, {})
        results = (key for made in graph.collected.values() for key in made.piece_keys())
        needed = set(walk(results, lambda key: getattr(graph.tasks.get(key), "dependencies", ())))
        fresh = {
            each: [i for i, _ in cells(each.cuts) if (each.token, *i) in needed and i not in each.kept]
            for each in sources
        }
        spills = {key: task for each in sources for key, task in spill_tasks(each, fresh[each]).items()}
        if not (keys := list(spills)):
            return
        tasks = graph.tasks | spills
        if (client := self._scheduler.client) is None:
            held = list(
                map(DataNode, keys, self._scheduler.run(tasks, keys, graph.limiter, self.plan.threads))
            )
        else:
            progress = self.plan.settings.progress
            held = clients.run(client, tasks, keys, graph.limiter, Summary.of(tasks), progress, keep=True)
        for each, indices in fresh.items():
            keep_pieces(each, indices, dict(zip(keys, held, strict=True)))

    def _summary(self, graph: Graph) -> Summary:
        if self.plan.settings.verbose:
            print(explain(self.plan, len(graph.tasks)), file=sys.stderr)
        passes = [work for work, _ in self.plan.passes]
        names = dict.fromkeys(name for work in passes for name in work.names)
        sources = dict.fromkeys(s.label for work in passes for s in work.stored)
        targets = dict.fromkeys(target.label for target in self._targets if target is not None)
        title = ", ".join(names) or "elementwise"
        return Summary(title, self.plan.backend, tuple(sources), tuple(targets), tuple(graph.stages))

    def unsuited(self) -> list[int]:
        """The targets that tasks must not write themselves, because blocks would share a chunk."""
        found = []
        for work, _ in self.plan.passes:
            routine = work.routine
            for key, _, index_map in work.direct + work.finished:
                target = self._targets[key] if isinstance(key, int) else None
                if isinstance(key, int) and target is not None and target.storage_chunks:
                    cut = [
                        (a, n)
                        for (a, _, _), n in zip(index_map, target.storage_chunks, strict=True)
                        if a is not None and routine.grid[a] > 1
                    ]
                    if self.plan.refusal or any(routine.block[a] % n or routine.phase[a] % n for a, n in cut):
                        found.append(key)
        return found


_NOWHERE = Stored()


def keep_values(exprs: Sequence[Expr], later: Sequence[Expr] = (), **scheduling: Any) -> None:
    """Fix the values of dask arrays that might vary, for work that computes `exprs` now and again.

    Those in the `later` expressions are fixed with them, if they share a task.
    """
    if varying := varying_sources(*exprs):
        keys = {key for each in varying for key in each.graph}
        linked = [each for each in varying_sources(*exprs, *later) if not keys.isdisjoint(each.graph)]
        both = [*exprs, *later]
        Computation(both, [None] * len(both), sparse="done", **scheduling).keep(linked)


def varying_sources(*exprs: Expr) -> list[DaskSource]:
    return [each for each in sources_of(*exprs) if isinstance(each, DaskSource) and not each.reread]


def _densely(expr: Expr, **scheduling: Any) -> Values:
    return Computation([expr], [None], sparse="done", **scheduling).run()[0]


def sparse_entries(expr: Expr, scheduler: Any = None) -> tuple[Sparse, Iterator[Entries]] | None:
    """An array like `expr` and its entries in order, as they are computed, if it has one fill value."""
    chosen = current(Settings.current(), scheduler)
    if not expr.sparse:
        return None
    keep_values([source(each) for each in varying_sources(expr)], scheduler=scheduler)
    return Resolver(chosen, partial(_densely, scheduler=scheduler)).entries(expr)


def gathered(like: Sparse, batches: Iterator[Entries]) -> Entries:
    """All of them, in this process's memory."""
    held, nbytes, limit = (
        [nothing(like.shape, like.dtype)],
        0,
        Settings.current().memory_limit or free_memory(),
    )
    for batch in batches:
        held.append(batch)
        if (nbytes := nbytes + 2 * batch.nbytes) > limit:  # joining them makes a copy
            raise MemoryLimitError(
                Message(
                    f"The stored values do not fit in the memory limit of {size_text(limit)}. ",
                    Remedy.SAVE_SPARSE_RESULT,
                )
            )
    return concatenated(held)
