"""Summary statistics from one read."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndfold.api import elementwise, reductions
from ndfold.api.computing import compute
from ndfold.api.creation import asarray, full
from ndfold.api.reductions import Axis
from ndfold.array import Array, ArrayLike, method
from ndfold.ir.dtypes import is_exact
from ndfold.ir.indexing import MAX_SIZE, checked_axes, volume


def statistics(x: Array, axis: Axis = None) -> dict[str, Array]:
    """What `describe` computes, still lazy."""
    count = volume(x.shape, checked_axes(axis, x.ndim))
    finite = None if is_exact(x.dtype) else elementwise.isfinite(x)
    mean = reductions.mean(x, axis, where=finite)
    ordered = count and x.dtype.kind != "c"
    if count > MAX_SIZE:  # only a sparse array is so large
        total = full(mean.shape, float(count))
        zeros = total - reductions.count_nonzero(x, axis)
    else:
        total, zeros = full(mean.shape, count), reductions.match_condition(x, "eq", 0, axis=axis)
    return {
        "count": total,
        "nan": reductions.match_condition(x, "nan", axis=axis),
        "inf": reductions.count_nonzero(elementwise.isinf(x) & ~elementwise.isnan(x), axis),
        "zeros": zeros,
        "min": reductions.min(x, axis, where=finite) if ordered else full(mean.shape, np.nan),
        "max": reductions.max(x, axis, where=finite) if ordered else full(mean.shape, np.nan),
        "absmax": reductions.absmax(x, axis, where=finite),
        "mean": mean,
        "std": reductions.std(x, axis, where=finite),
        "norm2": reductions.norm2(x, axis, where=finite),
    }


@method
def describe(x: ArrayLike, axis: Axis = None, *, scheduler: Any = None) -> dict[str, Any]:
    """Compute an array's summary statistics, in one read.

    Returns
    -------
    dict
        ``count`` is the number of elements, and ``nan``, ``inf`` and ``zeros`` say how many are
        those. ``min``, ``max``, ``absmax``, ``mean``, ``std`` and ``norm2`` are of the finite
        ones, so that a single NaN does not hide the rest. What has no value is NaN.
        From 2**63 elements on, ``count`` and ``zeros`` are floats.

    Examples
    --------
    >>> stats = nf.describe([3.0, np.nan, 4.0])
    >>> int(stats["count"]), int(stats["nan"]), float(stats["mean"]), float(stats["norm2"])
    (3, 1, 3.5, 5.0)
    """
    computed: dict[str, Any] = compute(statistics(asarray(x), axis), scheduler=scheduler)[0]
    return computed
