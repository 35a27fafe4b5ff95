"""NumPy's functions whose work is left to dask.array: FFTs, factorizations and users' own functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndfold.api import fft, linalg
from ndfold.array import Array, ArrayLike, array_of
from ndfold.array.delegating import chunk_bytes, chunked_whole, from_delegate, snapshotted
from ndfold.interop.dask_import import dask_array
from ndfold.ir.indexing import checked_axis
from ndfold.numpy_dispatch.calling import Function
from ndfold.numpy_dispatch.least_squares import lstsq, polyfit


def _apply_along_axis(
    function: Function, axis: int, x: ArrayLike, /, args: tuple[Any, ...] = (), kwargs: Any = None
) -> Array:
    array, name = array_of(x), "apply_along_axis"
    axis = checked_axis(axis, array.ndim)
    given = chunked_whole(name, array, [axis])
    args, kwargs = snapshotted(args), {key: snapshotted(value) for key, value in (kwargs or {}).items()}

    def each(values: Any) -> Any:
        return function(values, *args, **kwargs)

    # dask.array would try a slice of length 1, and so mistake the shape of a sort.
    with np.errstate(all="ignore"):
        example = np.asarray(each(np.ones(array.shape[axis], array.dtype)))
    result = dask_array().apply_along_axis(each, axis, given, dtype=example.dtype, shape=example.shape)
    return from_delegate(name, result, [array], chunk_bytes(given, result))


DELEGATED: dict[Function, Function] = {
    np.linalg.lstsq: lstsq,
    np.polyfit: polyfit,
    np.apply_along_axis: _apply_along_axis,
    **{getattr(np.fft, name): getattr(fft, name) for name in fft.__all__ if not name.endswith("freq")},
    **{getattr(np.linalg, name): getattr(linalg, name) for name in linalg.__all__},
}
