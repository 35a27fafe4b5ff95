"""Putting exchange stages in the place of long sorts, and of shuffles that would read a source many times."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ndfold.ir.indexing import Box, slowest_first
from ndfold.ir.node import Expr, broadcast, const
from ndfold.ir.operations import indexed, source, transpose, with_grid
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import looked_up, reshape, take_in_place
from ndfold.ir.rewriting import nodes, rewrite
from ndfold.plan.domain import JOINT_BLOCK, LARGE_BLOCK
from ndfold.plan.layout import Layouts
from ndfold.plan.lists import is_stranded, with_list_served
from ndfold.plan.narrowing import wanted_boxes
from ndfold.runtime.scheduler import Resources
from ndfold.runtime.spilling import free_disk
from ndfold.stages.exchange import MergeRuns, Shuffle, exchange_output
from ndfold.stages.stage import Intermediate, Stage
from ndfold.storage.memory import InMemory
from ndfold.storage.origins import sources_of
from ndfold.storage.protocol import Values

# The elements that a task takes from each run, on average. Runs grow as the root of the data to keep to it.
USUAL_SLICE, SHORTEST_RUN = 2**13, 2**19
# A longer piece of a merge takes longer slices, and is large enough for the system to give it huge pages.
RUNS_PER_PIECE, TASKS_PER_THREAD = 4, 4
SMALLEST_SHUFFLE = LARGE_BLOCK + 1  # in elements. A single block reads its source only once
# Rows of a raw file are read one by one if they have so many bytes, and the system may keep the file in
# memory. A file that is larger than that needs far longer ones, since each takes a seek.
CACHED_ROW, CACHED_FILE, SEEKED_ROW = 2**7, 2**32, 2**16
THIN_STEP = 8  # a slice with a longer step wants too little of a piece to have all of it sent
KEPT_SHARE = 8  # rows that take this part of the memory limit are kept whole, and need no exchange
MOST_PADDING = 1.5  # runs are as long as the longest, so a list that favours a few places is not exchanged

StagesFor = Callable[[Sequence[Expr], Sequence[Intermediate]], list[Stage]]


def run_length(elements: int) -> int:
    """The elements in each run, where so many are exchanged."""
    return max(SHORTEST_RUN, math.isqrt(elements * USUAL_SLICE))


class ExchangeRewriter:
    """Collects the `stages`. `stages_for` gives those that compute some expressions into intermediates."""

    def __init__(self, stages_for: StagesFor, resources: Resources) -> None:
        self.stages: list[Stage] = []
        self._stages_for, self._resources = stages_for, resources

    def rewritten(self, exprs: Sequence[Expr]) -> Sequence[Expr]:
        if not any(x.op is Op.MERGE or _is_long_list(x) or is_stranded(x) for x in nodes(*exprs)):
            return exprs
        wanted, merges = wanted_boxes(exprs), [x for x in nodes(*exprs) if x.op is Op.MERGE]
        merged: dict[Expr, Expr] = {}
        thinned = set(nodes(*filter(_is_thin_slice, nodes(*exprs)))) if self._resources.is_cluster else set()

        def rule(old: Expr, args: list[Expr]) -> Expr:
            x = old.with_args(args)
            if x.op is Op.MERGE and not all(wanted[old]):  # it is in a part of a join that is sliced away
                return broadcast(const(0, x.dtype), x.shape)
            if x.op is Op.MERGE:
                if old not in merged:  # one stage gives all the columns that are wanted
                    siblings = [y for y in merges if y.args == old.args]
                    made = self._merged(args, siblings, not thinned.isdisjoint(siblings))
                    merged.update(zip(siblings, made, strict=True))
                return merged[old]
            # Other code may run only a few of an exported graph's tasks.
            if self._resources.is_exported:
                return x
            if is_stranded(x) and (served := with_list_served(x, wanted[old])) is not x:
                return served
            return self._shuffled(x) if _is_long_list(x) and _repays_an_exchange(x, wanted[old]) else x

        return rewrite(exprs, rule)

    def _made(self, *exprs: Expr) -> list[Intermediate]:
        made = [Intermediate.exchanged(x.shape, x.dtype) for x in exprs]
        self.stages += self._stages_for(exprs, made)
        return made

    def _merged(self, runs: Sequence[Expr], merges: Sequence[Expr], is_thinned: bool) -> list[Expr]:
        columns, spacing = self._made(*runs), merges[0].attr.spacing
        [samples] = self._made(indexed(source(columns[0]), np.s_[..., spacing - 1 :: spacing]))
        *lanes, count, run = columns[0].shape
        share = (
            math.prod(lanes) * count // (TASKS_PER_THREAD * self._resources.workers * self._resources.threads)
        )
        piece, outputs = (
            run * min(max(share, 1), RUNS_PER_PIECE),
            [exchange_output(x.shape, x.dtype, len(lanes), is_thinned) for x in merges],
        )
        given = [x.attr.column for x in merges]
        self.stages.append(MergeRuns(columns, outputs, len(lanes), piece, samples, given))
        return [source(x) for x in outputs]

    def _shuffled(self, x: Expr) -> Expr:
        axis, _, new, listed = x.attr
        order = _rows_first(x)
        rows, positions = transpose(x.args[0], order), listed.values.ravel()
        if math.prod(rows.shape) * rows.dtype.itemsize <= self._resources.memory_limit // KEPT_SHARE:
            taken: Expr | None = looked_up(rows, source(InMemory(positions)))
        else:
            taken = self._exchanged_rows(rows, positions)
        if taken is None:
            return x
        taken = transpose(taken, np.argsort(order).tolist())
        return reshape(taken, (*taken.shape[:axis], *new, *taken.shape[axis + 1 :]))

    def _exchanged_rows(self, rows: Expr, positions: Values) -> Expr | None:
        """Each run holds what the list takes from one band of rows, which is read in one go."""
        row, chunk = math.prod(rows.shape[1:]), Layouts().of(rows).storage_chunks[0]
        elements = run_length(len(positions) * row)
        origins = positions // (max(elements * rows.shape[0] // (len(positions) * row * chunk), 1) * chunk)
        origins -= origins.min()
        counts = np.bincount(origins)
        runs, run = len(counts), int(counts.max())
        is_even = runs * run <= MOST_PADDING * len(positions) and run * row <= max(JOINT_BLOCK, 2 * elements)
        if not is_even or 2 * runs * run * row * rows.dtype.itemsize > free_disk():
            return None
        origins = origins.astype(np.min_scalar_type(runs))  # NumPy sorts 16 bits or fewer by radix
        ordered, starts = positions[np.argsort(origins, stable=True)], counts.cumsum() - counts
        padded = np.empty((runs, run), np.int64)
        for own, start, count in zip(padded, starts, counts, strict=True):
            own[:count], own[count:] = ordered[start : start + count], ordered[start]
        made = self._made(with_grid(take_in_place(rows, padded, 0), (1, *[-1] * len(rows.shape))))
        output = exchange_output((len(positions), *rows.shape[1:]), rows.dtype, 0)
        self.stages.append(Shuffle(made, [output], 0, run, origins))
        return source(output)


def _rows_first(x: Expr) -> list[int]:
    """The axes of what a list takes from: the one that it takes along, and then the rest as they lie."""
    axis, strides = x.attr.start, Layouts().of(x.args[0]).strides
    return [axis, *(k for k in slowest_first(strides) if k != axis)]


def _is_thin_slice(x: Expr) -> bool:
    return x.op is Op.VIEW and any(abs(each.source.step) > THIN_STEP for each in x.attr)


def _is_long_list(x: Expr) -> bool:
    is_list = x.op is Op.REGROUP and x.attr.listed is not None
    return is_list and not x.sparse and math.prod(x.shape) >= SMALLEST_SHUFFLE


def _repays_an_exchange(x: Expr, wanted: Box) -> bool:
    """Whether most of a list is wanted, it is in no order, and its rows cannot be read one at a time."""
    [rows], axis, positions = x.args, x.attr.start, x.attr.listed.values.ravel()
    layout, size, sources = Layouts().of(rows), math.prod(x.shape), sources_of(rows)
    is_slowest = all(
        n == 1 or s <= layout.strides[axis] for n, s in zip(rows.shape, layout.strides, strict=True)
    )
    is_stored = (rows.args[0] if rows.op is Op.VIEW else rows).op in (Op.SOURCE, Op.MATERIALIZE, Op.REDUCE)
    is_in_memory = is_stored and all(each.in_memory for each in sources)
    if is_in_memory or not is_slowest or 2 * math.prod(map(len, wanted)) < size:
        return False
    row = size // len(positions) * x.dtype.itemsize
    is_raw = is_stored and all(each.in_memory or each.is_raw for each in sources)
    if is_raw and (row >= (CACHED_ROW if layout.weight <= CACHED_FILE else SEEKED_ROW)):
        return False
    # A block of a list that is nearly in order reads little more than its own rows.
    block = max(LARGE_BLOCK * len(positions) // size, 2)
    spans = [np.ptp(positions[start : start + block]) for start in range(0, len(positions), block)]
    return bool(sum(spans) > 1.5 * rows.shape[axis])
