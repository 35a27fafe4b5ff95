"""NumPy's functions that change their first argument, as assignments; and `resize`, which they use."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndfold.api import elementwise, files, rearranging
from ndfold.array import Array, ArrayLike, as_lazy
from ndfold.array.views import broadcast_to
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import checked_axis, checked_shape
from ndfold.numpy_dispatch.calling import PYTHON_NUMBERS


def resize(a: ArrayLike, new_shape: Any, /) -> Array:
    """The elements of `a`, repeated until they fill a shape."""
    flat, shape = as_lazy(a).ravel(), checked_shape(new_shape)
    if flat.size <= 1:
        return broadcast_to(flat[0] if flat.size else as_lazy(np.zeros((), flat.dtype)), shape).copy()
    size = math.prod(shape)
    return rearranging.tile(flat, -(-size // flat.size))[:size].reshape(shape)


def fill_diagonal(a: Array, val: ArrayLike, /, wrap: bool = False) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal needs a matrix, or more axes of one length, not shape {a.shape}.")
    period = a.shape[1] + 1  # a wrapped diagonal skips one row, and starts again
    rows = np.arange(len(a) if wrap else min(a.shape))
    rows = rows[rows % period < a.shape[1]]
    if np.size(val):
        a[(rows, *[rows % period] * (a.ndim - 1))] = resize(val, len(rows)) if np.ndim(val) else val


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: ArrayLike = True) -> None:
    """A NumPy array as `dst` is filled now."""
    if type(src) in PYTHON_NUMBERS:  # whether it fits is left to NumPy
        np.copyto(number := np.empty((), dst.dtype), src, casting)
        src = number
    values: Any = as_lazy(src).astype(dst.dtype, casting=casting)
    if where is not True:
        values = elementwise.where(as_lazy(where).astype(BOOL, casting="safe"), values, dst)
    if isinstance(dst, Array):
        dst[...] = values
    else:
        files.store(values, dst)


def putmask(a: Any, mask: ArrayLike, values: ArrayLike, /) -> None:
    flags = as_lazy(mask).astype(BOOL)
    if flags.size != a.size:
        raise ValueError(f"putmask: the mask has shape {flags.shape}, and the array {a.shape}.")
    if isinstance(values, Array | np.ndarray):
        copyto(a, resize(values, a.shape), "safe", flags.reshape(a.shape) & bool(values.size))
    else:
        putmask(a, flags, np.asarray(values, a.dtype))


def put_along_axis(arr: Array, indices: ArrayLike, values: ArrayLike, /, axis: int | None) -> None:
    target, index = arr.ravel() if axis is None else arr, as_lazy(indices)
    axis = checked_axis(axis or 0, target.ndim)
    if index.dtype.kind not in "iu" or index.ndim != target.ndim:
        raise IndexError(f"put_along_axis needs integer indices with {target.ndim} axes.")
    grid = np.ix_(*(np.arange(1 if k == axis else n) for k, n in enumerate(target.shape)))
    target[(*grid[:axis], index, *grid[axis + 1 :])] = values
