"""A part's entries a batch at a time, as the columns that programs read."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.columns import column
from ndfold.backends.protocol import Backend
from ndfold.ir.attributes import Load
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import MAX_SIZE, Axes, IndexMap, Shape
from ndfold.ir.node import Expr, scalar
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import rewrite
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.copying import looked_up, merged_runs
from ndfold.storage.sparse.entries import Coordinates, Entries, flat, ordering, search, starts
from ndfold.storage.sparse.rows import ROWS_PER_ENTRY, Rows, compressed, row_starts

# They bound a task's scratch memory. Where a slice is cut decides its last bits, so they never
# follow the memory limit. Below these sizes, Python takes longer than the kernels.
BATCH_ENTRIES = 2**19
BATCH_SLICES = 2**15


def batch_entries(backend: Backend, gathers: bool) -> int:
    """Fewer where a batch `gathers` columns of its own, and where every op makes a tile."""
    return BATCH_ENTRIES // (1 + gathers) // (1 if backend.generates_code else 4)


def batch_slices(backend: Backend) -> int:
    return BATCH_SLICES // (1 if backend.generates_code else 4)


class Table(NamedTuple):
    """A broadcast sparse operand that is too long to hold densely. It is indexed as an array is."""

    shape: Shape
    positions: Values  # in C order, and then one past the end
    values: Values  # at those positions, and then the fill value

    def at(self, coords: Coordinates, size: int) -> Values:
        wanted = flat(coords, self.shape, size)
        found = self.positions.searchsorted(wanted)
        return self.values[np.where(self.positions[found] == wanted, found, -1)]


Factors = Sequence[tuple[Values | Table, IndexMap]]  # the operands that are not part of the pattern


class Columns:
    """What a program may ask about some positions: see `as_columns`."""

    def __init__(self, coords: Coordinates, size: int, factors: Factors, **named: Any) -> None:
        self.coords, self.size, self.factors, self.named = coords, size, factors, named

    def between(self, start: int, stop: int) -> Columns:
        if stop - start == self.size:
            return Columns(self.coords, self.size, self.factors, **self.named)
        named = {kind: [each[start:stop] for each in group] for kind, group in self.named.items()}
        return Columns(tuple(c[start:stop] for c in self.coords), stop - start, self.factors, **named)

    def with_factors(self, which: slice) -> Columns:
        return Columns(self.coords, self.size, self.factors[which], **self.named)

    def runs(self, kept: int, most: int) -> Iterator[tuple[Columns, Values]]:
        """Up to `most` whole slices at a time, with their offsets. The first `kept` axes name a slice."""
        edges = starts(self.coords[:kept], self.size)
        for first in range(0, len(edges) - 1, most):
            offsets = edges[first : first + most + 1]
            yield self.between(int(offsets[0]), int(offsets[-1])), offsets - offsets[0]

    def __call__(self, name: tuple[str, int], spare: Values | None = None) -> Values:
        kind, number = name
        if kind == "coordinate":
            return np.asarray(self.coords[number])
        if kind in self.named:
            found: Values = self.named[kind][number]
            return found
        values, index_map = self.factors[number]
        moving = [p.axis for p in index_map if p.axis is not None]
        if kind == "number":
            return values.reshape(1)  # type: ignore[union-attr]
        if kind == "vector" and not isinstance(values, Table) and self.size:
            return looked_up(values.reshape(-1), self.coords[moving[0]], spare)
        index: Any = tuple(0 if p.axis is None else _within(self.coords[p.axis], p.window) for p in index_map)
        return np.broadcast_to(
            values.at(index, self.size) if isinstance(values, Table) else values[index], self.size
        )


def _within(coords: Values, window: range) -> Values:
    """Places in a window. Those outside it get any place, since an assignment masks them."""
    coords = np.asarray(coords)
    if not window.start and window.step == 1 and coords.max(initial=0) < len(window):
        return coords
    places: Values = np.clip((coords.astype(I64) - window.start) // window.step, 0, len(window) - 1)
    return places


def batches(
    read: Sequence[Entries], fills: Sequence[Any], shape: Shape, factors: Factors, most: int
) -> Iterator[Columns]:
    """The union of the operands' positions, with each operand's value at each. No batch is empty."""
    step = max(most // len(read), 1)
    if len(read) == 1:
        whole = Columns(read[0].coords, read[0].size, factors, operand=[read[0].values])
        yield from (whole.between(n, min(n + step, whole.size)) for n in range(0, whole.size, step))
        return
    cuts = {tuple(int(c[i]) for c in each.coords) for each in read for i in range(step, each.size, step)}
    edges = [[0, *(search(each.coords, key) for key in sorted(cuts)), each.size] for each in read]
    for spans in zip(*map(itertools.pairwise, edges), strict=True):
        pieces = [each.select(slice(*span)) for each, span in zip(read, spans, strict=True)]
        coords, operands = _aligned(pieces, fills, shape)
        if size := len(operands[0]):
            yield Columns(coords, size, factors, operand=operands)


def _aligned(pieces: list[Entries], fills: Sequence[Any], shape: Shape) -> tuple[Coordinates, list[Values]]:
    first = pieces[0].coords
    if all(all(map(np.array_equal, each.coords[::-1], first[::-1])) for each in pieces[1:]):
        return first, [each.values for each in pieces]
    if len(shape) == 2 and math.prod(shape) < MAX_SIZE and (merged := _merged(pieces, fills)):
        return merged
    coords = tuple(map(np.concatenate, zip(*(each.coords for each in pieces), strict=True)))
    order = ordering(coords, shape)
    edges = starts(tuple(c[order] for c in coords), len(order))
    places = np.empty(len(order), I64)
    places[order] = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    operands, ends = [], itertools.accumulate(each.size for each in pieces)
    for each, fill, end in zip(pieces, fills, ends, strict=True):
        operands.append(np.full(len(edges) - 1, fill, each.values.dtype))
        operands[-1][places[end - each.size : end]] = each.values
    firsts = order[edges[:-1]]
    return tuple(c[firsts] for c in coords), operands


def _merged(pieces: list[Entries], fills: Sequence[Any]) -> tuple[Coordinates, list[Values]] | None:
    """The same for matrices, a row at a time, unless most rows are empty."""
    if not all(each.size for each in pieces):
        return None
    rows = [compressed(each.coords[0]) for each in pieces]
    first, last = min(int(each.min()) for each in rows), max(int(each.max()) for each in rows)
    if last - first > ROWS_PER_ENTRY * sum(map(len, rows)):
        return None
    edges, *others = (row_starts(each, range(first, last + 2)) for each in rows)
    columns, operands = pieces[0].coords[1], [pieces[0].values]
    for own_edges, piece in zip(others, pieces[1:], strict=True):
        edges, columns, old, new = merged_runs(edges, own_edges, columns, piece.coords[1])
        given = zip([*operands, piece.values], fills, [*[old] * len(operands), new], strict=False)
        operands = [looked_up(np.append(values, fill), places) for values, fill, places in given]
    return (Rows(first, edges, rows[0].dtype), columns), operands


def as_columns(
    lowered: Sequence[Expr],
    operands: Sequence[Load],
    factors: list[Load],
    shape: Shape,
    order: Sequence[int],
    axes: Axes,
) -> list[Expr]:
    """Lowered expressions in terms of columns. Other loads are added to `factors` as they are met."""

    def rule(x: Expr, args: list[Expr]) -> Expr:
        op, dtype, attr = x.op, x.dtype, x.attr
        if op is Op.INDEX:
            terms = (
                column(("coordinate", order.index(axis)), I64, axes) * scalar(size, I64)
                for axis, size in attr.steps
                if axis in order
            )
            return sum(terms, scalar(attr.offset, I64))
        if op is not Op.LOAD:
            return x.with_args(args)
        if attr in operands:
            return column(("operand", operands.index(attr)), dtype, axes)
        if attr not in factors:
            factors.append(attr)
        moving = [p for p in attr.index_map if p.axis is not None]
        if not moving:
            return column(("number", factors.index(attr)), dtype, frozenset())
        is_vector = len(moving) == 1 and moving[0].window == range(shape[moving[0].axis or 0])
        return column(("vector" if is_vector else "factor", factors.index(attr)), dtype, axes)

    return rewrite(lowered, rule)
