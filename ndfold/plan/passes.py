"""Fusing jobs that walk the same grid over the same data into passes."""

from __future__ import annotations

import itertools
import math
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from ndfold.backends.interpreter import StateLayout
from ndfold.backends.schedule import Schedule, schedule
from ndfold.ir.attributes import Slot, StateField
from ndfold.ir.indexing import Axes, Box, IndexMap, Shape, axes_of, volume
from ndfold.ir.node import Expr, node
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction, Program, flatten
from ndfold.plan.feeds import Concatenated, Evaluated, Regrouped, Viewed, VirtualSource, cuts_along
from ndfold.plan.jobs import EARLIER, Job, Product
from ndfold.plan.layout import Layouts, chunk_span
from ndfold.plan.union_find import UnionFind
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored


@dataclass(frozen=True, eq=False)
class BlockProgram:
    """What a worker needs in order to run any part of a pass."""

    backend: str
    shape: Shape
    block: Shape
    phase: Shape  # how much the first block along each axis falls short
    merged: Axes
    reads: tuple[tuple[int, IndexMap], ...]  # by number: which source, and the picks into it
    states: StateLayout
    each_block: Schedule
    merge: Schedule
    finish: Schedule
    token: str  # the same wherever this routine goes, and quicker to compare
    spread: int = 1  # see `Job`
    feed_bytes: int = 0  # what its feeds take from the host's workspace

    @cached_property
    def grid(self) -> Shape:
        """How many blocks there are along each axis. An empty axis has one."""
        axes = zip(self.shape, self.block, self.phase, strict=True)
        return tuple(max(-(-(n + phase) // length), 1) for n, length, phase in axes)

    @cached_property
    def native(self) -> bool:
        """Whether folding and merging leave nothing to NumPy."""
        return self.each_block.native and self.merge.native

    def edge(self, axis: int, blocks: int) -> int:
        """Where so many blocks end along an axis."""
        return min(max(blocks * self.block[axis] - self.phase[axis], 0), self.shape[axis])

    def blocks_of(self, axis: int, span: range) -> list[range]:
        """A gapless span of positions, cut where blocks end."""
        first, last = ((end + self.phase[axis]) // self.block[axis] for end in (span[0], span[-1]))
        edges = [span.start, *(self.edge(axis, n + 1) for n in range(first, last)), span.stop]
        return [range(a, b) for a, b in itertools.pairwise(edges)]

    def elements(self, span: Box) -> Box:
        """The positions that a box of blocks covers."""
        return tuple([range(self.edge(a, r.start), self.edge(a, r.stop)) for a, r in enumerate(span)])


@dataclass(eq=False)
class Pass:
    names: list[str]  # of its reductions
    routine: BlockProgram
    sources: list[Any]  # stored arrays, feeds, and the nodes of earlier passes' results
    direct: list[Product]  # the outputs of each block
    finished: list[Product]  # the outputs of the merged states
    level: int  # how many passes must come before it

    @property
    def stored(self) -> list[Stored]:
        return [x for x in self.sources if isinstance(x, Stored) and not isinstance(x, VirtualSource)]

    @cached_property
    def bytes_read(self) -> int:
        """A source is read again for each block along the axes that it is broadcast over."""
        total, grid = 0, self.routine.grid
        for number, index_map in self.routine.reads:
            if not isinstance(source := self.sources[number], Expr):
                repeats = volume(grid, set(range(len(grid))) - axes_of(index_map))
                total += (
                    math.prod(len(axis_map.source) for axis_map in index_map)
                    * source.dtype.itemsize
                    * repeats
                )
        return total

    @property
    def label(self) -> str:
        return "reductions" if len(self.names) > 1 else "".join(self.names) or "elementwise"


def fuse(jobs: Sequence[Job]) -> list[Pass]:
    """Passes in an order in which they can run."""
    passes = []
    for siblings in _sharing_inputs(jobs):
        # One pass has one merge tree. A job that merges nothing can ride along with any.
        by_tree: dict[Axes, list[Job]] = defaultdict(list)
        first = next((job.merged for job in siblings if job.merged), frozenset[int]())
        for job in siblings:
            by_tree[job.merged or first].append(job)
        passes += [_with_feeds(_pass(group, merged), group[0].inner) for merged, group in by_tree.items()]
    return passes


def _sharing_inputs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Jobs of one level and one grid, grouped where common inputs connect them."""
    connections, groups = UnionFind(), defaultdict(list)
    for job in jobs:
        for source in job.inputs or [None]:
            connections.link(job, (job.level, job.shape, job.block, job.phase, source))
    for job in sorted(jobs, key=lambda job: job.level):
        groups[connections.root(job)].append(job)
    return list(groups.values())


class _Field(NamedTuple):
    """A field of a state. Reductions share it unless `owner` sets theirs apart."""

    value: Expr
    axes: Axes
    owner: Job | None


def _pass(jobs: list[Job], merged: Axes) -> Pass:
    backend = jobs[0].backend
    numbers: dict[_Field, int] = {}
    merges: dict[_Field, Expr] = {}
    direct: list[tuple[Product, Expr]] = []
    finished: list[tuple[Product, Expr]] = []

    def incoming(side: int, fields: list[_Field]) -> list[Expr]:
        return [
            node(Op.STATE, (), f.value.dtype, StateField(side, numbers.setdefault(f, len(numbers)), f.axes))
            for f in fields
        ]

    for job in jobs:
        if job.reduction is None:
            direct += [(product, job.values[0]) for product in job.products]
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
        result = job.reduction.finished(incoming(0, fields))
        finished += [(product, result) for product in job.products]

    def outputs(made: list[tuple[Product, Expr]]) -> list[Expr]:
        return [
            node(Op.OUTPUT, (x,), x.dtype, Slot(i, axes_of(p.index_map))) for i, (p, x) in enumerate(made)
        ]

    def kept(values: dict[_Field, Expr]) -> list[Expr]:
        return [node(Op.KEEP, (x,), x.dtype, Slot(numbers[f], f.axes)) for f, x in values.items()]

    each_block, sources, reads = _with_numbered_reads(
        flatten(kept({f: f.value for f in numbers}) + outputs(direct))
    )
    shape, block = jobs[0].shape, jobs[0].block
    states = StateLayout.of([(f.value.dtype, f.axes) for f in numbers], block)
    programs = each_block, flatten(kept(merges)), flatten(outputs(finished))
    each, merge, finish = (schedule(p, block, backend) for p in programs)
    routine = BlockProgram(
        backend.name,
        shape,
        block,
        jobs[0].phase,
        merged,
        reads,
        states,
        each,
        merge,
        finish,
        uuid.uuid4().hex,
        jobs[0].spread,
    )
    names = list(dict.fromkeys(name for job in jobs for name in job.names))
    return Pass(names, routine, sources, [p for p, _ in direct], [p for p, _ in finished], jobs[0].level)


def _with_feeds(work: Pass, inner: dict[Expr, Job]) -> Pass:
    """Turn the nodes of feeds into feeds, and add what they read to the sources."""
    numbers = {source: n for n, source in enumerate(work.sources)}
    scratch: dict[int, int] = defaultdict(int)
    sources, layouts = work.sources, Layouts()

    def numbered(source: Any) -> int:
        if source not in numbers:
            numbers[source] = len(sources)
            sources.append(source)
            describe(numbers[source])
        return numbers[source]

    def part(x: Expr) -> int:
        return numbered(x.attr if x.op is Op.SOURCE else inner.get(x, x))

    def describe(number: int) -> None:
        x, own = sources[number], 0
        if isinstance(x, Job):
            result = x.values[0]
            each = _pass([replace(x, products=[Product(0, result, x.index_map)])], frozenset())
            shape, parts = tuple(len(p.source) for p in x.index_map), tuple(map(numbered, each.sources))
            sources[number] = Evaluated(shape, result.dtype, parts, each.routine, x.index_map)
            own = each.routine.each_block.scratch_bytes + each.routine.each_block.spare_bytes
        elif not isinstance(x, Expr) or x.op in EARLIER:
            return
        elif x.op is Op.VIEW:
            sources[number] = Viewed(x.shape, x.dtype, (part(x.args[0]),), x.attr)
        elif x.op is Op.CONCAT:
            cuts = cuts_along(x.shape, x.attr, [arg.shape[x.attr] for arg in x.args])
            sources[number] = Concatenated(x.shape, x.dtype, tuple(map(part, x.args)), x.attr, cuts)
        else:
            start, old, new, listed = x.attr
            parts = (part(x.args[0]), *([numbered(InMemory(listed.values))] if listed else []))
            layout, group = layouts.of(x.args[0]), slice(start, start + len(old))
            fastest = min(filter(None, layout.strides[group]), default=0)
            faster = tuple(
                k
                for k, stride in enumerate(layout.strides)
                if stride < fastest and not start <= k < group.stop
            )
            axes, chunk = slice(start, start + len(new)), chunk_span(old, layout.storage_chunks[group])
            sources[number] = Regrouped(x.shape, x.dtype, parts, axes, old, chunk, faster)
        scratch[number] = own + max((scratch[n] for n in sources[number].parts), default=0)

    for number in range(len(sources)):
        describe(number)
    work.routine = replace(work.routine, feed_bytes=max(scratch.values(), default=0))
    return work


def _with_numbered_reads(program: Program) -> tuple[Program, list[Any], tuple[tuple[int, IndexMap], ...]]:
    """Take the sources out of a program, so that it serves any data of that form."""
    sources: dict[Any, int] = {}
    reads: list[tuple[int, IndexMap]] = []

    def numbered(instruction: Instruction) -> Instruction:
        if instruction.op is not Op.LOAD:
            return instruction
        source, index_map = instruction.attr
        reads.append((sources.setdefault(source, len(sources)), index_map))
        return Instruction(Op.READ, (), instruction.dtype, Slot(len(reads) - 1, axes_of(index_map)))

    instructions = tuple(map(numbered, program.instructions))
    return Program(instructions, program.results), list(sources), tuple(reads)
