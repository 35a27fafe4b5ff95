"""A remote NetCDF-3 file as a store for xarray. Its own reader for those would fetch every variable."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from ndfold.storage.formats import OpenRequest, dispatch
from ndfold.storage.formats.text import TextError
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored, Values


class ClassicStore(xr.backends.AbstractDataStore):
    def __init__(self, location: Location) -> None:
        found = dispatch.members(OpenRequest(location))
        members = {name: each.text if isinstance(each, TextError) else each for name, each in found.items()}
        self._arrays = {name: each for name, each in members.items() if isinstance(each, Stored)}
        self._attrs = dispatch.groups(location)[""]

    def get_variables(self) -> dict[str, xr.Variable]:
        return {
            name: xr.Variable(
                array.description.dimensions,
                indexing.LazilyIndexedArray(_Lazy(array)),
                _plain(array.description.attrs),
            )
            for name, array in self._arrays.items()
        }

    def get_attrs(self) -> dict[str, Any]:
        return _plain(self._attrs)

    def get_encoding(self) -> dict[str, Any]:
        return {"unlimited_dims": {name for x in self._arrays.values() for name in x.description.unlimited}}


class _Lazy(xr.backends.BackendArray):
    def __init__(self, array: Stored) -> None:
        self._array, self.shape, self.dtype = array, array.shape, array.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[int | slice, ...]) -> Values:
        taken = [range(n)[each] for n, each in zip(self.shape, key, strict=True)]
        box = tuple(each if isinstance(each, range) else range(each, each + 1) for each in taken)
        return self._array.load(box).reshape([len(each) for each in taken if isinstance(each, range)])


def _plain(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Attributes as netCDF4 gives them: text as `str`, and one number as a scalar."""

    def plain(key: str, value: Any) -> Any:
        if isinstance(value, bytes):
            return value if key == "_FillValue" else value.decode(errors="replace")
        return value[0] if np.size(value) == 1 else value

    return {key: plain(key, value) for key, value in attrs.items()}
