"""Planning and running computations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from dask.task_spec import DataNode

from ndfold.backends.discovery import named
from ndfold.errors import MemoryLimitError, Message, Remedy
from ndfold.execution.replanning import Replanner
from ndfold.execution.running import disk_refusal, run_graph
from ndfold.ir.dtypes import BF16
from ndfold.ir.node import Expr
from ndfold.ir.operations import source
from ndfold.ir.rewriting import walk
from ndfold.plan.explain import Explanation, explain
from ndfold.plan.planner import Plan, Planner
from ndfold.runtime.backend_choice import selected, supposed
from ndfold.runtime.scheduler import current, free_memory
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.sparse.rewriting import SparseRewriter
from ndfold.stages.delegate import keep_pieces, spill_tasks
from ndfold.stages.stage import Request
from ndfold.storage.memory import InMemory
from ndfold.storage.origins import sources_of
from ndfold.storage.pieces import DaskSource, cells
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.sparse.entries import Entries, concatenated, nothing
from ndfold.storage.sparse.sources import Sparse
from ndfold.storage.staging import Staged, StagingFiles

SMALL_RESULT = 2**24  # in bytes; there is room for so much without asking the system
_NOWHERE = Stored()


class Computation:
    """Expressions with a plan. Each goes to its target or, where that is None, to a new array.

    Making one reads and runs nothing. Where the plan depends on data, `plan` supposes the usual case.
    """

    def __init__(
        self,
        exprs: Sequence[Expr],
        targets: Sequence[Stored | None],
        resident: bool = False,
        supposing: str | None = None,
        staging: StagingFiles | None = None,
        **scheduling: Any,
    ) -> None:
        """`resident` results stay on a device. `supposing` plans for a backend that need not run.

        With `staging`, a result goes to a file from there unless its blocks suit a target.
        """
        settings = Settings.current()
        self.scheduler, self._scheduling = current(settings, **scheduling), scheduling
        self._backend = (
            selected(self.scheduler, exprs) if supposing is None else supposed(settings, supposing)
        )
        self._exprs, self._staging, remote = exprs, staging, self.scheduler.resources.remote
        # Dask loses the dtype of bfloat16 when it moves a CuPy array.
        resident = resident and not (remote and any(expr.dtype == BF16 for expr in exprs))
        self._requests = []
        for n, (expr, target) in enumerate(zip(exprs, targets, strict=True)):
            tiles = None if staging is None else staging.layouts[n]
            # Workers cannot write to this process's memory, so they send back what belongs there.
            returned = remote and tiles is None and (target is None or isinstance(target, InMemory))
            self._requests.append(Request(expr, target, returned, resident, tiles))
        self._sparse: SparseRewriter | None = None
        self.plan = self._planned(SparseRewriter)

    def _planned(self, rewriter: type[SparseRewriter]) -> Plan:
        planner = Planner(self.scheduler.settings, self.scheduler.resources, *self._backend)
        if not any(expr.sparse for expr in self._exprs):
            return planner.plan(self._requests)
        self._sparse = sparse = rewriter(planner, self.scheduler)
        exprs = sparse.rewritten(self._exprs)
        plan = planner.plan([r._replace(expr=x) for r, x in zip(self._requests, exprs, strict=True)])
        return replace(plan, refusal=sparse.refusal or plan.refusal)

    @property
    def refusal(self) -> str | None:
        """Why `run` would refuse, if it would."""
        if refusal := self.plan.refusal or disk_refusal(self.plan):
            return refusal
        returned = sum([r.nbytes * (1 + (r.target is None)) for r in self._requests if r.returned])
        if returned <= SMALL_RESULT or returned <= free_memory():
            return None
        return Message(
            f"Gathering the result takes {size_text(returned)}, more than this machine has free. ",
            Remedy.SAVE_RESULT,
        )

    def explain(self, source: bool = False) -> Explanation:
        written = {n: _NOWHERE for n, request in enumerate(self._requests) if not request.returned}
        return explain(replace(self.plan, refusal=self.refusal), len(self.plan.graph(written).tasks), source)

    def _final_plan(self) -> Plan:
        """The plan, once all that it supposed has been found out."""
        sparse = self._sparse
        if (
            sparse
            and (sparse.suppositions or sparse.needs_client)
            and (sparse.is_estimate or not self.plan.refusal)
        ):
            keep_values([source(each) for each in varying_sources(*self._exprs)], **self._scheduling)
            self.plan = self._planned(Replanner)
        if self.plan.refusal:
            raise MemoryLimitError(self.plan.refusal)
        return self.plan

    def run(self) -> list[Values]:
        """Fill the targets, and give the new arrays."""
        plan, arrays, filled = self._final_plan(), {}, dict[int, Stored]()
        if refusal := self.refusal:
            raise MemoryLimitError(refusal)
        for n, output in plan.outputs.items():
            if isinstance(output.target, Staged) and self._staging is not None:
                filled[n] = self._staging.make(n, output.target)
            elif (target := self._requests[n].target) is not None:
                filled[n] = target
                target.settle()
            else:
                arrays[n] = output.piece.allocate(output.shape, named(plan.backend).memory_space)
                filled[n] = InMemory(arrays[n])
                filled[n].settle()
        graph = plan.graph({n: target for n, target in filled.items() if not self._requests[n].returned})
        keys = [made.piece_keys() for made in graph.results.values()]
        keys.append(list(dict.fromkeys([key for writers in graph.writers.values() for key in writers])))
        targets = [request.target for request in self._requests if request.target is not None]
        *results, _ = run_graph(self.scheduler, plan, graph, keys, targets)
        for (n, made), pieces in zip(graph.results.items(), results, strict=True):
            for box, piece in zip(made.boxes(), pieces, strict=True):
                filled[n].open().write(box, piece)
        for target in filled.values():
            target.settle()
        return [arrays[n] for n in sorted(arrays)]

    def persist(self) -> Expr:
        """Compute the one expression into the workers' memory, and give it as a source."""
        if self.scheduler.client is None:
            return source(InMemory(self.run()[0]))
        plan = self._final_plan()
        graph = plan.graph({})
        made = graph.results[0]
        futures = run_graph(self.scheduler, plan, graph, made.piece_keys(), keep=True)
        return source(made.persisted(dict(zip(made.piece_keys(), futures, strict=True))))


