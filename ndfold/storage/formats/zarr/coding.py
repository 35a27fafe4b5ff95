"""How an array is cut into files and chunks, and how a chunk turns into bytes and back."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import zarr
from zarr.buffer.cpu import Buffer
from zarr.storage import MemoryStore, StorePath

from ndfold import transposing
from ndfold.ir.dtypes import DType, supported
from ndfold.ir.indexing import Shape, checked_shape
from ndfold.storage.formats.zarr.compression import Compression
from ndfold.storage.formats.zarr.nodes import V2_ARRAY, V3, Document
from ndfold.storage.protocol import Values, byte_strides
from ndfold.storage.remote.store import Data

_DIGITS = re.compile("[0-9]+")
_EVERY_CHUNK: Any = {"write_empty_chunks": True}
NO_CHUNK = 2**64 - 1  # in a shard's index


def in_memory(document: Document, contents: dict[str, Any]) -> Any:
    """The library's array for some metadata, whose files are the items of `contents`."""
    version = document["zarr_format"]
    contents[V3 if version == 3 else V2_ARRAY] = Buffer.from_bytes(json.dumps(document).encode())
    array = zarr.open_array(MemoryStore(contents), mode="r+", zarr_format=version)
    return array.with_config(_EVERY_CHUNK)


def _one_chunk(document: Document, shape: Shape, **changes: Any) -> Document:
    grid = {"name": "regular", "configuration": {"chunk_shape": shape}}
    cut = {"chunk_grid": grid, "dimension_names": None} if document["zarr_format"] == 3 else {"chunks": shape}
    return {**document, "shape": shape, **cut, **changes}


class ChunkCodec:
    """Encodes and decodes whole chunks, given the metadata of an array that is one chunk."""

    def __init__(self, document: Document) -> None:
        array = in_memory(document, {})
        self.shape: Shape = array.shape
        self.order = list(range(len(self.shape)))  # of the axes in the bytes, slowest first
        self.nbytes: int = math.prod(self.shape) * array.dtype.itemsize
        self._metadata, self._key = array.metadata, array.metadata.encode_chunk_key((0,) * len(self.shape))
        self._dtype, self.has_checksum = array.dtype, False
        self._compression: Compression | None = None  # without it, the library runs the codecs
        if document["zarr_format"] == 2:
            self.order = self.order[:: -1 if document["order"] == "F" else 1]
            self._compression = Compression.of_v2(document, self.nbytes)
        else:
            codecs = [(codec["name"], codec.get("configuration", {})) for codec in _codecs(array)]
            if codecs[0][0] == "transpose":
                self.order = list(codecs.pop(0)[1]["order"])
            (first, layout), *rest = codecs
            self.has_checksum = any(name in ("crc32c", "gzip") or how.get("checksum") for name, how in rest)
            self._dtype = array.dtype.newbyteorder(">" if layout.get("endian") == "big" else "<")
            if first == "bytes":
                self._compression = Compression.of_v3(rest, self.nbytes)
        self._strides = byte_strides(self.shape, self._dtype, self.order)
        # A chunk's bytes and its values, and at worst each step's input and result, and the assembled one.
        self.working_bytes: int = (2 if self._compression and self._compression.is_lean else 5) * self.nbytes

    def decode(self, data: Data, out: Values | None = None) -> Values:
        """The values, which are `out` itself if the codec could put them there."""
        if self._compression is None:
            return np.asarray(self._library({self._key: Buffer.from_bytes(bytes(data))})[...])
        if out is not None and (out.shape, out.dtype) == (self.shape, self._dtype):
            ordered = out.transpose(self.order)
            if ordered.flags.c_contiguous and self._compression.decoded_into(
                data, ordered.ravel().view("u1")
            ):
                return out
        return np.ndarray(self.shape, self._dtype, self._compression.decoded(data), strides=self._strides)

    def encode(self, values: Values) -> bytes:
        if self._compression is None:
            contents: dict[str, Any] = {}
            self._library(contents)[...] = values
            return bytes(contents[self._key].to_bytes())
        ordered = values.transpose(self.order)
        if not ordered.flags.c_contiguous or ordered.dtype != self._dtype:
            transposing.copy(ordered := np.empty(ordered.shape, self._dtype), values.transpose(self.order))
        # Only in version 2 do the steps see the chunk's dtype and shape.
        is_typed = self._metadata.zarr_format == 2
        return self._compression.encoded(ordered if is_typed else ordered.reshape(-1).view("u1"))

    def _library(self, contents: dict[str, Any]) -> Any:
        """As `in_memory`, without parsing the metadata again for each chunk."""
        return zarr.Array(zarr.AsyncArray(self._metadata, StorePath(MemoryStore(contents)), _EVERY_CHUNK))


