"""Which of an array's attributes still hold when new values take its place."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ndfold.expr.dtypes import F64, I64, DType
from ndfold.storage.formats.cf import MARKS, MASKING, PACKING, is_time, marks_in, text


def kept(label: str, attrs: Mapping[str, Any], stored: DType | None, new: DType) -> list[str]:
    """The attributes that still apply once new values replace an array's. `stored` is None if unknown.

    Floats are taken to be decoded, with NaN where they are missing. Integers can only be marked.
    """
    packing = [each for each in PACKING if each in attrs]
    stale = {*PACKING, *MASKING, "_Unsigned", "actual_range"}
    if stored is not None and stored.kind in "iu":
        stored = stored.newbyteorder("=")
        _check_replacement(label, attrs, packing, stored, new)
        if new.kind in "iu" and not packing and (new == stored or "_Unsigned" not in attrs):
            stale -= {"_Unsigned", *(each for each in MASKING if _fits(attrs.get(each), new))}
    if text(attrs.get("dtype")) == "bool" and (stored is None or new != stored):  # xarray would cast to it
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
    # With no mark, xarray writes a missing time as the lowest int64, which is no time as a float.
    hides_nat = stored == I64 and not any(each in attrs for each in MARKS)
    rounds = new.itemsize < min(2 * stored.itemsize, F64.itemsize)
    if is_time(attrs) and not packing and new.kind not in "iu" and (hides_nat or rounds):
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
    marks = [mark for each in MARKS for mark in marks_in(attrs.get(each))]
    if marks and stored.kind in "iu" and new.kind not in "biu":
        raise TypeError(
            f"{label} holds {stored} with {marks[0]} for a missing value, so it cannot take {new}. Compute "
            f"on it with decode=False, or store nf.where(nf.isnan(x), {marks[0]}, x).astype('{stored}')."
        )
