"""Rearranging axes. A view costs nothing: it only changes what is read."""

from __future__ import annotations

from collections.abc import Sequence

from ndfold.api.creation import ShapeLike, asarray
from ndfold.array import Array, ArrayLike, expression
from ndfold.expr.indexing import checked_shape
from ndfold.expr.node import broadcast


def transpose(x: ArrayLike, axes: Sequence[int] | None = None) -> Array:
    """`x` with its axes in the order given, or reversed.

    Examples
    --------
    >>> nf.transpose(nf.ones((2, 3, 4)), (2, 0, 1)).shape
    (4, 2, 3)
    """
    return asarray(x).transpose(axes)


def swapaxes(x: ArrayLike, axis1: int, axis2: int) -> Array:
    """`x` with two axes exchanged.

    Examples
    --------
    >>> nf.swapaxes(nf.ones((2, 3, 4)), 0, -1).shape
    (4, 3, 2)
    """
    return asarray(x).swapaxes(axis1, axis2)


def broadcast_to(x: ArrayLike, shape: ShapeLike) -> Array:
    """`x` repeated to fill `shape`.

    Examples
    --------
    >>> nf.broadcast_to([1, 2], (3, 2)).sum().compute()
    np.int64(9)
    """
    return Array(broadcast(expression(x), checked_shape(shape)))
