"""The windows of an array as more axes of it, and reductions over those axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from ndfold.forms.monoids import Monoid, monoid_of
from ndfold.forms.runs import positions_along, sliced
from ndfold.forms.selections import by_mask
from ndfold.forms.shifts import by_shifts
from ndfold.forms.windows import SlidingWindows
from ndfold.ir.indexing import IndexMap, Shape, identity, point, volume
from ndfold.ir.node import Expr, node, view, where
from ndfold.ir.operations import indexed, squeeze, transpose
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import arrays_in, windows, with_leaves_changed
from ndfold.ir.rewriting import substituted
from ndfold.reductions.apply import Form, reduced
from ndfold.reductions.conditions import FirstIndex, LastIndex
from ndfold.reductions.declaration import Reduction, traced
from ndfold.reductions.extremes import ArgMax

SMALL_WINDOW = 9  # elements; to visit each of no more is as quick as a walk
_GIVE_POSITIONS = (ArgMax, FirstIndex, LastIndex)


def window_view(x: Expr, axis: int, length: int) -> Expr:
    """The windows along `axis` that lie wholly within `x`, with their elements along a new last axis."""
    others = [k for k in range(len(x.shape) + 1) if k != axis + 1]
    return transpose(windows(x, axis, x.shape[axis] - length + 1, length), [*others, axis + 1])


class _Step(NamedTuple):
    """Windows of `length` along `axis`, and the view of them that has this `shape`."""

    axis: int
    length: int
    seen: IndexMap
    shape: Shape  # with length 1 along the axes that are reduced

    def viewed(self, results: Expr) -> Expr:
        """Takes the result of the window that ends at each element."""
        complete = sliced(results, self.axis, self.length - 1, None)
        return view(indexed(complete, (*[slice(None)] * (self.axis + 1), None)), self.seen, self.shape)


def reduced_along(
    reduction: Reduction, inputs: Sequence[Expr], mask: Expr | None, axis: Any, keepdims: bool
) -> Expr:
    """As `reduced`, but it does not gather windows, stacks and selections where it can take them in place."""
    if isinstance(axis, Form):
        return reduced(reduction, inputs, mask, axis, keepdims)
    result = reduced(reduction, inputs, mask, axis, keepdims=True)
    axes = result.attr.axes
    if volume(result.args[0].shape, axes) > SMALL_WINDOW and (found := unwindowed(result.args, axes)):
        operands, steps = found
        if not traced(result).positional:
            result = _by_windows(result, operands, steps)
        elif len(steps) == 1 and isinstance(reduction, _GIVE_POSITIONS):  # these count from a window's start
            starts = steps[0].viewed(
                positions_along(operands[0].shape, steps[0].axis) - (steps[0].length - 1)
            )
            found_at = _by_windows(result, operands, steps)
            result = where(found_at < 0, found_at, found_at - starts)
    elif (shifted := by_shifts(result)) is not None:
        result = shifted
    elif (masked := by_mask(result)) is not None:
        result = masked
    return result if keepdims else squeeze(result, axes)


def unwindowed(operands: Sequence[Expr], axes: Sequence[int]) -> tuple[Sequence[Expr], list[_Step]] | None:
    """If each of `axes` is that of windows: the operands before any were taken, and the steps from there."""
    if not axes:
        return operands, []
    if bare := {x: _as_a_view(x) for x in arrays_in(operands) if x.op is Op.WINDOWS}:
        operands = substituted(operands, bare)
    arrays = arrays_in(operands)
    if not arrays or any(x.op is not Op.VIEW or x.args[0].op is not Op.WINDOWS for x in arrays):
        return None
    seen, made = arrays[0].attr, arrays[0].args[0]
    axis, length = made.attr.axis, made.shape[made.attr.axis + 1]
    inner = [k for k, p in enumerate(seen) if p.axis in axes and p.source == range(made.shape[k])]
    is_alike = all((x.attr, x.args[0].attr, x.args[0].shape) == (seen, made.attr, made.shape) for x in arrays)
    overlaps = len(seen[axis].source) > 1 and 2 * abs(seen[axis].source.step) < length
    if not (is_alike and overlaps and len(inner) == len(axes) and axis + 1 in inner and axis not in inner):
        return None

    def before(x: Expr) -> Expr:
        return x.args[0].args[0] if x in arrays else view(x.args[0], x.attr, made.args[0].shape)

    others = [k - (k > axis) for k in inner if k != axis + 1]
    if (found := unwindowed(with_leaves_changed(operands, [], before), others)) is None:
        return None
    shape = tuple(1 if k in axes else n for k, n in enumerate(operands[0].shape))
    seen = tuple(point(0) if k in inner else p for k, p in enumerate(seen))
    return found[0], [*found[1], _Step(axis, length, seen, shape)]


def _as_a_view(x: Expr) -> Expr:
    """Windows along the last axis need no transpose, so they come without one."""
    return node(Op.VIEW, (x,), x.dtype, identity(x.shape), x.shape)


def _by_windows(reduce: Expr, operands: Sequence[Expr], steps: Sequence[_Step]) -> Expr:
    """Each step but the last gives states, which are the next one's elements."""
    reduction, axes, masked = reduce.attr
    inputs = operands[: len(operands) - masked]
    monoid = monoid_of(reduction, inputs, masked, volume(reduce.args[0].shape, axes))

    def monoid_for(step: _Step, field: int | None, masked: bool) -> Monoid:
        chosen = monoid if step is steps[0] else monoid.of_states()
        if masked and not (step is steps[0] and reduce.attr.masked):  # a very long window needs one
            chosen = chosen.with_mask()
        return chosen if field is None else chosen.field(field)

    for step in steps:
        shape = operands[0].shape
        form = SlidingWindows(shape, step.axis, step.length - 1, 0, None)
        given = [*operands, positions_along(shape, step.axis)]
        fields = [None] if step is steps[-1] else range(len(monoid.identity))
        operands = [step.viewed(form.applied(partial(monoid_for, step, n), given, masked)) for n in fields]
        masked = False
    return operands[0]
