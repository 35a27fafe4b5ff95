"""The LLVM IR of the `VectorLoops`, which multiply a sparse matrix by a vector or by another."""

from __future__ import annotations

from ndfold.backends.llvm.entry_kernels import AHEAD, Argument, EntryBuilder
from ndfold.backends.llvm.functions import Running
from ndfold.backends.llvm.instructions import Vector
from ndfold.ir.dtypes import F64
from ndfold.ir.folds import FOLDS
from ndfold.ir.ops import FoldName, Op

_SUMMED = 8  # the lanes of a row's total
_ADD = FOLDS[FoldName.COMPENSATED_SUM].combine
_CACHED = 2**16  # elements of a vector that stay in the second-level cache
_SCATTERED = 64  # how many entries early to fetch from a longer one
_PREFETCHED = 16  # entries at the start of a row of the right matrix


class EntryProductBuilder(EntryBuilder):
    def sum_rows(self, count: str, *arrays: Argument) -> None:
        edges, places, values, vector, scale, totals = arrays
        self.lanes = _SUMMED
        factor, zero = self.scalar(self.get(scale, "0"), F64), self.literal(0, F64)

        flags = (self.emit(f"icmp sge i64 {x.last}, {n}") for x, n in ((vector, _CACHED), (places, _SUMMED)))
        is_long = self.emit(f"zext i1 {self.emit('and i1 ' + ', '.join(flags))} to i64")

        def fetch(here: str) -> None:
            start = self.least(self.plus(here, _SCATTERED), self.plus(places.last, -_SUMMED))
            for n in range(_SUMMED):
                self.prefetch(self.at(vector, self.index(places, self.plus(start, n))), "0", 1)

        def run(number: str) -> None:
            first, length = self.run(edges, number)

            def several(n: str, total: Running) -> Running:
                here, inside = self.plus(first, n), self.as_flags(self.lanes_below(length, n))
                self.each(is_long, lambda _: fetch(here))
                found = self.gathered(vector, self.vector_at(places, here, inside), inside)
                lifted = self.apply(Op.MULTIPLY, F64, found, factor)
                return self.added(total, self.vector_at(values, here, inside), lifted)

            total = self.loop(length, self.lanes, [zero, zero], several)
            while self.lanes > 1:
                self.lanes //= 2
                low, high = zip(*(self.pieces(x, self.lanes) for x in total), strict=True)
                total = self.inline(_ADD, [*low, *high])
            self.store_vector(self.at(totals, number), self.shuffled(total[0], [0, 1], total[1].text))

        self.each(edges.last, run)

    def add_columns(self, count: str, *arrays: Argument) -> None:
        edges, places, values, vector, scale, totals = arrays
        self.lanes = 1

        def run(number: str) -> None:
            given = self.load_vector(self.at(vector, number), F64), self.load_vector(scale.start, F64)
            (first, length), lifted = self.run(edges, number), self.apply(Op.MULTIPLY, F64, *given)

            def entry(n: str) -> None:
                n = self.plus(first, n)
                later = self.least(self.plus(n, _SCATTERED), places.last)
                self.prefetch(self.at(totals, self.index(places, later)), "0", 1)
                high = self.at(totals, self.clipped(totals, places, n))
                parts = high, self.emit(f"getelementptr double, ptr {high}, i64 1")
                value = self.load_vector(self.at(values, n), values.dtype)
                total = self.added([self.load_vector(part, F64) for part in parts], value, lifted)
                for part, new in zip(parts, total, strict=True):
                    self.store_vector(part, new)

            self.each(length, entry)

        self.each(edges.last, run)

    def multiply_rows(self, count: str, *arrays: Argument) -> None:
        """Gustavson's method. `slots` has each column's latest place, which is stale if before this row."""
        edges, places, values, right_edges, right_columns, right_values, slots, ends, columns, sums = arrays
        self.lanes, right_rows = 1, right_edges._replace(last=self.plus(right_edges.last, -1))

        def number(array: Argument, n: str) -> Vector:
            return self.load_vector(self.at(array, n), F64)

        def right_row(n: str, ahead: int) -> str:
            return self.clipped(right_rows, places, self.least(self.plus(n, ahead), places.last))

        def run(row: str, row_start: str) -> str:
            def entry(n: str, size: str) -> str:
                self.prefetch(self.at(right_edges, right_row(n := self.plus(first, n), 2 * AHEAD)), "0", 1)
                coming = self.index(right_edges, right_row(n, AHEAD))
                for array in right_columns, right_values:
                    self.prefetch(self.at(array, coming), "0", _PREFETCHED * array.dtype.itemsize)
                factor, (start, terms) = number(values, n), self.run(right_edges, right_row(n, 0))
                return self.counting(terms, size, lambda k, old: term(factor, self.plus(start, k), old))

            def term(factor: Vector, n: str, size: str) -> str:
                slot = self.index(slots, column := self.clipped(slots, right_columns, n))
                is_new = self.emit(f"icmp slt i64 {slot}, {row_start}")
                self.put(sums, size, "0")
                self.put_index(columns, size, column)
                self.put_index(slots, column, place := self.chosen(is_new, size, slot))
                product = self.apply(Op.MULTIPLY, F64, factor, number(right_values, n))
                self.store_vector(self.at(sums, place), self.apply(Op.ADD, F64, number(sums, place), product))
                return self.least(self.advanced(size, is_new), sums.last)

            first, length = self.run(edges, row)
            self.put_index(ends, row, size := self.counting(length, row_start, entry))
            return size

        self.counting(edges.last, "0", run)

    def added(self, total: Running, value: Vector, factor: Vector) -> Running:
        term = self.apply(Op.MULTIPLY, F64, self.retyped(value, F64), factor)
        return self.inline(_ADD, [*total, term, self.literal(-0.0, F64)])
