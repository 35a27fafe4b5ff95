"""The LLVM IR of a compressed sparse matrix times a dense one, in float64.

Its bases are those of `Backend.sparse_multiplier`, and `launches` lays out its arguments.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ndfold.backends.llvm.functions import FunctionEmitter, Running
from ndfold.backends.llvm.instructions import Processor, element_type
from ndfold.ir.dtypes import F64, I64, DType
from ndfold.ir.ops import Op

_WIDEST = 32  # columns of the dense matrix that stay in registers
_AHEAD = 16  # entries. Each needs a row from anywhere in memory, which is fetched so early


class ProductKernel(NamedTuple):
    by_columns: bool  # then each entry's place is a row of the product, and otherwise of the dense matrix
    index_dtype: DType
    lanes: int

    def source(self, name: str, processor: Processor) -> str:
        builder = _ProductBuilder(self, processor)
        builder.loop(builder.lines_count, 1, [], builder.line)
        return builder.source(name)


def launches(by_columns: bool, index_dtype: DType, width: int) -> Iterator[tuple[ProductKernel, list[int]]]:
    """Kernels that cover the dense columns exactly, since a masked store is slow.

    Each one's arguments are the width, its first column and how many it takes.
    """
    whole, left = width - width % _WIDEST, width % _WIDEST
    for lanes, first, count in (_WIDEST, 0, whole), (left, whole, left):
        if count:
            yield ProductKernel(by_columns, index_dtype, lanes), [width, first, count]


class _ProductBuilder(FunctionEmitter):
    def __init__(self, kernel: ProductKernel, processor: Processor) -> None:
        super().__init__(kernel.lanes, processor)
        self.kernel = kernel
        *addresses, self.lines_count, self.last_place = (self.word("%bases", str(n)) for n in range(7))
        self.width, self.first_column, self.columns = (self.word("%arguments", str(n)) for n in range(3))
        self.offsets, self.places, self.values, matrix, total = (
            self.emit(f"inttoptr i64 {address} to ptr") for address in addresses
        )
        self.in_order, self.scattered = (matrix, total) if kernel.by_columns else (total, matrix)
        self.last = self.emit(f"sub i64 {self.index(self.offsets, self.lines_count)}, 1")

    def element(self, array: str, n: str, dtype: DType) -> str:
        kind = element_type(dtype)
        return self.emit(
            f"load {kind}, ptr {self.emit(f'getelementptr {kind}, ptr {array}, i64 {n}')}, align 1"
        )

    def index(self, array: str, n: str) -> str:
        found = self.element(array, n, self.kernel.index_dtype)
        return found if self.kernel.index_dtype == I64 else self.emit(f"sext i32 {found} to i64")

    def line(self, line: str, _: Running) -> Running:
        """One row or column of the sparse matrix."""
        first = self.index(self.offsets, line)
        count = self.emit(f"sub i64 {self.index(self.offsets, self.emit(f'add i64 {line}, 1'))}, {first}")
        return self.loop(
            self.columns, self.lanes, [], lambda column, _: self.panel(line, first, count, column)
        )

    def panel(self, line: str, first: str, count: str, column: str) -> Running:
        column, by_columns = self.emit(f"add i64 {self.first_column}, {column}"), self.kernel.by_columns

        def row(array: str, number: str) -> str:
            start = self.emit(f"add i64 {self.emit(f'mul i64 {number}, {self.width}')}, {column}")
            return self.emit(f"getelementptr double, ptr {array}, i64 {start}")

        def entry(n: str, running: Running) -> Running:
            n = self.emit(f"add i64 {first}, {n}")
            later = [("i64", self.emit(f"add i64 {n}, {_AHEAD}")), ("i64", self.last)]
            coming = self.index(self.places, self.intrinsic("smin.i64", "i64", later))
            self.prefetch(row(self.scattered, coming), "0", 8 * self.lanes + 8)
            ends = [("i64", self.index(self.places, n)), ("i64", self.last_place)]
            place = row(self.scattered, self.intrinsic("umin.i64", "i64", ends))
            value, found = self.splat(self.element(self.values, n, F64), F64), self.load_vector(place, F64)
            factor, total = (running[0], found) if by_columns else (found, running[0])
            total = self.apply(Op.ADD, F64, total, self.apply(Op.MULTIPLY, F64, value, factor))
            if by_columns:
                self.store_vector(place, total)
            return running if by_columns else [total]

        own = row(self.in_order, line)
        [result] = self.loop(count, 1, [self.load_vector(own, F64)], entry)
        if not by_columns:
            self.store_vector(own, result)
        return []
