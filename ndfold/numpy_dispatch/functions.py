"""NumPy's functions on lazy arrays, with NumPy's meanings. Any other is left to dask.array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ndfold.api import (
    creation,
    elementwise,
    gradient,
    grids,
    indexing,
    linalg,
    namespace,
    products,
    rearranging,
    reductions,
    views,
    windows,
)
from ndfold.api.creation import asarray
from ndfold.array import Array, ArrayLike, Axis, as_lazy
from ndfold.array.protocols import NUMPY_FUNCTIONS
from ndfold.array.views import sliced
from ndfold.ir.dtypes import BOOL, is_exact
from ndfold.ir.indexing import checked_axes, checked_axis, checked_shape, volume
from ndfold.numpy_dispatch import bits, covariance, padding, updates
from ndfold.numpy_dispatch.binning import BINNING
from ndfold.numpy_dispatch.calling import Function, as_numpy_calls, checked
from ndfold.numpy_dispatch.compositions import COMPOSED
from ndfold.numpy_dispatch.delegated import DELEGATED
from ndfold.numpy_dispatch.joining import JOINING, JOINING_AS_GIVEN
from ndfold.numpy_dispatch.ordering import ORDERING
from ndfold.numpy_dispatch.signals import SIGNALS
from ndfold.numpy_dispatch.statistics import STATISTICS


def _select(conditions: Sequence[ArrayLike], choices: Sequence[ArrayLike], /, default: ArrayLike = 0) -> Any:
    if not 0 < len(conditions) == len(choices):
        raise ValueError(f"select has {len(conditions)} conditions for {len(choices)} choices.")
    types = (x if np.isscalar(x) else asarray(x) for x in (*choices, default))
    dtype = namespace.result_type(*types, np.bool_)
    chosen = asarray(default, dtype=dtype, copy=True)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        chosen = elementwise.where(condition, choice, chosen)
    return chosen


def _rot90(x: Array, k: int = 1, axes: Sequence[int] = (0, 1)) -> Array:
    first, second = checked_axes(tuple(axes), x.ndim)
    for _ in range(k % 4):
        x = views.flip(x, second).swapaxes(first, second)
    return x[...]


def _compress(condition: ArrayLike, x: ArrayLike, /, axis: int | None = None) -> Array:
    mask, values = as_lazy(condition).astype(BOOL), as_lazy(x)
    values, axis = (values.ravel(), 0) if axis is None else (values, checked_axis(axis, values.ndim))
    if mask.ndim != 1:
        raise ValueError(f"compress: condition must be a vector, and it has shape {mask.shape}.")
    length = values.shape[axis]
    if len(mask) > length and mask[length:].any():
        raise IndexError(f"compress: condition is true beyond the {length} positions of axis {axis}.")
    return sliced(values, axis, slice(len(mask)))[(*[slice(None)] * axis, mask[:length])]


def _where(condition: ArrayLike, *choices: ArrayLike) -> Any:
    if len(choices) not in (0, 2):
        raise ValueError("where takes a condition alone, or with both x and y.")
    return elementwise.where(condition, *choices) if choices else indexing.nonzero(condition)


def _clip(x: ArrayLike, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None) -> Any:
    return elementwise.clip(x, min if a_min is None else a_min, max if a_max is None else a_max)


def _angle(x: Array, deg: bool = False) -> Any:
    angle = elementwise.arctan2(x.imag, x.real)
    return angle * (180 / math.pi) if deg else angle


def _nan_to_num(
    x: ArrayLike, copy: bool = True, nan: float = 0, posinf: Any = None, neginf: Any = None
) -> Array:
    values = as_lazy(x).copy() if copy else as_lazy(x)
    if not is_exact(values.dtype):
        limits = namespace.finfo(values)
        for part in [values.real, values.imag] if values.dtype.kind == "c" else [values]:
            tests = elementwise.isnan(part), part == np.inf, part == -np.inf
            news = nan, limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
            for test, new in zip(tests, news, strict=True):
                part[test] = new
    return values


def _allclose(a: ArrayLike, b: ArrayLike, *args: Any, **options: Any) -> bool:
    return bool(elementwise.isclose(a, b, *args, **options).all())


def _array_equal(a: ArrayLike, b: ArrayLike, /, equal_nan: bool = False) -> bool:
    x, y = asarray(a), asarray(b)
    return x.shape == y.shape and bool(((x == y) | (x != x) & (y != y) if equal_nan else x == y).all())


def _unravel_index(indices: Array, shape: Any, order: str = "C") -> tuple[Array, ...]:
    lengths = checked_shape(shape)
    if not is_exact(indices.dtype) or order not in ("C", "F"):
        raise TypeError(f"unravel_index takes integers and order 'C' or 'F', not {indices.dtype}, {order!r}.")
    flat, message = indices.astype(np.intp), f"unravel_index: an index is out of bounds for shape {lengths}."
    flat = checked(flat, (flat >= 0) & (flat < math.prod(lengths)), ValueError, message)
    faster = (lengths[k + 1 :] if order == "C" else lengths[:k] for k in range(len(lengths)))
    return tuple(flat // math.prod(each) % n for each, n in zip(faster, lengths, strict=True))


def _size(x: Array, axis: Axis = None) -> int:
    return volume(x.shape, checked_axes(axis, x.ndim))


def _inner(a: ArrayLike, b: ArrayLike) -> Array:
    return products.tensordot(a, b, (-1, -1) if np.ndim(a) and np.ndim(b) else 0)


def _kron(a: ArrayLike, b: ArrayLike, /) -> Array:
    rank = max(np.ndim(a), np.ndim(b))
    x, y = (views.expand_dims(each, range(rank - np.ndim(each))) for each in (a, b))
    product: Array = views.expand_dims(x, range(1, 2 * rank, 2)) * views.expand_dims(y, range(0, 2 * rank, 2))
    return product.reshape([n * m for n, m in zip(x.shape, y.shape, strict=True)])


# These take NumPy's arguments by name, and refuse any that they do not have.
_BY_NAME: dict[Function, Function] = {
    **COMPOSED,
    **BINNING,
    **DELEGATED,
    **JOINING,
    **ORDERING,
    **SIGNALS,
    **STATISTICS,
    np.pad: padding.pad,
    np.cross: lambda a, b, /, axis=-1: linalg.cross(a, b, axis=axis),
    np.kron: _kron,
    np.eye: lambda n, M=None, k=0, dtype=None: grids.eye(n, M, k, dtype),
    np.histogram_bin_edges: lambda x, bins=10, range=None: reductions.histogram(x, bins, range)[1],
    np.resize: updates.resize,
    np.fill_diagonal: updates.fill_diagonal,
    np.put_along_axis: updates.put_along_axis,
    np.cov: covariance.cov,
    np.corrcoef: covariance.corrcoef,
    np.clip: _clip,
    np.around: elementwise.round,
    np.nan_to_num: _nan_to_num,
    np.array_equal: _array_equal,
    np.copy: lambda x: elementwise.copy(x),
    np.isposinf: lambda x: x == np.inf,
    np.isneginf: lambda x: x == -np.inf,
    np.iscomplexobj: lambda x: x.dtype.kind == "c",
    np.isrealobj: lambda x: x.dtype.kind != "c",
    np.angle: _angle,
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: _size,
    np.trace: Array.trace,
    np.rot90: _rot90,
    np.select: _select,
    np.lib.stride_tricks.sliding_window_view: windows.sliding_window_view,
    np.compress: _compress,
    np.extract: lambda condition, x, /: _compress(as_lazy(condition).ravel(), x),
    np.flipud: partial(views.flip, axis=0),
    np.fliplr: partial(views.flip, axis=1),
    np.flatnonzero: lambda x: indexing.nonzero(x.ravel())[0],
    np.argwhere: lambda x: rearranging.stack(indexing.nonzero(x), 1),
    np.outer: lambda a, b, /: products.tensordot(np.ravel(a), np.ravel(b), 0),
    **{
        getattr(np, name): getattr(module, name)
        for module, names in [
            (reductions, "mean var std all any argmax argmin count_nonzero histogram"),
            (elementwise, "round real imag isclose astype"),
            (creation, "zeros ones empty full zeros_like ones_like full_like"),
            (grids, "tril triu"),
            (indexing, "take take_along_axis nonzero"),
            (products, "tensordot"),
            (rearranging, "reshape ravel roll tile repeat diff diagonal"),
            (
                views,
                "transpose matrix_transpose swapaxes moveaxis squeeze expand_dims flip unstack broadcast_to",
            ),
        ]
        for name in names.split()
    },
}

_FUNCTIONS: dict[Function, Function] = {
    **{theirs: as_numpy_calls(theirs, ours) for theirs, ours in _BY_NAME.items()},
    # NumPy states no signature for these, or one that takes any number of arguments.
    **JOINING_AS_GIVEN,
    np.arange: creation.arange,
    np.array: lambda x, dtype=None, copy=True: asarray(x, dtype=dtype, copy=copy),
    np.asarray: lambda x, dtype=None: asarray(x, dtype=dtype),
    np.asanyarray: lambda x, dtype=None: asarray(x, dtype=dtype),
    np.where: _where,
    np.dot: products.dot,
    np.inner: _inner,
    np.vdot: lambda a, b: reductions.vecdot(rearranging.ravel(a), rearranging.reshape(b, np.size(a))),
    np.einsum: products.einsum,
    np.packbits: bits.packbits,
    np.unpackbits: bits.unpackbits,
    np.copyto: updates.copyto,
    np.putmask: updates.putmask,
    np.allclose: _allclose,
    np.empty_like: creation.empty_like,
    np.result_type: namespace.result_type,
    np.can_cast: namespace.can_cast,
    np.meshgrid: lambda *arrays, copy=True, **options: tuple(grids.meshgrid(*arrays, **options)),
    np.broadcast_arrays: lambda *arrays, subok=False: tuple(views.broadcast_arrays(*arrays)),
    np.bincount: reductions.bincount,
    np.gradient: gradient.gradient,
    np.unravel_index: _unravel_index,
}
NUMPY_FUNCTIONS.update(_FUNCTIONS)
