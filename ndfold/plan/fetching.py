"""Giving the memory that a plan has to spare to remote reads, so that many are under way at once."""

from __future__ import annotations

from dataclasses import replace

from ndfold.plan.plan import Plan
from ndfold.stages.fetch import Fetch
from ndfold.stages.map_reduce.stage import MapReduce
from ndfold.storage.protocol import Stored

# In bytes, for one task and for one worker. Half of it is under way, which fills a fast link.
TASK_ROOM, WORKER_ROOM = 2**28, 2**29
SMALL_ROOM = 2**23  # holds all the requests that can be under way, if they are for little
SMALL_ARRAY = 2**22  # in bytes; it takes no longer to arrive than a request takes to start
GROUP_ARRAYS = 1024


def with_reads_ahead(plan: Plan) -> Plan:
    """A fitted plan, whose tasks fetch what they will read ahead of their kernels."""
    stages = [s for s in plan.stages if isinstance(s, MapReduce) and any(x.is_remote for x in s.inputs)]
    if not stages:
        return plan
    spare = plan.resources.memory_limit - plan.working_bytes - plan.result_bytes
    remote = sum(x.nbytes for x in {x for stage in stages for x in stage.inputs if x.is_remote})
    room = min(min(spare // 2, WORKER_ROOM) // plan.threads, TASK_ROOM, max(4 * remote, SMALL_ROOM))
    for stage in stages:
        stage.read_ahead = room
    plan = replace(plan, working_bytes=plan.working_bytes + plan.threads * room)
    if len(stages) > plan.threads and (
        groups := _small_groups(stages, min(spare // 4, WORKER_ROOM), room // 4)
    ):
        fetch = Fetch(groups, room)
        if (more := fetch.memory(plan.threads) - min(plan.threads, len(groups)) * room) <= spare // 2:
            return replace(plan, stages=[fetch, *plan.stages], working_bytes=plan.working_bytes + more)
    return plan


def _small_groups(stages: list[MapReduce], total: int, each: int) -> list[list[Stored]]:
    """The small remote arrays that are read whole, up to `total` bytes, in groups of up to `each`."""

    def is_small(array: Stored) -> bool:
        return array.is_remote and 0 < array.nbytes <= min(SMALL_ARRAY, each)

    read = (pair for stage in stages if any(map(is_small, stage.inputs)) for pair in stage.reads())
    arrays = dict.fromkeys(
        array for array, box in read if is_small(array) and tuple(map(len, box)) == array.shape
    )
    groups, left = list[list[Stored]](), 0
    for array in arrays:
        if (total := total - array.nbytes) < 0:
            break
        if array.nbytes > left or len(groups[-1]) == GROUP_ARRAYS:
            groups.append([])
            left = each
        groups[-1].append(array)
        left -= array.nbytes
    return groups
