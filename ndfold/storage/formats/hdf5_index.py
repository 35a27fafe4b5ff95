"""Where the chunks of an HDF5 dataset lie in its file."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import h5py
import numpy as np

from ndfold.ir.indexing import Shape
from ndfold.storage.protocol import Values

# The bits of `skipped` are the filters that were not applied. A chunk that was never written has no size.
PLACE = np.dtype([("offset", "i8"), ("size", "u4"), ("skipped", "u4")])
MOST_CHUNKS = 2**20  # of one dataset, and of all whose indexes a process keeps
_MOST_DATASETS = 1024
_CHUNKS_PER_READ = 128  # listing so many takes about as long as it takes the library to read one


def grid_of(dataset: h5py.Dataset) -> Shape:
    return tuple(-(-n // k) for n, k in zip(dataset.shape, dataset.chunks, strict=True))


def can_be_listed(dataset: h5py.Dataset) -> bool:
    """Whether the library gives the true places of a dataset's chunks."""
    # If just one axis is unlimited, the newer file format moves it to the front, and the library
    # reports positions as if it had not. Before 1.14.4 it also leaves a user block out of the offsets.
    is_reordered = dataset.maxshape.count(None) == 1 and dataset.maxshape[0] is not None
    return not is_reordered and h5py.version.hdf5_version_tuple >= (1, 14, 4)


def chunk_places(dataset: h5py.Dataset) -> Values:
    """The `PLACE` of each chunk, by its index."""
    places, lengths = np.zeros(grid_of(dataset), PLACE), dataset.chunks
    sizes = places["size"]

    def record(chunk: h5py.h5d.StoreInfo) -> None:
        index = tuple(map(int.__floordiv__, chunk.chunk_offset, lengths))
        if not all(map(int.__lt__, index, places.shape)):
            raise ValueError(f"a chunk starts at {chunk.chunk_offset}, outside the dataset")
        if not chunk.size or sizes[index]:  # some chunk would pass for one that was never written
            raise ValueError(f"the chunk at {chunk.chunk_offset} is empty, or is listed twice")
        places[index] = chunk.byte_offset, chunk.size, chunk.filter_mask

    dataset.id.chunk_iter(record)
    starts, ends = places["offset"][sizes > 0], (places["offset"] + sizes)[sizes > 0]
    if (np.sort(ends)[:-1] > np.sort(starts)[1:]).any():
        raise ValueError("two chunks overlap in the file")
    return places


class ChunkIndex(NamedTuple):
    places: Values
    unwritten: Any  # the value of every element of a chunk that has no place

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> ChunkIndex:
        places = chunk_places(dataset)
        smallest = np.unravel_index(places["size"].argmin(), places.shape)
        if places[smallest]["size"]:
            return cls(places, None)
        return cls(places, dataset[tuple(np.multiply(smallest, dataset.chunks))])


class SharedIndex:
    """A dataset's index, for all of a process's tasks. It is made once they read enough to repay that."""

    def __init__(self, chunks: int) -> None:
        self.chunks, self._asked, self._lock = chunks, 0, threading.Lock()
        self._index: ChunkIndex | None = None

    def get(self, wanted: int, make: Callable[[], ChunkIndex]) -> ChunkIndex | None:
        """The index, for a read of so many chunks, unless the library should still look them up."""
        with self._lock:
            self._asked += wanted
            if self._index is None and self._asked * _CHUNKS_PER_READ >= self.chunks:
                self._index = make()
            return self._index


_shared: dict[Hashable, SharedIndex] = {}  # the least recently used first
_sharing = threading.Lock()


def shared_index(key: Hashable, grid: Shape) -> SharedIndex:
    with _sharing:
        found = _shared[key] = _shared.pop(key) if key in _shared else SharedIndex(math.prod(grid))
        while len(_shared) > _MOST_DATASETS or sum(each.chunks for each in _shared.values()) > MOST_CHUNKS:
            del _shared[next(iter(_shared))]
        return found
