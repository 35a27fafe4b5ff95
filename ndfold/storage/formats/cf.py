"""The CF conventions for packed and missing values, with the dtypes and the bits that xarray gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ndfold.errors import FormatError
from ndfold.expr.dtypes import F32, F64, I64, DType
from ndfold.expr.indexing import Box
from ndfold.storage.protocol import Handle, Stored, Values

PACKING = ("scale_factor", "add_offset")
MARKS = ("_FillValue", "missing_value")
ATTRIBUTES = (*PACKING, *MARKS, "_Unsigned")
MASKING = (*MARKS, "valid_min", "valid_max", "valid_range")  # these have the dtype of the stored values


def decoded(stored: Stored, attrs: Mapping[str, Any]) -> Stored:
    """The physical values. Raises `FormatError` if a scale or an offset is not one number."""
    if stored.dtype.kind not in "iufc":
        return stored
    scale, offset = (_number(attrs.get(key), key, stored.label) for key in PACKING)
    seen_as = _signedness(stored.dtype, attrs.get("_Unsigned"))
    fills, missing = (_marks(attrs.get(key)) for key in MARKS)
    if seen_as != stored.dtype:  # _FillValue names a bit pattern, and missing_value a number
        missing = [mark for mark in missing if mark not in fills]
        fills = [mark.astype(seen_as).item() if mark.dtype.kind in "iu" else mark for mark in fills]
    marks = fills + missing

    packed = scale is not None or offset is not None
    if seen_as.kind in "fc" and not marks and any(key in attrs for key in MARKS):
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


def kept(label: str, attrs: Mapping[str, Any], stored: DType | None, new: DType) -> list[str]:
    """The attributes that still apply once new values replace an array's. `stored` is None if unknown.

    Floats are taken to be decoded, with NaN where they are missing. Integers can only be marked.
    """
    packing = [each for each in PACKING if each in attrs]
    stale = {*ATTRIBUTES, *MASKING, "actual_range"}
    if stored is not None and stored.kind in "iu":
        stored = stored.newbyteorder("=")
        _check_replacement(label, attrs, packing, stored, new)
        if new.kind in "iu" and not packing and (new == stored or "_Unsigned" not in attrs):
            stale -= {"_Unsigned", *(each for each in MASKING if _fits(attrs.get(each), new))}
    if _text(attrs.get("dtype")) == "bool" and (stored is None or new != stored):  # xarray would cast to it
        stale.add("dtype")
    return [each for each in attrs if each not in stale]


def _fits(value: Any, dtype: DType) -> bool:
    flat, limits = np.ravel(value), np.iinfo(dtype)
    return flat.dtype.kind in "iuf" and all(
        limits.min <= n <= limits.max and n % 1 == 0 for n in flat.tolist()
    )


def _check_replacement(
    label: str, attrs: Mapping[str, Any], packing: list[str], stored: DType, new: DType
) -> None:
    """Refuse to replace integers with values that would lose what gives them their meaning."""
    is_time = " since " in _text(attrs.get("units")) or _text(attrs.get("dtype")).startswith("timedelta")
    # With no mark, xarray writes a missing time as the lowest int64, which is no time as a float.
    hides_nat = stored == I64 and not any(each in attrs for each in MARKS)
    rounds = new.itemsize < min(2 * stored.itemsize, F64.itemsize)
    if is_time and not packing and new.kind not in "iu" and (hides_nat or rounds):
        raise ValueError(
            f"{label} holds times as {stored}, and {new} could round them or lose the missing ones. "
            "Save integers, or choose another name."
        )
    if packing and new == stored:
        raise ValueError(
            f"{label} is packed as {new} with {' and '.join(packing)}, which a save does not keep, so new "
            f"{new} values could not be unpacked. Save the decoded values, or choose another name."
        )


def check_store(label: str, attrs: Mapping[str, Any], stored: DType, new: DType) -> None:
    """Decoded values have NaN in place of a mark, and a cast would make a number of it."""
    marks = [mark for each in MARKS for mark in _marks(attrs.get(each))]
    if marks and stored.kind in "iu" and new.kind not in "biu":
        raise TypeError(
            f"{label} holds {stored} with {marks[0]} for a missing value, so it cannot take {new}. Compute "
            f"on it with decode=False, or store nf.where(nf.isnan(x), {marks[0]}, x).astype('{stored}')."
        )


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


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
    kind = {("i", "true"): "u", ("u", "false"): "i"}.get((dtype.kind, _text(unsigned)))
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
