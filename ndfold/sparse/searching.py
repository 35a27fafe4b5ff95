"""The scores of sparse rows for several queries, as a matrix product."""

from __future__ import annotations

import math

from ndfold.forms.products import matrix_product
from ndfold.ir.dtypes import F64, DType
from ndfold.ir.functions import clip, equal, not_equal
from ndfold.ir.node import Expr, cast, where
from ndfold.ir.operations import transpose
from ndfold.ir.rearranging import reshape
from ndfold.reductions.apply import reduced
from ndfold.reductions.declaration import Reduction
from ndfold.reductions.extremes import AbsMax
from ndfold.reductions.sums import Norm2
from ndfold.sparse.recognizing import looks_sparse

MOST_DENSE_SCORES = 2**26  # those of dense queries are all held in memory


def scores_by_product(rows: Expr, queries: Expr, metric: str, dtype: DType) -> Expr | None:
    """Each query's score for each row, unless a product would not serve. Distances would cancel in one."""
    (length, width), count = rows.shape, math.prod(queries.shape[:-1])
    if metric == "euclidean" or min(count, length, width) < 2 or not looks_sparse(rows):
        return None
    if count * length > MOST_DENSE_SCORES and not looks_sparse(queries):
        return None
    asked = reshape(queries, (count, width))
    if metric == "dot":
        scores = matrix_product(asked, transpose(rows, (1, 0)))
    else:
        (asked, is_asked), (rows, is_filled) = _units(asked), _units(rows)
        # To divide by 0 gives NaN for the empty ones, and keeps the scores sparse if there are none.
        scores = clip(matrix_product(asked, transpose(rows, (1, 0))), -1.0, 1.0)
        scores = scores / is_asked / transpose(is_filled, (1, 0))
    return reshape(cast(scores, dtype), (*queries.shape[:-1], length))


def _units(x: Expr) -> tuple[Expr, Expr]:
    """Its rows with a length of 1, and for each 1.0, or 0.0 if it has only zeros."""

    def scaled(x: Expr, size: Reduction) -> tuple[Expr, Expr]:
        found = reduced(size, [x], None, 1, keepdims=True)
        return x / where(equal(found, 0), 1.0, found), cast(not_equal(found, 0), F64)

    return scaled(scaled(cast(x, F64), AbsMax())[0], Norm2())  # the first step keeps the norm in range
