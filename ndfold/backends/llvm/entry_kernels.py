"""The LLVM IR of the `EntryLoops`. A kernel's bases are the address and the length of each vector.

None of them branches on an entry, since a processor could not predict that.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ndfold.backends.entry_loops import LONGEST_SORTED
from ndfold.backends.llvm.functions import FunctionEmitter, Running
from ndfold.backends.llvm.instructions import Processor, Vector
from ndfold.ir.dtypes import BOOL, I64, DType
from ndfold.ir.indexing import MAX_SIZE

_LANES = 16  # keys that are compared at once, which gives an i16
_UNROLLED = 8  # entries in a turn of a loop
_STREAMED = 2048  # how far ahead to fetch what is read in order, in bytes
_AHEAD, _FETCHED = 8, 256  # the start of a run is fetched so many runs early, and so many bytes of it


class EntryKernel(NamedTuple):
    loop: str  # the name of the method
    dtypes: tuple[DType, ...]

    def source(self, name: str, processor: Processor) -> str:
        builder = _EntryBuilder(_LANES, processor)
        words = [builder.word("%bases", str(n)) for n in range(2 * len(self.dtypes))]
        starts = [builder.emit(f"inttoptr i64 {address} to ptr") for address in words[::2]]
        lasts = [builder.plus(length, -1) for length in words[1::2]]
        getattr(builder, self.loop)(words[1], *map(_Array, starts, lasts, self.dtypes))
        return builder.source(name)


class _Array(NamedTuple):
    start: str
    last: str  # the index of its last element
    dtype: DType

    @property
    def bits(self) -> str:
        """Values are only moved, so each is an integer of its size."""
        return f"i{8 * self.dtype.itemsize}"


class _Count(Vector):
    type = "i64"


class _EntryBuilder(FunctionEmitter):
    def at(self, array: _Array, n: str) -> str:
        return self.emit(f"getelementptr {array.bits}, ptr {array.start}, i64 {n}")

    def get(self, array: _Array, n: str) -> str:
        return self.emit(f"load {array.bits}, ptr {self.at(array, n)}, align 1")

    def put(self, array: _Array, n: str, value: str) -> None:
        self.lines.append(f"store {array.bits} {value}, ptr {self.at(array, n)}, align 1")

    def index(self, array: _Array, n: str) -> str:
        found, widen = self.get(array, n), "sext" if array.dtype.kind == "i" else "zext"
        return found if array.bits == "i64" else self.emit(f"{widen} {array.bits} {found} to i64")

    def found(self, table: _Array, places: _Array, n: str) -> str:
        """The places may be a user's, who can change them after their check. So they are clipped."""
        ends = [("i64", self.index(places, n)), ("i64", table.last)]
        return self.get(table, self.intrinsic("umin.i64", "i64", ends))

    def put_index(self, array: _Array, n: str, index: str) -> None:
        self.put(array, n, index if array.bits == "i64" else self.emit(f"trunc i64 {index} to {array.bits}"))

    def plus(self, a: str, b: str | int) -> str:
        return self.emit(f"add i64 {a}, {b}")

    def run(self, edges: _Array, n: str) -> tuple[str, str]:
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
        self, first: str, count: str, read: Sequence[_Array], start: str, turn: Callable[[str, str], str]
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

    def look_up(self, count: str, places: _Array, table: _Array, out: _Array) -> None:
        def entry(n: str, unused: str) -> str:
            self.put(out, n, self.found(table, places, n))
            return unused

        self.streaming("0", count, [places, out], "0", entry)

    def copy_runs(self, count: str, starts: _Array, edges: _Array, source: _Array, out: _Array) -> None:
        def copy(n: str) -> None:
            later = [("i64", self.plus(n, _AHEAD)), ("i64", starts.last)]
            coming = self.index(starts, self.intrinsic("smin.i64", "i64", later))
            self.prefetch(self.at(source, coming), "0", _FETCHED)
            first, length = self.run(edges, n)
            ends = [("ptr", self.at(out, first)), ("ptr", self.at(source, self.index(starts, n)))]
            nbytes = self.emit(f"mul i64 {length}, {out.dtype.itemsize}")
            self.intrinsic("memcpy.p0.p0.i64", "void", [*ends, ("i64", nbytes), ("i1", "false")])

        self.each(count, copy)

    def copy_kept(self, count: str, *arrays: _Array) -> None:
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
            return self.plus(kept, self.emit(f"zext i1 {is_kept} to i64"))

        def run(number: str, kept: str) -> str:
            first = self.index(starts, number)
            length = self.emit(f"sub i64 {self.index(stops, number)}, {first}")
            kept = self.streaming(first, length, [columns, values], kept, entry)
            self.put_index(ends, number, kept)
            return kept

        self.counting(count, "0", run)

    def sort_runs(self, count: str, *arrays: _Array) -> None:
        """An entry's place is the number of those that go before it, which are counted in vectors."""
        edges, keys, values, new_keys, new_values = arrays
        vector, flags = self.vector_type(keys.dtype), self.vector_type(BOOL)

        def lanes_below(stop: str, start: str) -> str:
            """As the bits of an integer."""
            left = [("i64", self.emit(f"sub i64 {stop}, {start}")), ("i64", "0")]
            left = [("i64", self.intrinsic("smax.i64", "i64", left)), ("i64", str(_LANES))]
            past = self.emit(f"shl i64 1, {self.intrinsic('smin.i64', 'i64', left)}")
            return self.emit(f"trunc i64 {self.plus(past, -1)} to i16")

        def run(number: str) -> None:
            first, length = self.run(edges, number)

            def place(n: str) -> None:
                key = self.get(keys, self.plus(first, n))

                def passed(start: str, so_far: str) -> str:
                    inside, own = lanes_below(length, start), self.splat(key, keys.dtype)
                    mask = self.emit(f"bitcast i16 {inside} to {flags}")
                    where = [("ptr", self.at(keys, self.plus(first, start))), ("i32", "1"), (flags, mask)]
                    others = self.intrinsic(
                        f"masked.load.v{_LANES}{keys.bits}.p0", vector, [*where, (vector, own.text)]
                    )
                    less, equal = (
                        self.emit(f"bitcast {flags} {self.emit(f'icmp {how} {own}, {others}')} to i16")
                        for how in ("sgt", "eq")
                    )
                    earlier = self.emit(f"and i16 {equal}, {lanes_below(n, start)}")
                    before = self.emit(f"or i16 {less}, {earlier}")
                    count = self.intrinsic("ctpop.i16", "i16", [("i16", before)])
                    return self.plus(so_far, self.emit(f"zext i16 {count} to i64"))

                found = self.counting(length, first, passed, _LANES)
                self.put(new_keys, found, key)
                self.put(new_values, found, self.get(values, self.plus(first, n)))

            is_short = self.emit(f"icmp sle i64 {length}, {LONGEST_SORTED}")
            self.each(self.emit(f"select i1 {is_short}, i64 {length}, i64 0"), place)

        self.each(edges.last, run)

    def deal(self, count: str, *arrays: _Array) -> None:
        rows, starts, columns, values, new_columns, new_values = arrays

        def entry(n: str, unused: str) -> str:
            later = [("i64", self.plus(n, 2 * _AHEAD)), ("i64", rows.last)]
            coming = self.index(starts, self.index(rows, self.intrinsic("smin.i64", "i64", later)))
            place = self.index(starts, row := self.index(rows, n))
            self.put_index(starts, row, self.plus(place, 1))
            for source, out in (columns, new_columns), (values, new_values):
                self.prefetch(self.at(out, coming), "0", 1)
                self.put(out, place, self.get(source, n))
            return unused

        self.streaming("0", count, [rows, columns, values], "0", entry)

    def merge_runs(self, count: str, *arrays: _Array) -> None:
        """It takes a turn for each entry of both runs. Those that are left at the end change nothing."""
        a_edges, b_edges, a, b, ends, columns, *places = arrays
        runs = a_edges.last
        spares = [self.index(edges, runs) for edges in (a_edges, b_edges)]

        def chosen(flag: str, x: str, y: str | int) -> str:
            return self.emit(f"select i1 {flag}, i64 {x}, i64 {y}, !unpredictable !{{}}")

        def advanced(n: str, flag: str) -> Vector:
            return _Count(self.plus(n, self.emit(f"zext i1 {flag} to i64")), I64, 1)

        def run(number: str, so_far: str) -> str:
            firsts, lengths = zip(*(self.run(edges, number) for edges in (a_edges, b_edges)), strict=True)
            stops = list(map(self.plus, firsts, lengths))

            def turn(_: str, running: Running) -> Running:
                found, *at = (each.text for each in running)
                are_left = [self.emit(f"icmp slt i64 {n}, {stop}") for n, stop in zip(at, stops, strict=True)]
                keys = [chosen(are_left[k], self.index(x, at[k]), MAX_SIZE) for k, x in enumerate((a, b))]
                least = self.intrinsic("smin.i64", "i64", [("i64", key) for key in keys])
                self.put_index(columns, found, least)
                moved = [advanced(found, self.emit(f"or i1 {are_left[0]}, {are_left[1]}"))]
                for k in range(2):
                    is_least = self.emit(f"icmp sle i64 {keys[k]}, {keys[1 - k]}")
                    is_taken = self.emit(f"and i1 {are_left[k]}, {is_least}")
                    self.put_index(places[k], found, chosen(is_taken, at[k], spares[k]))
                    moved.append(advanced(at[k], is_taken))
                return moved

            found = self.loop(self.plus(*lengths), 1, [_Count(n, I64, 1) for n in (so_far, *firsts)], turn)[0]
            self.put_index(ends, number, found.text)
            return found.text

        self.counting(runs, "0", run)
