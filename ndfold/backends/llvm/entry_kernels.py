"""The LLVM IR of the `EntryLoops`. A kernel's bases are the address and the length of each vector.

None of them branches on an entry, since a processor could not predict that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ndfold.backends.entry_loops import LONGEST_SORTED, SPARE
from ndfold.backends.llvm.functions import FunctionEmitter, Running
from ndfold.backends.llvm.instructions import Processor, Vector, suffix
from ndfold.ir.dtypes import BOOL, F32, F64, I64, DType
from ndfold.ir.indexing import MAX_SIZE
from ndfold.ir.ops import Op

_LANES = SPARE  # their flags make an i16
_RANKED_BYTES = 128  # of the keys whose places are found together
_UNROLLED = 8  # entries in a turn of a loop
_STREAMED = 2048  # how far ahead to fetch what is read in order, in bytes
AHEAD, _FETCHED = 8, 64  # the start of a run is fetched so many runs early, and so many entries of it


class EntryKernel(NamedTuple):
    builder: Callable[[int, Processor], EntryBuilder]
    loop: str  # the name of its method
    dtypes: tuple[DType, ...]

    def source(self, name: str, processor: Processor) -> str:
        builder = self.builder(_LANES, processor)
        words = [builder.word("%bases", str(n)) for n in range(2 * len(self.dtypes))]
        starts = [builder.emit(f"inttoptr i64 {address} to ptr") for address in words[::2]]
        lasts = [builder.plus(length, -1) for length in words[1::2]]
        getattr(builder, self.loop)(words[1], *map(Argument, starts, lasts, self.dtypes))
        return builder.source(name)


class Argument(NamedTuple):
    """One of the vectors that a kernel is given."""

    start: str
    last: str  # the index of its last element
    dtype: DType

    @property
    def bits(self) -> str:
        """Values are only moved, so each is an integer of its size."""
        return f"i{8 * self.dtype.itemsize}"

    @property
    def lane_dtype(self) -> DType:
        return self.dtype if self.dtype in (F32, F64) else np.dtype(f"i{self.dtype.itemsize}")


class _Count(Vector):
    type = "i64"


class EntryBuilder(FunctionEmitter):
    def at(self, array: Argument, n: str) -> str:
        return self.emit(f"getelementptr {array.bits}, ptr {array.start}, i64 {n}")

    def get(self, array: Argument, n: str) -> str:
        return self.emit(f"load {array.bits}, ptr {self.at(array, n)}, align 1")

    def put(self, array: Argument, n: str, value: str) -> None:
        self.lines.append(f"store {array.bits} {value}, ptr {self.at(array, n)}, align 1")

    def index(self, array: Argument, n: str) -> str:
        return self.widened(self.get(array, n), array)

    def widened(self, element: str, array: Argument) -> str:
        widen = "sext" if array.dtype.kind == "i" else "zext"
        return element if array.bits == "i64" else self.emit(f"{widen} {array.bits} {element} to i64")

    def clipped(self, table: Argument, places: Argument, n: str) -> str:
        """A place in a table. The places may be a user's, who can change them after their check."""
        return self.intrinsic("umin.i64", "i64", [("i64", self.index(places, n)), ("i64", table.last)])

    def found(self, table: Argument, places: Argument, n: str) -> str:
        return self.get(table, self.clipped(table, places, n))

    def put_index(self, array: Argument, n: str, index: str) -> None:
        self.put(array, n, index if array.bits == "i64" else self.emit(f"trunc i64 {index} to {array.bits}"))

    def plus(self, a: str, b: str | int) -> str:
        return self.emit(f"add i64 {a}, {b}")

    def advanced(self, n: str, flag: str) -> str:
        return self.plus(n, self.emit(f"zext i1 {flag} to i64"))

    def chosen(self, flag: str, a: str, b: str | int) -> str:
        return self.emit(f"select i1 {flag}, i64 {a}, i64 {b}, !unpredictable !{{}}")

    def least(self, a: str, b: str | int) -> str:
        return self.intrinsic("smin.i64", "i64", [("i64", a), ("i64", str(b))])

    def run(self, edges: Argument, n: str) -> tuple[str, str]:
        """Where a run starts, and its length."""
        start = self.index(edges, n)
        return start, self.emit(f"sub i64 {self.index(edges, self.plus(n, 1))}, {start}")

    def each(self, count: str, turn: Callable[[str], None]) -> None:
        def iterate(n: str, nothing: Running) -> Running:
            turn(n)
            return nothing

        self.loop(count, 1, [], iterate)

    def counting(self, count: str, start: str, turn: Callable[[str, str], str], step: int = 1) -> str:
        """``for n in range(0, count, step): start = turn(n, start)``."""
        [last] = self.loop(
            count, step, [_Count(start, I64, 1)], lambda n, old: [_Count(turn(n, old[0].text), I64, 1)]
        )
        return last.text

    def streaming(
        self, first: str, count: str, read: Sequence[Argument], start: str, turn: Callable[[str, str], str]
    ) -> str:
        """As `counting`, for so many entries from the `first`. It fetches ahead in some arrays."""

        def several(n: str, so_far: str) -> str:
            here = self.plus(first, n)
            for array in read:
                self.prefetch(self.at(array, here), str(_STREAMED), _UNROLLED * array.dtype.itemsize)
            for step in range(_UNROLLED):
                so_far = turn(self.plus(here, step), so_far)
            return so_far

        whole, left = (self.emit(f"and i64 {count}, {bits}") for bits in (-_UNROLLED, _UNROLLED - 1))
        so_far, rest = self.counting(whole, start, several, _UNROLLED), self.plus(first, whole)
        return self.counting(left, so_far, lambda n, old: turn(self.plus(rest, n), old))

    def lanes_below(self, stop: str, start: str) -> str:
        """As the bits of an integer."""
        left = [("i64", self.emit(f"sub i64 {stop}, {start}")), ("i64", "0")]
        past = self.emit(f"shl i64 1, {self.least(self.intrinsic('smax.i64', 'i64', left), self.lanes)}")
        return self.emit(f"trunc i64 {self.plus(past, -1)} to i{self.lanes}")

    def as_flags(self, bits: str) -> Vector:
        return self.vector(f"bitcast i{self.lanes} {bits} to {self.vector_type(BOOL)}", BOOL)

    def trues(self, flags: Vector) -> str:
        bits = f"i{flags.lanes}"
        count = self.intrinsic(f"ctpop.{bits}", bits, [(bits, self.emit(f"bitcast {flags} to {bits}"))])
        return self.emit(f"zext {bits} {count} to i64")

    def put_kept(self, out: Argument, n: str, values: Vector, is_kept: Vector) -> None:
        """With AVX-512, a register at a time. LLVM's general intrinsic crashes on a longer vector."""
        lanes = 64 // values.dtype.itemsize
        for x, flags in zip(self.pieces(values, lanes), self.pieces(is_kept, lanes), strict=True):
            args = [(x.type, x.text), (x.type, x.text), (flags.type, flags.text)]
            packed = self.intrinsic(f"x86.avx512.mask.compress.{suffix(x.dtype, lanes)}", x.type, args)
            self.store_vector(self.at(out, n), x._replace(text=packed))
            n = self.plus(n, self.trues(flags))

    def vector_at(self, array: Argument, n: str, inside: Vector) -> Vector:
        """Its elements from `n`. Lanes that are not `inside` get 0."""
        dtype, start = array.lane_dtype, self.at(array, n)
        vector = self.vector_type(dtype)
        self.prefetch(start, str(_STREAMED), self.lanes * dtype.itemsize)
        args = [("ptr", start), ("i32", "1"), (inside.type, inside.text), (vector, "zeroinitializer")]
        found = self.intrinsic(f"masked.load.{suffix(dtype, self.lanes)}.p0", vector, args)
        return Vector(found, dtype, self.lanes)

    def gathered(self, table: Argument, places: Vector, inside: Vector) -> Vector:
        """As `found`, in the lanes that are `inside`. The others get 0."""
        ends = places, self.retyped(self.splat(table.last, I64), places.dtype)
        clipped = self.intrinsic(
            f"umin.{suffix(places.dtype, self.lanes)}", places.type, [(x.type, x.text) for x in ends]
        )
        pointers = self.emit(f"getelementptr {table.bits}, ptr {table.start}, {places.type} {clipped}")
        dtype, vector = table.lane_dtype, self.vector_type(table.lane_dtype)
        args = [(f"<{self.lanes} x ptr>", pointers), ("i32", "1"), (inside.type, inside.text)]
        name = f"masked.gather.{suffix(dtype, self.lanes)}.v{self.lanes}p0"
        return Vector(self.intrinsic(name, vector, [*args, (vector, "zeroinitializer")]), dtype, self.lanes)

    def look_up(self, count: str, places: Argument, table: Argument, out: Argument) -> None:
        def entry(n: str, unused: str) -> str:
            self.put(out, n, self.found(table, places, n))
            return unused

        self.streaming("0", count, [places, out], "0", entry)

    def bisect(self, count: str, *arrays: Argument) -> None:
        wanted, starts, stops, column, out = arrays

        def search(n: str) -> None:
            coming = self.index(starts, self.least(self.plus(n, 2 * AHEAD), starts.last))
            self.prefetch(self.at(column, coming), "0", _FETCHED // 2 * column.dtype.itemsize)
            key, first = self.index(wanted, n), self.index(starts, n)
            length = self.emit(f"sub i64 {self.index(stops, n)}, {first}")

            def halve(turn: str, low: str) -> str:
                left, half = (self.emit(f"lshr i64 {length}, {bits}") for bits in (turn, self.plus(turn, 1)))
                is_below = self.emit(f"icmp slt i64 {self.index(column, self.plus(low, half))}, {key}")
                return self.chosen(is_below, self.plus(low, self.emit(f"sub i64 {left}, {half}")), low)

            zeros = self.intrinsic("ctlz.i64", "i64", [("i64", length), ("i1", "false")])
            self.put_index(out, n, self.counting(self.emit(f"sub i64 64, {zeros}"), first, halve))

        self.each(count, search)

    def fill_runs(self, count: str, values: Argument, edges: Argument, out: Argument) -> None:
        def run(number: str) -> None:
            value = self.get(values, number)

            def entry(n: str, unused: str) -> str:
                self.put(out, n, value)
                return unused

            self.streaming(*self.run(edges, number), [], "0", entry)

        self.each(count, run)

    def copy_runs(self, count: str, *arrays: Argument) -> None:
        starts, places, edges, source, out = arrays

        def copy(n: str) -> None:
            coming = self.index(starts, self.least(self.plus(n, AHEAD), starts.last))
            self.prefetch(self.at(source, coming), "0", _FETCHED * source.dtype.itemsize)
            ends = [("ptr", self.at(x, self.index(at, n))) for x, at in ((out, places), (source, starts))]
            nbytes = self.emit(f"mul i64 {self.run(edges, n)[1]}, {out.dtype.itemsize}")
            self.intrinsic("memcpy.p0.p0.i64", "void", [*ends, ("i64", nbytes), ("i1", "false")])

        self.each(count, copy)

    def copy_kept(self, count: str, *arrays: Argument) -> None:
        """Every entry is copied, and the next one takes the place of any that is not kept."""
        starts, stops, chooser, columns, values, ends, new_columns, new_values = arrays

        def entry(n: str, kept: str) -> str:
            if chooser.dtype == BOOL:
                column = self.get(columns, n)
                is_kept = self.emit(f"icmp ne i8 {self.get(chooser, n)}, 0")
            else:
                column = self.found(chooser, columns, n)
                is_kept = self.emit(f"icmp sge {chooser.bits} {column}, 0")
            self.put(new_columns, kept, column)
            self.put(new_values, kept, self.get(values, n))
            return self.advanced(kept, is_kept)

        def several(first: str, length: str, n: str, kept: str) -> str:
            here, inside = self.plus(first, n), self.as_flags(self.lanes_below(length, n))
            found = self.vector_at(columns, here, inside)
            if chooser.dtype == BOOL:
                is_kept = self.retyped(self.vector_at(chooser, here, inside), BOOL)
            else:
                found = self.gathered(chooser, found, inside)
                is_kept = self.apply(Op.GREATER_EQUAL, BOOL, found, self.literal(0, found.dtype))
            is_kept = self.apply(Op.BITWISE_AND, BOOL, is_kept, inside)
            self.put_kept(new_columns, kept, found, is_kept)
            self.put_kept(new_values, kept, self.vector_at(values, here, inside), is_kept)
            return self.plus(kept, self.trues(is_kept))

        def run(number: str, kept: str) -> str:
            first = self.index(starts, number)
            length = self.emit(f"sub i64 {self.index(stops, number)}, {first}")
            if self.processor.avx512 and values.dtype.itemsize in (4, 8):
                kept = self.counting(length, kept, partial(several, first, length), _LANES)
            else:
                kept = self.streaming(first, length, [columns, values], kept, entry)
            self.put_index(ends, number, kept)
            return kept

        self.counting(count, "0", run)

    def sort_runs(self, count: str, *arrays: Argument) -> None:
        """An entry's place is the number of those that go before it, which is counted for many at once."""
        edges, keys, values, new_keys, new_values = arrays
        self.lanes, dtype = _RANKED_BYTES // keys.dtype.itemsize, keys.dtype
        zero, one = self.literal(0, dtype), self.literal(1, dtype)

        def run(number: str) -> None:
            first, length = self.run(edges, number)

            def several(start: str, nothing: Running) -> Running:
                here = self.plus(first, start)
                own = self.vector_at(keys, here, self.as_flags(self.lanes_below(length, start)))
                # How far each lane's entry comes after the one that it is compared with.
                distances = self.retyped(self.counter(start, "1"), dtype)

                def compare(n: str, running: Running) -> Running:
                    (ranks, after), key = running, self.splat(self.get(keys, self.plus(first, n)), dtype)
                    less, equal = (self.apply(op, BOOL, key, own) for op in (Op.LESS, Op.EQUAL))
                    tie = self.apply(Op.BITWISE_AND, BOOL, equal, self.apply(Op.GREATER, BOOL, after, zero))
                    is_before = self.apply(Op.BITWISE_OR, BOOL, less, tie)
                    ranks = self.select(is_before, self.apply(Op.ADD, dtype, ranks, one), ranks)
                    return [ranks, self.apply(Op.SUBTRACT, dtype, after, one)]

                def move(lane: str) -> None:
                    rank = self.emit(f"extractelement {ranks}, i64 {lane}")
                    place = self.plus(first, self.widened(rank, keys))
                    for source, out in (keys, new_keys), (values, new_values):
                        self.put(out, place, self.get(source, self.plus(here, lane)))

                ranks = self.loop(length, 1, [zero, distances], compare)[0]
                self.each(self.least(self.emit(f"sub i64 {length}, {start}"), self.lanes), move)
                return nothing

            is_short = self.emit(f"icmp sle i64 {length}, {LONGEST_SORTED}")
            self.loop(self.emit(f"select i1 {is_short}, i64 {length}, i64 0"), self.lanes, [], several)

        self.each(edges.last, run)

    def taken(self, counts: Argument, rows: Argument, n: str) -> str:
        """The count of an entry's row, which then goes up by one."""
        found = self.index(counts, row := self.clipped(counts, rows, n))
        self.put_index(counts, row, self.plus(found, 1))
        return found

    def count(self, count: str, rows: Argument, counts: Argument) -> None:
        self.streaming("0", count, [rows], "0", lambda n, _: self.taken(counts, rows, n))

    def deal(self, count: str, *arrays: Argument) -> None:
        rows, starts, columns, values, new_columns, new_values = arrays

        def entry(n: str, unused: str) -> str:
            later = self.least(self.plus(n, 2 * AHEAD), rows.last)
            coming = self.widened(self.found(starts, rows, later), starts)
            place = self.taken(starts, rows, n)
            for source, out in (columns, new_columns), (values, new_values):
                self.prefetch(self.at(out, coming), "0", 1)
                self.put(out, place, self.get(source, n))
            return unused

        self.streaming("0", count, [rows, columns, values], "0", entry)

    def merge_runs(self, count: str, *arrays: Argument) -> None:
        """It takes a turn for each entry of both runs. Those that are left at the end change nothing."""
        a_edges, b_edges, a, b, ends, columns, *places = arrays
        runs = a_edges.last
        spares = [self.index(edges, runs) for edges in (a_edges, b_edges)]

        def run(number: str, so_far: str) -> str:
            firsts, lengths = zip(*(self.run(edges, number) for edges in (a_edges, b_edges)), strict=True)
            stops = list(map(self.plus, firsts, lengths))

            def turn(_: str, running: Running) -> Running:
                found, *at = (each.text for each in running)
                are_left = [self.emit(f"icmp slt i64 {n}, {stop}") for n, stop in zip(at, stops, strict=True)]
                keys = [
                    self.chosen(are_left[k], self.index(x, at[k]), MAX_SIZE) for k, x in enumerate((a, b))
                ]
                least = self.least(*keys)
                self.put_index(columns, found, least)
                moved = [self.advanced(found, self.emit(f"or i1 {are_left[0]}, {are_left[1]}"))]
                for k in range(2):
                    is_least = self.emit(f"icmp sle i64 {keys[k]}, {keys[1 - k]}")
                    is_taken = self.emit(f"and i1 {are_left[k]}, {is_least}")
                    self.put_index(places[k], found, self.chosen(is_taken, at[k], spares[k]))
                    moved.append(self.advanced(at[k], is_taken))
                return [_Count(n, I64, 1) for n in moved]

            found = self.loop(self.plus(*lengths), 1, [_Count(n, I64, 1) for n in (so_far, *firsts)], turn)[0]
            self.put_index(ends, number, found.text)
            return found.text

        self.counting(runs, "0", run)
