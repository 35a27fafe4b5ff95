"""The CF conventions for packed and missing values, with the dtypes and the bits that xarray gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ndfold.errors import FormatError
from ndfold.expr.dtypes import F32, F64, DType
from ndfold.expr.indexing import Box
from ndfold.storage.protocol import Handle, Stored, Values

ATTRIBUTES = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


def decoded(stored: Stored, attrs: Mapping[str, Any]) -> Stored:
    """The physical values. Raises `FormatError` if a scale or an offset is not one number."""
    if stored.dtype.kind not in "iufc":
        return stored
    scale, offset = (_number(attrs.get(key), key, stored.label) for key in ("scale_factor", "add_offset"))
    seen_as = _signedness(stored.dtype, attrs.get("_Unsigned"))
    fills, missing = (_marks(attrs.get(key)) for key in ("_FillValue", "missing_value"))
    if seen_as != stored.dtype:  # _FillValue names a bit pattern, and missing_value a number
        missing = [mark for mark in missing if mark not in fills]
        fills = [mark.astype(seen_as).item() if mark.dtype.kind in "iu" else mark for mark in fills]
    marks = fills + missing

    packed = scale is not None or offset is not None
    if seen_as.kind in "fc" and not marks and ("_FillValue" in attrs or "missing_value" in attrs):
        dtype = seen_as  # xarray does not widen floats whose only mark is NaN
    elif packed:
        dtype = _unpacked(seen_as, scale, offset, bool(marks))
    elif marks and seen_as.kind in "iu":
        dtype = F32 if seen_as.itemsize <= 2 else F64
    else:
        dtype = seen_as
    if dtype == stored.dtype and not marks and not packed:
        return stored
    numbers = tuple(dict.fromkeys(mark for mark in marks if isinstance(mark, np.number | int)))
    return _Decoded(stored, seen_as, dtype, numbers, scale, offset)


def _number(value: Any, key: str, label: str) -> Any:
    """Its type is kept, because that decides the result's dtype and rounding."""
    if value is None:
        return None
    flat = np.ravel(value)
    if flat.size != 1 or flat.dtype.kind not in "iuf" or flat.itemsize > 8:
        raise FormatError(
            f"{label}: its {key} is {value!r:.80}, which is not one number. Open it with decode=False."
        )
    return value if np.isscalar(value) else flat[0]


def _marks(value: Any) -> list[Any]:
    """The values that stand for a missing one. NaN needs no replacing."""
    return [mark for mark in np.ravel(value) if isinstance(mark, np.generic) and mark == mark]


def _signedness(dtype: DType, unsigned: Any) -> DType:
    text = unsigned.decode(errors="replace") if isinstance(unsigned, bytes) else str(unsigned)
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, text))
    return np.dtype(f"{kind}{dtype.itemsize}") if kind else dtype


def _unpacked(stored: DType, scale: Any, offset: Any, masked: bool) -> DType:
    if stored.kind == "c":
        return stored
    of_scale: DType = np.dtype(type(scale))
    if offset is not None:
        single = of_scale == np.dtype(type(offset)) == F32
        return F32 if single and not (stored.kind in "iu" and stored.itemsize == 4) else F64
    # Where an integer scale's type cannot hold the values, xarray fails or cuts them short.
    return of_scale if of_scale.kind == "f" or (np.can_cast(stored, of_scale) and not masked) else F64


class _Decoded(Stored):
    def __init__(
        self, stored: Stored, seen_as: DType, dtype: DType, marks: tuple[Any, ...], scale: Any, offset: Any
    ) -> None:
        self.stored, self.seen_as, self.dtype = stored, seen_as, dtype
        self.marks, self.scale, self.offset = marks, scale, offset
        self.label, self.shape = stored.label, stored.shape
        self.strides, self.grain = stored.strides, stored.grain
        numbers = tuple((type(n).__name__, str(n)) for n in (scale, offset, *marks))
        self.token = (stored.token, str(seen_as), str(dtype), numbers)

    @property
    def files(self) -> tuple[str, ...]:
        return self.stored.files

    def handle_bytes(self, box_bytes: int) -> int:
        count = box_bytes // self.dtype.itemsize
        packed = count * self.seen_as.itemsize
        return self.stored.handle_bytes(packed) + packed + count * bool(self.marks)

    def open(self) -> Handle:
        return _OpenDecoded(self, self.stored.open())


class _OpenDecoded(Handle):
    def __init__(self, array: _Decoded, inner: Handle) -> None:
        self._array, self._inner = array, inner

    def close(self) -> None:
        self._inner.close()

    def read(self, box: Box, out: Values) -> None:
        array = self._array
        packed = self._inner.view(box)
        if packed is None:
            packed = out if out.dtype == array.stored.dtype else np.empty_like(out, array.stored.dtype)
            self._inner.read(box, packed)
        with np.errstate(all="ignore"):
            if packed is not out:
                out[...] = packed if array.seen_as == array.stored.dtype else packed.view(array.seen_as)
            for mark in array.marks:  # compared after the conversion, as xarray does
                np.copyto(
                    out, complex(np.nan, np.nan) if out.dtype.kind == "c" else np.nan, where=out == mark
                )
            if array.scale is not None:
                out *= array.scale
            if array.offset is not None:
                out += array.offset
