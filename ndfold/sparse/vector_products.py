"""Planning a sparse matrix times a vector of floats, which has a compiled loop of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from ndfold.backends.columns import Columnwise
from ndfold.ir.dtypes import BOOL, C128, F32, F64
from ndfold.ir.node import Expr, cast
from ndfold.ir.operations import indexed
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES
from ndfold.ir.rewriting import nodes
from ndfold.reductions.pairs import VecDot
from ndfold.sparse.formula import Formula, varying
from ndfold.sparse.pattern import Pattern
from ndfold.sparse.reducing import dense_output, gives_sparse, has_few_slices, stored_order
from ndfold.stages.sparse.factors import LONGEST_DENSIFIED
from ndfold.stages.sparse.stage import Assemble, Sizes, SparseStage
from ndfold.stages.sparse.tasks import Work
from ndfold.stages.sparse.vector_products import VectorProduct
from ndfold.storage.sparse.rows import ROWS_PER_ENTRY
from ndfold.storage.sparse.sources import Sparse


def kept_axes(reduce: Expr) -> list[int]:
    return [axis for axis, n in enumerate(reduce.shape) if n != 1]


def matrix_and_vector(reduce: Expr, formula_of: Callable[[Sequence[Expr]], Formula]) -> list[Expr] | None:
    """Those two, if the `REDUCE` is their product and its result is dense."""
    (reduction, axes, masked), shape, kept = reduce.attr, reduce.args[0].shape, kept_axes(reduce)
    if not isinstance(reduction, VecDot) or masked or reduce.args[0].dtype not in (F32, F64):
        return None
    if len(kept) != 1 or len(axes) != 1 or shape[axes[0]] == 1 or 0 in shape:
        return None
    for matrix, other in reduce.args, reduce.args[::-1]:
        if not (formula := formula_of([matrix])).operands or gives_sparse(formula, shape[kept[0]]):
            continue
        [value], entries = formula_of([other]).values, sum(x.most_entries for x, _ in formula.operands)
        is_dense = not any(x.op is Op.LOAD and isinstance(x.attr.array, Sparse) for x in nodes(value))
        # A long vector may be only a formula, which the general reduction never writes out.
        if is_dense and kept[0] not in varying(value) and shape[axes[0]] <= max(LONGEST_DENSIFIED, entries):
            return [matrix, indexed(other, tuple(slice(None) if n in axes else 0 for n in range(len(shape))))]
    return None


def vector_product_order(formula: Formula, reduce: Expr) -> list[int]:
    is_stored = has_few_slices(formula, math.prod(reduce.shape))
    return stored_order(formula) if is_stored else [*kept_axes(reduce), *reduce.attr.axes]


def vector_product_stage(pattern: Pattern, vector: Expr, reduce: Expr) -> SparseStage:
    """A stage whose outputs are the product, and whether that is unsound."""
    program = Columnwise(pattern.columns(pattern.formula.values, ENTRIES), ENTRIES)
    rows, (batch, task) = math.prod(reduce.shape), pattern.task([program], 1)
    product, is_by_rows = VectorProduct(program, rows, reduce.dtype), pattern.order[1] in reduce.attr.axes
    work: Work
    assemble: Assemble
    if is_by_rows:
        counts = pattern.partition_entries * pattern.longest_span, pattern.entries
        in_a_span, in_all = (min(rows, ROWS_PER_ENTRY * n) * F64.itemsize for n in counts)
        result = rows * (F64.itemsize + reduce.dtype.itemsize)
        work, assemble = product.by_rows, product.from_rows
        sizes = Sizes(batch, task, in_a_span, in_all, result)  # a batch's totals are its temporaries
    else:
        work, assemble, totals = product.by_columns, product.from_columns, rows * C128.itemsize
        sizes = Sizes(batch, task + totals, totals, totals * pattern.spans, 3 * totals)
    outputs = [dense_output((rows,), reduce.dtype), dense_output((), BOOL)]
    stage = pattern.stage(
        ["matmul"], work, sizes, assemble, outputs, [cast(vector, F64)], has_long_spans=True
    )
    return replace(stage, is_batchwise=is_by_rows)
