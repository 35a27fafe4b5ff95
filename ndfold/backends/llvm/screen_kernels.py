"""The LLVM IR that screens rows for their nearness to queries, by products of 16-bit integers.

A processor multiplies twice as many of those as of floats. `backends/score_bounds.py` bounds their error.
Vectors are given as codes, which are those integers in pairs, and as measures. That is a matrix of float32
with a column for each vector: its squared length, its length, and what 1 stands for in each segment.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ndfold.backends.llvm.functions import FunctionEmitter, Running
from ndfold.backends.llvm.instructions import Processor, Vector, element_type, suffix
from ndfold.backends.score_bounds import LEAST_SQUARE, PANEL, SCALE, SEGMENT, Bounds
from ndfold.ir.dtypes import BOOL, F32, I32, I64, DType
from ndfold.ir.functions import sqrt
from ndfold.ir.node import Expr, bitcast, cast, where
from ndfold.ir.ops import Op

I16 = np.dtype(np.int16)
ROWS = 6  # that are multiplied at once. Codes and measures are read up to a multiple of this
OVERRUN = 32  # codes that may be read or written past the last
_PAIRS = SEGMENT // 2
_TO_INTEGER = 1.5 * 2**23  # a float32 plus this has its nearest integer in its last bits


class CodingKernel(NamedTuple):
    """Its bases are the vectors, a point to subtract from them, the codes and the measures.

    Its arguments are the number of vectors, and the measures' stride.
    """

    bounds: Bounds
    dtype: DType

    def source(self, name: str, processor: Processor) -> str:
        builder = _CodingBuilder(self, processor)
        builder.repeat(builder.count, builder.code)
        return builder.source(name)


class ScreenKernel(NamedTuple):
    """Marks the queries that each row may be among the nearest of.

    Its bases are the rows' codes and measures; the queries'; the heaps and the marks, both by panel; each
    query's count of marks, and its last marked row; and room for a panel's codes of a segment and for its
    products. A heap has `levels`, and holds scores that different rows are sure to reach, the least on top.
    Its arguments are the number of rows, the first row, and their measures' stride; and then the number of
    panels, the queries' measures' stride, and the marks' stride.
    """

    bounds: Bounds
    levels: int

    def source(self, name: str, processor: Processor) -> str:
        builder = _ScreenBuilder(self, processor)
        builder.repeat(builder.panels, builder.screen)
        return builder.source(name)


class _Builder(FunctionEmitter):
    def __init__(self, bounds: Bounds, lanes: int, processor: Processor) -> None:
        super().__init__(lanes, processor)
        self.bounds, self.pairs = bounds, -(-bounds.features // 2)

    def pointers(self, count: int) -> list[str]:
        return [self.emit(f"inttoptr i64 {self.word('%bases', str(n))} to ptr") for n in range(count)]

    def at(self, pointer: str, dtype: DType, index: str | int, stride: str | int = 1) -> str:
        offset = self.emit(f"mul i64 {index}, {stride}")
        return self.emit(f"getelementptr {element_type(dtype)}, ptr {pointer}, i64 {offset}")

    def element(self, pointer: str, dtype: DType) -> str:
        return self.emit(f"load {element_type(dtype)}, ptr {pointer}, align 1")

    def store_first(self, pointer: str, value: Vector) -> None:
        self.store_vector(pointer, self.shuffled(value, [0]))

    def repeat(self, stop: str | int, body: Callable[[str], None], step: int = 1) -> None:
        def iterate(i: str, running: Running) -> Running:
            body(i)
            return running

        self.loop(str(stop), step, [], iterate)

    def left(self, total: int, segment: str, each: int) -> str:
        """How many of `total` things a segment has."""
        rest = self.emit(f"sub i64 {total}, {self.emit(f'mul i64 {segment}, {each}')}")
        return self.intrinsic("smin.i64", "i64", [("i64", rest), ("i64", str(each))])


class _CodingBuilder(_Builder):
    def __init__(self, kernel: CodingKernel, processor: Processor) -> None:
        super().__init__(kernel.bounds, OVERRUN, processor)
        self.dtype, self.wide = kernel.dtype, np.result_type(kernel.dtype, F32)
        self.vectors, self.centre, self.codes, self.measures = self.pointers(4)
        self.count, self.stride = (self.word("%arguments", str(n)) for n in range(2))

    def code(self, n: str) -> None:
        features, measures = self.bounds.features, self.at(self.measures, F32, n)
        vector, codes = (
            self.at(self.vectors, self.dtype, n, features),
            self.at(self.codes, I32, n, self.pairs),
        )

        def segment(s: str, count: int, square: Running) -> Running:
            own = self.segment(vector, codes, self.emit(f"mul i64 {s}, {SEGMENT}"), count)
            [step] = self.inline(_step, [own])
            self.store_first(self.at(measures, F32, self.emit(f"add i64 {s}, 2"), self.stride), step)
            return [self.apply(Op.ADD, F32, square[0], own)]

        whole, left = divmod(features, SEGMENT)
        sums = self.loop(str(whole), 1, [self.literal(0, F32)], lambda s, r: segment(s, SEGMENT, r))
        sums = segment(str(whole), left, sums) if left else sums
        [holds], [length] = self.inline(self.bounds.holds, sums), self.inline(_length, sums)
        length = self.select(holds, length, self.literal(math.nan, F32))
        for row, value in enumerate([*sums, length]):
            self.store_first(self.at(measures, F32, row, self.stride), value)

    def segment(self, vector: str, codes: str, start: str, count: int) -> Vector:
        """Write the codes of `count` values, and give their sum of squares in every lane."""
        places = {
            self.emit(f"add i64 {start}, {first}"): min(count - first, self.lanes)
            for first in range(0, count, self.lanes)
        }
        values, square = [self.values(vector, *each) for each in places.items()], self.literal(0, F32)
        for x in values:
            square = self.apply(Op.MULTIPLY_ADD, F32, x, x, square)
        while square.lanes > 1:
            low, high = self.pieces(square, square.lanes // 2)
            square = low._replace(text=self.emit(f"fadd {low}, {high.text}"))
        square = self.shuffled(square, [0] * self.lanes)
        [factor] = self.inline(_factor, [square])
        for place, x in zip(places, values, strict=True):
            rounded = self.apply(Op.MULTIPLY_ADD, F32, x, factor, self.literal(_TO_INTEGER, F32))
            self.store_vector(self.at(codes, I16, place), *self.inline(_last_bits, [rounded]))
        return square

    def values(self, vector: str, place: str, count: int) -> Vector:
        """So many values less the centre's, and then zeros."""
        found = []
        for pointer, dtype in (vector, self.dtype), (self.centre, self.wide):
            kind, bits = self.vector_type(dtype), ", ".join(f"i1 {int(n < count)}" for n in range(self.lanes))
            where = [("ptr", self.at(pointer, dtype, place)), ("i32", "1")]
            args = [*where, (self.vector_type(BOOL), f"<{bits}>"), (kind, "zeroinitializer")]
            text = self.intrinsic(f"masked.load.{suffix(dtype, self.lanes)}.p0", kind, args)
            found.append(self.retyped(Vector(text, dtype, self.lanes), self.wide))
        return self.retyped(self.apply(Op.SUBTRACT, self.wide, *found), F32)


