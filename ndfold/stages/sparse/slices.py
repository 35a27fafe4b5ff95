"""Reducing the slices of a sparse expression with the reductions' own three programs.

A slice's state is that of its entries, merged with that of its background. The state of many
equal values comes from the state of one by doubling, so no declaration needs to know of it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from ndfold.backends.columns import Columnwise, column
from ndfold.backends.protocol import Backend
from ndfold.ir.dtypes import BOOL, I64
from ndfold.ir.indexing import MAX_SIZE, Shape
from ndfold.ir.node import Expr, where
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES, SLICES
from ndfold.ir.rewriting import rewrite
from ndfold.reductions.declaration import Traced
from ndfold.stages.sparse.batches import Columns, Factors
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import Coordinates, flat, keys_at, starts

TABULATED = 2**8, 2**14  # the state of a uniform background is kept for so few or so many numbers of entries


class Mergeable(Protocol):
    """A reduction's own programs, or its monoid."""

    def merged(self, a: Sequence[Expr], b: Sequence[Expr], /) -> list[Expr]: ...

    def finished(self, state: Sequence[Expr], /) -> Expr: ...


class Slices(NamedTuple):
    """What is known of some slices from their entries. Each column has a value for each slice."""

    keys: Coordinates
    fields: list[Values]
    stored: Values
    # If a reduction needs positions: the first and last entries', and the first and last between
    # them that have no entry, which are MAX_SIZE and -1 if there are none.
    spans: list[Values]

    def select(self, which: Any) -> Slices:
        keys, fields, [stored], spans = ([c[which] for c in group] for group in self._groups())
        return Slices(tuple(keys), fields, stored, spans)

    def _groups(self) -> tuple[Sequence[Values], ...]:
        return self.keys, self.fields, [self.stored], self.spans

    @classmethod
    def concatenated(cls, parts: Sequence[Slices]) -> Slices:
        groups = zip(*(part._groups() for part in parts), strict=True)
        keys, fields, [stored], spans = ([np.concatenate(c) for c in zip(*g, strict=True)] for g in groups)
        return cls(tuple(keys), fields, stored, spans)


class Finisher:
    """Merges the states of several reductions, and finishes slices of `length` with their backgrounds."""

    def __init__(
        self,
        length: int,
        reductions: Sequence[Mergeable],
        singles: Sequence[Sequence[Expr]],
        uniform: bool,
        positional: bool = False,
        states: Sequence[int] = (),
    ) -> None:
        """`singles` has each state for one value of a slice's background.

        `states` says which of those each reduction has, if some share one.
        """
        self.length, self.positional = length, positional
        self.uniform = uniform  # every slice has the same background
        fields = [field for state in singles for field in state]
        ends = np.cumsum([0, *map(len, singles)])
        spans = [
            (each, slice(ends[n], ends[n + 1]))
            for each, n in zip(reductions, states or itertools.count(), strict=False)
        ]
        owners = {span.start: (each, span) for each, span in spans}.values()

        def merged(a: list[Expr], b: list[Expr]) -> list[Expr]:
            return [field for each, span in owners for field in each.merged(a[span], b[span])]

        def chosen(flag: int, a: list[Expr], b: list[Expr]) -> list[Expr]:
            return [where(column(("flag", flag), BOOL, SLICES), *pair) for pair in zip(a, b, strict=True)]

        a, b = ([column((side, i), field.dtype, SLICES) for i, field in enumerate(fields)] for side in "ab")
        together = merged(a, b)
        both = chosen(0, chosen(1, together, a), b)
        self.single = Columnwise(fields, SLICES)
        self.merge = Columnwise(together, SLICES)
        self.double = Columnwise(chosen(0, together, a) + merged(b, b), SLICES)
        self.finish = Columnwise([each.finished(both[span]) for each, span in spans], SLICES)

    def finished(self, backend: Backend, slices: Slices, factors: Factors) -> list[Values]:
        """Each reduction's results for slices whose entries are all accounted for."""
        stored, count = slices.stored, len(slices.stored)
        if not count:
            return [np.empty(0, dtype) for dtype in self.finish.dtypes]
        if not self.uniform or self.positional:
            background = self._background(backend, slices, factors)
        elif size := next((n for n in TABULATED if stored.max() < n), 0):  # only their number matters
            table = _table(self.single, self.double, self.length, backend, size)
            background = [field.take(stored) for field in table]
        else:
            distinct, which = np.unique(stored, return_inverse=True)
            background = [
                field.take(which)
                for field in _by_count(self.single, self.double, self.length, backend, distinct)
            ]
        flags = [stored > 0, stored < min(self.length, MAX_SIZE)]
        return self.finish(backend, Columns((), count, (), a=slices.fields, b=background, flag=flags), count)

    def _background(self, backend: Backend, slices: Slices, factors: Factors) -> list[Values]:
        """The state of each slice's implicit values: one at the last such position, the rest at the first."""
        count = len(slices.stored)
        gaps: list[Any] = [None, None]
        if self.positional:
            first, last, first_gap, last_gap = slices.spans
            after = np.where(first_gap < MAX_SIZE, first_gap, last + 1)
            before = np.where(last_gap >= 0, last_gap, first - 1)
            gaps = [np.where(first > 0, 0, after), np.where(last < self.length - 1, self.length - 1, before)]
        power, total = (
            self.single(backend, Columns(slices.keys, count, factors, position=[at]), count) for at in gaps
        )
        return _doubled(self.double, backend, total, power, self.length, slices.stored)


