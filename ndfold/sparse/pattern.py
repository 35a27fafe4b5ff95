"""Making a sparse stage for a formula: its order, its factors and the size of its tasks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ndfold.backends.columns import Columnwise, Segmentwise
from ndfold.backends.protocol import Backend
from ndfold.ir.attributes import Load
from ndfold.ir.indexing import MAX_SIZE, Axes, along, renumbered
from ndfold.ir.node import Expr, view
from ndfold.ir.operations import source
from ndfold.runtime.scheduler import Resources
from ndfold.sparse.formula import Formula
from ndfold.stages.sparse.batches import as_columns, batch_entries, batch_slices
from ndfold.stages.sparse.factors import Factor
from ndfold.stages.sparse.partitions import pages_seen, span_count
from ndfold.stages.sparse.stage import PARTITIONS_PER_THREAD, Assemble, Sizes, SparseStage
from ndfold.stages.sparse.tasks import Work
from ndfold.stages.stage import Intermediate
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.sources import PAGE, Sparse

PAGE_COPIES = 2  # as read and as decoded. A lone operand is also seen through its index map
ENTRY_TEMPORARIES = 32  # bytes that NumPy takes for each entry of a batch, and as many again to gather
STATE_COPIES = 6  # of the slices' states: of entries and of backgrounds, before and after doubling
UNSTREAMED_BYTES = 2**24  # so much can always be sent with one graph, or wait in it
UNSTREAMED_SHARE = 4  # and so can this part of the memory limit
STREAMED_SHARE = 8  # of the memory limit, for the entries that tasks of several pages return
LONGEST_SPAN = 8  # pages in a task, if it has much to do besides
FEW_VECTORS = 1  # whose values for a batch fit among its temporaries
_AT_HAND = ("operand", "stored", "coordinate", "number")  # the kinds of column that a batch need not gather


class Pattern:
    """The entries of a formula's operands. `order` holds its axes longer than 1, slowest first."""

    def __init__(
        self,
        formula: Formula,
        order: Sequence[int],
        backend: Backend,
        resources: Resources,
        sorting_room: int,
        whole: Callable[[Expr], Stored],
    ) -> None:
        """`whole` gives a dense expression as an array that every task can have."""
        self.formula, self.order, self.resources = formula, list(order), resources
        self.shape = tuple(formula.shape[axis] for axis in order)
        self.entries = sum(array.most_entries for array, _ in formula.operands)
        self.partition_entries = sum(min(array.page, array.most_entries) for array, _ in formula.operands)
        self.pages = sum(len(pages_seen(*operand)) for operand in formula.operands)
        # Spans can decide the order of additions, so their length follows only the data.
        is_chosen = any(array.page < PAGE for array, _ in formula.operands)
        self.longest_span = 1 if is_chosen else LONGEST_SPAN
        self.spans = span_count(self.pages, self.longest_span)
        self._operands = [(array, renumbered(index_map, self.order)) for array, index_map in formula.operands]
        self._backend, self._sorting_room, self._whole = backend, sorting_room, whole
        self._loads: list[Load] = []

    def columns(self, lowered: Sequence[Expr], axes: Axes) -> list[Expr]:
        """Lowered expressions in terms of columns. What else they load becomes a factor of its stages."""
        return as_columns(lowered, self.formula.operands, self._loads, self.formula.shape, self.order, axes)

    def task(
        self, programs: Sequence[Columnwise | Segmentwise], slices: int, states: int = 0
    ) -> tuple[int, int]:
        """The size of a task's batches, and what it holds beside its results, for at most so many `slices`.

        The first of its `programs` is the one that reads entries, and may merge them into so many `states`.
        """
        kinds = [kind for kind, _ in programs[0].names if kind not in _AT_HAND]
        gathers = len(self._operands) > 1 or "factor" in kinds or len(kinds) > FEW_VECTORS
        batch = batch_entries(self._backend, gathers)
        entries = max(min(self.partition_entries, batch), 1)
        slices = min(slices, self.entries, batch_slices(self._backend))
        copies = PAGE_COPIES + (len(self._operands) == 1)
        pages = copies * sum(min(a.page, a.most_entries) * a.entry_bytes for a, _ in self._operands)
        schedules = [program.schedule(self._backend, slices, entries) for program in programs]
        schedules[0] = programs[0].schedule(self._backend, states or slices, entries)
        scratch = max(each.scratch_bytes + each.spare_bytes for each in schedules)
        allocated = schedules[0].allocated_bytes
        copied = STATE_COPIES * slices * sum(dtype.itemsize for dtype in programs[0].dtypes)
        # An arena that has to grow is held together with what spilled from it.
        return batch, pages + ENTRY_TEMPORARIES * (1 + gathers) * entries + 2 * scratch + allocated + copied

    def streamed_span(self, entry_bytes: int) -> int:
        """How many pages a task takes if it returns their entries: enough to need few graphs, if they fit."""
        resources = self.resources
        tasks = PARTITIONS_PER_THREAD * resources.threads
        room = resources.memory_limit // (
            STREAMED_SHARE * tasks * max(self.partition_entries, 1) * entry_bytes
        )
        return 1 if resources.remote else max(min(-(-self.pages // tasks), room, self.longest_span), 1)

    def stage(
        self,
        names: Sequence[str],
        work: Work,
        sizes: Sizes,
        assemble: Assemble,
        outputs: Sequence[Intermediate],
        matrices: Sequence[Expr] = (),
        is_streamed: bool = False,
        has_long_spans: bool = False,
    ) -> SparseStage:
        """`matrices` are further factors, which come last."""
        factors = [*map(self._factor, self._loads), *(Factor(self._whole(x), ()) for x in matrices)]
        stage = SparseStage(
            names,
            self.formula.shape,
            self.shape,
            self._operands,
            factors,
            work,
            sizes,
            assemble,
            outputs,
            self._backend.name,
            self._sorting_room,
            self.resources.remote,
            longest_span=self.longest_span if has_long_spans else 1,
        )
        return replace(stage, is_streamed=True) if is_streamed or not self._fits_one_graph(stage) else stage

    def _fits_one_graph(self, stage: SparseStage) -> bool:
        room = max(UNSTREAMED_BYTES, self.resources.memory_limit // UNSTREAMED_SHARE)
        if not stage.remote:
            return stage.sizes.returned_in_all <= room
        # Workers cannot see this process's memory or temporary files, where a sort leaves its entries too.
        local = [array for array in stage.arrays if isinstance(array, Sparse) and array.is_process_local]
        sent = sum(array.stored_bytes for array in local)
        is_sent = sent <= UNSTREAMED_BYTES and not any(each.array in local for each in stage.factors)
        return is_sent and not stage.sorts and stage.sizes.returned_in_all + stage.sizes.result <= room

    def _factor(self, load: Load) -> Factor:
        array, index_map = load
        part = tuple(along(k, seen.source) for k, seen in enumerate(index_map))
        shape, into = tuple(len(seen.source) for seen in index_map), renumbered(index_map, self.order)
        if isinstance(array, Sparse) and math.prod(shape) < MAX_SIZE:
            return Factor(array, into, part)
        return Factor(
            self._whole(view(array if isinstance(array, Expr) else source(array), part, shape)), into
        )
