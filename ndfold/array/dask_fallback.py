"""Leaving to dask.array the calls that it takes and ndfold does not, such as arithmetic with times."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from ndfold.array.base import ArrayBase
from ndfold.array.chunks import chunks_of
from ndfold.array.delegating import chunked, from_delegate, snapshotted
from ndfold.errors import UnsupportedError
from ndfold.interop.dask_export import Export
from ndfold.interop.dask_import import dask_array, is_dask_array
from ndfold.interop.intake import check_unmasked

Function = Callable[..., Any]

Method = TypeVar("Method", bound=Function)


def _nested(change: Function, value: Any) -> Any:
    """A value, or each one in its lists and tuples, changed."""
    if type(value) in (list, tuple):
        return type(value)(_nested(change, each) for each in value)
    return change(value)


def _called(function: Function, change: Function, args: Any, options: dict[str, Any]) -> Any:
    return function(*_nested(change, args), **{key: _nested(change, each) for key, each in options.items()})


def taken_back(result: Any, name: str, inputs: Sequence[ArrayBase]) -> Any:
    """dask.array's results as lazy arrays, but for any whose kind or unknown shape ours cannot have."""

    def ours(each: Any) -> Any:
        if inputs and is_dask_array(each) and not math.isnan(each.size):
            with suppress(UnsupportedError):
                return from_delegate(name, each, inputs)
        return each

    return _nested(ours, result)


def _version_in_dask(function: Function) -> Function | None:
    """dask.array's version of a function of NumPy. A ufunc finds that by itself."""
    if isinstance(function, np.ufunc):
        return function
    found = dask_array()
    for name in (*function.__module__.split(".")[1:], function.__name__):
        found = getattr(found, name, None)
    return None if found is function else found


def in_dask(function: Function, /, *args: Any, **options: Any) -> Any:
    """A function of NumPy, by dask.array. Lazy arrays may be among its arguments, or in lists there."""
    name = f"{getattr(function, '__module__', None) or 'numpy'}.{function.__name__}"
    if (theirs := _version_in_dask(function)) is None:
        raise TypeError(
            f"{name} has no lazy form in ndfold or dask.array, and would load the whole array. "
            "Call .compute() first if it fits in memory, or use nf.map_blocks."
        )
    if options.pop("out", None) is not None:
        raise TypeError(f"{name} on a lazy array does not take out=. Use nf.store.")
    inputs: list[ArrayBase] = []

    def sent(value: Any) -> Any:
        if isinstance(value, ArrayBase):
            inputs.append(value)
            return chunked(value)
        check_unmasked(value, name)
        return snapshotted(value)

    return taken_back(_called(theirs, sent, args, options), function.__name__, inputs)


def ours_or_dasks(ours: Function, function: Function, /, *args: Any, **options: Any) -> Any:
    """`ours`, with dask.array's version of a function of NumPy behind it."""
    try:
        return ours(*args, **options)
    except UnsupportedError as refusal:
        if options and not _names(_version_in_dask(function), options):
            raise
        return _instead(refusal, lambda: in_dask(function, *args, **options))


def falls_to_dask(method: Method) -> Method:
    """A method that a dask array has too, where that takes other dtypes or arguments."""

    def theirs(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return _called(getattr(dask_array().Array, method.__name__), _plain, args, options)

    @wraps(method)
    def call(*args: Any, **options: Any) -> Any:
        try:
            return method(*args, **options)
        except TypeError as error:
            if isinstance(error, UnsupportedError) or not _takes(method, args, options):
                return _instead(error, lambda: theirs(args, options))
            raise

    return cast(Method, call)


def _instead(refusal: TypeError, by_dask: Callable[[], Any]) -> Any:
    """What dask.array gives. If it refuses too, our reason is the clearer."""
    try:
        return by_dask()
    except (TypeError, ValueError, IndexError) as error:
        raise refusal from error


def _names(function: Function | None, options: dict[str, Any]) -> bool:
    """Whether a function has these parameters. Some of dask.array's take any, and misread them."""
    if function is None or isinstance(function, np.ufunc):
        return function is not None
    return options.keys() <= inspect.signature(function).parameters.keys()


def _plain(value: Any) -> Any:
    return Export(value._expr, chunks_of).array() if isinstance(value, ArrayBase) else value


def _takes(function: Function, args: tuple[Any, ...], options: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **options)
    except TypeError:
        return False
    return True
