"""Setting elements of a sparse array, so that it stays sparse."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndfold.backends.numpy.evaluate import constant
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import subscript
from ndfold.ir.node import Expr, Operand, coerce, where
from ndfold.ir.operations import assign, source
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction
from ndfold.ir.rewriting import nodes
from ndfold.plan.layout import Layouts
from ndfold.plan.lowering import Lowering
from ndfold.sparse.formula import is_constant, value_of
from ndfold.sparse.planning import in_memory
from ndfold.sparse.recognizing import is_sparse_source, looks_sparse
from ndfold.storage.sparse.edits import Edited, Edits
from ndfold.storage.sparse.entries import Entries, Key, index_dtype
from ndfold.storage.sparse.sorting import between
from ndfold.storage.sparse.sources import Ordered

LARGEST_REGION = 2**24  # of positions that are listed; a larger one stays sparse only if its background does


def assigned(x: Expr, key: Any, value: Operand) -> Expr:
    """What `x` is after ``x[key] = value``, whether it is sparse or dense."""
    edited = x.op is Op.WHERE and is_sparse_source(x.args[1]) and isinstance(x.args[1].attr, Edits)
    updated, (index_map, shape) = assign(x, key, value), subscript(key, x.shape)
    size = math.prod(shape)
    if not 0 < size <= LARGEST_REGION or not (edited or looks_sparse(x)):
        return updated
    if size > 1 and looks_sparse(updated):
        return updated
    # A region's axes come in the array's own order, so its values are listed in that order too.
    spans = (
        np.arange(p.source.start, p.source.stop, p.source.step, dtype=index_dtype(n))
        for p, n in zip(index_map, x.shape, strict=True)
    )
    coords = tuple(axis.reshape(-1) for axis in np.meshgrid(*spans, indexing="ij"))
    known = _known(value, x)
    if known is None:
        return where(source(Edited(Edits(x.shape, Entries(coords, np.ones(size, BOOL)), None))), updated, x)
    values = np.empty(shape, x.dtype)
    values[...] = known
    edits = Edits(x.shape, Entries(coords, values.reshape(-1)), x.args[1].attr if edited else None)
    return where(source(Edited(edits)), source(edits), x.args[2] if edited else x)


def _known(value: Operand, x: Expr) -> Any:
    """The values, if they are at hand."""
    expr = value if isinstance(value, Expr) else coerce(value, x.dtype, Op.SCALAR)
    if expr.op is Op.SOURCE and in_memory(expr.attr):
        return expr.attr.values
    return _element(expr) if math.prod(expr.shape) == 1 else None


def _element(expr: Expr) -> Any:
    """One value made of elements that are in memory, so that a loop of ``x[i] += 1`` builds no chain."""
    if any(each.op is Op.REDUCE for each in nodes(expr)):
        return None
    [lowered], values = Lowering(expr.shape, Layouts(), absorbing=False).lower([expr]), {}
    for x in nodes(lowered):
        if x.op is Op.LOAD:
            values[x] = _looked_up(x.attr.array, tuple(axis_map.source[0] for axis_map in x.attr.index_map))
        elif x.args:
            values[x] = constant(Instruction(x.op, (), x.dtype, x.attr), [values[arg] for arg in x.args])
        else:
            values[x] = value_of(x) if is_constant(x) else None
        if values[x] is None:
            return None
    return values[lowered]


def _looked_up(stored: Any, key: Key) -> Any:
    if in_memory(stored):
        return np.asarray(stored.values[key], stored.dtype)[()]
    ordered = stored.ordered(0) if isinstance(stored, Edits | Edited) else stored
    if not isinstance(ordered, Ordered) or ordered.is_in_files:
        return None
    values = between(ordered, key, (*key[:-1], key[-1] + 1)).values
    return values[0] if len(values) else ordered.fill
