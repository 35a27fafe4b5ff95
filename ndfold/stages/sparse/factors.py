"""The operands of sparse work that are not part of its pattern. Every task needs each of them whole."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ndfold.ir.indexing import MAX_SIZE, IndexMap, Shape
from ndfold.runtime.graph import Graph, Key
from ndfold.stages.sparse.batches import Table
from ndfold.stages.sparse.partitions import bytes_seen, seen
from ndfold.stages.sparse.sort import argument, key_of
from ndfold.stages.stage import Intermediate
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.sparse.entries import concatenated, flat, nothing
from ndfold.storage.sparse.sources import Sparse

LONGEST_DENSIFIED = 2**22  # elements of a broadcast sparse operand that are cheaper to index than to search


class Factor(NamedTuple):
    """An array in memory, an intermediate, or the `part` of a sparse array that is broadcast."""

    array: Stored
    index_map: IndexMap  # from the pattern into it
    part: IndexMap = ()

    @property
    def shape(self) -> Shape:
        return tuple(len(each.source) for each in self.part) if self.array.sparse else self.array.shape

    @property
    def is_searched(self) -> bool:
        array = self.array
        return isinstance(array, Sparse) and max(LONGEST_DENSIFIED, array.most_entries) < math.prod(
            self.shape
        )

    @property
    def nbytes(self) -> int:
        """What it takes in a worker, beside what the fitter counts for an intermediate."""
        if isinstance(self.array, Sparse) and self.is_searched:
            return self.array.most_entries * (8 + self.array.dtype.itemsize)
        is_counted = isinstance(self.array, Intermediate) and not self.array.sparse
        return 0 if is_counted else math.prod(self.shape) * self.array.dtype.itemsize

    @property
    def bytes_read(self) -> int:
        """Beside what earlier stages read for it."""
        return bytes_seen(self.array, self.part) if isinstance(self.array, Sparse) else 0

    def add_to(self, graph: Graph, key: Key) -> Key:
        """Give the key of its values, which is `key` unless the graph has them already."""
        if isinstance(self.array, InMemory):
            return graph.add_value(key, self.values())
        if isinstance(self.array, Sparse):
            return graph.add(key, _values, argument(graph, self.array), *self[1:])
        return key_of(graph, self.array)

    def values(self) -> Values | Table:
        array, shape = self.array, self.shape
        if isinstance(array, InMemory):
            return np.asarray(array.values, array.dtype, order="C")
        assert isinstance(array, Sparse)
        pages = seen(array.ordered(0), self.part, shape)
        if not self.is_searched:
            dense = np.full(shape, array.fill, array.dtype)
            for coords, values in pages:
                dense[coords] = values
            return dense
        coords, values = concatenated([nothing(shape, array.dtype), *pages])
        positions = flat(coords, shape, len(values))
        order = np.argsort(positions, kind="stable")
        return Table(shape, np.append(positions[order], MAX_SIZE), np.append(values[order], array.fill))


def _values(array: Sparse, index_map: IndexMap, part: IndexMap) -> Values | Table:
    return Factor(array, index_map, part).values()
