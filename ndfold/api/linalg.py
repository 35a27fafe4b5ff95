"""Linear algebra, as in `numpy.linalg`.

Norms and products work on arrays of any size. `qr`, `svd` and `svdvals` of one tall matrix use
dask.array's tall-and-skinny QR. The other functions call LAPACK on each matrix of a stack, so each matrix
must fit in memory. They avoid dask.array's own `solve` and `inv`, which do not pivot between blocks.

>>> nf.linalg.solve([[2.0, 0.0], [0.0, 4.0]], [2.0, 2.0]).compute()
array([1. , 0.5])
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from ndfold.api import rearranging, reductions, views
from ndfold.api.elementwise import isfinite, where
from ndfold.api.products import matmul as matmul, tensordot as tensordot
from ndfold.api.views import matrix_transpose as matrix_transpose
from ndfold.array import Array, ArrayLike, Axis, array_of
from ndfold.array.delegating import chunk_bytes, chunked_whole, from_delegate
from ndfold.interop.dask_import import DaskArray, dask_array
from ndfold.ir import dtypes
from ndfold.ir.indexing import checked_axes

__all__ = [
    *("norm", "vector_norm", "matrix_norm", "cholesky", "det", "slogdet", "eigh", "eigvalsh", "inv", "pinv"),
    *("solve", "qr", "svd", "svdvals", "matrix_rank", "matrix_power", "diagonal", "trace", "outer"),
    *("matmul", "matrix_transpose", "vecdot", "cross", "tensordot"),
]

Order = float | Literal["fro", "nuc"] | None


class QR(NamedTuple):
    Q: Array
    R: Array


class SVD(NamedTuple):
    U: Array
    S: Array
    Vh: Array


class Eigh(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class Slogdet(NamedTuple):
    sign: Array
    logabsdet: Array


def _floats(x: ArrayLike) -> Array:
    array = array_of(x)
    return array.astype(dtypes.floating(array.dtype))


def norm(x: ArrayLike, /, ord: Order = None, axis: Axis = None, keepdims: bool = False) -> Array:
    """A vector norm along one axis, or a matrix norm along two. By default, `norm2` of all the elements."""
    array = _floats(x)
    axes = checked_axes(axis, array.ndim)
    if (ord is None and axis is None) or len(axes) == 1:
        return vector_norm(array, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"norm takes one axis or two, not {len(axes)}. Give axis=, or use vector_norm.")
    others = [k for k in range(array.ndim) if k not in axes]
    found = matrix_norm(array.transpose([*others, *axes]), ord="fro" if ord is None else ord)
    return found[tuple(None if k in axes else slice(None) for k in range(array.ndim))] if keepdims else found


def vector_norm(x: ArrayLike, /, *, axis: Axis = None, keepdims: bool = False, ord: Order = 2) -> Array:
    """The vector norm, (Σ |x|^ord)^(1/ord), with no overflow on the way. ``ord=0`` counts the nonzeros."""
    array = _floats(x)
    real, axes = dtypes.real(array.dtype), checked_axes(axis, array.ndim)
    if ord is None or isinstance(ord, str):
        raise ValueError(f"ord must be a number for a vector norm, not {ord!r}.")
    fused = {0: "count_nonzero", 1: "norm1", 2: "norm2", math.inf: "absmax", -math.inf: "absmin"}.get(ord)
    if ord > 0 and not math.prod(array.shape[k] for k in axes):
        fused = "norm1"  # which is 0, as every norm of nothing is
    if fused is not None:
        return array_of(reductions.REDUCTIONS[fused](array, axes, keepdims=keepdims)).astype(real)
    sizes = abs(array).astype(dtypes.F64)
    peak = (reductions.max if ord > 0 else reductions.min)(sizes, axes, keepdims=True)
    scale = where(isfinite(peak) & (peak > 0), peak, 1.0)
    found = scale * reductions.sum((sizes / scale) ** float(ord), axes, keepdims=True) ** (1 / float(ord))
    kept = tuple(0 if k in axes and not keepdims else slice(None) for k in range(array.ndim))
    return array_of(found)[kept].astype(real)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Order = "fro") -> Array:
    """The norm of each matrix in the last two axes. The orders 2, -2 and "nuc" need singular values."""
    array = _matrices("matrix_norm", x)
    if ord in ("fro", "f"):
        found: Array = reductions.norm2(array, (-2, -1))
    elif ord == "nuc":
        found = reductions.sum(svdvals(array), -1)
    elif isinstance(ord, str) or ord is None or abs(ord) not in (1, 2, math.inf):
        raise ValueError(f"ord must be 'fro', 'nuc', ±1, ±2 or ±inf for a matrix norm, not {ord!r}.")
    else:
        sizes = svdvals(array) if abs(ord) == 2 else reductions.norm1(array, -2 if abs(ord) == 1 else -1)
        found = vector_norm(sizes, axis=-1, ord=math.copysign(math.inf, ord))
    return found[..., None, None] if keepdims else found


def _matrices(name: str, x: ArrayLike, square: bool = False) -> Array:
    array = _floats(x)
    if array.ndim < 2 or (square and array.shape[-1] != array.shape[-2]):
        wanted = "square matrices" if square else "matrices"
        raise np.linalg.LinAlgError(f"{name} needs {wanted}, not shape {array.shape}.")
    return array


def _per_matrix(name: str, signature: str, *arrays: Array, **options: Any) -> Any:
    """Apply NumPy's function to each matrix. In `signature`, k is the shorter of the sides m and n."""
    function: Callable[..., Any] = partial(getattr(np.linalg, name), **options)
    if not all(array.size for array in arrays):
        empty = function(*(np.broadcast_to(np.eye(*a.shape[-2:], dtype=a.dtype), a.shape) for a in arrays))
        return tuple(map(array_of, empty)) if isinstance(empty, tuple) else array_of(empty)
    example = function(*(np.eye(2, dtype=array.dtype) for array in arrays))  # this also checks the options
    metas = tuple(map(np.asarray, example)) if isinstance(example, tuple) else np.asarray(example)
    m, n = arrays[0].shape[-2:]
    growth = max(m, n) / min(m, n) if options.get("full_matrices") or options.get("mode") == "complete" else 1
    given = [chunked_whole(name, array, [array.ndim - 2, array.ndim - 1], growth) for array in arrays]
    sizes = {"k": min(m, n), "M": m, "N": n}
    made = dask_array().apply_gufunc(
        function, signature, *given, meta=metas, output_sizes=sizes, allow_rechunk=True
    )
    return _from_delegates(name, made, arrays, 2 * chunk_bytes(*given))


