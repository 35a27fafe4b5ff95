"""Making a plan: stages for some requests, fitted to the memory limit."""

from __future__ import annotations

from collections.abc import Sequence

from ndfold.backends.protocol import Backend
from ndfold.ir.node import Expr
from ndfold.plan.exchanges import ExchangeRewriter
from ndfold.plan.fetching import with_reads_ahead
from ndfold.plan.fitting import fit
from ndfold.plan.fusion import Fused
from ndfold.plan.plan import Plan
from ndfold.plan.plan_cache import fused_for
from ndfold.plan.sharing import with_shared_reads
from ndfold.plan.splitting import first_split
from ndfold.runtime.scheduler import Resources
from ndfold.settings import Settings
from ndfold.stages.copy import Copy, block_in_target, suits
from ndfold.stages.map_reduce.groups import with_groups_cut
from ndfold.stages.map_reduce.stage import MapReduce, Output
from ndfold.stages.stage import Intermediate, Request, Stage
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import byte_strides
from ndfold.storage.staging import Staged


class Planner:
    """Makes stages, and fits them. `device_limit` is what a worker may use of the backend's device."""

    def __init__(
        self, settings: Settings, resources: Resources, backend: Backend, device_limit: int = 0
    ) -> None:
        self.settings, self.resources, self.backend = settings, resources, backend
        self.stages: list[Stage] = []  # those that come before the requests' own
        self._device_limit = device_limit

    def add_intermediate(self, expr: Expr, is_pinned: bool = False) -> Intermediate:
        """Add the stages that compute `expr`, for a later stage to read. A pinned one stays whole."""
        made = Intermediate(
            expr.shape,
            expr.dtype,
            byte_strides(expr.shape, expr.dtype),
            is_step=is_pinned,
            is_pinned=is_pinned,
        )
        self.stages += self._stages_for([Request(expr)], [made])
        return made

    def plan(self, requests: Sequence[Request] = (), shares_reads: bool = True) -> Plan:
        """The stages that were added, and then those for `requests`."""
        workers = self.resources.workers
        sizes = [r.nbytes if r.returned or (r.target is None and r.staging is None) else 0 for r in requests]
        on_device = -(
            -sum([size for size, r in zip(sizes, requests, strict=True) if r.stays_on_device]) // workers
        )
        # What would crowd the device is kept in host memory instead.
        has_room = self.backend.memory_space.on_device and 4 * on_device <= 3 * self._device_limit
        if not has_room and any(r.stays_on_device for r in requests):
            requests, on_device = [r._replace(stays_on_device=False) for r in requests], 0
        numbers, results = range(len(requests)), -(-sum(sizes) // workers) - on_device
        plan = self._fitted(
            [*self.stages, *self._stages_for(requests, numbers)], results, on_device, shares_reads
        )
        if plan.refusal and any(r.staging and r.target and r.target.storage_chunks for r in requests):
            # Blocks that follow the target's chunks may be too large, where those for staging are not.
            stages = self._stages_for(requests, numbers, stages_all=True)
            plan = self._fitted([*self.stages, *stages], results, on_device, shares_reads)
        return plan

    def plan_alone(self, stage: Stage) -> Plan:
        return self._fitted([stage], 0, 0, False)

    def _stages_for(
        self, requests: Sequence[Request], keys: Sequence[int | Intermediate], stages_all: bool = False
    ) -> list[Stage]:
        exchanges = ExchangeRewriter(self._stages_into, self.resources)
        exprs = exchanges.rewritten([r.expr for r in requests])
        requests = [r if r.expr is x else r._replace(expr=x) for r, x in zip(requests, exprs, strict=True)]
        return exchanges.stages + self._map_reduce_stages(requests, keys, stages_all)

    def _stages_into(self, exprs: Sequence[Expr], made: Sequence[Intermediate]) -> list[Stage]:
        return self._map_reduce_stages([*map(Request, exprs)], made)

    def _map_reduce_stages(
        self, requests: Sequence[Request], keys: Sequence[int | Intermediate], stages_all: bool = False
    ) -> list[Stage]:
        all_threads, stages, copies = self.resources.workers * self.resources.threads, list[Stage](), []
        lowered = [r._replace(target=None) for r in requests] if stages_all else requests
        is_local = not (self.resources.remote or self.resources.is_exported)
        for fused in fused_for(lowered, self.backend, is_local):
            fused = fused._replace(program=with_groups_cut(fused.program, fused.sources, all_threads))
            direct = [_output(each, fused, lowered, keys) for each in fused.direct]
            finished = [_output(each, fused, lowered, keys) for each in fused.finished]
            writes = not all(each.target is None or isinstance(each.target, InMemory) for each in direct)
            split = first_split(fused.program, fused.sources, self.settings, all_threads, writes, is_local)
            stages.append(
                MapReduce(fused.names, split, fused.sources, direct, finished, self.resources.remote)
            )
            for each in direct + finished:
                target = requests[each.key].target if isinstance(each.key, int) else None
                if isinstance(each.key, int) and isinstance(each.target, Staged) and target is not None:
                    copies.append(Copy(each.key, each.target, target, all_threads))
        return [*stages, *copies]

    def _fitted(self, stages: Sequence[Stage], results: int, on_device: int, shares_reads: bool) -> Plan:
        device_room = self._device_limit - on_device
        plan = fit(
            Plan(stages, self.settings, self.resources, self.backend.name, results, device_room, on_device)
        )
        shares_reads = shares_reads and not (self.resources.is_exported or self.resources.is_pool)
        if plan.refusal:
            return plan
        return with_reads_ahead(with_shared_reads(plan) if shares_reads else plan)


def _output(
    made: Output, fused: Fused, requests: Sequence[Request], keys: Sequence[int | Intermediate]
) -> Output:
    """An output, with what its request says of where it goes."""
    if not isinstance(made.key, int):
        return made
    (_, target, returned, stays_on_device, staging), program = requests[made.key], fused.program
    if staging is not None and (
        target is None or not suits(target, program.shape, program.block, program.phase, made.index_map)
    ):
        target = staging.suited_to(block_in_target(program.block, made.index_map))
    return Output(
        keys[made.key],
        made.shape,
        made.dtype,
        made.index_map,
        None if returned else target,
        returned,
        stays_on_device,
    )
