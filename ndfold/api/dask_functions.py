"""What dask.array's functions expect of their argument.

Many convert it with ``to_dask_array``. The others take it for a dask array, and use its name and keys.
Those mean something else to xarray and to `dask.compute`, so the answer depends on who asks.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.api.interop import to_dask
from ndfold.array import Array, attribute, method
from ndfold.execution.computation import Computation
from ndfold.interop.dask_import import DaskArray


def asker(depth: int = 1, package: str = "dask.array.") -> str | None:
    """The name of the function that called the caller, if that function is in `package`."""
    try:
        frame = sys._getframe(depth + 1)
    except ValueError:  # the stack is not so deep
        return None
    return frame.f_code.co_name if frame.f_globals.get("__name__", "").startswith(package) else None


def check_asker(x: Array, function: str | None) -> None:
    """Refuse where dask.array would take all of `x` for each block, or a mask for positions."""
    if function == "normalize_arg" or (function == "check_index" and (x.dtype.kind == "b" or not x.ndim)):
        raise TypeError(
            "dask.array would misread an ndfold array here, as in da.map_blocks, an index or xarray's "
            "idxmax. Convert the array, or the DataArray that holds it, with nf.to_dask."
        )


def stand_in(x: Array) -> DaskArray:
    """The dask array whose name and keys `x` gives out. Its tasks are in the graph of `x` from now on."""
    if x._stand_in is None or x._stand_in[0] is not x._expr:
        x._stand_in = x._expr, to_dask(x)
    return x._stand_in[1]


def _name(x: Array) -> str:
    if not asker():  # xarray would name a DataArray after it
        raise AttributeError("An ndfold array has no name. Where a dask array is needed, use nf.to_dask.")
    return str(stand_in(x).name)


def computed_in_task(x: Array) -> NDArray[Any]:
    return Computation([x._expr], [None], scheduler="sync").run()[0]


class Reader:
    """An array whose slices are NumPy arrays, as `dask.array.from_array` needs."""

    def __init__(self, x: Array) -> None:
        self._x, self.shape, self.dtype, self.ndim, self.chunks = x, x.shape, x.dtype, x.ndim, x.chunks

    def __getitem__(self, key: Any) -> NDArray[Any]:
        return computed_in_task(self._x[key])


@method
def copy(x: Array) -> Array:
    """The same expression, which assignments to this array will not affect."""
    same = Array(x._expr)
    return Reader(same) if asker() == "from_array" else same  # type: ignore[return-value]


method(to_dask, "to_dask_array")
attribute("name", _name)
attribute("_meta", lambda x: np.empty((0,) * x.ndim, x.dtype))
