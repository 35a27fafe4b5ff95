"""Turns other libraries' arrays into sources. Every such array comes in through this module.

An array that its owner can still change is copied here, unless the caller asks to share it. No mask
is dropped here.
"""

from __future__ import annotations

import os
import sys
import tempfile
from collections import deque
from collections.abc import Sequence
from typing import Any

import dask.base
import numpy as np

from ndfold.devices import on_device, settle
from ndfold.errors import UnsupportedError
from ndfold.interop import dask_import, dlpack
from ndfold.ir import dtypes
from ndfold.ir.indexing import MAX_RANK, checked_shape
from ndfold.ir.node import Expr, broadcast, cast, common_dtype, scalar
from ndfold.ir.operations import source, transpose
from ndfold.ir.rearranging import concat
from ndfold.runtime.scheduler import free_memory
from ndfold.settings import Settings
from ndfold.storage.drafts import temporary_directory
from ndfold.storage.mapped import mapping
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import ANY_FILE, Values
from ndfold.storage.sliced import Sliced, is_sliceable
from ndfold.storage.sparse.interchange import from_foreign, is_foreign

SMALL_BYTES = 2**24  # copying this many bytes is too quick to be worth avoiding


def from_data(data: Any, owner: str, share: bool = False) -> Expr:
    """Any library's array, or what `numpy.asarray` takes, as a source."""
    if isinstance(data, str | os.PathLike):
        raise UnsupportedError(f"{owner}: {data!r} is not of a numeric dtype. To read a file, use nf.open.")
    if isinstance(data, getattr(sys.modules.get("anndata"), "AnnData", ())):
        raise UnsupportedError(
            f"{owner} is an AnnData, which holds several matrices. Pass one, such as its .X."
        )
    if is_foreign(data):
        stored, transposed = from_foreign(data if share else data.copy())
        return transpose(source(stored), (1, 0)) if transposed else source(stored)
    if dask.base.is_dask_collection(data):
        return dask_import.from_dask(data, owner)
    if is_arrow(data):
        from ndfold.storage.formats.arrow.values import from_column  # only now: pyarrow is optional

        return concat([from_data(chunk, owner, share) for chunk in from_column(data, owner)], 0)
    if isinstance(data, list | tuple) and any(map(_is_lazy, arrays_in(data))):
        return stacked([from_data(each, owner, share and _is_lazy(each)) for each in data], owner)
    if on_device(data):
        if data.device.id != 0:
            raise ValueError(
                f"{owner} is on GPU {data.device.id}, and a process computes on its first visible GPU."
            )
        values = data
    elif hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        values = dlpack.shared(data, owner)
    elif is_sliceable(data):
        opened = Sliced(data, owner)
        # An array on disk is shared, as a memory map is, unless it is small enough to copy now.
        is_copied = not share and opened.is_known and (opened.nbytes <= SMALL_BYTES or opened.is_in_memory)
        return source(InMemory(opened.load(), owner) if is_copied else opened)
    else:
        values = numpy_array(data, owner)
    if isinstance(data, np.generic):
        return scalar(data, dtypes.supported(values.dtype, owner))
    checked_shape(values.shape, owner)
    dtypes.supported(values.dtype, owner)
    is_new = isinstance(data, list | tuple | range)
    return source(InMemory(values if share or is_new else snapshot(values, data), owner))


def is_arrow(data: Any) -> bool:
    """Whether an object is a column of pyarrow's, or one of Polars's that NumPy would not take as it is."""
    arrow, polars = sys.modules.get("pyarrow"), sys.modules.get("polars")
    if polars and isinstance(data, polars.Series):
        return bool(data.dtype.is_nested() or (data.has_nulls() and not data.dtype.is_float()))
    return bool(arrow and isinstance(data, arrow.Array | arrow.ChunkedArray))


def _is_lazy(data: Any) -> bool:
    return dask_import.is_dask_array(data) or (is_sliceable(data) and not hasattr(data, "__dlpack__"))


