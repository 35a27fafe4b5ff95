"""Which of Dask's schedulers will run a computation, and what it has to offer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dask.base
import dask.config
import dask.local
import dask.threaded
import psutil
from dask.system import CPU_COUNT

from ndfold.plan.memory import Resources
from ndfold.runtime.gate import Gate
from ndfold.settings import Settings

LOCAL_SHARE = 0.75  # of the memory that is free
# Of a worker's limit. It spills at 0.7, and the interpreter and its libraries count toward that.
WORKER_SHARE = 0.5

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class Scheduler(NamedTuple):
    get: Callable[..., Any]
    client: Any  # a distributed.Client, or None
    resources: Resources

    def run(self, tasks: dict[Any, Any], keys: list[Any], gate: Gate, threads: int) -> Any:
        """`threads` limits a local run. No local task is still at work when this returns."""
        try:
            if self.get is not dask.threaded.get:
                return self.get(tasks, keys)
            if len(tasks) == 1:
                return dask.local.get_sync(tasks, keys)
            return self.get(tasks, keys, num_workers=threads)
        finally:
            gate.close()


def free_memory() -> int:
    """The bytes that this process may plan to use."""
    limits = [
        int(text)
        for path in _CONTAINER_LIMITS
        if path.exists() and (text := path.read_text().strip()).isdigit()
    ]
    return int(LOCAL_SHARE * min([psutil.virtual_memory().available, *limits]))


def current(settings: Settings, scheduler: Any = None, num_workers: int | None = None) -> Scheduler:
    """An explicit `scheduler`, or else the active client, or else threads."""
    get = dask.base.get_scheduler(scheduler=scheduler) or dask.threaded.get
    client, distributed = getattr(get, "__self__", None), sys.modules.get("distributed")
    if distributed is not None and isinstance(client, distributed.Client):
        workers = list(client.scheduler_info(n_workers=-1).get("workers", {}).values())
        threads = max((worker["nthreads"] for worker in workers), default=1)
        limits = [int(WORKER_SHARE * worker["memory_limit"]) for worker in workers if worker["memory_limit"]]
        limit = settings.memory_limit or min(limits, default=0) or free_memory()
        return Scheduler(get, client, Resources(max(len(workers), 1), threads, limit, remote=True))
    threads = (
        1 if get is dask.local.get_sync else num_workers or dask.config.get("num_workers", None) or CPU_COUNT
    )
    remote = get not in (dask.threaded.get, dask.local.get_sync)
    return Scheduler(get, None, Resources(1, threads, settings.memory_limit or free_memory(), remote))
