"""Reading the chunks of one array."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndfold.errors import FormatError
from ndfold.ir.indexing import Box, Shape, as_slice
from ndfold.storage.blobs import LocalFile
from ndfold.storage.formats.zarr import zips
from ndfold.storage.formats.zarr.checking import CheckedFiles
from ndfold.storage.formats.zarr.coding import ChunkCodec, ChunkLayout, layout_of
from ndfold.storage.formats.zarr.fetching import KEPT_INDEXES, WHOLE_ARRAY, Chunks, Index, place_of
from ndfold.storage.formats.zarr.nodes import COMPLETE
from ndfold.storage.formats.zarr.snapshots import Snapshot
from ndfold.storage.location import Location
from ndfold.storage.pieces import overlaps
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides
from ndfold.storage.read_costs import chunks_along
from ndfold.storage.remote import ahead
from ndfold.storage.remote.ahead import Part
from ndfold.storage.remote.store import Data

KEPT_BYTES = 2**23  # of decoded chunks that a task keeps, in case its next blocks need them too
KEPT_CHUNKS = 1024
FETCHING_BYTES = 2**24  # for the remote chunks of one read that were not fetched ahead of it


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

    def decoded(self, codec: ChunkCodec, key: str, data: Data, out: Values | None = None) -> Values:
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

    def __hash__(self) -> int:
        return hash(self.location.path)  # which is quick, since each remote chunk takes a dozen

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

    def note(self, boxes: Collection[Box]) -> bool:
        return not self.is_recorded and self._checked().note(boxes)

    def note_ahead(self, boxes: Collection[Box], chunks: int) -> int:
        return chunks if self.is_recorded or not chunks else self._checked().note_ahead(boxes, chunks)

    def confirm(self, boxes: Collection[Box]) -> int:
        return self._checked().confirm(boxes) if boxes and isinstance(self.snapshot, Snapshot) else 0

    def _checked(self) -> CheckedFiles:
        assert isinstance(self.snapshot, Snapshot)
        return CheckedFiles(self.location, self.snapshot, self.layout)

    @property
    def cached_chunks(self) -> int:  # type: ignore[override]
        return max(min(KEPT_BYTES // self.codec.nbytes, KEPT_CHUNKS, self.layout.chunks), 1)

    @property
    def caches_whole_chunks(self) -> bool:  # type: ignore[override]
        return self.layout.chunks <= self.cached_chunks

    @property
    def is_remote(self) -> bool:  # type: ignore[override]
        return not self.location.is_local

    def fetches(self, box: Box) -> Iterable[Part]:
        if self.is_remote:
            yield Part(self, WHOLE_ARRAY, (), 0)
            yield from self.parts(itertools.product(*map(chunks_along, box, self.codec.shape)))

    def parts(self, indices: Iterable[Index]) -> Iterator[Part]:
        layout, nbytes = self.layout, self.codec.nbytes + self._unzipping_bytes // 2
        return (Part(self, *place_of(index, layout), nbytes) for index in indices)

    @property
    def _unzipping_bytes(self) -> int:
        if isinstance(self.snapshot, Snapshot):
            return 0
        return zips.working_bytes(self.snapshot.archive, self.codec.nbytes, self.layout.index is not None)

    @property
    def fetching_bytes(self) -> int:
        """A chunk is held twice as it arrives, and a small one takes more to ask for than to hold."""
        each = 2 * self.codec.nbytes + self._unzipping_bytes + 2**16
        return max(min(FETCHING_BYTES, (self.layout.chunks + 1) * each), each)

    def handle_bytes(self, box_bytes: int) -> int:
        codec, index = self.codec, self.layout.index
        working = codec.working_bytes + (self.fetching_bytes if self.is_remote else self._unzipping_bytes)
        indexes = KEPT_INDEXES * index.nbytes + index.working_bytes if index else 0
        return self.cached_chunks * codec.nbytes + working + indexes

    def connect(self) -> Chunks:
        if isinstance(self.snapshot, zips.Folder):
            index = self.layout.index
            has_checksums = index is not None and index.has_checksum and self.codec.has_checksum
            return Chunks(
                zips.ZippedFiles(self.location, self.snapshot, has_checksums), self.layout, self.decoded
            )
        return Chunks(self._checked(), self.layout, self.decoded)

    def file(self, key: str, *span: int) -> bytes | None:
        """The bytes of a chunk or a shard, for the zarr library to decode."""
        self.record([tuple(map(range, self.shape))])
        if (data := self.connect().files.read(key, *span)) is None:
            self.fill_chunk(key)  # which raises if there should be none
        return data

    def open(self) -> Handle:
        return _RemoteReader(self) if self.is_remote else _LocalReader(self)


class _ChunkReader(Handle):
    def __init__(self, source: ZarrSource) -> None:
        self._source, self._layout = source, source.layout
        self._kept: dict[Index, Values] = {}
        self._is_small, self._most_kept = source.caches_whole_chunks, source.cached_chunks

    def _encoded(self, indices: Sequence[Index]) -> Generator[tuple[str, Data | None]]:
        """The key and the bytes of each chunk in turn."""
        raise NotImplementedError

    def read(self, box: Box, out: Values) -> None:
        source, missing = self._source, []
        for piece in source.pieces(box):
            index, within, place, _ = piece
            if index in self._kept:
                out[place] = self._kept[index][within]
            else:
                missing.append(piece)
        try:
            with closing(self._encoded([piece[0] for piece in missing])) as chunks:
                for (index, within, place, whole), (key, data) in zip(missing, chunks, strict=True):
                    part = out[place]
                    # A chunk that is all taken is not kept.
                    own = part if whole and not self._is_small else None
                    values = (
                        source.fill_chunk(key)
                        if data is None
                        else source.decoded(source.codec, key, data, own)
                    )
                    if own is None:
                        self._keep(index, values)
                    if values is not part:
                        part[...] = values[within]
        except FormatError:
            self.close()  # the chunks of an array that replaced this one only seem damaged
            raise

    def _keep(self, index: Index, values: Values) -> None:
        if len(self._kept) >= self._most_kept:
            del self._kept[next(iter(self._kept))]
        self._kept[index] = values


class _LocalReader(_ChunkReader):
    def __init__(self, source: ZarrSource) -> None:
        super().__init__(source)
        self._chunks = source.connect()

    def _encoded(self, indices: Sequence[Index]) -> Generator[tuple[str, Data | None]]:
        places = (place_of(index, self._layout) for index in indices)
        return ((key, self._chunks.read(key, within)) for key, within in places)

    def close(self) -> None:
        self._chunks.files.close()


class _RemoteReader(_ChunkReader):
    """It asks whether the array still stands along with its first chunks, and not after its last."""

    def __init__(self, source: ZarrSource) -> None:
        super().__init__(source)
        self._ahead, self._checks = ahead.current() or ahead.ReadAhead(), [Part(source, WHOLE_ARRAY, (), 0)]

    def _encoded(self, indices: Sequence[Index]) -> Generator[tuple[str, Data | None]]:
        parts, self._checks = [*self._checks, *self._source.parts(indices)], []
        with closing(self._ahead.read(parts, self._source.fetching_bytes)) as results:
            yield from ((p.key, data) for p, data in zip(parts, results, strict=True) if p.key != WHOLE_ARRAY)
