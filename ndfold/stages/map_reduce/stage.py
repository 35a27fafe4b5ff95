"""The map-reduce stage: what it needs, its memory, and its tree of tasks."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ndfold.backends.discovery import named
from ndfold.backends.protocol import Traffic
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, IndexMap, Shape, footprint
from ndfold.runtime.graph import Graph, Key
from ndfold.runtime.partitions import Partitioned, PieceFormat
from ndfold.runtime.shortening import piece_of
from ndfold.sizes import counted, size_text
from ndfold.stages.blocks import BlockProgram
from ndfold.stages.inline import Computed
from ndfold.stages.map_reduce import groups, memory, tasks
from ndfold.stages.map_reduce.reading import Reading, stage_reading
from ndfold.stages.map_reduce.spec import Sink, TaskSpec
from ndfold.stages.map_reduce.splitter import LARGE_STATE, Split, halves
from ndfold.stages.map_reduce.traffic import program_traffic
from ndfold.stages.sources import VirtualSource, boxes_read, stored_boxes
from ndfold.stages.stage import THREAD_OVERHEAD, Intermediate, Residence, Stage
from ndfold.storage.pieces import Cuts, DaskSource, cells
from ndfold.storage.protocol import Stored, byte_strides
from ndfold.storage.scattered import Scattered
from ndfold.storage.sparse.sources import Ordered, Sparse


class Output(NamedTuple):
    """An array that the stage makes: a request, by number, or an intermediate."""

    key: int | Intermediate
    shape: Shape
    dtype: DType
    index_map: IndexMap  # from the domain into it
    target: Stored | None = None  # what tasks write it to, if that is known when it is planned
    returned: bool = True  # tasks return it in pieces
    on_device: bool = False  # those pieces stay there

    @property
    def piece(self) -> PieceFormat:
        """Its axes lie in the order in which the stage walks them, unless later stages need another."""
        if isinstance(self.key, Intermediate) and self.key.order is not None:
            return PieceFormat(self.dtype, self.key.order)
        order = sorted(range(len(self.shape)), key=lambda k: self.index_map[k].axis or 0)
        return PieceFormat(self.dtype, tuple(order), self.on_device)

    @property
    def spills(self) -> bool:
        return isinstance(self.key, Intermediate) and self.key.residence is Residence.SPILLED


@dataclass(frozen=True)
class PassSummary:
    """One read of the data. `shape` and `block` are in memory order, without axes of length 1."""

    reductions: tuple[str, ...]
    shape: Shape
    block: Shape
    tasks: int
    bytes_read: int
    densifies: bool  # it makes dense blocks of a sparse array

    def __str__(self) -> str:
        text = (
            f"{', '.join(self.reductions) or 'elementwise'} over {self.shape} in blocks of {self.block}: "
            f"{counted(self.tasks, 'task')}, reads {size_text(self.bytes_read)}"
        )
        return f"{text}; densifies a sparse array, a block at a time" if self.densifies else text


@dataclass(eq=False)
class MapReduce(Stage):
    """Each block gives the `direct` outputs and a state. The merged states give the `finished` ones."""

    names: Sequence[str] = field()
    split: Split
    sources: Sequence[Stored]  # by the numbers that the program and the virtual sources use
    direct: Sequence[Output]
    finished: Sequence[Output]
    remote: bool = False  # its tasks run in other processes
    read_ahead: int = 0  # the bytes that a task may hold of what it will read from servers
    takes_parts: bool = True  # a task reads its parts of a spilled exchange at once, not block by block

    def __post_init__(self) -> None:
        self.program: BlockProgram = self.split.program
        self.all_outputs = [*self.direct, *self.finished]
        self.inputs = [source for source in self.sources if not isinstance(source, VirtualSource)]
        self.outputs = [each.key for each in self.all_outputs if isinstance(each.key, Intermediate)]
        self.task_count = self.split.tasks
        self.on_device = named(self.program.backend).memory_space.on_device

    # What it needs

    def task_boxes(self) -> Iterator[tuple[Shape, Box]]:
        """The index of each task that reads, and its box of blocks."""
        return cells(self.split.cuts())

    def needs(self, task: Box | None = None) -> Iterator[tuple[Stored, Box]]:
        return ((self.sources[number], box) for number, box in self._needs(task))

    def _needs(self, task: Box | None) -> Iterator[tuple[int, Box]]:
        box = self.program.elements(tuple(map(range, self.program.grid)) if task is None else task)
        for number, index_map in self.program.reads:
            yield from stored_boxes(self.sources, number, footprint(index_map, box, windowed=True))

    def reads(self) -> Iterator[tuple[Stored, Box]]:
        domain = tuple(map(range, self.program.shape))
        for number, index_map in self.program.reads:
            found = boxes_read(self.sources, number, footprint(index_map, domain, windowed=True))
            yield from ((self.sources[n], box) for n, box in found)

    @cached_property
    def reading(self) -> Reading:
        reading, wanted = stage_reading(self.split, self.sources), self.program.wanted
        return reading if wanted is None else reading.scaled(float(wanted.mean()))

    @cached_property
    def bytes_read(self) -> int:
        total, boxes = 0, defaultdict(list)
        for array, box in self.needs() if any(isinstance(x, DaskSource) for x in self.inputs) else ():
            boxes[array].append(box)
        for number, nbytes in self.reading.nbytes.items():
            source = self.sources[number]
            if isinstance(source, DaskSource):
                total += source.bytes_read(boxes[source])
            elif isinstance(source, Scattered) or (isinstance(source, Ordered) and not source.is_in_files):
                total += min(nbytes, source.stored_bytes)
            elif not source.in_memory:
                total += nbytes
            elif not isinstance(source, Intermediate):  # a user's array in memory counts once
                total += min(nbytes, source.nbytes)
        return total

    def share_of(self, tasks: Sequence[Shape]) -> float:
        boxes = dict(self.task_boxes())
        elements = sum(math.prod(map(len, self.program.elements(boxes[index]))) for index in tasks)
        return elements / max(math.prod(self.program.shape), 1)

    # Its memory

    def memory(self, threads: int) -> int:
        program, split = self.program, self.split
        task = THREAD_OVERHEAD + memory.handle_bytes(program, self.sources) + self.workspace()
        task += max(schedule.allocated_bytes for schedule in program.schedules)
        if self.on_device:
            outward = max(memory.box_bytes(program.block, x.index_map, x.dtype) for x in self.all_outputs)
            task += memory.pinned_bytes(program, self.sources, self.remote, outward) + program.states.nbytes
        for each in self.all_outputs:
            if each.target is not None:
                task += each.target.handle_bytes(memory.box_bytes(program.block, each.index_map, each.dtype))
            elif each.spills or (each.returned and self.remote):  # else it is counted once, as a whole
                task += memory.box_bytes(split.extent, each.index_map, each.dtype)
        if self.remote:
            task += sum(memory.fetched_bytes(split, self.sources, read) for read in program.reads)
        task += self._parts_bytes()
        return min(threads, split.tasks) * (task + split.state_bytes) + memory.waiting_bytes(split, threads)

    def _parts_bytes(self) -> int:
        """What a task is handed of exchanged arrays, unless that is a view of what is in memory anyway."""
        exchanged = {x for x in self.inputs if isinstance(x, Intermediate) and x.is_exchanged}
        copied = {x for x in exchanged if self.remote or (self.takes_parts and not x.in_memory)}
        tasks = (self.needs(self.split.task_at(fraction)) for fraction in ((0, 0.5) if copied else ()))
        sizes = (
            sum(math.prod(map(len, box)) * x.dtype.itemsize for x, box in set(needs) if x in copied)
            for needs in tasks
        )
        return max(sizes, default=0)

    def workspace(self) -> int:
        own = 0 if self.on_device else memory.workspace_bytes(self.program, self.split.blocks)
        return own + memory.virtual_bytes(self.sources, on_device=False)

    def device_memory(self) -> int:
        program, sources = self.program, self.sources
        if not self.on_device:
            return 0
        task = memory.device_bytes(program, sources)
        for read in program.reads if self.remote else ():
            if memory.reaches_device_pieces(sources, read.source):
                task += memory.fetched_bytes(self.split, sources, read)
        return task

    def finer(self) -> MapReduce | None:
        split = self.split.finer()
        return None if split is None else replace(self, split=split)

    def leaner(self) -> MapReduce | None:
        """With no tiles that views share, then no parts, and after that with half the groups in a block."""
        program = self.program
        if any(
            each.groups for each in [program, *(s.program for s in self.sources if isinstance(s, Computed))]
        ):
            sources = [
                replace(s, program=s.program.ungrouped()) if isinstance(s, Computed) else s
                for s in self.sources
            ]
            return replace(self, split=self.split._replace(program=program.ungrouped()), sources=sources)
        if not self.remote and self._parts_bytes():
            return replace(self, takes_parts=False)
        if not groups.has_large_states(program, LARGE_STATE):
            return None
        return replace(
            self,
            split=self.split._replace(
                program=groups.with_groups(program, self.sources, -(-program.spread // 2))
            ),
        )

    # Its outputs

    def output_memory(self, output: Intermediate, workers: int) -> int:
        if output.residence is Residence.WHOLE and math.prod(self.program.grid) == 1:  # nothing is joined
            return output.nbytes
        return super().output_memory(output, workers)

    def cuts_of(self, output: Output) -> Cuts:
        """Where its tasks cut an output, in elements."""
        cuts = self.split.cuts()
        return tuple(
            (0, 1) if axis is None else tuple(self.program.edge(axis, edge) for edge in cuts[axis])
            for axis, _, _ in output.index_map
        )

    def cut_outputs(self) -> None:
        for each in self.all_outputs:
            if isinstance(each.key, Intermediate):
                each.key.cuts = self.cuts_of(each)
                each.key.strides = byte_strides(each.shape, each.dtype, each.piece.order)

    # Its tasks

    def task_name(self, graph: Graph) -> str:
        return graph.name(self, f"{self.label}-{'fold' if self.names else 'map'}")

    def add_tasks(self, graph: Graph) -> None:
        _TaskTrees(self, graph).add()

    def summary(self) -> PassSummary:
        program, densifies = self.program, any(isinstance(source, Sparse) for source in self.sources)
        return PassSummary(
            tuple(self.names), program.shape, program.block, self.task_count, self.bytes_read, densifies
        )

    def traffic(self) -> Traffic:
        if not self.on_device:
            return Traffic()
        leaving = (x for x in self.all_outputs if not (x.target.on_device if x.target else x.on_device))
        results = sum(math.prod(x.shape) * x.dtype.itemsize for x in leaving)
        states = self.split.tasks * self.split.state_bytes  # tasks hand them on through the host
        return program_traffic(self.program, self.sources, self.remote) + Traffic(
            0, 0, states, states + results
        )

    def kernels(self) -> list[str]:
        virtual = (source for source in self.sources if isinstance(source, VirtualSource))
        return [*self.program.kernels(), *(text for source in virtual for text in source.kernels())]


class _TaskTrees:
    """Adds a stage to a graph: for each piece of its result, a tree of tasks."""

    def __init__(self, stage: MapReduce, graph: Graph) -> None:
        self.stage, self.graph, self.cuts = stage, graph, stage.split.cuts()
        self.merge_levels, self.leaf_name = stage.split.merge_levels, stage.task_name(graph)
        self.leaves = {span: index for index, span in cells(self.cuts)}
        sinks, self.returned = [], {}
        for number, each in enumerate(stage.all_outputs):
            target = graph.targets.get(each.key) if isinstance(each.key, int) else None
            sinks.append(Sink(each.index_map, each.piece, target, each.spills))
            if target is None:
                name = f"{self.name('result')}-{number}"
                self.returned[number] = Partitioned(name, stage.cuts_of(each), each.piece)
        self.spec = TaskSpec(
            stage.program,
            tuple(map(graph.opened_by_tasks, stage.sources)),
            tuple(sinks[: len(stage.direct)]),
            tuple(sinks[len(stage.direct) :]),
            graph.context(stage.label, stage.program.backend),
            memory.virtual_bytes(stage.sources, stage.on_device),
            stage.read_ahead,
        )
        self.has_pieces = None in self.spec.sources

    def name(self, role: str) -> str:
        return self.graph.name(self.stage, f"{self.stage.label}-{role}")

    def add(self) -> None:
        stage, graph, program = self.stage, self.graph, self.stage.program
        tops = [(0, n) if axis in program.merged else self.cuts[axis] for axis, n in enumerate(program.grid)]
        trees: dict[Key, list[Key]] = {}
        for _, span in cells(tuple(tops)):
            self.added: list[Key] = []  # the leaves of this tree
            trees[root := self.subtree(span)] = self.added
            self.publish(root, span, range(len(stage.direct), len(stage.all_outputs)))
        if self.would_start_all(len(trees)):
            graph.run_in_turn(trees)
        for number, each in enumerate(stage.all_outputs):
            made = self.returned.get(number)
            if not isinstance(each.key, int):
                assert made is not None
                each.key.provide(graph, made)
            elif made is None:
                graph.writers[each.key] += trees
            else:
                graph.results[each.key] = made
        if self.leaves and any(source.has_checksums for source in stage.sources):
            graph.verify_before((self.leaf_name, *next(reversed(self.leaves.values()))), stage.needs())

    def would_start_all(self, trees: int) -> bool:
        """Dask runs all the readers of a piece when that is ready, which leaves states waiting in every tree.

        A shared read declares those states, and orders its readers itself.
        """
        made = [x for x in self.stage.inputs if isinstance(x, Intermediate)]
        in_pieces = any(x.residence is not Residence.WHOLE for x in made)
        are_many = 1 < trees < len(self.leaves) and trees * self.stage.split.state_bytes > THREAD_OVERHEAD
        return are_many and in_pieces and not any(x.is_pinned for x in made)

    def subtree(self, span: Box) -> Key:
        if span in self.leaves:
            return self.leaf(span)
        parts, merged = [span], self.stage.program.merged
        for _ in range(self.merge_levels):
            parts = [half for p in parts for half in (p not in self.leaves and halves(p, merged)) or [p]]
        below = [self.subtree(part) for part in parts]
        key = self.name("merge"), len(self.graph.tasks)
        return self.graph.add(key, tasks.merge_states, self.spec, span, parts, inputs=below)

    def leaf(self, span: Box) -> Key:
        stage, graph, boxes = self.stage, self.graph, defaultdict[int, list[Box]](list)
        for number, box in stage._needs(span) if self.has_pieces else ():
            if self.spec.sources[number] is None:
                boxes[number].append(box)
        key = self.leaf_name, *self.leaves[span]
        given = [graph.input(stage.sources[n], each, stage.takes_parts) for n, each in boxes.items()]
        self.added.append(graph.add(key, tasks.fold_blocks, self.spec, span, list(boxes), *given))
        is_partial = any(len(span[axis]) < stage.program.grid[axis] for axis in stage.program.merged)
        if self.publish(key, span, range(len(stage.direct))) and is_partial:
            # A merge on another worker should not have to fetch the pieces too.
            return graph.add((self.name("state"), *key[1:]), tasks.without_pieces, inputs=[key])
        return key

    def publish(self, key: Key, span: Box, numbers: range) -> bool:
        """Give keys of their own to the pieces that a task returns, if there are any."""
        returned = [number for number in numbers if number in self.returned]
        for number in returned:
            axes = (seen.axis for seen in self.stage.all_outputs[number].index_map)
            index = (0 if a is None else bisect_left(self.cuts[a], span[a].start) for a in axes)
            self.graph.add((self.returned[number].name, *index), piece_of, number, inputs=[key])
        return bool(returned)
