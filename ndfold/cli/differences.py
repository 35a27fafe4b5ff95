"""How far apart two tensors are, as lazy figures that lose no bit of either."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import ndfold as nf
from ndfold.ir.dtypes import is_exact
from ndfold.storage.variables import Variable


class Operand(NamedTuple):
    values: nf.Array  # decoded, with NaN where they are missing
    stored: nf.Array  # the numbers that those were made from, which decoding may have rounded
    packing: tuple[Any, Any] = None, None  # the scale and the offset that lead from the one to the other

    @classmethod
    def of(cls, array: Variable, decode: bool) -> Operand:
        found = array.decoding if decode else None
        exact = array.values(decode and found is None)
        stored = nf.Array(exact)
        if found is None:
            return cls(stored, stored)
        return cls(nf.Array(found.applied(exact)), stored.astype(found.seen_as), (found.scale, found.offset))

    @property
    def exact(self) -> nf.Array:
        """The physical values, wherever they are not missing."""
        return self.stored if self.packing == (None, None) else self.values


class Difference:
    def __init__(self, a: Operand, b: Operand, axis: tuple[int, ...] | None = None) -> None:
        self._axis = axis
        self._x, self._y = _wide(a.values), _wide(b.values)
        self._finite = nf.isfinite(self._x) & nf.isfinite(self._y)
        scale = a.packing[0]
        self._gap = _gap(a.stored, b.stored) if a.packing == b.packing else _gap(a.exact, b.exact)
        if a.packing == b.packing and scale is not None:
            self._gap = self._gap * float(scale)

    def tallies(self, rtol: float, atol: float) -> dict[str, Any]:
        gap, x, y, finite, axis = self._gap, self._x, self._y, self._finite, self._axis
        matched = (x == y) | (nf.isnan(x) & nf.isnan(y))
        return {
            "outside": nf.count_nonzero(finite & (abs(gap) > (atol + abs(rtol * y) if rtol else atol)), axis),
            "nonfinite": nf.count_nonzero(~finite & ~matched, axis),
            "max_diff": nf.absmax(nf.where(finite, gap, 0), axis),
        }

    def norms(self, scale: float = 1) -> dict[str, Any]:
        """The norm of the difference, and both sides' norms and cosine for each real or imaginary part."""
        x, y, axis = self._x, self._y, self._axis
        gap, x, y = (self._gap, x, y) if scale == 1 else (x * scale - y * scale, x * scale, y * scale)
        gap, x, y = (nf.where(self._finite, each, 0) for each in (gap, x, y))
        parts = [(x.real, y.real), (x.imag, y.imag)] if "c" in (x.dtype.kind, y.dtype.kind) else [(x, y)]
        each = [(nf.norm2(p, axis), nf.norm2(q, axis), nf.cosine_similarity(p, q, axis)) for p, q in parts]
        return {"norms": (nf.norm2(gap, axis), each)}


def sizes(norms: Any) -> tuple[float, float, float]:
    """The norms of the difference, of A and of B."""
    gap, parts = norms
    return float(gap), math.hypot(*(part[0] for part in parts)), math.hypot(*(part[1] for part in parts))


def _wide(x: nf.Array) -> nf.Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _gap(a: nf.Array, b: nf.Array) -> nf.Array:
    """``a - b``, which is 0 only for equal values, whatever their dtypes."""
    (a_high, *a_low), (b_high, *b_low) = _split(a), _split(b)
    return a_high - b_high + (sum(a_low) - sum(b_low)) if a_low or b_low else a_high - b_high


def _split(x: nf.Array) -> list[nf.Array]:
    """Floats that add up to `x` exactly. A 64-bit integer has 11 bits more than a float64 holds."""
    if not is_exact(x.dtype) or x.dtype.itemsize < 8:
        return [_wide(x)]
    low = nf.where(abs(_wide(x)) >= 2.0**53, x & (2**11 - 1), 0)
    return [_wide(x - low), _wide(low)]
