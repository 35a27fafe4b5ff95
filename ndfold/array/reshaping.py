"""The methods that reshape and repeat. All of it is index arithmetic, and reads nothing."""

from __future__ import annotations

import math
from typing import Any, Self, TypeVar

import numpy as np

from ndfold.array.base import ArrayBase, ArrayLike, ShapeLike
from ndfold.array.bindings import Reshaped
from ndfold.array.dask_fallback import falls_to_dask
from ndfold.array.views import Views, broadcast_to, expand_dims, moveaxis
from ndfold.interop.intake import numpy_array
from ndfold.ir import rearranging
from ndfold.ir.indexing import MAX_SIZE, Shape, checked_axis, checked_shape
from ndfold.sparse.recognizing import looks_sparse

ArrayT = TypeVar("ArrayT", bound="Reshaping")

LONGEST_LIST = 2**24  # of positions that are made for a sparse array
MOST_JOINED = 16  # copies of one; more are listed


class Reshaping(Views):
    @falls_to_dask
    def reshape(self, /, *shape: Any, order: str = "C", copy: bool | None = None) -> Self:
        """The same elements in a new shape, given as a tuple or as lengths. See `ndfold.reshape`."""
        wanted = _resolved(shape[0] if len(shape) == 1 else shape, self)
        if order == "F":
            return self.T.reshape(wanted[::-1], copy=copy).T
        if order != "C":
            raise ValueError(f"order must be 'C' or 'F', not {order!r}: a lazy array has no layout to keep.")
        if wanted == self.shape:
            return self.copy() if copy else self[...]
        strides = None if copy else self._binding.reshaped_strides(wanted)
        if strides is None:
            if copy is False:
                raise ValueError(
                    f"This view of shape {self.shape} has no view of shape {wanted}. Allow a copy."
                )
            return type(self)(rearranging.reshape(self._expr, wanted))
        return type(self)(Reshaped(self._binding, wanted, strides))

    def ravel(self, /, order: str = "C") -> Self:
        """The elements along one axis.

        Examples
        --------
        >>> nf.ravel([[1, 2], [3, 4]], order="F").compute()
        array([1, 3, 2, 4])
        """
        strides = (self.T if order == "F" else self)._binding.reshaped_strides((self.size,))
        return self.reshape(-1, order=order, copy=(self.size > 1 and strides != (1,)) or None)  # as in NumPy

    def flatten(self, /, order: str = "C") -> Self:
        """The elements along one axis, as a copy and never a view."""
        return self.reshape(-1, order=order, copy=True)

    def repeat(self, repeats: ArrayLike, axis: int | None = None) -> Self:
        """Each element along `axis`, or of the flat array, a number of times.

        `repeats` is one count, or one for each position. A lazy one is computed now, for the shape.

        Examples
        --------
        >>> nf.repeat([1, 2], 2).compute(), nf.repeat([1, 2], [0, 3]).compute()
        (array([1, 1, 2, 2]), array([2, 2, 2]))
        """
        given = self.ravel() if axis is None else self
        along, counts = checked_axis(0 if axis is None else axis, given.ndim), numpy_array(repeats, "repeats")
        length = given.shape[along]
        if counts.size and counts.dtype.kind not in "biu":
            raise TypeError(f"repeats must be integers, not {counts.dtype}.")
        if counts.shape not in ((), (1,), (length,)) or (counts < 0).any():
            raise ValueError(f"repeats must be one count or {length:,} of them, and none negative.")
        if counts.size == 1:
            return repeated_along(given, along, int(counts.item()), inner=True)
        indices = np.arange(length).repeat(counts.astype(np.intp))
        return type(self)(rearranging.take(given._expr, indices, along))

    def diagonal(self, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """The elements ``[i, i + offset]`` of two axes, along a new last axis.

        Examples
        --------
        >>> nf.diagonal([[1, 2], [3, 4]]).compute()
        array([1, 4])
        """
        matrices = moveaxis(self, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
        n = min(matrices.shape[-2:])
        if matrices.ndim == 2 and _is_listed(self, n):
            return type(self)(rearranging.at_points(matrices._expr, [np.arange(n)] * 2))
        if n * n > MAX_SIZE:
            raise ValueError(f"The diagonal has {n:,} elements, and the limit is {math.isqrt(MAX_SIZE):,}.")
        return matrices[..., :n, :n].reshape(*matrices.shape[:-2], n * n)[..., :: n + 1].copy()


def _resolved(shape: ShapeLike, x: ArrayBase) -> Shape:
    """`shape`, with the length that its -1 stands for."""
    given = list(shape) if np.iterable(shape) else [shape]
    unknown = [k for k, n in enumerate(given) if isinstance(n, int | np.integer) and n == -1]
    lengths = list(checked_shape([1 if k in unknown else n for k, n in enumerate(given)], "reshape"))
    if len(unknown) == 1 and 0 not in lengths:
        lengths[unknown.pop()] = x.size // math.prod(lengths)
    if unknown or math.prod(lengths) != x.size:
        raise ValueError(f"Cannot reshape the {x.size:,} elements of shape {x.shape} into {shape}.")
    return tuple(lengths)


def _is_listed(x: ArrayBase, length: int) -> bool:
    """Whether to make an axis by a list of its positions, which costs only a sparse array's stored values."""
    return 0 < length <= LONGEST_LIST and looks_sparse(x._expr)


def repeated_along(x: ArrayT, axis: int, times: int, inner: bool) -> ArrayT:
    """`x` repeated along `axis`: each element in turn if `inner`, and otherwise the whole."""
    if times == 1:
        return x.copy()
    if not inner and 0 < times <= MOST_JOINED and looks_sparse(x._expr):
        return type(x)(rearranging.concat([x._expr] * times, axis))
    if _is_listed(x, x.shape[axis] * times):
        listed = (np.repeat if inner else np.tile)(np.arange(x.shape[axis]), times)
        return type(x)(rearranging.take(x._expr, listed, axis))
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    pair = (x.shape[axis], times) if inner else (times, x.shape[axis])
    repeated = broadcast_to(expand_dims(x, axis + 1 if inner else axis), (*before, *pair, *after))
    return repeated.reshape((*before, math.prod(pair), *after), copy=True)
