"""Reading and writing arrays of text or times, a file at a time, through the library."""

from __future__ import annotations

from typing import Any

import numpy as np
from zarr.buffer.cpu import Buffer

from ndfold.ir.indexing import Box, as_slice
from ndfold.storage.formats.text import Text
from ndfold.storage.formats.zarr.arrays import ZarrSource
from ndfold.storage.formats.zarr.coding import check_unpickled, in_memory
from ndfold.storage.formats.zarr.files import Files
from ndfold.storage.formats.zarr.nodes import Document
from ndfold.storage.pieces import cells, regular_cuts
from ndfold.storage.protocol import Stored, Values


class ZarrText(Text):
    # For a remote array: one of bytes with the same files, which tells if they change.
    stand_in: ZarrSource | None = None

    def __init__(self, files: Files, document: Document, array: Any) -> None:
        super().__init__(array.shape, array.dtype, files.location.label, self._values)
        self._files, self._document, self.storage_chunks = files, document, array.chunks
        self._cuts = regular_cuts(array.shape, array.shards or array.chunks)
        self._key = array.metadata.encode_chunk_key

    def _values(self, box: Box) -> Values:
        contents: dict[str, Any] = {}
        read = self.stand_in.file if self.stand_in else self._files.read
        for index, _ in cells(self._cuts, box):
            if (data := read(key := self._key(index))) is not None:
                contents[key] = Buffer.from_bytes(data)
        return np.asarray(in_memory(self._document, contents)[tuple(map(as_slice, box))])


def opened(files: Files, document: Document) -> ZarrText | None:
    """The array, unless it holds something else, such as records."""
    check_unpickled(document)
    array = in_memory(document, {})
    return ZarrText(files, document, array) if array.dtype.kind in "SUTMm" else None


def of_stand_in(document: Document) -> Document:
    """The metadata of an array of bytes that has the same files."""
    if document["zarr_format"] == 2:
        return document | {"dtype": "|u1", "fill_value": 0, "filters": None, "compressor": None}
    return document | {"data_type": "uint8", "fill_value": 0, "codecs": [{"name": "bytes"}]}


def write(files: Files, document: Document, text: Stored) -> None:
    contents: dict[str, Any] = {}
    array = in_memory(document, contents)
    for index, box in cells(regular_cuts(array.shape, array.shards or array.chunks)):
        if all(box):
            array[tuple(map(as_slice, box))] = text.load(box)
            files.write(key := array.metadata.encode_chunk_key(index), contents.pop(key).to_bytes())
