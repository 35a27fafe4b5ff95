"""One op or one fold on tiles, by NumPy, whose functions hand CuPy's arrays to CuPy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.backends import bulk
from ndfold.backends.numpy import subnormals
from ndfold.backends.site import Site
from ndfold.backends.workspace import ALIGNMENT
from ndfold.expr.dtypes import F32, DType
from ndfold.expr.folds import FOLDS, sampled
from ndfold.expr.indexing import Axes, Box, Shape, volume
from ndfold.expr.ops import UFUNCS
from ndfold.expr.program import Instruction, Program, trace

Tile = NDArray[Any]


def number(instruction: Instruction, shape: Shape) -> Any:
    """The value of a `const`, a `scalar` or a `size`."""
    return np.int64(volume(shape, instruction.attr)) if instruction.op == "size" else instruction.value


def step(
    instructions: Sequence[Instruction], args: Sequence[Any], outs: Sequence[Tile], box: Box, site: Site
) -> None:
    first = instructions[0]
    if first.op == "fold":
        name, axes, _ = first.attr
        with site.workspace.scope():
            parts = _fold(name, args, axes, outs[0].shape, box, site)
            for instruction, out in zip(instructions, outs, strict=True):
                out[...] = parts[instruction.attr[2]]
    elif first.op == "bulk":
        bulk.run(instructions, args, outs, box, site)
    elif first.op == "index":
        _index(first.attr[0], first.attr[1], outs[0], box, site)
    else:
        _elementwise(first, args, outs[0], site)


def constant(instruction: Instruction, args: Sequence[Any]) -> Any:
    """An elementwise op on numbers."""
    out = np.empty((), instruction.dtype)
    with np.errstate(all="ignore"):
        _apply(instruction, args, out)
    return out[()]


def _elementwise(instruction: Instruction, args: Sequence[Any], out: Tile, site: Site) -> None:
    if site.on_device and subnormals.at_risk(instruction, [arg.dtype for arg in args]):
        subnormals.in_double(instruction.op, partial(_apply, instruction), args, out, site.workspace)
    else:
        _apply(instruction, args, out)


def elementwise_bytes(instruction: Instruction, takes: Sequence[DType], elements: int, site: Site) -> int:
    """What `_elementwise` takes from the workspace."""
    if site.on_device and subnormals.at_risk(instruction, takes):
        return subnormals.spare_bytes([*takes, instruction.dtype], elements)
    return 0


def _apply(instruction: Instruction, args: Sequence[Any], out: Tile) -> None:
    match instruction.op:
        case "cast" | "output" | "keep":
            np.copyto(out, args[0], casting="unsafe")
        case "where":
            np.copyto(out, args[2])
            np.copyto(out, args[1], where=args[0])
        case "bitcast":
            np.copyto(out, args[0].view(out.dtype))
        case "real" | "imag":
            np.copyto(out, getattr(args[0], instruction.op))
        case "complex":
            out.real, out.imag = args
        case "exp_nonpositive":
            np.exp(args[0], out=out)
        case "log_finite":
            np.maximum(np.log(args[0], out=out), out.dtype.type(-1000), out=out)
        case "require":
            if not np.all(args[0]):
                error, message = instruction.attr
                raise error(message)
            np.copyto(out, args[1])
        case "power" if out.dtype.kind == "i" and np.any(np.less(args[1], 0)):  # CuPy would not raise
            raise ValueError("Integers to negative integer powers are not allowed.")
        case op:
            UFUNCS[op](*args, out=out)


def _index(offset: int, steps: Sequence[tuple[int, int]], out: Tile, box: Box, site: Site) -> None:
    out[...] = offset
    for axis, size in steps:
        along = site.xp.arange(box[axis].start, box[axis].stop, dtype=out.dtype)
        along *= size
        out += along.reshape(-1, *[1] * (len(box) - axis - 1))


def fold_bytes(name: str, takes: tuple[DType, ...], elements: int, site: Site) -> int:
    """What `_fold` takes from the workspace."""
    if FOLDS[name].ufunc and not site.on_device:
        return 8 * elements + ALIGNMENT
    combine = trace(FOLDS[name].combine, *takes, *takes)
    doubles = subnormals.spare_bytes([F32] * 3, elements // 2) if site.on_device and F32 in takes else 0
    return (8 * elements + ALIGNMENT) * (len(takes) + 1 + len(combine.instructions) // 2) + doubles + 2**12


def _fold(name: str, args: Sequence[Any], axes: Axes, kept: Shape, box: Box, site: Site) -> Sequence[Any]:
    fold = FOLDS[name]
    shape = tuple(len(box[axis]) if axis in axes else n for axis, n in enumerate(kept))
    if name == "sample":
        shape = sampled(shape, axes)
        args = [arg[tuple(map(slice, shape))] if arg.ndim else arg for arg in args]
    identity = fold.identity(args[0].dtype)
    if fold.ufunc and not site.on_device:  # CuPy's ufuncs do not reduce in a stated order
        out = site.workspace.take(kept, args[0].dtype)
        return [
            UFUNCS[fold.ufunc].reduce(
                np.broadcast_to(args[0], shape),
                tuple(axes),
                out.dtype,
                out=out,
                keepdims=True,
                initial=identity[0],
            )
        ]
    if not all(shape):
        return identity
    combine = trace(fold.combine, *[part.dtype for part in args] * 2)
    running = [site.workspace.take(shape, part.dtype) for part in args]
    for tile, part in zip(running, args, strict=True):
        tile[...] = part
    for axis in sorted(axes):  # fold the back half onto the front half, until one is left
        before = (slice(None),) * axis
        while (length := running[0].shape[axis]) > 1:
            half = length // 2
            front = [tile[(*before, slice(half))] for tile in running]
            back = [tile[(*before, slice(length - half, None))] for tile in running]
            with site.workspace.scope():
                for tile, combined in zip(front, call(combine, front + back, site), strict=True):
                    tile[...] = combined
            running = [tile[(*before, slice(length - half))] for tile in running]
    return running


def call(program: Program, given: Sequence[Tile], site: Site) -> list[Any]:
    def evaluate(instruction: Instruction, args: list[Any]) -> Any:
        if instruction.op == "const":
            return instruction.value
        out = site.workspace.take(given[0].shape, instruction.dtype)
        _elementwise(instruction, args, out, site)
        return out

    return program.call(given, evaluate)
