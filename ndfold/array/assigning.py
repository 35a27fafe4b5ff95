"""Assigning to the positions that masks and arrays of integers name."""

from __future__ import annotations

import math

import numpy as np

from ndfold.array.base import converted, expression
from ndfold.array.masked_updates import everywhere
from ndfold.array.subscripts import (
    SMALL_TABLE,
    SPREAD,
    ArrayT,
    Indices,
    Selection,
    check_fits,
    moved,
)
from ndfold.array.views import broadcast_to, expand_dims
from ndfold.ir import rearranging
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import Shape
from ndfold.ir.node import Operand, coerce, where
from ndfold.ir.operations import fitted, source, squeeze
from ndfold.ir.ops import Op
from ndfold.sparse.recognizing import looks_sparse
from ndfold.storage.scattered import Scattered

FEW_POSITIONS = 16  # up to this many are assigned one by one, which needs no table of positions


def assign(selection: Selection[ArrayT], value: Operand) -> None:
    view, arrays, place = selection
    count = sum(part.ndim if part.dtype == BOOL else 1 for _, part in arrays)
    rank = max(1 if part.dtype == BOOL else part.ndim for _, part in arrays)
    lengths, rest = view.shape[:count], view.shape[count:]
    expr = coerce(value, view.dtype, Op.SCALAR)
    if (lazy := selection.lazy_mask) is not None and (
        whole := everywhere(expr, lazy, view.shape)
    ) is not None:
        return _assign_where(view, type(view)(lazy), type(view)(whole))
    extra = len(expr.shape) - rank - len(rest)
    expr = fitted(expr, expr.shape[extra:]) if extra > 0 else expr
    values = moved(expand_dims(type(view)(expr), range(-extra)), rank, place, 0)
    same = None  # what every position gets, if they all get the same
    if values.shape[:rank] == (1,) * rank:
        same = broadcast_to(type(view)(squeeze(expression(values), range(rank))), rest)
        if len(arrays) == 1 and (mask := arrays[0][1]).dtype == BOOL and mask.size:  # nothing to count
            return _assign_where(view, converted(type(view), mask), same)
    indices = selection.indices()
    shape, size = indices[0].shape, indices[0].size
    if any(n not in (1, m) for n, m in zip(values.shape, shape + rest, strict=True)):
        selected = (*rest[:place], *shape, *rest[place:])
        raise ValueError(
            f"Shape {expr.shape} does not broadcast to {selected}, which the index or mask selects."
        )
    values = broadcast_to(values, shape + rest)
    if size <= FEW_POSITIONS:
        for at in np.ndindex(shape):
            view[tuple(each[at] for each in indices)] = values[at]
        return
    box = tuple(slice(int(each.min()), int(each.max()) + 1) for each in indices)
    cells = math.prod(span.stop - span.start for span in box)
    is_dense = not (looks_sparse(expression(view)) or looks_sparse(expression(values)))
    if is_dense and SPREAD * size < cells < 2**63 and (same is not None or values.nbytes <= SMALL_TABLE):
        return _assign_spread(view[box], _within(indices, box), values, same)
    slots = _slots(indices, box, lengths)
    if same is None:
        same = type(view)(rearranging.take(expression(values.reshape(size, *rest)), slots.clip(0), 0))
    _assign_where(view[box], type(view)(expression(slots >= 0, share=True)), same)


def _within(indices: list[Indices], box: tuple[slice, ...]) -> tuple[Indices, ...]:
    return tuple(each.ravel() - span.start for each, span in zip(indices, box, strict=True))


def _assign_spread(view: ArrayT, indices: tuple[Indices, ...], values: ArrayT, same: ArrayT | None) -> None:
    """Assign to positions that lie far apart, with no table of those between them."""
    lengths, size = view.shape[: len(indices)], len(indices[0])
    # Backwards, because the last of the indices that name a position gives its value.
    positions, from_end = np.unique(np.ravel_multi_index(indices, lengths)[::-1], return_index=True)
    if same is None:
        rows = expression(values.reshape(size, *view.shape[len(indices) :]))
        slots = source(
            Scattered(lengths, positions, (size - 1 - from_end).astype(np.min_scalar_type(size)), 0)
        )
        same = type(view)(rearranging.looked_up(rows, slots))
    mask = source(Scattered(lengths, positions, np.ones(len(positions), BOOL), False))
    _assign_where(view, type(view)(mask), same)


def _slots(indices: list[Indices], box: tuple[slice, ...], lengths: Shape) -> Indices:
    """For each position in the box, the last of the indices that names it, or -1."""
    shape = [span.stop - span.start for span in box]
    check_fits(
        17 * math.prod(shape),  # the table, a copy with no -1, and a mask
        f"A table of assigned positions within {lengths}",
        "Assign to nearer positions, or use nf.where with a mask.",
    )
    slots = np.full(shape, -1, np.intp)
    slots[_within(indices, box)] = np.arange(indices[0].size)
    return slots


def _assign_where(view: ArrayT, mask: ArrayT, values: ArrayT) -> None:
    chosen = expand_dims(mask, range(mask.ndim, view.ndim))
    view._binding.rebind(where(chosen._expr, values._expr, view._expr, Op.SCALAR))
