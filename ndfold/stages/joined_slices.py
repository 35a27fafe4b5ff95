"""Slices of the same rows of a raw file that a join puts side by side, as a roll does.

Each slice alone would take a call for every row, or read the others' bytes as gaps. So the rows are read
whole, a band at a time, and dealt out.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ndfold.ir.indexing import Box, Shape, along, as_slice, footprint, slowest_first, take, volume
from ndfold.stages.inline import Viewed
from ndfold.stages.sources import Handles, is_strided_file
from ndfold.storage.pieces import cells, regular_cuts, tile_shape
from ndfold.storage.protocol import Values

BAND_BYTES = 2**20  # it stays in the cache, and repays the Python that it takes
FEWEST_ROWS = 16  # in a band. Longer rows are as quick with a call for each slice
LEAST_USED = 0.75  # of the bytes that are read


class JoinedSlices(NamedTuple):
    """The stored source `number` has all the slices in its box `hull`, at `spans` along `axis`."""

    number: int
    hull: Box
    axis: int
    spans: Sequence[range]
    order: Sequence[int]  # the source's axes, slowest first
    band: Shape

    @classmethod
    def of(cls, parts: Sequence[tuple[int, Box]], axis: int, handles: Handles) -> JoinedSlices | None:
        """If these boxes of some sources are such slices."""
        numbers, boxes = set[int](), list[Box]()
        for part, box in parts if len(parts) > 1 else ():
            if not isinstance(view := handles.source(part), Viewed) or not _only_slices(view):
                return None
            numbers.add(view.parts[0])
            boxes.append(footprint(view.index_map, box))
        if len(numbers) != 1 or len({box[:axis] + box[axis + 1 :] for box in boxes}) > 1:
            return None
        [number], spans = numbers, [box[axis] for box in boxes]
        if (source := handles.source(number)) is None or not is_strided_file(source):
            return None
        whole = range(min(span[0] for span in spans), max(span[-1] for span in spans) + 1)
        hull, order = (*boxes[0][:axis], whole, *boxes[0][axis + 1 :]), slowest_first(source.strides)
        band = tile_shape(tuple(map(len, hull)), None, order, BAND_BYTES // source.dtype.itemsize)
        rows = volume(band, order[: order.index(axis)])
        if rows < FEWEST_ROWS or sum(map(len, spans)) < LEAST_USED * len(whole):
            return None
        return cls(number, hull, axis, spans, order, band)

    def bands(self) -> Iterator[tuple[Box, Box]]:
        """Each band's box, and its place in the hull."""
        cuts = regular_cuts(tuple(map(len, self.hull)), self.band)
        return ((tuple(map(take, self.hull, place)), place) for _, place in cells(cuts))

    def fill(self, outs: Sequence[Values], handles: Handles) -> None:
        """Fill an array for each slice."""
        axis, start = self.axis, self.hull[self.axis].start
        buffer = np.empty([self.band[k] for k in self.order], outs[0].dtype).transpose(np.argsort(self.order))
        own = [(*[slice(None)] * axis, slice(r.start - start, r[-1] + 1 - start, r.step)) for r in self.spans]
        for box, place in self.bands():
            handles.fill(self.number, box, band := buffer[tuple(slice(len(span)) for span in box)])
            rows = tuple(slice(None) if k == axis else as_slice(span) for k, span in enumerate(place))
            for out, columns in zip(outs, own, strict=True):
                out[rows] = band[columns]


def _only_slices(view: Viewed) -> bool:
    """Whether it keeps every axis, in its place and its direction."""
    seen = view.index_map
    return len(seen) == len(view.shape) and all(
        p == along(k, p.source) and len(p.source) == n and p.source.step > 0
        for k, (p, n) in enumerate(zip(seen, view.shape, strict=True))
    )
