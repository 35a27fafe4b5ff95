"""NumPy's functions of signals: convolving, correlating and unwrapping."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndfold.api import creation, elementwise, namespace, rearranging
from ndfold.api.windows import sliding_window_view
from ndfold.array import Array, ArrayLike, as_lazy, expression
from ndfold.array.views import sliced
from ndfold.ir.dtypes import BOOL, is_exact
from ndfold.ir.node import common_dtype
from ndfold.ir.operations import indexed
from ndfold.ir.rearranging import windows
from ndfold.numpy_dispatch.calling import Function
from ndfold.reductions.apply import reduced
from ndfold.reductions.products import Correlation

# A kernel is quicker than BLAS for a few taps. A block must hold them all, and a run as long beside them.
FEW_TAPS, MOST_TAPS = 48, 2**19
SHORTEST_RUN, RUN_PER_TAP = 2**16, 8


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
    dtype = common_dtype(expression(signal), expression(taps))
    if not is_exact(dtype) and FEW_TAPS < len(taps) <= MOST_TAPS:
        return _filtered_in_runs(signal.todense().astype(dtype), taps.todense().astype(dtype), before, after)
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


def _filtered_in_runs(signal: Array, taps: Array, before: int, after: int) -> Array:
    """By BLAS, on overlapping runs of the signal. Each is told where its margins are, and skips them."""
    reach = len(taps) - 1
    length = len(signal) + before + after - reach
    count = -(-length // min(max(SHORTEST_RUN, RUN_PER_TAP * reach), MOST_TAPS))
    step = -(-length // count)
    runs = windows(expression(signal), 0, count, step + reach, -before, step)
    first = creation.arange(count)[:, None, None] * step - before
    ends = (expression((end - first).clip(0, step + reach)) for end in (0, len(signal)))
    given = [expression(taps[:, None]), indexed(runs, (slice(None), None)), *ends]
    sums = Array(reduced(Correlation(), given, None, 1, keepdims=False))
    return sums[:, :step].ravel()[:length].copy()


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
