"""Planning and running computations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ndfold.backends.discovery import named
from ndfold.errors import Message, Remedy
from ndfold.execution.planning import planned
from ndfold.execution.replanning import Replanner
from ndfold.execution.running import run_graph
from ndfold.ir.dtypes import BF16
from ndfold.ir.node import Expr
from ndfold.ir.operations import source
from ndfold.plan.explain import Explanation, explain
from ndfold.plan.plan import Plan
from ndfold.runtime.backend_choice import selected, supposed
from ndfold.runtime.scheduler import current, free_memory
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.sparse.rewriting import SparseRewriter
from ndfold.stages.stage import Request
from ndfold.storage.memory import InMemory
from ndfold.storage.origins import sources_of
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.sparse.sources import Sparse
from ndfold.storage.staging import Staged, StagingFiles

SMALL_RESULT = 2**24  # in bytes; there is room for so much without asking the system
LONG_WORK = 2**28  # in bytes; beside so much data, one more plan takes no time
_NOWHERE = Stored()


class Computation:
    """Expressions with a plan. Each goes to its target or, where that is None, to a new array.

    Making one reads and runs nothing. Where the plan depends on data, `plan` supposes the usual case.
    """

    def __init__(
        self,
        exprs: Sequence[Expr],
        targets: Sequence[Stored | None],
        stays_on_device: bool = False,
        supposing: str | None = None,
        staging: StagingFiles | None = None,
        **scheduling: Any,
    ) -> None:
        """With `stays_on_device`, results are left on the backend's device if that has room.

        `supposing` names a backend to plan for, even if it cannot run here. `staging` gives scratch files for
        the results that have no target, or whose blocks do not suit their target.
        """
        settings = Settings.current()
        self.scheduler = current(settings, **scheduling)
        ends_on_device = stays_on_device or any(target is not None and target.on_device for target in targets)
        self._backend = (
            selected(self.scheduler, exprs, ends_on_device=ends_on_device)
            if supposing is None
            else supposed(settings, supposing)
        )
        self._exprs, self._staging, remote = exprs, staging, self.scheduler.resources.remote
        # Dask loses the dtype of bfloat16 when it moves a CuPy array.
        stays_on_device = stays_on_device and not (remote and any(expr.dtype == BF16 for expr in exprs))
        self._requests = []
        for n, (expr, target) in enumerate(zip(exprs, targets, strict=True)):
            tiles = None if staging is None else staging.layouts[n]
            # Workers cannot write to this process's memory, so they send back what belongs there.
            returned = remote and tiles is None and (target is None or isinstance(target, InMemory))
            self._requests.append(Request(expr, target, returned, stays_on_device, tiles))

    @cached_property
    def _supposed(self) -> tuple[Plan, SparseRewriter | None]:
        return planned(self._requests, self.scheduler, self._backend)

    @property
    def plan(self) -> Plan:
        """Its refusal is why `run` would refuse, if it would."""
        return self._with_gathering(self._supposed[0])

    def explain(self, source: bool = False) -> Explanation:
        written = {n: _NOWHERE for n, request in enumerate(self._requests) if not request.returned}
        plan, sparse = self.plan, self._supposed[1]
        if sparse and sparse.suppositions and not plan.refusal:  # checking those reads data too
            checked, _ = planned(self._requests, self.scheduler, self._backend, checks=True)
            plan = replace(plan, stages=checked.stages)
        return explain(plan, plan.task_total(written), source)

    def _with_gathering(self, plan: Plan) -> Plan:
        """The plan, refused if this process has no room for what the workers return."""
        returned = sum([r.nbytes * (1 + (r.target is None)) for r in self._requests if r.returned])
        if plan.refusal or returned <= SMALL_RESULT or returned <= free_memory():
            return plan
        needs = f"Gathering the result takes {size_text(returned)}, more than this machine has free. "
        return replace(plan, refusal=Message(needs, Remedy.SAVE_RESULT))

    def _final_plan(self) -> Plan:
        """A plan that supposes nothing. To make one for sparse work may take running some of its stages."""
        if not any(x.sparse for x in self._exprs):
            return self._supposed[0]
        if _bytes_involved(self._exprs) > LONG_WORK:  # which should be refused before any of it runs
            plan, sparse = self._supposed
            if sparse is None or sparse.is_final or (plan.refusal and not sparse.is_estimate):
                return plan
        return planned(self._requests, self.scheduler, self._backend, Replanner)[0]

    def run(self) -> list[Values]:
        """Fill the targets, and give the new arrays."""
        plan, arrays, filled = self._with_gathering(self._final_plan()), {}, dict[int, Stored]()
        plan.check()  # before its results are allocated
        for n, output in plan.results.items():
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

    def persist(self) -> list[Expr]:
        """Compute the expressions into the workers' memory, and give them as sources."""
        if self.scheduler.client is None:
            return [source(InMemory(values)) for values in self.run()]
        plan = self._final_plan()
        graph = plan.graph({})
        results = [graph.results[n] for n in range(len(graph.results))]
        keys = [key for made in results for key in made.piece_keys()]
        futures = dict(zip(keys, run_graph(self.scheduler, plan, graph, keys, keep=True), strict=True))
        return [source(x.persisted({key: futures[key] for key in x.piece_keys()})) for x in results]


def _bytes_involved(exprs: Sequence[Expr]) -> int:
    """The size of the results and of the sources."""
    results = sum(math.prod(x.shape) * x.dtype.itemsize for x in exprs)
    return results + sum(x.stored_bytes if isinstance(x, Sparse) else x.nbytes for x in sources_of(*exprs))
