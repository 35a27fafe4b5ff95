"""An uncompressed array inside a blob."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

import numpy as np

from ndfold import transposing
from ndfold.ir.dtypes import NARROW, DType, supported, unsigned
from ndfold.ir.indexing import Box, Shape, dense_strides, slowest_first
from ndfold.storage.blobs import Blob, LocalFile, OpenBlob
from ndfold.storage.protocol import Checksummed, Handle, Stored, Values, byte_strides
from ndfold.storage.remote.ahead import Part


@dataclass(frozen=True)
class Strided(Stored):
    """An array in a blob. Its axes must nest: each stride steps over everything along the faster ones."""

    blob: Blob
    offset: int
    shape: Shape
    stored_dtype: DType
    strides: tuple[int, ...]
    label: str = field(compare=False)
    # A write may read and write back small gaps, because no one else is writing them.
    owns_gaps: bool = False
    narrow: DType | None = None  # the float that its swapped integers stand for

    @classmethod
    def dense(
        cls, blob: Blob, offset: int, shape: Shape, dtype: DType, label: str, fortran: bool = False
    ) -> Strided:
        strides = byte_strides(shape, dtype, range(len(shape))[:: -1 if fortran else 1])
        return cls(blob, offset, shape, dtype, strides, label)

    def __post_init__(self) -> None:
        stored = self.stored_dtype
        dtype = self.narrow if self.narrow is not None else stored if stored.isnative else supported(stored)
        if dtype in NARROW and not stored.isnative:
            # Swapped as integers. ml_dtypes' casts ignore byte order, and to unpickle one of its
            # dtypes in the other order changes the order of that dtype for the whole process.
            stored, vars(self)["narrow"] = unsigned(dtype).newbyteorder("S"), dtype
        token = (self.blob, self.offset, self.shape, stored.str, dtype.type.__name__, self.strides)
        vars(self).update(stored_dtype=stored, dtype=dtype, token=token, max_gap=self.blob.max_gap)
        vars(self)["is_remote"] = self.blob.is_remote
        vars(self)["has_checksums"] = (
            isinstance(self.blob, Checksummed) and not self.blob.is_checked_by_readers
        )

    def checksums(self, box: Box) -> list[Checksummed]:
        is_most = 2 * math.prod(map(len, box)) >= math.prod(self.shape)
        return [self.blob] if isinstance(self.blob, Checksummed) and self.has_checksums and is_most else []

    def fetches(self, box: Box) -> Iterable[Part]:
        order = slowest_first(self.strides)
        shape, (start, steps) = tuple(len(box[axis]) for axis in order), self.place(box, order)
        split, span, gapless = inner_run(shape, steps, self.dtype.itemsize, self.blob.max_gap)
        is_cut = not gapless and span * math.prod(shape[:split]) > self.blob.staging_bytes  # into other runs
        return () if is_cut else self.blob.fetches(_offsets(start, shape[:split], steps), span)

    def place(self, box: Box, order: Sequence[int]) -> tuple[int, Shape]:
        """A box's first byte, and its steps in bytes along the axes in `order`."""
        start = self.offset + sum([r.start * stride for r, stride in zip(box, self.strides, strict=True)])
        return start, tuple([box[axis].step * self.strides[axis] for axis in order])

    @property
    def files(self) -> tuple[str, ...]:
        return (self.blob.location.path,) if isinstance(self.blob, LocalFile) else ()

    def reshaped(self, shape: Shape) -> Stored | None:
        steps = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        if any(n > 1 and stride != dense * self.dtype.itemsize for n, stride, dense in steps):
            return None
        reshaped = replace(self, shape=shape, strides=byte_strides(shape, self.dtype))
        return reshaped.described(self.description._replace(dimensions=None, unlimited=()))

    def layer(self, position: Box) -> Strided:
        """The array at one position along its first axes."""
        n = len(position)
        offset = self.offset + sum(
            r.start * stride for r, stride in zip(position, self.strides, strict=False)
        )
        return replace(self, offset=offset, shape=self.shape[n:], strides=self.strides[n:])

    def handle_bytes(self, box_bytes: int) -> int:
        return self.blob.staging_bytes + self.blob.buffer_bytes(max(box_bytes, self.blob.staging_bytes))

    def open(self) -> Handle:
        return OpenStrided(self, self.blob.open())


