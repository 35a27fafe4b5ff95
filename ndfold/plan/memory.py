"""The memory model: what a task of a pass holds at its peak."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ndfold.expr.indexing import axes_of, volume
from ndfold.expr.node import Expr
from ndfold.plan.jobs import Product, Request
from ndfold.plan.passes import Pass, Routine
from ndfold.plan.splitter import MERGE_LEVELS, Split
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import Persisted
from ndfold.storage.strided_file import STAGING_BYTES

MAX_OPEN = 16  # files that one task keeps open, so that many sources do not use up descriptors
# Python's own objects, and NumPy's casting buffers and index vectors, for one thread.
THREAD_OVERHEAD = 2**20


class Resources(NamedTuple):
    workers: int
    threads: int  # of each worker
    memory_limit: int  # of each worker
    remote: bool  # tasks run in other processes


def state_buffers(routine: Routine) -> int:
    """One for each level of the merge tree, one being folded and one being merged into."""
    return sum((routine.grid[axis] - 1).bit_length() for axis in routine.merged) + 2


def workspace_bytes(routine: Routine) -> int:
    schedules = routine.each_block, routine.merge, routine.finish
    scratch = sum(s.scratch_bytes for s in schedules) + max(s.spare_bytes for s in schedules)
    return scratch + state_buffers(routine) * routine.states.nbytes


def is_collected(product: Product, requests: Sequence[Request]) -> bool:
    return isinstance(product.key, Expr) or requests[product.key].collected


def peak_bytes(work: Pass, split: Split, requests: Sequence[Request], remote: bool, threads: int) -> int:
    """What `threads` tasks hold at once, with the states that wait for them to be merged."""
    routine, extent = work.routine, split.extent
    handles = sorted((s.handle_bytes for s in work.sources if not isinstance(s, Expr)), reverse=True)
    task = THREAD_OVERHEAD + workspace_bytes(routine) + sum(handles[:MAX_OPEN])
    for product in work.direct + work.finished:
        if not is_collected(product, requests):
            task += STAGING_BYTES
        elif remote:  # else it is counted once, as a result
            task += volume(extent, axes_of(product.picks)) * product.expr.dtype.itemsize
    if remote:
        task += sum(_fetched(work, number, split) for number in range(len(routine.reads)))

    leaves = volume(split.counts, routine.merged)
    state = volume(split.blocks, split.kept) * routine.states.nbytes if leaves > 1 else 0
    # Dask finishes subtrees first, which leaves some states waiting at each level of merging.
    levels = math.ceil(math.log2(leaves) / MERGE_LEVELS)
    waiting = min(split.tasks, 2**MERGE_LEVELS * (levels + threads))
    return min(threads, split.tasks) * (task + state) + waiting * state


def _fetched(work: Pass, read: int, split: Split) -> int:
    """The pieces that one task is sent for a read, which may overhang it at both ends."""
    number, picks = work.routine.reads[read]
    source = work.sources[number]
    if not isinstance(source, InMemory | Persisted):
        return 0
    size = source.dtype.itemsize
    for pick, edges in zip(picks, source.cuts, strict=True):
        longest = max(b - a for a, b in itertools.pairwise(edges))
        taken = 1 if pick.axis is None else min(split.extent[pick.axis], len(pick.source))
        spanned = -(-(taken - 1) * abs(pick.source.step) // max(longest, 1)) + 1
        size *= min(min(spanned, taken) * longest, edges[-1])
    return size
