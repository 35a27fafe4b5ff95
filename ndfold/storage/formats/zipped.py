"""The members of a zip archive, as blobs.

Deflate can only be read forward, so each process keeps snapshots of the inflater, from which any
task resumes. Access that still skips far more than it reads has the member unpacked, once, into a
temporary file. So no order of reading inflates more than a few times what it reads, plus the member.
"""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
import threading
import weakref
import zlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ndfold.errors import FormatError
from ndfold.storage.blobs import Blob, Channel
from ndfold.storage.drafts import temporary_directory
from ndfold.storage.protocol import Checksummed

CHECKED_BYTES = 2**20  # a larger stored member may be shared among tasks, so none could finish its CRC
MIN_SPACING = 2**20  # between snapshots, in inflated bytes
MEMBER_SNAPSHOTS = 256
MAX_SNAPSHOTS = 512  # in a process. Each holds zlib's 40 KiB and part of a piece.
MAX_UNPACKED = 32  # temporary files that a process keeps
MAX_MEMBERS = 1024  # that a process remembers
_PIECE = 2**14  # compressed bytes given to zlib at once. It copies what it leaves over.
_STEP = 2**18  # inflated bytes taken from it at once


@dataclass(frozen=True)
class Member(Blob, Checksummed):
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

    def open(self) -> Channel:
        return _Inflating(self) if self.deflated else _Window(self)

    def channel_bytes(self, moved: int) -> int:
        if not self.deflated:
            return self.archive.channel_bytes(moved)
        fetched = self.archive.staging_bytes // 4
        return 4 * _STEP + 2 * fetched + self.archive.channel_bytes(fetched)

    def damaged(self, cause: object) -> FormatError:
        return FormatError(f"{self.label} is damaged ({cause}).")

    def verify(self, interrupt: Callable[[], None] = lambda: None) -> None:
        if self.is_checked_by_readers or (progress := _progress(self)).verified:
            return
        buffer, crc = memoryview(bytearray(self.staging_bytes)), 0
        with self.open() as channel:
            for start in range(0, self.size, len(buffer)):
                interrupt()
                channel.read(part := buffer[: self.size - start], [start], len(part))
                crc = zlib.crc32(part, crc)
        self.check(self.size, crc)
        progress.verified = True

    def check(self, position: int, crc: int) -> None:
        """`crc` is that of everything before `position`."""
        if position == self.size and crc != self.crc:
            raise self.damaged("its bytes do not match their CRC")


class _Window(Channel):
    def __init__(self, member: Member) -> None:
        self._member, self._archive = member, member.archive.open()
        self._checked = self._crc = 0

    def close(self) -> None:
        self._archive.close()

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        member, starts = self._member, list(offsets)
        self._archive.read(packed, [member.start + start for start in starts], span)
        if not member.is_checked_by_readers:
            return
        if not self._checked and 0 < starts[0] <= _PIECE:  # readers of values pass over the header
            header = memoryview(bytearray(starts[0]))
            self._archive.read(header, [member.start], len(header))
            self._checked, self._crc = len(header), zlib.crc32(header)
        for i, start in enumerate(starts):
            if start == self._checked:
                self._crc = zlib.crc32(packed[i * span : (i + 1) * span], self._crc)
                self._checked += span
                member.check(self._checked, self._crc)


@dataclass
class _Cursor:
    inflater: Any = field(default_factory=lambda: zlib.decompressobj(-zlib.MAX_WBITS))
    consumed: int = 0
    position: int = 0
    crc: int = 0

    def copy(self) -> _Cursor:
        return replace(self, inflater=self.inflater.copy())


class _Unpacked:
    """A file with no name, which lasts while anything refers to it."""

    def __init__(self, folder: str) -> None:
        self.file = tempfile.TemporaryFile(prefix="ndfold-", dir=folder)  # noqa: SIM115
        weakref.finalize(self, self.file.close)


