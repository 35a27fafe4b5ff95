"""Covariances of sparse variables, from their plain products."""

from __future__ import annotations

from collections.abc import Callable

from ndfold.forms.products import matrix_product
from ndfold.ir.dtypes import F64
from ndfold.ir.node import Expr, cast
from ndfold.ir.operations import transpose
from ndfold.reductions.apply import reduced
from ndfold.reductions.sums import Mean

# The mean's share of a variable's squares is at most the share of its values that are stored. Up to this
# one, taking the means out after the product loses no more than six bits.
LARGEST_SHARE = 63 / 64
LARGEST_SQUARE = 2.0**900


def from_products(variables: Expr, ddof: float, any_true: Callable[[Expr], bool]) -> Expr | None:
    """Those of each pair of rows, unless a row's mean outweighs its spread, or its squares might overflow."""
    x, count = cast(variables, F64), variables.shape[1]
    means, squares = (reduced(Mean(), [each], None, 1, keepdims=True) for each in (x, x * x))
    if count <= ddof or any_true(~((means * means <= LARGEST_SHARE * squares) & (squares < LARGEST_SQUARE))):
        return None
    products = matrix_product(x, transpose(x, (1, 0)))
    return (products - means * transpose(means, (1, 0)) * float(count)) / float(count - ddof)
