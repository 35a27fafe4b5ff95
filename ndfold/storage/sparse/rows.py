"""Compressed rows: the first coordinates of entries that are in order, kept as where each row starts."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ndfold.ir.dtypes import I32, I64, DType
from ndfold.ir.indexing import Box
from ndfold.storage.protocol import Handle, Stored, Values
from ndfold.storage.sparse.loops import loops_for

ROWS_PER_ENTRY = 2  # where more rows than this are empty, coordinates are smaller than offsets
SEARCH_COST = 16  # of finding one entry's row, over that of writing it out among all the others


def index_dtype(length: int) -> DType:
    return I32 if length < 2**31 else I64


class Rows(NDArrayOperatorsMixin):
    """A vector that is ``first + i`` from ``offsets[i]`` up to ``offsets[i + 1]``. The offsets start at 0.

    It stands wherever an array of coordinates does, and is written out only for work that needs that.
    """

    def __init__(self, first: int, offsets: Values, dtype: DType) -> None:
        self.dtype, self.size = dtype, int(offsets[-1])
        offsets = offsets.astype(index_dtype(self.size), copy=False)
        # Empty rows at either end are left out.
        low, high = offsets.searchsorted(np.array([1, self.size], offsets.dtype)) if self.size else (1, 0)
        self.first, self.offsets = first + int(low) - 1, offsets[low - 1 : high + 1]

    @classmethod
    def of_counts(cls, first: int, counts: Values, dtype: DType) -> Rows:
        offsets = np.zeros(len(counts) + 1, I64)
        np.cumsum(counts, out=offsets[1:])
        return cls(first, offsets, dtype)

    @property
    def stop(self) -> int:
        return self.first + len(self.offsets) - 1

    @property
    def numbers(self) -> Values:
        return np.arange(self.first, self.stop, dtype=self.dtype)

    @property
    def counts(self) -> Values:
        counts: Values = self.offsets[1:] - self.offsets[:-1]
        return counts

    @property
    def nbytes(self) -> int:
        """Once it is written out."""
        return self.size * self.dtype.itemsize

    @cached_property
    def filled(self) -> Values:
        """The rows that have entries, counted from `first`."""
        return np.flatnonzero(self.offsets[1:] != self.offsets[:-1])

    @property
    def edges(self) -> Values:
        """Where each of those begins, and where the last one ends."""
        return np.append(self.offsets.take(self.filled), I64.type(self.size))

    def among(self, ascending: Values) -> Rows:
        """The rows of the entries that have these numbers."""
        return Rows(self.first, ascending.searchsorted(self.offsets), self.dtype)

    def moved(self, distance: int, dtype: DType) -> Rows:
        return Rows(self.first + distance, self.offsets, dtype)

    def __len__(self) -> int:
        return self.size

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Values:
        out = np.empty(self.size, dtype or self.dtype)
        numbers = np.arange(self.first, self.stop, dtype=out.dtype)
        loops_for(self.size).fill_runs(numbers, np.ascontiguousarray(self.offsets), out)
        return out

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return getattr(ufunc, method)(
            *(np.asarray(x) if isinstance(x, Rows) else x for x in inputs), **options
        )

    def __getitem__(self, which: Any) -> Any:
        if isinstance(which, int):
            return self.dtype.type(self.first + self._row_of(range(self.size)[which]))
        if not isinstance(which, slice):
            return self.take(np.flatnonzero(which) if np.asarray(which).dtype == bool else which)
        start, stop, step = which.indices(self.size)
        if step == 1 and start < stop:
            if (start, stop) == (0, self.size):
                return self
            low, high = self._row_of(start), self._row_of(stop - 1) + 1
            if high - low <= ROWS_PER_ENTRY * (stop - start):
                offsets = self.offsets[low : high + 1] - start
                offsets[0], offsets[-1] = 0, stop - start
                return Rows(self.first + int(low), offsets, self.dtype)
        return self.take(np.arange(start, stop, step))

    def _row_of(self, entries: Any) -> Any:
        return self.offsets.searchsorted(np.asarray(entries, self.offsets.dtype), "right") - 1

    def take(self, which: Any) -> Any:
        if np.size(which) * SEARCH_COST > self.size:
            return np.asarray(self).take(which)
        return (self._row_of(np.mod(which, self.size or 1)) + self.first).astype(self.dtype)

    def searchsorted(self, rows: Any, side: Literal["left", "right"] = "left") -> Any:
        places = np.subtract(rows, self.first - (side == "right"), dtype=I64)
        return self.offsets.take(places, mode="clip")

    def min(self) -> int:
        return self.first

    def max(self) -> int:
        return self.stop - 1

    def astype(self, dtype: DType, copy: bool = True) -> Rows:
        return self if dtype == self.dtype else self.moved(0, dtype)


def compressed(ascending: Any) -> Any:
    """Coordinates as `Rows`, unless so many rows are empty that an array is smaller."""
    first, stop = (int(ascending[0]), int(ascending[-1]) + 1) if len(ascending) else (0, 1)
    if stop - first > ROWS_PER_ENTRY * len(ascending):
        return np.asarray(ascending)
    if isinstance(ascending, Rows):
        return ascending
    offsets = row_starts(ascending, range(first, stop))
    return Rows(first, np.append(offsets, len(ascending)), ascending.dtype)


def shifted(coords: Values | Rows, distance: int, dtype: DType) -> Any:
    """The coordinates along one axis plus `distance`, in this dtype."""
    if isinstance(coords, Rows):
        return coords.moved(distance, dtype)
    return np.add(coords, distance, dtype=dtype) if distance else coords.astype(dtype, copy=False)


def row_starts(ascending: Values | Rows, rows: range) -> Values:
    """For each of some consecutive rows, how many coordinates come before it."""
    if not isinstance(ascending, Rows):
        return ascending.searchsorted(np.arange(rows.start, rows.stop, dtype=ascending.dtype))
    starts = np.empty(len(rows), ascending.offsets.dtype)
    before = max(ascending.first - rows.start, 0)
    own = ascending.offsets[max(rows.start - ascending.first, 0) : max(rows.stop - ascending.first, 0)]
    starts[:before], starts[before : before + len(own)], starts[before + len(own) :] = 0, own, ascending.size
    return starts


def are_in_order(parts: Sequence[Rows]) -> bool:
    """Whether they still ascend when put end to end."""
    return all(a.stop - 1 <= b.first for a, b in itertools.pairwise(parts))


def joined(parts: Sequence[Any]) -> Rows | None:
    """Compressed rows end to end, if they then still ascend and stay the smaller form."""
    if not parts or not all(isinstance(part, Rows) and part.size for part in parts):
        return None
    first, stop = parts[0].first, parts[-1].stop
    if not are_in_order(parts) or stop - first > ROWS_PER_ENTRY * sum(map(len, parts)):
        return None
    edges = list(itertools.accumulate(map(len, parts), initial=0))
    offsets, done = np.empty(stop - first + 1, index_dtype(edges[-1])), first
    for part, edge in zip(parts, edges, strict=False):  # a row that two parts share starts in the first
        own = offsets[done - first : part.stop - first]
        np.add(row_starts(part, range(done, part.stop)), edge, out=own, dtype=own.dtype)
        done = part.stop
    offsets[-1] = edges[-1]
    return Rows(first, offsets, np.result_type(*(part.dtype for part in parts)))


class StoredRows(Stored, Handle):
    """Compressed rows, as the first column of a sparse array."""

    label = "rows of a sparse array"

    def __init__(self, rows: Rows) -> None:
        self.rows, self.shape, self.dtype = rows, (rows.size,), rows.dtype
        self.strides, self.token = (rows.dtype.itemsize,), uuid.uuid4().hex

    def open(self) -> Handle:
        return self

    def read(self, box: Box, out: Values) -> None:
        out[...] = self.rows[box[0].start : box[0].stop : box[0].step]
