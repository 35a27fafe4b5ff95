"""Laying out a walk for the CPU: which loop is the lanes, how many walk together, and where their states lie.

Each lane's arithmetic is the same however it is laid out, so nothing here affects a bit.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from ndfold.backends.fused_loop import FusedLoop, Loop, address_keys, cost
from ndfold.backends.protocol import WALK_SCRATCH, Address
from ndfold.backends.walks import WalkBody, WalkLoops, state_rows
from ndfold.backends.workspace import aligned
from ndfold.ir.dtypes import NARROW
from ndfold.ir.indexing import Shape, volume
from ndfold.ir.ops import Op

LANES = 16  # at once. A costly body takes half as many, since its values would not stay in registers
_COSTLY = 16  # instructions in a merge
TRANSPOSED = 8  # the side of the squares in which tiles are staged
_STATES_BYTES = 2**18  # the running states of a strip stay in the second-level cache, if a strip of
_NARROWEST_STRIP = 64  # so many lanes allows that
_AHEAD = 2048  # how far ahead to fetch, in bytes
TOGETHER = 8  # elements that merge into their records at once
LINE = 8  # slots of a record in a cache line
_FEWEST_RECORDS = 256  # with fewer groups, the labels of so many elements often clash
_ROWS_PER_RECORD = 8  # that it takes to pay for copying the states
_CACHED_RECORDS = 3 * 2**18  # bytes. To fetch fewer ahead costs more than it saves


class Spacing(Enum):
    """How a tile's values for neighbouring lanes lie."""

    SAME = auto()
    ADJACENT = auto()
    STAGED = auto()  # apart, so a strip of them is copied through the scratch buffer
    TRANSPOSED = auto()  # staged, and each lane's rows are adjacent


class WalkKernel(NamedTuple):
    """All that the generated code depends on.

    Within some `outer` loops, the lanes go in strips. A strip walks down the rows, `lanes` at a time.
    """

    body: WalkBody
    spacing: tuple[Spacing, ...]
    indices: int
    scalars: int
    words: int
    outer: int
    lanes: int
    is_narrow: bool  # a strip is one vector
    down: tuple[int | None, ...]  # each operand's stride from row to row, if that is 0 or 1
    has_single_states: bool  # a segment has one state for each group
    record: int  # if not 0, the slots into which each of those is copied: see `record_kernel.py`
    fetches_records: bool  # they are too many for the second-level cache


