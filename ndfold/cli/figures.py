"""What `ndfold describe` finds out about tensors. All of them are planned together."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import ndfold as nf
from ndfold.array import expression
from ndfold.array.summaries import statistics
from ndfold.cli import stacks
from ndfold.cli.distributions import DistributionOptions, distributions
from ndfold.ir.indexing import MAX_RANK, MAX_SIZE, Axes, Shape, volume
from ndfold.ir.operations import source
from ndfold.ir.ops import Op
from ndfold.storage.joined import Joined

Figures = dict[str, Any]


class Row(NamedTuple):
    """A tensor or one slice of it, with figures that are Python's own numbers."""

    name: str
    shape: Shape
    dtype: str
    figures: Figures


@dataclass
class TensorSummary:
    """Each of the `figures` has a value for each slice along `axes`."""

    x: nf.Array
    axes: Axes
    figures: Figures

    def rows(self, name: str) -> Iterator[Row]:
        """A slice is named as it is indexed, such as ``weight[:, 3]``."""
        shape = tuple(n for axis, n in enumerate(self.x.shape) if axis in self.axes)
        kept = [n for axis, n in enumerate(self.x.shape) if axis not in self.axes]
        for index in np.ndindex(*kept):
            places = iter(index)
            key = ", ".join(":" if axis in self.axes else str(next(places)) for axis in range(self.x.ndim))
            label = f"{name}[{key}]" if index else name
            yield Row(label, shape, self.x.dtype.name, listed(self.figures, index))


def listed(figures: Figures, index: tuple[int, ...] = ()) -> Figures:
    """The figures as Python's numbers and lists, for the slice at `index` or else for all slices."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return listed(value, index)
        return value[(*index, ...)].tolist() if hasattr(value, "dtype") else value

    return {key: plain(value) for key, value in figures.items()}


def described(
    tensors: dict[str, nf.Array], chosen: dict[str, Axes] | None, options: DistributionOptions
) -> dict[str, TensorSummary]:
    """One computation finds the moments and the quantiles. Histograms need those, and take a second."""
    axes = chosen or {name: frozenset(range(x.ndim)) for name, x in tensors.items()}
    groups = stacks.grouped({name: _form(x) if chosen is None else None for name, x in tensors.items()})
    lazy = [_statistics([tensors[name] for name in group], axes[group[0]]) for group in groups]
    spreads = distributions(tensors, axes, options)
    computed, first = nf.compute(lazy, {name: spread.first() for name, spread in spreads.items()})

    moments = stacks.by_name(groups, computed)
    found = {name: _completed(x, axes[name], moments[name]) for name, x in tensors.items()}
    [second] = nf.compute(
        {name: spread.second(found[name] | first[name]) for name, spread in spreads.items()}
    )
    for name, spread in spreads.items():
        found[name] |= spread.figures(first[name] | second[name])
    return {name: TensorSummary(x, axes[name], found[name]) for name, x in tensors.items()}


def _form(x: nf.Array) -> Hashable | None:
    """Equal for tensors that can be stacked. A checkpoint repeats a few shapes, so each is planned once."""
    expr = expression(x)
    plain = expr.op is Op.SOURCE and not (expr.attr.sparse or expr.attr.storage_chunks)
    return (x.shape, x.dtype, expr.attr.strides) if plain and x.size > 1 and x.ndim < MAX_RANK else None


def _statistics(group: list[nf.Array], axes: Axes) -> dict[str, nf.Array]:
    x, reduced = group[0], tuple(sorted(axes))
    if len(group) > 1:
        x = nf.Array(source(Joined([expression(each).attr for each in group], 0, stack=True)))
        reduced = tuple(axis + 1 for axis in reduced)
    lazy = statistics(x, reduced)
    del lazy["count"]
    if volume(x.shape, reduced) > MAX_SIZE:
        lazy["nonzero"] = nf.count_nonzero(x, reduced)
    return lazy


def _completed(x: nf.Array, axes: Axes, values: Figures) -> Figures:
    count = volume(x.shape, axes)
    figures = {"count": count} | values
    if "nonzero" in figures:  # Python's integers are exact where NumPy's end
        figures["zeros"] = np.asarray(count - np.asarray(figures.pop("nonzero")).astype(object), object)
    if x.is_sparse and len(axes) == x.ndim:
        nnz = x.nnz
        figures |= {"nnz": nnz, "density": nnz / count if count else math.nan}
    return figures
