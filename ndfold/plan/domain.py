"""The space that a job runs over, and which reductions fit inside its blocks.

Nothing here may depend on workers, thresholds or memory: these choices fix a result's bits.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from ndfold.ir.indexing import MAX_RANK, Axes, IndexMap, Shape, axes_of, volume
from ndfold.plan.layout import Layout

# The most that a block grows to, in elements, to hold whole slices. Vocabularies are smaller.
LARGE_BLOCK = 2**20
# The most that it grows to for the sake of several stored chunks at once.
JOINT_BLOCK = 2**23
_ROWS = 64  # with fewer, BLAS waits for memory
FOLDED_PER_KEPT = 8  # to keep the best k scores, a block takes at least so many times k
# From such a k on, an earlier job makes the scores, unless there are over so many for each that is kept.
MANY_KEPT, MOST_SCORES_PER_KEPT = 2**7, 2**10


def _shortest_run(result: int) -> int:
    """The shortest contiguous reads, in elements, that beat holding a result of this length."""
    return 4096 if result <= 2**22 else 1024 if result <= 2**26 else 1


@dataclass
class Domain:
    """The axes of a result, then those added by reductions that are computed inside a block."""

    shape: list[int]
    axes: Axes  # the result's, if longer than 1
    spaces: list[Axes]  # every tile's axes lie within one of these
    whole: set[int] = field(default_factory=set)  # axes that blocks must not cut
    chunks: dict[int, int] = field(default_factory=dict)
    calls_library: bool = False  # BLAS or a selection takes whole tiles
    bins: Axes = frozenset()  # a state that has these axes is kept well below the size of a block
    ranks: Axes = frozenset()  # those of the best few scores. Work does not grow with their length
    least_folded: int = 0  # the elements of each slice that a block takes, even if that makes it large
    is_full: bool = False  # a block has no room for another axis
    groups: Axes = frozenset()  # the axis of a segment's groups, unless there is only one
    state_bytes: int = 0  # of one group at one position

    @classmethod
    def of(cls, shape: Shape) -> Domain:
        axes = frozenset(axis for axis, n in enumerate(shape) if n != 1)
        return cls(list(shape), axes, [axes])

    def set_groups(self, axis: int, state_bytes: int) -> None:
        """The groups lie along this axis. Only states have it, so it is no part of any tile's size."""
        self.groups, self.state_bytes = self.axes & {axis}, state_bytes
        self.axes -= self.groups
        self.spaces = [self.axes]

    def keep_best(self, shape: Shape, reduced: Sequence[int], seen: IndexMap) -> None:
        """Of the scores along an array's first `reduced` axis, as many are kept as its last axis is long.

        If those are many, a reduction that makes the scores is left to an earlier job, unless its result
        would dwarf this one.
        """
        k, n = shape[-1], shape[reduced[0]]
        self.ranks |= axes_of(seen[-1:])
        if axes_of(tuple(seen[axis] for axis in reduced)) - self.whole:
            self.least_folded = FOLDED_PER_KEPT * k * volume(shape, reduced[1:])
        self.is_full |= k >= MANY_KEPT and n <= MOST_SCORES_PER_KEPT * k

    def walk(self, shape: Shape, axis: int, seen: IndexMap, layout: Layout, must: bool) -> bool:
        """Have blocks hold the whole of one axis of an array, if they `must` or if that fits."""
        walked = axes_of(seen[axis : axis + 1])
        repeated = self.axes - axes_of(seen)
        if not must and not walked | repeated <= self.whole:
            chunk = [min(length, n) for length, n in zip(layout.storage_chunks, shape, strict=True)]
            # Cutting an axis that the result is broadcast along would repeat the work in each block.
            whole = self.whole | walked | repeated
            beside = volume(
                chunk, [k for k, p in enumerate(seen) if p.axis is not None and p.axis not in whole]
            )
            size = max(volume(self.shape, whole & axes) for axes in self.spaces)
            if self.calls_library or size * beside > max(LARGE_BLOCK, math.prod(chunk)):
                return False
        self.whole |= walked | repeated
        return True

    def absorb(
        self,
        shape: Shape,
        reduced: Sequence[int],
        kept: IndexMap,
        layout: Layout,
        operand_axes: Sequence[Axes] = (),
        uncut: Sequence[int] = (),
    ) -> dict[int, int] | None:
        """Make room for a reduction within each block, if that pays and fits.

        `shape` and `layout` are its input's, and `kept` is how the domain sees its result. Gives
        the domain's axis for each reduced axis longer than 1. A library op has tiles only along
        the axes of each of its `operand_axes`, and needs the whole of the `uncut` ones.
        """
        reduced = [k for k in reduced if shape[k] != 1]
        if any((layout.chunks[k] or shape[k]) < shape[k] for k in reduced):
            return None
        lengths, used = list(self.shape), axes_of(kept)
        placed: dict[int, int] = {}
        for k in reduced:
            unused = (
                a
                for a, n in enumerate(lengths)
                if n == shape[k] and a not in used | self.groups and a not in placed.values()
            )
            placed[k] = next(unused, len(lengths))
            if placed[k] == len(lengths):
                lengths.append(shape[k])
        if self.is_full and len(lengths) > len(self.shape):
            return None
        # Cutting an axis that the result is broadcast along would repeat the work in each block.
        whole = (
            self.whole | set(placed.values()) | (self.axes - used) | axes_of(tuple(kept[k] for k in uncut))
        )
        seen = {**{k: p.axis for k, p in enumerate(kept) if p.axis is not None}, **placed}
        added = [frozenset(seen[k] for k in axes if k in seen) for axes in operand_axes or [frozenset(seen)]]
        slowest = max((layout.strides[k] for k in reduced), default=0)
        faster = {
            p.axis for k, p in enumerate(kept) if p.axis is not None and 0 < layout.strides[k] < slowest
        }
        run = min(volume(lengths, faster - whole), _shortest_run(volume(lengths, used)))
        sizes = [math.prod(max(lengths[a], 1) for a in whole & axes) for axes in (*self.spaces, *added)]
        # Stored chunks are read whole, so a block must also span one along the other axes.
        storage_chunks = [min(length, n) for length, n in zip(layout.storage_chunks, shape, strict=True)]
        spanned = volume(
            storage_chunks, [k for k, p in enumerate(kept) if p.axis is not None and p.axis not in whole]
        )
        if operand_axes:  # a small factor may be read whole, and any other must leave room for several rows
            spaces = (*self.spaces, *added)
            share = JOINT_BLOCK // LARGE_BLOCK
            # A selection from what no block cuts is better left to a job that can.
            once = 1 if not uncut else share if any(s - whole for s in added) else _ROWS * share
            rows = (once if s <= whole else _ROWS * share for s in spaces)
            fits = max(map(operator.mul, sizes, rows)) <= JOINT_BLOCK
        elif math.prod(storage_chunks) > 1:
            fits = max(sizes) * spanned <= max(JOINT_BLOCK // 4, math.prod(storage_chunks))
        else:
            fits = max(sizes) * run <= LARGE_BLOCK
        if not fits or sum(n != 1 for n in lengths) > MAX_RANK:
            return None
        self.shape, self.whole = lengths, whole
        self.spaces = list(dict.fromkeys([*self.spaces, *added]))
        return placed
