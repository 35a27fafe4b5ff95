"""NumPy's averages and quantiles with weights."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndfold.api import creation, namespace, sorting, views
from ndfold.api.elementwise import where
from ndfold.api.indexing import take_along_axis
from ndfold.array import Array, ArrayLike, Axis, as_lazy, expression
from ndfold.array.order import checked_fractions
from ndfold.forms.sorting import with_values
from ndfold.ir.dtypes import F64, floating, is_exact
from ndfold.ir.indexing import checked_axes, volume
from ndfold.ir.rearranging import materialized
from ndfold.numpy_dispatch.calling import checked


def _aligned(weights: ArrayLike, x: Array, axis: Axis, name: str) -> Array:
    """Weights for all of `x` or for its reduced axes, so that they broadcast against it."""
    given, axes = as_lazy(weights), checked_axes(axis, x.ndim)
    if given.shape == x.shape:
        return given
    if axis is None or given.shape != tuple(x.shape[k] for k in axes):
        raise ValueError(f"{name}: weights of shape {given.shape} fit neither {x.shape} nor axis {axis}.")
    return views.moveaxis(views.expand_dims(given, range(len(axes), x.ndim)), range(len(axes)), axes)


def average(
    x: ArrayLike, axis: Axis = None, weights: ArrayLike = None, returned: bool = False, keepdims: bool = False
) -> Any:
    values = as_lazy(x)
    axes = checked_axes(axis, values.ndim)
    if weights is None:
        mean = values.mean(axes, keepdims=keepdims)
        return (mean, creation.full_like(mean, volume(values.shape, axes))) if returned else mean
    scales = _aligned(weights, values, axis, "average")
    dtype = floating(namespace.result_type(values, scales, F64 if is_exact(values.dtype) else values))
    total = scales.astype(dtype).sum(axes, keepdims=keepdims)
    mean = scales.astype(dtype).conj().vecdot(values, axes, keepdims=keepdims) / total
    mean = checked(mean, total != 0, ZeroDivisionError, "average: the weights of a slice sum to zero.")
    return (mean, views.broadcast_to(total, mean.shape)) if returned else mean


def weighted_quantile(
    x: Array, q: Any, axis: Axis, weights: ArrayLike, keepdims: bool, skipna: bool
) -> Array:
    """The least value that, with all smaller ones, has a share `q` of the weight."""
    fractions, axes = checked_fractions(q, x.dtype, "quantile"), checked_axes(axis, x.ndim)
    kept, length = [n for k, n in enumerate(x.shape) if k not in axes], volume(x.shape, axes)
    if not length:
        raise ValueError("quantile: a slice with no elements has no weights.")
    values, scales = (
        views.moveaxis(each, axes, range(-len(axes), 0)).reshape(*kept, length)
        for each in (x, views.broadcast_to(_aligned(weights, x, axis, "quantile"), x.shape))
    )
    both = with_values(expression(values), expression(scales), len(kept))
    values, scales = _kept(Array(both[0])), Array(both[1])
    scales = checked(scales, ~(scales < 0), ValueError, "quantile: weights must not be negative.")
    is_nan: Any = np.isnan(values)
    running = _running_totals(_kept(where(is_nan, 0, scales) if skipna else scales))
    total, has_no_value = running[..., -1:], is_nan[..., :1] if skipna else is_nan[..., -1:]
    is_valid = ((total > 0) & (total < math.inf)) | (has_no_value & skipna)
    total = checked(total, is_valid, ValueError, "quantile: the weights of a slice are all 0, or not finite.")
    # NumPy rounds the shares as the fractions were rounded, so that 2 of 5 reaches float32's 0.4.
    shares = where(running > 0, running / total, -1).astype(floating(fractions.dtype))
    if kept:
        places = (shares[..., None, :] < fractions.reshape(-1, 1)).sum(-1)
    else:
        places = sorting.searchsorted(shares, fractions.ravel())
    found = take_along_axis(values, where(has_no_value, length - 1, places))
    shape = [1 if k in axes else n for k, n in enumerate(x.shape)] if keepdims else kept
    return views.moveaxis(found, -1, 0).reshape((*fractions.shape, *shape))


def _running_totals(weights: Array) -> Array:
    """However they round, they never fall, and never rise where there is no weight."""
    return _kept(where(weights == 0, 0, weights.cumsum(-1, dtype=F64)).cumulative(-1).max())


def _kept(x: Array) -> Array:
    return Array(materialized(expression(x)))
