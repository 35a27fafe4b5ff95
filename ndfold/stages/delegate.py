"""The stage that runs the tasks of dask arrays, for one stage that reads them.

Dask keeps a result until its last user has run. With one set of keys, ``x - x.mean(0)`` would
therefore hold all of `x` while the mean is found. So each reader gets its own copy of the tasks or,
if they might give other values the second time, of tasks that load what the first time spilled.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

from dask.task_spec import Alias, Task, TaskRef

from ndfold.ir.indexing import Shape
from ndfold.ir.rewriting import walk
from ndfold.runtime.graph import Graph, last
from ndfold.runtime.spilling import loaded, spilled
from ndfold.stages.stage import Intermediate, Stage
from ndfold.storage.pieces import DaskSource, cells

SMALL_BYTES = 2**23  # an array of this size may wait in memory


@dataclass(eq=False)
class Delegate(Stage):
    """Adds the tasks of the dask arrays that `reader` reads. Their memory is left to Dask."""

    reader: Stage
    spilling: Set[DaskSource]  # of the whole plan

    def add_tasks(self, graph: Graph) -> None:
        sources = [each for each in self.reader.inputs if isinstance(each, DaskSource)]
        large = [
            each for each in sources if each.nbytes > SMALL_BYTES and (each.reread or each in self.spilling)
        ]
        small = [each for each in sources if each.nbytes <= SMALL_BYTES]
        earlier = [each for each in self.reader.inputs if isinstance(each, Intermediate)]
        awaited = [key for each in earlier for key, _ in graph.pieces(each)]
        self._add_copies(graph, {each: each.graph for each in small if each.reread}, [])
        if not large:
            return
        # The chunks of a large array would pile up if they were made before all else that the reader needs.
        for source in small:
            graph.opened_by_tasks(source)
        awaited += [
            key for each, box in self.reader.needs() if each in small for key, _ in graph.pieces(each, box)
        ]
        tasks = {source: source.graph for source in large}
        for source in self.spilling & tasks.keys():
            indices = [index for index, _ in cells(source.cuts)]
            spills = spill_tasks(source, indices)
            graph.tasks.update({**source.graph, **spills})
            awaited += spills  # which has Dask spill each chunk soon, and not when it is first loaded
            tasks[source] = _load_tasks(source, indices, source.token)
        self._add_copies(graph, tasks, awaited)

    @staticmethod
    def _add_copies(
        graph: Graph, tasks: Mapping[DaskSource, Mapping[Any, Any]], awaited: Sequence[Any]
    ) -> None:
        suffix = uuid.uuid4().hex
        start = graph.add_barrier(f"ready-{suffix}", awaited) if awaited else None
        for source, own in tasks.items():
            graph.tasks.update(_copied(own, suffix, start))
            graph.provide(source, _renamed(source.token, suffix), source.cuts)


def with_delegates(stages: Sequence[Stage]) -> Sequence[Stage]:
    """The stages, with a `Delegate` before each one that reads a dask array."""
    readers = [stage for stage in stages if any(isinstance(each, DaskSource) for each in stage.inputs)]
    if not readers:
        return stages
    spilling = _to_spill(readers)
    delegates = {stage: [Delegate(stage, spilling)] for stage in readers}
    return [each for stage in stages for each in (*delegates.get(stage, ()), stage)]


def _to_spill(readers: Sequence[Stage]) -> set[DaskSource]:
    """The dask arrays that are computed only once, and would pile up in memory."""
    once = {
        s: [each for each in s.inputs if isinstance(each, DaskSource) and not each.reread] for s in readers
    }
    uses = Counter(each for sources in once.values() for each in sources)
    users = Counter(key for each in uses for key in each.graph) if len(uses) > 1 else Counter[Any]()
    waiting = (s for s in readers if any(isinstance(each, Intermediate) for each in s.inputs))
    late = {each for stage in waiting for each in once[stage]}
    return {
        each
        for each, count in uses.items()
        if each.nbytes > SMALL_BYTES
        and (count > 1 or each in late or any(users[key] > 1 for key in each.graph))
    }


def spill_tasks(source: DaskSource, indices: Iterable[Shape]) -> dict[Any, Any]:
    keys: dict[Any, Any] = {_spill_key(source, index): (source.token, *index) for index in indices}
    return {key: Task(key, spilled, TaskRef(piece)) for key, piece in keys.items()}


def _load_tasks(source: DaskSource, indices: Iterable[Shape], name: str) -> dict[Any, Any]:
    keys: dict[Any, Any] = {(name, *index): _spill_key(source, index) for index in indices}
    return {key: Task(key, loaded, TaskRef(spill)) for key, spill in keys.items()}


def _spill_key(source: DaskSource, index: Shape) -> Any:
    return f"spill-{source.token}", *index


def keep_pieces(source: DaskSource, indices: Sequence[Shape], results: Mapping[Any, Any]) -> None:
    """From now on, load these pieces from the `results` of their spill tasks.

    All its pieces get a new name, because a scheduler that knows a key ignores a new task for it.
    """
    name, everything = f"chunk-{uuid.uuid4().hex}", [index for index, _ in cells(source.cuts)]
    pieces: dict[Any, Any] = {(name, *index): (source.token, *index) for index in everything}
    graph = {key: results[key] for key in (_spill_key(source, index) for index in indices)}
    graph |= {**source.graph, **{key: Alias(key, old) for key, old in pieces.items()}}
    graph |= _load_tasks(source, indices, name)
    needed = set(walk(pieces, lambda key: getattr(graph.get(key), "dependencies", ())))
    source.token, source.graph = name, {key: task for key, task in graph.items() if key in needed}
    source.kept = source.kept.union(indices)
    source.reread = len(source.kept) == len(everything)


def _copied(graph: Mapping[Any, Any], suffix: str, start: str | None) -> dict[Any, Any]:
    """Data and futures keep their keys. No other task runs before `start` has."""
    names = {key: _renamed(key, suffix) for key, task in graph.items() if isinstance(task, Task | Alias)}
    copy = {key: value for key, value in graph.items() if key not in names}
    for key, name in names.items():
        task = graph[key]
        if isinstance(task, Alias):
            copy[name] = Alias(name, names.get(task.target, task.target))
        elif start is not None and not any(each in names for each in task.dependencies):
            copy[name] = Task(name, last, TaskRef(start), task)
        else:  # a bare list or dict of results takes no new key, so it is wrapped in a task
            task = task if type(task) is Task else Task(key, last, task)
            copy[name] = task.substitute(names, key=name)
    return copy


def _renamed(key: Any, suffix: str) -> Any:
    return (f"{key[0]}-{suffix}", *key[1:]) if isinstance(key, tuple) else f"{key}-{suffix}"