def _from_delegates(name: str, made: Any, inputs: tuple[Array, ...], working_bytes: int) -> Any:
    if not isinstance(made, tuple):
        return from_delegate(name, made, inputs, working_bytes)
    # Factors keep their keys, so that those computed together come from one factorization.
    return tuple(from_delegate(name, each, inputs, working_bytes, reread=False) for each in made)


def _row_chunks(name: str, x: Array) -> DaskArray | None:
    """A real matrix in several chunks of whole rows, or None if it is not tall enough for that to help."""
    if x.ndim != 2 or not x.size or x.dtype.kind == "c" or x.shape[0] < 2 * x.shape[1]:
        return None
    rows = chunked_whole(name, x, [1])
    return rows if rows.numblocks[0] > 1 and rows.chunksize[0] >= 2 * x.shape[1] else None


def qr(x: ArrayLike, /, mode: Literal["reduced", "complete"] = "reduced") -> QR:
    """An orthonormal Q and an upper triangular R whose product is `x`."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"mode must be 'reduced' or 'complete', not {mode!r}.")
    array = _matrices("qr", x)
    if mode == "reduced" and (rows := _row_chunks("qr", array)) is not None:
        return QR(*_from_delegates("qr", dask_array().linalg.tsqr(rows), (array,), 2 * chunk_bytes(rows)))
    signature = "(m,n)->(m,k),(k,n)" if mode == "reduced" else "(m,n)->(m,M),(m,n)"
    return QR(*_per_matrix("qr", signature, array, mode=mode))


def svd(x: ArrayLike, /, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """The singular value decomposition: U, S and Vh. For a tall matrix, pass ``full_matrices=False``."""
    array = _matrices("svd", x)
    if not compute_uv:
        return svdvals(array)
    if not full_matrices and (rows := _row_chunks("svd", array)) is not None:
        made = dask_array().linalg.tsqr(rows, compute_svd=True)
        return SVD(*_from_delegates("svd", made, (array,), 2 * chunk_bytes(rows)))
    signature = "(m,n)->(m,M),(k),(N,n)" if full_matrices else "(m,n)->(m,k),(k),(k,n)"
    return SVD(*_per_matrix("svd", signature, array, full_matrices=full_matrices))


def svdvals(x: ArrayLike, /) -> Array:
    """The singular values, largest first."""
    array = _matrices("svdvals", x)
    rows = _row_chunks("svdvals", array.mT if array.shape[-2] < array.shape[-1] else array)
    if rows is not None:
        values = dask_array().linalg.tsqr(rows, compute_svd=True)[1]
        return from_delegate("svdvals", values, [array], 2 * chunk_bytes(rows))
    found: Array = _per_matrix("svdvals", "(m,n)->(k)", array)
    return found


def matrix_rank(x: ArrayLike, /, tol: ArrayLike = None, *, rtol: ArrayLike = None) -> Array:
    """How many singular values are above `tol`, or above `rtol` times the largest."""
    array = _matrices("matrix_rank", x)
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, not both.")
    values = svdvals(array)
    if tol is None:
        share = max(array.shape[-2:]) * np.finfo(values.dtype).eps if rtol is None else rtol
        tol = vector_norm(values, axis=-1, ord=math.inf) * share
    rank: Array = reductions.count_nonzero(values > array_of(tol)[..., None], -1)
    return rank


def _square(name: str, made: str, x: ArrayLike, **options: Any) -> Any:
    return _per_matrix(name, f"(m,n)->{made}", _matrices(name, x, square=True), **options)


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Any:
    """The triangular factor of a positive definite matrix."""
    return _square("cholesky", "(m,n)", x, upper=upper)


def det(x: ArrayLike, /) -> Any:
    """The determinant."""
    return _square("det", "()", x)


def slogdet(x: ArrayLike, /) -> Slogdet:
    """The determinant's sign, and the logarithm of its magnitude."""
    return Slogdet(*_square("slogdet", "(),()", x))


