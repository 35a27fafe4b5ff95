"""Rearranging axes. A view costs nothing: it only changes what is read."""

from __future__ import annotations

from collections.abc import Sequence

from ndfold.api.from_methods import function_of
from ndfold.array import Array, ArrayLike, as_lazy, expression, views
from ndfold.array.base import Axes
from ndfold.array.views import ALL, sliced
from ndfold.ir.indexing import broadcast_shapes, checked_axes, checked_axis
from ndfold.ir.node import broadcast

swapaxes = function_of(Array.swapaxes, as_lazy)
squeeze = function_of(Array.squeeze, as_lazy)
moveaxis = function_of(views.moveaxis, as_lazy)
expand_dims = function_of(views.expand_dims, as_lazy)
broadcast_to = function_of(views.broadcast_to)


def transpose(x: ArrayLike, /, axes: Sequence[int] | None = None) -> Array:
    """`x` with its axes in the order given, or reversed.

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
