"""One pass over a formula's pattern: its order, its memory, and its tasks."""

from __future__ import annotations

import itertools
import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import dask.config
import numpy as np
from dask.task_spec import DataNode, Task, TaskRef

from ndfold.backends.columns import Columnwise
from ndfold.backends.protocol import Backend
from ndfold.errors import MemoryLimitError, Message, Parameter
from ndfold.ir.attributes import Load
from ndfold.ir.indexing import MAX_SIZE, Axes, IndexMap, along
from ndfold.ir.node import Expr, view
from ndfold.ir.operations import source
from ndfold.monitoring.summary import Stage, Summary
from ndfold.plan.explain import SparseSummary
from ndfold.runtime.limiter import TaskLimiter
from ndfold.runtime.scheduler import Scheduler, free_memory
from ndfold.sizes import size_text
from ndfold.sparse.batches import Factors, Table, as_columns, batch_entries, batch_slices
from ndfold.sparse.formula import Formula
from ndfold.sparse.parts import Partition, dealt, keeps_order, rearranges, renumbered, seen
from ndfold.sparse.tasks import Context, Work, run_part
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import concatenated, flat, nothing
from ndfold.storage.sparse.sorting import SORTING_COPIES
from ndfold.storage.sparse.sources import Sparse

PAGE_COPIES = 2  # as read and as decoded. A lone operand is also seen through its picks
ENTRY_TEMPORARIES = 32  # bytes that NumPy takes for each entry of a batch, and as many again to gather
STATE_COPIES = 6  # of the slices' states: of entries and of backgrounds, before and after doubling
PARTS_PER_THREAD = 2  # that are in flight while results are streamed
UNSTREAMED_BYTES = 2**24  # results no larger are all gathered from one graph
LONGEST_DENSIFIED = 2**22  # elements of a broadcast sparse operand that are cheaper to index than to search
_LARGE_GRAPH = "distributed.admin.large-graph-warning-threshold"


class Needs(NamedTuple):
    """The bytes that a pass holds, if it takes a `batch` of so many entries at a time."""

    batch: int
    task: int  # in each running task
    returned: int  # in what one task returns
    returned_in_all: int
    result: int = 0  # in this process
    shared: int = 0  # in each worker, beside the factors


