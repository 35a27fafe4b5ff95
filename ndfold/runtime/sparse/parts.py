"""Dealing a pattern out in parts of about a page, and reading one part.

A pass sees the entries of all its operands in one order of its own, so that an output slice is a
run of neighbours. Operands that lie in another order are sorted into that one first.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.columns import column
from ndfold.expr.dtypes import I64
from ndfold.expr.indexing import Axes, Picks, Shape, identity
from ndfold.expr.node import Expr, scalar
from ndfold.expr.program import Instruction, flatten, rebuild
from ndfold.runtime.sparse.formula import Load
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import (
    Coordinates,
    Entries,
    Key,
    concatenated,
    nothing,
    ordering,
    seen_through,
    starts,
)
from ndfold.storage.sparse.sorting import between, in_order, spooled
from ndfold.storage.sparse.sources import Ordered, Sparse, bounds


class Part(NamedTuple):
    """The entries of an operand from `low` up to `high`, to be seen through `picks`."""

    source: Ordered
    picks: Picks
    low: Key | None
    high: Key | None

    def portable(self) -> Part:
        """The same part, without the rest of an array that is in this process's memory."""
        if not isinstance(self.source.columns[0], InMemory):
            return self
        held = Ordered.held(between(self.source, self.low, self.high), self.source.shape, self.source.fill)
        return Part(held, self.picks, None, None)


def renumbered(picks: Picks, order: Sequence[int]) -> Picks:
    return tuple(p if p.axis is None else p._replace(axis=order.index(p.axis)) for p in picks)


def keeps_order(picks: Picks) -> bool:
    moving = [pick for pick in picks if pick.axis is not None]
    return [p.axis for p in moving] == sorted(p.axis or 0 for p in moving) and all(
        p.source.step > 0 or len(p.source) < 2 for p in moving
    )


def dealt(operands: Sequence[tuple[Ordered, Picks]], shape: Shape, memory: int) -> list[list[Part]]:
    """For each part, a `Part` of each operand. `shape` and the picks are in the pass's order."""
    if len(operands) == 1 and keeps_order(operands[0][1]):
        [(source, picks)] = operands
        return [[Part(source, picks, *keys)] for keys in _page_keys(source, picks)]
    share = memory // len(operands)
    aligned = [
        s if (s.shape, p) == (shape, identity(shape)) else _rearranged(s, p, shape, share)
        for s, p in operands
    ]
    fences = sorted({source.fence(page) for source in aligned for page in range(len(source.fences[0]))})
    # Any run of this many fences spans no more pages than there are operands, on average.
    keys = [None, *fences[len(aligned) :: len(aligned)], None]
    return [[Part(source, identity(shape), *pair) for source in aligned] for pair in itertools.pairwise(keys)]


def _page_keys(source: Ordered, picks: Picks) -> list[tuple[Key, Key | None]]:
    box, last = tuple(pick.source for pick in picks), len(source.fences[0]) - 1
    pages = source.pages(*bounds(box)) if all(box) else ()
    return [(source.fence(page), None if page == last else source.fence(page + 1)) for page in pages]


def _rearranged(source: Ordered, picks: Picks, shape: Shape, memory: int) -> Ordered:
    def batches() -> Iterator[Entries]:
        return (seen_through(between(source, *keys), picks, shape) for keys in _page_keys(source, picks))

    arrange = spooled if keeps_order(picks) else in_order
    return arrange(batches(), Sparse(shape, source.dtype, source.fill, source.label), memory, source.page)


class Columns:
    """What a program may ask about some positions: see `as_columns`."""

    def __init__(
        self, coords: Coordinates, size: int, dense: Sequence[tuple[Values, Picks]], **named: Any
    ) -> None:
        self.coords, self.size, self.dense, self.named = coords, size, dense, named

    @classmethod
    def read(cls, parts: Sequence[Part], shape: Shape, dense: Sequence[tuple[Values, Picks]]) -> Columns:
        """The union of the parts' positions, with each operand's value at each."""
        read = [seen_through(between(source, low, high), picks, shape) for source, picks, low, high in parts]
        first = read[0]
        if all(
            each.size == first.size and all(map(np.array_equal, each.coords, first.coords))
            for each in read[1:]
        ):
            return cls(first.coords, first.size, dense, operand=[each.values for each in read])
        coords = concatenated(
            [nothing(shape, I64), *(Entries(each.coords, each.coords[0]) for each in read)]
        ).coords
        order = ordering(coords, shape)
        edges = starts(tuple(c[order] for c in coords), len(order))
        places = np.empty(len(order), I64)
        places[order] = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        operands, ends = [], itertools.accumulate(each.size for each in read)
        for part, each, end in zip(parts, read, ends, strict=True):
            operands.append(np.full(len(edges) - 1, part.source.fill, part.source.dtype))
            operands[-1][places[end - each.size : end]] = each.values
        return cls(tuple(c[order[edges[:-1]]] for c in coords), len(edges) - 1, dense, operand=operands)

    def __call__(self, name: tuple[str, int]) -> Values:
        kind, number = name
        if kind == "coordinate":
            return self.coords[number]
        if kind != "dense":
            found: Values = self.named[kind][number]
            return found
        values, picks = self.dense[number]
        index: list[Any] = []
        for axis, _, window in picks:
            at: Any = 0 if axis is None else self.coords[axis]
            if axis is not None and (window.start or window.step > 1 or at.max(initial=0) >= len(window)):
                at = np.clip(
                    (at.astype(I64) - window.start) // window.step, 0, len(window) - 1
                )  # an assignment masks the rest
            index.append(at)
        return np.broadcast_to(values[tuple(index)], self.size)


def as_columns(
    lowered: Sequence[Expr], operands: Sequence[Load], dense: list[Load], order: Sequence[int], axes: Axes
) -> list[Expr]:
    """Lowered expressions in terms of columns. Dense loads are added to `dense` as they are met."""

    def step(instruction: Instruction, args: list[Expr]) -> Expr:
        op, _, dtype, attr = instruction
        if op == "index":
            coordinates = (
                (column(("coordinate", order.index(axis)), I64, axes), size) for axis, size in attr[1]
            )
            return sum((at * scalar(size, I64) for at, size in coordinates), scalar(attr[0], I64))
        if op != "load":
            return rebuild(instruction, args)
        if attr in operands:
            return column(("operand", operands.index(attr)), dtype, axes)
        dense.extend([attr] * (attr not in dense))
        return column(("dense", dense.index(attr)), dtype, axes)

    return flatten(lowered).evaluate(step)
