"""Getting the bytes of an array's chunks: one by one from a disk, or many at once from a server."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from ndfold.errors import SourceChangedError
from ndfold.storage.formats.zarr.coding import NO_CHUNK, ChunkCodec, ChunkLayout
from ndfold.storage.formats.zarr.files import Files
from ndfold.storage.protocol import Values
from ndfold.storage.remote.ahead import merged
from ndfold.storage.remote.store import Data, Reply
from ndfold.storage.remote.waiting import on_a_thread

KEPT_INDEXES = 8
WHOLE_ARRAY = ""  # in place of a chunk's key, it asks whether the array itself still stands

Index = tuple[int, ...]


def place_of(index: Index, layout: ChunkLayout) -> tuple[str, Index]:
    """The key of a chunk's file, and the chunk's position in that if it is a shard."""
    if layout.index is None:
        return layout.key(index), ()
    shard, within = zip(*map(divmod, index, layout.per_shard), strict=True)
    return layout.key(shard), within


class Chunks:
    """The encoded chunks of one array. One that is not stored is None."""

    def __init__(
        self, files: Files, layout: ChunkLayout, decode: Callable[[ChunkCodec, str, Data], Values]
    ) -> None:
        self.files, self._layout, self._decode = files, layout, decode
        self._index = lru_cache(KEPT_INDEXES)(partial(_index, files, layout, decode))
        self._awaited_index = lru_cache(KEPT_INDEXES)(partial(_awaited_index, self._index))

    def read(self, key: str, within: Index) -> Data | None:
        if self._layout.index is None:
            return self.files.read(key)
        span = _span(self._index(key), within)
        return span and _kept(self.files, key, self.files.read(key, *span))

    async def fetch(self, key: str, places: Sequence[Index]) -> Sequence[Data | None]:
        if key == WHOLE_ARRAY:
            await on_a_thread(self.files.close)
            return [None]
        if self._layout.index is None:
            return await self.files.fetch(key, [None])
        index = await asyncio.shield(self._awaited_index(key))  # other requests may wait for it too
        spans = [_span(index, within) for within in places]
        replies = iter(await merged(partial(self._runs, key), list(filter(None, spans))))
        return [span and next(replies).data for span in spans]

    async def _runs(self, key: str, spans: list[tuple[int, int]]) -> list[Reply]:
        return [Reply(_kept(self.files, key, data)) for data in await self.files.fetch(key, spans)]


def _index(
    files: Files, layout: ChunkLayout, decode: Callable[[ChunkCodec, str, Data], Values], key: str
) -> Values | None:
    assert layout.index is not None
    data = files.read(key, layout.index_start, layout.index_length)
    return None if data is None else decode(layout.index, key, data)


def _awaited_index(read: Callable[[str], Values | None], key: str) -> asyncio.Future[Values | None]:
    future = asyncio.ensure_future(on_a_thread(read, key))
    future.add_done_callback(asyncio.Future.exception)  # or else asyncio logs an error that no read wanted
    return future


def _span(index: Values | None, within: Index) -> tuple[int, int] | None:
    start, length = (NO_CHUNK, 0) if index is None else index[within].tolist()
    return None if start == NO_CHUNK else (start, length)


def _kept(files: Files, key: str, data: Data | None) -> Data:
    if data is None:
        raise SourceChangedError(f"{files.location.label}: the shard {key} was removed while it was read.")
    return data
