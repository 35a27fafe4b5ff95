"""Jobs: each result, and each reduction that must come earlier, lowered and given its own grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ndfold.backends.discovery import backends
from ndfold.backends.protocol import Backend
from ndfold.errors import MemoryLimitError
from ndfold.ir.attributes import Affine, Load
from ndfold.ir.indexing import (
    MAX_SIZE,
    Axes,
    IndexMap,
    Shape,
    along,
    axes_of,
    footprint,
    identity,
    point,
    renumbered,
    slowest_first,
    volume,
)
from ndfold.ir.node import Expr
from ndfold.ir.ops import Op
from ndfold.ir.program import flatten, varying_axes
from ndfold.ir.rearranging import REARRANGEMENTS
from ndfold.ir.rewriting import nodes, rewrite, walk
from ndfold.plan.domain import LARGE_BLOCK
from ndfold.plan.grid import AccessPattern, choose_grid, leaf_blocks
from ndfold.plan.layout import Layouts
from ndfold.plan.lowering import EARLIER, Lowering, folded, operand_axes
from ndfold.plan.materializing import with_materialized
from ndfold.plan.narrowing import narrowed
from ndfold.plan.resident import is_resident
from ndfold.plan.searches import with_searches
from ndfold.reductions.declaration import LibraryOp, Segmented, Traced, traced
from ndfold.stages.copy import suits
from ndfold.stages.stage import Request
from ndfold.storage.protocol import Stored
from ndfold.storage.read_costs import ReadCounter

# A load of such a node runs a job of its own, for each box.
WALKED = (Op.WHOLE, Op.SCAN, Op.WINDOW, Op.LIBRARY)
SMALLEST_BLOCK = 2**16
# A column of a wide file takes a system call for each row. Threads can share those only in several blocks.
BLOCK_CALLS = 2**12


class Result(NamedTuple):
    """An array that a job makes: a request, by number, or the node of what later jobs need."""

    key: int | Expr
    expr: Expr
    index_map: IndexMap


@dataclass(eq=False)
class Job:
    """A lowered expression with its grid.

    The axes of its domain are longer than 1 and run slowest first, so that alike jobs are equal in shape.

    If blocks cut some reduced axes, those are `merged`, `values` is a state, and `reduction`
    says what to do with it. Otherwise `values` is the one result.
    """

    backend: Backend
    shape: Shape
    block: Shape
    phase: Shape  # how much the first block along each axis falls short
    index_map: IndexMap  # from the domain into its result
    values: list[Expr]
    merged: Axes
    reduction: Traced | None
    inputs: list[
        Any
    ]  # stored arrays, and the nodes of earlier results, of reshapes and joins, and of indices
    names: list[str]
    fields: list[Axes]  # the axes of each of a state's `values`
    spread: int  # how many positions of the domain, along ranks and bins, stand for one element of data
    leaf: int  # as `BlockProgram.leaf`
    is_resident: bool
    needs: list[Expr] = field(default_factory=list)  # the results of earlier jobs
    results: list[Result] = field(default_factory=list)
    level: int = 0  # how many jobs must come before it


def make_jobs(
    requests: Sequence[Request], backend: Backend, resident: int
) -> tuple[list[Job], dict[Expr, Job]]:
    """The jobs that `requests` take, each after those that it needs.

    With them come the jobs for the expressions beneath reshapes and joins, which their readers run. Blocks of
    data that is on the backend's device have up to `resident` elements.
    """
    exprs = [request.expr for request in requests]
    exprs = exprs if backend.memory_space.on_device else with_searches(exprs)
    layouts, exprs = Layouts(), narrowed(with_materialized(exprs))
    wanted = [_job(x, None, r, layouts, backend, resident) for x, r in zip(exprs, requests, strict=True)]
    earlier: dict[Expr, Job] = {}
    inline: dict[Expr, Job] = {}

    def parts(each: Job | Expr) -> list[Job | Expr]:
        if isinstance(each, Job):
            return [x for x in each.inputs if isinstance(x, Expr) and x.op is not Op.INDEX]
        if each.op in WALKED:
            return [inlined(each, backend)]
        args = each.args if each.op in (Op.VIEW, *REARRANGEMENTS) else ()
        return [x if _is_read(x) else inlined(x, _backend_beneath(each, x, backend)) for x in args]

    def inlined(x: Expr, on: Backend) -> Job:
        if x not in inline:
            inline[x] = job = _job(x, None, None, layouts, on, resident)
            job.results.append(Result(0, x, job.index_map))
        return inline[x]

    def needed(job: Job) -> list[Job]:
        job.needs = [
            x for x in walk(list[Job | Expr]([job]), parts) if isinstance(x, Expr) and x.op in EARLIER
        ]
        for x in job.needs:
            if x not in earlier:
                earlier[x] = _job(
                    x.args[0], x if x.op is Op.REDUCE else None, None, layouts, backend, resident
                )
        return [earlier[x] for x in job.needs]

    jobs = walk(wanted, needed)
    for number, (job, request) in enumerate(zip(wanted, requests, strict=True)):
        maker, index_map = job, job.index_map
        if _only_rearranges(job):  # then the reduction's own job can write the result
            array, seen = job.values[0].attr
            maker = earlier[array]
            moved = {each.axis: maker.index_map[k] for k, each in enumerate(seen)}
            index_map = tuple(point(0) if each.axis is None else moved[each.axis] for each in index_map)
        maker.results.append(Result(number, request.expr, index_map))
    idle = {job for job in wanted if not job.results}
    jobs = [job for job in jobs if job not in idle]
    for x in dict.fromkeys(x for job in jobs for x in job.needs):
        earlier[x].results.append(Result(x, x, earlier[x].index_map))
    for job in jobs:
        job.level = max((earlier[x].level + 1 for x in job.needs), default=0)
    return jobs, inline


def _backend_beneath(rearranged: Expr, x: Expr, backend: Backend) -> Backend:
    """A device computes what lies beneath windows, follows from a walk, or comes from its own memory.

    Anything else is rearranged in host memory, so it is computed there by the backend that every worker has.
    """
    if not backend.memory_space.on_device or rearranged.op is Op.WINDOWS or is_resident([rearranged]):
        return backend
    beneath = walk([x], lambda each: () if each.op in (*EARLIER, *WALKED) else each.args)
    return backend if any(each.op in WALKED for each in beneath) else backends()["numpy"]


def _is_read(x: Expr) -> bool:
    """Whether a virtual source can read it as it is. That includes a view which repeats nothing."""
    if x.op is Op.VIEW:
        return x.args[0].op in (Op.SOURCE, *WALKED) and len(axes_of(x.attr)) == sum(n != 1 for n in x.shape)
    return x.op in (Op.SOURCE, Op.MATERIALIZE, *REARRANGEMENTS, *WALKED)


def _only_rearranges(job: Job) -> bool:
    if job.values[0].op is not Op.LOAD or job.needs != [job.values[0].attr.array]:
        return False
    if math.prod(job.shape) != math.prod(job.needs[0].shape):  # ranks and bins are all made, wanted or not
        return False
    seen = [each for each in job.values[0].attr.index_map if each.axis is not None]
    return len(seen) == len(job.shape) and all(p == along(p.axis, range(job.shape[p.axis])) for p in seen)


def _job(
    expr: Expr,
    reduce: Expr | None,
    request: Request | None,
    layouts: Layouts,
    backend: Backend,
    resident: int,
) -> Job:
    """The job that computes `expr` or, given `reduce`, that reduction of expressions like it."""
    if math.prod(expr.shape) > MAX_SIZE:  # only a sparse array can be so large
        raise MemoryLimitError(
            "This work visits every element of a sparse array, and their number is past the limit of 2**63. "
            "Take a slice of the array first."
        )
    lowering = Lowering(expr.shape, layouts)
    index_map, reduced = identity(expr.shape), frozenset[int]()
    library_op = (
        reduce.attr.reduction if reduce is not None and isinstance(reduce.attr.reduction, LibraryOp) else None
    )
    trailing = range(len(expr.shape))[len(expr.shape) - library_op.trailing :] if library_op else range(0)
    is_segmented = isinstance(library_op, Segmented)
    if reduce is not None and is_segmented:
        fold = traced(reduce).fold
        state_bytes = sum(fold.instructions[n].dtype.itemsize for n in fold.results)
        lowering.domain.set_groups(len(expr.shape) - 1, state_bytes)
    elif reduce is not None and library_op is not None:
        # Ranks cost much for each block, so few values are better made first and then ranked at once.
        lowering.absorbing = not trailing or volume(expr.shape, range(trailing.start)) > LARGE_BLOCK
        domain = lowering.domain
        domain.spaces = operand_axes(reduce)
        domain.whole = set(domain.axes & {*trailing, *library_op.whole_axes(reduce.attr.axes)})
        domain.bins = frozenset(trailing)
        if library_op.keeps_best:
            domain.keep_best(expr.shape, reduce.attr.axes, index_map)
    values = lowering.lower([expr] if reduce is None else reduce.args)
    domain, lowered = lowering.domain, nodes(*values)
    domain.calls_library = (library_op is not None and not is_segmented) or any(
        x.op is Op.LIBRARY for x in lowered
    )
    # A backend that joins loops merges the states of small parts of a block, so even a single block has one.
    in_parts, programs = backend.joins_loops and library_op is None and all(domain.shape), None
    if reduce is not None:
        in_parts = in_parts and domain.whole.isdisjoint(reduce.attr.axes)
        values, reduced, programs = folded(reduce, values, index_map, stepwise=in_parts)
        index_map = identity(reduce.shape)
    loads = [x.attr for x in lowered if x.op is Op.LOAD]
    inputs = [_access_pattern(source, seen, layouts) for source, seen in loads]
    walked = [_access_pattern(x, seen, layouts)._replace(weight=0) for x, seen in lowering.walked]
    elements = backend.block_elements
    if on_device := backend.memory_space.on_device and is_resident(source for source, _ in loads):
        elements = max(elements, resident)
    # Each large input has a tile, and together they should stay near the cache's size.
    large = sum(pattern.weight >= elements for pattern in inputs)
    elements = max(elements >> max(large.bit_length() - 2, 0), min(elements, SMALLEST_BLOCK))
    if (
        reduce is None
        and not domain.whole
        and (calls := _most_calls(loads, tuple(domain.shape))) > BLOCK_CALLS
    ):
        elements = min(elements, math.prod(domain.shape) * BLOCK_CALLS // calls)

    def grid_for(target: Stored | None) -> tuple[list[int], list[int], list[int]]:
        if target is None:
            return choose_grid(domain, inputs + walked, None, reduced, elements)
        # With no fold in it, any grid gives the same bits.
        size = elements if domain.whole else max(elements, target.write_elements)
        return choose_grid(
            domain, inputs + walked, _access_pattern(target, index_map, layouts), reduced, size
        )

    target, staging = (None, None) if request is None else (request.target, request.staging)
    order, block, phase = grid_for(target or staging)
    if target and staging and not suits(target, tuple(domain.shape), tuple(block), tuple(phase), index_map):
        order, block, phase = grid_for(staging)

    merged = frozenset(order.index(axis) for axis in reduced if in_parts or block[axis] < domain.shape[axis])
    names, fields = lowering.absorbed[:1], []
    values, index_map = _renumbered(values, order), renumbered(index_map, order)
    if reduce is not None and programs is not None:
        names = [reduce.attr.reduction.name]
        # A count that no mask affects is one number for all slices.
        fields = [axes_of(() if x.op is Op.SIZE else index_map) for x in values]
        if library_op is not None:
            last = axes_of(renumbered(identity(expr.shape)[-1:], order))
            programs, state = traced(reduce).placed(frozenset(), last), flatten(values)
            varying = varying_axes(state)
            fields = [varying[n] for n in state.results]
        if not merged and not is_segmented:
            values, programs = [programs.finished(values)], None
    ranks = domain.ranks.union(() if library_op and library_op.walks else trailing)
    return Job(
        backend=backend,
        shape=tuple(domain.shape[axis] for axis in order),
        block=tuple(block[axis] for axis in order),
        phase=tuple(phase[axis] for axis in order),
        index_map=index_map,
        values=values,
        merged=merged,
        reduction=programs,
        inputs=list(
            dict.fromkeys([source for source, _ in loads] + [x for x in lowered if x.op is Op.INDEX])
        ),
        names=names,
        fields=fields,
        spread=max(volume(block if is_segmented else domain.shape, ranks), 1),
        leaf=leaf_blocks(domain, block, reduced) if is_segmented else 0,
        is_resident=on_device,
    )


def _most_calls(loads: Sequence[Load], shape: Shape) -> int:
    """The calls that it takes to read one of these from its file, at the most."""
    whole = tuple(map(range, shape))
    in_files = (load for load in loads if isinstance(load.array, Stored) and load.array.max_gap)
    counted = (ReadCounter(array).add(footprint(seen, whole, windowed=True)) for array, seen in in_files)
    return max((each.requests for each in counted), default=0)


def _access_pattern(array: Stored | Expr, index_map: IndexMap, layouts: Layouts) -> AccessPattern:
    if isinstance(array, Expr):
        _, strides, _, chunk, _ = layouts.of(array)
        storage_chunks = chunk if array.op in (*REARRANGEMENTS, *WALKED) and math.prod(chunk) > 1 else None
    else:
        strides, storage_chunks = array.strides, array.storage_chunks
    if isinstance(array, Expr) and array.op is Op.WINDOWS:  # they overlap, so a step can change the order
        strides = tuple(stride * seen.source.step for stride, seen in zip(strides, index_map, strict=True))
    moving = (index_map[k].axis for k in slowest_first(strides) if strides[k])
    weight = math.prod(len(axis_map.source) for axis_map in index_map) * array.dtype.itemsize
    return AccessPattern(
        weight, tuple(axis for axis in moving if axis is not None), storage_chunks, index_map
    )


def _renumbered(values: list[Expr], order: list[int]) -> list[Expr]:
    if order == list(range(len(order))):
        return values

    def moved(axes: Axes) -> Axes:
        return frozenset(map(order.index, axes))

    def rule(x: Expr, args: list[Expr]) -> Expr:
        attr = x.attr
        match x.op:
            case Op.LOAD:
                attr = Load(attr.array, renumbered(attr.index_map, order))
            case Op.INDEX:
                attr = Affine(attr.offset, tuple(sorted((order.index(a), step) for a, step in attr.steps)))
            case Op.SIZE:
                attr = moved(attr)
            case Op.FOLD:
                attr = attr._replace(axes=moved(attr.axes))
            case Op.LIBRARY:
                attr = attr._replace(folded=moved(attr.folded), across=moved(attr.across))
            case Op.SCAN | Op.WINDOW | Op.SEGMENT:
                attr = attr._replace(axes=moved(attr.axes), across=moved(attr.across))
        return x.with_attr(attr, args)

    return rewrite(values, rule)
