"""Sums of products over named axes. Each pair is one matrix product or one fused reduction."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from ndfold.array.base import ArrayLike, Out, expression, lazy_or_stored
from ndfold.array.elementwise import Elementwise
from ndfold.array.reductions import Reductions
from ndfold.array.reshaping import Reshaping
from ndfold.array.views import ALL, broadcast_to
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import checked_axes

ArrayT = TypeVar("ArrayT", bound="Products")
Labels = list[Any]
Term = tuple[ArrayT, Labels]  # an array, and a different label for each of its axes


class Products(Reshaping, Elementwise, Reductions):
    def dot(self, y: ArrayLike, /, out: Out | None = None) -> Self | Out:
        """The sum of products over the last axis of `x` and the second last of `y`, as `numpy.dot`.

        Examples
        --------
        >>> nf.dot([[1, 2], [3, 4]], [10, 1]).compute()
        array([12, 34])
        """
        other = type(self)(expression(y, "dot"))
        axes = (-1, -min(other.ndim, 2)) if self.ndim and other.ndim else 0
        return lazy_or_stored(type(self), contract_axes(self, other, axes)._expr, out)

    def trace(self, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Self:
        """The sum of a `diagonal`."""
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype=dtype)


def _aligned(term: Term[ArrayT], labels: Labels) -> ArrayT:
    """The term's array with an axis for each of `labels`, of length 1 where it had none."""
    x, own = term
    ordered = x.transpose([own.index(label) for label in labels if label in own])
    return ordered[(*(ALL if label in own else None for label in labels), ...)]


def contract_terms(a: Term[ArrayT], b: Term[ArrayT], needed: Sequence[Hashable]) -> Term[ArrayT]:
    """The product of two terms, summed over the labels that both have and that are not `needed`."""
    shared = [label for label in a[1] if label in b[1]]
    batch, inner = ([label for label in shared if (label in needed) == kept] for kept in (True, False))
    rows, columns = ([label for label in own if label not in shared] for _, own in (a, b))
    labels = batch + rows + columns
    if not (inner and rows and columns):
        x, y = _aligned(a, labels + inner), _aligned(b, labels + inner)
        if not inner:
            return x * y, labels
        return (x.conj() if x.dtype.kind == "c" else x).vecdot(y, tuple(range(-len(inner), 0))), labels
    x, y, n = _aligned(a, batch + rows + inner), _aligned(b, batch + inner + columns), len(batch)
    high, wide = x.shape[n : -len(inner)], y.shape[n + len(inner) :]
    deep = np.broadcast_shapes(x.shape[-len(inner) :], y.shape[n : n + len(inner)])
    x = broadcast_to(x, x.shape[:n] + high + deep).reshape(*x.shape[:n], math.prod(high), math.prod(deep))
    y = broadcast_to(y, y.shape[:n] + deep + wide).reshape(*y.shape[:n], math.prod(deep), math.prod(wide))
    product = x @ y
    return product.reshape(product.shape[:n] + high + wide), labels


def result_of(term: Term[ArrayT], labels: Labels, given: Sequence[ArrayT]) -> ArrayT:
    result = _aligned(term, labels)
    return result.astype(BOOL if all(x.dtype == BOOL for x in given) else result.dtype)


def contract_axes(a: ArrayT, b: ArrayT, axes: int | Sequence[Any]) -> ArrayT:
    """`ndfold.tensordot` of two lazy arrays."""
    if isinstance(axes, int | np.integer):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise ValueError(f"tensordot: shapes {a.shape} and {b.shape} do not both have {axes} axes.")
        axes = list(range(-axes, 0)), list(range(axes))
    left, right = (checked_axes(given, each.ndim) for given, each in zip(axes, (a, b), strict=True))
    if [a.shape[k] for k in left] != [b.shape[k] for k in right]:
        raise ValueError(f"tensordot: axes {left} of shape {a.shape} do not match axes {right} of {b.shape}.")
    own = [left[right.index(k)] if k in right else a.ndim + k for k in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *own) if label not in left]
    return result_of(contract_terms((a, list(range(a.ndim))), (b, own), kept), kept, (a, b))
