"""Fusing jobs that walk the same grid over the same data into passes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ndfold.backends.machine import StateLayout
from ndfold.backends.protocol import Backend
from ndfold.backends.schedule import Schedule, schedule
from ndfold.expr.indexing import Axes, Box, Picks, Shape, axes_of
from ndfold.expr.node import Expr, node
from ndfold.expr.program import Instruction, Program, flatten
from ndfold.plan.jobs import Job, Product


class Routine(NamedTuple):
    """What a worker needs in order to run any part of a pass."""

    backend: str
    shape: Shape
    block: Shape
    phase: Shape  # how much the first block along each axis falls short
    merged: Axes
    reads: tuple[tuple[int, Picks], ...]  # by number: which source, and the picks into it
    states: StateLayout
    each_block: Schedule
    merge: Schedule
    finish: Schedule

    @property
    def grid(self) -> Shape:
        """How many blocks there are along each axis. An empty axis has one."""
        axes = zip(self.shape, self.block, self.phase, strict=True)
        return tuple(max(-(-(n + phase) // length), 1) for n, length, phase in axes)

    def edge(self, axis: int, blocks: int) -> int:
        """Where so many blocks end along an axis."""
        return min(max(blocks * self.block[axis] - self.phase[axis], 0), self.shape[axis])

    def elements(self, span: Box) -> Box:
        """The positions that a box of blocks covers."""
        return tuple([range(self.edge(a, r.start), self.edge(a, r.stop)) for a, r in enumerate(span)])


@dataclass(eq=False)
class Pass:
    names: list[str]  # of its reductions
    routine: Routine
    sources: list[Any]  # stored arrays, and the `reduce` nodes of earlier passes
    direct: list[Product]  # the outputs of each block
    finished: list[Product]  # the outputs of the merged states

    @property
    def label(self) -> str:
        return "reductions" if len(self.names) > 1 else "".join(self.names) or "elementwise"


def fuse(jobs: Sequence[Job], backend: Backend) -> list[Pass]:
    """Passes in an order in which they can run."""
    passes = []
    for siblings in _sharing_inputs(jobs):
        # One pass has one merge tree. A job that merges nothing can ride along with any.
        by_tree: dict[Axes, list[Job]] = defaultdict(list)
        first = next((job.merged for job in siblings if job.merged), frozenset[int]())
        for job in siblings:
            by_tree[job.merged or first].append(job)
        passes += [_pass(group, merged, backend) for merged, group in by_tree.items()]
    return passes


def _sharing_inputs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Jobs of one level and one grid, grouped where common inputs connect them."""
    parents = {job: job for job in jobs}
    users: dict[Any, Job] = {}

    def root(job: Job) -> Job:
        while parents[job] is not job:
            parents[job] = parents[parents[job]]
            job = parents[job]
        return job

    for job in jobs:
        for source in job.inputs or [None]:
            parents[root(job)] = root(
                users.setdefault((job.level, job.shape, job.block, job.phase, source), job)
            )
    groups: dict[Job, list[Job]] = defaultdict(list)
    for job in sorted(jobs, key=lambda job: job.level):
        groups[root(job)].append(job)
    return list(groups.values())


class _Field(NamedTuple):
    """A field of a state. Reductions share it unless `owner` sets theirs apart."""

    value: Expr
    axes: Axes
    owner: Job | None


def _pass(jobs: list[Job], merged: Axes, backend: Backend) -> Pass:
    numbers: dict[_Field, int] = {}
    merges: dict[_Field, Expr] = {}
    direct: list[tuple[Product, Expr]] = []
    finished: list[tuple[Product, Expr]] = []

    def incoming(side: int, fields: list[_Field]) -> list[Expr]:
        return [
            node("state", (), f.value.dtype, (side, numbers.setdefault(f, len(numbers)), f.axes))
            for f in fields
        ]

    for job in jobs:
        if job.reduction is None:
            direct += [(product, job.values[0]) for product in job.products]
            continue
        for owner in (None, job):  # equal fields are shared if they also merge in the same way
            known = len(numbers)
            # A count that no mask affects is one number for all slices.
            fields = [_Field(x, axes_of(() if x.op == "size" else job.picks), owner) for x in job.values]
            rules = job.reduction.merged(incoming(0, fields), incoming(1, fields))
            if all(merges.get(f, rule) is rule for f, rule in zip(fields, rules, strict=True)):
                break
            while len(numbers) > known:
                numbers.popitem()
        merges.update(zip(fields, rules, strict=True))
        result = job.reduction.finished(incoming(0, fields))
        finished += [(product, result) for product in job.products]

    def outputs(made: list[tuple[Product, Expr]]) -> list[Expr]:
        return [node("output", (x,), x.dtype, (i, axes_of(p.picks))) for i, (p, x) in enumerate(made)]

    def kept(values: dict[_Field, Expr]) -> list[Expr]:
        return [node("keep", (x,), x.dtype, (numbers[f], f.axes)) for f, x in values.items()]

    each_block, sources, reads = _with_numbered_reads(
        flatten(kept({f: f.value for f in numbers}) + outputs(direct))
    )
    shape, block = jobs[0].shape, jobs[0].block
    states = StateLayout.of([(f.value.dtype, f.axes) for f in numbers], block)
    programs = each_block, flatten(kept(merges)), flatten(outputs(finished))
    routine = Routine(
        backend.name,
        shape,
        block,
        jobs[0].phase,
        merged,
        reads,
        states,
        *(schedule(p, block, backend) for p in programs),
    )
    names = list(dict.fromkeys(name for job in jobs for name in job.names))
    return Pass(names, routine, sources, [p for p, _ in direct], [p for p, _ in finished])


def _with_numbered_reads(program: Program) -> tuple[Program, list[Any], tuple[tuple[int, Picks], ...]]:
    """Take the sources out of a program, so that it serves any data of that form."""
    sources: dict[Any, int] = {}
    reads: list[tuple[int, Picks]] = []

    def numbered(instruction: Instruction) -> Instruction:
        if instruction.op != "load":
            return instruction
        source, picks = instruction.attr
        reads.append((sources.setdefault(source, len(sources)), picks))
        return Instruction("read", (), instruction.dtype, (len(reads) - 1, axes_of(picks)))

    instructions = tuple(map(numbered, program.instructions))
    return Program(instructions, program.results), list(sources), tuple(reads)
