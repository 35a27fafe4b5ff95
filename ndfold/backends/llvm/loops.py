"""Laying a sweep's axes out as a nest of loops, one of which runs across the vector's lanes.

This fixes the order of a fold's additions, so it depends on the block's shape and on nothing
that differs between runs.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ndfold.backends.numpy.evaluate import number
from ndfold.backends.protocol import Place
from ndfold.backends.schedule import Sweep
from ndfold.expr.indexing import Shape, dense_strides
from ndfold.expr.program import Instruction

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


class _Loop(NamedTuple):
    length: int
    reduced: bool
    strides: tuple[int, ...]  # of each tile, then of each index


def arrange(sweep: Sweep, shape: Shape, places: dict[int, Place]) -> tuple[Kernel, list[int]]:
    """The kernel for a block of this shape, and its arguments."""
    tiles, loops = len(sweep.operands), _merged_loops(sweep, shape)
    folds = any(instruction.op == "fold" for instruction in sweep.body)
    per_slice = math.prod(loop.length for loop in loops if loop.reduced)

    def cost(loop: _Loop) -> float:
        waste = -(-loop.length // LANES) * LANES / max(loop.length, 1)
        gathers = sum(stride > 1 for stride in loop.strides[:tiles])
        return waste * (1 + _GATHER_COST * gathers) + loop.reduced * _LANE_FOLD_COST * LANES / max(
            per_slice, 1
        )

    single = _Loop(1, False, (0,) * (tiles + len(sweep.indices)))
    lane = loops.pop(min(reversed(range(len(loops))), key=lambda i: cost(loops[i]))) if loops else single
    # A loop of one turn in each place lets most shapes share a kernel.
    kept = [loop for loop in loops if not loop.reduced] or [single]
    reduced = [loop for loop in loops if loop.reduced] or [single] * folds
    nest = [*kept, *reduced, lane]

    spacing = tuple(min(stride, SCATTERED) for stride in lane.strides[:tiles])
    counts = len(sweep.indices), len(sweep.scalars), len(kept), len(reduced)
    arguments = [loop.length for loop in nest]
    for k, key in enumerate([n for n, _ in sweep.operands] + [~n for n, _ in sweep.indices]):
        arguments += [*places[key], *(loop.strides[k] for loop in nest)]
    for scalar in sweep.scalars:
        arguments.append(int.from_bytes(number(scalar, shape).tobytes(), "little", signed=True))
    return Kernel(sweep.body, sweep.stores, spacing, *counts, lane.reduced), arguments


def _merged_loops(sweep: Sweep, shape: Shape) -> list[_Loop]:
    """A loop for each axis, except that neighbours which everything steps through evenly join."""
    steps: list[dict[int, int]] = []
    for _, axes in sweep.operands:
        ordered = sorted(axes)
        steps.append(dict(zip(ordered, dense_strides(tuple(shape[a] for a in ordered)), strict=True)))
    steps += [dict(index.attr[1]) for _, index in sweep.indices]
    loops: list[_Loop] = []
    for axis in sorted(sweep.axes):
        loop = _Loop(shape[axis], axis in sweep.reduced, tuple(step.get(axis, 0) for step in steps))
        spans = tuple(stride * loop.length for stride in loop.strides)
        if loop.length == 1:
            continue
        if loops and loops[-1].reduced == loop.reduced and loops[-1].strides == spans:
            loop = loop._replace(length=loops.pop().length * loop.length)
        loops.append(loop)
    return loops
