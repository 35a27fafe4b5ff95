"""NumPy's functions of signals: convolving, correlating and unwrapping."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndfold.api import creation, elementwise, namespace, rearranging
from ndfold.api.windows import sliding_window_view
from ndfold.array import Array, ArrayLike, as_lazy
from ndfold.array.views import sliced
from ndfold.ir.dtypes import BOOL, is_exact
from ndfold.numpy_dispatch.calling import Function


def _convolve(a: ArrayLike, v: ArrayLike, /, mode: str = "full") -> Array:
    signal, taps = sorted(_vectors(a, v, "convolve"), key=len, reverse=True)
    return _filtered(signal, taps[::-1], mode)


def _correlate(a: ArrayLike, v: ArrayLike, /, mode: str = "valid") -> Array:
    x, y = _vectors(a, v, "correlate")
    y = y.conj() if y.dtype.kind == "c" else y
    return _filtered(x, y, mode) if len(x) >= len(y) else _filtered(y, x, mode)[::-1]


def _vectors(a: ArrayLike, v: ArrayLike, owner: str) -> list[Array]:
    given = [as_lazy(a), as_lazy(v)]
    if any(x.ndim > 1 or not x.size for x in given):
        shapes = " and ".join(str(x.shape) for x in given)
        raise ValueError(f"{owner} takes two vectors that are not empty, and not shapes {shapes}.")
    return [x.ravel() for x in given]


def _filtered(signal: Array, taps: Array, mode: str) -> Array:
    """The sum of each window of `signal` times `taps`, which are no more than it has."""
    reach = len(taps) - 1
    margins = {"valid": (0, 0), "same": (reach - reach // 2, reach // 2), "full": (reach, reach)}
    if mode not in margins:
        raise ValueError(f"mode must be 'valid', 'same' or 'full', not {mode!r}.")
    before, after = margins[mode]
    weights = taps.conj() if taps.dtype.kind == "c" else taps  # since vecdot conjugates them

    def end(part: Array, padding: tuple[int, int]) -> Array:
        """The padding is masked, as its zeros would make NaN of an infinite tap."""
        values, exists = (
            sliding_window_view(rearranging.pad(x, padding), len(taps))
            for x in (part, creation.ones(reach, BOOL))
        )
        return weights.vecdot(values, -1, where=exists)

    parts = [weights.vecdot(sliding_window_view(signal, len(taps)), -1)]
    if before:
        parts.insert(0, end(signal[:reach], (before, 0)))
    if after:
        parts.append(end(signal[-reach:], (0, after)))
    result = rearranging.concat(parts)
    return result.astype(BOOL) if signal.dtype == taps.dtype == BOOL else result


def _unwrap(p: ArrayLike, discont: Any = None, axis: int = -1, period: Any = 2 * np.pi) -> Array:
    phase = as_lazy(p)
    steps, dtype = rearranging.diff(phase, axis=axis), namespace.result_type(phase, period)
    half = period // 2 if is_exact(dtype) else period / 2
    wrapped: Any = (steps + half) % period - half
    if not (is_exact(dtype) and period % 2):  # a step of exactly half a period keeps its direction
        wrapped = elementwise.where((wrapped == -half) & (steps > 0), half, wrapped)
    jumps = elementwise.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    unwrapped = phase.astype(dtype).copy()
    sliced(unwrapped, axis % phase.ndim, slice(1, None))[...] += jumps.cumsum(axis).astype(dtype)
    return unwrapped


SIGNALS: dict[Function, Function] = {
    np.convolve: _convolve,
    np.correlate: _correlate,
    np.unwrap: _unwrap,
}
