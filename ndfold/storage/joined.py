"""Several stored arrays as one, end to end along an axis or stacked along a new one."""

from __future__ import annotations

import hashlib
import itertools
import math
import pickle
import zlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from operator import methodcaller
from typing import Any, TypeVar

import numpy as np

from ndfold.errors import Message, Parameter
from ndfold.ir.dtypes import F32, FLOAT8, DType, fits_float64, is_rounded_in
from ndfold.ir.indexing import Box, Shape, checked_axis, checked_shape, slowest_first
from ndfold.storage.pieces import overlaps, tile_shape
from ndfold.storage.protocol import Checksummed, Handle, Stored, Values
from ndfold.storage.remote.ahead import Part
from ndfold.storage.remote.waiting import at_once

_OPEN_PARTS = 2  # that one task keeps open
_BUNDLE = 64  # parts that are pickled together
_VISIT = 2**15  # elements that take about as long to read as a part takes to open
_MAX_DEPTH = 2**10  # leaves a block as long along the joined axis as it is deep

T = TypeVar("T")


class _Parts:
    """The joined arrays. Every task is sent them all, so they travel packed and are unpacked when read."""

    def __init__(self, parts: Sequence[Stored]) -> None:
        self._count = len(parts)
        self._bundles = {n: parts[n : n + _BUNDLE] for n in range(0, len(parts), _BUNDLE)}
        self._packed: dict[int, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        for first in self._bundles.keys() - self._packed.keys():
            self._packed[first] = zlib.compress(pickle.dumps(self._bundles[first]))
        return {"_count": self._count, "_bundles": {}, "_packed": dict(self._packed)}

    def __getitem__(self, number: int) -> Stored:
        first = number - number % _BUNDLE
        if first not in self._bundles:
            self._bundles.setdefault(first, pickle.loads(zlib.decompress(self._packed[first])))
        return self._bundles[first][number - first]

    def changed(self, number: int, change: Callable[[Stored], T]) -> T:
        """Add to a part's record, which its packed bundle would lack."""
        try:
            return change(self[number])
        finally:
            self._packed.pop(number - number % _BUNDLE, None)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Stored]:
        return map(self.__getitem__, range(self._count))


class JoinLayout:
    """How parts meet: end to end along one of their axes, or stacked along a new one."""

    def __init__(self, parts: Sequence[Stored], axis: int, stack: bool) -> None:
        first = parts[0]
        if not first.shape and not stack:
            problem = f"{first.label} holds a scalar, which has no axis to join along."
            raise ValueError(Message(problem, " Pass ", Parameter("stack", True), "."))
        self.axis, self.stack = checked_axis(axis, len(first.shape) + stack), stack
        for part in parts:
            if len(part.shape) != len(first.shape) or self.with_joined(part.shape, 0) != self.with_joined(
                first.shape, 0
            ):
                how = "stacked" if stack else f"joined along axis {self.axis}"
                raise ValueError(
                    f"{part.label} has shape {part.shape} and {first.label} has {first.shape}, "
                    f"so they cannot be {how}."
                )
        lengths = (1 if stack else part.shape[self.axis] for part in parts)
        edges = list(itertools.accumulate(lengths, initial=0))
        self.label = f"{first.label} and {len(parts) - 1:,} more"
        self.shape = checked_shape(self.with_joined(first.shape, edges[-1]), self.label, itemsize=0)
        self.edges = array("q", edges)

    def with_joined(self, values: Sequence[T], joined: T) -> tuple[T, ...]:
        """A value for each axis of the whole, from those of a part's axes and that of the joined axis."""
        return (*values[: self.axis], joined, *values[self.axis + (not self.stack) :])


