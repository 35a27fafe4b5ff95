"""Putting entries in order, in memory if they fit and otherwise through temporary files."""

from __future__ import annotations

import itertools
import math
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape
from ndfold.storage.blobs import blob_at
from ndfold.storage.drafts import temporary_directory
from ndfold.storage.location import Location, naming
from ndfold.storage.sparse import sources
from ndfold.storage.sparse.entries import (
    Entries,
    Key,
    canonical,
    concatenated,
    index_dtype,
    interleaved,
    nothing,
    ordering,
    search,
)
from ndfold.storage.sparse.sources import Ordered, Sparse
from ndfold.storage.strided import Strided

SORTING_COPIES = 5  # of its entries, that a sort holds at its peak
SORTING_BYTES = 32  # for each entry besides: its key, its place in the order, and its sum
LARGEST_RUN = 2**26  # entries
PAGES_PER_RUN = 256
SMALLEST_PAGE = 16  # entries. A run keeps a fence in memory for each page.
MERGED_AT_ONCE = 64  # runs. A merge holds a page of each, beyond what it needs.


class Unordered(Sparse):
    """Entries in any order, such as a text file's. They are sorted once, when first needed."""

    dense = False  # it lists every element, so users are given a dense array
    _ordered: Ordered | None = None
    _sorting = threading.Lock()

    def batches(self) -> Iterator[Entries]:
        """All its entries, within bounds, a few megabytes at a time."""
        raise NotImplementedError

    @property
    def already_ordered(self) -> Ordered | None:
        return self._ordered

    def ordered(self, memory: int) -> Ordered:
        with self._sorting:
            if self._ordered is None:
                # Summed first, a position comes only once a batch however often it is repeated, and
                # unlike runs, batches do not depend on the memory.
                summed = (canonical(batch, self.shape) for batch in self.batches())
                self._ordered = in_order(summed, self, memory)
            return self._ordered

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the sorted entries, since a copy may outlive their temporary files."""
        return vars(self) | {"_ordered": None}


def sorting_bytes(like: Sparse, count: int) -> int:
    """What it takes to sort so many entries in memory."""
    return count * (SORTING_COPIES * like.entry_bytes + SORTING_BYTES)


def in_order(batches: Iterable[Entries], like: Sparse, memory: int, page: int | None = None) -> Ordered:
    """An array `like` another, with these entries. Values at one position are summed."""
    shape = like.shape
    fitting = min(memory // sorting_bytes(like, 1), LARGEST_RUN)
    run_page = max(fitting // PAGES_PER_RUN, SMALLEST_PAGE)
    runs: list[Ordered] = []
    pending, count = [nothing(shape, like.dtype)], 0
    for batch in batches:
        coords = tuple(c.astype(index_dtype(n), copy=False) for c, n in zip(batch.coords, shape, strict=True))
        pending.append(Entries(coords, batch.values))
        if (count := count + batch.size) > run_page * PAGES_PER_RUN:
            runs.append(spooled([_drained(pending, shape, like.dtype)], like, 0, run_page))
            count = 0
    if not runs:
        entries = canonical(interleaved(pending, math.prod(shape[:1])), shape)
        return Ordered.from_entries(entries, shape, like.fill, page, like.label)
    runs.append(spooled([_drained(pending, shape, like.dtype)], like, 0, run_page))
    while len(runs) > MERGED_AT_ONCE:
        # Only neighbours are merged, so that values are summed in the order in which they came.
        groups = [runs[n : n + MERGED_AT_ONCE] for n in range(0, len(runs), MERGED_AT_ONCE)]
        runs = []
        while groups:
            runs.append(
                spooled(map(_sorted, _slices(groups.pop(0)), itertools.repeat(shape)), like, 0, run_page)
            )
    return spooled((canonical(each, shape) for each in _slices(runs)), like, 0, page)


def _drained(pending: list[Entries], shape: Shape, dtype: DType) -> Entries:
    """What is pending, sorted but not yet summed, since a partial sum might round or overflow."""
    joined = concatenated(pending)
    pending[:] = [nothing(shape, dtype)]
    return _sorted(joined, shape)


def _sorted(entries: Entries, shape: Shape) -> Entries:
    return entries.select(ordering(entries.coords, shape))


def _slices(runs: list[Ordered]) -> Iterator[Entries]:
    """Cut all runs at the same keys, which their fences suggest, and give what lies between."""
    fences = _sorted(concatenated([Entries(run.fences, run.fences[0]) for run in runs]), runs[0].shape)
    every = PAGES_PER_RUN - len(runs)
    cuts = [tuple(int(c[i]) for c in fences.coords) for i in range(every, fences.size, every)]
    keys: list[Key | None] = [None, *dict.fromkeys(cuts), None]
    for low, high in itertools.pairwise(keys):
        yield concatenated([between(run, low, high, repeats=True) for run in runs])


def between(source: Ordered, low: Key | None, high: Key | None, repeats: bool = False) -> Entries:
    """The entries from `low` up to but not including `high`. None is no bound.

    A run of a sort `repeats` positions, so a page's first may also end the page before.
    """
    first = 0 if low is None else source.page_of(low, repeats)
    last = len(source.fences[0]) if high is None else search(source.fences, high)
    parts = [] if first < last else [nothing(source.shape, source.dtype)]
    for page in range(first, last):
        entries = source.page_entries(page)
        start = 0 if low is None else search(entries.coords, low)
        parts.append(entries.select(slice(start, None if high is None else search(entries.coords, high))))
    return concatenated(parts)


def spooled(batches: Iterable[Entries], like: Sparse, memory: int, page: int | None = None) -> Ordered:
    """An array from batches that are in order already, kept in memory if they fit and otherwise in files."""
    pending, nbytes, rest = list[Entries](), 0, iter(batches)
    for batch in rest:
        pending.append(batch)
        if (nbytes := nbytes + batch.nbytes) > memory // 2:
            break
    else:
        entries = concatenated(pending or [nothing(like.shape, like.dtype)])
        return Ordered.from_entries(entries, like.shape, like.fill, page, like.label)

    page, count = page or sources.PAGE, 0
    with _advising(like.label):
        folder = tempfile.mkdtemp(prefix="ndfold-sparse-", dir=temporary_directory())
    dtypes = [*map(index_dtype, like.shape), like.dtype]
    paths, fences = [os.path.join(folder, str(k)) for k in range(len(dtypes))], []
    with ExitStack() as failing:
        failing.callback(shutil.rmtree, folder, True)
        while (batch := pending.pop(0) if pending else next(rest, None)) is not None:  # type: ignore[assignment]
            fences.append(batch.select(np.arange(-count % page, batch.size, page)))
            count += batch.size
            for path, column, dtype in zip(paths, (*batch.coords, batch.values), dtypes, strict=True):
                with _advising(like.label), naming(folder), open(path, "ab") as file:
                    file.write(np.ascontiguousarray(column, dtype).view(np.uint8).data)
        failing.pop_all()
    columns = [
        Strided.dense(blob_at(Location.of(p)), 0, (count,), t, like.label)
        for p, t in zip(paths, dtypes, strict=True)
    ]
    firsts = tuple(map(np.asarray, concatenated(fences).coords))
    made = Ordered(like.shape, like.fill, columns, firsts, page, like.label)
    made.is_process_local = True
    weakref.finalize(made, shutil.rmtree, folder, True)
    return made


@contextmanager
def _advising(label: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"{label} does not fit in memory, and cannot be sorted in {error.filename} ({error.strerror}). "
            "Set Dask's temporary-directory to a folder with room.",
        ) from None
