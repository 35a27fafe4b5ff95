"""Which arrays ``convert --dtype`` casts, and the check that their values fit."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.array import expression
from ndfold.cli import files
from ndfold.execution.merging import labels
from ndfold.ir import dtypes
from ndfold.ir.node import Expr, require
from ndfold.storage.formats import cf
from ndfold.storage.formats.units import is_time
from ndfold.storage.variables import Variable

# What GPTQ, AWQ, MLX, compressed-tensors and bitsandbytes call the factors of quantised weights.
_SCALES = re.compile(r"(?!logit_)(\w+_)?scales?(_inv)?|absmax|SCB")
_REREAD = 2**20  # bytes of an array that take about as long to read again as a cast takes to plan


class CastError(ValueError):
    """Values do not fit in the dtype that they are cast to."""


def chosen(
    arrays: Mapping[str, Variable], dtype: np.dtype[Any], patterns: Sequence[str], opaque: bool
) -> set[str]:
    """The names of the arrays to cast. `opaque` says that there are also tensors of an unknown dtype.

    Narrowing a checkpoint's weights should leave its indices and masks alone, and narrowing a
    dataset its coordinates and times.
    """
    for pattern in patterns:
        if not files.matched(arrays, pattern):
            raise ValueError(f"--cast {pattern} matches no array.")
    if patterns or (len(arrays) == 1 and not opaque):
        return {name for pattern in patterns or ["*"] for name in files.matched(arrays, pattern)}
    found = {name for name, each in arrays.items() if _kind_of(each) == _kind(dtype)}
    found -= labels({name: each.description for name, each in arrays.items()})
    if not found:
        raise ValueError(f"--dtype {dtype} is of another kind than every array. Name some with --cast.")
    if opaque or _is_quantised(arrays, found):
        raise ValueError(
            f"--dtype {dtype} would cast quantised weights or their scales, whose dtypes are part of their "
            "meaning. Name the tensors to cast, as in --cast '*.bias'."
        )
    return found


def _kind_of(array: Variable) -> str | None:
    description = array.description
    if is_time(description.attrs):
        return None
    is_packed = any(key in part.description.attrs for part in array.parts for key in cf.PACKING)
    return "f" if is_packed and description.convention else _kind(array.stored.dtype)


def _is_quantised(arrays: Mapping[str, Variable], names: set[str]) -> bool:
    """Whether 8-bit floats stand beside other floats, or a layer has an integer matrix and scales for it."""
    cast = {arrays[name].stored.dtype for name in names}
    stored = {name: each.stored for name, each in arrays.items() if not each.description.dimensions}
    matrices = [name for name, each in stored.items() if each.dtype.kind in "iu" and len(each.shape) > 1]
    layers = {*matrices, *(name.rpartition(".")[0] for name in matrices)}
    parts = (name.rpartition(".") for name in names)
    has_scales = any(layer in layers and _SCALES.fullmatch(own) for layer, _, own in parts)
    return has_scales or (len(cast) > 1 and bool(cast & dtypes.FLOAT8))


def checked(x: nf.Array, dtype: np.dtype[Any], name: str | None) -> nf.Array:
    """`x` cast, with an error in the same pass where that does more than round."""
    result = x.astype(dtype)
    if dtype == x.dtype or (dtype not in dtypes.NARROW and np.can_cast(x.dtype, dtype)):
        return result
    return nf.Array(require(expression(_fits(x, dtype)), expression(result), CastError, _misfit(name, dtype)))


def _misfit(name: str | None, dtype: np.dtype[Any]) -> str:
    subject = "An array" if name is None else repr(name)
    return f"{subject} has values that do not fit in {dtype}. Choose a wider --dtype."


def is_named_later(array: Variable) -> bool:
    """Whether to leave the name to `naming`. A message is part of a plan, so named casts share none."""
    return array.stored.nbytes <= _REREAD


@contextmanager
def naming(casts: Mapping[str, Expr]) -> Iterator[None]:
    """If one of these casts, which have no names, fails, find which by reading them again."""
    try:
        yield
    except CastError:
        for name, cast in casts.items():
            try:
                nf.Array(cast).compute()
            except CastError:
                raise CastError(_misfit(name, cast.dtype)) from None
        raise


def _fits(x: nf.Array, dtype: np.dtype[Any]) -> nf.Array:
    if x.dtype.kind == "c":
        part = dtypes.real(dtype)
        imaginary = _fits(x.imag, part) if dtype.kind == "c" else (x.imag == 0) | nf.isnan(x.real)
        return _fits(x.real, part) & imaginary
    if not dtypes.is_exact(dtype):
        wide, result = x.astype(dtypes.F64), x.astype(dtype).astype(dtypes.F64)
        return (nf.isnan(wide) == nf.isnan(result)) & (nf.isinf(wide) == nf.isinf(result))
    if dtype == dtypes.BOOL:
        return (x.astype(dtypes.F64) == 0) | (x.astype(dtypes.F64) == 1)
    low, high = dtypes.bounds(dtype)
    if dtypes.is_exact(x.dtype):
        least, most = dtypes.bounds(x.dtype)
        return (x >= max(int(low), int(least))) & (x <= min(int(high), int(most)))
    whole = nf.trunc(x.astype(dtypes.F64))
    return (whole >= float(low)) & (whole < float(high + 1))  # both are exact, which `high` may not be


def _kind(dtype: np.dtype[Any]) -> str:
    return dtypes.kind(dtype).replace("u", "i")
