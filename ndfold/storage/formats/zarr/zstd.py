"""Compressing a chunk with no more effort than its bytes repay.

zstd's default level spends most of its time on a search for repeats, which measured or computed floats
do not have. For those, level 1 gives the same size in under half the time. Any level decodes alike.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numcodecs import Zstd  # type: ignore[import-untyped]

from ndfold.storage.protocol import Values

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
        if len(quick.encode(sample)) < _LEAST_GAIN * len(codec.encode(sample)) and not _repeats_from_afar(
            parts
        ):
            codec = quick
    return bytes(codec.encode(data))


def _repeats_from_afar(parts: Values) -> bool:
    """As when each of a chunk's maps is the same, which no sample would show."""
    return any(1 < np.count_nonzero(parts == word) <= _COMMON for word in parts[1::2, -1])
