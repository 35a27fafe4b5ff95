"""Comparing the rows of a sparse array with a query that is broadcast along them."""

from __future__ import annotations

import math
from typing import Any

from ndfold.ir.dtypes import F64
from ndfold.ir.functions import clip
from ndfold.ir.indexing import broadcast_shapes, checked_axes
from ndfold.ir.node import Expr, broadcast, cast, where
from ndfold.ir.operations import squeeze
from ndfold.reductions.apply import reduced
from ndfold.reductions.pairs import VecDot
from ndfold.reductions.sums import Norm2


def cosine_with_query(sparse: Expr, query: Expr, axis: Any, keepdims: bool) -> Expr:
    """Cosine similarity as three reductions: one state with the query's norm would visit every zero."""
    shape = broadcast_shapes([sparse.shape, query.shape])
    axes, added = checked_axes(axis, len(shape)), (1,) * len(shape)

    def norm(x: Expr) -> Expr:
        own = (*added, *x.shape)[-len(shape) :]
        spanned = broadcast(x, tuple(shape[k] if k in axes else n for k, n in enumerate(own)))
        return reduced(Norm2(), [spanned], None, axes, keepdims=True)

    x, y = cast(sparse, F64), cast(query, F64)
    length = norm(y)
    unit = y / where(length > 0, length, 1.0)  # so that a query of zeros leaves the product sparse
    cosine = reduced(VecDot(), [x, unit], None, axes, keepdims=True) / norm(x)
    cosine = where(length > 0, clip(cosine, -1.0, 1.0), math.nan)
    return cosine if keepdims else squeeze(cosine, axes)
