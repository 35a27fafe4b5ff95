"""What makes `ndfold` an Array API namespace: dtypes, constants, devices and inspection."""

from __future__ import annotations

import builtins
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from ndfold.array import Array, ArrayLike
from ndfold.array.protocols import API_VERSIONS, DEVICE, check_device
from ndfold.ir import dtypes
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import MAX_RANK

__array_api_version__ = API_VERSIONS[-1]

e, inf, nan, pi = math.e, math.inf, math.nan, math.pi
newaxis = None

bool = dtypes.BOOL
int8, int16, int32, int64 = (np.dtype(f"i{size}") for size in (1, 2, 4, 8))
uint8, uint16, uint32, uint64 = (np.dtype(f"u{size}") for size in (1, 2, 4, 8))
float16, bfloat16, float32, float64 = dtypes.F16, dtypes.BF16, dtypes.F32, dtypes.F64
complex64, complex128 = dtypes.C64, dtypes.C128

_STANDARD = (bool, int8, int16, int32, int64, uint8, uint16, uint32, uint64)
_STANDARD_FLOATS = (float32, float64, complex64, complex128)
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
Kind = DTypeLike | tuple[DTypeLike, ...]


def _dtype_of(x: Any) -> Any:
    return x.dtype if isinstance(x, Array) else x


def result_type(*arrays_and_dtypes: ArrayLike | DTypeLike) -> DType:
    """The dtype to which NumPy promotes arrays, dtypes and Python numbers.

    Examples
    --------
    >>> nf.result_type(nf.ones(2, nf.int8), nf.uint8, 1)
    dtype('int16')
    """
    return np.result_type(*map(_dtype_of, arrays_and_dtypes))


def can_cast(from_: ArrayLike | DTypeLike, to: DTypeLike, /, casting: Any = "safe") -> builtins.bool:
    """Whether an array or a dtype converts to `to`, by `numpy.can_cast`.

    Examples
    --------
    >>> nf.can_cast(nf.int8, nf.int16), nf.can_cast(nf.int8, nf.uint64)
    (True, False)
    """
    return np.can_cast(_dtype_of(from_), to, casting)


def isdtype(dtype: DTypeLike, kind: Kind) -> builtins.bool:
    """Whether `dtype` is the dtype or of the kind named, or matches one of a tuple of those.

    Examples
    --------
    >>> nf.isdtype(nf.bfloat16, "real floating"), nf.isdtype(nf.bool, ("integral", nf.float32))
    (True, False)
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return np.dtype(dtype) == np.dtype(kind)
    if kind not in _KINDS:
        raise ValueError(f"kind must be a dtype or one of {', '.join(_KINDS)}, not {kind!r}.")
    return dtypes.kind(np.dtype(dtype)) in _KINDS[kind]


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


def finfo(type: ArrayLike | DTypeLike, /) -> FloatInfo:
    """The limits of a floating-point dtype or array, as Python numbers.

    Examples
    --------
    >>> nf.finfo(nf.bfloat16).eps
    0.0078125
    """
    found = ml_dtypes.finfo(result_type(type))
    limits = map(float, (found.eps, found.max, found.min, found.smallest_normal))
    return FloatInfo._make((found.bits, *limits, np.dtype(found.dtype)))


def iinfo(type: ArrayLike | DTypeLike, /) -> np.iinfo[Any]:
    """The limits of an integer dtype or array.

    Examples
    --------
    >>> nf.iinfo(nf.int8).max
    127
    """
    return np.iinfo(result_type(type))


@dataclass(frozen=True)
class Info:
    """The standard's inspection interface."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return DEVICE

    def devices(self) -> list[str]:
        return [DEVICE]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        check_device(device)
        return {
            "real floating": float64,
            "complex floating": complex128,
            "integral": int64,
            "indexing": int64,
        }

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, DType]:
        check_device(device)
        return {
            each.name: each for each in _STANDARD + _STANDARD_FLOATS if kind is None or isdtype(each, kind)
        }


def __array_namespace_info__() -> Info:
    """The namespace's capabilities, devices and dtypes."""
    return Info()
