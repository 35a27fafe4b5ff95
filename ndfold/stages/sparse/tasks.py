"""What workers do with one partition of a pattern."""

from __future__ import annotations

import array
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.backends.discovery import named
from ndfold.backends.protocol import Backend
from ndfold.backends.workspace import ALIGNMENT, shaped
from ndfold.ir.dtypes import F64, DType
from ndfold.ir.indexing import IndexMap, Shape
from ndfold.monitoring.meter import THREAD
from ndfold.runtime.context import TaskContext
from ndfold.stages.sparse.batches import Columns, Factors, batch_slices, batches
from ndfold.stages.sparse.partitions import Span
from ndfold.stages.sparse.slices import Reducer, Slices
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import (
    Coordinates,
    Entries,
    as_index,
    has_fill,
    index_dtype,
    keys_at,
    without,
)
from ndfold.storage.sparse.handles import kept_open
from ndfold.storage.sparse.rows import compressed

_LARGEST_KEPT = 30 * 2**20  # glibc takes no notice of a block of over 32 MiB

# Given the backend and the batches of one span, it yields results.
Work = Callable[[Backend, Iterable[Columns]], Iterator[Any]]


class SparseSpec(NamedTuple):
    """What the tasks of one sparse stage share."""

    context: TaskContext
    work: Work
    shape: Shape
    factor_maps: tuple[IndexMap, ...]
    batch: int


def run_spans(spec: SparseSpec, spans: Sequence[Span], *values: Any) -> list[Any]:
    """What the work yields for each span. `values` are the factors'."""
    assert spec.context.backend is not None
    backend, factors = named(spec.context.backend), list(zip(values, spec.factor_maps, strict=True))
    with spec.context.running(lambda: "stored values"), kept_open():
        counts, start = THREAD.counts, perf_counter()
        reading = counts.read_seconds
        found = [result for span in spans for result in spec.work(backend, _batches(spec, span, factors))]
        counts.kernel_seconds += perf_counter() - start - (counts.read_seconds - reading)
        return found


def _batches(spec: SparseSpec, span: Span, factors: Factors) -> Iterator[Columns]:
    for parts in span:
        if not spec.context.frugal:
            _keep_freed(sum(min(x.page, x.nnz) * x.entry_bytes for x, _, _ in parts if x.whole is None))
        start = perf_counter()
        read = [part.read(spec.shape) for part in parts]
        THREAD.counts.read_seconds += perf_counter() - start
        THREAD.counts.bytes_read += sum(each.nbytes for each in read)
        for columns in batches(read, [part.source.fill for part in parts], spec.shape, factors, spec.batch):
            spec.context.limiter.check()
            yield columns


@lru_cache(maxsize=16)
def _keep_freed(nbytes: int) -> None:
    """Have one page's memory serve the next, rather than go back to the system and be cleared again.

    glibc keeps up to twice the largest block that it has seen freed. This one is never touched.
    """
    np.empty(min(4 * nbytes, _LARGEST_KEPT), np.uint8)


def _runs(some: Iterable[Columns], kept: int, backend: Backend) -> Iterator[tuple[Columns, Values]]:
    for columns in some:
        yield from columns.runs(kept, batch_slices(backend))


def entry_values(program: Columnwise, backend: Backend, columns: Columns) -> Values:
    """The value of each entry. These may be a source's own, so they must not be changed."""
    return columns(program.names[0]) if program.only_copies else program(backend, columns, columns.size)[0]


def evaluated(program: Columnwise, fill: Any, backend: Backend, some: Iterable[Columns]) -> Iterator[Entries]:
    """The entries of an elementwise result."""
    for columns in some:
        first, *others = columns.coords
        coords = (compressed(first), *others) if others else columns.coords
        yield without(Entries(coords, entry_values(program, backend, columns)), fill)


def evaluated_into(
    program: Columnwise, fill: Any, operand: Values, out: Values, backend: Backend, some: Iterable[Columns]
) -> Iterator[bool]:
    """Put the result for each of one `operand`'s values at its place in `out`, and say if any is the fill.

    Both are in this process's memory, so a batch's values are a view of the operand's.
    """
    for columns in some:
        start = (columns(("operand", 0)).ctypes.data - operand.ctypes.data) // operand.itemsize
        assert 0 <= start <= len(out) - columns.size
        program(backend, columns, columns.size, None, values := out[start : start + columns.size])
        yield has_fill(values, fill)


