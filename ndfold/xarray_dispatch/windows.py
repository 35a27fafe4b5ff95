"""xarray's `rolling`, `rolling_exp`, `cumulative`, `ffill` and `bfill`."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray

from ndfold.api.windows import ffill, sliding_window_view
from ndfold.array import Array, expression
from ndfold.forms.decaying import decaying_mean
from ndfold.xarray_dispatch.variables import is_lazy

Function = Callable[..., Any]


def filled(original: Function, array: Any, n: int | None, axis: int, **options: Any) -> Any:
    if not isinstance(array, Array):
        return original(array, n, axis, **options)
    return ffill(array, axis, None if n is None or n >= array.shape[axis] else n)


def viewed(original: Function, array: Any, window_shape: Any, axis: Any = None, **options: Any) -> Any:
    if not isinstance(array, Array):
        return original(array, window_shape, axis, **options)
    return sliding_window_view(array, window_shape, axis)


def keeps_attributes(keep_attrs: bool | None) -> bool:
    return xarray.get_options()["keep_attrs"] is not False if keep_attrs is None else keep_attrs


def of_array(
    name: str, original: Function, rolling: Any, keep_attrs: bool | None = None, **options: Any
) -> Any:
    """A reduction of windows along one dimension. Any other reduces our `sliding_window_view`."""
    given, least, (window, *others) = rolling.obj, rolling.min_periods, rolling.window
    is_known = options.keys() <= ({"ddof"} if name in ("std", "var") else set())
    if others or least > window or not (is_known and is_lazy(given) and given.size):
        return original(rolling, keep_attrs=keep_attrs, **options)
    x, axis = given.data, given.get_axis_num(rolling.dim[0])
    if name == "count":
        counts = (x == x).rolling(window, axis, rolling.center[0], 1).count_nonzero()
        values = np.where(counts >= least, counts, np.nan)
    else:
        values = getattr(x.rolling(window, axis, rolling.center[0], least), name)(skipna=True, **options)
    attrs = given.attrs if keeps_attributes(keep_attrs) else None
    # As in xarray, the result can hold NaN even where no window can be short.
    values = values if values.dtype.kind not in "biu" else values.astype(np.float64)
    return xarray.DataArray(values, given.coords, given.dims, given.name, attrs)


def of_dataset(
    name: str, original: Function, rolling: Any, keep_attrs: bool | None = None, **options: Any
) -> Any:
    dataset, keeps = rolling.obj, keeps_attributes(keep_attrs)
    if not any(is_lazy(dataset[key]) for key in rolling.rollings):
        return original(rolling, keep_attrs=keep_attrs, **options)
    found = {key: getattr(each, name)(keep_attrs=keeps, **options) for key, each in rolling.rollings.items()}
    rest = dataset if keeps else dataset.drop_attrs(deep=False).map(lambda x: x.drop_attrs(deep=False))
    return rest.assign(found)


def decayed(original: Function, rolling: Any, keep_attrs: bool | None = None) -> Any:
    """The `mean` of `rolling_exp`."""
    given, dim = rolling.obj, rolling.dim
    found: Any
    if isinstance(given, xarray.Dataset) and any(map(is_lazy, given.values())):
        means = {key: _on(rolling, x).mean(keep_attrs=True) for key, x in given.items() if dim in x.dims}
        found = given.assign(means).transpose(*given.dims)
    elif isinstance(given, xarray.DataArray) and is_lazy(given) and given.size and given.dtype.kind in "biuf":
        x = expression(
            given.data.astype(np.float32 if given.dtype in (np.float16, np.float32) else np.float64)
        )
        mean = decaying_mean(x, given.get_axis_num(dim), rolling.alpha, rolling.min_weight)
        found = xarray.DataArray(Array(mean), given.coords, given.dims, given.name, given.attrs)
    else:
        return original(rolling, keep_attrs)
    return found if keeps_attributes(keep_attrs) else found.drop_attrs()


def _on(rolling: Any, x: xarray.DataArray) -> Any:
    """The same windows of another array."""
    other = copy.copy(rolling)
    other.obj = x
    return other