def _codecs(array: Any) -> list[Document]:
    return [codec.to_dict() for codec in array.metadata.codecs]


def check_unpickled(document: Document) -> None:
    stages = [document.get("compressor") or {}, *(document.get("filters") or ())]
    if any(stage.get("id") == "pickle" for stage in stages):
        raise ValueError("its chunks are pickled, and ndfold never loads pickles")


def file_count(document: Document) -> int:
    """How many chunks or shards an array has, whatever its dtype."""
    array = in_memory(document, {})
    return math.prod(-(-n // k) for n, k in zip(array.shape, array.shards or array.chunks, strict=True))


class ChunkLayout:
    """An array's files. A `file` is one `chunk`, or a shard of several with an `index` of their places."""

    def __init__(self, document: Document) -> None:
        check_unpickled(document)
        array = in_memory(document, {})
        self.dtype: DType = supported(array.dtype, "its values")
        self.shape = checked_shape(array.shape, itemsize=self.dtype.itemsize)
        self.fill = 0 if array.fill_value is None else array.fill_value
        self.key = array.metadata.encode_chunk_key
        lengths = checked_shape(array.shards or array.chunks, "chunks", self.dtype.itemsize)
        if 0 in document.get("chunks", lengths) and 0 not in self.shape:
            raise ValueError("its chunks have a length of 0")
        self.file = self.chunk = ChunkCodec(_one_chunk(document, tuple(max(n, 1) for n in lengths)))
        self.index: ChunkCodec | None = None
        if array.shards and len(codecs := _codecs(array)) == 1:
            shard = codecs[0]["configuration"]
            self.chunk = ChunkCodec(_one_chunk(document, shard["chunk_shape"], codecs=shard["codecs"]))
            self.per_shard = tuple(a // b for a, b in zip(self.file.shape, self.chunk.shape, strict=True))
            kind = {"data_type": "uint64", "fill_value": 0, "codecs": shard["index_codecs"]}
            self.index = ChunkCodec(_one_chunk(document, (*self.per_shard, 2), **kind))
            self.index_length = len(self.index.encode(np.zeros(self.index.shape, np.uint64)))
            self.index_start = 0 if shard["index_location"] == "start" else -self.index_length
        self.grid = tuple(-(-n // k) for n, k in zip(self.shape, self.file.shape, strict=True))  # of files
        self.chunks = math.prod(-(-n // k) for n, k in zip(self.shape, self.chunk.shape, strict=True))

    def joined(self, chunks: Mapping[Shape, bytes]) -> bytes:
        """The file that holds some encoded chunks, which are given by their index within it."""
        if self.index is None:
            [only] = chunks.values()
            return only
        table, ordered = np.full(self.index.shape, NO_CHUNK, np.uint64), sorted(chunks.items())
        start = 0 if self.index_start else self.index_length
        for position, data in ordered:
            table[position] = start, len(data)
            start += len(data)
        parts, index = [data for _, data in ordered], self.index.encode(table)
        return b"".join([*parts, index] if self.index_start else [index, *parts])

    def split(self, file: bytes) -> dict[Shape, bytes]:
        """The inverse of `joined`."""
        if self.index is None:
            return {(0,) * len(self.shape): file}
        table, chunks = self.index.decode(file[self.index_start :][: self.index_length]), {}
        for position in np.ndindex(self.per_shard):
            start, length = table[position].tolist()
            if start != NO_CHUNK:
                if start + length > len(file):
                    raise ValueError("it is truncated")
                chunks[position] = file[start : start + length]
        return chunks

    def key_of(self, number: int) -> str:
        """The key of a file, counting through the grid in C order."""
        index: list[int] = []
        for length in reversed(self.grid):
            number, position = divmod(number, length)
            index.insert(0, position)
        return str(self.key(tuple(index)))

    def number_of(self, key: str) -> int:
        """The inverse of `key_of`, or -1 for a key that is no chunk's."""
        index, number = tuple(map(int, _DIGITS.findall(key)))[: len(self.grid)], 0
        for position, length in zip(index, self.grid, strict=False):
            if position >= length:
                return -1
            number = number * length + position
        return number if len(index) == len(self.grid) and self.key(index) == key else -1


@lru_cache(maxsize=256)
def layout_of(metadata: str) -> ChunkLayout:
    return ChunkLayout(json.loads(metadata))


def layout_key(document: Document) -> str:
    """An array's metadata as `layout_of` takes it: without attributes, which may be large."""
    return json.dumps({key: value for key, value in document.items() if key != "attributes"})
