"""A plan: stages, with the threads and the memory that they will take."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ndfold.errors import MemoryLimitError
from ndfold.ir.indexing import Box
from ndfold.runtime.graph import Graph
from ndfold.runtime.scheduler import Resources
from ndfold.settings import Settings
from ndfold.stages.delegate import with_delegates
from ndfold.stages.map_reduce.stage import MapReduce, Output
from ndfold.stages.stage import Stage
from ndfold.storage.protocol import Stored
from ndfold.storage.remote.waiting import at_once

MOST_PARTS = 2**22  # of exchanges. Each takes about a kilobyte of the graph


@dataclass(frozen=True)
class Plan:
    """Stages in an order in which they can run. Sizes are for one worker."""

    stages: Sequence[Stage]
    settings: Settings
    resources: Resources
    backend: str
    result_bytes: int = 0
    device_room: int = 0  # what its tasks may use of the backend's device
    device_results: int = 0  # the bytes of the results that stay there
    # The fitter sets the rest.
    threads: int = 1  # how many of a worker's threads fit in its memory
    is_frugal: bool = False  # there is no room for a thread to keep its workspace between tasks
    working_bytes: int = 0  # at the peak, beside the results
    device_bytes: int = 0
    refusal: str | None = None  # if there is one, the plan must not run

    def check(self) -> None:
        """Raise its refusal, if it has one."""
        if self.refusal:
            raise MemoryLimitError(self.refusal)

    def graph(self, targets: Mapping[int, Stored], is_sent: bool | None = None) -> Graph:
        """The tasks that carry it out. A plan that is refused gives none, so nothing can run it."""
        self.check()
        self._record_sources()
        return self._graph(targets, is_sent)

    @property
    def part_count(self) -> int:
        return sum(stage.part_count for stage in self.stages)

    def task_total(self, targets: Mapping[int, Stored]) -> int:
        """How many tasks its graph would have. This asks nothing of any source."""
        if self.part_count > MOST_PARTS:  # which is refused, since the graph itself would fill memory
            return self.part_count
        return len(self._graph(targets, None).tasks)

    def _record_sources(self) -> None:
        """Record what it will read, so that no scheduler's tasks can blend two versions of a source."""
        boxes = defaultdict[Stored, list[Box]](list)
        for stage in self.stages:
            for array, box in () if all(each.is_recorded for each in stage.inputs) else stage.reads():
                if not array.is_recorded:
                    boxes[array].append(box)
        at_once(lambda array: array.record(boxes[array]), boxes)

    def _graph(self, targets: Mapping[int, Stored], is_sent: bool | None) -> Graph:
        graph = Graph(self.settings, self.resources, self.threads, self.is_frugal, targets, is_sent)
        for stage in with_delegates(self.stages):
            stage.add_tasks(graph)
            graph.cut_pieces_in_turn()
        return graph

    @property
    def spilled_bytes(self) -> int:
        outputs = (output for stage in self.stages for output in stage.outputs)
        boxes = ((x, [edges[-1] - edges[0] for edges in x.cuts]) for x in outputs if not x.in_memory)
        return sum(math.prod(lengths) * x.dtype.itemsize for x, lengths in boxes)

    @property
    def results(self) -> dict[int, Output]:
        """How each request is made, by its number."""
        made = (each for stage in self.stages if isinstance(stage, MapReduce) for each in stage.all_outputs)
        return {each.key: each for each in made if isinstance(each.key, int)}
