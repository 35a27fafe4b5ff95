"""Reducing slices whose entries are not neighbours, such as columns, with no sort.

A task keeps a state for every slice, and merges each entry into its own. The tasks' states are then
merged in order, so the bits depend only on the pages.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ndfold.backends.columns import Segmentwise
from ndfold.backends.protocol import Backend
from ndfold.ir.indexing import Shape
from ndfold.stages.sparse.batches import Columns, Factors, batch_slices
from ndfold.stages.sparse.slices import Finisher, Slices
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import Coordinates


class Scatterer:
    """Several reductions of one pattern, which has `rank` axes. They keep those in `kept`.

    The results have this `shape`, and are a band from `start` along their first axis. If they have one axis
    more, that is for groups, and the last factor has the groups' sizes. The results of `fold` are the fields
    that `finisher` takes, and then the number of entries.
    """

    def __init__(
        self, rank: int, kept: Sequence[int], start: int, shape: Shape, fold: Segmentwise, finisher: Finisher
    ) -> None:
        self.rank, self.kept, self.start, self.shape = rank, kept, start, shape
        self.fold, self.finisher, self.size = fold, finisher, math.prod(shape)

    def folded(self, backend: Backend, batches: Iterable[Columns]) -> Iterator[list[Values]]:
        """The state of every slice, from one span's entries."""
        yield self.fold(backend, batches, self.size)

    def results(self, backend: Backend, factors: Factors, found: Iterator[list[Values]]) -> list[Values]:
        """Each reduction's results, from the states of all the spans."""
        *earliest, stored = next(found, None) or self.fold(backend, (), self.size)
        counts, step = stored.astype(np.int64), batch_slices(backend)
        runs = [slice(start, min(start + step, self.size)) for start in range(0, self.size, step)]
        states = [[field[run] for field in earliest] for run in runs]
        for *later, stored in found:
            counts += stored.astype(np.int64)
            for n, run in enumerate(runs):
                pair = Columns((), run.stop - run.start, (), a=states[n], b=[field[run] for field in later])
                states[n] = self.finisher.merge(backend, pair, pair.size)
        if len(self.shape) > len(self.kept):  # the elements of other groups count as if they were entries
            sizes = np.asarray(factors[-1][0], np.int64)[self.start : self.start + self.shape[0]]
            counts.reshape(len(sizes), -1)[...] += self.finisher.length - sizes[:, None]
        arrays = [np.empty(self.size, dtype) for dtype in self.finisher.finish.dtypes]
        for run, state in zip(runs, states, strict=True):
            slices = Slices(() if self.finisher.uniform else self._keys(run), state, counts[run], [])
            for array, result in zip(arrays, self.finisher.finished(backend, slices, factors), strict=True):
                array[run] = result
        return [array.reshape(self.shape) for array in arrays]

    def _keys(self, run: slice) -> Coordinates:
        """A background varies only along the kept axes, so any coordinate serves for the others."""
        first, *others = np.unravel_index(np.arange(run.start, run.stop), self.shape)
        places = dict(zip(reversed(self.kept), reversed([first + self.start, *others]), strict=False))
        return tuple(places.get(axis, np.zeros_like(first)) for axis in range(self.rank))
