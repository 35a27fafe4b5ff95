"""An array with rows put in among its own, as a virtual source."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ndfold.ir.indexing import Box
from ndfold.stages.sources import Boxes, Handles, VirtualSource
from ndfold.storage.protocol import Stored, Values

WINDOW = 2**20  # the elements that are made at once


@dataclass(eq=False)
class Inserted(VirtualSource):
    """Its parts are the old rows, `count` new ones, and the ascending places that those have in it."""

    count: int

    def handle_bytes(self, box_bytes: int) -> int:
        # A window, and the rows that it is made from; its mask, as that and as positions; and the places.
        return 2 * max(WINDOW * self.dtype.itemsize, box_bytes) + 9 * WINDOW + 8 * self.count

    def largest_reads(self, elements: int) -> list[tuple[int, int]]:
        return [(part, max(elements, WINDOW)) for part in self.parts[:2]]

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        yield self.parts[2], (range(self.count),)
        spans = _spans(box[0], self._places(Handles(sources, {})))
        yield from ((part, (span, *box[1:])) for part, span in zip(self.parts, spans, strict=False) if span)

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        places = self._places(handles)
        for rows, own in _windows(box, out):
            old, new = _spans(rows, places)
            window = (
                own if rows.step == 1 else np.empty_like(own, shape=(len(old) + len(new), *own.shape[1:]))
            )
            is_old, added = np.ones(len(window), bool), places[new.start : new.stop] - rows[0]
            is_old[added] = False
            for part, span, where in (self.parts[0], old, is_old), (self.parts[1], new, added):
                if span:
                    values = np.empty_like(own, shape=(len(span), *own.shape[1:]))
                    handles.fill(part, (span, *box[1:]), values)
                    window[where] = values
            if window is not own:
                own[...] = window[:: rows.step]

    def _places(self, handles: Handles) -> Values:
        whole = (range(self.count),)
        if (places := handles.get(self.parts[2]).view(whole)) is None:
            handles.fill(self.parts[2], whole, places := np.empty(self.count, np.int64))
        return places


def _spans(rows: range, places: Values) -> tuple[range, range]:
    """The old rows and the new ones that lie from the first of `rows` to the last."""
    before, through = places.searchsorted([rows[0], rows[-1] + 1]).tolist()
    return range(rows[0] - before, rows[-1] + 1 - through), range(before, through)


def _windows(box: Box, out: Values) -> Iterator[tuple[range, Values]]:
    """Some rows at a time, with their part of `out`."""
    count = max(WINDOW // (math.prod(map(len, box[1:])) * box[0].step), 1)
    return (
        (box[0][first : first + count], out[first : first + count]) for first in range(0, len(out), count)
    )
