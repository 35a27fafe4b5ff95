"""What the tasks of a map-reduce stage hold at their peak."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeGuard

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import IndexMap, Shape, axes_of, footprint, volume
from ndfold.ir.rewriting import rewrite
from ndfold.stages.blocks import BlockProgram
from ndfold.stages.concat import Concatenated
from ndfold.stages.halos import Read
from ndfold.stages.inline import Computed, Viewed
from ndfold.stages.lookup import LookedUp
from ndfold.stages.map_reduce.splitter import Split, halves
from ndfold.stages.sources import MAX_OPEN, VirtualSource, stored_boxes
from ndfold.stages.stage import Intermediate, Residence
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import Persisted, cells, largest_cell
from ndfold.storage.protocol import Stored

_Read = tuple[int, int]  # the number of a source, and how many of its elements


def state_buffers(program: BlockProgram, blocks: Shape) -> int:
    """One for each level of a task's merge tree, one being folded and one being merged into."""
    if not program.leaf:
        return sum((blocks[axis] - 1).bit_length() for axis in program.merged) + 2
    span, levels = tuple(map(range, blocks)), 0
    while volume([*map(len, span)], program.merged) > program.leaf and (
        children := halves(span, program.merged)
    ):
        span, levels = children[1], levels + 1
    return levels + 2 if levels else 1


def workspace_bytes(program: BlockProgram, blocks: Shape) -> int:
    """For a task that has so many blocks along each axis."""
    scratch = sum(s.scratch_bytes for s in program.schedules) + max(s.spare_bytes for s in program.schedules)
    return scratch + state_buffers(program, blocks) * program.states.nbytes


def virtual_bytes(sources: Sequence[Stored], on_device: bool) -> int:
    """What virtual sources take from the device's workspace or the host's."""
    return _nested(sources, lambda source: source.workspace_bytes if source.on_device == on_device else 0)


def _nested(sources: Sequence[Stored], own: Callable[[VirtualSource], int]) -> int:
    """The most that virtual sources hold at once. Only those that are nested add up."""

    def parts(number: int) -> Sequence[int]:
        return source.parts if isinstance(source := sources[number], VirtualSource) else ()

    def held(number: int, within: list[int]) -> int:
        source = sources[number]
        return own(source) + max(within, default=0) if isinstance(source, VirtualSource) else 0

    is_any = any(isinstance(source, VirtualSource) for source in sources)
    return max(rewrite(range(len(sources)), held, parts)) if is_any else 0


def waiting_bytes(split: Split, threads: int, trees: int = 1) -> int:
    """The states that wait to be merged, if so many merge `trees` are under way at once.

    Dask finishes subtrees first, which leaves some states waiting at each level.
    """
    fan_in = 2**split.merge_levels
    levels = math.ceil(math.log(volume(split.counts, split.program.merged), fan_in))
    return min(split.tasks, (fan_in - 1) * levels * trees + fan_in * threads) * split.state_bytes


def handle_bytes(program: BlockProgram, sources: Sequence[Stored]) -> int:
    """What the open sources allocate. Virtual ones keep nothing between reads, so only nested ones add up."""
    handles: dict[int, int] = {}

    def clipped(reads: Iterable[_Read]) -> list[_Read]:
        return [(number, min(elements, math.prod(sources[number].shape))) for number, elements in reads]

    def within(read: _Read) -> list[_Read]:
        source = sources[read[0]]
        return clipped(source.largest_reads(read[1])) if isinstance(source, VirtualSource) else []

    def while_reading(read: _Read, nested: list[int]) -> int:
        source = sources[number := read[0]]
        own = source.handle_bytes(read[1] * source.dtype.itemsize)
        if isinstance(source, VirtualSource):
            return own + max(nested, default=0)
        handles[number] = max(own, handles.get(number, 0))
        return 0

    virtual = max(rewrite(clipped(program.largest_reads()), while_reading, within), default=0)
    return virtual + sum(sorted(handles.values())[-MAX_OPEN:]) + sum(group.nbytes for group in program.groups)


def device_bytes(program: BlockProgram, sources: Sequence[Stored]) -> int:
    """What a task holds on its device. One that merges may span the whole grid."""
    own = workspace_bytes(program, program.grid) + program.each_block.allocated_bytes
    return own + virtual_bytes(sources, on_device=True) + _device_copy_bytes(program, sources)


