"""What reading boxes of an array moves, worked out from its layout alone."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from ndfold.ir.indexing import Box, Shape, locate, slowest_first
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.sources import Sparse
from ndfold.storage.strided import inner_run

_MOST_FOLLOWED = 256  # chunks of one box. More than these would push one another out of a cache
_CALLS_PER_REQUEST = 4  # a call in a loop over rows does none of the work of locating a box


class ReadCounter:
    """Follows one open handle through a series of reads. Bytes are counted before compression."""

    def __init__(self, array: Stored) -> None:
        self._array, self._order = array, slowest_first(array.strides)
        self._cached: dict[Shape, None] = {}
        self.nbytes = self.requests = 0

    @property
    def cost(self) -> int:
        """The bytes, and for each request as many as could be read in the time that it takes to start."""
        return self.nbytes + self.requests * self._array.max_gap

    def add(self, box: Box) -> ReadCounter:
        if not all(box):
            return self
        if isinstance(self._array, Sparse):
            self._add_pages(self._array, box)
        elif self._array.max_gap:
            self._add_runs(box)
        elif self._array.storage_chunks:
            self._add_chunks(box, self._array.storage_chunks)
        else:
            self.nbytes += math.prod(map(len, box)) * self._array.dtype.itemsize
        return self

    def add_rows(self, nbytes: int, calls: int) -> None:
        """Listed rows of a local file, which one loop reads."""
        self.nbytes += nbytes
        self.requests += -(-calls // _CALLS_PER_REQUEST)

    def _add_pages(self, array: Sparse, box: Box) -> None:
        if pages := array.pages(box):
            self.nbytes += array.page_bytes(pages[1:] if (pages[0],) in self._cached else pages)
            self._cached = {(pages[-1],): None}

    def _add_runs(self, box: Box) -> None:
        array, itemsize = self._array, self._array.dtype.itemsize
        shape = tuple([len(box[axis]) for axis in self._order])
        steps = tuple([box[axis].step * abs(array.strides[axis]) for axis in self._order])
        split, span, _ = inner_run(shape, steps, itemsize, array.max_gap)
        runs = math.prod(shape[:split])
        self.requests += runs
        self.nbytes += max(runs * span, math.prod(shape) * itemsize)

    def _add_chunks(self, box: Box, chunk: Shape) -> None:
        array, chunk_bytes = self._array, math.prod(chunk) * self._array.dtype.itemsize
        touched = list(map(chunks_along, box, chunk))
        if not array.cached_chunks or math.prod(map(len, touched)) > _MOST_FOLLOWED:
            self.nbytes += math.prod(map(len, touched)) * chunk_bytes
            return
        # A handle first takes what it has kept, and only then decodes the rest.
        for index in [each for each in itertools.product(*touched) if each not in self._cached]:
            self.nbytes += chunk_bytes
            if not array.caches_whole_chunks and all(map(_covers, box, index, chunk, array.shape)):
                continue
            if len(self._cached) == array.cached_chunks:
                del self._cached[next(iter(self._cached))]
            self._cached[index] = None


def _covers(span: range, index: int, chunk: int, length: int) -> bool:
    own = range(length)[index * chunk :][:chunk]
    return len(locate(own, span)) == len(own)


def chunks_along(span: range, chunk: int) -> Sequence[int]:
    """The chunks that `span` touches along one axis."""
    if span.step > chunk:
        return [position // chunk for position in span]
    return range(span[0] // chunk, span[-1] // chunk + 1)
