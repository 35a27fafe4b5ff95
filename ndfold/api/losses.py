"""Comparing logits with labels, and with other logits."""

from __future__ import annotations

import numpy as np

from ndfold.array import Array, ArrayLike, expression
from ndfold.ir import dtypes
from ndfold.ir.dtypes import F64, I64
from ndfold.ir.functions import equal, maximum
from ndfold.ir.indexing import broadcast_shapes, checked_axis
from ndfold.ir.node import broadcast, cast, common_dtype, scalar, where
from ndfold.ir.operations import indexed
from ndfold.reductions.apply import reduced
from ndfold.reductions.entropies import CrossEntropy
from ndfold.reductions.sums import Sum


def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, axis: int = -1, *, ignore_index: int | None = None
) -> Array:
    """The cross-entropy loss, -log softmax(logits)[label], of each slice along `axis`, in nats.

    Parameters
    ----------
    logits : array_like
        A class whose logit is -inf has probability 0.
    labels : array_like of int
        The shape of `logits` without `axis`. A label that is out of range raises `IndexError`.
    axis : int
    ignore_index : int, optional
        A label that marks padding, such as -100. Its loss is 0.

    Examples
    --------
    >>> nf.cross_entropy([[0.0, 0.0, -np.inf], [5.0, -np.inf, -np.inf]], [1, 0]).compute()
    array([0.69314718, 0.        ])
    """
    x, given = expression(logits, "logits"), expression(labels, "labels")
    axis = checked_axis(axis, len(x.shape))
    if given.dtype.kind not in "iu":
        raise TypeError(f"labels must be integers, not {given.dtype}.")
    if given.shape != (shape := x.shape[:axis] + x.shape[axis + 1 :]):
        raise ValueError(f"labels has shape {given.shape}, and logits of shape {x.shape} need {shape}.")
    given = cast(given, I64)
    ignored = None if ignore_index is None else equal(given, scalar(ignore_index, I64))
    classes = given if ignored is None else where(ignored, 0, given)
    classes = indexed(classes, (*[slice(None)] * axis, None))
    loss = reduced(CrossEntropy(), [x, classes], None, axis, keepdims=False)
    return Array(loss if ignored is None else where(ignored, 0, loss))


def kl_divergence(logits_p: ArrayLike, logits_q: ArrayLike, axis: int = -1) -> Array:
    """The Kullback-Leibler divergence in nats, Σ p log(p / q), where p and q are the logits' softmax.

    A class that p masks with -inf adds nothing, and one that only q masks gives inf. It is
    computed in float64, since the terms of two close distributions nearly cancel.

    Examples
    --------
    >>> nf.kl_divergence([0.0, -np.inf], [0.0, 0.0]).compute()
    np.float64(0.6931471805599453)
    """
    given = [expression(logits_p, "logits_p"), expression(logits_q, "logits_q")]
    shape, dtype = broadcast_shapes(x.shape for x in given), dtypes.floating(common_dtype(*given))
    if dtype.kind == "c":
        raise TypeError(f"kl_divergence is not defined for {dtype}.")
    axis = checked_axis(axis, len(shape))
    p, q = (Array(broadcast(cast(x, F64), shape)) for x in given)
    log_p, log_q = expression(p.log_softmax(axis)), expression(q.log_softmax(axis))
    ratio = log_p - log_q
    term = where(equal(ratio, np.inf), np.inf, expression(p.softmax(axis)) * ratio)
    total = reduced(Sum(), [where(equal(log_p, -np.inf), 0.0, term)], None, axis, keepdims=False)
    return Array(cast(maximum(total, 0.0), dtype))
