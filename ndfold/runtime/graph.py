"""A plan as a Dask graph."""

from __future__ import annotations

import uuid
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

from ndfold.devices import to_host
from ndfold.ir.indexing import Box, IndexMap, footprint
from ndfold.ir.node import Expr
from ndfold.monitoring.summary import Stage
from ndfold.plan.feeds import reached
from ndfold.plan.jobs import Product
from ndfold.plan.passes import Pass
from ndfold.plan.planner import Plan
from ndfold.plan.splitter import Split, halves
from ndfold.runtime import tasks
from ndfold.runtime.limiter import TaskLimiter
from ndfold.runtime.rereading import renew, to_spill
from ndfold.runtime.work import Output, Work
from ndfold.storage.mapped import as_file
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import Cuts, Persisted, cells
from ndfold.storage.protocol import Checksummed, Stored
from ndfold.storage.sliced import Sliced


class Collected(NamedTuple):
    """An array in the graph, whose piece ``(i, j, ...)`` has the key ``(name, i, j, ...)``."""

    name: str
    cuts: Cuts
    output: Output

    def piece_keys(self) -> list[tuple[Any, ...]]:
        return [(self.name, *index) for index, _ in cells(self.cuts)]

    def boxes(self) -> list[Box]:
        return [box for _, box in cells(self.cuts)]


class Graph:
    """`targets` holds, by number, the requests that tasks write themselves.

    Keys are new for each graph: arrays in memory and files may have changed since an equal
    expression was last computed.
    """

    def __init__(self, plan: Plan, targets: Mapping[Any, Stored], sent: bool | None = None) -> None:
        """`sent` says whether the graph will go to other processes, if not as the plan supposes."""
        self._sent = plan.resources.remote if sent is None else sent
        self.tasks: dict[Any, Any] = {}
        self.collected: dict[int, Collected] = {}
        self.writers: list[Any] = []  # the keys that must be computed for `targets` to be filled
        self.plan, self.limiter, self.targets = plan, TaskLimiter(plan.threads), targets
        self.stages: list[Stage] = []
        self.verified: dict[Checksummed, Any] = {}  # the key of the task that verifies each
        self._held: dict[Any, tuple[str, Cuts]] = {}  # the sources that come in pieces
        for stored in (*targets.values(), *(each for fused, _ in plan.passes for each in fused.sources)):
            if isinstance(stored, Stored):
                stored.settle()
        spilling = to_spill([fused.sources for fused, _ in plan.passes])
        for fused, split in plan.passes:
            renew(fused.sources, spilling, self._held, self.tasks)
            _PassTasks(self, fused, split).add()

    def add(self, key: Any, function: Any, *args: Any) -> Any:
        self.tasks[key] = Task(key, function, *args)
        return key

    def register(self, product: Product, made: Collected) -> None:
        """Note where a result is, or join the pieces of a reduction that later passes read."""
        if isinstance(product.key, int):
            self.collected[product.key] = made
            return
        name, shape = made.name.replace("-result-", "-join-"), product.expr.shape
        pieces = map(TaskRef, made.piece_keys())
        self.add((name, *[0] * len(shape)), tasks.join, made.output, shape, made.boxes(), *pieces)
        self._held[product.key] = name, tuple((0, n) for n in shape)

    def opened_by_tasks(self, source: Stored | Expr) -> Stored | None:
        """What tasks open for a source, or None if it reaches them through the graph."""
        if source in self._held or isinstance(source, Expr):
            return None
        if isinstance(source, Persisted):
            self._held[source] = source.token, source.cuts
            self.tasks.update(source.graph)
            return None
        if isinstance(source, Sliced) and self._sent and source.travels:
            self._held[source] = f"array-{uuid.uuid4().hex}", source.cuts
            return None
        if not self.plan.resources.remote or not isinstance(source, InMemory):
            return source
        file = None if source.on_device else as_file(source.values)
        if file is None:
            self._held[source] = f"array-{uuid.uuid4().hex}", source.cuts
        return file

    def pieces(self, source: Stored | Expr, box: Box) -> Iterator[tuple[Any, Box]]:
        """The key and the place of each piece of a held source that `box` touches."""
        name, cuts = self._held[source]
        for index, place in cells(cuts, box):
            key = (name, *index)
            if isinstance(source, InMemory) and key not in self.tasks:
                self.tasks[key] = DataNode(key, to_host(source.view(place)))
            elif isinstance(source, Sliced) and key not in self.tasks:
                self.tasks[key] = DataNode(key, source.load(place))
            yield key, place


