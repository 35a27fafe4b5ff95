"""Moving a list of positions, or a reshape, down an expression toward the stored arrays.

Work beneath a `REGROUP` runs once for each stretch of positions that is read. Above it, it runs once for a
block, and fuses. So ``(x / norm(x))[rows]`` becomes ``x[rows] / norm(x[rows])``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ndfold.ir.attributes import Positions, Regroup, Windows
from ndfold.ir.indexing import Shape, along, axes_of, checked_shape, compose, identity
from ndfold.ir.node import Expr, as_one_view, node, view
from ndfold.ir.ops import ELEMENTWISE, Op
from ndfold.ir.rewriting import rewrite, walk

SHORT_LIST = 8  # a list is short if its axis is so many times as long
# A list moves down to at most so many arrays, or if it is short so many, since each is then read by itself.
MOST_TAKEN, MOST_TAKEN_BY_FEW = 4, 32
MOST_LISTED = 2**20  # positions that a rule works out
SHORTEST_RUN = 2**8  # positions. Where the reader cannot take them, each run costs a call from Python

Step = tuple[Expr, Regroup]
Rule = tuple[Sequence[Step], Callable[..., Expr]]  # what to regroup first, and what to make of that


def regroup_node(x: Expr, how: Regroup) -> Expr:
    """`x` regrouped where it stands."""
    return node(Op.REGROUP, (x,), x.dtype, how, _shape(x, how))


def regrouped(x: Expr, how: Regroup) -> Expr:
    """The same values as `regroup_node`, with the regrouping as far down as is worthwhile."""
    if x.sparse:
        return regroup_node(x, how)
    x = as_one_view(x)  # or each reshape in a loop would walk all of them
    rule = cache(_Rules().of)

    def below(step: Step) -> Sequence[Step]:
        return found[0] if (found := rule(*step)) else ()

    leaves = [each for each, way in walk([(x, how)], below) if rule(each, way) is None]
    if how.listed is None:
        is_worthwhile = len(leaves) <= 1 and all(_viewed(each).op is Op.SOURCE for each in leaves)
    else:
        is_worthwhile = len(leaves) <= (MOST_TAKEN_BY_FEW if is_short(how) else MOST_TAKEN)

    def build(step: Step, args: list[Expr]) -> Expr:
        return found[1](*args) if (found := rule(*step)) else regroup_node(*step)

    return rewrite([(x, how)], build, below)[0] if is_worthwhile else regroup_node(x, how)


class _Rules:
    def __init__(self) -> None:
        self._within = cache(_within)  # equal lists are one object, so that what they take is read once

    def of(self, x: Expr, how: Regroup) -> Rule | None:
        """How a regrouping passes through a node, if it does."""
        shape, start, added = _shape(x, how), how.start, len(how.new) - len(how.old)
        if x.op in ELEMENTWISE:
            return [(arg, how) for arg in x.args], lambda *args: x.with_args(args, shape)
        if x.op is Op.VIEW:
            return self._of_view(x, how, shape)
        if how.listed is None or len(how.old) != 1:
            return None
        steps = [(arg, how) for arg in x.args]
        if x.op is Op.SOURCE:
            return _of_source(x, how)
        if x.op is Op.CONCAT and x.attr != start:
            axis = x.attr + added * (x.attr > start)
            return steps, lambda *args: node(Op.CONCAT, args, x.dtype, axis, shape)
        if x.op is Op.REGROUP:
            return _of_regroup(x.args[0], x.attr, how)
        if x.op is Op.WINDOWS:
            return _of_windows(x, how)
        if x.op is Op.COMPRESS and not start:
            return _of_selection(x, how)
        if added or not is_short(how):
            return None
        if x.op is Op.UPDATE:
            return _of_update(x, how)
        if _keeps(x, start):
            return steps, lambda *args: x.with_args(args, shape)
        return None

    def _of_view(self, x: Expr, how: Regroup, shape: Shape) -> Rule | None:
        [arg], changed = x.args, range(how.start, how.start + len(how.old))
        added = len(how.new) - len(how.old)
        moved = [
            p if p.axis is None or p.axis < changed.stop else p._replace(axis=p.axis + added) for p in x.attr
        ]
        if axes_of(x.attr).isdisjoint(changed):  # it is the same all along them, as a vector of means is
            return (), lambda: view(arg, tuple(moved), shape)
        if arg.op is Op.VIEW:
            return [(_without_inner_view(x), how)], _same
        is_broadcast = len(axes_of(x.attr)) < sum(n > 1 for n in x.shape)
        # A broadcast stays on top if it can, since it tells the planner how small an operand's tiles are.
        if arg.op in ELEMENTWISE and not (how.listed and len(changed) == 1 and is_broadcast):
            steps = [(view(each, x.attr, x.shape), how) for each in arg.args]
            return steps, lambda *args: arg.with_args(args, shape)
        if how.listed is None or len(changed) != 1:
            return None
        [k] = [k for k, p in enumerate(x.attr) if p.axis == how.start]
        inner = Regroup(k, (arg.shape[k],), how.new, self._within(how.listed, x.attr[k].source))
        is_slice = not is_broadcast and math.prod(x.shape) < math.prod(arg.shape)
        is_dealt = arg.op is Op.CONCAT and is_short(inner)  # by the planner, to the join's parts
        if is_slice and not is_dealt and self.of(arg, inner) is None:  # an exchange then moves only the slice
            return None
        listed = [along(how.start + j, range(n)) for j, n in enumerate(how.new)]
        return [(arg, inner)], lambda taken: view(taken, (*moved[:k], *listed, *moved[k + 1 :]), shape)


def _of_regroup(x: Expr, first: Regroup, how: Regroup) -> Rule | None:
    """Two lists along one axis make one. Otherwise the slower axis goes beneath, to be read by rows."""
    assert how.listed is not None
    if how.start in range(first.start, first.start + len(first.new)):
        if first.listed is None or len(first.new) > 1:
            return None
        both = Positions(first.listed.values[how.listed.values])
        return [(x, how._replace(old=first.old, listed=both))], _same
    is_later = how.start >= first.start
    inner = how._replace(start=how.start + is_later * (len(first.old) - len(first.new)))
    outer = first._replace(start=first.start + (not is_later) * (len(how.new) - 1))
    if not first.old or _stride(x, inner.start) < _stride(x, first.start):
        return None
    return [(x, inner)], lambda taken: regroup_node(taken, outer)


def _of_source(x: Expr, how: Regroup) -> Rule | None:
    """Runs of consecutive rows of a raw file, as in a batch of tokens, are a shorter list of windows."""
    assert how.listed is not None
    listed, run = how.listed.values, how.new[-1] if how.new else 0
    if how.start or listed.ndim < 2 or run < SHORTEST_RUN or not x.attr.is_raw:
        return None
    if (listed[..., -1] - listed[..., 0] != run - 1).any() or (listed[..., 1:] <= listed[..., :-1]).any():
        return None
    count = x.shape[0] - run + 1
    windows = node(Op.WINDOWS, (x,), x.dtype, Windows(0, 0, 1), (count, run, *x.shape[1:]))
    return (), lambda: regroup_node(windows, Regroup(0, (count,), how.new[:-1], Positions(listed[..., 0])))


def _of_update(x: Expr, how: Regroup) -> Rule | None:
    """An assignment to every position along the listed axis, as to a column."""
    (base, value), region, [count] = x.args, x.attr, how.new
    axis, span, _ = region[how.start]
    if axis is None or span != range(how.old[0]):
        return None
    region = (*region[: how.start], along(axis, range(count)), *region[how.start + 1 :])
    steps = [(base, how), (value, how._replace(start=axis))]
    return steps, lambda *args: node(Op.UPDATE, args, x.dtype, region, _shape(x, how))


def _of_windows(x: Expr, how: Regroup) -> Rule | None:
    """Listed windows are a list of their elements. Beyond either end, a window repeats the nearest one."""
    assert how.listed is not None
    [whole], (axis, start, step) = x.args, x.attr
    if how.start != axis or how.listed.values.size * x.shape[axis + 1] > MOST_LISTED:
        return None
    positions = start + step * how.listed.values[..., None] + np.arange(x.shape[axis + 1])
    listed = Positions(positions.clip(0, whole.shape[axis] - 1))
    return [(whole, Regroup(axis, (whole.shape[axis],), positions.shape, listed))], _same


def _of_selection(x: Expr, how: Regroup) -> Rule | None:
    """Listed rows of what a mask selects are rows of the whole, if the mask's values are at hand."""
    assert how.listed is not None
    (rows, mask, totals), run, listed = x.args, x.attr, how.listed.values[..., None]
    flags = getattr(mask.attr, "values", None) if mask.op is Op.SOURCE else None
    if not isinstance(flags, np.ndarray) or listed.size * run > MOST_LISTED:
        return None
    before = totals.attr.values
    runs = np.searchsorted(before, listed, "right") - 1
    counts = before[runs] + flags.take(runs * run + np.arange(run), mode="clip").cumsum(-1)
    positions = runs[..., 0] * run + (counts > listed).argmax(-1)
    return [(rows, how._replace(old=rows.shape[:1], listed=Positions(positions)))], _same


