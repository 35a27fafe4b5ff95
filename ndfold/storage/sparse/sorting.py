"""Putting entries in order, in memory if they fit and otherwise through temporary files."""

from __future__ import annotations

import itertools
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import dask.config
import numpy as np

from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import Shape
from ndfold.storage.blobs import blob_at
from ndfold.storage.location import Location
from ndfold.storage.sparse import sources
from ndfold.storage.sparse.entries import (
    Entries,
    Key,
    canonical,
    concatenated,
    index_dtype,
    nothing,
    ordering,
    search,
)
from ndfold.storage.sparse.sources import Ordered, Sparse
from ndfold.storage.strided import Strided

SORTING_COPIES = 5  # of its entries, that a sort holds at its peak
LARGEST_RUN = 2**30  # bytes
SAMPLES_PER_RUN = 256


class Unordered(Sparse):
    """Entries in any order, such as a text file's. They are sorted once, when first needed."""

    _ordered: Ordered | None = None
    _sorting = threading.Lock()

    def batches(self) -> Iterator[Entries]:
        """All its entries, within bounds, a few megabytes at a time."""
        raise NotImplementedError

    def ordered(self, memory: int) -> Ordered:
        with self._sorting:
            if self._ordered is None:
                self._ordered = in_order(self.batches(), self, memory)
            return self._ordered


def in_order(batches: Iterable[Entries], like: Sparse, memory: int, page: int | None = None) -> Ordered:
    """An array `like` another, with these entries. Values at one position are summed."""
    shape, room = like.shape, min(memory // SORTING_COPIES, LARGEST_RUN)
    runs: list[Ordered] = []
    pending, nbytes = [nothing(shape, like.dtype)], 0
    for batch in batches:
        coords = tuple(c.astype(index_dtype(n), copy=False) for c, n in zip(batch.coords, shape, strict=True))
        pending.append(Entries(coords, batch.values))
        if (nbytes := nbytes + pending[-1].nbytes) > room:
            run = _drained(pending, shape, like.dtype)
            runs.append(spooled([run], like, 0, max(run.size // SAMPLES_PER_RUN, 1)))
            nbytes, run = 0, pending[0]
    if not runs:
        return _labelled(Ordered.held(canonical(concatenated(pending), shape), shape, like.fill, page), like)
    runs.append(spooled([_drained(pending, shape, like.dtype)], like, 0, runs[0].page))
    return spooled(_merged(runs, room), like, 0, page)


def _labelled(made: Ordered, like: Sparse) -> Ordered:
    made.label = like.label
    return made


def _drained(pending: list[Entries], shape: Shape, dtype: DType) -> Entries:
    """What is pending, sorted but not yet summed, since a partial sum might round or overflow."""
    joined = concatenated(pending)
    pending[:] = [nothing(shape, dtype)]
    return joined.select(ordering(joined.coords, shape))


def _merged(runs: list[Ordered], room: int) -> Iterator[Entries]:
    """Cut all runs at the same keys, which their fences suggest, and sort what lies between."""
    shape = runs[0].shape
    fences = concatenated([Entries(run.fences, run.fences[0]) for run in runs])
    fences = fences.select(ordering(fences.coords, shape))
    every = max(room // (max(run.page for run in runs) * runs[0].entry_bytes) - len(runs), len(runs) // 4, 1)
    cuts = [tuple(int(c[i]) for c in fences.coords) for i in range(every, fences.size, every)]
    keys: list[Key | None] = [None, *dict.fromkeys(cuts), None]
    for low, high in itertools.pairwise(keys):
        yield canonical(concatenated([between(run, low, high) for run in runs]), shape)


def between(source: Ordered, low: Key | None, high: Key | None) -> Entries:
    """The entries from `low` up to but not including `high`. None is no bound."""
    first = 0 if low is None else max(search(source.fences, low) - 1, 0)
    last = len(source.fences[0]) if high is None else search(source.fences, high)
    parts = [nothing(source.shape, source.dtype)] * (first >= last)
    for page in range(first, last):
        entries = source.page_entries(page)
        start = 0 if low is None else search(entries.coords, low)
        parts.append(entries.select(slice(start, None if high is None else search(entries.coords, high))))
    return concatenated(parts)


def spooled(batches: Iterable[Entries], like: Sparse, memory: int, page: int | None = None) -> Ordered:
    """Batches that are in order already, held in memory while they fit and then in files."""
    held, nbytes, rest = [nothing(like.shape, like.dtype)], 0, iter(batches)
    for batch in rest:
        held.append(batch)
        if (nbytes := nbytes + batch.nbytes) > memory // 2:
            break
    else:
        return _labelled(Ordered.held(concatenated(held), like.shape, like.fill, page), like)

    page, count = page or sources.PAGE, 0
    folder = tempfile.mkdtemp(prefix="ndfold-sparse-", dir=dask.config.get("temporary-directory", None))
    dtypes = [*map(index_dtype, like.shape), like.dtype]
    paths, fences = [os.path.join(folder, str(k)) for k in range(len(dtypes))], []
    with ExitStack() as failing, ExitStack() as closing:
        failing.callback(shutil.rmtree, folder, True)
        files = [closing.enter_context(open(path, "xb")) for path in paths]
        while (batch := held.pop(0) if held else next(rest, None)) is not None:  # type: ignore[assignment]
            fences.append(batch.select(np.arange(-count % page, batch.size, page)))
            count += batch.size
            for file, column, dtype in zip(files, (*batch.coords, batch.values), dtypes, strict=True):
                file.write(np.ascontiguousarray(column, dtype).view(np.uint8).data)
        closing.close()
        failing.pop_all()
    columns = [
        Strided.dense(blob_at(Location.of(p)), 0, (count,), t, like.label)
        for p, t in zip(paths, dtypes, strict=True)
    ]
    made = Ordered(like.shape, like.fill, columns, concatenated(fences).coords, page, like.label)
    weakref.finalize(made, shutil.rmtree, folder, True)
    return made
