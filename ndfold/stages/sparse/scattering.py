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
from ndfold.storage.sparse.entries import flat


class Scatterer:
    """Several reductions of one pattern, which keep the axes `kept` of its `shape`.

    It takes only a `band` of the first of those axes. The results of `fold` are the fields that `finisher`
    takes, and then the number of entries.
    """

    def __init__(
        self, shape: Shape, kept: Sequence[int], band: range, fold: Segmentwise, finisher: Finisher
    ) -> None:
        self.rank, self.kept, self.band, self.fold, self.finisher = len(shape), kept, band, fold, finisher
        self.shape = (len(band), *(shape[axis] for axis in kept[1:]))
        self.size = math.prod(self.shape)

    def folded(self, backend: Backend, batches: Iterable[Columns]) -> Iterator[list[Values]]:
        """The state of every slice, from one span's entries."""
        state = self.fold.empty(self.size)
        for columns in batches:
            first, *others = (columns.coords[axis] for axis in self.kept)
            first = first - self.band.start if self.band.start else first
            # An entry outside the band has a label out of range, which a segment leaves out.
            columns.named["label"] = [flat((first, *others), self.shape, columns.size) if others else first]
            self.fold.merge_into(state, backend, columns, self.size, columns.size)
        yield self.fold.fields(state, self.size)

    def results(self, backend: Backend, factors: Factors, found: Iterator[list[Values]]) -> list[Values]:
        """Each reduction's results, from the states of all the spans."""
        *fields, stored = self.fold.fields(self.fold.empty(self.size), self.size)
        counts, step = stored.astype(np.int64), batch_slices(backend)
        runs = [slice(start, min(start + step, self.size)) for start in range(0, self.size, step)]
        for *later, stored in found:
            counts += stored
            for run in runs:
                a, b, count = [x[run] for x in fields], [x[run] for x in later], run.stop - run.start
                merged = self.finisher.merge(backend, Columns((), count, (), a=a, b=b), count)
                for old, new in zip(a, merged, strict=True):
                    old[...] = new
        arrays = [np.empty(self.size, dtype) for dtype in self.finisher.finish.dtypes]
        for run in runs:
            # A background varies only along the kept axes, so any coordinate serves for the others.
            first, *others = np.unravel_index(np.arange(run.start, run.stop), self.shape)
            places = dict(zip(self.kept, [first + self.band.start, *others], strict=True))
            keys = tuple(places.get(axis, np.zeros_like(counts[run])) for axis in range(self.rank))
            slices = Slices(keys, [x[run] for x in fields], counts[run], [])
            for array, result in zip(arrays, self.finisher.finished(backend, slices, factors), strict=True):
                array[run] = result
        return [array.reshape(self.shape) for array in arrays]