def _stride(x: Expr, axis: int) -> int:
    """That of a stored array, or else a number that puts its axes in C order."""
    if (stored := _viewed(x)).op is not Op.SOURCE:
        return -axis
    seen = x.attr if x.op is Op.VIEW else identity(x.shape)
    return sum(abs(stride) for stride, p in zip(stored.attr.strides, seen, strict=True) if p.axis == axis)


def _shape(x: Expr, how: Regroup) -> Shape:
    return checked_shape((*x.shape[: how.start], *how.new, *x.shape[how.start + len(how.old) :]), itemsize=0)


def is_short(how: Regroup) -> bool:
    return how.listed is not None and SHORT_LIST * how.listed.values.size <= how.old[0]


def _keeps(x: Expr, axis: int) -> bool:
    """Whether it does the same work at each position along an axis, with no regard to the others."""
    match x.op:
        case Op.REDUCE:  # ranks and bins lie along the last axes
            return axis not in x.attr.axes and axis < len(x.shape) - getattr(x.attr.reduction, "trailing", 0)
        case Op.SCAN | Op.WINDOW:
            return axis not in x.attr.axes
        case Op.LIBRARY:
            return axis not in x.attr.across
        case Op.WHOLE:
            return bool(axis != x.attr)
        case Op.INDEX:
            return axis not in dict(x.attr.steps)
    return False


def _within(listed: Positions, span: range) -> Positions:
    """Positions in a slice, as positions in what it is a slice of."""
    return listed if (span.start, span.step) == (0, 1) else Positions(span.start + span.step * listed.values)


def _without_inner_view(x: Expr) -> Expr:
    [inner] = x.args
    return view(inner.args[0], compose(inner.attr, x.attr), x.shape)


def _viewed(x: Expr) -> Expr:
    return x.args[0] if x.op is Op.VIEW else x


def _same(x: Expr) -> Expr:
    return x
