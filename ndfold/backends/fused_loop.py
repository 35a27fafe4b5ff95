"""A fused loop, which is what a backend compiles into one kernel, and its axes as a nest of loops."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from ndfold.ir.dtypes import DType
from ndfold.ir.folds import sampled
from ndfold.ir.indexing import Axes, Shape, dense_strides, volume
from ndfold.ir.ops import WALKS, FoldName, Op
from ndfold.ir.program import Instruction, Program

_COSTS = {
    Op.EXP: 20,
    Op.EXP_NONPOSITIVE: 15,
    Op.LOG: 25,
    Op.LOG_FINITE: 20,
    Op.LOG2: 25,
    Op.LOG1P: 30,
    Op.EXPM1: 20,
    Op.EXP2: 20,
    Op.LOG10: 30,
    **dict.fromkeys([Op.SINH, Op.COSH, Op.TANH], 20),
    **dict.fromkeys([Op.ARCSINH, Op.ARCCOSH, Op.ARCTANH], 45),
    Op.ERF: 35,
    Op.ERFC: 50,
    **dict.fromkeys([Op.SIN, Op.COS, Op.TAN], 30),
    **dict.fromkeys([Op.ARCSIN, Op.ARCCOS, Op.ARCTAN, Op.ARCTAN2], 35),
    Op.HYPOT: 20,
    Op.LOGADDEXP: 55,
    Op.FMOD: 20,
}
_FREE = (Op.CONST, Op.SCALAR, Op.SIZE, Op.PARAMETER, Op.ARGUMENT)

Strides = tuple[tuple[int, Shape], ...]  # for a tile: its position, and its stride along each axis


class FusedLoop(NamedTuple):
    """One compiled loop. Its `body` takes its `operands`, `indices` and `scalars` by number."""

    body: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]  # (position in the body, operand)
    operands: tuple[tuple[int, Axes], ...]  # the tiles: their positions in the program, and axes
    indices: tuple[tuple[int, Instruction], ...]
    scalars: tuple[Instruction, ...]
    axes: Axes
    reduced: Axes
    by_slice: bool = False  # it runs over a ragged block one slice at a time
    samples: bool = False  # all its folds are `SAMPLE`s. Never in a ragged block, which is read whole
    ends_in_call: bool = False  # it stores only the parts of one `LibraryCall`, which folds `reduced`
    # With a merge, it may run on any parts of the block, and merge the states that those give.
    merge: Program | None = None
    state: tuple[int, ...] = ()  # the operands that are then the state's fields
    strides: Strides = ()  # of the tiles that may have gaps

    @property
    def walks(self) -> bool:
        """Whether it goes along its `reduced` axes in order. Then it has no folds."""
        return not self.ends_in_call and any(instruction.op in WALKS for instruction in self.body)


class Loop(NamedTuple):
    length: int
    reduced: bool
    strides: tuple[int, ...]  # of each tile, then of each index


def cost(instructions: Iterable[Instruction]) -> int:
    """About how many vector instructions these compile to."""
    return sum([_COSTS.get(i.op, 1) for i in instructions if i.op not in _FREE])


def scalar_value(instruction: Instruction, shape: Shape) -> Any:
    """The value of a `CONST`, a `SCALAR` or a `SIZE` in a block of this shape."""
    return np.int64(volume(shape, instruction.attr)) if instruction.op is Op.SIZE else instruction.value


def tile_inputs(body: Iterable[Instruction]) -> list[tuple[int, DType]]:
    """The number and the dtype of each tile that a kernel's body reads."""
    return [(i.attr, i.dtype) for i in body if i.op is Op.TILE]


def input_bytes(fused_loop: FusedLoop, shape: Shape) -> int:
    """Of the tiles that it reads, in a block of this shape."""
    tiles = tile_inputs(fused_loop.body)
    return sum(volume(shape, fused_loop.operands[k][1]) * dtype.itemsize for k, dtype in tiles)


def distinct_folds(body: Iterable[Instruction]) -> list[tuple[FoldName, tuple[int, ...]]]:
    """Each fold of a kernel's body, as its name and the positions of its arguments."""
    return list(dict.fromkeys((i.attr.name, i.args) for i in body if i.op is Op.FOLD))


def address_keys(fused_loop: FusedLoop) -> list[int]:
    """The keys under which each tile's address is found, and then each index's."""
    return [n for n, _ in fused_loop.operands] + [~n for n, _ in fused_loop.indices]


def scalar_words(fused_loop: FusedLoop, shape: Shape) -> list[int]:
    """Each scalar's bits, as an int64."""
    values = (scalar_value(each, shape) for each in fused_loop.scalars)
    return [int.from_bytes(value.tobytes(), "little", signed=True) for value in values]


def merged_loops(fused_loop: FusedLoop, shape: Shape) -> list[Loop]:
    """A loop for each axis, except that neighbouring axes share one where every stride allows it."""
    steps, given = list[dict[int, int]](), dict(fused_loop.strides)
    for n, axes in fused_loop.operands:
        ordered = sorted(axes)
        gapless = zip(ordered, dense_strides(tuple(shape[a] for a in ordered)), strict=True)
        steps.append(dict(enumerate(given[n]) if n in given else gapless))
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
