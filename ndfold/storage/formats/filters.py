"""Undoing the deflate and shuffle filters, which HDF5 and Zarr share. Both release the GIL."""

from __future__ import annotations

import deflate
import numpy as np

from ndfold.storage.protocol import Values

Bytes = bytes | bytearray | memoryview | Values


def inflated(data: Bytes, most: int, is_gzip: bool = False) -> Values:
    """The bytes of a zlib stream, or of one gzip member. Raises if it is damaged or has more than `most`."""
    decompress = deflate.gzip_decompress if is_gzip else deflate.zlib_decompress
    try:
        return np.frombuffer(decompress(data, most), np.uint8)
    except deflate.DeflateError:
        raise ValueError(f"it does not inflate to {most:,} bytes") from None


def unshuffled(data: Values, width: int) -> Values:
    """Elements of `width` bytes, from all their first bytes, then all their second bytes, and so on."""
    whole = len(data) - len(data) % width
    planes = data[:whole].reshape(width, -1)
    # NumPy transposes a byte at a time, but joins pairs of planes into wider integers with SIMD.
    while len(planes) % 2 == 0 and planes.itemsize < 8:
        joined = planes[1::2].astype(f"<u{2 * planes.itemsize}")
        joined <<= 8 * planes.itemsize
        joined |= planes[0::2]
        planes = joined
    elements = planes.T.ravel().view(np.uint8)
    return elements if whole == len(data) else np.concatenate([elements, data[whole:]])
