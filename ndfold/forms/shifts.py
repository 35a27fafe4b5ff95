"""A reduction over a few elements of each window, or a few stacked arrays, as elementwise work on views.

Shifted views share one tile with a halo, and no window or stack is ever copied out.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

from ndfold.forms.monoids import on_arrays
from ndfold.ir.dtypes import I64
from ndfold.ir.folds import FOLDS
from ndfold.ir.indexing import IndexMap, Shape, along, compose, identity, point
from ndfold.ir.node import Expr, broadcast, const, view
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction, trace
from ndfold.ir.rearranging import arrays_in, with_leaves_changed
from ndfold.reductions.declaration import traced


class _Limit(NamedTuple):
    shifts: int  # at the most
    instructions: int  # at the most, in the fold of all the elements
    elements: int  # of the result, at the least


# Compiling takes longer with each shift and instruction, and only a large result repays it.
LIMITS = _Limit(16, 800, 2**16), _Limit(64, 400, 2**20)


def by_shifts(result: Expr) -> Expr | None:
    """What a `REDUCE` gives, if it is over small windows of stored values or over a short stack."""
    axes, operands = result.attr.axes, result.args
    spans = [range(n if axis in axes else 1) for axis, n in enumerate(operands[0].shape)]
    count = math.prod(map(len, spans))
    if count < 2 or result.sparse or not (_has_windows(operands) or _is_stacked(operands, axes)):
        return None
    programs, size = traced(result), math.prod(result.shape)
    code = count * len(programs.fold.instructions)
    if not any(
        count <= each.shifts and code <= each.instructions and size >= each.elements for each in LIMITS
    ):
        return None
    elements = []
    for place in itertools.product(*spans):
        seen = tuple(point(place[k]) if k in axes else along(k, range(n)) for k, n in enumerate(result.shape))
        elements.append(with_leaves_changed(operands, [], partial(_viewed, seen=seen, shape=result.shape)))
        if _has_windows(elements[-1]):
            return None
    given: list[Sequence[Expr]] = list(zip(*elements, strict=True))
    state = programs.fold.call(given, partial(_for_each_element, count))
    [value] = programs.finish.call([field[0] for field in state], on_arrays)
    return broadcast(value, result.shape)


def _for_each_element(count: int, instruction: Instruction, args: list[Sequence[Expr]]) -> Sequence[Expr]:
    """One value of a tile's fold, as an array for each of the tile's `count` elements."""
    each = list(zip(*args, strict=True)) or [()] * count
    match instruction.op:
        case Op.POSITION:
            return [const(n, I64) for n in range(count)]
        case Op.SIZE:
            return [const(count, I64)] * count
        case Op.FOLD:
            combine = trace(FOLDS[instruction.attr.name].combine, *[x.dtype for x in each[0]] * 2)
            parts = reduce(lambda a, b: tuple(combine.call([*a, *b], on_arrays)), each)
            return [parts[instruction.attr.part]] * count
    values = {given: on_arrays(instruction, list(given)) for given in set(each)}
    return [values[given] for given in each]


def _has_windows(formulas: Sequence[Expr]) -> bool:
    return any((x.args[0] if x.op is Op.VIEW else x).op is Op.WINDOWS for x in arrays_in(formulas))


def _is_stacked(formulas: Sequence[Expr], axes: Sequence[int]) -> bool:
    seen = ((x.args[0], x.attr) if x.op is Op.VIEW else (x, identity(x.shape)) for x in arrays_in(formulas))
    return any(x.op is Op.CONCAT and index_map[x.attr].axis in axes and not x.sparse for x, index_map in seen)


def _viewed(x: Expr, seen: IndexMap, shape: Shape) -> Expr:
    """A view of `x`, in which one element of each window is a slice of what the windows are of."""
    if x.op is Op.VIEW:
        return _viewed(x.args[0], compose(x.attr, seen), shape)
    if x.op is Op.WINDOWS:
        (axis, start, step), [whole] = x.attr, x.args
        windows, element = seen[axis : axis + 2]
        is_inside = (start, step) == (0, 1) and x.shape[axis] + x.shape[axis + 1] - 1 <= whole.shape[axis]
        if element.axis is None and is_inside and _is_only_moved(whole):
            span, shift = windows.source, element.source[0]
            moved = windows._replace(source=range(span.start + shift, span.stop + shift, span.step))
            return _viewed(whole, (*seen[:axis], moved, *seen[axis + 2 :]), shape)
    return view(x, seen, shape)


def _is_only_moved(x: Expr) -> bool:
    """Whether to take its elements several times repeats no arithmetic."""
    while x.op in (Op.VIEW, Op.CAST, Op.GRID, Op.WINDOWS):
        x = x.args[0]
    return x.op in (Op.SOURCE, Op.CONCAT, Op.REGROUP)
