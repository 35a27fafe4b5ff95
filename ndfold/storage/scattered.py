"""An array that has one value everywhere but at some listed positions, and holds only those."""

from __future__ import annotations

import uuid

import numpy as np

from ndfold.ir.indexing import Box, Shape, dense_strides
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides

BATCH = 2**14  # positions that are placed at once


class Scattered(Stored, Handle):
    """It has `values` at the ascending and distinct flat `positions`, and `fill` elsewhere.

    Unlike a sparse array, it is read as dense boxes, so what is computed from it stays dense.
    """

    label = "listed positions"
    in_memory = True

    def __init__(self, shape: Shape, positions: Values, values: Values, fill: int) -> None:
        self._positions, self._values, self._fill = positions, values, fill
        self.shape, self.dtype, self.strides = shape, values.dtype, byte_strides(shape, values.dtype)
        self.token, self.stored_bytes = uuid.uuid4().hex, positions.nbytes + values.nbytes

    def handle_bytes(self, box_bytes: int) -> int:
        return 8 * (2 * len(self.shape) + 4) * min(BATCH, len(self._positions))

    def open(self) -> Handle:
        return self

    def read(self, box: Box, out: Values) -> None:
        out[...] = self._fill
        if not out.size:
            return
        strides = dense_strides(self.shape)
        first, last = (sum(r[end] * s for r, s in zip(box, strides, strict=True)) for end in (0, -1))
        start, stop = np.searchsorted(self._positions, [first, last + 1])
        for some in (slice(i, min(i + BATCH, stop)) for i in range(start, stop, BATCH)):
            positions = self._positions[some]
            places, is_inside = [], np.ones(len(positions), bool)
            for span, stride, length in zip(box, strides, self.shape, strict=True):
                place, rest = np.divmod(positions // stride % length - span.start, span.step)
                is_inside &= (rest == 0) & (place >= 0) & (place < len(span))
                places.append(place)
            out[tuple(place[is_inside] for place in places)] = self._values[some][is_inside]
