"""Reading the chunks of one array."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Lock
from typing import Any

import numpy as np

from ndfold.errors import FormatError, SourceChangedError
from ndfold.ir.indexing import Box, Shape, as_slice
from ndfold.storage.blobs import LocalFile
from ndfold.storage.formats.zarr import zips
from ndfold.storage.formats.zarr.checking import CheckedFiles
from ndfold.storage.formats.zarr.coding import ChunkCodec, ChunkLayout, layout_of
from ndfold.storage.formats.zarr.files import Files
from ndfold.storage.formats.zarr.nodes import COMPLETE
from ndfold.storage.formats.zarr.snapshots import Snapshot
from ndfold.storage.location import Location
from ndfold.storage.pieces import overlaps
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides

KEPT_BYTES = 2**23  # of decoded chunks that a task keeps, in case its next blocks need them too
KEPT_CHUNKS = 1024
KEPT_INDEXES = 8
REQUESTS = 8  # that a task has under way at once, if remote chunks are small
_NO_CHUNK = 2**64 - 1  # in a shard's index

Index = tuple[int, ...]


@dataclass(frozen=True)
class ZarrArray(Stored):
    location: Location
    metadata: str
    complete: bool  # no chunk was left out for holding only the fill value

    def __post_init__(self) -> None:
        layout = self.layout
        strides = byte_strides(layout.shape, layout.dtype, layout.chunk.order)
        vars(self).update(label=self.location.label, shape=layout.shape, dtype=layout.dtype, strides=strides)
        vars(self).update(storage_chunks=self.codec.shape, token=self._token())

    @property
    def layout(self) -> ChunkLayout:
        return layout_of(self.metadata)

    @property
    def codec(self) -> ChunkCodec:
        raise NotImplementedError

    def _token(self) -> Any:
        return self.location, self.metadata

    def decoded(self, codec: ChunkCodec, key: str, data: bytes, out: Values | None = None) -> Values:
        try:
            return codec.decode(data, out)
        except MemoryError:
            raise
        except Exception as error:  # each codec has errors of its own
            raise FormatError(f"{self.label}: the chunk {key} is damaged ({error}).") from None

    def fill_chunk(self, key: str) -> Values:
        """The values of a chunk that is not stored. Raises if the array should have every chunk."""
        if self.complete:
            raise FormatError(
                f"{self.label}: the chunk {key} is missing, though ndfold wrote every chunk. If another "
                f"program dropped it for holding only the fill value, delete the array's file {COMPLETE!r}."
            )
        return np.broadcast_to(np.array(self.layout.fill, self.dtype), self.codec.shape)

    def pieces(self, box: Box) -> list[tuple[Index, Any, Any, bool]]:
        """For each chunk in a box: its index, the shared part within each, and whether it is whole."""
        storage_chunks = self.codec.shape
        cuts: Any = [
            range(0, n + length, length) for n, length in zip(self.shape, storage_chunks, strict=True)
        ]
        return [
            (index, (*map(as_slice, within), ...), place, tuple(map(len, within)) == self._extent(index))
            for index, within, place in overlaps(cuts, box)
        ]

    def _extent(self, index: Index) -> Shape:
        axes = zip(index, self.codec.shape, self.shape, strict=True)
        return tuple(min(length, n - i * length) for i, length, n in axes)


@dataclass(frozen=True)
class ZarrSource(ZarrArray):
    snapshot: Snapshot | zips.Folder

    @property
    def codec(self) -> ChunkCodec:
        return self.layout.chunk

    def _token(self) -> Any:
        return self.location, self.snapshot.token if isinstance(self.snapshot, Snapshot) else self.snapshot

    @property
    def files(self) -> tuple[str, ...]:
        if isinstance(self.snapshot, zips.Folder):
            archive = self.snapshot.archive
            return (archive.location.path,) if isinstance(archive, LocalFile) else ()
        return (self.location.path,) if self.location.is_local else ()

    @property
    def is_recorded(self) -> bool:  # type: ignore[override]
        return isinstance(self.snapshot, zips.Folder) or self.snapshot.shows_every_change

    def record(self, boxes: Iterable[Box]) -> None:
        if isinstance(self.snapshot, Snapshot) and not self.is_recorded:
            CheckedFiles(self.location, self.snapshot, self.layout).record(boxes)

    @property
    def cached_chunks(self) -> int:  # type: ignore[override]
        return max(min(KEPT_BYTES // self.codec.nbytes, KEPT_CHUNKS, self.layout.chunks), 1)

    @property
    def caches_whole_chunks(self) -> bool:  # type: ignore[override]
        return self.layout.chunks <= self.cached_chunks

    @property
    def requests(self) -> int:
        return 1 if self.location.is_local else min(self.cached_chunks, REQUESTS)

    def handle_bytes(self, box_bytes: int) -> int:
        codec, index = self.codec, self.layout.index
        working = codec.working_bytes + (0 if self.location.is_local else codec.nbytes)
        if isinstance(self.snapshot, zips.Folder):
            working += zips.working_bytes(self.snapshot.archive, codec.nbytes, index is not None)
        indexes = KEPT_INDEXES * index.nbytes + index.working_bytes if index else 0
        return self.cached_chunks * codec.nbytes + self.requests * working + indexes

    def open(self) -> Handle:
        if isinstance(self.snapshot, zips.Folder):
            index = self.layout.index
            has_checksums = index is not None and index.has_checksum and self.codec.has_checksum
            return _ChunkReader(self, zips.ZippedFiles(self.location, self.snapshot, has_checksums))
        return _ChunkReader(self, CheckedFiles(self.location, self.snapshot, self.layout))


class _ChunkReader(Handle):
    def __init__(self, source: ZarrSource, files: Files) -> None:
        self._source, self._layout, self._files = source, source.layout, files
        self._kept: dict[Index, Values] = {}
        self._indexes: dict[str, Values | None] = {}
        self._keeping, self._indexing = Lock(), Lock()
        self._is_small = source.caches_whole_chunks

    def close(self) -> None:
        self._files.close()

    def read(self, box: Box, out: Values) -> None:
        def move(piece: tuple[Index, Any, Any, bool]) -> None:
            index, within, place, whole = piece
            part = out[place]
            values = self._chunk(index, part if whole and not self._is_small else None)
            if values is not part:
                part[...] = values[within]

        pieces = self._source.pieces(box)
        try:
            if len(pieces) > 1 and self._source.requests > 1:
                with ThreadPoolExecutor(self._source.requests) as pool:
                    list(pool.map(move, pieces))
            else:
                for piece in pieces:
                    move(piece)
        except FormatError:
            self.close()  # the chunks of an array that replaced this one only seem damaged
            raise

    def _chunk(self, index: Index, out: Values | None) -> Values:
        """A chunk's values, which are cached unless `out` is about to take them all."""
        if (values := self._kept.get(index)) is not None:
            return values
        key, data = self._encoded(index)
        source = self._source
        values = (
            source.fill_chunk(key) if data is None else source.decoded(self._layout.chunk, key, data, out)
        )
        if out is None:
            with self._keeping:
                _remember(self._kept, index, values, source.cached_chunks)
        return values

    def _encoded(self, index: Index) -> tuple[str, bytes | None]:
        layout = self._layout
        if layout.index is None:
            return (key := layout.key(index)), self._files.read(key)
        places = list(map(divmod, index, layout.per_shard))
        key = layout.key(tuple(shard for shard, _ in places))
        with self._indexing:
            if key not in self._indexes:
                data = self._files.read(key, layout.index_start, layout.index_length)
                table = None if data is None else self._source.decoded(layout.index, key, data)
                _remember(self._indexes, key, table, KEPT_INDEXES)
            table = self._indexes[key]
        if table is None:
            return key, None
        start, length = map(int, table[tuple(within for _, within in places)])
        if start == _NO_CHUNK:
            return key, None
        if (data := self._files.read(key, start, length)) is None:
            raise SourceChangedError(f"{self._source.label}: the shard {key} was removed while it was read.")
        return key, data


def _remember(known: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    if len(known) >= limit:
        del known[next(iter(known))]
    known[key] = value
