"""The members of a zip archive, as blobs.

Deflate can only be read forward, and tasks read in any order. So a process inflates a compressed
member into a temporary file, as far as any task has request, and all its tasks read from there.
"""

from __future__ import annotations

import errno
import shutil
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from ndfold import system
from ndfold.errors import FormatError
from ndfold.storage.blobs import Blob, OpenBlob
from ndfold.storage.drafts import temporary_directory
from ndfold.storage.protocol import Checksummed

CHECKED_BYTES = 2**20  # a larger stored member may be shared among tasks, so none could finish its CRC
HEAD_BYTES = 2**18  # inflated in memory, so that a header or a small member needs no file
MAX_COPIES = 32  # temporary files that a process keeps
_HEADER = 2**14  # bytes that cover a .npy header, and so the size of a first read
_PIECE = 2**17  # compressed bytes given to zlib at once. It copies what it leaves over.
_STEP = 2**18  # the most inflated bytes taken from it at once


@dataclass(frozen=True)
class ZipMember(Blob, Checksummed):
    archive: Blob
    name: str
    start: int
    packed_size: int
    full_size: int
    crc: int
    deflated: bool

    def __post_init__(self) -> None:
        vars(self)["is_checked_by_readers"] = self.deflated or self.full_size <= CHECKED_BYTES
        if not self.deflated:
            vars(self).update(max_gap=self.archive.max_gap, staging_bytes=self.archive.staging_bytes)

    @property
    def label(self) -> str:
        return f"{self.archive.label}[{self.name!r}]"

    @property
    def size(self) -> int:
        return self.full_size

    def open(self) -> OpenBlob:
        return _OpenDeflated(self) if self.deflated else _OpenUncompressed(self)

    def buffer_bytes(self, moved: int) -> int:
        if not self.deflated:
            return self.archive.buffer_bytes(moved)
        fetched = self.archive.staging_bytes // 4
        return 6 * _STEP + 2 * fetched + self.archive.buffer_bytes(fetched)

    def damaged(self, cause: object) -> FormatError:
        return FormatError(f"{self.label} is damaged ({cause}).")

    def verify(self, interrupt: Callable[[], None] = lambda: None) -> None:
        if self.is_checked_by_readers or _verified(self).is_set():
            return
        buffer, crc = memoryview(bytearray(self.staging_bytes)), 0
        with self.open() as opened:
            for start in range(0, self.size, len(buffer)):
                interrupt()
                opened.read(part := buffer[: self.size - start], [start], len(part))
                crc = zlib.crc32(part, crc)
        self.check(self.size, crc)
        _verified(self).set()

    def check(self, position: int, crc: int) -> None:
        """Raise if `position` is the member's end and `crc`, that of all bytes before it, is wrong."""
        if position == self.size and crc != self.crc:
            raise self.damaged("its bytes do not match their CRC")


class _OpenUncompressed(OpenBlob):
    def __init__(self, member: ZipMember) -> None:
        self._member, self._archive = member, member.archive.open()
        self._checked = self._crc = 0

    def close(self) -> None:
        self._archive.close()

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        member, starts = self._member, list(offsets)
        self._archive.read(packed, [member.start + start for start in starts], span)
        if not member.is_checked_by_readers:
            return
        if not self._checked and 0 < starts[0] <= _HEADER:  # readers of values pass over the header
            header = memoryview(bytearray(starts[0]))
            self._archive.read(header, [member.start], len(header))
            self._checked, self._crc = len(header), zlib.crc32(header)
        for i, start in enumerate(starts):
            if start == self._checked:
                self._crc = zlib.crc32(packed[i * span : (i + 1) * span], self._crc)
                self._checked += span
                member.check(self._checked, self._crc)


@lru_cache(maxsize=1024)
def _verified(member: ZipMember) -> threading.Event:
    """A flag that is set once this process has checked a stored member's CRC."""
    return threading.Event()


