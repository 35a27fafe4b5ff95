"""The chunks that Dask and users' functions see of an expression. They are not the planner's blocks.

They follow the source's, as they would in dask.array. An axis that has none gets lengths that suit memory.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from ndfold.interop.dask_import import DASK_LABEL
from ndfold.ir.indexing import AxisMap, Shape, identity, slowest_first
from ndfold.ir.node import Expr, node
from ndfold.ir.ops import LibraryName, Op
from ndfold.ir.rewriting import nodes
from ndfold.plan.layout import Layouts
from ndfold.settings import Settings
from ndfold.storage.pieces import tile_shape

CHUNK_BYTES = 2**25
LIMIT_SHARE = 16  # a chunk that we choose takes at most this part of memory_limit
MOST_CHUNKS = 2**19  # roughly; a sparse array can be so vast that a list of its chunks would not fit


class AxisChunks(NamedTuple):
    """How one axis is chunked. Where operands differ, the least in tuple order wins."""

    stored: bool  # taken from storage, so it loses to chunks that the user asked for
    longest: int
    lengths: Shape

    @classmethod
    def of(cls, stored: bool, lengths: Shape) -> AxisChunks:
        return cls(stored, max(*lengths, 1), lengths)


ChunksByAxis = tuple[AxisChunks | None, ...]


class Rechunked(tuple[AxisMap, ...]):
    """An identity index map that records the chunks asked for. Its view costs the planner nothing."""

    chunks: tuple[Shape, ...]
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.chunks == getattr(other, "chunks", None)

    def __repr__(self) -> str:
        return f"Rechunked({self.chunks})"


def rechunked(x: Expr, chunks: tuple[Shape, ...]) -> Expr:
    index_map = Rechunked(identity(x.shape))
    index_map.chunks = chunks
    return node(Op.VIEW, (x,), x.dtype, index_map, x.shape)


def chunks_of(x: Expr) -> tuple[Shape, ...]:
    known: dict[Expr, ChunksByAxis] = {}
    for expr in nodes(x):
        found = _inherited(expr, [known[arg] for arg in expr.args])
        # An axis that has been reduced, or has grown, no longer has its operand's chunks.
        pairs = zip(found, expr.shape, strict=True)
        known[expr] = tuple(each if each and sum(each.lengths) == n else None for each, n in pairs)
    by_axis, layout = known[x], Layouts().of(x)
    nbytes = min(CHUNK_BYTES, (Settings.current().memory_limit or 2**63) // LIMIT_SHARE)
    elements = max(nbytes // x.dtype.itemsize, math.prod(x.shape) // MOST_CHUNKS)
    # An axis that is already chunked keeps its length, and the other axes grow to fill the chunk.
    most = tuple(min(given.longest, n) if given else n for given, n in zip(by_axis, x.shape, strict=True))
    storage_chunks = (
        layout.storage_chunks if math.prod(layout.storage_chunks) <= elements else (1,) * len(x.shape)
    )
    least = tuple(given.longest if given else n for given, n in zip(by_axis, storage_chunks, strict=True))
    tile = tile_shape(most, least, slowest_first(layout.strides), elements)
    return tuple(
        given.lengths if given else _even(n, length)
        for given, n, length in zip(by_axis, x.shape, tile, strict=True)
    )


def _inherited(expr: Expr, args: list[ChunksByAxis]) -> ChunksByAxis:
    found: list[AxisChunks | None] = [None] * len(expr.shape)
    if expr.op is Op.SOURCE:
        storage_chunks = expr.attr.storage_chunks or (expr.shape if expr.attr.label == DASK_LABEL else None)
        if storage_chunks and not expr.sparse:
            return _regular(True, expr.shape, storage_chunks)
    if expr.op is Op.GRID:
        return _regular(False, expr.shape, expr.attr)
    if isinstance(expr.attr, Rechunked):
        return tuple(AxisChunks.of(False, lengths) for lengths in expr.attr.chunks)
    if expr.op is Op.VIEW:
        for (axis, span, _), given, n in zip(expr.attr, args[0], expr.args[0].shape, strict=True):
            if given and axis is not None and 0 < len(span) == expr.shape[axis]:  # and so not broadcast
                found[axis] = given if span == range(n) else _sliced(given, span)
    elif expr.op is Op.REGROUP:
        start, old, new, _ = expr.attr
        return (*args[0][:start], *found[: len(new)], *args[0][start + len(old) :])
    elif expr.op is Op.WINDOWS:
        return (*args[0][: expr.attr.axis], None, None, *args[0][expr.attr.axis + 1 :])
    elif expr.op in (Op.COMPRESS, Op.INSERT):
        return (None, *args[0][1:])
    elif expr.op is Op.STITCH:
        return (*args[0][: expr.attr.axis], None, *args[0][expr.attr.axis + 2 :])
    elif expr.op is Op.LOOKUP:
        return (*args[1], *args[0][1:])
    elif expr.op is Op.MERGE:
        return (*args[0][:-2], None)
    elif expr.op is Op.WHOLE and _is_sort(expr.args[0]):  # a chunk of part of a slice would sort all of it
        found[expr.attr] = AxisChunks.of(True, (expr.shape[expr.attr],))
    elif expr.op is Op.UPDATE:
        return args[0]
    elif args:
        found = [min(filter(None, each), default=None) for each in zip(*args, strict=True)]
        if expr.op is Op.CONCAT:
            parts = zip(args, expr.args, strict=True)
            found[expr.attr] = _joined([(given[expr.attr], x.shape[expr.attr]) for given, x in parts])
    return tuple(found)


def _is_sort(x: Expr) -> bool:
    return x.op is Op.LIBRARY and x.attr.name in (LibraryName.SORT, LibraryName.SORT_PAIRS)


def _regular(stored: bool, shape: Shape, chunk: Shape) -> ChunksByAxis:
    return tuple(
        AxisChunks.of(stored, _even(n, length)) if n <= length * MOST_CHUNKS else None
        for n, length in zip(shape, chunk, strict=True)
    )


def _sliced(given: AxisChunks, span: range) -> AxisChunks:
    """A slice keeps the places where chunks end."""
    ascending = span if span.step > 0 else span[::-1]
    before = -((ascending.start - np.cumsum((0, *given.lengths))) // ascending.step)
    lengths = np.diff(before.clip(0, len(span)))
    return AxisChunks.of(given.stored, tuple(lengths[lengths > 0].tolist()[:: 1 if span.step > 0 else -1]))


def _joined(parts: list[tuple[AxisChunks | None, int]]) -> AxisChunks | None:
    """The chunks of each part in turn. A part that has none is cut as the others are."""
    if not (chunked := [given for given, _ in parts if given]):
        return None
    longest = max(given.longest for given in chunked)
    lengths = (given.lengths if given else _even(n, max(longest, n // MOST_CHUNKS)) for given, n in parts)
    return AxisChunks.of(all(given.stored for given in chunked), tuple(itertools.chain(*lengths)))


def _even(n: int, length: int) -> Shape:
    whole = (length,) * (n // length)
    return (*whole, n % length) if n % length or not n else whole
