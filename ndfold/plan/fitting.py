"""The one memory fitter. It knows of each stage only what `Stage` declares.

It makes tasks smaller, then runs fewer threads, then partitions and spills intermediate arrays, then has
stages read more in order to hold less, and then refuses.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ndfold.backends.workspace import KEPT_BYTES, largest_arena
from ndfold.errors import Message, Parameter, Remedy
from ndfold.plan.plan import MOST_PARTS, Plan
from ndfold.runtime.scheduler import Resources
from ndfold.runtime.spilling import free_disk
from ndfold.sizes import size_text
from ndfold.stages.stage import Intermediate, MemoryUse, Residence, Stage
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import largest_cell
from ndfold.storage.protocol import Stored
from ndfold.storage.sliced import Sliced

SMALL_INTERMEDIATE = 2**20  # in bytes; an intermediate no larger always stays whole in memory
LARGEST_PIECE = 2**24  # in bytes, for the pieces of a partitioned or spilled intermediate

_RESULT: MemoryUse = "the result", Remedy.SAVE_RESULT
_WAITING: MemoryUse = "results that later passes use", Remedy.SAVE_INTERMEDIATES
_SENT: MemoryUse = (
    "arrays sent from this process",
    "nf.save them and open the files, or use scheduler='threads'.",
)


def fit(draft: Plan) -> Plan:
    """The plan with its tasks, threads and intermediates chosen so that it fits, or else with a refusal."""
    plan, room = fit_tasks(draft), draft.resources.memory_limit - draft.result_bytes
    piece = room // 16
    for budget in (room * 3 // 4, room // 2, 0) if room > 0 else ():
        if plan.refusal and _move_intermediates(draft.stages, draft.resources, budget):
            draft = replace(draft, stages=[_in_pieces(stage, piece) for stage in draft.stages])
            plan = fit_tasks(draft)
    while plan.refusal and room > 0:
        leaner = [stage.leaner() for stage in draft.stages]
        if not any(leaner):
            break
        stages = [
            _in_pieces(new, piece) if new else old for new, old in zip(leaner, draft.stages, strict=True)
        ]
        plan = fit_tasks(draft := replace(draft, stages=stages))
    if not plan.refusal and (refusal := _parts_refusal(plan) or _disk_refusal(plan)):
        return replace(plan, refusal=refusal)
    return plan


def _disk_refusal(plan: Plan) -> str | None:
    """Why this machine cannot take what the plan spills, if it cannot."""
    if plan.resources.is_cluster or not (spilled := plan.spilled_bytes) or spilled <= (free := free_disk()):
        return None
    return Message(
        f"This computation keeps {size_text(spilled)} on disk, which has {size_text(free)} free. Raise ",
        Parameter("memory_limit"),
        ", or set Dask's temporary-directory to a folder with room.",
    )


def _parts_refusal(plan: Plan) -> str | None:
    if (parts := plan.part_count) <= MOST_PARTS:
        return None
    return Message(
        f"This computation exchanges {parts:,} parts, and the limit is {MOST_PARTS:,}. Work on a slice at a "
        "time, or raise ",
        Parameter("memory_limit"),
        ".",
    )


def fit_tasks(draft: Plan, may_split: bool = True) -> Plan:
    """Choose the plan's tasks and threads, with every intermediate left where it is."""
    stages, resources, results = draft.stages, draft.resources, draft.result_bytes
    limit, threads = resources.memory_limit, resources.threads
    waiting, sent = _intermediate_bytes(stages, resources), _sent_bytes(stages, resources)
    room = limit - waiting - sent - (results if results < limit else 0)
    while True:
        chosen = [_leanest(stage, threads, room if may_split else None) for stage in stages]
        tasks = _task_bytes(chosen, threads)
        running = min(threads, sum([stage.task_count for stage, _ in chosen]))
        device = running * max([stage.device_memory() for stage, _ in chosen])
        if (tasks <= room and device <= draft.device_room) or threads == 1:
            break
        threads //= 2

    stages, is_frugal = [stage for stage, _ in chosen], threads < resources.threads
    if len(stages) > 1 and not is_frugal:
        with_idle = tasks + running * _idle_workspace(stages)
        tasks, is_frugal = (with_idle, False) if with_idle <= room else (tasks, True)

    refusal = None
    if (total := waiting + sent + tasks + results) > limit:
        heaviest = max(chosen, key=lambda each: each[1])[0]
        uses = [_RESULT, _WAITING, _SENT, heaviest.memory_use]
        share, (what, way_out) = max(
            zip([results, waiting, sent, tasks], uses, strict=True), key=lambda each: each[0]
        )
        where = " on each worker" if resources.remote else ""
        needs = f"This computation needs {size_text(total)}{where}, of which {size_text(share)} is for {what}"
        refusal = Message(f"{needs}, and ", Parameter("memory_limit"), f" is {size_text(limit)}. ", way_out)
    elif device > draft.device_room:
        needs = f"This computation needs {size_text(device)} on the device"
        refusal = Message(
            f"{needs}, which has {size_text(draft.device_room)} to spare. ", Remedy.FREE_DEVICE_MEMORY
        )
    return replace(
        draft,
        stages=stages,
        threads=threads,
        is_frugal=is_frugal,
        working_bytes=waiting + sent + tasks,
        device_bytes=device + draft.device_results,
        refusal=refusal,
    )


