"""NumPy's functions that place values among known points: `digitize`, `interp`, and joint histograms."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from ndfold.api import elementwise, indexing, rearranging
from ndfold.api.sets import are_few_numbers
from ndfold.array import Array, ArrayLike, as_lazy, expression
from ndfold.array.sorting import comparable
from ndfold.array.summaries import binned, label_totals
from ndfold.interop.intake import numpy_array
from ndfold.ir.dtypes import C128, F64, I64, floating
from ndfold.numpy_dispatch.calling import Function
from ndfold.reductions.tables import Interpolate


def _real(x: ArrayLike, owner: str) -> Array:
    values = as_lazy(x)
    if values.dtype.kind == "c":
        raise TypeError(f"{owner} is not defined for {values.dtype}. Take the real part or the magnitude.")
    return comparable(values)


def _digitize(x: ArrayLike, /, bins: ArrayLike, right: bool = False) -> Array:
    values, edges = _real(x, "digitize"), numpy_array(bins, "bins")
    falls = np.digitize(np.nan, edges) < len(edges)  # NaN is the largest. This also checks the edges
    edges = edges[::-1] if falls else edges
    if are_few_numbers(edges, values):  # they are counted from the top, so that NaN lies beyond every edge
        above = ((values <= edge if right else values < edge).astype(np.uint8) for edge in edges)
        passed: Array = (len(edges) - reduce(operator.add, above)).astype(I64)
    else:
        passed = as_lazy(edges).searchsorted(values, "left" if right else "right")
    return len(edges) - passed if falls else passed


def _interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    /,
    left: ArrayLike = None,
    right: ArrayLike = None,
    period: float | None = None,
) -> Any:
    values, points, heights = _real(x, "interp").astype(F64), _real(xp, "interp").astype(F64), as_lazy(fp)
    if points.ndim != 1 or points.shape != heights.shape or not points.size:
        raise ValueError(
            f"interp needs xp and fp of one length, not shapes {points.shape} and {heights.shape}."
        )
    if period is not None:
        if not (period := abs(period)):
            raise ValueError("interp: period cannot be 0.")
        values, points, left, right = values % period, points % period, None, None
        order = points.argsort()
        points, heights = (indexing.take_along_axis(each, order) for each in (points, heights))
        points = rearranging.concat([points[-1:] - period, points, points[:1] + period])
        heights = rearranging.pad(heights, 1, "wrap")

    def through(part: Array) -> Array:
        return Array(Interpolate().applied(*map(expression, (points, values, part.astype(F64)))))

    found: Any = through(heights.real)
    if heights.dtype.kind == "c":
        found = found.astype(C128)
        found.imag[...] = through(heights.imag)
    for end, is_beyond in (left, values < points[0]), (right, values > points[-1]):
        found = found if end is None else elementwise.where(is_beyond, end, found)
    return found


def _bins(column: Array, bins: Any, ends: Any) -> tuple[Array, Any]:
    """The edges along one axis, and each value's bin or -1."""
    given = numpy_array(bins, "bins")
    if given.ndim or ends is not None or given < 1:
        [given] = np.histogramdd(np.empty((0, 1)), [given[()]], [ends])[1]
    edges, labels = binned(expression(column), None, given, None)
    if labels is not None:
        return Array(edges), Array(labels)
    found = Array(edges)[:-1].searchsorted(column, "right") - 1
    return Array(edges), elementwise.where(column <= given[-1], found, -1)


def _histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: ArrayLike = None
) -> tuple[Array, list[Array]]:
    if not isinstance(sample, list | tuple):
        sample = [sample] if np.ndim(sample) == 1 else as_lazy(sample).T
    columns = [_real(each, "histogramdd") for each in sample]
    scales = None if weights is None else _real(weights, "histogramdd").astype(F64)
    if len(shapes := {x.shape for x in [*columns, scales] if x is not None}) != 1 or columns[0].ndim != 1:
        raise ValueError(
            f"A histogram's coordinates and weights must be vectors of one length, not {shapes}."
        )
    each_bins = list(bins) if np.iterable(bins) else [bins] * len(columns)
    each_range = [None] * len(columns) if range is None else range
    if not len(each_bins) == len(each_range) == len(columns):
        raise ValueError(f"bins and range must have an entry for each of the {len(columns)} coordinates.")
    dtype, flat, edges = floating(np.result_type(*(x.dtype for x in columns))), as_lazy(0), []
    for column, *how in zip(columns, each_bins, each_range, strict=True):
        own, labels = _bins(column.astype(dtype), *how)
        flat = as_lazy(elementwise.where((flat < 0) | (labels < 0), -1, flat * (len(own) - 1) + labels))
        edges.append(own)
    shape = tuple(len(own) - 1 for own in edges)
    totals = label_totals(
        Array, expression(flat), math.prod(shape), None if scales is None else expression(scales)
    )
    counts = totals.astype(F64).reshape(shape)
    if density:
        counts = counts / counts.sum()
        for axis, own in enumerate(reversed(edges)):
            counts = counts / (own[1:] - own[:-1])[(..., *[None] * axis)]
    return counts, edges


def _histogram2d(
    x: ArrayLike,
    y: ArrayLike,
    /,
    bins: Any = 10,
    range: Any = None,
    density: Any = None,
    weights: ArrayLike = None,
) -> tuple[Array, ...]:
    is_shared = np.iterable(bins) and len(list(bins)) != 2  # one list of edges serves both
    counts, edges = _histogramdd([x, y], [bins, bins] if is_shared else bins, range, density, weights)
    return counts, *edges


BINNING: dict[Function, Function] = {
    np.digitize: _digitize,
    np.interp: _interp,
    np.histogramdd: _histogramdd,
    np.histogram2d: _histogram2d,
}
