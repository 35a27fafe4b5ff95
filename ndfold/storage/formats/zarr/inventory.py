"""A record of the version of each chunk, small enough to go with every task."""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from threading import Lock
from typing import Any

import numpy as np

from ndfold.storage.formats.zarr.coding import ChunkLayout
from ndfold.storage.protocol import Values
from ndfold.storage.versions import Version

ABSENT = 0
_CONTENT = 2**32 - 1  # the bits of a digest that a copy of the file shares

_changing = Lock()


class ChunkVersions:
    """A digest of each chunk's version, by its number. If `is_whole`, a chunk that it lacks was absent.

    A remote chunk takes about 4 bytes when this is pickled.
    """

    def __init__(self, tables: Sequence[Values], is_whole: bool) -> None:
        self._record, self.is_whole = _Record(tables), is_whole

    def add(self, tables: Iterable[Values]) -> None:
        """Record more chunks. One that is recorded already keeps its digest."""
        with _changing:
            self._record = _Record([np.column_stack([each.view("<u8") for each in self.columns]), *tables])

    @property
    def columns(self) -> tuple[Values, Values]:
        """The numbers of the recorded chunks in order, and their digests."""
        return self._record.columns

    def digests(self, numbers: Values) -> Values:
        """The digest of each of these chunks, which is `ABSENT` for one that was not recorded."""
        own, digests = self.columns
        at = own.searchsorted(numbers)
        return np.where(np.append(own, -1)[at] == numbers, np.append(digests, np.uint64(ABSENT))[at], ABSENT)

    def get(self, number: int) -> int | None:
        """The digest of a chunk's version, or None if that was not recorded."""
        numbers, digests = self.columns
        if (at := numbers.searchsorted(number)) < len(numbers) and numbers[at] == number:
            return int(digests[at])
        return ABSENT if self.is_whole else None


class _Record:
    """Tables, which are sorted when they are first used, and packed when they are first sent."""

    def __init__(self, tables: Sequence[Values] | bytes) -> None:
        self._given = tables

    @cached_property
    def columns(self) -> tuple[Values, Values]:
        if isinstance(self._given, bytes):
            rows = np.frombuffer(zlib.decompress(self._given), np.uint8).reshape(16, -1).T.copy().view("<u8")
            return np.cumsum(rows[:, 0]).view(np.int64), rows[:, 1].copy()
        rows = np.concatenate([np.empty((0, 2), "<u8"), *self._given])
        numbers, firsts = np.unique(rows[:, 0], return_index=True)
        return numbers.view(np.int64), rows[firsts, 1]

    @cached_property
    def _packed(self) -> bytes:
        numbers, digests = self.columns
        rows = np.column_stack([np.diff(numbers, prepend=0).view("<u8"), digests])
        # Most of a row's bytes are the same in every row, so they compress well side by side.
        return zlib.compress(rows.view(np.uint8).T.tobytes(), 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Record, (self._given if isinstance(self._given, bytes) else self._packed,)


def table(versions: Mapping[str, Version | None], layout: ChunkLayout) -> Values:
    """The number and the digest of each file that is a chunk, one to a row."""
    rows = [(n, digest(version)) for key, version in versions.items() if (n := layout.number_of(key)) >= 0]
    return np.array(rows, "<u8").reshape(-1, 2)


def digest(version: Version | None) -> int:
    if version is None:
        return ABSENT
    own = zlib.crc32(b"%d %d" % (version.inode, version.changed))
    return own << 32 | (zlib.crc32(version.content.encode()) or 1)


def are_copies(first: int, second: int) -> bool:
    """Whether two digests are those of one content, under any inodes."""
    return first & _CONTENT == second & _CONTENT
