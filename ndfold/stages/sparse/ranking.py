"""Finding the keys at some ranks of each slice, where all the implicit values have one key.

Those are a run in the sorted slice. So a slice's entries are sorted only if a wanted rank lies outside it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.backends.protocol import Backend
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import Shape
from ndfold.stages.sparse.batches import Columns, Factors, batch_slices
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.copying import sorted_in_rows, true_places
from ndfold.storage.sparse.entries import flat, keys_at

# For each entry: its key and, if those are wanted, its position in its slice.
Keyed = list[Values]


class Found(NamedTuple):
    """The results for some whole slices or, for the one slice at an end of a batch, its entries there."""

    slices: Values
    arrays: list[Values]
    is_piece: bool


class Ranker(NamedTuple):
    """Its slices are along the axes of `shape` after the first `kept`.

    The last factor has the ranks: a row for each slice, or one for all.
    """

    shape: Shape
    kept: int
    program: Columnwise  # it gives each entry's key, an int64
    background: int
    with_positions: bool  # then equal keys are ranked by position

    def ranked(self, backend: Backend, batches: Iterable[Columns]) -> Iterator[Found]:
        for run, offsets in (
            each for batch in batches for each in batch.runs(self.kept, batch_slices(backend))
        ):
            count, keyed = len(offsets) - 1, self.program(backend, run, run.size)
            slices = flat(keys_at(run.coords[: self.kept], offsets[:-1]), self.shape[: self.kept], count)
            if self.with_positions:
                keyed.append(flat(run.coords[self.kept :], self.shape[self.kept :], run.size))
            for n in sorted({0, count - 1}):
                piece = [each[offsets[n] : offsets[n + 1]].copy() for each in keyed]
                yield Found(slices[n : n + 1], piece, True)
            if count > 2:
                inner = [each[offsets[1] : offsets[-2]] for each in keyed]
                found = self._at(_ranks(run.factors, slices[1:-1]), offsets[1:-1] - offsets[1], inner)
                yield Found(slices[1:-1], found, False)

    def results(self, backend: Backend, factors: Factors, found: Iterator[Found]) -> list[Values]:
        ranks = _ranks(factors, slice(None))
        shape = math.prod(self.shape[: self.kept]), ranks.shape[1]
        results = [
            np.array(np.broadcast_to(x, shape), I64)
            for x in (self.background, ranks)[: 1 + self.with_positions]
        ]

        def put(slices: Values, arrays: list[Values]) -> None:
            for result, array in zip(results, arrays, strict=True):
                result[slices] = array

        def pieces() -> Iterator[Found]:
            for each in found:
                if each.is_piece:
                    yield each
                else:
                    put(each.slices, each.arrays)

        for number, group in itertools.groupby(pieces(), lambda piece: int(piece.slices[0])):
            keyed = list(map(np.concatenate, zip(*(piece.arrays for piece in group), strict=True)))
            slices = np.array([number])
            put(slices, self._at(_ranks(factors, slices), np.array([0, len(keyed[0])]), keyed))
        return results

    def _at(self, ranks: Values, offsets: Values, keyed: Keyed) -> list[Values]:
        """The keys at these ranks of whole slices, and their positions."""
        if not (differs := keyed[0] != self.background).all():
            hits = true_places(differs)
            offsets, keyed = hits.searchsorted(offsets), [each.take(hits) for each in keyed]
        stored, below = (
            np.diff(offsets),
            np.diff(true_places(keyed[0] < self.background).searchsorted(offsets)),
        )
        implicit, nth = (math.prod(self.shape[self.kept :]) - stored)[:, None], ranks - below[:, None]
        is_stored = (nth < 0) | (nth >= implicit)
        results = [np.full(nth.shape, self.background, I64)]
        if self.with_positions:
            results.append(_gaps(offsets, keyed[1], np.where(is_stored, 0, nth)))
        if (is_needed := is_stored.any(axis=1)).any():
            if not is_needed.all():
                chosen = np.repeat(is_needed, stored)
                offsets, keyed = np.append(0, np.cumsum(stored * is_needed)), [each[chosen] for each in keyed]
            places = (offsets[:-1, None] + np.where(nth < 0, ranks, ranks - implicit))[is_stored]
            for result, found in zip(results, _picked(offsets, keyed, places), strict=True):
                result[is_stored] = found
        return results


def _ranks(factors: Factors, slices: Any) -> Values:
    ranks = np.asarray(factors[-1][0])
    return ranks if len(ranks) == 1 else ranks[slices]


def _picked(offsets: Values, keyed: Keyed, places: Values) -> Keyed:
    """What would be at these places if each slice were sorted, with equal keys kept in order."""
    if len(offsets) == 2 and len(keyed) == 1:
        return [np.sort(keyed[0])[places]]
    keys, order = sorted_in_rows(offsets, keyed[0], np.arange(len(keyed[0])))
    if len(keyed) == 1:
        return [keys[places]]
    begins = np.append(True, keys[1:] != keys[:-1])
    begins[offsets[offsets < len(keys)]] = True
    if not begins.all():  # each entry's number goes below that of its run of equal keys
        order = np.sort(np.cumsum(begins) * len(keys) + order) % len(keys)
    return [keys[places], keyed[1][order[places]]]


def _gaps(offsets: Values, positions: Values, nth: Values) -> Values:
    """For each slice, the `nth` of the positions that it does not have."""
    stored, most = np.diff(offsets), int(nth.max()) + 1
    if not len(positions):
        return nth
    # So many gaps come before each entry. A start for each slice makes all of them one ascending vector.
    starts = np.arange(len(stored)) * (most + 1)
    before = np.minimum(positions - (np.arange(len(positions)) - np.repeat(offsets[:-1], stored)), most)
    passed = (before + np.repeat(starts, stored)).searchsorted(nth + starts[:, None], "right")
    found: Values = nth + passed - offsets[:-1, None]
    return found
