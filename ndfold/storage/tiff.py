"""A series of tifffile as a Zarr array. The series' own items are pages, and not pixels."""

from __future__ import annotations

from typing import Any

import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store
from zarr.storage import MemoryStore, WrapperStore


def pixels(series: Any) -> Any:
    return zarr.open_array(_WholeChunks(series.aszarr(level=0)), mode="r")


class _WholeChunks(WrapperStore[Store]):
    """Newer releases of zarr ask for a part of a chunk, which tifffile's store refuses."""

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        whole = await super().get(key, prototype)
        return None if whole is None else await MemoryStore({key: whole}).get(key, prototype, byte_range)
