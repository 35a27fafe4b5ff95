"""`numpy.pad`, which has more modes than ndfold's own."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndfold.api import (
    creation,
    rearranging,
    views,
)
from ndfold.array import Array, ArrayLike, array_of, expression
from ndfold.array.dask_fallback import in_dask
from ndfold.array.views import sliced
from ndfold.ir.rearranging import materialized

_PAD_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}


def pad(x: ArrayLike, /, pad_width: Any, mode: str = "constant", kwargs: Any = None) -> Any:
    array, options = array_of(x), dict(kwargs or {})
    if options.pop("reflect_type", "even") != "even":
        raise ValueError("pad on a lazy array has no odd reflection.")
    if mode == "constant" or mode in rearranging.PAD_MODES:
        return rearranging.pad(array, pad_width, mode, **options)
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise ValueError(f"pad_width must be integers of at least 0, not {pad_width!r}.")
    if mode in _PAD_STATISTICS and (mode == "mean" or array.dtype.kind != "c"):
        return _pad_with_statistics(array, widths, mode, **options)
    if mode == "linear_ramp":
        return _pad_with_ramps(array, widths, **options)
    if mode == "empty":
        return rearranging.pad(array, widths.tolist(), **options)
    return in_dask(np.pad, array.todense(), tuple(map(tuple, widths.tolist())), mode, **options)


def _pad_with_statistics(x: Array, widths: Any, mode: str, stat_length: Any = None) -> Array:
    lengths = np.broadcast_to(max(x.shape, default=1) if stat_length is None else stat_length, widths.shape)
    if (lengths < 1).any():
        raise ValueError(f"pad: a {mode} needs at least one value, so stat_length must be positive.")
    for axis, (first, last) in enumerate(lengths.tolist()):
        if not widths[axis].any():
            continue
        ends = []
        for part, width in zip((slice(first), slice(-last, None)), widths[axis].tolist(), strict=True):
            found = getattr(sliced(x, axis, part), _PAD_STATISTICS[mode])(axis, keepdims=True)
            if axis < x.ndim - 1:  # the later axes' statistics would each compute it again
                found = Array(materialized(expression(found)))
            ends.append(
                (found.round() if x.dtype.kind in "iu" else found).astype(x.dtype).repeat(width, axis)
            )
        x = rearranging.concat([ends[0], x, ends[1]], axis)
    return x.copy()


def _pad_with_ramps(x: Array, widths: Any, end_values: Any = 0) -> Array:
    ends = np.broadcast_to(end_values, widths.shape)
    for axis in range(x.ndim):
        ramps = []
        for part, width, end in zip(
            (slice(1), slice(-1, None)), widths[axis].tolist(), ends[axis], strict=True
        ):
            edge = sliced(x, axis, part).astype(np.result_type(x.dtype, end, 1.0))
            steps = creation.arange(width, dtype=edge.real.dtype)[(..., *[None] * (x.ndim - 1 - axis))]
            ramp: Any = steps * ((edge - end) / max(width, 1)) + end
            ramps.append((np.floor(ramp) if x.dtype.kind in "iu" else ramp).astype(x.dtype))
        x = rearranging.concat([ramps[0], x, views.flip(ramps[1], axis)], axis)
    return x
