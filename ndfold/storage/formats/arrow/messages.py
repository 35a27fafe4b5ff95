"""The headers of an Arrow file or stream, which say where each record batch keeps its buffers.

pyarrow gives those only with the buffers themselves. The layout is that of Message.fbs and File.fbs.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ndfold.ir.dtypes import I64
from ndfold.storage.blobs import Blob
from ndfold.storage.formats.arrow.columns import Read, reading
from ndfold.storage.protocol import Values
from ndfold.storage.remote.waiting import at_once

MAGIC = b"ARROW1"
_CONTINUATION = -1  # which has preceded the length of a header since Arrow 0.15
_RECORD_BATCH = 3  # a kind of message
_CODECS = ("lz4", "zstd")
_INTERVAL = b"\x0f\0\0\0pandas.interval"  # a FlatBuffer's text follows its length


class _Table(NamedTuple):
    """A table of a FlatBuffer, whose fields are asked for by their numbers."""

    data: memoryview
    start: int

    def _at(self, code: str, position: int) -> int:
        return int(struct.unpack_from(f"<{code}", self.data, position)[0])

    def _field(self, number: int) -> int | None:
        listing, entry = self.start - self._at("i", self.start), 4 + 2 * number
        offset = self._at("H", listing + entry) if entry < self._at("H", listing) else 0
        return self.start + offset if offset else None

    def number(self, field: int, code: str) -> int:
        return 0 if (at := self._field(field)) is None else self._at(code, at)

    def table(self, field: int) -> _Table | None:
        return None if (at := self._field(field)) is None else _Table(self.data, at + self._at("I", at))

    def vector(self, field: int, width: int) -> Values:
        """A vector whose items are each as large as so many int64."""
        if (found := self.table(field)) is None:
            return np.empty((0, width), I64)
        count = self._at("I", found.start)
        return np.frombuffer(self.data, "<i8", count * width, found.start + 4).reshape(count, width)


def _root(data: memoryview) -> _Table:
    return _Table(data, struct.unpack_from("<I", data)[0])


class Batch(NamedTuple):
    rows: int
    nodes: Values  # for each type, depth first: its count of items, and of nulls
    buffers: Values  # the position of each in the file, and its size there
    extra_buffers: Values  # how many each view of text has, beyond its usual two
    codec: str | None


def _message(read: Read, start: int) -> tuple[_Table | None, int]:
    """A header, or None for the end of a stream, and where its body starts."""
    first, second = struct.unpack("<ii", read(start, 8))
    start, length = (start + 8, second) if first == _CONTINUATION else (start + 4, first)
    return _root(read(start, length)) if length else None, start + length


def _batch(message: _Table | None, body: int) -> Batch:
    if message is None or (header := message.table(2)) is None:
        raise ValueError("a record batch has no header")
    buffers, compression = header.vector(2, 2) + np.array([body, 0]), header.table(3)
    codec = None if compression is None else _CODECS[compression.number(0, "B")]
    return Batch(header.number(0, "Q"), header.vector(1, 2), buffers, header.vector(4, 1)[:, 0], codec)


def _check_byte_order(schema: _Table | None) -> None:
    if schema is None or schema.number(0, "h"):
        raise ValueError("it has no schema, or is big-endian")


def _footer(read: Read, size: int) -> memoryview:
    """The end of a file, from the start of its footer."""
    end = size - 4 - len(MAGIC)
    [length] = struct.unpack("<i", read(end, 4))
    return read(end - length, size - end + length)


def schema(read: Read, size: int, is_file: bool) -> pa.Schema:
    """Intervals are given as plain records, since pandas's type raises for the categories of `pandas.cut`."""
    header = MAGIC + b"\0\0" + _footer(read, size) if is_file else bytes(read(0, _message(read, 0)[1]))
    header = header.replace(_INTERVAL, _INTERVAL.upper())
    return (pa.ipc.open_file if is_file else pa.ipc.open_stream)(header).schema


def of_file(read: Read, blob: Blob) -> list[Batch]:
    def batch_at(start: int) -> Batch:
        with reading(blob) as own:
            return _batch(*_message(own, start))

    footer = _root(_footer(read, blob.size))
    _check_byte_order(footer.table(1))
    return list((at_once if blob.is_remote else map)(batch_at, footer.vector(3, 3)[:, 0].tolist()))


def of_stream(read: Read, size: int) -> Iterator[Batch]:
    message, start = _message(read, 0)
    _check_byte_order(message and message.table(2))
    while start != size:
        message, body = _message(read, start)
        if message is None:
            return
        if message.number(1, "B") == _RECORD_BATCH:
            yield _batch(message, body)
        start = body + message.number(3, "Q")


def buffer_count(kind: pa.DataType, extra: Iterator[int]) -> int:
    """How many buffers a file has for a type. It leaves out the validity of those that cannot have any."""
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return 2 + next(extra, 0)
    has_no_validity = pa.types.is_null(kind) or pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind)
    return int(kind.num_buffers - has_no_validity)
