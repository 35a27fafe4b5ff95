"""Clusters on this machine."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

from dask.system import CPU_COUNT
from distributed import LocalCluster, Nanny, Status, Worker
from distributed.deploy.utils import nprocesses_nthreads

from ndfold import system
from ndfold.cluster.configs import LOOPBACK, Config
from ndfold.cluster.options import capped, credentials, dashboard


class _MainModule:
    """A spawned process runs the main script again, unless that is a module named `__main__`."""

    def __init__(self) -> None:
        self._specs: list[ModuleSpec | None] = []  # the module's own, then a stand-in for each further user
        self._lock = threading.Lock()

    @contextmanager
    def hidden(self) -> Iterator[None]:
        main = sys.modules["__main__"]
        with self._lock:
            self._specs.append(getattr(main, "__spec__", None))
            main.__spec__ = ModuleSpec("__main__", None)
        try:
            yield
        finally:
            with self._lock:
                main.__spec__ = self._specs.pop()


class ScriptWorker(Worker):
    """A worker that ignores Ctrl-C, which a terminal sends to all of its processes."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        super().__init__(*args, **kwargs)


class ScriptNanny(Nanny):
    """A nanny whose worker neither runs the main script nor gets Ctrl-C, which the client acts on."""

    _main_module = _MainModule()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["worker_class"] = ScriptWorker
        super().__init__(*args, **kwargs)

    async def instantiate(self) -> Status:
        system.shield_children()  # while they start. This is the cluster's own thread
        with self._main_module.hidden():
            return await super().instantiate()


def _network_options(config: Config) -> dict[str, Any]:
    options = {"host": LOOPBACK, **config.options}
    security = credentials(options.get("security"))
    encrypted = security is not None and security.require_encryption
    if options["host"] not in (LOOPBACK, "localhost") and not encrypted:
        raise ValueError(f"anyone who reached {options['host']} could run code there. Add security=True")
    return options | {
        "security": security,
        "protocol": "tls" if encrypted else "tcp",
        "dashboard_address": dashboard(options.get("dashboard_address", 0)),
        "worker_dashboard_address": None,  # a worker then serves its metrics on `host`, without Bokeh
        "death_timeout": config.start_timeout,
    }


def processors(config: Config) -> LocalCluster:
    options = _network_options(config)
    workers, threads = options.get("n_workers"), options.get("threads_per_worker")
    if options.get("processes", True):
        options["worker_class"] = ScriptNanny
        if workers is None:
            workers = max(CPU_COUNT // threads, 1) if threads else nprocesses_nthreads()[0]
    else:
        # Dask would hold the whole of this process to one worker's limit, and pause the work for good.
        options["memory_limit"], workers = None, 1 if workers is None else workers
    threads = capped(threads or max(CPU_COUNT // max(workers, 1), 1))
    return LocalCluster(**options | {"n_workers": workers, "threads_per_worker": threads})


def gpus(config: Config) -> Any:
    from dask_cuda import LocalCUDACluster

    options = _network_options(config)
    options["threads_per_worker"] = capped(options.get("threads_per_worker", 1))
    return LocalCUDACluster(**options, worker_class=ScriptNanny)
