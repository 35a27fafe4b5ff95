"""Telling whether a dask array's tasks give the same values each time that they run.

Only reads and NumPy's arithmetic are trusted. A user's function may draw random numbers, and no
inspection could rule that out.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import cloudpickle
import numpy as np

_PACKAGES = {"builtins", "operator", "_operator", "functools", "toolz", "cytoolz", "copyreg", "cloudpickle"}
_PACKAGES |= {"numpy", "ml_dtypes", "dask", "xarray", "ndfold"}
# Objects that stand for stored data, or for work of ours on it. Their contents are not inspected.
_DATA = ("zarr.", "h5py.", "netCDF4.", "tensorstore", "xarray.core.indexing", "distributed.client", "ndfold.")


def is_repeatable(graph: Mapping[Any, Any]) -> bool:
    """Whether every task is trusted. Pickling the graph visits each function and object in it."""
    try:
        with open(os.devnull, "wb") as nowhere:
            _Inspector(nowhere).dump(list(graph.values()))
    except Exception:  # whatever cannot be pickled is not known to be harmless either
        return False
    return True


class _Inspector(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | FunctionType | BuiltinFunctionType)
        module = getattr(value if is_code else type(value), "__module__", None) or "builtins"
        if isinstance(value, np.ufunc) and vars(np).get(value.__name__) is not value:
            module = "another ufunc"  # numpy.frompyfunc makes one of any function
        elif not is_code and (isinstance(value, np.ndarray | np.ufunc) or module.startswith(_DATA)):
            return tuple, ()
        if module.partition(".")[0] not in _PACKAGES or "random" in module:
            raise TypeError(f"{module} may give other values the next time.")
        return super().reducer_override(value)
