"""Making a plan, and fitting it to the memory limit."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from ndfold.backends.protocol import Backend
from ndfold.errors import Message, Parameter, Remedy
from ndfold.ir.node import Expr
from ndfold.ir.ops import Op
from ndfold.plan.chunkwise import chunkwise
from ndfold.plan.jobs import Request
from ndfold.plan.memory import Resources, device_bytes, peak_bytes
from ndfold.plan.passes import Pass
from ndfold.plan.plan_cache import make_passes
from ndfold.plan.splitter import MAX_TASKS, Split, default_threshold
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.storage.memory import InMemory
from ndfold.storage.sliced import Sliced

_WAYS_OUT: dict[str, tuple[str, str | Remedy]] = {
    "result": ("the result", Remedy.SAVE_RESULT),
    "held": ("results that later passes use", Remedy.SAVE_INTERMEDIATES),
    "arrived": (
        "arrays sent from this process",
        "nf.save them and open the files, or use scheduler='threads'.",
    ),
    "tasks": ("the blocks in progress", Remedy.SHRINK_BLOCKS),
}


@dataclass(frozen=True)
class Plan:
    """Sizes are for one worker. If `refusal` is set, the plan must not run."""

    requests: Sequence[Request]
    settings: Settings
    backend: str
    passes: list[tuple[Pass, Split]]
    resources: Resources
    threads: int  # how many of a worker's threads fit in its memory
    working_bytes: int  # at the peak, beside the results
    result_bytes: int
    device_bytes: int
    resident: frozenset[object]  # the requests that stay on the device
    refusal: str | None


def _held_bytes(passes: Sequence[Pass]) -> int:
    """The most that later passes need at once. Each such result exists twice while it is joined."""
    last_use = {source: work.level for work in passes for source in work.sources if isinstance(source, Expr)}
    alive: dict[int, int] = defaultdict(int)
    for work in passes:
        for product in work.direct + work.finished:
            if isinstance(product.key, Expr):
                # Dask runs a pass as soon as it can, so only a chain of steps is sure to take turns.
                first = work.level if product.key.op is Op.MATERIALIZE else 0
                last = last_use[product.key] if product.key.op is Op.MATERIALIZE else passes[-1].level
                alive[first] += 2 * product.nbytes
                alive[last + 1] -= 2 * product.nbytes
    return max(itertools.accumulate(alive[level] for level in sorted(alive)), default=0)


def make_plan(
    requests: Sequence[Request],
    settings: Settings,
    resources: Resources,
    backend: Backend,
    device_limit: int = 0,
) -> Plan:
    """`device_limit` is what a worker may use of the backend's device, if it has one."""
    passes, on_device = make_passes(requests, backend), backend.memory_space.on_device
    limit, remote = resources.memory_limit, resources.remote
    held = _held_bytes(passes)
    sizes = {
        n: math.prod(r.expr.shape) * r.expr.dtype.itemsize
        for n, r in enumerate(requests)
        if r.target is None or r.collected
    }
    kept = -(-sum(size for n, size in sizes.items() if requests[n].resident) // resources.workers)
    # What would crowd the device is kept in host memory instead.
    resident = frozenset(
        n for n in sizes if requests[n].resident and on_device and 4 * kept <= 3 * device_limit
    )
    results = -(-sum(size for n, size in sizes.items() if n not in resident) // resources.workers)
    device_room = device_limit - kept * bool(resident)
    # A worker holds its share of the arrays that came with the graph where Dask cannot spill it.
    sent = {
        s for work in passes for s in work.stored if remote and isinstance(s, InMemory | Sliced) and s.travels
    }
    arrived = -(-sum(s.nbytes for s in sent) // resources.workers)
    room = limit - held - arrived - (results if results < limit else 0)

    def fitted(work: Pass, threads: int) -> tuple[Split, int]:
        targets = (requests[p.key].target for p in work.direct if isinstance(p.key, int))
        writes = not all(target is None or isinstance(target, InMemory) for target in targets)
        elements = settings.element_threshold or default_threshold(
            work, resources.workers * resources.threads, on_device, writes
        )
        split = chunkwise(work, Split.by_thresholds(work.routine, elements, settings.tad_threshold))
        if split.tasks > MAX_TASKS:
            raise ValueError(f"element_threshold={elements} makes over {MAX_TASKS:,} tasks. Raise it.")
        # Smaller tasks hold less, but more of them may be alive at once, so try them all in turn.
        best = split, peak_bytes(work, split, requests, remote, threads)
        while best[1] > room and (finer := split.halved(split.kept) or split.halved(split.merged)):
            if finer.tasks > MAX_TASKS:
                break
            split = finer
            best = min(best, (split, peak_bytes(work, split, requests, remote, threads)), key=lambda s: s[1])
        return best

    threads = resources.threads
    while True:
        splits = [fitted(work, threads) for work in passes]
        # Passes overlap in time, so each thread may be at work on a different one.
        alone = sorted(
            peak if s.tasks == 1 else peak_bytes(w, s, requests, remote, 1)
            for w, (s, peak) in zip(passes, splits, strict=True)
        )
        tasks = max(sum(alone[-threads:]), *(peak for _, peak in splits))
        each = (device_bytes(w, s, remote) for w, (s, _) in zip(passes, splits, strict=True) if on_device)
        device = max(each, default=0) * min(threads, sum(split.tasks for split, _ in splits))
        if (tasks <= room and device <= device_room) or threads == 1:
            break
        threads //= 2

    refusal = None
    if (total := held + arrived + tasks + results) > limit:
        shares = {"result": results, "held": held, "arrived": arrived, "tasks": tasks}
        largest = max(shares, key=shares.__getitem__)
        what, way_out = _WAYS_OUT[largest]
        refusal = Message(
            f"This computation needs {size_text(total)}{' on each worker' * remote}, of which "
            f"{size_text(shares[largest])} is for {what}, and ",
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
    chosen = [(work, split) for work, (split, _) in zip(passes, splits, strict=True)]
    return Plan(
        requests,
        settings,
        backend.name,
        chosen,
        resources,
        threads,
        held + arrived + tasks,
        results,
        device + device_limit - device_room,
        resident,
        refusal,
    )
