"""Sums of products: `dot`, `matmul`, `tensordot` and `einsum`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ndfold.api.creation import asarray
from ndfold.api.from_methods import function_of
from ndfold.api.rearranging import array_list, diagonal
from ndfold.array import Array, ArrayLike, array_of, expression
from ndfold.array.products import Labels, Term, contract_axes, contract_terms, result_of
from ndfold.forms.views import reduced_along
from ndfold.ir.dtypes import DType, is_exact, summed
from ndfold.ir.node import common_dtype
from ndfold.reductions.sums import WideSum

dot = function_of(Array.dot, lambda x: array_of(x, "dot"))


def tensordot(x: ArrayLike, y: ArrayLike, /, axes: int | Sequence[Any] = 2) -> Array:
    """The sum of products over pairs of axes, with the dtype of `vecdot`.

    `axes` is a pair: some axes of `x`, and as many of `y`. A number n means the last n axes of `x` and the
    first n of `y`.

    Examples
    --------
    >>> nf.tensordot([[1, 2], [3, 4]], [10, 1], axes=(0, 0)).compute()
    array([13, 24])
    """
    a, b = array_list((x, y), "tensordot")
    return contract_axes(a, b, axes)


def matmul(x: ArrayLike, y: ArrayLike, /) -> Array:
    """``x @ y`` by NumPy's rules, except that integers give 64 bits. Either may be sparse.

    Examples
    --------
    >>> nf.matmul(nf.coo([2.0], [[0, 1]], (2, 2)), [5.0, 7.0]).compute()
    array([14.,  0.])
    """
    a, b = array_list((x, y), "matmul")
    return a @ b


def _labels(text: str, rank: int) -> Labels:
    """A label for each axis: its letter or, within an ellipsis, its position counted from the end."""
    before, dots, after = text.partition("...")
    covered = rank - len(before + after)
    if not all(map(str.isalpha, before + after)) or covered < 0 or (covered and not dots):
        raise ValueError(f"einsum: {text!r} does not name the axes of an array of rank {rank}.")
    return [*before, *range(-covered, 0), *after]


def _term(x: Array, labels: Labels) -> Term[Array]:
    """`x` and its labels as a term, with the diagonal taken where a label repeats."""
    while twice := [label for label, count in Counter(labels).items() if count > 1]:
        axes = [k for k, label in enumerate(labels) if label == twice[0]][:2]
        if x.shape[axes[0]] != x.shape[axes[1]]:
            raise ValueError(f"einsum: {twice[0]!r} names axes of different lengths in shape {x.shape}.")
        x, labels = diagonal(x, 0, *axes), [*(a for k, a in enumerate(labels) if k not in axes), twice[0]]
    return x, labels


def _summed_alone(term: Term[Array], users: Counter[Any], working: DType) -> Term[Array]:
    """A term, summed over the labels that it alone has. The sum is not rounded to the term's own dtype."""
    x, labels = term
    if axes := tuple(k for k, label in enumerate(labels) if users[label] == 1):
        x = x.astype(working) if x.dtype.kind in "iu" or is_exact(working) else x
        x = Array(reduced_along(WideSum(), [expression(x)], None, axes, keepdims=False))
    return x, [label for label in labels if users[label] > 1]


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
    given, texts = [asarray(x, dtype=dtype) for x in array_list(operands, "einsum")], inputs.split(",")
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
    terms, common = list(map(_term, given, named)), common_dtype(*map(expression, given))
    working = common if set(wanted) == set(counts) else summed(common)
    users = Counter([*wanted, *(label for _, labels in terms for label in labels)])
    term, *rest = (_summed_alone(each, users, working) for each in terms)
    if len(rest) > 1:  # the first product must not wrap or round in a narrower dtype
        term = term[0].astype(np.promote_types(term[0].dtype, working)), term[1]
    while rest:
        other = rest.pop(0)
        term = contract_terms(term, other, [*wanted, *(label for _, own in rest for label in own)])
    result = result_of((term[0].astype(working), term[1]), wanted, given)
    return result if dtype is None else result.astype(dtype)
