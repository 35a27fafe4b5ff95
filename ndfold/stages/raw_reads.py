"""Reading a box of a raw local file in one native call, whatever the gaps in the file and in the result.

Python would take the GIL again after each of a box's runs, which may number thousands.
"""

from __future__ import annotations

import array
import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from ndfold.backends.protocol import Address, Call, Launch, Recorder
from ndfold.ir.indexing import Box, Shape
from ndfold.storage.blobs import LocalFile
from ndfold.storage.protocol import Handle, Stored, Values
from ndfold.storage.strided import inner_run, nests
from ndfold.transposing import suits_tiles

BUFFER_BYTES = (
    2**18
)  # what is read with its gaps passes through a buffer of this size, which stays in the cache
SMALLEST_BOX, FEWEST_ROWS = 2**12, 2**7  # a box with fewer elements and fewer rows would not repay compiling
_LONG_RUN = 2**12  # in bytes; a call of its own costs less than a copy
_MOST_CALLS = 2**12

# The bases of a box's reader.
_RESULT, _OFFSET, _FILE, _STATUS, _BUFFER = range(5)


class Axis(NamedTuple):
    """Its steps are in bytes."""

    length: int
    stored: int
    placed: int


def merged_axes(given: Iterable[Axis], itemsize: int) -> tuple[Axis, ...]:
    """The fewest axes that visit the same elements in the same order."""
    axes: list[Axis] = []
    for axis in given:
        if axis.length > 1:
            follows = axes and axes[-1][1:] == (axis.length * axis.stored, axis.length * axis.placed)
            axes.append(axis._replace(length=axis.length * axes.pop().length) if follows else axis)
    return tuple(axes) or (Axis(1, itemsize, itemsize),)


def copier(recorder: Recorder, axes: tuple[Axis, ...], itemsize: int) -> Launch | None:
    """A launch that copies from its second base to its first, unless NumPy would be quicker."""
    lengths, stored, placed = zip(*axes, strict=True)
    if placed[-1] != itemsize or any(step % itemsize for step in stored + placed):
        return None
    crossing = (axis for axis in axes[:-1] if abs(axis.stored) == itemsize < abs(stored[-1]))
    if any(suits_tiles(axis.length, lengths[-1]) for axis in crossing):  # a transpose
        return None
    return recorder.copier(lengths, _in_elements(stored, itemsize), _in_elements(placed, itemsize), itemsize)


def _in_elements(steps: Shape, itemsize: int) -> Shape:
    return tuple(step // itemsize for step in steps)


@lru_cache(maxsize=128)
def box_reader(recorder: Recorder, axes: tuple[Axis, ...], itemsize: int) -> Launch | None:
    """A launch with the bases of `Recorder.reader` and then a buffer, if the axes lie in the file's order."""
    lengths, stored, placed = zip(*axes, strict=True)
    is_apart = stored[-1] > itemsize + LocalFile.max_gap  # each element has a call of its own
    if (abs(placed[-1]) != itemsize and not is_apart) or any(step % itemsize for step in stored + placed):
        return None
    if stored[1:] == placed[1:] == (itemsize,) and lengths[1] * itemsize > max(_LONG_RUN, stored[0]):
        return recorder.reader(lengths[1] * itemsize, *axes[0])  # long runs that overlap, or go backward
    if list(stored) != sorted(stored, reverse=True) or not nests(lengths, stored, itemsize):
        return None
    calls = list(islice(_calls(recorder, axes, itemsize, Address(_RESULT, 0), 0), _MOST_CALLS))
    return recorder.tape(calls) if len(calls) < _MOST_CALLS else None


def _calls(
    recorder: Recorder, axes: tuple[Axis, ...], itemsize: int, into: Address, offset: int
) -> Iterator[Call]:
    lengths, stored, placed = zip(*axes, strict=True)
    split, span, gapless = inner_run(lengths, stored, itemsize, LocalFile.max_gap)
    is_direct = gapless and stored[split:] == placed[split:]
    if gapless and not is_direct and lengths[-1] * placed[-1] >= _LONG_RUN:  # the gaps are in the result
        is_direct, split, span = True, len(axes) - 1, lengths[-1] * itemsize
    if split > 1 or not (is_direct or span * math.prod(lengths[:split]) <= BUFFER_BYTES):
        first, *others = axes
        rows = 1 if split > 1 else max(BUFFER_BYTES // (span if split else first.stored), 1)
        for row in range(0, first.length, rows):
            some = [first._replace(length=min(rows, first.length - row))] if rows > 1 or not others else []
            moved = Address(into.base, into.offset + row * first.placed)
            yield from _calls(recorder, (*some, *others), itemsize, moved, offset + row * first.stored)
        return
    runs = axes[0] if split else Axis(1, 0, 0)
    file = Address(_OFFSET, offset), Address(_FILE, 0), Address(_STATUS, 0)
    if is_direct:
        yield recorder.reader(span, *runs), (into, *file)
        return
    yield recorder.reader(span, runs.length, runs.stored, span), (Address(_BUFFER, 0), *file)
    steps, start = (span, *stored[1:]) if split else stored, 0
    if placed[-1] < 0:  # a copier writes forward, so it reads each row from its end
        start, into = (
            (lengths[-1] - 1) * steps[-1],
            Address(into.base, into.offset + (lengths[-1] - 1) * placed[-1]),
        )
        steps, placed = (*steps[:-1], -steps[-1]), (*placed[:-1], -placed[-1])
    copy = recorder.copier(lengths, _in_elements(steps, itemsize), _in_elements(placed, itemsize), itemsize)
    yield copy, (into, Address(_BUFFER, start))


class RawHandle(Handle):
    """A handle whose reads are native wherever it has an extent."""

    def __init__(self, source: Stored, recorder: Recorder, buffer: Values) -> None:
        self._handle, self._dtype, self._recorder, self._buffer = (
            source.open(),
            source.dtype,
            recorder,
            buffer,
        )

    def close(self) -> None:
        self._handle.close()

    def extent(self, box: Box) -> tuple[int, int, Shape] | None:
        return self._handle.extent(box)

    def read(self, box: Box, out: Values) -> None:
        """After a short read, the handle reads again and says what is wrong."""
        is_large = out.size >= SMALLEST_BOX or math.prod(out.shape[:-1]) >= FEWEST_ROWS
        if is_large and out.size and out.dtype == self._dtype and (extent := self.extent(box)):
            file, offset, steps = extent
            axes = sorted(map(Axis, out.shape, steps, out.strides), key=lambda axis: -axis.stored)
            if launch := box_reader(self._recorder, merged_axes(axes, out.itemsize), out.itemsize):
                status = array.array("q", [0, 0])
                places = out.ctypes.data, offset, file, status.buffer_info()[0], self._buffer.ctypes.data
                launch(array.array("q", places))
                if not status[0]:
                    return
        self._handle.read(box, out)
