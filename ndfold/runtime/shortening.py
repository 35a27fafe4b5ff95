"""Sparing a small graph some of the cost of scheduling.

On a cluster, each step of a chain costs some milliseconds of messages. Dask's own fusion renames tasks,
which progress is counted by. On threads, scheduling a chain takes longer than small tasks do.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import dask.local
import numpy as np
from dask.core import flatten
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

MOST_TASKS = 256  # in a larger graph, other work fills the waits
COPIED_BYTES = 2**22  # of some data, in all the tasks that use it together


def piece_of(number: int, result: Any) -> Any:
    """One of the pieces that a task returned."""
    return result.pieces[number]


def shortened(tasks: Mapping[Any, Any], keys: list[Any]) -> tuple[Mapping[Any, Any], list[Any]]:
    """An equal graph, and the keys that stand for `keys` in it.

    Data that one task uses goes with that task, and a task of which one piece is used returns that piece.
    Small data goes with each of a few tasks, which Dask would otherwise all run on the worker that had it.
    """
    if len(tasks) > MOST_TASKS or not all(isinstance(task, GraphNode | TaskRef) for task in tasks.values()):
        return tasks, keys
    futures = {key: task for key, task in tasks.items() if isinstance(task, TaskRef)}
    tasks, wanted = {key: task for key, task in tasks.items() if key not in futures}, set(flatten(keys))
    users = Counter([*wanted, *(key for task in tasks.values() for key in task.dependencies)])
    replaced: dict[Any, Any] = {}  # by data, or by another key
    left = dict(tasks)
    for key, task in tasks.items():
        if isinstance(task, DataNode) and _is_carried(task.value, users[key]) and key not in wanted:
            replaced[key] = left.pop(key)
        elif isinstance(task, Task) and task.func is piece_of and users[maker := task.args[1].key] == 1:
            replaced[key], left[maker] = maker, Task(maker, piece_of, left.pop(key).args[0], left[maker])
    return futures | {key: task.substitute(replaced) for key, task in left.items()}, _renamed(keys, replaced)


def _is_carried(data: Any, users: int) -> bool:
    return users == 1 or (isinstance(data, np.ndarray) and users * data.nbytes <= COPIED_BYTES)


def is_a_chain(tasks: Mapping[Any, Any]) -> bool:
    """Whether each task uses the one before it and no other, so that no two could run at once."""
    before: set[Any] = set()
    for key, task in tasks.items():
        if not isinstance(task, Task) or task.dependencies != before:
            return False
        before = {key}
    return True


def run_chain(tasks: Mapping[Any, Task], keys: list[Any]) -> Any:
    """The values of `keys`, computed in this thread."""
    wanted, values = set(flatten(keys)), dict[Any, Any]()
    for key, task in tasks.items():
        values = {each: value for each, value in values.items() if each in wanted} | {key: task(values)}
    return dask.local.nested_get(keys, values)


def _renamed(keys: list[Any], names: Mapping[Any, Any]) -> list[Any]:
    return [_renamed(key, names) if isinstance(key, list) else names.get(key, key) for key in keys]