def eigh(x: ArrayLike, /, UPLO: Literal["L", "U"] = "L") -> Eigh:
    """The eigenvalues in ascending order and the eigenvectors of a Hermitian matrix."""
    return Eigh(*_square("eigh", "(m),(m,n)", x, UPLO=UPLO))


def eigvalsh(x: ArrayLike, /, UPLO: Literal["L", "U"] = "L") -> Any:
    """The eigenvalues of a Hermitian matrix, in ascending order."""
    return _square("eigvalsh", "(m)", x, UPLO=UPLO)


def inv(x: ArrayLike, /) -> Any:
    """The inverse. A singular matrix raises `numpy.linalg.LinAlgError` when it is computed."""
    return _square("inv", "(m,n)", x)


def pinv(x: ArrayLike, /, rcond: float | None = None, *, rtol: float | None = None) -> Any:
    """The pseudo-inverse. Singular values under `rtol` times the largest count as 0."""
    options = {name: float(value) for name, value in (("rcond", rcond), ("rtol", rtol)) if value is not None}
    return _per_matrix("pinv", "(m,n)->(n,m)", _matrices("pinv", x), **options)


def matrix_power(x: ArrayLike, n: int, /) -> Any:
    """`x` multiplied by itself `n` times. A negative `n` inverts it first."""
    array = _matrices("matrix_power", x, square=True)
    given = array_of(x)
    exact = dtypes.is_exact(given.dtype) and n >= 0
    return _per_matrix("matrix_power", "(m,n)->(m,n)", given if exact else array, n=n)


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Any:
    """The solution `y` of ``x1 @ y == x2``, where `x2` is a vector or a stack of matrices."""
    matrices, wanted = _matrices("solve", x1, square=True), _floats(x2)
    columns = wanted[:, None] if wanted.ndim == 1 else wanted
    if columns.ndim < 2 or columns.shape[-2] != matrices.shape[-1]:
        raise ValueError(f"solve: shapes {matrices.shape} and {wanted.shape} do not have the same rows.")
    found = _per_matrix("solve", "(m,n),(m,r)->(m,r)", matrices, columns)
    return found[..., 0] if wanted.ndim == 1 else found


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Array:
    """A diagonal of each matrix in the last two axes."""
    return rearranging.diagonal(x, offset, -2, -1)


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: Any = None) -> Array:
    """The sum of a diagonal of each matrix in the last two axes."""
    return array_of(x).trace(offset, -2, -1, dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Any:
    """The product of each value of one vector with each of another."""
    a, b = rearranging.array_list((x1, x2), "outer")
    if (a.ndim, b.ndim) != (1, 1):
        raise ValueError(f"outer needs two vectors, not shapes {a.shape} and {b.shape}.")
    return a[:, None] * b


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Any:
    """The dot product, Σ conj(x1) · x2, along `axis`. The other axes are broadcast."""
    a, b = views.moveaxis(x1, axis, -1), views.moveaxis(x2, axis, -1)
    if a.shape[-1:] != b.shape[-1:]:
        raise ValueError(f"vecdot: vectors of shapes {a.shape[-1:]} and {b.shape[-1:]} differ in length.")
    return reductions.vecdot(a, b)


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Array:
    """The cross product of vectors of length 3 along an axis."""
    a, b = (views.moveaxis(x, axis, -1) for x in rearranging.array_list((x1, x2), "cross"))
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ValueError(f"cross needs vectors of length 3, not {a.shape[-1]} and {b.shape[-1]}.")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return rearranging.stack(parts, axis)
