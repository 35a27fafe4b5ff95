"""Writing the chunks of one array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndfold import transposing
from ndfold.errors import FormatError
from ndfold.ir.indexing import Box, Shape, as_slice
from ndfold.storage.formats.zarr.arrays import ZarrArray
from ndfold.storage.formats.zarr.coding import ChunkCodec
from ndfold.storage.formats.zarr.files import LocalFiles, files_at
from ndfold.storage.formats.zarr.writers import FileWriter, LocalWriter
from ndfold.storage.pieces import overlaps, regular_cuts
from ndfold.storage.protocol import Handle, Values

MOST_WRITES = 16  # that a task has under way. Flushes that wait side by side share the disk's commits
LOCAL_BYTES, REMOTE_BYTES = 2**21, 2**24  # of those writes, unless one file is larger
_CHUNK_RECORD = 512  # bytes of Python objects, headers and index for each chunk of a shard


@dataclass(frozen=True)
class ZarrTarget(ZarrArray):
    scratch: str  # as for `files_at`

    @property
    def codec(self) -> ChunkCodec:
        return self.layout.file

    @property
    def writes(self) -> int:
        room = (LOCAL_BYTES if self.location.is_local else REMOTE_BYTES) // self.codec.nbytes
        return max(min(room, MOST_WRITES, math.prod(self.layout.grid)), 1)

    def handle_bytes(self, box_bytes: int) -> int:
        chunk, file = self.layout.chunk, self.codec.nbytes + self.codec.nbytes // 64
        joining = (
            0 if self.layout.index is None else 2 * file + _CHUNK_RECORD * math.prod(self.layout.per_shard)
        )
        return chunk.nbytes + chunk.working_bytes + joining + self.writes * file

    def open(self) -> Handle:
        if isinstance(files := files_at(self.location, self.scratch), LocalFiles):
            return _ChunkWriter(self, LocalWriter(files, self.writes))
        return _ChunkWriter(self, FileWriter(files, self.writes))

    def holds(self, key: str, within: Any, values: Values) -> bool:
        """Whether part of a chunk has these very bits."""
        data = files_at(self.location).read(key)
        try:
            chunk = None if data is None else self.decoded(self.codec, key, data)
        except FormatError:
            return False
        return chunk is not None and chunk[within].astype(self.dtype).tobytes() == values.tobytes()


class _ChunkWriter(Handle):
    """Encodes in the task's thread, and leaves the wait for a disk or a network to other threads."""

    def __init__(self, target: ZarrTarget, files: FileWriter) -> None:
        self._target, self._files, self._layout = target, files, target.layout
        self._cuts = regular_cuts(target.codec.shape, target.layout.chunk.shape)  # of one file

    def write(self, box: Box, values: Values) -> None:
        for index, within, place, whole in self._target.pieces(box):
            key = self._layout.key(index)
            chunks = {} if whole else self._old_chunks(key)
            spans = tuple(range(n)[part] for n, part in zip(self._target.codec.shape, within, strict=False))
            for position, inside, part in overlaps(self._cuts, spans):
                new = values[place][part]
                if new.shape != self._layout.chunk.shape:
                    is_all = new.shape == self._extent(index, position)
                    new = self._padded(
                        new, inside, None if is_all else self._old_values(key, chunks.get(position))
                    )
                chunks[position] = self._layout.chunk.encode(new)
            self._files.write(key, self._layout.joined(chunks))

    def _extent(self, index: Shape, position: Shape) -> Shape:
        """How much of a chunk lies within the array, given its file's index and its own within that."""
        layout = self._layout
        axes = zip(layout.shape, index, layout.file.shape, position, layout.chunk.shape, strict=True)
        return tuple(min(chunk, n - i * file - j * chunk) for n, i, file, j, chunk in axes)

    def _padded(self, values: Values, inside: Box, old: Values | None) -> Values:
        chunk = np.empty(self._layout.chunk.shape, self._layout.dtype)
        chunk[...] = self._layout.fill if old is None else old
        transposing.copy(chunk[tuple(map(as_slice, inside))], values)
        return chunk

    def _old_chunks(self, key: str) -> dict[Shape, bytes]:
        """A file's chunks, still encoded, so that those which a write leaves alone cost only a copy."""
        data = self._files.read(key)
        with _needing_old():
            if data is None:
                self._target.fill_chunk(key)
                return {}
            try:
                return self._layout.split(data)
            except (ValueError, TypeError) as error:
                raise FormatError(f"{self._target.label}: the shard {key} is damaged ({error}).") from None

    def _old_values(self, key: str, data: bytes | None) -> Values | None:
        with _needing_old():
            if data is None:
                self._target.fill_chunk(key)  # which raises if there should be one
                return None
            return self._target.decoded(self._layout.chunk, key, data)

    def close(self) -> None:
        self._files.close()


@contextmanager
def _needing_old() -> Iterator[None]:
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{error} Restore the chunk, since part of it is to be kept.") from None
