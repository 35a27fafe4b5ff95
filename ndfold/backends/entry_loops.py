"""The loops over a sparse array's entries that no program can express."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[Any]

LONGEST_SORTED = 2**8  # entries. A longer run is quicker to sort by a call of its own
SPARE = 16  # entries that a loop may write at once


class EntryLoops:
    """They only move entries, so all backends give the same bits. This base class uses NumPy.

    Every argument is a gapless vector. Places in a table are clipped, and no other index is checked.
    """

    def look_up(self, places: Vector, table: Vector, out: Vector) -> None:
        table.take(places, out=out, mode="clip")

    def bisect(self, wanted: Vector, starts: Vector, stops: Vector, column: Vector, out: Vector) -> None:
        """In each ascending run of `column`, find the first place whose value is not below the wanted one."""
        out[...], count = starts, stops - starts
        for _ in range(int(count.max(initial=0)).bit_length()):
            half = count >> 1
            out += (count - half) * (column.take(out + half, mode="clip") < wanted)
            count = half

    def fill_runs(self, values: Vector, edges: Vector, out: Vector) -> None:
        """Fill ``out[edges[n] : edges[n + 1]]`` with ``values[n]``. The edges span `out`."""
        out[...] = np.repeat(values, np.diff(edges))

    def copy_runs(self, starts: Vector, places: Vector, edges: Vector, source: Vector, out: Vector) -> None:
        """Copy runs from `starts` in `source` to `places` in `out`. They are as long as those of `edges`."""
        out[_numbers(places, edges)] = source.take(_numbers(starts, edges), mode="clip")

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
        need room for `SPARE` more than are kept.
        """
        edges = np.append(0, np.cumsum(stops - starts))
        numbers = _numbers(starts, edges)
        is_mask, found = chooser.dtype == bool, columns.take(numbers)
        found = found if is_mask else chooser.take(found, mode="clip")
        hits = np.flatnonzero(chooser.take(numbers) if is_mask else found >= 0)
        new_columns[: len(hits)], new_values[: len(hits)] = found.take(hits), values.take(numbers.take(hits))
        ends[...] = hits.searchsorted(edges[1:])

    def sort_runs(
        self, edges: Vector, keys: Vector, values: Vector, new_keys: Vector, new_values: Vector
    ) -> None:
        """Sort each run by its integer keys. A run of over `LONGEST_SORTED` may be passed over."""
        span, runs = slice(edges[0], edges[-1]), np.repeat(np.arange(len(edges) - 1), np.diff(edges))
        order = np.lexsort((keys[span], runs))
        new_keys[span], new_values[span] = keys[span][order], values[span][order]

    def count(self, rows: Vector, counts: Vector) -> None:
        """Add to the table of `counts` how many entries each row has."""
        counts += np.bincount(rows.clip(0, len(counts) - 1), minlength=len(counts))

    def deal(
        self,
        rows: Vector,
        starts: Vector,
        columns: Vector,
        values: Vector,
        new_columns: Vector,
        new_values: Vector,
    ) -> None:
        """Put the entries in their rows, in the order in which they come. The table `starts` may change."""
        self.count(rows, counts := np.zeros_like(starts))
        order, places = rows.argsort(stable=True), _numbers(starts, np.append(0, np.cumsum(counts)))
        new_columns[places], new_values[places] = columns.take(order), values.take(order)

    def merge_runs(
        self, a_edges: Vector, b_edges: Vector, a: Vector, b: Vector, ends: Vector, *found: Vector
    ) -> None:
        """Find the union of each pair of ascending runs of columns, and note in `ends` how many there are.

        The columns `a` and `b` have a spare one at the end. `found` is given the union's columns, and then
        the place of each in `a` and in `b`, or that of the spare one. Those need room for one more.
        """
        width, runs = int(max(a.max(), b.max())) + 1, np.arange(len(ends))
        keys = [np.repeat(runs * width, np.diff(edges)) + x[:-1] for edges, x in ((a_edges, a), (b_edges, b))]
        both = np.sort(np.concatenate(keys), stable=True)
        union = both[np.append(True, both[1:] != both[:-1])]
        ends[...], found[0][: len(union)] = union.searchsorted((runs + 1) * width), union % width
        for own, places in zip(keys, found[1:], strict=True):
            places[...] = len(own)
            places[union.searchsorted(own)] = np.arange(len(own))


class VectorLoops(Protocol):
    """Those that multiply a compressed matrix of float32 or float64: its edges, places and values come first.

    For a product with a float64 vector, there follow the vector, a scale for it in ``scale[0]``, and the
    totals. A total is a compensated sum, whose error is its imaginary part.
    """

    def sum_rows(self, *vectors: Vector) -> None:
        """Set a total for each run. The places are in the vector."""

    def add_columns(self, *vectors: Vector) -> None:
        """The vector has a value for each run. The places are those of the totals to add to."""

    def multiply_rows(self, *vectors: Vector) -> None:
        """Multiply by a second such matrix, both of float64. Each sum takes its terms in order.

        After the matrices comes a table with -1 for each column, which is changed. The last three get where
        each row of the product ends, its columns in no order, and its values. They need room for one more.
        """


def _numbers(starts: Vector, edges: Vector) -> Vector:
    """Those of the entries in the runs, whose lengths are the distances between `edges`."""
    numbers: Vector = np.repeat(np.subtract(starts, edges[:-1], dtype=np.intp), np.diff(edges))
    numbers += np.arange(edges[0], edges[-1])
    return numbers
