"""Looking values up in a vector, where either may be larger than memory.

Each block of the values meets each block of the vector. Where both have many blocks, they are sorted as one.
"""

from __future__ import annotations

import math

import numpy as np

from ndfold.forms.prefixes import Prefixes
from ndfold.forms.runs import sliced
from ndfold.forms.sorting import argsort, sort, unsorted, with_positions
from ndfold.ir.dtypes import BOOL, I64, is_exact
from ndfold.ir.functions import not_equal
from ndfold.ir.node import Expr, broadcast, cast, const, scalar, where
from ndfold.ir.operations import positions, with_grid
from ndfold.ir.rearranging import concat, materialized, reshape
from ndfold.plan.domain import LARGE_BLOCK
from ndfold.reductions.extremes import Max
from ndfold.reductions.sums import Sum
from ndfold.reductions.tables import CountBefore, IsMember
from ndfold.storage.pieces import tile_shape

# In one block, where the vector takes several. Each of those gives as many counts, which wait to be added.
MOST_SOUGHT = 2**19
PAIRS_PER_SORTED = 2**22  # to sort one element costs as much as so many pairs in blocks that meet


def count_before(table: Expr, x: Expr, is_right: bool) -> Expr:
    """How many of a sorted vector's values are less than each element or, if `is_right`, no greater."""
    length, size = table.shape[0], math.prod(x.shape)
    if not _repays_a_sort(length, size):
        if length > LARGE_BLOCK and size > MOST_SOUGHT:
            x = with_grid(x, tile_shape(x.shape, None, range(len(x.shape)), MOST_SOUGHT))
        return CountBefore(is_right).applied(table, x)
    # The sort is stable, so whichever is joined first comes first among equals.
    order = argsort(_joined(table, x) if is_right else _joined(x, table), 0)
    is_tables = order < scalar(length, I64) if is_right else order >= scalar(size, I64)
    counts = unsorted(Prefixes(order.shape, 0).reduced(Sum(), [is_tables], None), length + 1, order)
    return reshape(sliced(counts, 0, length, None) if is_right else sliced(counts, 0, 0, size), x.shape)


def is_member(table: Expr, x: Expr) -> Expr:
    """Whether each element is among a vector's values, which are in any order."""
    length = table.shape[0]
    would_round = (
        is_exact(table.dtype) and is_exact(x.dtype) and not is_exact(np.result_type(table.dtype, x.dtype))
    )
    if would_round or not _repays_a_sort(length, math.prod(x.shape)):
        return IsMember().applied(materialized(sort(table, 0)), x)
    values, order = with_positions(_joined(table, x), 0)
    differs = not_equal(sliced(values, 0, 1, None), sliced(values, 0, 0, -1))
    is_first = concat([broadcast(const(True, BOOL), (1,)), differs], 0)
    # Among equal values the vector's come first, so the last bit says whether the latest first one is such.
    marks = where(is_first, positions(order.shape) << 1 | cast(order < scalar(length, I64), I64), 0)
    found = unsorted(Prefixes(order.shape, 0).reduced(Max(), [marks], None) & 1, 2, order)
    return reshape(cast(sliced(found, 0, length, None), BOOL), x.shape)


def _repays_a_sort(length: int, size: int) -> bool:
    return length * size > PAIRS_PER_SORTED * (length + size)


def _joined(*parts: Expr) -> Expr:
    dtype = np.result_type(*(x.dtype for x in parts))
    return concat([reshape(cast(x, dtype), (math.prod(x.shape),)) for x in parts], 0)
