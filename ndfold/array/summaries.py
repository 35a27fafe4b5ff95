"""Summaries of an array's values: a histogram, and `describe`'s statistics from one read."""

from __future__ import annotations

import operator
from typing import Any, Self, TypeVar

import numpy as np

from ndfold.array.base import ArrayBase, ArrayLike, Axis, expression
from ndfold.array.computing import computed
from ndfold.array.elementwise import Elementwise
from ndfold.array.reductions import Reductions, mask_of
from ndfold.interop.intake import numpy_array
from ndfold.ir import dtypes, node
from ndfold.ir.dtypes import F64, I64, is_exact
from ndfold.ir.functions import equal, isfinite, widened
from ndfold.ir.indexing import MAX_SIZE, checked_axes, volume
from ndfold.ir.node import Expr, broadcast, cast, require, scalar
from ndfold.ir.operations import indexed, operate, positions
from ndfold.ir.ops import Op
from ndfold.reductions import extremes, order
from ndfold.reductions.apply import reduced

ArrayT = TypeVar("ArrayT", bound="Summaries")

_BINWISE = (..., None)  # the bins are one more axis


class Summaries(Elementwise, Reductions):
    __slots__ = ()

    def histogram(
        self,
        bins: int | ArrayLike = 10,
        range: tuple[ArrayLike, ArrayLike] | None = None,
        density: bool = False,
        weights: ArrayLike = None,
        *,
        where: ArrayLike = None,
        skipna: bool = False,
    ) -> tuple[Self, Self]:
        """The counts and the edges that `numpy.histogram` gives.

        Parameters
        ----------
        x : array_like
        bins : int or array_like
            How many bins of one width, or their edges.
        range : (float, float), optional
            The first and the last edge. By default they are the data's extremes, which takes one more
            read, and raises `ValueError` if those are not finite.
        density : bool
            Scale the result so that it integrates to 1.
        weights : array_like, optional
            What each element counts for. It is broadcast to `x`.
        where : array_like of bool, optional
        skipna : bool
            Find the range without NaN, which falls in no bin.

        Examples
        --------
        >>> nf.compute(*nf.histogram([0, 1, 1, 4], bins=2))
        (array([3, 1]), array([0., 2., 4.]))
        """
        data = self._expr
        if data.dtype.kind == "c":
            raise TypeError(
                f"histogram is not defined for {data.dtype}. Take the real part or the magnitude."
            )
        if isinstance(bins, str):
            raise TypeError(f"bins must be a number or a list of edges, not {bins!r}.")
        data = cast(data, np.dtype("u1")) if data.dtype == dtypes.BOOL else data
        data = data if is_exact(data.dtype) else widened(data)
        mask = mask_of([data], where, skipna)
        bins = numpy_array(bins, "bins")
        if (
            not bins.ndim
            and bins >= 1
            and range is not None
            and any(isinstance(end, ArrayBase) for end in range)
        ):
            ends = [widened(expression(end, "range")) for end in range]
            edges = _edges(*(cast(end, node.common_dtype(*ends)) for end in ends), bins=operator.index(bins))
        elif not bins.ndim and bins >= 1 and range is None and 0 not in data.shape:
            edges = _edges(*_extremes(data, mask), bins=operator.index(bins))
        else:
            edges = expression(np.array(np.histogram_bin_edges(np.empty(0, data.dtype), bins[()], range)))
        given = [indexed(data, _BINWISE), indexed(edges, np.s_[:-1]), indexed(edges, -1)]
        if weights is not None:
            given.append(indexed(broadcast(expression(weights, "weights"), data.shape), _BINWISE))
        reduction = order.Histogram(I64 if weights is None else dtypes.summed(given[-1].dtype))
        axes = checked_axes(None, len(data.shape))
        counts = reduced(
            reduction, given, None if mask is None else indexed(mask, _BINWISE), axes, keepdims=False
        )
        result = type(self)(counts)
        if density:
            result = result / type(self)(cast(indexed(edges, np.s_[1:]) - given[1], F64)) / result.sum()
        return result, type(self)(edges)

    def describe(self, axis: Axis = None, *, scheduler: Any = None) -> dict[str, Any]:
        """Compute an array's summary statistics, in one read.

        Returns
        -------
        dict
            ``count`` is the number of elements, and ``nan``, ``inf`` and ``zeros`` say how many are
            those. ``min``, ``max``, ``absmax``, ``mean``, ``std`` and ``norm2`` are of the finite
            ones, so that a single NaN does not hide the rest. What has no value is NaN.
            From 2**63 elements on, ``count`` and ``zeros`` are floats.

        Examples
        --------
        >>> stats = nf.describe([3.0, np.nan, 4.0])
        >>> int(stats["count"]), int(stats["nan"]), float(stats["mean"]), float(stats["norm2"])
        (3, 1, 3.5, 5.0)
        """
        lazy = statistics(self, axis)
        return dict(zip(lazy, computed(lazy.values(), scheduler=scheduler), strict=True))


def _extremes(x: Expr, mask: Expr | None) -> tuple[Expr, Expr]:
    x = widened(x)
    low, high = (reduced(each, [x], mask, None, keepdims=False) for each in (extremes.Min(), extremes.Max()))
    if mask is not None:  # NumPy's range for no data
        some = reduced(extremes.Max(), [mask], None, None, keepdims=False)
        low, high = node.where(some, low, 0), node.where(some, high, 1)
    return low, high


def _edges(*ends: Expr, bins: int) -> Expr:
    """What `numpy.linspace` makes between two ends."""
    (low, high), dtype = ends, ends[0].dtype
    message = "histogram: the range is reversed or not finite. Give range=, or where=nf.isfinite(x)."
    low = require(isfinite(low) & isfinite(high) & (low <= high), low, ValueError, message)
    margin = node.where(equal(low, high), scalar(0.5, dtype), 0)
    low, high, count = low - margin, high + margin, scalar(bins, dtype)
    index = positions((bins + 1,))
    turns, step = cast(index, dtype), (high - low) / count
    edges = node.where(equal(step, 0), turns / count * (high - low), turns * step) + low
    edges = node.where(isfinite(step), edges, low * (1 - turns / count) + high * (turns / count))
    return node.where(equal(index, scalar(bins, I64)), high, edges)


def statistics(x: ArrayT, axis: Axis = None) -> dict[str, ArrayT]:
    """What `describe` computes, still lazy."""
    count = volume(x.shape, checked_axes(axis, x.ndim))
    finite = None if is_exact(x.dtype) else type(x)(operate(Op.ISFINITE, x._expr))
    mean = x.mean(axis, where=finite)

    def full(value: float) -> ArrayT:
        return type(x)(broadcast(expression(value), mean.shape))

    ordered = count and x.dtype.kind != "c"
    if count > MAX_SIZE:  # only a sparse array is so large
        total = full(float(count))
        zeros = total - x.count_nonzero(axis)
    else:
        total, zeros = full(count), x.match_condition("eq", 0, axis=axis)
    return {
        "count": total,
        "nan": x.match_condition("nan", axis=axis),
        "inf": type(x)(operate(Op.ISINF, x._expr) & ~operate(Op.ISNAN, x._expr)).count_nonzero(axis),
        "zeros": zeros,
        "min": x.min(axis, where=finite) if ordered else full(np.nan),
        "max": x.max(axis, where=finite) if ordered else full(np.nan),
        "absmax": x.absmax(axis, where=finite),
        "mean": mean,
        "std": x.std(axis, where=finite),
        "norm2": x.norm2(axis, where=finite),
    }