class Fit(NamedTuple):
    """How a pass runs within the memory limit."""

    threads: int
    streams: bool  # its results, a window of parts at a time
    peak: int
    refusal: str | None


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
        self.entries = sum(array.most_entries for array, _ in formula.operands)
        self.part_entries = sum(min(array.page, array.most_entries) for array, _ in formula.operands)
        self._operands = [(array, renumbered(index_map, self.order)) for array, index_map in formula.operands]
        self._compute = compute
        self._loads: list[Load] = []

    def columns(self, lowered: Sequence[Expr], axes: Axes) -> list[Expr]:
        return as_columns(lowered, self.formula.operands, self._loads, self.order, axes)

    @cached_property
    def factors(self) -> Factors:
        """What the programs made so far need of each operand outside the pattern, in memory."""
        return [(self._held(*load), renumbered(load[1], self.order)) for load in self._loads]

    def _held(self, array: Any, index_map: IndexMap) -> Values | Table:
        chosen = tuple(along(k, axis_map.source) for k, axis_map in enumerate(index_map))
        shape = tuple(len(axis_map.source) for axis_map in index_map)
        if not isinstance(array, Sparse) or math.prod(shape) >= MAX_SIZE:
            return self._compute(view(array if isinstance(array, Expr) else source(array), chosen, shape))
        pages = seen(array.ordered(self._sorting_room()), chosen, shape)
        if not _is_searched(array, index_map):
            dense = np.full(shape, array.fill, array.dtype)
            for coords, values in pages:
                dense[coords] = values
            return dense
        coords, values = concatenated([nothing(shape, array.dtype), *pages])
        positions = flat(coords, shape, len(values))
        order = np.argsort(positions, kind="stable")
        return Table(shape, np.append(positions[order], MAX_SIZE), np.append(values[order], array.fill))

    def task(self, programs: Sequence[Columnwise], slices: int) -> tuple[int, int]:
        """The size of its batches, and what it holds beside its results, for at most so many `slices`.

        The first of its `programs` is the one that reads entries.
        """
        gathers = len(self._operands) > 1 or any(k not in ("operand", "stored") for k, _ in programs[0].names)
        batch = batch_entries(self.backend, gathers)
        entries = max(min(self.part_entries, batch), 1)
        slices = min(slices, entries, batch_slices(self.backend))
        copies = PAGE_COPIES + (len(self._operands) == 1)
        pages = copies * sum(min(a.page, a.most_entries) * a.entry_bytes for a, _ in self._operands)
        schedules = [program.schedule(self.backend, slices, entries) for program in programs]
        scratch = max(each.scratch_bytes + each.spare_bytes for each in schedules)
        states = STATE_COPIES * slices * sum(dtype.itemsize for dtype in programs[0].dtypes)
        # An arena that has to grow is held together with what spilled from it.
        return batch, pages + ENTRY_TEMPORARIES * (1 + gathers) * entries + 2 * scratch + states

    @cached_property
    def own_limit(self) -> int:
        """For this process, which gathers the results. A cluster's limit is its workers'."""
        return self.scheduler.settings.memory_limit or free_memory()

    def _sorting_room(self) -> int:
        return self.own_limit // 2

    def fit(self, needs: Needs) -> Fit:
        _, threads, limit, remote = self.scheduler.resources
        streams = remote or needs.returned_in_all > UNSTREAMED_BYTES
        each = needs.task + needs.returned * PARTS_PER_THREAD * streams
        fixed = needs.shared + sum(_factor_bytes(*load) for load in self._loads)
        copied = sum(a.most_entries * a.entry_bytes for a, _ in self._operands)
        sorting = min(self._sorting_room(), SORTING_COPIES * copied) * rearranges(self._operands, self.shape)
        own = 0 if remote else needs.result + needs.returned_in_all * (not streams) + sorting
        threads = max(min(threads, self._parts, (limit - fixed - own) // each), 1)
        refusal = None
        if needs.result > self.own_limit:
            refusal = Message(
                f"Reducing this sparse array gives results of {size_text(needs.result)}, and ",
                Parameter("memory_limit"),
                f" is {size_text(self.own_limit)}. Raise the limit, or reduce a slice of it at a time.",
            )
        elif fixed + each > limit:
            refusal = Message(
                f"A task on these sparse arrays needs {size_text(fixed + each)}, of which {size_text(fixed)} "
                "is dense operands, and ",
                Parameter("memory_limit"),
                f" is {size_text(limit)}. Raise the limit.",
            )
        return Fit(threads, streams, fixed + threads * each + own, refusal)

    @property
    def _parts(self) -> int:
        return sum(-(-array.most_entries // array.page) for array, _ in self._operands)

    def summary(self, names: Sequence[str], needs: Needs, rounds: int = 1) -> SparseSummary:
        nbytes = sum(array.most_entries * array.entry_bytes for array, _ in self._operands)
        sorts = not all(keeps_order(index_map) for _, index_map in self._operands)
        shape, peak = self.formula.shape, self.fit(needs).peak
        return SparseSummary(
            tuple(names), shape, self.entries, rounds * self._parts, rounds * nbytes, peak, sorts
        )

    def check(self, needs: Needs) -> None:
        if refusal := self.fit(needs).refusal:
            raise MemoryLimitError(refusal)

    @cached_property
    def _dealt(self) -> list[list[Partition]]:
        return dealt(self._operands, self.shape, self._sorting_room())

    def run(self, title: str, work: Work, needs: Needs, *extra: Values) -> Iterator[Any]:
        """All that `work` yields, in the pattern's order."""
        self.check(needs)
        scheduler, (threads, streams, _, _) = self.scheduler, self.fit(needs)
        workers, _, _, remote = scheduler.resources
        arrays, index_map = (
            [*(values for values, _ in self.factors), *extra],
            tuple(p for _, p in self.factors),
        )
        parts, labels = self._dealt, tuple(dict.fromkeys(array.label for array, _ in self._operands))
        window = PARTS_PER_THREAD * workers * threads if streams else max(len(parts), 1)
        for start in range(0, len(parts), window):
            limiter, token = TaskLimiter(threads), uuid.uuid4().hex
            context = Context(
                title, self.backend.name, scheduler.settings, limiter, self.shape, index_map, needs.batch
            )
            shared = {f"factor-{token}-{n}": values for n, values in enumerate(arrays)}
            tasks: dict[Any, Any] = {key: DataNode(key, values) for key, values in shared.items()}
            name, chosen = f"{title}-sparse-{token}", parts[start : start + window]
            keys = [(name, n) for n in range(len(chosen))]
            for key, each in zip(keys, chosen, strict=True):
                sent = [part.portable() for part in each] if remote else each
                tasks[key] = Task(key, run_part, context, work, sent, *map(TaskRef, shared))
            summary = Summary(title, self.backend.name, labels, (), (Stage(title, name, len(keys), 0),))
            # A window of pages is sent on purpose, so Dask's advice about large graphs does not apply.
            with dask.config.set({_LARGE_GRAPH: MAX_SIZE} if scheduler.client is not None else {}):
                gathered = scheduler.run(tasks, keys, limiter, threads, summary)
            yield from itertools.chain.from_iterable(gathered)
            del gathered  # before the next window runs


def _is_searched(array: Any, index_map: IndexMap) -> bool:
    size = math.prod(len(axis_map.source) for axis_map in index_map)
    return isinstance(array, Sparse) and max(LONGEST_DENSIFIED, array.most_entries) < size < MAX_SIZE


def _factor_bytes(array: Any, index_map: IndexMap) -> int:
    if _is_searched(array, index_map):
        return int(array.most_entries * (8 + array.dtype.itemsize))
    return int(math.prod(len(axis_map.source) for axis_map in index_map) * array.dtype.itemsize)
