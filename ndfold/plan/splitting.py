"""Choosing how many tasks a map-reduce stage starts with. The memory fitter may make more."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ndfold.backends.discovery import named
from ndfold.backends.fused_loop import FusedLoop, cost
from ndfold.ir.indexing import volume
from ndfold.ir.ops import Op
from ndfold.settings import Settings
from ndfold.stages.blocks import BlockProgram
from ndfold.stages.compress import Compressed
from ndfold.stages.map_reduce.reading import tile_bytes, typical_cost
from ndfold.stages.map_reduce.splitter import MAX_TASKS, TASKS_PER_THREAD, USUAL_TASKS, Split
from ndfold.stages.sources import VirtualSource
from ndfold.stages.stage import Intermediate, Residence
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import DaskSource
from ndfold.storage.protocol import Stored

# A task costs Dask 1 to 2 ms, and covers at least this many elements where there are so many.
SMALLEST_TASK = 2**22
# Tasks stay under a second or so, for progress and retries, until there would be too many.
LARGEST_TASK = 2**27
PLAIN_TASK = 2**28  # in bytes: some 10 ms of plain work. Sharing that out more finely only costs
DASK_TASK_BYTES = 2**23  # smaller chunks of a dask array go several to a task
_OPS_PER_BYTE = 8  # that a core does while it reads
_BLAS_SPEED = 64  # how many products it adds up in the time that other work takes for an element


def first_split(
    program: BlockProgram,
    sources: Sequence[Stored],
    settings: Settings,
    threads: int,
    writes: bool,
    is_local: bool,
) -> Split:
    """`threads` are those of all workers. `writes` says whether blocks go to a file."""
    # More threads give one card no more speed, and one task keeps its states there.
    stays_on_card = is_local and program.is_resident and not (writes or settings.element_threshold)
    if math.prod(program.grid) == 1 or stays_on_card:
        return Split(program, (0,) * len(program.shape))
    elements = settings.element_threshold or _default_threshold(program, sources, threads, writes)
    split = Split.by_thresholds(program, elements, settings.tad_threshold)
    if split.tasks > MAX_TASKS:
        raise ValueError(f"element_threshold={elements} makes over {MAX_TASKS:,} tasks. Raise it.")
    for source in sources:
        if isinstance(source, DaskSource) and source.storage_chunks:
            # Dask hands a task all of its chunks at once, so each covers about one.
            most = max(math.prod(source.storage_chunks), DASK_TASK_BYTES // source.dtype.itemsize)
            most *= max(math.prod(program.shape) // math.prod(source.shape), 1)  # it is broadcast
            while math.prod(split.extent) > most and (finer := split.finer()):
                split = finer
    return split


def _default_threshold(program: BlockProgram, sources: Sequence[Stored], threads: int, writes: bool) -> int:
    """A device is so much faster, and its blocks so much larger, that its tasks scale with them."""
    size, each, scale = math.prod(program.shape) // program.spread, TASKS_PER_THREAD, 1
    kept = kept_by_search(program)
    if named(program.backend).memory_space.on_device:
        scale = max(math.prod(program.block) // program.spread // 2**20, 1)
    elif kept:
        each = 1  # the longer a task is, the more rows its earlier blocks rule out
    elif any(isinstance(s, Intermediate) and s.residence is Residence.PARTITIONED for s in sources):
        each = 2 * TASKS_PER_THREAD  # so that the pieces of an exchange are used, and freed, as they are made
    elif not writes and (effort := _plain_effort(program, sources)) is not None:
        each = min(max(effort // (PLAIN_TASK * threads), 1), each)
    elif not writes and any(source.is_remote for source in sources):  # each task begins with a wait
        each = min(max(tile_bytes(program, sources).total() // (PLAIN_TASK * threads), 1), each)
    elif not writes and program.native and _all_raw(s for s in sources if not isinstance(s, VirtualSource)):
        each = min(2 + tile_bytes(program, sources).total() // (PLAIN_TASK * threads), each)  # they vary more
    whole_blocks = -(-math.prod(program.grid) // (each * threads))
    shared_out = whole_blocks * math.prod(program.block) // program.spread
    # Where a mask selects, a task reads many elements for each of its own.
    read = max((s.length // s.shape[0] for s in sources if isinstance(s, Compressed)), default=1)
    least, most = (max(elements * scale // read, 1) for elements in (SMALLEST_TASK, LARGEST_TASK))
    # So does one that reads a file's gaps, or short runs.
    if scale == 1 and shared_out < least and any(source.max_gap for source in sources):
        costs = typical_cost(program, sources).items()
        moved = sum(cost // sources[n].dtype.itemsize for n, cost in costs if sources[n].max_gap)
        least = min(least, max(SMALLEST_TASK * size // max(moved, 1), 1))
    most *= _BLAS_SPEED * max(kept, 1) if program.calls_blas and scale == 1 else 1
    return max(min(max(shared_out, least), most), 2 * size // USUAL_TASKS)


def kept_by_search(program: BlockProgram) -> int:
    """The k of a search among rows that take several blocks, or 0. It is an axis, but adds little work."""
    calls = (i.attr for i in program.each_block.program.instructions if i.op is Op.LIBRARY)
    searches = (call for call in calls if call.search and call.folded & program.merged)
    return max((volume(program.shape, call.across) for call in searches), default=0)


def _all_raw(sources: Iterable[Stored]) -> bool:
    return all(isinstance(s, Intermediate | InMemory) or s.is_raw for s in sources)


def _plain_effort(program: BlockProgram, sources: Sequence[Stored]) -> int | None:
    """A stage's time as that of reading so many bytes, if it only runs kernels on local, raw data."""
    if not program.native or not _all_raw(sources):
        return None
    loops = (step for step in program.each_block.steps if isinstance(step, FusedLoop))
    arithmetic = sum(volume(program.shape, loop.axes) * cost(loop.body) for loop in loops)
    tiles = tile_bytes(program, sources).items()
    read = sum(nbytes for number, nbytes in tiles if not isinstance(sources[number], Intermediate))
    return max(read, arithmetic // _OPS_PER_BYTE)
