"""The LLVM IR of one kernel: ``void name(i64* arguments, i64* bases)``.

`loops.arrange` lays out the arguments: the loops' lengths; for each tile and then each index,
its base, its offset and a stride for each loop; and the scalars' bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

from ndfold.backends.llvm.instructions import Emitter, Vector, element_type, literal, suffix, vector_type
from ndfold.backends.llvm.loops import ADJACENT, LANES, SAME, Kernel
from ndfold.expr.dtypes import BOOL, F32, F64, I64, DType, unsigned
from ndfold.expr.folds import FOLDS
from ndfold.expr.program import Instruction

Offsets = list[str]  # for each tile, in elements, and then for each index
Running = list[Vector]  # the parts of every fold
Mask = Vector | None  # which lanes count, in the last vector of a row

_LANE_NUMBERS = Vector(f"<{', '.join(f'i64 {lane}' for lane in range(LANES))}>", I64)

# How far ahead to fetch, in bytes. The processor's own prefetcher is a tenth slower, and more so
# when a fold goes down columns, a band of rows at a time.
_AHEAD, _AHEAD_IN_ROWS, _BAND = 4096, 512, 4


def kernel_source(kernel: Kernel, name: str, has_half: bool) -> str:
    builder = _Builder(kernel, has_half)
    builder.build()
    head = f"define void @{name}(ptr noalias %arguments, ptr noalias %bases) nounwind #0 {{"
    # Without these, LLVM halves 512-bit vectors on the processors that prefer that by default.
    attributes = 'attributes #0 = { "min-legal-vector-width"="512" }'
    return "\n".join(
        [*sorted(builder.declarations), head, "entry:", *builder.lines, "ret void", "}", attributes]
    )


def _in_memory(dtype: DType) -> DType:
    return unsigned(dtype) if dtype == BOOL else dtype


class _Builder(Emitter):
    def __init__(self, kernel: Kernel, has_half: bool) -> None:
        super().__init__(has_half)
        self.kernel, self.block = kernel, "%entry"
        self.lane = kernel.kept + kernel.reduced  # the number of the loop across lanes
        slots = count()

        def argument() -> str:
            return self.word("%arguments", str(next(slots)))

        self.lengths = [argument() for _ in range(self.lane + 1)]
        self.starts, self.strides = [], []
        for k in range(len(kernel.spacing) + kernel.indices):
            start = self.emit(f"add i64 {self.word('%bases', argument())}, {argument()}")
            self.starts.append(
                self.emit(f"inttoptr i64 {start} to ptr") if k < len(kernel.spacing) else start
            )
            self.strides.append([argument() for _ in self.lengths])
            if k < len(kernel.spacing) and kernel.spacing[k] in (SAME, ADJACENT):
                self.strides[k][self.lane] = str(kernel.spacing[k])
        self.lane_steps = [
            Vector(self.emit(f"mul {_LANE_NUMBERS}, {self.splat(strides[self.lane], I64).text}"), I64)
            for strides in self.strides
        ]
        words = [argument() for _ in range(kernel.scalars)]
        self.scalars = {i.attr: self.scalar(words[i.attr], i.dtype) for i in kernel.body if i.op == "scalar"}
        # Each distinct fold, as its name and the positions of its arguments in the body.
        self.folds = list(dict.fromkeys((i.attr[0], i.args) for i in kernel.body if i.op == "fold"))

    def word(self, table: str, slot: str) -> str:
        return self.emit(f"load i64, ptr {self.emit(f'getelementptr i64, ptr {table}, i64 {slot}')}")

    def scalar(self, word: str, dtype: DType) -> Vector:
        bits = "i1" if dtype == BOOL else f"i{8 * dtype.itemsize}"
        value = word if bits == "i64" else self.emit(f"trunc i64 {word} to {bits}")
        return self.splat(self.emit(f"bitcast {bits} {value} to {element_type(dtype)}"), dtype)

    def build(self) -> None:
        kept, reduced = range(self.kernel.kept), range(self.kernel.kept, self.lane)

        def slice_across_lanes(at: Offsets, _: Running) -> Running:
            if self.kernel.ragged:
                first, end = (
                    self.word(self.starts[-1], i) for i in (at[-1], self.emit(f"add i64 {at[-1]}, 1"))
                )
                self.lengths[self.lane], at = (
                    self.emit(f"sub i64 {end}, {first}"),
                    self.advanced(at, self.lane, first),
                )
            running = self.nest(reduced, at, self.identities(), lambda o, r: self.lanes(o, r, self.body))
            self.store_folds(at, self.fold_lanes(running), None)
            return []

        def slice_in_each_lane(at: Offsets, _: Running, mask: Mask) -> Running:
            running = self.nest(reduced, at, self.identities(), lambda o, r: self.body(o, r, mask))
            self.store_folds(at, running, mask)
            return []

        def in_bands(at: Offsets, _: Running) -> Running:
            """A few rows at a time, end to end. Between bands, running values wait in their tiles."""
            rows = self.lengths[reduced[0]]

            def band(first: str, _: Running) -> Running:
                left = self.emit(f"sub i64 {rows}, {first}")
                self.lengths[reduced[0]] = self.intrinsic(
                    "smin.i64", "i64", [("i64", left), ("i64", str(_BAND))]
                )
                fresh = self.splat(self.emit(f"icmp eq i64 {first}, 0"), BOOL)

                def resumed(at: Offsets, _: Running, mask: Mask) -> Running:
                    parts = zip(self.identities(), self.fold_tiles(), strict=True)
                    start = [self.select(fresh, x, self.load(k, at[k], x.dtype, mask)) for x, k in parts]
                    self.store_folds(
                        at, self.nest(reduced, at, start, lambda o, r: self.body(o, r, mask)), mask
                    )
                    return []

                return self.lanes(self.advanced(at, reduced[0], first), [], resumed)

            return self.loop(
                self.intrinsic("smax.i64", "i64", [("i64", rows), ("i64", "1")]), _BAND, [], band
            )

        origin = ["0"] * len(self.starts)
        if self.kernel.lanes_reduced:
            self.nest(kept, origin, [], slice_across_lanes)
        elif reduced and None not in self.fold_tiles():
            self.nest(kept, origin, [], in_bands)
        else:
            self.nest(kept, origin, [], lambda at, _: self.lanes(at, [], slice_in_each_lane))

    # Loops

    def loop(
        self, stop: str, step: int, running: Running, turn: Callable[[str, Running], Running]
    ) -> Running:
        """``for i in range(0, stop, step): running = turn(i, running)``."""
        before, (inside, after, i) = self.block, (self.name() for _ in range(3))
        carried = [Vector(self.name(), value.dtype) for value in running]
        self.lines.append(f"br i1 {self.emit(f'icmp sgt i64 {stop}, 0')}, label {inside}, label {after}")
        self.enter(inside)
        top = len(self.lines)
        turned = turn(i, carried)
        following = self.emit(f"add nuw nsw i64 {i}, {step}")
        self.lines.append(
            f"br i1 {self.emit(f'icmp slt i64 {following}, {stop}')}, label {inside}, label {after}"
        )
        merges = [
            f"phi {vector_type(a.dtype)} [{a.text}, {before}], [{b.text}, {self.block}]"
            for a, b in zip(running, turned, strict=True)
        ]
        self.lines[top:top] = [
            f"{i} = phi i64 [0, {before}], [{following}, {self.block}]",
            *(f"{value.text} = {merge}" for value, merge in zip(carried, merges, strict=True)),
        ]
        self.enter(after)
        return [Vector(self.emit(merge), value.dtype) for value, merge in zip(running, merges, strict=True)]

    def enter(self, block: str) -> None:
        self.block = block
        self.lines.append(f"{block[1:]}:")

    def advanced(self, at: Offsets, loop: int, i: str) -> Offsets:
        moves = [self.emit(f"mul i64 {i}, {strides[loop]}") for strides in self.strides]
        return [self.emit(f"add i64 {offset}, {move}") for offset, move in zip(at, moves, strict=True)]

    def nest(
        self, loops: range, at: Offsets, running: Running, inner: Callable[[Offsets, Running], Running]
    ) -> Running:
        if not loops:
            return inner(at, running)

        def turn(i: str, carried: Running) -> Running:
            return self.nest(loops[1:], self.advanced(at, loops[0], i), carried, inner)

        return self.loop(self.lengths[loops[0]], 1, running, turn)

    def lanes(
        self, at: Offsets, running: Running, inner: Callable[[Offsets, Running, Mask], Running]
    ) -> Running:
        """The loop across lanes: whole vectors, and then one masked vector if any is left."""
        length = self.lengths[self.lane]
        whole, left = self.emit(f"and i64 {length}, {-LANES}"), self.emit(f"and i64 {length}, {LANES - 1}")
        running = self.loop(
            whole, LANES, running, lambda i, r: inner(self.advanced(at, self.lane, i), r, None)
        )

        def last(_: str, carried: Running) -> Running:
            mask = Vector(self.emit(f"icmp slt {_LANE_NUMBERS}, {self.splat(left, I64).text}"), BOOL)
            return inner(self.advanced(at, self.lane, whole), carried, mask)

        return self.loop(left, LANES, running, last)

    # The work on one vector

    def body(self, at: Offsets, running: Running, mask: Mask) -> Running:
        values: dict[int, Vector] = {}
        for n, instruction in enumerate(self.kernel.body):
            op, args, dtype, attr = instruction
            if op == "tile":
                values[n] = self.load(attr, at[attr], dtype, mask)
            elif op == "index":
                k = len(self.kernel.spacing) + attr
                first = self.splat(self.emit(f"add i64 {self.starts[k]}, {at[k]}"), I64)
                values[n] = Vector(self.emit(f"add {first}, {self.lane_steps[k].text}"), I64)
            elif op == "scalar":
                values[n] = self.scalars[attr]
            elif op != "fold":
                values[n] = self.elementwise(instruction, [values[arg] for arg in args])
        for n, k in self.kernel.stores:
            if n in values:
                self.store(k, at[k], values[n], mask)
        if mask is None:
            return self.folded(running, values)
        new = [values[arg] for _, args in self.folds for arg in args]
        new = [self.select(mask, x, neutral) for x, neutral in zip(new, self.identities(), strict=True)]
        return self.combined(running, new)

    def folded(self, running: Running, values: dict[int, Vector]) -> Running:
        """`combined` for a whole vector, with two shortcuts for sums."""
        result: Running = []
        for name, args in self.folds:
            old, (op, inputs, dtype, _) = (
                running[len(result) : len(result) + len(args)],
                self.kernel.body[args[0]],
            )
            new, given = [values[arg] for arg in args], [values[n] for n in inputs]
            if name == "sum" and op == "multiply" and dtype == F64:
                result.append(self.elementwise(Instruction("multiply_add", (), F64), [*given, *old]))
                continue
            if name == "weights" and op == "cast" and self.kernel.lanes_reduced:
                [few] = given
                for width in LANES // 2, LANES // 4:
                    few = self.elementwise(Instruction("add", (), F32), [few, self.shifted(few, width)])
                # Adding -0.0 changes nothing, so the other lanes cost nothing.
                new = [self.shifted(self.retyped(few, F64), 0, LANES // 4, literal(-0.0, F64).text)]
            result += self.inline(FOLDS[name].combine, [*old, *new])
        return result

    def shifted(self, x: Vector, first: int, count: int = 0, rest: str = "poison") -> Vector:
        """`count` lanes from `first` on, or as many as `first`, and then `rest`."""
        lanes = (first + lane if lane < (count or first) else LANES + lane for lane in range(LANES))
        order = f"<{LANES} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return Vector(self.emit(f"shufflevector {x}, {vector_type(x.dtype)} {rest}, {order}"), x.dtype)

    def identities(self) -> Running:
        running: Running = []
        for name, args in self.folds:
            dtypes = [self.kernel.body[arg].dtype for arg in args]
            running += map(literal, FOLDS[name].identity(dtypes[0]), dtypes)
        return running

    def combined(self, a: Sequence[Vector], b: Sequence[Vector]) -> Running:
        running: Running = []
        for name, args in self.folds:
            parts = slice(len(running), len(running) + len(args))
            running += self.inline(FOLDS[name].combine, [*a[parts], *b[parts]])
        return running

    def fold_lanes(self, running: Running) -> Running:
        """Combine the lanes pairwise. The first lane ends with the result."""
        width = LANES
        while width := width // 2:
            running = self.combined(running, [self.shifted(x, width) for x in running])
        return running

    def fold_tiles(self) -> list[Any]:
        """The tile for each running value, or None for a part that nothing uses."""
        stored = {
            (i.args, i.attr): k for n, k in self.kernel.stores if (i := self.kernel.body[n]).op == "fold"
        }
        return [stored.get((args, (name, part))) for name, args in self.folds for part in range(len(args))]

    def store_folds(self, at: Offsets, running: Running, mask: Mask) -> None:
        for k, value in zip(self.fold_tiles(), running, strict=True):
            if k is not None:
                self.store(k, at[k], value, mask)

    # Memory

    def pointer(self, k: int, offset: str, dtype: DType) -> str:
        return self.emit(f"getelementptr {element_type(dtype)}, ptr {self.starts[k]}, i64 {offset}")

    def masked(self, k: int, pointer: str, dtype: DType, mask: Mask) -> tuple[str, list[tuple[str, str]]]:
        """The end of a masked intrinsic's name, and its arguments that say where to go."""
        where, end = ("ptr", pointer), "p0"
        if self.kernel.spacing[k] != ADJACENT:
            pointers = self.emit(f"getelementptr {element_type(dtype)}, ptr {pointer}, {self.lane_steps[k]}")
            where, end = (f"<{LANES} x ptr>", pointers), f"v{LANES}p0"
        lanes = mask or literal(True, BOOL)
        return f"{suffix(dtype)}.{end}", [where, ("i32", "1"), (vector_type(BOOL), lanes.text)]

    def prefetch(self, pointer: str, distance: int, dtype: DType) -> None:
        for line in range(0, LANES * dtype.itemsize, 64):
            ahead = self.emit(f"getelementptr i8, ptr {pointer}, i64 {distance + line}")
            self.intrinsic("prefetch.p0", "void", [("ptr", ahead), ("i32", "0"), ("i32", "3"), ("i32", "1")])

    def load(self, k: int, offset: str, dtype: DType, mask: Mask) -> Vector:
        stored, spacing = _in_memory(dtype), self.kernel.spacing[k]
        pointer, vector = self.pointer(k, offset, stored), vector_type(stored)
        if spacing == SAME:
            text = self.splat(self.emit(f"load {element_type(stored)}, ptr {pointer}, align 1"), stored).text
        elif spacing == ADJACENT and mask is None:
            text = self.emit(f"load {vector}, ptr {pointer}, align 1")
            distance = _AHEAD_IN_ROWS if self.folds and not self.kernel.lanes_reduced else _AHEAD
            self.prefetch(pointer, distance, dtype)
        else:
            if spacing == ADJACENT and self.kernel.ragged:  # a short slice is one masked load
                self.prefetch(pointer, _AHEAD, dtype)
            end, args = self.masked(k, pointer, stored, mask)
            name = "load" if spacing == ADJACENT else "gather"
            text = self.intrinsic(f"masked.{name}.{end}", vector, [*args, (vector, "zeroinitializer")])
        return self.retyped(Vector(text, stored), dtype)

    def store(self, k: int, offset: str, value: Vector, mask: Mask) -> None:
        value, spacing = self.retyped(value, _in_memory(value.dtype)), self.kernel.spacing[k]
        pointer = self.pointer(k, offset, value.dtype)
        if spacing == SAME:
            first = self.emit(f"extractelement {value}, i32 0")
            self.lines.append(f"store {element_type(value.dtype)} {first}, ptr {pointer}, align 1")
        elif spacing == ADJACENT and mask is None:
            self.lines.append(f"store {value}, ptr {pointer}, align 1")
        else:
            end, args = self.masked(k, pointer, value.dtype, mask)
            name = "store" if spacing == ADJACENT else "scatter"
            self.intrinsic(f"masked.{name}.{end}", "void", [(vector_type(value.dtype), value.text), *args])

    def retyped(self, value: Vector, dtype: DType) -> Vector:
        return value if value.dtype == dtype else self.elementwise(Instruction("cast", (), dtype), [value])
