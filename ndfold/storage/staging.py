"""Values on their way into a target, held in a scratch file as one tile for each writer.

Computing into tiles and then copying them serves three ends. The copy can be repeated, so a
target may be its own source. Each stored chunk gets one writer, whatever the blocks are. And
both steps move long runs, even when the chunks lie across the blocks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, slowest_first, take
from ndfold.storage.blobs import Blob
from ndfold.storage.pieces import Cuts, cuts_within, largest_cell, overlaps, run_length, tile_shape
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides
from ndfold.storage.strided import OpenStrided, Strided

TILE_BYTES = 2**24  # unless one chunk is larger
LONG_RUN = 2**11  # elements that take about as long to write as the call takes to make


@dataclass(frozen=True)
class Staged(Stored):
    """The new values of a `region`, in tiles that lie one after another, each in `order`."""

    blob: Blob | None  # None while it is only planned
    region: Box
    cuts: Cuts
    dtype: DType
    order: tuple[int, ...]

    def __post_init__(self) -> None:
        shape = tuple(map(len, self.region))
        tile = self.largest_tile
        # Blocks about as large as a tile meet few tiles each. Where tiles lie across the blocks, the
        # chunk shape trades the length of reads for that of writes, which would shrink as the array grows.
        vars(self).update(
            shape=shape,
            strides=byte_strides(shape, self.dtype, self.order),
            label="staged values" if self.blob is None else self.blob.label,
            token=self.blob,
            write_elements=min(math.prod(tile), TILE_BYTES // self.dtype.itemsize),
            storage_chunks=tile_shape(tile, None, self.order, LONG_RUN),
        )

    @property
    def file(self) -> Blob:
        assert self.blob is not None
        return self.blob

    @property
    def largest_tile(self) -> Shape:
        return largest_cell(self.cuts)

    def suited_to(self, block: Shape) -> Staged:
        """With its tiles laid out so that blocks of this shape fill them in long runs."""
        tile = self.largest_tile
        order = tuple(
            sorted(self.order, key=lambda axis: block[axis] if block[axis] < tile[axis] else math.inf)
        )
        run = run_length(block, tile, self.order)
        return replace(self, order=order) if run < min(LONG_RUN, run_length(block, tile, order)) else self

    @property
    def tiles(self) -> int:
        return math.prod(len(edges) - 1 for edges in self.cuts)

    def handle_bytes(self, box_bytes: int) -> int:
        return Blob.staging_bytes

    def open(self) -> Handle:
        return _OpenStaged(self)

    def tile(self, index: Sequence[int]) -> Strided:
        lengths = tuple(edges[i + 1] - edges[i] for edges, i in zip(self.cuts, index, strict=True))
        before = sum(
            math.prod(lengths[:k]) * self.cuts[k][i] * math.prod(self.shape[k + 1 :])
            for k, i in enumerate(index)
        )
        strides = byte_strides(lengths, self.dtype, self.order)
        return Strided(self.file, self.dtype.itemsize * before, lengths, self.dtype, strides, self.label)

    def copy_into(self, target: Stored, numbers: Iterable[int]) -> None:
        """Write some of the tiles to their places. Doing it again is harmless."""
        with target.open() as handle:
            for box, values in self.read(numbers):
                handle.write(box, values)
                del values  # before the next tile is read

    def read(self, numbers: Iterable[int]) -> Iterator[tuple[Box, Values]]:
        """Some of the tiles, each with its place in the target."""
        counts = [len(edges) - 1 for edges in self.cuts]
        for number in numbers:
            index = [int(i) for i in np.unravel_index(number, counts)]
            spans = (range(edges[i], edges[i + 1]) for edges, i in zip(self.cuts, index, strict=True))
            yield tuple(map(take, self.region, spans)), self.tile(index).load(order=self.order)


class _OpenStaged(Handle):
    def __init__(self, staged: Staged) -> None:
        self._staged, self._channel = staged, staged.file.open()

    def write(self, box: Box, values: Values) -> None:
        for index, within, place in overlaps(self._staged.cuts, box):
            OpenStrided(self._staged.tile(index), self._channel).write(within, values[place])

    def close(self) -> None:
        self._channel.close()


def staged_layout(target: Stored, region: Box, tile_bytes: int) -> Staged:
    """Tiles for a region of `target`, of whole chunks and about so many bytes. They have no file yet."""
    order, elements = slowest_first(target.strides), min(TILE_BYTES, tile_bytes) // target.dtype.itemsize
    cuts = cuts_within(region, tile_shape(target.shape, target.storage_chunks, order, elements))
    return Staged(None, region, cuts, target.dtype, tuple(order))


class StagingFiles:
    """A layout for each result of a computation, and files for those that its plan does stage."""

    def __init__(self, layouts: Sequence[Staged], new_file: Callable[[int, int], Blob]) -> None:
        """`new_file` is given the number of a result and its size in bytes."""
        self.layouts, self._new_file = layouts, new_file
        self.made: dict[int, Staged] = {}

    def make(self, number: int, layout: Staged) -> Staged:
        self.made[number] = replace(layout, blob=self._new_file(number, layout.nbytes))
        return self.made[number]
