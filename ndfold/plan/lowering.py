"""Pushing views down to the sources, so that an expression becomes a formula for one position.

A reduction on the way is computed inside each block where the domain can absorb it. Otherwise
it becomes a load from the result of an earlier pass. The formula's `load` nodes hold a source,
or the node of that result or of a feed, and the picks into it.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

from ndfold.expr.dtypes import I64
from ndfold.expr.functions import equal
from ndfold.expr.indexing import (
    Axes,
    Pick,
    Picks,
    Shape,
    along,
    axes_of,
    compose,
    dense_strides,
    identity,
    indices_in,
    locate,
    point,
    take,
)
from ndfold.expr.node import Expr, const, node, scalar, view, walk, where
from ndfold.plan.domain import Domain
from ndfold.plan.layout import Layouts
from ndfold.reductions.declaration import Bulky, Traced, traced

Seen = tuple[Expr, Picks]  # an expression, and how the domain sees it
Rule = tuple[Sequence[Seen], Callable[..., Expr]]  # what to lower first, and what to make of that


class Lowering:
    def __init__(self, shape: Shape, layouts: Layouts, absorbing: bool = True) -> None:
        self.absorbing = absorbing
        self.domain = Domain.of(shape)
        self.absorbed: list[str] = []  # the names of the reductions that are computed in blocks
        self._layouts = layouts
        self._assigned: dict[Expr, list[Picks]] = defaultdict(list)

    def lower(self, roots: Sequence[Expr]) -> list[Expr]:
        """The formulas for expressions of the domain's shape."""
        wanted = [(root, identity(root.shape)) for root in roots]
        rules: dict[Seen, Rule] = {}
        lowered: dict[Seen, Expr] = {}

        def children(seen: Seen) -> Sequence[Seen]:
            rules[seen] = self._rule(*seen)
            return rules[seen][0]

        for seen in walk(wanted, children):
            needed, build = rules[seen]
            lowered[seen] = build(*[lowered[child] for child in needed])
        return [lowered[seen] for seen in wanted]

    def _rule(self, expr: Expr, picks: Picks) -> Rule:
        match expr.op:
            case "source":
                return (), lambda: node("load", (), expr.dtype, (expr.attr, picks))
            case "held" | "regroup" | "concat":
                return (), lambda: node("load", (), expr.dtype, (expr, picks))
            case "index":
                return (), lambda: _index(expr.attr[0], expr.attr[1], picks)
            case "view":
                return [self._shared(expr.args[0], compose(expr.attr, picks))], _same
            case "grid":
                for pick, length in zip(picks, expr.attr, strict=True):
                    if pick.axis is not None:
                        self.domain.chunks[pick.axis] = min(length, self.domain.chunks.get(pick.axis, length))
                return [(expr.args[0], picks)], _same
            case "dense":
                return [(expr.args[0], picks)], _same
            case "update":
                return self._update(expr, picks)
            case "reduce":
                return self._reduce(expr, picks)
            case "power" if expr.dtype.kind == "i":
                return self._integer_power(expr, picks)
        return [(arg, picks) for arg in expr.args], lambda *args: node(expr.op, args, expr.dtype, expr.attr)

    def _shared(self, expr: Expr, picks: Picks) -> Seen:
        """In ``x[a:b] += y``, `x` is wanted all along the axis, and again within the window."""
        wider = (p for p in self._assigned.get(expr, ()) if all(map(_extends, p, picks)))
        return expr, next(wider, picks)

    def _update(self, expr: Expr, picks: Picks) -> Rule:
        base, value = expr.args
        inner, inside = [point(0)] * len(value.shape), []
        for seen, region in zip(picks, expr.attr, strict=True):
            hits = locate(seen.source, region.source)
            if not hits:
                return [(base, picks)], _same
            window = take(seen.window, hits)
            if region.axis is not None:
                inner[region.axis] = Pick(
                    seen.axis, indices_in(region.source, take(seen.source, hits)), window
                )
            if seen.axis is not None and window != seen.window:
                inside.append(_within(seen.axis, window))
        if not inside:
            return [(value, tuple(inner))], _same
        self._assigned[base].append(picks)
        mask = reduce(operator.and_, inside)
        return [(base, picks), (value, tuple(inner))], lambda old, new: where(mask, new, old)

    def _integer_power(self, expr: Expr, picks: Picks) -> Rule:
        """Outside an assignment's window values mean nothing, and a negative exponent would raise."""

        def build(base: Expr, exponent: Expr) -> Expr:
            for axis, _, window in picks:
                if axis is not None and len(window) != self.domain.shape[axis]:
                    exponent = where(_within(axis, window), exponent, 0)
            return node("power", (base, exponent), expr.dtype)

        return [(arg, picks) for arg in expr.args], build

    def _reduce(self, expr: Expr, picks: Picks) -> Rule:
        if not all(pick.source for pick in picks):  # none of the result is seen
            return (), lambda: const(0, expr.dtype)
        axes, shape = expr.attr.axes, expr.args[0].shape
        placed, reduction = None, expr.attr.reduction
        bulky = isinstance(reduction, Bulky)
        trailing = range(len(shape) - reduction.trailing, len(shape)) if bulky else range(0)
        layouts = [self._layouts.of(arg) for arg in expr.args]
        # Whole slices of a product would leave no room in the block for its factors.
        suited = not reduction.counts if bulky else not any(layout.bulky for layout in layouts)
        suited = suited and all(picks[k].source == range(shape[k]) for k in trailing)
        if (
            self.absorbing
            and suited
            and all(p.axis is None or len(p.window) == self.domain.shape[p.axis] for p in picks)
        ):
            layout = max(layouts, key=lambda each: each.weight)._replace(chunks=self._layouts.of(expr).chunks)
            placed = self.domain.absorb(shape, axes, picks, layout, factors(expr) if bulky else (), trailing)
        if placed is not None:
            self.absorbed.append(expr.attr.reduction.name)
            inner = tuple(
                along(placed[k], range(n)) if k in placed else picks[k] for k, n in enumerate(shape)
            )
            return [(arg, inner) for arg in expr.args], lambda *args: _finished(expr, args, inner)

        # An earlier pass computes just the slices that are wanted.
        whole = {*axes, *trailing}
        chosen = [range(n) if k in whole else _ascending(picks[k].source) for k, n in enumerate(shape)]
        selection = tuple(along(k, span) for k, span in enumerate(chosen))
        args = tuple(_selected(arg, selection, tuple(map(len, chosen))) for arg in expr.args)
        lengths = tuple(n if k in whole else len(chosen[k]) for k, n in enumerate(expr.shape))
        earlier = node("reduce", args, expr.dtype, expr.attr, lengths)
        into = tuple(
            p if k in whole else p._replace(source=range(len(p.source))[:: -1 if p.source.step < 0 else 1])
            for k, p in enumerate(picks)
        )
        return (), lambda: node("load", (), expr.dtype, (earlier, into))


