"""Looking values up in a vector, where either may be larger than memory.

Each block of the values meets each block of the vector. Where both have many blocks, they are sorted as one.
For a few values, only the stretches of a raw file that hold them are read.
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
from ndfold.ir.operations import indexed, positions, with_grid
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import concat, looked_up_in_place, materialized, reshape
from ndfold.plan.domain import LARGE_BLOCK
from ndfold.reductions.apply import reduced
from ndfold.reductions.extremes import Max
from ndfold.reductions.order import masked_key
from ndfold.reductions.sums import Sum
from ndfold.reductions.tables import CountBefore, IsMember
from ndfold.storage.pieces import tile_shape

# In one block, where the vector takes several. Each of those gives as many counts, which wait to be added.
MOST_SOUGHT = 2**19
PAIRS_PER_SORTED = 2**22  # to sort one element costs as much as so many pairs in blocks that meet
# A file is searched in stretches if it has so many elements for each value that is sought, within a limit.
ELEMENTS_PER_SOUGHT, MOST_IN_STRETCHES = 2**16, 2**14
SAMPLE_COST, LONGEST_STRETCH = 2**10, 2**18  # in elements. The first is for reading one by itself


def count_before(table: Expr, x: Expr, is_right: bool) -> Expr:
    """How many of a sorted vector's values are less than each element or, if `is_right`, no greater."""
    length, size = table.shape[0], math.prod(x.shape)
    is_few = size <= min(length // ELEMENTS_PER_SOUGHT, MOST_IN_STRETCHES)
    if is_few and length > LARGE_BLOCK and is_raw_file(table) and "c" not in (table.dtype.kind, x.dtype.kind):
        return _count_in_stretches(table, x, is_right)
    if not _repays_a_sort(length, size):
        if length > LARGE_BLOCK and size > MOST_SOUGHT:
            x = with_grid(x, tile_shape(x.shape, None, range(len(x.shape)), MOST_SOUGHT))
        return CountBefore(is_right).applied(table, x)
    # The sort is stable, so whichever is joined first comes first among equals.
    order = argsort(_joined(table, x) if is_right else _joined(x, table), 0)
    is_tables = order < scalar(length, I64) if is_right else order >= scalar(size, I64)
    counts = unsorted(Prefixes(order.shape, 0).reduced(Sum(), [is_tables], None), length + 1, order)
    return reshape(sliced(counts, 0, length, None) if is_right else sliced(counts, 0, 0, size), x.shape)


def is_raw_file(x: Expr) -> bool:
    """Whether the array is a raw file, or a view of one."""
    while x.op is Op.VIEW:
        x = x.args[0]
    return x.op is Op.SOURCE and x.attr.is_raw


def _count_in_stretches(table: Expr, x: Expr, is_right: bool) -> Expr:
    """The last value of each stretch says which one to look in. What they leave over is searched anyway."""
    length, search = table.shape[0], CountBefore(is_right)
    stretch = min(math.isqrt(length * SAMPLE_COST // math.prod(x.shape)), LONGEST_STRETCH)
    count, x = (length - 1) // stretch, materialized(x)
    rows = reshape(sliced(table, 0, 0, count * stretch), (count, stretch))
    passed = materialized(search.applied(sliced(table, 0, stretch - 1, (count - 1) * stretch, stretch), x))
    own = looked_up_in_place(rows, passed)
    dtype = np.promote_types(table.dtype, x.dtype)
    theirs, sought = (masked_key(cast(each, dtype), None) for each in (own, indexed(x, (..., None))))
    within = reduced(Sum(), [theirs <= sought if is_right else theirs < sought], None, -1, keepdims=False)
    return passed * scalar(stretch, I64) + within + search.applied(sliced(table, 0, count * stretch, None), x)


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
