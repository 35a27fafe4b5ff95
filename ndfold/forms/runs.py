"""Cutting a long axis into runs, each of which a block can hold whole, and walk along.

Nothing here may depend on workers or memory: the runs fix a result's bits.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ndfold.ir.attributes import Affine, Windows
from ndfold.ir.dtypes import I32, I64
from ndfold.ir.functions import clip
from ndfold.ir.indexing import Shape, volume
from ndfold.ir.node import Expr, cast, node, scalar
from ndfold.ir.operations import indexed
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import windows, with_leaves_changed
from ndfold.plan.domain import LARGE_BLOCK
from ndfold.plan.layout import LARGEST_WALK, WALKED_RUN, Layouts
from ndfold.plan.resident import is_on_device

FEWEST_LANES = 4  # a walk with fewer waits for each merge before it can start the next
USUAL_LANES = 16
SHORT_AXIS = 2**13  # is walked whole even so
SHORTEST_RUN = 2**11  # along the fastest axis. Sixteen of them, walked together, stay in the cache
DEVICE_AXIS = 2**20  # the longest that a device walks whole. Beside more, a block would have too few lanes


class Room(NamedTuple):
    """What a block can hold of one axis of some data."""

    is_whole: bool  # all of it
    usual: int  # the length of a run that makes a block of the usual size
    long: int  # of one that makes a large block
    longest: int  # of one that makes the largest block, with as little as can be beside the axis
    unit: int  # runs should be multiples of this, the length of a stored chunk


def room_along(operands: Sequence[Expr], axis: int, least: int = 1) -> Room:
    """A block that must hold at `least` so much of the axis may have to cut stored chunks."""
    shape, layouts = operands[0].shape, Layouts()
    layout = max(map(layouts.of, operands), key=lambda each: each.weight)
    others = [k for k in range(len(shape)) if k != axis]
    faster = volume(shape, [k for k in others if 0 < layout.strides[k] < layout.strides[axis]])
    chunk = math.prod(min(layout.storage_chunks[k], shape[k]) for k in others)
    unit, n = min(layout.storage_chunks[axis], shape[axis]), shape[axis]
    if chosen := layout.chunks[axis]:
        return Room(chosen >= n, chosen, chosen, 2 * chosen, 1)
    if n <= DEVICE_AXIS and is_on_device(operands):
        return Room(True, n, n, n, 1)
    if chunk * max(least, unit) > max(LARGEST_WALK, chunk * unit):
        chunk, faster = 1, max(faster, chunk)
    across = chunk if chunk > 1 else min(faster, WALKED_RUN)  # what a block should have beside the axis
    has_lanes = volume(shape, others) >= FEWEST_LANES or n <= SHORT_AXIS
    fits = n * max(across, FEWEST_LANES) <= (LARGEST_WALK // 2 if chunk > 1 else LARGE_BLOCK)
    long = LARGEST_WALK // 2 // max(across, USUAL_LANES)
    longest = LARGEST_WALK // max(chunk, min(faster, WALKED_RUN // 8), USUAL_LANES)
    usual = min(LARGE_BLOCK // across, SHORTEST_RUN)
    return Room(n == unit or (has_lanes and fits), usual, long, longest, unit if chunk > 1 else 1)


class Runs(NamedTuple):
    """`axis` as two: `count` runs of `length` positions, each with so many more `before` and `after` it."""

    axis: int
    count: int  # type: ignore[assignment]
    length: int
    before: int = 0
    after: int = 0

    @property
    def extended(self) -> int:
        return self.before + self.length + self.after

    def shape_of(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], self.count, self.extended, *shape[self.axis + 1 :])

    def cut(self, operands: Sequence[Expr], inputs: int, shift: int = 0) -> list[Expr]:
        """A reduction's operands in runs. A mask that is made from the `inputs` before it reads no more."""

        def in_runs(x: Expr) -> Expr:
            if x is positions_along(x.shape, self.axis):
                return self.positions(x.shape, shift)
            return windows(x, self.axis, self.count, self.extended, shift - self.before, self.length)

        return with_leaves_changed(operands, operands[:inputs], in_runs)

    def positions(self, shape: Shape, shift: int = 0) -> Expr:
        """Where each element of each run is along the axis, or would be if that went on."""
        steps = Affine(shift - self.before, ((self.axis, self.length), (self.axis + 1, 1)))
        return node(Op.INDEX, (), I64, steps, self.shape_of(shape))

    def within(self, shape: Shape, low: int, high: int, shift: int = 0) -> Expr:
        """Whether each of `positions` is from `low` up to `high`. Only 32 bits are compared for each."""
        shape = self.shape_of(shape)
        first = positions_along(shape, self.axis) * scalar(self.length, I64) + scalar(
            shift - self.before, I64
        )
        place = positions_along(shape, self.axis + 1)
        ends = [clip(scalar(end, I64) - first, 0, scalar(self.extended, I64)) for end in (low, high)]
        place, start, stop = (cast(x, I32 if self.extended < 2**31 else I64) for x in (place, *ends))
        return (place >= start) & (place < stop)

    def joined(self, x: Expr, shape: Shape) -> Expr:
        """The array of this shape whose runs `x` holds."""
        return node(Op.STITCH, (x,), x.dtype, Windows(self.axis, -self.before, self.length), shape)


def whole_along(x: Expr, axis: int) -> Expr:
    return node(Op.WHOLE, (x,), x.dtype, axis, x.shape)


def sliced(x: Expr, axis: int, start: int | None, stop: int | None, step: int | None = None) -> Expr:
    return indexed(x, (*[slice(None)] * axis, slice(start, stop, step)))


def positions_along(shape: Shape, axis: int) -> Expr:
    return node(Op.INDEX, (), I64, Affine(0, ((axis, 1),)), shape)
