"""The product of two sparse matrices, a few rows at a time. A compiled loop or SciPy multiplies them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ndfold.errors import MemoryLimitError, Message, Parameter
from ndfold.ir.dtypes import C128, F64, I64, DType, is_exact
from ndfold.ir.indexing import Shape
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.copying import in_turns, looked_up, threads
from ndfold.storage.sparse.entries import (
    Entries,
    canonical,
    concatenated,
    keeps_order,
    keys_at,
    lines,
    nothing,
    search,
    starts,
    without,
)
from ndfold.storage.sparse.loops import host_backend
from ndfold.storage.sparse.rows import Rows, compressed, index_dtype, row_starts, shifted
from ndfold.storage.sparse.selections import Derived, Part
from ndfold.storage.sparse.sorting import in_order, sorting_bytes, spooled
from ndfold.storage.sparse.sources import PAGE, Ordered, Sparse

TERM_BYTES = 96  # that a term of a product may take, as an entry that is checked, converted and sorted
MOST_TERMS = 2**20  # that a thread takes at once, unless one row has more


class Product(Derived):
    """Two parts whose fill value is 0, and whose values are finite.

    The right one is held in memory, in bands of columns if it must be. Each element is summed in one go,
    in the order of its terms, so neither the bands nor the pages change a bit.
    """

    action = "multiplying out"

    def __init__(self, left: Part, right: Part, dtype: DType) -> None:
        super().__init__([left, right], (left.shape[0], right.shape[1]), dtype, 0, "a sparse product")
        self.page, self.is_process_local = PAGE, True
        self.source_bytes = left.bytes_read + right.bytes_read

    @property
    def most_entries(self) -> int:
        """Only an estimate, for evenly spread entries. No plan that runs depends on it."""
        left, right = self._parts
        return min(left.most_entries * -(-right.most_entries // right.shape[0]), math.prod(self.shape))

    def ordered(self, memory: int) -> Ordered:
        share = memory // 8  # each for the two parts and the work in progress. The band and result take more
        left, right = (part._replace(array=part.array.ordered(share)) for part in self._parts)
        if not keeps_order(left.index_map):
            like = Sparse(left.shape, left.array.dtype, 0, left.array.label)
            left = Part.of(in_order(left.batches(0), like, share))
        bands = _bands(right, range(self.shape[1]), 3 * share // sorting_bytes(right.array, 1))
        batches = (each for columns in bands for each in self._in_band(left, right, columns, share))
        made = (spooled if len(bands) == 1 else in_order)(batches, self, 2 * share)
        made.may_store_fill = False
        return made

    def _in_band(self, left: Part, right: Part, columns: range, memory: int) -> Iterator[Entries]:
        entries = concatenated([nothing(right.shape, right.array.dtype), *_within(right, columns)])
        if entries.size:
            rows = max(entries.size, min(left.most_entries, memory // TERM_BYTES))
            band = _Band(canonical(entries, right.shape), right.shape, self, rows)
            del entries
            most = max(min(memory // (TERM_BYTES * threads()), MOST_TERMS), 1)
            runs = (run for rows in _whole_rows(left.batches(0)) for run in band.runs(rows, most))
            yield from in_turns(band.product, runs, threads())


def _within(matrix: Part, columns: range) -> Iterator[Entries]:
    for entries in matrix.batches(0):
        places, is_all = entries.coords[1], len(columns) == matrix.shape[1]
        yield entries if is_all else entries.where((places >= columns.start) & (places < columns.stop))


def _bands(matrix: Part, columns: range, room: int) -> list[range]:
    """These columns, in ranges that each have no more entries than there is `room` for."""
    if matrix.most_entries <= room or (count := sum(x.size for x in _within(matrix, columns))) <= room:
        return [columns]
    if len(columns) == 1:
        cause = f"Column {columns.start:,} of a product's right side has {count:,} stored values, and "
        raise MemoryLimitError(
            Message(cause, Parameter("memory_limit"), f" has room for {room:,}. Raise it.")
        )
    step = -(-len(columns) // (count // max(room, 1) + 1))
    parts = (columns[start : start + step] for start in range(0, len(columns), step))
    return [band for part in parts for band in _bands(matrix, part, room)]


def _whole_rows(batches: Iterable[Entries]) -> Iterator[Entries]:
    """The same entries, in batches that cut no row."""
    pending: list[Entries] = []  # the pieces of the last row so far
    for batch in (each for each in batches if each.size):
        if cut := search(batch.coords, (int(batch.coords[0][-1]),)):
            first = search(batch.coords, (int(batch.coords[0][0]),), after=True)
            yield concatenated([*pending, batch.select(slice(first))])
            yield batch.select(slice(first, cut))
            pending = []
        elif pending and pending[0].coords[0][0] != batch.coords[0][0]:
            yield concatenated(pending)
            pending = []
        pending.append(batch.select(slice(cut, None)))
    if pending:
        yield concatenated(pending)


class _Matrix(NamedTuple):
    """Compressed rows, each of which lies between two `edges`."""

    edges: Values
    columns: Values
    values: Values
    width: int

    def for_scipy(self) -> Any:
        from scipy.sparse import csr_array  # only now: it is slow to import

        dtype = index_dtype(max(len(self.values), self.width))
        # SciPy checks no index, and a user can change those of a shared matrix.
        indices = (x.astype(dtype, copy=False) for x in (self.columns.clip(0, self.width - 1), self.edges))
        return csr_array((self.values, *indices), (len(self.edges) - 1, self.width))


class _Run(NamedTuple):
    """Whole rows of the left matrix, whose columns are a band's rows."""

    entries: Entries
    terms: int


