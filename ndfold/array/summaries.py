"""Summaries of an array's values: histograms, and `describe`'s statistics from one read."""

from __future__ import annotations

import operator
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ndfold.array.base import ArrayBase, ArrayLike, Axis, check_unpacking, expression
from ndfold.array.computing import computed
from ndfold.array.elementwise import Elementwise
from ndfold.array.forms import checked_count
from ndfold.array.reductions import Reductions, mask_of
from ndfold.execution.pinning import keep_values
from ndfold.forms.bins import MOST_COMPARED, EvenBins, compared_labels
from ndfold.forms.groups import Groups
from ndfold.interop.intake import numpy_array
from ndfold.ir import dtypes, node
from ndfold.ir.dtypes import F64, I64, is_exact
from ndfold.ir.functions import widened
from ndfold.ir.indexing import MAX_SIZE, checked_axes, volume
from ndfold.ir.node import Expr, broadcast, cast
from ndfold.ir.operations import indexed, narrowed, operate
from ndfold.ir.ops import Op
from ndfold.reductions import extremes, order
from ndfold.reductions.apply import reduced

ArrayT = TypeVar("ArrayT", bound="Summaries")

_BINWISE = (..., None)  # the bins are one more axis


class Summaries(Elementwise, Reductions):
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
        edges, labels = binned(data, mask, numpy_array(bins, "bins"), range)
        scales = None if weights is None else broadcast(expression(weights, "weights"), data.shape)
        if labels is None:
            result = type(self)(_searched(data, edges, mask, scales))
        else:
            labels = labels if mask is None else node.where(mask, labels, -1)
            result = label_totals(type(self), labels, edges.shape[0] - 1, scales)
        if density:
            widths = indexed(edges, np.s_[1:]) - indexed(edges, np.s_[:-1])
            result = result / type(self)(cast(widths, F64)) / result.sum()
        return result, type(self)(edges)

    def bincount(self, weights: ArrayLike = None, minlength: int = 0) -> Self:
        """How often each of 0, 1, 2 and so on is in a vector, as `numpy.bincount` counts them.

        The vector is read now for its largest value, which sets the shape. To name the length instead,
        use ``weights.groupby(x, groups=n).sum()``.

        Parameters
        ----------
        x : array_like of int
        weights : array_like, optional
            What each element counts for. The result is then float64.
        minlength : int
            The least length of the result.

        Examples
        --------
        >>> nf.bincount([0, 3, 1, 1]).compute()
        array([1, 2, 0, 1])
        """
        minlength, scales = checked_count(minlength, "minlength", 0), None
        if not is_exact(self.dtype):
            raise TypeError(f"bincount counts integers, not {self.dtype}. Use histogram.")
        if weights is not None:
            scales = narrowed(expression(weights, "weights"), F64, "weights")
        if self.ndim != 1 or (scales is not None and scales.shape != self.shape):
            raise ValueError(f"bincount needs a vector, and weights of its shape. It has shape {self.shape}.")
        low, high = 0, -1
        if self.size:
            check_unpacking(self)
            keep_values([self._expr], [] if scales is None else [scales])
            low, high = map(int, computed([self.min(), self.max()]))
        if low < 0:
            raise ValueError(f"bincount counts integers from 0, and one is {low}.")
        return label_totals(type(self), self._expr, checked_count(max(high + 1, minlength), "x", 0), scales)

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


def binned(x: Expr, mask: Expr | None, bins: NDArray[Any], ends: Any) -> tuple[Expr, Expr | None]:
    """A histogram's edges, and each element's bin unless that takes a search."""
    is_count = not bins.ndim and bins >= 1
    if is_count and ends is not None and any(isinstance(end, ArrayBase) for end in ends):
        low, high = (widened(expression(end, "range")) for end in ends)
        dtype = node.common_dtype(low, high)
        low, high = cast(low, dtype), cast(high, dtype)
    elif is_count and ends is None and 0 not in x.shape:
        low, high = _extremes(x, mask)
    else:
        edges = np.array(np.histogram_bin_edges(np.empty(0, x.dtype), bins[()], ends))
        if matched := EvenBins.matching(edges, ends if is_count else None):
            return expression(edges), matched.labels(x)
        return expression(edges), compared_labels(x, edges) if len(edges) <= MOST_COMPARED else None
    even = EvenBins.between(low, high, operator.index(bins))
    return even.edges(), even.labels(x)


def label_totals(kind: type[ArrayT], labels: Expr, bins: int, weights: Expr | None) -> ArrayT:
    """The number of elements that have each label, or the sum of their weights."""
    terms = broadcast(node.const(True, dtypes.BOOL), labels.shape) if weights is None else weights
    labels, terms = (x if x.shape else indexed(x, None) for x in (labels, terms))
    groups: Any = Groups(labels.shape, checked_axes(None, len(labels.shape)), labels, bins, None)
    return kind(terms).count_nonzero(groups) if weights is None else kind(terms).sum(groups)


def _searched(x: Expr, edges: Expr, mask: Expr | None, weights: Expr | None) -> Expr:
    """The totals of many uneven bins."""
    given = [indexed(x, _BINWISE), indexed(edges, np.s_[:-1]), indexed(edges, -1)]
    given += [] if weights is None else [indexed(weights, _BINWISE)]
    reduction = order.Histogram(I64 if weights is None else dtypes.summed(weights.dtype))
    mask = None if mask is None else indexed(mask, _BINWISE)
    return reduced(reduction, given, mask, checked_axes(None, len(x.shape)), keepdims=False)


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
