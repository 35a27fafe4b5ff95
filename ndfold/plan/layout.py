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
        return Layout(size * expr.dtype.itemsize, tuple(map(abs, expr.attr.strides)), (None,) * rank)
    if not args:
        return Layout(0, dense_strides(expr.shape), (None,) * rank)
    if expr.op == "grid":
        return args[0]._replace(chunks=expr.attr)
    if expr.op == "view":
        strides, chunks = [0] * rank, list[int | None]([None] * rank)
        for pick, stride, chunk in zip(expr.attr, args[0].strides, args[0].chunks, strict=True):
            if pick.axis is not None:
                strides[pick.axis], chunks[pick.axis] = stride * abs(pick.source.step), chunk
        return Layout(min(args[0].weight, size * 16), tuple(strides), tuple(chunks))
    if expr.op == "update":
        return args[0]
    heaviest = max(args, key=lambda layout: (layout.weight, sum(map(bool, layout.strides))))
    per_axis = zip(*(layout.chunks for layout in args), strict=True)
    merged = heaviest._replace(chunks=tuple(min(filter(None, c), default=None) for c in per_axis))
    return merged._replace(weight=min(merged.weight, size * 8)) if expr.op == "reduce" else merged
