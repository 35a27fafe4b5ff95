"""Reading a feed: a box of a join, of a reshape, of a list of positions, or of an expression."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np

from ndfold.backends.discovery import backends
from ndfold.backends.interpreter import Buffer, Interpreter
from ndfold.backends.memory_space import HOST
from ndfold.devices import assign
from ndfold.ir.indexing import Box, dense_strides, footprint, locate, volume
from ndfold.plan.feeds import (
    MOST_COMPUTED,
    WINDOW,
    Concatenated,
    Evaluated,
    Regrouped,
    Viewed,
    VirtualSource,
    flat_boxes,
)
from ndfold.plan.memory import MAX_OPEN
from ndfold.runtime.tiles import TileAccess
from ndfold.storage.pieces import Pieces, overlaps
from ndfold.storage.protocol import Handle, Stored, Values

# Reading this many elements takes about as long as starting a read does.
_READ_COST = 2**13


class Handles:
    """A task's sources, opened when first read. Those that are None are `held` as pieces."""

    def __init__(self, sources: Sequence[Stored | None], held: Mapping[int, Handle]) -> None:
        self._sources, self._held = sources, held
        self._opened: dict[int, Handle] = {}

    def opener(self, number: int) -> Callable[[], Handle]:
        return partial(self._get, number)

    def _get(self, number: int) -> Handle:
        source = self._sources[number]
        if source is None:
            return self._held.get(number) or Handle()  # no block of this task touches it
        if isinstance(source, VirtualSource):
            return _READERS[type(source)](source, self)
        if number not in self._opened:
            if len(self._opened) == MAX_OPEN:
                self._opened.popitem()[1].close()
            self._opened[number] = source.open()
        return self._opened[number]

    def fill(self, number: int, box: Box, out: Values) -> None:
        handle = self._get(number)
        if (view := handle.view(box)) is None:
            handle.read(box, out)
        else:
            assign(out, view)

    def close(self) -> None:
        with ExitStack() as closing:
            for handle in self._opened.values():
                closing.callback(handle.close)


class _Concatenating(Handle):
    def __init__(self, feed: Concatenated, handles: Handles) -> None:
        self._feed, self._handles = feed, handles

    def read(self, box: Box, out: Values) -> None:
        for index, within, place in overlaps(self._feed.cuts, box):
            self._handles.fill(self._feed.parts[index[self._feed.axis]], within, out[place])


