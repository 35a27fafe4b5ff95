"""`numpy.linalg.lstsq` in one read, by a tall-and-skinny QR.

dask.array's own has no `rcond`, and gives no solution where the columns depend on one another.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from dask.delayed import delayed
from numpy.typing import NDArray

from ndfold.api import rearranging
from ndfold.array import Array, ArrayLike
from ndfold.array.delegating import chunk_bytes, chunked_whole, from_delegate
from ndfold.interop.dask_import import dask_array
from ndfold.ir.dtypes import F64, I32, floating, real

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
