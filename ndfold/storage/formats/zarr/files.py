"""The files of a Zarr store, local or remote, and when each last changed."""

from __future__ import annotations

import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from ndfold.storage.location import Location

SECOND = 10**9
# Linux stamps files by CLOCK_REALTIME_COARSE, which lags by a few milliseconds.
_FILE_CLOCK = 5 if sys.platform == "linux" else time.CLOCK_REALTIME
# What fsspec's file systems call the time of the last change.
_TIMES = ("lastmodified", "last-modified", "last_modified", "mtime", "updated", "created")
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)


class Stamp(NamedTuple):
    identity: tuple[Any, ...]  # differs once the file is rewritten or replaced
    changed: int  # in nanoseconds, or 0 if the store does not say


def moment(recent: int) -> int:
    """A time that parts the stamps of all earlier changes from those of all later ones.

    It waits for the store's clock to tick. `recent` is a stamp from there, which shows whether
    that clock counts whole seconds, and that it is at least so far on.
    """
    now = time.time_ns()
    if recent and recent % SECOND == 0:
        now += SECOND - 1 - now % SECOND
    while (left := now - time.clock_gettime_ns(_FILE_CLOCK)) >= 0:
        time.sleep(max(left / SECOND, 0.001))
    return max(now, recent)


def join(*names: str) -> str:
    return "/".join(filter(None, names))


def below(location: Location, name: str) -> Location:
    return location.child(name) if name else location


class Files:
    """What lies below one location, by key."""

    def __init__(self, location: Location) -> None:
        self.location = location

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        """None if there is no such file. A negative `start` counts from the end."""
        raise NotImplementedError

    def stamp(self, key: str) -> Stamp | None:
        raise NotImplementedError

    def names(self, key: str) -> list[str]:
        """What a folder holds, which is nothing if it is absent."""
        raise NotImplementedError

    def write(self, key: str, data: bytes) -> None:
        """Make or replace a file in one step."""
        raise NotImplementedError


def files_at(location: Location, scratch: str = "") -> Files:
    """`scratch` is a folder on the same disk, in which local files are written before they move."""
    return LocalFiles(location, scratch) if location.is_local else RemoteFiles(location)


class LocalFiles(Files):
    def __init__(self, location: Location, scratch: str) -> None:
        super().__init__(location)
        self._scratch = scratch

    def _path(self, key: str) -> str:
        return join(self.location.path, key)

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        with suppress(*_ABSENT), open(self._path(key), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = max(size + start, 0) if start < 0 else min(start, size)
            file.seek(start)
            return file.read(size - start if length is None else min(length, size - start))
        return None

    def stamp(self, key: str) -> Stamp | None:
        with suppress(*_ABSENT):
            status = os.stat(self._path(key))
            # Unlike the time of modification, ctime is not carried over by a copy or a move.
            return Stamp((status.st_ino, status.st_mtime_ns, status.st_size), status.st_ctime_ns)
        return None

    def names(self, key: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(os.listdir(self._path(key)))
        return []

    def write(self, key: str, data: bytes) -> None:
        draft, path = os.path.join(self._scratch, uuid.uuid4().hex), self._path(key)
        try:
            with open(draft, "xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.replace(draft, path)
        except OSError as error:
            with suppress(OSError):
                os.unlink(draft)
            raise OSError(error.errno, error.strerror, self.location.label) from None


class RemoteFiles(Files):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._filesystem, self._root = location.filesystem()

    def path(self, key: str) -> str:
        root, mark, query = self._root.partition("?") if self.location.is_web else (self._root, "", "")
        return join(root, key) + mark + query

    @contextmanager
    def _if_present(self) -> Iterator[None]:
        with (
            suppress(FileNotFoundError),
            self.location.reporting(),
            suppress(IsADirectoryError, NotADirectoryError),
        ):
            yield

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        span = {} if length is None else {"start": start, "end": None if start < 0 else start + length}
        with self._if_present():
            return bytes(self._filesystem.cat_file(self.path(key), **span))
        return None

    def stamp(self, key: str) -> Stamp | None:
        with self._if_present():
            info = {name.lower(): value for name, value in self._filesystem.info(self.path(key)).items()}
            changed = next((_nanoseconds(info[name]) for name in _TIMES if info.get(name)), 0)
            return Stamp((info.get("etag"), changed, info.get("size")), changed)
        return None

    def names(self, key: str) -> list[str]:
        with self._if_present():
            paths = {path.rstrip("/") for path in self._filesystem.ls(self.path(key), detail=False)}
            return sorted(path.rpartition("/")[2] for path in paths - {self.path(key)})
        return []

    def keys(self, key: str) -> set[str]:
        """Every file below a prefix, relative to it."""
        prefix = self.path(key) + "/"
        with self.location.reporting():
            found = [path for path in self._filesystem.find(self.path(key)) if path.startswith(prefix)]
        return {path.removeprefix(prefix) for path in found if not path.endswith("/")}

    def write(self, key: str, data: bytes) -> None:
        with self.location.reporting(writing=True):
            self._filesystem.pipe_file(self.path(key), data)

    def create(self, key: str, data: bytes) -> None:
        """Write a file unless it exists, which raises `FileExistsError`. S3 decides that in one step."""
        with self.location.reporting(writing=True):
            try:
                self._filesystem.pipe_file(self.path(key), data, mode="create")
                return
            except OSError as error:
                # Not every server words its refusal so that fsspec knows it.
                if not isinstance(error, FileExistsError) and not self._filesystem.exists(self.path(key)):
                    raise
        raise FileExistsError(f"{self.location.child(key).label} exists.")

    def copy(self, key: str, to: str) -> None:
        with self.location.reporting():
            self._filesystem.cp_file(self.path(key), self.path(to))

    def remove(self, key: str) -> None:
        with self._if_present():
            self._filesystem.rm_file(self.path(key))


def _nanoseconds(when: datetime | str | float) -> int:
    if isinstance(when, str):
        try:
            when = datetime.fromisoformat(when) if when[0].isdigit() else parsedate_to_datetime(when)
        except ValueError:
            return 0
    return round((when.timestamp() if isinstance(when, datetime) else when) * 10**6) * 1000
