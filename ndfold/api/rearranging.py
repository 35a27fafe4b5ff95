"""Reshaping, joining and repeating. All of it is index arithmetic, and reads nothing."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ndfold.api.creation import full
from ndfold.api.from_methods import function_of
from ndfold.api.views import broadcast_to
from ndfold.array import Array, ArrayLike, as_lazy, expression
from ndfold.array.base import Axes, ShapeLike
from ndfold.array.reshaping import repeated_along
from ndfold.array.views import expand_dims, sliced
from ndfold.interop.intake import numpy_array
from ndfold.ir import rearranging
from ndfold.ir.indexing import checked_axis, checked_shape, subscript
from ndfold.ir.node import cast, common_dtype, view

ravel = function_of(Array.ravel, as_lazy)
repeat = function_of(Array.repeat, as_lazy)
diagonal = function_of(Array.diagonal, as_lazy)


def reshape(x: ArrayLike, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None) -> Array:
    """The same elements in a new shape, in which one length may be -1.

    Parameters
    ----------
    x : array_like
    shape : int or tuple of int
    order : {"C", "F"}
        Whether the last or the first axis changes fastest.
    copy : bool, optional
        Whether assignments to the result leave `x` as it is. By default it is a view wherever
        NumPy's would be, if the array that owns the values were in C order.

    Examples
    --------
    >>> nf.reshape(nf.arange(6), (-1, 3)).compute().tolist()
    [[0, 1, 2], [3, 4, 5]]
    """
    return as_lazy(x).reshape(shape, order=order, copy=copy)


def array_list(arrays: Iterable[ArrayLike], owner: str) -> list[Array]:
    listed = list(arrays)
    if not listed:
        raise ValueError(f"{owner} needs at least one array.")
    return [Array(expression(x, owner)) for x in listed]


def concat(arrays: Iterable[ArrayLike], /, axis: int | None = 0) -> Array:
    """Arrays joined along an existing axis. With ``axis=None``, they are flattened first.

    Examples
    --------
    >>> nf.concat([nf.arange(2), [7.5]]).compute()
    array([0. , 1. , 7.5])
    """
    exprs = [expression(x.ravel() if axis is None else x) for x in array_list(arrays, "concat")]
    dtype = common_dtype(*{x.dtype: x for x in exprs}.values())
    along = checked_axis(0 if axis is None else axis, len(exprs[0].shape))
    return Array(rearranging.concat([cast(x, dtype) for x in exprs], along))


concatenate = concat


def stack(arrays: Iterable[ArrayLike], /, axis: int = 0) -> Array:
    """Arrays of one shape, joined along a new axis.

    Examples
    --------
    >>> nf.stack([nf.arange(2), [7, 8]], axis=1).compute().tolist()
    [[0, 7], [1, 8]]
    """
    parts = array_list(arrays, "stack")
    if len(shapes := dict.fromkeys(x.shape for x in parts)) > 1:
        raise ValueError(f"stack needs arrays of one shape, not {' and '.join(map(str, list(shapes)[:2]))}.")
    axis = checked_axis(axis, parts[0].ndim + 1)
    [shape] = shapes  # so one index map serves all the parts, which may be thousands
    seen, widened = subscript((*[slice(None)] * axis, None), shape)
    return concat([Array(view(expression(x), seen, widened)) for x in parts], axis)


def roll(x: ArrayLike, /, shift: Axes, axis: Axes | None = None) -> Array:
    """`x` shifted along `axis`, or as if flattened. What falls off one end comes in at the other.

    Examples
    --------
    >>> nf.roll(nf.arange(5), 2).compute()
    array([3, 4, 0, 1, 2])
    """
    rolled = as_lazy(x).copy()
    if axis is None:
        return reshape(roll(rolled.ravel(), shift, 0), rolled.shape, copy=True)
    shifts = Counter[int]()
    for places, along in np.broadcast(numpy_array(shift, "shift"), axis):
        shifts[checked_axis(along, rolled.ndim)] += operator.index(places)
    splits = [(k, split) for k, n in sorted(shifts.items()) if (split := -n % max(rolled.shape[k], 1))]
    while splits:  # each axis doubles the parts
        rolled, splits = _swapped(rolled, splits[:2]), splits[2:]
    return rolled


def _swapped(x: Array, splits: Sequence[tuple[int, int]]) -> Array:
    """With the two sides of a position changing places, along some axes. Each part is a slice of `x`."""
    if not splits:
        return x
    (axis, split), *others = splits
    return concat([_swapped(sliced(x, axis, side), others) for side in np.s_[split:, :split]], axis)


def tile(x: ArrayLike, repetitions: ShapeLike, /) -> Array:
    """`x` repeated whole along each of its last axes, as by `numpy.tile`.

    Examples
    --------
    >>> nf.tile([1, 2], (2, 2)).compute().tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    tiled, counts = as_lazy(x), checked_shape(repetitions, "repetitions")
    tiled = expand_dims(tiled, range(len(counts) - tiled.ndim)).copy()
    for axis, times in enumerate(counts, tiled.ndim - len(counts)):
        tiled = repeated_along(tiled, axis, times, inner=False)
    return tiled


