"""A record of the version of each chunk, small enough to go with every task."""

from __future__ import annotations

import hashlib
import zlib
from array import array
from bisect import bisect_left
from collections.abc import Mapping

from ndfold.storage.versions import Version

ABSENT = 0
_CONTENT = 2**32 - 1  # the bits of a digest that a copy of the file shares


class ChunkVersions:
    """A digest of each chunk's version, in 16 bytes. If `is_whole`, a chunk that it lacks was absent."""

    def __init__(self, versions: Mapping[str, Version | None], is_whole: bool) -> None:
        pairs = sorted((_hashed(key), digest(version)) for key, version in versions.items())
        self._keys, self._digests = (array("Q", [pair[i] for pair in pairs]) for i in (0, 1))
        self.is_whole = is_whole

    def get(self, key: str) -> int | None:
        """The digest of a chunk's version, or None if that was not recorded."""
        if self._keys:
            at = bisect_left(self._keys, hashed := _hashed(key))
            if at < len(self._keys) and self._keys[at] == hashed:
                return self._digests[at]
        return ABSENT if self.is_whole else None


def digest(version: Version | None) -> int:
    if version is None:
        return ABSENT
    own = zlib.crc32(b"%d %d" % (version.inode, version.changed))
    return own << 32 | (zlib.crc32(version.content.encode()) or 1)


def are_copies(first: int, second: int) -> bool:
    """Whether two digests are those of one content, under any inodes."""
    return first & _CONTENT == second & _CONTENT


def _hashed(key: str) -> int:
    return int.from_bytes(hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=8).digest())
