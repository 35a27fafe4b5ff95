"""The files of a Zarr store, local or remote, and when each last changed."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ndfold import system
from ndfold.storage.location import Location
from ndfold.storage.protocol import Closing
from ndfold.storage.remote import connect
from ndfold.storage.remote.store import Data, Pages, Span
from ndfold.storage.remote.waiting import finished, gathered, on_a_thread
from ndfold.storage.versions import SECOND, Version

_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)
_NO_SUCH_KEY = "ndfold_absent"

Versioned = tuple[Data | None, Version | None]  # both are None if the file is absent


def join(*names: str) -> str:
    return "/".join(filter(None, names))


def as_bytes(data: Data | None) -> bytes | None:
    return None if data is None else bytes(data)


def below(location: Location, name: str) -> Location:
    return location.child(name) if name else location


class Files(Closing):
    """The files below one location, by key."""

    is_immutable = False
    page = 1  # listed files that count as one request
    lists_in_pages = False

    def __init__(self, location: Location) -> None:
        self.location = location

    def below(self, name: str) -> Files:
        return files_at(below(self.location, name))

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        """Bytes of a file, or None if there is no such file. A negative `start` counts from the end."""
        raise NotImplementedError

    def read_versioned(self, key: str, start: int, length: int | None) -> Versioned:
        """Bytes and their version, which is taken last so that it shows a change made during the read."""
        data = self.read(key, start, length)
        version = None if data is None else self.stat(key)
        return (None, None) if version is None else (data, version)

    async def fetch(self, key: str, spans: Sequence[Span]) -> Sequence[Data | None]:
        """As `read`, for some parts of a file, and for a caller that has many requests under way."""
        return await on_a_thread(lambda: [self.read(key, *span or ()) for span in spans])

    def prefetch(self, keys: Iterable[str]) -> None:
        """Begin to get some files that may soon be read, if that takes long."""

    def prefetch_listing(self) -> None:
        """Learn which files there are, if one request shows them all and later ones can use that."""

    def refresh(self, versioned: str, others: Iterable[str]) -> None:
        """Have files read afresh. That is needless for the first, if its `stat` is that of its read."""

    def stat(self, key: str) -> Version | None:
        raise NotImplementedError

    def stat_all(self, keys: Sequence[str]) -> dict[str, Version | None]:
        """The version of each file. A forbidden file counts as absent, until a read tells the two apart."""
        return {key: self._stat_if_allowed(key) for key in keys}

    def _stat_if_allowed(self, key: str) -> Version | None:
        try:
            return self.stat(key)
        except PermissionError:
            return None

    def listing(self, cuts: Sequence[str] | None) -> list[Pages]:
        """As `Store.listing`, by key. It has no parts if it would be no quicker than `stat_all`."""
        return []

    def hides(self, present: str) -> bool:
        """Whether the store refuses keys that it does not have, while it gives the key `present`."""
        return False

    def now(self) -> int | None:
        """The time on the store's clock, or None if that is unknown."""
        return time.time_ns()

    def is_unsettled(self, versions: Iterable[Version]) -> bool:
        """Whether any of these files could yet be rewritten and keep its version."""
        raise NotImplementedError

    def wait_for_tick(self, present: str, recent: int) -> int | None:
        """Give a time that separates the dates of all earlier changes from those of all later ones.

        It waits for the store's clock to tick, and is None if that cannot be read. `present` is any
        key, and `recent` a date from there, which shows that the clock is at least so far on.
        """
        raise NotImplementedError

    def names(self, key: str) -> list[str]:
        """What a folder holds, which is nothing if it is absent."""
        raise NotImplementedError

    def write(self, key: str, data: bytes) -> None:
        """Make or replace a file in one step."""
        raise NotImplementedError


def files_at(location: Location, scratch: str = "") -> Files:
    """The files at a location. Local ones are written in `scratch`, on the same disk, and then moved."""
    return LocalFiles(location, scratch) if location.is_local else RemoteFiles(location)


