"""Sums of products over named axes. Each pair is one matrix product or one fused reduction."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ndfold.api.creation import asarray
from ndfold.api.rearranging import diagonal, together
from ndfold.api.views import ALL, broadcast_to
from ndfold.array import Array, ArrayLike, Result, delivered, expression, method
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import checked_axes

Labels = list[Any]
Term = tuple[Array, Labels]  # an array, and a different label for each of its axes


def _aligned(term: Term, labels: Labels) -> Array:
    """The array with an axis for each of `labels`, of length 1 where it had none."""
    x, own = term
    ordered = x.transpose([own.index(label) for label in labels if label in own])
    return ordered[(*(ALL if label in own else None for label in labels), ...)]


def _summed(term: Term, needed: Sequence[Hashable]) -> Term:
    x, own = term
    axes = tuple(k for k, label in enumerate(own) if label not in needed)
    return (x.sum(axes) if axes else x), [label for label in own if label in needed]


def _contracted(a: Term, b: Term, needed: Sequence[Hashable]) -> Term:
    """The product of two terms, summed over the labels that are not `needed`."""
    a, b = _summed(a, [*needed, *b[1]]), _summed(b, [*needed, *a[1]])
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


def _finished(term: Term, labels: Labels, given: Sequence[Array]) -> Array:
    result = _aligned(_summed(term, labels), labels)
    return result.astype(BOOL if all(x.dtype == BOOL for x in given) else result.dtype)


def tensordot(x: ArrayLike, y: ArrayLike, /, axes: int | Sequence[Any] = 2) -> Array:
    """The sum of products over pairs of axes, with the dtype of `vecdot`.

    `axes` is the axes of `x` and those of `y`, or a number n for the last n of `x` and the first n of `y`.

    Examples
    --------
    >>> nf.tensordot([[1, 2], [3, 4]], [10, 1], axes=(0, 0)).compute()
    array([13, 24])
    """
    a, b = together((x, y), "tensordot")
    if isinstance(axes, int | np.integer):
        if not 0 <= axes <= min(a.ndim, b.ndim):
            raise ValueError(f"tensordot: shapes {a.shape} and {b.shape} do not both have {axes} axes.")
        axes = list(range(-axes, 0)), list(range(axes))
    left, right = (checked_axes(given, each.ndim) for given, each in zip(axes, (a, b), strict=True))
    if [a.shape[k] for k in left] != [b.shape[k] for k in right]:
        raise ValueError(f"tensordot: axes {left} of shape {a.shape} do not match axes {right} of {b.shape}.")
    own = [left[right.index(k)] if k in right else a.ndim + k for k in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *own) if label not in left]
    return _finished(_contracted((a, list(range(a.ndim))), (b, own), kept), kept, (a, b))


@method
def dot(x: ArrayLike, y: ArrayLike, /, out: Result | None = None) -> Result:
    """The sum of products over the last axis of `x` and the second last of `y`, as `numpy.dot`.

    Examples
    --------
    >>> nf.dot([[1, 2], [3, 4]], [10, 1]).compute()
    array([12, 34])
    """
    a, b = together((x, y), "dot")
    return delivered(expression(tensordot(a, b, (-1, -min(b.ndim, 2)) if a.ndim and b.ndim else 0)), out)


def matmul(x: ArrayLike, y: ArrayLike, /) -> Array:
    """``x @ y`` by NumPy's rules, except that integers give 64 bits. Either may be sparse.

    Examples
    --------
    >>> nf.matmul(nf.coo([2.0], [[0, 1]], (2, 2)), [5.0, 7.0]).compute()
    array([14.,  0.])
    """
    a, b = together((x, y), "matmul")
    return a @ b


def _labels(text: str, rank: int) -> Labels:
    """Letters and, for the axes that an ellipsis covers, their places counted from its end."""
    before, dots, after = text.partition("...")
    covered = rank - len(before + after)
    if not all(map(str.isalpha, before + after)) or covered < 0 or (covered and not dots):
        raise ValueError(f"einsum: {text!r} does not name the axes of an array of rank {rank}.")
    return [*before, *range(-covered, 0), *after]


def _term(x: Array, labels: Labels) -> Term:
    """With the diagonal taken where a label repeats."""
    while twice := [label for label, count in Counter(labels).items() if count > 1]:
        axes = [k for k, label in enumerate(labels) if label == twice[0]][:2]
        if x.shape[axes[0]] != x.shape[axes[1]]:
            raise ValueError(f"einsum: {twice[0]!r} names axes of different lengths in shape {x.shape}.")
        x, labels = diagonal(x, 0, *axes), [*(a for k, a in enumerate(labels) if k not in axes), twice[0]]
    return x, labels


def einsum(
    subscripts: str, /, *operands: ArrayLike, dtype: DTypeLike | None = None, optimize: Any = None
) -> Array:
    """Einstein summation, as `numpy.einsum`, with the dtype of `vecdot`.

    The operands are contracted from left to right, whatever `optimize` is.

    Examples
    --------
    >>> nf.einsum("ij,j->i", [[1, 2], [3, 4]], [10, 1]).compute()
    array([12, 34])
    """
    if not isinstance(subscripts, str):
        raise TypeError("einsum takes its subscripts first, as text such as 'ij,jk->ik'.")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    given, texts = [asarray(x, dtype=dtype) for x in together(operands, "einsum")], inputs.split(",")
    if len(texts) != len(given):
        raise ValueError(f"einsum: {subscripts!r} names {len(texts)} arrays, and there are {len(given)}.")
    named = [_labels(text, x.ndim) for text, x in zip(texts, given, strict=True)]
    counts = Counter(label for labels in named for label in labels)
    if not arrow:
        output = "..." + "".join(
            sorted(a for a, count in counts.items() if isinstance(a, str) and count == 1)
        )
    covered = sum(isinstance(label, int) for label in counts)
    wanted = _labels(output, len(output.replace("...", "")) + covered)
    if len(set(wanted)) < len(wanted) or not set(wanted) <= set(counts):
        raise ValueError(f"einsum: each letter of the result {output!r} must be in an input, and not repeat.")
    term, *rest = map(_term, given, named)
    while rest:
        other = rest.pop(0)
        term = _contracted(term, other, [*wanted, *(label for _, own in rest for label in own)])
    result = _finished(term, wanted, given)
    return result if dtype is None else result.astype(dtype)
