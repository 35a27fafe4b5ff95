"""A sparse matrix times a vector of floats, in one compiled loop.

The sums are compensated, and the vector is lifted so that no term underflows. Nothing guards against an
overflow. So the last output says whether anything was not finite, and the work must then be done with care.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache, reduce
from typing import NamedTuple

import numpy as np

from ndfold.backends.columns import Columnwise, column
from ndfold.backends.protocol import Backend
from ndfold.ir.dtypes import C128, DType
from ndfold.ir.folds import FOLDS
from ndfold.ir.functions import components
from ndfold.ir.node import from_parts
from ndfold.ir.ops import FoldName
from ndfold.ir.program import SLICES
from ndfold.stages.sparse.batches import Columns, Factors
from ndfold.stages.sparse.tasks import entry_values
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import lines

LIFT = np.array([2.0**100])


class Sums(NamedTuple):
    """Those of some `rows` in one batch. The first and the last may go on in other batches."""

    rows: slice | Values
    values: Values
    ends: list[tuple[int, complex]]


class VectorProduct(NamedTuple):
    """The vector is the last factor. A total and its error are kept as the parts of a complex number."""

    program: Columnwise  # it gives the matrix's values
    length: int
    dtype: DType

    def by_rows(self, backend: Backend, batches: Iterable[Columns]) -> Iterator[Sums]:
        for columns in batches:
            rows, offsets = lines(columns.coords[0])
            totals = np.empty(len(offsets) - 1, C128)
            self._multiply(backend, False, columns, offsets, np.asarray(columns.factors[-1][0]), totals)
            first, last = (rows.start, rows.stop - 1) if isinstance(rows, slice) else rows[[0, -1]].tolist()
            yield Sums(rows, totals.real + totals.imag, list({first: totals[0], last: totals[-1]}.items()))

    def from_rows(self, backend: Backend, factors: Factors, found: Iterator[Sums]) -> list[Values]:
        lifted, pieces = np.zeros(self.length), list[tuple[int, complex]]()
        for rows, values, ends in found:
            lifted[rows] = values
            pieces += ends
        for row, group in itertools.groupby(pieces, lambda piece: piece[0]):
            parts = [part for _, total in group for part in (total.real, total.imag)]
            lifted[row] = math.fsum(parts) if math.isfinite(2 * sum(map(abs, parts))) else math.nan
        return self._outputs(lifted, factors)

    def by_columns(self, backend: Backend, batches: Iterable[Columns]) -> Iterator[Values]:
        """For a matrix that is stored a column at a time. It gives a total for every row."""
        totals = np.zeros(self.length, C128)
        for columns in batches:
            which, offsets = lines(columns.coords[0])
            self._multiply(backend, True, columns, offsets, np.asarray(columns.factors[-1][0])[which], totals)
        yield totals

    def from_columns(self, backend: Backend, factors: Factors, found: Iterator[Values]) -> list[Values]:
        def added(a: Values, b: Values) -> Values:
            return _addition()(backend, Columns((), self.length, (), totals=[a, b]), self.length)[0]

        first = next(found, None)
        totals = reduce(added, found, np.zeros(self.length, C128) if first is None else first)
        return self._outputs(totals.real + totals.imag, factors)

    def _multiply(
        self, backend: Backend, by_columns: bool, batch: Columns, offsets: Values, vector: Values, out: Values
    ) -> None:
        given = offsets, batch.coords[1], entry_values(self.program, backend, batch), vector
        loops = backend.vector_loops
        assert loops is not None
        (loops.add_columns if by_columns else loops.sum_rows)(*map(np.ascontiguousarray, given), LIFT, out)

    def _outputs(self, lifted: Values, factors: Factors) -> list[Values]:
        is_sound = np.isfinite(lifted).all() and np.isfinite(np.asarray(factors[-1][0])).all()
        lifted *= 1 / LIFT[0]
        return [lifted.astype(self.dtype, copy=False), np.asarray(not is_sound)]


@cache
def _addition() -> Columnwise:
    parts = (part for n in range(2) for part in components(column(("totals", n), C128, SLICES)))
    return Columnwise([from_parts(*FOLDS[FoldName.COMPENSATED_SUM].combine(*parts))], SLICES)
