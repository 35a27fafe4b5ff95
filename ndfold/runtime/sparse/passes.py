"""One pass over a formula's pattern: its order, its memory, and its tasks."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from dask.task_spec import DataNode, Task, TaskRef

from ndfold.backends.columns import Columnwise
from ndfold.backends.protocol import Backend
from ndfold.errors import MemoryLimitError
from ndfold.expr.indexing import Axes, Picks, along
from ndfold.expr.node import Expr, view
from ndfold.expr.operations import source
from ndfold.runtime.gate import Gate
from ndfold.runtime.scheduler import Scheduler
from ndfold.runtime.sparse.formula import Formula, Load
from ndfold.runtime.sparse.parts import as_columns, dealt, keeps_order, renumbered
from ndfold.runtime.sparse.tasks import Context, run_part
from ndfold.runtime.summary import Stage, Summary
from ndfold.sizes import size_text
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.sources import PAGE

ENTRY_COPIES = 3  # as read, as seen through its picks, and as decoded or aligned
PARTS_PER_THREAD = 4  # that are in flight while results are streamed


class SparsePass:
    """`order` holds the formula's axes longer than 1, slowest first."""

    def __init__(
        self,
        formula: Formula,
        order: Sequence[int],
        scheduler: Scheduler,
        backend: Backend,
        compute: Callable[[Expr], Values],
    ) -> None:
        self.formula, self.order, self.scheduler, self.backend = formula, list(order), scheduler, backend
        self.shape = tuple(formula.shape[axis] for axis in order)
        self._compute = compute
        self._loads: list[Load] = []

    def columns(self, lowered: Sequence[Expr], axes: Axes) -> list[Expr]:
        return as_columns(lowered, self.formula.operands, self._loads, self.order, axes)

    @property
    def entries(self) -> int:
        return sum(array.most_entries for array, _ in self.formula.operands)

    @property
    def sorts(self) -> bool:
        return not all(keeps_order(renumbered(picks, self.order)) for _, picks in self.formula.operands)

    @cached_property
    def dense(self) -> list[tuple[Values, Picks]]:
        """What the programs made so far need of each dense operand, in memory."""
        held = []
        for array, picks in self._loads:
            chosen = tuple(along(k, pick.source) for k, pick in enumerate(picks))
            part = view(
                array if isinstance(array, Expr) else source(array),
                chosen,
                tuple(len(p.source) for p in picks),
            )
            held.append((self._compute(part), renumbered(picks, self.order)))
        return held

    def task_bytes(self, programs: Sequence[Columnwise], slices: int) -> int:
        """What a task holds, if its part has no more than so many `slices`."""
        entries = max(sum(min(getattr(a, "page", PAGE), a.most_entries) for a, _ in self.formula.operands), 1)
        slices = min(slices, entries)
        wide = 8 * len(self.shape) + sum(array.dtype.itemsize for array, _ in self.formula.operands)
        schedules = [program.schedule(self.backend, slices, entries) for program in programs]
        scratch = max(each.scratch_bytes + each.spare_bytes for each in schedules)
        return (
            ENTRY_COPIES * wide * entries + scratch + 3 * slices * sum(t.itemsize for t in programs[0].dtypes)
        )

    def run(
        self, title: str, work: Callable[..., Any], task_bytes: int, *extra: Values, streaming: bool = False
    ) -> Iterator[Any]:
        """What `work` gives for each part, in order. If `streaming`, only a few are held at once."""
        scheduler = self.scheduler
        workers, threads, limit, remote = scheduler.resources
        arrays = [*(values for values, _ in self.dense), *extra]
        if task_bytes > limit:
            raise MemoryLimitError(
                f"A task on these sparse arrays needs {size_text(task_bytes)}, "
                f"and memory_limit is {size_text(limit)}. Raise the limit."
            )
        threads = min(threads, limit // task_bytes)
        operands = [(array, renumbered(picks, self.order)) for array, picks in self.formula.operands]
        parts = dealt(operands, self.shape, limit)
        window = PARTS_PER_THREAD * workers * threads if streaming else max(len(parts), 1)
        labels = tuple(dict.fromkeys(array.label for array, _ in operands))
        for start in range(0, len(parts), window):
            gate, token = Gate(threads), uuid.uuid4().hex
            context = Context(
                self.backend.name, scheduler.settings, gate, self.shape, tuple(p for _, p in self.dense)
            )
            shared = {f"dense-{token}-{n}": values for n, values in enumerate(arrays)}
            tasks: dict[Any, Any] = {key: DataNode(key, values) for key, values in shared.items()}
            name, chosen = f"{title}-sparse-{token}", parts[start : start + window]
            keys = [(name, n) for n in range(len(chosen))]
            for key, each in zip(keys, chosen, strict=True):
                sent = [part.portable() for part in each] if remote else each
                tasks[key] = Task(key, run_part, context, work, sent, *map(TaskRef, shared))
            summary = Summary(title, self.backend.name, labels, (), (Stage(title, name, len(keys), 0),))
            yield from scheduler.run(tasks, keys, gate, threads, summary)
