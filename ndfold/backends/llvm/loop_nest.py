"""Laying a fused loop's axes out as a nest of loops, one of which runs across the vector's lanes.

This fixes the order of a fold's additions, so it depends on the block's shape and on nothing
that differs between runs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ndfold.backends.fused_loop import FusedLoop, Loop, address_keys, merged_loops, tile_inputs
from ndfold.backends.protocol import OFFSETS, Address
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape, volume
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES, SLICES, Instruction

# LLVM splits vectors to suit the host, which gives it independent chains to overlap. Four of them
# are a fifth faster than two, so a fold takes more lanes in an iteration than its running values have.
LANES, RUNNING_LANES, WIDE_LANES = 32, 16, 64
FEW_LANES = 8  # for short rows, and for little work such as merging states, which then compiles sooner

BAND = 4  # rows that a fold down columns takes at once
LONG_ROW = 2**13  # in bytes; a next band of these would crowd the first cache, so each row fetches for itself

# How far ahead to fetch, in bytes. The processor's own prefetcher is a tenth slower.
_AHEAD = 4096

# In units of the work on one vector: shuffling its lanes, moving them one by one, and folding them together.
_SHUFFLE_COST = 0.3
_GATHER_COST = 2
_LANE_FOLD_COST = 0.375
_SHORT_SLICE = 64  # elements. To fold a shorter slice, fewer lanes are quicker

# How far apart a tile's values for neighbouring lanes lie. Short of SCATTERED, that is their stride.
BACKWARD, SAME, ADJACENT, SCATTERED = -1, 0, 1, 5


class LLVMKernel(NamedTuple):
    """All that the generated code depends on. Lengths, strides and addresses are arguments.

    The loops are `kept` over output slices, `reduced` within a slice, and the one across lanes.
    If `lanes_reduced`, that one is innermost and its lanes are folded together at the end.
    Otherwise it comes between the two kinds, and each lane is an output slice of its own.
    """

    body: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]
    spacing: tuple[int, ...]  # of each tile
    indices: int
    scalars: int
    kept: int
    reduced: int
    lanes_reduced: bool
    lanes: int  # of a running value, and of a masked vector
    iteration_lanes: int  # of each unmasked iteration: a multiple of `lanes`
    ragged: bool = False  # the last tile holds offsets, which say where each slice's lanes are
    is_scalar: bool = False  # it runs on one element, so compiling it takes longer than all its calls


def arrange(
    fused_loop: FusedLoop, shape: Shape, addresses: dict[int, Address], wide: bool, fetch_next: bool = False
) -> tuple[LLVMKernel, list[int]]:
    """The kernel for a block of this shape, and its arguments before the scalars.

    `wide` is for 512-bit registers. With `fetch_next`, it fetches what follows its tiles as it works.
    """
    if fused_loop.by_slice:
        return _by_slice(fused_loop, shape, addresses)
    tiles, loops = len(fused_loop.operands), merged_loops(fused_loop, shape)
    folds = any(instruction.op is Op.FOLD for instruction in fused_loop.body)
    per_slice = math.prod(loop.length for loop in loops if loop.reduced)
    narrow = all(i.dtype.itemsize < 8 for i in fused_loop.body if i.op in (Op.TILE, Op.COUNTER))
    # Only AVX-512 can load bytes under a mask. Elsewhere the end of a row takes a branch for each lane.
    byte_tiles = 0 if wide else sum(dtype.itemsize == 1 for _, dtype in tile_inputs(fused_loop.body))

    def is_short(loop: Loop) -> bool:
        if loop.reduced:
            return loop.length < _SHORT_SLICE
        return loop.length <= 2 * FEW_LANES if narrow else loop.length < LANES

    def cost(loop: Loop) -> float:
        # A long fold of 64-bit values waits on its one running vector, so few lanes save it nothing.
        waits = loop.reduced and not narrow and per_slice >= _SHORT_SLICE * loop.length
        lanes = FEW_LANES if is_short(loop) and not waits else LANES
        waste = -(-loop.length // lanes) * lanes / max(loop.length, 1)
        moves = sum(_SHUFFLE_COST if n < SCATTERED else _GATHER_COST for n in loop.strides[:tiles] if n > 1)
        lane_fold = _LANE_FOLD_COST * LANES / max(per_slice, 1) if loop.reduced else 0
        masked = -(-(loop.length % (2 * lanes if loop.reduced else lanes)) // lanes) * lanes
        return waste * (1 + moves) + lane_fold + _GATHER_COST * byte_tiles * masked / max(loop.length, 1)

    single = Loop(1, False, (0,) * (tiles + len(fused_loop.indices)))
    lane = loops.pop(min(reversed(range(len(loops))), key=lambda i: cost(loops[i]))) if loops else single
    # A loop of length 1 in place of a missing one lets most shapes share a kernel.
    kept = [loop for loop in loops if not loop.reduced] or [single]
    reduced = [loop for loop in loops if loop.reduced] or ([single] if folds else [])
    nest = [*kept, *reduced, lane]

    spacing = tuple(min(stride, SCATTERED) for stride in lane.strides[:tiles])
    if lane.reduced and is_short(lane):
        lanes, iteration_lanes = FEW_LANES, 2 * FEW_LANES
    elif lane.reduced:
        lanes = RUNNING_LANES
        iteration_lanes = WIDE_LANES if wide and narrow and SCATTERED not in spacing else LANES
    elif lane.length == 1:
        lanes = iteration_lanes = 1
    else:
        minor = OFFSETS not in addresses and LANES * volume(shape, fused_loop.axes) <= math.prod(shape)
        lanes = iteration_lanes = FEW_LANES if minor or is_short(lane) else LANES

    ahead = [_AHEAD] * len(lane.strides)
    for k, dtype in tile_inputs(fused_loop.body):
        if fetch_next and fused_loop.operands[k][1] == fused_loop.axes:
            ahead[k] = volume(shape, fused_loop.axes) * dtype.itemsize
        elif not lane.reduced and folds and reduced[0].length > BAND:
            band = BAND * reduced[0].strides[k] * dtype.itemsize
            ahead[k] = max(band, _AHEAD) if band < BAND * LONG_ROW else _AHEAD // 2
    counts = len(fused_loop.indices), len(fused_loop.scalars), len(kept), len(reduced)
    arguments = [loop.length for loop in nest]
    for k, key in enumerate(address_keys(fused_loop)):
        arguments += [*addresses[key], ahead[k], *(loop.strides[k] for loop in nest)]
    body, stores = fused_loop.body, fused_loop.stores
    kernel = LLVMKernel(body, stores, spacing, *counts, lane.reduced, lanes, iteration_lanes)
    return kernel._replace(is_scalar=lane is single), arguments


def copying(lengths: Shape, strides: Shape, placed: Shape, dtype: DType) -> tuple[LLVMKernel, list[int]]:
    """A kernel that fills the rows at base 0 from strided memory at base 1."""
    close = BACKWARD <= strides[-1] < SCATTERED and lengths[-1] >= (
        3 if strides[-1] == ADJACENT else FEW_LANES
    )
    spacing, ahead = strides[-1] if close else SCATTERED, _AHEAD
    lanes = 1 if not close else LANES if lengths[-1] >= LANES else FEW_LANES  # a gather would be slower
    if len(lengths) > 1 and lengths[-1] * dtype.itemsize < _AHEAD:  # what follows a short row is a gap
        ahead = strides[-2] * dtype.itemsize * -(-_AHEAD // max(lengths[-1] * dtype.itemsize, 128))
    elif spacing == BACKWARD:
        ahead = -ahead
    body = (Instruction(Op.TILE, (), dtype, 1),)
    kernel = LLVMKernel(body, ((0, 0),), (ADJACENT, spacing), 0, 0, len(lengths) - 1, 0, False, lanes, lanes)
    return kernel, [*lengths, 0, 0, 0, *placed, 1, 0, ahead, *strides]


def _by_slice(
    fused_loop: FusedLoop, shape: Shape, addresses: dict[int, Address]
) -> tuple[LLVMKernel, list[int]]:
    tiles = [*((addresses[n], axes) for n, axes in fused_loop.operands), (addresses[OFFSETS], SLICES)]
    arguments = [shape[0], 0]
    for address, axes in tiles:
        arguments += [*address, _AHEAD, int(axes == SLICES), int(axes == ENTRIES)]
    lanes = FEW_LANES if shape[1] < _SHORT_SLICE * shape[0] else RUNNING_LANES
    spacing = tuple(ADJACENT if axes == ENTRIES else SAME for _, axes in tiles)
    kernel = LLVMKernel(
        fused_loop.body,
        fused_loop.stores,
        spacing,
        indices=0,
        scalars=len(fused_loop.scalars),
        kept=1,
        reduced=0,
        lanes_reduced=True,
        lanes=lanes,
        iteration_lanes=2 * lanes,
        ragged=True,
    )
    return kernel, arguments
