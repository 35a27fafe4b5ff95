"""Finding the reductions that sparsity makes cheap, and putting sparse stages in their place."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ndfold.backends.protocol import Backend
from ndfold.errors import Message, Parameter
from ndfold.forms.segments import Grouped
from ndfold.ir.dtypes import is_exact
from ndfold.ir.functions import isfinite
from ndfold.ir.indexing import along, axes_of, compose
from ndfold.ir.node import Expr, broadcast, cast, const, view
from ndfold.ir.operations import indexed, source, transpose
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import concat, reshape
from ndfold.ir.rewriting import nodes, substituted
from ndfold.plan.planner import Planner
from ndfold.reductions.apply import reduced
from ndfold.reductions.conditions import AnyTrue
from ndfold.reductions.covariance import Covariance
from ndfold.reductions.declaration import LibraryOp
from ndfold.reductions.pairs import VecDot
from ndfold.reductions.products import MatMul
from ndfold.runtime.backend_choice import selected
from ndfold.runtime.scheduler import Scheduler, free_memory
from ndfold.sizes import size_text
from ndfold.sparse.backgrounds import is_summed, multiplied_apart, reduced_apart
from ndfold.sparse.covariance import from_products
from ndfold.sparse.formula import Formula, analysed, is_zero, of_a_product, varying
from ndfold.sparse.pattern import Pattern
from ndfold.sparse.ranking import RANKED, by_ranks, can_rank, keys_of, ranking_order, ranking_stage
from ndfold.sparse.recognizing import LARGEST_LISTED, is_sparse_source
from ndfold.sparse.reducing import (
    product_order,
    product_stages,
    reduction_order,
    reductions_stage,
    stored_order,
)
from ndfold.sparse.scattering import group_inputs, group_sizes, scattering_stages, scatters, scatters_groups
from ndfold.sparse.selecting import Computed, sides_of, with_selections
from ndfold.sparse.vector_products import (
    kept_axes,
    matrix_and_vector,
    vector_product_order,
    vector_product_stage,
)
from ndfold.stages.sparse.sharing import with_stage
from ndfold.stages.sparse.sort import Sort
from ndfold.stages.sparse.stage import SparseStage
from ndfold.stages.stage import Intermediate
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.sources import Sparse

LARGEST_CHECK = 2**36  # elements of a dense operand that are worth reading to keep a product sparse
LARGEST_FULL_FACTOR = 2**22  # elements; beyond it, a dense operand that is not broadcast is streamed
# A term of a sparse product costs as much as so many elements of a dense side. This was measured.
DENSE_SIDE_GAIN = 64


def in_memory(stored: Any) -> bool:
    return isinstance(stored, InMemory) and not stored.on_device


class SparseRewriter:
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

    def rewritten(self, exprs: Sequence[Expr]) -> list[Expr]:
        """Equal expressions, with stages' outputs in the place of the reductions that sparsity suits."""
        exprs = with_selections(exprs, self.kept, self._multiplies_sparsely)
        sources = (x for x in nodes(*exprs) if is_sparse_source(x) and not isinstance(x.attr, Intermediate))
        exprs = substituted(exprs, {x: source(self.ordered(x.attr)) for x in sources})
        outer, left_dense, unsound = self._nonzero.copy(), set[Expr](), set[Expr]()
        while ready := _ready(exprs, left_dense):
            self._settled = len(self.planner.stages)
            results: dict[Expr, Expr] = {}
            siblings: dict[Any, list[Expr]] = defaultdict(list)
            found: dict[Any, list[Expr]] = {}
            doubts: dict[Expr, Expr] = {}
            for x in ready:
                if x not in unsound and (quick := self._vector_product(x)) is not None:
                    results[x], doubts[x] = quick
                elif isinstance(x.attr.reduction, MatMul) and (product := self._product(x)) is not None:
                    results[x] = product
                elif isinstance(x.attr.reduction, RANKED) and (ranked := self._ranked(x, found)) is not None:
                    results[x] = ranked
                elif isinstance(x.attr.reduction, Grouped) and (grouped := self._grouped(x)) is not None:
                    results[x] = grouped
                elif isinstance(x.attr.reduction, Covariance) and (cov := self._covariance(x)) is not None:
                    results[x] = cov
                elif operands := self._operands(x):
                    siblings[x.args[0].shape, x.attr.axes, operands, scatters(self._inputs([x]), x)].append(x)
                elif (apart := self._apart(x)) is not None:
                    results[x] = apart
                else:
                    self._warn_if_unforeseen(x)
                    left_dense.add(x)
            for group in siblings.values():
                results.update(zip(group, self._reductions(group), strict=True))
            for x, doubt in doubts.items():  # only now, so that the stages could share their reads
                if self.is_true(doubt):
                    unsound.add(x)
                    del results[x]
            exprs = substituted(exprs, results)
            self._nonzero, self._formulas = outer.copy(), {}  # or they would keep every earlier result alive
        return exprs

    def _multiplies_sparsely(self, *sides: Expr) -> bool:
        """For work that does not need the product's entries, a dense side may be the quicker."""
        counts = [sum(array.most_entries for array, _ in self._supposed([x]).operands) for x in sides]
        (rows, inner), columns = sides[0].shape, sides[1].shape[1]
        narrow, count = (rows, counts[0]) if rows < columns else (columns, counts[1])
        is_small = narrow * max(inner, rows, columns) <= min(DENSE_SIDE_GAIN * sum(counts), LARGEST_LISTED)
        return not (is_small and narrow <= DENSE_SIDE_GAIN * (1 + count / inner)) and self.multiplies(*sides)

    def whole(self, x: Expr) -> Stored:
        """A dense expression as an array that is in memory, or that stages will make."""
        while x.op is Op.VIEW and (inner := x.args[0]).op is Op.VIEW:  # they may undo one another
            x = view(inner.args[0], compose(inner.attr, x.attr), x.shape)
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

    def _ranked(self, reduce: Expr, found: dict[Any, list[Expr]]) -> Expr | None:
        """An order statistic. `found` has what its siblings have asked for."""
        if not math.prod(reduce.args[0].shape) or has_a_full_factor(
            self._supposed([keys := keys_of(reduce)])
        ):
            return None
        if not can_rank(formula := self.analysed([keys]), reduce.attr.axes, self.sorting_room):
            return None

        def find(ranks: Expr, with_positions: bool) -> list[Expr]:
            if (key := (keys, axes := reduce.attr.axes, ranks, with_positions)) not in found:
                order, kept = ranking_order(formula, axes, with_positions)
                rows = reshape(ranks, (math.prod(ranks.shape[:-1]), ranks.shape[-1]))
                stage = ranking_stage(
                    self.pattern(formula, order), kept, self.rewritten([rows])[0], with_positions
                )
                shape = (*reduce.shape[: len(keys.shape)], ranks.shape[-1])
                found[key] = [reshape(each, shape) for each in self._results(stage)]
            return found[key]

        return by_ranks(reduce, find)

    def _grouped(self, reduce: Expr) -> Expr | None:
        if not math.prod(reduce.args[0].shape) or has_a_full_factor(
            self._supposed(inputs := group_inputs(reduce))
        ):
            return None
        if not scatters_groups(formula := self.analysed(inputs), reduce):
            return None
        if not self._check_result(math.prod(reduce.shape) * reduce.dtype.itemsize):
            return broadcast(const(0, reduce.dtype), reduce.shape)  # which is never computed
        order, [sizes] = stored_order(formula), self.rewritten([group_sizes(reduce)])
        stages = scattering_stages(self.pattern(formula, order), [reduce], sizes)
        axes = [len(formula.shape), *(axis for axis in order if axis not in reduce.attr.axes)]
        result = concat([self._results(stage)[0] for stage in stages], 0)
        return view(result, tuple(along(axis, range(reduce.shape[axis])) for axis in axes), reduce.shape)

    def _covariance(self, reduce: Expr) -> Expr | None:
        if len(reduce.args) > 2:  # it has weights
            return None
        variables = sides_of(reduce)[0]
        if has_a_full_factor(self._supposed([variables])):
            return None
        if not (formula := self.analysed([variables])).operands or not is_zero(formula.backgrounds[0]):
            return None
        found = from_products(variables, reduce.attr.reduction.ddof, self._any_true)
        return None if found is None else _as_reduced(self.rewritten([found])[0], swapped=False)

    def _apart(self, reduce: Expr) -> Expr | None:
        """The same result from reductions that suit sparsity, if its background is all that did not."""
        is_product = isinstance(reduce.attr.reduction, MatMul) and sum(n > 1 for n in reduce.shape) > 1
        if is_product or not is_summed(reduce) or has_a_full_factor(self._supposed(reduce.args)):
            return None
        return reduced_apart(reduce, self.analysed(reduce.args), self._any_true)

    def _warn_if_unforeseen(self, reduce: Expr) -> None:
        """It is left to the dense engine, which for some shapes takes hours that no plan showed."""
        shape = reduce.args[0].shape
        if math.prod(shape) > LARGEST_CHECK and SparseRewriter(self.planner, self.scheduler)._operands(
            reduce
        ):
            warnings.warn(
                f"{reduce.attr.reduction.name} has to visit every element of sparse {shape}, since its zeros "
                "meet NaN, an infinity or a zero divisor, which nf.where(total == 0, 1, total) avoids.",
                stacklevel=2,
            )

    def _reductions(self, group: list[Expr]) -> list[Expr]:
        formula = self._inputs(group)
        order, kept = reduction_order(formula, group)
        if all(scatters(formula, x) for x in group):
            stages = scattering_stages(self.pattern(formula, stored_order(formula)), group)
            results = [concat(bands, 0) for bands in zip(*map(self._results, stages), strict=True)]
        else:
            results = self._results(reductions_stage(self.pattern(formula, order), group, kept))
        return [
            view(result, tuple(along(axis, range(x.shape[axis])) for axis in order[:kept]), x.shape)
            for x, result in zip(group, results, strict=True)
        ]

    def _vector_product(self, reduce: Expr) -> list[Expr] | None:
        """A matrix times a vector by the quick loop, and whether it takes the general reduction after all."""
        if self.backend.vector_loops is None or not (sides := matrix_and_vector(reduce, self._supposed)):
            return None
        if has_a_full_factor(self._supposed(sides[:1])):
            return None
        if not is_zero((formula := self.analysed(sides[:1])).backgrounds[0]):
            return None
        pattern = self.pattern(formula, vector_product_order(formula, reduce))
        result, doubt = self._results(vector_product_stage(pattern, sides[1], reduce))
        [kept] = kept_axes(reduce)
        return [view(result, (along(kept, range(reduce.shape[kept])),), reduce.shape), doubt]

    def _product(self, reduce: Expr) -> Expr | None:
        if len(reduce.shape) != 3 or not math.prod(reduce.args[0].shape):
            return None
        left, right = sides_of(reduce)
        # Of two sparse matrices, the smaller is made dense.
        for swapped in (True, False) if math.prod(left.shape) < math.prod(right.shape) else (False, True):
            sparse, dense = (transpose(right, (1, 0)), transpose(left, (1, 0))) if swapped else (left, right)
            formula = self.analysed([sparse])
            if not formula.operands:
                continue
            if 1 in dense.shape:  # a product with a vector is an ordinary reduction
                return None
            if self._any_true(~isfinite(dense)):  # implicit zeros would then count
                continue
            if not is_zero(formula.backgrounds[0]):
                if (
                    has_a_full_factor(formula)
                    or (product := multiplied_apart(sparse, formula, dense, self._any_true)) is None
                ):
                    continue
                return _as_reduced(cast(product, reduce.dtype), swapped)
            if not self._check_result(
                (math.prod(reduce.shape) + math.prod(dense.shape)) * reduce.dtype.itemsize
            ):
                return broadcast(const(0, reduce.dtype), reduce.shape)  # which is never computed
            pattern = self.pattern(formula, product_order(formula))
            stages = product_stages(pattern, dense, reduce.dtype)
            return _as_reduced(concat([self._results(stage)[0] for stage in stages], 1), swapped)
        return None


