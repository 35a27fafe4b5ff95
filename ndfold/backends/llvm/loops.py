"""Laying a sweep's axes out as a nest of loops, one of which runs across the vector's lanes.

This fixes the order of a fold's additions, so it depends on the block's shape and on nothing
that differs between runs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ndfold.backends.loops import Loop, merged_loops, place_keys, scalar_words
from ndfold.backends.protocol import OFFSETS, Place
from ndfold.backends.schedule import Sweep
from ndfold.expr.indexing import Shape
from ndfold.expr.program import ENTRIES, SLICES, Instruction

# LLVM splits these vectors to suit the host, which gives it independent chains to overlap.
# Sixteen lanes were a fifth slower with AVX-512, and about as fast with AVX2.
LANES = 32

# In units of the work on one vector: moving its lanes one by one, and folding them together.
_GATHER_COST = 2
_LANE_FOLD_COST = 6

SAME, ADJACENT, SCATTERED = range(3)  # where a tile's values for neighbouring lanes lie


class Kernel(NamedTuple):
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
    ragged: bool = False  # the last tile holds offsets, which say where each slice's lanes are


def arrange(sweep: Sweep, shape: Shape, places: dict[int, Place]) -> tuple[Kernel, list[int]]:
    """The kernel for a block of this shape, and its arguments."""
    if sweep.by_slice:
        return _by_slice(sweep, shape, places)
    tiles, loops = len(sweep.operands), merged_loops(sweep, shape)
    folds = any(instruction.op == "fold" for instruction in sweep.body)
    per_slice = math.prod(loop.length for loop in loops if loop.reduced)

    def cost(loop: Loop) -> float:
        waste = -(-loop.length // LANES) * LANES / max(loop.length, 1)
        gathers = sum(stride > 1 for stride in loop.strides[:tiles])
        return waste * (1 + _GATHER_COST * gathers) + loop.reduced * _LANE_FOLD_COST * LANES / max(
            per_slice, 1
        )

    single = Loop(1, False, (0,) * (tiles + len(sweep.indices)))
    lane = loops.pop(min(reversed(range(len(loops))), key=lambda i: cost(loops[i]))) if loops else single
    # A loop of one turn in each place lets most shapes share a kernel.
    kept = [loop for loop in loops if not loop.reduced] or [single]
    reduced = [loop for loop in loops if loop.reduced] or [single] * folds
    nest = [*kept, *reduced, lane]

    spacing = tuple(min(stride, SCATTERED) for stride in lane.strides[:tiles])
    counts = len(sweep.indices), len(sweep.scalars), len(kept), len(reduced)
    arguments = [loop.length for loop in nest]
    for k, key in enumerate(place_keys(sweep)):
        arguments += [*places[key], *(loop.strides[k] for loop in nest)]
    arguments += scalar_words(sweep, shape)
    return Kernel(sweep.body, sweep.stores, spacing, *counts, lane.reduced), arguments


def _by_slice(sweep: Sweep, shape: Shape, places: dict[int, Place]) -> tuple[Kernel, list[int]]:
    tiles = [*((places[n], axes) for n, axes in sweep.operands), (places[OFFSETS], SLICES)]
    arguments = [shape[0], 0]
    for place, axes in tiles:
        arguments += [*place, int(axes == SLICES), int(axes == ENTRIES)]
    spacing = tuple(ADJACENT if axes == ENTRIES else SAME for _, axes in tiles)
    kernel = Kernel(
        sweep.body, sweep.stores, spacing, 0, len(sweep.scalars), 1, 0, lanes_reduced=True, ragged=True
    )
    return kernel, arguments + scalar_words(sweep, shape)
