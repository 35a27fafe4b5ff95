"""Writing a task's files on other threads, so that it computes the next ones meanwhile."""

from __future__ import annotations

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ndfold.storage.formats.zarr.files import Files, LocalFiles, join
from ndfold.storage.formats.zarr.nodes import ancestors
from ndfold.storage.location import naming
from ndfold.storage.protocol import Closing
from ndfold.system import flush

BATCH_FILES, BATCH_BYTES = 256, 2**25  # that are flushed together
_LARGE_FILE = 2**20  # bytes. The wait for such a file's flush is for its own bytes, so it begins at once


class FileWriter(Closing):
    """It holds the bytes of at most `count` files at a time."""

    def __init__(self, files: Files, count: int) -> None:
        self._files, self._count = files, count
        self._pool, self._pending = ThreadPoolExecutor(count), deque[Future[Any]]()

    def write(self, key: str, data: bytes) -> None:
        self._wait(self._count - 1)
        self._pending.append(self._pool.submit(self._send, key, data))

    def _send(self, key: str, data: bytes) -> None:
        self._files.write(key, data)

    def read(self, key: str) -> bytes | None:
        """A file as the writes so far leave it."""
        self._wait(0)
        return self._files.read(key)

    def _wait(self, left: int) -> None:
        while len(self._pending) > left:
            self._pending.popleft().result()

    def close(self) -> None:
        with self._pool:
            self._wait(0)


class LocalWriter(FileWriter):
    """Drafts many files, flushes them all, and only then moves them into place.

    Their flushes then share the writes of the disk's own records, which take most of a small file's time.
    """

    _files: LocalFiles

    def __init__(self, files: LocalFiles, count: int) -> None:
        super().__init__(files, count)
        self._keys, self._bytes = set[str](), 0  # of the batch
        self._drafts: dict[str, str] = {}  # by key
        self._unflushed: list[str] = []
        self._folders: set[str] = set()

    def write(self, key: str, data: bytes) -> None:
        if key in self._keys or len(self._keys) >= BATCH_FILES or self._bytes >= BATCH_BYTES:
            self._move_in()
        self._keys.add(key)
        self._bytes += len(data)
        super().write(key, data)

    def _send(self, key: str, data: bytes) -> None:
        self._drafts[key] = draft = self._files.drafted(data, is_flushed := len(data) >= _LARGE_FILE)
        if not is_flushed:
            self._unflushed.append(draft)

    def read(self, key: str) -> bytes | None:
        if key in self._keys:
            self._move_in()
        return self._files.read(key)

    def _move_in(self) -> None:
        self._wait(0)
        self._flush(self._unflushed)
        for key in sorted(self._drafts):
            self._files.move_in(self._drafts.pop(key), key)
            self._folders.update(ancestors(key))
        self._keys, self._bytes, self._unflushed = set(), 0, []

    def _flush(self, paths: list[str]) -> None:
        with naming(self._files.location.label):
            list(self._pool.map(flush, paths))

    def close(self) -> None:
        try:
            with self._pool:
                self._move_in()
                self._flush([join(self._files.location.path, each) for each in self._folders])
        finally:
            for draft in self._drafts.values():
                with suppress(OSError):
                    os.unlink(draft)
