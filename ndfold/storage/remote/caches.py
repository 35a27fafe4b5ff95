"""The caches that a URL may ask for, as in ``simplecache::https://host/x.npy``.

fsspec's own caches take a failure for a missing file, and keep a copy after its original has
changed. So the copies are kept here, under names that include their versions.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, lru_cache

from ndfold.errors import SourceChangedError
from ndfold.storage.failures import CutShortError
from ndfold.storage.location import Location
from ndfold.storage.remote.store import Pages, Reply, Span, Store
from ndfold.storage.versions import UNKNOWN_SIZE, Version


class Cache(Store):
    """Keeps whole files, or for ``blockcache`` the ranges that were read. All else goes to the origin."""

    def __init__(self, location: Location, origin: Store) -> None:
        super().__init__(origin.location, origin.filesystem, origin.root)
        self.location, self._origin, self.is_immutable = location, origin, origin.is_immutable
        self.is_whole = location.protocol != "blockcache"
        self._folder, self.page, self.lists_in_pages = _folder(location), origin.page, origin.lists_in_pages
        self._latest: tuple[str, Version] | None = None

    def stat(self, path: str) -> Version:
        self._latest = path, (version := self._origin.stat(path))
        return version

    def read(self, path: str, spans: Sequence[Span]) -> list[Reply]:
        # Further ranges of one file need no request. They come with their version, so nothing is blended.
        latest = self._latest
        version = latest[1] if latest and latest[0] == path and all(spans) else self.stat(path)
        with self._known_to_exist():
            if not self.is_whole:
                return self._ranges(path, spans, version)
            copy = self.copy_of(path, version)
            return [Reply(_contents(copy, span), version) for span in spans]

    @contextmanager
    def _known_to_exist(self) -> Iterator[None]:
        """Report a failure to copy a file that the origin has, so that the file is not taken for absent."""
        try:
            yield
        except OSError as error:
            if error.errno:
                raise OSError(
                    f"{self.location.label} cannot be kept in {self._folder} ({error.strerror}). "
                    "Choose another folder with the storage option cache_storage."
                ) from None
            if isinstance(error, FileNotFoundError):
                raise SourceChangedError(f"{self.location.label} was removed while it was read.") from None
            raise

    def copy_of(self, path: str, version: Version) -> str:
        """The local path of a whole file, which is downloaded unless it is there."""
        copy = self._place(path, version, None)
        with _download_lock(copy):
            if not os.path.exists(copy):
                with _drafted(copy) as draft:
                    self._origin.download(path, draft)
                    self._check(version, self._origin.stat(path))
                    if version.size not in (UNKNOWN_SIZE, os.path.getsize(draft)):
                        raise CutShortError(f"{self.location.label}: its download was cut short. Try again.")
        return copy

    def _ranges(self, path: str, spans: Sequence[Span], version: Version) -> list[Reply]:
        places = {span: self._place(path, version, span) for span in spans}
        if missing := [span for span, place in places.items() if not os.path.exists(place)]:
            replies = self._origin.read(path, missing)
            for now in {reply.version for reply in replies}:
                self._check(version, now or self._origin.stat(path))
            for span, reply in zip(missing, replies, strict=True):
                with _drafted(places[span]) as draft, open(draft, "xb") as file:
                    file.write(reply.data)
        return [Reply(_contents(places[span]), version) for span in spans]

    def _check(self, version: Version, now: Version) -> None:
        if not version.agrees(now):
            raise version.error(now, self.location.label)

    def _place(self, path: str, version: Version, span: Span) -> str:
        name = repr((self._origin.filesystem.unstrip_protocol(path), version.size, version.content, span))
        folder = self._folder
        if not version.shows_changes:  # nothing could tell a later open that the copy is stale
            name, folder = name + self.location.state.token.hex(), _process_folder().name
        return os.path.join(folder, f"ndfold-{hashlib.sha256(name.encode()).hexdigest()}")

    def names(self, path: str) -> list[str]:
        return self._origin.names(path)

    def find(self, path: str) -> list[str]:
        return self._origin.find(path)

    def listing(self, path: str, cuts: Sequence[str] | None) -> list[Pages]:
        return self._origin.listing(path, cuts)

    def glob(self, pattern: str) -> list[str]:
        return self._origin.glob(pattern)

    def now(self) -> int | None:
        return self._origin.now()

    def is_unsettled(self, version: Version) -> bool:
        return self._origin.is_unsettled(version)


def _folder(location: Location) -> str:
    """What the option `cache_storage` names, as fsspec reads it, or else a temporary folder."""
    from fsspec.config import conf  # only now: fsspec is slow to import, and local files do without it

    options = conf.get(location.protocol, {}) | location.options.get(location.protocol, {})
    given = {**options, **location.options}.get("cache_storage", "TMP")
    folder = given if isinstance(given, str | os.PathLike) else given[-1]
    return _process_folder().name if folder == "TMP" else os.path.abspath(folder)


@cache
def _process_folder() -> tempfile.TemporaryDirectory[str]:
    """The cache folder of this process, which is removed when it exits."""
    return tempfile.TemporaryDirectory(prefix="ndfold-cache-")


@lru_cache(maxsize=256)
def _download_lock(copy: str) -> threading.Lock:
    """The lock that keeps two threads from downloading one file."""
    return threading.Lock()


@contextmanager
def _drafted(path: str) -> Iterator[str]:
    """A name to write under, so that no reader finds part of a file at `path`."""
    draft = f"{path}.{uuid.uuid4().hex}"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        yield draft
        os.replace(draft, path)
    finally:
        with suppress(OSError):
            os.unlink(draft)


def _contents(path: str, span: Span = None) -> bytes:
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        start, length = span or (0, size)
        file.seek(max(size + start, 0) if start < 0 else min(start, size))
        return file.read(min(length, size))
