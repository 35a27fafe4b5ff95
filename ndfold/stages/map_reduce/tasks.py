"""What workers run. Every task gives the same result if it is run again."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.blas import one_blas_thread
from ndfold.backends.discovery import backends
from ndfold.backends.fused_loop import FusedLoop, Strides
from ndfold.backends.interpreter import Buffer, Interpreter, Reader
from ndfold.backends.schedule import Schedule
from ndfold.devices import assign
from ndfold.ir.indexing import Box, footprint, volume
from ndfold.monitoring.meter import THREAD
from ndfold.runtime.spilling import spilled
from ndfold.runtime.tiles import TileAccess, write_all
from ndfold.stages.halos import tile_readers
from ndfold.stages.inline import Computed
from ndfold.stages.map_reduce.batches import LONGEST, BlockBatches
from ndfold.stages.map_reduce.in_place import read_in_place, unfolded_views
from ndfold.stages.map_reduce.memory import state_buffers, workspace_bytes
from ndfold.stages.map_reduce.reading import task_fetches
from ndfold.stages.map_reduce.spec import Sink, TaskSpec
from ndfold.stages.map_reduce.splitter import halves
from ndfold.stages.sources import Handles, streams
from ndfold.storage.pieces import Pieces
from ndfold.storage.protocol import Handle, Stored, Values
from ndfold.storage.remote.ahead import reading_ahead


class TaskResult(NamedTuple):
    states: Values | None  # of the task's output blocks, one a row, unless it finished them
    pieces: list[Any]  # of the direct outputs and then of the finished ones. None for one that it wrote


def fold_blocks(spec: TaskSpec, span: Box, numbers: Sequence[int], *given: Stored) -> TaskResult:
    """Stream a box of blocks. The sources with these `numbers` are `given` in pieces."""
    opened = {number: each.open() for number, each in zip(numbers, given, strict=True)}
    handles = Handles(spec.sources, opened, backends()[spec.program.backend].recorder())
    with _running(spec, span) as cleanup:
        if spec.read_ahead:
            own = dict(zip(numbers, given, strict=True))
            sources = [own.get(number) or each or Stored() for number, each in enumerate(spec.sources)]
            cleanup.enter_context(reading_ahead(task_fetches(spec.program, sources, span), spec.read_ahead))
        programs = spec.program, *(each.program for each in spec.sources if isinstance(each, Computed))
        if math.prod(spec.program.grid) > 1 and any(program.calls_blas for program in programs):
            cleanup.enter_context(one_blas_thread())
        return _with_spills(spec, _Folding(spec, span, cleanup, handles).run())


def merge_states(spec: TaskSpec, span: Box, parts: Sequence[Box], *below: TaskResult) -> TaskResult:
    """Merge the states of the subtrees `parts`, which together make up `span`."""
    with _running(spec, span) as cleanup:
        return _with_spills(spec, _Merging(spec, span, cleanup, parts, below).run())


def without_pieces(result: TaskResult) -> TaskResult:
    return TaskResult(result.states, [])


def _running(spec: TaskSpec, span: Box) -> AbstractContextManager[ExitStack]:
    def part() -> str:
        return ", ".join(f"{r.start}:{r.stop}" for r in spec.program.elements(span))

    if spec.context.settings.debug:
        sys.stderr.write(f"ndfold: {spec.context.label} [{part()}]: {_steps(spec.program.each_block)}\n")
    return spec.context.running(
        part, workspace_bytes(spec.program, tuple(map(len, span))) + spec.virtual_bytes
    )


def _steps(schedule: Schedule) -> str:
    code = schedule.program.instructions
    return "; ".join(
        f"loop({' '.join(i.op for i in step.body if i.args)})"
        if isinstance(step, FusedLoop)
        else code[step[0]].op
        for step in schedule.steps
    )


def _with_spills(spec: TaskSpec, result: TaskResult) -> TaskResult:
    for n, sink in enumerate((spec.direct + spec.finished)[: len(result.pieces)]):
        if sink.spills and result.pieces[n] is not None:
            result.pieces[n] = spilled(result.pieces[n], spec.context.limiter)
    return result


class _Task:
    """Walks its part of the merge tree, once for each block of the result that it covers."""

    def __init__(self, spec: TaskSpec, span: Box, cleanup: ExitStack) -> None:
        self.spec, self.program, self.span, self.cleanup = spec, spec.program, span, cleanup
        self.pieces: list[Values | None] = []
        self.backend = backends()[self.program.backend]
        self.memory_space, program = self.backend.memory_space, self.program
        sizes = [schedule.scratch_bytes for schedule in (program.each_block, program.merge, program.finish)]
        sizes += [program.states.nbytes] * state_buffers(program, tuple(map(len, span)))
        memory = self.memory_space.workspace.take((sum(sizes),))
        address, edges = self.memory_space.address(memory), itertools.accumulate(sizes, initial=0)
        buffers = [Buffer(memory[a:b], address + a) for a, b in itertools.pairwise(edges)]
        self.scratch, self.free = buffers[:3], buffers[3:]

    @cached_property
    def each_block(self) -> Interpreter:
        return Interpreter(self.program.each_block, self.backend, self.program.states, self.scratch[0])

    @cached_property
    def merge(self) -> Interpreter:
        return Interpreter(self.program.merge, self.backend, self.program.states, self.scratch[1])

    @cached_property
    def finish(self) -> Interpreter:
        return Interpreter(self.program.finish, self.backend, self.program.states, self.scratch[2])

    def opened(self, sink: Sink) -> TileAccess:
        piece = None
        if sink.target is None:
            box = footprint(sink.index_map, self.program.elements(self.span))
            piece = sink.piece.allocate(tuple(map(len, box)), self.memory_space)
            handle: Handle = Pieces([(box, piece)])
        else:
            handle = sink.target.open()
            self.cleanup.callback(handle.close)
        self.pieces.append(piece)
        return TileAccess(lambda: handle, sink.index_map, self.program.shape, self.memory_space)

    def run(self) -> TaskResult:
        program, merged = self.program, self.program.merged
        choices = [
            [r] if axis in merged else [r[i : i + 1] for i in range(len(r))]
            for axis, r in enumerate(self.span)
        ]
        rows, outputs = None, []
        if any(len(self.span[axis]) < program.grid[axis] for axis in merged):
            rows = np.empty((math.prod(map(len, choices)), program.states.nbytes), np.uint8)
        else:
            outputs = [self.opened(output) for output in self.spec.finished]
        for row, blocks in enumerate(itertools.product(*choices)):
            box = program.elements(blocks)
            state = self.state_of(blocks, row, box)
            if rows is not None:
                assign(rows[row], state.memory)
            elif outputs:
                _produce(self.finish, box, (state, state), outputs)
            self.free.append(state)
        return TaskResult(rows, self.pieces)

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

    def __init__(self, spec: TaskSpec, span: Box, cleanup: ExitStack, handles: Handles) -> None:
        super().__init__(spec, span, cleanup)
        cleanup.callback(handles.close)
        program = self.program
        accesses, readers = tile_readers(
            program.reads, program.groups, program.shape, handles, self.memory_space
        )
        self.reads = [THREAD.counts.reading(read) for read in readers]
        self.outputs = [self.opened(output) for output in spec.direct]
        self.batches = BlockBatches(program, [*accesses, *self.outputs], self.scratch[:2], handles)

    def in_a_batch(self, blocks: Box, free: Sequence[Buffer]) -> int | None:
        self.spec.context.limiter.check()
        return self.batches.run(blocks, free, THREAD.counts)

    def run(self) -> TaskResult:
        if self.program.merged or self.program.leaf or not (self.streams or self.batches.possible):
            return super().run()
        pending = [self.span]
        while pending:  # with nothing to merge, any order will do
            if self.at_once(blocks := pending.pop()):
                continue
            if children := halves(blocks, frozenset(range(len(blocks)))):
                pending += reversed(children)
            else:
                self.fold(blocks, self.free[0])
        return TaskResult(None, self.pieces)

    def at_once(self, blocks: Box) -> bool:
        """Run some blocks that merge nothing, if one read or one batch can do that."""
        if not self.streams:
            return self.in_a_batch(blocks, self.free) is not None
        self.spec.context.limiter.check()
        return math.prod(map(len, blocks)) <= LONGEST and self.copied(self.program.elements(blocks))

    def state_of(self, blocks: Box, row: int, box: Box) -> Buffer:
        program, children = self.program, halves(blocks, self.program.merged)
        if volume([*map(len, blocks)], program.merged) <= program.leaf:
            self.each_block.clear(box, state := self.free.pop())
            self.accumulate(blocks, state)
            return state
        if not program.leaf and (root := self.in_a_batch(blocks, self.free)) is not None:
            return self.free.pop(root)
        if children:
            return self.merged(children, row, box)
        self.fold(blocks, state := self.free.pop())
        return state

    def accumulate(self, blocks: Box, state: Buffer) -> None:
        """Merge blocks into one state in place, in order."""
        if self.in_a_batch(blocks, [state]) is not None:
            return
        if children := halves(blocks, self.program.merged):
            for child in children:
                self.accumulate(child, state)
        elif self.program.is_wanted(blocks):
            self.fold(blocks, state)

    def fold(self, block: Box, state: Buffer) -> None:
        self.spec.context.limiter.check()
        box = self.program.elements(block)
        if self.program.only_copies and self.copied(box):
            return
        reads, strides = read_in_place(self.within_halos, self.reads, box)
        _produce(self.each_block, box, (state,), self.outputs, reads, strides)

    @cached_property
    def within_halos(self) -> list[tuple[int, int]]:
        return [] if self.memory_space.on_device else unfolded_views(self.program)

    @cached_property
    def streams(self) -> bool:
        """Whether it only copies into memory, from a source that can fill many blocks at once."""
        program, sources, on_device = self.program, self.spec.sources, self.memory_space.on_device
        if not (program.only_copies and streams(sources, number := program.reads[0].source)):
            return False
        is_uploaded = on_device and not getattr(sources[number], "on_device", False)  # through a small buffer
        return not is_uploaded and self.outputs[0].place(program.elements(self.span), on_device) is not None

    def copied(self, box: Box) -> bool:
        """Read a box straight into the output, if that has a place for it."""
        place = self.outputs[0].place(box, gapless=self.memory_space.on_device or not self.streams)
        if place is not None and (tile := self.reads[0](box, place)) is not place:
            assign(place, tile)
        return place is not None


class _Merging(_Task):
    """Its leaves are the states that other tasks gave."""

    def __init__(
        self, spec: TaskSpec, span: Box, cleanup: ExitStack, parts: Sequence[Box], below: Sequence[TaskResult]
    ) -> None:
        super().__init__(spec, span, cleanup)
        self.pieces += [None] * len(spec.direct)
        self.given = {self.place(part): rows for part, (rows, _) in zip(parts, below, strict=True)}

    def place(self, blocks: Box) -> Box:
        return tuple(blocks[axis] for axis in sorted(self.program.merged))

    def state_of(self, blocks: Box, row: int, box: Box) -> Buffer:
        rows = self.given.get(self.place(blocks))
        if rows is None:
            children = halves(blocks, self.program.merged)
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
    strides: Strides = (),
) -> None:
    places = [output.place(box) for output in outputs]
    counts, start = THREAD.counts, perf_counter()
    already_read = counts.read_seconds
    tiles = interpreter.run(box, states, places, reads, strides)
    computed = perf_counter()
    counts.kernel_seconds += computed - start - (counts.read_seconds - already_read)
    unplaced = [
        (output, tile) for output, place, tile in zip(outputs, places, tiles, strict=True) if place is None
    ]
    write_all(box, unplaced, interpreter.memory_space)
    counts.write_seconds += perf_counter() - computed
