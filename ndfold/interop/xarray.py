"""Converts the lazy arrays in xarray's objects to dask arrays, where xarray accepts no others.

xarray is never imported here: unless the user has imported it, there is nothing to convert.
"""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import dask.base


def is_xarray(data: object) -> bool:
    xarray = sys.modules.get("xarray")
    return xarray is not None and isinstance(data, xarray.DataArray | xarray.Dataset)


def with_converted_data(x: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    """A copy of a DataArray or a Dataset, with `convert` applied to each array of the class `kind`."""
    copy = x.copy(deep=False)
    own = copy.variables.values() if isinstance(x, sys.modules["xarray"].Dataset) else [copy.variable]
    for variable in (*own, *copy.coords.variables.values()):
        if dask.base.is_dask_collection(variable) and isinstance(variable.data, kind):
            variable.data = convert(variable.data)
            variable.encoding.pop("chunks", None)  # the source's, which a writer would insist on
    return copy


def patch_store(kind: type, convert: Callable[[Any], Any]) -> None:
    """Let `to_netcdf` and `to_zarr` write arrays of the class `kind`, by converting them first.

    xarray gives every Dask collection to `dask.array.store`, which refuses ours, and by then it has emptied
    the target. It allows no second chunk manager for a collection, so its own has to be patched.
    """
    if manager := getattr(sys.modules.get("xarray.namedarray.daskmanager"), "DaskManager", None):
        _patch_once(manager, kind, convert)


@cache
def _patch_once(manager: Any, kind: type, convert: Callable[[Any], Any]) -> None:
    original = manager.store

    @wraps(original)
    def store(self: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sources, list):
            sources = [convert(x) if isinstance(x, kind) else x for x in sources]
        return original(self, sources, *args, **kwargs)

    manager.store = store
