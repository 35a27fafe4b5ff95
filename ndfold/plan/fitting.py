"""The one memory fitter. It knows of each stage only what `Stage` declares.

It makes tasks smaller, then runs fewer threads, then partitions and spills intermediate arrays, and then
refuses.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ndfold.backends.workspace import KEPT_BYTES, largest_arena
from ndfold.errors import Message, Parameter, Remedy
from ndfold.runtime.scheduler import Resources
from ndfold.sizes import size_text
from ndfold.stages.stage import Residence, Stage
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import largest_cell
from ndfold.storage.protocol import Stored
from ndfold.storage.sliced import Sliced

SMALL_INTERMEDIATE = 2**20  # in bytes; it always stays whole in memory
LARGEST_PIECE = 2**24  # in bytes, of an intermediate that does not

_RESULT = "the result", Remedy.SAVE_RESULT
_WAITING = "results that later passes use", Remedy.SAVE_INTERMEDIATES
_SENT = "arrays sent from this process", "nf.save them and open the files, or use scheduler='threads'."


class Fit(NamedTuple):
    """Stages as they will run. Sizes are for one worker. If there is a `refusal`, they must not run."""

    stages: Sequence[Stage]
    threads: int  # how many of a worker's threads fit in its memory
    is_frugal: bool  # there is no room for a thread to keep its workspace between tasks
    working_bytes: int  # at the peak, beside the results
    device_bytes: int
    refusal: str | None


def fit(stages: Sequence[Stage], resources: Resources, results: int = 0, device_room: int = 0) -> Fit:
    """`results` is what a worker holds of those, and `device_room` what tasks may use of its device."""
    fitted = fit_tasks(stages, resources, results, device_room)
    room = resources.memory_limit - results
    for budget in (room * 3 // 4, room // 2, 0) if room > 0 else ():
        if fitted.refusal and _move_intermediates(stages, resources, budget):
            piece = min(LARGEST_PIECE, room // 16)
            fitted = fit_tasks(
                [_in_pieces(stage, piece) for stage in stages], resources, results, device_room
            )
    return fitted


def fit_tasks(
    stages: Sequence[Stage], resources: Resources, results: int, device_room: int, may_split: bool = True
) -> Fit:
    """The same, with every intermediate array left where it is."""
    limit, threads = resources.memory_limit, resources.threads
    waiting, sent = _waiting_bytes(stages, resources), _sent_bytes(stages, resources)
    room = limit - waiting - sent - (results if results < limit else 0)
    while True:
        chosen = [_leanest(stage, threads, room if may_split else None) for stage in stages]
        # Stages overlap in time, so each thread may be at work on a different one.
        alone = sorted([peak if stage.task_count == 1 else stage.memory(1) for stage, peak in chosen])
        tasks = max(sum(alone[-threads:]), *[peak for _, peak in chosen])
        running = min(threads, sum([stage.task_count for stage, _ in chosen]))
        device = running * max([stage.device_memory() for stage, _ in chosen])
        if (tasks <= room and device <= device_room) or threads == 1:
            break
        threads //= 2

    is_frugal = threads < resources.threads
    if len(chosen) > 1 and not is_frugal:
        with_idle = tasks + running * _idle_workspace([stage for stage, _ in chosen])
        tasks, is_frugal = (with_idle, False) if with_idle <= room else (tasks, True)

    refusal = None
    if (total := waiting + sent + tasks + results) > limit:
        heaviest = max(chosen, key=lambda each: each[1])[0]
        shares: list[tuple[int, tuple[str, str | Remedy]]] = [
            (results, _RESULT),
            (waiting, _WAITING),
            (sent, _SENT),
            (tasks, heaviest.memory_use),
        ]
        share, (what, way_out) = max(shares, key=lambda each: each[0])
        where = " on each worker" if resources.remote else ""
        refusal = Message(
            f"This computation needs {size_text(total)}{where}, of which {size_text(share)} is for {what}",
            ", and ",
            Parameter("memory_limit"),
            f" is {size_text(limit)}. ",
            way_out,
        )
    elif device > device_room:
        refusal = Message(
            f"This computation needs {size_text(device)} on the device, which has {size_text(device_room)} "
            "to spare. ",
            Remedy.FREE_DEVICE_MEMORY,
        )
    return Fit([stage for stage, _ in chosen], threads, is_frugal, waiting + sent + tasks, device, refusal)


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
    best[0].settled()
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


def _waiting_bytes(stages: Sequence[Stage], resources: Resources) -> int:
    """The most that intermediate arrays take at once."""
    if not any(stage.outputs for stage in stages):
        return 0
    depth, changes = depths(stages), defaultdict[int, int](int)
    last_use = {
        array: depth[stage] for stage in sorted(stages, key=depth.__getitem__) for array in stage.inputs
    }
    for stage in stages:
        for output in stage.outputs:
            nbytes = stage.output_memory(output, resources.workers)
            # Dask runs a stage as soon as it can, so only the steps of a chain are sure to take turns.
            changes[depth[stage] if output.is_step else 0] += nbytes
            if output.is_step:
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
    large = [
        output
        for stage in stages
        for output in stage.outputs
        if output.nbytes > SMALL_INTERMEDIATE and not output.is_pinned
    ]
    has_moved = False
    for residence in (
        [Residence.SPILLED] if resources.is_exported else [Residence.PARTITIONED, Residence.SPILLED]
    ):
        for output in sorted(large, key=lambda each: -each.nbytes):
            if _waiting_bytes(stages, resources) <= budget:
                return has_moved
            if output.residence is not Residence.SPILLED:
                output.residence, has_moved = residence, True
    return has_moved


def _in_pieces(stage: Stage, nbytes: int) -> Stage:
    """The stage in tasks that cut its partitioned and spilled outputs into pieces of about so many bytes."""

    def largest_piece(each: Stage) -> int:
        each.settled()
        outputs = (x for x in each.outputs if x.residence is not Residence.WHOLE)
        return max((math.prod(largest_cell(x.cuts)) * x.dtype.itemsize for x in outputs), default=0)

    while (
        (size := largest_piece(stage)) > nbytes and (finer := stage.finer()) and largest_piece(finer) < size
    ):
        stage = finer
    return stage
