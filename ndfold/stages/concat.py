"""Arrays end to end, as a virtual source."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ndfold.ir.indexing import Box
from ndfold.stages.sources import Boxes, Handles, VirtualSource
from ndfold.storage.pieces import Cuts, overlaps
from ndfold.storage.protocol import Stored, Values


@dataclass(eq=False)
class Concatenated(VirtualSource):
    axis: int
    cuts: Cuts

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        return ((part, within) for part, within, _ in self._shares(box))

    def view(self, box: Box, handles: Handles) -> Values | None:
        found = list(itertools.islice(self._shares(box), 2)) if self.on_device else []
        if len(found) != 1:
            return None
        [(part, within, _)] = found
        return handles.get(part).view(within)

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        for part, within, place in self._shares(box):
            handles.fill(part, within, out[(*[slice(None)] * self.axis, *place)])

    def _shares(self, box: Box) -> Iterator[tuple[int, Box, Any]]:
        """Each part that `box` touches, the shared box within it, and where that is along the axis."""
        axis = self.axis
        for [index], [span], place in overlaps((self.cuts[axis],), (box[axis],)) if all(box) else ():
            yield self.parts[index], (*box[:axis], span, *box[axis + 1 :]), place
