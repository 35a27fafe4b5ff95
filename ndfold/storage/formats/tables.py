"""Text files with a row of numbers on each line, read a batch at a time."""

from __future__ import annotations

import bisect
import bz2
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, NamedTuple, TextIO

import numpy as np

from ndfold.errors import FormatError
from ndfold.ir.dtypes import I64, DType
from ndfold.storage.blobs import Blob
from ndfold.storage.location import Location
from ndfold.storage.protocol import Values

BATCH = 2**19  # characters, and the most that a line may have


def stem(location: Location) -> str:
    return os.path.splitext(re.sub(r"(?i)\.(gz|bz2|xz)$", "", location.name))[0]


@contextmanager
def text_of(blob: Blob) -> Iterator[TextIO]:
    """Open a file as text. Its first bytes tell the compression, since its suffix may be out of date."""
    with blob.stream() as stream:
        file = io.BufferedReader(stream, blob.staging_bytes // 4)  # type: ignore[type-var]
        head = file.peek()
        unpacked: Any = file
        if head.startswith(b"\x1f\x8b"):
            unpacked = gzip.GzipFile(fileobj=file)
        elif head.startswith(b"BZh"):
            unpacked = io.BufferedReader(_Streams(file, bz2.BZ2Decompressor, blob.label))
        elif head.startswith(b"\xfd7zXZ\0"):
            unpacked = io.BufferedReader(_Streams(file, lzma.LZMADecompressor, blob.label))
        try:
            yield io.TextIOWrapper(unpacked, "utf-8-sig", "replace")
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise _damaged(blob.label, error) from None


class _Streams(io.RawIOBase):
    """What bzip2 or xz streams hold, one after another as parallel compressors write them.

    BZ2File and LZMAFile take damage at the start of a later stream for the end of the file, which
    would silently drop the remaining rows.
    """

    def __init__(
        self, file: BinaryIO, start: Callable[[], bz2.BZ2Decompressor | lzma.LZMADecompressor], label: str
    ) -> None:
        self._file, self._start, self._label = file, start, label
        self._stream = start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        unpacked = b""
        while not unpacked:
            packed = b""
            if self._stream.eof:
                if not (packed := self._after_padding()):
                    return 0
                self._stream = self._start()
            elif self._stream.needs_input and not (packed := self._file.read(io.DEFAULT_BUFFER_SIZE)):
                raise _damaged(self._label, "it ends inside a compressed stream")
            try:
                unpacked = self._stream.decompress(packed, len(buffer))
            except (OSError, lzma.LZMAError) as error:
                raise _damaged(self._label, error) from None
        buffer[: len(unpacked)] = unpacked
        return len(unpacked)

    def _after_padding(self) -> bytes:
        """The first bytes of the next stream, if there is one. Zeros may follow a stream."""
        packed = self._stream.unused_data.lstrip(b"\0")
        while not packed and (more := self._file.read(io.DEFAULT_BUFFER_SIZE)):
            packed = more.lstrip(b"\0")
        return packed


def _damaged(label: str, cause: Exception | str) -> FormatError:
    return FormatError(f"{label} is damaged or truncated ({cause}).")


def wrong_line(label: str, number: int, line: str, problem: str) -> FormatError:
    return FormatError(f"{label}, line {number}: {line.strip()[:80]!r} {problem}.")


def fields(line: str, comment: str) -> list[str]:
    return line.partition(comment)[0].split()


def first_row(file: TextIO, comment: str, number: int) -> tuple[int, str]:
    """The number and text of the next line that is no comment, or "". The file is at line `number`."""
    while (line := file.readline(BATCH)) and not fields(line, comment):
        number += 1
    return number, line


class RowFormat(NamedTuple):
    """How to parse a file's rows, each of which holds `rank` indices and then `width` numbers."""

    label: str
    comment: str
    rank: int
    width: int
    dtype: DType
    expected: str  # a row, in words

    def batches(self, file: TextIO, number: int) -> Iterator[Rows]:
        """The rest of the file, whose next line is `number`."""
        while text := file.read(BATCH):
            rest = file.readline(BATCH)
            lines = (text + rest).removesuffix("\n").split("\n")
            if len(rest) == BATCH:
                raise wrong_line(self.label, number + len(lines) - 1, lines[-1], "is too long")
            yield self._rows(lines, number)
            number += len(lines)

    def _rows(self, lines: list[str], number: int) -> Rows:
        parsed = self._parsed(lines)
        if parsed is None:
            bad = bisect.bisect(range(len(lines)), False, key=lambda n: self._parsed(lines[: n + 1]) is None)
            raise wrong_line(self.label, number + bad, lines[bad], f"is not {self.expected}")
        return Rows(self, lines, number, parsed["indices"], parsed["numbers"])

    def _parsed(self, lines: list[str]) -> Values | None:
        row = np.dtype([("indices", I64, (self.rank,)), ("numbers", self.dtype, (self.width,))])
        lead = "0 " * (self.rank + self.width)  # NumPy warns if it finds no row
        try:
            return np.loadtxt([lead, *lines], row, self.comment, ndmin=1)[1:]
        except ValueError:
            return None


class Rows(NamedTuple):
    row_format: RowFormat
    lines: list[str]
    number: int  # of the first line
    indices: Values
    numbers: Values

    def error(self, row: int, problem: str) -> FormatError:
        at = [n for n, line in enumerate(self.lines) if fields(line, self.row_format.comment)][row]
        return wrong_line(self.row_format.label, self.number + at, self.lines[at], problem)

    def refuse(self, wrong: Values, problem: str) -> None:
        """Raise an error for the first row in which `wrong` is true."""
        if wrong.any():
            raise self.error(int(np.argwhere(wrong)[0, 0]), problem)

    def coordinates(self) -> tuple[Values, ...]:
        """The indices of the rows, a column for each axis, counted from 0."""
        self.refuse(self.indices < 1, "is out of bounds: indices count from 1")
        return tuple(column - 1 for column in self.indices.T)