def _device_copy_bytes(program: BlockProgram, sources: Sequence[Stored]) -> int:
    """What virtual sources allocate on a device, beside its workspace. Most may copy what they read there."""

    def within(read: tuple[int, int, bool]) -> list[tuple[int, int, bool]]:
        number, elements, into_device = read
        if not isinstance(source := sources[number], VirtualSource):
            return []
        return [(*each, into_device and source.on_device) for each in source.largest_reads(elements)]

    def while_reading(read: tuple[int, int, bool], nested: list[int]) -> int:
        number, elements, into_device = read
        source = sources[number]
        if not isinstance(source, VirtualSource):
            return 0
        reads, into_device = source.largest_reads(elements), into_device and source.on_device
        if isinstance(source, Computed) and source.on_device:
            own = source.program.each_block.allocated_bytes
        elif isinstance(source, LookedUp) and into_device:
            own = source.sent_bytes(elements) + source.table_bytes
        elif isinstance(source, Concatenated | Viewed) and into_device:
            own = 0
        else:
            parts = ((sources[part], n) for part, n in reads)
            own = max((n * x.dtype.itemsize for x, n in parts if x.on_device), default=0)
        return own + max(nested, default=0)

    return max(rewrite([(*each, True) for each in program.largest_reads()], while_reading, within), default=0)


def is_on_device(source: Stored, remote: bool) -> bool:
    """A client's own device array reaches other processes through host memory."""
    return source.on_device and not (remote and isinstance(source, InMemory))


def reaches_device_pieces(sources: Sequence[Stored], number: int) -> bool:
    """Whether a worker that reads this source may be sent pieces that live on its device."""
    if isinstance(source := sources[number], VirtualSource):
        return any(is_on_device(x, remote=True) for x in sources if not isinstance(x, VirtualSource))
    return is_on_device(source, remote=True)


def pinned_bytes(program: BlockProgram, sources: Sequence[Stored], remote: bool, outward: int) -> int:
    """The host's buffers for a device: two that take turns on the way in, and one on the way out.

    A virtual source that computes on the device has its own two. `outward` is the stage's largest output.
    """

    def inward(each: BlockProgram) -> int:
        grouped = {n for group in each.groups for n in group.reads}  # their shared tile is the host's
        uploaded = (
            box_bytes(each.block, index_map, sources[number].dtype)
            for n, (number, index_map) in enumerate(each.reads)
            if n in grouped or not is_on_device(sources[number], remote)
        )
        return 2 * max(uploaded, default=0)

    inline = [x for x in sources if isinstance(x, Computed) and x.on_device]
    tiles = [box_bytes(x.program.block, x.index_map, x.dtype) for x in inline]
    nested = _nested(sources, lambda x: inward(x.program) if isinstance(x, Computed) and x.on_device else 0)
    return inward(program) + nested + max([outward, *tiles])


def box_bytes(lengths: Shape, index_map: IndexMap, dtype: DType) -> int:
    """Of the part of an array that a box of the domain with these lengths sees."""
    return volume(lengths, axes_of(index_map)) * dtype.itemsize


def _comes_in_pieces(source: Stored) -> TypeGuard[Intermediate | InMemory | Persisted]:
    if isinstance(source, Intermediate):
        return source.residence is not Residence.WHOLE and not source.is_exchanged
    return isinstance(source, InMemory | Persisted)


def fetched_bytes(split: Split, sources: Sequence[Stored], read: Read) -> int:
    """The pieces that one task is sent for a read, which may overhang it at both ends."""
    source = sources[read.source]
    if isinstance(source, VirtualSource):
        return _fetched_through(split, sources, read)
    if not _comes_in_pieces(source):
        return 0
    size = source.dtype.itemsize
    for seen, edges, longest in zip(read.index_map, source.cuts, largest_cell(source.cuts), strict=True):
        taken = 1 if seen.axis is None else min(split.extent[seen.axis], len(seen.source))
        spanned = -(-(taken - 1) * abs(seen.source.step) // max(longest, 1)) + 1
        size *= min(min(spanned, taken) * longest, edges[-1] - edges[0])
    return size


def _fetched_through(split: Split, sources: Sequence[Stored], read: Read) -> int:
    """The pieces that a task is sent for a virtual source, going by the first, middle and last tasks."""
    if not any(map(_comes_in_pieces, sources)):
        return 0
    most = 0
    for box in (split.program.elements(split.task_at(fraction)) for fraction in (0, 0.5, 1)):
        pieces = {
            (number, index): math.prod(map(len, place)) * sources[number].dtype.itemsize
            for number, part in stored_boxes(
                sources, read.source, footprint(read.index_map, box, windowed=True)
            )
            if _comes_in_pieces(source := sources[number])
            for index, place in cells(source.cuts, part)
        }
        most = max(most, sum(pieces.values()))
    return most
