"""Taking a subscript apart: its slices make a view, and its masks and lists give positions in that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from ndfold.array.base import ArrayBase, ArrayLike, check_unpacking, converted, expression
from ndfold.array.elementwise import Elementwise
from ndfold.array.reductions import Reductions
from ndfold.array.reshaping import Reshaping
from ndfold.array.views import ALL, moveaxis
from ndfold.errors import MemoryLimitError
from ndfold.execution.entries import gathered, sparse_entries
from ndfold.execution.pinning import keep_values, varying_sources
from ndfold.interop.intake import numpy_array
from ndfold.ir.dtypes import BOOL
from ndfold.ir.node import Expr
from ndfold.runtime.scheduler import free_memory
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.sparse.recognizing import looks_sparse
from ndfold.storage.sparse.entries import without
from ndfold.storage.sparse.interchange import is_foreign

ArrayT = TypeVar("ArrayT", bound="Indexable")
Indices = NDArray[np.intp]

SPREAD = 16  # positions lie far apart if they are fewer than one in this many
SMALL_TABLE = 2**24  # in bytes
BATCH_SHARE = 8  # a batch of a mask takes 1/8 of the memory limit, and leaves the rest to its plan


class Indexable(Reshaping, Elementwise, Reductions):
    """What indexing by arrays is built from."""


def is_basic(part: Any) -> bool:
    """Whether this part of a subscript is basic indexing, and not a mask or an array of indices."""
    if isinstance(part, (ArrayBase, list, tuple, range, bool, np.bool_)):
        return False
    if hasattr(part, "__array__"):
        return not (np.ndim(part) or getattr(part, "dtype", None) == np.bool_)
    return not (hasattr(part, "nnz") and is_foreign(part))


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


def pin_random_values(x: Indexable, *indices: Any) -> None:
    """A lazy index is computed now and `x` later, and both must see the same random values."""
    lazy = [each for each in indices if isinstance(each, ArrayBase)]
    if varying_sources(*map(expression, lazy)):
        check_unpacking(lazy[0])
        keep_values([expression(each) for each in lazy], [expression(x)])


def true_positions(mask: Indexable | NDArray[np.bool_]) -> tuple[Indices, ...]:
    if not isinstance(mask, Indexable):
        return mask.nonzero()
    check_unpacking(mask)
    if not mask.size:
        return tuple(np.empty((mask.ndim, 0), np.intp))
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
        return tuple(np.asarray(axis, np.intp) for axis in without(gathered(*found), False).coords)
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
    ends = (int(given.min()), int(given.max())) if given.size else ()
    for end in ends:
        if not -length <= end < length:
            raise IndexError(f"Index {end} is out of bounds for axis {axis} with size {length}.")
    signed = given.astype(np.intp)  # a copy, since the caller may change the list
    return np.add(signed, length, out=signed, where=signed < 0) if ends and ends[0] < 0 else signed


class Selection(NamedTuple, Generic[ArrayT]):
    """A subscript whose slices and integers have been applied, and whose index arrays have not."""

    view: ArrayT  # the axes that the arrays index come first
    arrays: list[tuple[int, Any]]  # indices or a mask, each with the first axis of the array that it indexes
    place: int  # where the axes of the indices go among the rest

    @property
    def lazy_mask(self) -> Expr | None:
        """Its one index, if that is a lazy mask whose axis comes first in the result."""
        [(_, part), *others] = self.arrays
        is_one = not others and not self.place and isinstance(part, Indexable) and part.dtype == BOOL
        return expression(part) if is_one else None

    def indices(self) -> list[Indices]:
        """One array for each indexed axis, all of one shape."""
        found: list[Indices] = []
        pin_random_values(self.view, *(part for _, part in self.arrays))
        for axis, part in self.arrays:
            if part.dtype == BOOL:
                found += true_positions(part)
            else:
                found.append(checked_indices(part, self.view.shape[len(found)], axis))
        try:
            return list(np.broadcast_arrays(*found))
        except ValueError:
            shapes = " and ".join(str(each.shape) for each in found)
            raise IndexError(f"Arrays of indices with shapes {shapes} do not broadcast.") from None


def selection_of(x: ArrayT, key: Sequence[Any], leading: bool = False) -> Selection[ArrayT]:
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


def _as_array(kind: type[Indexable], part: Any) -> Any:
    if isinstance(part, list | tuple | range | bool | np.ndarray | np.generic):
        return numpy_array(part, "index", None if np.size(part) or isinstance(part, np.ndarray) else np.intp)
    return converted(kind, part)


def moved(x: ArrayT, count: int, source: int, destination: int) -> ArrayT:
    return moveaxis(x, range(source, source + count), range(destination, destination + count))
