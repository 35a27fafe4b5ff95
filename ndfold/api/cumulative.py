"""Running sums and products, by dask.array, in the precision that our reductions keep."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ndfold.api.delegating import array_of, chunk_bytes, chunked, flattened, taken_back
from ndfold.api.elementwise import isnan, where
from ndfold.array import Array, ArrayLike, method
from ndfold.interop.dask_import import dask_array
from ndfold.ir import dtypes
from ndfold.ir.indexing import checked_axis

_IDENTITIES = {"cumsum": 0, "cumprod": 1}


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """Running sums along `axis`, which only a vector may leave out.

    Floats are added in float64, and integers that do not fit raise `OverflowError`.
    `include_initial` puts a 0 first.

    Examples
    --------
    >>> nf.cumulative_sum([1, 2, 3], include_initial=True).compute()
    array([0, 1, 3, 6])
    """
    return _running("cumsum", _with_one_axis(x, axis), axis, dtype, include_initial)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Array:
    """Running products. See `cumulative_sum`.

    Examples
    --------
    >>> nf.cumulative_prod([2, 3, 4]).compute()
    array([ 2,  6, 24])
    """
    return _running("cumprod", _with_one_axis(x, axis), axis, dtype, include_initial)


@method
def cumsum(
    x: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, *, skipna: bool = False
) -> Array:
    """Running sums along `axis` or, without one, of the flattened array. `skipna` counts NaN as 0.

    Examples
    --------
    >>> nf.cumsum([[1, 2], [3, 4]]).compute()
    array([ 1,  3,  6, 10])
    """
    return _running("cumsum", array_of(x), axis, dtype, skipna=skipna)


@method
def cumprod(
    x: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, *, skipna: bool = False
) -> Array:
    """Running products along `axis` or, without one, of the flattened array. `skipna` counts NaN as 1.

    Examples
    --------
    >>> nf.cumprod([2.0, np.nan, 3.0], skipna=True).compute()
    array([2., 2., 6.])
    """
    return _running("cumprod", array_of(x), axis, dtype, skipna=skipna)


def _with_one_axis(x: ArrayLike, axis: int | None) -> Array:
    array = array_of(x)
    if axis is None and array.ndim > 1:
        raise ValueError(f"An array of shape {array.shape} needs an axis to accumulate along.")
    return array


def _running(
    name: str,
    x: Array,
    axis: int | None,
    dtype: DTypeLike | None,
    initial: bool = False,
    skipna: bool = False,
) -> Array:
    x = x if x.ndim else x[None]
    along = 0 if axis is None else checked_axis(axis, x.ndim)
    wanted = dtypes.summed(x.dtype) if dtype is None else dtypes.supported(dtype, name)
    wide = {"f": dtypes.F64, "c": dtypes.C128}.get(dtypes.kind(wanted), wanted)
    if skipna and not dtypes.is_exact(x.dtype):
        x = where(isnan(x), _IDENTITIES[name], x)
    da, given = dask_array(), (flattened if axis is None else chunked)(x.astype(wanted).astype(wide))
    result = getattr(da, name)(given, axis=along, dtype=wide) if x.size else given
    if x.size and wide.kind in "iu":
        beside = given if name == "cumsum" else da.cumprod(given.astype(dtypes.F64), axis=along)
        result = da.map_blocks(_unwrapped, result, beside, name, meta=result)
    if initial:
        shape, chunks = ((*each[:along], 1, *each[along + 1 :]) for each in (given.shape, given.chunks))
        first = da.full(shape, np.array(_IDENTITIES[name], wide), dtype=wide, chunks=chunks)
        result = da.concatenate([first, result], along)
    return taken_back(name, result, [x], 2 * chunk_bytes(given)).astype(wanted)


def _unwrapped(result: NDArray[Any], beside: NDArray[Any], name: str) -> NDArray[Any]:
    """Running integers, if none has wrapped. `beside` has the terms of sums, or products as floats."""
    if name == "cumprod":
        wrapped = ~(np.abs(beside - result) < 2.0 ** (8 * result.itemsize - 2))
    elif result.dtype.kind == "u":
        wrapped = result < beside
    elif _is_modest(result) and _is_modest(beside):
        return result  # no step was large enough to wrap, which is quicker to see
    else:  # a sum has wrapped if its sign is that of neither the sum before it nor its term
        wrapped = ((result - beside) ^ result) & (beside ^ result) < 0
    if wrapped.any():
        raise OverflowError(f"The {name} does not fit in {result.dtype}. Give a wider dtype, or a float.")
    return result


def _is_modest(values: NDArray[Any]) -> bool:
    limit = np.iinfo(values.dtype).max // 2
    return bool(-limit < values.min(initial=0) and values.max(initial=0) < limit)
