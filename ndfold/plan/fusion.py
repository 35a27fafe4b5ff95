"""Fusing jobs that walk the same grid over the same data into one program."""

from __future__ import annotations

import itertools
import math
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ndfold.backends.interpreter import StateLayout
from ndfold.backends.joining import Merging
from ndfold.backends.protocol import Backend
from ndfold.backends.schedule import InPlace, schedule
from ndfold.ir.attributes import Slot, StateField
from ndfold.ir.indexing import Axes, axes_of, volume
from ndfold.ir.node import Expr, node
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction, Program, flatten
from ndfold.plan.jobs import WALKED, Job, Result, make_jobs
from ndfold.plan.layout import Layouts, chunk_span, regrouped_stride
from ndfold.plan.lowering import EARLIER
from ndfold.plan.resident import read_in_place, written_in_place
from ndfold.plan.union_find import UnionFind
from ndfold.stages.blocks import BlockProgram, grid_of
from ndfold.stages.compress import Compressed
from ndfold.stages.concat import Concatenated
from ndfold.stages.halos import Read, group_reads
from ndfold.stages.inline import Computed, Viewed
from ndfold.stages.insert import Inserted
from ndfold.stages.lookup import LookedUp, suits_a_device
from ndfold.stages.map_reduce.memory import device_bytes
from ndfold.stages.map_reduce.stage import Output
from ndfold.stages.regroup import COMPUTE_COST, READ_COST, Regrouped
from ndfold.stages.runs import Stitched
from ndfold.stages.stage import Intermediate, Request
from ndfold.stages.windows import Windowed
from ndfold.storage.protocol import Stored, byte_strides

RESIDENT_SCRATCH = 288 * 2**20  # bytes: a tile of 2**26 float32 values, and the states beside it


class Fused(NamedTuple):
    """A map-reduce stage, but for how it is split into tasks."""

    names: list[str]  # of its reductions
    program: BlockProgram
    sources: list[Stored]
    direct: list[Output]
    finished: list[Output]