def stacked(parts: Sequence[Expr], owner: str) -> Expr:
    """The items of a list, stacked along a new first axis."""
    if len(shapes := dict.fromkeys(x.shape for x in parts)) > 1:
        raise ValueError(f"{owner}: a list holds shapes {' and '.join(map(str, list(shapes)[:2]))}.")
    common = common_dtype(*{x.dtype: x for x in parts}.values())
    return concat([broadcast(cast(x, common), (1, *x.shape)) for x in parts], 0)


def typed(data: Any, dtype: dtypes.DType | None) -> Any:
    """Convert Python numbers straight to `dtype`, so that none is rounded or wrapped on the way."""
    is_numbers = isinstance(data, list | tuple | int | float | complex) and not arrays_in(data)
    return np.asarray(data, dtype) if is_numbers and dtype is not None else data


def arrays_in(data: Any) -> list[Any]:
    """The items of a list or a tuple at any depth, other than numbers and plain NumPy arrays."""
    found, seen = [], set()
    pending: list[tuple[Any, int]] = [(data, 1)] if isinstance(data, list | tuple | deque) else []
    while pending:
        items, depth = pending.pop()
        if depth > MAX_RANK:
            raise ValueError(f"The lists nest more deeply than the limit of {MAX_RANK} axes.")
        kinds = {kind for kind in set(map(type, items)) if not _is_plain(kind)}
        if kinds and (id(items), depth) not in seen:
            seen.add((id(items), depth))
            others = [item for item in items if type(item) in kinds]
            pending += [(item, depth + 1) for item in others if isinstance(item, list | tuple)]
            found += [item for item in others if not isinstance(item, list | tuple)]
    return found


def _is_plain(kind: type) -> bool:
    return kind is np.ndarray or issubclass(kind, int | float | complex | np.generic)


def numpy_array(data: Any, owner: str, dtype: Any = None) -> Values:
    """`numpy.asarray`, for values that are needed now. It refuses what is masked."""
    for each in arrays_in(data):
        check_unmasked(np.asanyarray(each) if is_sliceable(each) else each, owner)
    values = np.asanyarray(data, dtype)
    check_unmasked(values, owner)
    return np.asarray(values)


def check_unmasked(data: Any, owner: str) -> None:
    """Raise if a NumPy or Astropy masked array has masked values, since they would be counted."""
    if isinstance(data, np.ndarray) and np.count_nonzero(getattr(data, "mask", False)):
        raise TypeError(
            f"{owner}: a mask would be lost. Pass x.filled(np.nan) with skipna=True, "
            "or x.data with where=~x.mask."
        )


def snapshot(values: Values, given: Any) -> Values:
    """The values that `given` has now. A memory map is not copied, nor a large read-only NumPy array.

    A small read-only array is copied: `numpy.broadcast_to` and pandas give such views of changing memory.
    """
    if on_device(values):
        return copied(values)
    is_read_only = (
        isinstance(given, np.ndarray) and _distinct(values).nbytes > SMALL_BYTES and not given.flags.writeable
    )
    # Memory that processes share is a file to the system, but a buffer to its user.
    is_map = (found := mapping(values)) and (
        isinstance(given, np.memmap) or (found.path != ANY_FILE and not found.path.startswith("/dev/shm/"))
    )
    return values if is_read_only or is_map else copied(values)


def copied(values: Values) -> Values:
    """A copy in memory or, past `memory_limit` or else half of what is free, in a temporary file."""
    if on_device(values):
        settle(values)
        return values.copy(order="K")
    distinct = _distinct(values)
    if distinct.nbytes <= SMALL_BYTES or distinct.nbytes <= (
        Settings.current().memory_limit or free_memory() // 2
    ):
        copy = distinct.copy(order="K")
    else:
        with tempfile.TemporaryFile(prefix="ndfold-", dir=temporary_directory()) as file:
            distinct.tofile(file)
            file.flush()
            copy = np.asarray(np.memmap(file, distinct.dtype, "r", shape=distinct.shape))
    return copy if copy.shape == values.shape else np.broadcast_to(copy, values.shape)


def _distinct(values: Values) -> Values:
    """The array without the repeats that broadcasting made."""
    return values[(*(slice(None if stride else 1) for stride in values.strides), ...)]
