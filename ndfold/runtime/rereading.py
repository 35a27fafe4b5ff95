"""A copy of a dask array's tasks for each pass.

Dask keeps a result until its last user has run. With one set of keys, ``x - x.mean(0)`` would
therefore hold all of `x` while the mean is found.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from dask.task_spec import Alias, Task, TaskRef

from ndfold.expr.node import Expr
from ndfold.storage.pieces import Cuts, Lazy, cells


def renew(sources: Sequence[Any], held: dict[Any, tuple[str, Cuts]], tasks: dict[Any, Any]) -> None:
    """Add copies of a pass's lazy `sources` to `tasks`, and note their names in `held`."""
    lazy = [source for source in sources if isinstance(source, Lazy) and source.reread]
    if not lazy:
        return
    suffix, start = uuid.uuid4().hex, None
    earlier = [held[source] for source in sources if isinstance(source, Expr) and source in held]
    if earlier:  # chunks that were read before the earlier passes ended would pile up
        start = f"ready-{suffix}"
        awaited = (TaskRef((name, *index)) for name, cuts in earlier for index, _ in cells(cuts))
        tasks[start] = Task(start, _last, *awaited, None)
    for source in lazy:
        tasks.update(_copied(source.graph, suffix, start))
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
            copy[name] = Task(name, _last, TaskRef(start), task)
        else:  # a bare list or dict of results takes no new key, so it is wrapped in a task
            task = task if type(task) is Task else Task(key, _last, task)
            copy[name] = task.substitute(names, key=name)
    return copy


def _renamed(key: Any, suffix: str) -> Any:
    return (f"{key[0]}-{suffix}", *key[1:]) if isinstance(key, tuple) else f"{key}-{suffix}"


def _last(*values: Any) -> Any:
    return values[-1]
