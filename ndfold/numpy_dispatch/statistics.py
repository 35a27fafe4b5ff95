"""NumPy's reductions and cumulative functions, where their names or meanings differ from ndfold's."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from ndfold.api import cumulative, reductions
from ndfold.array import Array, ArrayLike, Axis
from ndfold.numpy_dispatch.calling import Function, checked
from ndfold.numpy_dispatch.ufuncs import reduce
from ndfold.numpy_dispatch.weighting import average


def _folding(ufunc: np.ufunc, **preset: Any) -> Function:
    """NumPy's functions reduce every axis by default, where a ufunc's `reduce` takes the first."""
    return partial(reduce, ufunc, axis=None, **preset)


def _nanarg(find: Function, x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Array:
    found = find(x, axis, keepdims=keepdims, skipna=True)
    return checked(found, found >= 0, ValueError, "A slice is all NaN, so it has no position.")


def _ptp(x: ArrayLike, axis: Axis = None, keepdims: bool = False) -> Any:
    return reductions.max(x, axis, keepdims=keepdims) - reductions.min(x, axis, keepdims=keepdims)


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
    np.average: average,
    np.cumsum: cumulative.cumsum,
    np.cumprod: cumulative.cumprod,
    np.nancumsum: partial(cumulative.cumsum, skipna=True),
    np.nancumprod: partial(cumulative.cumprod, skipna=True),
    np.cumulative_sum: cumulative.cumulative_sum,
    np.cumulative_prod: cumulative.cumulative_prod,
}
