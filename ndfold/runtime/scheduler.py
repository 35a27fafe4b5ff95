"""Which of Dask's schedulers will run a computation, and what it has to offer."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import dask.base
import dask.config
import dask.local
import dask.threaded
import psutil
from dask.callbacks import Callback
from dask.system import CPU_COUNT

from ndfold.errors import ClusterError
from ndfold.monitoring.progress import progress_bar
from ndfold.monitoring.summary import Summary
from ndfold.runtime import clients, workers
from ndfold.runtime.limiter import TaskLimiter
from ndfold.runtime.shortening import is_a_chain, run_chain
from ndfold.settings import Settings

LOCAL_SHARE = 0.75  # of the memory that is free

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class Resources(NamedTuple):
    workers: int
    threads: int  # of each worker
    memory_limit: int  # of each worker
    remote: bool  # tasks run in other processes
    is_pool: bool = False  # they are a pool's, to which every piece is pickled again for each task
    is_exported: bool = False  # other code will choose which tasks run, and where
    is_cluster: bool = False  # its workers have disks of their own, and spill by themselves


class Scheduler(NamedTuple):
    get: Callable[..., Any]
    client: Any  # a distributed.Client, or None
    resources: Resources
    settings: Settings
    addresses: tuple[str, ...] = ()  # of a cluster's workers

    def run(
        self,
        tasks: dict[Any, Any],
        keys: list[Any],
        limiter: TaskLimiter,
        summary: Summary | None = None,
        keep: bool = False,
    ) -> Any:
        """The values of `keys` or, to `keep` them on a cluster's workers, their finished futures.

        When this returns, no task is at work.
        """
        summary = summary or Summary.of(tasks)
        if self.client is not None:
            return clients.run(self.client, tasks, keys, limiter, summary, self.settings.progress, keep)
        try:
            with progress_bar(summary.title, lambda: limiter.passed / summary.tasks, self.settings.progress):
                if self.get is not dask.threaded.get:
                    return self.get(tasks, keys)
                if not Callback.active and is_a_chain(tasks):
                    return run_chain(tasks, keys)
                return self.get(tasks, keys, num_workers=limiter.limit)
        finally:
            limiter.close()


def free_memory() -> int:
    """The bytes that this process may plan to use."""
    now = time.monotonic()
    return int(LOCAL_SHARE * min([_available(int(20 * now)), *_container_limits(int(now / 10))]))


@lru_cache(maxsize=1)
def _available(_tick: int) -> int:
    """Asking takes as long as a small task does."""
    return int(psutil.virtual_memory().available)


@lru_cache(maxsize=1)
def _container_limits(_tick: int) -> list[int]:
    texts = (path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists())
    return [int(text) for text in texts if text.isdigit()]


def _chosen(scheduler: Any) -> Callable[..., Any]:
    # To look for a client, Dask imports distributed, which takes a fifth of a second.
    chosen = scheduler is not None or dask.config.get("scheduler", None) or "distributed" in sys.modules
    try:
        return (dask.base.get_scheduler(scheduler=scheduler) if chosen else None) or dask.threaded.get
    except RuntimeError:  # Dask refuses a client inside that client's event loop
        with suppress(KeyError, ValueError):
            client = scheduler if hasattr(scheduler, "get") else sys.modules["distributed"].get_client()
            if client.asynchronous:
                return client.get  # type: ignore[no-any-return]
        raise


def _client_of(get: Callable[..., Any]) -> Any:
    client, distributed = getattr(get, "__self__", None), sys.modules.get("distributed")
    return client if distributed is not None and isinstance(client, distributed.Client) else None


def active_client() -> str | None:
    """The id of the client that would run a computation now."""
    client = _client_of(_chosen(None))
    return None if client is None else str(client.id)


def _on_cluster(get: Callable[..., Any], settings: Settings, found: workers.Workers) -> Scheduler:
    limit = settings.memory_limit or found.budget or free_memory()
    threads = min(found.threads, settings.threads or found.threads)
    resources = Resources(found.number, threads, limit, remote=True, is_cluster=True)
    return Scheduler(get, _client_of(get), resources, settings, found.addresses)


def foreseen(settings: Settings, may_wait: bool = True) -> Scheduler:
    """As `current`, for work that is not about to run. It waits for a worker only as a last resort."""
    get = _chosen(None)
    if (client := _client_of(get)) is None:
        return current(settings, get)
    found = workers.present(client) or workers.promised(client)
    if found is None and may_wait and not client.asynchronous:
        found = workers.awaited(client)
    return _on_cluster(get, settings, found or workers.UNKNOWN)


def current(settings: Settings, scheduler: Any = None, num_workers: int | None = None) -> Scheduler:
    """An explicit `scheduler`, or else the active client, or else threads. A cluster needs a worker first."""
    get = _chosen(scheduler)
    if (client := _client_of(get)) is not None:
        if client.asynchronous:
            raise ClusterError(
                "The Dask client is asynchronous, and this call would block its event loop. Use "
                "`await client.compute(x)`, or make the call through `await asyncio.to_thread(...)`."
            )
        return _on_cluster(get, settings, workers.present(client) or workers.awaited(client))
    threads = (
        num_workers or dask.config.get("num_workers", None) or min(settings.threads or CPU_COUNT, CPU_COUNT)
    )
    remote = get not in (dask.threaded.get, dask.local.get_sync)
    resources = Resources(
        1,
        1 if get is dask.local.get_sync else threads,
        settings.memory_limit or free_memory(),
        remote,
        is_pool=remote,
    )
    return Scheduler(get, None, resources, settings)
