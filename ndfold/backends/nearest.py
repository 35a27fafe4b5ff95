"""The nearest rows in a block. A screen rules out most of them, and the rest get their exact scores."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.backends import screening
from ndfold.backends.library import BlockPosition
from ndfold.backends.library_call import LibraryCall
from ndfold.backends.score_bounds import PANEL, Bounds
from ndfold.backends.sorting import sorted_with_order
from ndfold.backends.workspace import WORKSPACE
from ndfold.devices import assign
from ndfold.ir.indexing import MAX_SIZE, Box, Shape, volume
from ndfold.ir.program import Instruction, Program

Tile = NDArray[Any]
Scorer = Callable[[Box, Sequence[Callable[[Box, Tile], Tile]]], Tile]  # runs `Search.keys` with two readers

SCORED_AT_ONCE = 2**17  # elements
LEAST_SCORED = 32  # rows. With any multiple of this, a kernel adds each pair's terms in the same order
SORTED_AT_ONCE = 2**16  # candidates. Ties can make every row one
BYTES_PER_CANDIDATE = 96


def scored_block(features: int) -> Shape:
    """The largest block on which `Search.keys` runs."""
    return min(max(2 ** (SCORED_AT_ONCE // features).bit_length() // 2, 2), 2**12), features


class Memory(NamedTuple):
    """What a `Searcher` needs, beside what it takes to run `Search.keys` on `scored_block`."""

    spare_bytes: int  # from the workspace
    own_bytes: int
    scored_block: Shape


def _screen(compiles: bool) -> type[screening.Screen]:
    return screening.CompiledScreen if compiles else screening.Screen


def memory(call: LibraryCall, compiles: bool) -> Memory:
    code, n, axes, block = call
    _, (data, asked, positions), _, attr = code[n]
    along = attr.folded - axes[positions]
    rows, features, k = (volume(block, each) for each in (axes[positions], along, attr.across))
    queries = volume(block, axes[n] - attr.across)
    # A tile is copied unless its rows lie one after another.
    spans = (axes[data], attr.folded), (axes[asked], axes[asked] | along)
    copied = sum(volume(block, full) for own, full in spans if own != full or max(full) not in along)
    batch = min(queries, screening.batch_size(rows, features))
    spare, own = _screen(compiles).memory(rows, batch, Bounds(attr.search.metric, features), k)
    marks = 3 * 8 * rows * -(-batch // PANEL)  # and two temporaries
    results, heaps = 24 * queries * k, 8 * (queries + PANEL) * k
    lists = 32 * (rows + batch) + BYTES_PER_CANDIDATE * min(batch * rows, SORTED_AT_ONCE + rows)
    own += copied * code[data].dtype.itemsize + marks + results + heaps + lists
    return Memory(spare, own, scored_block(features))


class Searcher:
    """A library operation that gives what `_top` would of the exact scores.

    It serves one task. While that moves on through the data with the same queries, a block leaves out the
    rows that earlier blocks have beaten, since all their results are merged.
    """

    def __init__(
        self, parts: Sequence[Instruction], scorer: Callable[[Program, Shape], Scorer], compiles: bool
    ) -> None:
        self._screen_type = _screen(compiles)
        self._attr, self._parts = parts[0].attr, [part.attr.part for part in parts]
        self._scorer = cache(lambda features: scorer(parts[0].attr.search.keys, scored_block(features)))
        self._key_dtype = self._attr.search.keys.instructions[-1].dtype
        self._queries: Box | None = None
        self._rows, self._heaps = range(0), np.empty(0)
        self._screen: screening.Screen | None = None  # of those rows

    def run(self, args: Sequence[Any], outs: Sequence[Tile], box: Box) -> None:
        """`args` are the data, the queries, and the rows' positions, which tell the two folded axes apart."""
        attr = self._attr
        block = BlockPosition(box, attr.folded, next(iter(attr.across), None), outs[0].shape, {}, False)
        data, queries, positions = (x if x.ndim else x.reshape((1,) * len(box)) for x in args)
        rows, features = sorted(block.folded, key=lambda axis: len(box[axis]) != positions.shape[axis])
        data, asked = (_matrix(x, features, len(box[features])) for x in (block.spanning(data), queries))
        others, k = box[:rows] + box[rows + 1 :], block.width
        if others != self._queries or box[rows].start < self._rows.stop:
            self._heaps = screening.empty_heaps(len(asked), k)
        if self._screen is None or box[rows] != self._rows:
            self._screen = None  # so that two are never in memory
            self._screen = self._screen_type(data, Bounds(attr.search.metric, data.shape[1]), k)
        self._queries, self._rows = others, box[rows]
        results = np.zeros((len(asked), k), self._key_dtype), np.full((len(asked), k), MAX_SIZE)
        step = screening.batch_size(*data.shape)
        for first in range(0, len(asked), step):
            batch, heaps = slice(first, first + step), self._heaps[first // PANEL :][: step // PANEL]
            with WORKSPACE.scope():
                chosen = self._screen.candidates(asked[batch], heaps)
                self._choose(data, asked[batch], chosen, *(each[batch] for each in results))
        kept = [1 if axis == features else n for axis, n in enumerate(queries.shape)]
        for part, out in zip(self._parts, outs, strict=True):
            out[...] = block.unranked(results[part].reshape(*kept, block.width))

    def _choose(
        self, data: Tile, queries: Tile, chosen: screening.Candidates, keys: Tile, found: Tile
    ) -> None:
        """Put the best of each query's candidates in `keys` and `found`."""
        least, start = 1, self._rows.start
        if 2 * np.count_nonzero(chosen.counts == 1) > len(queries):  # as with labels. Those need no list
            np.add(chosen.lasts, start, out=found[:, 0], dtype=found.dtype)
            if 0 in self._parts:  # they need a score only if that is wanted
                keys[:, 0] = self._keys(data, chosen.lasts, queries, None)
            least, beaten = 2, np.flatnonzero(chosen.counts == 0)
            keys[beaten, 0], found[beaten, 0] = 0, MAX_SIZE
        for asked, rows in chosen.listed(chosen.counts >= least, SORTED_AT_ONCE):
            scored = self._keys(data, rows, queries, asked)
            order = _best_first(asked, scored)
            asked = asked[order]
            ranks = np.arange(len(asked)) - asked.searchsorted(asked)
            is_kept = ranks < keys.shape[1]
            places, order = (asked[is_kept], ranks[is_kept]), order[is_kept]
            keys[places], found[places] = scored[order], rows[order] + start

    def _keys(self, data: Tile, rows: Tile, queries: Tile, asked: Tile | None) -> Tile:
        """Of pairs of a row and a query. With no list `asked`, the queries are taken in order."""
        features = data.shape[1]
        keys, (step, _) = np.empty(len(rows), self._key_dtype), scored_block(features)
        for start in range(0, len(rows), step):
            count = min(step, len(rows) - start)
            some, padded = slice(start, start + count), max(2 ** (count - 1).bit_length(), LEAST_SCORED)
            second = partial(
                _gathered, queries, np.arange(start, some.stop) if asked is None else asked[some]
            )
            if asked is None and count == step:
                second = partial(_as_it_is, queries[some])
            box = range(min(padded, step)), range(features)
            keys[some] = self._scorer(features)(box, [partial(_gathered, data, rows[some]), second])[
                :count, 0
            ]
        return keys


def _best_first(queries: Tile, keys: Tile) -> Tile:
    """An order by query, and then by falling key. Ties stay as they are."""
    if keys.itemsize == 8:
        return np.lexsort((~keys, queries.astype(np.uint16)))
    return sorted_with_order(queries << 32 | ~keys)[1]


def _matrix(x: Tile, features: int, length: int) -> Tile:
    """A gapless matrix with the axis `features` last."""
    moved = x.transpose(*range(features), *range(features + 1, x.ndim), features)
    if not (moved.flags.c_contiguous and moved.shape[-1] == length):
        given, moved = moved, np.empty((*moved.shape[:-1], length), x.dtype)
        assign(moved, np.broadcast_to(given, moved.shape))
    return moved.reshape(math.prod(moved.shape[:-1]), length)


def _gathered(matrix: Tile, rows: Tile, _: Box, spare: Tile) -> Tile:
    matrix.take(rows, 0, spare[: len(rows)], mode="clip")  # the default mode would copy
    spare[len(rows) :] = 0
    return spare


def _as_it_is(tile: Tile, _: Box, spare: Tile) -> Tile:
    return tile
