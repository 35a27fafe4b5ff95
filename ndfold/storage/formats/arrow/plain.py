"""Rows that lie in Parquet's pages just as NumPy holds them, as most floats do.

pyarrow would decode two levels for each value, which takes longer than all else. Here they are only checked.
"""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np

from ndfold.ir.indexing import Shape
from ndfold.storage.formats.arrow.columns import Read
from ndfold.storage.formats.arrow.pages import USUAL_LEVELS, Chunk, PageIndex, count_of, decoded_levels
from ndfold.storage.formats.arrow.values import RowFormat
from ndfold.storage.protocol import Values


class PlainRows:
    """Reads the rows of one chunk, whose count of levels is that of its values."""

    def __init__(self, chunk: Chunk, index: PageIndex, rows: RowFormat, read: Read) -> None:
        self._chunk, self._index, self._format, self._read = chunk, index, rows, read
        self._row = math.prod(rows.lengths)
        self._held, self._values = range(0), np.empty(0, rows.dtype)
        self._has_gaps = False  # once a page has had a null, the others are not decompressed in vain

    def values(self, start: int, stop: int) -> Values | None:
        """The first of these rows and the others in its page, or None if pyarrow must decode it."""
        first, parts = start * self._row, list[Values]()
        end = first + self._row
        while first < end:  # a row may go on in the next page
            if first not in self._held and not self._load(first):
                return None
            if not parts:
                end = max(min(stop, self._held.stop // self._row) * self._row, end)
            within = slice(first - self._held.start, end - self._held.start)
            # A view would keep this page alive while the next is read.
            parts.append(self._values[within].copy() if end > self._held.stop else self._values[within])
            first += len(parts[-1])
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(-1, *self._format.shape)

    def _load(self, level: int) -> bool:
        self._held, self._values = range(0), self._values[:0].copy()  # the last page makes room
        if self._has_gaps or (found := self._index.holding(level, self._read)) is None:
            return False
        page, held = found
        if not (page.is_plain and page.is_readable):
            return False
        repetitions, definitions, values = page.contents(self._read)
        check = _remembered if len(repetitions) + len(definitions) <= USUAL_LEVELS else _are_full
        first, lengths = held.start % self._row, self._format.lengths
        self._has_gaps = len(values) < len(held) * self._format.dtype.itemsize or not check(
            repetitions, definitions, first, len(held), lengths, self._chunk.defined
        )
        if not self._has_gaps:
            self._held, self._values = held, np.frombuffer(values, self._format.dtype, len(held))
        return not self._has_gaps


def _are_full(
    repetitions: bytes, definitions: bytes, first: int, count: int, lengths: Shape, defined: int
) -> bool:
    """Whether levels are those of lists of these lengths with no nulls, from that place in a row."""
    if defined and count_of(defined, definitions, count, defined) < count:
        return False
    if not lengths:
        return True
    levels = decoded_levels(repetitions, count, len(lengths))
    for depth in range(len(lengths)):  # a list of that depth begins wherever the level is no greater
        size = math.prod(lengths[depth:])
        begins = levels[-first % size :: size] <= depth
        if not begins.all() or np.count_nonzero(levels <= depth) != len(begins):
            return False
    return True


_remembered = lru_cache(maxsize=128)(_are_full)  # most of a column's pages have the very same levels
