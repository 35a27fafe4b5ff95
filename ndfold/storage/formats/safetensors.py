"""The safetensors format: the length of a JSON header, the header, then tensors in C order."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ndfold.errors import FormatError
from ndfold.ir.dtypes import BF16, BOOL, C64, E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, DType
from ndfold.ir.indexing import MAX_SIZE, Shape, checked_shape
from ndfold.storage.blobs import Blob
from ndfold.storage.formats import Groups, Members, Opaque, OpaqueTensor, OpenRequest, SaveOptions, json_value
from ndfold.storage.formats.lookup import find_name
from ndfold.storage.location import Location
from ndfold.storage.protocol import ArraySpec, Description, Stored
from ndfold.storage.publish import already_exists, existing, published, sized
from ndfold.storage.strided import Strided

MAX_HEADER = 100_000_000  # the reference implementation's limit
_METADATA = "__metadata__"
_COPIED_BYTES = 2**22  # at a time
_LFS_POINTER = b"version "

DTYPES: dict[str, DType] = {
    "BOOL": BOOL,
    "BF16": BF16,
    "C64": C64,
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{sign}{8 * size}": np.dtype(f"<{sign.lower()}{size}") for sign in "IU" for size in (1, 2, 4, 8)},
    "F8_E4M3": E4M3,
    "F8_E5M2": E5M2,
    "F8_E4M3FNUZ": E4M3FNUZ,
    "F8_E5M2FNUZ": E5M2FNUZ,
    "F8_E8M0": E8M0,
}
CODES = {dtype: code for code, dtype in DTYPES.items()}


class _HeaderEntry(NamedTuple):
    code: str
    shape: Shape
    nbytes: int
    start: int = 0  # in the file


def members(blob: Blob, request: OpenRequest) -> Members:
    found: Members = {}
    for name, tensor in entries(blob).items():
        label, (code, shape, _, start) = f"{blob.label}[{name!r}]", tensor
        if code in DTYPES:
            found[name] = Strided.dense(blob, start, shape, DTYPES[code], label).described(Description(name))
        else:
            message = f"{label} has the dtype {code[:40]!r}. ndfold computes on {', '.join(DTYPES)}."
            found[name] = OpaqueTensor(message, Opaque(code, shape, _content(blob, tensor)))
    return found


def groups(blob: Blob, request: OpenRequest) -> Groups:
    metadata = _header(blob)[1]
    return {"": metadata if isinstance(metadata, dict) else {}}


def entries(blob: Blob) -> dict[str, _HeaderEntry]:
    return _header(blob)[0]


def _header(blob: Blob) -> tuple[dict[str, _HeaderEntry], Any]:
    """The tensors, and the metadata or None."""
    label = blob.label
    with blob.stream() as file:
        lead = file.read(8)
        length = int.from_bytes(lead, "little")
        start = 8 + length
        if lead == _LFS_POINTER:
            raise FormatError(f"{label} is a Git LFS pointer: fetch the real file with 'git lfs pull'.")
        if length > MAX_HEADER or start > blob.size:
            raise FormatError(
                f"{label} is truncated, or is not a safetensors file: it claims a header of {length:,} "
                f"bytes (the limit is {MAX_HEADER:,}), and holds {blob.size:,} bytes in all."
            )
        text = file.read(length)
    try:
        header = json.loads(text.decode(), object_pairs_hook=without_repeats)
        if not isinstance(header, dict):
            raise ValueError("it is not a JSON object")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{label}: the safetensors header is damaged ({error}).") from None
    metadata = header.pop(_METADATA, None)

    tensors = {
        name: _parse_entry(entry, start, f"{label}: tensor {name!r}") for name, entry in header.items()
    }
    filled = start
    for begin, nbytes, name in sorted((t.start, t.nbytes, name) for name, t in tensors.items()):
        if begin != filled:
            raise FormatError(
                f"{label}: tensor {name!r} starts at byte {begin:,}, but the one before ends at {filled:,}."
            )
        filled += nbytes
    if filled != blob.size:
        cause = "is truncated" if filled > blob.size else "has data past its end"
        raise FormatError(
            f"{label} {cause}, or its header is wrong: the tensors take {filled - start:,} bytes, "
            f"and the file holds {blob.size - start:,}."
        )
    return tensors, metadata


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("a name appears twice")
    return found


def _parse_entry(entry: Any, start: int, owner: str) -> _HeaderEntry:
    match entry:
        case {"dtype": str(code), "shape": list(lengths), "data_offsets": [int(begin), int(end)]}:
            itemsize = DTYPES[code].itemsize if code in DTYPES else None
            try:
                shape = checked_shape(lengths, owner, itemsize or 1)
            except (TypeError, ValueError) as error:
                raise FormatError(str(error)[:500]) from None
            if not 0 <= begin <= end <= MAX_SIZE:
                raise FormatError(f"{owner} has data_offsets that are reversed or outside any file.")
            if itemsize and end - begin != math.prod(shape) * itemsize:
                raise FormatError(
                    f"{owner} has {end - begin:,} bytes, which is wrong for shape {shape} of {code}."
                )
            return _HeaderEntry(code, shape, end - begin, start + begin)
    raise FormatError(f"{owner} lacks a valid dtype, shape or data_offsets.")


@contextmanager
def create(
    location: Location, arrays: Mapping[str | None, ArraySpec | Opaque], options: SaveOptions
) -> Iterator[dict[str | None, Stored]]:
    """The file is written anew, with a copy of whatever else the old one holds."""
    label, old = location.label, existing(location)
    if old is not None and not old.size and not options.overwrite:
        raise already_exists(label)
    old_entries, metadata = (
        _header(old) if old is not None and old.size and not options.replace else ({}, None)
    )
    if "" in options.groups:
        metadata = {key: _as_text(value, label, key) for key, value in options.groups[""].items()} or None
    names = {key: key or (find_name(old_entries, None, label) if old_entries else "data") for key in arrays}
    new = {names[key]: _entry_for(names[key], wanted, label) for key, wanted in arrays.items()}
    if not options.overwrite and (taken := new.keys() & old_entries.keys()):
        raise already_exists(f"{label}[{min(taken)!r}]")
    header, placed = _lay_out(old_entries | new, metadata, label)
    copied = {names[key]: each.content for key, each in arrays.items() if isinstance(each, Opaque)}
    if old is not None:
        copied |= {name: _content(old, old_entries[name]) for name in old_entries if name not in new}
    with published(location, old is not None, based_on=old, dependent=True) as draft:
        blob = sized(draft, len(header) + sum(tensor.nbytes for tensor in placed.values()), label)
        yield {
            key: Strided.dense(
                blob, placed[names[key]].start, each.shape, each.dtype, f"{label}[{names[key]!r}]"
            )
            for key, each in arrays.items()
            if isinstance(each, ArraySpec)
        }
        for name, content in copied.items():
            _copy(content, _content(blob, placed[name]))
        # The header goes last, so the draft that a killed process leaves does not open.
        with blob.open() as file:
            file.write(memoryview(header), [0], len(header))


def _as_text(value: Any, label: str, key: str) -> str:
    """Metadata holds only text, so any other attribute is written as JSON."""
    plain = json_value(value, f"{label}: the attribute {key!r}")
    return plain if isinstance(plain, str) else json.dumps(plain)


def _entry_for(name: str, array: ArraySpec | Opaque, label: str) -> _HeaderEntry:
    if name == _METADATA:
        raise ValueError(f"{label}: safetensors reserves the name {_METADATA!r}. Choose another.")
    if isinstance(array, Opaque):
        return _HeaderEntry(array.code, array.shape, array.content.nbytes)
    if array.dtype not in CODES:
        raise TypeError(f"{label}: safetensors cannot hold the dtype {array.dtype}. Use astype, or .npy.")
    return _HeaderEntry(CODES[array.dtype], array.shape, math.prod(array.shape) * array.dtype.itemsize)


def _lay_out(
    tensors: dict[str, _HeaderEntry], metadata: Any, label: str
) -> tuple[bytes, dict[str, _HeaderEntry]]:
    """The header, and the tensors in their places. The widest go first, which aligns them all."""
    listed, offsets, filled = {} if metadata is None else {_METADATA: metadata}, {}, 0
    for name in sorted(tensors, key=lambda name: (-_alignment(tensors[name]), name)):
        code, shape, nbytes, _ = tensors[name]
        listed[name] = {"dtype": code, "shape": shape, "data_offsets": [filled, filled + nbytes]}
        offsets[name], filled = filled, filled + nbytes
    text = json.dumps(listed, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > MAX_HEADER:
        raise ValueError(f"{label}: the header would be over the limit of {MAX_HEADER:,} bytes.")
    header = len(text).to_bytes(8, "little") + text
    return header, {name: tensors[name]._replace(start=len(header) + at) for name, at in offsets.items()}


def _alignment(tensor: _HeaderEntry) -> int:
    """A tensor's item size or, for an unknown dtype, the most that keeps the next tensor as well aligned."""
    return DTYPES[tensor.code].itemsize if tensor.code in DTYPES else math.gcd(tensor.nbytes, 8)


def _content(blob: Blob, tensor: _HeaderEntry) -> Stored:
    return Strided.dense(blob, tensor.start, (tensor.nbytes,), np.dtype(np.uint8), blob.label)


def _copy(content: Stored, target: Stored) -> None:
    with target.open() as writer:
        for start in range(0, content.nbytes, _COPIED_BYTES):
            span = range(content.nbytes)[start : start + _COPIED_BYTES]
            writer.write((span,), content.load((span,)))
