"""Running a program on flat columns, some with a value for each entry and some for each slice.

This is how sparse arrays use the backends. A block has two axes, `SLICES` and `ENTRIES`, and is
ragged: offsets say which entries belong to each slice, and none is empty.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.backends.interpreter import Buffer, Interpreter, StateLayout
from ndfold.backends.protocol import Backend
from ndfold.backends.schedule import Schedule, schedule
from ndfold.ir.attributes import Slot
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Axes
from ndfold.ir.node import Expr, node
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES, Program, flatten

Column = NDArray[Any]


def column(name: Hashable, dtype: DType, axes: Axes) -> Expr:
    """An input, which is asked for by `name` when the program runs."""
    return node(Op.READ, (), dtype, Slot(name, axes))


class Columnwise:
    """A program whose results each have a value for every slice, or for every entry."""

    def __init__(self, results: Sequence[Expr], axes: Axes) -> None:
        flat = flatten([node(Op.OUTPUT, (x,), x.dtype, Slot(i, axes)) for i, x in enumerate(results)])
        self.names = [i.attr.number for i in flat.instructions if i.op is Op.READ]
        numbers = iter(range(len(self.names)))
        numbered = (
            i._replace(attr=Slot(next(numbers), i.attr.axes)) if i.op is Op.READ else i
            for i in flat.instructions
        )
        self._program, self._axes = Program(tuple(numbered), flat.results), axes
        self.dtypes = [x.dtype for x in results]

    def schedule(self, backend: Backend, slices: int, entries: int) -> Schedule:
        # Lengths are rounded up, so that blocks of about one size share a schedule.
        block = tuple(1 << max(n - 1, 0).bit_length() for n in (slices, entries))
        return schedule(self._program, block, backend, ragged=True)

    def __call__(
        self, backend: Backend, fetch: Callable[[Any], Column], slices: int, offsets: Column | None = None
    ) -> list[Column]:
        """Compute the results. Without `offsets`, `slices` is their length, whichever axis they have."""
        per_entry = self._axes == ENTRIES
        entries = slices if per_entry else 0
        if offsets is not None:
            entries = int(offsets[-1])
        planned, workspace = self.schedule(backend, slices, entries), backend.memory_space.workspace
        reads = [lambda _, spare, name=name: _as_tile(fetch(name), spare) for name in self.names]
        results = [np.empty(entries if per_entry else slices, dtype) for dtype in self.dtypes]
        with workspace.scope():
            scratch = workspace.take((planned.scratch_bytes,))
            buffer = Buffer(scratch, backend.memory_space.address(scratch))
            interpreter = Interpreter(planned, backend, StateLayout(), buffer, offsets)
            if len(results[0]):
                tiles = [result.reshape((1, -1) if per_entry else (-1, 1)) for result in results]
                interpreter.run((range(slices), range(entries)), (), tiles, reads)
        return results


def _as_tile(values: Column, spare: Column) -> Column:
    if values.dtype == spare.dtype and values.flags.c_contiguous and values.size == spare.size:
        return values.reshape(spare.shape)
    spare.reshape(-1)[...] = values
    return spare
