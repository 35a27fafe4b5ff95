"""NumPy's reductions and cumulative functions, where their names or meanings differ from ndfold's."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ndfold.api import (
    creation,
    cumulative,
    namespace,
    reductions,
    views,
)
from ndfold.array import Array, ArrayLike, Axis, as_lazy
from ndfold.ir.dtypes import F64, floating, is_exact
from ndfold.ir.indexing import checked_axes, volume
from ndfold.numpy_dispatch.calling import Function, checked
from ndfold.numpy_dispatch.ufuncs import reduce


def _folding(ufunc: np.ufunc, **preset: Any) -> Function:
    """NumPy's functions reduce every axis by default, where a ufunc's `reduce` takes the first."""
    return partial(reduce, ufunc, axis=None, **preset)


def _nanarg(find: Function, x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    found = find(x, axis, keepdims=keepdims, skipna=True)
    return checked(found, found >= 0, ValueError, "A slice is all NaN, so it has no position.")


def _ptp(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Any:
    return reductions.max(x, axis, keepdims=keepdims) - reductions.min(x, axis, keepdims=keepdims)


def _average(
    x: ArrayLike, axis: Axis = None, weights: ArrayLike = None, returned: bool = False, keepdims: bool = False
) -> Any:
    values = as_lazy(x)
    axes = checked_axes(axis, values.ndim)
    if weights is None:
        mean = values.mean(axes, keepdims=keepdims)
        return (mean, creation.full_like(mean, volume(values.shape, axes))) if returned else mean
    scales = as_lazy(weights)
    if scales.shape != values.shape:
        if axis is None or scales.shape != tuple(values.shape[k] for k in axes):
            raise ValueError(
                f"average: weights of shape {scales.shape} fit neither {values.shape} nor axis {axis}."
            )
        scales = views.moveaxis(
            views.expand_dims(scales, range(len(axes), values.ndim)), range(len(axes)), axes
        )
    dtype = floating(namespace.result_type(values, scales, F64 if is_exact(values.dtype) else values))
    total = scales.astype(dtype).sum(axes, keepdims=keepdims)
    mean = scales.astype(dtype).conj().vecdot(values, axes, keepdims=keepdims) / total
    mean = checked(mean, total != 0, ZeroDivisionError, "average: the weights of a slice sum to zero.")
    return (mean, views.broadcast_to(total, mean.shape)) if returned else mean


STATISTICS: dict[Function, Function] = {
    **dict.fromkeys([np.max, np.amax], _folding(np.maximum)),
    **dict.fromkeys([np.min, np.amin], _folding(np.minimum)),
    np.sum: _folding(np.add),
    np.prod: _folding(np.multiply),
    np.nansum: _folding(np.add, skipna=True),
    np.nanprod: _folding(np.multiply, skipna=True),
    np.nanmax: _folding(np.fmax),
    np.nanmin: _folding(np.fmin),
    np.nanargmax: partial(_nanarg, reductions.argmax),
    np.nanargmin: partial(_nanarg, reductions.argmin),
    np.nanmean: partial(reductions.mean, skipna=True),
    np.nanvar: partial(reductions.var, skipna=True),
    np.nanstd: partial(reductions.std, skipna=True),
    np.ptp: _ptp,
    np.average: _average,
    np.cumsum: cumulative.cumsum,
    np.cumprod: cumulative.cumprod,
    np.nancumsum: partial(cumulative.cumsum, skipna=True),
    np.nancumprod: partial(cumulative.cumprod, skipna=True),
    np.cumulative_sum: cumulative.cumulative_sum,
    np.cumulative_prod: cumulative.cumulative_prod,
}
