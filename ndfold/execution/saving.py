"""Saving to new files, and storing into existing ones."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from dask.task_spec import Task

from ndfold.errors import MemoryLimitError, Message, Parameter
from ndfold.execution.computation import Computation, sparse_entries
from ndfold.ir.indexing import Box, Shape, along, slowest_first, subscript
from ndfold.ir.node import Expr, Operand, view
from ndfold.ir.operations import assign, checked_chunks, fitted, narrowed, source
from ndfold.plan.layout import Layouts
from ndfold.plan.splitter import TASKS_PER_THREAD, USUAL_TASKS
from ndfold.runtime import scheduler as schedulers
from ndfold.runtime.limiter import TaskLimiter
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.sparse.resolver import looks_sparse
from ndfold.storage import journal, origins
from ndfold.storage.drafts import workbench
from ndfold.storage.formats import Asked, Opaque, Terms, WantedSparse, cf, dispatch
from ndfold.storage.location import Location
from ndfold.storage.pieces import cuts_within, run_length, tile_shape
from ndfold.storage.protocol import Description, Stored, Wanted
from ndfold.storage.publish import is_shared, scratch_for, sized, write_target
from ndfold.storage.sparse.entries import Entries
from ndfold.storage.sparse.sources import PAGE, Sparse
from ndfold.storage.staging import TILE_BYTES, Staged

CHUNK_BYTES = 2**22  # large enough to hide the cost of a file or a request, and quick to decode
KEPT_CHUNK_BYTES = range(2**18, 2**26)  # a source's chunks of such a size are kept
SHORT_WRITE_BYTES = 2**10  # a call for each of these takes longer than staging and copying


class Contents(NamedTuple):
    """What is to be saved. The name None stands for the only array of a file."""

    arrays: Mapping[str | None, Expr | Opaque]
    descriptions: Mapping[str | None, Description] = {}  # these arrays get no other attributes or dimensions
    groups: Mapping[str, dict[str, Any]] = {}  # nor do these groups


def save(
    contents: Contents, location: Location, overwrite: bool, replace: bool, chunks: Any, scheduler: Any
) -> None:
    arrays, overwrite = contents.arrays, overwrite or replace
    if not all(name is None or (isinstance(name, str) and name) for name in arrays):
        raise TypeError(
            f"An array's name must be text that is not empty, unlike one of {list(arrays)!r:.200}."
        )
    kind, location = dispatch.written_as(location), write_target(location)
    if chunks is not None and kind != "zarr":
        raise ValueError(
            Message(
                f"{location.label}: only Zarr is saved in chunks, so leave out ", Parameter("chunks", ""), "."
            )
        )
    by_name = chunks if isinstance(chunks, Mapping) else dict.fromkeys(arrays, chunks)
    if unknown := [name for name in by_name if name not in arrays]:
        raise ValueError(f"chunks names {unknown[0]!r}, which is not among the arrays to save.")
    exprs = {name: expr for name, expr in arrays.items() if isinstance(expr, Expr)}
    layouts, wanted = Layouts(), dict[str | None, Any](arrays)
    for name, expr in exprs.items():
        if expr.shape and kind == "zarr" and looks_sparse(expr):
            wanted[name] = _wanted_sparse(expr, by_name.get(name), location.label, scheduler)
        else:
            wanted[name] = _wanted(expr, by_name.get(name), layouts)
        wanted[name] = wanted[name]._replace(origin=origins.origin(expr, contents.descriptions.get(name)))
        exprs[name] = origins.unrounded(expr)
    terms = Terms(
        overwrite, replace, contents.groups, overwrite and origins.may_read(exprs.values(), location)
    )
    with dispatch.create(location, wanted, terms) as made, ExitStack() as cleanup:
        if not made:
            return
        for name, target in made.items():
            if wanted[name].origin.given is None and wanted[name].origin.copied is None:
                exprs[name] = cf.within_range(exprs[name], target)
        values, targets = [exprs[name] for name in made], list(made.values())
        computation = Computation(values, targets, scheduler=scheduler)
        scattered = [n for n, block in _blocks(computation).items() if _scatters(block, targets[n])]
        unsuited, filled = sorted({*computation.unsuited(), *scattered}), list(targets)
        if unsuited:
            folder = cleanup.enter_context(scratch_for(location))
            for n in unsuited:
                region = tuple(map(range, targets[n].shape))
                filled[n] = _staged(os.path.join(folder, str(n)), targets[n], region, scheduler)
            for n, tiles in _fill(values, filled, scheduler).items():
                _copy(tiles, targets[n], scheduler)
        else:
            computation.run()


def _blocks(computation: Computation) -> dict[int, Shape]:
    """The shape in which each target is written."""
    return {
        key: tuple(1 if axis is None else work.routine.block[axis] for axis, _, _ in index_map)
        for work, _ in computation.plan.passes
        for key, _, index_map in work.direct + work.finished
        if isinstance(key, int)
    }


def _scatters(block: Shape, target: Stored) -> bool:
    """Whether such blocks would fill a large array a few bytes at a time, as columns do a file of rows."""
    run = run_length(block, target.shape, slowest_first(target.strides)) * target.dtype.itemsize
    return target.storage_chunks is None and target.nbytes > CHUNK_BYTES and run < SHORT_WRITE_BYTES


def _fill(exprs: Sequence[Expr], targets: Sequence[Stored], scheduler: Any) -> dict[int, Staged]:
    """Compute into the targets, and give the staged ones as they were laid out."""
    computation = Computation(exprs, targets, scheduler=scheduler)
    blocks = _blocks(computation)
    staged = {n: t.suited_to(blocks.get(n, t.shape)) for n, t in enumerate(targets) if isinstance(t, Staged)}
    if any(tiles is not targets[n] for n, tiles in staged.items()):
        computation = Computation(
            exprs, [staged.get(n, t) for n, t in enumerate(targets)], scheduler=scheduler
        )
    computation.run()
    return staged


def _wanted(expr: Expr, chunks: Any, layouts: Layouts) -> Wanted:
    layout, shape = layouts.of(expr), expr.shape
    # As numpy.save does, keep Fortran order rather than transposing it.
    strides = [stride for stride, n in zip(layout.strides, shape, strict=True) if n > 1]
    fortran = len(strides) > 1 and 0 not in strides and strides == sorted(set(strides))
    block = _clipped(layout.storage_chunks if chunks is None else checked_chunks(chunks, shape), shape)
    if chunks is None and math.prod(block) * expr.dtype.itemsize not in KEPT_CHUNK_BYTES:
        small = math.prod(block) * expr.dtype.itemsize < CHUNK_BYTES
        order = slowest_first(layout.strides) if 0 not in strides else list(range(len(shape)))
        block = tile_shape(shape, block if small else None, order, CHUNK_BYTES // expr.dtype.itemsize)
    return Wanted(shape, expr.dtype, fortran, block, chunks is not None)


def _wanted_sparse(expr: Expr, chunks: Any, label: str, scheduler: Any) -> WantedSparse:
    if chunks is not None and not (isinstance(chunks, Integral) and int(chunks) > 0):
        raise ValueError(
            f"{label}: for a sparse array, chunks is one positive number of stored values, not {chunks!r}. "
            "To save it densely, save x.todense()."
        )

    def entries() -> tuple[Sparse, Iterator[Entries]]:
        # To save it densely unasked could take terabytes.
        if (found := sparse_entries(expr, scheduler)) is None:
            raise ValueError(
                f"{label} was not saved: the array no longer has one fill value, since its zeros meet NaN, "
                "an infinity or a zero divisor. Avoid those, as with nf.where(total == 0, 1, total), "
                "or save x.todense()."
            )
        return found

    return WantedSparse(expr.shape, expr.dtype, int(chunks or PAGE), entries)


def _clipped(block: Shape, shape: Shape) -> Shape:
    return tuple(max(min(length, n), 1) for length, n in zip(block, shape, strict=True))


def store(value: Operand, location: Location, name: str | None, region: Any, scheduler: Any) -> None:
    destination = dispatch.destination(location, name)
    target = destination.target()
    key = ... if region is None else region
    index_map, shape = subscript(key, target.shape)
    destination.check_dtype(value.dtype if isinstance(value, Expr) else np.result_type(type(value)))
    expr = fitted(narrowed(value, target.dtype, target.label, "safe"), shape)
    expr = cf.within_range(expr, target)
    if not math.prod(shape):
        return
    if is_shared(write_target(location)):  # the other names keep the old file
        whole = assign(source(dispatch.member(Asked(location, name))), key, expr)
        return save(Contents({None: whole}), location, True, False, None, scheduler)
    # Give the values the target's rank and direction.
    box = tuple(span if span.step > 0 else span[::-1] for _, span, _ in index_map)
    inverse = [along(0, range(1))] * len(shape)
    for k, (axis, span, _) in enumerate(index_map):
        if axis is not None:
            inverse[axis] = along(k, range(len(span))[:: 1 if span.step > 0 else -1])
    expr = view(expr, tuple(inverse), tuple(map(len, box)))
    # Values that come from the target must be read and written with no other store in between.
    exclusive = origins.may_read([expr], location)
    with ExitStack() as held:
        if exclusive:
            held.enter_context(destination.held())
            journal.finish(destination)
        folder = held.enter_context(workbench(destination.journal, target.label))
        staged = _staged(os.path.join(folder, journal.VALUES), target, box, scheduler)
        staged = _fill([expr], [staged], scheduler)[0]
        journal.prepare(folder, staged, target)
        if not exclusive:
            held.enter_context(destination.held())
        journal.commit(destination, folder, staged, partial(_copy, scheduler=scheduler), target)


def _staged(path: str, target: Stored, region: Box, scheduler: Any) -> Staged:
    resources = schedulers.current(Settings.current(), scheduler).resources
    # A block that fills a tile may need several buffers of its size.
    nbytes = min(TILE_BYTES, resources.memory_limit // resources.threads // 16)
    order = slowest_first(target.strides)
    cuts = cuts_within(
        region, tile_shape(target.shape, target.storage_chunks, order, nbytes // target.dtype.itemsize)
    )
    blob = sized(path, math.prod(map(len, region)) * target.dtype.itemsize, target.label)
    staged = Staged(blob, region, cuts, target.dtype, tuple(order))
    needed = _copy_bytes(staged, target) * (resources.threads if resources.remote else 1)
    if needed > resources.memory_limit:
        raise MemoryLimitError(
            Message(
                f"Writing the chunks of {target.label} needs {size_text(needed)}, and ",
                Parameter("memory_limit"),
                f" is {size_text(resources.memory_limit)}. Raise the limit, or use smaller ",
                Parameter("chunks", ""),
                ".",
            )
        )
    return staged


def _copy_bytes(staged: Staged, target: Stored) -> int:
    tile = math.prod(staged.largest_tile) * staged.dtype.itemsize
    return tile + target.handle_bytes(tile) + 1


def _copy(staged: Staged, target: Stored, scheduler: Any) -> None:
    chosen, limiter = schedulers.current(Settings.current(), scheduler), TaskLimiter()
    workers, threads, limit, _ = chosen.resources
    count = min(staged.tiles, max(TASKS_PER_THREAD * workers * threads, min(staged.tiles // 16, USUAL_TASKS)))
    name = f"store-tiles-{os.urandom(16).hex()}"
    tasks = {
        (name, i): Task((name, i), _copy_tiles, staged, target, range(i, staged.tiles, count), limiter)
        for i in range(count)
    }
    chosen.run(tasks, list(tasks), limiter, min(threads, max(limit // _copy_bytes(staged, target), 1)))


def _copy_tiles(staged: Staged, target: Stored, numbers: range, limiter: TaskLimiter) -> None:
    with limiter.admitted():
        for number in numbers:
            limiter.check()
            staged.copy_into(target, range(number, number + 1))
