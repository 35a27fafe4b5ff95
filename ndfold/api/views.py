"""Rearranging axes. A view costs nothing: it only changes what is read."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ndfold.api.creation import ShapeLike
from ndfold.array import Array, ArrayLike, as_lazy, expression, method
from ndfold.ir.indexing import broadcast_shapes, checked_axes, checked_axis, checked_shape
from ndfold.ir.node import broadcast

Axes = int | Sequence[int]
ALL = slice(None)


def sliced(x: Array, axis: int, part: int | slice) -> Array:
    """A view of `x`, indexed along one axis."""
    return x[(*[ALL] * axis, part, ...)]


def transpose(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Array:
    """`x` with its axes in the order given, or reversed. `permute_dims` is the same function.

    Examples
    --------
    >>> nf.transpose(nf.ones((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    return as_lazy(x).transpose(axes)


permute_dims = transpose


def matrix_transpose(x: ArrayLike, /) -> Array:
    """`x` with its last two axes exchanged.

    Examples
    --------
    >>> nf.matrix_transpose(nf.ones((2, 3, 4))).shape
    (2, 4, 3)
    """
    return as_lazy(x).mT


def swapaxes(x: ArrayLike, axis1: int, axis2: int) -> Array:
    """`x` with two axes exchanged.

    Examples
    --------
    >>> nf.swapaxes(nf.ones((2, 3, 4)), 0, -1).shape
    (4, 3, 2)
    """
    return as_lazy(x).swapaxes(axis1, axis2)


def moveaxis(x: ArrayLike, source: Axes, destination: Axes) -> Array:
    """`x` with some axes in new places, and the rest in their old order.

    Examples
    --------
    >>> nf.moveaxis(nf.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    given = as_lazy(x)
    moved, places = (checked_axes(_listed(axes), given.ndim) for axes in (source, destination))
    if len(moved) != len(places):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length.")
    placed = dict(zip(places, moved, strict=True))
    rest = (axis for axis in range(given.ndim) if axis not in moved)
    return given.transpose([placed[k] if k in placed else next(rest) for k in range(given.ndim)])


def _listed(axes: Axes) -> list[int]:
    return list(axes) if np.iterable(axes) else [axes]


@method
def squeeze(x: ArrayLike, /, axis: Axes | None = None) -> Array:
    """`x` without some axes of length 1, or without all of them.

    Examples
    --------
    >>> nf.squeeze(nf.ones((1, 3, 1)), axis=0).shape
    (3, 1)
    """
    given = as_lazy(x)
    ones = [k for k, n in enumerate(given.shape) if n == 1]
    axes = ones if axis is None else checked_axes(axis, given.ndim)
    if not set(axes) <= set(ones):
        raise ValueError(f"squeeze: axis {axis} of shape {given.shape} does not have length 1.")
    return given[(*(0 if k in axes else ALL for k in range(given.ndim)), ...)]


def expand_dims(x: ArrayLike, /, axis: Axes = 0) -> Array:
    """`x` with new axes of length 1, at these places of the result.

    Examples
    --------
    >>> nf.expand_dims(nf.ones(3), (0, -1)).shape
    (1, 3, 1)
    """
    given = as_lazy(x)
    rank = given.ndim + len(_listed(axis))
    axes = checked_axes(_listed(axis), rank)
    return given[(*(None if k in axes else ALL for k in range(rank)), ...)]


def flip(x: ArrayLike, /, axis: Axes | None = None) -> Array:
    """`x` reversed along some axes, or all of them.

    Examples
    --------
    >>> nf.flip([[1, 2], [3, 4]], axis=1).compute().tolist()
    [[2, 1], [4, 3]]
    """
    given = as_lazy(x)
    axes = checked_axes(axis, given.ndim)
    return given[(*(slice(None, None, -1) if k in axes else ALL for k in range(given.ndim)), ...)]


def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Array, ...]:
    """A view for each position along `axis`.

    Examples
    --------
    >>> nf.compute(*nf.unstack([[1, 2], [3, 4]], axis=1))
    (array([1, 3]), array([2, 4]))
    """
    given = as_lazy(x)
    axis = checked_axis(axis, given.ndim)
    return tuple(sliced(given, axis, i) for i in range(given.shape[axis]))


def broadcast_to(x: ArrayLike, shape: ShapeLike) -> Array:
    """`x` repeated to fill `shape`. Assignments to either do not reach the other.

    Examples
    --------
    >>> nf.broadcast_to([1, 2], (3, 2)).sum().compute()
    np.int64(9)
    """
    return Array(broadcast(expression(x), checked_shape(shape)))


def broadcast_arrays(*arrays: ArrayLike) -> list[Array]:
    """The arrays, broadcast to one shape.

    Examples
    --------
    >>> [x.shape for x in nf.broadcast_arrays([1, 2, 3], [[1], [2]])]
    [(2, 3), (2, 3)]
    """
    exprs = [expression(x) for x in arrays]
    shape = broadcast_shapes([(), *(x.shape for x in exprs)])
    return [Array(broadcast(x, shape)) for x in exprs]
