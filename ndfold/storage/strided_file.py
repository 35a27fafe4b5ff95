"""An uncompressed array inside a file, read and written by position.

Files are not mapped: mapped pages count toward a worker's memory limit, and a truncated map
ends the process.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from ndfold.errors import SourceChangedError
from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Box, Shape, dense_strides, slowest_first
from ndfold.sizes import size_text
from ndfold.storage.protocol import Handle, Stored, Values

STAGING_BYTES = 2**20  # for bytes that need rearranging on their way
MAX_GAP = 4096  # a page: reading over a smaller gap costs the disk nothing and saves a call


class Version(NamedTuple):
    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, file: int | str) -> Version:
        status = os.stat(file)
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)


@dataclass(frozen=True)
class StridedFile(Stored):
    """`version` is what a source must still be. A target has none."""

    path: str
    offset: int
    shape: Shape
    stored_dtype: DType
    strides: tuple[int, ...]
    version: Version | None
    label: str = field(compare=False)

    def __post_init__(self) -> None:
        native = self.stored_dtype if self.stored_dtype.isnative else self.stored_dtype.newbyteorder("=")
        token = (self.path, self.offset, self.shape, str(self.stored_dtype), self.strides, self.version)
        vars(self).update(dtype=native, token=token)

    def handle_bytes(self, box_bytes: int) -> int:
        return STAGING_BYTES

    def open(self) -> Handle:
        return _OpenFile(self)


class _OpenFile(Handle):
    def __init__(self, file: StridedFile) -> None:
        self._file = file
        self._order = slowest_first(file.strides)
        self._strides = [(axis, file.strides[axis]) for axis in self._order]
        try:
            self._fd = os.open(file.path, os.O_WRONLY if file.version is None else os.O_RDONLY)
        except FileNotFoundError:
            raise SourceChangedError(
                f"{file.path} is missing. It was removed, or this worker cannot see it at that path."
            ) from None
        if file.version not in (None, Version.of(self._fd)):
            self.close()

    def close(self) -> None:
        was, now = self._file.version, Version.of(self._fd)
        os.close(self._fd)
        if was is not None and was != now:
            sizes = f" (size {size_text(was.size)}, now {size_text(now.size)})" * (was.size != now.size)
            raise SourceChangedError(f"{self._file.path} changed after it was opened{sizes}. Open it again.")

    @cached_property
    def _staging(self) -> Values:
        return np.empty(STAGING_BYTES, np.uint8)

    def read(self, box: Box, out: Values) -> None:
        self._transfer(out.transpose(self._order), *self._place(box), reading=True)

    def write(self, box: Box, values: Values) -> None:
        self._transfer(values.transpose(self._order), *self._place(box), reading=False)

    def _place(self, box: Box) -> tuple[int, Shape]:
        """A box's first byte, and its steps in bytes from the slowest axis to the fastest."""
        start = self._file.offset + sum([box[axis].start * stride for axis, stride in self._strides])
        return start, tuple([box[axis].step * stride for axis, stride in self._strides])

    def _transfer(self, values: Values, start: int, steps: Shape, reading: bool) -> None:
        shape, stored = values.shape, self._file.stored_dtype
        split, span, gapless = _inner_run(shape, steps, values.itemsize, MAX_GAP if reading else 0)
        runs = _offsets(start, shape[:split], steps) if split else (start,)
        if gapless and values.flags.c_contiguous and stored.isnative:
            self._move(values.reshape(-1).view(np.uint8).data, runs, span, reading)
        elif span * math.prod(shape[:split]) > STAGING_BYTES:
            axis = next(axis for axis, n in enumerate(shape) if n > 1)
            first, second = np.split(values, [shape[axis] // 2], axis)
            self._transfer(first, start, steps, reading)
            self._transfer(second, start + first.shape[axis] * steps[axis], steps, reading)
        else:  # move runs as they lie in the file; NumPy drops gaps, transposes and swaps bytes
            strides = (*(span * stride for stride in dense_strides(shape[:split])), *steps[split:])
            staged = np.ndarray(shape, stored, self._staging, strides=strides)
            if not reading:
                staged[...] = values
            self._move(self._staging.data, runs, span, reading)
            if reading:
                values[...] = staged

    def _move(self, packed: memoryview, runs: Iterable[int], span: int, reading: bool) -> None:
        move = self._read_all if reading else self._write_all
        for i, offset in enumerate(runs):
            move(packed[i * span : (i + 1) * span], offset)

    def _read_all(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            done = os.preadv(self._fd, [buffer], offset)
            if not done:
                raise SourceChangedError(
                    f"{self._file.path} was cut short after it was opened. Open it again."
                )
            buffer, offset = buffer[done:], offset + done

    def _write_all(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            done = os.pwrite(self._fd, buffer, offset)
            buffer, offset = buffer[done:], offset + done


@lru_cache(maxsize=256)
def _inner_run(shape: Shape, steps: Shape, itemsize: int, gap: int) -> tuple[int, int, bool]:
    """The first of the trailing axes that one call can cover, their span, and whether they fill it."""
    split, span = len(shape), itemsize
    while split and (shape[split - 1] == 1 or steps[split - 1] - span <= gap):
        split -= 1
        span += (shape[split] - 1) * steps[split]
    inner = zip(shape[split:], steps[split:], dense_strides(shape[split:]), strict=True)
    return split, span, all(n == 1 or step == stride * itemsize for n, step, stride in inner)


def _offsets(start: int, lengths: Shape, steps: Sequence[int]) -> Iterator[int]:
    along = [range(0, n * step, step) for n, step in zip(lengths, steps, strict=False)]
    return (start + sum(parts) for parts in itertools.product(*along))
