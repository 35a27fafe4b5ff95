"""Ruling out, by one matrix product, the rows that cannot be among a query's nearest.

The product is rounded, but its error has a bound. A row is ruled out only if k others are sure to be nearer.
"""

from __future__ import annotations

import array
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.backends.llvm import jit
from ndfold.backends.llvm.screen_kernels import I16, OVERRUN, ROWS, CodingKernel, ScreenKernel
from ndfold.backends.score_bounds import LEAST_SQUARE, PANEL, SEGMENT, Bounds
from ndfold.backends.workspace import WORKSPACE, aligned
from ndfold.ir.dtypes import F32, F64, I32, U64, DType

Tile = NDArray[Any]
Allocator = Callable[[tuple[int, ...], DType], Tile]

BAND = 341 * ROWS  # rows whose products with a panel stay in the cache
BATCH_VALUES, BATCH_PAIRS, BATCH_QUERIES = 2**20, 2**23, 2**14  # the most in one batch of several panels
SAMPLED_ROWS = 9


class _Factor(NamedTuple):
    """Vectors as the product takes them. The first two rows of `measures` are squares and lengths."""

    values: Tile
    measures: Tile


class Candidates(NamedTuple):
    """The rows that may be among the nearest of each query."""

    marks: Tile  # for each panel and row, a word with a bit for each query
    counts: Tile  # for each query, at least as many as it has
    lasts: Tile  # its row, where that count is 1

    def listed(self, is_wanted: Tile, most: int) -> Iterator[tuple[Tile, Tile]]:
        """Each candidate's query and its row, for as many queries at a time as have about `most`.

        The rows of one query ascend.
        """
        wanted = np.flatnonzero(is_wanted)
        totals = self.counts[wanted].cumsum() // most
        for some in np.split(wanted, np.flatnonzero(totals[1:] != totals[:-1]) + 1) if len(wanted) else ():
            start, stop = some[0] // PANEL, some[-1] // PANEL + 1
            octets = (self.marks[start:stop] & _words(some - start * PANEL, stop - start)).view(np.uint8)
            marked = np.flatnonzero(octets != 0)
            bits = np.flatnonzero(np.unpackbits(octets.take(marked), bitorder="little").view(bool))
            places = marked[bits >> 3] << 3 | bits & 7
            panels, rows = np.divmod(places // PANEL, self.marks.shape[1])
            yield (start + panels) * PANEL + places % PANEL, rows


def _words(queries: Tile, panels: int) -> Tile:
    """A column of marks for these queries."""
    is_listed = np.zeros((panels, PANEL), bool)
    is_listed.reshape(-1)[queries] = True
    return np.packbits(is_listed, 1, bitorder="little").view(U64)


def _padded(count: int, multiple: int = PANEL) -> int:
    return -(-count // multiple) * multiple


def batch_size(rows: int, features: int) -> int:
    """How many queries are screened at once."""
    return _padded(max(min(BATCH_VALUES // features, BATCH_PAIRS // rows, BATCH_QUERIES), 1))


def empty_heaps(queries: int, k: int) -> Tile:
    """For each panel, a row for each query of k scores that different rows are sure to reach."""
    heaps = np.full((_padded(queries) // PANEL, PANEL, 2 ** k.bit_length() - 1), np.inf, F32)
    heaps[..., :k] = -np.inf
    return heaps


class Screen:
    """Some rows of data, ready for one batch of queries after another.

    This class leaves the product to BLAS, in float64.
    """

    def __init__(self, data: Tile, bounds: Bounds, k: int) -> None:
        self._bounds, self._k, self._rows = bounds, k, len(data)
        self._centre = np.zeros(bounds.features, np.result_type(data.dtype, F32))
        if bounds.metric == "euclidean":  # errors grow with the vectors' lengths, and distances ignore this
            sample = data[:: -(-len(data) // SAMPLED_ROWS)]
            middle = np.sort(sample, 0)[len(sample) // 2]
            np.copyto(self._centre, middle, where=np.isfinite(middle))
        self._data = self._factor(data, np.empty)
        self._nan_rows = self._nans(data, self._data)

    @classmethod
    def memory(cls, rows: int, queries: int, bounds: Bounds, k: int) -> tuple[int, int]:
        """What it takes from the workspace for a batch of queries, and what it allocates."""
        row = bounds.features * F64.itemsize
        return aligned(queries * row), rows * row + 48 * (rows + queries) + 56 * PANEL * (min(rows, BAND) + k)

    def candidates(self, queries: Tile, heaps: Tile) -> Candidates:
        """It raises the queries' `heaps`, and takes memory from the workspace's current scope."""
        asked, panels, k = self._factor(queries, WORKSPACE.take), len(heaps), self._k
        found = Candidates(np.empty((panels, self._rows), U64), *np.zeros((2, panels * PANEL), I32))
        for first in range(0, self._rows, BAND):
            self._mark(range(first, min(first + BAND, self._rows)), asked, heaps, found)
        found.marks[:, self._nan_rows[k:]] = 0  # NaN ties with NaN, so the first k will do
        if len(nans := self._nans(queries, asked)):
            found.marks[:, k:] &= ~_words(nans, panels)
            found.marks[:, :k] |= _words(nans, panels)
        return Candidates(found.marks, found.counts[: len(queries)], found.lasts[: len(queries)])

    def _nans(self, vectors: Tile, factor: _Factor) -> Tile:
        """Those whose every score is NaN."""
        squares = factor.measures[0, : len(vectors)]
        is_nan = np.isnan(squares)
        if self._bounds.metric == "cosine" and not squares.all():
            is_nan |= ~np.logical_or.reduce(vectors, 1)
        return np.flatnonzero(is_nan)

    def _factor(self, vectors: Tile, allocate: Allocator) -> _Factor:
        values = np.subtract(vectors, self._centre, out=allocate(vectors.shape, F64), dtype=F64)
        squares = np.vecdot(values, values)
        lengths = np.where(self._bounds.holds(squares), np.sqrt(squares + LEAST_SQUARE), np.nan)
        return _Factor(values, np.stack([squares, lengths]))

    def _mark(self, rows: range, asked: _Factor, heaps: Tile, found: Candidates) -> None:
        band, k = slice(rows.start, rows.stop), self._k
        for panel, first in enumerate(range(0, len(asked.values), PANEL)):
            some = slice(first, min(first + PANEL, len(asked.values)))
            products = self._data.values[band] @ asked.values[some].T
            heap = heaps[panel, : some.stop - first, :k].T
            low, high = self._bounds.of(
                products, *self._data.measures[:, band, None], *asked.measures[:, some]
            )
            heap[...] = np.partition(np.concatenate([heap, np.fmax(low, -np.inf)]), -k, 0)[-k:]
            is_marked = np.zeros((len(rows), PANEL), bool)
            is_marked[:, : heap.shape[1]] = own = ~(high < heap[0])
            found.marks[panel, band] = np.packbits(is_marked, 1, bitorder="little").view(U64)[:, 0]
            found.counts[some] += own.sum(0)
            np.copyto(found.lasts[some], rows.start + own.argmax(0), where=own.any(0))


class CompiledScreen(Screen):
    """Its kernels multiply 16-bit integers, and mark the rows while their products are in the cache."""

    @classmethod
    def memory(cls, rows: int, queries: int, bounds: Bounds, k: int) -> tuple[int, int]:
        spare, own = (
            sum(aligned(math.prod(shape) * dtype.itemsize) for shape, dtype in parts)
            for parts in (cls._parts(queries, bounds) + cls._scratch(rows), cls._parts(rows, bounds))
        )
        return spare, own

    @staticmethod
    def _parts(count: int, bounds: Bounds) -> list[tuple[tuple[int, ...], DType]]:
        count = _padded(count + ROWS)
        return [((count * _padded(bounds.features, 2) + OVERRUN,), I16), ((2 + bounds.segments, count), F32)]

    @staticmethod
    def _scratch(rows: int) -> list[tuple[tuple[int, ...], DType]]:
        return [((SEGMENT, PANEL), I16), ((_padded(min(rows, BAND), ROWS), PANEL), F32)]

    def _factor(self, vectors: Tile, allocate: Allocator) -> _Factor:
        codes, measures = (allocate(*each) for each in self._parts(len(vectors), self._bounds))
        measures[:, len(vectors) :] = np.nan
        kernel = CodingKernel(self._bounds, vectors.dtype)
        _call(kernel, [len(vectors), measures.shape[1]], vectors, self._centre, codes, measures)
        return _Factor(codes, measures)

    def _mark(self, rows: range, asked: _Factor, heaps: Tile, found: Candidates) -> None:
        own = [len(rows), rows.start, self._data.measures.shape[1]]
        with WORKSPACE.scope():
            _call(
                ScreenKernel(self._bounds, self._k.bit_length()),
                [*own, len(heaps), asked.measures.shape[1], self._rows],
                *self._data,
                *asked,
                heaps,
                *found,
                *(WORKSPACE.take(*each) for each in self._scratch(len(rows))),
            )


def _call(kernel: CodingKernel | ScreenKernel, arguments: list[int], *bases: Tile) -> None:
    jit.compiler().launch([(kernel, arguments)])(array.array("q", [x.ctypes.data for x in bases]))