class _Progress:
    """What a process knows of one member."""

    def __init__(self, size: int) -> None:
        self.spacing = max(MIN_SPACING, -(-size // MEMBER_SNAPSHOTS))
        self.snapshots: dict[int, _Cursor] = {}  # by position // spacing
        self.allowance = 2 * size  # bytes that may yet be skipped. Reading earns more.
        self.verified = False
        self.unpacked: _Unpacked | None = None
        self.travelling = threading.Lock()  # so that one thread goes far, and the others use its snapshots


_known: OrderedDict[Member, _Progress] = OrderedDict()  # the most recently opened is last
_knowing = threading.Lock()


def _progress(member: Member) -> _Progress:
    with _knowing:
        progress = _known.setdefault(member, _Progress(member.size))
        _known.move_to_end(member)
        if len(_known) > MAX_MEMBERS:
            _known.popitem(last=False)
    return progress


def _forget_the_oldest() -> None:
    with _knowing:
        snapshots = files = 0
        for progress in reversed(_known.values()):
            snapshots += len(progress.snapshots)
            files += progress.unpacked is not None
            if snapshots > MAX_SNAPSHOTS:
                progress.snapshots.clear()
            if files > MAX_UNPACKED:
                progress.unpacked = None


class _Inflating(Channel):
    def __init__(self, member: Member) -> None:
        self._member, self._archive, self._cursor = member, member.archive.open(), _Cursor()
        self._progress = _progress(member) if member.size > _PIECE else _Progress(member.size)
        self._input, self._input_start = memoryview(b""), 0

    def close(self) -> None:
        self._archive.close()

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        progress = self._progress
        for i, offset in enumerate(offsets):
            left = packed[i * span : (i + 1) * span]
            unpacked = progress.unpacked or self._seek(offset)
            while left:
                if unpacked:
                    data = os.pread(unpacked.file.fileno(), min(len(left), _STEP), offset)
                else:
                    data = self._inflate(len(left))
                left[: len(data)] = data
                left, offset = left[len(data) :], offset + len(data)
            progress.allowance += span

    def _seek(self, offset: int) -> _Unpacked | None:
        """Bring the cursor to `offset`, or else give the file to read in its place."""
        progress = self._progress
        if self._resume(offset) >= progress.spacing or progress.allowance < 0:
            with progress.travelling:
                if unpacked := progress.unpacked or (self._unpack() if progress.allowance < 0 else None):
                    return unpacked
                self._resume(offset)
                self._skip(offset - offset % progress.spacing)
        self._skip(offset)
        return None

    def _resume(self, offset: int) -> int:
        """Take the nearest cursor that is not past `offset`, and give how far it has to go."""
        progress = self._progress
        if self._cursor.position > offset:
            self._cursor = _Cursor()
        for slot in range(offset // progress.spacing, self._cursor.position // progress.spacing, -1):
            if snapshot := progress.snapshots.get(slot):
                self._cursor = snapshot.copy()
                break
        return offset - self._cursor.position

    def _skip(self, offset: int) -> None:
        self._progress.allowance -= max(offset - self._cursor.position, 0)
        while self._cursor.position < offset:
            self._inflate(offset - self._cursor.position)

    def _unpack(self) -> _Unpacked:
        member, folder = self._member, temporary_directory()
        advice = (
            f"{member.label} is compressed, and reading it in this order takes {member.size:,} bytes in "
            f"{folder}. Set Dask's temporary-directory, or first save the array as .npy."
        )
        if shutil.disk_usage(folder).free < member.size:
            raise OSError(errno.ENOSPC, advice)
        unpacked, self._cursor = _Unpacked(folder), _Cursor()
        while self._cursor.position < member.size:
            unpacked.file.write(self._inflate(member.size - self._cursor.position))
        unpacked.file.flush()
        self._progress.unpacked = unpacked
        self._progress.snapshots.clear()
        _forget_the_oldest()
        return unpacked

    def _inflate(self, most: int) -> bytes:
        """The next bytes, of which there may be none yet."""
        member, cursor, spacing = self._member, self._cursor, self._progress.spacing
        piece = self._piece()
        try:
            data: bytes = cursor.inflater.decompress(
                piece, min(most, _STEP, spacing - cursor.position % spacing)
            )
        except zlib.error as error:
            raise member.damaged(error) from None
        if not data and (cursor.inflater.eof or not piece):
            raise member.damaged("its compressed data ends early")
        cursor.consumed += len(piece) - len(cursor.inflater.unconsumed_tail)
        cursor.position += len(data)
        cursor.crc = zlib.crc32(data, cursor.crc)
        member.check(cursor.position, cursor.crc)
        slot, past = divmod(cursor.position, spacing)
        if data and not past and slot not in self._progress.snapshots:
            self._progress.snapshots[slot] = cursor.copy()
            _forget_the_oldest()
        return data

    def _piece(self) -> memoryview:
        member, consumed = self._member, self._cursor.consumed
        at = consumed - self._input_start
        if not 0 <= at < len(self._input):
            # A header takes one small read, and a long run ever larger ones.
            wanted = max(2 * len(self._input) * (at == len(self._input)), _PIECE)
            count = min(wanted, member.archive.staging_bytes // 4, member.packed_size - consumed)
            self._input, self._input_start, at = memoryview(bytearray(count)), consumed, 0
            if count:
                self._archive.read(self._input, [member.start + consumed], count)
        return self._input[at : at + _PIECE]