class _Band:
    """Columns of the right matrix, for a product `like` this. Empty lines are left out, if they abound."""

    def __init__(self, entries: Entries, shape: Shape, like: Sparse, most_rows: int) -> None:
        """Beyond `most_rows`, the empty rows are left out, and each of the others has to be searched for."""
        (rows, columns), values = entries
        self._like, dtype, (length, width) = like, like.dtype, shape
        self._rows = self._columns = None
        if width > entries.size:
            self._columns, columns = np.unique(columns, return_inverse=True)
            width = len(self._columns)
        if length > most_rows:
            edges = starts((rows,), entries.size)
            [self._rows] = keys_at((rows,), edges[:-1])
        else:
            edges = row_starts(rows, range(length + 1))
        wide = dtype if is_exact(dtype) else C128 if dtype.kind == "c" else F64
        self._matrix = _Matrix(
            edges, np.ascontiguousarray(columns), np.ascontiguousarray(values, wide), width
        )
        self._counts, self._loops = np.diff(edges), host_backend().vector_loops if wide == F64 else None

    def runs(self, left: Entries, most: int) -> Iterator[_Run]:
        """Whole rows of the left matrix that give about `most` terms."""
        if self._rows is not None:
            places = self._rows.searchsorted(left.coords[1])
            left = left.with_coordinates(1, places).where(
                self._rows.take(places, mode="clip") == left.coords[1]
            )
        counts = looked_up(self._counts, left.coords[1])
        if (total := int(counts.sum())) < left.size:  # many give no term, and cannot be foreseen one by one
            left = left.where(counts > 0)
            counts = looked_up(self._counts, left.coords[1])
        if total > most:
            firsts = starts(left.coords[:1], left.size)[:-1]
            terms = np.cumsum(np.add.reduceat(counts, firsts, dtype=I64))
            cuts = firsts[1:][np.diff((terms - 1) // most) > 0].tolist()
            for span in itertools.starmap(slice, itertools.pairwise([0, *cuts, left.size])):
                yield _Run(left.select(span), int(counts[span].sum()))
        elif total:
            yield _Run(left, total)

    def product(self, run: _Run) -> Entries:
        like, ((rows, columns), values) = self._like, run.entries
        numbers, edges = lines(compressed(rows))
        left = _Matrix(
            edges, columns, values.astype(self._matrix.values.dtype, copy=False), len(self._counts)
        )
        edges, columns, values, _ = self._multiplied(left, run.terms)
        columns = columns if self._columns is None else looked_up(self._columns, columns)
        columns = columns.astype(index_dtype(like.shape[1]), copy=False)
        with np.errstate(all="ignore"):
            found = Entries((Rows(0, edges, rows.dtype), columns), values.astype(like.dtype, copy=False))
        found = without(canonical(found, like.shape), like.fill)
        if isinstance(numbers, slice):
            return found.with_coordinates(0, compressed(shifted(found.coords[0], numbers.start, rows.dtype)))
        return found.with_coordinates(0, looked_up(numbers, found.coords[0]))

    def _multiplied(self, left: _Matrix, terms: int) -> _Matrix:
        """The columns of each row come in any order."""
        right, count = self._matrix, len(left.edges) - 1
        if self._loops is None:
            found = (a := left.for_scipy()) @ (b := self._for_scipy)
            if is_exact(found.dtype) and _largest(a) * self._largest * np.diff(left.edges).max() > 2.0**62:
                check_unwrapped((a.astype(F64) @ b.astype(F64) - found.astype(F64)).data, found.dtype)
            return _Matrix(found.indptr, found.indices, found.data, right.width)
        room = min(terms, count * right.width) + 1
        edges, slots = np.zeros(count + 1, index_dtype(room)), np.full(right.width, -1, index_dtype(room))
        columns, values = np.empty(room, index_dtype(right.width)), np.empty(room, F64)
        given = map(np.ascontiguousarray, left[:3])
        self._loops.multiply_rows(*given, *right[:3], slots, edges[1:], columns, values)
        for each in columns, values:
            each.resize(edges[-1], refcheck=False)  # in place, which gives the rest back
        return _Matrix(edges, columns, values, right.width)

    @cached_property
    def _for_scipy(self) -> Any:
        return self._matrix.for_scipy()

    @cached_property
    def _largest(self) -> float:
        return _largest(self._for_scipy)


def check_unwrapped(differences: Values, dtype: DType) -> None:
    """They are between integer sums and the same sums in floats."""
    if (abs(differences) > 2.0**63).any():
        raise OverflowError(
            f"An integer sum does not fit {dtype}. For a rounded result, use astype('float64') first."
        )


def _largest(matrix: Any) -> float:
    return max(float(matrix.data.max(initial=0)), -float(matrix.data.min(initial=0)))
