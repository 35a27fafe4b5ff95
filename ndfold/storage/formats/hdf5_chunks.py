"""A new HDF5 dataset in uncompressed chunks, which tasks fill by position without the library."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape
from ndfold.storage.blobs import Blob
from ndfold.storage.pieces import overlaps, regular_cuts
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides
from ndfold.storage.strided import OpenStrided, Strided


@dataclass(eq=False)
class ChunkedTarget(Stored):
    blob: Blob
    offsets: NDArray[np.int64]
    shape: Shape
    dtype: DType
    chunks: Shape
    label: str

    def __post_init__(self) -> None:
        self.strides, self.storage_chunks = byte_strides(self.shape, self.dtype), self.chunks
        self.token = self.blob, self.label

    def handle_bytes(self, box_bytes: int) -> int:
        return self.blob.staging_bytes

    def open(self) -> Handle:
        return _ChunkWriter(self)


class _ChunkWriter(Handle):
    def __init__(self, target: ChunkedTarget) -> None:
        self._target, self._file = target, target.blob.open()
        self._cuts = regular_cuts(target.shape, target.chunks)

    def write(self, box: Box, values: Values) -> None:
        target = self._target
        for index, within, place in overlaps(self._cuts, box):
            offset = int(target.offsets[index])
            chunk = Strided.dense(target.blob, offset, target.chunks, target.dtype, target.label)
            # A chunk at the far edge has gaps, and this is its only writer.
            OpenStrided(replace(chunk, owns_gaps=True), self._file).write(within, values[place])

    def close(self) -> None:
        self._file.close()
