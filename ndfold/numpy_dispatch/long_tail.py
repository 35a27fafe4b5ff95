"""NumPy's sorts, sets, scans and paddings, and the functions whose work is delegated to dask.array."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from ndfold.api import creation, cumulative, distinct, fft, linalg, rearranging, sets, sorting, views
from ndfold.array import Array, ArrayLike, array_of, expression
from ndfold.array.dask_fallback import in_dask
from ndfold.array.delegating import chunk_bytes, chunked_whole, from_delegate, snapshotted
from ndfold.array.views import sliced
from ndfold.errors import UnsupportedError
from ndfold.interop.dask_import import dask_array
from ndfold.ir.dtypes import is_exact
from ndfold.ir.indexing import checked_axis
from ndfold.ir.rearranging import materialized

Function = Callable[..., Any]

_PAD_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
_signature = cache(inspect.signature)  # finding them all in advance would slow the import


def as_numpy_calls(theirs: Function, ours: Function) -> Function:
    """`ours` under NumPy's signature: its leading arguments by position, and the others by name."""

    def call(*args: Any, **options: Any) -> Any:
        signature, taken = _signature(theirs), _signature(ours).parameters
        leading = sum(p.kind is p.POSITIONAL_ONLY for p in taken.values()) or 1
        given = list(signature.bind(*args, **options).arguments.items())
        named = {
            key: value for key, value in given[leading:] if value is not signature.parameters[key].default
        }
        if unknown := named.keys() - taken.keys():
            raise UnsupportedError(f"numpy.{theirs.__name__} on a lazy array does not take {min(unknown)}=.")
        return ours(*(value for _, value in given[:leading]), **named)

    return call


def _sorted(
    function: Function, x: ArrayLike, axis: int | None = -1, kind: Any = None, stable: Any = None
) -> Any:
    return function(x, axis=axis, stable=bool(stable) or kind in ("stable", "mergesort"))


def _unique(
    x: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    if axis is not None and (np.ndim(x) != 1 or checked_axis(axis, 1)):
        values, *more = distinct.distinct_along(x, axis)
    elif return_index or return_inverse:
        values, *more = distinct.distinct(x, equal_nan)
    else:
        values, count = distinct.counted(x, equal_nan)
        return (values, count()) if return_counts else values
    wanted = [
        each for each, on in zip(more, (return_index, return_inverse, return_counts), strict=True) if on
    ]
    return (values, *wanted) if wanted else values


def _isin(
    x: ArrayLike, values: ArrayLike, /, assume_unique: bool = False, invert: bool = False, kind: Any = None
) -> Any:
    if np.ndim(assume_unique):
        raise TypeError("isin: assume_unique is true or false. Give all the values as one array.")
    return sets.isin(x, values, invert=invert)


def _pad(x: ArrayLike, /, pad_width: Any, mode: str = "constant", kwargs: Any = None) -> Any:
    array, options = array_of(x), dict(kwargs or {})
    if options.pop("reflect_type", "even") != "even":
        raise ValueError("pad on a lazy array has no odd reflection.")
    if mode == "constant" or mode in rearranging.PAD_MODES:
        return rearranging.pad(array, pad_width, mode, **options)
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must be integers of at least 0, not {pad_width!r}.")
    if mode in _PAD_STATISTICS and (mode == "mean" or array.dtype.kind != "c"):
        return _pad_with_statistics(array, widths, mode, **options)
    if mode == "linear_ramp":
        return _pad_with_ramps(array, widths, **options)
    if mode == "empty":
        return rearranging.pad(array, widths.tolist(), **options)
    return in_dask(np.pad, array, tuple(map(tuple, widths.tolist())), mode, **options)


def _pad_with_statistics(x: Array, widths: Any, mode: str, stat_length: Any = None) -> Array:
    lengths = np.broadcast_to(max(x.shape, default=1) if stat_length is None else stat_length, widths.shape)
    if (lengths < 1).any():
        raise ValueError(f"pad: a {mode} needs at least one value, so stat_length must be positive.")
    for axis, (first, last) in enumerate(lengths.tolist()):
        ends = []
        for part, width in zip((slice(first), slice(-last, None)), widths[axis].tolist(), strict=True):
            found = getattr(sliced(x, axis, part), _PAD_STATISTICS[mode])(axis, keepdims=True)
            if axis < x.ndim - 1:  # the later axes' statistics would each compute it again
                found = Array(materialized(expression(found)))
            ends.append((found.round() if is_exact(x.dtype) else found).astype(x.dtype).repeat(width, axis))
        x = rearranging.concat([ends[0], x, ends[1]], axis)
    return x


def _pad_with_ramps(x: Array, widths: Any, end_values: Any = 0) -> Array:
    ends = np.broadcast_to(end_values, widths.shape)
    for axis in range(x.ndim):
        ramps = []
        for part, width, end in zip(
            (slice(1), slice(-1, None)), widths[axis].tolist(), ends[axis], strict=True
        ):
            edge = sliced(x, axis, part).astype(np.result_type(x.dtype, end, 1.0))
            steps = creation.arange(width, dtype=edge.real.dtype)[(..., *[None] * (x.ndim - 1 - axis))]
            ramp: Any = steps * ((edge - end) / max(width, 1)) + end
            ramps.append((np.floor(ramp) if x.dtype.kind in "iu" else ramp).astype(x.dtype))
        x = rearranging.concat([ramps[0], x, views.flip(ramps[1], axis)], axis)
    return x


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


_OURS: dict[Function, Function] = {
    np.sort: partial(_sorted, sorting.sort),
    np.argsort: partial(_sorted, sorting.argsort),
    np.searchsorted: sorting.searchsorted,
    np.unique: _unique,
    np.unique_all: sets.unique_all,
    np.unique_counts: sets.unique_counts,
    np.unique_inverse: sets.unique_inverse,
    np.unique_values: sets.unique_values,
    np.cumsum: cumulative.cumsum,
    np.cumprod: cumulative.cumprod,
    np.nancumsum: partial(cumulative.cumsum, skipna=True),
    np.nancumprod: partial(cumulative.cumprod, skipna=True),
    np.cumulative_sum: cumulative.cumulative_sum,
    np.cumulative_prod: cumulative.cumulative_prod,
    np.union1d: lambda a, b, /: _unique(rearranging.concat([a, b], None)),
    np.isin: _isin,
    np.pad: _pad,
    np.apply_along_axis: _apply_along_axis,
    **{getattr(np.fft, name): getattr(fft, name) for name in fft.__all__ if not name.endswith("freq")},
    **{getattr(np.linalg, name): getattr(linalg, name) for name in linalg.__all__},
}
DELEGATED = {theirs: as_numpy_calls(theirs, ours) for theirs, ours in _OURS.items()}
