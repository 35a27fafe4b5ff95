"""Summary statistics from one read."""

from __future__ import annotations

from typing import Any, TypeVar

import numpy as np

from ndfold.array.base import Axis, expression
from ndfold.array.computing import computed
from ndfold.array.elementwise import Elementwise
from ndfold.array.reductions import Reductions
from ndfold.ir.dtypes import is_exact
from ndfold.ir.indexing import MAX_SIZE, checked_axes, volume
from ndfold.ir.node import broadcast
from ndfold.ir.operations import operate
from ndfold.ir.ops import Op

ArrayT = TypeVar("ArrayT", bound="Describe")


class Describe(Elementwise, Reductions):
    __slots__ = ()

    def describe(self, axis: Axis = None, *, scheduler: Any = None) -> dict[str, Any]:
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
        lazy = statistics(self, axis)
        return dict(zip(lazy, computed(lazy.values(), scheduler=scheduler), strict=True))


def statistics(x: ArrayT, axis: Axis = None) -> dict[str, ArrayT]:
    """What `describe` computes, still lazy."""
    count = volume(x.shape, checked_axes(axis, x.ndim))
    finite = None if is_exact(x.dtype) else type(x)(operate(Op.ISFINITE, x._expr))
    mean = x.mean(axis, where=finite)

    def full(value: float) -> ArrayT:
        return type(x)(broadcast(expression(value), mean.shape))

    ordered = count and x.dtype.kind != "c"
    if count > MAX_SIZE:  # only a sparse array is so large
        total = full(float(count))
        zeros = total - x.count_nonzero(axis)
    else:
        total, zeros = full(count), x.match_condition("eq", 0, axis=axis)
    return {
        "count": total,
        "nan": x.match_condition("nan", axis=axis),
        "inf": type(x)(operate(Op.ISINF, x._expr) & ~operate(Op.ISNAN, x._expr)).count_nonzero(axis),
        "zeros": zeros,
        "min": x.min(axis, where=finite) if ordered else full(np.nan),
        "max": x.max(axis, where=finite) if ordered else full(np.nan),
        "absmax": x.absmax(axis, where=finite),
        "mean": mean,
        "std": x.std(axis, where=finite),
        "norm2": x.norm2(axis, where=finite),
    }