class LocalFiles(Files):
    def __init__(self, location: Location, scratch: str) -> None:
        super().__init__(location)
        self._scratch = scratch

    def _path(self, key: str) -> str:
        return join(self.location.path, key)

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        with suppress(*_ABSENT), system.opened(self._path(key), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = max(size + start, 0) if start < 0 else min(start, size)
            file.seek(start)
            return file.read(size - start if length is None else min(length, size - start))
        return None

    def stat(self, key: str) -> Version | None:
        try:
            status = os.stat(path := self._path(key))
        except _ABSENT:
            return None
        return Version(status.st_size, status.st_mtime_ns, "", status.st_ino, system.changed(path, status))

    def is_unsettled(self, versions: Iterable[Version]) -> bool:
        newest = max((version.changed or version.modified for version in versions), default=0)
        # A file system's clock ticks every few milliseconds, or else every second.
        return newest > time.time_ns() - (SECOND // 10 if newest % SECOND else 2 * SECOND)

    def wait_for_tick(self, present: str, recent: int) -> int:
        now = time.time_ns()
        if recent and recent % SECOND == 0:
            now += SECOND - 1 - now % SECOND
        while (left := now - system.file_clock()) >= 0:
            time.sleep(max(left / SECOND, 0.001))
        return max(now, recent)

    def names(self, key: str) -> list[str]:
        with suppress(FileNotFoundError):
            return sorted(os.listdir(self._path(key)))
        return []

    def write(self, key: str, data: bytes) -> None:
        self.move_in(self.drafted(data, is_flushed=True), key)

    def drafted(self, data: bytes, is_flushed: bool) -> str:
        """The path of a new file in the scratch folder. It must be flushed before `move_in` is given it."""
        draft = os.path.join(self._scratch, uuid.uuid4().hex)
        with self._removing_on_error(draft), open(draft, "xb") as file:
            file.write(data)
            if is_flushed:
                file.flush()
                os.fsync(file.fileno())
        return draft

    def move_in(self, draft: str, key: str) -> None:
        with self._removing_on_error(draft):
            if not os.path.isdir(folder := os.path.dirname(path := self._path(key))):
                os.makedirs(folder, exist_ok=True)
            system.rename(draft, path, replace=True)

    @contextmanager
    def _removing_on_error(self, draft: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            with suppress(OSError):
                os.unlink(draft)
            raise OSError(error.errno, error.strerror, self.location.label) from None


class RemoteFiles(Files):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._store = connect(location)
        self._filesystem, self.is_immutable = self._store.filesystem, self._store.is_immutable
        self.page, self.lists_in_pages = self._store.page, self._store.lists_in_pages

    def path(self, key: str) -> str:
        root = self._store.root
        root, mark, query = root.partition("?") if self.location.is_web else (root, "", "")
        return join(root, key) + mark + query

    def _reply(self, key: str, start: int, length: int | None) -> Versioned:
        with suppress(*_ABSENT):
            return self._store.read(self.path(key), [None if length is None else (start, length)])[0]
        return None, None

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        return as_bytes(self._reply(key, start, length)[0])

    def read_versioned(self, key: str, start: int, length: int | None) -> Versioned:
        data, version = self._reply(key, start, length)
        if data is not None and version is None:
            version = self.stat(key)
        return (None, None) if version is None else (data, version)

    async def fetch_versioned(self, key: str, spans: Sequence[Span]) -> Sequence[Versioned]:
        with suppress(*_ABSENT):
            replies = await self._store.fetch(path := self.path(key), spans)
            last = None if all(reply.version for reply in replies) else await self._store.look(path)
            return [(data, version or last) for data, version in replies]
        return [(None, None)] * len(spans)

    def stat(self, key: str) -> Version | None:
        with suppress(*_ABSENT):
            return self._store.stat(self.path(key))
        return None

    def stat_all(self, keys: Sequence[str]) -> dict[str, Version | None]:
        return dict(zip(keys, finished(gathered(self._look, keys)), strict=True))

    async def _look(self, key: str) -> Version | None:
        with suppress(*_ABSENT, PermissionError):
            return await self._store.look(self.path(key))
        return None

    def listing(self, cuts: Sequence[str] | None) -> list[Pages]:
        return self._store.listing(self.path(""), cuts)

    def hides(self, present: str) -> bool:
        """S3 refuses absent keys to those who may not list, and so do the web servers in front of it."""
        try:
            self.stat(_NO_SUCH_KEY)
        except PermissionError:
            return self.stat(present) is not None
        return False

    def now(self) -> int | None:
        return self._store.now()

    def is_unsettled(self, versions: Iterable[Version]) -> bool:
        return bool(list(filter(self._store.is_unsettled, versions)))  # the store must see every date

    def wait_for_tick(self, present: str, recent: int) -> int | None:
        return self._store.wait_past(self.path(present), max(recent, self.now() or 0))

    def names(self, key: str) -> list[str]:
        with suppress(*_ABSENT):
            paths = {path.rstrip("/") for path in self._store.names(self.path(key))}
            return sorted(path.rpartition("/")[2] for path in paths - {self.path(key)})
        return []

    def keys(self, key: str) -> set[str]:
        """Every file below a prefix, relative to it."""
        prefix = self.path(key) + "/"
        found = [path for path in self._store.find(self.path(key)) if path.startswith(prefix)]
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
        with suppress(*_ABSENT), self.location.reporting():
            self._filesystem.rm_file(self.path(key))
