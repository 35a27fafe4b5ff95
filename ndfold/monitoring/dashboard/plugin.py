"""What runs on the scheduler: it hears from clients, follows their tasks, and enlists the workers."""

from __future__ import annotations

import pickle
import weakref
from typing import Any, ClassVar

from distributed import SchedulerPlugin

from ndfold.monitoring import meter
from ndfold.monitoring.dashboard.ledger import Ledger
from ndfold.monitoring.dashboard.routes import add_routes
from ndfold.monitoring.summary import StageProgress, Summary

NAME = "ndfold"  # of the plugin, and of the workers' custom metric
_ENDINGS = {"memory": "done", "erred": "failed", "forgotten": "cancelled"}  # by the state of a task


class Monitor(SchedulerPlugin):
    name = NAME
    # Those of this process that have installed it.
    clients: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self.scheduler, self.ledger = scheduler, Ledger()
        scheduler.handlers.update(
            ndfold_begin=self.begin,
            ndfold_expect=self.expect,
            ndfold_fraction=self.ledger.fraction,
            ndfold_end=self.ledger.end,
        )
        add_routes(scheduler, self.figures)
        self._enlist(list(scheduler.workers))

    def begin(self, span: str, client: str, summary: dict[str, Any]) -> bool:
        if client in self.scheduler.clients:  # else it has left already, and nothing would end the record
            self.ledger.begin(span, client, _restored(summary))
        return True

    def expect(self, summary: dict[str, Any]) -> None:
        self.ledger.expect(_restored(summary))

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "waiting":
            self.ledger.arrive(key)
        elif finish in _ENDINGS:
            if finish == "memory":
                self.ledger.count(key)
            self.ledger.leave(key, _ENDINGS[finish])

    def remove_client(self, scheduler: Any, client: str) -> None:
        self.ledger.abandon(client)

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._enlist([worker])

    def figures(self) -> dict[str, Any]:
        """All that the page and Prometheus show. A worker's `meter` is None until it has reported."""
        workers = [
            {
                "name": str(w.name),
                "address": w.address,
                "threads": w.nthreads,
                "meter": w.metrics.get(NAME),
                "bytes_on_disk": w.memory.spilled,
            }
            for w in self.scheduler.workers.values()
        ]
        workers.sort(key=lambda worker: (len(worker["name"]), worker["name"]))
        return self.ledger.figures() | {"workers": workers}

    def _enlist(self, workers: list[str]) -> None:
        # A WorkerPlugin would keep any worker without ndfold from joining the cluster, and its
        # registration would wait for workers that cannot be reached.
        message = {"op": "run", "function": pickle.dumps(_report_in_heartbeats)}
        self.scheduler.loop.add_callback(
            self.scheduler.broadcast, msg=message, workers=workers, on_error="ignore"
        )


def _restored(summary: dict[str, Any]) -> Summary:
    return Summary(**summary)._replace(stages=tuple(StageProgress(*stage) for stage in summary["stages"]))


def _report_in_heartbeats(dask_worker: Any) -> None:
    dask_worker.metrics[NAME] = lambda _: meter.snapshot()
