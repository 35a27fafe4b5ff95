"""xarray's `groupby`, `groupby_bins` and `resample`. xarray finds the labels, and ndfold does the rest."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import pandas
import xarray
from dask.base import is_dask_collection

from ndfold.api.creation import arange
from ndfold.array import Array, as_lazy
from ndfold.array.slices import Slices
from ndfold.forms.group_prefixes import GroupPrefixes
from ndfold.xarray_dispatch.variables import is_lazy
from ndfold.xarray_dispatch.windows import keeps_attributes

Function = Callable[..., Any]

_OPTIONS = {"skipna", "min_count", "ddof", "q"}
_FOR_FLOX = {"method", "engine", "reindex"}  # these choose among its algorithms
_RESAMPLED = "__resample_dim__"  # xarray's name for the groups of `resample`, until it has the result
_ENDS_OF_PERIODS = {(_RESAMPLED, "first"), (_RESAMPLED, "last")}


def reduced(name: str, original: Function, grouped: Any, *args: Any, **kwargs: Any) -> Any:
    """A reduction of groups. xarray itself takes the variables that are not lazy, or lack a dimension."""
    given, codes = grouped._original_obj, grouped.encoded.codes
    lazy = {key: x for key, x in _named(given).items() if is_lazy(x)}
    if not lazy:
        return original(grouped, *args, **kwargs)
    options = inspect.signature(original).bind(grouped, *args, **kwargs).arguments
    options |= options.pop("kwargs", {})
    del options["self"]
    dims, keeps = _dimensions(options.pop("dim", None), given, codes), options.pop("keep_attrs", None)
    ignored = _FOR_FLOX - {"method"} if name == "quantile" else _FOR_FLOX
    options = {key: value for key, value in options.items() if value is not None and key not in ignored}
    lazy = {key: x for key, x in lazy.items() if set(codes.dims) <= set(x.dims) and x.size}
    if not (lazy and set(codes.dims) <= dims <= set(given.dims) and options.keys() <= _OPTIONS | {"method"}):
        return original(grouped, *args, **kwargs)

    results = {key: _variable(name, grouped, x.variable, dims, options) for key, x in lazy.items()}
    coords = _coordinates(grouped, dims, options.get("q"))
    return _assembled(grouped, results, coords, keeps, lambda rest: original(rest, *args, **kwargs))


def _named(x: xarray.DataArray | xarray.Dataset) -> Any:
    return {x.name: x} if isinstance(x, xarray.DataArray) else x


def _assembled(
    grouped: Any, results: dict[Any, Any], coords: Any, keeps: bool | None, theirs: Function
) -> Any:
    """An object of our results for some variables, and of what `theirs` makes of the groups of the rest."""
    given = grouped._original_obj
    if not keeps_attributes(keeps):
        for each in results.values():
            each.attrs = {}
    attrs = given.attrs if keeps_attributes(keeps) else None
    if isinstance(given, xarray.DataArray):
        return xarray.DataArray(results[given.name], coords, name=given.name, attrs=attrs)
    if len(results) < len(given):
        rest = theirs(_of(grouped, lambda x: x.drop_vars(results)))
        results = results | {key: rest.variables[key] for key in rest}
    return xarray.Dataset({key: results[key] for key in given if key in results}, coords, attrs)


def _dimensions(dim: Any, given: Any, codes: Any) -> set[Hashable]:
    if dim is None or dim is ...:
        return set((codes if dim is None else given).dims)
    return {dim} if isinstance(dim, str) else set(dim)


def _of(grouped: Any, change: Function) -> Any:
    """The same groups of another object."""
    other = copy.copy(grouped)
    other._obj, other._original_obj = change(grouped._obj), change(grouped._original_obj)
    return other


def _group_dimension(grouper: Any) -> Hashable:
    return grouper.group.dims[0] if grouper.name == _RESAMPLED else grouper.name  # type: ignore[no-any-return]


def _coordinates(grouped: Any, dims: set[Hashable], q: Any) -> Any:
    given = grouped._original_obj.coords.to_dataset()
    coords = given.drop_dims([dim for dim in given.dims if dim in dims])
    for grouper in grouped.groupers:
        dim, index = _group_dimension(grouper), grouper.full_index
        if isinstance(index, pandas.MultiIndex):
            coords = coords.assign_coords(xarray.Coordinates.from_pandas_multiindex(index, dim))
        elif not isinstance(index, pandas.RangeIndex):  # which stands for a dimension with no coordinate
            coords = coords.assign_coords({dim: xarray.IndexVariable(dim, index, grouper.codes.attrs)})
    return (coords if q is None else coords.assign_coords(quantile=np.asarray(q, np.float64))).coords


def _variable(name: str, grouped: Any, given: Any, dims: set[Hashable], options: dict[str, Any]) -> Any:
    codes, lengths = grouped.encoded.codes.variable, [len(each.full_index) for each in grouped.groupers]
    along = [dim for dim in given.dims if dim in dims]
    kept = [dim for dim in given.dims if dim not in dims]
    labels = codes.set_dims({dim: given.sizes[dim] for dim in along}).data
    axes = given.get_axis_num(along)
    values = _values(name, given.data, labels, axes, math.prod(lengths), **options)

    quantiles = ["quantile"] if np.ndim(options.get("q", 0)) else []
    new, place = [_group_dimension(each) for each in grouped.groupers], axes[0] + len(quantiles)
    values = values.reshape(*values.shape[:place], *lengths, *values.shape[place + 1 :])
    found = xarray.Variable([*quantiles, *kept[: axes[0]], *new, *kept[axes[0] :]], values, given.attrs)
    return found.transpose(*_in_order(name, grouped, given.dims, found.dims))


def _in_order(name: str, grouped: Any, before: tuple[Hashable, ...], after: Any) -> list[Hashable]:
    """A result's dimensions as xarray with flox orders them: the new ones last, unless they replace one."""
    places = {dim: axis for axis, dim in enumerate(before)} | {"quantile": len(before) + 1}
    for grouper in grouped.groupers:
        if grouped.encoded.codes.ndim > 1:
            place = len(before)
        elif isinstance(grouped._obj, xarray.DataArray) or (grouper.name, name) in _ENDS_OF_PERIODS:
            place = before.index(grouper.group.dims[0])
        else:
            place = -1 if len(grouped.groupers) == 1 else len(before)
        places[_group_dimension(grouper)] = place
    return sorted(after, key=places.__getitem__)


