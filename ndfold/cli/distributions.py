"""Quantiles, histograms and outliers of a tensor's finite values, or of their magnitudes if complex."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

import ndfold as nf
from ndfold.array import expression
from ndfold.cli.terminal import note, shortened
from ndfold.execution.entries import gathered, sparse_entries
from ndfold.ir.dtypes import is_exact
from ndfold.ir.indexing import Axes, volume

# Interquartile ranges beyond a quartile. For a normal distribution that is 28 standard deviations,
# which leaves room for the heavy tails of healthy weights.
FENCE = 20
MAX_DENSIFIED = 2**28  # elements of a sparse array that take seconds to visit

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class DistributionOptions:
    quantiles: tuple[float, ...] = ()
    bins: int = 0
    outliers: bool = False

    @property
    def fractions(self) -> list[float]:
        return sorted({*self.quantiles, 0.25, 0.75} if self.outliers else set(self.quantiles))


def distributions(
    tensors: dict[str, nf.Array], axes: dict[str, Axes], options: DistributionOptions
) -> dict[str, Distribution]:
    """The distribution of each tensor that can have one. Says on stderr why any other cannot."""
    found: dict[str, Distribution] = {}
    if options == DistributionOptions():
        return found
    for name, x in tensors.items():
        left_out = f"left out: the distribution of {shortened(name)}, since"
        if x.is_sparse and len(axes[name]) == x.ndim:
            try:
                found[name] = SparseDistribution(x, axes[name], options)
            except nf.MemoryLimitError:
                note(f"{left_out} its stored values do not fit in --memory-limit.")
        elif x.is_sparse and x.size > MAX_DENSIFIED:
            note(f"{left_out} with --axis that takes a visit to all {x.size:,} elements of a sparse array.")
        else:
            found[name] = Distribution(x.todense() if x.is_sparse else x, axes[name], options)
    return found


class Distribution:
    """A tensor's distribution, found in two steps. Each step gives the lazy arrays to compute next."""

    def __init__(self, x: nf.Array, axes: Axes, options: DistributionOptions) -> None:
        self.complex = x.dtype.kind == "c"
        self.x = abs(x.astype(np.complex128)) if self.complex else x
        self.axes, self.options = tuple(sorted(axes)), options
        self.finite = None if is_exact(x.dtype) else nf.isfinite(self.x)

    def first(self) -> dict[str, Any]:
        lazy = {}
        if self.options.fractions:
            lazy["quantiles"] = nf.quantile(self.x, self.options.fractions, self.axes, where=self.finite)
        if self.complex and volume(self.x.shape, self.axes):
            lazy["min"] = nf.min(self.x, self.axes, where=self.finite)
            lazy["max"] = nf.max(self.x, self.axes, where=self.finite)
        return lazy

    def second(self, known: dict[str, Any]) -> dict[str, Any]:
        """`known` is the tensor's statistics, and the results of the first step."""
        low, high = (np.asarray(known[key]).astype(np.float64) for key in ("min", "max"))
        lazy: dict[str, Any] = {}
        if self.options.bins:
            edges = _edges(low, high, self.options.bins)
            lazy["histogram"] = {"counts": self._counts(edges), "edges": edges}
        if self.options.outliers:
            quartiles = (known["quantiles"][self.options.fractions.index(q)] for q in (0.25, 0.75))
            below, above = _fences(*quartiles)
            some = ((low < below) | (high > above)).any()
            count = self._beyond(below, above) if some else np.zeros(low.shape, np.int64)
            lazy["outliers"] = {"count": count, "below": below, "above": above}
        return lazy

    def figures(self, known: dict[str, Any]) -> dict[str, Any]:
        """The figures that were wanted, from the results of both steps."""
        quantiles = {
            str(q): known["quantiles"][self.options.fractions.index(q)] for q in self.options.quantiles
        }
        others = {key: known[key] for key in ("histogram", "outliers") if key in known}
        return ({"quantiles": quantiles} if quantiles else {}) | others

    def _counts(self, edges: Floats) -> Any:
        if edges.ndim == 1:
            return np.zeros(self.options.bins, int) if np.isnan(edges[0]) else nf.histogram(self.x, edges)[0]
        # Each slice has edges of its own, so count its values from each edge up, and subtract.
        x, edges = self.x[..., None], np.expand_dims(edges, self.axes)
        lefts = np.concatenate([edges[..., :-1], edges[..., -1:] + np.inf], -1)
        reached = nf.count_nonzero(x >= lefts, self.axes)
        return reached[..., :-1] - reached[..., 1:]

    def _beyond(self, below: Floats, above: Floats) -> Any:
        below, above = (np.expand_dims(fence, self.axes) for fence in (below, above))
        return nf.count_nonzero((self.x < below) | (self.x > above), self.axes, where=self.finite)


class SparseDistribution(Distribution):
    """A distribution from the stored values, in memory, and the count of the rest, which may pass 2**63."""

    def __init__(self, x: nf.Array, axes: Axes, options: DistributionOptions) -> None:
        super().__init__(x, axes, options)
        found = sparse_entries(expression(self.x))
        assert found is not None
        stored, self.fill = gathered(*found).values.astype(np.float64), float(found[0].fill)
        self.implicit = x.size - len(stored) if math.isfinite(self.fill) else 0
        self.stored = stored[np.isfinite(stored)]
        self.stored.sort()

    def first(self) -> dict[str, Any]:
        known: dict[str, Any] = {"quantiles": np.array([self._quantile(q) for q in self.options.fractions])}
        return known | {"min": self._quantile(0), "max": self._quantile(1)}

    def _quantile(self, q: float) -> float:
        count = len(self.stored) + self.implicit
        if not count:
            return math.nan
        position = Fraction(str(q)) * (count - 1)
        low, high = (Fraction(self._ranked(rounded(position))) for rounded in (math.floor, math.ceil))
        return float(low + (high - low) * (position % 1))

    def _ranked(self, rank: int) -> float:
        before = int(np.searchsorted(self.stored, self.fill))
        if before <= rank < before + self.implicit:
            return self.fill
        return float(self.stored[rank if rank < before else rank - self.implicit])

    def _counts(self, edges: Floats) -> Any:
        if np.isnan(edges[0]):
            return np.zeros(self.options.bins, int)
        stored, fill = (np.histogram(each, edges)[0].astype(object) for each in (self.stored, [self.fill]))
        return stored + fill * self.implicit

    def _beyond(self, below: Floats, above: Floats) -> Any:
        count = int(np.count_nonzero((self.stored < below) | (self.stored > above)))
        return count + self.implicit if self.fill < below or self.fill > above else count


def _edges(low: Floats, high: Floats, bins: int) -> Floats:
    """Bins of one width along a new last axis. As in NumPy, a constant is given a range of 1."""
    margin = 0.5 * (low == high)
    low, high, part = (low - margin)[..., None], (high + margin)[..., None], np.arange(bins + 1) / bins
    with np.errstate(over="ignore", invalid="ignore"):
        edges = np.where(np.isfinite(high - low), low + (high - low) * part, low * (1 - part) + high * part)
    edges[..., -1:] = high
    bounded: Floats = np.minimum(edges, high)
    return bounded


def _fences(lower: Floats, upper: Floats) -> tuple[Floats, Floats]:
    """The limits beyond which a value is an outlier, or NaN if equal quartiles give no scale to judge by."""
    with np.errstate(over="ignore"):
        reach = np.where(upper > lower, FENCE * (upper - lower), np.nan)
        return np.asarray(lower - reach), np.asarray(upper + reach)
