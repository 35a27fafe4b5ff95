"""Keeps dask.array's writers from destroying what ndfold has yet to read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ndfold.array import Array
from ndfold.interop.dask_import import dask_array
from ndfold.storage import overlapping
from ndfold.storage.location import Location
from ndfold.storage.other_stores import location_of, location_of_array

Function = Callable[..., Any]


def to_zarr(
    original: Function, /, arr: Any, url: Any, component: str | None = None, *args: Any, **options: Any
) -> Any:
    """It may empty its target first, and then calls the method `store`, which on our arrays is not Dask's."""
    if (target := location_of(url)) is not None:
        name = (component or options.get("name") or "").strip("/")
        _refuse_if_read(arr, [target.child(name) if name else target])
    return original(arr.to_dask() if isinstance(arr, Array) else arr, url, component, *args, **options)


def store(original: Function, /, sources: Any, targets: Any, *args: Any, **options: Any) -> Any:
    arrays, filled = ([sources], [targets]) if isinstance(sources, dask_array().Array) else (sources, targets)
    if written := [each for each in map(location_of_array, filled) if each is not None]:
        _refuse_if_read(arrays, written)
    return original(sources, targets, *args, **options)


def _refuse_if_read(lazy: Any, written: list[Location]) -> None:
    if target := overlapping.first_touched(written, overlapping.files_read(lazy)):
        raise ValueError(
            f"The array is computed from {target.label}, which Dask would change before that is read. "
            "Nothing was written. Use nf.save(x, path, overwrite=True) or nf.store, or write elsewhere."
        )
