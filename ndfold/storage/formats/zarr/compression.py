"""The steps between a chunk's plain bytes and its stored ones: filters, a compressor and a checksum.

Each is a codec of numcodecs, which is called in the task's thread. The zarr library would copy the bytes
once more, and pass each step through an event loop that all threads share.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numcodecs  # type: ignore[import-untyped]
import numpy as np
from numcodecs.compat import ensure_bytes, ensure_contiguous_ndarray  # type: ignore[import-untyped]

from ndfold.storage.formats.filters import inflated, unshuffled
from ndfold.storage.formats.zarr import zstd
from ndfold.storage.formats.zarr.nodes import Document
from ndfold.storage.protocol import Values
from ndfold.storage.remote.store import Data

_BLOSC_SHUFFLES = ("noshuffle", "shuffle", "bitshuffle")  # which numcodecs knows by their numbers


class Compression:
    """Steps in the order in which they encode a chunk of `nbytes`."""

    def __init__(self, settings: Sequence[Document], nbytes: int) -> None:
        self._steps, self._nbytes = list(map(numcodecs.get_codec, settings)), nbytes
        self._names = [step.codec_id for step in self._steps]

    @classmethod
    def of_v2(cls, document: Document, nbytes: int) -> Compression:
        return cls(list(filter(None, [*(document.get("filters") or ()), document.get("compressor")])), nbytes)

    @classmethod
    def of_v3(cls, codecs: Sequence[tuple[str, Document]], nbytes: int) -> Compression | None:
        """From the names and settings of the codecs that follow "bytes". None if one is unknown."""
        settings = []
        for name, own in codecs:
            if name == "blosc":
                own = own | {"shuffle": _BLOSC_SHUFFLES.index(own["shuffle"])}
            elif name not in ("zstd", "gzip", "crc32c") and not name.startswith("numcodecs."):
                return None
            settings.append({**own, "id": name.removeprefix("numcodecs.")})
        return cls(settings, nbytes)

    @property
    def is_lean(self) -> bool:
        """Whether it holds nothing but a chunk's stored bytes and its plain ones."""
        return self._names in ([], ["zstd"], ["blosc"])

    def decoded_into(self, data: Data, out: Values) -> bool:
        """Decode straight into a vector of bytes, if the data says that it fills that."""
        if fits := self._names == ["zstd"] and zstd.declared_size(data) == len(out):
            self._steps[0].decode(data, out)
        return fits

    def decoded(self, data: Any) -> Values:
        for number in reversed(range(len(self._steps))):
            data = self._undone(number, data)
        if len(flat := _bytes(data)) != self._nbytes:
            raise ValueError(f"it holds {len(flat):,} bytes, not {self._nbytes:,}")
        return flat

    def _undone(self, number: int, data: Any) -> Any:
        step, name, flat = self._steps[number], self._names[number], _bytes(data)
        # Blosc trusts its header, and would read past the end of a truncated chunk.
        if name == "blosc" and not 16 <= int.from_bytes(flat[12:16].data, "little") <= len(flat):
            raise ValueError("it is truncated")
        if name == "shuffle" and step.elementsize > 1:
            return unshuffled(flat, step.elementsize)
        # libdeflate must be told the size. A gzip member ends with that, which tells one from several.
        is_one_member = name == "gzip" and int.from_bytes(flat[-4:].data, "little") == self._nbytes
        if (is_one_member or name == "zlib") and set(self._names[:number]) <= {"shuffle", "bitround"}:
            return inflated(flat, self._nbytes, is_gzip=is_one_member)
        return step.decode(data)

    def encoded(self, data: Any) -> bytes:
        for step, name in zip(self._steps, self._names, strict=True):
            data = zstd.compressed(_bytes(data), step) if name == "zstd" else step.encode(data)
        return bytes(ensure_bytes(data))


def _bytes(data: Any) -> Values:
    """A filter may give an array of any shape. One of Python objects raises."""
    return np.frombuffer(ensure_contiguous_ndarray(data) if isinstance(data, np.ndarray) else data, np.uint8)
