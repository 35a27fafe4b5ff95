"""Reading listed rows of local files: in each file's order, with one call for rows that are neighbours."""

from __future__ import annotations

import array
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ndfold import system
from ndfold.backends.protocol import Recorder
from ndfold.devices import assign
from ndfold.ir.indexing import Box, Shape, as_slice, footprint, locate
from ndfold.ordering import stable_order
from ndfold.stages.inline import Viewed
from ndfold.stages.windows import Windowed
from ndfold.storage.blobs import LocalFile
from ndfold.storage.joined import Joined
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.strided import Strided, inner_run

SPAN_BYTES = 2**18  # neighbours pass through a buffer of this size, which stays in the cache
LONGEST_HULL = 2**15  # in bytes. To read a longer row's gaps takes about as long as Python does to skip them


class RowLayout(NamedTuple):
    """Rows of `nbytes` that start `stride` apart. A gap of up to `max_gap` bytes is read, and not skipped."""

    nbytes: int
    stride: int
    max_gap: int

    @classmethod
    def of(cls, source: Stored | None, rest: Box, run: int = 1) -> RowLayout | None:
        """If `source` is a raw local file, in which the box `rest` of each `run` of rows has no gaps."""
        if not (isinstance(source, Strided) and isinstance(source.blob, LocalFile)):
            return None
        steps = tuple(span.step * stride for span, stride in zip(rest, source.strides[1:], strict=True))
        split, nbytes, gapless = inner_run(tuple(map(len, rest)), steps, source.dtype.itemsize, 0)
        if split or not gapless or not source.stored_dtype.isnative or source.strides[0] < nbytes:
            return None
        is_joined = run == 1 or source.strides[0] == nbytes
        return cls(run * nbytes, source.strides[0], source.max_gap) if is_joined else None

    def edges(self, ascending: Values) -> Values:
        """Where the rows of each call start among `ascending`, and then their number."""
        apart = np.diff(ascending) > (self.max_gap + self.nbytes) // self.stride
        windows = ascending // max((SPAN_BYTES - self.nbytes) // self.stride + 1, 1)
        apart |= windows[1:] != windows[:-1]
        del windows  # so that it and the result are not held at once
        return np.flatnonzero(np.concatenate([[True], apart, [True]]))

    def traffic(self, ascending: Values) -> tuple[int, int]:
        """The bytes that `read` moves, and in how many calls."""
        edges = self.edges(ascending)
        steps, calls = int((ascending[edges[1:] - 1] - ascending[edges[:-1]]).sum()), len(edges) - 1
        return steps * self.stride + calls * self.nbytes, calls

    def read(
        self, file: int, start: int, ascending: Values, places: Values, out: Values, recorder: Recorder | None
    ) -> bool:
        """Fill `places` of the gapless `out`, from a file whose row 0 is at `start`. False if it is short.

        It overwrites `ascending`, to save memory.
        """
        edges, offsets = self.edges(ascending), ascending
        offsets *= self.stride
        offsets += start
        rows = out.reshape(-1).view(np.uint8).reshape(-1, self.nbytes)
        buffer = np.empty(SPAN_BYTES, np.uint8)
        if recorder is None:
            return self._read_in_python(file, offsets, places, edges, rows, buffer)
        calls_left = np.array(len(edges) - 1, np.int64)
        addresses = [each.ctypes.data for each in (offsets, places, edges, rows, buffer, calls_left)]
        recorder.row_reader(self.nbytes)(array.array("q", [file, *addresses]))
        return not calls_left

    def _read_in_python(
        self, file: int, offsets: Values, places: Values, edges: Values, rows: Values, buffer: Values
    ) -> bool:
        # Row i of this is what starts at byte i of the buffer.
        shape = (max(SPAN_BYTES - self.nbytes + 1, 0), self.nbytes)
        starting_at = np.ndarray(shape, np.uint8, buffer, strides=(1, 1))
        for first, stop in zip(edges[:-1].data, edges[1:].data, strict=True):
            offset = offsets.item(first)
            extra = offsets.item(stop - 1) - offset
            into = buffer[: extra + self.nbytes] if extra else rows[places.item(first)]
            if system.read_at(file, into.data, offset) != len(into):
                return False
            if extra:
                rows[places[first:stop]] = starting_at[offsets[first:stop] - offset]
            elif stop - first > 1:
                rows[places[first + 1 : stop]] = into
        return True


class FileRows(NamedTuple):
    """The listed rows that one file holds: `some` of the ascending list, at the positions `own` in it."""

    stored: Stored
    layout: RowLayout
    some: slice
    own: Values


