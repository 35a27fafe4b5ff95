"""xarray datasets whose variables are lazy arrays."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from ndfold.api import files
from ndfold.array import Array
from ndfold.datasets.combining import combined
from ndfold.datasets.reader import Reader, as_xarray_has_it, dropping, is_lazy, move_range_to_encoding
from ndfold.errors import FormatError, Message
from ndfold.storage import matching
from ndfold.storage.formats.text import TextError
from ndfold.storage.location import Location
from ndfold.storage.variables import Variable

_LOADED_BYTES = 2**26  # holds the float64 latitudes of a curvilinear grid of 2,800 by 2,800
_OF_DECODING = {"chunks", "mask_and_scale", "decode_cf"}
# Those of xarray's open_mfdataset.
_OF_COMBINING = {
    *("combine", "combine_attrs", "compat", "concat_dim", "coords", "data_vars", "join"),
    *("attrs_file", "parallel", "preprocess"),
}


def open_dataset(
    path: files.Paths,
    group: str | None = None,
    *,
    decode: bool = True,
    storage_options: files.Options = None,
    **options: Any,
) -> Any:
    """Zarr or NetCDF files as one `xarray.Dataset`, whose numeric data variables are lazy arrays.

    Coordinates, and any variables of times or text, are xarray's own arrays.

    Parameters
    ----------
    path : str, Path, or a list of them
        A path, a URL or a glob. Several files are put in the order of their coordinates, and each is decoded
        by its own attributes. They may be split along any dimensions, and by variable.
    group : str, optional
        A group inside each file.
    decode : bool
        Follow the CF conventions: unpack the values, and give NaN for those that are missing.
    storage_options : dict, optional
        For fsspec, if `path` is the URL of a Zarr store.
    **options
        For `xarray.open_dataset`, such as ``drop_variables`` or ``decode_times``.

    Raises
    ------
    ValueError
        If files overlap, leave a variable with a hole, or differ in their grids, units or calendars.

    Examples
    --------
    >>> import xarray as xr
    >>> xr.Dataset({"rain": ("day", [1.0, 5.0])}, {"day": [1, 2]}).to_netcdf("early.nc")
    >>> xr.Dataset({"rain": ("day", [6.0])}, {"day": [3]}).to_netcdf("late.nc")
    >>> rain = nf.open_dataset(["late.nc", "early.nc"]).rain
    >>> rain.data, rain.values
    (ndfold.Array(shape=(3,), dtype=float64), array([1., 5., 6.]))
    """
    reader = Reader(group, decode, options)
    if refused := options.keys() & _OF_DECODING:
        raise TypeError(
            f"open_dataset does not take {min(refused)}=. ndfold chooses its own blocks, "
            "and decode=False gives the stored values."
        )
    if refused := options.keys() & _OF_COMBINING:
        raise TypeError(
            f"open_dataset does not take {min(refused)}=. It combines files by their coordinates. "
            "For anything else, open each file and use xr.concat or xr.merge."
        )
    locations = files.locations(path, storage_options, needs_order=False)
    return combined(locations, reader) if len(locations) > 1 else _of_one_file(locations[0], reader)


def _of_one_file(location: Location, reader: Reader) -> Any:
    found = reader.wanted(location, matching.variables([location]))
    arrays, _ = files.arrays_of(found, reader.decode)
    texts = {k: v.text for k, v in found.items() if isinstance(v, TextError) and v.text}
    dataset = reader.open(location, {k: v.stored for k, v in found.items() if isinstance(v, Variable)}, texts)
    try:
        for name, variable in dataset.variables.items():
            if name in dataset.coords and name in arrays and _may_be_rounded(variable):
                arrays[name].sum().compute()  # which raises if it is
            if not is_lazy(dataset, name):
                continue
            if name not in arrays:  # opening it alone says why
                arrays[name] = Array(
                    matching.variable([location], reader.prefix + name).values(reader.decode)
                )
            if arrays[name].shape != variable.shape:
                raise FormatError(
                    Message(
                        f"{location.label}: only {arrays[name].shape} of {name!r}'s {variable.shape} "
                        "was ever written. Leave it out with ",
                        dropping(name),
                        ".",
                    )
                )
            variable.data = as_xarray_has_it(arrays[name], variable)
        for variable in dataset.variables.values() if reader.decode else ():
            move_range_to_encoding(variable)
        if (kind := reader.format_of(location)) == "hdf5" or (location.is_local and kind == "netcdf3"):
            _release_file(dataset)
    except BaseException:
        dataset.close()
        raise
    return dataset


def _release_file(dataset: Any) -> None:
    """Read what xarray would need its file for, and close that, since nothing can write to an open file.

    A variable that is too large or cannot be decoded stays unread. The file then stays open, so that xarray
    refuses to write over it.
    """
    theirs = [each for each in dataset.variables.values() if each.chunks is None]
    for variable in theirs:
        if variable.nbytes <= _LOADED_BYTES:
            with suppress(ValueError, OverflowError):  # raised again if the values are asked for
                variable.load()
    if all(each._in_memory for each in theirs):
        dataset.close()


def _may_be_rounded(variable: Any) -> bool:
    """Whether xarray has made floats of 64-bit integers, in order to mark some as missing."""
    return variable.dtype.kind == "f" and variable.encoding.get("dtype") in ("int64", "uint64")
