"""Running a schedule on one block after another."""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from ndfold.backends.fused_loop import FusedLoop, Strides, scalar_value
from ndfold.backends.nearest import Scorer, Searcher
from ndfold.backends.numpy import evaluate, segments, walks
from ndfold.backends.protocol import OFFSETS, WALK_SCRATCH, Address, Backend, Call, Launch
from ndfold.backends.schedule import Schedule, schedule
from ndfold.backends.workspace import aligned, allocate, shaped
from ndfold.devices import restrided
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Axes, Box, Shape, volume
from ndfold.ir.ops import WALKS, Op
from ndfold.ir.program import ENTRIES, SLICES, Instruction, Program

Tile = NDArray[Any]

# A reader takes the block and a spare tile. It returns that tile filled, or a view of the data itself.
# One that reads in place gets None for a tile.
Reader = Callable[[Box, Any], Tile]

# A locator takes a read, an output or an index, and any spare tile with its address. It returns the
# address to use.
Locator = Callable[[Instruction, Any, Address], Address]

# The fixed bases are the scratch buffer and three states. Reads, outputs and indices follow.
_SCRATCH, _STATES, _FIXED_BASES = 0, 1, 4


class StateLayout(NamedTuple):
    """The fields of a state, packed into one buffer so that it moves and pickles as one."""

    offsets: tuple[int, ...] = ()
    nbytes: int = 0
    fields: tuple[tuple[DType, Axes], ...] = ()

    @classmethod
    def of(cls, fields: Sequence[tuple[DType, Axes]], block: Shape) -> StateLayout:
        sizes = (aligned(volume(block, axes) * dtype.itemsize) for dtype, axes in fields)
        *offsets, nbytes = itertools.accumulate(sizes, initial=0)
        return cls(tuple(offsets), nbytes, tuple(fields))


class Buffer(NamedTuple):
    """Bytes, with their address at hand: asking NumPy for it costs a microsecond."""

    memory: Tile
    address: int


class _Binding(NamedTuple):
    """The tiles and launches that serve all blocks of one shape."""

    own: dict[int, Any]  # the tiles in the scratch buffer, and the scalars
    tiles: dict[int, Any]  # those in use for the current block
    steps: list[Launch | tuple[int, ...]]


