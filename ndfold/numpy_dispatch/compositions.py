"""NumPy's functions that are a few of ndfold's put together, so that they fuse with the work around them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from ndfold.api import creation, elementwise, grids, indexing, namespace, rearranging, views
from ndfold.array import Array, ArrayLike, Axis, as_lazy
from ndfold.array.base import check_unpacking
from ndfold.array.computing import computed
from ndfold.array.subscripts import pin_random_values
from ndfold.array.views import sliced
from ndfold.errors import UnsupportedError
from ndfold.ir.dtypes import F64, I64, floating, is_exact
from ndfold.ir.indexing import MAX_SIZE, checked_axes, checked_axis, checked_shape
from ndfold.numpy_dispatch.calling import PYTHON_NUMBERS, Function, checked

# By whether the result is float64: where the two series of i0 meet, and the terms that each then needs.
I0_SERIES = {False: (10, 18, 10), True: (20, 36, 24)}


def _sinc(x: ArrayLike) -> Any:
    values = as_lazy(x)
    angle = np.pi * values.astype(floating(values.dtype))
    return elementwise.where(angle == 0, 1, np.sin(angle) / angle)


def _i0(x: ArrayLike) -> Any:
    """By its power series, and then its asymptotic one (Abramowitz and Stegun, 9.6.12 and 9.7.1)."""
    values = as_lazy(x)
    if values.dtype.kind == "c":
        raise TypeError(f"i0 is not defined for {values.dtype}.")
    size: Any = abs(values.astype(F64))
    limit, near_terms, far_terms = I0_SERIES[values.itemsize == 8 or is_exact(values.dtype)]
    near = [1 / (4**k * math.factorial(k) ** 2) for k in range(near_terms)]
    far = [math.prod(range(1, 2 * k, 2)) ** 2 / (8**k * math.factorial(k)) for k in range(far_terms)]
    root = np.exp(size / 2)  # the whole would overflow before the result does
    large = root * (_horner(far[::-1], 1 / size) / np.sqrt(2 * np.pi * size)) * root
    found = elementwise.where(size < limit, _horner(near[::-1], size * size), large)
    return found if is_exact(values.dtype) else found.astype(values.dtype)


def _linspace(
    start: ArrayLike, stop: ArrayLike, /, num: int = 50, endpoint: bool = True, dtype: Any = None
) -> Array:
    """Between ends that are lazy, such as an array's extremes."""
    ends = [each if type(each) in PYTHON_NUMBERS else as_lazy(each) for each in (start, stop)]
    wide = namespace.result_type(*ends, 1.0)
    first, last = views.broadcast_arrays(*(as_lazy(each).astype(wide) for each in ends))
    index = creation.arange(checked_shape([num], "num")[0])[(..., *[None] * first.ndim)]
    values: Any = index.astype(wide) * ((last - first) / max(num - bool(endpoint), 1)) + first
    if endpoint and num > 1:
        values = elementwise.where(index == num - 1, last, values)
    wanted = wide if dtype is None else np.dtype(dtype)
    return as_lazy(np.floor(values) if wanted.kind in "iu" else values).astype(wanted)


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
    listed = [each if type(each) in PYTHON_NUMBERS else as_lazy(each) for each in choices]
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


def _horner(terms: Iterable[Any], x: Array) -> Any:
    """The polynomial with these coefficients, the highest first."""
    return reduce(lambda y, term: y * x + term, terms, creation.zeros_like(x))


def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Array:
    """By repeated squaring, which is several times as fast as a power."""
    values = as_lazy(x)
    if values.ndim != 1:
        raise ValueError(f"vander takes a vector, not shape {values.shape}.")
    [count] = checked_shape([len(values) if N is None else N], "N")
    square: Any = values.astype(np.promote_types(values.dtype, I64))[:, None]
    exponents = creation.arange(count)[:: 1 if increasing else -1]
    powers = creation.ones((len(values), count), square.dtype)
    for bit in range(max(count - 1, 0).bit_length()):
        powers = elementwise.where(exponents & (1 << bit) != 0, powers * square, powers)
        square = square * square
    return powers


def _trim_zeros(x: Array, trim: str = "fb", axis: Axis = None) -> Array:
    """It reads the data now, since the ends give the shape."""
    sides, axes = trim.lower(), checked_axes(axis, x.ndim)
    if sides not in ("f", "b", "fb", "bf"):
        raise ValueError(f"trim must be 'f', 'b' or 'fb', not {trim!r}.")
    key = [slice(0) if k in axes else slice(None) for k in range(x.ndim)]
    if axes and x.size:
        check_unpacking(x)
        pin_random_values(x, x)
        used = [x.any((*range(k), *range(k + 1, x.ndim))) for k in axes]
        has_any, *zeros = computed([x.any(), *(each[::step].argmax() for each in used for step in (1, -1))])
        for k, before, after in zip(axes, zeros[::2], zeros[1::2], strict=True) if has_any else ():
            key[k] = slice(before if "f" in sides else 0, x.shape[k] - after if "b" in sides else None)
    return x[(*key, ...)]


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


COMPOSED: dict[Function, Function] = {
    np.fix: lambda x: np.trunc(x),
    np.sinc: _sinc,
    np.isreal: lambda x: x.imag == 0,
    np.iscomplex: lambda x: x.imag != 0,
    np.i0: _i0,
    np.linspace: _linspace,
    np.polyval: lambda p, x, /: _horner(as_lazy(p), as_lazy(x)),
    np.vander: vander,
    np.trim_zeros: _trim_zeros,
    np.ediff1d: _ediff1d,
    np.trapezoid: _trapezoid,
    np.diag: _diag,
    np.diagflat: lambda x, k=0: _diag(x.ravel(), k),
    np.rollaxis: _rollaxis,
    np.choose: _choose,
    np.piecewise: _piecewise,
    np.apply_over_axes: _apply_over_axes,
    np.tril_indices_from: partial(_indices_from, grids.tril),
    np.triu_indices_from: partial(_indices_from, grids.triu),
    np.ravel_multi_index: _ravel_multi_index,
}
