"""Ops and folds on a ragged block, by NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ndfold.backends.memory_space import MemorySpace
from ndfold.backends.numpy.evaluate import Tile, call
from ndfold.ir.folds import FOLDS
from ndfold.ir.ops import UFUNCS
from ndfold.ir.program import Instruction, trace


def spread(per_slice: Tile, offsets: Tile) -> Tile:
    return np.repeat(per_slice.reshape(-1), np.diff(offsets)).reshape(1, -1)


def fold(
    instructions: Sequence[Instruction],
    args: Sequence[Any],
    outs: Sequence[Tile],
    offsets: Tile,
    memory_space: MemorySpace,
) -> None:
    primitive, firsts = FOLDS[instructions[0].attr.name], offsets[:-1]
    parts = [np.broadcast_to(arg, (1, offsets[-1]))[0] for arg in args]
    if primitive.ufunc:
        UFUNCS[primitive.ufunc].reduceat(parts[0], firsts, dtype=outs[0].dtype, out=outs[0].reshape(-1))
        return
    combine, lengths = trace(primitive.combine, *[part.dtype for part in parts] * 2), np.diff(offsets)
    while len(parts[0]) > len(lengths):  # combine neighbours within each slice, until one is left
        rank = np.arange(len(parts[0])) - np.repeat(np.cumsum(lengths) - lengths, lengths)
        second, kept = np.flatnonzero(rank & 1), np.flatnonzero(~rank & 1)
        parts = [np.array(part) for part in parts]
        with memory_space.workspace.scope():
            pairs = [part[second - 1] for part in parts] + [part[second] for part in parts]
            for part, combined in zip(parts, call(combine, pairs, memory_space), strict=True):
                part[second - 1] = combined
        parts, lengths = [part[kept] for part in parts], (lengths + 1) // 2
    for instruction, out in zip(instructions, outs, strict=True):
        out.reshape(-1)[...] = parts[instruction.attr.part]
