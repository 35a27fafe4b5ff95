"""Reductions and matrix products of a formula, from its pattern alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.ir.dtypes import C128, F64, DType, is_exact
from ndfold.ir.indexing import MAX_SIZE, Shape
from ndfold.ir.node import Expr, cast
from ndfold.ir.operations import indexed
from ndfold.ir.program import ENTRIES, SLICES
from ndfold.reductions.declaration import traced
from ndfold.sparse.formula import Formula, is_constant
from ndfold.sparse.pattern import Pattern
from ndfold.stages.sparse import tasks
from ndfold.stages.sparse.batches import BATCH_SLICES
from ndfold.stages.sparse.results import dense_results, product_result, sparse_results
from ndfold.stages.sparse.slices import Reducer
from ndfold.stages.sparse.sort import SparseIntermediate
from ndfold.stages.sparse.stage import Sizes, SparseStage
from ndfold.stages.stage import Intermediate
from ndfold.storage.protocol import byte_strides
from ndfold.storage.sparse.sources import PAGE

# A result is kept dense up to this many elements, or this many for each entry if that is more.
DENSE_RESULT = 2**22
DENSE_PER_ENTRY = 4
SPARSE_RESULT_COPIES = 4  # as gathered, as joined, and while it is sorted
# A task may keep a total for every slice if they are this few, or this many for each entry of its page.
FEW_SLICES = 2**12
SLICES_PER_ENTRY = 2
KEPT_PROGRAMS = 64  # they are in terms of columns, so they keep no data alive

_reducer = lru_cache(KEPT_PROGRAMS)(Reducer)


def stored_order(formula: Formula) -> list[int]:
    """Its axes as the first operand stores them, slowest first."""
    return [axis_map.axis for axis_map in formula.operands[0][1] if axis_map.axis is not None]


def has_few_slices(formula: Formula, slices: int) -> bool:
    """Whether a total for each, in every task, costs less than a sort.

    The answer decides the order of additions, so it never follows the memory limit.
    """
    entries = max(min(array.page, array.most_entries, PAGE) for array, _ in formula.operands)
    return slices <= max(FEW_SLICES, SLICES_PER_ENTRY * entries)


def product_order(formula: Formula) -> list[int]:
    """The order in which a product takes the entries of its sparse matrix."""
    if formula.shape[0] == 1:
        return [1]
    return [1, 0] if stored_order(formula) == [1, 0] and has_few_slices(formula, formula.shape[0]) else [0, 1]


def reduction_order(formula: Formula, reduces: Sequence[Expr]) -> tuple[list[int], int]:
    """The kept axes and then the reduced, each as the first operand stores them; and how many are kept."""
    stored = stored_order(formula)
    kept, reduced = ([a for a in stored if (a in reduces[0].attr.axes) == side] for side in (False, True))
    return kept + (sorted(reduced) if any(traced(r).positional for r in reduces) else reduced), len(kept)


def gives_sparse(formula: Formula, size: int) -> bool:
    """Whether a reduction of it to so many elements is kept sparse."""
    entries = sum(array.most_entries for array, _ in formula.operands)
    return all(map(is_constant, formula.backgrounds)) and size > max(DENSE_RESULT, DENSE_PER_ENTRY * entries)


def reductions_stage(pattern: Pattern, reduces: Sequence[Expr], kept: int) -> SparseStage:
    """A stage for sibling `reduces`, whose arguments are the formula's values, one after another.

    Its outputs have the pattern's first `kept` axes.
    """
    formula, shape = pattern.formula, pattern.shape[:kept]
    values = iter(pattern.columns(formula.values, ENTRIES))
    backgrounds = iter(pattern.columns(formula.backgrounds, SLICES))
    inputs = [tuple(tuple(next(each) for _ in r.args) for r in reduces) for each in (values, backgrounds)]
    vast = math.prod(pattern.shape[kept:]) > MAX_SIZE
    programs = tuple(traced(r, vast) for r in reduces)
    if vast and any(each.positional for each in programs):
        raise OverflowError(f"A position in a slice of shape {pattern.shape[kept:]} does not fit int64.")
    uniform = all(map(is_constant, formula.backgrounds))
    reducer = _reducer(pattern.shape, kept, programs, inputs[0], inputs[1], uniform)

    size, each = math.prod(shape), sum(r.dtype.itemsize for r in reduces)
    is_dense, returned = not gives_sparse(formula, size), min(size, pattern.entries) * (each + 8 * kept)
    sizes = Sizes(
        *pattern.task([reducer.fold, reducer.double, reducer.finish], size),
        min(size, pattern.partition_entries * (pattern.longest_span if is_dense else 1)) * (each + 8 * kept),
        returned,
        size * (each + 2) if is_dense else SPARSE_RESULT_COPIES * returned,
    )
    names = list(dict.fromkeys(r.attr.reduction.name for r in reduces))
    outputs = [
        dense_output(shape, r.dtype)
        if is_dense
        else SparseIntermediate(shape, r.dtype, min(size, pattern.entries))
        for r in reduces
    ]
    work = partial(tasks.reduced, reducer)
    assemble = partial(dense_results if is_dense else sparse_results, reducer)
    stage = pattern.stage(
        names, work, sizes, assemble, outputs, is_streamed=not is_dense, has_long_spans=is_dense
    )
    return replace(stage, is_batchwise=True)


def product_stages(pattern: Pattern, matrix: Expr, dtype: DType) -> Iterator[SparseStage]:
    """Stages for a sparse matrix, whose background is zero, times a dense `matrix`.

    Every worker needs all the rows of the dense one, so each stage takes as many of its columns as fit.
    """
    program = Columnwise(pattern.columns(pattern.formula.values, ENTRIES), ENTRIES)
    # Beside wrapped integers goes a rounded copy, which shows whether they wrapped.
    wide = [dtype, F64] if is_exact(dtype) else [C128 if dtype.kind == "c" else F64]
    (rows, inner), each = pattern.formula.shape, sum(t.itemsize for t in wide)
    batch, task = pattern.task([program], rows)
    work: tasks.Work
    if pattern.order == [1, 0]:
        work = partial(tasks.multiplied_by_columns, program, len(wide), rows)
        returned, returned_in_all = rows * each, rows * each * pattern.spans
        working = 2 * returned + min(inner, BATCH_SLICES) * each
    else:
        work = partial(tasks.multiplied, program, len(wide))
        returned, returned_in_all = (
            min(rows, n) * each for n in (pattern.partition_entries, pattern.entries)
        )
        working = min(rows, BATCH_SLICES) * each
    width = max(pattern.resources.memory_limit // 4 // (inner * each + 3 * returned + working), 1)
    for start in range(0, matrix.shape[1], width):
        panel = indexed(matrix, np.s_[:, start : start + width])
        columns = panel.shape[1]
        sizes = Sizes(
            batch,
            task + working * columns,
            returned * columns,
            returned_in_all * columns,
            rows * columns * (dtype.itemsize + 2 * each),
        )
        assemble = partial(product_result, (rows, columns), dtype, wide)
        yield pattern.stage(
            ["matmul"],
            work,
            sizes,
            assemble,
            [dense_output((rows, columns), dtype)],
            [cast(panel, t) for t in wide],
            is_streamed=width < matrix.shape[1],
            has_long_spans=pattern.order == [1, 0],
        )


def dense_output(shape: Shape, dtype: DType) -> Intermediate:
    return Intermediate(shape, dtype, byte_strides(shape, dtype), is_step=True, is_pinned=True)
