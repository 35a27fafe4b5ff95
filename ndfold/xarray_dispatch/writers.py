"""Keeps xarray's writers from destroying what ndfold has yet to read.

They write in place, and prepare their target before they compute. A write that would first empty a source
is refused. For any other, the variables that read the target are computed into a scratch file beforehand.
"""

from __future__ import annotations

import inspect
import os
import posixpath
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ndfold.api import files
from ndfold.array import Array, expression
from ndfold.array.dataset_saving import UNNAMED
from ndfold.storage import overlapping
from ndfold.storage.location import Location
from ndfold.storage.other_stores import location_of, zip_store
from ndfold.storage.overlapping import ANYWHERE
from ndfold.storage.publish import scratch_for
from ndfold.xarray_dispatch.variables import is_lazy

Function = Callable[..., Any]
Variable = Any  # xarray's

_UNKNOWN_STORE = Location("unknown://store", "this store")


def to_zarr(original: Function, x: Any, /, *args: Any, **options: Any) -> Any:
    if any(is_lazy(variable) for _, variable in _variables(x)):
        x, options = _in_even_chunks(x), {"align_chunks": True, **options}
    given = _arguments(original, x, *args, **options)
    mode, archive = given.get("mode"), zip_store(given["store"])
    is_new = mode == "w-" or not (mode or given.get("append_dim") is not None or given.get("region"))
    if given["store"] is None or (is_new and archive is None):  # xarray refuses to make a store that exists
        return original(x, *args, **options)
    store = location_of(given["store"]) or _UNKNOWN_STORE
    names = [""] if mode == "w" else [name for name, _ in _variables(x)]
    paths = [posixpath.join((given.get("group") or "").strip("/"), name).strip("/") for name in names]
    parts = [store.child(path) if path else store for path in paths]
    written = parts if archive is None else [store]  # any write changes the whole of an archive
    is_emptied = mode == "w" or (archive is not None and getattr(archive, "_zmode", "w") == "w")
    with _apart_from(written, x, store, given["compute"], is_emptied) as safe:
        return original(safe, *args, **options)


def to_netcdf(original: Function, x: Any, /, *args: Any, **options: Any) -> Any:
    given = _arguments(original, x, *args, **options)
    if (file := location_of(given.get("path", given.get("filepath")))) is None:
        return original(x, *args, **options)
    with _apart_from([file], x, file, given["compute"], given["mode"] == "w") as safe:
        return original(safe, *args, **options)


def save_mfdataset(original: Function, datasets: Any, paths: Any, *args: Any, **options: Any) -> Any:
    """It opens every file before it computes any dataset, so none may read any of them."""
    _refuse_if_read(datasets, paths)
    return original(datasets, paths, *args, **options)


def one_of_many(original: Function, *args: Any, **options: Any) -> Any:
    """A step of `save_mfdataset`, for programs that imported that function before it was hooked."""
    if options.get("multifile"):
        _refuse_if_read(args[:1], args[1:2])
    return original(*args, **options)


def _in_even_chunks(x: Any) -> Any:
    """Zarr's chunks are all alike, and xarray refuses others. To us, a change of chunks costs nothing."""
    x = x.copy(deep=False)
    for _, variable in _variables(x):
        if is_lazy(variable):
            variable.data = variable.data.rechunk(variable.data.chunksize)
    return x


def _arguments(function: Function, *args: Any, **options: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **options)
    bound.apply_defaults()
    return bound.arguments


@contextmanager
def _apart_from(
    written: list[Location], x: Any, target: Location, may_compute: bool, is_emptied: bool
) -> Iterator[Any]:
    """`x`, with the same values, but reading none of the places in `target` that are to be `written`."""
    there = _existing(written)
    reads = dict(_files_by_variable(x)) if there else {}
    known = [name for name, read in reads.items() if overlapping.first_touched(there, read)]
    if known and (is_emptied or not may_compute):
        raise _refusal(known[0], target)
    unsure = [name for name, read in reads.items() if ANYWHERE in read or (read and target is _UNKNOWN_STORE)]
    if unsure and not may_compute:
        raise _refusal(unsure[0], target, "may be")
    if not (names := {*known, *unsure}):
        yield x
        return
    x = x.copy(deep=False)
    variables = [each for name, each in _variables(x) if name in names]
    numbers = [each for each in variables if each.dtype.kind in "biufc"]
    for variable in variables:
        if variable.dtype.kind not in "biufc":  # such as the times that `idxmax` gives
            variable.load()
    with scratch_for(target) as folder:
        scratch = os.path.join(folder, "values.h5")
        if numbers:
            files.save({str(n): each.data for n, each in enumerate(numbers)}, scratch)
        for n, variable in enumerate(numbers):
            variable.data = files.open(scratch, str(n)).rechunk(variable.chunks)
        yield x


def _refuse_if_read(datasets: Any, paths: Any) -> None:
    targets = _existing([each for each in map(location_of, paths) if each is not None])
    for x in datasets if targets else ():
        for name, read in _files_by_variable(x):
            if target := overlapping.first_touched(targets, read):
                raise _refusal(name, target)
            if ANYWHERE in read:
                raise _refusal(name, targets[0], "may be")


def _refusal(name: str, target: Location, verb: str = "is") -> ValueError:
    what = "The array" if name == UNNAMED else repr(name)
    return ValueError(
        f"{what} {verb} computed from {target.label}, which xarray would change before that is read. "
        "Nothing was written. Use nf.save(x, path, overwrite=True), or write elsewhere."
    )


def _existing(places: list[Location]) -> list[Location]:
    return [each for each in places if not each.is_local or os.path.lexists(each.path)]


def _files_by_variable(x: Any) -> Iterator[tuple[str, set[str]]]:
    return ((name, overlapping.files_read(lazy)) for name, lazy in _lazy_variables(x))


def _lazy_variables(x: Any) -> Iterator[tuple[str, Any]]:
    """The name of each, with its expression or its dask array."""
    lazy = ((name, each.data) for name, each in _variables(x) if each.chunks is not None)
    return ((name, expression(a) if isinstance(a, Array) else a) for name, a in lazy)


def _variables(x: Any) -> Iterator[tuple[str, Variable]]:
    """Each variable of a DataArray, a Dataset or a DataTree, with its path in what is written."""
    xarray = sys.modules["xarray"]
    if isinstance(x, xarray.DataArray):
        is_named = x.name is not None and x.name not in x.coords and x.name not in x.dims
        yield str(x.name) if is_named else UNNAMED, x.variable
        yield from ((str(name), each) for name, each in x.coords.variables.items())
    elif isinstance(x, xarray.Dataset | xarray.DataTree):
        for path, node in x.subtree_with_keys if isinstance(x, xarray.DataTree) else [(".", x)]:
            yield from ((posixpath.normpath(f"{path}/{name}"), each) for name, each in node.variables.items())
