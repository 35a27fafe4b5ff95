"""The sources of a stage, which it knows by number: stored arrays, and virtual ones made from those."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from ndfold.backends.protocol import Recorder
from ndfold.devices import assign
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape
from ndfold.stages.raw_reads import BUFFER_BYTES, RawHandle
from ndfold.storage.protocol import Handle, Stored, Values
from ndfold.storage.strided import Strided

MAX_OPEN = 16  # files that one task keeps open, so that many sources do not use up descriptors

Boxes = Iterator[tuple[int, Box]]  # each with the number of its source
Extent = tuple[int, int, Shape]


@dataclass(eq=False)
class VirtualSource(Stored):
    """The output of a stage that has no tasks of its own.

    The task that wants a box of it makes that box from its `parts`, which are other sources. Any of them
    can fill host memory, and one that is `on_device` can also fill a device's.
    """

    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    parts: tuple[int, ...]
    on_device: bool = field(default=False, kw_only=True)

    def streams(self, sources: Sequence[Stored | None]) -> bool:
        """Whether it fills a box of any size, with any strides, in no more memory than a block takes."""
        return False

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        """A few boxes of its parts that hold all that `box` is made from."""
        raise NotImplementedError

    def reads(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        """The very boxes that `fill` reads, in order."""
        return self.needs(box, sources)

    def largest_reads(self, elements: int) -> list[tuple[int, int]]:
        """The most elements that it reads at once from each part, for a box of so many."""
        return [(part, elements) for part in self.parts]

    @property
    def workspace_bytes(self) -> int:
        """What `fill` takes from the workspace: the device's if it is `on_device`, or else the host's."""
        return 0

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        raise NotImplementedError

    def view(self, box: Box, handles: Handles) -> Values | None:
        """As `Handle.view`, if the box is some of a part's values."""
        return None

    def extent(self, box: Box, handles: Handles) -> Extent | None:
        """As `Handle.extent`, if the box is only a part's values seen with other strides."""
        return None

    def kernels(self) -> list[str]:
        return []


def streams(sources: Sequence[Stored | None], number: int) -> bool:
    """As `VirtualSource.streams`, for any source."""
    if isinstance(source := sources[number], VirtualSource):
        return source.streams(sources)
    return source is not None and is_strided_file(source)


def is_strided_file(source: Stored) -> bool:
    return isinstance(source, Strided) and bool(source.files)


def stored_boxes(sources: Sequence[Stored], number: int, box: Box) -> Boxes:
    """The boxes of the sources that are not virtual, which a box of one source needs."""
    pending, seen = [(number, box)], set()
    while pending:
        number, box = each = pending.pop()
        if all(box) and each not in seen:
            seen.add(each)
            if isinstance(source := sources[number], VirtualSource):
                pending += source.needs(box, sources)
            else:
                yield each


def boxes_read(sources: Sequence[Stored], number: int, box: Box) -> Boxes:
    """The boxes of the sources that are not virtual, in the order in which a box of one source reads them."""
    if not all(box):
        return
    if isinstance(source := sources[number], VirtualSource):
        for each in source.reads(box, sources):
            yield from boxes_read(sources, *each)
    else:
        yield number, box


class Handles:
    """A task's sources, opened when first read. Those that are None were `given` to it in pieces."""

    def __init__(
        self, sources: Sequence[Stored | None], given: Mapping[int, Handle], recorder: Recorder | None = None
    ) -> None:
        self._sources, self._given, self.recorder = sources, given, recorder
        self._opened: dict[int, Handle] = {}
        self.keeps_all_open = len(sources) <= MAX_OPEN

    @cached_property
    def buffer(self) -> Values:
        """For reads that take gaps with them. It is part of what a raw file's handle declares."""
        return np.empty(BUFFER_BYTES, np.uint8)

    def source(self, number: int) -> Stored | None:
        return self._sources[number]

    def opener(self, number: int) -> Callable[[], Handle]:
        return partial(self.get, number)

    def get(self, number: int) -> Handle:
        source = self._sources[number]
        if source is None:
            return self._given.get(number) or Handle()  # no block of this task touches it
        if isinstance(source, VirtualSource):
            return _VirtualHandle(source, self)
        if number not in self._opened:
            if len(self._opened) == MAX_OPEN:
                self._opened.popitem()[1].close()
            recorder = self.recorder if is_strided_file(source) else None
            self._opened[number] = RawHandle(source, recorder, self.buffer) if recorder else source.open()
        return self._opened[number]

    def fill(self, number: int, box: Box, out: Values) -> None:
        handle = self.get(number)
        if (view := handle.view(box)) is None:
            handle.read(box, out)
        else:
            assign(out, view)

    def close(self) -> None:
        with ExitStack() as closing:
            for handle in self._opened.values():
                closing.callback(handle.close)


class _VirtualHandle(Handle):
    def __init__(self, source: VirtualSource, handles: Handles) -> None:
        self._source, self._handles, self.on_device = source, handles, source.on_device

    def view(self, box: Box) -> Values | None:
        return self._source.view(box, self._handles)

    def read(self, box: Box, out: Values) -> None:
        self._source.fill(box, out, self._handles)

    def extent(self, box: Box) -> Extent | None:
        return self._source.extent(box, self._handles)
