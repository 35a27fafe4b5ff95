"""An expression beneath a reshape or a join, or a walk, as a virtual source. Its reader computes each box."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ndfold.backends.discovery import named
from ndfold.backends.interpreter import Buffer, Interpreter
from ndfold.backends.memory_space import HOST
from ndfold.backends.numpy.evaluate import constant
from ndfold.devices import on_device
from ndfold.ir.indexing import Box, IndexMap, footprint, locate, take
from ndfold.ir.ops import NUMBERS, Op
from ndfold.monitoring.meter import Counts
from ndfold.runtime.tiles import TileAccess
from ndfold.stages import overlaps
from ndfold.stages.blocks import BlockProgram
from ndfold.stages.halos import BlockReads, tile_readers
from ndfold.stages.map_reduce.batches import BlockBatches
from ndfold.stages.map_reduce.in_place import read_in_place, unfolded_views
from ndfold.stages.map_reduce.splitter import halves
from ndfold.stages.sources import Boxes, Handles, VirtualSource, streams
from ndfold.storage.pieces import Pieces
from ndfold.storage.protocol import Stored, Values


@dataclass(eq=False)
class Viewed(VirtualSource):
    """A view of a source, which needs no program."""

    index_map: IndexMap

    def streams(self, sources: Sequence[Stored | None]) -> bool:
        return streams(sources, self.parts[0])

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        yield self.parts[0], footprint(self.index_map, box)

    def view(self, box: Box, handles: Handles) -> Values | None:
        access = TileAccess(handles.opener(self.parts[0]), self.index_map, self.shape, HOST)
        return access.view(box) if self.on_device else None

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        access = TileAccess(handles.opener(self.parts[0]), self.index_map, self.shape, HOST)
        if (tile := access.read(box, out)) is not out:
            out[...] = tile


@dataclass(eq=False)
class Computed(VirtualSource):
    """The one output of `program`, whose reads are of `parts`. `index_map` leads from its domain here."""

    program: BlockProgram
    index_map: IndexMap

    def streams(self, sources: Sequence[Stored | None]) -> bool:
        return self._number is not None

    def handle_bytes(self, box_bytes: int) -> int:
        return self.program.each_block.allocated_bytes + sum(group.nbytes for group in self.program.groups)

    @property
    def workspace_bytes(self) -> int:
        return self.program.each_block.scratch_bytes + self.program.each_block.spare_bytes

    def largest_reads(self, elements: int) -> list[tuple[int, int]]:
        return self.program.largest_reads()

    def kernels(self) -> list[str]:
        return self.program.kernels()

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        domain = self._domain(box)
        return ((n, footprint(index_map, domain, windowed=True)) for n, index_map in self.program.reads)

    def reads(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        reads = BlockReads(self.program.reads, self.program.groups)
        return (each for block in self._blocks(box) for each in reads.boxes(block))

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        if (number := self._number) is not None and not on_device(out):
            out[...] = number
            return
        program = self.program
        space = named(program.backend).memory_space
        accesses, readers = tile_readers(program.reads, program.groups, program.shape, handles, space)
        result = TileAccess(lambda: Pieces([(box, out)]), self.index_map, program.shape, space)
        views = [] if space.on_device else unfolded_views(program)
        with space.workspace.scope():
            memory = space.workspace.take((program.each_block.scratch_bytes,))
            scratch = Buffer(memory, space.address(memory))
            batches = BlockBatches(program, [*accesses, result], (scratch, scratch), handles)
            interpreter = Interpreter(program.each_block, named(program.backend), program.states, scratch)
            for block in self._left_over(box, batches, scratch):
                place = result.place(block) if all(span.step == 1 for span in box) else None
                reads, strides = read_in_place(views, readers, block)
                if program.each_block.walked and not space.on_device:
                    strides += tuple(overlaps.read_strides(program, tuple(map(len, block)), handles))
                    if place is None and (own := self._own_place(block, box, result)):
                        n, place = own
                        strides += ((n, tuple(stride // place.itemsize for stride in place.strides)),)
                [tile] = interpreter.run(block, (), [place], reads, strides)
                if place is None:
                    tile = tile if on_device(out) else space.download(tile)
                    Pieces([(footprint(self.index_map, block), result.as_stored(tile))]).read(box, out)

    def _own_place(self, block: Box, box: Box, result: TileAccess) -> tuple[int, Values] | None:
        """The output's position and a tile for it within the result, if all that a walk writes is wanted."""
        if (writer := overlaps.own_writer(self.program)) is None:
            return None
        n, walk = writer
        own = overlaps.trimmed(block, walk)
        written = footprint(self.index_map, own)
        if not all(
            a.step == 1 and b and a.start <= b[0] <= b[-1] < a.stop for a, b in zip(box, written, strict=True)
        ):
            return None
        tile = result.read(own, None)
        return (n, overlaps.extended(tile, walk)) if tile.flags.aligned and tile.dtype.isnative else None

    def _left_over(self, box: Box, batches: BlockBatches, state: Buffer) -> Iterator[Box]:
        """Like `_blocks`, but for those that `batches` runs meanwhile. Their reader counts what is read."""
        program, domain = self.program, self._domain(box)
        if not batches.possible or not all(domain) or footprint(self.index_map, domain) != box:
            yield from self._blocks(box)
            return
        pending = [program.touched(domain)]
        while pending:
            elements = program.elements(blocks := pending.pop())
            inside = tuple(map(take, elements, map(locate, elements, domain)))
            if inside == elements and batches.run(blocks, [state], Counts()) is not None:
                continue
            if children := halves(blocks, frozenset(range(len(blocks)))):
                pending += reversed(children)
            else:
                yield inside

    def _blocks(self, box: Box) -> Iterator[Box]:
        """The parts of the program's blocks that give some of `box`."""
        spans = map(self.program.blocks_of, itertools.count(), self._domain(box))
        return (b for b in itertools.product(*spans) if all(map(locate, box, footprint(self.index_map, b))))

    def _domain(self, box: Box) -> Box:
        """The least gapless box of the domain that can give `box`."""
        wanted = {seen.axis: span for seen, span in zip(self.index_map, box, strict=True)}
        return tuple(
            range(n)
            if axis in self._folded or axis not in wanted
            else range(wanted[axis][0], wanted[axis][-1] + 1)
            for axis, n in enumerate(self.program.shape)
        )

    @cached_property
    def _number(self) -> Any:
        """Its value, if that is one number everywhere, as in the margins of a pad."""
        program = self.program.each_block.program
        if any(i.op not in (*NUMBERS, Op.CAST, Op.OUTPUT) for i in program.instructions):
            return None
        return program.evaluate(lambda i, args: constant(i, args) if args else i.value)[0]

    @cached_property
    def _folded(self) -> set[int]:
        found = set[int]()
        for op, _, _, attr in self.program.each_block.program.instructions:
            if op is Op.SIZE:
                found |= attr
            elif op in (Op.FOLD, Op.SCAN, Op.WINDOW):
                found |= attr.axes
            elif op is Op.LIBRARY:
                found |= attr.folded | attr.across
        return found
