"""Which views of a tile with a halo need no copy of their own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from ndfold.backends.fused_loop import FusedLoop, Strides
from ndfold.backends.interpreter import Reader
from ndfold.ir.indexing import Box
from ndfold.ir.ops import Op
from ndfold.stages.blocks import BlockProgram
from ndfold.storage.protocol import Values


def unfolded_views(program: BlockProgram) -> list[tuple[int, int]]:
    """The position and the number of each read that kernels can take where it lies in its halo.

    Only loops with no fold may take it, since the order of a fold's additions depends on its strides.
    """
    code, gapless = program.each_block.program.instructions, set[int]()
    shared = {number for group in program.groups for number in group.reads}
    for step in program.each_block.steps if shared else ():
        if not isinstance(step, FusedLoop):
            gapless.update(code[step[0]].args)
        elif step.reduced or step.walks:
            gapless.update(n for n, _ in step.operands)
    return [
        (n, number)
        for n, (op, _, _, attr) in enumerate(code)
        if op is Op.READ and n not in gapless and (number := attr.number) in shared
        if all(
            axis is None or (source.step > 0 and len(window) == program.shape[axis])
            for axis, source, window in program.reads[number].index_map
        )
    ]


def read_in_place(
    views: Sequence[tuple[int, int]], readers: Sequence[Reader], block: Box
) -> tuple[list[Reader], Strides]:
    """The readers for one block, of which these `views` give their places in the halo; and their strides."""
    found, strides = list(readers), []
    for n, number in views if all(block) else ():
        tile = readers[number](block, None)
        found[number] = partial(_given, tile)
        strides.append((n, tuple([stride // tile.itemsize for stride in tile.strides])))
    return found, tuple(strides)


def _given(tile: Values, *_: Any) -> Values:
    return tile
