"""Finding the reductions that sparsity makes cheap, and putting sparse stages in their place."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndfold.forms.segments import Grouped
from ndfold.ir.functions import isfinite
from ndfold.ir.indexing import along
from ndfold.ir.node import Expr, broadcast, cast, const, view
from ndfold.ir.operations import indexed, source, transpose
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import concat, reshape
from ndfold.ir.rewriting import nodes, substituted
from ndfold.reductions.covariance import Covariance
from ndfold.reductions.products import MatMul
from ndfold.sparse.backgrounds import is_summed, multiplied_apart, reduced_apart
from ndfold.sparse.covariance import from_products
from ndfold.sparse.formula import is_zero
from ndfold.sparse.planning import SparsePlanner, has_a_full_factor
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
from ndfold.sparse.selecting import sides_of, with_selections
from ndfold.sparse.vector_products import (
    kept_axes,
    matrix_and_vector,
    vector_product_order,
    vector_product_stage,
)
from ndfold.stages.stage import Intermediate

# A term of a sparse product costs as much as so many elements of a dense side. This was measured.
DENSE_SIDE_GAIN = 64


class SparseRewriter(SparsePlanner):
    """Chooses a stage for each reduction of sparse data, or leaves it to the dense engine."""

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