class ListedRows(NamedTuple):
    """The box `rest` of each row of `source`, which is a raw local file or several. It has this `number`."""

    number: int
    source: Stored
    rest: Box
    hull: Box  # what is read of each row, which is `rest` with any gaps filled
    seen: range  # the rows of `source` that the list counts
    stride: int  # the bytes between two of those, in the first file
    run: int  # how many rows of `source` each position stands for

    @classmethod
    def of(cls, source_of: Callable[[int], Stored | None], number: int, rest: Box) -> ListedRows | None:
        """For any source that is one of those, or slices or windows of one."""
        if (source := source_of(number)) is None:
            return None
        seen, run = range(source.shape[0]), 1
        if isinstance(source, Windowed):
            (axis, start, step), inside, number = source.how, rest[0], source.parts[0]
            seen = range(start + inside.start, start + inside.start + step * len(seen), step)
            if axis or inside.step != 1 or seen[0] < 0 or seen[-1] + len(inside) > source.length:
                return None
            source, rest, run = source_of(number), rest[1:], len(inside)
        elif isinstance(source, Viewed):
            index_map, number = source.index_map, source.parts[0]
            kept = [(p.axis, p.window) for p in index_map if p.axis is not None]
            if kept != list(enumerate(map(range, source.shape))) or any(p.source.step < 0 for p in index_map):
                return None
            box, axis = footprint(index_map, (seen, *rest)), [p.axis for p in index_map].index(0)
            source, seen, rest = source_of(number), box[axis], box[axis + 1 :]
            if axis:  # the rows are those of one layer
                source = source.layer(box[:axis]) if isinstance(source, Strided) else None
        first = source
        if isinstance(source, Joined) and not source.layout.axis and not source.layout.stack:
            first = source.parts[0]
        if source is None or first is None:
            return None
        hull = rest if run > 1 or RowLayout.of(first, rest) else _filled(rest, first.shape[1:])
        layout = RowLayout.of(first, hull, run)
        if layout is None or (hull != rest and layout.nbytes > LONGEST_HULL):
            return None
        return cls(number, source, rest, hull, seen, layout.stride * seen.step, run)

    def by_file(self, ascending: Values) -> list[FileRows] | None:
        """None if a file is not raw, has another dtype, or ends within a run. It overwrites the list."""
        source, seen = self.source, self.seen
        ascending *= seen.step
        ascending += seen.start
        parts = [(source, slice(None), 0)]
        if isinstance(source, Joined):
            starts = np.asarray(source.layout.edges)
            cuts = np.searchsorted(ascending, starts)
            spans = ((n, slice(cuts[n], cuts[n + 1])) for n in np.flatnonzero(np.diff(cuts)).tolist())
            parts = [(source.parts[n], some, starts[n]) for n, some in spans]
        found = []
        for part, some, start in parts:
            if part.dtype != source.dtype or (layout := RowLayout.of(part, self.hull, self.run)) is None:
                return None
            ascending[some] -= start
            if ascending[some][-1] + self.run > part.shape[0]:
                return None
            found.append(FileRows(part, layout, some, ascending[some]))
        return found

    def spans(self, positions: Values) -> list[range] | None:
        """The rows that each call of `read` covers, counted as the list counts them."""
        ascending = np.sort(positions)
        if (files := self.by_file(ascending.copy())) is None:
            return None
        return [
            range(ascending[some][start], ascending[some][stop - 1] + 1)
            for _, layout, some, own in files
            for start, stop in itertools.pairwise(layout.edges(own))
        ]

    def traffic(self, positions: Values) -> tuple[int, int] | None:
        """The bytes that `read` moves, and in how many calls."""
        if (files := self.by_file(np.sort(positions))) is None:
            return None
        nbytes, calls = zip(*(each.layout.traffic(each.own) for each in files), strict=True)
        return sum(nbytes), sum(calls)

    def read(self, positions: Values, out: Values, recorder: Recorder | None) -> bool:
        """Fill `out`. False if the rows cannot be read in this way, or a read fell short."""
        places = stable_order(positions)
        if (files := self.by_file(positions[places])) is None:
            return False
        gapless = out if out.flags.c_contiguous else np.empty(out.shape, out.dtype)
        fill = RowLayout.read if self.hull == self.rest else self._read_with_gaps
        for stored, layout, some, own in files:
            with stored.open() as handle:
                extent = handle.extent((range(1), *self.hull))
                if not extent or not fill(layout, *extent[:2], own, places[some], gapless, recorder):
                    return False
        if gapless is not out:
            assign(out, gapless)
        return True

    def _read_with_gaps(
        self,
        layout: RowLayout,
        file: int,
        start: int,
        ascending: Values,
        places: Values,
        out: Values,
        recorder: Recorder | None,
    ) -> bool:
        """As `RowLayout.read`. The hulls of a few rows at a time pass through a buffer."""
        count, wanted = SPAN_BYTES // layout.nbytes, tuple(map(as_slice, map(locate, self.hull, self.rest)))
        buffer, rows = (
            np.empty([count, *map(len, self.hull)], out.dtype),
            out.reshape(-1, *map(len, self.rest)),
        )
        for first in range(0, len(places), count):
            some = ascending[first : first + count]
            if not layout.read(file, start, some, np.arange(len(some)), buffer, recorder):
                return False
            rows[places[first : first + count]] = buffer[(slice(len(some)), *wanted)]
        return True


def _filled(box: Box, shape: Shape) -> Box:
    """The least box around it that has no gaps in C order."""
    axis = next((k for k, span in enumerate(box) if len(span) > 1), len(box))
    outer = (range(span[0], span[-1] + 1) for span in box[: axis + 1])
    return (*outer, *map(range, shape[axis + 1 :]))
