"""The start of a compressed page, which says how many rows it has, without the cost of all the rest."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

_STEP = 2**12  # bytes


def decompressed(data: memoryview, codec: str | None) -> Iterator[bytes]:
    """What the first bytes of a page give, piece by piece. It ends early where more of them are needed."""
    if codec is None:
        yield bytes(data)
    elif codec == "snappy":
        with suppress(IndexError):
            yield from _snappy(bytes(data))
    elif codec != "lz4_raw":
        with suppress(OSError):
            stream = pa.CompressedInputStream(pa.BufferReader(data), codec)
            yield from iter(lambda: stream.read(_STEP), b"")


def _snappy(data: bytes) -> Iterator[bytes]:
    """pyarrow takes only whole blocks. One is its length, then literals and copies of earlier bytes."""
    made, at = bytearray(), next((place + 1 for place, byte in enumerate(data) if byte < 128), 0)
    while True:
        kind, length = data[at] & 3, (data[at] >> 2) + 1
        extra = (max(length - 60, 0), 1, 2, 4)[kind]
        if (end := at + 1 + extra) > len(data):
            return
        number = int.from_bytes(data[at + 1 : end], "little")
        if kind == 0:
            length = number + 1 if extra else length
            piece, at = data[end : end + length], end + length
        else:
            if kind == 1:
                length, number = (data[at] >> 2 & 7) + 4, data[at] >> 5 << 8 | number
            if not 0 < number <= len(made):
                return
            piece, at = (bytes(made[-number:][:length]) * -(-length // number))[:length], end
        made += piece
        yield piece
