"""Laying a grid of blocks over a domain, to suit the arrays that are read and written.

Nothing here may depend on workers or thresholds: the grid fixes a result's bits.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ndfold.ir.indexing import Axes, IndexMap, Shape, axes_of, locate, take, volume
from ndfold.plan.domain import JOINT_BLOCK, LARGE_BLOCK, Domain
from ndfold.storage.pieces import run_length

# The most that `chunks=` or one stored chunk can ask for. Integer sums need tiles under 2**31.
LARGEST_BLOCK = 2**28
# Merging costs about as much as folding a few rows, so a block has at least this many.
MIN_DEPTH = 64
# Each slice has several values on the way to its result. With more slices, those would leave the cache.
# A block shrinks for that by no more than three quarters, or Python's share of the time would grow.
CACHED_SLICES = 2**16
# Blocks take the shape of a target's chunks only if they still read runs of this many elements.
SHORT_RUN = 1024
# Where a product sums along long rows, a block takes this much of each, and as many rows as then fit.
PRODUCT_RUN = 4096
# A task holds many states, and merges one for every block.
STATE_SHARE = 4
# In a grouped reduction, a block's states take so many bytes if they can, which stay in the cache. They
# take more if the block would otherwise read runs shorter than GROUP_RUN, and never more than the last.
CACHED_STATES, GROUP_RUN, LARGEST_STATES = 2**21, 2**12, 2**28
WALK_LANES = 16
ELEMENTS_PER_SAVED_BYTE = 4


class AccessPattern(NamedTuple):
    """How a job moves through one array."""

    weight: int  # in bytes
    axes: tuple[int, ...]  # the domain's, slowest first
    storage_chunks: Shape | None
    index_map: IndexMap


class Alignment(NamedTuple):
    """Along one axis, cuts at ``k * length - phase`` divide no stored chunk."""

    length: int = 1
    phase: int = 0

    @classmethod
    def seen(cls, chunk: int, source: range) -> Alignment:
        length, within = chunk // math.gcd(chunk, source.step), source.start % chunk
        first = -((within - chunk) // source.step) if source.step > 0 else within // -source.step + 1
        return cls(length, -first % length)

    def joined(self, other: Alignment) -> Alignment | None:
        """Cuts that suit both, if there are any."""
        length = math.lcm(self.length, other.length)
        own, theirs = range(self.phase, length, self.length), range(other.phase, length, other.length)
        shared = take(own, locate(own, theirs))
        return Alignment(length, shared[0]) if shared else None


def choose_grid(
    domain: Domain,
    inputs: Sequence[AccessPattern],
    output: AccessPattern | None,
    reduced: Axes,
    elements: int,
) -> tuple[list[int], list[int], list[int]]:
    """The domain's axes longer than 1, slowest first; and each axis's block length and phase."""
    inputs = sorted(inputs, key=lambda pattern: -pattern.weight)
    heavy = [pattern for pattern in inputs if pattern.weight * 16 >= inputs[0].weight]
    if output is not None and not domain.whole:  # with no fold in it, any grid gives the same bits
        heavy.append(output)
    order = [axis for axis, n in enumerate(domain.shape) if n != 1 and axis not in domain.groups]
    for axes in dict.fromkeys(pattern.axes for pattern in reversed(inputs or heavy)):
        for place, axis in zip(sorted(map(order.index, axes)), axes, strict=True):
            order[place] = axis
    fastest = {pattern.axes[-1] for pattern in heavy if len(pattern.axes) > 1 and not pattern.storage_chunks}

    alignments = _alignments(domain, inputs)
    block = _block(domain, order, reduced, fastest, alignments, elements)
    if output is not None and output.storage_chunks:
        joint = _alignments(domain, [*inputs, output])
        aligned = _block(domain, order, reduced, fastest, joint, elements)
        run, aligned_run = (run_length(tuple(each), tuple(domain.shape), order) for each in (block, aligned))
        if not inputs or aligned_run >= min(run, SHORT_RUN):
            alignments, block = joint, aligned
    # A library is quickest on the tiles chosen so far, and what it reads again is left to a shared read.
    again = _cut_and_unseen(domain, inputs[0], block) if inputs and not domain.calls_library else []
    if again and not (output and output.storage_chunks):
        longer = _block(domain, order, reduced, {*fastest, *again}, alignments, elements)
        # A block that is no longer one stretch of the result takes a copy, which small savings do not repay.
        copied = 0 if reduced or domain.whole else math.prod(domain.shape) // ELEMENTS_PER_SAVED_BYTE
        if 2 * _bytes_read(domain, inputs, longer) + copied <= _bytes_read(domain, inputs, block):
            block = longer
    for axis in domain.groups:
        kept = volume(block, domain.axes - reduced)
        parts = -(-domain.shape[axis] // max(LARGEST_STATES // domain.state_bytes // kept, 1))
        block[axis], order = max(-(-domain.shape[axis] // max(parts, 1)), 1), [axis, *order]
    cut = [
        length < n and axis not in domain.chunks
        for axis, (length, n) in enumerate(zip(block, domain.shape, strict=True))
    ]
    return (
        order,
        block,
        [alignment.phase if is_cut else 0 for alignment, is_cut in zip(alignments, cut, strict=True)],
    )


def leaf_blocks(domain: Domain, block: Sequence[int], reduced: Axes) -> int:
    """How many blocks merge into one state of groups in place, before states are merged with one another.

    To start and merge a state costs about as much as a few rows for each group, so a leaf has many times
    that, or fewer if there would be too few leaves to share out.
    """
    grid = [-(-n // length) for n, length in zip(domain.shape, block, strict=True)]
    groups, kept = volume(domain.shape, domain.groups), volume(block, domain.axes - reduced)
    least = -(-groups // volume(block, reduced))
    nbytes = groups * kept * domain.state_bytes
    if kept > 1 and nbytes > 8 * CACHED_STATES:  # few such states should wait
        return 64 * least
    return max(min(32 * least, math.prod(grid) // (4 if nbytes <= 2 * CACHED_STATES else 2)), 4 * least)


def _cut_and_unseen(domain: Domain, pattern: AccessPattern, block: Sequence[int]) -> list[int]:
    """The axes along which one block after another reads the same values of an input."""
    seen = axes_of(pattern.index_map)
    return [
        axis for axis, n in enumerate(domain.shape) if block[axis] < n and axis not in seen | domain.groups
    ]


def _bytes_read(domain: Domain, inputs: Sequence[AccessPattern], block: Sequence[int]) -> int:
    return sum(
        pattern.weight
        * math.prod(-(-domain.shape[a] // block[a]) for a in _cut_and_unseen(domain, pattern, block))
        for pattern in inputs
    )


def _alignments(domain: Domain, arrays: Iterable[AccessPattern]) -> list[Alignment]:
    """Cuts that suit as many chunked arrays as a block can, given the weightiest first."""
    found = [Alignment()] * len(domain.shape)
    limit = 0
    for _, _, chunk, index_map in arrays:
        if chunk is None:
            continue
        trial = list(found)
        for length, (axis, source, window) in zip(chunk, index_map, strict=True):
            if axis is not None and len(window) == domain.shape[axis] > 0:
                trial[axis] = trial[axis].joined(Alignment.seen(length, source)) or trial[axis]
        size = _largest_tile(domain, _least_block(domain, trial))
        if size <= max(limit, JOINT_BLOCK, min(math.prod(chunk), LARGEST_BLOCK)):
            found, limit = trial, size
    return found


def _least_block(domain: Domain, alignments: Sequence[Alignment]) -> list[int]:
    return [
        max(n if a in domain.whole else min(alignments[a].length, n), 1) for a, n in enumerate(domain.shape)
    ]


def _largest_tile(domain: Domain, block: Sequence[int]) -> int:
    return max(volume(block, space) for space in domain.spaces)


def _block(
    domain: Domain,
    order: Sequence[int],
    reduced: Axes,
    fastest: Iterable[int],
    alignments: Sequence[Alignment],
    target: int,
) -> list[int]:
    """A block of about `target` elements. `fastest` holds each large access's fastest axis."""
    shape, large = [max(n, 1) for n in domain.shape], max(target, LARGE_BLOCK)
    alignments = [
        Alignment() if axis in domain.chunks else alignment for axis, alignment in enumerate(alignments)
    ]
    block = _least_block(domain, alignments)

    def grow(axis: int, budget: int, limit: int | None = None) -> None:
        spaces = (space for space in domain.spaces if axis in space)
        others = max(
            (volume(block, s - {axis}) * (STATE_SHARE if s & domain.bins else 1) for s in spaces), default=1
        )
        length, n, unit = min(budget // others, limit or shape[axis]), shape[axis], alignments[axis].length
        if unit == 1 and not limit and length >= 64:
            unit = 32  # whole vectors
        if unit <= length < n and unit > 1:  # even the blocks out
            length = -(-n // -(-n // (length // unit * unit)) // unit) * unit
        block[axis] = min(max(block[axis], length), n)

    free = [axis for axis in reversed(order) if axis not in domain.whole]
    for axis in free:
        if axis in domain.chunks:
            grow(axis, LARGEST_BLOCK, domain.chunks[axis])
    free = [axis for axis in free if axis not in domain.chunks]

    if domain.groups:
        # Each kept position has a state for every group, so a block has few of them. It needs a few, though,
        # since they are the lanes of its walk.
        kept = [axis for axis in free if axis not in reduced]
        is_fastest = bool(kept) and kept[0] == order[-1]
        lanes = max(
            GROUP_RUN if is_fastest else WALK_LANES,
            CACHED_STATES // domain.state_bytes // volume(shape, domain.groups),
        )
        for axis in kept if is_fastest else kept[:1]:
            beside = volume(block, domain.axes - reduced - {axis})
            grow(axis, target, max((lanes if is_fastest else WALK_LANES) // beside, 1))
        for axis in free:
            beside = volume(block, domain.axes - reduced - {axis})
            grow(axis, target, None if axis in reduced else max(lanes // beside, 1))
        return block

    # Axes that need length before the fastest one takes it all: the fastest of a transposed
    # operand, the rows of a product's factors, and reduced axes that are slower than the kept ones.
    crossing = [axis for axis in free if axis in fastest and axis != order[-1]]
    for axis in crossing:
        grow(axis, large, round(large ** (1 / (len(crossing) + 1))))
    if domain.calls_library and free and free[0] == order[-1] and free[0] in reduced:
        factors = [space - {free[0]} for space in domain.spaces if free[0] in space]
        for axis in free:
            others = [volume(block, factor - {axis}) for factor in factors if axis in factor]
            if 0 < len(others) < len(factors):
                grow(axis, large, max(large // PRODUCT_RUN // max(others), 1))
    for axis in free:
        if axis in reduced and volume(block, reduced) < MIN_DEPTH:
            deep = JOINT_BLOCK // 2 if any(alignment.length > 1 for alignment in alignments) else large
            grow(axis, deep, -(-MIN_DEPTH // volume(block, reduced - {axis})))
    per_slice = volume(block, reduced | domain.whole)
    most = (
        max(per_slice * CACHED_SLICES, LARGE_BLOCK // 4) if per_slice > 1 and target <= LARGE_BLOCK else large
    )
    for axis in free:
        # Contiguous data comes first, up to a large block, wherever slower axes have grown.
        grow(axis, min(large if volume(block, order[: order.index(axis)]) > 1 else target, most))
    for axis in free:
        if axis in reduced and volume(block, reduced) < domain.least_folded:
            grow(axis, JOINT_BLOCK // 2, domain.least_folded // volume(block, reduced - {axis}))
    return block
