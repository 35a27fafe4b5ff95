"""Sharing a sweep out among a GPU's threads.

A thread takes `width` neighbouring elements at a time. Each output slice is dealt out in `parts`,
and where it runs along the fastest axis, each part to a `team` of lanes within one warp. The
parts' results are folded by further launches, so nothing is atomic. All these numbers come from
the block's shape alone, which fixes the order of the additions on every card.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ndfold.backends.cuda.kernel import Kernel
from ndfold.backends.fused_loop import FusedLoop, Loop, merged_loops, place_keys, scalar_words
from ndfold.backends.protocol import Address
from ndfold.backends.workspace import aligned
from ndfold.ir.indexing import Shape, dense_strides, volume
from ndfold.ir.ops import FoldName, Op
from ndfold.ir.program import Instruction

PARTIALS = -1  # the base of the buffer for the parts' results
WARP = 32
FULL_CARD = 2**18  # about as many threads as the largest cards run at once
LEAST_STEPS = 16  # for each thread, before a slice is worth dealing out
WIDEST_LOAD = 16  # bytes

FoldKey = tuple[int, int]  # which of a kernel's folds, and which part of it


class Call(NamedTuple):
    kernel: Kernel
    threads: int
    words: list[int]
    bases: list[tuple[int, int]]  # the words to which an address is added, and whose


class _Stage(NamedTuple):
    """A sweep, or a fold of what an earlier stage left."""

    body: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]
    folds: tuple[tuple[FoldName, tuple[int, ...]], ...]
    loops: list[Loop]
    tiles: int
    places: list[Address]  # of each tile, then of each index
    scalars: list[int]


def partial_bytes(fused_loop: FusedLoop, block: Shape) -> int:
    """At least what `arrange` asks for, also for a block that is cut short."""
    parts = sum(len(args) for _, args in _folds(fused_loop))
    # The first stage leaves this many results for a part, and the later ones far fewer together.
    results = min(8 * FULL_CARD, volume(block, fused_loop.axes) // LEAST_STEPS)
    return parts * (2 * 8 * results + 1024)


def _folds(fused_loop: FusedLoop) -> list[tuple[FoldName, tuple[int, ...]]]:
    return list(dict.fromkeys((i.attr.name, i.args) for i in fused_loop.body if i.op is Op.FOLD))


def arrange(fused_loop: FusedLoop, shape: Shape, places: Mapping[int, Address]) -> tuple[list[Call], int]:
    """The launches for a block of this shape, and the bytes that they need for parts' results."""
    folds, located = _folds(fused_loop), [places[key] for key in place_keys(fused_loop)]
    results = {
        (folds.index((fold.attr.name, fold.args)), fold.attr.part): located[k]
        for n, k in fused_loop.stores
        if (fold := fused_loop.body[n]).op is Op.FOLD
    }
    stores = tuple((n, k) for n, k in fused_loop.stores if fused_loop.body[n].op is not Op.FOLD)
    loops = merged_loops(fused_loop, shape) or [Loop(1, False, (0,) * len(located))]
    stage = _Stage(
        fused_loop.body,
        stores,
        tuple(folds),
        loops,
        len(fused_loop.operands),
        located,
        scalar_words(fused_loop, shape),
    )
    outputs = math.prod(loop.length for loop in loops if not loop.reduced)
    calls: list[Call] = []
    used = 0
    while True:
        width, team, parts = _division(stage)
        if parts == 1:
            return [*calls, _call(stage, width, team, 1, results)], used
        partials = {}
        for number, (_, args) in enumerate(stage.folds):
            for part, arg in enumerate(args):
                partials[number, part] = Address(PARTIALS, used)
                used += aligned(outputs * parts * stage.body[arg].dtype.itemsize)
        calls.append(_call(stage, width, team, parts, partials))
        stage = _gathering(stage, partials, outputs, parts)


def _steps(loops: Sequence[Loop], width: int, reduced: bool) -> int:
    lengths = [loop.length for loop in loops[:-1]] + [-(-loops[-1].length // width)]
    return math.prod(n for n, loop in zip(lengths, loops, strict=True) if loop.reduced == reduced)


def _division(stage: _Stage) -> tuple[int, int, int]:
    """The width, the team and the parts."""
    inner = stage.loops[-1]
    narrowest = min(
        (i.dtype.itemsize for i in stage.body if i.op is Op.TILE and inner.strides[i.attr]), default=4
    )
    width = min(max(WIDEST_LOAD // narrowest, 4), 8)
    slices, steps = _steps(stage.loops, width, False), _steps(stage.loops, width, True)
    team = min(WARP, 1 << max(steps.bit_length() - 1, 0)) if inner.reduced else 1
    return width, team, max(min(FULL_CARD // max(slices * team, 1), steps // (team * LEAST_STEPS)), 1)


def _call(stage: _Stage, width: int, team: int, parts: int, results: Mapping[FoldKey, Address]) -> Call:
    loops, inner = stage.loops, stage.loops[-1]
    slices, steps = _steps(loops, width, False), _steps(loops, width, True)
    kept = tuple(1 if loop.reduced else loop.length for loop in loops)
    words = [
        slices,
        steps,
        team,
        parts,
        math.prod(kept),
        *(loop.length for loop in loops),
        *dense_strides(kept),
    ]
    bases = []
    for k, (base, offset) in enumerate([*stage.places, *results.values()]):
        bases.append((len(words), base))
        words += [offset, *(loop.strides[k] for loop in loops if k < len(stage.places))]
    kernel = Kernel(
        stage.body,
        stage.stores,
        stage.folds,
        results=tuple(results),
        moving=tuple(bool(stride) for stride in inner.strides[: stage.tiles]),
        indices=len(stage.places) - stage.tiles,
        scalars=len(stage.scalars),
        reduced=tuple(loop.reduced for loop in loops),
        width=width,
    )
    return Call(kernel, slices * parts * team, words + stage.scalars, bases)


def _gathering(stage: _Stage, partials: Mapping[FoldKey, Address], outputs: int, parts: int) -> _Stage:
    """The stage that folds the parts' results, which lie along the same direction as the data did."""
    body: list[Instruction] = []
    folds = []
    for name, args in stage.folds:
        folds.append((name, tuple(range(len(body), len(body) + len(args)))))
        body += [Instruction(Op.TILE, (), stage.body[arg].dtype, k) for k, arg in enumerate(args, len(body))]
    outer, inner = ((outputs, False), (parts, True))[:: 1 if stage.loops[-1].reduced else -1]
    loops = [Loop(*outer, (inner[0],) * len(body)), Loop(*inner, (1,) * len(body))]
    return _Stage(tuple(body), (), tuple(folds), loops, len(body), list(partials.values()), [])
