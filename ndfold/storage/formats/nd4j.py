"""What ND4J's `Nd4j.write` and `saveBinary` make: two big-endian buffers, shape info and then data.

A buffer is its mode, its count of elements, their type, and the elements.
"""

from __future__ import annotations

import io
import math

import numpy as np

from ndfold.errors import FormatError
from ndfold.ir.dtypes import BF16, DType
from ndfold.ir.indexing import MAX_RANK, checked_shape
from ndfold.storage.blobs import Blob
from ndfold.storage.formats import Members, OpenRequest
from ndfold.storage.strided import Strided, nests

MAX_HEADER = 1024  # an array of the highest rank needs 614 bytes

_TYPED = "MIXED_DATA_TYPES"  # the mode whose shape info has dtype bits where the others have an offset
_COUNT_BYTES = {"JAVACPP": 4, "HEAP": 4, "DIRECT": 4, "LONG_SHAPE": 8, _TYPED: 8}
_CODES = {
    **{"DOUBLE": "f8", "FLOAT": "f4", "HALF": "f2", "BFLOAT16": "u2", "BOOL": "?"},
    **{"LONG": "i8", "INT": "i4", "SHORT": "i2", "BYTE": "i1"},
    **{"UINT64": "u8", "UINT32": "u4", "UINT16": "u2", "UBYTE": "u1"},
}
DTYPES: dict[str, DType] = {name: np.dtype(f">{code}") for name, code in _CODES.items()}


def members(blob: Blob, request: OpenRequest) -> Members:
    with blob.stream() as file:
        head = io.BytesIO(file.read(MAX_HEADER))
    try:
        return {request.location.stem: _array(head, blob)}
    except ValueError as error:
        raise FormatError(f"{blob.label} cannot be read as an ND4J array: {error}") from None


def _array(head: io.BytesIO, blob: Blob) -> Strided:
    mode, count, name = _buffer(head)
    dtype = DTYPES[name]
    if name not in ("INT", "LONG") or count < 4:
        raise ValueError("it does not begin with shape info.")
    if count > 2 * MAX_RANK + 4:
        raise ValueError(f"its shape info is for more axes than the limit of {MAX_RANK}.")
    rank, *axes, extra, _, order = np.frombuffer(_take(head, count * dtype.itemsize), dtype).tolist()
    # A scalar's shape info may have room for one axis.
    if len(axes) not in ((2 * rank,) if rank else (0, 2)) or order not in tuple(b"cf"):
        raise ValueError("its shape info is damaged.")
    _, count, name = _buffer(head)
    dtype = BF16.newbyteorder(">") if name == "BFLOAT16" else DTYPES[name]
    declared, available = count * dtype.itemsize, blob.size - head.tell()
    if available != declared:
        cause = "is truncated" if available < declared else "has data past its end"
        raise ValueError(f"it {cause}. Its values take {declared:,} bytes, and the file holds {available:,}.")
    shape = checked_shape(axes[:rank] if rank or count else [0], "its shape", dtype.itemsize)
    if not math.prod(shape):
        return Strided.dense(blob, head.tell(), shape, dtype, blob.label)

    # The order letter can be wrong, as it is for a permuted array. An axis of length 1 has any stride.
    strides = [stride if n > 1 else count for stride, n in zip(axes[rank : 2 * rank], shape, strict=True)]
    first = 0 if mode == _TYPED else extra
    last = first + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if not nests(shape, strides, 1) or not 0 <= first <= last < count:
        raise ValueError(
            f"shape {shape} with strides {tuple(axes[rank : 2 * rank])} and offset {first} "
            f"overlaps itself, or does not fit its {count:,} values."
        )
    size = dtype.itemsize
    return Strided(
        blob, head.tell() + first * size, shape, dtype, tuple(s * size for s in strides), blob.label
    )


def _buffer(head: io.BytesIO) -> tuple[str, int, str]:
    mode = _text(head)
    if mode not in _COUNT_BYTES:
        raise ValueError(f"its header is damaged, or the mode {mode[:40]!r} is unknown.")
    count, name = int.from_bytes(_take(head, _COUNT_BYTES[mode])), _text(head)
    if name == "COMPRESSED":
        raise ValueError("its values are COMPRESSED. Decompress the array in ND4J, and write it again.")
    if name not in DTYPES:
        raise ValueError(f"its type is {name[:40]!r}. ndfold reads {', '.join(DTYPES)}.")
    return mode, count, name


def _text(head: io.BytesIO) -> str:
    return _take(head, int.from_bytes(_take(head, 2))).decode("latin-1")


def _take(head: io.BytesIO, count: int) -> bytes:
    data = head.read(count)
    if len(data) < count:
        raise ValueError(f"its header is truncated, or longer than the limit of {MAX_HEADER:,} bytes.")
    return data