class OpenStrided(Handle):
    def __init__(self, array: Strided, opened: OpenBlob) -> None:
        self._array, self._opened = array, opened
        self._order = slowest_first(array.strides)

    def close(self) -> None:
        self._opened.close()

    @cached_property
    def _staging(self) -> Values:
        return np.empty(self._array.blob.staging_bytes, np.uint8)

    def read(self, box: Box, out: Values) -> None:
        self._transfer(out.transpose(self._order), *self._array.place(box, self._order), reading=True)

    def extent(self, box: Box) -> tuple[int, int, Shape] | None:
        array, file = self._array, self._opened.descriptor
        if file is None or not array.stored_dtype.isnative:
            return None
        return file, *array.place(box, range(len(box)))

    def write(self, box: Box, values: Values) -> None:
        self._transfer(values.transpose(self._order), *self._array.place(box, self._order), reading=False)

    def _transfer(self, values: Values, start: int, steps: Shape, reading: bool) -> None:
        array, shape, opened = self._array, values.shape, self._opened
        if array.narrow is not None:
            values = values.view(unsigned(array.dtype))
        gap = array.blob.max_gap if reading or array.owns_gaps else 0
        split, span, gapless = inner_run(shape, steps, values.itemsize, gap)
        if gapless and values.flags.c_contiguous and array.stored_dtype.isnative:
            move = opened.read if reading else opened.write
            move(values.reshape(-1).view(np.uint8).data, _offsets(start, shape[:split], steps), span)
        elif span * math.prod(shape[:split]) > array.blob.staging_bytes:
            axis = next(axis for axis, n in enumerate(shape) if n > 1)
            first, second = np.split(values, [shape[axis] // 2], axis)
            self._transfer(first, start, steps, reading)
            self._transfer(second, start + first.shape[axis] * steps[axis], steps, reading)
        else:  # move runs as they lie in the blob; NumPy skips gaps, transposes and swaps bytes
            strides = (*(span * stride for stride in dense_strides(shape[:split])), *steps[split:])
            staged = np.ndarray(shape, array.stored_dtype, self._staging, strides=strides)
            if reading or not gapless:
                opened.read(self._staging.data, _offsets(start, shape[:split], steps), span)
            if reading:
                transposing.copy(values, staged)
            else:
                transposing.copy(staged, values)
                opened.write(self._staging.data, _offsets(start, shape[:split], steps), span)


@lru_cache(maxsize=256)
def inner_run(shape: Shape, steps: Shape, itemsize: int, gap: int) -> tuple[int, int, bool]:
    """The first of the trailing axes that one call can cover, their span, and whether they fill it."""
    split, span = len(shape), itemsize
    while split and (shape[split - 1] == 1 or steps[split - 1] - span <= gap):
        split -= 1
        span += (shape[split] - 1) * steps[split]
    inner = zip(shape[split:], steps[split:], dense_strides(shape[split:]), strict=True)
    return split, span, all(n == 1 or step == stride * itemsize for n, step, stride in inner)


def _offsets(start: int, lengths: Shape, steps: Sequence[int]) -> Iterable[int]:
    if not lengths:
        return (start,)
    along = [range(0, n * step, step) if n > 1 else (0,) for n, step in zip(lengths, steps, strict=False)]
    return (start + sum(parts) for parts in itertools.product(*along))


def nests(shape: Shape, strides: Sequence[int], itemsize: int) -> bool:
    """Whether each axis steps forward over everything along the faster ones."""
    span = itemsize
    for stride, n in sorted(zip(strides, shape, strict=True)):
        if n > 1:
            if stride < span:
                return False
            span += stride * (n - 1)
    return True
