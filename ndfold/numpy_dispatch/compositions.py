"""NumPy's functions that are a few of ndfold's put together, so that they fuse with the work around them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.api import creation, elementwise, grids, indexing, namespace, rearranging, views
from ndfold.array import Array, ArrayLike, as_lazy, expression
from ndfold.array.views import sliced
from ndfold.errors import UnsupportedError
from ndfold.interop.intake import numpy_array
from ndfold.ir.dtypes import I64, floating, is_exact
from ndfold.ir.indexing import MAX_SIZE, checked_axis, checked_shape
from ndfold.ir.node import require
from ndfold.ir.operations import source
from ndfold.ir.rearranging import insert
from ndfold.sparse.recognizing import looks_sparse
from ndfold.storage.memory import InMemory

FEW_PLACES = 8  # an insertion at so many is a join of slices
_PYTHON_NUMBERS = (bool, int, float, complex)


def checked(value: Array, condition: Array, error: type[Exception], message: str) -> Array:
    """`value`, which raises `error` when it is computed unless `condition` is true everywhere."""
    return Array(require(expression(condition), expression(value), error, message))


def _sinc(x: ArrayLike) -> Any:
    values = as_lazy(x)
    angle = np.pi * values.astype(floating(values.dtype))
    return elementwise.where(angle == 0, 1, np.sin(angle) / angle)


def _ediff1d(x: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Array:
    flat = as_lazy(x).ravel()
    parts = (as_lazy(part) for part in (to_begin, flat[1:] - flat[:-1], to_end) if part is not None)
    return rearranging.concat([part.astype(flat.dtype, casting="same_kind") for part in parts], None)


def _trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Array:
    heights = as_lazy(y)
    along = checked_axis(axis, heights.ndim)
    steps: Any = dx if np.isscalar(dx) else as_lazy(dx)
    if np.ndim(x) == 1:
        steps = rearranging.diff(x)[(..., *[None] * (heights.ndim - 1 - along))]
    elif x is not None:
        steps = rearranging.diff(x, axis=axis)
    sums = sliced(heights, along, slice(1, None)) + sliced(heights, along, slice(-1))
    areas: Array = steps * sums / 2.0
    return areas.sum(axis)


def _diag(x: ArrayLike, k: int = 0) -> Any:
    values = as_lazy(x)
    if values.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, not shape {values.shape}.")
    if values.ndim == 2:
        return values.diagonal(k)
    columns = rearranging.pad(values, (max(k, 0), max(-k, 0)))
    index = creation.arange(len(columns))
    return elementwise.where(index - index[:, None] == k, columns, creation.zeros((), values.dtype))


def _block(arrays: Any) -> Array:
    def depth(nested: Any) -> int:
        if isinstance(nested, tuple):
            raise TypeError("block takes lists of arrays, not tuples.")
        if not isinstance(nested, list):
            return 0
        if len(depths := set(map(depth, nested))) != 1:
            raise ValueError("block needs lists that are not empty, and are all nested equally deep.")
        return depths.pop() + 1

    def joined(nested: Any, level: int) -> Array:
        if not level:
            return as_lazy(nested).copy()
        parts = [joined(each, level - 1) for each in nested]
        rank = max(level, *(part.ndim for part in parts))
        return rearranging.concat([views.expand_dims(x, range(rank - x.ndim)) for x in parts], -level)

    return joined(arrays, depth(arrays))


def _insert(x: ArrayLike, obj: Any, values: ArrayLike, /, axis: int | None = None) -> Array:
    base = as_lazy(x).ravel() if axis is None else as_lazy(x)
    axis = checked_axis(axis or 0, base.ndim)
    if isinstance(values, _PYTHON_NUMBERS):  # one that the dtype cannot hold is an error
        values = np.array(values, base.dtype)
    length, new = base.shape[axis], as_lazy(values).astype(base.dtype)
    given = np.arange(*obj.indices(length)) if isinstance(obj, slice) else numpy_array(obj, "obj")
    given = np.flatnonzero(given) if given.dtype == bool and given.ndim == 1 else given
    if given.ndim > 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError("insert: obj must be a slice, an integer, or a vector of integers or booleans.")
    places = given.astype(I64).ravel()
    if not ((-length <= places) & (places <= length)).all():
        raise IndexError(f"insert: a position is out of bounds for axis {axis} with size {length}.")
    places, new = places + length * (places < 0), views.expand_dims(new, range(base.ndim - new.ndim))
    if len(places) == 1:  # any number of values may go in at one place
        new = new if given.ndim else views.moveaxis(new, 0, axis)
        places = places.repeat(new.shape[axis])
    if new.shape[axis] == len(places) and (places[1:] < places[:-1]).any():
        new = new.take(np.argsort(places, stable=True), axis)
    new = views.broadcast_to(new, (*base.shape[:axis], len(places), *base.shape[axis + 1 :]))
    cuts, counts = np.unique(places, return_counts=True)
    if len(cuts) > FEW_PLACES and base.size:
        return _interleaved(base.swapaxes(0, axis), new.swapaxes(0, axis), np.sort(places)).swapaxes(0, axis)
    olds, news = np.split(base, cuts, axis), np.split(new, np.cumsum(counts), axis)
    return rearranging.concat([part for pair in zip(olds, news, strict=True) for part in pair], axis)


def _interleaved(old: Array, new: Array, places: NDArray[Any]) -> Array:
    """`old`, with the rows of `new` before those at the ascending `places`."""
    length, numbers = len(old), np.arange(len(new))
    if looks_sparse(expression(old)):
        return rearranging.concat([old, new]).take(np.insert(np.arange(length), places, length + numbers), 0)
    return Array(insert(expression(old), expression(new.todense()), source(InMemory(places + numbers))))


def _rollaxis(x: Array, axis: int, /, start: int = 0) -> Array:
    axis, start = checked_axis(axis, x.ndim), start if start == x.ndim else checked_axis(start, x.ndim)
    return views.moveaxis(x, axis, start - (axis < start))


def _within(index: ArrayLike, length: int, mode: str, owner: str) -> Any:
    """Integers brought into a range, by one of NumPy's three modes."""
    given = as_lazy(index)
    if not is_exact(given.dtype):
        raise TypeError(f"{owner} takes integer indices, not {given.dtype}.")
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
    given = given.astype(I64)
    if mode == "raise":
        message = f"{owner}: an index is not from 0 to {length - 1}."
        return checked(given, (given >= 0) & (given < length), ValueError, message)
    return given % length if mode == "wrap" else given.clip(0, length - 1)


