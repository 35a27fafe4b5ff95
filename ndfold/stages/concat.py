"""Arrays end to end, as a virtual source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ndfold.ir.indexing import Box
from ndfold.stages.sources import Boxes, Handles, VirtualSource
from ndfold.storage.pieces import Cuts, overlaps
from ndfold.storage.protocol import Stored, Values


@dataclass(eq=False)
class Concatenated(VirtualSource):
    axis: int
    cuts: Cuts

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        return ((self.parts[index[self.axis]], within) for index, within, _ in overlaps(self.cuts, box))

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        for index, within, place in overlaps(self.cuts, box):
            handles.fill(self.parts[index[self.axis]], within, out[place])