def scratch_bytes(fused_loop: FusedLoop, block: Shape) -> int:
    """The most that `arrange` uses, on this block or on one that is cut short."""
    body, lanes = WalkBody.of(fused_loop), volume(block, fused_loop.axes - fused_loop.reduced)
    states = state_rows(fused_loop) * min(_strip(fused_loop), lanes)
    staged = volume(block, fused_loop.reduced) * min(LANES, lanes) if lanes > 1 else 0
    sizes = [states * each.dtype.itemsize for each in body.identity]
    sizes += [staged * dtype.itemsize for dtype in body.tile_dtypes.values()]
    records = 0
    if body.op is Op.SEGMENT:
        groups = volume(block, next(i.attr for i in fused_loop.body if i.op is Op.SEGMENT).across)
        most = min(groups, volume(block, fused_loop.reduced) // _ROWS_PER_RECORD)
        records = (most + TOGETHER) * 8 * _slots(body) if most >= _FEWEST_RECORDS else 0
    return max(sum(map(aligned, sizes)), aligned(records))


def is_costly(body: WalkBody) -> bool:
    return any(cost(factor.attr.combine.instructions) > _COSTLY for factor in body.factors)


def _slots(body: WalkBody) -> int:
    """The length of a record for a segment's state, or 0 if that gains nothing."""
    count = len(body.identity)
    if count == 1 or any(field.dtype in NARROW for field in body.identity):
        return 0
    return 1 << (count - 1).bit_length() if count < LINE else -(-count // LINE) * LINE


def _strip(fused_loop: FusedLoop) -> int:
    """The most lanes that walk together."""
    each = state_rows(fused_loop) * sum(field.dtype.itemsize for field in WalkBody.of(fused_loop).identity)
    return max(_STATES_BYTES // each // LANES * LANES, _NARROWEST_STRIP) if each else 2**30


def arrange(
    fused_loop: FusedLoop, shape: Shape, addresses: Mapping[int, Address]
) -> Iterator[tuple[WalkKernel, list[int]]]:
    """The kernels for a block of this shape, each with its arguments before the scalars."""
    body, (rows, others, starts, words) = WalkBody.of(fused_loop), WalkLoops.of(fused_loop, shape)
    dtypes, is_segment = body.tile_dtypes, body.op is Op.SEGMENT
    kept = [n for n, loop in enumerate(others) if not loop.reduced]
    enough = 2 if body.op is Op.SCAN and not is_costly(body) else 4  # adjacent lanes, to beat staged ones
    # A segment's states are changed in place, so their lanes must be adjacent.
    chosen = max(
        reversed(kept[-1:] if is_segment else kept), key=lambda n: min(others[n].length, enough), default=None
    )
    across = Loop(1, False, (0,) * len(starts)) if chosen is None else others.pop(chosen)
    others = others or [Loop(1, False, (0,) * len(starts))]
    sizes = [*(dtype.itemsize for dtype in dtypes.values()), *[1] * len(fused_loop.indices)]
    has_single_states = is_segment and all(words[1 + k] == 1 for _, k in body.stores)
    has_records = (
        has_single_states
        and _FEWEST_RECORDS <= words[0] <= rows.length // _ROWS_PER_RECORD
        and all(loop.length == 1 for loop in (*others, across))
        and all(stride in (0, 1) for stride in rows.strides[: len(dtypes)])
    )

    for first, count, lanes in _vectors(across.length, LANES // 2 if is_costly(body) else LANES, is_segment):
        spacing = tuple(_spacing(across.strides[k], rows.strides[k], lanes) for k in dtypes)
        is_staged = [each in (Spacing.STAGED, Spacing.TRANSPOSED) for each in spacing]
        strip = lanes if any(is_staged) else min(_strip(fused_loop), count)
        kernel = WalkKernel(
            body,
            spacing,
            len(fused_loop.indices),
            len(fused_loop.scalars),
            len(words),
            len(others),
            lanes,
            any(is_staged) or lanes == 1,
            tuple(stride if stride in (0, 1) else None for stride in rows.strides),
            has_single_states,
            _slots(body) if has_records else 0,
            has_records and 8 * _slots(body) * words[0] > _CACHED_RECORDS,
        )
        strip = lanes if kernel.is_narrow else strip
        arguments = [*(loop.length for loop in others), count, rows.length, strip, *words]
        for k, key in enumerate(address_keys(fused_loop)):
            base, offset = addresses[key]
            offset += (starts[k] + first * across.strides[k]) * sizes[k]
            ahead = rows.strides[k] * sizes[k] * -(-_AHEAD // (strip * sizes[k])) if strip < count else _AHEAD
            arguments += [base, offset, ahead, *(loop.strides[k] for loop in (*others, across, rows))]
        buffers = [state_rows(fused_loop) * strip * field.dtype.itemsize for field in body.identity]
        buffers += [rows.length * strip * size * each for size, each in zip(sizes, is_staged, strict=False)]
        base, offset = addresses[WALK_SCRATCH]
        yield kernel, [*arguments, base, *itertools.accumulate(map(aligned, buffers[:-1]), initial=offset)]


def _vectors(length: int, widest: int, in_place: bool) -> Iterator[tuple[int, int, int]]:
    """Cover the lanes with whole vectors: the first lane, how many, and the width of a vector."""
    first = 0
    while first < length:
        lanes = min(widest, 1 << int(math.log2(length - first)))
        count = (length - first) // lanes * lanes
        yield first, count, lanes
        first += count
        if first < length and not in_place:  # to do some lanes twice is harmless, and needs no other kernel
            yield length - lanes, lanes, lanes
            return


def _spacing(across: int, down: int, lanes: int) -> Spacing:
    if across == 0 or lanes == 1:
        return Spacing.SAME
    if across == 1:
        return Spacing.ADJACENT
    return Spacing.TRANSPOSED if abs(down) == 1 and lanes >= TRANSPOSED else Spacing.STAGED
