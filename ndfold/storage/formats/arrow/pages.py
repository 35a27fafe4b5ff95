"""The pages of a Parquet column, which pyarrow does not show: where each lies, and which rows it holds.

Headers are as parquet.thrift has them, in Thrift's compact protocol. A page has a repetition level and a
definition level for each value, null and empty list. The first says at which depth a list begins there.
"""

from __future__ import annotations

import bisect
import threading
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ndfold.storage.formats.arrow import prefixes
from ndfold.storage.formats.arrow.columns import Read
from ndfold.storage.formats.filters import inflated
from ndfold.storage.protocol import Values

USUAL_LEVELS = 2**16  # bytes of a page's levels, up to which what was learned from them is remembered
_HEAD_BYTES = 2**12  # which hold a page's header, and mostly its repetition levels too
_LEVEL_SHARE = 512  # a larger page's levels are looked for in this fraction of it
_ZSTD_BLOCK = 2**17 + 32  # bytes with its headers, before which zstd gives nothing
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

    def head(self, read: Read, start: int) -> memoryview:
        """The first bytes of the page that starts there."""
        return read(start, min(_HEAD_BYTES, self.stop - start))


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
    def __init__(self, head: memoryview, start: int, chunk: Chunk) -> None:
        header, length = _struct(bytes(head), 0)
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

    def repetitions(self, head: memoryview, read: Read) -> bytes:
        """Its repetition levels alone, which come first."""
        data, found = head[self._body - self.start : self.stop - self.start], bytearray()
        if self._level_sizes is not None:
            size = self._level_sizes[0]
            return bytes(data[:size] if size <= len(data) else read(self._body, size))
        whole = self.stop - self._body
        size = min(whole // _LEVEL_SHARE + (_ZSTD_BLOCK if self._codec == "zstd" else 0), whole)
        data = data if size <= len(data) else read(self._body, size)
        for piece in prefixes.decompressed(data, self._codec):
            found += piece
            if len(found) >= (end := 4 + int.from_bytes(found[:4], "little")):
                return bytes(found[4:end])
        return self.contents(read).repetitions

    def _decompressed(self, data: memoryview, size: int) -> memoryview:
        if not (self._codec and size):
            return data
        # libdeflate is the faster, but takes only one of gzip's members, and a page may have several.
        if self._codec == "gzip" and int.from_bytes(data[-4:], "little") == size:
            return inflated(data, size, is_gzip=True).data
        return memoryview(pa.decompress(data, size, self._codec)).cast("B")


def _runs(data: bytes, count: int, largest: int) -> tuple[Values, Values, Values]:
    """Levels are stored as runs of one, and as groups of eight packed into as few bits as they need.

    This gives the level of each run, which is -1 for such groups, its length, and all the packed levels.
    """
    width, at, total = largest.bit_length(), 0, 0
    packed, singles, lengths = list[bytes](), list[int](), list[int]()
    while total < count:
        header, at = _varint(data, at)
        size, length = ((header >> 1) * width, (header >> 1) * 8) if header & 1 else (1, header >> 1)
        packed.append(data[at : at + size] if header & 1 else b"")
        singles.append(-1 if header & 1 else data[at])
        lengths.append(min(length, count - total))
        at, total = at + size, total + length
    own, repeats = np.array(singles).astype(np.int8), np.array(lengths)
    bits = np.unpackbits(np.frombuffer(b"".join(packed), np.uint8), bitorder="little")
    groups = bits[: repeats[own < 0].sum() * width].reshape(-1, width)
    return own, repeats, np.asarray(sum(groups[:, place] << place for place in range(width)))


def decoded_levels(data: bytes, count: int, largest: int) -> Values:
    singles, lengths, packed = _runs(data, count, largest)
    levels = np.repeat(singles, lengths)
    levels[levels < 0] = packed
    return levels


def count_of(level: int, data: bytes, count: int, largest: int) -> int:
    """How many of some levels are that one."""
    singles, lengths, packed = _runs(data, count, largest)
    return int(lengths[singles == level].sum() + np.count_nonzero(packed == level))


def _rows_begun(repetitions: bytes, count: int, depth: int) -> tuple[bool, int]:
    """Whether a page begins with a row, and how many rows begin in it."""
    return bool(count_of(0, repetitions, 1, depth)), count_of(0, repetitions, count, depth)


_remembered = lru_cache(maxsize=128)(_rows_begun)  # most of a column's pages have the very same levels


class _Edge(NamedTuple):
    """Where a page begins, or where the last one ends."""

    levels: int  # before it
    rows: int  # that begin before it
    is_between_rows: bool


class PageIndex:
    """The pages of a chunk, found as far as any thread has asked about them."""

    def __init__(self, chunk: Chunk, row_levels: int, is_fixed: bool) -> None:
        self._chunk = chunk
        self.row_levels = row_levels if chunk.levels == chunk.rows * row_levels else None
        # If the levels add up and no row can have too many, none has too few. Then their count places a page.
        self._is_even = bool(self.row_levels) and is_fixed
        self._pages, self._edges = list[Page](), list[_Edge]()
        self._whole = list[int]()  # the numbers of the pages that begin with a row
        self._next, self._levels, self._begun = chunk.start, 0, 0  # the next page, and what comes before it
        self._lock = threading.Lock()

    def skipped(self, row: int, read: Read) -> tuple[int, range]:
        """How many rows can be passed over on the way to one, and the bytes that hold them."""
        with self._lock:
            while self._begun <= row and self._levels < self._chunk.levels:
                self._add(read)
            if not (count := bisect.bisect(self._whole, row, key=lambda number: self._edges[number].rows)):
                return 0, range(0)
            last = self._whole[count - 1]
            return self._edges[last].rows, range(self._pages[0].start, self._pages[last].start)

    def holding(self, level: int, read: Read) -> tuple[Page, range] | None:
        """The page that has a level and all its levels, unless ragged rows have shifted its ends."""
        with self._lock:
            while not self._edges or self._edges[-1].levels <= level:
                self._add(read)
            number = bisect.bisect(self._edges, level, key=lambda edge: edge.levels) - 1
            first, last = self._edges[number : number + 2]
        is_in_step = first == self._even_edge(first.levels) and last == self._even_edge(last.levels)
        return (self._pages[number], range(first.levels, last.levels)) if is_in_step else None

    def _even_edge(self, levels: int) -> _Edge:
        """The edge after so many levels, if all rows have equally many."""
        rows, rest = divmod(levels, self.row_levels or 1)
        return _Edge(levels, rows + bool(rest), not rest)

    def _add(self, read: Read) -> None:
        head = self._chunk.head(read, self._next)
        page = Page(head, self._next, self._chunk)
        if page.levels:
            begins, begun = self._rows_in(page, head, read)
            if begins:
                self._whole.append(len(self._pages))
            self._pages.append(page)
            self._edges.append(_Edge(self._levels, self._begun, begins))
            self._levels, self._begun = self._levels + page.levels, begun
            if self._levels >= self._chunk.levels:
                self._edges.append(_Edge(self._levels, begun, True))
        self._next = page.stop

    def _rows_in(self, page: Page, head: memoryview, read: Read) -> tuple[bool, int]:
        """Whether the next page begins with a row, and how many rows have begun by its end."""
        if self._is_even:
            before, after = map(self._even_edge, (self._levels, self._levels + page.levels))
            return before.is_between_rows, after.rows
        if not page.is_readable:
            return False, self._chunk.rows
        repetitions = page.repetitions(head, read)
        counted = _remembered if len(repetitions) <= USUAL_LEVELS else _rows_begun
        begins, rows = counted(repetitions, page.levels, self._chunk.depth)
        return begins, self._begun + rows
