"""Runs of bytes that are read by position: local files and remote objects.

Files are not mapped: mapped pages count toward a worker's memory limit, and a truncated map
ends the process.
"""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, BinaryIO, ClassVar, NamedTuple

from ndfold import system
from ndfold.errors import FormatError, SourceChangedError
from ndfold.storage.location import Location, naming
from ndfold.storage.protocol import Closing
from ndfold.storage.remote import Store, ahead, connect, pinned
from ndfold.storage.remote.ahead import Part
from ndfold.storage.remote.store import Reply
from ndfold.storage.versions import UNKNOWN_SIZE, Version

NO_VERSIONS = (
    "the server gives neither an ETag nor a date, so a change while it is read could go unnoticed. "
    "If it may change, download it first."
)
_SHORTEST_RUN, _GROWTH = 2**13, 4  # of a buffered blob's requests, in bytes, and from one to the next
_KEPT_RUNS, _KEPT_BYTES = 8, 2 * ahead.LONGEST_RUN


class OpenBlob(Closing):
    """An open blob. Each call moves runs of `span` bytes, which lie one after another in `packed`."""

    descriptor: int | None = None  # of a local file

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        raise NotImplementedError

    def write(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        raise NotImplementedError


class Blob:
    """A run of bytes that can be opened. It pickles, and equals another only if their bytes are the same."""

    max_gap: ClassVar[int] = 4096  # reading over a gap of up to a page is cheaper than another call
    staging_bytes: ClassVar[int] = 2**20  # for bytes that need rearranging on their way
    is_remote: ClassVar[bool] = False
    buffered_bytes: ClassVar[int] = 0  # that it holds more, if it is opened by `buffered`

    @property
    def label(self) -> str:
        raise NotImplementedError

    @property
    def size(self) -> int:
        raise NotImplementedError

    def open(self) -> OpenBlob:
        raise NotImplementedError

    def buffered(self) -> OpenBlob:
        """As `open`, for a library that makes many short reads and cannot say which come next."""
        return self.open()

    def buffer_bytes(self, moved: int) -> int:
        """What the open blob may allocate while it moves so many bytes."""
        return 0

    def fetches(self, offsets: Iterable[int], span: int) -> Iterable[Part]:
        """What a read of these runs takes from a server, if the blob `is_remote`."""
        return ()

    def stream(self, is_buffered: bool = False) -> BinaryIO:
        """A seekable file object, for headers and for libraries. Close it to check the version."""
        opened = self.buffered() if is_buffered else self.open()
        return io.BufferedReader(_Stream(opened, self.size), min(self.max_gap, 2**16))


def blob_at(location: Location) -> Blob:
    """The file or object as it is now."""
    if not location.is_local:
        return _remote_file(pinned(location))
    with naming(location.label):
        mode = os.stat(location.path).st_mode
        if stat.S_ISREG(mode):
            return LocalFile(location, Version.of(location.path))
    if stat.S_ISDIR(mode):
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), location.label)
    raise FormatError(f"{location.label} is a pipe or a device. Name an ordinary file.")


@dataclass(frozen=True)
class _Versioned(Blob):
    location: Location
    version: Version

    @property
    def label(self) -> str:
        return self.location.label

    @property
    def size(self) -> int:
        return self.version.size


@dataclass(frozen=True)
class LocalFile(_Versioned):
    writable: bool = field(default=False, kw_only=True)  # then it is expected to change
    opened_on: str = field(default_factory=system.host, kw_only=True, compare=False, repr=False)

    @classmethod
    def for_writing(cls, path: str, label: str) -> LocalFile:
        return cls(Location(path, label), Version.of(path), writable=True)

    def open(self) -> OpenBlob:
        return _OpenFile(self)

    def is_at(self, now: Version) -> bool:
        """Whether a file of that version is this one. Another host may have a copy, with its own inode."""
        if self.writable or now == self.version:
            return True
        return now.content == self.version.content and system.host() != self.opened_on


