"""zstd's frames: the size that one declares, and compressing with no more effort than the bytes repay.

zstd's default level spends most of its time on a search for repeats, which measured or computed floats
do not have. For those, level 1 gives the same size in under half the time. Any level decodes alike.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numcodecs import Zstd  # type: ignore[import-untyped]

from ndfold.storage.protocol import Values
from ndfold.storage.remote.store import Data

_MAGIC = b"\x28\xb5\x2f\xfd"
SMALLEST = 2**19  # bytes. For a smaller chunk, finding out would take much of what it saves
_PARTS, _PART_WORDS = 8, 512  # a sample of 32 KiB, from all through the chunk
_LEAST_GAIN = 1.005  # of the sample. That of the whole chunk is a few times as much
_COMMON = 64  # a word that a chunk has more often repeats closely enough for any level


def compressed(data: Values, codec: Any) -> bytes:
    """A vector of bytes as `codec` would encode it or, if that leaves the level open, nearly as small."""
    if codec.level == 0 and len(data) >= SMALLEST:
        quick, words = Zstd(1, codec.checksum), data[: len(data) - len(data) % (8 * _PARTS)].view(np.uint64)
        parts = words.reshape(_PARTS, -1)
        sample = parts[:, :_PART_WORDS].ravel()
        is_as_small = len(quick.encode(sample)) < _LEAST_GAIN * len(codec.encode(sample))
        if is_as_small and not _repeats_from_afar(parts):
            codec = quick
    return bytes(codec.encode(data))


def _repeats_from_afar(parts: Values) -> bool:
    """As when each of a chunk's maps is the same, which no sample would show."""
    return any(1 < np.count_nonzero(parts == word) <= _COMMON for word in parts[1::2, -1])


def declared_size(data: Data) -> int | None:
    """The size that a frame declares, if it has no dictionary and uses four bytes, as from 65 KiB up."""
    if len(data) < 10 or data[:4] != _MAGIC or data[4] & 0b1100_0011 != 0b1000_0000:
        return None
    start = 5 if data[4] & 0b0010_0000 else 6  # a single segment has no window byte
    return int.from_bytes(data[start : start + 4], "little")
