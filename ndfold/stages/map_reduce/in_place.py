"""Which views of a tile with a halo need no copy of their own."""

from __future__ import annotations

from ndfold.backends.fused_loop import FusedLoop
from ndfold.ir.ops import Op
from ndfold.stages.blocks import BlockProgram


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
