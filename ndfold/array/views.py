"""Slices and rearranged axes. A view costs nothing: it only changes what is read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self, TypeVar

import numpy as np

from ndfold.array.base import ArrayBase, ArrayLike, Axes, ShapeLike, operand
from ndfold.array.bindings import ComplexPart
from ndfold.ir.indexing import along, checked_axes, checked_axis, checked_shape, subscript
from ndfold.ir.node import broadcast, imag

ArrayT = TypeVar("ArrayT", bound="Views")
ALL = slice(None)


class Views(ArrayBase):
    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self.transpose()

    @property
    def mT(self) -> Self:
        """A view with the last two axes exchanged."""
        return self.swapaxes(-1, -2)

    @property
    def real(self) -> Self:
        """The real part, as a view."""
        return type(self)(ComplexPart(self._binding, 0)) if self.dtype.kind == "c" else self[...]

    @property
    def imag(self) -> Self:
        """The imaginary part. It is a view if the array is complex, and zeros otherwise."""
        return type(self)(ComplexPart(self._binding, 1) if self.dtype.kind == "c" else imag(self._expr))

    def transpose(self, *axes: Any) -> Self:
        """The array with its axes in the order given, or reversed."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = range(self.ndim)[::-1] if given is None else checked_axes(given, self.ndim)
        if len(order) != self.ndim:
            raise ValueError(f"axes {given} must name each axis of shape {self.shape} once.")
        index_map = tuple(along(order.index(axis), range(n)) for axis, n in enumerate(self.shape))
        return type(self)(self._binding.sliced(index_map, tuple(self.shape[axis] for axis in order)))

    def swapaxes(self, axis1: int, axis2: int) -> Self:
        """The array with two axes exchanged.

        Examples
        --------
        >>> nf.swapaxes(nf.ones((2, 3, 4)), 0, -1).shape
        (4, 3, 2)
        """
        a, b = checked_axis(axis1, self.ndim), checked_axis(axis2, self.ndim)
        return self.transpose([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    def squeeze(self, /, axis: Axes | None = None) -> Self:
        """`x` without some axes of length 1, or without all of them.

        Examples
        --------
        >>> nf.squeeze(nf.ones((1, 3, 1)), axis=0).shape
        (3, 1)
        """
        ones = [k for k, n in enumerate(self.shape) if n == 1]
        axes = ones if axis is None else checked_axes(axis, self.ndim)
        if not set(axes) <= set(ones):
            raise ValueError(f"squeeze: axis {axis} of shape {self.shape} does not have length 1.")
        return self[(*(0 if k in axes else ALL for k in range(self.ndim)), ...)]

    def __iter__(self) -> Iterator[Self]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        """Index with integers and slices. `Indexing` extends this to masks and arrays of indices."""
        parts = key if isinstance(key, tuple) else (key,)
        part = self._binding.sliced(*subscript(key, self.shape))
        # Where NumPy gives a scalar, later assignments do not show.
        return type(self)(part if part.expr.shape or any(each is ... for each in parts) else part.expr)

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        if not isinstance(value, ArrayBase):
            self._binding.assign(key, operand(value, "value"))
            return
        part = self._binding.sliced(*subscript(key, self.shape))
        # ``x[key] += y`` ends by assigning the view, which has already written through, to itself.
        if not part.is_same(value._binding):
            with part.refusing_a_swap(value._binding):
                self._binding.assign(key, operand(value, "value"))


def sliced(x: ArrayT, axis: int, part: int | slice) -> ArrayT:
    """A view of `x`, indexed along one axis."""
    return x[(*[ALL] * axis, part, ...)]


def moveaxis(x: ArrayT, source: Axes, destination: Axes) -> ArrayT:
    """`x` with some axes in new places, and the rest in their old order.

    Examples
    --------
    >>> nf.moveaxis(nf.ones((2, 3, 4)), 0, -1).shape
    (3, 4, 2)
    """
    moved, places = (checked_axes(_listed(axes), x.ndim) for axes in (source, destination))
    if len(moved) != len(places):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length.")
    placed = dict(zip(places, moved, strict=True))
    rest = (axis for axis in range(x.ndim) if axis not in moved)
    return x.transpose([placed[k] if k in placed else next(rest) for k in range(x.ndim)])


def _listed(axes: Axes) -> list[int]:
    return list(axes) if np.iterable(axes) else [axes]


def expand_dims(x: ArrayT, /, axis: Axes = 0) -> ArrayT:
    """`x` with new axes of length 1, at these places of the result.

    Examples
    --------
    >>> nf.expand_dims(nf.ones(3), (0, -1)).shape
    (1, 3, 1)
    """
    rank = x.ndim + len(_listed(axis))
    axes = checked_axes(_listed(axis), rank)
    return x[(*(None if k in axes else ALL for k in range(rank)), ...)]


def broadcast_to(x: ArrayT, shape: ShapeLike) -> ArrayT:
    """`x` repeated to fill `shape`. Assignments to either do not reach the other.

    Examples
    --------
    >>> nf.broadcast_to([1, 2], (3, 2)).sum().compute()
    np.int64(9)
    """
    return type(x)(broadcast(x._expr, checked_shape(shape)))