class _OpenFile(OpenBlob):
    descriptor: int

    def __init__(self, file: LocalFile) -> None:
        self._file, mode = file, os.O_RDWR if file.writable else os.O_RDONLY
        try:
            self.descriptor = system.patiently(os.open, file.location.path, mode | system.BINARY)
        except FileNotFoundError:
            raise SourceChangedError(
                f"{file.label} is missing. It was removed, or this worker cannot see {file.location.path}."
            ) from None
        if not file.is_at(Version.of(self.descriptor)):
            self.close()

    def close(self) -> None:
        now = Version.of(self.descriptor)
        os.close(self.descriptor)
        if not self._file.is_at(now):
            raise self._file.version.error(now, self._file.label)

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        for i, offset in enumerate(offsets):
            left = packed[i * span : (i + 1) * span]
            while left:
                done = system.read_at(self.descriptor, left, offset)
                if not done:
                    raise SourceChangedError(
                        f"{self._file.label} was cut short after it was opened. Open it again."
                    )
                left, offset = left[done:], offset + done

    def write(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        with naming(self._file.label):
            for i, offset in enumerate(offsets):
                left = packed[i * span : (i + 1) * span]
                while left:
                    done = system.write_at(self.descriptor, left, offset)
                    left, offset = left[done:], offset + done


@dataclass(frozen=True)
class RemoteFile(_Versioned):
    opening: bytes = field(default=b"", repr=False)  # tells two opens apart where no version does

    max_gap = 2**19  # about what arrives in the time that another request would take to start
    staging_bytes = 2**24
    is_remote = True
    buffered_bytes = _KEPT_BYTES + 2 * ahead.LONGEST_RUN

    def open(self) -> OpenBlob:
        return _OpenRemote(self)

    def buffered(self) -> OpenBlob:
        return _Buffered(self)

    def connect(self) -> _Ranges:
        with _still_there(self):
            return _Ranges(connect(self.location))

    def fetches(self, offsets: Iterable[int], span: int) -> Iterable[Part]:
        return (Part(self, str(start // ahead.LONGEST_RUN), (start, span), span) for start in offsets)

    def buffer_bytes(self, moved: int) -> int:
        return 2 * moved


class _Ranges(NamedTuple):
    store: Store

    async def fetch(self, key: str, places: Sequence[tuple[int, int]]) -> list[Reply]:
        return await ahead.merged(partial(self.store.fetch, self.store.root), places)


def _remote_file(location: Location) -> RemoteFile:
    store = connect(location)
    version = store.stat(store.root)
    if store.is_unsettled(version):
        store.wait_past(store.root, version.modified)
    if location.is_web and not 0 <= version.size <= 1:
        # This fails if the server would answer each read with the whole file.
        [(_, reported)] = store.read(store.root, [(1, 1)])
        if version.size == UNKNOWN_SIZE and reported is not None:
            version = reported
    if version.size == UNKNOWN_SIZE:
        raise OSError(f"{location.label}: the server does not give its size, so it cannot be read in ranges.")
    if version.shows_changes:
        return RemoteFile(location, version)
    location.warn(NO_VERSIONS)
    return RemoteFile(location, version, location.state.token)


class _OpenRemote(OpenBlob):
    def __init__(self, file: RemoteFile) -> None:
        self._file, reader = file, ahead.current()
        self._store: Store = (reader.connection(file) if reader else file.connect()).store
        self._is_confirmed = True  # every response so far gave the version of its bytes

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        file = self._file
        try:
            with closing(self._replies(offsets, span)) as replies:
                for i, (data, version) in enumerate(replies):
                    if version is not None and not file.version.agrees(version):
                        raise file.version.error(version, file.label)
                    self._is_confirmed &= version is not None and version.content == file.version.content
                    if len(data) != span:
                        raise OSError(f"{file.label}: asked for {span:,} bytes and got {len(data):,}.")
                    packed[i * span : (i + 1) * span] = data
        except (ConnectionError, SourceChangedError):
            raise
        except OSError:
            self._check()  # a change is the likeliest cause
            raise

    def _replies(self, offsets: Iterable[int], span: int) -> Generator[Reply]:
        with _still_there(self._file):
            if (reader := ahead.current()) is None:
                yield from self._store.read(self._store.root, [(start, span) for start in offsets])
            else:
                yield from reader.read(list(self._file.fetches(offsets, span)), self._file.staging_bytes)

    def close(self) -> None:
        if not self._is_confirmed:
            self._check()

    def _check(self) -> None:
        with _still_there(self._file):
            now = self._store.stat(self._store.root)
        if not self._file.version.agrees(now):
            raise self._file.version.error(now, self._file.label)


class _Buffered(OpenBlob):
    """Asks for ever more at once while reads go forward, as a disk's read-ahead does.

    It keeps several runs, since a library goes back and forth between an index and the values.
    """

    def __init__(self, file: RemoteFile) -> None:
        self._file, self._opened = file, file.open()
        self._runs: dict[range, memoryview] = {}  # the least recently used first

    def close(self) -> None:
        self._runs.clear()
        self._opened.close()

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        for i, offset in enumerate(offsets):
            left = packed[i * span : (i + 1) * span]
            while left:
                if (run := next((run for run in self._runs if offset in run), None)) is None:
                    if len(left) >= ahead.LONGEST_RUN:
                        self._opened.read(left, [offset], len(left))
                        break
                    run = self._fetched(offset, len(left))
                self._runs[run] = self._runs.pop(run)
                count = min(len(left), run.stop - offset)
                left[:count] = self._runs[run][offset - run.start :][:count]
                left, offset = left[count:], offset + count

    def _fetched(self, start: int, count: int) -> range:
        followed = (run for run in self._runs if 0 <= start - run.stop <= min(len(run), self._file.max_gap))
        wanted = max(_GROWTH * max(map(len, followed), default=0), _SHORTEST_RUN)
        count = max(count, min(wanted, ahead.LONGEST_RUN, self._file.size - start))
        while len(self._runs) >= _KEPT_RUNS or count + sum(map(len, self._runs)) > _KEPT_BYTES:
            del self._runs[next(iter(self._runs))]
        self._opened.read(data := memoryview(bytearray(count)), [start], count)
        self._runs[run := range(start, start + count)] = data
        return run


@contextmanager
def _still_there(file: RemoteFile) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError):
        raise SourceChangedError(f"{file.label} was removed after it was opened.") from None


class _Stream(io.RawIOBase):
    def __init__(self, opened: OpenBlob, size: int) -> None:
        self._opened: OpenBlob | None = opened
        self._size, self._position = size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("Cannot seek before the start of a file.")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._position), 0)
        if count and self._opened is not None:
            self._opened.read(memoryview(buffer).cast("B")[:count], [self._position], count)
        self._position += count
        return count

    def close(self) -> None:
        opened, self._opened = self._opened, None
        super().close()
        if opened is not None:
            opened.close()
