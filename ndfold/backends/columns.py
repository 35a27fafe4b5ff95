"""Running a program on flat columns, some with a value for each entry and some for each slice.

This is how sparse arrays use the backends. A block has two axes, `SLICES` and `ENTRIES`, and is
ragged: offsets say which entries belong to each slice, and none is empty. Where a slice's entries are not
neighbours, each has a label instead.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ndfold.backends.interpreter import Buffer, Interpreter, Reader, StateLayout
from ndfold.backends.protocol import Backend
from ndfold.backends.schedule import Schedule, schedule
from ndfold.backends.workspace import shaped
from ndfold.ir.attributes import Slot
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Axes, Box, Shape
from ndfold.ir.node import Expr, node
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES, SLICES, Program, flatten

Column = NDArray[Any]


class Batch(Protocol):
    """The inputs for `size` entries or slices."""

    size: int

    def __call__(self, name: Any, spare: Column | None = None) -> Column:
        """One of them, for which it may use a `spare` vector of the same dtype and length."""


def column(name: Hashable, dtype: DType, axes: Axes) -> Expr:
    """An input, which is asked for by `name` when the program runs."""
    return node(Op.READ, (), dtype, Slot(name, axes))


def _block(slices: int, entries: int) -> Shape:
    """Lengths are rounded up, so that blocks of about one size share a schedule."""
    return tuple(1 << max(n - 1, 0).bit_length() for n in (slices, entries))


class _ColumnProgram:
    """A program whose inputs have `names`."""

    _is_ragged = True

    def __init__(self, results: Sequence[Expr]) -> None:
        flat, numbers = flatten(results), itertools.count()
        numbered = (
            i._replace(attr=Slot(next(numbers), i.attr.axes)) if i.op is Op.READ else i
            for i in flat.instructions
        )
        self._program = Program(tuple(numbered), flat.results)
        self.names: list[Any] = [i.attr.number for i in flat.instructions if i.op is Op.READ]
        self._schedules: dict[tuple[Backend, Shape], Schedule] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedules": {}}

    def schedule(self, backend: Backend, slices: int, entries: int) -> Schedule:
        key = backend, _block(slices, entries)  # to find a long program in the shared cache takes long
        if key not in self._schedules:
            self._schedules[key] = schedule(self._program, key[1], backend, self._is_ragged)
        return self._schedules[key]

    def _reads(self, batch: Batch) -> list[Reader]:
        return [partial(_tile, batch, name) for name in self.names]


class Columnwise(_ColumnProgram):
    """A program whose results each have a value for every slice, or for every entry."""

    def __init__(self, results: Sequence[Expr], axes: Axes) -> None:
        super().__init__([node(Op.OUTPUT, (x,), x.dtype, Slot(i, axes)) for i, x in enumerate(results)])
        self._axes, self.dtypes = axes, [x.dtype for x in results]
        self.only_copies = [x.op for x in results] == [Op.READ]  # its one result is its one input

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Columnwise) and (self._program, self.names) == (other._program, other.names)

    def __hash__(self) -> int:
        return hash(self._program)

    def __call__(
        self, backend: Backend, batch: Batch, slices: int, offsets: Column | None = None, *outs: Column
    ) -> list[Column]:
        """Compute the results, into any `outs`. Without `offsets`, `slices` is their length."""
        per_entry = self._axes == ENTRIES
        entries = slices if per_entry else 0
        if offsets is not None:
            entries = int(offsets[-1])
        planned, workspace = self.schedule(backend, slices, entries), backend.memory_space.workspace
        results = [*outs] or [np.empty(entries if per_entry else slices, dtype) for dtype in self.dtypes]
        with workspace.scope():
            scratch = workspace.take((planned.scratch_bytes,))
            buffer = Buffer(scratch, backend.memory_space.address(scratch))
            interpreter = Interpreter(planned, backend, StateLayout(), buffer, offsets)
            if len(results[0]):
                tiles = [result.reshape((1, -1) if per_entry else (-1, 1)) for result in results]
                interpreter.run((range(slices), range(entries)), (), tiles, self._reads(batch))
        return results


class Segmentwise(_ColumnProgram):
    """A program that merges entries, in any order, into the states of the slices that their labels name."""

    _is_ragged = False

    def __init__(self, segments: Sequence[Expr]) -> None:
        """Its results are `SEGMENT`s. Equal ones share a field of the state."""
        distinct = list(dict.fromkeys(segments))

        def placed(x: Expr) -> Expr:
            parts = (
                node(Op.SEGMENT, x.args, each.dtype, x.attr._replace(part=n))
                for n, each in enumerate(x.attr.identity)
            )
            fields = tuple(map(distinct.index, parts))
            return x.with_attr(x.attr._replace(axes=ENTRIES, across=SLICES, fields=fields), x.args)

        super().__init__([placed(x) for x in distinct])
        self._identity = [x.attr.identity[x.attr.part] for x in distinct]
        self._numbers = [distinct.index(x) for x in segments]
        self.dtypes = [x.dtype for x in segments]

    def _layout(self, slices: int) -> StateLayout:
        return StateLayout.of([(each.dtype, SLICES) for each in self._identity], (slices, 1))

    def state_bytes(self, slices: int) -> int:
        return self._layout(slices).nbytes

    def __call__(self, backend: Backend, batches: Iterable[Batch], slices: int) -> list[Column]:
        """Each result for so many slices, from the entries of all the batches."""
        layout, space = self._layout(slices), backend.memory_space
        state = np.empty(layout.nbytes, np.uint8)
        fields = [
            shaped(state, layout.offsets[n], [slices], each.dtype) for n, each in enumerate(self._identity)
        ]
        for field, each in zip(fields, self._identity, strict=True):
            field[...] = each.value
        states = [Buffer(state, space.address(state))]
        for batch in batches:
            self._merge(backend, batch, slices, layout, states)
        return [fields[n] for n in self._numbers]

    def _merge(
        self, backend: Backend, batch: Batch, slices: int, layout: StateLayout, states: Sequence[Buffer]
    ) -> None:
        """An interpreter holds the last tiles of each shape, so one for all batches would hold them all."""
        planned, space = self.schedule(backend, slices, batch.size), backend.memory_space
        with space.workspace.scope():
            scratch = space.workspace.take((planned.scratch_bytes,))
            interpreter = Interpreter(planned, backend, layout, Buffer(scratch, space.address(scratch)))
            interpreter.run((range(slices), range(batch.size)), states, (), self._reads(batch))


def _tile(batch: Batch, name: Any, _: Box, spare: Column) -> Column:
    values = batch(name, spare.reshape(-1))
    if values.dtype == spare.dtype and values.flags.c_contiguous and values.size == spare.size:
        return values.reshape(spare.shape)
    spare.reshape(-1)[...] = values
    return spare
