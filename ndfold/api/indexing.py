"""Selecting elements by position."""

from __future__ import annotations

import math

import numpy as np

from ndfold.api.creation import asarray
from ndfold.api.from_methods import function_of
from ndfold.array import Array, ArrayLike, as_lazy, expression
from ndfold.array.reshaping import LONGEST_LIST
from ndfold.array.subscripts import memory_limit
from ndfold.forms.lookups import repays_a_lookup, taken_along
from ndfold.ir import node
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import checked_axis
from ndfold.ir.node import cast, scalar
from ndfold.ir.operations import indexed
from ndfold.ir.rearranging import reshape
from ndfold.plan.resident import is_on_device
from ndfold.reductions import order
from ndfold.reductions.apply import reduced
from ndfold.settings import Settings
from ndfold.sparse.recognizing import looks_sparse

take = function_of(Array.take, as_lazy)
nonzero = function_of(Array.nonzero, asarray)  # it reads the data at once, so it needs no copy


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int | None = -1) -> Array:
    """The values at `indices` along `axis`, as `numpy.take_along_axis` gives them.

    It stays lazy, except that lazy indices into a sparse array are computed now.

    Examples
    --------
    >>> nf.take_along_axis([[10, 20], [30, 40]], [[1], [0]]).compute()
    array([[20],
           [30]])
    """
    data, index = expression(x), expression(indices, "indices")
    if axis is None:
        data, axis = reshape(data, (math.prod(data.shape),)), 0
    rank, axis = len(data.shape), checked_axis(axis, len(data.shape))
    if index.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, not {index.dtype}.")
    others = zip(index.shape, data.shape, strict=False)
    if len(index.shape) != rank or any(1 != n != m != 1 for k, (n, m) in enumerate(others) if k != axis):
        raise ValueError(
            f"indices has shape {index.shape}, which does not suit {data.shape} along axis {axis}."
        )
    if not data.shape[axis] and 0 not in index.shape:
        raise IndexError(f"take_along_axis: axis {axis} is empty.")
    count = math.prod(
        m if k == axis else max(n, m) for k, (n, m) in enumerate(zip(data.shape, index.shape, strict=True))
    )
    if count <= LONGEST_LIST and looks_sparse(data) and not Settings.current().prevent_unpack:
        return _of_sparse(Array(data), Array(index), axis)
    index = node.where(index < 0, cast(index, I64) + scalar(data.shape[axis], I64), cast(index, I64))
    if count and repays_a_lookup(data, index, axis) and not (data.sparse or is_on_device([data])):
        return Array(taken_along(data, index, axis, memory_limit()))
    whole = [slice(None)] * axis
    given = [indexed(data, (*whole, slice(None), None)), indexed(index, (*whole, None))]
    return Array(reduced(order.TakeAlongAxis(), given, None, axis, keepdims=False))


def _of_sparse(data: Array, index: Array, axis: int) -> Array:
    """Only the stored values are searched, which needs the indices now."""
    grids = np.indices([1 if k == axis else n for k, n in enumerate(data.shape)], sparse=True)
    return data[(*grids[:axis], index, *grids[axis + 1 :])].todense()
