"""The files of a remote store as one open sees them: asked for early, many at once, and only once."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field

from ndfold.storage.formats.zarr.files import Files, RemoteFiles, Versioned, as_bytes, below, files_at, join
from ndfold.storage.formats.zarr.inventory import digest
from ndfold.storage.location import Location
from ndfold.storage.remote.store import Pages, Reply, UnlistedError
from ndfold.storage.remote.waiting import started
from ndfold.storage.versions import Version


def files_to_open(location: Location) -> Files:
    return files_at(location) if location.is_local else PrefetchedFiles(location)


@dataclass
class _Seen:
    """What an open has asked for, by the keys of its top folder."""

    replies: dict[str, Future[list[Reply]]] = field(default_factory=dict)
    listed: str | None = None  # the prefix below which `versions` has every file
    versions: dict[str, Version] = field(default_factory=dict)
    keys: list[str] = field(default_factory=list)  # of `versions`, in order
    has_diverged: bool = False  # a file that was read is not as `versions` has it
    has_waited: bool = False  # for the store's clock, so a file may have changed and kept its version

    def covers(self, key: str) -> bool:
        return self.listed is not None and key.startswith(self.listed)


class PrefetchedFiles(RemoteFiles):
    """Those below it share what it has seen. `stat_all` always asks again."""

    def __init__(self, location: Location) -> None:
        super().__init__(location)
        self._folder, self._seen = "", _Seen()

    def below(self, name: str) -> PrefetchedFiles:
        made = copy(self)
        made.location, made._folder = below(self.location, name), join(self._folder, name)
        return made

    def path(self, key: str) -> str:
        return super().path(join(self._folder, key))

    def close(self) -> None:
        for reply in self._seen.replies.values():
            reply.cancel()

    def prefetch(self, keys: Iterable[str]) -> None:
        seen = self._seen
        for key in keys:
            whole = join(self._folder, key)
            if whole not in seen.replies and (whole in seen.versions or not seen.covers(whole)):
                self._ask(key)

    def _ask(self, key: str) -> None:
        self._seen.replies[join(self._folder, key)] = started(self._store.fetch(self.path(key), [None]))

    def prefetch_listing(self) -> None:
        with suppress(PermissionError, FileNotFoundError, UnlistedError):
            if parts := super().listing(None):
                found = (each for pages in parts for page in pages for each in page.items())
                self._seen.versions = {join(self._folder, key): version for key, version in found}
                self._seen.keys = sorted(self._seen.versions)
                self._seen.listed = self._folder and f"{self._folder}/"

    @property
    def is_as_listed(self) -> bool:
        """Whether one listing shows all these files, each in the version that was read."""
        seen = self._seen
        return seen.covers(self._folder and f"{self._folder}/") and not (seen.has_diverged or seen.has_waited)

    def wait_for_tick(self, present: str, recent: int) -> int | None:
        self._seen.has_waited = True
        return super().wait_for_tick(present, recent)

    def refresh(self, versioned: str, others: Iterable[str]) -> None:
        if not self.is_as_listed:
            is_checked = self._whole(versioned)[1] and not self._seen.has_waited
            for key in {*others, *([] if is_checked else [versioned])}:
                self._ask(key)

    def _whole(self, key: str) -> Versioned:
        self.prefetch([key])
        seen, whole, data, version = self._seen, join(self._folder, key), None, None
        with suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError):
            if reply := seen.replies.get(whole):
                data, version = reply.result()[0]
        if seen.covers(whole) and digest(version) != digest(seen.versions.get(whole)):
            seen.has_diverged = True
        return data, version

    def read(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        return as_bytes(self._whole(key)[0]) if length is None else super().read(key, start, length)

    def listed(self, key: str) -> Version | None:
        return self._seen.versions.get(join(self._folder, key))

    def stat(self, key: str) -> Version | None:
        is_read = join(self._folder, key) in self._seen.replies
        return (self._whole(key)[1] if is_read else self.listed(key)) or super().stat(key)

    def _inside(self, key: str) -> dict[str, Version] | None:
        prefix = (folder := join(self._folder, key)) and f"{folder}/"
        if not self._seen.covers(prefix):
            return None
        keys, versions = self._seen.keys, self._seen.versions
        start = bisect_left(keys, prefix)
        stop = bisect_left(keys, True, start, key=lambda each: not each.startswith(prefix))
        return {each.removeprefix(prefix): versions[each] for each in keys[start:stop]}

    def listing(self, cuts: Sequence[str] | None) -> list[Pages]:
        return super().listing(cuts) if (found := self._inside("")) is None else [iter([found])]

    def names(self, key: str) -> list[str]:
        if (found := self._inside(key)) is None:
            return super().names(key)
        return sorted({name.partition("/")[0] for name in found} - {""})