def _length(square: Expr) -> Expr:
    return sqrt(square + LEAST_SQUARE)


def _step(square: Expr) -> Expr:
    """A vector's segments together have less added to their squares than it has."""
    return sqrt(square + LEAST_SQUARE / 2**10) * (1 / SCALE)


def _factor(square: Expr) -> Expr:
    return 1 / _step(square)


def _last_bits(x: Expr) -> Expr:
    return cast(bitcast(x, I32), I16)


def _larger(a: Expr, b: Expr) -> Expr:
    """`b`, where `a` is NaN."""
    return where(a > b, a, b)


def _smaller(a: Expr, b: Expr) -> Expr:
    return where(a < b, a, b)


class _ScreenBuilder(_Builder):
    """A lane is a query throughout."""

    def __init__(self, kernel: ScreenKernel, processor: Processor) -> None:
        super().__init__(kernel.bounds, PANEL, processor)
        self.levels, self.heap_size = kernel.levels, 2**kernel.levels - 1
        self.register, self.registers = (16, 4) if processor.avx512 else (8, 2)  # in lanes; for each row
        codes, measures, self.query_codes, self.query_measures, *rest = self.pointers(10)
        self.heaps, self.marks, self.counts, self.lasts, self.panel, self.products = rest
        words = [self.word("%arguments", str(n)) for n in range(6)]
        self.rows, self.first, self.row_stride, self.panels, self.query_stride, self.marks_stride = words
        self.row_codes = self.at(codes, I32, self.first, self.pairs)
        self.row_measures = self.at(measures, F32, self.first)

    def screen(self, panel: str) -> None:
        measures = self.at(self.query_measures, F32, panel, PANEL)
        self.lanes = self.register
        self.repeat(self.bounds.segments, lambda segment: self.multiply(panel, measures, segment))
        self.lanes = PANEL
        own = [self.load_vector(self.at(measures, F32, n, self.query_stride), F32) for n in range(2)]

        def bounds(row: str) -> list[Vector]:
            product = self.load_vector(self.at(self.products, F32, row, PANEL), F32)
            return self.inline(self.bounds.of, [product, *(self.measure(row, n) for n in "01"), *own])

        floor = self.floor(
            self.at(self.heaps, F32, panel, PANEL * self.heap_size), lambda row: bounds(row)[0]
        )
        marks = self.at(self.marks, I64, panel, self.marks_stride)

        def mark(row: str, running: Running) -> Running:
            is_marked = self.vector(f"fcmp uge {bounds(row)[1]}, {floor.text}", BOOL)  # or is NaN
            number = self.emit(f"add i64 {self.first}, {row}")
            self.lines.append(f"store i64 {self.bits(is_marked)}, ptr {self.at(marks, I64, number)}")
            count, last = running
            more = self.apply(Op.ADD, I32, count, self.literal(1, I32))
            return [self.select(is_marked, *x) for x in ((more, count), (self.scalar(number, I32), last))]

        places = [self.at(each, I32, panel, PANEL) for each in (self.counts, self.lasts)]
        found = self.loop(self.rows, 1, [self.load_vector(each, I32) for each in places], mark)
        for place, values in zip(places, found, strict=True):
            self.store_vector(place, values)

    def measure(self, row: str, n: str) -> Vector:
        place = self.at(self.at(self.row_measures, F32, row), F32, n, self.row_stride)
        return self.splat(self.element(place, F32), F32)

    def bits(self, condition: Vector) -> str:
        return self.emit(f"bitcast {condition} to i64")

    # Products

    def multiply(self, panel: str, measures: str, segment: str) -> None:
        """Add one segment's products of every row with a panel's queries."""
        pairs, width = self.left(self.pairs, segment, _PAIRS), self.register * self.registers
        queries = self.at(self.at(self.query_codes, I32, panel, PANEL * self.pairs), I32, segment, _PAIRS)
        self.repeat(
            PANEL,
            lambda q: self.repeat(pairs, lambda p: self.transpose(queries, q, p), self.lanes),
            self.lanes,
        )
        codes, number = self.at(self.row_codes, I32, segment, _PAIRS), self.emit(f"add i64 {segment}, 2")
        steps, is_first = (
            self.at(measures, F32, number, self.query_stride),
            self.emit(f"icmp eq i64 {segment}, 0"),
        )

        def tile(first: str, lane: str) -> None:
            rows = [self.emit(f"add i64 {first}, {n}") for n in range(ROWS)]
            lanes = [self.emit(f"add i64 {lane}, {n}") for n in range(0, width, self.lanes)]
            totals = iter(self.totals([self.at(codes, I32, row, self.pairs) for row in rows], lanes, pairs))
            for row in rows:
                step, products = self.measure(row, number), self.at(self.products, F32, row, PANEL)
                for each in lanes:
                    place, before = self.at(products, F32, each), self.literal(-0.0, F32)
                    if self.bounds.segments > 1:
                        earlier = self.load_vector(place, F32)
                        before = self.vector(f"select i1 {is_first}, {before}, {earlier}", F32)
                    total = self.apply(Op.MULTIPLY, F32, self.retyped(next(totals), F32), step)
                    own = self.load_vector(self.at(steps, F32, each), F32)
                    self.store_vector(place, self.apply(Op.MULTIPLY_ADD, F32, total, own, before))

        self.repeat(self.rows, lambda row: self.repeat(PANEL, lambda lane: tile(row, lane), width), ROWS)

    def transpose(self, queries: str, query: str, pair: str) -> None:
        """Copy a square of pairs into the panel, which has a row for each pair."""
        corner, n = self.at(self.at(queries, I32, query, self.pairs), I32, pair), self.lanes
        rows = [self.load_vector(self.at(corner, I32, i, self.pairs), I32) for i in range(n)]
        for _ in range(n.bit_length() - 1):  # so many perfect shuffles make a transposition
            rows = [
                self.shuffled(rows[i], [half + j // 2 + j % 2 * n for j in range(n)], rows[i + n // 2].text)
                for i in range(n // 2)
                for half in (0, n // 2)
            ]
        corner = self.at(self.at(self.panel, I32, pair, PANEL), I32, query)
        for i, row in enumerate(rows):
            self.store_vector(self.at(corner, I32, i, PANEL), row)

    def totals(self, rows: Sequence[str], lanes: Sequence[str], pairs: str) -> Running:
        """The integer products of some rows' codes with some registers of the panel."""

        def add(pair: str, totals: Running) -> Running:
            line = self.at(self.panel, I32, pair, PANEL)
            queries = [self.load_vector(self.at(line, I32, lane), I32) for lane in lanes]
            codes = (self.splat(self.element(self.at(row, I32, pair), I32), I32) for row in rows)
            terms = (self.pair_products(code, each) for code in codes for each in queries)
            return [self.apply(Op.ADD, I32, *both) for both in zip(totals, terms, strict=True)]

        return self.loop(pairs, 1, [self.literal(0, I32)] * (len(rows) * len(lanes)), add)

    def pair_products(self, a: Vector, b: Vector) -> Vector:
        """The dot product of the pairs in each lane, which is one instruction on x86."""
        n = 2 * self.lanes
        narrow, wide = f"<{n} x i16>", f"<{n} x i32>"
        x, y = (self.emit(f"sext {narrow} {self.emit(f'bitcast {v} to {narrow}')} to {wide}") for v in (a, b))
        products = Vector(self.emit(f"mul {wide} {x}, {y}"), I32, n)
        return self.apply(Op.ADD, I32, *(self.shuffled(products, range(i, n, 2)) for i in range(2)))

    # Heaps

    def floor(self, heaps: str, assured: Callable[[str], Vector]) -> Vector:
        """The tops of a panel's heaps, once they have taken what each row is sure to reach."""
        if self.levels == 1:
            tops = [self.load_vector(heaps, F32)]
            [floor] = self.loop(self.rows, 1, tops, lambda row, r: self.inline(_larger, [assured(row), *r]))
            self.store_vector(heaps, floor)
            return floor
        self.repeat(PANEL, lambda lane: self.copy_top(heaps, lane))
        tops = [self.load_vector(self.panel, F32)]
        return self.loop(self.rows, 1, tops, lambda row, r: self.raised(heaps, assured(row), *r))[0]

    def copy_top(self, heaps: str, lane: str) -> None:
        """The products are made by now, so the panel's room holds the tops side by side."""
        top = self.element(self.at(heaps, F32, lane, self.heap_size), F32)
        self.lines.append(f"store float {top}, ptr {self.at(self.panel, F32, lane)}")

    def raised(self, heaps: str, assured: Vector, floor: Vector) -> Running:
        bits = self.bits(self.apply(Op.GREATER, BOOL, assured, floor))

        def replace(_: str, running: Running) -> Running:
            left = self.emit(f"extractelement {running[0]}, i64 0")
            lane = self.intrinsic("cttz.i64", "i64", [("i64", left), ("i1", "true")])
            score = self.emit(f"extractelement {assured}, i64 {lane}")
            self.sink(self.at(heaps, F32, lane, self.heap_size), score)
            self.copy_top(heaps, lane)
            left = self.emit(f"and i64 {left}, {self.emit(f'sub i64 {left}, 1')}")
            return [Vector(self.emit(f"bitcast i64 {left} to <1 x i64>"), I64, 1)]

        count = self.intrinsic("ctpop.i64", "i64", [("i64", bits)])
        self.loop(count, 1, [Vector(self.emit(f"bitcast i64 {bits} to <1 x i64>"), I64, 1)], replace)
        return [self.load_vector(self.panel, F32)]

    def sink(self, heap: str, score: str) -> None:
        """Put a score in the place of one heap's top, with no branch."""
        self.lanes, node = 1, "0"
        value = self.splat(score, F32)
        for _ in range(self.levels - 1):
            first = self.emit(f"add i64 {self.emit(f'shl i64 {node}, 1')}, 1")
            place = self.at(heap, F32, first)
            left, right = (self.load_vector(self.at(place, F32, n), F32) for n in range(2))
            [child] = self.inline(_smaller, [right, left])
            self.store_vector(self.at(heap, F32, node), *self.inline(_smaller, [child, value]))
            is_right = self.emit(f"bitcast {self.apply(Op.LESS, BOOL, right, left)} to i1")
            node = self.emit(f"add i64 {first}, {self.emit(f'zext i1 {is_right} to i64')}")
            [value] = self.inline(_larger, [child, value])
        self.store_vector(self.at(heap, F32, node), value)
        self.lanes = PANEL
