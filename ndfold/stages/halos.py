"""One read of a source for all the views of it that lie close together in a block.

Shifted views, as in a stencil, share a tile with a halo: the least box that holds them all. The next
block keeps what it has in common with that box, so even a deep halo is read once. Views whose box
would be mostly waste, such as scattered columns, are gathered from one stripe of it after another.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.interpreter import Reader
from ndfold.backends.memory_space import MemorySpace
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import AxisMap, Box, IndexMap, Shape, as_slice, footprint, locate, slowest_first, take
from ndfold.runtime.tiles import TileAccess
from ndfold.stages.sources import Boxes, Handles, VirtualSource
from ndfold.storage.pieces import cells, tile_shape
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides
from ndfold.storage.read_costs import ReadCounter

STRIPE = 2**19  # elements; a stripe should stay in the processor's cache while the views take their parts
_LEAST_SAVING = 0.1  # of a read's own cost, for it to join a group


class Read(NamedTuple):
    """A tile that a program reads for each block."""

    source: int
    index_map: IndexMap


class ReadGroup(NamedTuple):
    """Some `reads` of one source, by number. If they are gathered, `stripe` is the shape that is read."""

    source: int
    reads: tuple[int, ...]
    dtype: DType
    order: tuple[int, ...]  # the source's axes, slowest first
    stripe: Shape | None
    largest_read: int  # in elements
    nbytes: int  # of its buffers


def hull(boxes: Iterable[Box]) -> Box:
    """The least box that holds all of some boxes, which must not be empty."""
    spans = []
    for along in zip(*boxes, strict=True):
        start = min(r.start for r in along)
        step = math.gcd(*(r.start - start for r in along), *(r.step for r in along if len(r) > 1))
        spans.append(range(start, max(r[-1] for r in along) + 1, step or 1))
    return tuple(spans)


def group_reads(
    reads: Sequence[Read], sources: Sequence[Stored], block: Shape, grid: Shape
) -> tuple[ReadGroup, ...]:
    """The groups in which it costs less to read together than apart."""
    alike: dict[tuple[Any, ...], dict[int, Box]] = defaultdict(dict)
    for number, (source, index_map) in enumerate(reads):
        moving = [seen.axis is not None and grid[seen.axis] > 1 for seen in index_map]
        if sources[source].in_memory or any(not s.source or s.window.step != 1 for s in index_map):
            continue
        # Views that move in the same way from block to block keep their distances.
        motion = [
            (s.axis, s.source.step) if moves else None for s, moves in zip(index_map, moving, strict=True)
        ]
        alike[source, *motion][number] = tuple(map(partial(_first_span, block), index_map, moving))
    groups: list[ReadGroup] = []
    for (source, *_), boxes in alike.items():
        groups += _neighbours(source, sources[source], boxes) if len(boxes) > 1 else ()
    return tuple(groups)


def _first_span(block: Shape, seen: AxisMap, moves: bool) -> range:
    """What the first block would see along one axis, if no window cut it short."""
    span = seen.source
    if moves and seen.axis is not None:
        span = take(span, range(-seen.window.start, block[seen.axis] - seen.window.start))
    return span if span.step > 0 else span[::-1]


def _neighbours(number: int, source: Stored, boxes: dict[int, Box]) -> Iterator[ReadGroup]:
    def cost(box: Box) -> int:
        if isinstance(source, VirtualSource):  # it makes the gaps too
            return math.prod(span[-1] - span[0] + 1 for span in box)
        return ReadCounter(source).add(box).cost

    order = slowest_first(source.strides)
    groups: list[tuple[Box, list[int]]] = []
    for read, box in sorted(boxes.items(), key=lambda item: [item[1][axis].start for axis in order]):
        if groups and cost(both := hull([groups[-1][0], box])) - cost(groups[-1][0]) < cost(box) * (
            1 - _LEAST_SAVING
        ):
            groups[-1] = both, [*groups[-1][1], read]
        else:
            groups.append((box, [read]))
    for whole, members in groups:
        if len(members) == 1:
            continue
        largest, tiles = math.prod(map(len, whole)), sum(math.prod(map(len, boxes[n])) for n in members)
        stripe, elements = None, 2 * largest  # this block's tile and the last one's
        if largest > 2 * tiles:
            stripe = tile_shape(source.shape, source.storage_chunks, order, STRIPE)
            largest, elements = math.prod(stripe), math.prod(stripe) + tiles
        nbytes = elements * source.dtype.itemsize
        yield ReadGroup(number, tuple(members), source.dtype, tuple(order), stripe, largest, nbytes)


class _GroupReader(Handle):
    """Stands for the source to each member of a group. `load` comes first for each block."""

    def __init__(self, group: ReadGroup, reads: Sequence[Read]) -> None:
        self._group, self._maps = group, [reads[n].index_map for n in group.reads]
        self._block: Box | None = None
        self._memory: dict[Hashable, Values] = {}

    def boxes(self, block: Box) -> list[Box]:
        """Move on to `block`, and give the boxes of the source that must be read for it."""
        raise NotImplementedError

    def load(self, block: Box, source: Handle) -> None:
        raise NotImplementedError

    def reader(self, source: Callable[[], Handle], read: Reader) -> Reader:
        def shared(block: Box, spare: Values) -> Values:
            if block != self._block:
                self._block = block
                self.load(block, source())
            return read(block, spare)

        return shared

    def _wanted(self, block: Box) -> list[Box]:
        boxes = (footprint(index_map, block, windowed=True) for index_map in self._maps)
        return [box for box in dict.fromkeys(boxes) if all(box)]

    def _buffer(self, name: Hashable, box: Box) -> Values:
        """Memory for a box, in the source's order. Each name has its own, which is used again."""
        shape, dtype = tuple(map(len, box)), self._group.dtype
        if name not in self._memory or len(self._memory[name]) < math.prod(shape):
            self._memory.pop(name, None)
            self._memory[name] = np.empty(math.prod(shape), dtype)
        return np.ndarray(
            shape, dtype, self._memory[name], strides=byte_strides(shape, dtype, self._group.order)
        )


