"""Running a batch of blocks, with their reads and merges, in one call that holds no GIL.

All batches of one form share a tape. Its kernels and its merge tree are those of a block at a time,
so no bit changes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import cached_property, lru_cache
from time import perf_counter

from ndfold.backends.discovery import backends
from ndfold.backends.interpreter import Buffer
from ndfold.backends.workspace import allocate
from ndfold.ir.indexing import Box
from ndfold.monitoring.meter import Counts
from ndfold.runtime.tiles import TileAccess
from ndfold.stages.blocks import BlockProgram
from ndfold.stages.map_reduce.tapes import Tape, halo_offsets, record
from ndfold.stages.sources import Handles
from ndfold.storage.protocol import Values

LONGEST = 64  # blocks; more would delay a cancellation


class BlockBatches:
    """Runs one task's consecutive blocks in a single native call."""

    def __init__(
        self,
        program: BlockProgram,
        accesses: Sequence[TileAccess],
        scratch: Sequence[Buffer],
        handles: Handles,
    ) -> None:
        """`accesses` are the reads and then the outputs. `scratch` is for folding and for merging."""
        self._program, self._accesses, self._scratch = program, accesses, scratch
        self._recorder = backends()[program.backend].recorder()
        self._handles = handles
        # A batch holds on to its files, so none may be closed to make room for another.
        self.possible = handles.keeps_all_open and program.native
        self.possible &= program.wanted is None and not any(group.stripe for group in program.groups)

    def run(self, blocks: Box, free: Sequence[Buffer], counts: Counts) -> int | None:
        """Give the place in `free` of the blocks' merged state, or None to have them run in parts."""
        if not self.possible or self._recorder is None or math.prod(map(len, blocks)) > LONGEST:
            return None
        self.possible = False  # unless this one runs, as the others would be refused too
        program, start, box = self._program, perf_counter(), self._program.elements(blocks)
        addresses = [found for access in self._accesses if (found := access.address_of(box))]
        if len(addresses) < len(self._accesses) or not all(box):
            return None
        # The first block's end and the box's lengths say where all the others end.
        form = [
            (len(r), len(s), program.edge(a, r.start + 1) - s.start)
            for a, (r, s) in enumerate(zip(blocks, box, strict=True))
        ]
        layouts = [(file is None, strides) for file, _, strides in addresses]
        shifts = [addresses[n].start - addresses[g.reads[0]].start for g in program.groups for n in g.reads]
        slot = _slot((self._recorder, program.token, len(free), *form, *layouts, *shifts))
        if not slot:
            slot.append(record(self._recorder, program, self._scratch, blocks, addresses, len(free)))
        if (tape := slot[0]) is None:
            return None
        buffers = [self._handles.buffer.ctypes.data, self._halos.ctypes.data]
        reading = tape.play(box, addresses, [*buffers, *(each.address for each in (*self._scratch, *free))])
        if reading is None:  # run them again, in the way that says what is wrong
            return None
        self.possible = True
        counts.bytes_read += tape.bytes_read
        counts.read_seconds += reading
        counts.kernel_seconds += perf_counter() - start - reading
        return tape.root

    @cached_property
    def _halos(self) -> Values:
        return allocate(halo_offsets(self._program)[-1])


@lru_cache(maxsize=256)
def _slot(_form: Hashable) -> list[Tape | None]:
    return []