def reduced(
    reducer: Reducer, backend: Backend, some: Iterable[Columns]
) -> Iterator[tuple[Coordinates, list[Values], Slices]]:
    """The results for the slices that lie wholly here, and the states of those that end a batch."""
    waiting, count, factors = list[Slices](), 0, list[Any]()

    def finished() -> Iterator[tuple[Coordinates, list[Values], Slices]]:
        """A result for each run, whose keys are then often a range."""
        inner = [each.select(slice(1, -1)) for each in waiting]
        results, start = reducer.finished(backend, Slices.concatenated(inner), factors), 0
        for each, own in zip(waiting, inner, strict=True):
            ends = each.select([0, -1][: len(each.stored)])
            yield own.keys, [result[start : start + len(own.stored)] for result in results], ends
            start += len(own.stored)

    for run, offsets in _runs(some, reducer.kept, backend):
        if count + len(offsets) - 1 > batch_slices(backend):
            yield from finished()
            waiting, count = [], 0
        waiting.append(reducer.folded(backend, run, offsets))
        count, factors = count + len(offsets) - 1, list(run.factors)
    if waiting:
        yield from finished()


def multiplied(
    program: Columnwise, count: int, backend: Backend, some: Iterable[Columns]
) -> Iterator[tuple[Values, list[Values]]]:
    """The rows that have entries here, and those entries' products with each of the last `count` factors."""
    for columns in some:
        matrices = [np.ascontiguousarray(values) for values, _ in columns.factors[-count:]]
        for run, offsets in columns.runs(len(columns.coords) - 1, batch_slices(backend)):
            values, (*rows, inner) = entry_values(program, backend, run), run.coords
            products = [np.zeros((len(offsets) - 1, m.shape[1]), m.dtype) for m in matrices]
            for matrix, product in zip(matrices, products, strict=True):
                _add_product(backend, False, offsets, np.asarray(inner), values, matrix, product)
            yield keys_at(tuple(rows), offsets[:-1])[0] if rows else np.zeros(1, int), products


def multiplied_by_columns(
    program: Columnwise, count: int, length: int, backend: Backend, some: Iterable[Columns]
) -> Iterator[tuple[slice, list[Values]]]:
    """The same for a matrix that is stored a column at a time. Its products have all `length` rows."""
    totals: list[Values] = []
    for columns in some:
        matrices = [np.asarray(values) for values, _ in columns.factors[-count:]]
        totals = totals or [_aligned_zeros((length, m.shape[1]), m.dtype) for m in matrices]
        for run, offsets in columns.runs(1, batch_slices(backend)):
            values, [inner] = entry_values(program, backend, run), keys_at(run.coords[:1], offsets[:-1])
            for matrix, total in zip(matrices, totals, strict=True):
                _add_product(backend, True, offsets, run.coords[1], values, matrix[as_index(inner)], total)
    if totals:
        yield slice(None), totals


def _aligned_zeros(shape: Shape, dtype: DType) -> Values:
    """Rows that are changed at random should straddle as few cache lines as they can."""
    memory = np.zeros(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return shaped(memory, -memory.ctypes.data % ALIGNMENT, shape, dtype)


def _add_product(
    backend: Backend,
    by_columns: bool,
    offsets: Values,
    places: Values,
    values: Values,
    matrix: Values,
    total: Values,
) -> None:
    """Add the product of a compressed matrix and a dense one to `total`, in its dtype."""
    dtype, width = index_dtype(max(len(places), len(total), len(matrix))), total.shape[1]
    offsets, places = (np.ascontiguousarray(each, dtype) for each in (offsets, places))
    values, last = np.ascontiguousarray(values, total.dtype), len(total if by_columns else matrix) - 1
    if total.dtype == F64 and (launch := backend.sparse_multiplier(by_columns, dtype, width)):
        arrays = offsets, places, values, np.ascontiguousarray(matrix), total
        launch(array.array("q", [*map(backend.memory_space.address, arrays), len(offsets) - 1, last]))
    else:
        from scipy.sparse import csc_array, csr_array  # only now: it is slow to import

        compressed = csc_array if by_columns else csr_array
        total += compressed((values, places.clip(0, last), offsets), (len(total), len(matrix))) @ matrix
