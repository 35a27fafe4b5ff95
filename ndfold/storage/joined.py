"""Several stored arrays as one, end to end along an axis or stacked along a new one."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from functools import reduce

import numpy as np

from ndfold.expr.indexing import Box, checked_axes, checked_shape
from ndfold.storage.pieces import overlaps
from ndfold.storage.protocol import Handle, Stored, Values

_OPEN_PARTS = 2  # that one task keeps open


class Joined(Stored):
    def __init__(self, parts: Sequence[Stored], axis: int, stack: bool) -> None:
        first = parts[0]
        [self.axis] = checked_axes(axis, len(first.shape) + stack)
        self.parts, self.stack = tuple(parts), stack
        self.label = f"{first.label} and {len(parts) - 1:,} more"
        self.token = (tuple(part.token for part in parts), self.axis, stack)
        self._check_shapes()
        try:
            self.dtype = reduce(np.promote_types, (part.dtype for part in parts))
        except TypeError:
            raise TypeError(f"{self.label} have dtypes with no common type.") from None

        self.edges = tuple(
            itertools.accumulate((1 if stack else p.shape[self.axis] for p in parts), initial=0)
        )
        self.shape = checked_shape(self._with(first.shape, self.edges[-1]), self.label)
        self.strides = (
            self._with(first.strides, sum(first.strides) * max(first.shape, default=1) + 1)
            if stack
            else first.strides
        )
        self.grain = self._with(first.grain, 1) if stack and first.grain else first.grain

    def _with(self, values: Sequence[int], joined: int) -> tuple[int, ...]:
        return (*values[: self.axis], joined, *values[self.axis + (not self.stack) :])

    def _check_shapes(self) -> None:
        first = self.parts[0]
        for part in self.parts:
            if len(part.shape) != len(first.shape) or self._with(part.shape, 0) != self._with(first.shape, 0):
                how = "stacked" if self.stack else f"joined along axis {self.axis}"
                raise ValueError(
                    f"{part.label} has shape {part.shape} and {first.label} has {first.shape}, "
                    f"so they cannot be {how}."
                )

    @property
    def files(self) -> tuple[str, ...]:
        return tuple(file for part in self.parts for file in part.files)

    def handle_bytes(self, box_bytes: int) -> int:
        converted = any(part.dtype != self.dtype for part in self.parts)
        return _OPEN_PARTS * max(part.handle_bytes(box_bytes) for part in self.parts) + converted * box_bytes

    def open(self) -> Handle:
        return _OpenJoined(self)


class _OpenJoined(Handle):
    def __init__(self, joined: Joined) -> None:
        self._joined = joined
        self._cuts = tuple(
            joined.edges if axis == joined.axis else (0, n) for axis, n in enumerate(joined.shape)
        )
        self._opened: dict[int, Handle] = {}

    def read(self, box: Box, out: Values) -> None:
        axis = self._joined.axis
        for index, within, place in overlaps(self._cuts, box):
            part, values = self._joined.parts[index[axis]], out[place]
            if self._joined.stack:
                within, values = within[:axis] + within[axis + 1 :], values.squeeze(axis)
            if part.dtype == values.dtype:
                self._handle(index[axis]).read(within, values)
            else:
                self._handle(index[axis]).read(within, unconverted := np.empty(values.shape, part.dtype))
                values[...] = unconverted

    def _handle(self, number: int) -> Handle:
        if number not in self._opened:
            if len(self._opened) == _OPEN_PARTS:
                self._opened.pop(next(iter(self._opened))).close()
            self._opened[number] = self._joined.parts[number].open()
        return self._opened[number]

    def close(self) -> None:
        with ExitStack() as closing:
            for handle in self._opened.values():
                closing.callback(handle.close)
