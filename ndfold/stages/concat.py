"""Arrays end to end, as a virtual source."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ndfold.devices import on_device
from ndfold.ir.indexing import Box
from ndfold.stages.joined_slices import BAND_BYTES, JoinedSlices
from ndfold.stages.regroup import Regrouped
from ndfold.stages.sources import Boxes, Handles, VirtualSource, streams
from ndfold.storage.pieces import Cuts, overlaps
from ndfold.storage.protocol import Stored, Values


class _Share(NamedTuple):
    """A part that a box touches, the shared box within that part, and its place along the box's axis."""

    part: int
    within: Box
    place: Any


@dataclass(eq=False)
class Concatenated(VirtualSource):
    axis: int
    cuts: Cuts
    has_slices: bool  # some parts are views of one raw file

    def streams(self, sources: Sequence[Stored | None]) -> bool:
        return all(streams(sources, part) for part in self.parts)

    def handle_bytes(self, box_bytes: int) -> int:
        return min(BAND_BYTES, 2 * self.nbytes) if self.has_slices else 0

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        return ((part, within) for part, within, _ in self._shares(box))

    def reads(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        shares, handles = list(self._shares(box)), Handles(sources, {})
        if slices := self._slices(shares, handles):
            yield from ((slices.number, band) for band, _ in slices.bands())
            shares = [share for n, share in enumerate(shares) if n not in slices.spans]
        repeats = self._repeats(shares, handles)
        yield from ((part, within) for n, (part, within, _) in enumerate(shares) if n not in repeats)

    def view(self, box: Box, handles: Handles) -> Values | None:
        found = list(itertools.islice(self._shares(box), 2)) if self.on_device else []
        if len(found) != 1:
            return None
        [(part, within, _)] = found
        return handles.get(part).view(within)

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        shares = list(self._shares(box))
        before: list[Any] = [slice(None)] * self.axis
        if not on_device(out) and (slices := self._slices(shares, handles)):
            slices.fill([out[(*before, *share.place)] for share in shares], handles)
            shares = [share for n, share in enumerate(shares) if n not in slices.spans]
        # Constant margins come last. They would touch every page of a new array long before it is filled.
        shares.sort(key=lambda share: not getattr(handles.source(share.part), "parts", True))
        repeats = self._repeats(shares, handles)
        for n, (part, within, place) in enumerate(shares):
            if n not in repeats:
                handles.fill(part, within, out[(*before, *place)])
        for n, positions in repeats.items():
            out[(*before, *shares[n].place)] = out[(*before, positions)]

    def _slices(self, shares: Sequence[_Share], handles: Handles) -> JoinedSlices | None:
        if not self.has_slices:
            return None
        return JoinedSlices.of([(part, within) for part, within, _ in shares], self.axis, handles)

    def _repeats(self, shares: Sequence[_Share], handles: Handles) -> dict[int, Values]:
        """The shares that only repeat another, as a pad's margins do, with where in the box that has them.

        To read a narrow margin from a file would take a call for each row.
        """
        axis, found = self.axis, {}
        takes = {
            part: source
            for part, _, _ in shares
            if isinstance(source := handles.source(part), Regrouped) and source.takes_along(axis)
        }
        originals = {share.part: share for share in shares if share.part not in takes}
        for n, (part, within, _) in enumerate(shares):
            if part in takes and (original := originals.get(takes[part].parts[0])):
                listed, span = takes[part].listed(within, handles), original.within[axis]
                if span.step == 1 and span.start <= listed.min() <= listed.max() < span.stop:
                    found[n] = listed + (original.place[0].start - span.start)
        return found

    def _shares(self, box: Box) -> Iterator[_Share]:
        axis = self.axis
        for [index], [span], place in overlaps((self.cuts[axis],), (box[axis],)) if all(box) else ():
            yield _Share(self.parts[index], (*box[:axis], span, *box[axis + 1 :]), place)
