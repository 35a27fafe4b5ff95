"""NumPy's .npy format."""

from __future__ import annotations

import io
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from numpy.lib import format as npy_format

from ndfold.errors import FormatError
from ndfold.ir.dtypes import DType, supported
from ndfold.ir.indexing import Shape, checked_shape
from ndfold.storage import journal
from ndfold.storage.blobs import Blob, LocalFile, blob_at
from ndfold.storage.drafts import write_at
from ndfold.storage.formats import (
    Members,
    NotNumericError,
    OpenRequest,
    SaveOptions,
    UnsupportedNumbersError,
    check_recordable,
    dtype_refusal,
)
from ndfold.storage.formats.lookup import find_name
from ndfold.storage.location import Location, hidden_beside
from ndfold.storage.protocol import ArraySpec, Stored
from ndfold.storage.publish import existing, published, sized
from ndfold.storage.strided import Strided
from ndfold.system import flush

MAGIC = b"\x93NUMPY"
CHANGING = b"\x93NDFLD"  # stands in its place during a store, so that no reader takes the file as whole
# A header ends in blanks and a newline. With a tab for the last blank, which NumPy ignores, it says that
# any bytes past the array are those of an append that is not finished.
GROWING = b"\t\n"
_PAGE = 4096  # a kill cannot cut a write short within one
MAX_HEADER = 10_000  # NumPy's own limit. A numeric array of rank 32 needs under 1,000 bytes.
_COARSEST_CLOCK = 2  # seconds, as on FAT


def members(blob: Blob, request: OpenRequest) -> Members:
    location = request.location
    found = _in_place(location) if location.is_local else None
    is_pending = found is not None and os.path.exists(found.journal)
    while found is not None and (is_pending or found.is_marked()):  # again, if another store has begun
        journal.recover(found)
        blob, is_pending = blob_at(location), False
    return {location.stem: array(blob, location.label)}


class _Header(NamedTuple):
    text: bytes  # all of it, from the magic string on
    shape: Shape
    fortran: bool
    dtype: DType

    @property
    def end(self) -> int:
        """Where the array's values end."""
        return len(self.text) + math.prod(self.shape) * self.dtype.itemsize

    def with_length(self, length: int) -> _Header | None:
        """The header, of the same size, for so many rows in C order. None if it has no room."""
        shape, start = (length, *self.shape[1:]), 10 if self.text[len(MAGIC)] == 1 else 12
        fields = {"descr": npy_format.dtype_to_descr(self.dtype), "fortran_order": False, "shape": shape}
        text = self.text[:start] + repr(fields).replace("}", ", }").encode()  # as NumPy words it
        if not len(text) + len(GROWING) <= len(self.text) <= _PAGE:
            return None
        return _Header(text.ljust(len(self.text) - 1) + b"\n", shape, False, self.dtype)


def _header(blob: Blob, label: str, storing: bool) -> _Header:
    with blob.stream() as file:
        start = file.read(MAX_HEADER)
    if start.startswith(CHANGING):
        if not storing:
            raise FormatError(f"{label} is partly written: a store into it was under way.")
        start = MAGIC + start.removeprefix(CHANGING)
    head = io.BytesIO(start)
    try:
        major, minor = npy_format.read_magic(head)
        if major not in (1, 2, 3) or minor:
            raise ValueError(f"format version {major}.{minor} is unknown")
        # Version 3 differs from 2 only in the encoding of field names, which numbers lack.
        read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
        shape, fortran, dtype = read(head)
        shape = checked_shape(shape, itemsize=max(dtype.itemsize, 1))
    except Exception as error:  # Python's parser refuses text with many errors, even MemoryError
        cause = str(error)[:200] or "it cannot be parsed"
        raise FormatError(f"{label}: the .npy header is damaged or truncated ({cause}).") from None
    return _Header(start[: head.tell()], shape, fortran, dtype)


