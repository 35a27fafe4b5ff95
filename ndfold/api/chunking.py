"""The chunks that `to_dask` and `map_blocks` show to users' code. They are not the planner's blocks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ndfold.array import Array, attribute, method
from ndfold.interop.dask_import import DASK_LABEL, dask_array
from ndfold.ir.indexing import AxisMap, Shape, checked_axis, identity, slowest_first
from ndfold.ir.node import Expr, node
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.plan.layout import Layouts
from ndfold.settings import Settings
from ndfold.storage.pieces import tile_shape

CHUNK_BYTES = 2**25
LIMIT_SHARE = 16  # a chunk that we choose takes at most this part of memory_limit
MOST_CHUNKS = 2**19  # roughly; a sparse array can be so vast that a list of its chunks would not fit


class Cut(NamedTuple):
    """How one axis is chunked. Where operands differ, the least of their cuts holds."""

    stored: bool  # and not asked for
    length: int
    uneven: Shape = ()  # every chunk's length, if those were listed


Cuts = tuple[Cut | None, ...]


class Rechunked(tuple[AxisMap, ...]):
    """The picks of a view that changes nothing, and so costs the planner nothing, with a note of chunks."""

    chunks: tuple[Shape, ...]
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return super().__eq__(other) is True and self.chunks == getattr(other, "chunks", None)

    def __repr__(self) -> str:
        return f"Rechunked({self.chunks})"


def _cuts(expr: Expr, args: list[Cuts]) -> Cuts:
    found: list[Cut | None] = [None] * len(expr.shape)
    if expr.op is Op.SOURCE:
        storage_chunks = expr.attr.storage_chunks or (expr.shape if expr.attr.label == DASK_LABEL else None)
        return (
            tuple(Cut(True, n) for n in storage_chunks)
            if storage_chunks and not expr.sparse
            else tuple(found)
        )
    if expr.op is Op.GRID:
        return tuple(Cut(False, n) for n in expr.attr)
    if isinstance(expr.attr, Rechunked):
        return tuple(Cut(False, max(*lengths, 1), lengths) for lengths in expr.attr.chunks)
    if expr.op is Op.VIEW:
        for (axis, span, _), cut, n in zip(expr.attr, args[0], expr.args[0].shape, strict=True):
            if cut and axis is not None and len(span) == expr.shape[axis]:  # and so not broadcast
                found[axis] = cut if span == range(n) else Cut(cut.stored, -(-cut.length // abs(span.step)))
    elif expr.op is Op.REGROUP:
        start, old, new, _ = expr.attr
        return (*args[0][:start], *found[: len(new)], *args[0][start + len(old) :])
    elif expr.op is Op.UPDATE:
        return args[0]
    elif args:
        return tuple(min(filter(None, each), default=None) for each in zip(*args, strict=True))
    return tuple(found)


def chunks_of(x: Array) -> tuple[Shape, ...]:
    """The lengths of the chunks of `to_dask` and `map_blocks`: as asked for, or else as stored."""
    known: dict[Expr, Cuts] = {}
    for expr in nodes(x._expr):
        known[expr] = _cuts(expr, [known[arg] for arg in expr.args])
    cuts, layout = known[x._expr], Layouts().of(x._expr)
    nbytes = min(CHUNK_BYTES, (Settings.current().memory_limit or 2**63) // LIMIT_SHARE)
    elements = max(nbytes // x.itemsize, x.size // MOST_CHUNKS)
    # The other axes fill up a chunk, with the axes that are cut already at the length of one.
    room = tuple(min(cut.length, n) if cut else n for cut, n in zip(cuts, x.shape, strict=True))
    storage_chunks = layout.storage_chunks if math.prod(layout.storage_chunks) <= elements else (1,) * x.ndim
    least = tuple(cut.length if cut else n for cut, n in zip(cuts, storage_chunks, strict=True))
    tile = tile_shape(room, least, slowest_first(layout.strides), elements)
    return tuple(
        cut.uneven if cut and cut.uneven and sum(cut.uneven) == n else _even(n, length)
        for cut, n, length in zip(cuts, x.shape, tile, strict=True)
    )


def _even(n: int, length: int) -> Shape:
    return (length,) * (n // length) + (n % length,) * bool(n % length or not n)


@method
def rechunk(x: Array, chunks: Any = "auto", block_size_limit: int | None = None, **_: Any) -> Array:
    """The same values, which `to_dask` and `map_blocks` cut into `chunks`, given as to dask.array.

    Nothing moves, and all other work still runs in the planner's blocks.
    """
    before = chunks_of(x)
    if isinstance(chunks, dict):
        named = {checked_axis(axis, x.ndim): each for axis, each in chunks.items()}
        chunks = [named.get(axis) for axis in range(x.ndim)]
    if isinstance(chunks, list | tuple) and len(chunks) == x.ndim:
        chunks = tuple(old if new is None else new for old, new in zip(before, chunks, strict=True))
    index_map = Rechunked(identity(x.shape))
    index_map.chunks = dask_array().core.normalize_chunks(chunks, x.shape, block_size_limit, x.dtype, before)
    return Array(node(Op.VIEW, (x._expr,), x.dtype, index_map, x.shape))


attribute("chunks", chunks_of)
attribute("chunksize", lambda x: tuple(map(max, x.chunks)))
attribute("numblocks", lambda x: tuple(map(len, x.chunks)))
attribute("npartitions", lambda x: math.prod(x.numblocks))
