"""How the data beneath an expression lies, as seen along the expression's own axes."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from ndfold.ir.indexing import Shape, dense_strides, slowest_first
from ndfold.ir.node import Expr
from ndfold.ir.ops import ELEMENTWISE, Op
from ndfold.ir.rearranging import REARRANGEMENTS
from ndfold.ir.rewriting import walk
from ndfold.reductions.declaration import LibraryOp, Segmented
from ndfold.storage.protocol import byte_strides

LONGEST_SPAN = 2**21
FRAME_STEP = 16  # longer windows that a view takes farther apart than this are copied one window at a time
# A block that walks down columns reads runs of this many elements, unless it would then have more than that.
WALKED_RUN, LARGEST_WALK = 2**12, 2**23


class Layout(NamedTuple):
    weight: int  # the bytes of the largest source
    strides: tuple[int, ...]  # that source's, or 0 along an axis that it is broadcast over
    chunks: tuple[int | None, ...]  # the block lengths that the user chose
    storage_chunks: tuple[int, ...]  # that source's stored chunks
    is_library_result: bool = False  # it is made from a product or a selection, whose result may be vast


class Layouts:
    """Finds layouts, and remembers them for the length of one plan."""

    def __init__(self) -> None:
        self._known: dict[Expr, Layout] = {}

    def of(self, root: Expr) -> Layout:
        for expr in walk([root], lambda e: () if e in self._known else e.args):
            if expr not in self._known:
                self._known[expr] = _derive(expr, [self._known[arg] for arg in expr.args])
        return self._known[root]


def _derive(expr: Expr, args: list[Layout]) -> Layout:
    rank, size = len(expr.shape), math.prod(expr.shape)
    if expr.op is Op.SOURCE:
        strides, storage_chunks = tuple(map(abs, expr.attr.strides)), expr.attr.storage_chunks or (1,) * rank
        return Layout(size * expr.dtype.itemsize, strides, (None,) * rank, storage_chunks)
    if not args:
        return Layout(0, dense_strides(expr.shape), (None,) * rank, (1,) * rank)
    if expr.op in ELEMENTWISE:
        return _of_heaviest(args)
    if expr.op is Op.GRID:
        return args[0]._replace(chunks=expr.attr)
    if expr.op is Op.VIEW:
        return _viewed(args[0], expr)
    if expr.op is Op.WHOLE:
        return _walked(args[0], expr.shape, expr.attr)
    if expr.op is Op.WINDOWS:
        return _windowed(args[0], expr)
    if expr.op in (Op.COMPRESS, Op.INSERT):
        rows = args[0]
        chunks, storage_chunks = (None, *rows.chunks[1:]), (1, *rows.storage_chunks[1:])
        return Layout(size * expr.dtype.itemsize, rows.strides, chunks, storage_chunks)
    if expr.op is Op.LOOKUP:
        if len(expr.args[0].shape) == 1:
            return args[1]._replace(weight=size * expr.dtype.itemsize)
        return Layout(size * expr.dtype.itemsize, dense_strides(expr.shape), (None,) * rank, (1,) * rank)
    if expr.op is Op.STITCH:
        return _stitched(args[0], expr)
    if expr.op is Op.UPDATE:
        return args[0]._replace(is_library_result=args[0].is_library_result or args[1].is_library_result)
    if expr.op is Op.MERGE or (expr.op is Op.MATERIALIZE and expr.attr is not None):
        strides = byte_strides(expr.shape, expr.dtype, None if expr.op is Op.MERGE else expr.attr)
        return Layout(size * expr.dtype.itemsize, strides, (None,) * rank, (1,) * rank)
    if expr.op in (Op.MATERIALIZE, *REARRANGEMENTS):
        return _rearranged(expr, args)
    merged = _of_heaviest(args)
    if expr.op is not Op.REDUCE:
        return merged
    if isinstance(expr.attr.reduction, Segmented):
        order = [rank - 1, *slowest_first(merged.strides[:-1])]
        return Layout(size * 8, dense_strides(expr.shape, order), (None,) * rank, (1,) * rank)
    if isinstance(expr.attr.reduction, LibraryOp):
        return merged._replace(
            weight=size * 8,
            strides=dense_strides(expr.shape),
            storage_chunks=(1,) * rank,
            is_library_result=True,
        )
    return merged._replace(weight=min(merged.weight, size * 8), is_library_result=False)


def _of_heaviest(args: list[Layout]) -> Layout:
    """That of the heaviest argument, with the shortest blocks that were chosen for any."""
    heaviest = max(args, key=lambda layout: (layout.weight, sum(map(bool, layout.strides))))
    per_axis = zip(*(layout.chunks for layout in args), strict=True)
    chunks = tuple(min(filter(None, c), default=None) for c in per_axis)
    return heaviest._replace(chunks=chunks, is_library_result=any(each.is_library_result for each in args))


def _rearranged(expr: Expr, args: list[Layout]) -> Layout:
    weight, strides, chunks, storage_chunks, _ = max(args, key=lambda layout: layout.weight)
    if expr.op is Op.MATERIALIZE:
        storage_chunks = (1,) * len(storage_chunks)
    elif expr.op is Op.CONCAT and not strides[expr.attr]:  # stacked parts lie far apart
        strides = (*strides[: expr.attr], weight + 1, *strides[expr.attr + 1 :])
    elif expr.op is Op.REGROUP:
        start, old, new, listed = expr.attr
        group = slice(start, start + len(old))
        fastest = regrouped_stride(expr, strides)
        # A block need not span a very long row of chunks. They are then decoded more than once.
        others = math.prod(storage_chunks) // math.prod(storage_chunks[group])
        span = 1 if listed else min(chunk_span(old, storage_chunks[group]), max(LONGEST_SPAN // others, 1))
        steps = dense_strides(new)
        strides = (*strides[:start], *(fastest * step for step in steps), *strides[group.stop :])
        chunks = (*chunks[:start], *[None] * len(new), *chunks[group.stop :])
        spanned = (min(-(-span // step), n) for step, n in zip(steps, new, strict=True))
        storage_chunks = (*storage_chunks[:start], *spanned, *storage_chunks[group.stop :])
    return Layout(math.prod(expr.shape) * expr.dtype.itemsize, strides, chunks, storage_chunks)


def regrouped_stride(expr: Expr, strides: tuple[int, ...]) -> int:
    """That of the last new axis of a `REGROUP`, given the `strides` of its argument."""
    [x], (start, old, _, listed) = expr.args, expr.attr
    if listed and x.op is Op.WINDOWS and x.attr.axis == start:  # listed windows do not lie one apart
        return int(strides[start + 1] * x.shape[start + 1])
    return min(filter(None, strides[start : start + len(old)]), default=0)


def _walked(base: Layout, shape: Shape, axis: int) -> Layout:
    """It is made in chunks that hold the whole axis, and enough of the faster ones to be quick to read."""
    chunk = [min(length, n) for length, n in zip(base.storage_chunks, shape, strict=True)]
    wanted = min(WALKED_RUN, max(LARGEST_WALK // 2 >> (shape[axis] - 1).bit_length(), 1))
    chunk = [min(chosen or n, n) for chosen, n in zip(base.chunks, chunk, strict=True)]
    across = math.prod(chunk) // max(chunk[axis], 1)
    is_stored_in_chunks = 1 < across <= max(2 * LARGEST_WALK, math.prod(chunk)) // max(shape[axis], 1)
    chunk = chunk if is_stored_in_chunks else [1] * len(shape)
    for k in () if is_stored_in_chunks else reversed(slowest_first(base.strides)):
        if 0 < base.strides[k] < base.strides[axis] and not base.chunks[k]:
            chunk[k] = max(min(shape[k], wanted), 1)
            wanted = -(-wanted // chunk[k])
    chunk[axis] = shape[axis]
    chunks = (*base.chunks[:axis], None, *base.chunks[axis + 1 :])
    return base._replace(chunks=chunks, storage_chunks=tuple(max(n, 1) for n in chunk))


def _windowed(base: Layout, expr: Expr) -> Layout:
    axis, _, step = expr.attr
    length, stride = expr.shape[axis + 1], base.strides[axis]
    chunk, chosen = -(-base.storage_chunks[axis] // step), base.chunks[axis]

    def spliced(values: tuple[Any, ...], *new: Any) -> tuple[Any, ...]:
        return (*values[:axis], *new, *values[axis + 1 :])

    if step > 1:
        strides, spans = (stride * step, stride), (chunk, min(base.storage_chunks[axis], length))
    else:
        # Windows that lie one apart are quickest to copy one shift at a time. A block takes enough
        # of them that most of what it reads is its own.
        slowest = max(map(operator.mul, base.strides, expr.args[0].shape))
        strides = stride, (FRAME_STEP * stride if length > FRAME_STEP and stride else slowest) + 1
        spans = (4 * length, length) if length <= 64 and math.prod(base.storage_chunks) == 1 else (chunk, 1)
    return Layout(
        max(base.weight, 1) * -(-length // step),
        spliced(base.strides, *strides),
        spliced(base.chunks, chosen and max(chosen // step, 1), None),
        spliced(base.storage_chunks, *spans),
    )


def _stitched(base: Layout, expr: Expr) -> Layout:
    (axis, _, step), stored = expr.attr, base.storage_chunks
    return Layout(
        math.prod(expr.shape) * expr.dtype.itemsize,
        (*base.strides[:axis], *base.strides[axis + 1 :]),
        (*base.chunks[:axis], None, *base.chunks[axis + 2 :]),
        (*stored[:axis], step * stored[axis], *stored[axis + 2 :]),
    )


def chunk_span(shape: Shape, storage_chunks: Shape) -> int:
    """How many flat positions a row of stored chunks covers."""
    spans = zip(storage_chunks, shape, dense_strides(shape), strict=True)
    return max((min(length, n) * step for length, n, step in spans if length > 1), default=1)


def _viewed(base: Layout, view: Expr) -> Layout:
    rank = len(view.shape)
    strides, chunks, storage_chunks = [0] * rank, list[int | None]([None] * rank), [1] * rank
    for k, (axis, source, _) in enumerate(view.attr):
        if axis is not None:
            strides[axis], chunks[axis] = base.strides[k] * abs(source.step), base.chunks[k]
            storage_chunks[axis] = base.storage_chunks[k] // math.gcd(base.storage_chunks[k], source.step)
    weight = min(base.weight, math.prod(view.shape) * 16)
    return Layout(weight, tuple(strides), tuple(chunks), tuple(storage_chunks), base.is_library_result)
