"""Several sparse files as one array."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np

from ndfold.expr.dtypes import I64
from ndfold.expr.indexing import Shape, checked_axes, sparse_shape
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.entries import Entries
from ndfold.storage.sparse.sorting import Unordered
from ndfold.storage.sparse.sources import Ordered


class JoinedSparse(Unordered):
    def __init__(self, parts: Sequence[Stored], axis: int, stack: bool) -> None:
        self._parts = [part for part in parts if isinstance(part, Ordered | Unordered)]
        first, self._stack = self._parts[0], stack
        [self._axis] = checked_axes(axis, len(first.shape) + stack)
        for part in parts:
            if not isinstance(part, Ordered | Unordered):
                raise ValueError(
                    f"{first.label} is read as a list of entries and {part.label} is not, so they cannot "
                    "be joined. Save one in the other's format first."
                )
            if len(part.shape) != len(first.shape) or self._with(part.shape, 0) != self._with(first.shape, 0):
                how = "stacked" if stack else f"joined along axis {self._axis}"
                raise ValueError(
                    f"{part.label} has shape {part.shape} and {first.label} has {first.shape}, "
                    f"so they cannot be {how}."
                )
            if not np.array_equal(part.fill, first.fill, equal_nan=True):
                raise ValueError(
                    f"{part.label} has the fill value {part.fill} and {first.label} has {first.fill}, "
                    "so they cannot be joined."
                )
        label = f"{first.label} and {len(parts) - 1:,} more"
        self._edges = [0, *itertools.accumulate(1 if stack else part.shape[self._axis] for part in parts)]
        dtype = reduce(np.promote_types, (part.dtype for part in parts))
        super().__init__(
            sparse_shape(self._with(first.shape, self._edges[-1]), label), dtype, first.fill, label
        )
        self.token = tuple(part.token for part in parts), self._axis, stack
        self.dense = all(isinstance(part, Unordered) and part.dense for part in parts)

    def _with(self, shape: Shape, length: int) -> Shape:
        return (*shape[: self._axis], length, *shape[self._axis + (not self._stack) :])

    @property
    def most_entries(self) -> int:
        return sum(part.most_entries for part in self._parts)

    def batches(self) -> Iterator[Entries]:
        axis = self._axis
        for part, edge in zip(self._parts, self._edges, strict=False):
            for coords, values in (
                map(part.page_entries, range(len(part.fences[0])))
                if isinstance(part, Ordered)
                else part.batches()
            ):
                moved = np.full(len(values), edge, I64) + (0 if self._stack else coords[axis])
                placed = (*coords[:axis], moved, *coords[axis + (not self._stack) :])
                yield Entries(placed, values.astype(self.dtype, copy=False))
