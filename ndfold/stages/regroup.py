"""A reshape, or a take by a list of positions, as a virtual source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndfold.backends.discovery import backends
from ndfold.devices import may_overlap, on_device
from ndfold.ir.indexing import Box, Shape, as_slice, dense_strides, locate, slowest_first, volume
from ndfold.ordering import stable_order
from ndfold.stages.rows import SPAN_BYTES, ListedRows
from ndfold.stages.sources import Boxes, Handles, VirtualSource
from ndfold.storage.protocol import Stored, Values

WINDOW = 2**20  # the most elements that are read at once in order to take some of them
DENSE_GAP = 64  # between listed positions, on average. To read all that lies between is quicker than to sort
SHORT_ROW = 64  # in bytes. The gaps between such rows are read even where the rows are read one by one
MOST_LISTED = 2**17  # positions that a reshape lists at once
# Reading this many elements takes about as long as starting a read does: of a file, memory or a formula.
READ_COST, COPY_COST, COMPUTE_COST = 2**13, 2**16, 2**17


@dataclass(eq=False)
class Regrouped(VirtualSource):
    """An array, which is `parts[0]`, with some neighbouring axes of the lengths `old` replaced by `axes`.

    In a reshape, the flat position p along the new axes shows the flat position p along the old ones. In a
    take, it shows the position that `parts[1]` lists at p.
    """

    axes: slice
    old: Shape
    chunk: int  # how many flat positions a stored chunk spans
    faster: tuple[int, ...]  # the other axes of its first part, along which that lies closer together
    backend: str
    read_cost: int = READ_COST

    @property
    def _is_listed(self) -> bool:
        return len(self.parts) > 1

    @property
    def takes_rows(self) -> bool:
        """Whether it is a list of positions along the first axis."""
        return self._is_listed and not self.axes.start and len(self.old) == 1

    def takes_along(self, axis: int) -> bool:
        """Whether it is a flat list of positions along this axis."""
        return self._is_listed and self.axes == slice(axis, axis + 1) and len(self.old) == 1

    def handle_bytes(self, box_bytes: int) -> int:
        # A window and what is taken from it, and a few integers for each position.
        listed = min(box_bytes // self.dtype.itemsize, math.prod(self.shape[self.axes]))
        listed = listed if self._is_listed else min(listed, MOST_LISTED)
        whole = math.prod(self.shape) // math.prod(self.shape[self.axes]) * math.prod(self.old)
        window = max(box_bytes, min(WINDOW, whole) * self.dtype.itemsize)
        return max(window, 2 * SPAN_BYTES * self._is_listed) + 2 * box_bytes + 32 * listed

    def largest_reads(self, elements: int) -> list[tuple[int, int]]:
        return super().largest_reads(max(elements, WINDOW))

    def needs(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        group = box[self.axes]
        if self._is_listed:
            yield self.parts[1], group
            listed = sources[self.parts[1]].open().view(group)
            assert listed is not None
            first, last = int(listed.min()), int(listed.max())
        else:
            strides = dense_strides(self.shape[self.axes])
            first, last = (sum(r[end] * s for r, s in zip(group, strides, strict=True)) for end in (0, -1))
        for inner in flat_boxes(self.old, first, last + 1):
            yield self.parts[0], self._inner(box, inner)

    def reads(self, box: Box, sources: Sequence[Stored]) -> Boxes:
        for part, _, positions in self._positions(box, Handles(sources, {})):
            if isinstance(positions, range):
                spans = [positions]
            elif (rows := self._rows(part, positions, sources.__getitem__)) and (
                found := rows.spans(positions)
            ):
                spans = found
            else:
                spans = [span for span, _ in self._windows(part, positions)]
            yield from ((self.parts[0], inner) for span in spans for inner, _ in self._runs(part, span))

    def row_traffic(self, box: Box, sources: Sequence[Stored]) -> tuple[int, int, int] | None:
        """If it reads listed rows of local files: the number of their source, the bytes and the calls."""
        if not self.takes_rows:
            return None
        positions = self.listed(box, Handles(sources, {}))
        if rows := self._rows(box, positions, sources.__getitem__):
            traffic = rows.traffic(positions)
            return traffic and (rows.number, *traffic)
        return None

    def fill(self, box: Box, out: Values, handles: Handles) -> None:
        for part, place, positions in self._positions(box, handles):
            values = out[place]
            flat = values.reshape(
                *values.shape[: self.axes.start], len(positions), *values.shape[self.axes.stop :]
            )
            if isinstance(positions, range):
                self._fill_run(part, positions, flat, handles)
            elif not self._read_rows(part, positions, flat, handles):
                self._gather(part, positions, flat, handles)
            if not may_overlap(flat, values):
                values[...] = flat.reshape(values.shape)

    def _rows(
        self, box: Box, positions: Values, source_of: Callable[[int], Stored | None]
    ) -> ListedRows | None:
        """The rows of local files, if it is quickest to sort the positions and read each row to its place."""
        rows = ListedRows.of(source_of, self.parts[0], box[self.axes.stop :]) if self.takes_rows else None
        return None if rows and rows.stride <= SHORT_ROW and self._one_window(box, positions) else rows

    def _read_rows(self, box: Box, positions: Values, out: Values, handles: Handles) -> bool:
        """Whether that could be done. After a short read, `_gather` reads again and says what is wrong."""
        rows = self._rows(box, positions, handles.source)
        return rows is not None and rows.read(positions, out, backends()[self.backend].recorder())

    def listed(self, box: Box, handles: Handles) -> Values:
        """The positions that a box of a take shows."""
        group = box[self.axes]
        handles.fill(self.parts[1], group, listed := np.empty([*map(len, group)], np.int64))
        return listed.ravel()

    def _positions(self, box: Box, handles: Handles) -> Iterator[tuple[Box, Any, range | Values]]:
        """Parts of `box`, each with its place in `box` and the old flat positions that it shows."""
        group, start = box[self.axes], self.axes.start
        if self._is_listed:
            listed = self.listed(box, handles)
            yield from ((part, place, listed) for part, place in self._bands(box, listed))
            return
        strides = dense_strides(self.shape[self.axes])
        first = sum(r.start * s for r, s in zip(group, strides, strict=True))
        long = [(k, len(r), r.step * s) for k, (r, s) in enumerate(zip(group, strides, strict=True)) if r[1:]]
        count, step = math.prod(map(len, group)), long[-1][2] if long else 1
        is_even = all(a == n * b for (_, _, a), (_, n, b) in itertools.pairwise(long))
        if is_even and (step == 1 or len(self.old) == 1):
            yield box, ..., range(first, first + count * step, step)
            return
        k, n, _ = long[0]
        row = count // n * math.prod(map(len, box[self.axes.stop :]))
        apart = not is_even and self.chunk == 1 and row >= self.read_cost
        if (rows := 1 if apart else max(MOST_LISTED * n // count, 1)) >= n:
            steps = np.ix_(*(np.arange(n) * size for _, n, size in long))
            yield box, ..., sum(steps, np.asarray(first)).ravel()
            return
        for some in (slice(i, i + rows) for i in range(0, n, rows)):
            fewer = (*box[: start + k], group[k][some], *box[start + k + 1 :])
            for part, _, positions in self._positions(fewer, handles):
                yield part, tuple(map(as_slice, map(locate, box, part))), positions

    def _bands(self, box: Box, listed: Values) -> Iterator[tuple[Box, Any]]:
        """Parts of `box` and their places, so thin along a slower axis that one window holds all of each."""
        axis, rows = slowest_first(self.strides)[0] if box else 0, 0
        if box and self.chunk == 1 and axis not in (*self.faster, *range(self.axes.start, self.axes.stop)):
            others = math.prod(map(len, box)) // len(listed)
            rows = WINDOW * len(box[axis]) // ((int(np.ptp(listed)) + 1) * others)
        if not rows or rows >= len(box[axis]):
            yield box, ...
            return
        for some in (slice(i, i + rows) for i in range(0, len(box[axis]), rows)):
            yield (*box[:axis], box[axis][some], *box[axis + 1 :]), (*[slice(None)] * axis, some)

    def _runs(self, box: Box, positions: range) -> Iterator[tuple[Box, slice]]:
        """The boxes of the first part that hold some flat positions, each with its place among those."""
        done, is_single = 0, len(self.old) == 1
        for group in [(positions,)] if is_single else flat_boxes(self.old, positions.start, positions.stop):
            count = math.prod(map(len, group))
            yield self._inner(box, group), slice(done, done + count)
            done += count

    def _window_limits(self, box: Box, count: int) -> tuple[int, int]:
        """For so many positions: the longest window, and the longest gap that is read rather than skipped."""
        longest = max(WINDOW // (math.prod(map(len, box)) // count), count)
        lengths = [len(span) for span in self._inner(box, tuple(map(range, self.old)))]
        gap = max(self.read_cost // volume(lengths, self.faster), self.chunk)
        return longest // self.chunk * self.chunk or longest, gap

    def _one_window(self, box: Box, positions: Values) -> range | None:
        """The span of all the positions, if they lie so close together that they need no sorting."""
        (longest, gap), whole = self._window_limits(box, len(positions)), _hull(positions)
        return whole if len(whole) <= min(longest, max(gap, min(gap, DENSE_GAP) * len(positions))) else None

    def _windows(self, box: Box, positions: Values) -> Iterator[tuple[range, slice | Values]]:
        """Spans that hold the positions and skip the gaps worth skipping, each with those that it holds."""
        if whole := self._one_window(box, positions):
            yield whole, slice(None)
            return
        longest, gap = self._window_limits(box, len(positions))
        order = stable_order(positions) if (positions[1:] < positions[:-1]).any() else None
        ascending = positions if order is None else positions[order]
        breaks = np.flatnonzero((np.diff(ascending) > gap) | np.diff(ascending // longest).astype(bool)) + 1
        for start, stop in itertools.pairwise(np.r_[0, breaks, len(ascending)]):
            some = slice(start, stop) if order is None else order[start:stop]
            yield range(ascending[start], ascending[stop - 1] + 1), some

    def _fill_run(self, box: Box, positions: range, out: Values, handles: Handles) -> None:
        for inner, place in self._runs(box, positions):
            part = out[(*[slice(None)] * self.axes.start, place)]
            handles.fill(self.parts[0], inner, part.reshape([*map(len, inner)]))  # which only splits an axis

    def _gather(self, box: Box, positions: Values, out: Values, handles: Handles) -> None:
        lying = self._flat_order
        axis, whole = lying.index(self.axes.start), _hull(positions)
        is_at_hand = self._view(box, whole, out, handles) is not None
        for span, some in [(whole, slice(None))] if is_at_hand else self._windows(box, positions):
            taken = (
                self._window(box, span, out, handles)
                .transpose(lying)
                .take(positions[some] - span.start, axis)
            )
            out.transpose(lying)[(*[slice(None)] * axis, some)] = taken

    def _view(self, box: Box, span: range, out: Values, handles: Handles) -> Values | None:
        """As `_window`, if the source is such an array already."""
        view = handles.get(self.parts[0]).view(self._inner(box, (span,))) if len(self.old) == 1 else None
        if view is None or on_device(view) != on_device(out):
            return None
        return view if view.transpose(self._flat_order).flags.c_contiguous else None

    def _window(self, box: Box, span: range, out: Values, handles: Handles) -> Values:
        """A span of flat positions, with no gaps and with its axes lying as the source's do."""
        if (view := self._view(box, span, out, handles)) is not None:
            return view
        axis, lying = self.axes.start, self._flat_order
        shape = (*out.shape[:axis], len(span), *out.shape[axis + 1 :])
        window = np.empty_like(out, shape=tuple(shape[k] for k in lying), order="C")
        window = window.transpose(np.argsort(lying).tolist())
        self._fill_run(box, span, window, handles)
        return window

    @property
    def _flat_order(self) -> list[int]:
        """Its axes, slowest first, with the new ones as one."""
        before, own, after = (
            self.strides[: self.axes.start],
            self.strides[self.axes],
            self.strides[self.axes.stop :],
        )
        return slowest_first((*before, min(own, default=0), *after))

    def _inner(self, box: Box, group: Box) -> Box:
        return (*box[: self.axes.start], *group, *box[self.axes.stop :])


def _hull(positions: Values) -> range:
    return range(int(positions.min()), int(positions.max()) + 1)


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """The fewest boxes that hold these flat positions, in order."""
    strides = dense_strides(shape)
    while start < stop:
        axis = next(k for k, stride in enumerate(strides) if not start % stride and stride <= stop - start)
        place = [start // stride % n for stride, n in zip(strides, shape, strict=True)]
        count = min((stop - start) // strides[axis], shape[axis] - place[axis])
        before = (range(i, i + 1) for i in place[:axis])
        yield (*before, range(place[axis], place[axis] + count), *map(range, shape[axis + 1 :]))
        start += count * strides[axis]
