"""NumPy's functions that join and split arrays, and that put slices in or leave them out."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.api import elementwise, rearranging, views
from ndfold.array import Array, ArrayLike, as_lazy, expression
from ndfold.array.deleting import deleted
from ndfold.array.subscripts import pin_random_values
from ndfold.array.views import sliced
from ndfold.interop.intake import numpy_array
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import checked_axes, checked_axis
from ndfold.ir.operations import source
from ndfold.ir.rearranging import insert
from ndfold.numpy_dispatch.calling import PYTHON_NUMBERS, Function, into
from ndfold.sparse.recognizing import looks_sparse
from ndfold.storage.memory import InMemory

FEW_PLACES = 8  # an insertion at so many is a join of slices


def _converted(arrays: Iterable[ArrayLike], dtype: Any, casting: Any) -> Iterable[ArrayLike]:
    return arrays if dtype is None else [elementwise.astype(x, dtype, casting=casting) for x in arrays]


def _concatenate(
    arrays: Iterable[ArrayLike],
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    return into(rearranging.concat(_converted(arrays, dtype, casting), axis), out)


def _stack(
    arrays: Sequence[ArrayLike], axis: int = 0, dtype: Any = None, casting: Any = "same_kind"
) -> Array:
    return rearranging.stack(_converted(arrays, dtype, casting), axis)


def _of_rank(x: ArrayLike, rank: int) -> Any:
    """`x` with axes of length 1 added where `numpy.atleast_2d` and its like add them."""
    given = as_lazy(x)
    if rank == 3 and given.ndim in (1, 2):
        given = given[..., None]
    return given[(*[None] * (rank - given.ndim), ...)]


def _at_least(rank: int) -> Function:
    def function(*arrays: ArrayLike) -> Any:
        raised = tuple(_of_rank(x, rank) for x in arrays)
        return raised if len(raised) != 1 else raised[0]

    return function


def _hstack(arrays: Sequence[ArrayLike], dtype: Any = None, casting: Any = "same_kind") -> Any:
    axis = int(np.ndim(arrays[0]) > 1)
    return _concatenate([_of_rank(x, 1) for x in arrays], axis, dtype=dtype, casting=casting)


def _vstack(arrays: Sequence[ArrayLike], dtype: Any = None, casting: Any = "same_kind") -> Any:
    return _concatenate([_of_rank(x, 2) for x in arrays], dtype=dtype, casting=casting)


def _split(x: ArrayLike, indices_or_sections: Any, axis: int = 0, *, evenly: bool) -> list[Array]:
    given, sections = as_lazy(x), numpy_array(indices_or_sections, "split").tolist()
    [axis] = checked_axes(axis, given.ndim)
    if not isinstance(sections, list):
        length, extra = divmod(given.shape[axis], max(sections, 1))
        if sections < 1 or (evenly and extra):
            raise ValueError(f"split: {given.shape[axis]} positions do not make {sections} equal parts.")
        sections = [n * length + min(n, extra) for n in range(1, sections)]
    return [sliced(given, axis, slice(*ends)) for ends in zip([0, *sections], [*sections, None], strict=True)]


def _block(arrays: Any) -> Array:
    def depth(nested: Any) -> int:
        if isinstance(nested, tuple):
            raise TypeError("block takes lists of arrays, not tuples.")
        if not isinstance(nested, list):
            return 0
        if len(depths := set(map(depth, nested))) != 1:
            raise ValueError("block needs lists that are not empty, and are all nested equally deep.")
        return depths.pop() + 1

    def joined(nested: Any, level: int) -> Array:
        if not level:
            return as_lazy(nested).copy()
        parts = [joined(each, level - 1) for each in nested]
        rank = max(level, *(part.ndim for part in parts))
        return rearranging.concat([views.expand_dims(x, range(rank - x.ndim)) for x in parts], -level)

    return joined(arrays, depth(arrays))


def _insert(x: ArrayLike, obj: Any, values: ArrayLike, /, axis: int | None = None) -> Array:
    base = as_lazy(x).ravel() if axis is None else as_lazy(x)
    axis = checked_axis(axis or 0, base.ndim)
    if isinstance(values, PYTHON_NUMBERS):  # one that the dtype cannot hold is an error
        values = np.array(values, base.dtype)
    length, new = base.shape[axis], as_lazy(values).astype(base.dtype)
    given = np.arange(*obj.indices(length)) if isinstance(obj, slice) else numpy_array(obj, "obj")
    given = np.flatnonzero(given) if given.dtype == bool and given.ndim == 1 else given
    if given.ndim > 1 or (given.size and given.dtype.kind not in "iu"):
        raise TypeError("insert: obj must be a slice, an integer, or a vector of integers or booleans.")
    places = given.astype(I64).ravel()
    if not ((-length <= places) & (places <= length)).all():
        raise IndexError(f"insert: a position is out of bounds for axis {axis} with size {length}.")
    places, new = places + length * (places < 0), views.expand_dims(new, range(base.ndim - new.ndim))
    if len(places) == 1:  # any number of values may go in at one place
        new = new if given.ndim else views.moveaxis(new, 0, axis)
        places = places.repeat(new.shape[axis])
    if new.shape[axis] == len(places) and (places[1:] < places[:-1]).any():
        new = new.take(np.argsort(places, stable=True), axis)
    new = views.broadcast_to(new, (*base.shape[:axis], len(places), *base.shape[axis + 1 :]))
    cuts, counts = np.unique(places, return_counts=True)
    if len(cuts) > FEW_PLACES and base.size:
        return _interleaved(base.swapaxes(0, axis), new.swapaxes(0, axis), np.sort(places)).swapaxes(0, axis)
    olds, news = np.split(base, cuts, axis), np.split(new, np.cumsum(counts), axis)
    return rearranging.concat([part for pair in zip(olds, news, strict=True) for part in pair], axis)


def _interleaved(old: Array, new: Array, places: NDArray[Any]) -> Array:
    """`old`, with the rows of `new` before those at the ascending `places`."""
    length, numbers = len(old), np.arange(len(new))
    if looks_sparse(expression(old)):
        return rearranging.concat([old, new]).take(np.insert(np.arange(length), places, length + numbers), 0)
    return Array(insert(expression(old), expression(new.todense()), source(InMemory(places + numbers))))


def _delete(x: ArrayLike, obj: Any, axis: int | None = None) -> Array:
    values = as_lazy(x).ravel() if axis is None else as_lazy(x)
    pin_random_values(values, obj)
    return Array(deleted(expression(values), obj, checked_axis(axis or 0, values.ndim)))


JOINING: dict[Function, Function] = {
    np.stack: _stack,
    np.hstack: _hstack,
    np.vstack: _vstack,
    np.dstack: lambda arrays: rearranging.concat([_of_rank(x, 3) for x in arrays], 2),
    np.column_stack: lambda arrays: _hstack([_of_rank(x, 2).T if np.ndim(x) < 2 else x for x in arrays]),
    np.append: lambda x, values, axis=None: rearranging.concat([x, values], axis),
    np.split: partial(_split, evenly=True),
    np.array_split: partial(_split, evenly=False),
    np.hsplit: lambda x, sections, /: _split(x, sections, int(np.ndim(x) > 1), evenly=True),
    np.vsplit: lambda x, sections, /: _split(x, sections, 0, evenly=True),
    np.dsplit: lambda x, sections, /: _split(x, sections, 2, evenly=True),
    np.delete: _delete,
    np.block: _block,
    np.insert: _insert,
}
# NumPy states no signature for these, or one that takes any number of arguments.
JOINING_AS_GIVEN: dict[Function, Function] = {
    np.concatenate: _concatenate,
    np.atleast_1d: _at_least(1),
    np.atleast_2d: _at_least(2),
    np.atleast_3d: _at_least(3),
}
