"""An xarray dataset as the arrays and attributes that a file holds, by the CF conventions.

A variable's `encoding` is usually that of the file that it came from, and its values may have changed
since. So an encoding is used only where it gives every value back exactly, in the same dtype.
"""

from __future__ import annotations

import importlib
import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from ndfold.array.base import expression
from ndfold.execution.saving import Contents
from ndfold.interop.intake import SMALL_BYTES
from ndfold.ir.indexing import Box, as_slice
from ndfold.ir.node import Expr
from ndfold.sparse.recognizing import looks_sparse
from ndfold.storage.formats import cf
from ndfold.storage.formats.text import STRINGS, Text, as_characters
from ndfold.storage.formats.units import UNITS
from ndfold.storage.pieces import tile_shape
from ndfold.storage.protocol import Description, Stored, Values, blank

Variable = Any  # xarray's
Encoding = dict[str, Any]

_UNPACKING = (*cf.PACKING, *cf.SENTINELS, "_Unsigned")
_OF_VALUES = ("dtype", *_UNPACKING, *UNITS)  # the keys of an encoding that change what is stored


def contents_of(dataset: Any, kind: str, packs_lazily: bool) -> Contents:
    """What to save in a file of the format `kind`.

    With `packs_lazily`, large variables keep their packing and valid range, and raise `PackingError` as they
    are computed if those do not suit them.
    """
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        variable.encoding.pop("coordinates", None)  # xarray works out which there are now
    variables, attrs = _xarray().conventions.encode_dataset_coordinates(dataset)
    bounds = {name: _bounds_of(each) for name, each in variables.items() if _bounds_of(each) in variables}
    labels = {*dataset.coords, *bounds.values()}
    variables = {name: _readied(each, name in labels, kind) for name, each in variables.items()}
    for name, other in bounds.items():
        _share_units(variables[name], variables[other])
    unlimited = np.ravel(list(dataset.encoding.get("unlimited_dims") or ()))
    arrays: dict[str | None, Expr | Text] = {}
    descriptions: dict[str | None, Description] = {}
    for name, variable in variables.items():
        if not all(isinstance(each, str) and "/" not in each for each in (name, *variable.dims)):
            raise TypeError(f"{name!r}: the names of variables and dimensions must be text without a slash.")
        growing = tuple(each for each in variable.dims if each in unlimited.tolist())
        description = Description(name, variable.dims, dict(variable.attrs), "cf", growing)
        if variable.dtype.kind in "biufc" or _is_time(variable):
            arrays[name], own = _numbers(name, variable, packs_lazily)
            descriptions[name] = description._replace(attrs=own)
        else:
            arrays[name] = text = _text(variable, description, kind)
            descriptions[name] = text.description
    return Contents(arrays, descriptions, {"": dict(attrs)})


def _xarray() -> Any:
    return importlib.import_module("xarray")


def _bounds_of(variable: Variable) -> str:
    own = variable.encoding | variable.attrs
    return str(own.get("bounds", own.get("climatology", "")))


def _is_time(variable: Variable) -> bool:
    return variable.dtype.kind in "Mm" or bool(_xarray().core.common.contains_cftime_datetimes(variable))


