"""Running a schedule on one block after another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.backends.numpy import evaluate
from ndfold.backends.protocol import Backend, Launch, Place
from ndfold.backends.schedule import Schedule, Sweep
from ndfold.backends.workspace import aligned
from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Axes, Box, Shape, volume

Tile = NDArray[Any]

# Given an input's number, the block and a spare tile: that tile filled, or the data in place.
Reader = Callable[[int, Box, Tile], Tile]

# The fixed bases. Each read, output and index has one of its own after these.
_SCRATCH, _KEPT, _INCOMING = 0, 1, 2
_FIXED_BASES = 4


class StateLayout(NamedTuple):
    """The fields of a state, packed into one buffer so that it moves and pickles as one."""

    offsets: tuple[int, ...] = ()
    nbytes: int = 0

    @classmethod
    def of(cls, fields: Sequence[tuple[DType, Axes]], block: Shape) -> StateLayout:
        sizes = (aligned(volume(block, axes) * dtype.itemsize) for dtype, axes in fields)
        *offsets, nbytes = itertools.accumulate(sizes, initial=0)
        return cls(tuple(offsets), nbytes)


class Buffer(NamedTuple):
    """Bytes, with their address at hand: asking NumPy for it costs a microsecond."""

    memory: Tile
    address: int

    @classmethod
    def of(cls, memory: Tile) -> Buffer:
        return cls(memory, memory.ctypes.data)


class _Binding(NamedTuple):
    """What is fixed for all blocks of one shape."""

    tiles: dict[int, Any]
    steps: list[Launch | tuple[int, ...]]


class Machine:
    """Runs one schedule in one thread. A tile that it returns is valid until the next run."""

    def __init__(self, schedule: Schedule, backend: Backend, states: StateLayout, scratch: Buffer) -> None:
        self._schedule, self._backend, self._scratch = schedule, backend, scratch
        self._code = code = schedule.program.instructions
        self._bindings: dict[Shape, _Binding] = {}
        self._bases = [scratch.address] + [0] * (_FIXED_BASES - 1)
        self._places = {n: Place(_SCRATCH, offset) for n, offset in schedule.offsets.items()}
        for n, (op, _, _, attr) in enumerate(code):
            if op in ("read", "output"):
                self._places[n] = Place(len(self._bases), 0)
                self._bases.append(0)
            elif op in ("keep", "state"):
                base = _KEPT if op == "keep" else _INCOMING + attr[0]
                self._places[n] = Place(base, states.offsets[attr[-2]])
        # An index is no tile where it is computed, so its base goes under a key of its own.
        self._indices = dict(i for step in schedule.steps if isinstance(step, Sweep) for i in step.indices)
        for n in self._indices:
            self._places[~n] = Place(len(self._bases), 0)
            self._bases.append(0)
        self._outputs = sorted(
            (n for n, i in enumerate(code) if i.op == "output"), key=lambda n: code[n].attr[0]
        )

    def run(
        self,
        box: Box,
        into: Sequence[Tile | None],
        read: Reader | None,
        kept: Buffer | None,
        incoming: Sequence[Buffer] = (),
    ) -> list[Tile]:
        """The output tiles for `box`. One is computed straight `into` a tile, where one is given."""
        shape = tuple(map(len, box))
        binding = self._bindings.get(shape) or self._bind(shape)
        tiles, bases, places, code = dict(binding.tiles), self._bases, self._places, self._code
        buffers = [self._scratch, kept or self._scratch, *incoming]
        bases[: len(buffers)] = [buffer.address for buffer in buffers]

        def settle(n: int, tile: Tile) -> None:
            own = tile is binding.tiles[n]
            tiles[n] = tile
            bases[places[n].base] = bases[_SCRATCH] + self._schedule.offsets[n] if own else tile.ctypes.data

        for n, tile in zip(self._outputs, into, strict=True):
            settle(n, tiles[n] if tile is None else tile)
        for n, (_, _, _, (offset, steps)) in self._indices.items():
            bases[places[~n].base] = offset + sum([step * box[axis].start for axis, step in steps])

        for step in binding.steps:
            if not isinstance(step, tuple):
                step(bases)
            elif read is not None and code[step[0]].op == "read":
                settle(step[0], read(code[step[0]].attr[0], box, tiles[step[0]]))
            else:
                for n in (*code[step[0]].args, *step):
                    if n not in tiles:  # a field of a state
                        tiles[n] = self._tile(n, shape, buffers[places[n].base], places[n].offset)
                args = [tiles[n] for n in code[step[0]].args]
                evaluate.step([code[n] for n in step], args, [tiles[n] for n in step], box)
        return [tiles[n] for n in self._outputs]

    def _tile(self, n: int, shape: Shape, buffer: Buffer, offset: int) -> Tile:
        axes = self._schedule.axes[n]
        lengths = [length if axis in axes else 1 for axis, length in enumerate(shape)]
        return np.ndarray(lengths, self._code[n].dtype, buffer.memory, offset)

    def _bind(self, shape: Shape) -> _Binding:
        schedule = self._schedule
        tiles = {n: self._tile(n, shape, self._scratch, offset) for n, offset in schedule.offsets.items()}
        steps: list[Launch | tuple[int, ...]] = []
        for compiled, run in itertools.groupby(schedule.steps, lambda step: isinstance(step, Sweep)):
            group: list[Any] = list(run)
            steps += [self._backend.bind(group, shape, self._places)] if compiled else group
        for step in steps:
            for n in self._code[step[0]].args if isinstance(step, tuple) else ():
                if n not in self._places:
                    tiles[n] = evaluate.number(self._code[n], shape)
        binding = self._bindings[shape] = _Binding(tiles, steps)
        return binding
