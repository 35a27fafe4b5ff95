"""How much of a worker's memory a plan may use, given what the worker already holds."""

from __future__ import annotations

import gc
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ndfold.errors import ClusterError
from ndfold.monitoring import meter
from ndfold.runtime import clients

SPILL_FRACTION = 0.7  # of its limit, at which a worker's process starts to spill
IDLE_WORKER = 180 * 2**20  # the least that a worker counts for: Dask, LLVM and the storage libraries
FIRST_TASKS = 75 * 2**20  # of that, what a worker's first tasks load
DRIFT = 16 * 2**20  # a smaller change in what a worker holds is not worth asking about


class _Idle(NamedTuple):
    nbytes: int
    is_stuck: bool  # Dask pauses it, even with all of its data spilled


def worker_budget(limit: int, idle: int = IDLE_WORKER) -> int:
    """What plans may use of a worker's limit without making it spill."""
    return max(int(SPILL_FRACTION * limit) - idle, limit // 10)


def idle_memory(client: Any, workers: Mapping[str, Any]) -> Mapping[str, int]:
    """What workers hold between tasks, which includes all that the user's code has imported there.

    A heartbeat may date from the middle of a computation, so it only says which workers to ask again.
    """
    known = clients.KnownCluster.of(client).idle
    stale = [
        address
        for address, worker in workers.items()
        if worker["memory_limit"] and abs(_last_heard(worker["metrics"]) - known.get(address, 0)) > DRIFT
    ]
    answers = clients.answers(client, (_measure,), stale) if stale else {}
    measured: dict[str, _Idle] = {address: idle for address, idle in answers.items() if idle}
    if sum(idle.is_stuck for idle in measured.values()) == len(workers):
        raise ClusterError(
            "Dask has paused every worker, because each holds nearly all of its memory_limit with no work to "
            "do. Raise that limit, or import less in the workers."
        )
    known.update((address, idle.nbytes) for address, idle in measured.items())
    return known


def _last_heard(metrics: Mapping[str, Any]) -> int:
    data = metrics["managed_bytes"] - metrics["spilled_bytes"]["memory"]
    return int(max(metrics["memory"] - data, IDLE_WORKER))


def _measure(dask_worker: Any) -> _Idle | None:
    """None while it is at work. Dask can spill its data, and a plan counts its own workspaces."""
    if dask_worker.state.executing_count or dask_worker.state.transfer_incoming_count:
        return None
    spilled, _ = getattr(dask_worker.data, "spilled_total", (0, 0))
    counts, manager = meter.snapshot(), dask_worker.memory_manager
    resident = dask_worker.monitor.get_process_memory
    reusable = dask_worker.state.nbytes - spilled + counts["workspace_bytes"]
    pause = (manager.memory_pause_fraction or math.inf) * manager.memory_limit
    if resident() - reusable > pause:
        gc.collect()  # as Dask is about to do
    held = resident() - reusable
    return _Idle(max(held + (0 if counts["tasks"] else FIRST_TASKS), IDLE_WORKER), held > pause)
