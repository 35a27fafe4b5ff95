"""Slices of the same rows of a raw file that a join puts side by side, as a roll or an insertion does.

Each slice alone would take a call for every row, or read the others' bytes as gaps. So the rows are read
whole, a band at a time, and dealt out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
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
    spans: Mapping[int, range]  # by the place of each slice among the join's parts
    order: Sequence[int]  # the source's axes, slowest first
    band: Shape

    @classmethod
    def of(cls, parts: Sequence[tuple[int, Box]], axis: int, handles: Handles) -> JoinedSlices | None:
        """Those of these boxes of some sources that are such slices, of the source that has the most."""
        slices = defaultdict[int, dict[int, Box]](dict)
        for n, (part, box) in enumerate(parts):
            if isinstance(view := handles.source(part), Viewed) and _only_slices(view):
                slices[view.parts[0]][n] = footprint(view.index_map, box)
        number, boxes = max(slices.items(), key=lambda item: len(item[1]), default=(0, {}))
        rest = {(box[:axis], box[axis + 1 :]) for box in boxes.values()}
        if len(boxes) < 2 or len(rest) > 1:
            return None
        if (source := handles.source(number)) is None or not is_strided_file(source):
            return None
        [(before, after)], spans = rest, {n: box[axis] for n, box in boxes.items()}
        whole = range(min(span[0] for span in spans.values()), max(span[-1] for span in spans.values()) + 1)
        hull, order = (*before, whole, *after), slowest_first(source.strides)
        band = tile_shape(tuple(map(len, hull)), None, order, BAND_BYTES // source.dtype.itemsize)
        rows = volume(band, order[: order.index(axis)])
        if rows < FEWEST_ROWS or sum(map(len, spans.values())) < LEAST_USED * len(whole):
            return None
        return cls(number, hull, axis, spans, order, band)

    def bands(self) -> Iterator[tuple[Box, Box]]:
        """Each band's box, and its place in the hull."""
        cuts = regular_cuts(tuple(map(len, self.hull)), self.band)
        return ((tuple(map(take, self.hull, place)), place) for _, place in cells(cuts))

    def fill(self, outs: Sequence[Values], handles: Handles) -> None:
        """Fill the slices' arrays, among `outs`, which has one for each of the join's parts."""
        axis, start = self.axis, self.hull[self.axis].start
        buffer = np.empty([self.band[k] for k in self.order], outs[0].dtype).transpose(np.argsort(self.order))
        own = [(outs[n], slice(r.start - start, r[-1] + 1 - start, r.step)) for n, r in self.spans.items()]
        for box, place in self.bands():
            handles.fill(self.number, box, band := buffer[tuple(slice(len(span)) for span in box)])
            rows = tuple(slice(None) if k == axis else as_slice(span) for k, span in enumerate(place))
            for out, columns in own:
                out[rows] = band[(*[slice(None)] * axis, columns)]


def _only_slices(view: Viewed) -> bool:
    """Whether it keeps every axis, in its place and its direction."""
    seen = view.index_map
    return len(seen) == len(view.shape) and all(
        p == along(k, p.source) and len(p.source) == n and p.source.step > 0
        for k, (p, n) in enumerate(zip(seen, view.shape, strict=True))
    )
