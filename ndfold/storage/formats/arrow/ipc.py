"""Arrow's own file, also called Feather, and its stream. Rows are cut out of a record batch's buffers."""

from __future__ import annotations

import bisect
import io
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ndfold.ir.dtypes import I32, I64
from ndfold.storage.blobs import Blob
from ndfold.storage.formats import Members, OpenRequest
from ndfold.storage.formats.arrow import messages
from ndfold.storage.formats.arrow.columns import (
    PIECE_BYTES,
    Column,
    Cursor,
    Read,
    columns,
    most_rows,
    reading,
    translated,
)
from ndfold.storage.formats.arrow.values import Leaf, leaves, stored_type
from ndfold.storage.protocol import Values

_STREAM_BYTES = 2**23  # that a decompressor holds: its window, its input and its output
_NOT_COMPRESSED = b"\xff" * 8  # in the place of a buffer's full size


def members(blob: Blob, request: OpenRequest) -> Members:
    with translated(blob.label), reading(blob) as read:
        is_file = read(0, len(messages.MAGIC)) == messages.MAGIC
        schema = messages.schema(read, blob.size, is_file)
        batches = messages.of_file(read, blob) if is_file else list(messages.of_stream(read, blob.size))
        found = leaves(schema)
        types = {
            node: stored_type(kind)
            for leaf in found
            for node, kind in zip(leaf.nodes, leaf.types, strict=True)
        }
        firsts = {extra: _first_buffers(types, extra) for extra in {tuple(b.extra_buffers) for b in batches}}

    def opened(number: int) -> Column:
        leaf = found[number]
        parts = [_part(batch, leaf, firsts[tuple(batch.extra_buffers)]) for batch in batches]
        return IpcColumn(blob, leaf, [batch.rows for batch in batches], parts)

    return columns(blob, found, sum(batch.rows for batch in batches), request.name, opened)


def _first_buffers(types: dict[int, pa.DataType], extra: Sequence[int]) -> list[int]:
    """The number of each node's first buffer."""
    rest = iter(extra)
    return list(itertools.accumulate((messages.buffer_count(t, rest) for t in types.values()), initial=0))


class _Part(NamedTuple):
    """What one record batch has of a column, for each of its types from the outermost."""

    nodes: list[list[int]]  # the count of items, and of nulls
    buffers: list[list[list[int]]]  # the position and the size of its validity, and of its offsets or values
    codec: str | None


def _part(batch: messages.Batch, leaf: Leaf, firsts: list[int]) -> _Part:
    buffers = [batch.buffers[firsts[node] : firsts[node + 1]].tolist() for node in leaf.nodes]
    return _Part(batch.nodes[list(leaf.nodes)].tolist(), buffers, batch.codec)


class IpcColumn(Column):
    def __init__(self, blob: Blob, leaf: Leaf, lengths: list[int], parts: list[_Part]) -> None:
        self.types, self.parts = list(map(stored_type, leaf.types)), parts
        self.edges = list(itertools.accumulate(lengths, initial=0))
        super().__init__(blob, leaf, self.edges[-1])
        sizes = ([size for node in part.buffers for _, size in node] for part in parts if part.codec)
        streams = max((sum(min(64 * size, _STREAM_BYTES) for size in each) for each in sizes), default=0)
        self.held_bytes = streams + blob.buffer_bytes(PIECE_BYTES)

    def cursor(self, read: Read) -> Cursor:
        return _Rows(self, read)


class _Buffer(io.RawIOBase):
    """Some of a file's bytes."""

    def __init__(self, read: Read, start: int, size: int) -> None:
        self._read, self._start, self._size, self._position = read, start, size, 0

    def part(self, start: int, stop: int) -> memoryview:
        if not 0 <= start <= stop <= self._size:
            raise ValueError("a buffer is too short")
        return self._read(self._start + start, stop - start)

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> memoryview:
        start, self._position = self._position, min(self._position + size, self._size)
        return self.part(start, self._position)