class Interpreter:
    """Runs one schedule in one thread. A tile that it returns is valid until the next run."""

    def __init__(
        self,
        schedule: Schedule,
        backend: Backend,
        states: StateLayout,
        scratch: Buffer,
        offsets: Tile | None = None,
    ) -> None:
        """With `offsets`, the one block that it runs on is ragged."""
        self._offsets, self.memory_space = offsets, backend.memory_space
        self._schedule, self._backend, self._scratch = schedule, backend, scratch
        self._code = code = schedule.program.instructions
        self._bindings: dict[tuple[Shape, Strides], _Binding] = {}
        self._searchers: dict[int, Searcher] = {}
        self._addresses = {n: Address(_SCRATCH, offset) for n, offset in schedule.offsets.items()}
        self._addresses[WALK_SCRATCH] = Address(_SCRATCH, schedule.walk_offset)
        self._indices = dict(
            i for step in schedule.steps if isinstance(step, FusedLoop) for i in step.indices
        )
        outputs, movable = {}, [~n for n in self._indices]  # an index's base is under the key ~n
        for n, instruction in enumerate(code):
            op, attr = instruction.op, instruction.attr
            if op in (Op.READ, Op.OUTPUT):
                movable.append(n)
            if op is Op.OUTPUT:
                outputs[attr.number] = n
            elif op is Op.SEGMENT:
                self._addresses[n] = Address(_STATES, states.offsets[attr.fields[attr.part]])
            elif op in (Op.KEEP, Op.STATE):
                state = 0 if op is Op.KEEP else 1 + attr.side
                self._addresses[n] = Address(_STATES + state, states.offsets[attr.number])
        self._addresses.update((key, Address(base, 0)) for base, key in enumerate(movable, _FIXED_BASES))
        self._bases = array.array("q", [scratch.address] * (_FIXED_BASES + len(movable)))
        if offsets is not None:
            self._addresses[OFFSETS] = Address(len(self._bases), 0)
            self._bases.append(backend.memory_space.address(offsets))
        self._outputs = [outputs[number] for number in sorted(outputs)]

    def run(
        self,
        box: Box,
        states: Sequence[Buffer],
        into: Sequence[Tile | None] = (),
        reads: Sequence[Reader] = (),
        strides: Strides = (),
    ) -> list[Tile]:
        """The output tiles for `box`. One is computed straight `into` a tile, where one is given.

        `states` are the outgoing state and then the incoming ones. `walked` tiles may have `strides`.
        """
        shape = tuple(map(len, box))
        own, tiles, steps = binding = self._bindings.get((shape, strides)) or self._bind(shape, strides)
        bases, code = self._bases, self._code
        for base, state in enumerate(states, _STATES):
            bases[base] = state.address
        for n, tile in zip(self._outputs, into, strict=True):
            self._use(binding, n, own[n] if tile is None else tile)
        for n, index in self._indices.items():
            moved = sum([step * box[axis].start for axis, step in index.attr.steps])
            bases[self._addresses[~n].base] = index.attr.offset + moved

        for step in steps:
            if not isinstance(step, tuple):
                step(bases)
            elif code[n := step[0]].op is Op.READ:
                self._use(binding, n, reads[code[n].attr.number](box, own[n]))
            else:
                for k in (*code[n].args, *step):
                    if k not in own:
                        base, offset = self._addresses[k]
                        tiles[k] = self._tile(k, shape, states[base - _STATES], offset)
                self._evaluate(step, tiles, box)
        return [tiles[n] for n in self._outputs]

    def clear(self, box: Box, state: Buffer) -> None:
        """Empty the fields of a state into which segments merge block after block."""
        for n, (op, _, _, attr) in enumerate(self._code):
            if op is Op.SEGMENT:
                field = self._tile(n, tuple(map(len, box)), state, self._addresses[n].offset)
                field[...] = attr.identity[attr.part].value

    def recorded(
        self,
        shape: Shape,
        scratch: int,
        states: Sequence[Address],
        failures: Address,
        locate: Locator | None = None,
        strides: Strides = (),
    ) -> Iterator[Call]:
        """The calls that `run` would make, if it leaves nothing to NumPy. `scratch` is a base.

        A check that fails adds to the count at `failures`, and raises nothing.
        `locate` is asked about each read just before the call that needs it.
        """
        own, _, steps = self._bindings.get((shape, strides)) or self._bind(shape, strides)
        bases = [Address(scratch, 0)] * len(self._bases)
        bases[_STATES : _STATES + len(states)] = states

        def resolve(key: int, n: int) -> None:
            assert locate is not None
            spare = Address(scratch, self._schedule.offsets.get(key, 0))
            bases[self._addresses[key].base] = locate(self._code[n], own.get(key), spare)

        for n in self._outputs:
            resolve(n, n)
        for n in self._indices:
            resolve(~n, n)
        for step in steps:
            if not isinstance(step, tuple):
                yield step, tuple(bases)
            elif self._code[step[0]].op is Op.READ:
                resolve(step[0], step[0])
            else:
                [flags, _], recorder = self._code[step[0]].args, self._backend.recorder()
                assert recorder is not None
                yield (
                    recorder.checker(own[flags].size),
                    (Address(scratch, self._schedule.offsets[flags]), failures),
                )

    def _evaluate(self, step: tuple[int, ...], tiles: dict[int, Any], box: Box) -> None:
        instructions, outs = [self._code[n] for n in step], [tiles[n] for n in step]
        memory_space = self._backend.memory_space
        first, axes, offsets = instructions[0], self._schedule.axes, self._offsets
        args = [tiles[n] for n in first.args]
        folds = offsets is not None and first.op is Op.FOLD and bool(first.attr.axes)
        if offsets is not None and (folds or axes[step[0]] == ENTRIES):
            args = [segments.spread(tiles[n], offsets) if axes[n] == SLICES else tiles[n] for n in first.args]
        if offsets is not None and folds:
            segments.fold(instructions, args, outs, offsets, memory_space)
        elif first.op in WALKS:
            walks.run(instructions, args, outs, box, memory_space)
        elif first.op is Op.LIBRARY and first.attr.search:
            if step[0] not in self._searchers:
                scorer = partial(_scorer, self._backend)
                self._searchers[step[0]] = Searcher(instructions, scorer, self._backend.generates_code)
            self._searchers[step[0]].run(args, outs, box)
        else:
            evaluate.step(instructions, args, outs, box, memory_space, self._backend.generates_code)

    def _use(self, binding: _Binding, n: int, tile: Tile) -> None:
        binding.tiles[n] = tile
        self._bases[self._addresses[n].base] = (
            self._scratch.address + self._schedule.offsets[n]
            if tile is binding.own[n]
            else self._backend.memory_space.address(tile)
        )

    def _tile(self, n: int, shape: Shape, buffer: Buffer, offset: int) -> Tile:
        axes = self._schedule.axes[n]
        lengths = [length if axis in axes else 1 for axis, length in enumerate(shape)]
        return shaped(buffer.memory, offset, lengths, self._code[n].dtype)

    def _bind(self, shape: Shape, strides: Strides = ()) -> _Binding:
        schedule = self._schedule
        tiles: dict[int, Any] = dict.fromkeys(each.position for each in schedule.in_place)
        tiles |= {n: self._tile(n, shape, self._scratch, offset) for n, offset in schedule.offsets.items()}
        for n, each in strides:
            if self._code[n].op is Op.READ:
                tiles[n] = restrided(tiles[n], tiles[n].shape, tuple(s * tiles[n].itemsize for s in each))
        steps: list[Launch | tuple[int, ...]] = []
        for compiled, run in itertools.groupby(schedule.steps, lambda step: isinstance(step, FusedLoop)):
            group: list[Any] = list(run)
            group = [loop._replace(strides=strides) for loop in group] if compiled and strides else group
            steps += [self._backend.bind(group, shape, self._addresses)] if compiled else group
        for step in steps:
            for n in self._code[step[0]].args if isinstance(step, tuple) else ():
                if n not in self._addresses:
                    tiles[n] = scalar_value(self._code[n], shape)
        binding = self._bindings[shape, strides] = _Binding(tiles, dict(tiles), steps)
        return binding


def _scorer(backend: Backend, program: Program, block: Shape) -> Scorer:
    steps = schedule(program, block, backend)
    scratch = allocate(steps.scratch_bytes)
    interpreter = Interpreter(steps, backend, StateLayout(), Buffer(scratch, scratch.ctypes.data))
    return lambda box, reads: interpreter.run(box, (), [None], reads)[0]
