"""Every hook into xarray and dask.array, where they offer no protocol. Importing a library installs its own.

A hook stands before a function or a method. It is given that first, and passes on to it every call that has
none of our arrays. A hook whose target has gone is left out, and xarray then treats ours as a dask array.
"""

from __future__ import annotations

import pkgutil
import sys
from collections.abc import Callable, Iterator
from functools import partial, wraps
from types import ModuleType
from typing import Any, NamedTuple

Function = Callable[..., Any]


class Hook(NamedTuple):
    target: str  # as ``module:name``
    replacement: str  # likewise, in this package. It is imported only with the target's library
    needs: tuple[str, ...] = ()  # what else it uses of the target's class
    arguments: tuple[str, ...] = ()  # what the replacement is given before all else


def _methods(classes: list[str], names: str, replacement: str, needs: str) -> Iterator[Hook]:
    """A hook for each name in each class. Its replacement is given the name before all else."""
    for owner in classes:
        for name in names.split():
            yield Hook(f"{owner}.{name}", replacement, tuple(needs.split()), (name,))


_GROUPED = [
    *(f"xarray.core.groupby:{kind}GroupBy" for kind in ("DataArray", "Dataset")),
    *(f"xarray.core.resample:{kind}Resample" for kind in ("DataArray", "Dataset")),
]
_GROUPS = "encoded groupers _obj _original_obj"
_REDUCTIONS = "count max mean median min prod std sum var"
_WRITTEN = ("DataArray", "Dataset", "DataTree")
_ROLLING = "xarray.computation.rolling:{}Rolling".format
# These may change an argument, or return it or a view of it. Others, such as `cov`, start with `asarray`.
_ALIASING = (
    *("asanyarray", "asarray", "expand_dims", "from_array", "histogram", "moveaxis", "rechunk", "repeat"),
    *("reshape", "roll", "rollaxis", "rot90", "squeeze", "swapaxes", "take"),
)

HOOKS = [
    Hook("xarray.namedarray.parallelcompat:get_chunked_array_type", "variables:chunk_manager"),
    Hook("xarray.compat.array_api_compat:get_array_namespace", "variables:namespace"),
    Hook("xarray:DataArray.__init__", "variables:unnamed"),
    Hook("xarray:Variable.__getitem__", "variables:indexed"),
    Hook("xarray.core.duck_array_ops:sliding_window_view", "windows:viewed"),
    Hook("xarray.core.duck_array_ops:push", "windows:filled"),
    Hook("xarray.computation.apply_ufunc:apply_variable_ufunc", "whole_slices:applied"),
    Hook("xarray.core.duck_array_ops:least_squares", "whole_slices:fitted"),
    Hook("xarray.core.missing:interpolate_variable", "interpolation:interpolated", ("_floatize_x",)),
    *_methods([_ROLLING("DataArray")], _REDUCTIONS, "windows:of_array", "center dim min_periods obj window"),
    *_methods([_ROLLING("Dataset")], _REDUCTIONS, "windows:of_dataset", "obj rollings"),
    Hook("xarray.computation.rolling_exp:RollingExp.mean", "windows:decayed"),
    *_methods(_GROUPED, f"{_REDUCTIONS} all any first last quantile", "groups:reduced", _GROUPS),
    *_methods(_GROUPED, "cumsum cumprod", "groups:accumulated", _GROUPS),
    *_methods(_GROUPED, "_binary_op", "groups:combined", _GROUPS),
    *(Hook(f"xarray:{kind}.to_zarr", "writers:to_zarr") for kind in _WRITTEN),
    *(Hook(f"xarray:{kind}.to_netcdf", "writers:to_netcdf") for kind in _WRITTEN),
    Hook("xarray:save_mfdataset", "writers:save_mfdataset"),
    Hook("xarray.backends.writers:to_netcdf", "writers:one_of_many"),
    Hook("dask.array:to_zarr", "dask_writers:to_zarr"),
    Hook("dask.array:store", "dask_writers:store"),
    *(Hook(f"dask.array:{name}", "aliases:copied") for name in _ALIASING),
]


def install(library: ModuleType) -> None:
    for hook in HOOKS:
        if not hook.target.startswith(library.__name__):
            continue
        try:
            owner, name = owner_of(hook)
            original, *_ = (getattr(owner, each) for each in (name, *hook.needs))
        except (ImportError, AttributeError):
            continue
        replacement = pkgutil.resolve_name(f"{__package__}.{hook.replacement}")
        hooked = _before(original, partial(replacement, *hook.arguments))
        for holder in _importers(library, name, original) if isinstance(owner, ModuleType) else [owner]:
            setattr(holder, name, hooked)


def owner_of(hook: Hook) -> tuple[Any, str]:
    """The module or the class that holds a hook's target, and the target's name there."""
    module, _, path = hook.target.partition(":")
    inner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{inner}"), name


def _before(original: Function, replacement: Function) -> Function:
    @wraps(original)
    def hooked(*args: Any, **options: Any) -> Any:
        return replacement(original, *args, **options)

    return hooked


def _importers(library: ModuleType, name: str, function: Function) -> list[ModuleType]:
    """The library's modules that have a function under this name."""
    modules = [
        module for key, module in list(sys.modules.items()) if f"{key}.".startswith(f"{library.__name__}.")
    ]
    return [module for module in modules if vars(module).get(name) is function]
