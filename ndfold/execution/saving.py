"""Saving to new files, and storing into existing ones."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import cache, partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.discovery import named
from ndfold.errors import Message, Parameter
from ndfold.execution.chunks import Chunking
from ndfold.execution.computation import Computation
from ndfold.execution.entries import sparse_entries
from ndfold.execution.running import run_graph
from ndfold.ir.indexing import Box, Shape, along, slowest_first, subscript
from ndfold.ir.node import Expr, Operand, view
from ndfold.ir.operations import assign, fitted, narrowed, source
from ndfold.plan.layout import Layouts
from ndfold.plan.plan import Plan
from ndfold.plan.planner import Planner
from ndfold.runtime.scheduler import Scheduler, current
from ndfold.settings import Settings
from ndfold.sparse.recognizing import looks_sparse
from ndfold.stages.copy import Copy
from ndfold.storage import journal, origins
from ndfold.storage.drafts import work_folder
from ndfold.storage.formats import Opaque, OpenRequest, SaveOptions, SparseArraySpec, cf, dispatch
from ndfold.storage.formats.text import STRING_BYTES, STRINGS, Text
from ndfold.storage.location import Location
from ndfold.storage.protocol import ArraySpec, Description, Origin, Stored
from ndfold.storage.publish import is_shared, scratch_for, sized, write_target
from ndfold.storage.sparse.entries import Entries
from ndfold.storage.sparse.sources import PAGE, Sparse
from ndfold.storage.staging import Staged, StagingFiles, staged_layout


class Contents(NamedTuple):
    """What is to be saved. The name None stands for the only array of a file."""

    arrays: Mapping[str | None, Expr | Opaque | Text]
    descriptions: Mapping[str | None, Description] = {}  # these arrays get no other attributes or dimensions
    groups: Mapping[str, dict[str, Any]] = {}  # nor do these groups

    @property
    def shapes(self) -> dict[str | None, Shape]:
        return {name: each.shape for name, each in self.arrays.items()}


def save(
    contents: Contents, location: Location, overwrite: bool, replace: bool, chunking: Chunking, scheduler: Any
) -> None:
    """With `replace`, the contents are a whole container, which takes an old one's place if `overwrite`."""
    arrays = contents.arrays
    check_names(list(arrays))
    kind, location = dispatch.written_as(location), write_target(location)
    check_chunking(chunking, kind, location.label)
    by_name = chunking.by_array(contents.shapes, contents.descriptions)
    exprs = {name: expr for name, expr in arrays.items() if isinstance(expr, Expr)}
    layouts, wanted = Layouts(), dict[str | None, Any](arrays)
    for name, expr in exprs.items():
        if expr.shape and kind == "zarr" and looks_sparse(expr):
            wanted[name] = _wanted_sparse(expr, by_name[name], location.label, scheduler)
        else:
            wanted[name] = _wanted(expr, by_name[name], layouts)
        wanted[name] = wanted[name]._replace(origin=origins.origin(expr, contents.descriptions.get(name)))
    for name, text in arrays.items():
        if isinstance(text, Text):
            wanted[name] = _wanted_text(text, by_name[name])
    terms = SaveOptions(
        overwrite, replace, contents.groups, overwrite and origins.may_read(exprs.values(), location)
    )
    create(location, wanted, exprs, terms, scheduler)


def check_names(names: list[str | None]) -> None:
    if not all(name is None or (isinstance(name, str) and name) for name in names):
        raise TypeError(f"An array's name must be text that is not empty, unlike one of {names!r:.200}.")


def check_chunking(chunking: Chunking, kind: str, label: str) -> None:
    if chunking.shards is not None and kind != "zarr":
        problem, word = "only Zarr is saved in shards", "shards"
    elif chunking.chunks is not None and kind not in ("zarr", "netcdf4"):
        problem, word = "only Zarr and NetCDF are saved in chunks", "chunks"
    else:
        return
    raise ValueError(Message(f"{label}: {problem}, so leave out ", Parameter(word, ""), "."))


