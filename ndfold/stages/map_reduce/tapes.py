"""The calls for a batch of blocks, recorded with addresses that count from a few origins."""

from __future__ import annotations

import array
import itertools
import operator
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ndfold.backends.discovery import backends
from ndfold.backends.interpreter import Buffer, Interpreter, Tile
from ndfold.backends.protocol import Address, Call, Launch, Recorder
from ndfold.backends.workspace import aligned
from ndfold.ir.indexing import Box, Shape
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction
from ndfold.runtime.tiles import StridedAddress
from ndfold.stages.blocks import BlockProgram
from ndfold.stages.map_reduce.in_place import unfolded_views
from ndfold.stages.map_reduce.splitter import halves
from ndfold.stages.raw_reads import Axis, box_reader, copier, merged_axes
from ndfold.storage.protocol import byte_strides

# The first origins. A start and a file for each read and output follow the states, and indices come last.
_FAILURES, _NANOSECONDS, _ITSELF, _BUFFER, _HALOS, _FOLD_SCRATCH, _MERGE_SCRATCH, _STATES = range(8)
_FAILED = Address(_ITSELF, 8 * _FAILURES)


class Tape(NamedTuple):
    launch: Launch
    root: int  # which of the states ends with the result
    indices: list[tuple[int, tuple[tuple[int, int], ...]]]  # the `attr` of each
    bytes_read: int

    def play(self, box: Box, addresses: Sequence[StridedAddress], buffers: Sequence[int]) -> float | None:
        """The seconds spent reading, or None if a read or a check failed. `buffers` start at `_BUFFER`."""
        origins = array.array("q", [0, 0, 0, *buffers])
        origins.extend([word for file, start, _ in addresses for word in (start, file or 0)])
        origins.extend([first + sum([n * box[a].start for a, n in steps]) for first, steps in self.indices])
        origins[_ITSELF] = origins.buffer_info()[0]
        self.launch(origins)
        return None if origins[_FAILURES] else origins[_NANOSECONDS] / 1e9


def halo_offsets(program: BlockProgram) -> list[int]:
    """Where each group's halo starts in one buffer, and then that buffer's size."""
    sizes = (aligned(group.largest_read * group.dtype.itemsize) for group in program.groups)
    return list(itertools.accumulate(sizes, initial=0))


def record(
    recorder: Recorder,
    program: BlockProgram,
    scratch: Sequence[Buffer],
    blocks: Box,
    addresses: Sequence[StridedAddress],
    states: int,
) -> Tape | None:
    """None if some tile lies in a way that only Python can move."""
    try:
        made = _Recording(recorder, program, scratch, program.elements(blocks), addresses, states)
        root = made.state_of(blocks).base - _STATES
    except _UnrecordableError:
        return None
    return Tape(recorder.tape(made.calls), root, [index.attr for index in made.indices], made.bytes_read)