def _as_reduced(product: Expr, swapped: bool) -> Expr:
    return indexed(transpose(product, (1, 0)) if swapped else product, np.s_[:, None])


def has_a_full_factor(formula: Formula) -> bool:
    """Whether a large dense operand has a value for every position, so that sparsity saves nothing."""
    size, axes = math.prod(formula.shape), {a for a, n in enumerate(formula.shape) if n != 1}
    loads = (x.attr for x in nodes(*formula.values) if x.op is Op.LOAD and x.attr not in formula.operands)
    return size > LARGEST_FULL_FACTOR and any(
        axes_of(index_map) == axes and math.prod(len(p.source) for p in index_map) == size
        for _, index_map in loads
    )


def _ready(exprs: Sequence[Expr], left_dense: set[Expr]) -> list[Expr]:
    """The reductions of sparse data that wait for no other."""
    sparse, waiting, ready = set[Expr](), set[Expr](), []
    for x in nodes(*exprs):
        blocked = any(arg in waiting for arg in x.args)
        if is_sparse_source(x) or (x.op is not Op.REDUCE and any(arg in sparse for arg in x.args)):
            sparse.add(x)
        elif x.op is Op.REDUCE and x not in left_dense and any(arg in sparse for arg in x.args):
            if not blocked:
                ready.append(x)
            blocked = True
        if blocked:
            waiting.add(x)
    return ready
