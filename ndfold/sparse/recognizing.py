"""Telling whether an array is sparse, as users see it, with no look at its values."""

from __future__ import annotations

import math

from ndfold.ir.node import Expr
from ndfold.ir.operations import source
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes, substituted, walk
from ndfold.sparse.formula import analysed, is_constant
from ndfold.sparse.reducing import gives_sparse
from ndfold.sparse.selecting import with_selections
from ndfold.stages.sparse.sort import SparseIntermediate
from ndfold.storage.sparse.sources import Sparse

LARGEST_LISTED = 2**28  # elements; to users, a reduction or a product that is no larger is a dense array


def is_sparse_source(x: Expr) -> bool:
    return x.op is Op.SOURCE and isinstance(x.attr, Sparse)


def looks_sparse(x: Expr) -> bool:
    """Whether it has a pattern and one fill value, supposing that its dense factors are finite."""
    if not x.sparse:
        return False
    [x] = with_selections(
        [x], lambda computed: computed, lambda a, b: a.shape[0] * b.shape[1] > LARGEST_LISTED
    )
    x = _with_vast_results(x)
    if not any(
        map(is_sparse_source, walk([x], lambda e: () if e.op in (Op.REDUCE, Op.DENSE, Op.WHOLE) else e.args))
    ):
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
                results[each] = source(SparseIntermediate(each.shape, each.dtype, count))
    return substituted([x], results)[0] if results else x