def diff(
    x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Array:
    """The differences between neighbours along `axis`, taken `n` times, as `numpy.diff` gives them.

    Examples
    --------
    >>> nf.diff([1, 4, 9], prepend=0).compute()
    array([1, 3, 5])
    """
    values = as_lazy(x).copy()
    axis = checked_axis(axis, values.ndim)
    if operator.index(n) < 0:
        raise ValueError(f"diff: n must be at least 0, not {n}.")
    if n and not (prepend is None and append is None):
        edge = (*values.shape[:axis], 1, *values.shape[axis + 1 :])
        parts = (part for part in (prepend, values, append) if part is not None)
        values = concat([part if np.ndim(part) else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = sliced(values, axis, slice(1, None)), sliced(values, axis, slice(-1))
        values = later != earlier if values.dtype.kind == "b" else later - earlier
    return values


# Which of n positions each mode of `pad` shows at the positions `i` beyond them.
PAD_MODES = {
    "edge": lambda i, n: i.clip(0, n - 1),
    "wrap": lambda i, n: i % n,
    "reflect": lambda i, n: np.minimum(i % max(2 * n - 2, 1), -i % max(2 * n - 2, 1)),
    "symmetric": lambda i, n: np.minimum(i % (2 * n), (-1 - i) % (2 * n)),
}


def pad(
    x: ArrayLike, pad_width: int | Sequence[Any], mode: str = "constant", *, constant_values: ArrayLike = 0
) -> Array:
    """`x` extended before and after each axis, as by `numpy.pad`.

    `mode` is "constant", "edge", "wrap", "reflect" or "symmetric".

    Examples
    --------
    >>> nf.pad([1, 2, 3], (1, 2), mode="reflect").compute()
    array([2, 1, 2, 3, 2, 1])
    """
    padded = as_lazy(x).copy()
    if mode != "constant" and mode not in PAD_MODES:
        raise ValueError(f"pad: mode must be constant, {', '.join(PAD_MODES)}, not {mode!r}.")
    widths, fills = (
        np.broadcast_to(numpy_array(each, "pad"), (padded.ndim, 2)) for each in (pad_width, constant_values)
    )
    for axis, n in enumerate(padded.shape):
        before, after = checked_shape(widths[axis].tolist(), "pad_width")
        if not before + after:
            continue
        if mode == "constant":
            shapes = ((*padded.shape[:axis], w, *padded.shape[axis + 1 :]) for w in (before, after))
            ends = [full(shape, fill, padded.dtype) for shape, fill in zip(shapes, fills[axis], strict=True)]
        elif n:
            margins = (PAD_MODES[mode](i, n) for i in (np.arange(-before, 0), np.arange(n, n + after)))
            ends = [Array(rearranging.take_in_place(expression(padded), each, axis)) for each in margins]
        else:
            raise ValueError(f"pad: axis {axis} is empty, so it has nothing to repeat. Use mode='constant'.")
        padded = concat([ends[0], padded, ends[1]], axis)
    return padded
