"""What workers do with one part of a pattern."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.backends.discovery import named
from ndfold.backends.protocol import Backend
from ndfold.ir.indexing import IndexMap, Shape
from ndfold.monitoring.meter import THREAD
from ndfold.runtime.limiter import TaskLimiter
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.sparse.batches import Columns, batch_slices, batches
from ndfold.sparse.parts import Partition
from ndfold.sparse.slices import Reducer, Slices
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import Coordinates, Entries, without

# Given the backend, a batch and the pass's further arrays, it yields results.
Work = Callable[..., Iterator[Any]]


class Context(NamedTuple):
    """What the tasks of one pass share."""

    title: str
    backend: str
    settings: Settings
    limiter: TaskLimiter
    shape: Shape
    factor_maps: tuple[IndexMap, ...]
    batch: int


def run_part(context: Context, work: Work, parts: Sequence[Partition], *arrays: Any) -> list[Any]:
    """`arrays` are the factors, and then whatever else `work` takes."""
    backend, settings, count = named(context.backend), context.settings, len(context.factor_maps)
    factors, results = list(zip(arrays[:count], context.factor_maps, strict=True)), list[Any]()
    mode = settings.workspace_mode or ("poison" if settings.debug else None)
    with context.limiter.admitted(), ExitStack() as cleanup:
        cleanup.enter_context(backend.memory_space.workspace.scope(mode=mode))
        cleanup.enter_context(np.errstate(all="ignore"))
        for hook, value in settings.around_task:
            cleanup.enter_context(hook(value))
        start = perf_counter()
        read = [part.read(context.shape) for part in parts]
        ready = perf_counter()
        fills = [part.source.fill for part in parts]
        for columns in batches(read, fills, context.shape, factors, context.batch):
            context.limiter.check()
            results += work(backend, columns, *arrays[count:])
        _count(context, backend, sum(each.nbytes for each in read), ready - start, perf_counter() - ready)
    return results


def _count(context: Context, backend: Backend, nbytes: int, reading: float, computing: float) -> None:
    counts = THREAD.counts
    counts.running_on(backend)
    counts.tasks += 1
    counts.bytes_read += nbytes
    counts.read_seconds += reading
    counts.kernel_seconds += computing
    if context.settings.verbose:
        sys.stderr.write(
            f"ndfold: {context.title} [stored values]: {size_text(nbytes)} on {context.backend}; "
            f"read {reading:.3f} s, kernels {computing:.3f} s\n"
        )


def evaluated(program: Columnwise, fill: Any, backend: Backend, columns: Columns) -> Iterator[Entries]:
    """The entries of an elementwise result."""
    yield without(Entries(columns.coords, *program(backend, columns, columns.size)), fill)


def reduced(
    reducer: Reducer, backend: Backend, columns: Columns
) -> Iterator[tuple[Coordinates, list[Values], Slices]]:
    """The results for the slices that lie wholly here, and the states of the two that may go on."""
    for run, offsets in columns.runs(reducer.kept, batch_slices(backend)):
        slices = reducer.folded(backend, run, offsets)
        inner, ends = slices.select(slice(1, -1)), slices.select(np.unique([0, len(slices.stored) - 1]))
        yield inner.keys, reducer.finished(backend, inner, columns.factors), ends


def multiplied(
    program: Columnwise, backend: Backend, columns: Columns, *matrices: Values
) -> Iterator[tuple[Values, list[Values]]]:
    """The rows that have entries here, and those entries' products with each matrix."""
    from scipy.sparse import csr_array  # only now: it is slow to import

    for run, offsets in columns.runs(len(columns.coords) - 1, batch_slices(backend)):
        [values], (*rows, inner) = program(backend, run, run.size), run.coords
        shape = len(offsets) - 1, len(matrices[0])
        products = [csr_array((values.astype(m.dtype), inner, offsets), shape) @ m for m in matrices]
        yield rows[0][offsets[:-1]] if rows else np.zeros(1, int), products
