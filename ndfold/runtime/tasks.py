"""What workers run. Every task gives the same result if it is run again."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.discovery import BACKENDS
from ndfold.backends.machine import Buffer, Machine
from ndfold.backends.schedule import Schedule
from ndfold.backends.workspace import WORKSPACE
from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Box, Picks, Shape
from ndfold.plan.memory import MAX_OPEN, state_buffers, workspace_bytes
from ndfold.plan.passes import Routine
from ndfold.plan.splitter import elements_of, halves
from ndfold.runtime.access import Access, footprint
from ndfold.runtime.gate import Gate
from ndfold.storage.pieces import Pieces
from ndfold.storage.protocol import Handle, Stored, Values


class Output(NamedTuple):
    """Where a product goes. With no `target`, the task returns its own piece of it."""

    picks: Picks
    dtype: DType
    target: Stored | None

    @property
    def order(self) -> list[int]:
        """Its axes, slowest first, in the order that the pass walks them."""
        return sorted(range(len(self.picks)), key=lambda k: self.picks[k].axis or 0)

    def allocate(self, shape: Shape) -> Values:
        order = self.order
        return np.empty([shape[k] for k in order], self.dtype).transpose(
            [order.index(k) for k in sorted(order)]
        )


@dataclass(frozen=True, repr=False)
class Work:
    """What all tasks of a pass share. A source that is None comes to each task in pieces."""

    routine: Routine
    sources: tuple[Stored | None, ...]
    direct: tuple[Output, ...]
    finished: tuple[Output, ...]
    gate: Gate


# The states of a task's output blocks, one a row, unless it finished them; and its pieces of the
# direct outputs, then of the finished ones.
Yield = tuple[Values | None, list[Values | None]]


def fold_blocks(work: Work, span: Box, given: Sequence[tuple[int, Box]], *pieces: Values) -> Yield:
    """Stream a box of blocks. `given` says which source each piece is from, and which part."""
    routine = work.routine
    with _task(work, span) as task:
        held: dict[int, Pieces] = {}
        for (number, box), piece in zip(given, pieces, strict=True):
            held.setdefault(number, Pieces()).add(box, piece)
        opened: dict[int, Handle] = {}

        def handle(number: int) -> Handle:
            source = work.sources[number]
            if source is None:
                return held[number]
            if number not in opened:
                if len(opened) == MAX_OPEN:
                    opened.popitem()[1].close()
                opened[number] = source.open()
            return opened[number]

        def close() -> None:
            with ExitStack() as closing:
                for each in opened.values():
                    closing.callback(each.close)

        task.cleanup.callback(close)
        inputs = [Access(partial(handle, number), picks, routine.shape) for number, picks in routine.reads]
        machine, outputs = task.machine(routine.each_block), task.outputs(work.direct)

        def read(number: int, box: Box, spare: Values) -> Values:
            return inputs[number].read(box, spare)

        def fold(blocks: Box, _: int) -> Buffer:
            work.gate.check()
            state = task.states.pop()
            _run(machine, elements_of(routine, blocks), outputs, read, state)
            return state

        return task.reduce(lambda blocks: not halves(blocks, routine.merged), fold)


def merge_states(work: Work, span: Box, parts: Sequence[Box], *below: Yield) -> Yield:
    """Merge the states of the subtrees `parts`, which together make up `span`."""
    merged = sorted(work.routine.merged)
    given: dict[Box, Any] = {
        tuple(part[axis] for axis in merged): result[0] for part, result in zip(parts, below, strict=True)
    }
    with _task(work, span) as task:
        task.pieces += [None] * len(work.direct)

        def fetch(blocks: Box, row: int) -> Buffer:
            state = task.states.pop()
            state.memory[:] = given[tuple(blocks[axis] for axis in merged)][row]
            return state

        return task.reduce(lambda blocks: tuple(blocks[axis] for axis in merged) in given, fetch)


def join(output: Output, shape: Shape, boxes: Sequence[Box], *pieces: Values) -> Values:
    """One array from its pieces."""
    if len(pieces) == 1:
        return pieces[0]
    whole = output.allocate(shape)
    for box, piece in zip(boxes, pieces, strict=True):
        whole[tuple(slice(r.start, r.stop) for r in box)] = piece
    return whole


def without_pieces(result: Yield) -> Yield:
    return result[0], []


def piece_of(result: Yield, number: int) -> Values | None:
    return result[1][number]


def _run(machine: Machine, box: Box, outputs: Sequence[Access], *arguments: Any) -> None:
    places = [output.place(box) for output in outputs]
    for output, place, tile in zip(outputs, places, machine.run(box, places, *arguments), strict=True):
        if place is None:
            output.write(box, tile)


class _Task:
    """The buffers and the outputs of one running task."""

    def __init__(self, work: Work, span: Box, cleanup: ExitStack) -> None:
        self.work, self.span, self.cleanup = work, span, cleanup
        self.pieces: list[Values | None] = []
        size = work.routine.states.nbytes
        self.states = [Buffer.of(WORKSPACE.take((size,))) for _ in range(state_buffers(work.routine))]

    def machine(self, schedule: Schedule) -> Machine:
        routine, scratch = self.work.routine, Buffer.of(WORKSPACE.take((schedule.scratch_bytes,)))
        return Machine(schedule, BACKENDS[routine.backend], routine.states, scratch)

    def outputs(self, outputs: Sequence[Output]) -> list[Access]:
        routine, accesses = self.work.routine, []
        for output in outputs:
            piece = None
            if output.target is None:
                box = footprint(output.picks, elements_of(routine, self.span))
                piece = output.allocate(tuple(map(len, box)))
                handle: Handle = Pieces().add(box, piece)
            else:
                handle = output.target.open()
                self.cleanup.callback(handle.close)
            self.pieces.append(piece)
            accesses.append(Access(partial(_same, handle), output.picks, routine.shape))
        return accesses

    def reduce(self, is_leaf: Callable[[Box], bool], leaf: Callable[[Box, int], Buffer]) -> Yield:
        """For each block of the result in turn, walk the merge tree from its leaves."""
        routine, free, merged = self.work.routine, self.states, self.work.routine.merged
        merge, finish = self.machine(routine.merge), self.machine(routine.finish)
        complete = all(len(self.span[axis]) == routine.grid[axis] for axis in merged)
        outputs = self.outputs(self.work.finished) if complete else []
        choices = [
            [r] if axis in merged else [r[i : i + 1] for i in range(len(r))]
            for axis, r in enumerate(self.span)
        ]
        rows = (
            None
            if complete
            else np.empty((int(np.prod(list(map(len, choices)))), routine.states.nbytes), np.uint8)
        )

        def state_of(blocks: Box, row: int, box: Box) -> Buffer:
            children = None if is_leaf(blocks) else halves(blocks, merged)
            if children is None:
                return leaf(blocks, row)
            sides = state_of(children[0], row, box), state_of(children[1], row, box)
            state = free.pop()
            merge.run(box, (), None, state, sides)
            free.extend(sides)
            return state

        for row, blocks in enumerate(itertools.product(*choices)):
            box = elements_of(routine, blocks)
            state = state_of(blocks, row, box)
            if rows is not None:
                rows[row] = state.memory
            elif outputs:
                _run(finish, box, outputs, None, None, [state])
            free.append(state)
        return rows, self.pieces


def _same(handle: Handle) -> Handle:
    return handle


@contextmanager
def _task(work: Work, span: Box) -> Iterator[_Task]:
    # Kernels raise no floating-point warnings, so the ops left to NumPy do not either.
    with (
        work.gate.passage(),
        WORKSPACE.scope(workspace_bytes(work.routine)),
        np.errstate(all="ignore"),
        ExitStack() as cleanup,
    ):
        yield _Task(work, span, cleanup)
