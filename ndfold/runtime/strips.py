"""Running a strip of blocks, with their reads and merges, in one call that holds no GIL.

All strips of one form share a tape. Its kernels and its merge tree are those of a block at a time,
so no bit changes.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from time import perf_counter

from ndfold.backends.discovery import backends
from ndfold.backends.interpreter import Buffer
from ndfold.ir.indexing import Box
from ndfold.monitoring.meter import THREAD
from ndfold.plan.memory import MAX_OPEN
from ndfold.runtime.tapes import Tape, record
from ndfold.runtime.tiles import TileAccess
from ndfold.runtime.work import Work

LONGEST = 64  # blocks; more would delay a cancellation


class Strips:
    """Those of one task."""

    def __init__(self, work: Work, accesses: Sequence[TileAccess], scratch: Sequence[Buffer]) -> None:
        """`accesses` are the reads and then the outputs. `scratch` is for folding and for merging."""
        self._routine, self._limiter = work.routine, work.limiter
        self._accesses, self._scratch = accesses, scratch
        self._recorder = backends()[work.routine.backend].recorder()
        # A strip holds on to its files, so none may be closed to make room for another.
        self.possible = len(work.sources) <= MAX_OPEN and work.routine.native

    def run(self, blocks: Box, free: Sequence[Buffer]) -> int | None:
        """Give the place in `free` of the blocks' merged state, or None to have them run in parts."""
        if not self.possible or self._recorder is None or math.prod(map(len, blocks)) > LONGEST:
            return None
        self.possible = False  # unless this one runs, as the others would be refused too
        routine, start, box = self._routine, perf_counter(), self._routine.elements(blocks)
        addresses = [found for access in self._accesses if (found := access.address_of(box))]
        if len(addresses) < len(self._accesses) or not all(box):
            return None
        # The first block's end and the box's lengths say where all the others end.
        form = [
            (len(r), len(s), routine.edge(a, r.start + 1) - s.start)
            for a, (r, s) in enumerate(zip(blocks, box, strict=True))
        ]
        layouts = [(file is None, strides) for file, _, strides in addresses]
        slot = _slot((self._recorder, routine.token, len(free), *form, *layouts))
        if not slot:
            slot.append(record(self._recorder, routine, self._scratch, blocks, addresses, len(free)))
        if (tape := slot[0]) is None:
            return None
        self._limiter.check()
        reading = tape.play(box, addresses, [buffer.address for buffer in (*self._scratch, *free)])
        if reading is None:  # read again, in the way that says what is wrong
            return None
        self.possible, counts = True, THREAD.counts
        counts.bytes_read += tape.bytes_read
        counts.read_seconds += reading
        counts.kernel_seconds += perf_counter() - start - reading
        return tape.root


@lru_cache(maxsize=256)
def _slot(_form: Hashable) -> list[Tape | None]:
    return []
