"""Sparse work whose plan depends on its data.

At each point of replanning, the stages that are planned so far are run. What they give stays in this
process's memory, and planning goes on from what was found.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import dask.config
import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.errors import MemoryLimitError
from ndfold.execution.pinning import keep_values, varying_sources
from ndfold.execution.running import run_graph
from ndfold.ir.indexing import MAX_SIZE, Shape, along
from ndfold.ir.node import Expr, view
from ndfold.ir.operations import source
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES
from ndfold.ir.rewriting import nodes, substituted
from ndfold.plan.planner import Planner
from ndfold.runtime.scheduler import Scheduler
from ndfold.sparse import planning
from ndfold.sparse.formula import Formula, is_constant, value_of
from ndfold.sparse.pattern import Pattern
from ndfold.sparse.recognizing import is_sparse_source
from ndfold.sparse.rewriting import SparseRewriter
from ndfold.sparse.selecting import Computed, with_selections
from ndfold.stages.sparse import tasks
from ndfold.stages.sparse.stage import PARTITIONS_PER_THREAD, Sizes, SparseStage
from ndfold.stages.stage import Intermediate
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import slabs
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.sparse.copying import in_turns
from ndfold.storage.sparse.entries import Entries, canonical, differs, index_dtype, keeps_order, without
from ndfold.storage.sparse.selections import Derived, Part
from ndfold.storage.sparse.sorting import spooled
from ndfold.storage.sparse.sources import Ordered, Sparse

BOX_COPIES = 8  # of a dense box's entries, were it full, that the memory limit has room for
_LARGE_GRAPH = "distributed.admin.large-graph-warning-threshold"


class Replanner(SparseRewriter):
    """Finds out what its base class only supposes."""

    def __init__(self, planner: Planner, scheduler: Scheduler, exprs: Sequence[Expr] = ()) -> None:
        super().__init__(planner, scheduler)
        self._varying = varying_sources(*exprs)
        # The outputs of the stages that have run, for as long as an expression uses them.
        self._found: WeakKeyDictionary[Expr, Expr] = WeakKeyDictionary()

    def rewritten(self, exprs: Sequence[Expr]) -> list[Expr]:
        return substituted(super().rewritten(exprs), self._found)

    def refuse(self, reason: str) -> None:
        raise MemoryLimitError(reason)

    def whole(self, x: Expr) -> Stored:
        return super().whole(substituted([x], self._found)[0])

    def is_true(self, condition: Expr) -> bool:
        return bool(self._values(self.rewritten([condition])[0]))

    def ordered(self, array: Sparse) -> Sparse:
        return array.ordered(self.sorting_room)

    def kept(self, computed: Computed) -> Sparse | None:
        if (found := self.entries(computed.expr)) is None:
            return None
        like, batches = found
        return spooled(batches, like, self.sorting_room // 2)

    def multiplies(self, left: Expr, right: Expr) -> bool:
        """A look at values that lie in memory is much quicker than a graph for each side."""
        parts = [_as_part(self._supposed([x])) for x in (left, right)]
        return all(part and part.is_plainly_finite for part in parts) or super().multiplies(left, right)

    def streamed(self, stage: SparseStage) -> Sequence[Stored]:
        stage = self._with_factors_found(stage)
        factors = [(factor.values(), factor.index_map) for factor in stage.factors]
        with np.errstate(all="ignore"):
            results = stage.assemble(
                self.backend, factors, self._stream(stage, [each for each, _ in factors])
            )
        return [each if isinstance(each, Stored) else InMemory(each) for each in results]

    def entries(self, expr: Expr) -> tuple[Sparse, Iterator[Entries]] | None:
        """An array like `expr`, and its entries in order, if it has one fill value."""
        [expr] = with_selections([expr], self.kept, self.multiplies)
        is_copied = all(isinstance(x.attr, Derived) for x in nodes(expr) if is_sparse_source(x))
        [expr] = self.rewritten([expr])
        if not expr.sparse:  # all that was sparse has been reduced, as in a product with one row
            like = Sparse(expr.shape, expr.dtype, 0, "sparse result")
            return like, self._sifted(expr, like)
        formula = self.analysed([expr])
        if not formula.operands or not is_constant(formula.backgrounds[0]):
            return None
        like = Sparse(expr.shape, expr.dtype, value_of(formula.backgrounds[0]), formula.operands[0][0].label)
        if math.prod(expr.shape) == 1 or planning.has_a_full_factor(formula):
            return like, self._sifted(expr, like)
        if (part := _as_part(formula)) and (moved := self._moved(part, is_copied)):
            return like, moved
        order = [axis for axis, n in enumerate(expr.shape) if n != 1]
        batches = self._evaluated(self.pattern(formula, order), like)
        return like, (_with_all_axes(each, order, expr.shape) for each in batches)

    def _evaluated(self, pattern: Pattern, like: Sparse) -> Iterator[Entries]:
        """The entries that tasks compute. Those of one array in memory go straight to their places."""
        program = Columnwise(pattern.columns(pattern.formula.values, ENTRIES), ENTRIES)
        span = pattern.streamed_span(like.entry_bytes)
        returned = (n * like.entry_bytes for n in (span * pattern.partition_entries, pattern.entries))
        sizes = Sizes(*pattern.task([program], 1), *returned)
        work = partial(tasks.evaluated, program, like.fill)
        stage = replace(pattern.stage([], work, sizes, list, []), is_streamed=True, longest_span=span)
        stage = self._with_factors_found(stage)
        factors, part = [factor.values() for factor in stage.factors], Part(*stage.operands[0], stage.shape)
        is_alone = len(stage.operands) == 1 and part.is_whole and not stage.remote
        if not is_alone or (whole := part.at_once(self.sorting_room)) is None:
            return self._stream(stage, factors)
        made = whole._replace(values=np.empty(whole.size, like.dtype))
        stage.work = partial(tasks.evaluated_into, program, like.fill, whole.values, made.values)
        stage.sizes = sizes._replace(returned=0, result=made.values.nbytes)
        has_fill = list(self._stream(stage, factors))
        return iter([without(made, like.fill) if any(has_fill) else made])

    def _moved(self, part: Part, is_copied: bool) -> Iterator[Entries] | None:
        """The entries of a view, if this process has them at hand. Tasks would have nothing to compute."""
        if not isinstance(array := part.array, Ordered) or not array.is_process_local:
            return None
        leave_out = partial(without, fill=array.fill) if array.may_store_fill else lambda entries: entries
        if is_copied and part.is_whole and (whole := array.whole) is not None:
            return iter([leave_out(whole)])  # it was made for this result alone
        if (seen := part.at_once(self.sorting_room)) is not None:
            return iter([leave_out(seen if keeps_order(part.index_map) else canonical(seen, part.shape))])
        if not part.is_whole:
            return None
        most = self.sorting_room // 2 // max(array.handle_bytes(0), 1)
        return in_turns(lambda page: leave_out(array.page_entries(page)), range(len(array.fences[0])), most)

    def _sifted(self, expr: Expr, like: Sparse) -> Iterator[Entries]:
        """Its entries, picked out of one dense box after another."""
        room = self.planner.resources.memory_limit // (BOX_COPIES * like.entry_bytes)
        elements = max(min(room, planning.LARGEST_FULL_FACTOR), 1)
        for box in slabs(like, elements):
            index_map = tuple(along(axis, span) for axis, span in enumerate(box))
            values = self._values(view(expr, index_map, tuple(map(len, box))))
            stored = differs(values, like.fill)
            places = zip(np.nonzero(stored) if box else (), box, expr.shape, strict=True)
            yield Entries(tuple((c + r.start).astype(index_dtype(n)) for c, r, n in places), values[stored])

    def _values(self, x: Expr) -> Values:
        [array] = self._run_planned([self.whole(x)])
        assert isinstance(array, InMemory)
        return array.values

    def _with_factors_found(self, stage: SparseStage) -> SparseStage:
        arrays = self._run_planned([factor.array for factor in stage.factors])
        return replace(
            stage, factors=[f._replace(array=a) for f, a in zip(stage.factors, arrays, strict=True)]
        )

    def _run_planned(self, wanted: Sequence[Stored]) -> list[Stored]:
        """Run the stages that are planned so far, and give `wanted` with the intermediates in memory."""
        if not self.planner.stages:
            return list(wanted)
        # A later graph may read the same dask arrays, and must see the same values.
        keep_values([source(each) for each in self._varying], scheduler=self.scheduler)
        plan, self.planner.stages = self.planner.plan(), []
        made = [output for stage in plan.stages if isinstance(stage, SparseStage) for output in stage.outputs]
        fetched = [*made, *(array for array in wanted if isinstance(array, Intermediate))]
        graph = plan.graph({})
        keys = [key for array in fetched for key, _ in graph.pieces(array)]
        found: dict[Stored, Stored] = dict(
            zip(fetched, map(InMemory, run_graph(self.scheduler, plan, graph, keys)), strict=True)
        )
        self._found.update({source(array): source(found[array]) for array in made})
        return [found.get(array, array) for array in wanted]

    def _stream(self, stage: SparseStage, factors: Sequence[Any]) -> Iterator[Any]:
        """All that the stage's tasks yield, in order, from a small graph for each window of them."""
        plan = self.planner.plan_alone(stage)
        plan.check()  # before any sorting
        spans, window = stage.spans(), PARTITIONS_PER_THREAD * plan.resources.workers * plan.threads
        for start in range(0, len(spans), window):
            graph = replace(plan, stages=[]).graph({})
            shared = [
                graph.add_value((graph.name(stage, "factor"), n), each) for n, each in enumerate(factors)
            ]
            keys = stage.add_spans(graph, spans[start : start + window], shared)
            stage.task_count = len(keys)
            # A window of pages is sent on purpose, so Dask's advice about large graphs does not apply.
            with dask.config.set({_LARGE_GRAPH: MAX_SIZE} if self.scheduler.client is not None else {}):
                gathered = run_graph(self.scheduler, plan, graph, keys, is_announced=bool(start))
            yield from itertools.chain.from_iterable(gathered)
            del gathered  # before the next window runs


def _as_part(formula: Formula) -> Part | None:
    """The view of a sparse array that it is, if it computes nothing."""
    return Part(*formula.operands[0], formula.shape) if formula.values[0].op is Op.LOAD else None


def _with_all_axes(entries: Entries, order: Sequence[int], shape: Shape) -> Entries:
    if len(order) == len(shape):
        return entries
    found = dict(zip(order, map(np.asarray, entries.coords), strict=True))
    coords = (found[a] if a in found else np.zeros(entries.size, index_dtype(1)) for a in range(len(shape)))
    return Entries(tuple(coords), entries.values)
