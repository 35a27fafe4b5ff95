"""Finding sources that stages would read or decode several times over, and reading those once.

Every stage keeps its grid and its merge tree, so sharing changes no bit.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import itemgetter, mul
from typing import NamedTuple, TypeGuard

from ndfold.ir.indexing import Box, Shape, axes_of, dense_strides, slowest_first, volume
from ndfold.plan.fitting import depths, fit_tasks
from ndfold.plan.plan import Plan
from ndfold.plan.splitting import kept_by_search
from ndfold.plan.union_find import UnionFind
from ndfold.runtime.spilling import free_disk
from ndfold.stages.halos import hull
from ndfold.stages.inline import Viewed
from ndfold.stages.map_reduce.memory import waiting_bytes
from ndfold.stages.map_reduce.reading import typical_cost
from ndfold.stages.map_reduce.stage import MapReduce
from ndfold.stages.regroup import COPY_COST, READ_COST, Regrouped
from ndfold.stages.rows import RowLayout
from ndfold.stages.shared_read import Piece, SharedRead
from ndfold.stages.stage import Intermediate, Residence, Stage
from ndfold.storage.pieces import Cuts, DaskSource, cells, cuts_within, tile_shape
from ndfold.storage.protocol import Stored
from ndfold.storage.read_costs import ReadCounter

SMALLEST_SOURCE = 2**20  # in bytes; to read less again takes no longer than another task does
# Of all that the stages read. To share a raw local file takes a copy, which costs as much as to read it.
LEAST_SAVING, LEAST_RAW_SAVING = 0.15, 0.3
LONG_ROW = 2**12  # in bytes
GLANCE = 3  # blocks, by which a stage that reads raw files is first judged
PIECE_BYTES = 2**23
PIECES_PER_TASK = 4
ROWS_PER_KEPT = 2**9  # each task of a search scores k rows several times over, so it must have many more
USUAL_PIECES, MOST_PIECES = 2**12, 2**14  # past the first, pieces grow; past the second, nothing is shared
LARGEST_WINDOW = 2**30  # in bytes; to fill more memory than this is slower than to read again
DISK_SHARE = 4  # a spilled copy only saves time, so it takes at most this part of the free disk
SPILLING_PAYS = 3  # how many times over a source must be decoded or fetched, for a copy on disk to be quicker


class _Repeat(NamedTuple):
    """The gapless box of a source that holds all that is read, and how many times over that is."""

    box: Box
    times: float


class _Task(NamedTuple):
    """A task, and the pieces that it needs."""

    stage: MapReduce
    index: Shape  # type: ignore[assignment]
    pieces: list[Piece]


def with_shared_reads(plan: Plan) -> Plan:
    """A fitted plan, with shared reads wherever they pay and there is memory to spare."""
    if not (candidates := list(filter(_may_share, plan.stages))):
        return plan
    depth, by_depth = depths(plan.stages), defaultdict(list)
    for stage in candidates:
        by_depth[depth[stage]].append(stage)
    spare = plan.resources.memory_limit - plan.working_bytes - plan.result_bytes
    replacements: dict[Stage, list[Stage]] = {}
    for siblings in by_depth.values():  # stages of one depth do not wait for one another
        if found := _shared_read(siblings, min(spare // 2, LARGEST_WINDOW), plan):
            read, changed = found
            replacements |= {old: [new] for old, new in changed.items()}
            replacements[next(stage for stage in siblings if stage in changed)].insert(0, read)
            spare -= read.window
    if not replacements:
        return plan
    stages = [each for stage in plan.stages for each in replacements.get(stage, [stage])]
    shared = fit_tasks(replace(plan, stages=stages), may_split=False)
    return fit_tasks(plan, may_split=False) if shared.refusal else shared


def _may_share(stage: Stage) -> TypeGuard[MapReduce]:
    """A task that waits for its turn at a shared read would keep a dask array's chunks waiting too."""
    if not isinstance(stage, MapReduce) or not any(map(_is_file, stage.inputs)):
        return False
    return not any(isinstance(source, DaskSource) for source in stage.inputs)


