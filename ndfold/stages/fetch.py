"""The stage that fetches many small remote arrays together, for tasks that would each wait for one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import getitem

from dask.task_spec import TaskRef

from ndfold.ir.indexing import slowest_first
from ndfold.runtime.context import TaskContext
from ndfold.runtime.graph import Graph
from ndfold.stages.stage import THREAD_OVERHEAD, Stage
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.remote.ahead import reading_ahead


@dataclass(eq=False)
class Fetch(Stage):
    """Each task reads one group of arrays whole. Later stages get them from it, in the place of the files."""

    groups: Sequence[Sequence[Stored]]
    room: int  # for what a task has under way

    def __post_init__(self) -> None:
        self.inputs, self.task_count = [array for group in self.groups for array in group], len(self.groups)

    @property
    def label(self) -> str:
        return "fetch"

    def memory(self, threads: int) -> int:
        task = THREAD_OVERHEAD + self.room + max(array.handle_bytes(array.nbytes) for array in self.inputs)
        return sum(array.nbytes for array in self.inputs) + min(threads, self.task_count) * task

    def add_tasks(self, graph: Graph) -> None:
        name, context = self.task_name(graph), graph.context(self.label)
        for number, group in enumerate(self.groups):
            whole = TaskRef(graph.add((name, number), _fetch, context, tuple(group), self.room))
            for n, array in enumerate(group):
                graph.add(graph.provide_whole(array, graph.name(array, "fetched")), getitem, whole, n)


def _fetch(context: TaskContext, arrays: Sequence[Stored], room: int) -> list[Values]:
    parts = (part for array in arrays for part in array.fetches(tuple(map(range, array.shape))))
    with context.running(lambda: f"{len(arrays)} arrays"), reading_ahead(parts, room):
        return [array.load(order=slowest_first(array.strides)) for array in arrays]
