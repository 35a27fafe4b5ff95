"""Runs of bytes that are read by position: local files and remote objects.

Files are not mapped: mapped pages count toward a worker's memory limit, and a truncated map
ends the process.
"""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, ClassVar, NamedTuple

from ndfold.errors import FormatError, SourceChangedError
from ndfold.sizes import size_text
from ndfold.storage.location import Location, naming
from ndfold.storage.protocol import Closing


class Version(NamedTuple):
    size: int
    stamp: Any  # when it was modified and its inode, or its ETag

    @classmethod
    def of(cls, file: int | str) -> Version:
        status = os.stat(file)
        return cls(status.st_size, (status.st_mtime_ns, status.st_ino))

    def check(self, now: Version, label: str) -> None:
        if now != self:
            sizes = f" (size {size_text(self.size)}, now {size_text(now.size)})" * (self.size != now.size)
            raise SourceChangedError(f"{label} changed after it was opened{sizes}. Open it again.")


class Channel(Closing):
    """An open blob. Each call moves runs of `span` bytes, which lie one after another in `packed`."""

    descriptor: int | None = None  # of a local file

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        raise NotImplementedError

    def write(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        raise NotImplementedError


class Blob:
    """A description that pickles, and is equal to another only for the same bytes."""

    max_gap: ClassVar[int] = 4096  # reading over a gap of up to a page is cheaper than another call
    staging_bytes: ClassVar[int] = 2**20  # for bytes that need rearranging on their way

    @property
    def label(self) -> str:
        raise NotImplementedError

    @property
    def size(self) -> int:
        raise NotImplementedError

    def open(self) -> Channel:
        raise NotImplementedError

    def channel_bytes(self, moved: int) -> int:
        """What a channel may allocate while it moves so many bytes."""
        return 0

    def stream(self) -> BinaryIO:
        """A seekable file object, for headers and for libraries. Close it to check the version."""
        return io.BufferedReader(_Stream(self), min(self.max_gap, 2**16))


def blob_at(location: Location) -> Blob:
    """The file or object as it is now."""
    if not location.is_local:
        file = RemoteFile(location, _remote_version(location))
        if location.is_web:
            _check_ranges(file)
        return file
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

    @classmethod
    def for_writing(cls, path: str, label: str) -> LocalFile:
        return cls(Location(path, label), Version.of(path), writable=True)

    def open(self) -> Channel:
        return _OpenFile(self)


class _OpenFile(Channel):
    descriptor: int

    def __init__(self, file: LocalFile) -> None:
        self._file = file
        try:
            self.descriptor = os.open(file.location.path, os.O_RDWR if file.writable else os.O_RDONLY)
        except FileNotFoundError:
            raise SourceChangedError(
                f"{file.label} is missing. It was removed, or this worker cannot see {file.location.path}."
            ) from None
        if not file.writable and Version.of(self.descriptor) != file.version:
            self.close()

    def close(self) -> None:
        now = Version.of(self.descriptor)
        os.close(self.descriptor)
        if not self._file.writable:
            self._file.version.check(now, self._file.label)

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        for i, offset in enumerate(offsets):
            left = packed[i * span : (i + 1) * span]
            while left:
                done = os.preadv(self.descriptor, [left], offset)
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
                    done = os.pwrite(self.descriptor, left, offset)
                    left, offset = left[done:], offset + done


@dataclass(frozen=True)
class RemoteFile(_Versioned):
    max_gap = 2**19  # about what arrives in the time that another request would take to start
    staging_bytes = 2**24

    def open(self) -> Channel:
        return _OpenRemote(self)

    def channel_bytes(self, moved: int) -> int:
        return 2 * moved


class _OpenRemote(Channel):
    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._filesystem, self._path = file.location.filesystem()

    def read(self, packed: memoryview, offsets: Iterable[int], span: int) -> None:
        starts = list(offsets)
        ends = [start + span for start in starts]
        try:
            with self._file.location.reporting():
                for i, data in enumerate(
                    self._filesystem.cat_ranges([self._path] * len(starts), starts, ends)
                ):
                    if isinstance(data, BaseException):
                        raise data
                    if len(data) != span:
                        raise OSError(f"asked for {span:,} bytes and got {len(data):,}.")
                    packed[i * span : (i + 1) * span] = data
        except OSError:
            self._check()  # a change is the likeliest cause
            raise

    def close(self) -> None:
        self._check()

    def _check(self) -> None:
        try:
            now = _remote_version(self._file.location)
        except FileNotFoundError:
            raise SourceChangedError(f"{self._file.label} was removed after it was opened.") from None
        self._file.version.check(now, self._file.label)


def _check_ranges(file: RemoteFile) -> None:
    """A server that ignores ranges would answer each read with the whole file."""
    filesystem, path = file.location.filesystem()
    with file.location.reporting(), filesystem.open(path, size=file.size, cache_type="none") as probe:
        try:
            probe.seek(1)  # from anywhere but the start, fsspec refuses such an answer unread
            probe.read(1)
        except ValueError:
            raise OSError("the server does not support ranged reads. Download the file first.") from None


# What fsspec's file systems call the things that tell one content from another.
_STAMPS = (
    "etag",
    "generation",
    "md5hash",
    "sha256",
    "blob_id",
    "lastmodified",
    "last-modified",
    "last_modified",
    "mtime",
    "created",
)


def _remote_version(location: Location) -> Version:
    filesystem, path = location.filesystem()
    with location.reporting():
        info = {key.lower(): value for key, value in filesystem.info(path).items()}
    if info.get("type") == "directory":
        raise IsADirectoryError(f"{location.label} is a folder.")
    if info.get("size") is None:
        raise OSError(f"{location.label}: the server does not give its size, so it cannot be read in ranges.")
    return Version(info["size"], next((str(info[key]) for key in _STAMPS if info.get(key)), None))


class _Stream(io.RawIOBase):
    _channel: Channel | None = None

    def __init__(self, blob: Blob) -> None:
        self._size, self._position, self._channel = blob.size, 0, blob.open()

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
        if count and self._channel is not None:
            self._channel.read(memoryview(buffer).cast("B")[:count], [self._position], count)
        self._position += count
        return count

    def close(self) -> None:
        channel, self._channel = self._channel, None
        super().close()
        if channel is not None:
            channel.close()
