"""Cutting a program into steps, and fitting its tiles into as little memory as possible.

A step reads a tile, has NumPy evaluate one op, or is a fused loop: one compiled loop over the block,
which stores and folds any number of values. Whatever crosses from one step to another is a
tile, a gapless C-order array over the axes along which the value varies.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ndfold.backends import library, nearest
from ndfold.backends.fused_loop import FusedLoop
from ndfold.backends.grouping import IN_STATE, Grouper
from ndfold.backends.joining import Merging, joined
from ndfold.backends.library_call import LibraryCall
from ndfold.backends.numpy import walks
from ndfold.backends.numpy.evaluate import elementwise_bytes, fold_bytes
from ndfold.backends.protocol import Backend
from ndfold.backends.workspace import aligned
from ndfold.ir.indexing import Axes, Shape, volume
from ndfold.ir.ops import WALKS, Op
from ndfold.ir.program import Instruction, Program

LOOP_TILES, LOOP_ELEMENTS = 16, 2**22  # of full-size inputs, each of which needs a buffer at once

# A fused loop, or the positions of a read, of a NumPy op or of the parts of a NumPy fold.
Step = FusedLoop | tuple[int, ...]


class InPlace(NamedTuple):
    """A read or an output whose every tile can be used where it lies, so that it needs no scratch memory."""

    position: int
    strides: Shape  # along each axis, in elements; or none, if tiles are sure to be gapless


class Schedule(NamedTuple):
    program: Program
    axes: tuple[Axes, ...]
    steps: tuple[Step, ...]
    offsets: dict[int, int]  # of each tile in the scratch buffer, by position in the program
    walk_offset: int  # of the rest of that buffer, which walks use
    scratch_bytes: int
    spare_bytes: int  # what a step takes from the workspace beside that
    allocated_bytes: int  # what a library allocates for one step
    in_place: tuple[InPlace, ...] = ()
    walked: frozenset[int] = frozenset()  # the tiles that only compiled windows touch, which take any strides

    @property
    def native(self) -> bool:
        """Whether every step is compiled, a read, or a check of computed flags that gives no value."""
        code = self.program.instructions
        used = {arg for instruction in code for arg in instruction.args}

        def is_bare_check(n: int) -> bool:
            return code[n].op is Op.REQUIRE and n not in used and bool(code[code[n].args[0]].args)

        others = (step[0] for step in self.steps if not isinstance(step, FusedLoop))
        return all(code[n].op is Op.READ or is_bare_check(n) for n in others)


def _walked(steps: Sequence[Step], code: Sequence[Instruction]) -> frozenset[int]:
    found, others = set[int](), set[int]()
    for step in steps:
        if isinstance(step, FusedLoop):
            is_window = any(i.op is Op.WINDOW for i in step.body)
            (found if is_window else others).update(n for n, _ in step.operands)
        else:
            others.update(code[step[0]].args, step if code[step[0]].op is not Op.READ else ())
    return frozenset(found - others)


def _with_checks_aside(program: Program) -> Program:
    """A `REQUIRE` of floats then takes only its condition and has no user, so it cuts no loop in two.

    An integer may be a position in memory, so its users still wait for the check.
    """
    code, checked = list[Instruction](), dict[int, int]()
    for n, (op, given, dtype, attr) in enumerate(program.instructions):
        args = tuple([checked.get(a, a) for a in given])
        if op is Op.REQUIRE and dtype.kind == "f":
            checked[n], args, dtype = args[1], (args[0], args[0]), code[args[0]].dtype
        code.append(Instruction(op, args, dtype, attr))
    return program._replace(instructions=tuple(code))


@lru_cache(maxsize=256)
def schedule(
    program: Program,
    block: Shape,
    backend: Backend,
    ragged: bool = False,
    merging: Merging | None = None,
    in_place: tuple[InPlace, ...] = (),
) -> Schedule:
    program = _with_checks_aside(program)
    weight = max(math.prod(block), 1) * 2**20 // max(backend.block_elements, 2**20)  # a device has more room
    max_tiles = min(max(LOOP_ELEMENTS // (weight + 1) + 1, 4), LOOP_TILES)
    grouper = Grouper(program, backend, ragged, max_tiles, block)
    code, groups = grouper.code, grouper.groups()
    if backend.joins_loops and not ragged:
        groups = joined(grouper, groups, block, backend, merging)
    needs = [grouper.needs(group.body) for group in groups]
    # Only loops follow strides.
    others = (needed for group, needed in zip(groups, needs, strict=True) if not group.compiled)
    gapless = set[int]().union(*others) if in_place else ()
    in_place = tuple(each for each in in_place if not each.strides or each.position not in gapless)
    placed, read = dict(in_place), set[int]()
    last_use = {n: number for number, needed in enumerate(needs) for n in needed}

    steps: list[Step] = []
    offsets: dict[int, int] = {}
    free: dict[tuple[Axes, int], list[int]] = defaultdict(list)
    end = spare = allocated = walking = 0

    def slots(n: int) -> list[int]:
        """Only tiles of one layout share memory, so fused loops can alternate on a panel of the block."""
        return free[grouper.axes[n], code[n].dtype.itemsize]

    for number, (group, needed) in enumerate(zip(groups, needs, strict=True)):
        reads = [n for n in sorted(needed) if code[n].op is Op.READ and n not in read]
        stored = grouper.stored(group, last_use)
        read.update(reads)
        for n in reads + stored:
            if code[n].op not in IN_STATE and n not in placed:
                if not slots(n):
                    slots(n).append(end)
                    end += aligned(volume(block, grouper.axes[n]) * code[n].dtype.itemsize)
                offsets[n] = slots(n).pop()
        steps += [(n,) for n in reads]
        step: Step = tuple(group.members)
        if group.compiled:
            strides = tuple((n, placed[n]) for n in sorted(needed) if placed.get(n))
            step = grouper.fused_loop(group, stored)._replace(strides=strides)
        steps.append(step)
        first, elements = code[group.members[0]], volume(block, group.axes)
        takes = tuple(code[a].dtype for a in first.args)
        if isinstance(step, FusedLoop):
            spare = max(spare, backend.spare_bytes(step, block))
            walking = max(walking, backend.walk_bytes(step, block) if step.walks else 0)
        elif first.op in WALKS:
            rows, lanes = volume(block, first.attr.axes), volume(block, group.axes - first.attr.axes)
            spare = max(spare, walks.spare_bytes(first.attr, rows, lanes, backend.memory_space))
            allocated = max(allocated, walks.allocated_bytes(first.attr, rows, lanes))
        elif first.op is Op.LIBRARY and first.attr.search:
            search = nearest.memory(
                LibraryCall(code, group.members[0], grouper.axes, block), backend.generates_code
            )
            scoring = schedule(first.attr.search.keys, search.scored_block, backend)
            spare = max(spare, search.spare_bytes + scoring.spare_bytes)
            allocated = max(allocated, search.own_bytes + scoring.scratch_bytes + scoring.allocated_bytes)
        elif first.op is Op.LIBRARY:
            largest = volume(block, grouper.axes[first.args[0]] | first.attr.folded)
            sizes = [dtype.itemsize for dtype in takes]
            width = volume(block, first.attr.across)
            allocated = max(
                allocated, library.working_bytes(first.attr.name, largest, sizes, elements, width)
            )
        elif first.op is Op.INDEX:  # it counts along one axis at a time
            allocated = max([allocated, *(block[axis] * first.dtype.itemsize for axis in group.axes)])
        elif group.folds:
            spare = max(spare, fold_bytes(first.attr.name, takes, elements, backend.memory_space))
        else:
            spare = max(spare, elementwise_bytes(first, takes, elements, backend.memory_space))
        for n in sorted(needed):
            if last_use[n] == number and n in offsets:
                slots(n).append(offsets[n])
    return Schedule(
        program,
        tuple(grouper.axes),
        tuple(steps),
        offsets,
        end,
        end + walking,
        spare,
        allocated,
        in_place,
        _walked(steps, code),
    )
