"""One op or one fold on tiles, by NumPy, whose functions hand CuPy's arrays to CuPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.backends import library
from ndfold.backends.memory_space import MemorySpace
from ndfold.backends.numpy import through_cupy
from ndfold.backends.workspace import ALIGNMENT
from ndfold.ir.attributes import Affine
from ndfold.ir.dtypes import DType
from ndfold.ir.folds import FOLDS, sampled
from ndfold.ir.indexing import Axes, Box, Shape
from ndfold.ir.ops import UFUNCS, FoldName, Op
from ndfold.ir.program import Instruction, Program, trace

Tile = NDArray[Any]


def step(
    instructions: Sequence[Instruction],
    args: Sequence[Any],
    outs: Sequence[Tile],
    box: Box,
    memory_space: MemorySpace,
    compiles: bool = False,
) -> None:
    first = instructions[0]
    if first.op is Op.FOLD:
        with memory_space.workspace.scope():
            parts = _fold(first.attr.name, args, first.attr.axes, outs[0].shape, box, memory_space)
            for instruction, out in zip(instructions, outs, strict=True):
                out[...] = parts[instruction.attr.part]
    elif first.op is Op.LIBRARY:
        library.run(instructions, args, outs, box, memory_space, compiles)
    elif first.op is Op.INDEX:
        _index(first.attr, outs[0], box, memory_space)
    else:
        _elementwise(first, args, outs[0], memory_space)


def constant(instruction: Instruction, args: Sequence[Any]) -> Any:
    """An elementwise op on numbers."""
    out = np.empty((), instruction.dtype)
    with np.errstate(all="ignore"):
        _apply(instruction, args, out)
    return out[()]


def _elementwise(instruction: Instruction, args: Sequence[Any], out: Tile, memory_space: MemorySpace) -> None:
    if memory_space.on_device:
        through_cupy.Evaluator(_apply, memory_space.workspace).run(instruction, args, out)
    else:
        _apply(instruction, args, out)


def elementwise_bytes(
    instruction: Instruction, takes: Sequence[DType], elements: int, memory_space: MemorySpace
) -> int:
    """The bytes that `_elementwise` takes from the workspace."""
    return through_cupy.spare_bytes(instruction, takes, elements) if memory_space.on_device and takes else 0


def _apply(instruction: Instruction, args: Sequence[Any], out: Tile) -> None:
    match instruction.op:
        case Op.CAST | Op.OUTPUT | Op.KEEP:
            np.copyto(out, args[0], casting="unsafe")
        case Op.WHERE:
            np.copyto(out, args[2])
            np.copyto(out, args[1], where=args[0])
        case Op.BITCAST:
            np.copyto(out, args[0].view(out.dtype))
        case Op.REAL | Op.IMAG:
            np.copyto(out, args[0].real if instruction.op is Op.REAL else args[0].imag)
        case Op.COMPLEX:
            out.real, out.imag = args
        case Op.EXP_NONPOSITIVE:
            np.exp(args[0], out=out)
        case Op.LOG_FINITE:
            np.maximum(np.log(args[0], out=out), out.dtype.type(-1000), out=out)
        case Op.MULTIPLY_ADD:
            np.add(np.multiply(args[0], args[1], out=out), args[2], out=out)
        case Op.ERF | Op.ERFC:
            import scipy.special  # only now, since it is slow to import

            (scipy.special.erf if instruction.op is Op.ERF else scipy.special.erfc)(args[0], out=out)
        case Op.GCD:
            np.gcd(args[0], args[1], out=out)
        case Op.REQUIRE:
            if not np.all(args[0]):
                raise instruction.attr.error(instruction.attr.message)
            np.copyto(out, args[1])
        case Op.POWER if out.dtype.kind == "i" and np.any(np.less(args[1], 0)):  # CuPy would not raise
            raise ValueError("Integers to negative integer powers are not allowed.")
        case op:
            UFUNCS[op](*args, out=out)


def _index(index: Affine, out: Tile, box: Box, memory_space: MemorySpace) -> None:
    out[...] = index.offset
    for axis, size in index.steps:
        along = memory_space.xp.arange(box[axis].start, box[axis].stop, dtype=out.dtype)
        along *= size
        out += along.reshape(-1, *[1] * (len(box) - axis - 1))


def fold_bytes(name: FoldName, takes: tuple[DType, ...], elements: int, memory_space: MemorySpace) -> int:
    """The bytes that `_fold` takes from the workspace."""
    if FOLDS[name].ufunc and not memory_space.on_device:
        return 8 * elements + ALIGNMENT
    code = trace(FOLDS[name].combine, *takes, *takes).instructions
    passing = max(
        elementwise_bytes(i, [code[a].dtype for a in i.args], elements // 2, memory_space) for i in code
    )
    return (8 * elements + ALIGNMENT) * (len(takes) + 1 + len(code) // 2) + passing + 2**12


def _fold(
    name: FoldName, args: Sequence[Any], axes: Axes, kept: Shape, box: Box, memory_space: MemorySpace
) -> Sequence[Any]:
    fold = FOLDS[name]
    shape = tuple(len(box[axis]) if axis in axes else n for axis, n in enumerate(kept))
    if name is FoldName.SAMPLE:
        shape = sampled(shape, axes)
        args = [arg[tuple(map(slice, shape))] if arg.ndim else arg for arg in args]
    identity = fold.identity(args[0].dtype)
    if fold.ufunc and not memory_space.on_device:  # CuPy's ufuncs do not reduce in a stated order
        out = memory_space.workspace.take(kept, args[0].dtype)
        ufunc, values = UFUNCS[fold.ufunc], np.broadcast_to(args[0], shape)
        return [ufunc.reduce(values, tuple(axes), out.dtype, out=out, keepdims=True, initial=identity[0])]
    if not all(shape):
        return identity
    combine = trace(fold.combine, *[part.dtype for part in args] * 2)
    running = [memory_space.workspace.take(shape, part.dtype) for part in args]
    for tile, part in zip(running, args, strict=True):
        tile[...] = part
    for axis in sorted(axes):  # fold the back half onto the front half, until one is left
        before = (slice(None),) * axis
        while (length := running[0].shape[axis]) > 1:
            half = length // 2
            front = [tile[(*before, slice(half))] for tile in running]
            back = [tile[(*before, slice(length - half, None))] for tile in running]
            with memory_space.workspace.scope():
                for tile, combined in zip(front, call(combine, front + back, memory_space), strict=True):
                    tile[...] = combined
            running = [tile[(*before, slice(length - half))] for tile in running]
    return running


def call(program: Program, given: Sequence[Tile], memory_space: MemorySpace) -> list[Any]:
    def evaluate(instruction: Instruction, args: list[Any]) -> Any:
        if instruction.op is Op.CONST:
            return instruction.value
        out = memory_space.workspace.take(given[0].shape, instruction.dtype)
        _elementwise(instruction, args, out, memory_space)
        return out

    return program.call(given, evaluate)
