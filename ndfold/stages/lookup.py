"""The rows of a table that another array's values name, as a virtual source."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ndfold.devices import assign, may_overlap, on_device, to_device, to_host
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, slowest_first
from ndfold.stages.rows import SPAN_BYTES, ListedRows
from ndfold.stages.sources import Boxes, Handles, VirtualSource
from ndfold.storage.protocol import Stored, Values

WINDOW = 2**20  # the most elements that are read at once from a table that is not whole in memory
READ_COST = 2**14  # a read takes as long to start as to take so many elements
RAW_READ_COST = 2**8  # the same, for a raw file's rows, whose neighbours share a call
BATCH = 2**16  # indices that are widened at once, and stay in the cache


def suits_a_device(table: Shape) -> bool:
    """Whether the table and the index are so much smaller than the rows taken that they are better sent."""
    return math.prod(table) <= WINDOW and math.prod(table[1:]) >= 16


@dataclass(eq=False)
class LookedUp(VirtualSource):
    """``table[index]``, for the two `parts`. The index has `rank` axes, and the table `length` rows."""

    length: int
    rank: int
    index_dtype: DType
    ascends: bool  # the index is a vector in order

    def handle_bytes(self, box_bytes: int) -> int:
        # A window, what is taken from it and the rows with no gaps; and the index in several forms.
        indices = min(box_bytes // self.dtype.itemsize, math.prod(self.shape[: self.rank]))
        window = min(WINDOW, self.length * math.prod(self.shape[self.rank :]))
        return max(box_bytes, window * self.dtype.itemsize, 2 * SPAN_BYTES) + 2 * box_bytes + 56 * indices

    @property
    def table_bytes(self) -> int:
        return self.length * math.prod(self.shape[self.rank :]) * self.dtype.itemsize

    def sent_bytes(self, elements: int) -> int:
        """What it copies to a device in order to fill a box of whole rows there."""
        return self.table_bytes + 8 * -(-elements // math.prod(self.shape[self.rank :]))

    def largest_reads(self, elements: int) -> list[tuple[int, int]]:
        return [(self.parts[0], max(elements, WINDOW)), (self.parts[1], elements)]

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        yield self.parts[0], (range(self.length), *box[self.rank :])
        yield self.parts[1], box[: self.rank]

    def reads(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        """Which few rows the index names is not known yet, so the first ones stand for them.

        An index in order is taken to be evenly spread.
        """
        rows = range(self.length)
        if self.ascends:
            count = self.shape[0]
            rows = rows[box[0][0] * self.length // count : -(-(box[0][-1] + 1) * self.length // count)]
        elif self._reads_by_row(box) or self._listed_rows(box, sources.__getitem__):
            rows = rows[: math.prod(map(len, box[: self.rank]))]
        yield self.parts[0], (rows, *box[self.rank :])
        yield self.parts[1], box[: self.rank]

    def _reads_by_row(self, box: Box, cost: int = READ_COST) -> bool:
        table = self.length * math.prod(map(len, box[self.rank :]))
        return not self.ascends and math.prod(map(len, box[: self.rank])) * cost <= table

    def _listed_rows(self, box: Box, source_of: Callable[[int], Stored | None]) -> ListedRows | None:
        is_few = self._reads_by_row(box, RAW_READ_COST)
        return ListedRows.of(source_of, self.parts[0], box[self.rank :]) if is_few else None

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        index, rest = self._index(box[: self.rank], handles), box[self.rank :]
        if on_device(out):
            whole = (range(self.length), *rest)
            handles.fill(self.parts[0], whole, rows := np.empty([*map(len, whole)], out.dtype))
            to_device(rows).take(to_device(index.astype(np.intp, copy=False)), 0, out)
            return
        if (table := handles.get(self.parts[0]).view((range(self.length), *rest))) is not None:
            _take(to_host(table), index, out)
            return
        flat = out.reshape(index.size, *map(len, rest))
        index = index.ravel().astype(np.intp, copy=False)
        index[index < 0] += self.length
        listed = self._listed_rows(box, handles.source)
        if not (listed and listed.read(index, flat, handles.recorder)):
            count = 1 if self._reads_by_row(box) else max(WINDOW // math.prod(map(len, rest)), 1)
            self._fill_by_windows(index, rest, count, flat, handles)
        if not may_overlap(flat, out):
            assign(out, flat.reshape(out.shape))

    def _fill_by_windows(self, index: Values, rest: Box, count: int, out: Values, handles: Handles) -> None:
        """Of each window of `count` rows, read once the stretch that the index names."""
        numbers = (index // count).astype(np.min_scalar_type(self.length // count))
        order = np.argsort(numbers, stable=True)  # a radix sort, of integers so narrow
        numbers = numbers[order]
        for chosen in np.split(order, np.flatnonzero(numbers[1:] != numbers[:-1]) + 1):
            rows = index[chosen]
            span = range(int(rows.min()), int(rows.max()) + 1)
            rows -= span.start
            window = np.empty([*map(len, (span, *rest))], out.dtype)
            handles.fill(self.parts[0], (span, *rest), window)
            out[chosen] = window.take(rows, 0)

    def _index(self, box: Box, handles: Handles) -> Values:
        handles.fill(self.parts[1], box, index := np.empty([*map(len, box)], self.index_dtype))
        for end in int(index.min()), int(index.max()):
            if not -self.length <= end < self.length:
                raise IndexError(f"Index {end} is out of bounds for an axis with size {self.length}.")
        return index


def _take(table: Values, index: Values, out: Values) -> None:
    """NumPy takes straight into `out` only if that and the table have no gaps."""
    order = slowest_first(out.strides) if index.ndim == 1 else None
    if table.flags.c_contiguous and out.flags.c_contiguous:
        flat, rows = index.ravel(), out.reshape(index.size, *table.shape[1:])
        for some in (slice(i, i + BATCH) for i in range(0, len(flat), BATCH)):
            np.take(table, flat[some].astype(np.intp, copy=False), 0, rows[some], mode="wrap")
    elif order and table.transpose(order).flags.c_contiguous and out.transpose(order).flags.c_contiguous:
        np.take(
            table.transpose(order), index.astype(np.intp), order.index(0), out.transpose(order), mode="wrap"
        )
    else:
        assign(out, table[index])
