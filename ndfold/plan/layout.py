"""How the data beneath an expression lies, as seen along the expression's own axes."""

from __future__ import annotations

import math
from typing import NamedTuple

from ndfold.expr.indexing import dense_strides
from ndfold.expr.node import Expr, walk


class Layout(NamedTuple):
    weight: int  # the bytes of the largest source
    strides: tuple[int, ...]  # that source's, or 0 along an axis that it is broadcast over
    chunks: tuple[int | None, ...]  # the block lengths that the user chose
    grain: tuple[int, ...]  # that source's stored chunks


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
    if expr.op == "source":
        strides, grain = tuple(map(abs, expr.attr.strides)), expr.attr.grain or (1,) * rank
        return Layout(size * expr.dtype.itemsize, strides, (None,) * rank, grain)
    if not args:
        return Layout(0, dense_strides(expr.shape), (None,) * rank, (1,) * rank)
    if expr.op == "grid":
        return args[0]._replace(chunks=expr.attr)
    if expr.op == "view":
        return _viewed(args[0], expr)
    if expr.op == "update":
        return args[0]
    heaviest = max(args, key=lambda layout: (layout.weight, sum(map(bool, layout.strides))))
    per_axis = zip(*(layout.chunks for layout in args), strict=True)
    merged = heaviest._replace(chunks=tuple(min(filter(None, c), default=None) for c in per_axis))
    return merged._replace(weight=min(merged.weight, size * 8)) if expr.op == "reduce" else merged


def _viewed(base: Layout, view: Expr) -> Layout:
    rank = len(view.shape)
    strides, chunks, grain = [0] * rank, list[int | None]([None] * rank), [1] * rank
    for k, (axis, source, _) in enumerate(view.attr):
        if axis is not None:
            strides[axis], chunks[axis] = base.strides[k] * abs(source.step), base.chunks[k]
            grain[axis] = base.grain[k] // math.gcd(base.grain[k], source.step)
    return Layout(min(base.weight, math.prod(view.shape) * 16), tuple(strides), tuple(chunks), tuple(grain))
