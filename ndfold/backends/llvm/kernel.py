"""The LLVM IR of a kernel that stores and folds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ndfold.backends.fused_loop import distinct_folds, tile_inputs
from ndfold.backends.llvm.functions import Running
from ndfold.backends.llvm.instructions import Processor, Vector
from ndfold.backends.llvm.loop_emitter import LoopEmitter, Mask, Offsets
from ndfold.backends.llvm.loop_nest import BAND, LONG_ROW, WIDE_LANES, LLVMKernel
from ndfold.ir.dtypes import BOOL, F32, F64, I32
from ndfold.ir.folds import FOLDS
from ndfold.ir.ops import FoldName, Op

T = TypeVar("T")


def kernel_source(kernel: LLVMKernel, name: str, processor: Processor) -> str:
    builder = _FunctionBuilder(kernel, processor)
    builder.build()
    return builder.source(name)


def _pairwise(combine: Callable[[T, T], T], items: Sequence[T]) -> T:
    half = len(items) // 2
    return combine(_pairwise(combine, items[:half]), _pairwise(combine, items[half:])) if half else items[0]


class _FunctionBuilder(LoopEmitter):
    def __init__(self, kernel: LLVMKernel, processor: Processor) -> None:
        super().__init__(kernel, processor)
        self.folds = distinct_folds(kernel.body)

    def build(self) -> None:
        kept, reduced = range(self.kernel.kept), range(self.kernel.kept, self.lane)

        def slice_across_lanes(at: Offsets, _: Running) -> Running:
            if self.kernel.ragged:
                following = self.emit(f"add i64 {at[-1]}, 1")
                first, end = (self.word(self.starts[-1], i) for i in (at[-1], following))
                self.lengths[self.lane] = self.emit(f"sub i64 {end}, {first}")
                at = self.advanced(at, self.lane, first)
            running = self.nest(
                reduced, at, self.identities(), lambda o, r: self.across_lanes(o, r, self.body)
            )
            self.fold_lanes(at, running)
            return []

        def slice_in_each_lane(at: Offsets, _: Running, mask: Mask) -> Running:
            running = self.nest(reduced, at, self.identities(), lambda o, r: self.body(o, r, mask))
            self.store_folds(at, running, mask)
            return []

        origin = ["0"] * len(self.starts)
        if self.kernel.lanes_reduced:
            self.nest(kept, origin, [], slice_across_lanes)
        elif reduced and None not in self.fold_tiles():
            self.nest(kept, origin, [], self.in_bands)
        else:
            self.nest(kept, origin, [], lambda at, _: self.across_lanes(at, [], slice_in_each_lane))

    def in_bands(self, at: Offsets, _: Running) -> Running:
        """Fold down columns, a band of rows at a time. Between bands, running values wait in their tiles."""
        down, ahead = self.kernel.kept, list(self.ahead)
        rows = self.lengths[down]

        def band(first: str, _: Running) -> Running:
            left, corner = self.emit(f"sub i64 {rows}, {first}"), self.advanced(at, down, first)
            depth = self.intrinsic("smin.i64", "i64", [("i64", left), ("i64", str(BAND))])
            fresh = self.splat(self.emit(f"icmp eq i64 {first}, 0"), BOOL)

            def columns(top: Offsets, _: Running, mask: Mask) -> Running:
                def row(i: str, running: Running) -> Running:
                    self.ahead = self.in_address_order(ahead, corner, top, i)
                    inner, body = range(down + 1, self.lane), partial(self.body, mask=mask)
                    return self.nest(inner, self.advanced(top, down, i), running, body)

                parts = zip(self.identities(), self.fold_tiles(), strict=True)
                self.ahead = ahead
                start = [self.select(fresh, x, self.load(k, top[k], x.dtype, mask)) for x, k in parts]
                self.store_folds(top, self.loop(depth, 1, start, row), mask)
                return []

            return self.across_lanes(corner, [], columns)

        return self.loop(self.intrinsic("smax.i64", "i64", [("i64", rows), ("i64", "1")]), BAND, [], band)

    def in_address_order(self, ahead: list[str], corner: Offsets, top: Offsets, row: str) -> list[str]:
        """How far ahead a band's `row` fetches, for the next band to come as one stream and not several."""
        found, down = list(ahead), self.kernel.kept
        several = self.emit(f"icmp sgt i64 {self.lengths[down]}, {BAND}")
        if self.kernel.reduced != 1:
            return found
        for k, dtype in tile_inputs(self.kernel.body):
            stride, width = self.strides[k][down], self.lanes * self.kernel.spacing[k]
            along = self.emit(f"mul i64 {self.emit(f'sub i64 {top[k]}, {corner[k]}')}, {BAND - 1}")
            back = self.emit(f"mul i64 {row}, {self.emit(f'sub i64 {stride}, {width}')}")
            shift = self.emit(f"mul i64 {self.emit(f'sub i64 {along}, {back}')}, {dtype.itemsize}")
            is_short = self.emit(
                f"icmp ult i64 {self.emit(f'sub i64 {stride}, 1')}, {LONG_ROW // dtype.itemsize - 1}"
            )
            banded = self.emit(f"and i1 {several}, {is_short}")  # and its stride is not 0
            extra = self.emit(f"select i1 {banded}, i64 {shift}, i64 0")
            found[k] = self.emit(f"add i64 {ahead[k]}, {extra}")
        return found

    def body(self, at: Offsets, running: Running, mask: Mask) -> Running:
        """Emit the work of a whole iteration, or of one masked vector."""
        self.lanes = self.kernel.lanes if mask else self.kernel.iteration_lanes
        values: dict[int, Vector] = {}
        for n, instruction in enumerate(self.kernel.body):
            op, args, dtype, attr = instruction
            if op is Op.TILE:
                values[n] = self.load(attr, at[attr], dtype, mask)
            elif op is Op.COUNTER:
                values[n] = self.index(attr, at)
            elif op is Op.PARAMETER:
                values[n] = self.scalar(self.scalars[attr], dtype)
            elif op is not Op.FOLD:
                values[n] = self.elementwise(instruction, [values[arg] for arg in args])
        for n, k in self.kernel.stores:
            if n in values:
                self.store(k, at[k], values[n], mask)
        self.lanes = self.kernel.lanes
        if mask is not None:
            new = [values[arg] for _, args in self.folds for arg in args]
            return self.combined(running, list(map(partial(self.select, mask), new, self.identities())))
        result: Running = []
        for name, args in self.folds:
            result += self.folded(name, args, running[len(result) : len(result) + len(args)], values)
        return result

    def folded(self, name: FoldName, args: Sequence[int], old: Running, values: dict[int, Vector]) -> Running:
        """One fold's running value after a whole iteration. The commonest folds have shortcuts."""

        def pieces(n: int) -> list[Vector]:
            return self.pieces(values[n], self.lanes)

        def combine(a: Sequence[Vector], b: Sequence[Vector]) -> Running:
            return self.inline(FOLDS[name].combine, [*a, *b])

        term = self.kernel.body[args[0]]
        op, inputs, dtype = term.op, term.args, term.dtype
        if name is FoldName.SUM and op is Op.MULTIPLY and dtype == F64:
            first, *others = zip(*map(pieces, inputs), strict=True)
            total = self.apply(Op.MULTIPLY, F64, *first)
            for factors in others:
                total = self.apply(Op.MULTIPLY_ADD, F64, *factors, total)
            return combine(old, [total])
        counts = name is FoldName.SUM and op is Op.CAST and (values[inputs[0]].dtype, dtype) == (BOOL, I32)
        if counts and self.kernel.iteration_lanes == WIDE_LANES:
            return combine(old, [self.counted(values[inputs[0]])])
        if name is FoldName.WEIGHTS and op is Op.CAST:
            total = _pairwise(partial(self.apply, Op.ADD, F32), pieces(inputs[0]))
            return combine(old, [self.retyped(total, F64)])
        if name in (FoldName.MAX, FoldName.MIN) and dtype in (F32, F64):
            # One test finds a NaN in either of two vectors, and it serves all the extremes of x and of |x|.
            tested = pieces(inputs[0] if op is Op.ABSOLUTE and values[inputs[0]].dtype == dtype else args[0])
            found = [
                self.apply(Op.UNORDERED, BOOL, *pair) for pair in zip(tested[::2], tested[::-2], strict=True)
            ]
            beats = Op.GREATER if name is FoldName.MAX else Op.LESS

            def better(a: Vector, b: Vector) -> Vector:
                return self.select(self.apply(beats, BOOL, a, b), a, b)

            best = better(_pairwise(better, pieces(args[0])), *old)
            nan = _pairwise(partial(self.apply, Op.BITWISE_OR, BOOL), found)
            return [self.select(nan, self.literal(np.nan, dtype), best)]
        new = [list(parts) for parts in zip(*map(pieces, args), strict=True)]
        return combine(old, _pairwise(combine, new))

    def counted(self, mask: Vector) -> Vector:
        """How many of 64 lanes are true, in the first lane."""
        count = self.intrinsic("ctpop.i64", "i64", [("i64", self.emit(f"bitcast {mask} to i64"))])
        return self.vector(
            f"insertelement {self.literal(0, I32)}, i32 {self.emit(f'trunc i64 {count} to i32')}, i32 0", I32
        )

    def identities(self) -> Running:
        running: Running = []
        for name, args in self.folds:
            dtypes = [self.kernel.body[arg].dtype for arg in args]
            running += map(self.literal, FOLDS[name].identity(dtypes[0]), dtypes)
        return running

    def combined(self, a: Sequence[Vector], b: Sequence[Vector]) -> Running:
        running: Running = []
        for name, args in self.folds:
            parts = slice(len(running), len(running) + len(args))
            running += self.inline(FOLDS[name].combine, [*a[parts], *b[parts]])
        return running

    def fold_lanes(self, at: Offsets, running: Running) -> None:
        """Combine the lanes pairwise, and store the results."""
        while running and self.lanes > 1:
            self.lanes //= 2
            low, high = zip(*(self.pieces(x, self.lanes) for x in running), strict=True)
            running = self.combined(low, high)
        self.store_folds(at, running, None)
        self.lanes = self.kernel.lanes

    def fold_tiles(self) -> list[Any]:
        """The tile for each running value, or None for a part that nothing uses."""
        stored = {
            (i.args, i.attr.name, i.attr.part): k
            for n, k in self.kernel.stores
            if (i := self.kernel.body[n]).op is Op.FOLD
        }
        return [stored.get((args, name, part)) for name, args in self.folds for part in range(len(args))]

    def store_folds(self, at: Offsets, running: Running, mask: Mask) -> None:
        for k, value in zip(self.fold_tiles(), running, strict=True):
            if k is not None:
                self.store(k, at[k], value, mask)
