"""Indexing by arrays of integers and by masks.

Shapes are always known, so a mask is counted when it is used. A lazy index is computed then too, unless it
looks up the result of a reduction.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from ndfold.array.base import ArrayBase, ArrayLike, check_unpacking, converted, expression, operand
from ndfold.array.dask_fallback import falls_to_dask
from ndfold.array.elementwise import Elementwise
from ndfold.array.masked_updates import everywhere, note_selection
from ndfold.array.reductions import Reductions
from ndfold.array.reshaping import Reshaping
from ndfold.array.views import ALL, broadcast_to, expand_dims, moveaxis
from ndfold.errors import MemoryLimitError
from ndfold.execution.entries import gathered, sparse_entries
from ndfold.execution.masks import counted
from ndfold.execution.pinning import keep_values, varying_sources
from ndfold.interop.intake import numpy_array
from ndfold.ir import rearranging
from ndfold.ir.dtypes import BOOL
from ndfold.ir.indexing import Shape, checked_axis
from ndfold.ir.node import Expr, Operand, coerce, where
from ndfold.ir.operations import fitted, source, squeeze
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.runtime.scheduler import free_memory
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.sparse.rewriting import looks_sparse
from ndfold.stages.regroup import READ_COST
from ndfold.storage.scattered import Scattered

ArrayT = TypeVar("ArrayT", bound="Indexing")
Indices = NDArray[np.intp]

FEW_POSITIONS = 16  # up to this many are assigned one by one, which needs no table of positions
SPREAD = 16  # assigned positions that are fewer than one in this many are listed, and need no table either
SMALL_MASK = 2**16  # the positions of a mask up to this size are listed, which takes one pass fewer
SMALL_TABLE = 2**24  # in bytes
LONG_INDEX = 2**20
BATCH_SHARE = 8  # a batch of a mask takes 1/8 of the memory limit, and leaves the rest to its plan


class Indexing(Reshaping, Elementwise, Reductions):
    @falls_to_dask
    def __getitem__(self, key: Any) -> Self:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(is_basic, parts)):
            return super().__getitem__(key)
        found = _gathered(selection := _selection(self, parts))
        if (mask := selection.lazy_mask) is not None:
            note_selection(expression(found), expression(selection.view), mask)
        return found

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(is_basic, parts)):
            super().__setitem__(key, value)
        else:
            assigned = operand(value, "value")
            _scatter(_selection(self, parts), assigned)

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
        return tuple(type(self)(expression(each, share=True)) for each in _positions(mask))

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


def is_basic(part: Any) -> bool:
    """Whether this part of a subscript is basic indexing, and not a mask or an array of indices."""
    return not isinstance(part, (ArrayBase, list, tuple, range, bool, np.bool_)) and not (
        hasattr(part, "__array__") and (np.ndim(part) or getattr(part, "dtype", None) == np.bool_)
    )


def memory_limit() -> int:
    return Settings.current().memory_limit or free_memory()


def check_fits(nbytes: int, what: str, advice: str) -> None:
    if nbytes > (limit := memory_limit()):
        raise MemoryLimitError(
            f"{what} would take {size_text(nbytes)}, over the limit of {size_text(limit)}. {advice}"
        )


def _batches(x: ArrayT, size: int) -> Iterator[ArrayT]:
    """Consecutive parts of `x` in C order, each of at most `size` elements."""
    axis = next(k for k in range(x.ndim) if math.prod(x.shape[k + 1 :]) <= size)
    step = size // math.prod(x.shape[axis + 1 :])
    for outer in np.ndindex(x.shape[:axis]):
        for start in range(0, x.shape[axis], step):
            yield x[(*outer, slice(start, start + step))]


def pin_random_values(x: Indexing, *indices: Any) -> None:
    """A lazy index is computed now and `x` later, and both must see the same random values."""
    lazy = [each for each in indices if isinstance(each, ArrayBase)]
    if varying_sources(*map(expression, lazy)):
        check_unpacking(lazy[0])
        keep_values([expression(each) for each in lazy], [expression(x)])


def _positions(mask: Indexing | NDArray[np.bool_]) -> tuple[Indices, ...]:
    if not isinstance(mask, Indexing):
        return mask.nonzero()
    check_unpacking(mask)
    batch = max(memory_limit() // BATCH_SHARE, 1)
    whole = (
        np.asarray(mask) if mask.size <= batch and not looks_sparse(mask._expr) else None
    )  # read only once
    count = int(np.asarray(mask.count_nonzero()) if whole is None else np.count_nonzero(whole))
    check_fits(
        8 * (mask.ndim + 1) * count,
        f"The indices of the {count:,} selected elements",
        "Use a reduction's where= argument, or nf.where, which need none.",
    )
    if whole is not None and (whole.ndim == 1 or SPREAD * count > whole.size):
        return whole.nonzero()
    if whole is not None:
        return np.unravel_index(np.flatnonzero(whole), mask.shape)  # several times as quick as `nonzero`
    if looks_sparse(mask._expr) and (found := sparse_entries(expression(mask))) and not found[0].fill:
        coords, values = gathered(*found)
        return tuple(axis[values].astype(np.intp) for axis in coords)
    flat, filled, start = np.empty(count, np.intp), 0, 0
    for part in _batches(mask, batch):
        if filled == count:
            break
        hits = np.flatnonzero(np.asarray(part))
        np.add(hits, start, out=flat[filled : filled + len(hits)])
        filled, start = filled + len(hits), start + part.size
    return np.unravel_index(flat[:filled], mask.shape)


def checked_indices(indices: ArrayLike, length: int, axis: int) -> Indices:
    given = np.asarray(indices)
    if given.size and given.dtype.kind not in "iu":
        raise IndexError(f"An array of indices must hold integers or booleans, not {given.dtype}.")
    for end in (int(given.min()), int(given.max())) if given.size else ():
        if not -length <= end < length:
            raise IndexError(f"Index {end} is out of bounds for axis {axis} with size {length}.")
    signed = given.astype(np.intp)
    return np.add(signed, length, out=signed, where=signed < 0)


class Selection(NamedTuple, Generic[ArrayT]):
    """A subscript whose slices and integers have been applied, and whose index arrays have not."""

    view: ArrayT  # the axes that the arrays index come first
    arrays: list[tuple[int, Any]]  # indices or a mask, each with the first axis of the array that it indexes
    place: int  # where the axes of the indices go among the rest

    @property
    def lazy_mask(self) -> Expr | None:
        """Its one index, if that is a lazy mask whose axis comes first in the result."""
        [(_, part), *others] = self.arrays
        is_one = not others and not self.place and isinstance(part, Indexing) and part.dtype == BOOL
        return expression(part) if is_one else None

    def indices(self) -> list[Indices]:
        """One array for each indexed axis, all of one shape."""
        found: list[Indices] = []
        pin_random_values(self.view, *(part for _, part in self.arrays))
        for axis, part in self.arrays:
            if part.dtype == BOOL:
                found += _positions(part)
            else:
                found.append(checked_indices(part, self.view.shape[len(found)], axis))
        try:
            return list(np.broadcast_arrays(*found))
        except ValueError:
            shapes = " and ".join(str(each.shape) for each in found)
            raise IndexError(f"Arrays of indices with shapes {shapes} do not broadcast.") from None


def _selection(x: ArrayT, key: Sequence[Any], leading: bool = False) -> Selection[ArrayT]:
    parts = [p if is_basic(p) else _as_array(type(x), p) for p in key]
    widths = [
        int(p is not None and p is not ...) if is_basic(p) or p.dtype != BOOL else p.ndim for p in parts
    ]
    if sum(widths) > x.ndim:
        raise IndexError(f"Too many indices: {sum(widths)} for an array of shape {x.shape}.")
    basic: list[Any] = []
    indexed: list[int] = []
    arrays, advanced = [], []
    axis = kept = 0  # of `x`, and of the view
    for number, (part, width) in enumerate(zip(parts, widths, strict=True)):
        if part is ...:
            width = x.ndim - sum(widths)
        if part is None or part is ... or isinstance(part, slice):
            basic.append(part)
            kept += 1 if part is None else width
        elif is_basic(part):  # beside an array, NumPy counts an integer as one
            basic.append(part)
            advanced.append((number, kept))
        else:
            lengths = zip(part.shape, x.shape[axis:], strict=False)
            if part.dtype == BOOL and any(n not in (0, m) for n, m in lengths):
                raise IndexError(f"A mask of shape {part.shape} does not fit shape {x.shape} at axis {axis}.")
            basic += [ALL] * width or [None]  # a mask of rank 0 selects from a new axis
            arrays.append((axis, part if width else part[None]))
            advanced.append((number, kept))
            indexed += range(kept, kept + max(width, 1))
            kept = indexed[-1] + 1
        axis += width
    together = advanced[-1][0] - advanced[0][0] < len(advanced)
    view = moveaxis(x[tuple(basic)], indexed, range(len(indexed)))
    return Selection(view, arrays, advanced[0][1] if together and not leading else 0)


def _as_array(kind: type[Indexing], part: Any) -> Any:
    if isinstance(part, list | tuple | range | bool | np.ndarray | np.generic):
        return numpy_array(part, "index", None if np.size(part) or isinstance(part, np.ndarray) else np.intp)
    return converted(kind, part)


def _moved(x: ArrayT, count: int, source: int, destination: int) -> ArrayT:
    return moveaxis(x, range(source, source + count), range(destination, destination + count))


def _gathered(selection: Selection[ArrayT]) -> ArrayT:
    view, [(_, part), *others], place = selection
    if not others and part.dtype == BOOL and part.size > SMALL_MASK and view.size:
        is_sparse = isinstance(part, Indexing) and looks_sparse(expression(part))
        if not (is_sparse or expression(view).sparse):
            return _moved(_compressed(view, part), 1, 0, place).copy()
    if not others and part.dtype.kind in "iu" and _is_a_table(view, part):
        index = expression(part if isinstance(part, Indexing) else selection.indices()[0], share=True)
        found = type(view)(rearranging.looked_up(expression(view), index))
        return _moved(found, part.ndim, 0, place).copy()
    indices = selection.indices()
    if len(indices) > 1 and (lists := _crossed(indices)):
        for axis, listed in enumerate(lists):
            view = type(view)(rearranging.take(expression(view), listed, axis))
        return _moved(view, len(lists), 0, place).copy()
    lengths = view.shape[: len(indices)]
    if len(indices) > 1:
        view = view.reshape(math.prod(lengths), *view.shape[len(indices) :])
    flat = np.ravel_multi_index(indices, lengths) if len(indices) > 1 and indices[0].size else indices[0]
    taken = type(view)(rearranging.take(expression(view), np.asarray(flat), 0))
    return _moved(taken, flat.ndim, 0, selection.place).copy()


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


def _is_a_table(x: Indexing, index: Indexing | Indices) -> bool:
    """Whether rows are taken again and again: of a reduction's result, or by a very long lazy index."""
    if not 0 < x.shape[0] < index.size or not x.size or looks_sparse(expression(x)):
        return False
    if isinstance(index, Indexing) and index.size > LONG_INDEX and x.nbytes <= SMALL_TABLE:
        return not expression(index).sparse
    is_small = isinstance(index, Indexing) or x.nbytes <= SMALL_TABLE  # a list says which part a task needs
    return is_small and any(each.op is Op.REDUCE for each in nodes(expression(x)))


