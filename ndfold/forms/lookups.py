"""Taking few values, or values along a long axis, by an index that is not known yet.

The data is read by flat positions, so that an index meets only the part of it that the index names.
"""

from __future__ import annotations

import math

import numpy as np

from ndfold.forms.runs import sliced
from ndfold.forms.searching import is_raw_file
from ndfold.forms.sorting import put_back, sorted_positions
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import slowest_first, volume
from ndfold.ir.node import Expr, require, scalar
from ndfold.ir.operations import positions, transpose
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import exchanged, looked_up, looked_up_in_place, reshape
from ndfold.plan.domain import LARGE_BLOCK
from ndfold.plan.layout import Layouts

# An axis takes several blocks if it is longer than these: where it lies fastest, and where it does not.
LONG_AXIS, LONG_SLOW_AXIS = 2**19, 2**14
FEW_INDICES = 2**8  # along the axis. It costs little to try so many on each block of the data
# Values of a raw file are read one by one if they lie so many bytes apart. Along the fastest axis that adds
# a tenth to other work on the same rows, with which a whole read would be shared.
SPACING, SLOW_SPACING = 2**17, 2**13
# The reach is the bytes that one block of scattered indices has to read. Beyond this, sorts cost less.
WIDEST_REACH = 2**30
KEPT_SHARE = 4  # a raw file is kept in memory if it takes this part of the limit


def repays_a_lookup(data: Expr, index: Expr, axis: int) -> bool:
    """Whether it would take longer to read all the data, or to try every index on every block of an axis."""
    order, size = _axis_order(data), math.prod(data.shape)
    is_fastest = volume(data.shape, order[order.index(axis) + 1 :]) == 1
    count = math.prod(np.broadcast_shapes(index.shape, sliced(data, axis, 0, 1).shape))
    is_few = count * (SPACING if is_fastest else SLOW_SPACING) <= size * data.dtype.itemsize
    if is_few and size > LARGE_BLOCK and is_raw_file(_flat(data)):
        return True
    return (
        data.shape[axis] > (LONG_AXIS if is_fastest else LONG_SLOW_AXIS) and index.shape[axis] > FEW_INDICES
    )


def taken_along(data: Expr, index: Expr, axis: int, memory_limit: int) -> Expr:
    """The values at an int64 `index`, which fails if it is negative."""
    is_within = (index >= 0) & (index < scalar(data.shape[axis], I64))
    index = require(is_within, index, IndexError, "take_along_axis: an index is out of bounds.")
    order, size = _axis_order(data), math.prod(data.shape)
    rows, step = transpose(data, order), volume(data.shape, order[order.index(axis) + 1 :])
    starts = sliced(transpose(positions(rows.shape), np.argsort(order).tolist()), axis, 0, 1)
    table, flat = _flat(data), starts + index * scalar(step, I64)
    is_long = math.prod(flat.shape) > LARGE_BLOCK
    reach = data.shape[axis] * step if _axis_order(flat) == order else size
    is_in_memory = table.op is Op.SOURCE and table.attr.in_memory
    fits = size * data.dtype.itemsize <= memory_limit // KEPT_SHARE
    if is_in_memory or not is_long or reach * data.dtype.itemsize <= WIDEST_REACH:
        is_kept = is_long and (not is_raw_file(data) or (fits and reach > LARGE_BLOCK))
        return (looked_up if is_kept else looked_up_in_place)(table, flat)
    if fits:
        found = looked_up(table, flat)
    else:
        ascending, places = sorted_positions(reshape(flat, (math.prod(flat.shape),)), size)
        values = looked_up_in_place(table, ascending, ascends=True)
        found = reshape(put_back(values, places), flat.shape)
    # The two ways then have one layout, so the memory limit changes no bit of a sum of the result.
    return exchanged(found, range(len(flat.shape)))


def _flat(x: Expr) -> Expr:
    """Its elements as they lie."""
    return reshape(transpose(x, _axis_order(x)), (math.prod(x.shape),))


def _axis_order(x: Expr) -> list[int]:
    """Its axes, slowest first."""
    return slowest_first(Layouts().of(x).strides)
