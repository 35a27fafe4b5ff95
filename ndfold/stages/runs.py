"""Runs along an axis, put end to end without their margins, as a virtual source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ndfold.ir.attributes import Windows
from ndfold.ir.indexing import Box, locate, take
from ndfold.stages.sources import Boxes, Handles, VirtualSource
from ndfold.storage.protocol import Stored, Values

WINDOW, LONGEST_GAP = 2**19, 2**16  # in elements: what is made at once with its gaps, and the gap to skip


@dataclass(eq=False)
class Stitched(VirtualSource):
    """The array of which `parts[0]` is the windows. Each gives the `how.step` positions that it owns."""

    how: Windows

    def streams(self, sources: Sequence[Stored | None]) -> bool:
        return True

    def handle_bytes(self, box_bytes: int) -> int:
        return min(WINDOW, math.prod(self.shape)) * self.dtype.itemsize

    def largest_reads(self, elements: int) -> list[tuple[int, int]]:
        return super().largest_reads(max(elements, WINDOW))

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        whole = self._gapless(box, box[self.how.axis]) if self._makes_gaps_too(box) else box
        return ((self.parts[0], inner) for inner, _ in self._boxes(whole))

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        before, span = [slice(None)] * self.how.axis, box[self.how.axis]
        if not self._makes_gaps_too(box):
            for inner, place in self._boxes(box):
                handles.fill(self.parts[0], inner, out[(*before, place)].reshape([*map(len, inner)]))
            return
        count = WINDOW * len(span) // (out.size * span.step)
        for some in (slice(i, i + count) for i in range(0, len(span), count)):
            gapless = self._gapless(box, span[some])
            self.fill(gapless, window := np.empty_like(out, shape=tuple(map(len, gapless))), handles)
            out[(*before, some)] = window[(*before, slice(None, None, span.step))]

    def _makes_gaps_too(self, box: Box) -> bool:
        """If a step does not divide the runs, each is wanted in its own way, which would take a call each."""
        span = box[self.how.axis]
        gap = span.step * math.prod(map(len, box)) // max(len(span), 1)
        return len(span) > 1 and self.how.step % span.step != 0 and 0 < gap <= LONGEST_GAP

    def _gapless(self, box: Box, span: range) -> Box:
        return (*box[: self.how.axis], range(span[0], span[-1] + 1), *box[self.how.axis + 1 :])

    def _boxes(self, box: Box) -> Iterator[tuple[Box, slice]]:
        """The part's boxes that hold `box`, each with its place along the axis."""
        (axis, start, length), done = self.how, 0
        while rest := box[axis][done:]:
            run, offset = divmod(rest[0], length)
            own = take(rest, locate(rest, range(run * length, (run + 1) * length)))
            # Runs that are wanted in the same way go together.
            is_repeated = length % rest.step == 0 and len(own) * rest.step == length
            count = len(rest) // len(own) if is_repeated else 1
            within = range(offset - start, offset - start + len(own) * own.step, own.step)
            yield (
                (*box[:axis], range(run, run + count), within, *box[axis + 1 :]),
                slice(done, done + count * len(own)),
            )
            done += count * len(own)
