"""A sweep's axes as loops."""

from __future__ import annotations

from typing import NamedTuple

from ndfold.backends.numpy.evaluate import number
from ndfold.backends.schedule import FusedLoop
from ndfold.ir.folds import sampled
from ndfold.ir.indexing import Shape, dense_strides


class Loop(NamedTuple):
    length: int
    reduced: bool
    strides: tuple[int, ...]  # of each tile, then of each index


def place_keys(fused_loop: FusedLoop) -> list[int]:
    """Where to look up the place of each tile, and then of each index."""
    return [n for n, _ in fused_loop.operands] + [~n for n, _ in fused_loop.indices]


def scalar_words(fused_loop: FusedLoop, shape: Shape) -> list[int]:
    """Each scalar's bits, as an int64."""
    return [
        int.from_bytes(number(each, shape).tobytes(), "little", signed=True) for each in fused_loop.scalars
    ]


def merged_loops(fused_loop: FusedLoop, shape: Shape) -> list[Loop]:
    """A loop for each axis, except that neighbours which everything steps through evenly join."""
    steps: list[dict[int, int]] = []
    for _, axes in fused_loop.operands:
        ordered = sorted(axes)
        steps.append(dict(zip(ordered, dense_strides(tuple(shape[a] for a in ordered)), strict=True)))
    steps += [dict(index.attr.steps) for _, index in fused_loop.indices]
    loops, lengths = list[Loop](), sampled(shape, fused_loop.reduced) if fused_loop.samples else shape
    for axis in sorted(fused_loop.axes):
        loop = Loop(lengths[axis], axis in fused_loop.reduced, tuple(step.get(axis, 0) for step in steps))
        spans = tuple(stride * loop.length for stride in loop.strides)
        if loop.length == 1:
            continue
        if loops and loops[-1].reduced == loop.reduced and loops[-1].strides == spans:
            loop = loop._replace(length=loops.pop().length * loop.length)
        loops.append(loop)
    return loops
