"""The attributes of HDF5 objects and the names of a dataset's dimensions, read and written."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import h5py
import numpy as np

from ndfold.storage.formats import Detail, cf
from ndfold.storage.formats.units import text
from ndfold.storage.protocol import Description

ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
RENAMED = "_nc4_non_coord_"  # netCDF's prefix for a variable whose name a dimension has taken
LABELS = "DIMENSION_LABELS"
# The attributes by which the library and netCDF record a file's structure.
_OF_NETCDF = {"_Netcdf4Coordinates", "_Netcdf4Dimid", "_NCProperties", "_nc3_strict"}
_STRUCTURAL = {"DIMENSION_LIST", "REFERENCE_LIST", *_OF_NETCDF}


def attributes(item: h5py.Dataset | h5py.Group) -> dict[str, Any]:
    """An item's attributes, less those by which HDF5 and netCDF record a file's structure."""
    return {key: item.attrs[key] for key in _descriptive(item)}


def _descriptive(item: h5py.Dataset | h5py.Group) -> list[str]:
    is_scale = isinstance(item, h5py.Dataset) and item.is_scale
    hidden = _STRUCTURAL | {"CLASS", "NAME"} if is_scale else _STRUCTURAL
    return [key for key in item.attrs if key not in hidden]


def set_attributes(item: h5py.Dataset | h5py.Group, attrs: Mapping[str, Any]) -> None:
    """Replace an item's attributes, keeping those that record the file's structure."""
    for key in _descriptive(item):
        del item.attrs[key]
    for key, value in attrs.items():
        item.attrs[key] = storable(value)
    if isinstance(item, h5py.Dataset) and item.dtype.kind in "iuf":
        # netCDF expects a sentinel to have the dtype of the values.
        for key in attrs.keys() & cf.SENTINELS:
            given = np.asarray(attrs[key])
            with np.errstate(all="ignore"):
                if given.dtype.kind in "iuf" and (
                    item.dtype.kind == "f" or (given.astype(item.dtype) == given).all()
                ):
                    item.attrs[key] = given.astype(item.dtype)


def check_portable(attrs: Mapping[str, Any], label: str) -> None:
    """Refuse an attribute that holds a reference, which would point at something else in another file."""
    for key, value in attrs.items():
        records = isinstance(value, np.ndarray | np.void) and value.dtype.names and value.dtype.hasobject
        items = (
            [each for record in np.ravel(value) for each in record]
            if records
            else np.ravel(np.array(value, object))
        )
        if any(isinstance(each, h5py.Reference) for each in items):
            raise TypeError(
                f"{label}: the attribute {key!r} refers to a place in its file, so it cannot be copied."
            )


def storable(value: Any) -> Any:
    """What JSON can hold and HDF5 cannot, such as a mapping or a ragged list, is written as JSON text."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "UT":
        value = value.tolist()
    if isinstance(value, tuple):
        value = list(value)
    if not (value is None or isinstance(value, dict | list | int)):
        return value
    if isinstance(value, list) and value and all(isinstance(each, str) for each in value):
        return value
    with suppress(ValueError):
        if (numbers := np.asarray(value)).dtype.kind in "biuf":
            return numbers
    return json.dumps(value)


def attach_dimensions(file: h5py.File, named: Mapping[str, Sequence[str | None]]) -> None:
    """Name the axes of datasets as netCDF does, by attaching a dimension scale to each."""
    coordinates = {path for path, names in named.items() if tuple(names) == (posixpath.basename(path),)}
    for path in coordinates:
        file[path].make_scale(posixpath.basename(path))
    for path in sorted(named.keys() - coordinates):
        dataset = file[path]
        labelled = LABELS in dataset.attrs  # then a dimension with no coordinate needs no scale
        for axis, name in enumerate(named[path]):
            scale = _scale(dataset, axis, name, not labelled) if name else None
            if scale is not None:
                dataset.dims[axis].attach_scale(scale)
            elif name and not labelled:
                dataset.dims[axis].label = name


def _scale(dataset: h5py.Dataset, axis: int, name: str, make: bool) -> h5py.Dataset | None:
    """The scale of that name in a dataset's group or the nearest around it. Failing that, `make` adds one."""
    if "/" in name:
        return None
    outer = group = dataset.parent
    length = dataset.shape[axis]
    while name not in outer and outer.name != "/":
        outer = outer.parent
    if isinstance(found := outer.get(name), h5py.Dataset) and found.is_scale and found.shape == (length,):
        return found
    if not make or name in group:
        return None
    made = group.create_dataset(name, (length,), ">f4", maxshape=None if dataset.maxshape[axis] else (None,))
    made.make_scale(f"{ONLY_A_DIMENSION.decode()}.{length:10}")
    return made


def has_fill_value(dataset: h5py.Dataset) -> bool:
    """Whether its writer chose one. This raises for a damaged one, to ask for which would end the process."""
    return bool(dataset.id.get_create_plist().fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED)


class Describer:
    """Describes the datasets of one open file, in as much detail as is needed."""

    def __init__(self, file: h5py.File, detail: Detail) -> None:
        self._file, self._detail = file, detail
        self._is_netcdf = "_NCProperties" in file.attrs
        # The names of dimension scales, since the library searches the file to find one.
        self._names: dict[Any, str] = {}

    def __call__(self, dataset: h5py.Dataset, name: str) -> Description:
        keys = set(dataset.attrs)
        wanted = _descriptive(dataset) if self._detail >= Detail.COPYING else keys & {*cf.ATTRIBUTES}
        dimensions = self._dimensions(dataset, name, keys) if self._detail >= Detail.JOINING else None
        description = Description(name, dimensions, {key: dataset.attrs[key] for key in wanted}, "cf")
        if dimensions is not None:
            growing = zip(dimensions, dataset.maxshape, strict=True)
            description = description._replace(
                unlimited=tuple(each for each, limit in growing if each and limit is None)
            )
        if self._detail >= Detail.COPYING and (labels := h5py.check_enum_dtype(dataset.dtype)):
            # No other format has enumerations, and CF has this way to say the same.
            flags = {
                "flag_values": np.array([*labels.values()], dataset.dtype.str),
                "flag_meanings": " ".join(labels),
            }
            description = description._replace(attrs=flags | dict(description.attrs))
        # Older releases of netCDF did not sign their files.
        is_netcdf = (
            self._is_netcdf
            or keys & _OF_NETCDF
            or (has_fill_value(dataset) and cf.is_default_fill(dataset.fillvalue, dataset.dtype))
        )
        return description._replace(convention="netcdf") if is_netcdf else description

    def _dimensions(self, dataset: h5py.Dataset, name: str, keys: set[str]) -> tuple[str | None, ...] | None:
        """The names of the scales that are attached, as in NetCDF, or else the labels."""
        rank = dataset.ndim
        if rank == 1 and "CLASS" in keys and dataset.is_scale:
            return (name.rpartition("/")[2],)
        attached: Any = dataset.attrs["DIMENSION_LIST"] if "DIMENSION_LIST" in keys else [()] * rank
        labels = dataset.attrs[LABELS] if LABELS in keys else [""] * rank
        names = tuple(
            self._name_of(scales[0]) if len(scales) else text(label) or None
            for scales, label in zip(attached, labels, strict=False)
        )
        return names if (any(names) or not rank) and len(names) == rank else None

    def _name_of(self, reference: h5py.Reference) -> str:
        scale = h5py.h5r.dereference(reference, self._file.id)
        if scale not in self._names:
            self._names[scale] = text(h5py.h5i.get_name(scale)).rpartition("/")[2]
        return self._names[scale]
