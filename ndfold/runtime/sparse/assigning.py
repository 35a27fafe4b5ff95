"""Setting elements of a sparse array, so that it stays sparse."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndfold.expr.dtypes import BOOL
from ndfold.expr.indexing import subscript
from ndfold.expr.node import Expr, Operand, coerce, where
from ndfold.expr.operations import assign, source
from ndfold.runtime.sparse.formula import is_constant, value_of
from ndfold.runtime.sparse.resolver import is_sparse_source, looks_sparse
from ndfold.storage.memory import InMemory
from ndfold.storage.sparse.edits import Edited, Edits
from ndfold.storage.sparse.entries import Entries, index_dtype

LARGEST_REGION = 2**24  # of positions that are listed; a larger one stays sparse only if its background does


def assigned(x: Expr, key: Any, value: Operand) -> Expr:
    """What `x` is after ``x[key] = value``, whether it is sparse or dense."""
    edited = x.op == "where" and is_sparse_source(x.args[1]) and isinstance(x.args[1].attr, Edits)
    updated, (picks, shape) = assign(x, key, value), subscript(key, x.shape)
    size = math.prod(shape)
    if not x.sparse or not 0 < size <= LARGEST_REGION or (size > 1 and looks_sparse(updated)):
        return updated
    # A region's axes come in the array's own order, so its values are listed in that order too.
    spans = (
        np.arange(p.source.start, p.source.stop, p.source.step, dtype=index_dtype(n))
        for p, n in zip(picks, x.shape, strict=True)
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
    expr = value if isinstance(value, Expr) else coerce(value, x.dtype, "scalar")
    if is_constant(expr):
        return value_of(expr)
    held = expr.op == "source" and isinstance(expr.attr, InMemory) and not expr.attr.on_device
    return expr.attr.values if held else None
