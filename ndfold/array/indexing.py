"""Indexing by arrays of integers and by masks.

Shapes are always known, so a mask is counted when it is used. A lazy index is computed then too, unless it
looks up the result of a reduction.
"""

from __future__ import annotations

from typing import Any, Generic, Self

import numpy as np
from numpy.typing import NDArray

from ndfold.array.assigning import assign
from ndfold.array.base import ArrayLike, check_unpacking, expression, operand
from ndfold.array.dask_fallback import falls_to_dask
from ndfold.array.masked_updates import note_selection
from ndfold.array.subscripts import (
    BATCH_SHARE,
    SMALL_TABLE,
    ArrayT,
    Indexable,
    Indices,
    Selection,
    checked_indices,
    is_basic,
    memory_limit,
    moved,
    pin_random_values,
    selection_of,
    true_positions,
)
from ndfold.array.views import ALL
from ndfold.execution.masks import counted
from ndfold.interop.intake import numpy_array
from ndfold.ir import rearranging
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import checked_axis
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.sparse.recognizing import looks_sparse
from ndfold.stages.regroup import READ_COST

SMALL_MASK = 2**16  # the positions of a mask up to this size are listed, which takes one pass fewer
LONG_INDEX = 2**20
RARE = 64  # a stored mask that selects at most one value in so many has its positions listed


class Indexing(Indexable):
    @falls_to_dask
    def __getitem__(self, key: Any) -> Self:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(is_basic, parts)):
            return super().__getitem__(key)
        found = _gathered(selection := selection_of(self, parts))
        if (mask := selection.lazy_mask) is not None:
            note_selection(expression(found), expression(selection.view), mask)
        return found

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(is_basic, parts)):
            super().__setitem__(key, value)
        else:
            assigned = operand(value, "value")
            assign(selection_of(self, parts), assigned)

    @property
    def vindex(self) -> VectorIndexer[Self]:
        """Pointwise indexing, as in dask.array: ``x.vindex[rows, columns]``."""
        return VectorIndexer(self)

    def nonzero(self, /) -> tuple[Self, ...]:
        """The indices of the elements that are not zero, as an array for each axis.

        They are found now, since their number is the shape.

        Raises
        ------
        MemoryLimitError
            After counting them, if they cannot fit in memory.

        Examples
        --------
        >>> nf.compute(*nf.nonzero([[0, 7], [5, 0]]))
        (array([0, 1]), array([1, 0]))
        """
        mask = self.astype(BOOL)
        if not mask.ndim:
            raise ValueError("nonzero needs at least one axis. Reshape the array to (1,).")
        pin_random_values(mask, mask)
        return tuple(type(self)(expression(each, share=True)) for each in true_positions(mask))

    def take(self, indices: ArrayLike, axis: int | None = None, *, mode: str = "raise") -> Self:
        """The elements at `indices` along `axis`, or in the flat array. Lazy indices are computed now.

        `mode` is what to do with an index that is out of bounds: "raise", "wrap" or "clip".

        Examples
        --------
        >>> nf.take([10, 20, 30], [2, -3, 2]).compute()
        array([30, 10, 30])
        """
        given = self.ravel() if axis is None else self
        pin_random_values(given, indices)
        along, listed = checked_axis(0 if axis is None else axis, given.ndim), numpy_array(indices, "indices")
        listed = listed.astype(np.intp) if listed.dtype == BOOL else listed
        if mode not in ("raise", "wrap", "clip"):
            raise ValueError(f"take: mode must be 'raise', 'wrap' or 'clip', not {mode!r}.")
        if mode != "raise" and listed.dtype.kind in "iu" and (n := given.shape[along]):
            listed = listed.astype(np.intp) % n if mode == "wrap" else listed.astype(np.intp).clip(0, n - 1)
        return type(self)(
            rearranging.take(given._expr, checked_indices(listed, given.shape[along], along), along)
        )


def _gathered(selection: Selection[ArrayT]) -> ArrayT:
    view, [(_, part), *others], place = selection
    if not others and part.dtype == BOOL and part.size > SMALL_MASK and view.size:
        is_sparse = isinstance(part, Indexable) and looks_sparse(expression(part))
        if not (is_sparse or expression(view).sparse):
            return moved(_compressed(view, part), 1, 0, place).copy()
    if not others and part.dtype.kind in "iu" and _is_a_table(view, part):
        index = expression(part if isinstance(part, Indexable) else selection.indices()[0], share=True)
        found = type(view)(rearranging.looked_up(expression(view), index))
        return moved(found, part.ndim, 0, place).copy()
    indices = selection.indices()
    if len(indices) > 1 and (lists := _crossed(indices)):
        for axis, listed in enumerate(lists):
            view = type(view)(rearranging.take(expression(view), listed, axis))
        return moved(view, len(lists), 0, place).copy()
    taken = type(view)(rearranging.at_points(expression(view), indices))
    return moved(taken, indices[0].ndim, 0, place).copy()


def _crossed(indices: list[Indices]) -> list[Indices] | None:
    """A list for each axis, if broadcast indices take every combination of those, as from `numpy.ix_`."""
    rank, lists = len(indices), []
    if indices[0].ndim != rank or not indices[0].size:
        return None
    for axis, each in enumerate(indices):
        if any(each.strides[k] and each.shape[k] > 1 for k in range(rank) if k != axis):
            return None
        lists.append(each[tuple(ALL if k == axis else 0 for k in range(rank))])
    return lists


def _is_a_table(x: Indexable, index: Indexable | Indices) -> bool:
    """Whether rows are taken again and again: of a reduction's result, or by a very long lazy index."""
    if not 0 < x.shape[0] < index.size or not x.size or looks_sparse(expression(x)):
        return False
    if isinstance(index, Indexable) and index.size > LONG_INDEX and x.nbytes <= SMALL_TABLE:
        return not expression(index).sparse
    is_small = isinstance(index, Indexable) or x.nbytes <= SMALL_TABLE  # a list says which part a task needs
    return is_small and any(each.op is Op.REDUCE for each in nodes(expression(x)))


def _compressed(x: ArrayT, mask: Indexable | NDArray[np.bool_]) -> ArrayT:
    """What a mask of the leading axes selects."""
    if isinstance(mask, Indexable):
        check_unpacking(mask)
        pin_random_values(x, mask)
    rows, room = expression(x.reshape(mask.size, *x.shape[mask.ndim :])), memory_limit() // BATCH_SHARE
    found = counted(expression(mask), x.size // mask.size, room)
    # Rows that lie far apart are quicker to read one by one, and their list is no longer than the totals.
    is_listed = x.size > mask.size and found.total * READ_COST <= x.size
    # So are the few values that a known mask selects, which may each stand for a row, as in a column.
    is_listed |= found.mask.op is Op.SOURCE and found.total * RARE <= mask.size
    if is_listed and 8 * found.total <= room:
        return type(x)(rearranging.take(rows, found.positions(), 0))
    return type(x)(found.selected(rows))


class VectorIndexer(Generic[ArrayT]):
    """Indexing in which the axes of the indices always come first, as with Dask's ``vindex``."""

    def __init__(self, x: ArrayT) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> ArrayT:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(is_basic, parts)):
            return self._x[key]
        return _gathered(selection_of(self._x, parts, leading=True))

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(is_basic, parts)):
            self._x[key] = value
        else:
            assign(selection_of(self._x, parts, leading=True), operand(value, "value"))