def _choose(x: ArrayLike, choices: Sequence[ArrayLike], /, mode: str = "raise") -> Any:
    listed = [each if type(each) in _PYTHON_NUMBERS else as_lazy(each) for each in choices]
    if not listed:
        raise ValueError("choose needs at least one choice.")
    index = _within(x, len(listed), mode, "choose")
    chosen: Any = creation.zeros((), namespace.result_type(*listed, np.bool_))
    for n, choice in enumerate(listed):
        chosen = elementwise.where(index == n, choice, chosen)
    return chosen


def _ravel_multi_index(
    multi_index: Sequence[ArrayLike], dims: Any, mode: str | Sequence[str] = "raise", order: str = "C"
) -> Any:
    lengths = checked_shape(dims, itemsize=0)
    modes = [mode] * len(lengths) if isinstance(mode, str) else mode
    if not len(multi_index) == len(modes) == len(lengths) > 0 or order not in ("C", "F"):
        raise ValueError(
            f"ravel_multi_index needs order 'C' or 'F', and an index for each axis of {lengths}."
        )
    if not 0 < math.prod(lengths) <= MAX_SIZE and any(map(np.size, multi_index)):
        raise ValueError(f"ravel_multi_index: shape {lengths} must have from 1 to {MAX_SIZE:,} elements.")
    flat = 0
    for index, n, how in list(zip(multi_index, lengths, modes, strict=True))[:: 1 if order == "C" else -1]:
        flat = flat * n + _within(index, n, how, "ravel_multi_index")
    return flat


def _polyval(p: ArrayLike, x: ArrayLike, /) -> Any:
    values = as_lazy(x)
    return reduce(lambda y, term: y * values + term, as_lazy(p), creation.zeros_like(values))


def _piecewise(x: ArrayLike, condlist: Any, funclist: Sequence[Any], /) -> Any:
    if any(map(callable, funclist)):
        raise UnsupportedError("ndfold's own piecewise takes numbers, and not functions.")
    values = as_lazy(x)
    is_one = np.isscalar(condlist) or (values.ndim and not np.ndim(condlist[0]))
    conditions = [condlist] if is_one else list(condlist)
    if len(funclist) - len(conditions) not in (0, 1):
        raise ValueError(f"piecewise has {len(conditions)} conditions for {len(funclist)} values.")
    chosen: Any = creation.full_like(values, funclist[-1] if len(funclist) > len(conditions) else 0)
    for condition, value in zip(conditions, funclist, strict=False):
        chosen = elementwise.where(condition, as_lazy(value).astype(values.dtype), chosen)
    return chosen


def _apply_over_axes(function: Callable[..., Any], x: ArrayLike, /, axes: Any) -> Array:
    values = as_lazy(x).copy()
    for axis in (checked_axis(each, values.ndim) for each in np.ravel(axes).tolist()):
        result = as_lazy(function(values, axis))
        if values.ndim - result.ndim not in (0, 1):
            raise ValueError(f"apply_over_axes: the function made shape {result.shape} of {values.shape}.")
        values = result if result.ndim == values.ndim else views.expand_dims(result, axis)
    return values


def _indices_from(triangle: Callable[..., Array], x: Array, /, k: int = 0) -> tuple[Array, ...]:
    if x.ndim != 2:
        raise ValueError(f"Only a matrix has a triangle, and not shape {x.shape}.")
    return indexing.nonzero(triangle(creation.ones(x.shape, bool), k))


COMPOSED: dict[Callable[..., Any], Callable[..., Any]] = {
    np.fix: lambda x: np.trunc(x),
    np.sinc: _sinc,
    np.isreal: lambda x: x.imag == 0,
    np.iscomplex: lambda x: x.imag != 0,
    np.polyval: _polyval,
    np.ediff1d: _ediff1d,
    np.trapezoid: _trapezoid,
    np.diag: _diag,
    np.block: _block,
    np.insert: _insert,
    np.rollaxis: _rollaxis,
    np.choose: _choose,
    np.piecewise: _piecewise,
    np.apply_over_axes: _apply_over_axes,
    np.tril_indices_from: partial(_indices_from, grids.tril),
    np.triu_indices_from: partial(_indices_from, grids.triu),
    np.ravel_multi_index: _ravel_multi_index,
}