def keep_values(exprs: Sequence[Expr], later: Sequence[Expr] = (), **scheduling: Any) -> None:
    """Fix the values of dask arrays that might vary, for work that computes `exprs` now and again.

    The pieces that this work reads are computed now, and all later plans use those values. Dask arrays in
    the `later` expressions are fixed with them, if they share a task.
    """
    if not (varying := varying_sources(*exprs)):
        return
    scheduler, both = current(Settings.current(), **scheduling), [*exprs, *later]
    planner = Planner(scheduler.settings, scheduler.resources, *selected(scheduler, both))
    plan = planner.plan([Request(x) for x in both], shares_reads=False)
    graph, tasks = plan.graph({}), {key for each in varying for key in each.graph}
    results = (key for made in graph.results.values() for key in made.piece_keys())
    needed = set(walk(results, lambda key: getattr(graph.tasks.get(key), "dependencies", ())))
    fresh = {
        each: [i for i, _ in cells(each.cuts) if (each.token, *i) in needed and i not in each.kept]
        for each in varying_sources(*both)
        if not tasks.isdisjoint(each.graph)
    }
    spills = {
        key: task for each, indices in fresh.items() for key, task in spill_tasks(each, indices).items()
    }
    if keys := list(spills):
        kept = scheduler.run(graph.tasks | spills, keys, graph.limiter, keep=True)
        kept = kept if scheduler.client is not None else map(DataNode, keys, kept)
        by_key = dict(zip(keys, kept, strict=True))
        for each, indices in fresh.items():
            keep_pieces(each, indices, by_key)


def varying_sources(*exprs: Expr) -> list[DaskSource]:
    return [each for each in sources_of(*exprs) if isinstance(each, DaskSource) and not each.reread]


def sparse_entries(expr: Expr, scheduler: Any = None) -> tuple[Sparse, Iterator[Entries]] | None:
    """An array like `expr` and its entries in order, as they are computed, if it has one fill value."""
    chosen = current(Settings.current(), scheduler)
    if not expr.sparse:
        return None
    keep_values([source(each) for each in varying_sources(expr)], scheduler=scheduler)
    planner = Planner(chosen.settings, chosen.resources, *selected(chosen, [expr]))
    return Replanner(planner, chosen).entries(expr)


def gathered(like: Sparse, batches: Iterator[Entries]) -> Entries:
    """All of them, in this process's memory."""
    parts, nbytes = [nothing(like.shape, like.dtype)], 0
    limit = Settings.current().memory_limit or free_memory()
    for batch in batches:
        parts.append(batch)
        if (nbytes := nbytes + 2 * batch.nbytes) > limit:  # joining them makes a copy
            raise MemoryLimitError(
                Message(
                    f"The stored values do not fit in the memory limit of {size_text(limit)}. ",
                    Remedy.SAVE_SPARSE_RESULT,
                )
            )
    return concatenated(parts)
