"""Reading the attributes of HDF5 objects, and the names of a dataset's dimensions."""

from __future__ import annotations

from typing import Any

import h5py

from ndfold.storage.formats import cf
from ndfold.storage.protocol import Description

ONLY_A_DIMENSION = b"This is a netCDF dimension but not a netCDF variable"
RENAMED = "_nc4_non_coord_"  # netCDF's prefix for a variable whose name a dimension has taken
LABELS = "DIMENSION_LABELS"
# The attributes by which the library and netCDF record a file's structure.
_OF_NETCDF = {"_Netcdf4Coordinates", "_Netcdf4Dimid", "_NCProperties", "_nc3_strict"}
_STRUCTURAL = {"DIMENSION_LIST", "REFERENCE_LIST", *_OF_NETCDF}


def attributes(item: h5py.Dataset | h5py.Group) -> dict[str, Any]:
    """Those that describe it to a reader."""
    is_scale = isinstance(item, h5py.Dataset) and item.is_scale
    hidden = _STRUCTURAL | {"CLASS", "NAME"} if is_scale else _STRUCTURAL
    return {key: item.attrs[key] for key in item.attrs if key not in hidden}


class Describer:
    """Describes the datasets of one open file: in full, or else only as far as decoding needs."""

    def __init__(self, file: h5py.File, detailed: bool) -> None:
        self._file, self._detailed = file, detailed
        self._is_netcdf = "_NCProperties" in file.attrs
        # The names of dimension scales, since the library searches the file to find one.
        self._names: dict[Any, str] = {}

    def __call__(self, dataset: h5py.Dataset, name: str) -> Description:
        keys = set(dataset.attrs)
        if self._detailed:
            said = Description(name, self._dimensions(dataset, name), attributes(dataset), "cf")
        else:
            said = Description(name, None, {key: dataset.attrs[key] for key in keys & {*cf.ATTRIBUTES}}, "cf")
        is_netcdf = self._is_netcdf or keys & _OF_NETCDF or self._has_netcdf_fill(dataset)
        return said._replace(convention="netcdf") if is_netcdf else said

    def _has_netcdf_fill(self, dataset: h5py.Dataset) -> bool:
        """Older releases of netCDF did not sign their files."""
        return dataset.dtype.kind == "f" and bool(float(dataset.fillvalue) == cf.default_fill(dataset.dtype))

    def _dimensions(self, dataset: h5py.Dataset, name: str) -> tuple[str | None, ...] | None:
        """The names of the scales that are attached, as in NetCDF, or else the labels."""
        if dataset.is_scale and dataset.ndim == 1:
            return (name.rpartition("/")[2],)
        if not dataset.ndim:
            return ()
        attached = dataset.attrs.get("DIMENSION_LIST", [()] * dataset.ndim)
        labels = dataset.attrs.get(LABELS, [""] * dataset.ndim)
        names = tuple(
            self._name_of(scales[0]) if len(scales) else cf.text(label) or None
            for scales, label in zip(attached, labels, strict=False)
        )
        return names if any(names) and len(names) == dataset.ndim else None

    def _name_of(self, reference: h5py.Reference) -> str:
        scale = self._file[reference]
        if scale.id not in self._names:
            self._names[scale.id] = cf.text(scale.name).rpartition("/")[2]
        return self._names[scale.id]
