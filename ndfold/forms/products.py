"""The matrix product. With a vector, it takes windows and stacks in place, as other reductions do."""

from __future__ import annotations

from ndfold.forms.views import reduced_along
from ndfold.ir.dtypes import BOOL, is_exact
from ndfold.ir.node import Expr, cast, common_dtype
from ndfold.ir.operations import indexed, squeeze
from ndfold.reductions.apply import reduced
from ndfold.reductions.products import BlockProduct, MatMul


def matrix_product(x: Expr, y: Expr) -> Expr:
    """``x @ y``, by NumPy's rules for shapes."""
    if not x.shape or not y.shape or x.shape[-1] != y.shape[-min(len(y.shape), 2)]:
        raise ValueError(f"matmul needs arrays whose inner lengths agree, not {x.shape} and {y.shape}.")
    dtype, whole = common_dtype(x, y), slice(None)
    is_row, is_column = len(x.shape) == 1, len(y.shape) == 1
    a = cast(indexed(x, (..., None, whole, None) if is_row else (..., whole, None)), dtype)
    b = cast(indexed(y, (..., None, whole, None if is_column else whole)), dtype)
    plain = is_exact(dtype) or x.sparse or y.sparse or min(a.shape[-3], *b.shape[-2:]) < 2
    reduce = reduced_along if 1 in (a.shape[-3], b.shape[-1]) and not (x.sparse or y.sparse) else reduced
    product = reduce(MatMul() if plain else BlockProduct(), [a, b], None, -2, keepdims=True)
    rank = len(product.shape)
    dropped = range(rank - 3 if is_row else rank - 2, rank if is_column else rank - 1)
    return squeeze(cast(product, dtype) if dtype == BOOL else product, dropped)
