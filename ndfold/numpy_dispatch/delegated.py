"""NumPy's functions whose work is left to dask.array: FFTs, factorizations and users' own functions."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndfold.api import fft, linalg, rearranging
from ndfold.array import Array, ArrayLike, array_of, as_lazy, expression
from ndfold.array.delegating import chunk_bytes, chunked_whole, from_delegate, snapshotted
from ndfold.interop.dask_import import dask_array
from ndfold.ir.dtypes import F64, I32, floating, real
from ndfold.ir.indexing import checked_axis
from ndfold.ir.rearranging import materialized
from ndfold.numpy_dispatch.calling import Function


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


def _lstsq(a: ArrayLike, b: ArrayLike, /, rcond: float | None = None) -> tuple[Array, ...]:
    """The triangular factor of both side by side is a small problem with the same solution.

    dask.array's own `lstsq` gives no solution where the columns depend on one another.
    """
    matrix, wanted = rearranging.array_list((a, b), "lstsq")
    if matrix.ndim != 2 or wanted.ndim not in (1, 2) or len(matrix) != len(wanted):
        raise np.linalg.LinAlgError(
            f"lstsq needs a matrix, and a vector or a matrix with as many rows, not shapes {matrix.shape} "
            f"and {wanted.shape}."
        )
    (m, n), dtype = matrix.shape, np.promote_types(floating(matrix.dtype), floating(wanted.dtype))
    both = np.column_stack([matrix, wanted]).astype(np.promote_types(dtype, F64))
    if both.shape[1] <= min(2 * n, m // 2):  # it is tall, and not mostly `b`
        both = Array(materialized(expression(linalg.qr(as_lazy(both)).R)))
    left, right = both[:, :n], both[:, n:]
    u, sizes, vh = linalg.svd(left, full_matrices=False)
    share = np.finfo(F64).eps * max(m, n) if rcond is None else np.finfo(F64).eps if rcond < 0 else rcond
    counts = sizes > share * sizes[:1]
    solution = vh.T.conj() @ (np.where(counts, 1 / sizes, 0)[:, None] * (u.T.conj() @ right))
    residuals = (abs(right - left @ solution) ** 2).sum(0)[: None if m > n else 0]
    solution = solution[:, 0] if wanted.ndim == 1 else solution
    rank = counts.sum(dtype=I32)
    return solution.astype(dtype), residuals.astype(real(dtype)), rank, sizes.astype(real(dtype))


DELEGATED: dict[Function, Function] = {
    np.linalg.lstsq: _lstsq,
    np.apply_along_axis: _apply_along_axis,
    **{getattr(np.fft, name): getattr(fft, name) for name in fft.__all__ if not name.endswith("freq")},
    **{getattr(np.linalg, name): getattr(linalg, name) for name in linalg.__all__},
}
