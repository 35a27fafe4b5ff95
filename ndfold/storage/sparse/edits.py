"""Elements that were set one assignment at a time, gathered into one list of changes."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import Shape
from ndfold.storage.sparse.entries import Entries, canonical, concatenated
from ndfold.storage.sparse.sources import Ordered, Sparse


class Edits(Sparse):
    """New values, which win over the `earlier` ones. Each assignment costs only its own size."""

    def __init__(self, shape: Shape, entries: Entries, earlier: Edits | None) -> None:
        super().__init__(shape, entries.values.dtype, entries.values.dtype.type(0), "assigned values")
        self._log: list[Entries] = [] if earlier is None else earlier._continued()
        self._log.append(entries)
        self._count: int = len(self._log)
        self._size: int = entries.size + (0 if earlier is None else earlier._size)

    def _continued(self) -> list[Entries]:
        """A log to append to. An earlier array still sees its own part of one that is shared."""
        if "entries" in vars(self):
            return [self.entries]
        return self._log if len(self._log) == self._count else self._log[: self._count]

    @property
    def most_entries(self) -> int:
        return self._size

    @cached_property
    def entries(self) -> Entries:
        return canonical(concatenated(self._log[: self._count]), self.shape, keep_last=True)

    def ordered(self, memory: int) -> Ordered:
        return Ordered.from_entries(self.entries, self.shape, self.fill)


class Edited(Sparse):
    """A mask that is true where `edits` has a value."""

    def __init__(self, edits: Edits) -> None:
        super().__init__(edits.shape, BOOL, False, edits.label)
        self._edits = edits

    @property
    def most_entries(self) -> int:
        return self._edits.most_entries

    def ordered(self, memory: int) -> Ordered:
        coords, values = self._edits.entries
        return Ordered.from_entries(Entries(coords, np.ones(len(values), BOOL)), self.shape, False)