class _Recording:
    def __init__(
        self,
        recorder: Recorder,
        program: BlockProgram,
        scratch: Sequence[Buffer],
        whole: Box,
        addresses: Sequence[StridedAddress],
        states: int,
    ) -> None:
        self.recorder, self.program, self.whole, self.addresses = recorder, program, whole, addresses
        self.fold, self.merge = (
            Interpreter(schedule, backends()[program.backend], program.states, buffer)
            for schedule, buffer in zip((program.each_block, program.merge), scratch, strict=True)
        )
        self.free, self.first_array = [Address(_STATES + n, 0) for n in range(states)], _STATES + states
        self.calls, self.indices, self.bytes_read = list[Call](), dict[Instruction, int](), 0
        self.held = [range(0)] * len(program.groups)  # the bytes in each halo, from its first read's start
        self.in_halos: dict[int, Address] = {}  # by number, where each read of the current block is
        views = unfolded_views(program)
        self.unfolded = {number for _, number in views}
        self.strides = tuple((n, self.element_strides(number, n)) for n, number in views)

    def element_strides(self, number: int, position: int) -> Shape:
        itemsize = self.program.each_block.program.instructions[position].dtype.itemsize
        if any(stride % itemsize for stride in self.addresses[number].strides):
            raise _UnrecordableError
        return tuple(stride // itemsize for stride in self.addresses[number].strides)

    def state_of(self, span: Box) -> Address:
        program = self.program
        if not (children := halves(span, program.merged or frozenset(range(len(span))))):
            box, state = program.elements(span), self.free.pop()
            moves = [own.start - first.start for own, first in zip(box, self.whole, strict=True)]
            locate = partial(self.locate, moves)
            for number, offset in enumerate(halo_offsets(program)[:-1]):
                self.read_halo(number, Address(_HALOS, offset), moves, tuple(map(len, box)))
            for call in self.fold.recorded(
                tuple(map(len, box)), _FOLD_SCRATCH, [state], _FAILED, locate, self.strides
            ):
                self.calls.append(call)  # one at a time, since `locate` adds the reads between them
            return state
        if not program.merged or program.leaf:  # then all the blocks use one state
            self.free.append(self.state_of(children[0]))
            return self.state_of(children[1])
        a, b, state = *map(self.state_of, children), self.free.pop()
        shape = tuple(map(min, program.block, map(len, self.whole)))
        self.calls += self.merge.recorded(shape, _MERGE_SCRATCH, (state, a, b), _FAILED)
        self.free += a, b
        return state

    def read_halo(self, number: int, halo: Address, moves: list[int], shape: Shape) -> None:
        """Read the one run of a file that holds a group's views, but for what the last block's held."""
        group = self.program.groups[number]
        file, origin, strides = self.addresses[group.reads[0]]
        are_alike = all(self.addresses[n].strides == strides for n in group.reads)
        if file is None or not are_alike or min(strides, default=0) < 0:
            raise _UnrecordableError
        moved, itemsize = sum(map(operator.mul, moves, strides)), group.dtype.itemsize
        starts = {n: self.addresses[n].start - origin + moved for n in group.reads}
        span = sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) + itemsize
        old, new = self.held[number], range(min(starts.values()), max(starts.values()) + span)
        if len(new) > group.largest_read * itemsize:
            raise _UnrecordableError
        kept = min(old.stop, new.stop) - new.start if new.start in old else 0
        if kept:  # the copy runs forward, so the two may overlap
            tail = halo._replace(offset=halo.offset + new.start - old.start)
            self.calls.append((self.recorder.copier((kept,), (1,), (1,), 1), (halo, tail)))
        base, rest = self.first_array + 2 * group.reads[0], halo._replace(offset=halo.offset + kept)
        bases = rest, Address(base, new.start + kept), Address(base + 1, 0), Address(_ITSELF, 0)
        self.calls.append((self.recorder.reader(len(new) - kept, 1, 0, 0), bases))
        self.held[number] = new
        self.in_halos |= {n: halo._replace(offset=halo.offset + at - new.start) for n, at in starts.items()}

    def locate(self, moves: list[int], instruction: Instruction, tile: Tile, spare: Address) -> Address:
        """For a block that starts `moves` past the first."""
        op, _, _, attr = instruction
        if op is Op.INDEX:
            number = 2 * len(self.addresses) + self.indices.setdefault(instruction, len(self.indices))
            return Address(self.first_array + number, sum(size * moves[axis] for axis, size in attr.steps))
        number = attr.number + len(self.program.reads) * (op is Op.OUTPUT)
        file, _, strides = self.addresses[number]
        stored = Address(self.first_array + 2 * number, sum(map(operator.mul, moves, strides)))
        if number in self.in_halos:
            file, stored = None, self.in_halos[number]
        placed = byte_strides(tile.shape, tile.dtype)
        axes = merged_axes(map(Axis, tile.shape, strides, placed), tile.itemsize)
        self.bytes_read += tile.nbytes * (op is Op.READ)
        if number in self.unfolded or (file is None and axes == ((tile.size, tile.itemsize, tile.itemsize),)):
            return stored
        mover = copier if file is None else box_reader
        if op is Op.OUTPUT or (launch := mover(self.recorder, axes, tile.itemsize)) is None:
            raise _UnrecordableError
        bases = spare, stored, Address(stored.base + 1, 0), Address(_ITSELF, 0), Address(_BUFFER, 0)
        self.calls.append((launch, bases))
        return spare


class _UnrecordableError(Exception):
    pass
