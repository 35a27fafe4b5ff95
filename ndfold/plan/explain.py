"""A plan in figures and in words."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from ndfold.backends.discovery import named
from ndfold.backends.fused_loop import FusedLoop
from ndfold.ir.indexing import Shape
from ndfold.plan.planner import Plan
from ndfold.sizes import size_text
from ndfold.storage.pieces import DaskSource
from ndfold.storage.sparse.sources import Sparse


@dataclass(frozen=True)
class PassSummary:
    """One read of the data. `shape` and `block` are in memory order, without axes of length 1."""

    reductions: tuple[str, ...]
    shape: Shape
    block: Shape
    tasks: int
    bytes_read: int
    densifies: bool  # it makes dense blocks of a sparse array

    def __str__(self) -> str:
        return (
            f"{', '.join(self.reductions) or 'elementwise'} over {self.shape} in blocks of {self.block}: "
            f"{_counted(self.tasks, 'task')}, reads {size_text(self.bytes_read)}"
            + "; densifies a sparse array, a block at a time"
            * self.densifies
        )


@dataclass(frozen=True)
class SparseSummary:
    """One read of the stored values of sparse arrays, which comes before the dense passes."""

    reductions: tuple[str, ...]
    shape: Shape
    entries: int
    tasks: int
    bytes_read: int
    peak_memory: int
    sorts: bool

    def __str__(self) -> str:
        return (
            f"{', '.join(self.reductions)} over the {_counted(self.entries, 'stored value')} of sparse "
            f"{self.shape}{', sorted first' * self.sorts}: {_counted(self.tasks, 'task')}, "
            f"reads {size_text(self.bytes_read)}"
        )


@dataclass(frozen=True, repr=False)
class Explanation:
    """What a computation will do. Memory is in bytes for one worker, above what it holds when idle.

    `peak_memory` includes `result_memory`. `refusal` is why `compute` would refuse, if it would.
    """

    backend: str
    passes: tuple[PassSummary | SparseSummary, ...]
    tasks: int
    bytes_read: int
    peak_memory: int
    result_memory: int
    memory_limit: int
    refusal: str | None
    device_memory: int = 0
    source: tuple[str, ...] = ()  # of each generated kernel, if that was asked for
    delegated: tuple[str, ...] = ()  # what dask.array does, with memory that is not all counted here

    def __repr__(self) -> str:
        table = "\n".join(f"{name:13}{text}" if name else f"  {text}" for name, text in self._rows())
        return "\n\n".join([table, *self.source])

    def _repr_html_(self) -> str:
        kernels = "".join(f"<pre>{escape(text)}</pre>" for text in self.source)
        return html_table("ndfold plan", self._rows()) + kernels

    def _rows(self) -> list[tuple[str, str]]:
        result, limit = size_text(self.result_memory), size_text(self.memory_limit)
        rows = [
            ("backend", self.backend),
            ("passes", str(len(self.passes))),
            *(("", f"{number}. {summary}") for number, summary in enumerate(self.passes, 1)),
            ("tasks", f"{self.tasks:,}"),
            ("bytes read", size_text(self.bytes_read)),
            (
                "peak memory",
                f"{size_text(self.peak_memory)}, of which the result is {result} (limit {limit})",
            ),
        ]
        rows += [("dask.array", f"{', '.join(self.delegated)}; Dask manages that memory")] * bool(
            self.delegated
        )
        rows += [("on device", size_text(self.device_memory))] * bool(self.device_memory)
        return [*rows, ("refused", self.refusal)] if self.refusal else rows


def html_table(title: str, rows: Iterable[tuple[str, str]]) -> str:
    """Named lines of plain text, for a notebook, whose theme gives the colours."""
    left = 'style="text-align: left"'
    body = "".join(
        f"<tr><th {left}>{escape(name)}</th><td {left}>{escape(text)}</td></tr>" for name, text in rows
    )
    head = f'<tr><th colspan="2" {left}>{escape(title)}</th></tr>'
    # The classes keep Jupyter from typesetting what stands between two dollar signs in a name.
    return f'<table class="tex2jax_ignore mathjax_ignore"><thead>{head}</thead><tbody>{body}</tbody></table>'


def explain(
    plan: Plan, tasks: int, source: bool = False, sparse: Sequence[SparseSummary] = ()
) -> Explanation:
    """`tasks` is the size of the plan's graph."""
    passes = tuple(
        PassSummary(
            tuple(work.names),
            work.routine.shape,
            work.routine.block,
            split.tasks,
            work.bytes_read,
            any(isinstance(s, Sparse) for s in work.sources),
        )
        for work, split in plan.passes
    )
    read, tasks = (
        sum(p.bytes_read for p in passes) + sum(p.bytes_read for p in sparse),
        tasks + sum(p.tasks for p in sparse),
    )
    peak = max([plan.working_bytes, *(p.peak_memory for p in sparse)]) + plan.result_bytes
    return Explanation(
        plan.backend,
        (*sparse, *passes),
        tasks,
        read,
        peak,
        plan.result_bytes,
        plan.resources.memory_limit,
        plan.refusal and str(plan.refusal),
        plan.device_bytes,
        _kernels(plan) if source else (),
        delegated(each for work, _ in plan.passes for each in work.sources),
    )


def delegated(sources: Iterable[object]) -> tuple[str, ...]:
    """What dask.array does to give these sources their values."""
    return tuple(
        dict.fromkeys(step for each in sources if isinstance(each, DaskSource) for step in each.steps)
    )


def _kernels(plan: Plan) -> tuple[str, ...]:
    found: list[str] = []
    for work, _ in plan.passes:
        routine = work.routine
        for step in (*routine.each_block.steps, *routine.merge.steps, *routine.finish.steps):
            found += named(plan.backend).sources(step, routine.block) if isinstance(step, FusedLoop) else []
    return tuple(dict.fromkeys(found))


def _counted(n: int, noun: str) -> str:
    return f"{n:,} {noun}{'s' * (n != 1)}"
