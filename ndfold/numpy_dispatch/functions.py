"""NumPy's functions on lazy arrays, with NumPy's meanings. Any other is left to dask.array."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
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
    sorting,
    views,
    windows,
)
from ndfold.api.creation import asarray
from ndfold.array import Array, ArrayLike, Axis, as_lazy, expression
from ndfold.array.deleting import deleted
from ndfold.array.protocols import NUMPY_FUNCTIONS
from ndfold.array.subscripts import pin_random_values
from ndfold.array.views import sliced
from ndfold.interop.intake import numpy_array
from ndfold.ir.dtypes import BOOL, F64, floating, is_exact
from ndfold.ir.indexing import checked_axes, checked_axis, checked_shape, volume
from ndfold.numpy_dispatch import bits, covariance, updates
from ndfold.numpy_dispatch.binning import BINNING
from ndfold.numpy_dispatch.compositions import COMPOSED, checked
from ndfold.numpy_dispatch.long_tail import DELEGATED, as_numpy_calls
from ndfold.numpy_dispatch.signals import SIGNALS
from ndfold.numpy_dispatch.ufuncs import into, reduce

Function = Callable[..., Any]


def _folding(ufunc: np.ufunc, **preset: Any) -> Function:
    """NumPy's functions reduce every axis by default, where a ufunc's `reduce` takes the first."""
    return partial(reduce, ufunc, axis=None, **preset)


def _nanarg(find: Function, x: ArrayLike, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
    found = find(x, axis, keepdims=keepdims, skipna=True)
    return into(checked(found, found >= 0, ValueError, "A slice is all NaN, so it has no position."), out)


def _ptp(x: ArrayLike, axis: Axis = None, out: Any = None, keepdims: bool = False) -> Any:
    return into(reductions.max(x, axis, keepdims=keepdims) - reductions.min(x, axis, keepdims=keepdims), out)


def _average(
    x: ArrayLike, axis: Axis = None, weights: ArrayLike = None, returned: bool = False, keepdims: bool = False
) -> Any:
    values = as_lazy(x)
    axes = checked_axes(axis, values.ndim)
    if weights is None:
        mean = values.mean(axes, keepdims=keepdims)
        return (mean, creation.full_like(mean, volume(values.shape, axes))) if returned else mean
    scales = as_lazy(weights)
    if scales.shape != values.shape:
        if axis is None or scales.shape != tuple(values.shape[k] for k in axes):
            raise ValueError(
                f"average: weights of shape {scales.shape} fit neither {values.shape} nor axis {axis}."
            )
        scales = views.moveaxis(
            views.expand_dims(scales, range(len(axes), values.ndim)), range(len(axes)), axes
        )
    dtype = floating(namespace.result_type(values, scales, F64 if is_exact(values.dtype) else values))
    total = scales.astype(dtype).sum(axes, keepdims=keepdims)
    mean = scales.astype(dtype).conj().vecdot(values, axes, keepdims=keepdims) / total
    mean = checked(mean, total != 0, ZeroDivisionError, "average: the weights of a slice sum to zero.")
    return (mean, views.broadcast_to(total, mean.shape)) if returned else mean


def _quantiles(whole: int, skipna: bool) -> Function:
    def function(
        x: ArrayLike,
        q: ArrayLike,
        axis: Axis = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Array:
        # A Python number stays one, so that it leaves the dtype to `x`.
        fractions = q if type(q) in (int, float) else numpy_array(q, "q")
        return sorting.quantile(x, fractions / whole, axis, method=method, keepdims=keepdims, skipna=skipna)

    return function


def _median(
    x: ArrayLike, axis: Axis = None, overwrite_input: bool = False, keepdims: bool = False, *, skipna: bool
) -> Array:
    return sorting.median(x, axis, keepdims=keepdims, skipna=skipna)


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


def _delete(x: ArrayLike, obj: Any, axis: int | None = None) -> Array:
    values = as_lazy(x).ravel() if axis is None else as_lazy(x)
    pin_random_values(values, obj)
    return Array(deleted(expression(values), obj, checked_axis(axis or 0, values.ndim)))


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


def _clip(
    x: ArrayLike, a_min: Any = None, a_max: Any = None, out: Any = None, min: Any = None, max: Any = None
) -> Any:
    return into(elementwise.clip(x, min if a_min is None else a_min, max if a_max is None else a_max), out)


def _nan_to_num(x: ArrayLike, nan: float = 0, posinf: Any = None, neginf: Any = None) -> Array:
    values = as_lazy(x).copy()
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


def _joining(join: Function) -> Function:
    def function(
        arrays: Iterable[ArrayLike],
        axis: int | None = 0,
        out: Any = None,
        *,
        dtype: Any = None,
        casting: Any = "same_kind",
    ) -> Any:
        if dtype is not None:
            arrays = [elementwise.astype(x, dtype, casting=casting) for x in arrays]
        return into(join(arrays, axis), out)

    return function


def _of_rank(x: ArrayLike, rank: int) -> Any:
    """`x` with axes of length 1 added where `numpy.atleast_2d` and its like add them."""
    given = as_lazy(x)
    if rank == 3 and given.ndim in (1, 2):
        given = given[..., None]
    return given[(*[None] * (rank - given.ndim), ...)]


def _at_least(rank: int) -> Function:
    def function(*arrays: ArrayLike) -> Any:
        raised = tuple(_of_rank(x, rank) for x in arrays)
        return raised if len(raised) != 1 else raised[0]

    return function


def _hstack(arrays: Sequence[ArrayLike]) -> Array:
    return rearranging.concat([_of_rank(x, 1) for x in arrays], int(np.ndim(arrays[0]) > 1))


def _split(x: ArrayLike, indices_or_sections: Any, axis: int = 0, *, evenly: bool) -> list[Array]:
    given, sections = as_lazy(x), numpy_array(indices_or_sections, "split").tolist()
    [axis] = checked_axes(axis, given.ndim)
    if not isinstance(sections, list):
        length, extra = divmod(given.shape[axis], max(sections, 1))
        if sections < 1 or (evenly and extra):
            raise ValueError(f"split: {given.shape[axis]} positions do not make {sections} equal parts.")
        sections = [n * length + min(n, extra) for n in range(1, sections)]
    return [sliced(given, axis, slice(*ends)) for ends in zip([0, *sections], [*sections, None], strict=True)]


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
    **SIGNALS,
    np.cross: lambda a, b, /, axis=-1: linalg.cross(a, b, axis=axis),
    np.kron: _kron,
    np.resize: updates.resize,
    np.fill_diagonal: updates.fill_diagonal,
    np.put_along_axis: updates.put_along_axis,
    np.sum: _folding(np.add),
    np.prod: _folding(np.multiply),
    np.nansum: _folding(np.add, skipna=True),
    np.nanprod: _folding(np.multiply, skipna=True),
    **dict.fromkeys([np.max, np.amax], _folding(np.maximum)),
    **dict.fromkeys([np.min, np.amin], _folding(np.minimum)),
    np.nanmax: _folding(np.fmax),
    np.nanmin: _folding(np.fmin),
    np.nanargmax: partial(_nanarg, reductions.argmax),
    np.nanargmin: partial(_nanarg, reductions.argmin),
    np.nanmean: partial(reductions.mean, skipna=True),
    np.nanvar: partial(reductions.var, skipna=True),
    np.nanstd: partial(reductions.std, skipna=True),
    np.nanmedian: partial(_median, skipna=True),
    np.median: partial(_median, skipna=False),
    np.quantile: _quantiles(1, False),
    np.percentile: _quantiles(100, False),
    np.nanquantile: _quantiles(1, True),
    np.nanpercentile: _quantiles(100, True),
    np.ptp: _ptp,
    np.average: _average,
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
    np.angle: lambda x: elementwise.arctan2(x.imag, x.real),
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.size: _size,
    np.trace: Array.trace,
    np.stack: _joining(rearranging.stack),
    np.hstack: _hstack,
    np.vstack: lambda arrays: rearranging.concat([_of_rank(x, 2) for x in arrays]),
    np.column_stack: lambda arrays: _hstack([_of_rank(x, 2).T if np.ndim(x) < 2 else x for x in arrays]),
    np.append: lambda x, values, axis=None: rearranging.concat([x, values], axis),
    np.split: partial(_split, evenly=True),
    np.array_split: partial(_split, evenly=False),
    np.hsplit: lambda x, sections, /: _split(x, sections, int(np.ndim(x) > 1), evenly=True),
    np.vsplit: lambda x, sections, /: _split(x, sections, 0, evenly=True),
    np.dstack: lambda arrays: rearranging.concat([_of_rank(x, 3) for x in arrays], 2),
    np.rot90: _rot90,
    np.select: _select,
    np.delete: _delete,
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
            (creation, "zeros_like ones_like full_like"),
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
    **DELEGATED,
    **{theirs: as_numpy_calls(theirs, ours) for theirs, ours in _BY_NAME.items()},
    # NumPy states no signature for these, or one that takes any number of arguments.
    np.where: _where,
    np.concatenate: _joining(rearranging.concat),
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
    np.atleast_1d: _at_least(1),
    np.atleast_2d: _at_least(2),
    np.atleast_3d: _at_least(3),
    np.bincount: reductions.bincount,
    np.gradient: gradient.gradient,
    np.unravel_index: _unravel_index,
}
NUMPY_FUNCTIONS.update(_FUNCTIONS)