class _Compressed:
    """A buffer that can only be read forward. It keeps the last part, which the next one may overlap."""

    def __init__(self, read: Read, start: int, size: int, codec: str) -> None:
        self._source, self._codec = (read, start, size), codec
        self._restart()

    def _restart(self) -> None:
        self._stream = pa.CompressedInputStream(pa.PythonFile(_Buffer(*self._source), "r"), self._codec)
        self._kept, self._position = memoryview(b""), 0

    def part(self, start: int, stop: int) -> memoryview:
        if start < self._position - len(self._kept):
            self._restart()
        while self._position < start:
            self._kept = self._next(min(start - self._position, PIECE_BYTES))
        self._kept = self._kept[len(self._kept) - (self._position - start) :]
        if self._position < stop:
            more = self._next(stop - self._position)
            self._kept = memoryview(b"".join((self._kept, more))) if self._kept else more
        return self._kept[: stop - start]

    def _next(self, count: int) -> memoryview:
        if len(data := self._stream.read_buffer(count)) < count:
            raise ValueError("a buffer is too short")
        self._position += count
        return memoryview(data).cast("B")


class _Rows(Cursor):
    def __init__(self, column: IpcColumn, read: Read) -> None:
        self._read = read
        self._column, self._batch = column, -1
        self._buffers: dict[tuple[int, int], _Buffer | _Compressed] = {}

    def rows(self, start: int, stop: int) -> pa.Array:
        edges = self._column.edges
        if (batch := bisect.bisect(edges, start) - 1) != self._batch:
            self._batch, self._buffers = batch, {}
        (rows, _), (values, _) = (nodes := self._column.parts[batch].nodes)[0], nodes[-1]
        stop = min(stop, edges[batch + 1], start + 2 * most_rows(rows, values))
        return self._items(0, start - edges[batch], stop - edges[batch])

    def _items(self, depth: int, start: int, stop: int) -> pa.Array:
        """Some of the batch's items of the column's type at that depth."""
        kind, (count, nulls) = self._column.types[depth], self._column.parts[self._batch].nodes[depth]
        if not 0 <= start <= stop <= count:
            raise ValueError("its offsets lie outside its values")
        buffers, children = [self._bits(depth, 0, start, stop, 1) if nulls else None], []
        if isinstance(kind, pa.StructType):
            children = [self._items(depth + 1, start, stop)]
            kind = pa.struct([("", children[0].type)])
        elif isinstance(kind, pa.FixedSizeListType):
            children = [self._items(depth + 1, start * kind.list_size, stop * kind.list_size)]
            kind = pa.list_(children[0].type, kind.list_size)
        elif isinstance(kind, pa.ListType | pa.LargeListType):
            offsets = self._offsets(depth, start, stop) if count else np.zeros(1, I64)
            children = [self._items(depth + 1, int(offsets[0]), int(offsets[-1]))]
            kind, buffers = pa.large_list(children[0].type), [*buffers, pa.py_buffer(offsets - offsets[0])]
        else:
            buffers.append(self._bits(depth, 1, start, stop, kind.bit_width))
        return pa.Array.from_buffers(kind, stop - start, buffers, children=children or None)

    def _offsets(self, depth: int, start: int, stop: int) -> Values:
        dtype = I64 if isinstance(self._column.types[depth], pa.LargeListType) else I32
        offsets = np.frombuffer(self._bits(depth, 1, start, stop + 1, 8 * dtype.itemsize), dtype).astype(I64)
        if (offsets[1:] < offsets[:-1]).any():
            raise ValueError("its offsets descend")
        return offsets

    def _bits(self, depth: int, number: int, start: int, stop: int, width: int) -> pa.Buffer:
        if (depth, number) not in self._buffers:
            part, read = self._column.parts[self._batch], self._read
            position, size = part.buffers[depth][number]
            if part.codec and size:
                position, size = position + 8, size - 8
            is_compressed = size and part.codec and read(position - 8, 8) != _NOT_COMPRESSED
            self._buffers[depth, number] = (
                _Compressed(read, position, size, str(part.codec))
                if is_compressed
                else _Buffer(read, position, size)
            )
        data = self._buffers[depth, number].part(start * width // 8, -(-stop * width // 8))
        if skipped := start * width % 8:
            bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")
            data = np.packbits(bits[skipped:], bitorder="little").data
        return pa.py_buffer(data)
