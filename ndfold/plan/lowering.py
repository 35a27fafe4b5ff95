"""Pushing views down to the sources, so that an expression becomes a formula for one position.

A reduction on the way is computed inside each block where the domain can absorb it. Otherwise
it becomes a load from the result of an earlier stage. Reshapes and joins are loaded too, as virtual sources.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce

from ndfold.ir.attributes import Affine, Load
from ndfold.ir.dtypes import I64
from ndfold.ir.functions import equal
from ndfold.ir.indexing import (
    Axes,
    AxisMap,
    IndexMap,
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
from ndfold.ir.node import Expr, const, node, scalar, view, where
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import REARRANGEMENTS
from ndfold.ir.rewriting import rewrite
from ndfold.plan.domain import Domain
from ndfold.plan.layout import Layouts
from ndfold.reductions.declaration import LibraryOp, Segmented, Traced, traced

EARLIER = (Op.REDUCE, Op.MATERIALIZE)  # a load of such a node is from the result of an earlier job
SPANNED_BY_A_BLOCK = 2**22  # elements, from which a mask selects

Seen = tuple[Expr, IndexMap]  # an expression, and how the domain sees it
Rule = tuple[Sequence[Seen], Callable[..., Expr]]  # what to lower first, and what to make of that


class Lowering:
    def __init__(self, shape: Shape, layouts: Layouts, absorbing: bool = True) -> None:
        self.absorbing = absorbing
        self.domain = Domain.of(shape)
        self.absorbed: list[str] = []  # the names of the reductions that are computed in blocks
        self.walked: list[Seen] = []  # the arrays that blocks walk along
        self._layouts = layouts
        self._root: Expr | None = None  # no other job can compute it
        self._assigned: dict[Expr, list[IndexMap]] = defaultdict(list)

    def lower(self, roots: Sequence[Expr]) -> list[Expr]:
        """The formulas for expressions of the domain's shape."""
        self._root = roots[0] if len(roots) == 1 else None
        wanted = [(root, identity(root.shape)) for root in roots]
        rules: dict[Seen, Rule] = {}

        def children(seen: Seen) -> Sequence[Seen]:
            rules[seen] = self._rule(*seen)
            return rules[seen][0]

        return rewrite(wanted, lambda seen, args: rules[seen][1](*args), children)

    def _rule(self, expr: Expr, index_map: IndexMap) -> Rule:
        match expr.op:
            case Op.SOURCE:
                return (), lambda: node(Op.LOAD, (), expr.dtype, Load(expr.attr, index_map))
            case Op.CONCAT if within := _in_one_part(expr, index_map):
                return [within], _same
            case op if op is Op.MATERIALIZE or op in REARRANGEMENTS:
                if op is Op.COMPRESS:
                    self._shorten_blocks(expr, index_map[0].axis)
                return (), lambda: node(Op.LOAD, (), expr.dtype, Load(expr, index_map))
            case Op.INDEX:
                return (), lambda: _index(expr.attr, index_map)
            case Op.VIEW:
                return [self._shared(expr.args[0], compose(expr.attr, index_map))], _same
            case Op.GRID:
                for axis_map, length in zip(index_map, expr.attr, strict=True):
                    if axis_map.axis is not None:
                        self.domain.chunks[axis_map.axis] = min(
                            length, self.domain.chunks.get(axis_map.axis, length)
                        )
                return [(expr.args[0], index_map)], _same
            case Op.DENSE:
                return [(expr.args[0], index_map)], _same
            case Op.UPDATE:
                return self._update(expr, index_map)
            case Op.REDUCE:
                return self._reduce(expr, index_map)
            case Op.WHOLE | Op.SCAN | Op.WINDOW | Op.LIBRARY:
                return self._walk(expr, index_map)
            case Op.POWER if expr.dtype.kind == "i":
                return self._integer_power(expr, index_map)
        return [(arg, index_map) for arg in expr.args], lambda *args: expr.with_args(args, ())

    def _shorten_blocks(self, selected: Expr, axis: int | None) -> None:
        """A block of the few rows that a mask selects would otherwise span a vast part of the array."""
        count, whole = selected.shape[0], selected.args[0].shape
        if axis is not None and 4 * count < whole[0]:
            self.domain.chunks.setdefault(axis, max(SPANNED_BY_A_BLOCK * count // math.prod(whole), 1))

    def _shared(self, expr: Expr, index_map: IndexMap) -> Seen:
        """In ``x[a:b] += y``, `x` is wanted all along the axis, and again within the window."""
        wider = (p for p in self._assigned.get(expr, ()) if all(map(_extends, p, index_map)))
        return expr, next(wider, index_map)

    def _update(self, expr: Expr, index_map: IndexMap) -> Rule:
        base, value = expr.args
        inner, inside = [point(0)] * len(value.shape), []
        is_plain = math.prod(self._layouts.of(value).storage_chunks) == 1
        for seen, region in zip(index_map, expr.attr, strict=True):
            hits = locate(seen.source, region.source)
            if not hits:
                return [(base, index_map)], _same
            window = take(seen.window, hits)
            if region.axis is not None:
                source = indices_in(region.source, take(seen.source, hits))
                # One row or column is broadcast, which needs no tile of the block's size.
                is_broadcast = is_plain and len(window) == 1 < len(seen.window)
                inner[region.axis] = point(source[0]) if is_broadcast else AxisMap(seen.axis, source, window)
            if seen.axis is not None and window != seen.window:
                inside.append(_within(seen.axis, window))
        if not inside:
            return [(value, tuple(inner))], _same
        self._assigned[base].append(index_map)
        mask = reduce(operator.and_, inside)
        return [(base, index_map), (value, tuple(inner))], lambda old, new: where(mask, new, old)

    def _integer_power(self, expr: Expr, index_map: IndexMap) -> Rule:
        """Outside an assignment's window values mean nothing, and a negative exponent would raise."""

        def build(base: Expr, exponent: Expr) -> Expr:
            for axis, _, window in index_map:
                if axis is not None and len(window) != self.domain.shape[axis]:
                    exponent = where(_within(axis, window), exponent, 0)
            return node(Op.POWER, (base, exponent), expr.dtype)

        return [(arg, index_map) for arg in expr.args], build

    def _walk(self, expr: Expr, index_map: IndexMap) -> Rule:
        """Blocks walk along an axis if they can see and hold all of it. Otherwise a virtual source does."""
        is_library = expr.op is Op.LIBRARY
        [axis] = {expr.attr} if expr.op is Op.WHOLE else expr.attr.across if is_library else expr.attr.axes
        seen, domain = index_map[axis], self.domain
        is_seen = len(seen.source) == expr.shape[axis] and self._is_unmasked(index_map)
        is_seen &= seen.source.step > 0 or not is_library  # which cannot walk backwards
        layout = self._layouts.of(expr)
        if not (
            self.absorbing
            and is_seen
            and domain.walk(expr.shape, axis, index_map, layout, expr is self._root)
        ):
            return (), lambda: node(Op.LOAD, (), expr.dtype, Load(expr, index_map))
        if expr.op is Op.WHOLE:
            self.walked.append((expr, index_map))
            return [(expr.args[0], index_map)], _same
        self.absorbed.append(expr.attr.name if is_library else expr.op)
        how = {"axes": axes_of((seen,)), "reverse": seen.source.step < 0}
        attr = expr.attr._replace(**{"across": how["axes"]} if is_library else how)
        return [(arg, index_map) for arg in expr.args], lambda *args: node(expr.op, args, expr.dtype, attr)

    def _is_unmasked(self, index_map: IndexMap) -> bool:
        return all(p.axis is None or len(p.window) == self.domain.shape[p.axis] for p in index_map)

    def _reduce(self, expr: Expr, index_map: IndexMap) -> Rule:
        if not all(axis_map.source for axis_map in index_map):  # none of the result is seen
            return (), lambda: const(0, expr.dtype)
        axes, shape = expr.attr.axes, expr.args[0].shape
        placed, reduction = None, expr.attr.reduction
        is_library = isinstance(reduction, LibraryOp)
        trailing = range(len(shape) - reduction.trailing, len(shape)) if is_library else range(0)
        layouts = [self._layouts.of(arg) for arg in expr.args]
        # Whole slices of a product would leave no room in the block for its factors.
        suited = (
            not reduction.counts if is_library else not any(layout.is_library_result for layout in layouts)
        )
        suited = suited and all(index_map[k].source == range(shape[k]) for k in trailing)
        if (
            self.absorbing
            and suited
            and not isinstance(reduction, Segmented)
            and self._is_unmasked(index_map)
        ):
            layout = max(layouts, key=lambda each: each.weight)._replace(chunks=self._layouts.of(expr).chunks)
            placed = self.domain.absorb(
                shape, axes, index_map, layout, operand_axes(expr) if is_library else (), trailing
            )
        if placed is not None:
            self.absorbed.append(expr.attr.reduction.name)
            inner = tuple(
                along(placed[k], range(n)) if k in placed else index_map[k] for k, n in enumerate(shape)
            )
            if is_library and reduction.keeps_best:
                self.domain.keep_best(shape, axes, inner)
            return [(arg, inner) for arg in expr.args], lambda *args: _finished(expr, args, inner)

        # An earlier stage computes just the slices that are wanted.
        whole = {*axes, *trailing}
        chosen = [range(n) if k in whole else _ascending(index_map[k].source) for k, n in enumerate(shape)]
        selection = tuple(along(k, span) for k, span in enumerate(chosen))
        args = tuple(_selected(arg, selection, tuple(map(len, chosen))) for arg in expr.args)
        lengths = tuple(n if k in whole else len(chosen[k]) for k, n in enumerate(expr.shape))
        earlier = node(Op.REDUCE, args, expr.dtype, expr.attr, lengths)
        into = tuple(
            p if k in whole else p._replace(source=range(len(p.source))[:: -1 if p.source.step < 0 else 1])
            for k, p in enumerate(index_map)
        )
        return (), lambda: node(Op.LOAD, (), expr.dtype, Load(earlier, into))


def _in_one_part(joined: Expr, index_map: IndexMap) -> Seen | None:
    """The part of a join, if there is one, that holds all that is seen."""
    axis, start = joined.attr, 0
    span = index_map[axis].source
    for part in joined.args if span else ():
        if start <= min(span[0], span[-1]) <= max(span[0], span[-1]) < start + part.shape[axis]:
            moved = index_map[axis]._replace(source=range(span.start - start, span.stop - start, span.step))
            return part, (*index_map[:axis], moved, *index_map[axis + 1 :])
        start += part.shape[axis]
    return None


def _selected(x: Expr, index_map: IndexMap, shape: Shape) -> Expr:
    """A view of a view is made one, so that `operand_axes` sees what it is broadcast along."""
    return (
        view(x.args[0], compose(x.attr, index_map), shape)
        if x.op is Op.VIEW and shape != x.shape
        else view(x, index_map, shape)
    )


def operand_axes(expr: Expr) -> list[Axes]:
    """The axes along which each input of a `reduce` node varies, and then its state."""
    shape = expr.args[0].shape
    long = frozenset(k for k, n in enumerate(shape) if n != 1)
    return [*(axes_of(x.attr) if x.op is Op.VIEW else long for x in expr.args), long - set(expr.attr.axes)]


def folded(
    expr: Expr, inputs: Sequence[Expr], index_map: IndexMap, stepwise: bool = False
) -> tuple[list[Expr], Axes, Traced]:
    """The state of a `reduce` node within a block, the domain's axes that it folds, and its programs."""
    reduced = [index_map[k] for k in expr.attr.axes]
    strides = dense_strides(tuple(len(axis_map.source) for axis_map in reduced))
    position = _index(Affine(0, tuple(enumerate(strides))), tuple(reduced))
    axes, programs = axes_of(tuple(reduced)), traced(expr, stepwise=stepwise)
    if isinstance(expr.attr.reduction, LibraryOp):
        programs = programs.placed(axes, axes_of(index_map[-1:]))
    return programs.folded(inputs, axes, position), axes, programs


def _finished(expr: Expr, inputs: Sequence[Expr], index_map: IndexMap) -> Expr:
    state, _, programs = folded(expr, inputs, index_map)
    return programs.finished(state)


def _same(expr: Expr) -> Expr:
    return expr


def _ascending(positions: range) -> range:
    return positions if positions.step > 0 else positions[::-1]


def _extends(wide: AxisMap, narrow: AxisMap) -> bool:
    hits = locate(wide.window, narrow.window)
    return (
        wide.axis == narrow.axis
        and len(hits) == len(narrow.window)
        and take(wide.source, hits) == narrow.source
    )


def _past_start(axis: int, window: range) -> Expr:
    """How far a position on `axis` is past the start of `window`."""
    return node(Op.INDEX, (), I64, Affine(0, ((axis, 1),))) - scalar(window.start, I64)


def _within(axis: int, window: range) -> Expr:
    past = _past_start(axis, window)
    inside = (past >= 0) & (past <= scalar(window[-1] - window.start, I64))
    if window.step & (window.step - 1):
        return inside & equal(past // scalar(window.step, I64) * scalar(window.step, I64), past)
    return inside if window.step == 1 else inside & equal(past & scalar(window.step - 1, I64), 0)


def _index(index: Affine, index_map: IndexMap) -> Expr:
    """An index over an array's axes, in terms of the domain's."""
    offset, terms, uneven = index.offset, [], []
    for k, step in index.steps:
        axis, source, window = index_map[k]
        offset += step * source.start
        if axis is None or len(source) <= 1:
            continue
        if window.step == 1 and not window.start:
            terms.append((axis, step * source.step))
        else:
            uneven.append(
                _past_start(axis, window) // scalar(window.step, I64) * scalar(step * source.step, I64)
            )
    return sum(uneven, node(Op.INDEX, (), I64, Affine(offset, tuple(sorted(terms)))))
