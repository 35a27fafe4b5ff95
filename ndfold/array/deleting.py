"""Leaving out positions along an axis, in memory that follows their number and not the axis's length."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ndfold.array.indexing import SMALL_MASK
from ndfold.array.subscripts import Indices, checked_indices
from ndfold.execution.masks import CountedMask, run_length
from ndfold.interop.intake import numpy_array
from ndfold.ir import rearranging
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import along
from ndfold.ir.node import Expr, view
from ndfold.ir.operations import indexed, source
from ndfold.sparse.recognizing import looks_sparse
from ndfold.storage.scattered import Scattered

FEW_GAPS = 8  # around up to this many gaps, what is kept is a join of slices


def deleted(x: Expr, which: Any, axis: int) -> Expr:
    """`x` without the positions along `axis` that a slice, integers or a mask name."""
    length = x.shape[axis]
    span = range(length)[which] if isinstance(which, slice) else None
    if span and abs(span.step) == 1 and not looks_sparse(x):
        first, last = sorted((span[0], span[-1]))
        return _joined(x, np.array([0, last + 1]), np.array([first, length]), axis)
    removed = _positions(which, length, axis)
    if looks_sparse(x) or 0 in x.shape:
        return rearranging.take(x, np.delete(np.arange(length), removed), axis)
    starts, stops = np.r_[0, removed + 1], np.r_[removed, length]
    if np.count_nonzero(is_kept := starts < stops) <= FEW_GAPS + 1:
        is_kept[0] = True  # a join needs one part, even if it is empty
        return _joined(x, starts[is_kept], stops[is_kept], axis)
    if length <= SMALL_MASK:
        return rearranging.take(x, np.delete(np.arange(length), removed), axis)
    rows = _swapped(x, axis)
    run = run_length(length, math.prod(rows.shape[1:]))
    edges = np.r_[0:length:run, length]
    mask = source(Scattered((length,), removed, np.zeros(len(removed), BOOL), True))
    return _swapped(CountedMask(mask, edges - np.searchsorted(removed, edges), run).selected(rows), axis)


def _positions(which: Any, length: int, axis: int) -> Indices:
    """Ascending and distinct."""
    if isinstance(which, slice):
        return np.sort(np.arange(*which.indices(length)))
    given = numpy_array(which, "obj")
    if given.dtype != BOOL or not given.size:
        return np.unique(checked_indices(given, length, axis))
    if given.shape != (length,):
        raise ValueError(f"delete: a mask of shape {given.shape} does not fit an axis of length {length}.")
    return np.flatnonzero(given)


def _joined(x: Expr, starts: Indices, stops: Indices, axis: int) -> Expr:
    spans = map(slice, starts.tolist(), stops.tolist())
    return rearranging.concat([indexed(x, (*[slice(None)] * axis, span)) for span in spans], axis)


def _swapped(x: Expr, axis: int) -> Expr:
    """With `axis` and the first axis exchanged."""
    order = [{0: axis, axis: 0}.get(k, k) for k in range(len(x.shape))]
    index_map = tuple(along(k, range(n)) for k, n in zip(order, x.shape, strict=True))
    return view(x, index_map, tuple(x.shape[k] for k in order))
