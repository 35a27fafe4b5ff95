"""A store that fsspec serves. Subclasses know more about the protocols that are used most."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, partial
from threading import RLock
from typing import Any, NamedTuple, TypeVar

from ndfold.storage import failures
from ndfold.storage.location import Location
from ndfold.storage.remote.clocks import DiskClock, disk_clock
from ndfold.storage.remote.waiting import on_a_thread
from ndfold.storage.versions import SECOND, Version

T = TypeVar("T")

Data = bytes | memoryview
# The first byte, which counts from the end if it is negative, and a length. None is the whole file.
Span = tuple[int, int] | None
Pages = Iterator[dict[str, Version]]  # of a listing, which are fetched as they are taken

_SELF_RETRYING = {"s3", "gs", "gcs", "abfs", "az"}  # the protocols whose libraries retry by themselves
_TICK_MARGIN = 0.02  # seconds, since the clock that dates files may lag a little
_TICK_POLL = 0.25
_TICK_PATIENCE = 1.5  # after which a clock that has not ticked stands still

_ftp_turn = RLock()  # its one connection cannot serve two threads


class UnlistedError(Exception):
    """A listing ends before its last page."""


class Reply(NamedTuple):
    data: Data
    version: Version | None = None  # of these very bytes, if the response says


class Store:
    """A remote store. Transient failures are retried, and the rest are raised by `Location.reporting`."""

    is_immutable = False  # a path never has other contents
    page = 40  # listed files that count as one request. fsspec keeps kilobytes for each until it has all.
    lists_in_pages = False  # so that a listing of any length takes little memory

    def __init__(self, location: Location, filesystem: Any, root: str) -> None:
        self.location, self.filesystem, self.root = location, filesystem, root
        self._retries_itself = location.protocol in _SELF_RETRYING

    def retried(self, request: Callable[[], T]) -> T:
        with self.location.reporting(), _ftp_turn if self.location.protocol == "ftp" else nullcontext():
            for attempt in range(1, failures.ATTEMPTS):
                try:
                    return request()
                except Exception as error:
                    time.sleep(self._pause_after(error, attempt))
            return request()

    def _pause_after(self, error: Exception, attempt: int) -> float:
        """Seconds to wait before another attempt. It raises the error if there should be none."""
        if not self._should_retry(cause := self.location.cause_of(error)):
            raise error
        return failures.pause(attempt, cause)

    def _should_retry(self, error: BaseException) -> bool:
        if self._retries_itself:
            return isinstance(error, failures.CutShortError)
        return failures.is_transient(error)

    def stat(self, path: str) -> Version:
        """A file's version now. Raises `FileNotFoundError` or `IsADirectoryError` if there is no file."""
        return self.retried(partial(self._stat, path))

    async def look(self, path: str) -> Version:
        """As `stat`, except that a folder may count as absent."""
        return await on_a_thread(self.stat, path)

    def _stat(self, path: str) -> Version:
        self._forget(path)
        if (info := self.filesystem.info(path)).get("type") == "directory":
            raise IsADirectoryError(path)
        return Version.from_info(info)

    def _forget(self, path: str) -> None:
        """Drop cached listings, which some file systems keep even when they are told not to."""
        if not self.is_immutable:
            self.filesystem.invalidate_cache(path)

    def read(self, path: str, spans: Sequence[Span]) -> list[Reply]:
        """Parts of a file. A retry asks only for those that failed."""
        replies: dict[Span, Reply] = {}

        def attempt() -> None:
            missing = [span for span in spans if span not in replies]
            results = dict(zip(missing, self._read(path, missing), strict=True))
            replies.update({span: each for span, each in results.items() if isinstance(each, Reply)})
            for each in results.values():
                if isinstance(each, BaseException):
                    raise each

        self.retried(attempt)
        return [replies[span] for span in spans]

    async def fetch(self, path: str, spans: Sequence[Span]) -> list[Reply]:
        """As `read`, for a caller that has many requests under way."""
        return await on_a_thread(self.read, path, spans)

    def _read(self, path: str, spans: Sequence[Span]) -> Sequence[Reply | BaseException]:
        starts = [span and span[0] for span in spans]
        ends = [sum(span) if span and span[0] >= 0 else None for span in spans]
        results = self.filesystem.cat_ranges([path] * len(spans), starts, ends)
        return [each if isinstance(each, BaseException) else Reply(bytes(each)) for each in results]

    def download(self, path: str, target: str) -> None:
        self.retried(partial(self.filesystem.get_file, path, target))

    def upload(self, source: str, path: str, **conditions: Any) -> None:
        with self.location.reporting(writing=True):
            self.filesystem.put_file(source, path, **conditions)

    def upload_if(self, source: str, path: str, old: Version | None) -> None:
        """Upload in the place of the version `old`, or of no file. Raises `OSError` if another is there."""
        if old is None:
            return self.upload(source, path, mode="create")
        self._forget(path)
        info = self.retried(lambda: self.filesystem.info(path))
        if not old.agrees(now := Version.from_info(info)):
            raise old.error(now, self.location.label)
        if self.location.protocol in ("gs", "gcs"):
            return self.upload(source, path, if_generation_match=int(info["generation"]))
        if self.location.protocol in ("abfs", "az"):
            return self.upload(source, path, if_match=info["etag"])
        self.upload(source, path)

    def names(self, path: str) -> list[str]:
        """The paths of what a folder holds."""
        self._forget(path)
        return self.retried(lambda: list(self.filesystem.ls(path, detail=False)))

    def find(self, path: str) -> list[str]:
        """The paths of all the files below a folder."""
        self._forget(path)
        return self.retried(lambda: list(self.filesystem.find(path)))

    def listing(self, path: str, cuts: Sequence[str] | None) -> list[Pages]:
        """The version of each file below a folder by its path there, in parts that can be taken at once.

        The parts may end at `cuts`, which are such paths in order. None says that the folder could be
        huge. Then it gives no parts or raises `UnlistedError`, unless one request shows all of it.
        """

        def pages() -> Pages:
            self._forget(path)
            found = self.retried(lambda: self.filesystem.find(path, detail=True))
            prefix = path and f"{path}/"
            yield {name.removeprefix(prefix): self._listed(info) for name, info in found.items()}

        return [] if cuts is None else [pages()]

    def _listed(self, info: dict[str, Any]) -> Version:
        return Version.from_info(info)

    def glob(self, pattern: str) -> list[str]:
        """The paths that match. Unlike fsspec's own glob, this raises if a folder fails to list."""
        kind, options = type(self.filesystem), self.filesystem.storage_options
        strict = kind(*self.filesystem.storage_args, **options, skip_instance_cache=True)
        walk = "_walk" if strict.async_impl else "walk"
        setattr(strict, walk, partial(getattr(strict, walk), on_error=self._raise_unless_absent))
        return self.retried(lambda: list(strict.glob(pattern)))

    def _raise_unless_absent(self, error: OSError) -> None:
        if not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise error

    def exists(self, path: str) -> bool:
        with suppress(FileNotFoundError, PermissionError):  # a server may refuse what it does not have
            with suppress(IsADirectoryError):
                self.stat(path)
            return True
        return False

    def now(self) -> int | None:
        """The time on the store's clock at its latest response, or None if it does not say.

        fsspec does not pass that on, so the reader's clock stands in unless a subclass knows better.
        """
        return time.time_ns()

    def is_unsettled(self, version: Version) -> bool:
        """Whether a file could yet be rewritten and keep this version, its date being in whole seconds."""
        if version.tag or version.modified % SECOND:
            return False
        has_passed = self._disk_clock.has_passed(version.modified, self.now() or time.time_ns())
        return self._is_recent(version) or not has_passed

    def _is_recent(self, version: Version) -> bool:
        return (now := self.now()) is not None and abs(now - now % SECOND - version.modified) <= SECOND

    @cached_property
    def _disk_clock(self) -> DiskClock:
        return disk_clock(self.location.label.rpartition("://")[2].partition("/")[0])

    def wait_past(self, path: str, moment: int) -> int | None:
        """Wait for the store's clock to pass the second of `moment`, and give the end of the last second.

        All earlier changes are dated by then, and all later ones after. It is None if the clock
        cannot be read or stands still. `path` is any file.
        """
        if lag := self._disk_clock.seconds_to_settle:
            time.sleep(lag + _TICK_MARGIN)
            self.stat(path)
        pause = 1 - time.time() % 1 + _TICK_MARGIN  # which is enough if the two clocks agree
        if (now := self.now()) is None:
            time.sleep(pause)
            return None
        deadline = time.monotonic() + max(moment - now, 0) / SECOND + _TICK_PATIENCE
        while now // SECOND <= moment // SECOND:
            if time.monotonic() > deadline:
                return None
            time.sleep(pause)
            self.stat(path)
            now, pause = self.now() or now, _TICK_POLL
        return now - now % SECOND - 1


def range_header(span: tuple[int, int]) -> str:
    start, length = span
    return f"bytes={start}" if start < 0 else f"bytes={start}-{start + length - 1}"
