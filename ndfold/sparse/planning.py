"""Planning sparse work: the formulas of its expressions, and what they suppose of the data."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ndfold.backends.protocol import Backend
from ndfold.errors import Message, Parameter
from ndfold.ir.dtypes import is_exact
from ndfold.ir.functions import isfinite
from ndfold.ir.indexing import axes_of
from ndfold.ir.node import Expr, as_one_view
from ndfold.ir.operations import source
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.plan.planner import Planner
from ndfold.reductions.apply import reduced
from ndfold.reductions.conditions import AnyTrue
from ndfold.reductions.declaration import LibraryOp
from ndfold.reductions.pairs import VecDot
from ndfold.runtime.backend_choice import selected
from ndfold.runtime.scheduler import Scheduler, free_memory
from ndfold.sizes import size_text
from ndfold.sparse.formula import Formula, analysed, of_a_product, varying
from ndfold.sparse.pattern import Pattern
from ndfold.sparse.selecting import Computed
from ndfold.stages.sparse.sharing import with_stage
from ndfold.stages.sparse.sort import Sort
from ndfold.stages.sparse.stage import SparseStage
from ndfold.stages.stage import Intermediate
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.sources import Sparse

LARGEST_CHECK = 2**36  # elements of a dense operand that are worth reading to keep a product sparse
LARGEST_FULL_FACTOR = 2**22  # elements; beyond it, a dense operand that is not broadcast is streamed


def in_memory(stored: Any) -> bool:
    return isinstance(stored, InMemory) and not stored.on_device


class SparsePlanner:
    """Adds sparse stages to a planner. It reads and runs nothing.

    Four things depend on data, and are points of replanning: `is_true`, `ordered`, `kept` and `streamed`.
    Here each supposes the usual case, and notes that it did.
    """

    def __init__(self, planner: Planner, scheduler: Scheduler, exprs: Sequence[Expr] = ()) -> None:
        """`exprs` is all the work that is being planned."""
        self.planner, self.scheduler = planner, scheduler
        self.suppositions: list[Expr] = []  # conditions that were taken to be false
        self.is_final = True  # it has met no point of replanning
        self.is_estimate = False  # it does not know how many entries some operand has
        self.refusal: str | None = None  # why this process could not take a result
        self._nonzero: dict[Expr, bool] = {}
        self._formulas: dict[tuple[Expr, ...], Formula] = {}  # in which every factor is taken to be finite
        self._settled = 0  # so many stages may have run before the next is planned, so they share no read
        self._sorted: dict[Sparse, Sparse] = {}
        # This process's own, where a cluster's limit is its workers'.
        self._own_limit = scheduler.settings.memory_limit or free_memory()

    def is_true(self, condition: Expr) -> bool:
        self.suppositions.append(condition)
        self.is_final = False
        return False

    def ordered(self, array: Sparse) -> Sparse:
        """The array with its entries sorted and summed."""
        if (ready := array.already_ordered) is not None:
            return ready
        self.is_final, self.is_estimate = False, True
        return self._sort(array, by_client=self.planner.resources.remote)

    def kept(self, computed: Computed) -> Sparse | None:
        """An array with those entries, or None if they prove not to be sparse."""
        self.is_final = False
        return computed

    def multiplies(self, left: Expr, right: Expr) -> bool:
        """Whether the product of two sparse matrices is sparse, as it is if no zero meets an infinity."""
        return not any(self._any_true(~isfinite(x)) for x in (left, right) if not is_exact(x.dtype))

    def streamed(self, stage: SparseStage) -> Sequence[Stored]:
        """The results of a stage that the client must run."""
        self.is_final = False
        self.planner.stages.append(stage)
        return stage.outputs

    def refuse(self, reason: str) -> None:
        self.refusal = reason

    def _sort(self, array: Sparse, by_client: bool = False) -> Sparse:
        if array not in self._sorted:
            stage = Sort(array, self.sorting_room, by_client)
            self.planner.stages.append(stage)
            self._sorted[array] = stage.output
        return self._sorted[array]

    @property
    def sorting_room(self) -> int:
        """The bytes that a sort may hold. Beyond that it uses temporary files."""
        return self._own_limit // 2

    @cached_property
    def backend(self) -> Backend:
        return selected(self.scheduler, [], on_host=True)[0]

    def whole(self, x: Expr) -> Stored:
        """A dense expression as an array that is in memory, or that stages will make."""
        x = as_one_view(x)
        is_made = x.op is Op.SOURCE and (in_memory(x.attr) or isinstance(x.attr, Intermediate))
        return x.attr if is_made and not x.sparse else self.planner.add_intermediate(x, is_pinned=True)

    def analysed(self, exprs: Sequence[Expr]) -> Formula:
        formula = self._supposed(exprs)
        return analysed(exprs, self._any_true) if formula.supposes else formula

    def _supposed(self, exprs: Sequence[Expr]) -> Formula:
        """Its formula in the usual case, which takes no look at the data."""
        if (key := tuple(exprs)) not in self._formulas:
            self._formulas[key] = analysed(exprs, lambda _: False)
        return self._formulas[key]

    def pattern(self, formula: Formula, order: Sequence[int]) -> Pattern:
        return Pattern(formula, order, self.backend, self.planner.resources, self.sorting_room, self.whole)

    def _any_true(self, x: Expr) -> bool:
        """Whether `x` may be true anywhere. It is taken to be, where finding out would cost too much."""
        if x not in self._nonzero:
            found = reduced(AnyTrue(), [x], None, None, keepdims=True)
            is_dear = math.prod(x.shape) > LARGEST_CHECK and not self._operands(found)
            self._nonzero[x] = is_dear or self.is_true(found)
            self._settled = len(self.planner.stages)
        return self._nonzero[x]

    def _results(self, stage: SparseStage) -> list[Expr]:
        self._check_result(stage.sizes.result)
        if stage.is_streamed:
            outputs, self._settled = self.streamed(stage), len(self.planner.stages)
            return [source(each) for each in outputs]
        recent = slice(self._settled, None)
        self.planner.stages[recent] = with_stage(self.planner.stages[recent], stage, self.planner.resources)
        return [source(each) for each in stage.outputs]

    def _check_result(self, nbytes: int) -> bool:
        """Whether this process can take a result. If not, the plan is refused."""
        if nbytes > self._own_limit:
            reason = Message(
                f"Reducing this sparse array gives results of {size_text(nbytes)}, and ",
                Parameter("memory_limit"),
                f" is {size_text(self._own_limit)}. Raise the limit, or reduce a slice of it at a time.",
            )
            self.refuse(reason)
        return nbytes <= self._own_limit

    def _inputs(self, reduces: Sequence[Expr]) -> Formula:
        """The formula of their arguments, one after another."""
        formula, start = self.analysed([arg for x in reduces for arg in x.args]), 0
        formula = replace(formula, backgrounds=list(formula.backgrounds))
        for x in reduces:
            if isinstance(x.attr.reduction, VecDot):
                pair = slice(start, start + 2)
                formula.backgrounds[pair] = of_a_product(
                    formula.backgrounds[pair], formula.shape, self._any_true
                )
            start += len(x.args)
        return formula

    def _operands(self, reduce: Expr) -> frozenset[Any]:
        """Its sparse operands, or none if it is for the dense engine."""
        if isinstance(reduce.attr.reduction, LibraryOp):
            return frozenset()
        if has_a_full_factor(self._supposed(reduce.args)):
            return frozenset()
        formula = self._inputs([reduce])
        varies = any(varying(b) & set(reduce.attr.axes) for b in formula.backgrounds)
        dense = varies or math.prod(formula.shape) <= 1
        return frozenset(() if dense else formula.operands)

    def _warn_if_unforeseen(self, reduce: Expr) -> None:
        """It is left to the dense engine, which for some shapes takes hours that no plan showed."""
        shape = reduce.args[0].shape
        if math.prod(shape) > LARGEST_CHECK and SparsePlanner(self.planner, self.scheduler)._operands(reduce):
            warnings.warn(
                f"{reduce.attr.reduction.name} has to visit every element of sparse {shape}, since its zeros "
                "meet NaN, an infinity or a zero divisor, which nf.where(total == 0, 1, total) avoids.",
                stacklevel=2,
            )


def has_a_full_factor(formula: Formula) -> bool:
    """Whether a large dense operand has a value for every position, so that sparsity saves nothing."""
    size, axes = math.prod(formula.shape), {a for a, n in enumerate(formula.shape) if n != 1}
    loads = (x.attr for x in nodes(*formula.values) if x.op is Op.LOAD and x.attr not in formula.operands)
    return size > LARGEST_FULL_FACTOR and any(
        axes_of(index_map) == axes and math.prod(len(p.source) for p in index_map) == size
        for _, index_map in loads
    )
