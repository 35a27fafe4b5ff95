"""Handing an operation to dask.array, and taking its result back as a lazy source."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ndfold.array.base import ArrayBase, ArrayT, expression
from ndfold.errors import MemoryLimitError, Message, Parameter
from ndfold.interop import dask_export, dask_import, intake
from ndfold.interop.dask_import import DaskArray
from ndfold.ir.indexing import Shape, slowest_first
from ndfold.ir.rewriting import nodes
from ndfold.plan.explain import delegated
from ndfold.plan.layout import Layouts
from ndfold.runtime.scheduler import foreseen
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.storage.pieces import tile_shape

CHUNK_BYTES = 2**25
# A chunk is in memory this many times over: read, handed on, worked on, returned and read back.
COPIES = 6


def snapshotted(argument: Any) -> Any:
    """An argument for dask.array to pass on later, with its NumPy arrays copied as they are now."""
    if type(argument) in (list, tuple):
        return type(argument)(map(snapshotted, argument))
    if type(argument) is np.ndarray:
        return intake.snapshot(argument, argument)
    return argument.copy() if isinstance(argument, np.ma.MaskedArray) else argument


def from_delegate(
    name: str, result: DaskArray, inputs: Sequence[ArrayT], working_bytes: int = 0, reread: bool = True
) -> ArrayT:
    """dask.array's `result` as a lazy array. `explain` lists `name` after the steps behind `inputs`."""
    steps = (*delegated(each.attr for each in nodes(*map(expression, inputs))), name)
    return type(inputs[0])(dask_import.from_dask(result, name, steps, working_bytes, reread))


def chunked(x: ArrayBase) -> DaskArray:
    """`x` in chunks that leave room for a result of 64-bit values."""
    return chunked_whole("dask.array", x, [], 8 / x.dtype.itemsize)


def chunked_whole(name: str, x: ArrayBase, axes: Sequence[int], growth: float = 1) -> DaskArray:
    """`x` in chunks that are whole along `axes`, for work whose result is `growth` times as large.

    Our own plan reads each chunk from the sources, where a rechunk would keep all of `x` in memory.
    """
    return dask_export.to_dask(expression(x), chunk_shape(name, x, axes, growth))


def chunk_shape(name: str, x: ArrayBase, axes: Sequence[int], growth: float) -> Shape:
    """A shape for chunks of `x` that are whole along `axes` and fit in memory. See `chunked_whole`."""
    if not x.size:
        return x.shape
    resources, layout = foreseen(Settings.current()).resources, Layouts().of(expression(x))
    cost = math.ceil(COPIES * x.dtype.itemsize * max(growth, 1))
    least = tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))
    if math.prod(least) * cost > resources.memory_limit:
        raise MemoryLimitError(
            Message(
                f"{name} works on whole slices of shape {tuple(x.shape[axis] for axis in axes)}, which takes "
                f"{size_text(math.prod(least) * cost)}, and ",
                Parameter("memory_limit"),
                f" is {size_text(resources.memory_limit)}. Raise the limit, or work on shorter slices.",
            )
        )
    room = max(resources.memory_limit // (2 * cost * resources.threads), 1)
    chosen = tuple(min(max(a, b or n), n) for a, b, n in zip(least, layout.chunks, x.shape, strict=True))
    if any(layout.chunks) and math.prod(chosen) <= room:
        return chosen
    # Chunks that split a storage chunk each decode all of it, so they are then made as wide as fits.
    order = slowest_first(layout.strides)
    stored = tuple(map(min, map(max, least, layout.storage_chunks), x.shape))
    if math.prod(stored) > room:
        return tile_shape(x.shape, least, order, room)
    return tile_shape(x.shape, stored, order, min(room, CHUNK_BYTES // x.dtype.itemsize))


def chunk_bytes(*arrays: DaskArray) -> int:
    return sum(math.prod(each.chunksize) * each.dtype.itemsize for each in arrays)
