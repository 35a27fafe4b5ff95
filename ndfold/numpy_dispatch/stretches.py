"""`ufunc.reduceat`: a reduction of each stretch from one index to the next."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ndfold.api.rearranging import concat
from ndfold.array import Array, ArrayLike
from ndfold.array.subscripts import pin_random_values
from ndfold.array.views import sliced
from ndfold.interop.intake import numpy_array
from ndfold.ir.indexing import checked_axis
from ndfold.ir.operations import source
from ndfold.storage.scattered import Scattered

MOST_LISTED = 2**26  # labels. To make them by a scan takes half as long again


def reduced_at(reduction: Callable[..., Array], x: Array, indices: ArrayLike, axis: int) -> Array:
    """The last stretch goes to the axis's end. One whose next index is no higher has a single element."""
    pin_random_values(x, indices)
    starts, axis = numpy_array(indices, "indices"), checked_axis(axis, x.ndim)
    length = x.shape[axis]
    if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
        raise TypeError(f"reduceat takes a vector of integers, not {starts.dtype} of shape {starts.shape}.")
    if not ((starts >= 0) & (starts < length)).all():
        raise IndexError(f"reduceat: an index is not from 0 to {length - 1}.")
    starts = starts.astype(np.intp)
    if not (x.size and starts.size):
        return x.take(starts, axis)
    steps = np.diff(starts, append=length)
    if steps[0] > 0 and (steps[:-1] == steps[0]).all():  # a reshape needs no label for each position
        shape = (*x.shape[:axis], len(starts) - 1, steps[0], *x.shape[axis + 1 :])
        even, last = sliced(x, axis, slice(starts[0], starts[-1])), sliced(x, axis, slice(starts[-1], None))
        return concat([reduction(even.reshape(shape), axis + 1), reduction(last, axis, keepdims=True)], axis)
    counts = steps.clip(1)
    if (steps > 0).all():
        x = sliced(x, axis, slice(starts[0], None))
    else:  # the stretches overlap, so their positions are listed
        x = x.take(np.arange(counts.sum()) + (starts + counts - counts.cumsum()).repeat(counts), axis)
    return reduction(x.groupby(_labels(counts), axis, len(starts)))


def _labels(counts: NDArray[np.intp]) -> ArrayLike:
    """Each stretch's number, for each of its positions. Many are made as they are needed."""
    ends, dtype = counts.cumsum(), np.min_scalar_type(len(counts))
    if ends[-1] <= MOST_LISTED:
        return np.arange(len(counts), dtype=dtype).repeat(counts)
    is_start = Scattered((int(ends[-1]),), ends[:-1], np.ones(len(ends) - 1, bool), False)
    return Array(source(is_start)).cumsum(0)