class Joined(Stored):
    def __init__(self, parts: Sequence[Stored], axis: int, stack: bool) -> None:
        self.layout = layout = JoinLayout(parts, axis, stack)
        self.label, self.shape = layout.label, checked_shape(layout.shape, layout.label)
        self.parts, self.dtype = _Parts(tuple(parts)), common_dtype([part.dtype for part in parts])
        self.has_checksums = any(part.has_checksums for part in parts)
        self.is_recorded = all(part.is_recorded for part in parts)
        self.is_remote = any(part.is_remote for part in parts)

        model = max(parts, key=lambda part: part.nbytes)
        self.max_gap, self.cached_chunks = model.max_gap, model.cached_chunks
        self.caches_whole_chunks = model.caches_whole_chunks
        if stack:
            self.strides = layout.with_joined(
                model.strides, sum(model.strides) * max(model.shape, default=1) + 1
            )
            self.storage_chunks = (
                layout.with_joined(model.storage_chunks, 1) if model.storage_chunks else None
            )
        else:
            self.strides = model.strides
            self.storage_chunks = model.storage_chunks or (
                self._block_shape(len(parts)) if len(parts) > _OPEN_PARTS else None
            )

    @property
    def token(self) -> Any:
        return tuple(part.token for part in self.parts), self.layout.axis, self.layout.stack

    def _block_shape(self, count: int) -> Shape | None:
        """The least block worth reading. In a join along an inner axis, rows take little from each part."""
        order = slowest_first(self.strides)
        outer = order[: order.index(self.layout.axis)]
        lengths = tuple(n if axis in outer else 1 for axis, n in enumerate(self.shape))
        run = math.prod(n for axis, n in enumerate(self.shape) if axis not in outer) // count
        storage_chunks = tile_shape(lengths, None, order, min(_VISIT // max(run, 1), _MAX_DEPTH))
        return storage_chunks if math.prod(storage_chunks) > 1 else None

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(file for part in self.parts for file in part.files)

    def checksums(self, box: Box) -> list[Checksummed]:
        return [
            each for number, within, _ in self.overlaps(box) for each in self.parts[number].checksums(within)
        ]

    def note(self, boxes: Collection[Box]) -> bool:
        wanted = self._by_part(boxes)
        return any(at_once(lambda n: self.parts.changed(n, methodcaller("note", wanted[n])), wanted))

    def note_ahead(self, boxes: Collection[Box], chunks: int) -> int:
        last = max(wanted := self._by_part(boxes), default=0)
        for number in itertools.chain(range(last, len(self.parts)), range(last)):
            if chunks:
                chunks = self.parts.changed(
                    number, methodcaller("note_ahead", wanted.get(number, ()), chunks)
                )
        return chunks

    def confirm(self, boxes: Collection[Box]) -> int:
        used = self._by_part(boxes)
        return sum(at_once(lambda number: self.parts[number].confirm(used[number]), used))

    def _by_part(self, boxes: Iterable[Box]) -> dict[int, list[Box]]:
        found = defaultdict[int, list[Box]](list)
        for number, within, _ in itertools.chain.from_iterable(map(self.overlaps, boxes)):
            found[number].append(within)
        return found

    def fetches(self, box: Box) -> Iterable[Part]:
        return (
            each for number, within, _ in self.overlaps(box) for each in self.parts[number].fetches(within)
        )

    def overlaps(self, box: Box) -> Iterator[tuple[int, Box, Any]]:
        """For each part that a box touches: its number, the shared box within it, and that within `box`."""
        axis = self.layout.axis
        cuts: Any = tuple(self.layout.edges if k == axis else (0, n) for k, n in enumerate(self.shape))
        for index, within, place in overlaps(cuts, box):
            yield index[axis], within[:axis] + within[axis + 1 :] if self.layout.stack else within, place

    def handle_bytes(self, box_bytes: int) -> int:
        converted = box_bytes if any(part.dtype != self.dtype for part in self.parts) else 0
        return _OPEN_PARTS * max(part.handle_bytes(box_bytes) for part in self.parts) + converted

    def open(self) -> Handle:
        return _OpenJoined(self)


def common_dtype(given: Sequence[DType]) -> DType:
    dtypes = dict.fromkeys(given)
    if len(dtypes) > 1:  # NumPy would put int8 in an 8-bit float, which rounds it
        dtypes = dict.fromkeys(F32 if dtype in FLOAT8 else dtype for dtype in dtypes)
    return reduce(np.promote_types, dtypes)


def would_round(label: str, dtype: DType) -> str:
    return (
        f"{label} is joined with other files as {dtype}, which would round its integers. "
        "Take the files one by one."
    )


def check_unrounded(values: Values, dtype: DType, label: str) -> None:
    """Refuse a part's integers if the dtype of the whole cannot hold them."""
    if is_rounded_in(values.dtype, dtype):
        with np.nditer(values, ["external_loop", "buffered", "zerosize_ok"]) as pieces:  # in little memory
            if not all(fits_float64(piece).all() for piece in pieces):
                raise ValueError(would_round(label, dtype))


class _OpenJoined(Handle):
    def __init__(self, joined: Joined) -> None:
        self._joined = joined
        self._opened: dict[int, Handle] = {}

    def read(self, box: Box, out: Values) -> None:
        layout = self._joined.layout
        for number, within, place in self._joined.overlaps(box):
            part = self._joined.parts[number]
            values = out[place].squeeze(layout.axis) if layout.stack else out[place]
            if part.dtype == values.dtype:
                self._handle(number).read(within, values)
            else:
                self._handle(number).read(within, unconverted := np.empty(values.shape, part.dtype))
                check_unrounded(unconverted, values.dtype, part.label)
                values[...] = unconverted

    def _handle(self, number: int) -> Handle:
        if number not in self._opened:
            if len(self._opened) == _OPEN_PARTS:
                self._opened.pop(next(iter(self._opened))).close()
            self._opened[number] = self._joined.parts[number].open()
        return self._opened[number]

    def close(self) -> None:
        with ExitStack() as closing:
            for handle in self._opened.values():
                closing.callback(handle.close)


class PartValues(Stored, Handle):
    """A vector along the joined axis, which has one number for each part."""

    def __init__(self, joined: Joined, numbers: Values) -> None:
        self._edges, self._numbers = joined.layout.edges, numbers
        self.label = joined.label
        self.token = hashlib.sha256(self._edges.tobytes() + numbers.tobytes()).hexdigest()
        self.shape, self.dtype, self.strides = (self._edges[-1],), numbers.dtype, (numbers.itemsize,)

    def open(self) -> Handle:
        return self

    def read(self, box: Box, out: Values) -> None:
        cuts: Any = (self._edges,)
        for (number,), _, place in overlaps(cuts, box):
            out[place] = self._numbers[number]