class _OpenDeflated(OpenBlob):
    def __init__(self, member: ZipMember) -> None:
        # Opening and closing the archive notice a change to it, even if every byte comes from the copy.
        self._member, self._archive = member, member.archive.open()
        self._head, self._pieces = bytearray(), _inflated(member)
        self._copy: _Copy | None = None

    def close(self) -> None:
        self._archive.close()

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        for i, offset in enumerate(offsets):
            out, stop = packed[i * span : (i + 1) * span], offset + span
            if stop <= HEAD_BYTES:
                while len(self._head) < stop:
                    self._head += next(self._pieces)
                out[:] = self._head[offset:stop]
            else:
                self._copy = self._copy or _copies.of(self._member)
                self._copy.read(out, offset)


class _Copy:
    """A member's inflated bytes, in a file with no name that lasts while anything refers to it."""

    def __init__(self, member: ZipMember) -> None:
        self._member, self._folder = member, temporary_directory()
        self._file = tempfile.TemporaryFile(prefix="ndfold-", dir=self._folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._pieces, self._length = _inflated(member), 0
        self._extending = threading.Lock()
        self.bytes_read = 0

    def read(self, out: memoryview, offset: int) -> None:
        self.bytes_read += len(out)
        if self._length < offset + len(out):
            with self._extending:
                self._extend(offset + len(out))
        while out:
            done = system.read_at(self._file.fileno(), out, offset)
            out, offset = out[done:], offset + done

    def _extend(self, length: int) -> None:
        if shutil.disk_usage(self._folder).free < length - self._length:
            raise OSError(
                errno.ENOSPC,
                f"{self._member.label} is compressed, and reading it takes up to {self._member.size:,} bytes "
                f"in {self._folder}. Set Dask's temporary-directory to a folder with room.",
            )
        try:
            while self._length < length:
                data = next(self._pieces)
                while data:
                    done = system.write_at(self._file.fileno(), data, self._length)
                    data, self._length = data[done:], self._length + done
        except BaseException:  # a piece may have been lost, so the next reader starts again
            self._pieces, self._length = _inflated(self._member), 0
            raise


class _CopyCache:
    """The copies that a process keeps between tasks.

    A new copy displaces those that have been read through, so a pass over many members keeps few
    on disk, and no member is inflated again until about as many bytes have been read from it.
    """

    def __init__(self) -> None:
        self._copies: dict[ZipMember, _Copy] = {}  # the most recently opened is last
        self._lock = threading.Lock()

    def of(self, member: ZipMember) -> _Copy:
        with self._lock:
            if (copy := self._copies.pop(member, None)) is None:
                unread = [(m, c) for m, c in self._copies.items() if c.bytes_read < m.size - HEAD_BYTES]
                self._copies, copy = dict(unread[1 - MAX_COPIES :]), _Copy(member)
            self._copies[member] = copy
            return copy


_copies = _CopyCache()


def _inflated(member: ZipMember) -> Iterator[bytes]:
    """A member's bytes in order. The last piece comes only if the CRC of them all is right."""
    inflater, position, crc = zlib.decompressobj(-zlib.MAX_WBITS), 0, 0
    for piece in _compressed(member):
        while position < member.size:
            limit = min(max(position, _HEADER), _STEP, member.size - position)
            try:
                data = inflater.decompress(piece, limit)
            except zlib.error as error:
                raise member.damaged(error) from None
            if not data:
                break
            piece = memoryview(inflater.unconsumed_tail)
            position, crc = position + len(data), zlib.crc32(data, crc)
            member.check(position, crc)
            yield data
        if inflater.eof:
            break
    raise member.damaged("its compressed data ends early")


def _compressed(member: ZipMember) -> Iterator[memoryview]:
    """A member's compressed bytes in order. A header takes one small read, and a long run larger ones."""
    start = 0
    while start < member.packed_size:
        count = min(max(start, _HEADER), member.archive.staging_bytes // 4, member.packed_size - start)
        fetched = memoryview(bytearray(count))
        with member.archive.open() as archive:
            archive.read(fetched, [member.start + start], count)
        start += count
        yield from (fetched[at : at + _PIECE] for at in range(0, count, _PIECE))