def _is_file(source: Stored) -> bool:
    is_ours = isinstance(source, Intermediate)
    return not (source.in_memory or source.sparse or is_ours) and source.nbytes >= SMALLEST_SOURCE


def _shared_read(
    stages: Sequence[MapReduce], budget: int, plan: Plan
) -> tuple[SharedRead, dict[Stage, Stage]] | None:
    """One stage for all the sources, so that its readers are in one order and never block each other."""
    copies: dict[Stored, Intermediate] = {}
    narrowed: dict[MapReduce, MapReduce] = {}
    kept: list[_Task] = []
    spilled: list[_Task] = []
    threads, on_disk = plan.resources.workers * plan.threads, plan.spilled_bytes
    for repeats, readers in _connected(_repeated(stages), stages):
        cuts = {source: _cuts(source, each.box, budget) for source, each in repeats.items()}
        if sum(math.prod(len(edges) - 1 for edges in each) for each in cuts.values()) > MOST_PIECES:
            continue
        narrow = {stage: _narrowed(stage, cuts) for stage in readers}
        tasks = _tasks(narrow.values(), cuts)
        orders = (_in_order(tasks, cuts, backwards) for backwards in (False, True))
        if fitting := next((each for each in orders if _schedule(each, budget, threads)[1] <= budget), None):
            kept += fitting
        elif not plan.resources.remote and (nbytes := _worth_spilling(repeats, on_disk)):
            spilled, on_disk = spilled + tasks, on_disk + nbytes
        else:
            continue
        narrowed |= narrow
        residence = Residence.PARTITIONED if fitting else Residence.SPILLED
        copies |= {
            s: Intermediate(s.shape, s.dtype, s.strides, residence, cuts[s], is_pinned=True) for s in cuts
        }
    if not copies:
        return None
    final = {stage: _reading_copies(stage, copies) for stage in narrowed.values()}
    pieces, window = _schedule(kept, budget, threads)
    pieces += dict.fromkeys(piece for task in spilled for piece in task.pieces)
    read = SharedRead(copies, pieces, [(final[task.stage], task.index) for task in kept], window)
    return read, {stage: final[narrow] for stage, narrow in narrowed.items()}


def _reading_copies(stage: MapReduce, copies: Mapping[Stored, Intermediate]) -> MapReduce:
    def beneath(source: Regrouped | Viewed) -> Stored:
        while isinstance(part := stage.sources[source.parts[0]], Viewed):
            source = part
        return part

    def changed(source: Stored) -> Stored:
        if isinstance(source, Regrouped) and (copy := copies.get(beneath(source))):
            return replace(source, chunk=1, read_cost=COPY_COST if copy.in_memory else READ_COST)
        return copies.get(source, source)

    return replace(stage, sources=[*map(changed, stage.sources)])


def _worth_spilling(repeats: Mapping[Stored, _Repeat], on_disk: int) -> int:
    """The bytes of the sources if they are costly to read again and the disk has room, and otherwise 0."""
    if any(source.is_raw or each.times < SPILLING_PAYS for source, each in repeats.items()):
        return 0
    nbytes = sum(math.prod(map(len, each.box)) * source.dtype.itemsize for source, each in repeats.items())
    return nbytes if DISK_SHARE * (on_disk + nbytes) <= free_disk() else 0


def _repeated(stages: Sequence[MapReduce]) -> dict[Stored, _Repeat]:
    """The sources that it would save much to read once."""
    readers: dict[Stored, list[MapReduce]] = defaultdict(list)
    for stage in stages:
        for source in filter(_is_file, stage.inputs):
            readers[source].append(stage)
    suspects = {source for stage in stages for source in _may_read_again(stage)}
    readers = {source: each for source, each in readers.items() if len(each) > 1 or source in suspects}
    totals: dict[MapReduce, int] = {}
    costs = Counter[Stored]()
    for stage in dict.fromkeys(stage for each in readers.values() for stage in each):
        costs.update({stage.sources[number]: cost for number, cost in stage.reading.cost.items()})
        totals[stage] = sum(cost for n, cost in stage.reading.cost.items() if not stage.sources[n].in_memory)
    found, boxes = {}, _needed(totals)
    for source, each in readers.items():
        if source in boxes:
            box, once = _once(source, boxes[source])
            least = LEAST_RAW_SAVING if source.is_raw else LEAST_SAVING
            if costs[source] - once > least * sum(totals[stage] for stage in each):
                found[source] = _Repeat(box, costs[source] / once)
    return found


