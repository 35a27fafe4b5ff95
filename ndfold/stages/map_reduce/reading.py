"""How much a map-reduce stage reads, found by following its blocks through the sources' layouts."""

from __future__ import annotations

import itertools
import math
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ndfold.ir.indexing import Box, IndexMap, axes_of, dense_strides, footprint, volume
from ndfold.stages.blocks import BlockProgram
from ndfold.stages.halos import BlockReads
from ndfold.stages.map_reduce.splitter import Split
from ndfold.stages.regroup import Regrouped
from ndfold.stages.sources import VirtualSource, boxes_read
from ndfold.stages.stage import Intermediate
from ndfold.storage.pieces import cells, overlap
from ndfold.storage.protocol import Stored
from ndfold.storage.read_costs import ReadCounter
from ndfold.storage.remote.ahead import Part

# The most blocks that are followed, and in how many runs if they are a sample. A cache of chunks may serve
# blocks that lie far apart, so it takes longer runs to see what it saves.
SAMPLE = 512, 64
SAMPLE_WITH_CACHE = 8192, 8


class Reading(NamedTuple):
    """By the number of each stored source: the bytes that are read, and their `ReadCounter.cost`."""

    nbytes: Counter[int]
    cost: Counter[int]

    def scaled(self, factor: float) -> Reading:
        return Reading(*(Counter({n: round(v * factor) for n, v in each.items()}) for each in self))


def tile_bytes(program: BlockProgram, sources: Sequence[Stored]) -> Counter[int]:
    """The size of all the tiles of each source. A broadcast one has a tile for each block that sees it."""
    total, grid = Counter[int](), program.grid
    for number, index_map in program.reads:
        repeats = volume(grid, set(range(len(grid))) - axes_of(index_map))
        elements = math.prod([len(seen.source) for seen in index_map])
        total[number] += elements * sources[number].dtype.itemsize * repeats
    return total