def _readied(variable: Variable, is_label: bool, kind: str) -> Variable:
    """A variable with its own encoding, whose values are in memory or else in chunks."""
    variable = variable.to_base_variable().copy(deep=False)
    if kind == "zarr":  # JSON has only float64, and the type of these decides how xarray unpacks
        for key in variable.encoding.keys() & set(cf.PACKING):
            variable.encoding[key] = np.asarray(variable.encoding[key]).item()
    if variable.chunks is not None:  # times are given units that suit them, which takes their values
        is_wanted_now = is_label and variable.dtype.kind in "MmO" and variable.nbytes <= SMALL_BYTES
        return variable.compute() if is_wanted_now else variable
    if variable._in_memory or variable.nbytes <= SMALL_BYTES:
        return variable
    # xarray would read all of it from its file at once.
    stored = tuple(np.max(variable.encoding.get("preferred_chunks", {}).get(dim, 1)) for dim in variable.dims)
    chunk = tile_shape(variable.shape, stored, range(variable.ndim), SMALL_BYTES // variable.dtype.itemsize)
    return variable.chunk(dict(zip(variable.dims, map(int, chunk), strict=True)))


def _share_units(times: Variable, bounds: Variable) -> None:
    """Give times and their bounds one encoding that suits both, since CF has the bounds inherit it."""
    if times.chunks is None and bounds.chunks is None and _is_time(times) and _is_time(bounds):
        both = np.concatenate([times.values.ravel(), bounds.values.ravel()])
        encoded = _encoded("times", _xarray().Variable("time", both, encoding=times.encoding))
        shared = {key: encoded.attrs[key] for key in UNITS if key in encoded.attrs} | {"dtype": encoded.dtype}
        times.encoding |= shared
        bounds.encoding = _without_packing(bounds).encoding | shared


def _without_packing(variable: Variable) -> Variable:
    plain = variable.copy(deep=False)
    plain.encoding = {key: value for key, value in variable.encoding.items() if key not in _OF_VALUES}
    return plain


def _encoded(name: str, variable: Variable) -> Variable:
    """A variable in memory, encoded by xarray: as its encoding says if that is exact, or else afresh."""
    conventions = _xarray().conventions
    # What xarray warns of or refuses here is an encoding that does not suit, which is then not used.
    with warnings.catch_warnings(action="ignore"), suppress(ValueError, TypeError, OverflowError):
        encoded = conventions.encode_cf_variable(variable, name=name)
        kind = variable.dtype.kind
        unit = np.datetime_data(variable.dtype)[0] if kind in "Mm" else "ns"
        times = kind in "MO" and _xarray().coders.CFDatetimeCoder(kind == "O", unit)
        durations = kind == "m" and _xarray().coders.CFTimedeltaCoder(unit, decode_via_units=True)
        back = conventions.decode_cf_variable(name, encoded, decode_times=times, decode_timedelta=durations)
        if back.dtype == variable.dtype and back.equals(variable):
            return encoded
    return conventions.encode_cf_variable(_without_packing(variable), name=name)


def _numbers(name: str, variable: Variable, packs_lazily: bool) -> tuple[Expr, Encoding]:
    """The values to store, and their attributes."""
    is_small = variable.chunks is None and variable.nbytes <= SMALL_BYTES
    if variable.dtype.kind in "MmO" and variable.chunks is not None:
        encoded = _xarray().conventions.encode_cf_variable(_without_packing(variable), name=name)
        values = expression(encoded.data, name)
    elif variable.dtype.kind in "MmO" or (is_small and variable.dtype.kind != "b"):
        encoded = _encoded(name, variable)
        values = expression(encoded.data, name, share=True)
    else:
        # With no values to try it on, xarray says only what the attributes and the dtype would be.
        empty = _xarray().Variable("empty", np.empty(0, variable.dtype), variable.attrs, variable.encoding)
        encoded = _encoded(name, empty if packs_lazily else _without_packing(empty))
        values = expression(variable.data, name, share=True)
        added = {key: value for key, value in encoded.attrs.items() if key not in variable.attrs}
        if variable.dtype.kind == "b":  # each format has its own way to hold these
            encoded.attrs.pop("dtype", None)
        elif (decoding := cf.decoding(_like(name, encoded.dtype, added))) is not None:
            values = decoding.inverted(values)
    if looks_sparse(values):
        raise ValueError(f"{name!r} is sparse, and xarray opens only dense arrays. Save its .data instead.")
    if limits := _valid_range(variable, encoded.attrs):
        limited = _like(name, values.dtype, encoded.attrs | limits)
        if is_small and cf.is_within_range(encoded.values, limited):
            return values, encoded.attrs | limits
        if not is_small and packs_lazily:
            return cf.within_range(values, limited, cf.PackingError), encoded.attrs | limits
    if not variable.attrs.keys() & set(_UNPACKING):  # otherwise the values are as stored, marks and all
        values = cf.within_range(values, _like(name, values.dtype, encoded.attrs))
    return values, dict(encoded.attrs)


def _valid_range(variable: Variable, attrs: Encoding) -> Encoding:
    """The valid range in a variable's encoding, if it means the same beside the attributes to be saved."""
    encoding = variable.encoding
    limits = {key: encoding[key] for key in cf.RANGES if key in encoding}
    if attrs.keys() & set(cf.RANGES) or variable.dtype.kind not in "iufc":
        return {}
    is_physical = variable.dtype != encoding.get("dtype") and all(
        np.asarray(each).dtype == variable.dtype for each in limits.values()
    )
    keeps_packing = all(key in attrs for key in (*cf.PACKING, "_Unsigned") if key in encoding)
    return limits if keeps_packing or is_physical else {}


def _like(name: str, dtype: np.dtype[Any], attrs: Encoding) -> Stored:
    return blank(repr(name), dtype, Description(name, None, attrs, "cf"))


def _text(variable: Variable, description: Description, kind: str) -> Text:
    def read(box: Box) -> Values:
        values: Values = np.asarray(variable[tuple(map(as_slice, box))].values)
        if text.dtype != STRINGS:
            return values
        for each in values.flat:
            if not isinstance(each, str):
                raise TypeError(
                    f"{description.name!r} holds {each!r:.80}, which is no number, time or text. Make text "
                    "of it, as with fillna('') or astype(str), or use reset_index on a MultiIndex."
                )
        return values

    is_bytes = variable.dtype.kind == "S"
    text = Text(variable.shape, variable.dtype if is_bytes else STRINGS, repr(description.name), read)
    text.storage_chunks = variable.chunks and tuple(map(max, variable.chunks))
    text.described(description)
    # xarray takes the last axis of single characters to spell out strings.
    return as_characters(text) if is_bytes and (kind != "zarr" or text.dtype.itemsize == 1) else text