def _task_bytes(peaks: Sequence[tuple[Stage, int]], threads: int) -> int:
    """What the running tasks hold. Stages overlap in time, so any of their tasks may run together."""
    if len(peaks) == 1:
        return peaks[0][1]
    sizes = []
    for stage, peak in peaks:
        others = min(stage.task_count, threads) - 1
        first = stage.memory(1) if others > 0 else peak  # which includes what all its tasks share
        sizes += [first, *((peak - first) // others for _ in range(others))]
    return max(sum(sorted(sizes)[-threads:]), *(peak for _, peak in peaks))


def _idle_workspace(stages: Sequence[Stage]) -> int:
    """The most that a thread may keep from one stage's task, and not use in another's."""
    sizes = [stage.workspace() for stage in stages]
    largest = min(max(sizes), KEPT_BYTES)
    return max(max(min(largest, largest_arena(size) if size else largest) - size, 0) for size in sizes)


def _leanest(stage: Stage, threads: int, room: int | None) -> tuple[Stage, int]:
    """The stage in the largest tasks that fit in `room`, or else in those that come nearest; and its peak."""
    best = stage, stage.memory(threads)
    # Smaller tasks hold less, but more of them may be alive at once, so all are tried in turn.
    while room is not None and best[1] > room and (finer := stage.finer()) is not None:
        stage = finer
        best = min(best, (stage, stage.memory(threads)), key=lambda each: each[1])
    best[0].cut_outputs()
    return best


def depths(stages: Sequence[Stage]) -> dict[Stage, int]:
    """How many stages must run, one after another, before each."""
    found: dict[Stage, int] = {}
    ready: dict[Stored, int] = {}
    least = 0
    for stage in stages:
        found[stage] = max([least, *(ready.get(array, 0) for array in stage.inputs)])
        least = found[stage] + 1 if stage.runs_alone else least
        ready.update(dict.fromkeys(stage.outputs, found[stage] + 1))
    return found


def _holders(output: Intermediate, resources: Resources) -> int:
    """The workers that share it out. All the pieces of an exported exchange may wait in one process."""
    return 1 if resources.is_exported and output.residence is Residence.PARTITIONED else resources.workers


def _intermediate_bytes(stages: Sequence[Stage], resources: Resources) -> int:
    """The most that intermediate arrays take at once."""
    if not any(stage.outputs for stage in stages):
        return 0
    depth, changes = depths(stages), defaultdict[int, int](int)
    last_use = {
        array: depth[stage] for stage in sorted(stages, key=depth.__getitem__) for array in stage.inputs
    }
    for stage in stages:
        for output in stage.outputs:
            nbytes = stage.output_memory(output, _holders(output, resources))
            # Dask runs a stage as soon as it can, so only the steps of a chain are sure to take turns.
            changes[depth[stage] if output.is_step else 0] += nbytes
            if output.is_step and output in last_use:
                changes[last_use[output] + 1] -= nbytes
    return max(itertools.accumulate(changes[level] for level in sorted(changes)))


def _sent_bytes(stages: Sequence[Stage], resources: Resources) -> int:
    """A worker holds its share of the arrays that came with the graph where Dask cannot spill it."""
    arrays = {array for stage in stages for array in stage.inputs} if resources.remote else ()
    sent = sum(
        [array.nbytes for array in arrays if isinstance(array, InMemory | Sliced) and array.must_be_sent]
    )
    return -(-sent // resources.workers)


def _move_intermediates(stages: Sequence[Stage], resources: Resources, budget: int) -> bool:
    """Give the largest ones leaner residences until all fit in `budget`. Says whether any moved."""
    makers = {output: stage for stage in stages for output in stage.outputs}
    large = [x for x in makers if x.nbytes > SMALL_INTERMEDIATE and not x.is_pinned]
    large.sort(key=lambda output: -output.nbytes)
    leaner = [Residence.SPILLED] if resources.is_exported else [Residence.PARTITIONED, Residence.SPILLED]
    has_moved, excess = False, _intermediate_bytes(stages, resources) - budget
    for residence, output in itertools.product(leaner, large):
        if excess <= 0 and (excess := _intermediate_bytes(stages, resources) - budget) <= 0:
            break  # it was counted again, since the steps of a chain do not all wait at once
        if output.residence not in (residence, Residence.SPILLED):
            excess -= makers[output].output_memory(output, _holders(output, resources))
            output.residence, has_moved = residence, True
            excess += makers[output].output_memory(output, _holders(output, resources))
    return has_moved


def _in_pieces(stage: Stage, nbytes: int) -> Stage:
    """The stage in tasks that cut its partitioned and spilled outputs into pieces of about so many bytes."""
    # An exchange has a part for each piece and each reader, so its pieces are as large as they can be.
    nbytes = nbytes if any(x.is_exchanged for x in stage.outputs) else min(nbytes, LARGEST_PIECE)

    def largest_piece(each: Stage) -> int:
        each.cut_outputs()
        outputs = (x for x in each.outputs if x.residence is not Residence.WHOLE)
        return max((math.prod(largest_cell(x.cuts)) * x.dtype.itemsize for x in outputs), default=0)

    while (
        (size := largest_piece(stage)) > nbytes and (finer := stage.finer()) and largest_piece(finer) < size
    ):
        stage = finer
    return stage