def create(
    location: Location,
    wanted: Mapping[str | None, Any],
    exprs: dict[str | None, Expr],
    terms: SaveOptions,
    scheduler: Any,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Have the format make the `wanted` arrays, and compute into those that it leaves to be filled.

    `check` is called once the format has seen what the arrays will replace.
    """
    with dispatch.create(location, wanted, terms) as made, ExitStack() as cleanup:
        check()
        if not made:
            return
        for name, target in made.items():
            if wanted[name].origin.given is None and wanted[name].origin.copied is None:
                exprs[name] = cf.within_range(exprs[name], target)
        values, targets = [exprs[name] for name in made], list(made.values())
        folder = cache(lambda: cleanup.enter_context(scratch_for(location)))
        tile_bytes = _tile_bytes(scheduler)
        staging = StagingFiles(
            [staged_layout(target, tuple(map(range, target.shape)), tile_bytes) for target in targets],
            lambda n, nbytes: sized(os.path.join(folder(), str(n)), nbytes, targets[n].label),
        )
        Computation(values, targets, staging=staging, scheduler=scheduler).run()


def _wanted(expr: Expr, chunking: Chunking, layouts: Layouts) -> ArraySpec:
    layout, shape = layouts.of(expr), expr.shape
    # As numpy.save does, keep Fortran order rather than transposing it.
    strides = [stride for stride, n in zip(layout.strides, shape, strict=True) if n > 1]
    fortran = len(strides) > 1 and 0 not in strides and strides == sorted(set(strides))
    order = slowest_first(layout.strides) if 0 not in strides else list(range(len(shape)))
    chunks, shards = chunking.shapes(shape, expr.dtype.itemsize, layout.storage_chunks, order)
    return ArraySpec(shape, expr.dtype, fortran, chunks, chunking.chunks is not None, shards=shards)


def _wanted_text(text: Text, chunking: Chunking) -> ArraySpec:
    itemsize, order = STRING_BYTES if text.dtype == STRINGS else text.dtype.itemsize, range(len(text.shape))
    chunks, shards = chunking.shapes(text.shape, itemsize, text.storage_chunks or text.shape, list(order))
    is_chosen, origin = chunking.chunks is not None, Origin(text.description)
    return ArraySpec(text.shape, text.dtype, False, chunks, is_chosen, origin, text, shards)


def _wanted_sparse(expr: Expr, chunking: Chunking, label: str, scheduler: Any) -> SparseArraySpec:
    chunks, shards = chunking
    if shards is not None:
        problem = f"{label}: a sparse array is not saved in shards. Make it dense, or leave out "
        raise ValueError(Message(problem, Parameter("shards", ""), "."))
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

    return SparseArraySpec(expr.shape, expr.dtype, int(chunks or PAGE), entries)


def store(value: Operand, location: Location, name: str | None, region: Any, scheduler: Any) -> None:
    location = write_target(location)  # once, since another write may replace a link into a cache
    destination = dispatch.destination(location, name)
    target = destination.target()
    key = ... if region is None else region
    index_map, shape = subscript(key, target.shape)
    destination.check_dtype(value.dtype if isinstance(value, Expr) else np.result_type(type(value)))
    expr = fitted(narrowed(value, target.dtype, target.label, "safe"), shape)
    expr = cf.within_range(expr, target)
    if not math.prod(shape):
        return
    if is_shared(location):  # the other names keep the old file
        whole = assign(source(dispatch.member(OpenRequest(location, name))), key, expr)
        return save(Contents({None: whole}), location, True, False, Chunking(), scheduler)
    # Give the values the target's rank and direction.
    box = tuple(span if span.step > 0 else span[::-1] for _, span, _ in index_map)
    inverse = [along(0, range(1))] * len(shape)
    for k, (axis, span, _) in enumerate(index_map):
        if axis is not None:
            inverse[axis] = along(k, range(len(span))[:: 1 if span.step > 0 else -1])
    expr = view(expr, tuple(inverse), tuple(map(len, box)))
    # Values that come from the target must be read and written with no other store in between.
    exclusive = origins.may_read([expr], location)
    with ExitStack() as cleanup:
        if exclusive:
            cleanup.enter_context(destination.locked())
            journal.finish(destination)
        folder = cleanup.enter_context(work_folder(destination.journal, target.label))
        staged = stage(expr, target, box, folder, scheduler)
        journal.prepare(folder, staged, target)
        if not exclusive:
            cleanup.enter_context(destination.locked())
        journal.commit(destination, folder, staged, partial(copy_staged, scheduler=scheduler), target)


def stage(expr: Expr, target: Stored, region: Box, folder: str, scheduler: Any) -> Staged:
    """Compute the values for a region of `target` into a file in `folder`."""
    path = os.path.join(folder, journal.VALUES)
    layout = staged_layout(target, region, _tile_bytes(scheduler))
    _copy_plan(layout, target, scheduler)  # which refuses now what could not be finished later
    staging = StagingFiles([layout], lambda _, nbytes: sized(path, nbytes, target.label))
    Computation([expr], [None], staging=staging, scheduler=scheduler).run()
    return staging.made[0]


def _tile_bytes(scheduler: Any) -> int:
    """A block that fills a staged tile may need several buffers of its size."""
    resources = current(Settings.current(), scheduler).resources
    return resources.memory_limit // resources.threads // 16


def _copy_plan(staged: Staged, target: Stored, scheduler: Any) -> tuple[Scheduler, Plan]:
    chosen = current(Settings.current(), scheduler)
    copy = Copy(0, staged, target, chosen.resources.workers * chosen.resources.threads, is_filled=True)
    plan = Planner(chosen.settings, chosen.resources, named("numpy")).plan_alone(copy)
    plan.check()
    return chosen, plan


def copy_staged(staged: Staged, target: Stored, scheduler: Any) -> None:
    """A store's copy is a plan of its own, since the journal is committed between the two."""
    chosen, plan = _copy_plan(staged, target, scheduler)
    graph = plan.graph({0: staged})
    run_graph(chosen, plan, graph, graph.writers[0], [target], is_announced=True)
