"""The part of a kernel that steps through its tiles: arguments, loops, loads and stores.

`loop_nest.arrange` lays out the arguments: the loops' lengths; for each tile and then each index, its
base, its offset, how far ahead to fetch and a stride for each loop; and the scalars' bits.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import count

from ndfold.backends.llvm.functions import FunctionEmitter, Running, in_memory
from ndfold.backends.llvm.instructions import Processor, Vector, element_type, suffix
from ndfold.backends.llvm.loop_nest import ADJACENT, BACKWARD, SAME, SCATTERED, LLVMKernel
from ndfold.ir.dtypes import BOOL, I64, DType, real
from ndfold.ir.ops import Op

Offsets = list[str]  # for each tile, in elements, and then for each index
Mask = Vector | None  # which lanes count, at the end of a row


def _flags(values: list[bool]) -> tuple[str, str]:
    """A constant mask, as an argument."""
    return f"<{len(values)} x i1>", f"<{', '.join(f'i1 {int(each)}' for each in values)}>"


class LoopEmitter(FunctionEmitter):
    def __init__(self, kernel: LLVMKernel, processor: Processor) -> None:
        super().__init__(kernel.lanes, processor)
        self.kernel = kernel
        self.lane = kernel.kept + kernel.reduced  # the number of the loop across lanes
        slots = count()

        def argument() -> str:
            return self.word("%arguments", str(next(slots)))

        self.lengths = [argument() for _ in range(self.lane + 1)]
        self.starts, self.ahead, self.strides = [], [], []
        for k in range(len(kernel.spacing) + kernel.indices):
            is_tile = k < len(kernel.spacing)
            start = self.emit(f"add i64 {self.word('%bases', argument())}, {argument()}")
            self.starts.append(self.emit(f"inttoptr i64 {start} to ptr") if is_tile else start)
            self.ahead.append(argument())
            self.strides.append([argument() for _ in self.lengths])
            if is_tile and kernel.spacing[k] != SCATTERED:
                self.strides[k][self.lane] = str(kernel.spacing[k])
        self.scalars = [argument() for _ in range(kernel.scalars)]

    # Loops

    def advanced(self, at: Offsets, loop: int, i: str) -> Offsets:
        moves = [self.emit(f"mul i64 {i}, {strides[loop]}") for strides in self.strides]
        return [self.emit(f"add i64 {offset}, {move}") for offset, move in zip(at, moves, strict=True)]

    def nest(
        self, loops: range, at: Offsets, running: Running, inner: Callable[[Offsets, Running], Running]
    ) -> Running:
        if not loops:
            return inner(at, running)

        def iterate(i: str, carried: Running) -> Running:
            return self.nest(loops[1:], self.advanced(at, loops[0], i), carried, inner)

        return self.loop(self.lengths[loops[0]], 1, running, iterate)

    def across_lanes(
        self, at: Offsets, running: Running, inner: Callable[[Offsets, Running, Mask], Running]
    ) -> Running:
        """The loop across lanes: whole iterations, and then masked vectors for what is left."""
        length, width = self.lengths[self.lane], self.kernel.iteration_lanes
        whole, left = self.emit(f"and i64 {length}, {-width}"), self.emit(f"and i64 {length}, {width - 1}")
        running = self.loop(
            whole, width, running, lambda i, r: inner(self.advanced(at, self.lane, i), r, None)
        )

        def masked(i: str, carried: Running) -> Running:
            mask = self.apply(
                Op.LESS, BOOL, self.lane_numbers(), self.splat(self.emit(f"sub i64 {left}, {i}"), I64)
            )
            return inner(self.advanced(at, self.lane, self.emit(f"add i64 {whole}, {i}")), carried, mask)

        return running if width == 1 else self.loop(left, self.lanes, running, masked)

    def index(self, number: int, at: Offsets) -> Vector:
        k = len(self.kernel.spacing) + number
        return self.counter(self.emit(f"add i64 {self.starts[k]}, {at[k]}"), self.strides[k][self.lane])

    # Memory

    def pointer(self, k: int, offset: str, dtype: DType) -> str:
        return self.emit(f"getelementptr {element_type(dtype)}, ptr {self.starts[k]}, i64 {offset}")

    def masked(self, k: int, pointer: str, dtype: DType, mask: Mask) -> tuple[str, list[tuple[str, str]]]:
        """The end of a masked intrinsic's name, and its arguments that say where to go."""
        where, end = ("ptr", pointer), "p0"
        if self.kernel.spacing[k] != ADJACENT:
            steps = self.lane_steps(self.strides[k][self.lane])
            pointers = self.emit(f"getelementptr {element_type(dtype)}, ptr {pointer}, {steps}")
            where, end = (f"<{self.lanes} x ptr>", pointers), f"v{self.lanes}p0"
        lanes = mask or self.literal(True, BOOL)
        moved = real(dtype) if dtype.kind == "c" else dtype
        return f"{suffix(moved, self.lanes)}.{end}", [where, ("i32", "1"), (lanes.type, lanes.text)]

    def load(self, k: int, offset: str, dtype: DType, mask: Mask) -> Vector:
        if dtype.kind == "c":
            return self.from_parts(self.load_parts(k, self.pointer(k, offset, dtype), dtype, mask), dtype)
        stored, spacing = in_memory(dtype), self.kernel.spacing[k]
        pointer, vector = self.pointer(k, offset, stored), self.vector_type(stored)
        if spacing == SAME or self.lanes == 1:
            value = self.splat(self.emit(f"load {element_type(stored)}, ptr {pointer}, align 1"), stored)
            return self.retyped(value, dtype)
        if spacing != SCATTERED:
            self.prefetch(pointer, self.ahead[k], self.lanes * abs(spacing) * dtype.itemsize)
        if spacing == ADJACENT and mask is None:
            return self.load_vector(pointer, dtype)
        if spacing == BACKWARD and mask is None:
            lowest = self.emit(f"getelementptr {element_type(stored)}, ptr {pointer}, i64 {1 - self.lanes}")
            return self.shuffled(self.load_vector(lowest, dtype), range(self.lanes)[::-1])
        if spacing != SCATTERED and mask is None:
            return self.retyped(self.spaced(pointer, spacing, stored), dtype)
        end, args = self.masked(k, pointer, stored, mask)
        name = "load" if spacing == ADJACENT else "gather"
        text = self.intrinsic(f"masked.{name}.{end}", vector, [*args, (vector, "zeroinitializer")])
        return self.retyped(Vector(text, stored, self.lanes), dtype)

    def load_parts(self, k: int, pointer: str, dtype: DType, mask: Mask) -> list[Vector]:
        part, spacing = real(dtype), self.kernel.spacing[k]
        if spacing == SAME or self.lanes == 1:
            loads = (
                f"load {element_type(part)}, ptr {at}, align 1" for at in self.part_pointers(pointer, part)
            )
            return [self.splat(self.emit(load), part) for load in loads]
        both = Vector("zeroinitializer", part, 2 * self.lanes)
        if spacing == ADJACENT:
            self.prefetch(pointer, self.ahead[k], self.lanes * dtype.itemsize)
            end, args = self.masked_pairs(pointer, part, mask)
            both = both._replace(
                text=self.intrinsic(f"masked.load.{end}", both.type, [*args, (both.type, both.text)])
            )
            return [self.shuffled(both, range(n, both.lanes, 2)) for n in range(2)]
        vector, found = self.vector_type(part), []
        for at in self.part_pointers(pointer, part):
            end, args = self.masked(k, at, dtype, mask)
            text = self.intrinsic(f"masked.gather.{end}", vector, [*args, (vector, "zeroinitializer")])
            found.append(Vector(text, part, self.lanes))
        return found

    def store_parts(self, k: int, pointer: str, value: Vector, mask: Mask) -> None:
        (x, y), spacing = self.parts(value), self.kernel.spacing[k]
        if spacing == ADJACENT:
            both = self.shuffled(x, [i // 2 + i % 2 * self.lanes for i in range(2 * self.lanes)], y.text)
            end, args = self.masked_pairs(pointer, x.dtype, mask)
            self.intrinsic(f"masked.store.{end}", "void", [(both.type, both.text), *args])
            return
        for at, part in zip(self.part_pointers(pointer, x.dtype), (x, y), strict=True):
            end, args = self.masked(k, at, value.dtype, mask)
            self.intrinsic(f"masked.scatter.{end}", "void", [(part.type, part.text), *args])

    def part_pointers(self, pointer: str, part: DType) -> list[str]:
        return [pointer, self.emit(f"getelementptr {element_type(part)}, ptr {pointer}, i64 1")]

    def masked_pairs(self, pointer: str, part: DType, mask: Mask) -> tuple[str, list[tuple[str, str]]]:
        """As `masked`, for both parts of adjacent complex values."""
        lanes = self.shuffled(mask or self.literal(True, BOOL), [i // 2 for i in range(2 * self.lanes)])
        return f"{suffix(part, lanes.lanes)}.p0", [("ptr", pointer), ("i32", "1"), (lanes.type, lanes.text)]

    def spaced(self, pointer: str, stride: int, dtype: DType) -> Vector:
        """Load values with their gaps, but nothing past the last, and shuffle the gaps out."""
        wanted, lanes = range(0, self.lanes * stride, stride), self.lanes * stride
        run, flags = f"<{lanes} x {element_type(dtype)}>", _flags([i <= wanted[-1] for i in range(lanes)])
        args = [("ptr", pointer), ("i32", "1"), flags, (run, "poison")]
        text = self.intrinsic(f"masked.load.{suffix(dtype, lanes)}.p0", run, args)
        return self.shuffled(Vector(text, dtype, lanes), wanted)

    def store_spaced(self, pointer: str, stride: int, value: Vector) -> None:
        """Shuffle gaps in between the values, and leave the memory in those as it is."""
        lanes = range(self.lanes * stride)
        run = self.shuffled(value, [i // stride for i in lanes])
        flags = _flags([not i % stride for i in lanes])
        args = [(run.type, run.text), ("ptr", pointer), ("i32", "1"), flags]
        self.intrinsic(f"masked.store.{suffix(run.dtype, run.lanes)}.p0", "void", args)

    def store(self, k: int, offset: str, value: Vector, mask: Mask) -> None:
        value, spacing = self.retyped(value, in_memory(value.dtype)), self.kernel.spacing[k]
        pointer = self.pointer(k, offset, value.dtype)
        if value.dtype.kind == "c":
            self.store_parts(k, pointer, value, mask)
        elif spacing == SAME or self.lanes == 1:
            first = self.emit(f"extractelement {value}, i32 0")
            self.lines.append(f"store {element_type(value.dtype)} {first}, ptr {pointer}, align 1")
        elif spacing == ADJACENT and mask is None:
            self.store_vector(pointer, value)
        elif ADJACENT < spacing < SCATTERED and mask is None:
            self.store_spaced(pointer, spacing, value)
        else:
            end, args = self.masked(k, pointer, value.dtype, mask)
            name = "store" if spacing == ADJACENT else "scatter"
            self.intrinsic(f"masked.{name}.{end}", "void", [(value.type, value.text), *args])
