"""How xarray wraps, indexes and dispatches on a lazy array."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray
from dask.base import is_dask_collection

from ndfold.array import Array, expression
from ndfold.array.subscripts import is_basic
from ndfold.ir.rearranging import looked_up

Function = Callable[..., Any]


def is_lazy(x: Any) -> bool:
    """Whether a DataArray or a Variable holds one of our arrays. It loads no other."""
    return is_dask_collection(x) and isinstance(x.data, Array)


def is_at_hand(data: Any) -> bool:
    """Whether it needs no computing. Beside lazy data, xarray wraps a coordinate by Dask's `from_array`."""
    if not is_dask_collection(data):
        return True
    return not isinstance(data, Array) and data.npartitions == 1 and data.name.startswith("array-")


def chunk_manager(original: Function, *args: Any) -> Any:
    """Ours, also beside plain dask arrays, where xarray would refuse the mixture."""
    if not any(isinstance(each, Array) for each in args):
        return original(*args)
    return importlib.import_module("ndfold.xarray_dispatch.manager").Manager()  # which imports dask.array


def namespace(original: Function, *values: Any) -> Any:
    """NumPy's, as for a dask array. Its functions reach ours, and dask.array's where we have none."""
    return original(*[each for each in values if not isinstance(each, Array)])


def unnamed(original: Function, self: Any, *args: Any, **options: Any) -> None:
    """xarray would name a DataArray after its data's keys, which differ from run to run."""
    original(self, *args, **options)
    data = args[0] if args else options.get("data")
    if isinstance(data, Array) and self.name == data.name:
        self.name = None


class _Orthogonal(Array):
    """Refuses an index as dask.array does, where NumPy's meaning of it is not an outer product."""

    def __getitem__(self, key: Any) -> Any:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(is_basic, parts)) and sum(not isinstance(part, slice) for part in parts) > 1:
            raise NotImplementedError("Orthogonal indexing takes one axis at a time.")
        found = Array(self._binding)[tuple(map(_as_slice, parts, self.shape))]
        return found if all(map(is_basic, parts)) else found.copy()


def _as_slice(part: Any, length: int) -> Any:
    """Consecutive positions, which `sortby` lists for a monotonic coordinate, as a slice. It reads faster."""
    if not (
        isinstance(part, np.ndarray)
        and part.ndim == 1
        and len(part) > 1
        and 0 <= part.min() <= part.max() < length
    ):
        return part
    first, last = int(part[0]), int(part[-1])
    step = 1 if first < last else -1
    if (np.diff(part) != step).any():
        return part
    return slice(first, last + step if last + step >= 0 else None, step)


def indexed(original: Function, self: Any, key: Any) -> Any:
    """xarray gives a dask array all its orthogonal indices, and takes one at a time if they are refused."""
    if not is_lazy(self):
        return _looked_up(self, *key) if _is_a_lookup(self, key) else original(self, key)
    found = original(self.copy(deep=False, data=_Orthogonal(self.data._binding)), key)
    found.data = Array(found.data._binding)
    return found


def _is_a_lookup(x: Any, key: Any) -> bool:
    """Whether a lazy index takes from a coordinate of numbers, as it does in `idxmax`."""
    if not (isinstance(key, tuple) and len(key) == x.ndim == 1 and is_dask_collection(x) and x.size):
        return False
    [index] = key
    is_ours = isinstance(index, xarray.Variable) and is_lazy(index) and index.dtype.kind == "i"
    return is_ours and x.dtype.kind in "biuf" and is_at_hand(x.data)


def _looked_up(x: xarray.Variable, index: xarray.Variable) -> xarray.Variable:
    found = looked_up(expression(x.data.compute(scheduler="sync")), expression(index.data))
    return xarray.Variable(index.dims, Array(found), x.attrs, x.encoding)