def _may_read_again(stage: MapReduce) -> Iterable[Stored]:
    """Its sources but those that are plainly read once, since to follow all its blocks takes time."""
    program, blocks = stage.program, math.prod(stage.program.grid)
    if _takes_long_rows(stage):
        return []
    if program.groups or len(stage.sources) > len(stage.inputs):  # halos, or virtual sources
        is_raw = all(source.in_memory or source.is_raw for source in stage.inputs)
        return [] if is_raw and blocks > GLANCE and not _seems_to_repeat(stage) else stage.inputs
    counts = Counter(read.source for read in program.reads)
    return [
        stage.sources[number]
        for number, index_map in program.reads
        if counts[number] > 1
        or volume(program.grid, axes_of(index_map)) < blocks
        or (blocks > 1 and stage.sources[number].storage_chunks)
    ]


def _seems_to_repeat(stage: MapReduce) -> bool:
    """Whether a few of its blocks suggest that it reads its files well over once, all taken together."""
    costs = typical_cost(stage.program, stage.sources, GLANCE)
    cost = sum(each for number, each in costs.items() if not stage.sources[number].in_memory)
    once = sum(_once(source, boxes)[1] for source, boxes in _needed([stage]).items() if not source.in_memory)
    return cost - once > LEAST_RAW_SAVING * cost


def _needed(stages: Iterable[MapReduce]) -> dict[Stored, list[Box]]:
    boxes = defaultdict(list)
    for source, box in itertools.chain.from_iterable(stage.needs() for stage in stages):
        boxes[source].append(box)
    return boxes


def _once(source: Stored, boxes: Sequence[Box]) -> tuple[Box, int]:
    """The gapless box that holds these, and the cost of reading it."""
    box = tuple(range(span.start, span.stop) for span in hull(boxes))
    return box, ReadCounter(source).add(box).cost


def _takes_long_rows(stage: MapReduce) -> bool:
    """Whether it reads only listed rows of a raw file, which are quicker to read again than to share."""
    reads = stage.program.reads
    listed = stage.sources[reads[0].source] if len(reads) == 1 else None
    if not (isinstance(listed, Regrouped) and listed.takes_rows):
        return False
    source = stage.sources[listed.parts[0]]
    layout = RowLayout.of(source, tuple(map(range, source.shape[1:])))
    return layout is not None and layout.nbytes >= LONG_ROW


def _connected(
    repeats: Mapping[Stored, _Repeat], stages: Sequence[MapReduce]
) -> Iterable[tuple[dict[Stored, _Repeat], list[MapReduce]]]:
    """The sources with their readers, in groups that have none in common."""
    links = UnionFind()
    readers = [stage for stage in stages if any(source in repeats for source in stage.inputs)]
    for stage in readers:
        for source in stage.inputs:
            links.link(stage, source if source in repeats else stage)
    groups: dict[object, tuple[dict[Stored, _Repeat], list[MapReduce]]] = defaultdict(lambda: ({}, []))
    for source, each in repeats.items():
        groups[links.root(source)][0][source] = each
    for stage in readers:
        groups[links.root(stage)][1].append(stage)
    return groups.values()