def stage_reading(split: Split, sources: Sequence[Stored]) -> Reading:
    program = split.program
    if not program.groups and all(_reads_only_tiles(program, sources[n], seen) for n, seen in program.reads):
        return Reading(*[tile_bytes(program, sources)] * 2)
    most, runs = SAMPLE_WITH_CACHE if any(source.cached_chunks for source in sources) else SAMPLE
    blocks, order = math.prod(program.grid), _walking_order(program)
    if blocks <= most:
        return _total([_task_reading(program, sources, span) for _, span in cells(split.cuts())])
    # Each run starts warm, after as many blocks again, and starts afresh as often as a new task does.
    length, per_task, draws = most // runs // 2, blocks // split.tasks, random.Random(0)
    found, covered = [], 0
    for n in range(runs):
        start, follower = (
            draws.randrange(blocks * n // runs, blocks * (n + 1) // runs),
            _Follower(program, sources),
        )
        for flat in range(start - length, start + length):
            follower = follower if flat % per_task else _Follower(program, sources)
            block = _block_at(order, _unraveled(flat, [program.grid[axis] for axis in order]))
            reading = follower.follow([block])
            if flat >= start:
                found.append(reading)
                covered += math.prod(map(len, program.elements(block)))
    return _total(found).scaled(math.prod(program.shape) / max(covered, 1))


def typical_cost(program: BlockProgram, sources: Sequence[Stored], count: int = 1) -> Counter[int]:
    """`Reading.cost`, if all the blocks were like a few that lie evenly along the grid's diagonal."""
    places = ([(2 * k + 1) * (n - 1) // (2 * count) for n in program.grid] for k in range(count))
    blocks = [_block_at(range(len(place)), place) for place in places]
    covered = sum(math.prod(map(len, program.elements(block))) for block in blocks)
    found = _total([_Follower(program, sources).follow([block]) for block in blocks])
    return found.scaled(math.prod(program.shape) / max(covered, 1)).cost


def _task_reading(program: BlockProgram, sources: Sequence[Stored], span: Box) -> Reading:
    """What the task for a box of blocks reads."""
    return _Follower(program, sources).follow(_blocks_of(program, span))


def task_fetches(program: BlockProgram, sources: Sequence[Stored], span: Box) -> Iterator[Part]:
    """What the task for a box of blocks takes from servers, in order."""
    reads = BlockReads(program.reads, program.groups)
    for block in filter(program.is_wanted, _blocks_of(program, span)):
        for each in reads.boxes(program.elements(block)):
            for number, box in boxes_read(sources, *each):
                yield from sources[number].fetches(box) if sources[number].is_remote else ()


def _blocks_of(program: BlockProgram, span: Box) -> Iterator[Box]:
    order = _walking_order(program)
    return (_block_at(order, index) for index in itertools.product(*(span[axis] for axis in order)))


def _reads_only_tiles(program: BlockProgram, source: Stored, index_map: IndexMap) -> bool:
    if source.in_memory:
        return True
    if isinstance(source, VirtualSource | Intermediate) or source.storage_chunks or source.sparse:
        return False
    box = footprint(index_map, tuple(map(range, map(min, program.block, program.shape))), windowed=True)
    counter = ReadCounter(source).add(box)
    return not source.max_gap or (
        counter.nbytes == math.prod(map(len, box)) * source.dtype.itemsize
        and counter.cost < 2 * counter.nbytes
    )


def _walking_order(program: BlockProgram) -> list[int]:
    """A task finishes one block of its result before it starts on the next."""
    return sorted(range(len(program.grid)), key=lambda axis: axis in program.merged)


def _block_at(order: Sequence[int], index: Iterable[Any]) -> Box:
    return tuple(range(i, i + 1) for _, i in sorted(zip(order, map(int, index), strict=True)))


def _unraveled(flat: int, lengths: Sequence[int]) -> list[int]:
    """As np.unravel_index, but a sparse array's grid may have too many blocks for that."""
    return [flat // stride % n for stride, n in zip(dense_strides(tuple(lengths)), lengths, strict=True)]


def _total(found: Sequence[Reading]) -> Reading:
    total = Reading(Counter(), Counter())
    for each in found:
        total.nbytes.update(each.nbytes)
        total.cost.update(each.cost)
    return total


class _Follower:
    """Stands for one task, with its caches."""

    def __init__(self, program: BlockProgram, sources: Sequence[Stored]) -> None:
        self._program, self._sources = program, sources
        self._reads = BlockReads(program.reads, program.groups)
        self._counters: dict[int, ReadCounter] = {}

    def follow(self, blocks: Iterable[Box]) -> Reading:
        """What these blocks read, after those that were followed before."""
        for counter in self._counters.values():
            counter.nbytes = counter.requests = 0
        for block in blocks:
            for number, box in self._reads.boxes(self._program.elements(block)):
                self._count(number, box)
        counters = self._counters.items()
        return Reading(Counter({n: c.nbytes for n, c in counters}), Counter({n: c.cost for n, c in counters}))

    def _counter(self, number: int) -> ReadCounter:
        if number not in self._counters:
            self._counters[number] = ReadCounter(self._sources[number])
        return self._counters[number]

    def _count(self, number: int, box: Box) -> None:
        source = self._sources[number]
        if isinstance(source, Regrouped) and all(box) and (rows := source.row_traffic(box, self._sources)):
            stored, nbytes, calls = rows
            self._counter(stored).add_rows(nbytes, calls)
            return
        if isinstance(source, VirtualSource):
            for each in source.reads(box, self._sources) if all(box) else ():
                self._count(*each)
            return
        counter = self._counter(number)
        if not isinstance(source, Intermediate) or source.in_memory:
            counter.add(box)
            return
        for _, place in cells(source.cuts, box):  # each piece has a file of its own
            if shared := overlap(box, place):
                counter.nbytes += ReadCounter(source.piece(place)).add(shared.within_piece).nbytes