def array(blob: Blob, label: str, storing: bool = False) -> Strided:
    """The array that fills `blob`. Whoever is `storing` into it has it to itself, and may have marked it."""
    text, shape, fortran, dtype = _header(blob, label, storing)
    if dtype.hasobject:
        raise NotNumericError(f"{label} holds pickled Python objects, which ndfold never loads.")
    if dtype.kind == "V" and dtype.itemsize in (1, 2) and not dtype.names:
        saved = "bfloat16" if dtype.itemsize == 2 else "8-bit floats"
        raise UnsupportedNumbersError(
            f"{label} holds {dtype.itemsize}-byte values of no recorded type, "
            f"which is how NumPy saves {saved}. "
            "Save them as float32, or in a .safetensors file."
        )
    try:
        supported(dtype, label)
    except TypeError as error:
        raise dtype_refusal(dtype, str(error)) from None
    declared, available = math.prod(shape) * dtype.itemsize, blob.size - len(text)
    if available < declared or (available > declared and not text.endswith(GROWING)):
        cause = "is truncated" if available < declared else "has data past its end"
        raise FormatError(
            f"{label} {cause}, or its header is wrong: shape {shape} of {dtype} takes "
            f"{declared:,} bytes, and the file holds {available:,}."
        )
    found = Strided.dense(blob, len(text), shape, dtype, label, fortran)
    return replace(found, owns_gaps=True) if storing else found


@contextmanager
def create(
    location: Location, arrays: Mapping[str | None, ArraySpec], options: SaveOptions
) -> Iterator[dict[str | None, Stored]]:
    label = location.label
    if list(arrays) != [None]:
        raise ValueError(
            f"{label}: a .npy file holds one array, with no name. Use .zarr, .h5 or .safetensors."
        )
    shape, dtype, fortran, *_ = arrays[None]
    check_recordable(dtype, label, ".npy")
    header = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": fortran, "shape": shape}
    npy_format.write_array_header_1_0(header, fields)
    old = existing(location) if options.reads_target else None
    with published(location, options.overwrite, old, options.reads_target) as draft:
        blob = sized(draft, header.tell() + math.prod(shape) * dtype.itemsize, label)
        yield {None: Strided.dense(blob, header.tell(), shape, dtype, label, fortran)}
        # The header goes last, so the draft that a killed process leaves does not open.
        write_at(draft, 0, header.getvalue())


@dataclass(frozen=True)
class _NpyDestination(journal.Destination):
    """A .npy file that is changed in place. The file is its own lock."""

    def target(self) -> Stored:
        return array(LocalFile.for_writing(self.lock, self.label), self.label, storing=True)

    def is_marked(self) -> bool:
        with open(self.lock, "rb") as file:
            return file.read(len(CHANGING)) == CHANGING

    def mark(self, changing: bool) -> None:
        flush(self.lock)
        before = os.stat(self.lock).st_mtime_ns
        write_at(self.lock, 0, CHANGING if changing else MAGIC)
        # Readers tell a change by the file's time, which a coarse clock may not have moved yet.
        deadline = time.monotonic() + _COARSEST_CLOCK
        while changing and os.stat(self.lock).st_mtime_ns == before and time.monotonic() < deadline:
            time.sleep(0.001)
            write_at(self.lock, 0, CHANGING)
        flush(self.lock)

    def header(self) -> _Header:
        return _header(LocalFile.for_writing(self.lock, self.label), self.label, storing=True)

    def lengthened(self, length: int) -> Stored | None:
        old = self.header()
        if (old.fortran and len(old.shape) > 1) or (new := old.with_length(length)) is None:
            return None
        blob = LocalFile.for_writing(self.lock, self.label)
        return Strided.dense(blob, len(new.text), new.shape, new.dtype, self.label)

    def grow(self, length: int, fill: Callable[[], None], held: ExitStack) -> None:
        old = self.header()
        same, new = old.with_length(old.shape[0]), old.with_length(length)
        assert same is not None and new is not None
        self._set_header(same.text[: -len(GROWING)] + GROWING)
        sized(self.lock, new.end, self.label)
        fill()
        flush(self.lock)
        self._set_header(new.text)

    def tidy(self) -> None:
        if (header := self.header()).text.endswith(GROWING):
            os.truncate(self.lock, min(header.end, os.path.getsize(self.lock)))
            flush(self.lock)
            self._set_header(header.text[: -len(GROWING)] + b" \n")

    def _set_header(self, text: bytes) -> None:
        write_at(self.lock, 0, text)
        flush(self.lock)


def _in_place(location: Location) -> _NpyDestination:
    return _NpyDestination(location.label, location.path, hidden_beside(location.path, "journal"))


def destination(location: Location, name: str | None) -> journal.Destination:
    find_name({location.stem: None}, name, location.label)
    journal.recover(found := _in_place(location))
    return found
