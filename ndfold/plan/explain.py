"""A plan in figures and in words."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import astuple, dataclass
from html import escape
from typing import Any

from ndfold.backends.protocol import Traffic
from ndfold.monitoring.html import html_table
from ndfold.plan.plan import Plan
from ndfold.sizes import size_text
from ndfold.storage.pieces import DaskSource


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a computation will do, as `explain` gives it. Print it, or use its attributes.

    Attributes
    ----------
    backend, tasks
        The backend's name, and the number of tasks in the Dask graph.
    passes
        A summary of each pass, which has `reductions`, `tasks` and `bytes_read`.
    bytes_read, bytes_shared
        All that is read, before any compression, and the part of it that is read once for several tasks.
    bytes_spilled
        The size of the intermediate results that wait on disk.
    peak_memory, result_memory, memory_limit
        Bytes for one worker, above what it holds when idle. The peak includes the result.
    refusal
        Why `compute` would refuse the plan, or None.
    source
        The code of each generated kernel, if `explain` was given ``source=True``.
    delegated
        The steps that dask.array does. Their memory is not all counted here.
    device_memory, launches, device_bytes_read, bytes_to_device, bytes_to_host
        On a GPU: the memory used, the kernels launched, what they read, and the transfers each way.
    """

    backend: str
    passes: tuple[Any, ...]
    tasks: int
    bytes_read: int
    peak_memory: int
    result_memory: int
    memory_limit: int
    refusal: str | None
    device_memory: int = 0
    source: tuple[str, ...] = ()
    delegated: tuple[str, ...] = ()
    bytes_shared: int = 0
    bytes_spilled: int = 0
    launches: int = 0
    device_bytes_read: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0

    def __repr__(self) -> str:
        table = "\n".join(f"{name:13}{text}" if name else f"  {text}" for name, text in self._rows())
        return "\n\n".join([table, *self.source])

    def _repr_html_(self) -> str:
        kernels = "".join(f"<pre>{escape(text)}</pre>" for text in self.source)
        return html_table("ndfold plan", self._rows()) + kernels

    def _rows(self) -> list[tuple[str, str]]:
        peak, result, limit = map(size_text, (self.peak_memory, self.result_memory, self.memory_limit))
        rows = [
            ("backend", self.backend),
            ("passes", str(len(self.passes))),
            *(("", f"{number}. {summary}") for number, summary in enumerate(self.passes, 1)),
            ("tasks", f"{self.tasks:,}"),
            ("bytes read", size_text(self.bytes_read)),
            ("peak memory", f"{peak}, of which the result is {result} (limit {limit})"),
        ]
        if self.bytes_shared:
            rows.append(
                ("shared read", f"{size_text(self.bytes_shared)}, once for all the tasks that use it")
            )
        if self.bytes_spilled:
            rows.append(("spilled", size_text(self.bytes_spilled)))
        if self.delegated:
            rows.append(("dask.array", f"{', '.join(self.delegated)}; Dask manages that memory"))
        if self.device_memory:
            rows.append(("on device", size_text(self.device_memory)))
        if self.launches:
            inward, outward = size_text(self.bytes_to_device), size_text(self.bytes_to_host)
            rows.append(
                ("launches", f"{self.launches:,}, which read {size_text(self.device_bytes_read)} there")
            )
            rows.append(("transfers", f"{inward} to the device, {outward} to the host"))
        if self.refusal:
            rows.append(("refused", self.refusal))
        return rows


def explain(plan: Plan, tasks: int, source: bool = False) -> Explanation:
    """`tasks` is the size of the plan's graph."""
    summaries = {stage: stage.summary() for stage in plan.stages}
    shared = sum(stage.bytes_read for stage, summary in summaries.items() if summary is None)
    kernels = dict.fromkeys(text for stage in plan.stages for text in stage.kernels()) if source else {}
    return Explanation(
        plan.backend,
        tuple(filter(None, summaries.values())),
        tasks,
        sum(stage.bytes_read for stage in plan.stages),
        plan.working_bytes + plan.result_bytes,
        plan.result_bytes,
        plan.resources.memory_limit,
        plan.refusal and str(plan.refusal),
        plan.device_bytes,
        tuple(kernels),
        delegated(array for stage in plan.stages for array in stage.inputs),
        shared,
        plan.spilled_bytes,
        *astuple(sum((stage.traffic() for stage in plan.stages), Traffic())),
    )


def delegated(sources: Iterable[object]) -> tuple[str, ...]:
    """What dask.array does to give these sources their values."""
    return tuple(
        dict.fromkeys(step for each in sources if isinstance(each, DaskSource) for step in each.steps)
    )
