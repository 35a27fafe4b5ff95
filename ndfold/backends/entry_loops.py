"""The loops that move a sparse array's entries. They compute nothing, so all backends give the same bits."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[Any]

LONGEST_SORTED = 2**9  # entries. A longer run is quicker to sort by a call of its own


class EntryLoops:
    """This base class uses NumPy. Every argument is a gapless vector, and no index is checked."""

    def look_up(self, table: Vector, places: Vector, out: Vector) -> None:
        table.take(places, out=out, mode="clip")

    def copy_runs(self, starts: Vector, edges: Vector, source: Vector, out: Vector) -> None:
        """Fill ``out[edges[n] : edges[n + 1]]`` with the run of `source` that begins at ``starts[n]``."""
        source.take(_numbers(starts, edges), out=out[edges[0] : edges[-1]], mode="clip")

    def copy_kept(
        self,
        starts: Vector,
        stops: Vector,
        chooser: Vector,
        columns: Vector,
        values: Vector,
        ends: Vector,
        new_columns: Vector,
        new_values: Vector,
    ) -> None:
        """Copy some entries of each run, end to end, and note in `ends` how many there then are in all.

        The `chooser` is a mask of the entries, or else it has each column's new number or -1. The copies
        need room for one more than is kept.
        """
        edges = np.append(0, np.cumsum(stops - starts))
        numbers = _numbers(starts, edges)
        is_mask, found = chooser.dtype == bool, columns.take(numbers)
        found = found if is_mask else chooser.take(found)
        hits = np.flatnonzero(chooser.take(numbers) if is_mask else found >= 0)
        new_columns[: len(hits)], new_values[: len(hits)] = found.take(hits), values.take(numbers.take(hits))
        ends[...] = hits.searchsorted(edges[1:])

    def sort_runs(
        self, edges: Vector, keys: Vector, values: Vector, new_keys: Vector, new_values: Vector
    ) -> None:
        """Sort each run by its integer keys. What a run of over `LONGEST_SORTED` is left with is unknown."""
        span, runs = slice(edges[0], edges[-1]), np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        order = np.lexsort((keys[span], runs))
        new_keys[span], new_values[span] = keys[span][order], values[span][order]


def _numbers(starts: Vector, edges: Vector) -> Vector:
    """Those of the entries in the runs, whose lengths are the distances between `edges`."""
    numbers: Vector = np.repeat(np.subtract(starts, edges[:-1], dtype=np.intp), np.diff(edges))
    numbers += np.arange(edges[0], edges[-1])
    return numbers
