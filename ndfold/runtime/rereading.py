"""A dask array's tasks, for a plan that may read it in several passes.

Dask keeps a result until its last user has run. With one set of keys, ``x - x.mean(0)`` would
therefore hold all of `x` while the mean is found. So each pass gets its own copy of the tasks or,
if they might give other values the second time, of tasks that load what the first time spilled.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dask.task_spec import Alias, Task, TaskRef

from ndfold.ir.indexing import Shape
from ndfold.ir.node import Expr
from ndfold.ir.rewriting import walk
from ndfold.runtime.spilling import loaded, spilled
from ndfold.runtime.tasks import last
from ndfold.storage.pieces import Cuts, DaskSource, cells

HELD_BYTES = 2**23  # an array of this size may wait in memory


def to_spill(passes: Sequence[Sequence[Any]]) -> set[DaskSource]:
    """Given the sources of each pass, those that are computed once and would pile up in memory."""
    once = [
        [each for each in sources if isinstance(each, DaskSource) and not each.reread] for sources in passes
    ]
    if not any(once):
        return set()
    uses = Counter(each for sources in once for each in sources)
    users = Counter(key for each in uses for key in each.graph) if len(uses) > 1 else Counter[Any]()
    waits = (any(isinstance(each, Expr) for each in sources) for sources in passes)
    late = {each for sources, is_late in zip(once, waits, strict=True) if is_late for each in sources}
    return {
        each
        for each, count in uses.items()
        if each.nbytes > HELD_BYTES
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


def renew(
    sources: Sequence[Any],
    spilling: set[DaskSource],
    held: dict[Any, tuple[str, Cuts]],
    tasks: dict[Any, Any],
) -> None:
    """Add the tasks for a pass's lazy `sources` to `tasks`, and note their names in `held`."""
    lazy = [each for each in sources if isinstance(each, DaskSource) and (each.reread or each in spilling)]
    if not lazy:
        return
    suffix, start = uuid.uuid4().hex, None
    earlier = [held[source] for source in sources if isinstance(source, Expr) and source in held]
    awaited: list[Any] = [(name, *index) for name, cuts in earlier for index, _ in cells(cuts)]
    repeated = {source: source.graph for source in lazy}
    for source in spilling.intersection(lazy):
        indices = [index for index, _ in cells(source.cuts)]
        spills = spill_tasks(source, indices)
        tasks.update({**source.graph, **spills})
        awaited += spills  # which has Dask spill each chunk soon, and not when it is first loaded
        repeated[source] = _load_tasks(source, indices, source.token)
    if awaited:  # chunks that were read before the earlier passes ended would pile up
        start = f"ready-{suffix}"
        tasks[start] = Task(start, last, *map(TaskRef, awaited), None)
    for source, graph in repeated.items():
        tasks.update(_copied(graph, suffix, start))
        held[source] = _renamed(source.token, suffix), source.cuts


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
