"""xarray's functions that need all of a dimension at once. New chunks cost an array of ours nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray
from numpy.typing import NDArray

from ndfold.array import Array
from ndfold.array.delegating import chunk_bytes, chunk_shape, chunked_whole, from_delegate
from ndfold.xarray_dispatch.variables import is_lazy

Function = Callable[..., Any]

BAND_ELEMENTS = 2**16  # of the slices that are fitted at once, so that their copies stay in the cache


def applied(original: Function, func: Function, *args: Any, **options: Any) -> Any:
    """`apply_ufunc`, which refuses a core dimension that is in several chunks."""
    is_decided = "allow_rechunk" in (options.get("dask_gufunc_kwargs") or {})
    if options.get("dask") == "parallelized" and not is_decided:
        args = tuple(map(_whole_along, args, options["signature"].input_core_dims))
    return original(func, *args, **options)


def _whole_along(x: Any, dims: Sequence[str]) -> Any:
    if not (isinstance(x, xarray.Variable) and is_lazy(x)):
        return x
    axes = [axis for axis, dim in enumerate(x.dims) if dim in dims]
    if all(len(x.data.chunks[axis]) == 1 for axis in axes):
        return x
    chunks = chunk_shape("apply_ufunc", x.data, axes, 8 / x.dtype.itemsize)
    return x.copy(deep=False, data=x.data.rechunk(chunks))


def fitted(original: Function, lhs: Any, rhs: Any, rcond: float | None = None, skipna: bool = False) -> Any:
    """The coefficients and residuals of `polyfit`. On a dask array, xarray solves for one slice at a time."""
    if not (isinstance(rhs, Array) and skipna and rhs.size and rhs.dtype.kind != "c"):
        return original(lhs, rhs, rcond=rcond, skipna=skipna)
    given = chunked_whole("polyfit", rhs, [0], 16 / rhs.dtype.itemsize)
    chunks = ((lhs.shape[1] + 1,), *given.chunks[1:])
    solve = partial(_solved, original, lhs, rcond)
    found = given.map_blocks(solve, chunks=chunks, meta=np.empty((0,) * rhs.ndim))
    both = from_delegate("polyfit", found, [rhs], 4 * chunk_bytes(given))
    return both[:-1], both[-1]


def _solved(least_squares: Function, lhs: Any, rcond: float | None, rhs: NDArray[Any]) -> NDArray[Any]:
    """The coefficients, and then the residuals. Only gaps and a deficient rank are left to xarray.

    Each slice is solved by itself. One product for all would round by how many there are, which follows
    the memory limit.
    """
    columns, found = rhs.reshape(len(rhs), -1), np.full((lhs.shape[1] + 1, rhs[0].size), np.nan)
    gaps = np.isnan(columns)
    has_gaps = gaps.any(axis=0)
    if len(lhs) >= lhs.shape[1] == np.linalg.matrix_rank(lhs, rtol=rcond):
        (q, r), count = np.linalg.qr(lhs), max(BAND_ELEMENTS // len(lhs), 1)
        for start in range(0, columns.shape[1], count):
            band = slice(start, start + count)
            found[:-1, band], found[-1, band] = _projected(q, r, columns[:, band])
        if len(lhs) == lhs.shape[1]:
            found[-1] = np.nan  # as in xarray, an exact fit has no residuals
    else:
        for k in np.flatnonzero(~has_gaps):
            one = slice(k, k + 1)
            found[:-1, one], found[-1, one] = least_squares(lhs, columns[:, one], rcond, skipna=True)
    if (is_left := has_gaps & ~gaps.all(axis=0)).any():
        found[:-1, is_left], found[-1, is_left] = least_squares(lhs, columns[:, is_left], rcond, skipna=True)
    return found.reshape(-1, *rhs.shape[1:])


def _projected(q: NDArray[Any], r: NDArray[Any], columns: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The coefficients and residuals, from the QR factors. A stack of vectors takes a product for each."""
    vectors = np.array(columns.T, np.float64, order="C")[..., None]
    projected = np.ascontiguousarray(q.T) @ vectors
    vectors -= np.asfortranarray(q) @ projected
    return np.linalg.solve(r, projected)[..., 0].T, np.vecdot(vectors[..., 0], vectors[..., 0])
