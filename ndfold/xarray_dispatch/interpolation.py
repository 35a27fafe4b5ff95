"""xarray's linear and nearest `interp`, as lists of positions and a weighted sum.

xarray leaves the work to SciPy's `interp1d` along one dimension, and to its `interpn` at points. They give a
point that lies on the grid different neighbours, and so spread a gap differently. Each is followed here.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray
from dask.base import compute
from numpy.typing import NDArray
from xarray.core import missing

from ndfold.xarray_dispatch.variables import is_at_hand, is_lazy

Function = Callable[..., Any]

_CORNER = "__corner__"


class Axis(NamedTuple):
    """A dimension's coordinate and the points that are wanted along it, as floats of one dtype."""

    grid: NDArray[Any]
    points: xarray.Variable


def interpolated(
    original: Function, given: Any, coordinates: Mapping[Hashable, Any], *, method: str, kwargs: Any
) -> Any:
    """`coordinates` has the old and the new coordinate of each dimension."""
    fill = kwargs.get("fill_value", np.nan)
    extrapolates = fill is None if len(coordinates) > 1 else isinstance(fill, str) and fill == "extrapolate"
    is_known = (
        method in ("linear", "nearest")
        and kwargs.keys() <= {"fill_value", "bounds_error"}
        and kwargs.get("bounds_error", False) is False
        and (extrapolates or isinstance(fill, int | float))
    )
    if not (is_known and is_lazy(given) and (axes := _axes(coordinates))):
        return original(given, coordinates, method=method, kwargs=kwargs)
    values = given.astype(np.float64) if given.dtype.kind in "biu" else given
    found = _nearest(values, axes) if method == "nearest" else _linear(values, axes)
    for grid, points in axes.values():
        if not extrapolates and (is_outside := (points < grid[0]) | (points > grid[-1])).any():
            found = found.where(~is_outside, fill)
    for _, points in axes.values():
        if points.isnull().any():
            found = found.where(points.notnull())
    return xarray.Variable(found.dims, found.data.astype(values.dtype), given.attrs)


def _axes(coordinates: Mapping[Hashable, Any]) -> dict[Hashable, Axis] | None:
    """None unless every coordinate is at hand and holds numbers or times, and every old one ascends."""
    if not all(is_at_hand(each.data) for pair in coordinates.values() for each in pair):
        return None
    pairs = [[each.data for each in pair] for pair in coordinates.values()]
    loaded, axes = compute(*pairs, scheduler="sync", optimize_graph=False), {}
    for (dim, pair), data in zip(coordinates.items(), loaded, strict=True):
        old, new = (xarray.Variable(each.dims, values) for each, values in zip(pair, data, strict=True))
        [old], [new] = missing._floatize_x([old], [new])
        if not ({old.dtype.kind, new.dtype.kind} <= set("iuf") and old.size > 1 and new.size):
            return None
        dtype = np.float32 if len(coordinates) == 1 and old.dtype == new.dtype == np.float32 else np.float64
        grid = old.values.astype(dtype)
        if not (np.diff(grid) > 0).all():
            return None
        axes[dim] = Axis(grid, new.astype(dtype))
    return axes


def _nearest(values: xarray.Variable, axes: Mapping[Hashable, Axis]) -> xarray.Variable:
    """A point that lies halfway takes the lower position."""
    positions = {
        dim: xarray.Variable(points.dims, np.searchsorted(grid[:-1] / 2 + grid[1:] / 2, points.values))
        for dim, (grid, points) in axes.items()
    }
    return values.isel(positions)


def _linear(values: xarray.Variable, axes: Mapping[Hashable, Axis]) -> xarray.Variable:
    """The corners of each point's cell lie along a new dimension, so that one read takes them all."""
    positions, weights = {}, []
    corners = np.arange(2 ** len(axes))
    for bit, (dim, (grid, points)) in enumerate(axes.items()):
        high = np.searchsorted(grid[1:-1], points.values, "left" if len(axes) == 1 else "right") + 1
        low = high - 1
        share = (points.values - grid[low]) / (grid[high] - grid[low])
        if values.ndim == 1 and values.dtype == grid.dtype == np.float64:
            # SciPy hands a series to `numpy.interp`, where a point on the grid has no neighbour.
            low, high = np.where(share == 1, high, low), np.where(share == 0, low, high)
        is_high, dims = corners >> bit & 1, (_CORNER, *points.dims)
        positions[dim] = xarray.Variable(dims, np.stack([low, high])[is_high])
        weights.append(xarray.Variable(dims, np.stack([1 - share, share])[is_high]))
    return (values.isel(positions) * math.prod(weights)).sum(_CORNER, skipna=False)