class _Regrouping(Handle):
    def __init__(self, feed: Regrouped, handles: Handles) -> None:
        self._feed, self._handles, self._axis = feed, handles, feed.axes.start

    def read(self, box: Box, out: Values) -> None:
        feed, axis = self._feed, self._axis
        group, after = box[feed.axes], out.shape[feed.axes.stop :]
        strides = dense_strides(feed.shape[feed.axes])
        long = [(k, len(r), r.step * s) for k, (r, s) in enumerate(zip(group, strides, strict=True)) if r[1:]]
        count, step = math.prod(map(len, group)), long[-1][2] if long else 1
        even = all(a == n * b for (_, _, a), (_, n, b) in itertools.pairwise(long))
        is_run = even and (step == 1 or len(feed.old) == 1)
        if len(feed.parts) == 1 and not is_run:
            k, n, _ = long[0]
            apart = not even and feed.chunk == 1 and count // n * math.prod(after) >= _READ_COST
            if (rows := 1 if apart else max(MOST_COMPUTED * n // count, 1)) < n:
                for some in (slice(i, i + rows) for i in range(0, n, rows)):
                    part = (*box[: axis + k], group[k][some], *box[axis + k + 1 :])
                    self.read(part, out[(*[slice(None)] * (axis + k), some)])
                return
        flat = out.reshape(*out.shape[:axis], count, *after)
        first = sum(r.start * s for r, s in zip(group, strides, strict=True)) if len(feed.parts) == 1 else 0
        if len(feed.parts) > 1:
            self._handles.fill(feed.parts[1], group, listed := np.empty([*map(len, group)], np.int64))
            self._gather(box, listed.ravel(), flat)
        elif is_run:
            self._run(box, range(first, first + count * step, step), flat)
        else:
            steps = np.ix_(*(np.arange(n) * size for _, n, size in long))
            self._gather(box, sum(steps, np.asarray(first)).ravel(), flat)
        if not np.may_share_memory(flat, out):
            out[...] = flat.reshape(out.shape)

    def _run(self, box: Box, positions: range, out: Values) -> None:
        feed, done = self._feed, 0
        single = len(feed.old) == 1
        for group in [(positions,)] if single else flat_boxes(feed.old, positions.start, positions.stop):
            inner, count = feed.inner(box, group), math.prod(map(len, group))
            part = out[(*[slice(None)] * self._axis, slice(done, done + count))]
            self._handles.fill(feed.parts[0], inner, part.reshape([*map(len, inner)], copy=False))
            done += count

    def _gather(self, box: Box, positions: Values, out: Values) -> None:
        """Read in ascending order, in windows that skip the gaps which are worth skipping."""
        axis, chunk, before = self._axis, self._feed.chunk, (slice(None),) * self._axis
        order = np.argsort(positions) if (positions[1:] < positions[:-1]).any() else None
        ascending = positions if order is None else positions[order]
        longest = max(max(WINDOW, out.size) // (out.size // len(positions)), 1)
        longest = longest // chunk * chunk or longest
        lengths = [len(span) for span in self._feed.inner(box, tuple(map(range, self._feed.old)))]
        gap = max(_READ_COST // volume(lengths, self._feed.faster), chunk)
        breaks = np.flatnonzero((np.diff(ascending) > gap) | np.diff(ascending // longest).astype(bool)) + 1
        for start, stop in itertools.pairwise(np.r_[0, breaks, len(positions)]):
            span = range(ascending[start], ascending[stop - 1] + 1)
            window = np.empty((*out.shape[:axis], len(span), *out.shape[axis + 1 :]), out.dtype)
            self._run(box, span, window)
            place = slice(start, stop) if order is None else order[start:stop]
            out[(*before, place)] = window.take(ascending[start:stop] - span.start, axis)


class _Viewing(Handle):
    def __init__(self, feed: Viewed, handles: Handles) -> None:
        self._access = TileAccess(handles.opener(feed.parts[0]), feed.index_map, feed.shape, HOST)

    def read(self, box: Box, out: Values) -> None:
        if (tile := self._access.read(box, out)) is not out:
            out[...] = tile


class _Evaluating(Handle):
    def __init__(self, feed: Evaluated, handles: Handles) -> None:
        self._feed, self._handles = feed, handles

    def read(self, box: Box, out: Values) -> None:
        feed, routine = self._feed, self._feed.routine
        reads = [
            TileAccess(self._handles.opener(feed.parts[number]), index_map, routine.shape, HOST).read
            for number, index_map in routine.reads
        ]
        result, domain = TileAccess(Handle, feed.index_map, routine.shape, HOST), feed.domain(box)
        with HOST.workspace.scope():
            memory = HOST.workspace.take((routine.each_block.scratch_bytes,))
            scratch = Buffer(memory, HOST.address(memory))
            interpreter = Interpreter(
                routine.each_block, backends()[routine.backend], routine.states, scratch
            )
            for block in itertools.product(*map(routine.blocks_of, itertools.count(), domain)):
                made = footprint(feed.index_map, block)
                if all(map(locate, box, made)):
                    tile = result.as_stored(*interpreter.run(block, (), [None], reads))
                    Pieces().add(made, tile).read(box, out)


_READERS: dict[type[VirtualSource], Callable[..., Handle]] = {
    Concatenated: _Concatenating,
    Regrouped: _Regrouping,
    Viewed: _Viewing,
    Evaluated: _Evaluating,
}
