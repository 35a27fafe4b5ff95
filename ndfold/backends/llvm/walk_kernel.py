"""The LLVM IR of a walk. `walk_launches.arrange` lays out its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from ndfold.backends.fused_loop import tile_inputs
from ndfold.backends.llvm.functions import FunctionEmitter, Running, in_memory
from ndfold.backends.llvm.instructions import Processor, Vector, element_type
from ndfold.backends.llvm.walk_launches import TRANSPOSED, Spacing, WalkKernel
from ndfold.backends.walks import Integer, WalkAlgorithms
from ndfold.ir.dtypes import I64, DType
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction

_LANE, _ROW = -2, -1  # the last two of an operand's strides


class WalkBuilder(FunctionEmitter, WalkAlgorithms[Vector]):
    corner: list[Integer]  # where the strip starts in each tile and index
    width: Integer  # of the strip
    lane: Integer = "0"  # within the strip
    registers: Running  # the running state of a strip that is one vector, which every loop carries

    def __init__(self, kernel: WalkKernel, processor: Processor) -> None:
        super().__init__(kernel.lanes, processor)
        self.registers = []
        self.kernel, self.body, self.dtypes, slots = kernel, kernel.body, kernel.body.tile_dtypes, count()

        def arguments(many: int) -> list[Integer]:
            return [self.word("%arguments", str(next(slots))) for _ in range(many)]

        *self.lengths, self.across, self.rows, self.strip = arguments(kernel.outer + 3)
        self.strip, self.words = (
            str(kernel.lanes) if kernel.is_narrow else self.strip,
            arguments(kernel.words),
        )
        self.starts, self.ahead, self.strides = [], [], []
        if kernel.has_single_states:
            self.words[1:] = ["1"] * (kernel.words - 1)
        for down in kernel.down:
            base, offset, ahead, *strides = arguments(kernel.outer + 5)
            self.starts.append(self.integer("add", self.word("%bases", base), offset))
            self.ahead.append(ahead)
            self.strides.append(strides if down is None else [*strides[:_ROW], str(down)])
        self.fields = len(self.body.identity)
        base, *offsets = arguments(1 + self.fields + len(kernel.spacing))
        self.buffers = [self.integer("add", self.word("%bases", base), offset) for offset in offsets]
        self.scalars = arguments(kernel.scalars)

    def built(self, name: str) -> str:
        self.within_outer_loops(0, ["0"] * len(self.starts))
        return self.source(name)

    # Loops

    def within_outer_loops(self, loop: int, at: list[Integer]) -> None:
        if loop == self.kernel.outer:
            self.repeat(self.across, lambda first: self.walk_strip(at, first), self.strip)
        else:
            self.repeat(
                self.lengths[loop], lambda n: self.within_outer_loops(loop + 1, self.moved(at, loop, n))
            )

    def moved(self, at: Sequence[Integer], loop: int, n: Integer) -> list[Integer]:
        return [
            self.stepped(offset, n, strides[loop]) for offset, strides in zip(at, self.strides, strict=True)
        ]

    def stepped(self, start: Integer, n: Integer | int, stride: Integer) -> Integer:
        return self.integer("add", start, self.integer("mul", n, stride))

    def walk_strip(self, at: list[Integer], first: Integer) -> None:
        self.corner = self.moved(at, _LANE, first)
        self.width = self.integer("smin", self.strip, self.integer("sub", self.across, first))
        for k, _ in tile_inputs(self.body.code):
            self.stage(k, inward=True)
        self.registers = self._identity() if self.kernel.is_narrow and self.body.op is not Op.SEGMENT else []
        self.walk()
        self.registers = []
        for _, k in self.body.stores:
            self.stage(k, inward=False)

    def repeat(self, count: Integer, emit: Callable[[Integer], None], step: Integer | int = 1) -> None:
        def iterate(n: Integer, carried: Running) -> Running:
            self.registers = list(carried)
            emit(n)
            return self.registers

        self.registers = self.loop(count, step, self.registers, iterate)

    def when(self, flag: Integer, emit: Callable[[], None]) -> None:
        inside, after = self.name(), self.name()
        self.lines.append(f"br i1 {self.emit(f'icmp ne i64 {flag}, 0')}, label {inside}, label {after}")
        self.enter(inside)
        emit()
        self.lines.append(f"br label {after}")
        self.enter(after)

    def each_lane(self, emit: Callable[[], None]) -> None:
        def vector(lane: Integer) -> None:
            self.lane = lane
            emit()
            self.lane = "0"

        if self.kernel.is_narrow:
            emit()
        else:
            self.repeat(self.width, vector, self.kernel.lanes)

    # Values

    def integer(self, op: str, a: Integer | int, b: Integer | int) -> Integer:
        if op in ("smin", "smax"):
            return self.intrinsic(f"{op}.i64", "i64", [("i64", str(a)), ("i64", str(b))])
        if op == "within":
            return self.emit(f"zext i1 {self.emit(f'icmp ult i64 {a}, {b}')} to i64")
        return self.emit(f"{op} i64 {a}, {b}")

    def choose(self, flag: Integer, a: Vector, b: Vector) -> Vector:
        return self.vector(f"select i1 {self.emit(f'icmp ne i64 {flag}, 0')}, {a}, {b}", a.dtype)

    def shared(self, make: Callable[[], Vector]) -> Integer:
        self.lanes = 1
        value = self.emit(f"extractelement {self.retyped(make(), I64)}, i32 0")
        self.lanes = self.kernel.lanes
        return value

    def read(self, leaf: Instruction, row: Integer) -> Vector:
        op, _, dtype, k = leaf
        if op is Op.PARAMETER:
            return self.scalar(self.scalars[k], dtype)
        if op is Op.COUNTER:
            k += len(self.kernel.spacing)
            first = self.stepped(
                self.stepped(self.corner[k], row, self.strides[k][_ROW]), self.lane, self.strides[k][_LANE]
            )
            return self.counter(self.integer("add", self.starts[k], first), self.strides[k][_LANE])
        pointer = self.place(k, row)
        if self.kernel.spacing[k] is Spacing.SAME:
            return self.retyped(self.splat(self.load_one(pointer, dtype), in_memory(dtype)), dtype)
        if self.kernel.spacing[k] is Spacing.ADJACENT:
            self.prefetch(
                pointer, self.integer("mul", self.ahead[k], self.direction), self.lanes * dtype.itemsize
            )
        return self.load_vector(pointer, dtype)

    def write(self, tile: int, row: Integer, value: Vector) -> None:
        self.store_vector(self.place(tile, row), value)

    def load_state(self, tile: int | None, field: int, dtype: DType, offset: Integer) -> Vector:
        if self.registers and offset == self.running:
            return self.registers[field]
        return self.load_vector(self.state(tile, field, dtype, offset), dtype)

    def store_state(self, tile: int | None, field: int, offset: Integer, value: Vector) -> None:
        if self.registers and offset == self.running:
            self.registers[field] = value
        else:
            self.store_vector(self.state(tile, field, value.dtype, offset), value)

    # Memory

    def pointer(self, address: Integer, offset: Integer, dtype: DType) -> str:
        start = self.emit(f"inttoptr i64 {address} to ptr")
        return self.emit(f"getelementptr {element_type(in_memory(dtype))}, ptr {start}, i64 {offset}")

    def in_buffer(self, number: int, row: Integer, lane: Integer, dtype: DType) -> str:
        return self.pointer(self.buffers[number], self.stepped(lane, row, self.strip), dtype)

    def in_tile(self, k: int, row: Integer, lane: Integer) -> str:
        across = {Spacing.SAME: "0", Spacing.ADJACENT: "1"}.get(
            self.kernel.spacing[k], self.strides[k][_LANE]
        )
        offset = self.stepped(self.stepped(self.corner[k], row, self.strides[k][_ROW]), lane, across)
        return self.pointer(self.starts[k], offset, self.dtypes[k])

    def is_staged(self, k: int) -> bool:
        return self.kernel.spacing[k] in (Spacing.STAGED, Spacing.TRANSPOSED)

    def place(self, k: int, row: Integer) -> str:
        if self.is_staged(k):
            return self.in_buffer(self.fields + k, row, self.lane, self.dtypes[k])
        return self.in_tile(k, row, self.lane)

    def state(self, tile: int | None, field: int, dtype: DType, offset: Integer) -> str:
        if tile is None:
            return self.in_buffer(field, offset, self.lane, dtype)
        first = self.integer("add", self.corner[tile], self.lane)
        return self.pointer(self.starts[tile], self.integer("add", first, offset), dtype)

    def load_one(self, pointer: str, dtype: DType) -> str:
        return self.emit(f"load {element_type(in_memory(dtype))}, ptr {pointer}, align 1")

    # Staging: a strip of a tile whose lanes lie apart is copied to or from a buffer where they are adjacent.

    def stage(self, k: int, inward: bool) -> None:
        if not self.is_staged(k):
            return
        start, rows, dtype = "0", self.rows, self.dtypes[k]
        if not inward and self.body.walks[0].attr.skips_ends:  # the other rows may be no part of the tile
            _, after, first, stop = self.words
            start, rows = (
                self.integer("sub", first, after),
                self.integer("smax", self.integer("sub", stop, first), 0),
            )
        done = "0"
        if self.kernel.spacing[k] is Spacing.TRANSPOSED:
            done = self.integer("and", rows, -TRANSPOSED)
            for lane in range(0, self.kernel.lanes, TRANSPOSED):
                square = partial(self.stage_square, k, inward, lane, start)
                self.repeat(done, square, TRANSPOSED)

        def copy(row: Integer, lane: Integer) -> None:
            ends = self.in_tile(k, row, lane), self.in_buffer(self.fields + k, row, lane, dtype)
            source, target = ends if inward else reversed(ends)
            value = self.load_one(source, dtype)
            self.lines.append(f"store {element_type(in_memory(dtype))} {value}, ptr {target}, align 1")

        self.repeat(
            self.integer("sub", rows, done),
            lambda n: self.repeat(
                self.strip, partial(copy, self.integer("add", self.integer("add", start, done), n))
            ),
        )

    def stage_square(self, k: int, inward: bool, first_lane: int, start: Integer, past: Integer) -> None:
        first_row = self.integer("add", start, past)
        self.lanes, dtype, side = TRANSPOSED, in_memory(self.dtypes[k]), range(TRANSPOSED)
        # In a walk backwards, the square's last row has the lowest address.
        down = self.strides[k][_ROW]
        lowest = self.stepped(first_row, self.integer("smin", down, 0), str(1 - TRANSPOSED))
        in_tile = [self.in_tile(k, lowest, str(first_lane + n)) for n in side]
        in_buffer = [
            self.in_buffer(self.fields + k, self.stepped(lowest, n, down), str(first_lane), dtype)
            for n in side
        ]
        sources, targets = (in_tile, in_buffer) if inward else (in_buffer, in_tile)
        vectors = self.transposed([self.load_vector(pointer, dtype) for pointer in sources])
        for pointer, vector in zip(targets, vectors, strict=True):
            self.store_vector(pointer, vector)
        self.lanes = self.kernel.lanes

    def transposed(self, rows: Sequence[Vector]) -> list[Vector]:
        """Vectors that are squares side by side, with each square transposed."""
        vectors, lanes, half = list(rows), rows[0].lanes, len(rows)
        while half := half // 2:  # swap the two off-diagonal quarters of each square of twice this side
            for a in (n for n in range(len(rows)) if not n & half):
                low = [n + lanes - half if n & half else n for n in range(lanes)]
                pair = vectors[a], vectors[a + half].text
                vectors[a] = self.shuffled(pair[0], low, pair[1])
                vectors[a + half] = self.shuffled(pair[0], [n + half for n in low], pair[1])
        return vectors
