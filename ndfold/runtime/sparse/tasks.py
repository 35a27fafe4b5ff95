"""What workers do with one part of a pattern."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.backends.discovery import named
from ndfold.backends.protocol import Backend
from ndfold.expr.indexing import Picks, Shape
from ndfold.runtime.gate import Gate
from ndfold.runtime.sparse.parts import Columns, Part
from ndfold.runtime.sparse.slices import Reducer, Slices
from ndfold.settings import Settings
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import Coordinates, Entries, starts, without


class Context(NamedTuple):
    """What the tasks of one pass share."""

    backend: str
    settings: Settings
    gate: Gate
    shape: Shape
    dense_picks: tuple[Picks, ...]


def run_part(context: Context, work: Callable[..., Any], parts: Sequence[Part], *arrays: Values) -> Any:
    """`arrays` are the dense operands, and then whatever else `work` takes."""
    backend, settings, count = named(context.backend), context.settings, len(context.dense_picks)
    with (
        context.gate.passage(),
        backend.site.workspace.scope(mode=settings.workspace_mode),
        np.errstate(all="ignore"),
    ):
        dense = list(zip(arrays[:count], context.dense_picks, strict=True))
        return work(backend, Columns.read(parts, context.shape, dense), *arrays[count:])


def evaluated(program: Columnwise, fill: Any, backend: Backend, columns: Columns) -> Entries:
    """The entries of an elementwise result."""
    return without(Entries(columns.coords, *program(backend, columns, columns.size)), fill)


def reduced(
    reducer: Reducer, backend: Backend, columns: Columns
) -> tuple[Coordinates, list[Values], Slices] | None:
    """The results for the slices that lie wholly here, and the states of the two that may go on."""
    if not columns.size:
        return None
    slices = reducer.folded(backend, columns)
    inner, ends = slices.select(slice(1, -1)), slices.select(sorted({0, len(slices.stored) - 1}))
    return inner.keys, reducer.finished(backend, inner, columns.dense), ends


def multiplied(
    program: Columnwise, backend: Backend, columns: Columns, *matrices: Values
) -> tuple[Values, list[Values]]:
    """The rows that have entries here, and those entries' products with each matrix."""
    from scipy.sparse import csr_array  # only now: it is slow to import

    [values] = program(backend, columns, columns.size)
    *rows, inner = columns.coords
    offsets = starts(tuple(rows), columns.size)
    shape = len(offsets) - 1, len(matrices[0])
    products = [csr_array((values.astype(m.dtype), inner, offsets), shape) @ m for m in matrices]
    return rows[0][offsets[:-1]] if rows else np.zeros(shape[0], int), products
