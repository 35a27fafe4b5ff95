"""Running sums and products, by dask.array, in the precision that our reductions keep."""

from __future__ import annotations

from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ndfold.array.delegating import chunk_bytes, chunked, flattened, from_delegate
from ndfold.array.elementwise import Elementwise
from ndfold.array.views import Views
from ndfold.interop.dask_import import dask_array
from ndfold.ir import dtypes
from ndfold.ir.indexing import checked_axis
from ndfold.ir.node import where
from ndfold.ir.operations import operate
from ndfold.ir.ops import Op

ArrayT = TypeVar("ArrayT", bound="Cumulative")
_IDENTITIES = {"cumsum": 0, "cumprod": 1}


class Cumulative(Views, Elementwise):
    __slots__ = ()

    def cumsum(
        self, axis: int | None = None, dtype: DTypeLike | None = None, *, skipna: bool = False
    ) -> Self:
        """Running sums along `axis` or, without one, of the flattened array. `skipna` counts NaN as 0.

        Examples
        --------
        >>> nf.cumsum([[1, 2], [3, 4]]).compute()
        array([ 1,  3,  6, 10])
        """
        return accumulated("cumsum", self, axis, dtype, skipna=skipna)

    def cumprod(
        self, axis: int | None = None, dtype: DTypeLike | None = None, *, skipna: bool = False
    ) -> Self:
        """Running products along `axis` or, without one, of the flattened array. `skipna` counts NaN as 1.

        Examples
        --------
        >>> nf.cumprod([2.0, np.nan, 3.0], skipna=True).compute()
        array([2., 2., 6.])
        """
        return accumulated("cumprod", self, axis, dtype, skipna=skipna)


def accumulated(
    name: str,
    x: ArrayT,
    axis: int | None,
    dtype: DTypeLike | None,
    initial: bool = False,
    skipna: bool = False,
) -> ArrayT:
    x = x if x.ndim else x[None]
    along = 0 if axis is None else checked_axis(axis, x.ndim)
    wanted = dtypes.summed(x.dtype) if dtype is None else dtypes.supported(dtype, name)
    wide = {"f": dtypes.F64, "c": dtypes.C128}.get(dtypes.kind(wanted), wanted)
    if skipna and not dtypes.is_exact(x.dtype):
        x = type(x)(where(operate(Op.ISNAN, x._expr), _IDENTITIES[name], x._expr, Op.SCALAR))
    da, given = dask_array(), (flattened if axis is None else chunked)(x.astype(wanted).astype(wide))
    result = getattr(da, name)(given, axis=along, dtype=wide) if x.size else given
    if x.size and wide.kind in "iu":
        reference = given if name == "cumsum" else da.cumprod(given.astype(dtypes.F64), axis=along)
        result = da.map_blocks(_checked_for_overflow, result, reference, name, meta=result)
    if initial:
        shape, chunks = ((*each[:along], 1, *each[along + 1 :]) for each in (given.shape, given.chunks))
        first = da.full(shape, np.array(_IDENTITIES[name], wide), dtype=wide, chunks=chunks)
        result = da.concatenate([first, result], along)
    return from_delegate(name, result, [x], 2 * chunk_bytes(given)).astype(wanted)


def _checked_for_overflow(result: NDArray[Any], reference: NDArray[Any], name: str) -> NDArray[Any]:
    """`result`, unless an integer has wrapped. `reference` is a sum's terms, or the products as floats."""
    if name == "cumprod":
        wrapped = ~(np.abs(reference - result) < 2.0 ** (8 * result.itemsize - 2))
    elif result.dtype.kind == "u":
        wrapped = result < reference
    elif _is_within_half_range(result) and _is_within_half_range(reference):
        return result  # no step was large enough to wrap, which is quicker to see
    else:  # a sum has wrapped if its sign is that of neither the sum before it nor its term
        wrapped = ((result - reference) ^ result) & (reference ^ result) < 0
    if wrapped.any():
        raise OverflowError(f"The {name} does not fit in {result.dtype}. Give a wider dtype, or a float.")
    return result


def _is_within_half_range(values: NDArray[Any]) -> bool:
    limit = np.iinfo(values.dtype).max // 2
    return bool(-limit < values.min(initial=0) and values.max(initial=0) < limit)
