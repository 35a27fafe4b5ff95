"""A remote store as the zarr library reads it, for the variables that xarray keeps, such as coordinates."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, NoReturn

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest

from ndfold.errors import FormatError
from ndfold.storage.formats.zarr.arrays import ZarrSource
from ndfold.storage.formats.zarr.files import RemoteFiles, join
from ndfold.storage.formats.zarr.nodes import V2_ATTRS, ancestors, is_name
from ndfold.storage.formats.zarr.text import ZarrText
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored
from ndfold.storage.remote.waiting import on_a_thread


class CheckedStore(Store):
    """Requests are retried, and the chunks of `arrays`, by their paths, are as they were opened."""

    supports_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, location: Location, arrays: Mapping[str, Stored]) -> None:
        super().__init__(read_only=True)
        self._location = location
        sources = {
            path: each.stand_in if isinstance(each, ZarrText) else each for path, each in arrays.items()
        }
        self._arrays = {path: each for path, each in sources.items() if isinstance(each, ZarrSource)}

    def __eq__(self, other: object) -> bool:
        return self is other

    def __str__(self) -> str:
        return self._location.label

    async def get(self, key: str, prototype: Any, byte_range: ByteRequest | None = None) -> Any:
        data = await on_a_thread(self._read, key, *_span(byte_range))
        if data and isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        return None if data is None else prototype.buffer.from_bytes(data)

    def _read(self, key: str, *span: int) -> bytes | None:
        path = next((each for each in ancestors(key) if each in self._arrays), None)
        if path is not None and is_name(key):
            return _chunk(self._arrays[path], key.removeprefix(f"{path}/"), *span)
        try:
            return RemoteFiles(self._location).read(key, *span)
        except PermissionError:
            if is_name(key) or key.endswith(V2_ATTRS):  # the library asks for each version's other metadata
                self._location.check_refusal_means_absent(key)
            return None

    async def get_partial_values(
        self, prototype: Any, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Any]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        return await on_a_thread(lambda: RemoteFiles(self._location).stat(key) is not None)

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in await on_a_thread(lambda: RemoteFiles(self._location).names(prefix.strip("/"))):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        folder = prefix.strip("/")
        for key in await on_a_thread(lambda: RemoteFiles(self._location).keys(folder)):
            yield join(folder, key)

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")

    async def set(self, key: str, value: Any) -> NoReturn:
        await self.delete(key)

    async def delete(self, key: str) -> NoReturn:
        raise ValueError(f"{self} was opened only for reading. Use nf.save or nf.store.")


def _span(request: ByteRequest | None) -> tuple[int, ...]:
    if isinstance(request, RangeByteRequest):
        return request.start, request.end - request.start
    return (-request.suffix, request.suffix) if isinstance(request, SuffixByteRequest) else ()


def _chunk(array: ZarrSource, key: str, *span: int) -> bytes | None:
    if array.layout.number_of(key) < 0:
        raise FormatError(
            f"{array.label} has no chunk {key}, so its group's consolidated metadata is out of date. "
            "Run zarr.consolidate_metadata on the group."
        )
    return array.file(key, *span)
