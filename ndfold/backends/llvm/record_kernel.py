"""The LLVM IR of a segment that has many groups, and one state of several fields for each.

One element at a time, such a walk waits for a cache line for every field. Here each state is copied into a
record of 64-bit slots. Several elements merge at once if their labels differ. The bits are the same.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce

from ndfold.backends.llvm.instructions import Vector
from ndfold.backends.llvm.walk_kernel import WalkBuilder
from ndfold.backends.llvm.walk_launches import LINE, TOGETHER
from ndfold.backends.walks import Integer
from ndfold.ir.dtypes import BOOL, I64, U64, DType
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction

# The places of the coming elements' records wait in a ring. So no load waits for the place of an earlier
# store to be worked out, and there is time to fetch each record.
_RING = 4 * TOGETHER
_AHEAD = 2048  # how far ahead to fetch the elements, in bytes


class RecordBuilder(WalkBuilder):
    def built(self, name: str) -> str:
        self.places, self.clashes = (self.emit(f"alloca i64, i64 {_RING}, align 64") for _ in range(2))
        return super().built(name)

    def walk(self) -> None:
        self.repeat(self.words[0], partial(self._copy, True), TOGETHER)
        whole = self.integer("and", self.rows, -TOGETHER)
        self.repeat(str(_RING - TOGETHER), lambda row: self._locate(row, row), TOGETHER)
        self.repeat(whole, partial(self._merge_some, self.integer("sub", whole, TOGETHER)), TOGETHER)
        self._merge_singly(whole, self.integer("sub", self.rows, whole))
        self.repeat(self.words[0], partial(self._copy, False), TOGETHER)

    def _copy(self, inward: bool, first: Integer) -> None:
        """Move some groups' states into their records, or back. The last few overlap those before."""
        first = self.integer("smin", first, self.integer("sub", self.words[0], TOGETHER))
        homes = {self.body.field_of(self.body.code[n]): k for n, k in self.body.stores}
        dtypes = [each.dtype for each in self.body.identity]
        fields = [WalkBuilder.state(self, homes[n], n, dtype, first) for n, dtype in enumerate(dtypes)]
        records = [self.slot(self.integer("add", first, n), 0) for n in range(TOGETHER)]
        self.lanes = TOGETHER
        if inward:
            self._write(records, list(map(self.load_vector, fields, dtypes)))
        else:
            for field, value in zip(fields, self._read(records), strict=True):
                self.store_vector(field, value)
        self.lanes = 1

    def slot(self, group: Integer, field: int) -> str:
        return self.pointer(self.buffers[0], self.stepped(str(field), group, str(self.kernel.record)), I64)

    def state(self, tile: int | None, field: int, dtype: DType, offset: Integer) -> str:
        return self.slot(offset, field)

    def read(self, leaf: Instruction, row: Integer) -> Vector:
        """Its lanes are consecutive rows."""
        op, _, dtype, k = leaf
        if op is Op.COUNTER:
            k += len(self.kernel.spacing)
            start, step = self.integer("add", self.starts[k], self.corner[k]), self.strides[k][-1]
            return self.counter(self.stepped(start, row, step), step)
        if op is Op.TILE and self.kernel.down[k]:
            if self.lanes > 1:
                self.prefetch(self.place(k, row), str(_AHEAD), self.lanes * dtype.itemsize)
            return self.load_vector(self.place(k, row), dtype)
        return super().read(leaf, row)

    def _merge_some(self, last: Integer, start: Integer) -> None:
        coming = self.integer("add", start, _RING - TOGETHER)
        self._locate(self.integer("smin", coming, last), coming)
        if self.kernel.fetches_records:
            for record in self._records(self.integer("sub", coming, TOGETHER)):
                self.prefetch(record, "0", 8 * self.kernel.record)
        clashes = self.emit(f"load i64, ptr {self._in_ring(self.clashes, start)}")
        self.when(self.integer("within", clashes, 1), lambda: self._merge_at_once(start))
        self.when(clashes, lambda: self._merge_singly(start, str(TOGETHER)))

    def _merge_singly(self, start: Integer, count: Integer) -> None:
        self.repeat(count, lambda n: self.merge_row(self.integer("add", start, n)))

    def _in_ring(self, ring: str, row: Integer) -> str:
        return self.emit(f"getelementptr i64, ptr {ring}, i64 {self.integer('and', row, _RING - 1)}")

    def _locate(self, row: Integer, noted_as: Integer) -> None:
        """Note the records of some rows, and whether any two are the same."""
        self.lanes = TOGETHER
        groups = self._groups(row)
        turned = (
            self.shuffled(groups, [*range(n, TOGETHER), *range(n)]) for n in range(1, TOGETHER // 2 + 1)
        )
        same = reduce(
            partial(self.apply, Op.BITWISE_OR, BOOL), (self.apply(Op.EQUAL, BOOL, groups, x) for x in turned)
        )
        clashes = self.emit(f"zext i{TOGETHER} {self.emit(f'bitcast {same} to i{TOGETHER}')} to i64")
        self.lines.append(f"store i64 {clashes}, ptr {self._in_ring(self.clashes, noted_as)}")
        offsets = self.apply(Op.MULTIPLY, I64, groups, self.literal(8 * self.kernel.record, I64))
        addresses = self.apply(Op.ADD, I64, offsets, self.splat(self.buffers[0], I64))
        self.store_vector(self._in_ring(self.places, noted_as), addresses)
        self.lanes = 1

    def _records(self, row: Integer) -> list[str]:
        first = self._in_ring(self.places, row)
        return [self.emit(f"inttoptr i64 {self.word(first, str(n))} to ptr") for n in range(TOGETHER)]

    def _groups(self, row: Integer) -> Vector:
        """A label that is out of range gets one of the spare records, which follow the groups'."""
        label, first = (self.retyped(x, I64) for x in self._values(self.body.factors[0].args[:2], row))
        groups, count = self.apply(Op.SUBTRACT, I64, label, first), self.splat(self.words[0], I64)
        is_within = self.apply(Op.LESS, BOOL, groups._replace(dtype=U64), count._replace(dtype=U64))
        return self.select(is_within, groups, self.apply(Op.ADD, I64, count, self.lane_numbers()))

    def _merge_at_once(self, row: Integer) -> None:
        self.lanes, records = TOGETHER, self._records(row)
        self._write(records, self._merged(self._read(records), self._element(row)))
        self.lanes = 1

    def _lines(self, records: Sequence[str]) -> Iterator[tuple[slice, list[str]]]:
        """The slots in each cache line, and where that is in each record."""
        width = min(self.kernel.record, LINE)
        for first in range(0, self.kernel.record, width):
            pointers = [self.emit(f"getelementptr i64, ptr {record}, i64 {first}") for record in records]
            yield slice(first, first + width), pointers

    def _read(self, records: Sequence[str]) -> list[Vector]:
        slots = [x for part, at in self._lines(records) for x in self._loaded(at, part.stop - part.start)]
        return [self._from_slot(x, each.dtype) for x, each in zip(slots, self.body.identity, strict=False)]

    def _write(self, records: Sequence[str], state: Sequence[Vector]) -> None:
        slots = [*map(self._as_slot, state), *[self.literal(0, I64)] * (self.kernel.record - len(state))]
        for part, pointers in self._lines(records):
            self._store(pointers, slots[part])

    def _loaded(self, pointers: Sequence[str], width: int) -> list[Vector]:
        """A vector for each of so many slots, from a record for each lane."""
        records = [Vector(self.emit(f"load <{width} x i64>, ptr {p}, align 8"), I64, width) for p in pointers]

        def joined(some: Sequence[Vector]) -> Vector:
            if len(some) == 1:
                return some[0]
            a, b = joined(some[: len(some) // 2]), joined(some[len(some) // 2 :])
            return self.shuffled(a, range(2 * a.lanes), b.text)

        return self.transposed([joined(records[n::width]) for n in range(width)])

    def _store(self, pointers: Sequence[str], slots: Sequence[Vector]) -> None:
        for n, vector in enumerate(self.transposed(slots)):
            for pointer, record in zip(
                pointers[n :: len(slots)], self.pieces(vector, len(slots)), strict=True
            ):
                self.lines.append(f"store {record}, ptr {pointer}, align 8")

    def _bits(self, dtype: DType) -> str:
        return f"<{TOGETHER} x i{1 if dtype == BOOL else 8 * dtype.itemsize}>"

    def _from_slot(self, x: Vector, dtype: DType) -> Vector:
        bits = x.text if dtype.itemsize == 8 else self.emit(f"trunc {x} to {self._bits(dtype)}")
        return self.vector(f"bitcast {self._bits(dtype)} {bits} to {self.vector_type(dtype)}", dtype)

    def _as_slot(self, x: Vector) -> Vector:
        bits, widen = self._bits(x.dtype), "bitcast" if x.dtype.itemsize == 8 else "zext"
        return self.vector(
            f"{widen} {bits} {self.emit(f'bitcast {x} to {bits}')} to {self.vector_type(I64)}", I64
        )
