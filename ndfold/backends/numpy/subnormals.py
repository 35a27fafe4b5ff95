"""Keeping float32 subnormals through CuPy's kernels, which are all compiled to flush them to zero.

Double precision is never flushed, so an op is done there, and the conversions mend the smallest
values with integer arithmetic. A double has over twice the digits, so rounding twice changes no
sum, product, quotient or square root.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ndfold.backends.workspace import Workspace, aligned
from ndfold.ir.dtypes import BF16, BOOL, C64, C128, F32, F64, U16, U32, DType
from ndfold.ir.ops import UFUNCS, Op
from ndfold.ir.program import Instruction

_DOUBLE = {F32: F64, C64: C128}
_UNIT = np.float64(2.0**-149)  # the bits of a subnormal count these
_LEAST_NORMAL = 2**23  # in such units
_TEMPORARIES = (BOOL, U32, F64)
# The other ops only move bits.
_COMPUTING = {*UFUNCS, Op.ERF, Op.ERFC, Op.CAST, Op.EXP_NONPOSITIVE, Op.LOG_FINITE}


def at_risk(instruction: Instruction, takes: Sequence[DType]) -> bool:
    if instruction.op is Op.CAST and takes[0].kind in "biu":
        return False
    return instruction.op in _COMPUTING and any(dtype in _DOUBLE for dtype in (*takes, instruction.dtype))


def widened(dtype: DType) -> DType:
    return _DOUBLE.get(dtype, dtype)


def spare_bytes(dtypes: Sequence[DType], elements: int) -> int:
    """What `in_double` takes from the workspace, given the dtypes of the arguments and the result."""
    doubles = [_DOUBLE[dtype] for dtype in dtypes if dtype in _DOUBLE]
    return sum(aligned(elements * dtype.itemsize) for dtype in (*doubles, *_TEMPORARIES))


def in_double(
    op: Op, apply: Callable[[Sequence[Any], Any], None], args: Sequence[Any], out: Any, workspace: Workspace
) -> None:
    """Call ``apply(args, out)`` with doubles in place of singles."""
    if op is Op.CAST and (args[0].dtype, out.dtype) == (BF16, F32):
        np.left_shift(args[0].view(U16), np.uint32(16), out=out.view(U32))
        return

    def double_of(tile: Any) -> Any:
        if tile.dtype not in _DOUBLE:
            return tile
        if isinstance(tile, np.generic):
            return tile.astype(_DOUBLE[tile.dtype])
        return workspace.take(tile.shape, _DOUBLE[tile.dtype])

    def convert(conversion: Callable[..., None], single: Any, double: Any) -> None:
        if double is single or isinstance(single, np.generic):
            return
        with workspace.scope():
            temporaries = [workspace.take(single.shape, dtype) for dtype in _TEMPORARIES]
            conversion(single.real, double.real, *temporaries)
            if single.dtype == C64:
                conversion(single.imag, double.imag, *temporaries)

    with workspace.scope():
        doubles, result = [double_of(arg) for arg in args], double_of(out)
        for arg, double in zip(args, doubles, strict=True):
            convert(_widen, arg, double)
        apply(doubles, result)
        convert(_narrow, out, result)
        if op is Op.NEXTAFTER:
            _finish_step(out, doubles[0], result, workspace)


def _finish_step(single: Any, start: Any, end: Any, workspace: Workspace) -> None:
    """A double's step was too short to change `single`, but it shows which way to go."""
    moved, size = workspace.take(single.shape, BOOL), workspace.take(single.shape, F64)
    bits = single.view(U32)
    np.copyto(size, start)
    np.absolute(size, out=size)
    np.absolute(end, out=end)
    np.add(bits, np.greater(end, size, out=moved), out=bits)
    np.subtract(bits, np.less(end, size, out=moved), out=bits)


def _widen(single: Any, double: Any, small: Any, units: Any, value: Any) -> None:
    np.copyto(double, single)  # a flushed value keeps its sign
    np.bitwise_and(single.view(U32), np.uint32(2**31 - 1), out=units)
    np.less(units, np.uint32(_LEAST_NORMAL), out=small)
    np.copysign(np.multiply(units, _UNIT, out=value), double, out=value)
    np.copyto(double, value, where=small)


def _narrow(single: Any, double: Any, small: Any, units: Any, value: Any) -> None:
    np.copyto(single, double, casting="unsafe")
    np.divide(np.absolute(double, out=value), _UNIT, out=value)
    np.less(value, np.float64(_LEAST_NORMAL), out=small)
    np.copyto(units, np.rint(value, out=value), casting="unsafe")
    bits = single.view(U32)
    np.bitwise_or(bits, np.multiply(units, small, out=units), out=bits)
