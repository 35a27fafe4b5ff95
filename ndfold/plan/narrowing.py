"""Computing only the part of an earlier result that is wanted.

Lowering takes a slice down to the sources, but it stops at a virtual source and at a materialized array.
What those need from earlier stages would be computed whole, even for one column of the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ndfold.ir.indexing import Box, along, as_slice, footprint
from ndfold.ir.node import Expr, broadcast, const, node
from ndfold.ir.operations import indexed
from ndfold.ir.ops import ELEMENTWISE, Op
from ndfold.ir.rearranging import REARRANGEMENTS
from ndfold.ir.rewriting import nodes, rewrite
from ndfold.reductions.declaration import LibraryOp

_HIDE_SLICES = {Op.WHOLE, *REARRANGEMENTS}
_NOTHING = (range(0),)
LARGEST_SHARE = 0.5  # a larger part is not worth cutting out


def wanted_boxes(roots: Sequence[Expr]) -> dict[Expr, Box]:
    """For each node, a box that holds all of it that is computed."""
    return _wanted(nodes(*roots), roots)[0]


def _wanted(order: Sequence[Expr], roots: Sequence[Expr]) -> tuple[dict[Expr, Box], dict[Expr, Box]]:
    """That, and the boxes of the earlier results that are worth cutting out."""
    wanted, hidden, parts = {x: _all(x) for x in roots}, set[Expr](), dict[Expr, Box]()
    for x in reversed(order):
        box = wanted[x]
        if x.op is Op.MATERIALIZE or (x.op is Op.REDUCE and x in hidden):
            if math.prod(map(len, box)) <= LARGEST_SHARE * math.prod(x.shape):
                parts[x] = box
            else:
                box = _all(x)
        if x.op in _HIDE_SLICES or (x in hidden and x.op not in (Op.MATERIALIZE, Op.REDUCE)):
            hidden.update(x.args)
        needs = _needs(x, box) if all(box) else [_NOTHING] * len(x.args)
        for arg, need in zip(x.args, needs, strict=True):
            wanted[arg] = _hull(need, wanted.get(arg, need))
    return wanted, parts


def narrowed(roots: Sequence[Expr]) -> list[Expr]:
    """Equal expressions, in which such results are zero outside the box that is wanted of them."""
    order = nodes(*roots)
    if not any(x.op in _HIDE_SLICES or (x.op is Op.MATERIALIZE and x.attr) for x in order):
        return list(roots)
    _, parts = _wanted(order, roots)

    def rule(x: Expr, args: list[Expr]) -> Expr:
        if (box := parts.get(x)) is None:
            return x.with_args(args)
        zeros, key = broadcast(const(0, x.dtype), x.shape), tuple(map(as_slice, box))
        if not all(box):
            return zeros
        if x.op is Op.MATERIALIZE:
            part = x.with_args([indexed(args[0], key)], tuple(map(len, box)))
        else:
            part = indexed(x.with_args(args), key)
        return node(Op.UPDATE, (zeros, part), x.dtype, tuple(map(along, range(len(box)), box)), x.shape)

    return rewrite(roots, rule) if parts else list(roots)


def _all(x: Expr) -> Box:
    return tuple(map(range, x.shape))


def _hull(a: Box, b: Box) -> Box:
    """The least gapless box that holds both."""
    if not (all(a) and all(b)):
        return a if all(a) and not all(b) else b
    return tuple(range(min(p[0], q[0]), max(p[-1], q[-1]) + 1) for p, q in zip(a, b, strict=True))


def _needs(x: Expr, box: Box) -> list[Box]:
    """For each argument, a box that holds all of it that is computed in order to give this box of `x`."""

    def with_spans(start: int, stop: int, *spans: range) -> Box:
        return (*box[:start], *spans, *box[stop:])

    if x.op in ELEMENTWISE or x.op in (Op.GRID, Op.DENSE, Op.MATERIALIZE):
        return [box] * len(x.args)
    match x.op:
        case Op.VIEW:
            return [footprint(x.attr, box)]
        case Op.REDUCE:
            reduction, shape = x.attr.reduction, x.args[0].shape
            kept = range(len(shape) - (reduction.trailing if isinstance(reduction, LibraryOp) else 0))
            spans = (box[k] if k in kept and k not in x.attr.axes else range(n) for k, n in enumerate(shape))
            return [tuple(spans)] * len(x.args)
        case Op.WHOLE:
            # A scan of earlier results, with no formula around it, can take zeros after what is wanted.
            scan = x.args[0]
            is_bare = scan.op is Op.SCAN and all(
                a.op is Op.MATERIALIZE for a in scan.args[len(scan.attr.identity) :]
            )
            return [with_spans(x.attr, x.attr + 1, range(box[x.attr].stop if is_bare else x.shape[x.attr]))]
        case Op.SCAN | Op.WINDOW:
            [axis] = x.attr.axes
            stop = box[axis].stop if x.op is Op.SCAN else x.shape[axis]
            return [with_spans(axis, axis + 1, range(stop))] * len(x.args)
        case Op.LIBRARY:
            [axis] = x.attr.across
            return [with_spans(axis, axis + 1, range(x.shape[axis]))] * len(x.args)
        case Op.WINDOWS:
            axis, start, step = x.attr
            ends = (start + box[axis][end] * step + box[axis + 1][end] for end in (0, -1))
            first, last = (min(max(end, 0), x.args[0].shape[axis] - 1) for end in ends)
            return [with_spans(axis, axis + 2, range(first, last + 1))]
        case Op.STITCH:
            axis, _, step = x.attr
            runs = range(box[axis][0] // step, box[axis][-1] // step + 1)
            return [with_spans(axis, axis + 1, runs, range(x.args[0].shape[axis + 1]))]
        case Op.REGROUP:
            start, old, new, _ = x.attr
            return [with_spans(start, start + len(new), *map(range, old))]
        case Op.LOOKUP:
            table, index = x.args
            return [(range(table.shape[0]), *box[len(index.shape) :]), box[: len(index.shape)]]
        case Op.CONCAT:
            needs, span, start = [], box[x.attr], 0
            for part in x.args:
                own = range(part.shape[x.attr])[max(span.start - start, 0) : max(span.stop - start, 0)]
                needs.append(with_spans(x.attr, x.attr + 1, own))
                start += part.shape[x.attr]
            return needs
    return [*map(_all, x.args)]
