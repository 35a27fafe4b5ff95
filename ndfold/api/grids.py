"""Arrays that follow from rows, columns and coordinates."""

from __future__ import annotations

import operator
from typing import Literal

from numpy.typing import DTypeLike

from ndfold.api.creation import arange, zeros
from ndfold.api.elementwise import where
from ndfold.api.views import broadcast_arrays, expand_dims
from ndfold.array import Array, ArrayLike, as_lazy
from ndfold.ir.indexing import checked_shape


def _diagonals(rows: int, columns: int) -> Array:
    """Which diagonal each element is on, counting up from the main one."""
    return arange(columns) - arange(rows)[:, None]


def eye(
    n_rows: int,
    n_cols: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
) -> Array:
    """Ones on diagonal `k` and zeros elsewhere, float64 by default. It takes no memory.

    Examples
    --------
    >>> nf.eye(2, 3, k=1, dtype=int).compute().tolist()
    [[0, 1, 0], [0, 0, 1]]
    """
    shape = checked_shape((n_rows, n_rows if n_cols is None else n_cols))
    return (_diagonals(*shape) == operator.index(k)).astype(
        "float64" if dtype is None else dtype, device=device
    )


def _triangle(x: Array, k: int, lower: bool) -> Array:
    if not x.ndim:
        raise ValueError("A triangle needs a matrix or a stack of them, not an array of rank 0.")
    diagonals, k = _diagonals(*(x.shape * 2)[-2:]), operator.index(k)
    return where(diagonals <= k if lower else diagonals >= k, x, zeros((), x.dtype))


def tril(x: ArrayLike, /, k: int = 0) -> Array:
    """Each matrix of `x` with zeros above diagonal `k`.

    Examples
    --------
    >>> nf.tril([[1, 2], [3, 4]]).compute().tolist()
    [[1, 0], [3, 4]]
    """
    return _triangle(as_lazy(x), k, lower=True)


def triu(x: ArrayLike, /, k: int = 0) -> Array:
    """Each matrix of `x` with zeros below diagonal `k`.

    Examples
    --------
    >>> nf.triu([[1, 2], [3, 4]]).compute().tolist()
    [[1, 2], [0, 4]]
    """
    return _triangle(as_lazy(x), k, lower=False)


def meshgrid(*arrays: ArrayLike, indexing: Literal["xy", "ij"] = "xy", sparse: bool = False) -> list[Array]:
    """Coordinate arrays from vectors. With "xy", the first two axes are exchanged.

    With `sparse`, each keeps length 1 along the axes of the others.

    Examples
    --------
    >>> x, y = nf.meshgrid([1, 2, 3], [10, 20])
    >>> (x + y).compute().tolist()
    [[11, 12, 13], [21, 22, 23]]
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing must be 'xy' or 'ij', not {indexing!r}.")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    vectors = [
        expand_dims(as_lazy(x).flatten(), [other for other in axes if other != axis])
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return vectors if sparse else broadcast_arrays(*vectors)
