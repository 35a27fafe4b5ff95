"""Writing the chunks of one array."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndfold.errors import FormatError
from ndfold.ir.indexing import Box
from ndfold.storage.drafts import flush
from ndfold.storage.formats.zarr.arrays import ZarrArray
from ndfold.storage.formats.zarr.coding import ChunkCodec
from ndfold.storage.formats.zarr.files import Files, files_at
from ndfold.storage.formats.zarr.nodes import ancestors
from ndfold.storage.protocol import Handle, Values


@dataclass(frozen=True)
class ZarrTarget(ZarrArray):
    scratch: str  # as for `files_at`

    @property
    def codec(self) -> ChunkCodec:
        return self.layout.file

    def handle_bytes(self, box_bytes: int) -> int:
        return self.codec.nbytes + self.codec.working_bytes + self.codec.nbytes // 64

    def open(self) -> Handle:
        return _ChunkWriter(self, files_at(self.location, self.scratch))

    def holds(self, key: str, within: Any, values: Values) -> bool:
        """Whether part of a chunk has these very bits."""
        data = files_at(self.location).read(key)
        try:
            chunk = None if data is None else self.decoded(self.codec, key, data)
        except FormatError:
            return False
        return chunk is not None and chunk[within].astype(self.dtype).tobytes() == values.tobytes()


class _ChunkWriter(Handle):
    def __init__(self, target: ZarrTarget, files: Files) -> None:
        self._target, self._files = target, files
        self._folders: set[str] = set()

    def write(self, box: Box, values: Values) -> None:
        target, codec = self._target, self._target.codec
        for index, within, place, whole in target.pieces(box):
            key, chunk = target.layout.key(index), values[place]
            if chunk.shape != codec.shape:
                chunk = np.full(codec.shape, target.layout.fill, target.dtype) if whole else self._old(key)
                chunk[within] = values[place]
            self._files.write(key, codec.encode(chunk))
            self._folders.update(ancestors(key))

    def _old(self, key: str) -> Values:
        target, data = self._target, self._files.read(key)
        try:
            old = target.fill_chunk(key) if data is None else target.decoded(target.codec, key, data)
        except FormatError as error:
            raise FormatError(
                f"{error} A store into part of that chunk cannot finish. Restore the chunk, or delete "
                f"{target.scratch} to leave the store partly done."
            ) from None
        return old.astype(target.dtype)

    def close(self) -> None:
        if self._target.location.is_local:
            for folder in self._folders:
                flush(os.path.join(self._target.location.path, folder))
