"""The dashboard's figures as Prometheus metrics.

Labels name only states and the workers that are present, never a computation or a file, so the
number of series does not grow with use.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from distributed.http.scheduler.prometheus.core import PrometheusHandler
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter, GaugeMetricFamily as Gauge, Metric
from prometheus_client.registry import Collector

# By their keys in `meter.snapshot`.
_PER_WORKER: dict[str, tuple[type[Counter | Gauge], str, str]] = {
    "tasks": (Counter, "tasks", "Tasks finished"),
    "bytes_read": (Counter, "read_bytes", "Bytes read from sources"),
    "read_seconds": (Counter, "read_seconds", "Time spent reading, over all threads"),
    "kernel_seconds": (Counter, "kernel_seconds", "Time spent in kernels, over all threads"),
    "write_seconds": (Counter, "write_seconds", "Time spent writing, over all threads"),
    "workspace_bytes": (Gauge, "workspace_bytes", "Memory that workspaces hold"),
    "workspace_peak_bytes": (Gauge, "workspace_peak_bytes", "The most that tasks took from workspaces"),
    "workspace_allocations": (Counter, "workspace_allocations", "Allocations that workspaces made"),
    "workspace_spills": (Counter, "workspace_spills", "Requests that did not fit in a workspace"),
}


class Metrics(PrometheusHandler):
    """Dask's metrics and then ours, which stay out of the registry that the whole process shares."""

    def get(self) -> None:
        super().get()  # type: ignore[no-untyped-call]
        registry = CollectorRegistry()
        registry.register(_Scrape(self.extra["figures"]()))
        self.write(generate_latest(registry))


class _Scrape(Collector):
    def __init__(self, figures: dict[str, Any]) -> None:
        self.figures = figures

    def collect(self) -> Iterator[Metric]:
        yield from _of_computations(self.figures)
        yield from _of_workers({w["name"]: w["meter"] for w in self.figures["workers"] if w["meter"]})


def _of_computations(figures: dict[str, Any]) -> Iterator[Metric]:
    ended = Counter("ndfold_computations", "Computations that have ended", labels=["state"])
    for state, count in figures["endings"].items():
        ended.add_metric([state], count)
    yield ended
    yield Counter(
        "ndfold_read_bytes", "Bytes read by the finished tasks of all passes", figures["bytes_read"]
    )
    yield Counter("ndfold_exchanged_bytes", "Bytes that exchanges handed over", figures["bytes_exchanged"])
    yield Counter("ndfold_spilled_bytes", "Bytes that plans left to spill", figures["bytes_spilled"])
    running = figures["running"]
    passes = [p for computation in running for p in computation["passes"]]
    yield Gauge("ndfold_running_computations", "Computations that are running", len(running))
    for name, text, value in [
        ("passes", "Passes", len(passes)),
        ("tasks", "Reading tasks", sum(p["tasks"] for p in passes)),
        ("tasks_done", "Finished reading tasks", sum(p["tasks_done"] for p in passes)),
        ("bytes_per_second", "Summed mean read rates", sum(c["bytes_per_second"] for c in running)),
    ]:
        yield Gauge(f"ndfold_running_{name}", f"{text} of the running computations", value)


def _of_workers(meters: dict[str, dict[str, Any]]) -> Iterator[Metric]:
    info = Gauge(
        "ndfold_worker_info", "What a worker has computed on", labels=["worker", "backend", "device"]
    )
    for worker, meter in meters.items():
        info.add_metric([worker, meter["backend"], meter["device"]], 1)
    yield info
    for key, (kind, name, text) in _PER_WORKER.items():
        family = kind(f"ndfold_worker_{name}", text, labels=["worker"])
        for worker, meter in meters.items():
            family.add_metric([worker], meter[key])
        yield family