def _compressed(x: ArrayT, mask: Indexing | NDArray[np.bool_]) -> ArrayT:
    """What a mask of the leading axes selects."""
    if isinstance(mask, Indexing):
        check_unpacking(mask)
        pin_random_values(x, mask)
    rows, room = expression(x.reshape(mask.size, *x.shape[mask.ndim :])), memory_limit() // BATCH_SHARE
    found = counted(expression(mask), x.size // mask.size, room)
    # Rows that lie far apart are quicker to read one by one, and their list is no longer than the totals.
    if x.size > mask.size and found.total * READ_COST <= x.size and 8 * found.total <= room:
        return type(x)(rearranging.take(rows, found.positions(), 0))
    return type(x)(found.selected(rows))


def _scatter(selection: Selection[ArrayT], value: Operand) -> None:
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
    values = _moved(expand_dims(type(view)(expr), range(-extra)), rank, place, 0)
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


class VectorIndexer(Generic[ArrayT]):
    """Indexing in which the axes of the indices always come first, as with Dask's ``vindex``."""

    def __init__(self, x: ArrayT) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> ArrayT:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(is_basic, parts)):
            return self._x[key]
        return _gathered(_selection(self._x, parts, leading=True))

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        parts = key if isinstance(key, tuple) else (key,)
        if all(map(is_basic, parts)):
            self._x[key] = value
        else:
            _scatter(_selection(self._x, parts, leading=True), operand(value, "value"))
