"""Where another library's store, open file or open array keeps its data."""

from __future__ import annotations

import os
import posixpath
from typing import Any

import numpy as np

from ndfold.storage.location import Location


def location_of(target: Any) -> Location | None:
    """Where a path, a URL or such an object leads, if that can be told.

    What has no address, as a store in memory has none, gets a URL that only stands for it.
    """
    if isinstance(target, str | bytes | os.PathLike):
        return Location.of(os.fsdecode(target))
    match type(target).__module__.partition(".")[0]:
        case "obstore":
            return Location.of(_obstore_url(target))
        case "icechunk":  # a session sees only its own changes
            return Location.of(f"icechunk://{target.session.snapshot_id}-{target.session.read_only}")
        case "tensorstore":
            return None if target.kvstore is None else Location.of(target.kvstore.url)
    if (contents := getattr(target, "_store_dict", None)) is not None:  # zarr's store in memory
        return Location.of(f"object://{id(contents)}") if type(contents) is dict else location_of(contents)
    if (filesystem := getattr(target, "fs", None)) is not None:  # fsspec's mapping or file, or zarr's store
        path = target.root if hasattr(target, "root") else target.path
        return Location.of(getattr(filesystem, "sync_fs", filesystem).unstrip_protocol(path))
    if (inner := getattr(target, "store", getattr(target, "_store", None))) is not None:
        found, path = location_of(inner), getattr(target, "path", "")  # a place in a store, or a wrapper
        return found.child(path) if found and path and zip_store(inner) is None else found
    paths = (getattr(target, key, None) for key in ("root", "path", "name"))
    return next((location_of(path) for path in paths if isinstance(path, str | os.PathLike)), None)


def location_of_array(array: Any) -> Location | None:
    """The same for an object that takes subscripts. Most kinds do not say where they are."""
    if isinstance(array, np.memmap):
        return None if array.filename is None else Location.of(array.filename)
    return location_of(array) if type(array).__module__.startswith(("zarr", "tensorstore")) else None


def zip_store(target: Any) -> Any:
    store = getattr(target, "store", target)
    return store if type(store).__name__ == "ZipStore" else None


def _obstore_url(store: Any) -> str:
    match type(store).__name__:
        case "LocalStore":
            return str(store.prefix or "/")
        case "HTTPStore":
            return str(store.url)
        case "MemoryStore":
            return f"object://{id(store)}"
    bucket = store.config.get("bucket") or store.config["container_name"]
    return posixpath.join(f"bucket://{bucket}", store.prefix or "")
