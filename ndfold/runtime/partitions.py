"""Arrays that tasks return in pieces."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ndfold.backends.memory_space import HOST, MemorySpace
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, as_slice
from ndfold.storage.pieces import Cuts, Persisted, cells
from ndfold.storage.protocol import Values, byte_strides


class PieceFormat(NamedTuple):
    """How an array, or any piece of it, lies in memory."""

    dtype: DType
    order: tuple[int, ...]  # its axes, slowest first
    on_device: bool = False

    def allocate(self, shape: Shape, memory_space: MemorySpace = HOST) -> Values:
        order, space = self.order, memory_space if self.on_device else HOST
        empty: Values = space.empty([shape[k] for k in order], self.dtype)
        return empty.transpose([order.index(k) for k in sorted(order)])


class Partitioned(NamedTuple):
    """An array in a graph, whose piece ``(i, j, ...)`` has the key ``(name, i, j, ...)``."""

    name: str
    cuts: Cuts
    output: PieceFormat
    prefix: tuple[int, ...] = ()  # what follows the name in each key, where several arrays share a name

    def piece_keys(self) -> list[tuple[Any, ...]]:
        return [key for key, _ in self.pieces()]

    def boxes(self) -> list[Box]:
        return [box for _, box in self.pieces()]

    def pieces(self, within: Box | None = None) -> Iterator[tuple[tuple[Any, ...], Box]]:
        """The key and the box of each piece, or of those that a box touches."""
        return (((self.name, *self.prefix, *index), box) for index, box in cells(self.cuts, within))

    def persisted(self, graph: Mapping[Any, Any], name: str | None = None) -> Persisted:
        """The array as a source, given a graph that holds its computed pieces, perhaps under a new `name`."""
        shape, (dtype, order, on_device) = tuple(edges[-1] for edges in self.cuts), self.output
        return Persisted(
            name or self.name, shape, dtype, byte_strides(shape, dtype, order), self.cuts, graph, on_device
        )


def join(output: PieceFormat, shape: Shape, boxes: Sequence[Box], *pieces: Values) -> Values:
    """One array from its pieces."""
    if len(pieces) == 1:
        return pieces[0]
    whole = output.allocate(shape)
    for box, piece in zip(boxes, pieces, strict=True):
        whole[tuple(map(as_slice, box))] = piece
    return whole