def _cuts(source: Stored, box: Box, budget: int) -> Cuts:
    """Pieces of whole stored chunks, which cover a gapless box."""
    lengths, itemsize = tuple(map(len, box)), source.dtype.itemsize
    nbytes = min(max(PIECE_BYTES, math.prod(lengths) * itemsize // USUAL_PIECES), budget // 16)
    chunks = source.storage_chunks or (1,) * len(box)
    spanned = tuple(-(-span.stop // n) * n - span.start // n * n for span, n in zip(box, chunks, strict=True))
    tile = tile_shape(spanned, chunks, slowest_first(source.strides), nbytes // itemsize)
    tile = tuple(span.stop if n == whole else n for span, n, whole in zip(box, tile, spanned, strict=True))
    return tuple(
        tuple(span.start + edge for edge in edges)
        for span, edges in zip(box, cuts_within(box, tile), strict=True)
    )


def _narrowed(stage: MapReduce, cuts: Mapping[Stored, Cuts]) -> MapReduce:
    """The stage in tasks that each need only a few pieces, as far as its blocks allow."""

    def spanned(each: MapReduce) -> int:
        boxes = ((source, box) for source, box in each.needs(each.split.task_at(0.5)) if source in cuts)
        return len({(source, index) for source, box in boxes for index, _ in cells(cuts[source], box)})

    pieces, fewest_rows = spanned(stage), ROWS_PER_KEPT * kept_by_search(stage.program)
    while pieces > PIECES_PER_TASK * len(cuts):
        split = stage.split
        merged = split.merged if volume(split.extent, split.merged) >= fewest_rows else []
        splits = filter(None, [split.halved(merged), *(split.halved([axis]) for axis in split.kept)])
        options = [replace(stage, split=each) for each in splits if each.tasks <= MOST_PIECES]
        fewest, best = min(
            ((spanned(each), each) for each in options), key=itemgetter(0), default=(pieces, stage)
        )
        if fewest >= pieces:
            break
        pieces, stage = fewest, best
    return stage


def _tasks(stages: Iterable[MapReduce], cuts: Mapping[Stored, Cuts]) -> list[_Task]:
    def pieces(stage: MapReduce, task: Box) -> list[Piece]:
        needed: dict[Stored, dict[Shape, Box]] = defaultdict(dict)
        for source, box in stage.needs(task):
            if source in cuts:
                needed[source].update(cells(cuts[source], box))
        return [Piece(source, *cell) for source, found in needed.items() for cell in found.items()]

    return [
        _Task(stage, index, pieces(stage, task)) for stage in stages for index, task in stage.task_boxes()
    ]


def _in_order(tasks: Sequence[_Task], cuts: Mapping[Stored, Cuts], backwards: bool) -> list[_Task]:
    """Sort the tasks by the last piece that each needs. Pieces are in the sources' order, or `backwards`."""
    counts = {source: tuple(len(edges) - 1 for edges in each) for source, each in cuts.items()}
    strides = {
        source: dense_strides(shape, slowest_first(source.strides)[:: -1 if backwards else 1])
        for source, shape in counts.items()
    }

    def reach(piece: Piece) -> float:
        return sum(map(mul, piece.index, strides[piece.source])) / math.prod(counts[piece.source])

    return sorted(tasks, key=lambda task: max(map(reach, task.pieces), default=0))


def _schedule(tasks: Sequence[_Task], budget: int, threads: int) -> tuple[list[Piece], int]:
    """When to read each piece, so that the threads have work; and the most bytes that then wait."""
    first: dict[Piece, int] = {}
    last: dict[Piece, int] = {}
    for number, task in enumerate(tasks):
        for piece in task.pieces:
            first.setdefault(piece, number)
            last[piece] = number

    def totals(task_of: Mapping[Piece, int]) -> list[int]:
        """For each n, the bytes of the pieces that `task_of` gives to the first n tasks."""
        each = [0] * len(tasks)
        for piece, number in task_of.items():
            each[number] += piece.nbytes
        return list(itertools.accumulate(each, initial=0))

    read, dropped = totals(first), totals(last)
    largest = max((piece.nbytes for piece in first), default=0)
    ahead = max(min(2 * threads * PIECES_PER_TASK * largest, budget // 2), 1)
    after = [max(bisect_right(read, read[number + 1] - ahead) - 1, 0) for number in range(len(tasks))]
    window = max((read[number + 1] - dropped[count] for number, count in enumerate(after)), default=0)
    for stage in dict.fromkeys(task.stage for task in tasks):  # all its merge trees may now grow together
        trees = volume(stage.split.counts, stage.split.kept)
        window += waiting_bytes(stage.split, 0, trees)
    return [piece._replace(after=after[number]) for piece, number in first.items()], window
