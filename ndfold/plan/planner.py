"""Making a plan: stages for some requests, fitted to the memory limit."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ndfold.backends.protocol import Backend
from ndfold.ir.node import Expr
from ndfold.plan.fitting import fit, fit_tasks
from ndfold.plan.fusion import Fused
from ndfold.plan.plan_cache import fused_for
from ndfold.plan.sharing import with_shared_reads
from ndfold.plan.splitting import first_split
from ndfold.runtime.graph import Graph
from ndfold.runtime.scheduler import Resources
from ndfold.settings import Settings
from ndfold.stages.copy import Copy, block_in_target, suits
from ndfold.stages.delegate import with_delegates
from ndfold.stages.map_reduce.stage import MapReduce, Output
from ndfold.stages.stage import Intermediate, Request, Stage
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored, byte_strides
from ndfold.storage.staging import Staged


@dataclass(frozen=True)
class Plan:
    """Stages in an order in which they can run. Sizes are for one worker."""

    stages: Sequence[Stage]
    settings: Settings
    resources: Resources
    backend: str
    threads: int  # how many of a worker's threads fit in its memory
    is_frugal: bool
    working_bytes: int  # at the peak, beside the results
    result_bytes: int
    device_bytes: int
    refusal: str | None  # if there is one, the plan must not run

    def graph(self, targets: Mapping[int, Stored], is_sent: bool | None = None) -> Graph:
        graph = Graph(self.settings, self.resources, self.threads, self.is_frugal, targets, is_sent)
        for stage in self.stages:
            stage.add_tasks(graph)
        return graph

    @property
    def spilled_bytes(self) -> int:
        outputs = (output for stage in self.stages for output in stage.outputs)
        boxes = ((x, [edges[-1] - edges[0] for edges in x.cuts]) for x in outputs if not x.in_memory)
        return sum(math.prod(lengths) * x.dtype.itemsize for x, lengths in boxes)

    @property
    def outputs(self) -> dict[int, Output]:
        """How each request is made, by its number."""
        made = (each for stage in self.stages if isinstance(stage, MapReduce) for each in stage.products)
        return {each.key: each for each in made if isinstance(each.key, int)}


class Planner:
    """Makes stages, and fits them. `device_limit` is what a worker may use of the backend's device."""

    def __init__(
        self, settings: Settings, resources: Resources, backend: Backend, device_limit: int = 0
    ) -> None:
        self.settings, self.resources, self.backend = settings, resources, backend
        self.stages: list[Stage] = []  # those that come before the requests' own
        self._device_limit = device_limit

    def add_intermediate(self, expr: Expr) -> Intermediate:
        """Add the stages for an array that a stage which is yet to be added needs whole."""
        made = Intermediate(expr.shape, expr.dtype, byte_strides(expr.shape, expr.dtype), is_pinned=True)
        self.stages += self._stages_for([Request(expr)], [made])
        return made

    def plan(self, requests: Sequence[Request] = (), shares_reads: bool = True) -> Plan:
        """The stages that were added, and then those for `requests`."""
        workers = self.resources.workers
        sizes = [r.nbytes if r.returned or (r.target is None and r.staging is None) else 0 for r in requests]
        resident = -(-sum([size for size, r in zip(sizes, requests, strict=True) if r.resident]) // workers)
        # What would crowd the device is kept in host memory instead.
        has_room = self.backend.memory_space.on_device and 4 * resident <= 3 * self._device_limit
        if not has_room and any(r.resident for r in requests):
            requests, resident = [r._replace(resident=False) for r in requests], 0
        numbers, results = range(len(requests)), -(-sum(sizes) // workers) - resident
        plan = self._fitted(
            [*self.stages, *self._stages_for(requests, numbers)], results, resident, shares_reads
        )
        if plan.refusal and any(r.staging and r.target and r.target.storage_chunks for r in requests):
            # Blocks that follow the target's chunks may be too large, where those for staging are not.
            stages = self._stages_for(requests, numbers, stages_all=True)
            plan = self._fitted([*self.stages, *stages], results, resident, shares_reads)
        return plan

    def plan_alone(self, stage: Stage) -> Plan:
        return self._fitted([stage], 0, 0, False)

    def _stages_for(
        self, requests: Sequence[Request], keys: Sequence[int | Intermediate], stages_all: bool = False
    ) -> list[Stage]:
        all_threads, stages, copies = self.resources.workers * self.resources.threads, list[Stage](), []
        lowered = [r._replace(target=None) for r in requests] if stages_all else requests
        for fused in fused_for(lowered, self.backend):
            direct = [_output(each, fused, lowered, keys) for each in fused.direct]
            finished = [_output(each, fused, lowered, keys) for each in fused.finished]
            writes = not all(each.target is None or isinstance(each.target, InMemory) for each in direct)
            split = first_split(fused.program, fused.sources, self.settings, all_threads, writes)
            stages.append(
                MapReduce(fused.names, split, fused.sources, direct, finished, self.resources.remote)
            )
            for each in direct + finished:
                target = requests[each.key].target if isinstance(each.key, int) else None
                if isinstance(each.key, int) and isinstance(each.target, Staged) and target is not None:
                    copies.append(Copy(each.key, each.target, target, all_threads))
        return [*stages, *copies]

    def _fitted(self, stages: Sequence[Stage], results: int, resident: int, shares_reads: bool) -> Plan:
        resources, device_room = self.resources, self._device_limit - resident
        fitted = fit(stages, resources, results, device_room)
        if shares_reads and not resources.is_exported and not fitted.refusal:
            spare = resources.memory_limit - fitted.working_bytes - results
            stages = with_shared_reads(fitted.stages, spare, resources.workers * fitted.threads)
            if stages is not fitted.stages:
                shared = fit_tasks(stages, resources, results, device_room, may_split=False)
                fitted = fitted if shared.refusal else shared
                for stage in fitted.stages:
                    stage.settled()
        return Plan(
            with_delegates(fitted.stages),
            self.settings,
            resources,
            self.backend.name,
            fitted.threads,
            fitted.is_frugal,
            fitted.working_bytes,
            results,
            fitted.device_bytes + resident,
            fitted.refusal,
        )


def _output(
    made: Output, fused: Fused, requests: Sequence[Request], keys: Sequence[int | Intermediate]
) -> Output:
    """An output, with what its request says of where it goes."""
    if not isinstance(made.key, int):
        return made
    (_, target, returned, resident, staging), program = requests[made.key], fused.program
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
        resident,
    )
