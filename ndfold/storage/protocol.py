"""What the engine asks of stored data.

Sources and targets are small descriptions that pickle, and each task opens them for itself.
A box is one ascending range per axis.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, dense_strides
from ndfold.storage.recording import Usage
from ndfold.storage.remote.ahead import Part

ANY_FILE = ""  # in place of a path that cannot be known

Values = NDArray[Any]


def byte_strides(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Of a gapless array whose axes run slowest to fastest in `order`."""
    return tuple(dtype.itemsize * stride for stride in dense_strides(shape, order))


class Closing:
    def close(self) -> None:
        """Release what is held. Raises `SourceChangedError` if what was read is not what was opened."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Handle(Closing):
    """An open source or target, used by one thread."""

    on_device = False

    def view(self, box: Box) -> Values | None:
        """The box itself, if it is in memory. Then `read` and `write` are not called."""
        return None

    def read(self, box: Box, out: Values) -> None:
        """Fill `out`, which may have any strides."""
        raise NotImplementedError

    def extent(self, box: Box) -> tuple[int, int, Shape] | None:
        """If the box is in a local file, in native byte order: a descriptor, its offset and its strides."""
        return None

    def write(self, box: Box, values: Values) -> None:
        """Write a box. Writing it twice is harmless."""
        raise NotImplementedError


class Description(NamedTuple):
    """What a file says about one of its arrays, beside the shape and the dtype."""

    name: str | None = None  # None in a format that holds one array, and gives it no name
    dimensions: tuple[str | None, ...] | None = None  # the names of its axes
    attrs: Mapping[str, Any] = {}
    # Whether the attributes say how to decode the values. NetCDF adds default fill values to CF's rules.
    convention: Literal["cf", "netcdf"] | None = None
    unlimited: tuple[str, ...] = ()  # those of its dimensions along which the file can grow
    inherited: Mapping[str, Any] = {}  # the attributes of the coordinate whose bounds it holds, if any

    @property
    def is_coordinate(self) -> bool:
        """Whether the array labels the positions along a dimension, which then shares its name."""
        return self.name is not None and self.dimensions == (self.name.rpartition("/")[2],)


class Checksummed:
    """Bytes with one checksum for them all, which no reader of a part can check."""

    is_checked_by_readers = True  # it is short, or can only be read from its start

    def verify(self, interrupt: Callable[[], None] = lambda: None) -> None:
        """Read them all, and raise if they are damaged. `interrupt` is called often, and may raise."""
        raise NotImplementedError


class Stored:
    """An array that can be read or written."""

    label: str  # for messages
    shape: Shape
    dtype: DType  # in native byte order
    strides: tuple[int, ...]  # in bytes; they tell the planner what lies close together
    token: Any  # equal only for the same data
    storage_chunks: Shape | None = None  # the shape of the chunks in which it is decoded or encoded, if any
    on_device = False  # its values are in a GPU's memory
    is_whole_on_device = False  # they are one array there, whose strides no task can see changed
    in_memory = False  # tasks get its values without reading them
    max_gap = 0  # if it is read by position: the longest gap, in bytes, that is read rather than skipped
    cached_chunks = 0  # how many decoded chunks an open handle keeps
    caches_whole_chunks = True  # it keeps even one of which a read takes all
    sparse = False
    has_checksums = False  # `checksums` may give some
    is_remote = False  # `fetches` may give some
    is_recorded = True  # opening it learned enough to tell any change. Otherwise `record` learns the rest
    write_elements: int = 0  # it is slow to write in boxes smaller than this
    description = Description()

    def described(self, description: Description) -> Self:
        """Attach a description to an array that has just been made."""
        vars(self)["description"] = description
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Tasks do not need the description, and its attributes may be large."""
        return {key: value for key, value in vars(self).items() if key not in ("description", "_usage")}

    @property
    def files(self) -> tuple[str, ...]:
        """The local files or folders that hold its values."""
        return ()

    @property
    def is_raw(self) -> bool:
        """Whether it is local and needs no decoding, so that any element can be read by itself."""
        return bool(self.max_gap and self.files)

    def may_read(self, path: str) -> bool:
        """Whether reading it may read this local file, or something in this folder."""
        if (files := self.files) and ANY_FILE in (path, *files):
            return True
        inside = f"{path}/".lower()  # the disk may ignore case
        try:
            return any(file.lower().startswith(inside) or os.path.samefile(file, path) for file in files)
        except FileNotFoundError:  # one was renamed or unlinked, so it cannot be ruled out
            return True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def reshaped(self, shape: Shape) -> Stored | None:
        """The same elements in C order, if other strides are all that it takes."""
        return None

    def checksums(self, box: Box) -> list[Checksummed]:
        """What to verify along with reading a box. Reading a small part of something verifies nothing."""
        return []

    def fetches(self, box: Box) -> Iterable[Part]:
        """What reading a box takes from servers, so that a task can ask for it early."""
        return ()

    def record(self, boxes: Iterable[Box]) -> None:
        """Note the versions of these boxes, before any task reads them. Later reads must find the same."""
        if not self.is_recorded:
            vars(self).setdefault("_usage", Usage()).add(self, set(boxes))

    def note(self, boxes: Collection[Box]) -> bool:
        """Record the chunks of these boxes, and say whether any of them had no record."""
        return False

    def note_ahead(self, boxes: Collection[Box], chunks: int) -> int:
        """Record so many more chunks, beginning after these boxes. It gives how many were not needed."""
        return chunks

    def confirm(self, boxes: Collection[Box]) -> int:
        """Raise unless the chunks of these boxes are still as recorded. It gives how many it looked at."""
        return 0

    def settle(self) -> None:
        """Wait for what any stream of a device is still doing to it. Tasks have streams of their own."""

    def handle_bytes(self, box_bytes: int) -> int:
        """What an open handle may allocate while it moves a box of that size."""
        return 0

    def open(self) -> Handle:
        raise NotImplementedError

    def load(self, box: Box | None = None, order: Sequence[int] | None = None) -> Values:
        """The values of a box, or of all the array, read in this thread. Their axes lie in `order`."""
        box = tuple(map(range, self.shape)) if box is None else box
        order = range(len(box)) if order is None else order
        values = np.empty([len(box[axis]) for axis in order], self.dtype).transpose(np.argsort(order))
        if values.size:
            self.record([box])
            with self.open() as handle:
                if (view := handle.view(box)) is None:
                    handle.read(box, values)
                else:
                    values[...] = view
        return values


def blank(label: str, dtype: DType, description: Description) -> Stored:
    """An array with no values, for questions that a dtype and a description answer."""
    made = Stored()
    made.label, made.shape, made.dtype = label, (0,), dtype.newbyteorder("=")
    return made.described(description)


class Origin(NamedTuple):
    """Where values that are being saved come from, which decides the attributes that they get."""

    given: Description | None = None  # they are to have exactly this description
    copied: Description | None = None  # they are those of this array, as it was opened
    sources: Sequence[Description] = ()  # they are computed from these arrays


class ArraySpec(NamedTuple):
    """An array that is about to be saved."""

    shape: Shape
    dtype: DType
    fortran: bool  # its values come in Fortran order, which a format may keep
    chunks: Shape  # for a format that has them
    chunks_chosen: bool = False  # by the user. Otherwise those of an array that it replaces come first.
    origin: Origin = Origin()
    text: Stored | None = None  # its values, if no task computes them. The format then writes them itself.
    shards: Shape | None = None  # the shape of each file of Zarr, in whole chunks