def _selected(x: Expr, picks: Picks, shape: Shape) -> Expr:
    """A view of a view is made one, so that `factors` sees what it is broadcast along."""
    return (
        view(x.args[0], compose(x.attr, picks), shape)
        if x.op == "view" and shape != x.shape
        else view(x, picks, shape)
    )


def factors(expr: Expr) -> list[Axes]:
    """The axes along which each input of a `reduce` node varies, and then its state."""
    shape = expr.args[0].shape
    long = frozenset(k for k, n in enumerate(shape) if n != 1)
    return [*(axes_of(x.attr) if x.op == "view" else long for x in expr.args), long - set(expr.attr.axes)]


def folded(expr: Expr, inputs: Sequence[Expr], picks: Picks) -> tuple[list[Expr], Axes, Traced]:
    """The state of a `reduce` node within a block, the domain's axes that it folds, and its programs."""
    reduced = [picks[k] for k in expr.attr.axes]
    strides = dense_strides(tuple(len(pick.source) for pick in reduced))
    position = _index(0, tuple(enumerate(strides)), tuple(reduced))
    axes, programs = axes_of(tuple(reduced)), traced(expr)
    if isinstance(expr.attr.reduction, Bulky):
        programs = programs.placed(axes, axes_of(picks[-1:]))
    return programs.folded(inputs, axes, position), axes, programs


def _finished(expr: Expr, inputs: Sequence[Expr], picks: Picks) -> Expr:
    state, _, programs = folded(expr, inputs, picks)
    return programs.finished(state)


def _same(expr: Expr) -> Expr:
    return expr


def _ascending(positions: range) -> range:
    return positions if positions.step > 0 else positions[::-1]


def _extends(wide: Pick, narrow: Pick) -> bool:
    hits = locate(wide.window, narrow.window)
    return (
        wide.axis == narrow.axis
        and len(hits) == len(narrow.window)
        and take(wide.source, hits) == narrow.source
    )


def _turns(axis: int, window: range) -> Expr:
    """How far a position on `axis` is past the start of `window`."""
    return node("index", (), I64, (0, ((axis, 1),))) - scalar(window.start, I64)


def _within(axis: int, window: range) -> Expr:
    past = _turns(axis, window)
    inside = (past >= 0) & (past <= scalar(window[-1] - window.start, I64))
    if window.step & (window.step - 1):
        return inside & equal(past // scalar(window.step, I64) * scalar(window.step, I64), past)
    return inside if window.step == 1 else inside & equal(past & scalar(window.step - 1, I64), 0)


def _index(offset: int, steps: Sequence[tuple[int, int]], picks: Picks) -> Expr:
    """``offset + Σ step * position`` over an array's axes, in terms of the domain's."""
    terms, uneven = [], []
    for k, step in steps:
        axis, source, window = picks[k]
        offset += step * source.start
        if axis is None or len(source) <= 1:
            continue
        if window.step == 1 and not window.start:
            terms.append((axis, step * source.step))
        else:
            uneven.append(_turns(axis, window) // scalar(window.step, I64) * scalar(step * source.step, I64))
    return sum(uneven, node("index", (), I64, (offset, tuple(sorted(terms)))))
