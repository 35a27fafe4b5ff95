"""Cutting the groups of a stage into parts, each of which reads only the blocks that have its labels.

The groups lie along the first axis. However they are cut, each merges the same elements in the same order,
so the cut may depend on the labels, the threads and the memory.
"""

from __future__ import annotations

import math
import uuid
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ndfold.backends.discovery import named
from ndfold.backends.interpreter import StateLayout
from ndfold.backends.schedule import schedule
from ndfold.ir.indexing import footprint, volume
from ndfold.ir.ops import Op
from ndfold.stages.blocks import BlockProgram
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored

CACHED_STATES = 2**22  # in bytes; there is no gain in cutting states that are no larger
# How many times over the blocks may be read: for states that stay in the cache, and for idle threads.
READS_FOR_CACHE, READS_FOR_THREADS = 1.1, 1.4
MANY_LABELS = 2**14  # a block with more is taken to have every label between its extremes
FEW_LABELS = 2**10  # to drop the repeats among these would take longer than to keep them
MOST_FLAGS = 2**22  # in a table of which blocks each part reads

Labels = list[range | NDArray[np.integer]]  # of each block


def has_large_states(program: BlockProgram, least: int = CACHED_STATES) -> bool:
    return bool(program.leaf) and program.spread > 1 and program.states.nbytes > least


def with_groups_cut(program: BlockProgram, sources: Sequence[Stored], threads: int) -> BlockProgram:
    """The program with the fewest groups in a block that cost little more reading."""
    if not has_large_states(program) or (labels := _labels_of_blocks(program, sources)) is None:
        return program
    in_a_leaf = min(program.leaf, volume(program.grid, program.merged))
    groups, tasks = program.block[0], -(-math.prod(program.grid[1:]) // in_a_leaf)
    while groups > 1 and program.states.nbytes * groups > CACHED_STATES * program.block[0]:
        fewer = -(-groups // 2)
        is_idle = tasks * -(-program.shape[0] // groups) < threads
        wanted = _wanted(program, labels, fewer)
        if wanted is None or wanted.sum() > len(labels) * (READS_FOR_THREADS if is_idle else READS_FOR_CACHE):
            break
        groups = fewer
    return program if groups == program.shape[0] else _with_groups(program, labels, groups)


def with_groups(program: BlockProgram, sources: Sequence[Stored], groups: int) -> BlockProgram:
    """The program with so many groups in a block."""
    return _with_groups(program, _labels_of_blocks(program, sources), groups)


def _with_groups(program: BlockProgram, labels: Labels | None, groups: int) -> BlockProgram:
    block = (groups, *program.block[1:])
    each_block, merge, finish = (
        schedule(x.program, block, named(program.backend), in_place=x.in_place) for x in program.schedules
    )
    return replace(
        program,
        block=block,
        states=StateLayout.of(program.states.fields, block),
        each_block=each_block,
        merge=merge,
        finish=finish,
        token=uuid.uuid4().hex,
        spread=groups,
        wanted=None if labels is None else _wanted(program, labels, groups),
    )


def _labels_of_blocks(program: BlockProgram, sources: Sequence[Stored]) -> Labels | None:
    """The labels of each block along the merged axes, in C order, if they are in memory for good."""
    code = program.each_block.program.instructions
    given = {code[i.args[0]] for i in code if i.op is Op.SEGMENT}
    if len(given) > 1 or (read := given.pop()).op is not Op.READ:
        return None
    number, index_map = program.reads[read.attr.number]
    source = sources[number]
    if (
        not isinstance(source, InMemory)
        or source.on_device
        or source.values.flags.writeable
        or source.values.base is not None
    ):
        return None
    found: Labels = []
    for index in np.ndindex(_merged_grid(program)):
        box = program.elements(tuple(range(i, i + 1) for i in index))
        labels = source.view(footprint(index_map, box))
        if labels.size > MANY_LABELS:
            found.append(range(labels.min(), int(labels.max()) + 1))
        else:
            found.append(np.unique(labels) if labels.size > FEW_LABELS else labels)
    return found


def _merged_grid(program: BlockProgram) -> tuple[int, ...]:
    return tuple(n if axis in program.merged else 1 for axis, n in enumerate(program.grid))


def _wanted(program: BlockProgram, labels: Labels, groups: int) -> NDArray[np.bool_] | None:
    """As `BlockProgram.wanted`, for parts of so many groups."""
    parts = -(-program.shape[0] // groups)
    if parts * len(labels) > MOST_FLAGS:
        return None
    flags = np.zeros((parts, len(labels)), bool)
    for n, own in enumerate(labels):
        if isinstance(own, range):
            flags[max(own[0], 0) // groups : own[-1] // groups + 1, n] = True
        else:
            flags[own[own >= 0].astype(np.intp) // groups, n] = True
    return flags.reshape(parts, *_merged_grid(program)[1:])
