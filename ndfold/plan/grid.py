"""The space that a pass runs over, and the shape of its blocks.

Nothing here may depend on workers, thresholds or memory: the grid fixes a result's bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ndfold.expr.indexing import MAX_RANK, Axes, Picks, Shape, axes_of, volume
from ndfold.plan.layout import Layout

# The most that a block grows to, in elements, to hold whole slices. Vocabularies are smaller.
LARGE_BLOCK = 2**20
# The most that `chunks=` can ask for. Integer sums rely on tiles of far under 2**31 elements.
LARGEST_BLOCK = 2**24
# Reading a file in runs shorter than this, in elements, costs more than reading it twice.
GOOD_RUN = 4096
# A result longer than this is not worth holding: it is recomputed, even from short runs.
LARGE_RESULT = 2**22
# Merging costs about as much as folding a few rows, so a block has at least this many.
MIN_DEPTH = 64


@dataclass
class Domain:
    """The axes of a result, then those added by reductions that are computed inside a block."""

    shape: list[int]
    spaces: list[Axes]  # every tile's axes lie within one of these
    whole: set[int] = field(default_factory=set)  # axes that blocks must not cut
    chunks: dict[int, int] = field(default_factory=dict)

    @classmethod
    def of(cls, shape: Shape) -> Domain:
        return cls(list(shape), [frozenset(axis for axis, n in enumerate(shape) if n != 1)])

    def absorb(
        self, shape: Shape, reduced: Sequence[int], kept: Picks, layout: Layout
    ) -> dict[int, int] | None:
        """Make room for a reduction within each block, if that pays and fits.

        `shape` and `layout` are its input's, and `kept` is how the domain sees its result. Gives
        the domain's axis for each reduced axis longer than 1.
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
                if n == shape[k] and a not in used and a not in placed.values()
            )
            placed[k] = next(unused, len(lengths))
            lengths += [shape[k]] * (placed[k] == len(lengths))
        # Cutting an axis that the result is broadcast along would repeat the work in each block.
        whole = self.whole | set(placed.values()) | (self.spaces[0] - used)
        space = used | set(placed.values())
        slowest = max((layout.strides[k] for k in reduced), default=0)
        faster = {
            p.axis for k, p in enumerate(kept) if p.axis is not None and 0 < layout.strides[k] < slowest
        }
        run = min(volume(lengths, faster - whole), GOOD_RUN if volume(lengths, used) <= LARGE_RESULT else 1)
        sizes = [math.prod(max(lengths[a], 1) for a in whole & axes) for axes in (*self.spaces, space)]
        if max(sizes) * run > LARGE_BLOCK or sum(n != 1 for n in lengths) > MAX_RANK:
            return None
        self.shape, self.whole = lengths, whole
        self.spaces += [space] * (space not in self.spaces)
        return placed

    def ordered(self, accesses: Iterable[Sequence[int]]) -> list[int]:
        """The axes longer than 1, slowest first, given each input's, the weightiest input last."""
        order = [axis for axis, n in enumerate(self.shape) if n != 1]
        for access in accesses:
            places = sorted(order.index(axis) for axis in access)
            for place, axis in zip(places, access, strict=True):
                order[place] = axis
        return order

    def block(self, order: Sequence[int], reduced: Axes, fastest: Iterable[int], target: int) -> list[int]:
        """A block of about `target` elements. `fastest` holds each large access's fastest axis."""
        shape = [max(n, 1) for n in self.shape]
        block = [n if axis in self.whole else 1 for axis, n in enumerate(shape)]

        def grow(axis: int, budget: int, limit: int | None = None) -> None:
            others = max(volume(block, space - {axis}) for space in self.spaces if axis in space)
            length = min(budget // others, limit or shape[axis])
            if length < shape[axis] and not limit and length >= 32:  # even the blocks out, in whole vectors
                length = -(-shape[axis] // -(-shape[axis] // (length // 16 * 16)) // 16) * 16
            block[axis] = min(max(block[axis], length), shape[axis])

        free = [axis for axis in reversed(order) if axis not in self.whole]
        for axis in free:
            if axis in self.chunks:
                grow(axis, LARGEST_BLOCK, self.chunks[axis])
        free = [axis for axis in free if axis not in self.chunks]

        # Axes that need length before the fastest one takes it all: the fastest of a transposed
        # operand, and reduced axes that are slower than the kept ones.
        crossing = [axis for axis in free if axis in fastest and axis != order[-1]]
        for axis in crossing:
            grow(axis, LARGE_BLOCK, round(LARGE_BLOCK ** (1 / (len(crossing) + 1))))
        for axis in free:
            if axis in reduced and volume(block, reduced) < MIN_DEPTH:
                grow(axis, LARGE_BLOCK, -(-MIN_DEPTH // volume(block, reduced - {axis})))
        for axis in free:
            # Contiguous data comes first, up to a large block, wherever slower axes have grown.
            slower = order[: order.index(axis)]
            grow(axis, max(target, LARGE_BLOCK if volume(block, slower) > 1 else 0))
        return block
