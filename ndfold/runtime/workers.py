"""The workers to plan for, which may be yet to start."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dask.system import CPU_COUNT

from ndfold.runtime import clients
from ndfold.runtime.budgets import IDLE_WORKER, idle_memory, worker_budget

QUIET_SECONDS = 10  # of waiting for a first worker, after which the user is told

_log = logging.getLogger(__name__)


class Workers(NamedTuple):
    number: int
    threads: int  # the most that one has
    budget: int  # the least memory that a plan may use on one, or 0 if none has a limit
    addresses: tuple[str, ...] = ()  # of those that can be asked questions

    @classmethod
    def of(cls, described: Mapping[str, Any], idle: Mapping[str, int]) -> Workers:
        """Both arguments are by address."""
        threads = max(worker["nthreads"] for worker in described.values())
        budgets = [
            worker_budget(worker["memory_limit"], idle.get(address, IDLE_WORKER))
            for address, worker in described.items()
            if worker["memory_limit"]
        ]
        return cls(len(described), threads, min(budgets, default=0))


UNKNOWN = Workers(1, 1, worker_budget(2**30))  # as in the `laptop` config


def present(client: Any) -> Workers | None:
    """Those that are up. In its own event loop, a client cannot be asked, so this is what it last heard."""
    if not client.asynchronous:
        found = clients.workers(client)
        return (
            Workers.of(found, idle_memory(client, found))._replace(addresses=tuple(found)) if found else None
        )
    if found := getattr(client.cluster, "scheduler_info", {}).get("workers", {}):
        return Workers.of(found, {})
    totals = client.scheduler_info()
    if number := totals.get("n_workers"):
        threads, limit = -(-totals["total_threads"] // number), totals["total_memory"] // number
        return Workers(number, threads, worker_budget(limit))
    return None


def promised(client: Any) -> Workers | None:
    """The worker that a local cluster would start."""
    from distributed import LocalCluster
    from distributed.worker_memory import parse_memory_limit

    if not isinstance(client.cluster, LocalCluster):
        return None
    options = client.cluster.new_spec["options"]
    threads = options.get("nthreads") or CPU_COUNT
    limit = parse_memory_limit(options.get("memory_limit", "auto"), threads, logger=_log)
    return Workers(1, threads, worker_budget(limit or 0))


def awaited(client: Any) -> Workers:
    """The first to come up. An adaptive cluster starts none until it has a task, so it is given one."""
    while True:
        probe = client.submit(time.time, pure=False)  # which a worker without ndfold can run too
        try:
            with suppress(TimeoutError):
                probe.result(QUIET_SECONDS)
            if not probe.done():
                _log.warning("ndfold is waiting for the first worker of %s.", client.scheduler.address)
            probe.result()
            if found := present(client):  # while it holds the probe's result, the worker is not retired
                return found
        finally:
            probe.release()