class _Halo(_GroupReader):
    _box: Box = ()
    _tile: Values
    _turn = 0

    def boxes(self, block: Box) -> list[Box]:
        if not (wanted := self._wanted(block)):
            return []
        old, self._box = self._box, hull(wanted)
        new = self._box
        moved = [axis for axis, span in enumerate(old) if span != new[axis]]
        if not old or len(moved) > 1:
            return [new]
        if not moved:
            return []
        [axis] = moved
        shared = locate(new[axis], old[axis])
        rest = new[axis][len(shared) :] if shared == range(len(shared)) else new[axis]
        return [(*new[:axis], rest, *new[axis + 1 :])] if rest else []

    def load(self, block: Box, source: Handle) -> None:
        old, fresh = self._box, self.boxes(block)
        if self._box == old:
            return
        if (tile := source.view(self._box)) is None:
            self._turn ^= 1
            tile = self._buffer(self._turn, self._box)
            if fresh != [self._box]:
                kept = tuple(map(locate, self._box, old))
                tile[tuple(map(as_slice, kept))] = self._tile[_place(tuple(map(take, self._box, kept)), old)]
            for box in fresh:
                source.read(box, tile[_place(box, self._box)])
        self._tile = tile

    def view(self, box: Box) -> Values:
        values: Values = self._tile[_place(box, self._box)]
        return values


class _Gather(_GroupReader):
    _tiles: dict[Box, Values]

    def boxes(self, block: Box) -> list[Box]:
        if not (wanted := self._wanted(block)):
            return []
        whole, stripe = hull(wanted), self._group.stripe or ()
        cuts: Any = [range(0, span[-1] + n + 1, n) for span, n in zip(whole, stripe, strict=True)]
        stripes = (tuple(map(take, whole, map(locate, whole, cell))) for _, cell in cells(cuts, whole))
        return [each for each in stripes if any(all(map(locate, box, each)) for box in wanted)]

    def load(self, block: Box, source: Handle) -> None:
        self._tiles = {box: self._buffer(n, box) for n, box in enumerate(self._wanted(block))}
        for stripe in self.boxes(block):
            if (values := source.view(stripe)) is None:
                source.read(stripe, values := self._buffer("stripe", stripe))
            for box, tile in self._tiles.items():
                if all(shared := tuple(map(locate, box, stripe))):
                    tile[tuple(map(as_slice, shared))] = values[_place(tuple(map(take, box, shared)), stripe)]

    def view(self, box: Box) -> Values:
        return self._tiles[box]


def _place(part: Box, whole: Box) -> Any:
    """The subscript for a part of a box."""
    return (*map(as_slice, map(locate, whole, part)), ...)


def _group_readers(reads: Sequence[Read], groups: Sequence[ReadGroup]) -> list[_GroupReader]:
    return [(_Halo if group.stripe is None else _Gather)(group, reads) for group in groups]


def tile_readers(
    reads: Sequence[Read], groups: Sequence[ReadGroup], shape: Shape, handles: Handles, space: MemorySpace
) -> tuple[list[TileAccess], list[Reader]]:
    """For each read of a program, its access to the source and the function that gives its tiles."""
    accesses = [TileAccess(handles.opener(source), index_map, shape, space) for source, index_map in reads]
    readers: list[Reader] = [access.read for access in accesses]
    for group, shared in zip(groups, _group_readers(reads, groups), strict=True):
        for n in group.reads:
            access = TileAccess(partial(_same, shared), reads[n].index_map, shape, space)
            readers[n] = shared.reader(handles.opener(group.source), access.read)
    return accesses, readers


def _same(handle: Handle) -> Handle:
    return handle


class BlockReads:
    """Says what `tile_readers` would read for one block after another, and reads nothing."""

    def __init__(self, reads: Sequence[Read], groups: Sequence[ReadGroup]) -> None:
        grouped = {n for group in groups for n in group.reads}
        self._alone = [read for n, read in enumerate(reads) if n not in grouped]
        self._groups = list(zip(groups, _group_readers(reads, groups), strict=True))

    def boxes(self, block: Box) -> Boxes:
        for source, index_map in self._alone:
            yield source, footprint(index_map, block, windowed=True)
        for group, shared in self._groups:
            yield from ((group.source, box) for box in shared.boxes(block))
