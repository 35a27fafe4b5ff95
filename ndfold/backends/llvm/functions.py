"""What every kernel is made of. Each is a function ``void name(i64* arguments, i64* bases)``."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ndfold.backends import float_division
from ndfold.backends.llvm.instructions import LLVMEmitter, Vector, element_type, suffix
from ndfold.backends.trigonometry import LIMIT, WITHIN_LIMIT
from ndfold.ir.dtypes import BOOL, I64, DType, unsigned
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction

Running = list[Vector]  # the values that a loop carries from one iteration to the next

_CACHE_LINE = 64


def in_memory(dtype: DType) -> DType:
    return unsigned(dtype) if dtype == BOOL else dtype


class FunctionEmitter(LLVMEmitter):
    block = "%entry"  # the basic block that is being filled

    def source(self, name: str) -> str:
        head = f"define void @{name}(ptr noalias %arguments, ptr noalias %bases) nounwind #0 {{"
        # Without these, LLVM halves 512-bit vectors on the processors that prefer that by default.
        attributes = 'attributes #0 = { "min-legal-vector-width"="512" }'
        return "\n".join(
            [*sorted(self.declarations), head, "entry:", *self.lines, "ret void", "}", attributes]
        )

    def word(self, table: str, slot: str) -> str:
        return self.emit(f"load i64, ptr {self.emit(f'getelementptr i64, ptr {table}, i64 {slot}')}")

    def scalar(self, word: str, dtype: DType) -> Vector:
        bits = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
        value = word if bits == "i64" else self.emit(f"trunc i64 {word} to {bits}")
        return self.splat(self.emit(f"bitcast {bits} {value} to {element_type(dtype)}"), dtype)

    def loop(
        self, stop: str, step: str | int, running: Running, iterate: Callable[[str, Running], Running]
    ) -> Running:
        """``for i in range(0, stop, step): running = iterate(i, running)``."""
        before, (inside, after, i) = self.block, (self.name() for _ in range(3))
        carried = [value._replace(text=self.name()) for value in running]
        self.lines.append(f"br i1 {self.emit(f'icmp sgt i64 {stop}, 0')}, label {inside}, label {after}")
        self.enter(inside)
        top = len(self.lines)
        updated = iterate(i, carried)
        following = self.emit(f"add nuw nsw i64 {i}, {step}")
        self.lines.append(
            f"br i1 {self.emit(f'icmp slt i64 {following}, {stop}')}, label {inside}, label {after}"
        )
        merges = [
            f"phi {a.type} [{a.text}, {before}], [{b.text}, {self.block}]"
            for a, b in zip(running, updated, strict=True)
        ]
        self.lines[top:top] = [
            f"{i} = phi i64 [0, {before}], [{following}, {self.block}]",
            *(f"{value.text} = {merge}" for value, merge in zip(carried, merges, strict=True)),
        ]
        self.enter(after)
        return [value._replace(text=self.emit(merge)) for value, merge in zip(running, merges, strict=True)]

    def enter(self, block: str) -> None:
        self.block = block
        self.lines.append(f"{block[1:]}:")

    def elementwise(self, instruction: Instruction, args: Sequence[Vector]) -> Vector:
        if instruction.op in WITHIN_LIMIT:
            return self._periodic(instruction.op, args[0])
        if instruction.op is Op.FMOD:
            return self._fmod(*args)
        return super().elementwise(instruction, args)

    def _periodic(self, op: Op, x: Vector) -> Vector:
        """sin, cos or tan, by a polynomial as far as its limit."""
        element, size = element_type(x.dtype), self.apply(Op.ABSOLUTE, x.dtype, x)
        return self._mended(
            self.inline(WITHIN_LIMIT[op], [x])[0],
            self.apply(Op.GREATER, BOOL, size, self.literal(LIMIT, x.dtype)),
            lambda given: self.intrinsic(f"{op}.f{8 * x.dtype.itemsize}", element, [(element, given)]),
            x,
        )

    def _fmod(self, a: Vector, b: Vector) -> Vector:
        """One fused multiply-add gives it exactly, wherever the quotient has no more bits than a float."""
        quotient, divisor, dividend, is_far = self.inline(float_division.fmod_terms, [a, b])
        terms = [(a.type, each.text) for each in (quotient, divisor, dividend)]
        rest = a._replace(text=self.intrinsic(f"fma.{suffix(a.dtype, a.lanes)}", a.type, terms))
        [near] = self.inline(float_division.fmod_from, [rest, a, b])
        return self._mended(
            near, is_far, lambda x, y: self.emit(f"frem {element_type(a.dtype)} {x}, {y}"), a, b
        )

    def _mended(self, near: Vector, is_far: Vector, exactly: Callable[..., str], *args: Vector) -> Vector:
        """`near`, unless some lane `is_far`. Then a loop asks the C library, one lane at a time."""
        lanes, element = near.lanes, element_type(near.dtype)
        any_far = self.emit(f"icmp ne i{lanes} {self.emit(f'bitcast {is_far} to i{lanes}')}, 0")

        def ask(lane: str, found: Running) -> Running:
            answer = exactly(*(self.emit(f"extractelement {x}, i64 {lane}") for x in args))
            return [self.vector(f"insertelement {found[0]}, {element} {answer}, i64 {lane}", near.dtype)]

        [far] = self.loop(self.emit(f"select i1 {any_far}, i64 {lanes}, i64 0"), 1, [near], ask)
        return self.select(is_far, far, near)  # so that no lane's bits depend on its neighbours

    def lane_numbers(self) -> Vector:
        return Vector(f"<{', '.join(f'i64 {lane}' for lane in range(self.lanes))}>", I64, self.lanes)

    def lane_steps(self, stride: str) -> Vector:
        return self.apply(Op.MULTIPLY, I64, self.lane_numbers(), self.splat(stride, I64))

    def counter(self, first: str, stride: str) -> Vector:
        return self.apply(Op.ADD, I64, self.splat(first, I64), self.lane_steps(stride))

    def prefetch(self, pointer: str, distance: str, nbytes: int) -> None:
        ahead = self.emit(f"getelementptr i8, ptr {pointer}, i64 {distance}")
        for offset in range(0, nbytes, _CACHE_LINE):
            line = self.emit(f"getelementptr i8, ptr {ahead}, i64 {offset}")
            self.intrinsic("prefetch.p0", "void", [("ptr", line), ("i32", "0"), ("i32", "3"), ("i32", "1")])

    def load_vector(self, pointer: str, dtype: DType) -> Vector:
        stored = in_memory(dtype)
        return self.retyped(
            self.vector(f"load {self.vector_type(stored)}, ptr {pointer}, align 1", stored), dtype
        )

    def store_vector(self, pointer: str, value: Vector) -> None:
        self.lines.append(f"store {self.retyped(value, in_memory(value.dtype))}, ptr {pointer}, align 1")

    def retyped(self, value: Vector, dtype: DType) -> Vector:
        return value if value.dtype == dtype else self.apply(Op.CAST, dtype, value)
