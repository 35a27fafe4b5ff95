"""Tasks that read a dask array. Dask hands a task all its chunks at once, so each covers few."""

from __future__ import annotations

import math

from ndfold.plan.passes import Pass
from ndfold.plan.splitter import MAX_TASKS, Split
from ndfold.storage.pieces import DaskSource

TASK_BYTES = 2**23  # smaller chunks go several to a task


def chunkwise(work: Pass, split: Split) -> Split:
    """`split`, halved until a task covers about one chunk of each dask array. No bit changes."""
    size = math.prod(work.routine.shape)
    for source in work.sources:
        if isinstance(source, DaskSource) and source.storage_chunks:
            most = max(math.prod(source.storage_chunks), TASK_BYTES // source.dtype.itemsize)
            most *= max(size // math.prod(source.shape), 1)  # it is broadcast
            while math.prod(split.extent) > most:
                finer = split.halved(split.kept) or split.halved(split.merged)
                if finer is None or finer.tasks > MAX_TASKS:
                    break
                split = finer
    return split
