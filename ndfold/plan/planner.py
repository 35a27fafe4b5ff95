"""Making a plan, and fitting it to the memory limit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ndfold.backends.discovery import choose
from ndfold.expr.node import Expr
from ndfold.plan.jobs import Request, make_jobs
from ndfold.plan.memory import Resources, peak_bytes
from ndfold.plan.passes import Pass, fuse
from ndfold.plan.splitter import MAX_TASKS, Split, default_threshold
from ndfold.settings import Settings
from ndfold.sizes import size_text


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
    refusal: str | None


def make_plan(requests: Sequence[Request], settings: Settings, resources: Resources) -> Plan:
    backend = choose(settings.backend, settings.fallback)
    passes = fuse(make_jobs(requests, backend.block_elements), backend)
    limit, remote = resources.memory_limit, resources.remote
    # What later passes need exists twice while its pieces are joined.
    held = 2 * sum(
        p.nbytes for work in passes for p in work.direct + work.finished if isinstance(p.key, Expr)
    )
    sizes = [
        math.prod(r.expr.shape) * r.expr.dtype.itemsize for r in requests if r.target is None or r.collected
    ]
    results = -(-sum(sizes) // resources.workers)
    room = limit - held - (results if results < limit else 0)

    def fitted(work: Pass, threads: int) -> tuple[Split, int]:
        elements = settings.element_threshold or default_threshold(
            work.routine, resources.workers * resources.threads
        )
        split = Split.by_thresholds(work.routine, elements, settings.tad_threshold)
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
            peak_bytes(w, s, requests, remote, 1) for w, (s, _) in zip(passes, splits, strict=True)
        )
        tasks = max(sum(alone[-threads:]), *(peak for _, peak in splits))
        if tasks <= room or threads == 1:
            break
        threads //= 2

    refusal = None
    if results and (results >= limit or held + tasks <= limit < held + tasks + results):
        refusal = (
            f"The result takes {size_text(sum(sizes))}, which does not fit in the memory limit of "
            f"{size_text(limit)}{' a worker' * remote}. Write it to a file with nf.save instead."
        )
    elif held + tasks > limit:
        between = f", of which {size_text(held)} is for reductions that later passes use" * (held > tasks)
        refusal = (
            f"This computation needs {size_text(held + tasks)}{' on each worker' * remote}{between}, and "
            f"memory_limit is {size_text(limit)}. Raise the limit"
            + (
                ", or nf.save those reductions and open them again."
                if between
                else ", or use smaller chunks=."
            )
        )
    chosen = [(work, split) for work, (split, _) in zip(passes, splits, strict=True)]
    return Plan(requests, settings, backend.name, chosen, resources, threads, held + tasks, results, refusal)
