"""Letting xarray's `to_netcdf` and `to_zarr` write lazy arrays.

xarray gives every Dask collection to `dask.array.store`, which refuses ours, and by then it has emptied
the target. It allows no second chunk manager for a collection, so its own is taught to convert them.
"""

from __future__ import annotations

import sys
from functools import cache, wraps
from typing import Any

from ndfold.api.interop import to_dask
from ndfold.array import Array


def teach_xarray() -> None:
    """xarray loads its chunk manager, and then asks for an array's graph, before it stores that array."""
    if manager := getattr(sys.modules.get("xarray.namedarray.daskmanager"), "DaskManager", None):
        _teach(manager)


@cache
def _teach(manager: Any) -> None:
    original = manager.store

    @wraps(original)
    def store(self: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(sources, list):
            sources = [to_dask(x) if isinstance(x, Array) else x for x in sources]
        return original(self, sources, *args, **kwargs)

    manager.store = store
