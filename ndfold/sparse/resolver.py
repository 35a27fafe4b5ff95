"""Finding the work that sparsity makes cheap, and doing it ahead of the dense engine."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.backends.protocol import Backend
from ndfold.ir.functions import isfinite
from ndfold.ir.indexing import Shape, along, axes_of
from ndfold.ir.node import Expr, view
from ndfold.ir.operations import indexed, source, transpose
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES
from ndfold.ir.rewriting import nodes, substituted, walk
from ndfold.plan.explain import SparseSummary
from ndfold.reductions.apply import reduced
from ndfold.reductions.conditions import AnyTrue
from ndfold.reductions.declaration import LibraryOp
from ndfold.reductions.pairs import VecDot
from ndfold.reductions.products import MatMul
from ndfold.runtime.backend_choice import selected
from ndfold.runtime.scheduler import Scheduler
from ndfold.sparse import tasks
from ndfold.sparse.formula import (
    Formula,
    analysed,
    is_constant,
    is_zero,
    of_a_product,
    value_of,
    varying,
)
from ndfold.sparse.passes import Needs, SparsePass
from ndfold.sparse.reducing import (
    Placeholder,
    Product,
    Reductions,
    gives_sparse,
    reduction_order,
    stand_in,
)
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import cells, regular_cuts, tile_shape
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import Entries, differs, index_dtype
from ndfold.storage.sparse.sources import Ordered, Sparse

LARGEST_CHECK = 2**36  # elements of a dense operand that are worth reading to keep a product sparse
LARGEST_FULL_FACTOR = 2**22  # elements; beyond it, a dense operand that is not broadcast is streamed
LARGEST_LISTED = 2**28  # elements; to users, a reduction's result that is no larger is a dense array
SLAB_COPIES = 8  # of a slab's entries, were it full, that the memory limit has room for


def is_sparse_source(x: Expr) -> bool:
    return x.op is Op.SOURCE and isinstance(x.attr, Sparse)


def in_memory(stored: Any) -> bool:
    return isinstance(stored, InMemory) and not stored.on_device


def looks_sparse(x: Expr) -> bool:
    """Whether it has a pattern and one fill value, supposing that its dense factors are finite."""
    if not x.sparse:
        return False
    x = _with_vast_results(x)
    if not any(map(is_sparse_source, walk([x], lambda e: () if e.op in (Op.REDUCE, Op.DENSE) else e.args))):
        return False
    formula = analysed([x], lambda _: False)
    return bool(formula.operands) and is_constant(formula.backgrounds[0])


def _with_vast_results(x: Expr) -> Expr:
    """With a sparse array in the place of each reduction whose result is one, and is too large to list."""
    results: dict[Expr, Expr] = {}
    for each in nodes(x):
        if each.op is Op.REDUCE and each.sparse and (size := math.prod(each.shape)) > LARGEST_LISTED:
            formula = analysed(substituted(each.args, results), lambda _: False)
            if formula.operands and gives_sparse(formula, size):
                count = sum(array.most_entries for array, _ in formula.operands)
                results[each] = source(Placeholder(each.shape, each.dtype, count))
    return substituted([x], results)[0] if results else x


class Resolver:
    """`compute` evaluates an expression with the dense engine. Without it, nothing is read or run."""

    def __init__(self, scheduler: Scheduler, compute: Callable[[Expr], Values] | None) -> None:
        self._scheduler, self._dense = scheduler, compute
        self._nonzero: dict[Expr, bool] = {}
        self._kept_bytes = 0  # of the results of earlier passes
        self.summaries: list[SparseSummary] = []
        self.refusal: str | None = None  # why the first pass that does not fit would be refused

    @cached_property
    def backend(self) -> Backend:
        return selected(self._scheduler, [], on_host=True)[0]

    def resolved(self, exprs: Sequence[Expr]) -> list[Expr]:
        """Equal expressions, with results in the place of the reductions that sparsity suits."""
        exprs, left_dense = list(exprs), set[Expr]()
        if self._dense is not None:
            memory = self._scheduler.resources.memory_limit
            unordered = filter(is_sparse_source, nodes(*exprs))
            exprs = substituted(exprs, {x: source(_ordered(x.attr, memory)) for x in unordered})
        while ready := _ready(exprs, left_dense):
            results: dict[Expr, Expr] = {}
            siblings: dict[Any, list[Expr]] = defaultdict(list)
            for x in ready:
                if isinstance(x.attr.reduction, MatMul) and (product := self._product(x)) is not None:
                    results[x] = product
                elif operands := self._operands(x):
                    siblings[x.args[0].shape, x.attr.axes, operands].append(x)
                else:
                    self._warn_if_unforeseen(x)
                    left_dense.add(x)
            for group in siblings.values():
                results.update(zip(group, self._reductions(group), strict=True))
            exprs = substituted(exprs, results)
        return exprs

    def entries(self, expr: Expr) -> tuple[Sparse, Iterator[Entries]] | None:
        """An array like `expr`, and its entries in order, if it has one fill value."""
        [expr] = self.resolved([expr])
        formula = self._analysed([expr])
        if not formula.operands or not is_constant(formula.backgrounds[0]):
            return None
        like = Sparse(expr.shape, expr.dtype, value_of(formula.backgrounds[0]), formula.operands[0][0].label)
        if math.prod(expr.shape) == 1 or _has_a_full_factor(formula):
            return like, self._sifted(expr, like)
        each = self._pass(formula, [axis for axis, n in enumerate(expr.shape) if n != 1])
        program = Columnwise(each.columns(formula.values, ENTRIES), ENTRIES)
        work = partial(tasks.evaluated, program, like.fill)
        returned = (n * like.entry_bytes for n in (each.part_entries, each.entries))
        parts = each.run("elementwise", work, Needs(*each.task([program], 1), *returned))
        return like, (_with_all_axes(part, each.order, expr.shape) for part in parts)

    def _sifted(self, expr: Expr, like: Sparse) -> Iterator[Entries]:
        """Its entries, picked out of one dense slab after another."""
        room = self._scheduler.resources.memory_limit // (SLAB_COPIES * like.entry_bytes)
        slab = tile_shape(expr.shape, None, range(len(expr.shape)), max(min(room, LARGEST_FULL_FACTOR), 1))
        for _, box in cells(regular_cuts(expr.shape, slab)):
            index_map = tuple(along(axis, span) for axis, span in enumerate(box))
            values = self._compute(view(expr, index_map, tuple(map(len, box))))
            stored = differs(values, like.fill)
            places = zip(np.nonzero(stored) if box else (), box, expr.shape, strict=True)
            yield Entries(tuple((c + r.start).astype(index_dtype(n)) for c, r, n in places), values[stored])

    def _compute(self, x: Expr) -> Values:
        if x.op is Op.SOURCE and in_memory(x.attr):
            return np.asarray(x.attr.values, x.dtype)
        assert self._dense is not None
        return self._dense(x)

    def _any_true(self, x: Expr) -> bool:
        """True also if finding out would cost too much. A plan that will not run supposes not."""
        if x not in self._nonzero:
            found = reduced(AnyTrue(), [x], None, None, keepdims=True)
            if math.prod(x.shape) > LARGEST_CHECK and not self._operands(found):
                self._nonzero[x] = True
            else:
                self._nonzero[x] = self._dense is not None and bool(self._compute(self.resolved([found])[0]))
        return self._nonzero[x]

    def _analysed(self, exprs: Sequence[Expr]) -> Formula:
        return analysed(exprs, self._any_true)

    def _inputs(self, reduces: Sequence[Expr]) -> Formula:
        """The formula of their arguments, one after another."""
        formula, start = self._analysed([arg for x in reduces for arg in x.args]), 0
        for x in reduces:
            if isinstance(x.attr.reduction, VecDot):
                pair = slice(start, start + 2)
                formula.backgrounds[pair] = of_a_product(
                    formula.backgrounds[pair], formula.shape, self._any_true
                )
            start += len(x.args)
        return formula

    def _pass(self, formula: Formula, order: Sequence[int]) -> SparsePass:
        return SparsePass(formula, order, self._scheduler, self.backend, self._compute)

    def _operands(self, reduce: Expr) -> frozenset[Any]:
        """Its sparse operands, or none if it is for the dense engine."""
        if isinstance(reduce.attr.reduction, LibraryOp):
            return frozenset()
        formula = self._inputs([reduce])
        varies = any(varying(b) & set(reduce.attr.axes) for b in formula.backgrounds)
        dense = varies or math.prod(formula.shape) <= 1 or _has_a_full_factor(formula)
        return frozenset(() if dense else formula.operands)

    def _warn_if_unforeseen(self, reduce: Expr) -> None:
        """It is left to the dense engine, which for some shapes takes hours that no plan showed."""
        shape = reduce.args[0].shape
        if math.prod(shape) > LARGEST_CHECK and Resolver(self._scheduler, None)._operands(reduce):
            warnings.warn(
                f"{reduce.attr.reduction.name} has to visit every element of sparse {shape}, since its zeros "
                "meet NaN, an infinity or a zero divisor, which nf.where(total == 0, 1, total) avoids.",
                stacklevel=2,
            )

    def _reductions(self, group: list[Expr]) -> list[Expr]:
        formula = self._inputs(group)
        order, kept = reduction_order(formula, group)
        each = self._pass(formula, order)
        work = Reductions(each, group, kept)
        self._note(each, work)
        return work.supposed() if self._dense is None else work.run()

    def _product(self, reduce: Expr) -> Expr | None:
        """Its arguments are a matrix broadcast along the last axis, and one along the first."""
        if len(reduce.shape) != 3 or not math.prod(reduce.args[0].shape):
            return None
        left, right = map(indexed, reduce.args, [np.s_[:, :, 0], np.s_[0]])
        for swapped in (False, True):
            sparse, dense = (transpose(right, (1, 0)), transpose(left, (1, 0))) if swapped else (left, right)
            formula = self._analysed([sparse])
            if not formula.operands or not is_zero(formula.backgrounds[0]):
                continue
            if 1 in dense.shape:  # a product with a vector is an ordinary reduction
                return None
            if self._any_true(~isfinite(dense)):  # implicit zeros would then count
                continue
            each = self._pass(formula, [0, 1] if sparse.shape[0] != 1 else [1])
            work = Product(each, dense.shape[1], reduce.dtype)
            self._note(each, work)
            if self._dense is None:
                return stand_in(reduce)
            product = work.run(partial(self._compute, dense))
            product = transpose(product, (1, 0)) if swapped else product
            return indexed(product, np.s_[:, None])
        return None

    def _note(self, each: SparsePass, work: Reductions | Product) -> None:
        summary, self.refusal = work.summary(), self.refusal or each.fit(work.needs).refusal
        self.summaries.append(replace(summary, peak_memory=summary.peak_memory + self._kept_bytes))
        self._kept_bytes += work.needs.result * (not self._scheduler.resources.remote)


def _has_a_full_factor(formula: Formula) -> bool:
    """Whether a large dense operand has a value for every position, so that sparsity saves nothing."""
    size, axes = math.prod(formula.shape), {a for a, n in enumerate(formula.shape) if n != 1}
    loads = (x.attr for x in nodes(*formula.values) if x.op is Op.LOAD and x.attr not in formula.operands)
    return size > LARGEST_FULL_FACTOR and any(
        axes_of(index_map) == axes and math.prod(len(p.source) for p in index_map) == size
        for _, index_map in loads
    )


def _ordered(array: Sparse, memory: int) -> Ordered:
    made = array.ordered(memory)
    made.private |= made is not array  # it may have been sorted into temporary files
    return made


def _ready(exprs: Sequence[Expr], left_dense: set[Expr]) -> list[Expr]:
    """The reductions of sparse data that wait for no other."""
    sparse, waiting, ready = set[Expr](), set[Expr](), []
    for x in nodes(*exprs):
        blocked = any(arg in waiting for arg in x.args)
        if is_sparse_source(x) or (x.op is not Op.REDUCE and any(arg in sparse for arg in x.args)):
            sparse.add(x)
        elif x.op is Op.REDUCE and x not in left_dense and any(arg in sparse for arg in x.args):
            ready += [x] * (not blocked)
            blocked = True
        if blocked:
            waiting.add(x)
    return ready


def _with_all_axes(entries: Entries, order: Sequence[int], shape: Shape) -> Entries:
    zeros = np.zeros(entries.size, index_dtype(1))
    return entries._replace(
        coords=tuple(entries.coords[order.index(a)] if a in order else zeros for a in range(len(shape)))
    )
