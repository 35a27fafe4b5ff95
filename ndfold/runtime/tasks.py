"""What workers run. Every task gives the same result if it is run again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from time import perf_counter
from typing import Any

import numpy as np

from ndfold.backends.discovery import backends
from ndfold.backends.interpreter import Buffer, Interpreter, Reader
from ndfold.devices import assign
from ndfold.ir.indexing import Box, Shape, as_slice, footprint
from ndfold.monitoring.meter import THREAD, metered
from ndfold.plan.memory import state_buffers, workspace_bytes
from ndfold.plan.splitter import halves
from ndfold.runtime.feeding import Handles
from ndfold.runtime.limiter import TaskLimiter
from ndfold.runtime.strips import Strips
from ndfold.runtime.tiles import TileAccess
from ndfold.runtime.work import Output, Work
from ndfold.storage.pieces import Pieces
from ndfold.storage.protocol import Checksummed, Handle, Values

# The states of a task's output blocks, one a row, unless it finished them; and its pieces of the
# direct outputs, then of the finished ones.
Yield = tuple[Values | None, list[Values | None]]


def fold_blocks(work: Work, span: Box, given: Sequence[tuple[int, Box]], *pieces: Values) -> Yield:
    """Stream a box of blocks. `given` says which source each piece is from, and which part."""
    held: dict[int, Pieces] = {}
    for (number, box), piece in zip(given, pieces, strict=True):
        held.setdefault(number, Pieces()).add(box, piece)
    with _running(work, span) as cleanup:
        return _Folding(work, span, cleanup, Handles(work.sources, held)).run()


def merge_states(work: Work, span: Box, parts: Sequence[Box], *below: Yield) -> Yield:
    """Merge the states of the subtrees `parts`, which together make up `span`."""
    with _running(work, span) as cleanup:
        return _Merging(work, span, cleanup, parts, below).run()


def join(output: Output, shape: Shape, boxes: Sequence[Box], *pieces: Values) -> Values:
    """One array from its pieces."""
    if len(pieces) == 1:
        return pieces[0]
    whole = output.allocate(shape)
    for box, piece in zip(boxes, pieces, strict=True):
        whole[tuple(map(as_slice, box))] = piece
    return whole


def verify(checksummed: Checksummed, limiter: TaskLimiter) -> None:
    checksummed.verify(limiter.check)


def last(*values: Any) -> Any:
    """The last argument. A task that calls this waits for the others."""
    return values[-1]


def without_pieces(result: Yield) -> Yield:
    return result[0], []


def piece_of(result: Yield, number: int) -> Values | None:
    return result[1][number]


@contextmanager
def _running(work: Work, span: Box) -> Iterator[ExitStack]:
    settings, reserve = work.settings, workspace_bytes(work.routine, tuple(map(len, span)))
    mode = settings.workspace_mode or ("poison" if settings.debug else None)
    memory_space = backends()[work.routine.backend].memory_space
    with work.limiter.admitted(), metered(work, span), memory_space.running(), ExitStack() as cleanup:
        if work.frugal:
            cleanup.callback(memory_space.workspace.release)
        cleanup.enter_context(memory_space.workspace.scope(reserve, settings.workspace_spill, mode))
        # Kernels give no floating-point warnings, so NumPy's ops do not either.
        cleanup.enter_context(np.errstate(all="ignore"))
        for hook, value in settings.around_task:
            cleanup.enter_context(hook(value))
        yield cleanup


class _Task:
    """Walks its part of the merge tree, once for each block of the result that it covers."""

    def __init__(self, work: Work, span: Box, cleanup: ExitStack) -> None:
        self.work, self.routine, self.span, self.cleanup = work, work.routine, span, cleanup
        self.pieces: list[Values | None] = []
        self.backend = backends()[self.routine.backend]
        self.memory_space, routine = self.backend.memory_space, self.routine
        sizes = [schedule.scratch_bytes for schedule in (routine.each_block, routine.merge, routine.finish)]
        sizes += [routine.states.nbytes] * state_buffers(routine, tuple(map(len, span)))
        memory = self.memory_space.workspace.take((sum(sizes),))
        address, edges = self.memory_space.address(memory), itertools.accumulate(sizes, initial=0)
        buffers = [Buffer(memory[a:b], address + a) for a, b in itertools.pairwise(edges)]
        self.scratch, self.free = buffers[:3], buffers[3:]

    @cached_property
    def each_block(self) -> Interpreter:
        return Interpreter(self.routine.each_block, self.backend, self.routine.states, self.scratch[0])

    @cached_property
    def merge(self) -> Interpreter:
        return Interpreter(self.routine.merge, self.backend, self.routine.states, self.scratch[1])

    @cached_property
    def finish(self) -> Interpreter:
        return Interpreter(self.routine.finish, self.backend, self.routine.states, self.scratch[2])

    def opened(self, output: Output) -> TileAccess:
        piece = None
        if output.target is None:
            box = footprint(output.index_map, self.routine.elements(self.span))
            piece = output.allocate(tuple(map(len, box)), self.memory_space)
            handle: Handle = Pieces().add(box, piece)
        else:
            handle = output.target.open()
            self.cleanup.callback(handle.close)
        self.pieces.append(piece)
        return TileAccess(lambda: handle, output.index_map, self.routine.shape, self.memory_space)

    def run(self) -> Yield:
        routine, merged = self.routine, self.routine.merged
        choices = [
            [r] if axis in merged else [r[i : i + 1] for i in range(len(r))]
            for axis, r in enumerate(self.span)
        ]
        rows, outputs = None, []
        if any(len(self.span[axis]) < routine.grid[axis] for axis in merged):
            rows = np.empty((math.prod(map(len, choices)), routine.states.nbytes), np.uint8)
        else:
            outputs = [self.opened(output) for output in self.work.finished]
        for row, blocks in enumerate(itertools.product(*choices)):
            box = routine.elements(blocks)
            state = self.state_of(blocks, row, box)
            if rows is not None:
                assign(rows[row], state.memory)
            elif outputs:
                _produce(self.finish, box, (state, state), outputs)
            self.free.append(state)
        return rows, self.pieces

    def state_of(self, blocks: Box, row: int, box: Box) -> Buffer:
        raise NotImplementedError

    def merged(self, children: tuple[Box, Box], row: int, box: Box) -> Buffer:
        a, b = self.state_of(children[0], row, box), self.state_of(children[1], row, box)
        state = self.free.pop()
        self.merge.run(box, (state, a, b))
        self.free += a, b
        return state


class _Folding(_Task):
    """Its leaves are blocks of data."""

    def __init__(self, work: Work, span: Box, cleanup: ExitStack, handles: Handles) -> None:
        super().__init__(work, span, cleanup)
        cleanup.callback(handles.close)
        shape = self.routine.shape
        accesses = [
            TileAccess(handles.opener(number), index_map, shape, self.memory_space)
            for number, index_map in self.routine.reads
        ]
        self.reads = [THREAD.counts.reading(access.read) for access in accesses]
        self.outputs = [self.opened(output) for output in work.direct]
        self.strips = Strips(work, [*accesses, *self.outputs], self.scratch[:2])

    def run(self) -> Yield:
        if self.routine.merged or not self.strips.possible:
            return super().run()
        pending = [self.span]
        while pending:  # with nothing to merge, any order will do
            if self.strips.run(blocks := pending.pop(), self.free) is not None:
                continue
            if children := halves(blocks, frozenset(range(len(blocks)))):
                pending += reversed(children)
            else:
                self.fold(blocks, self.free[0])
        return None, self.pieces

    def state_of(self, blocks: Box, row: int, box: Box) -> Buffer:
        if (root := self.strips.run(blocks, self.free)) is not None:
            return self.free.pop(root)
        if children := halves(blocks, self.routine.merged):
            return self.merged(children, row, box)
        self.fold(blocks, state := self.free.pop())
        return state

    def fold(self, block: Box, state: Buffer) -> None:
        self.work.limiter.check()
        _produce(self.each_block, self.routine.elements(block), (state,), self.outputs, self.reads)


class _Merging(_Task):
    """Its leaves are the states that other tasks gave."""

    def __init__(
        self, work: Work, span: Box, cleanup: ExitStack, parts: Sequence[Box], below: Sequence[Yield]
    ) -> None:
        super().__init__(work, span, cleanup)
        self.pieces += [None] * len(work.direct)
        self.given = {self.place(part): rows for part, (rows, _) in zip(parts, below, strict=True)}

    def place(self, blocks: Box) -> Box:
        return tuple(blocks[axis] for axis in sorted(self.routine.merged))

    def state_of(self, blocks: Box, row: int, box: Box) -> Buffer:
        rows = self.given.get(self.place(blocks))
        if rows is None:
            children = halves(blocks, self.routine.merged)
            assert children is not None
            return self.merged(children, row, box)
        state = self.free.pop()
        assign(state.memory, rows[row])
        return state


def _produce(
    interpreter: Interpreter,
    box: Box,
    states: Sequence[Buffer],
    outputs: Sequence[TileAccess],
    reads: Sequence[Reader] = (),
) -> None:
    places = [output.place(box) for output in outputs]
    counts, start = THREAD.counts, perf_counter()
    already_read = counts.read_seconds
    tiles = interpreter.run(box, states, places, reads)
    computed = perf_counter()
    counts.kernel_seconds += computed - start - (counts.read_seconds - already_read)
    for output, place, tile in zip(outputs, places, tiles, strict=True):
        if place is None:
            output.write(box, tile)
    counts.write_seconds += perf_counter() - computed
