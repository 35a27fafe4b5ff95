"""The pages of a Parquet column, which pyarrow does not show: where each lies, and which rows it holds.

Headers are as parquet.thrift has them, in Thrift's compact protocol. A page has a repetition level and a
definition level for each value, null and empty list. The first says at which depth a list begins there.
"""

from __future__ import annotations

import bisect
import threading
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ndfold.storage.formats.arrow.columns import Read
from ndfold.storage.protocol import Values

_HEADER_BYTES = 512  # several times what a header of numbers takes
_TRUE, _FALSE, _INTEGERS, _BINARY, _STRUCT = 1, 2, (4, 5, 6), 8, 12  # Thrift's types
_PLAIN, _RLE = 0, 3  # encodings
_CODECS = {"UNCOMPRESSED": None, "LZ4": "lz4_raw"} | {
    n: n.lower() for n in ("SNAPPY", "GZIP", "BROTLI", "ZSTD")
}


class Chunk(NamedTuple):
    """One column of one row group."""

    start: int
    stop: int
    rows: int
    levels: int
    depth: int  # of its lists, which is the largest repetition level
    defined: int  # the definition level of a value that is there
    codec: str


class Contents(NamedTuple):
    """A page's parts, which are decompressed but not decoded."""

    repetitions: bytes
    definitions: bytes
    values: memoryview


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """A number, and the position after it."""
    value = shift = 0
    while (byte := data[at]) > 127:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
    return value | byte << shift, at + 1


def _struct(data: bytes, at: int) -> tuple[dict[int, Any], int]:
    """The counts, flags and structs within one, by their numbers, and the position after it."""
    fields, number = dict[int, Any](), 0
    while byte := data[at]:
        number, kind, at = number + (byte >> 4), byte & 15, at + 1
        if not byte >> 4:
            number, at = _varint(data, at)
            number >>= 1
        if kind == _STRUCT:
            fields[number], at = _struct(data, at)
        elif kind in _INTEGERS:
            value, at = _varint(data, at)
            fields[number] = value >> 1  # without its sign, so that no damaged size leads backward
        elif kind == _BINARY:
            at = sum(_varint(data, at))
        elif kind in (_TRUE, _FALSE):
            fields[number] = kind == _TRUE
        else:
            raise ValueError("a page's header cannot be read")
    return fields, at + 1


class Page:
    def __init__(self, read: Read, start: int, chunk: Chunk) -> None:
        header, length = _struct(bytes(read(start, min(_HEADER_BYTES, chunk.stop - start))), 0)
        first, second = dict(header.get(5, {})), dict(header.get(8, {}))  # the two versions of a data page
        self.start, self._body, self.stop = start, start + length, start + length + header[3]
        self.full_size: int = header[2]  # once it is decompressed
        self.levels: int = (first or second).get(1, 0)  # a dictionary has none
        # Its values are as NumPy holds them, with no checksum for pyarrow to verify.
        self.is_plain = (first.get(2) if first else second.get(4)) == _PLAIN and 4 not in header
        # The second version keeps its levels out of what is compressed.
        self._level_sizes = (second[6], second[5]) if second else None
        self._chunk, self._codec = chunk, _CODECS.get(chunk.codec) if second.get(7, True) else None
        encodings = {first[field] for field, has in ((4, chunk.depth), (3, chunk.defined)) if has and first}
        self.is_readable = chunk.codec in _CODECS and encodings <= {_RLE}  # Parquet has dropped the others

    def contents(self, read: Read) -> Contents:
        data = read(self._body, self.stop - self._body)
        if self._level_sizes is not None:
            middle, end = self._level_sizes[0], sum(self._level_sizes)
            values = self._decompressed(data[end:], self.full_size - end)
            return Contents(bytes(data[:middle]), bytes(data[middle:end]), values)
        data, levels = self._decompressed(data, self.full_size), []
        for is_there in (self._chunk.depth, self._chunk.defined):
            end = 4 + int.from_bytes(data[:4], "little") if is_there else 0
            levels.append(bytes(data[4:end]))
            data = data[end:]
        return Contents(levels[0], levels[1], data)

    def _decompressed(self, data: memoryview, size: int) -> memoryview:
        return memoryview(pa.decompress(data, size, self._codec)).cast("B") if self._codec and size else data


def decoded_levels(data: bytes, count: int, largest: int) -> Values:
    """Levels that are stored as runs of one, and as groups of eight packed into as few bits as they need."""
    width, at, total = largest.bit_length(), 0, 0
    packed, singles, lengths = list[bytes](), list[int](), list[int]()
    while total < count:
        header, at = _varint(data, at)
        size, length = ((header >> 1) * width, (header >> 1) * 8) if header & 1 else (1, header >> 1)
        packed.append(data[at : at + size] if header & 1 else b"")
        singles.append(-1 if header & 1 else data[at])
        lengths.append(min(length, count - total))
        at, total = at + size, total + length
    levels = np.repeat(np.array(singles, np.int16), lengths)
    bits = np.unpackbits(np.frombuffer(b"".join(packed), np.uint8), bitorder="little")
    is_packed = levels < 0
    groups = bits[: np.count_nonzero(is_packed) * width].reshape(-1, width)
    levels[is_packed] = sum(groups[:, place] << place for place in range(width))
    return levels


class PageIndex:
    """The pages of a chunk, found as far as any thread has asked about them."""

    def __init__(self, chunk: Chunk, row_levels: int) -> None:
        self._chunk = chunk
        # If the levels add up, their count places each page. Null rows have fewer, so those pages are read.
        self.row_levels = row_levels if chunk.levels == chunk.rows * row_levels else None
        self._pages, self._edges = list[Page](), [0]  # with the count of levels before each, and after all
        self._rows, self._starts = list[int](), list[int]()  # of the pages that begin with a row
        self._next, self._begun = chunk.start, 0  # the page to look at next, and the rows begun before it
        self._lock = threading.Lock()

    def skipped(self, row: int, read: Read) -> tuple[int, range]:
        """How many rows can be passed over on the way to one, and the bytes that hold them."""
        with self._lock:
            while self._begun <= row and self._edges[-1] < self._chunk.levels:
                self._add(read)
            if (last := bisect.bisect(self._rows, row) - 1) < 0:
                return 0, range(0)
            return self._rows[last], range(self._pages[0].start, self._starts[last])

    def holding(self, level: int, read: Read) -> tuple[Page, range]:
        """The page that has a level, and all the levels that it has."""
        with self._lock:
            while self._edges[-1] <= level:
                self._add(read)
            number = bisect.bisect(self._edges, level) - 1
            return self._pages[number], range(*self._edges[number : number + 2])

    def _add(self, read: Read) -> None:
        page = Page(read, self._next, self._chunk)
        if page.levels:
            begins, begun = self._rows_in(page, read)
            if begins:
                self._rows.append(self._begun)
                self._starts.append(page.start)
            self._pages.append(page)
            self._edges.append(self._edges[-1] + page.levels)
            self._begun = begun
        self._next = page.stop

    def _rows_in(self, page: Page, read: Read) -> tuple[bool, int]:
        """Whether the next page begins with a row, and how many rows have begun by its end."""
        before = self._edges[-1]
        if self.row_levels:
            return not before % self.row_levels, -(-(before + page.levels) // self.row_levels)
        if not page.is_readable:
            return False, self._chunk.rows
        levels = decoded_levels(page.contents(read).repetitions, page.levels, self._chunk.depth)
        return not levels[0], self._begun + len(levels) - int(np.count_nonzero(levels))
