"""The memory model: what a task of a pass holds at its peak."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ndfold.backends.discovery import backends
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import IndexMap, Shape, axes_of, footprint, volume
from ndfold.plan.feeds import VirtualSource, reached
from ndfold.plan.jobs import Request
from ndfold.plan.passes import BlockProgram, Pass
from ndfold.plan.splitter import Split
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import Persisted, cells
from ndfold.storage.protocol import Stored

MAX_OPEN = 16  # files that one task keeps open, so that many sources do not use up descriptors
# Python's own objects, and NumPy's casting buffers and index vectors, for one thread.
THREAD_OVERHEAD = 2**20


class Resources(NamedTuple):
    workers: int
    threads: int  # of each worker
    memory_limit: int  # of each worker
    remote: bool  # tasks run in other processes


def state_buffers(routine: BlockProgram, blocks: Shape) -> int:
    """One for each level of a task's merge tree, one being folded and one being merged into."""
    return sum((blocks[axis] - 1).bit_length() for axis in routine.merged) + 2


def workspace_bytes(routine: BlockProgram, blocks: Shape) -> int:
    schedules = routine.each_block, routine.merge, routine.finish
    scratch = sum(s.scratch_bytes for s in schedules) + max(s.spare_bytes for s in schedules)
    return scratch + routine.feed_bytes + state_buffers(routine, blocks) * routine.states.nbytes


def peak_bytes(work: Pass, split: Split, requests: Sequence[Request], remote: bool, threads: int) -> int:
    """What `threads` tasks hold at once, with the states that wait for them to be merged."""
    routine = work.routine
    task = THREAD_OVERHEAD + _handle_bytes(work)
    task += max(s.allocated_bytes for s in (routine.each_block, routine.merge, routine.finish))
    task += (
        _transfer_bytes(work, remote)
        if backends()[routine.backend].memory_space.on_device
        else workspace_bytes(routine, split.blocks)
    )
    for key, expr, index_map in work.direct + work.finished:
        if isinstance(key, int) and not requests[key].collected:
            target = requests[key].target
            task += (
                0
                if target is None
                else target.handle_bytes(_tile_bytes(routine.block, index_map, expr.dtype))
            )
        elif remote:  # else it is counted once, as a result
            task += _tile_bytes(split.extent, index_map, expr.dtype)
    if remote:
        task += sum(_fetched(work, number, split) for number in range(len(routine.reads)))

    # Dask finishes subtrees first, which leaves some states waiting at each level of merging.
    fan_in, state = 2**split.merge_levels, split.state_bytes
    levels = math.ceil(math.log(volume(split.counts, routine.merged), fan_in))
    waiting = min(split.tasks, (fan_in - 1) * levels + fan_in * threads)
    return min(threads, split.tasks) * (task + state) + waiting * state


def _handle_bytes(work: Pass) -> int:
    """What the open sources allocate. Feeds keep nothing between reads, so only nested ones add up."""
    handles: dict[int, int] = {}

    @cache
    def passing(number: int, elements: int) -> int:
        source = work.sources[number]
        if not isinstance(source, Stored):
            return 0
        own = source.handle_bytes(elements * source.dtype.itemsize)
        if not isinstance(source, VirtualSource):
            handles[number] = max(own, handles.get(number, 0))
            return 0
        return own + max((passing(*each) for each in source.requests(elements)), default=0)

    feeds = [passing(number, volume(work.routine.block, axes_of(p))) for number, p in work.routine.reads]
    return max(feeds, default=0) + sum(sorted(handles.values())[-MAX_OPEN:])


def device_bytes(work: Pass, split: Split, remote: bool) -> int:
    """What one task holds on a device. One that merges may span the whole grid."""
    reads = enumerate(work.routine.reads)
    fetched = (
        read for read, (number, _) in reads if remote and _arrives_on_device(work.sources[number], remote)
    )
    pieces = sum(_fetched(work, read, split) for read in fetched)
    return workspace_bytes(work.routine, work.routine.grid) + work.routine.each_block.allocated_bytes + pieces


def _arrives_on_device(source: object, remote: bool) -> bool:
    """A client's own device array reaches other processes through host memory."""
    return getattr(source, "on_device", False) and not (remote and isinstance(source, InMemory))


def _transfer_bytes(work: Pass, remote: bool) -> int:
    """The host's buffers for a device: two that take turns on the way in, and one on the way out."""
    routine = work.routine
    hosted = (
        (work.sources[n], index_map)
        for n, index_map in routine.reads
        if not _arrives_on_device(work.sources[n], remote)
    )
    inward = max(
        (_tile_bytes(routine.block, index_map, source.dtype) for source, index_map in hosted), default=0
    )
    outward = max(_tile_bytes(routine.block, p.index_map, p.expr.dtype) for p in work.direct + work.finished)
    return 2 * inward + outward + routine.states.nbytes


def _tile_bytes(lengths: Shape, index_map: IndexMap, dtype: DType) -> int:
    return volume(lengths, axes_of(index_map)) * dtype.itemsize


def _fetched(work: Pass, read: int, split: Split) -> int:
    """The pieces that one task is sent for a read, which may overhang it at both ends."""
    number, index_map = work.routine.reads[read]
    source = work.sources[number]
    if isinstance(source, VirtualSource):
        return _fetched_through(work, read, split)
    if not isinstance(source, InMemory | Persisted):
        return 0
    size = source.dtype.itemsize
    for axis_map, edges in zip(index_map, source.cuts, strict=True):
        longest = max(b - a for a, b in itertools.pairwise(edges))
        taken = 1 if axis_map.axis is None else min(split.extent[axis_map.axis], len(axis_map.source))
        spanned = -(-(taken - 1) * abs(axis_map.source.step) // max(longest, 1)) + 1
        size *= min(min(spanned, taken) * longest, edges[-1])
    return size


def _fetched_through(work: Pass, read: int, split: Split) -> int:
    """The same for a feed, going by the first, the middle and the last task."""
    if not any(isinstance(source, InMemory | Persisted) for source in work.sources):
        return 0
    (feed, index_map), most = work.routine.reads[read], 0
    for halves in range(3):
        starts = ((n - m) * halves // 2 for n, m in zip(work.routine.shape, split.extent, strict=True))
        box = tuple(range(start, start + m) for start, m in zip(starts, split.extent, strict=True))
        pieces = {
            (number, index): math.prod(map(len, place)) * source.dtype.itemsize
            for number, part in reached(work.sources, feed, footprint(index_map, box, windowed=True))
            if isinstance(source := work.sources[number], InMemory | Persisted)
            for index, place in cells(source.cuts, part)
        }
        most = max(most, sum(pieces.values()))
    return most
