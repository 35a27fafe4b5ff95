"""An array's chunks: as a dask array, and under a user's function."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

import numpy as np
from dask.blockwise import BlockwiseDep

from ndfold.array.base import ArrayBase, ArrayLike, Chunks, converted, expression
from ndfold.array.chunks import chunks_of, rechunked
from ndfold.array.dask_fallback import falls_to_dask
from ndfold.array.delegating import chunk_bytes, from_delegate, snapshotted
from ndfold.errors import UnsupportedError
from ndfold.interop import dask_export
from ndfold.interop.dask_export import Export
from ndfold.interop.dask_import import dask_array, is_dask_array
from ndfold.interop.xarray import is_xarray, with_converted_data
from ndfold.ir.indexing import Shape, checked_axis
from ndfold.ir.node import Expr
from ndfold.ir.operations import checked_chunks
from ndfold.runtime.scheduler import active_client
from ndfold.settings import Settings

ArrayT = TypeVar("ArrayT", bound="Chunking")
BOUNDARIES = ("none", "reflect", "periodic", "nearest")


def to_dask(x: ArrayLike, chunks: Chunks = None) -> Any:
    """The array as a `dask.array.Array`, whose chunks ndfold's kernels compute.

    It is planned now, under the options in force, and then runs on any scheduler.

    Parameters
    ----------
    x : array_like, or xarray's DataArray or Dataset
        Of xarray's, a copy is made whose lazy variables are plain dask arrays.
    chunks : int or tuple of int, optional
        Their shape, with -1 for a whole axis. By default they are ``x.chunks``.

    Examples
    --------
    >>> (nf.arange(6) * 2).to_dask(chunks=4).chunks
    ((4, 2),)
    """
    if is_xarray(x):
        return with_converted_data(x, lambda data: data if is_dask_array(data) else to_dask(data, chunks))
    expr = expression(x)
    if chunks is not None:
        return dask_export.to_dask(expr, checked_chunks(chunks, expr.shape))
    dask_export.check_dense(expr)
    return Export(expr, chunks_of).array()


def _circumstances(expr: Expr) -> tuple[Any, ...]:
    return expr, Settings.current(), active_client()


class Chunking(ArrayBase):
    _exported: tuple[Any, Export] | None = None

    to_dask = to_dask

    @property
    def _export(self) -> Export:
        """It lasts while the expression, the options and the cluster do."""
        key = _circumstances(self._expr)
        if self._exported is None or self._exported[0] != key:
            self._exported = key, Export(self._expr, chunks_of)
        return self._exported[1]

    def _copy_with_same_tasks(self) -> Self:
        """A copy with the same keys, so that a graph that has both computes their chunks once."""
        copy, export = self.copy(), self._export
        copy._exported = _circumstances(self._expr), export
        return copy

    @property
    def chunks(self) -> tuple[Shape, ...]:
        """The chunk lengths that `to_dask` and `map_blocks` use: those asked for, or else the stored ones."""
        return self._export.chunks

    @property
    def chunksize(self) -> Shape:
        """The longest of `chunks` along each axis."""
        return tuple(map(max, self.chunks))

    @property
    def numblocks(self) -> Shape:
        """The number of chunks along each axis."""
        return tuple(map(len, self.chunks))

    @property
    def npartitions(self) -> int:
        """The total number of chunks."""
        return math.prod(self.numblocks)

    def rechunk(self, chunks: Any = "auto", block_size_limit: int | None = None, **_: Any) -> Self:
        """The same values, with new chunks for `to_dask` and `map_blocks`. Give `chunks` as to dask.array.

        No data moves, and ndfold still chooses its own blocks for all other work.
        """
        before = self.chunks
        if isinstance(chunks, dict):
            named = {checked_axis(axis, self.ndim): each for axis, each in chunks.items()}
            chunks = [named.get(axis) for axis in range(self.ndim)]
        # dask.array drops any that are left over, and some of its functions rely on that.
        if isinstance(chunks, list | tuple):
            chunks = tuple(old if new is None else new for old, new in zip(before, chunks, strict=False))
        lengths = dask_array().core.normalize_chunks(chunks, self.shape, block_size_limit, self.dtype, before)
        return type(self)(rechunked(self._expr, lengths))

    @falls_to_dask
    def map_blocks(self, function: Callable[..., Any], *args: Any, **options: Any) -> Self:
        """Apply a function to each block of this array. See `ndfold.map_blocks`."""
        return apply_to_blocks(type(self), "map_blocks", function, self, *args, **options)

    @falls_to_dask
    def map_overlap(
        self,
        function: Callable[..., Any],
        depth: Any,
        boundary: Any = None,
        trim: bool = True,
        **options: Any,
    ) -> Self:
        """Apply a function to each block with a margin of its neighbours. See `ndfold.map_overlap`."""
        return apply_with_overlap(type(self), function, [self], depth, boundary, trim, options)


def apply_to_blocks(
    kind: type[ArrayT],
    name: str,
    /,
    function: Any,
    *args: Any,
    block: Chunks = None,
    dtype: Any = None,
    **options: Any,
) -> ArrayT:
    """`ndfold.map_blocks`, or the function of another `name` like it. Its result is of the class `kind`."""
    if not callable(function):
        raise TypeError(f"{name} takes the function first and then the arrays.")
    if any(isinstance(arg, BlockwiseDep) for arg in args):  # as from `da.store`, whose target is no operand
        raise UnsupportedError(f"{name} takes none of Dask's own arguments for blocks. Use x.to_dask().")
    arrays = {
        n: kind(expression(arg))
        for n, arg in enumerate(args)
        if isinstance(arg, ArrayBase) or is_dask_array(arg)
    }
    if not arrays:
        raise TypeError(f"{name} needs at least one lazy array. Make one with nf.asarray.")
    largest = max(arrays.values(), key=lambda array: (array.ndim, array.size))
    chunks = (largest if block is None else largest.rechunk(checked_chunks(block, largest.shape))).chunks
    given = {}
    for n, array in arrays.items():
        trailing = range(largest.ndim - array.ndim, largest.ndim)
        alike = zip(trailing, array.shape, strict=True)
        given[n] = to_dask(
            array.rechunk([chunks[k] if size == largest.shape[k] else -1 for k, size in alike])
        )
    for key, value in options.items():
        if isinstance(value, ArrayBase):
            raise UnsupportedError(f"{name}: pass the lazy array {key} by position, or compute it first.")
    blocks = (given[n] if n in given else snapshotted(arg) for n, arg in enumerate(args))
    options = {key: snapshotted(value) for key, value in options.items()}
    result = getattr(dask_array(), name)(function, *blocks, dtype=dtype, **options)
    back = from_delegate(name, result, [*arrays.values()], chunk_bytes(*given.values(), result))
    if back.shape == result.shape:  # as it is, unless the lengths of the chunks had to be found
        back = back if back.chunks == result.chunks else back.rechunk(result.chunks)
        # Some of dask.array's functions call this method for blocks that only their own later tasks can read.
        back._exported = _circumstances(back._expr), Export.of_dask_array(back._expr, result)
    return back


def apply_with_overlap(
    kind: type[ArrayT],
    function: Any,
    arrays: Sequence[ArrayLike],
    depth: Any,
    boundary: Any,
    trim: bool,
    options: Any,
) -> ArrayT:
    """`ndfold.map_overlap`. It checks what dask.array does not."""
    if not all(isinstance(n, int | np.integer) and n >= 0 for n in _leaves(depth)):
        raise ValueError(f"map_overlap: depth must be made of integers of at least 0, not {depth!r}.")
    for each in _leaves(boundary):
        if isinstance(each, str) and each not in BOUNDARIES:
            raise ValueError(
                f"map_overlap: boundary must be a number, {', '.join(BOUNDARIES)}, not {each!r}."
            )
    lazy = [converted(kind, each) for each in arrays] if callable(function) else []
    return apply_to_blocks(
        kind, "map_overlap", function, *lazy, depth=depth, boundary=boundary, trim=trim, **options
    )


def _leaves(value: Any) -> list[Any]:
    if not isinstance(value, dict | list | tuple):
        return [value]
    return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(each)]
