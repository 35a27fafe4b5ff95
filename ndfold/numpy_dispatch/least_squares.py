"""`numpy.linalg.lstsq` in one read, by a tall-and-skinny QR, and `numpy.polyfit` on top of it.

dask.array's own has no `rcond`, and gives no solution where the columns depend on one another.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from dask.delayed import delayed
from numpy.typing import NDArray

from ndfold.api import linalg, rearranging
from ndfold.array import Array, ArrayLike, as_lazy
from ndfold.array.delegating import chunk_bytes, chunked_whole, from_delegate
from ndfold.interop.dask_import import dask_array
from ndfold.ir.dtypes import F64, I32, floating, real
from ndfold.numpy_dispatch.compositions import vander

FAN_IN = 8


def lstsq(a: ArrayLike, b: ArrayLike, /, rcond: float | None = None) -> tuple[Array, ...]:
    matrix, wanted = rearranging.array_list((a, b), "lstsq")
    if matrix.ndim != 2 or wanted.ndim not in (1, 2) or len(matrix) != len(wanted):
        raise np.linalg.LinAlgError(
            f"lstsq needs a matrix, and a vector or a matrix with as many rows, not shapes {matrix.shape} "
            f"and {wanted.shape}."
        )
    (m, n), dtype = matrix.shape, np.promote_types(floating(matrix.dtype), floating(wanted.dtype))
    both = rearranging.concat([matrix, wanted if wanted.ndim == 2 else wanted[:, None]], 1)
    given = chunked_whole("lstsq", both.astype(wide := np.promote_types(dtype, F64)), [1])
    parts = [delayed(_shortened)(n, each) for each in given.to_delayed().ravel()]
    while len(parts) > 1:
        parts = [delayed(_shortened)(n, *parts[i : i + FAN_IN]) for i in range(0, len(parts), FAN_IN)]
    found = delayed(_solved)(parts[0], m, n, np.finfo(F64).eps * max(m, n) if rcond is None else rcond)
    sides = both.shape[1] - n
    forms = [((n, sides), wide), ((sides if m > n else 0,), F64), ((), I32), ((min(m, n),), F64)]
    made = (dask_array().from_delayed(found[k], *form) for k, form in enumerate(forms))
    # They keep their keys, so that those computed together come from one factorization.
    solution, residuals, rank, sizes = (
        from_delegate("lstsq", each, [both], 2 * chunk_bytes(given), reread=False) for each in made
    )
    solution = solution[:, 0] if wanted.ndim == 1 else solution
    return solution.astype(dtype), residuals.astype(real(dtype)), rank, sizes.astype(real(dtype))


def polyfit(
    x: ArrayLike,
    y: ArrayLike,
    deg: int,
    /,
    rcond: float | None = None,
    full: bool = False,
    w: ArrayLike = None,
    cov: bool | str = False,
) -> Any:
    """As in NumPy, the powers of `x` are scaled to length 1 before `rcond` judges their rank."""
    points, values, weights = as_lazy(x) + 0.0, as_lazy(y), as_lazy(1.0 if w is None else w)
    count, terms = points.size, int(deg) + 1
    if deg < 0:
        raise ValueError(f"polyfit: deg must be at least 0, not {deg}.")
    lengths = {points.shape, values.shape[:1], points.shape if w is None else weights.shape}
    if not count or lengths != {(count,)} or values.ndim > 2:
        raise TypeError(
            "polyfit needs x and w to be vectors of one length above 0, and y to be a vector or a matrix "
            f"with as many rows. x has shape {points.shape}, and y has {values.shape}."
        )
    rcond = count * np.finfo(points.dtype).eps if rcond is None else rcond
    powers, columns = vander(points, terms) * weights[..., None], (..., *[None] * (values.ndim - 1))
    scales = powers.norm2(0)
    scaled = powers / scales
    solution, residuals, rank, sizes = lstsq(scaled, values * weights[columns], rcond)
    coefficients = solution / scales[columns]
    if full:
        return coefficients, residuals, rank, sizes, rcond
    if not cov:
        return coefficients
    unscaled = (linalg.inv(scaled.T @ scaled) / scales / scales[:, None])[columns]
    if cov == "unscaled":
        return coefficients, unscaled
    if count <= terms:
        raise ValueError(f"polyfit: a covariance of {terms} coefficients needs more than {count} points.")
    return coefficients, unscaled * (residuals / (count - terms))


def _shortened(n: int, *parts: NDArray[Any]) -> NDArray[Any]:
    """At most n + 1 rows with the same solution and residuals. The first `n` columns are the matrix."""
    both = np.concatenate(parts) if len(parts) > 1 else parts[0]
    q, r = np.linalg.qr(both[:, :n])
    projected = q.T.conj() @ both[:, n:]
    return np.block([[r, projected], [np.zeros(n), np.linalg.norm(both[:, n:] - q @ projected, axis=0)]])


def _solved(both: NDArray[Any], m: int, n: int, rcond: float) -> tuple[NDArray[Any], ...]:
    solution, _, rank, sizes = np.linalg.lstsq(both[:, :n], both[:, n:], rcond)
    residuals = np.linalg.norm(both[:, n:] - both[:, :n] @ solution, axis=0) ** 2
    return solution, residuals[: None if m > n else 0], np.array(rank, I32), sizes[:m]