def fused_jobs(requests: Sequence[Request], backend: Backend) -> list[Fused]:
    """In an order in which they can run. Blocks on a device shrink until their scratch memory is modest."""
    elements = backend.resident_block_elements
    while True:
        fused = _fuse(*make_jobs(requests, backend, elements), requests)
        large = [
            x for x in fused if x.program.is_resident and math.prod(x.program.block) > backend.block_elements
        ]
        heavy = [(x, n) for x in large if (n := device_bytes(x.program, x.sources)) > RESIDENT_SCRATCH]
        if not heavy or elements <= backend.block_elements:
            return fused
        fitting = min(math.prod(x.program.block) * RESIDENT_SCRATCH // nbytes for x, nbytes in heavy)
        elements = 1 << max(min(fitting, elements - 1), 1).bit_length() - 1


def _fuse(jobs: Sequence[Job], inline: Mapping[Expr, Job], requests: Sequence[Request]) -> list[Fused]:
    """`inline` has the jobs that their readers run."""
    earlier = (result.key for job in jobs for result in job.results if isinstance(result.key, Expr))
    intermediates = {x: _intermediate(x) for x in earlier}

    def outputs(results: Sequence[Result]) -> list[Output]:
        return [
            Output(key if isinstance(key, int) else intermediates[key], x.shape, x.dtype, index_map)
            for key, x, index_map in results
        ]

    fused, layouts = [], Layouts()
    for siblings in _sharing_inputs(jobs):
        # One stage has one merge tree. A job that merges nothing can ride along with any.
        by_tree: dict[Axes, list[Job]] = defaultdict(list)
        first = next((job.merged for job in siblings if job.merged), frozenset[int]())
        for job in siblings:
            by_tree[job.merged if job.reduction else first].append(job)
        for merged, group in by_tree.items():
            sources = _Sources(inline, intermediates, layouts, group[0].backend)
            program, direct, finished = _program(group, merged, sources, requests)
            names = list(dict.fromkeys(name for job in group for name in job.names))
            fused.append(Fused(names, program, sources.arrays, outputs(direct), outputs(finished)))
    return fused


def _intermediate(x: Expr) -> Intermediate:
    if x.op is Op.MATERIALIZE and x.attr is not None:
        return Intermediate.exchanged(x.shape, x.dtype, x.attr)
    return Intermediate(x.shape, x.dtype, byte_strides(x.shape, x.dtype), is_step=x.op is Op.MATERIALIZE)


def _sharing_inputs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Jobs of one level and one grid, grouped where common inputs connect them."""
    connections, groups = UnionFind(), defaultdict(list)
    for job in jobs:
        # Groups fuse only with those of the same labels, which come first, so that blocks can be skipped.
        for source in job.inputs[: 1 if job.leaf else None] or [None]:
            connections.link(job, (job.level, job.shape, job.block, job.phase, job.leaf, source))
    for job in sorted(jobs, key=lambda job: job.level):
        groups[connections.root(job)].append(job)
    return list(groups.values())


class _Field(NamedTuple):
    """A field of a state. Reductions share it unless `owner` sets theirs apart."""

    value: Expr
    axes: Axes
    owner: Job | None


def _program(
    jobs: list[Job], merged: Axes, sources: _Sources, requests: Sequence[Request] = ()
) -> tuple[BlockProgram, list[Result], list[Result]]:
    """One program for all the jobs; the results that each block gives; and those that merged states give.

    With no `requests`, it is for a virtual source.
    """
    numbers: dict[_Field, int] = {}
    merges: dict[_Field, Expr] = {}
    direct: list[tuple[Result, Expr]] = []
    finished: list[tuple[Result, Expr]] = []

    def incoming(side: int, fields: list[_Field]) -> list[Expr]:
        return [
            node(Op.STATE, (), f.value.dtype, StateField(side, numbers.setdefault(f, len(numbers)), f.axes))
            for f in fields
        ]

    for job in jobs:
        if job.reduction is None:
            direct += [(result, job.values[0]) for result in job.results]
            continue
        for owner in (None, job):  # equal fields are shared if they also merge in the same way
            known = len(numbers)
            fields = [_Field(x, axes, owner) for x, axes in zip(job.values, job.fields, strict=True)]
            rules = job.reduction.merged(incoming(0, fields), incoming(1, fields))
            if all(merges.get(f, rule) is rule for f, rule in zip(fields, rules, strict=True)):
                break
            while len(numbers) > known:
                numbers.popitem()
        merges.update(zip(fields, rules, strict=True))
        value = job.reduction.finished(incoming(0, fields))
        finished += [(result, value) for result in job.results]

    def outputs(made: list[tuple[Result, Expr]]) -> list[Expr]:
        return [
            node(Op.OUTPUT, (x,), x.dtype, Slot(i, axes_of(r.index_map))) for i, (r, x) in enumerate(made)
        ]

    def kept(values: dict[_Field, Expr]) -> list[Expr]:
        return [
            in_place(x) if x.op is Op.SEGMENT else node(Op.KEEP, (x,), x.dtype, Slot(numbers[f], f.axes))
            for f, x in values.items()
        ]

    def in_place(segment: Expr) -> Expr:
        """It merges straight into the state, so it must know which fields are its own."""
        number = {f.value: n for f, n in numbers.items()}
        walk = segment.attr
        parts = (
            node(Op.SEGMENT, segment.args, x.dtype, walk._replace(part=n))
            for n, x in enumerate(walk.identity)
        )
        own, groups = tuple(number[x] for x in parts), volume(first.shape, walk.across)
        return segment.with_attr(walk._replace(fields=own, groups=groups), segment.args)

    first = jobs[0]
    each_block, reads = sources.read_by(flatten(kept({f: f.value for f in numbers}) + outputs(direct)))
    merge, block, backend = flatten(kept(merges)), first.block, first.backend
    merging = Merging.of(merge, merged) if backend.joins_loops and merges else None
    placed = _in_place(first, each_block, reads, sources.arrays, [result for result, _ in direct], requests)
    program = BlockProgram(
        first.backend.name,
        first.shape,
        first.block,
        first.phase,
        merged,
        reads,
        group_reads(reads, sources.arrays, first.block, grid_of(first.shape, first.block, first.phase)),
        StateLayout.of([(f.value.dtype, f.axes) for f in numbers], first.block),
        schedule(each_block, block, backend, merging=merging, in_place=tuple(filter(None, placed))),
        schedule(merge, block, backend),
        schedule(flatten(outputs(finished)), block, backend),
        uuid.uuid4().hex,
        first.spread,
        first.leaf,
        all(job.is_resident for job in jobs),
    )
    return program, [result for result, _ in direct], [result for result, _ in finished]


def _in_place(
    job: Job,
    program: Program,
    reads: Sequence[Read],
    sources: Sequence[Stored],
    results: Sequence[Result],
    requests: Sequence[Request],
) -> Iterator[InPlace | None]:
    for n, (op, _, _, attr) in enumerate(program.instructions if job.backend.memory_space.on_device else ()):
        if op is Op.READ:
            number, seen = reads[attr.number]
            yield read_in_place(n, sources[number], seen, job.shape, job.block if requests else None)
        elif op is Op.OUTPUT and requests and isinstance(key := results[attr.number].key, int):
            _, target, _, stays_on_device, staging = requests[key]
            if staging is None and (target is not None or stays_on_device):
                yield written_in_place(n, target, results[attr.number].index_map, job.shape, job.block)


class _Sources:
    """Numbers the arrays that one stage reads, so that its programs serve any data of their form."""

    def __init__(
        self,
        inline: Mapping[Expr, Job],
        intermediates: Mapping[Expr, Intermediate],
        layouts: Layouts,
        backend: Backend,
    ) -> None:
        self.arrays: list[Stored] = []
        self._inline, self._intermediates = inline, intermediates
        self._numbers: dict[Stored | Expr | Job, int] = {}
        self._layouts, self._backend = layouts, backend

    def read_by(self, formula: Program) -> tuple[Program, tuple[Read, ...]]:
        """The program, with a numbered read in the place of each load; and those reads."""
        reads: list[Read] = []

        def numbered(instruction: Instruction) -> Instruction:
            if instruction.op is not Op.LOAD:
                return instruction
            array, index_map = instruction.attr
            reads.append(Read(self._number(array), index_map))
            return Instruction(Op.READ, (), instruction.dtype, Slot(len(reads) - 1, axes_of(index_map)))

        return Program(tuple(map(numbered, formula.instructions)), formula.results), tuple(reads)

    def _number(self, array: Stored | Expr | Job) -> int:
        if isinstance(array, Expr) and array.op in (Op.SOURCE, *WALKED):
            array = array.attr if array.op is Op.SOURCE else self._inline[array]
        if array not in self._numbers:
            self.arrays.append(array if isinstance(array, Stored) else self._source_for(array))
            self._numbers[array] = len(self.arrays) - 1
        return self._numbers[array]

    def _source_for(self, made: Expr | Job) -> Stored:
        x = made.results[0].expr if isinstance(made, Job) else made
        form = x.shape, x.dtype, self._layouts.of(x).strides
        if isinstance(made, Job):
            program = _program([made], frozenset(), self)[0]
            parts, space = tuple(read.source for read in program.reads), made.backend.memory_space
            return Computed(*form, parts, program, made.index_map, on_device=space.on_device)
        if x.op in EARLIER:
            return self._intermediates[x]
        parts = tuple(self._number(self._inline.get(arg, arg)) for arg in x.args)
        on_device = self.arrays[parts[0]].on_device
        if x.op is Op.VIEW:
            return Viewed(*form, parts, x.attr, on_device=on_device)
        if x.op is Op.WINDOWS:
            length, strides = x.args[0].shape[x.attr.axis], self._layouts.of(x.args[0]).strides
            return Windowed(*form, parts, x.attr, length, strides, on_device=on_device)
        if x.op is Op.COMPRESS:
            return Compressed(*form, parts, x.args[0].shape[0], x.attr)
        if x.op is Op.INSERT:
            return Inserted(*form, parts, x.args[1].shape[0])
        if x.op is Op.STITCH:
            return Stitched(*form, parts, x.attr, on_device=on_device)
        if x.op is Op.LOOKUP:
            table, index = x.args
            on_device = self._backend.memory_space.on_device and suits_a_device(table.shape)
            length, rank = table.shape[0], len(index.shape)
            return LookedUp(*form, parts, length, rank, index.dtype, x.attr, on_device=on_device)
        if x.op is Op.CONCAT:
            edges = tuple(itertools.accumulate((arg.shape[x.attr] for arg in x.args), initial=0))
            cuts = tuple(edges if axis == x.attr else (0, n) for axis, n in enumerate(x.shape))
            on_device = all(self.arrays[part].on_device for part in parts)
            viewed = [view.parts[0] for part in parts if isinstance(view := self.arrays[part], Viewed)]
            has_slices = any(n > 1 and self.arrays[k].max_gap for k, n in Counter(viewed).items())
            return Concatenated(*form, parts, x.attr, cuts, has_slices, on_device=on_device)
        start, old, new, listed = x.attr
        parts += (self._number(listed),) if listed else ()  # which the plan cache has made a source
        layout, group = self._layouts.of(x.args[0]), range(start, start + len(old))
        fastest = regrouped_stride(x, layout.strides)
        faster = tuple(k for k, stride in enumerate(layout.strides) if stride < fastest and k not in group)
        chunk = chunk_span(old, layout.storage_chunks[start : group.stop])
        return Regrouped(
            *form,
            parts,
            slice(start, start + len(new)),
            old,
            chunk,
            faster,
            self._backend.name,
            COMPUTE_COST if listed and isinstance(self.arrays[parts[0]], Computed | Stitched) else READ_COST,
            on_device=on_device and not listed,
        )
