"""Arrays held by a scheduler as a grid of pieces."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, NamedTuple

from ndfold.devices import assign, on_device
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, as_slice, locate
from ndfold.storage.protocol import Handle, Stored, Values

Cuts = tuple[tuple[int, ...], ...]  # for each axis, where its pieces start, and then its length


def regular_cuts(shape: Shape, piece: Shape) -> Cuts:
    """Pieces of one shape, except at the far ends."""
    return tuple((*range(0, max(n, 1), length), n) for n, length in zip(shape, piece, strict=True))


def largest_cell(cuts: Cuts) -> Shape:
    return tuple(max((b - a for a, b in itertools.pairwise(edges)), default=0) for edges in cuts)


def run_length(block: Shape, shape: Shape, order: Sequence[int]) -> int:
    """How many of a block's elements lie together in an array whose axes run in `order`."""
    run = 1
    for axis in reversed(order):
        run *= min(block[axis], shape[axis])
        if block[axis] < shape[axis]:
            break
    return run


def tile_shape(shape: Shape, storage_chunks: Shape | None, order: Sequence[int], elements: int) -> Shape:
    """About so many elements, in whole chunks that lie together when axes run in `order`."""
    tile = [
        max(min(length, n), 1) for length, n in zip(storage_chunks or (1,) * len(shape), shape, strict=True)
    ]
    for axis in reversed(order):
        tile[axis] = max(min(tile[axis] * max(elements // math.prod(tile), 1), shape[axis]), 1)
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def slabs(stored: Stored, elements: int = 2**20) -> Iterator[Box]:
    """Boxes of whole chunks that cover an array, to read it in one thread with little memory."""
    tile = tile_shape(stored.shape, stored.storage_chunks, range(len(stored.shape)), elements)
    return (box for _, box in cells(regular_cuts(stored.shape, tile)))


def cuts_within(region: Box, tile: Shape) -> Cuts:
    """Where tiles of the target cut a region of it, in the region's own positions."""
    cuts = []
    for span, length in zip(region, tile, strict=True):
        edges = [0]
        while edges[-1] < len(span):
            boundary = (span[edges[-1]] // length + 1) * length
            edges.append(min(-((span.start - boundary) // span.step), len(span)))
        cuts.append(tuple(edges))
    return tuple(cuts)


def cells(cuts: Cuts, within: Box | None = None) -> Iterator[tuple[tuple[int, ...], Box]]:
    """The index and the box of each piece in C order, or of those that `within` touches."""
    indices, spans = [], []
    for axis, edges in enumerate(cuts):
        chosen: Sequence[int] = range(len(edges) - 1)
        if within is not None:
            wanted = within[axis]
            spanned = (
                range(bisect_right(edges, wanted[0]) - 1, bisect_right(edges, wanted[-1])) if wanted else ()
            )
            chosen = spanned
            if wanted.step > 1 or any(edges[i] == edges[i + 1] for i in spanned):
                chosen = [i for i in spanned if locate(wanted, range(edges[i], edges[i + 1]))]
        indices.append(chosen)
        spans.append([range(edges[i], edges[i + 1]) for i in chosen])
    return zip(itertools.product(*indices), itertools.product(*spans), strict=True)


class Overlap(NamedTuple):
    """What a box and a piece have in common."""

    within_piece: Box
    within_box: Any  # as a subscript


def _subscript(box: Iterable[range]) -> tuple[slice | EllipsisType, ...]:
    return *map(as_slice, box), ...


def overlap(box: Box, piece: Box) -> Overlap | None:
    shared = tuple(map(locate, box, piece))
    if not all(shared):
        return None
    return Overlap(tuple(map(locate, piece, box)), _subscript(shared))


def overlaps(cuts: Cuts, box: Box) -> Iterator[tuple[tuple[int, ...], Box, Any]]:
    """For each piece that `box` touches: its index, the shared part within it, and that within `box`."""
    return ((index, *shared) for index, piece in cells(cuts, box) if (shared := overlap(box, piece)))


@dataclass(eq=False)
class Persisted(Stored):
    """Piece ``(i, j, ...)`` is the value of the key ``(token, i, j, ...)`` in `graph`."""

    token: str
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    cuts: Cuts
    graph: Mapping[Any, Any]
    on_device: bool = False
    label: str = "persisted array"
    in_memory = True


@dataclass(eq=False)
class DaskSource(Persisted):
    """Pieces that dask.array's tasks are yet to compute."""

    storage_chunks: Shape | None = None
    steps: tuple[str, ...] = ()  # what dask.array does in `graph`, for `explain`
    working_bytes: int = 0  # what one of those tasks is known to need
    # Each stage computes them again, so that none waits for a later one. Otherwise they are computed once.
    reread: bool = True
    kept: frozenset[Shape] = frozenset()  # the pieces that have been computed once and for all
    # Given the indices of some pieces, what our own tasks in `graph` read for them. None if there are none.
    upstream: Callable[[Iterable[Shape]], int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"upstream": None}

    def bytes_read(self, boxes: Iterable[Box]) -> int:
        pieces = {index: place for box in boxes for index, place in cells(self.cuts, box)}
        if self.upstream is not None:
            return self.upstream(pieces)
        return sum(math.prod(map(len, place)) for place in pieces.values()) * self.dtype.itemsize

    def handle_bytes(self, box_bytes: int) -> int:
        return self.working_bytes

    def may_read(self, path: str) -> bool:
        return True


class Pieces(Handle):
    """The pieces that one task was given."""

    def __init__(self, pieces: Sequence[tuple[Box, Values]]) -> None:
        self._pieces, self.on_device = pieces, on_device(pieces[0][1])

    def view(self, box: Box) -> Values | None:
        for place, values in self._pieces:
            if all(r[0] in p and r[-1] in p and r[:2][-1] in p for r, p in zip(box, place, strict=True)):
                return values[_subscript(map(locate, place, box))]
        return None

    def read(self, box: Box, out: Values) -> None:
        for place, values in self._pieces:
            if (shared := overlap(box, place)) is not None:
                assign(out[shared.within_box], values[_subscript(shared.within_piece)])
