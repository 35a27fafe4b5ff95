"""Runs along an axis, put end to end without their margins, as a virtual source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ndfold.ir.attributes import Windows
from ndfold.ir.indexing import Box, locate, take
from ndfold.stages.sources import Boxes, Handles, VirtualSource
from ndfold.storage.protocol import Stored, Values


@dataclass(eq=False)
class Stitched(VirtualSource):
    """The array of which `parts[0]` is the windows. Each gives the `how.step` positions that it owns."""

    how: Windows

    def streams(self, sources: Sequence[Stored | None]) -> bool:
        return True

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        return ((self.parts[0], inner) for inner, _ in self._boxes(box))

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        for inner, place in self._boxes(box):
            part = out[(*[slice(None)] * self.how.axis, place)]
            handles.fill(self.parts[0], inner, part.reshape([*map(len, inner)]))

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