class _PassTasks:
    """Adds one pass to a graph: for each piece of its result, a tree of tasks."""

    def __init__(self, graph: Graph, fused: Pass, split: Split) -> None:
        self.graph, self.fused, self.cuts = graph, fused, split.cuts()
        self.merge_levels = split.merge_levels
        self.leaves = {span: index for index, span in cells(self.cuts)}
        self.products = fused.direct + fused.finished
        outputs = tuple(
            Output(p.index_map, p.expr.dtype, graph.targets.get(p.key), p.key in graph.plan.resident)
            for p in self.products
        )
        sources, direct = tuple(map(graph.opened_by_tasks, fused.sources)), len(fused.direct)
        shared = (
            graph.limiter,
            graph.plan.settings,
            fused.label,
            graph.plan.threads < graph.plan.resources.threads,
        )
        self.work = Work(fused.routine, sources, outputs[:direct], outputs[direct:], *shared)
        self.token = uuid.uuid4().hex
        self.leaf_name = self.name("fold" if fused.names else "map")
        self.collected = {
            number: Collected(
                f"{self.name('result')}-{number}", _cuts_of(output.index_map, split, self.cuts), output
            )
            for number, output in enumerate(outputs)
            if output.target is None
        }

    def name(self, role: str) -> str:
        """Dask's dashboard shows what stands before the token."""
        return f"{self.fused.label}-{role}-{self.token}"

    def add(self) -> None:
        routine = self.fused.routine
        title = ", ".join(self.fused.names) or self.fused.label
        self.graph.stages.append(Stage(title, self.leaf_name, len(self.leaves), self.fused.bytes_read))
        roots = [(0, n) if axis in routine.merged else self.cuts[axis] for axis, n in enumerate(routine.grid)]
        for _, span in cells(tuple(roots)):
            key = self.subtree(span)
            self.publish(key, span, range(len(self.work.direct), len(self.products)))
            if len(self.collected) < len(self.products):
                self.graph.writers.append(key)
        for number, made in self.collected.items():
            self.graph.register(self.products[number], made)
        if any(getattr(source, "has_checksums", False) for source in self.fused.sources):
            self.verify()

    def verify(self) -> None:
        """Add a task for each checksum that no leaf can finish, and have the last leaf wait for them."""
        fused, awaited = self.fused, dict[Any, None]()
        whole = tuple(map(range, fused.routine.shape))
        for read, index_map in fused.routine.reads:
            for number, box in reached(fused.sources, read, footprint(index_map, whole, windowed=True)):
                source = fused.sources[number]
                for each in source.checksums(box) if isinstance(source, Stored) else ():
                    if each not in self.graph.verified:
                        key = self.name("verify"), len(self.graph.verified)
                        self.graph.verified[each] = self.graph.add(
                            key, tasks.verify, each, self.graph.limiter
                        )
                    awaited[self.graph.verified[each]] = None
        if awaited and self.leaves:
            leaf = self.leaf_name, *next(reversed(self.leaves.values()))
            self.graph.add(leaf, tasks.last, *map(TaskRef, awaited), self.graph.tasks[leaf])

    def subtree(self, span: Box) -> Any:
        if span in self.leaves:
            return self.leaf(span)
        parts, merged = [span], self.fused.routine.merged
        for _ in range(self.merge_levels):
            parts = [half for p in parts for half in (p not in self.leaves and halves(p, merged)) or [p]]
        below = [TaskRef(self.subtree(part)) for part in parts]
        key = self.name("merge"), len(self.graph.tasks)
        return self.graph.add(key, tasks.merge_states, self.work, span, parts, *below)

    def leaf(self, span: Box) -> Any:
        fused, box, needed = self.fused, self.fused.routine.elements(span), {}
        for read, index_map in fused.routine.reads if None in self.work.sources else ():
            for number, part in reached(fused.sources, read, footprint(index_map, box, windowed=True)):
                if self.work.sources[number] is None:
                    for key, place in self.graph.pieces(fused.sources[number], part):
                        needed[key] = number, place
        key = self.leaf_name, *self.leaves[span]
        self.graph.add(key, tasks.fold_blocks, self.work, span, list(needed.values()), *map(TaskRef, needed))
        partial = any(len(span[axis]) < fused.routine.grid[axis] for axis in fused.routine.merged)
        if self.publish(key, span, range(len(self.work.direct))) and partial:
            # A merge on another worker should not have to fetch the pieces too.
            return self.graph.add((self.name("state"), *key[1:]), tasks.without_pieces, TaskRef(key))
        return key

    def publish(self, key: Any, span: Box, numbers: range) -> bool:
        """Give keys of their own to the pieces that a task returns, if there are any."""
        returned = [number for number in numbers if number in self.collected]
        for number in returned:
            name, _, output = self.collected[number]
            index = (
                0 if a is None else bisect_left(self.cuts[a], span[a].start) for a, _, _ in output.index_map
            )
            self.graph.add((name, *index), tasks.piece_of, TaskRef(key), number)
        return bool(returned)


def _cuts_of(index_map: IndexMap, split: Split, cuts: Cuts) -> Cuts:
    """Where tasks cut a product, in elements."""
    return tuple(
        (0, 1) if axis is None else tuple(split.routine.edge(axis, edge) for edge in cuts[axis])
        for axis, _, _ in index_map
    )