def _values(
    name: str,
    x: Any,
    labels: Any,
    axes: tuple[int, ...],
    groups: int,
    skipna: bool = True,
    min_count: int = 0,
    **options: Any,
) -> Any:
    """The reduction as xarray defines it. A group with no elements gives NaN, whatever the reduction."""

    def in_groups(values: Any) -> Any:
        return values.groupby(labels, axes, groups)

    def along_groups(values: Any) -> Any:
        return np.expand_dims(values, tuple(range(1, x.ndim - len(axes) - axes[0] + 1)))

    sizes: Any
    if is_dask_collection(labels):
        sizes, has_empty = (
            as_lazy(labels >= 0).groupby(labels, range(len(axes)), groups).count_nonzero(),
            True,
        )
    else:
        sizes = np.bincount(labels[labels >= 0], minlength=groups)
        has_empty = not sizes.all()
    if has_empty and name in ("max", "min", "first", "last") and x.dtype.kind in "biu":
        x = x.astype(np.result_type(x.dtype, np.float32))
    if name == "count":
        values = in_groups(x == x).count_nonzero()
    elif name in ("any", "all"):
        values = getattr(in_groups(x), name)()
    elif name in ("first", "last"):
        values = in_groups(x).max(where=_is_at_end(name, x, labels, axes, groups, skipna))
    elif name == "quantile":
        values = in_groups(x).quantile(np.asarray(options.pop("q"), np.float64), skipna=skipna, **options)
    else:
        values = getattr(in_groups(x), name)(skipna=skipna, **options)
    if min_count:
        values = np.where(in_groups(x == x).count_nonzero() >= min_count, values, np.nan)
    return np.where(along_groups(sizes > 0), values, np.nan) if has_empty else values


def _is_at_end(name: str, x: Array, labels: Any, axes: tuple[int, ...], groups: int, skipna: bool) -> Any:
    """Whether each element is its group's first, or its last."""
    others = [axis for axis in range(x.ndim) if axis not in axes]
    places: Any = np.expand_dims(arange(labels.size, dtype=np.float64).reshape(labels.shape), others)
    places = np.where(x == x, places, np.nan) if skipna and x.dtype.kind not in "biu" else places
    ends = getattr(places.groupby(labels, axes, groups), "min" if name == "first" else "max")(skipna=True)
    return places == np.moveaxis(np.moveaxis(ends, axes[0], 0)[labels], range(len(axes)), axes)


def accumulated(name: str, original: Function, grouped: Any, dim: Any = None, **options: Any) -> Any:
    """`cumsum` or `cumprod` within groups that lie along one dimension, and whose labels are in memory."""
    given, codes = grouped._original_obj, grouped.encoded.codes
    lazy, along = {key: x for key, x in _named(given).items() if is_lazy(x)}, set(codes.dims)
    is_known = (
        options.keys() <= {"skipna", "keep_attrs"}
        and _dimensions(dim, given, codes) == along
        and all(along <= set(x.dims) for x in _data(given))
    )
    if not (lazy and is_known) or codes.ndim > 1 or is_dask_collection(codes):
        return original(grouped, dim, **options)

    def scanned(x: Any) -> Any:
        form = GroupPrefixes(x.shape, x.get_axis_num(codes.dims[0]), codes.values)
        reduction = getattr(Slices(x.data, form, name), name.removeprefix("cum"))
        return xarray.Variable(x.dims, reduction(skipna=options.get("skipna") is not False), x.attrs)

    results, theirs = {key: scanned(x) for key, x in lazy.items()}, partial(original, dim=dim, **options)
    found = _assembled(grouped, results, given.coords, options.get("keep_attrs"), theirs)
    # flox, which has no `cumprod`, puts the dimension last.
    return found.transpose(..., *codes.dims) if name == "cumsum" else found


def combined(_name: str, original: Function, grouped: Any, other: Any, *args: Any, **options: Any) -> Any:
    """Arithmetic between groups and a value for each. xarray would make a dask array of those values."""
    given = grouped._original_obj
    if not any(map(is_lazy, _data(given))) or not isinstance(other, xarray.DataArray | xarray.Dataset):
        return original(grouped, other, *args, **options)
    other = other.copy(deep=False)
    for variable in _data(other):
        if not is_dask_collection(variable) and variable.dtype.kind in "biufc":
            variable.data = as_lazy(variable.values)
    # xarray asks for the chunks of a dimension, and raises if its variables disagree.
    return original(_of(grouped, lambda x: x.unify_chunks()), other.unify_chunks(), *args, **options)


def _data(x: xarray.DataArray | xarray.Dataset) -> list[xarray.Variable]:
    return [x.variable] if isinstance(x, xarray.DataArray) else [x.variables[key] for key in x]
