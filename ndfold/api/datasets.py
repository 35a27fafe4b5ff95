"""xarray datasets whose variables are lazy arrays."""

from __future__ import annotations

import importlib
import os
import weakref
from typing import Any

from ndfold.api import files
from ndfold.array import Array, expression
from ndfold.errors import FormatError
from ndfold.storage import matching
from ndfold.storage.formats import dispatch
from ndfold.storage.location import Location, PathLike


def open_dataset(
    path: PathLike,
    group: str | None = None,
    *,
    decode: bool = True,
    storage_options: files.Options = None,
    **options: Any,
) -> Any:
    """A Zarr or NetCDF dataset as an `xarray.Dataset` whose numeric data variables are lazy arrays.

    xarray reads the coordinates and attributes, and keeps any variables of times or text.

    Parameters
    ----------
    path : str or Path
    group : str, optional
        A group inside the file.
    decode : bool
        Follow the CF conventions: unpack the values, and give NaN for those that are missing.
    storage_options : dict, optional
        For fsspec, if `path` is the URL of a Zarr store.
    **options
        For `xarray.open_dataset`, such as ``drop_variables`` or ``decode_times``.

    Examples
    --------
    >>> import xarray as xr
    >>> xr.Dataset({"rain": ("time", [1.0, 5.0])}).to_netcdf("weather.nc")
    >>> rain = nf.open_dataset("weather.nc").rain
    >>> rain.data, float(rain.mean("time"))
    (ndfold.Array(shape=(2,), dtype=float64), 3.0)
    """
    try:
        xarray = importlib.import_module("xarray")
    except ImportError as error:
        raise ImportError("open_dataset needs xarray. Install ndfold[xarray].") from error
    if refused := options.keys() & {"chunks", "mask_and_scale", "decode_cf"}:
        raise TypeError(
            f"open_dataset does not take {min(refused)}=. ndfold chooses its own blocks, "
            "and decode=False gives the stored values."
        )
    arrays, _ = files.arrays_of(matching.variables(files.locations(path, storage_options)), decode)
    location = Location.of(path, storage_options)
    if (kind := dispatch.format_of(location)) == "npz":
        raise FormatError(
            f"{location.label} is a zip archive. Unzip it for open_dataset, or use nf.open_all."
        )
    if kind == "zarr" or not location.is_local:  # netCDF4 would take a URL for an OPeNDAP server
        options.setdefault("engine", {"zarr": "zarr", "netcdf3": "scipy"}.get(kind, "h5netcdf"))
    named = {"group": group, "storage_options": storage_options}
    options |= {key: value for key, value in named.items() if value is not None}
    dataset = xarray.open_dataset(path, mask_and_scale=decode, **options)
    try:
        for name, variable in dataset.data_vars.items():
            if variable.dtype.kind not in "biufc":
                continue
            member = f"{(group or '').strip('/')}/{name}".lstrip("/")
            if member not in arrays:  # opening it alone says why
                arrays[member] = files.open(path, member, decode=decode, storage_options=storage_options)
            if arrays[member].shape != variable.shape:
                raise FormatError(
                    f"{os.fspath(path)}: only {arrays[member].shape} of {name!r}'s {variable.shape} "
                    f"was ever written. Leave it out with drop_variables=[{name!r}]."
                )
            # xarray refuses to write over a NetCDF file that it has open, so its variable must outlive ours.
            weakref.finalize(expression(arrays[member]), id, variable.variable.copy(deep=False))
            variable.variable.data = _as_xarray_has_it(arrays[member], variable)
    except BaseException:
        dataset.close()
        raise
    return dataset


def _as_xarray_has_it(x: Array, variable: Any) -> Array:
    """`x` in the variable's dtype, as for booleans that are stored as int8, if that changes no value."""
    if variable.dtype.kind in "bfc" or x.dtype == variable.dtype:
        return x.astype(variable.dtype)
    variable.encoding.pop("dtype", None)  # xarray missed a convention, and would write the wrong integers
    return x