@lru_cache(maxsize=16)
def _table(single: Columnwise, double: Columnwise, length: int, backend: Backend, size: int) -> list[Values]:
    return _by_count(single, double, length, backend, np.arange(min(size, length + 1)))


def _by_count(
    single: Columnwise, double: Columnwise, length: int, backend: Backend, stored: Values
) -> list[Values]:
    """The states of a uniform background, in slices that have so many entries."""
    one = single(backend, Columns((), len(stored), ()), len(stored))
    return _doubled(double, backend, one, one, length, stored)


def _doubled(
    double: Columnwise,
    backend: Backend,
    total: list[Values],
    power: list[Values],
    length: int,
    stored: Values,
) -> list[Values]:
    """`total` is the state of one implicit value. As many of `power` as there are others are merged in."""
    left, count = np.maximum(length - 1 - stored.astype(object if length > MAX_SIZE else I64), 0), len(stored)
    while left.any():
        step = Columns((), count, (), a=total, b=power, flag=[(left & 1).astype(BOOL)])
        doubled, left = double(backend, step, count), left >> 1
        if all(map(_same_bits, [*doubled, *power], total * 3)):
            break  # as for a sum of zeros, more of them change nothing
        total, power = doubled[: len(total)], doubled[len(total) :]
    return total


def _same_bits(a: Values, b: Values) -> bool:
    return a.tobytes() == b.tobytes()


class Reducer(Finisher):
    """Several reductions of one pattern, over the axes of `shape` after the first `kept`."""

    def __init__(
        self,
        shape: Shape,
        kept: int,
        reductions: Sequence[Traced],
        entries: Sequence[Sequence[Expr]],
        backgrounds: Sequence[Sequence[Expr]],
        uniform: bool,
    ) -> None:
        """Each reduction's inputs are given for the `entries`, and for the `backgrounds` of slices."""
        self.shape, self.kept = shape, kept

        def counted(x: Expr, args: list[Expr]) -> Expr:
            return column(("stored", 0), I64, SLICES) if x.op is Op.SIZE else x.with_args(args)

        at_entry, at_slice = (column(("position", 0), I64, axes) for axes in (ENTRIES, SLICES))
        states = [
            each.folded(inputs, ENTRIES, at_entry) for each, inputs in zip(reductions, entries, strict=True)
        ]
        singles = [
            each.folded(inputs, frozenset(), at_slice)
            for each, inputs in zip(reductions, backgrounds, strict=True)
        ]
        positional = any(each.positional for each in reductions)
        keys = [
            (tuple(a), tuple(b), each.merge) for a, b, each in zip(states, singles, reductions, strict=True)
        ]
        distinct = list(dict.fromkeys(keys))
        numbers = list(map(distinct.index, keys))
        super().__init__(
            math.prod(shape[kept:]), reductions, [key[1] for key in distinct], uniform, positional, numbers
        )
        self.fold = Columnwise(rewrite([field for key in distinct for field in key[0]], counted), SLICES)

    def folded(self, backend: Backend, columns: Columns, offsets: Values) -> Slices:
        firsts, stored, spans = offsets[:-1], np.diff(offsets), []
        if self.positional:
            at = flat(columns.coords[self.kept :], self.shape[self.kept :], columns.size)
            gap = np.append(np.diff(at) > 1, False)
            gap[offsets[1:] - 1] = False
            first_gap = np.minimum.reduceat(np.where(gap, at + 1, MAX_SIZE), firsts)
            last_gap = np.maximum.reduceat(np.where(gap, np.roll(at, -1) - 1, -1), firsts)
            columns.named["position"], spans = [at], [at[firsts], at[offsets[1:] - 1], first_gap, last_gap]
        columns.named["stored"] = [stored]
        keys = keys_at(columns.coords[: self.kept], firsts)
        return Slices(keys, self.fold(backend, columns, len(stored), offsets), stored, spans)

    def empty(self, keys: Coordinates, count: int) -> Slices:
        """Slices that have no entries."""
        fields = [np.zeros(count, dtype) for dtype in self.fold.dtypes]
        spans = (
            [np.full(count, value) for value in (self.length, -1, MAX_SIZE, -1)] if self.positional else []
        )
        return Slices(keys, fields, np.zeros(count, I64), spans)

    def joined(self, backend: Backend, pieces: Slices) -> Slices:
        """Merge, as a tree, the neighbours that are pieces of one slice."""
        while len(edges := starts(pieces.keys, len(pieces.stored))) <= len(pieces.stored):
            rank = np.arange(edges[-1]) - np.repeat(edges[:-1], np.diff(edges))
            second = np.flatnonzero(rank & 1)
            a, b = pieces.select(second - 1), pieces.select(second)
            merged = self.merge(backend, Columns((), len(second), (), a=a.fields, b=b.fields), len(second))
            spans = []
            if self.positional:
                gap = b.spans[0] - a.spans[1] > 1
                first_gap = np.minimum.reduce(
                    [a.spans[2], b.spans[2], np.where(gap, a.spans[1] + 1, MAX_SIZE)]
                )
                last_gap = np.maximum.reduce([a.spans[3], b.spans[3], np.where(gap, b.spans[0] - 1, -1)])
                spans = [a.spans[0], b.spans[1], first_gap, last_gap]
            for old, new in zip(
                [*pieces.fields, pieces.stored, *pieces.spans],
                [*merged, a.stored + b.stored, *spans],
                strict=True,
            ):
                old[second - 1] = new
            pieces = pieces.select(np.flatnonzero(~rank & 1))
        return pieces
