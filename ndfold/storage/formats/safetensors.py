"""The safetensors format: the length of a JSON header, the header, then tensors in C order."""

from __future__ import annotations

import json
import math
from typing import Any, BinaryIO

import numpy as np

from ndfold.errors import FormatError
from ndfold.expr.dtypes import BF16, BOOL, C64, DType
from ndfold.expr.indexing import MAX_SIZE, checked_shape
from ndfold.storage.blobs import Blob
from ndfold.storage.formats import Asked, Members
from ndfold.storage.strided import Strided

MAX_HEADER = 100_000_000  # the reference implementation's limit

DTYPES: dict[str, DType] = {
    "BOOL": BOOL,
    "BF16": BF16,
    "C64": C64,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{sign}{8 * size}": np.dtype(f"<{sign.lower()}{size}") for sign in "IU" for size in (1, 2, 4, 8)},
}


def members(blob: Blob, asked: Asked) -> Members:
    with blob.stream() as file:
        return _tensors(file, blob)


def _tensors(file: BinaryIO, blob: Blob) -> Members:
    label = blob.label
    length = int.from_bytes(file.read(8), "little")
    start = 8 + length
    if length > MAX_HEADER or start > blob.size:
        raise FormatError(
            f"{label} is truncated, or is not a safetensors file: it claims a header of {length:,} "
            f"bytes (the limit is {MAX_HEADER:,}), and holds {blob.size:,} bytes in all."
        )
    try:
        header = json.loads(file.read(length).decode(), object_pairs_hook=_without_repeats)
        if not isinstance(header, dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{label}: the safetensors header is damaged ({error}).") from None
    header.pop("__metadata__", None)

    tensors: Members = {}
    spans = []
    for name, entry in header.items():
        owner = f"{label}: tensor {name!r}"
        dtype, shape, begin, end = _parse(entry, owner)
        tensors[name] = Strided.dense(blob, start + begin, shape, dtype, f"{label}[{name!r}]")
        spans.append((begin, end, owner))
    filled = 0
    for begin, end, owner in sorted(spans):
        if begin != filled:
            raise FormatError(f"{owner} starts at byte {begin:,}, but the one before ends at {filled:,}.")
        filled = end
    if start + filled != blob.size:
        cause = "is truncated" if start + filled > blob.size else "has data past its end"
        raise FormatError(
            f"{label} {cause}, or its header is wrong: the tensors take {filled:,} bytes, "
            f"and the file holds {blob.size - start:,}."
        )
    return tensors


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a name appears twice")
    return found


def _parse(entry: Any, owner: str) -> tuple[DType, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(code), "shape": list(lengths), "data_offsets": [int(begin), int(end)]}:
            if code not in DTYPES:
                raise FormatError(f"{owner} has the dtype {code!r}. ndfold reads {', '.join(DTYPES)}.")
            try:
                shape = checked_shape(lengths, owner, DTYPES[code].itemsize)
            except (TypeError, ValueError) as error:
                raise FormatError(str(error)[:500]) from None
            if not 0 <= begin <= end <= MAX_SIZE:
                raise FormatError(f"{owner} has data_offsets that are reversed or outside any file.")
            if end - begin != math.prod(shape) * DTYPES[code].itemsize:
                raise FormatError(
                    f"{owner} has {end - begin:,} bytes, which is wrong for shape {shape} of {code}."
                )
            return DTYPES[code], shape, begin, end
    raise FormatError(f"{owner} lacks a valid dtype, shape or data_offsets.")
