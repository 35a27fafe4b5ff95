"""What xarray makes of one file: its coordinates, attributes, encodings and dtypes."""

from __future__ import annotations

import importlib
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache
from typing import Any

import numpy as np

from ndfold.array import Array
from ndfold.errors import FormatError, Message, Parameter, Remedy
from ndfold.storage.blobs import blob_at
from ndfold.storage.formats import cf, dispatch
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored


class Reader:
    """Opens files with xarray, all with the same options."""

    def __init__(self, group: str | None, decode: bool, options: Mapping[str, Any]) -> None:
        try:
            self.xarray: Any = importlib.import_module("xarray")
        except ImportError as error:
            raise ImportError("open_dataset needs xarray. Install ndfold[xarray].") from error
        self.group, self.decode, self.options = group, decode, options
        self.prefix = f"{(group or '').strip('/')}/".lstrip("/")
        self.format_of = cache(dispatch.format_of)  # which takes requests, for a remote file
        dropped = options.get("drop_variables", ())
        self.dropped = {dropped} if isinstance(dropped, str) else set(() if dropped is None else dropped)

    def wanted(self, location: Location, members: Mapping[str, Any]) -> dict[str, Any]:
        """The members of a file that are variables of the dataset, by their names in it."""
        for path, member in members.items():
            is_whole_file = not isinstance(member, Exception) and member.description.name is None
            if is_whole_file or f"{path}/" == self.prefix:
                label = location.label if is_whole_file else f"{location.label}[{path!r}]"
                raise FormatError(Message(f"{label} is one array, and not a dataset. ", Remedy.OPEN_AS_ARRAY))
        inside = {path.removeprefix(self.prefix): path for path in members if path.startswith(self.prefix)}
        return {
            name: members[path]
            for name, path in inside.items()
            if "/" not in name and name not in self.dropped
        }

    def open(
        self, location: Location, arrays: Mapping[str, Stored], texts: Mapping[str, Stored] = {}, **more: Any
    ) -> Any:
        """The file as xarray opens it. `arrays` and `texts` are the variables that ndfold has found."""
        source: Any = location.path
        kind, is_remote = self.format_of(location), not location.is_local
        options = {**self.options, **more, "mask_and_scale": self.decode}
        if self.group is not None:
            options["group"] = self.group
        if kind == "npz":
            source, kind = _zipped_store(location), "zarr"
        elif is_remote and kind == "zarr":
            source = _remote_store(
                location, {self.prefix + n: each for n, each in {**arrays, **texts}.items()}
            )
        elif is_remote and kind == "netcdf3":
            source = importlib.import_module("ndfold.datasets.classic").ClassicStore(location)
            options.pop("engine", None)
        if kind == "zarr":
            options.setdefault("engine", "zarr")
        elif kind == "hdf5" and not is_remote:
            options.setdefault("lock", _unshared_lock())
        if is_remote and kind not in ("zarr", "netcdf3"):
            dataset = self._open_stream(location, options)
        else:
            dataset = self.xarray.open_dataset(source, **options)
        if kind == "zarr" and (change := _change_since_consolidating(dataset, arrays)):
            dataset.close()
            if location.is_web or options.get("consolidated"):  # a web server cannot list the members
                raise FormatError(
                    f"{location.label}: its consolidated metadata is out of date, since {change}. "
                    "Run zarr.consolidate_metadata on it."
                )
            dataset = self.xarray.open_dataset(source, **options | {"consolidated": False})
        if is_remote:
            dataset.encoding["source"] = location.label
        return dataset

    def _open_stream(self, location: Location, options: dict[str, Any]) -> Any:
        """A remote NetCDF-4 file, through our own stream, which notices a change. netCDF4 takes no stream."""
        with ExitStack() as closing:
            stream = closing.enter_context(blob_at(location).stream())
            dataset = self.xarray.open_dataset(stream, **options | {"engine": "h5netcdf"})
            closing.callback(dataset._close)
            dataset.set_close(closing.pop_all().close)
        return dataset


def _unshared_lock() -> Any:
    """xarray's usual locks, as a new object.

    Given its own object, xarray would reuse any handle that is open on the path, though the file there may
    have been replaced since. The old coordinates would then label the new values.
    """
    from xarray.backends import locks

    return locks.combine_locks([locks.NETCDFC_LOCK, locks.HDF5_LOCK])


def _remote_store(location: Location, arrays: Mapping[str, Stored]) -> Any:
    from ndfold.storage.formats.zarr.serving import CheckedStore  # only now: zarr is slow to import

    return CheckedStore(location, arrays)


def _zipped_store(location: Location) -> Any:
    """zarr's store for the folder of an archive that holds the dataset."""
    if not location.is_local or not dispatch.groups(location):
        raise FormatError(
            f"{location.label} is a zip archive, which open_dataset reads only if it is local and holds a "
            "Zarr group. Use nf.open_all."
        )
    import zarr  # only now: zarr is slow to import

    from ndfold.storage.formats.zarr.zips import store_in

    store, folder = zarr.storage.ZipStore(location.path), store_in(blob_at(location), location).folder.path
    return zarr.open_group(store, mode="r", path=folder).store_path


def _change_since_consolidating(dataset: Any, arrays: Mapping[str, Stored]) -> str | None:
    """xarray may have read consolidated metadata, whereas `arrays` come from each array's own."""
    for name, own in arrays.items():
        if name not in dataset.variables:
            return f"{name!r} is not in it"
        variable = dataset.variables[name]
        if variable.dtype.kind in "biufcM" and variable.shape != own.shape:
            return f"{name!r} now has shape {own.shape}"
        for key, value in own.description.attrs.items():
            if (
                isinstance(value, str)
                and isinstance(given := variable.attrs.get(key), str)
                and given != value
            ):
                return f"the {key} of {name!r} is now {value!r}"
    return None


def dropping(name: str) -> Parameter:
    """The argument that leaves a variable out."""
    return Parameter("exclude", shlex.quote(name), f"drop_variables=[{name!r}]")


def is_numeric(values: Any) -> bool:
    return isinstance(values.dtype, np.dtype) and values.dtype.kind in "biufc"


def is_lazy(dataset: Any, name: str) -> bool:
    """Whether ndfold reads a variable. xarray keeps the coordinates, and any times or text."""
    return name not in dataset.coords and is_numeric(dataset.variables[name])


def move_range_to_encoding(variable: Any) -> None:
    """Keep a decoded variable's valid range with its fill value, since both are about the stored numbers.

    Means and anomalies inherit attributes, and a range among those would hide their values in a file.
    """
    if is_numeric(variable) and (isinstance(variable._data, Array) or variable.encoding.keys() & cf.PACKING):
        variable.encoding |= {key: variable.attrs.pop(key) for key in cf.RANGES if key in variable.attrs}


def as_xarray_has_it(x: Array, variable: Any) -> Array:
    """`x` in the variable's dtype, as for booleans that are stored as int8, if that changes no value."""
    if variable.dtype.kind in "bfc" or x.dtype == variable.dtype:
        return x.astype(variable.dtype)
    variable.encoding.pop("dtype", None)  # xarray missed a convention, and would write the wrong integers
    return x
