"""Computing several arrays together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import dask.base

from ndfold.array import Array
from ndfold.array.computing import computed, explain as explain
from ndfold.array.dask_fallback import taken_back
from ndfold.interop.dask_import import is_dask_array
from ndfold.interop.xarray import is_xarray, with_converted_data


def compute(*arrays: Any, scheduler: Any = None, num_workers: int | None = None) -> tuple[Any, ...]:
    """Compute arrays under one plan, so that they share their reads.

    Parameters
    ----------
    *arrays
        Lazy arrays, dask arrays, xarray's DataArrays and Datasets, or lists, tuples and dicts that hold
        them. Anything else is passed through.
    scheduler : optional
        A Dask scheduler's name, or a client. By default, the active client or else threads.
    num_workers : int, optional
        How many threads to use, where there is no client.

    Returns
    -------
    tuple
        NumPy arrays, NumPy scalars at rank 0, or copies of xarray's objects that hold those.

    Raises
    ------
    MemoryLimitError
        Before any work, if the plan or its result cannot fit in memory.

    Examples
    --------
    >>> x = nf.asarray([3.0, 4.0])
    >>> nf.compute(x.min(), x.norm2())
    (np.float64(3.0), np.float64(5.0))
    """
    lazy: list[Any] = []

    def collected(x: Any) -> Any:
        lazy.append(x)
        return x

    _replaced(arrays, collected)
    results = iter(computed_together(lazy, scheduler, num_workers))
    return tuple(_replaced(arrays, lambda _: next(results)))


def computed_together(
    arrays: Sequence[Any], scheduler: Any = None, num_workers: int | None = None
) -> list[Any]:
    """The values of lazy arrays and dask arrays, from one plan. Any that we cannot take are left to Dask."""
    scheduling = {"scheduler": scheduler, "num_workers": num_workers}
    if ours := [x for x in arrays if isinstance(x, Array)]:
        arrays = taken_back(list(arrays), "the given graph", ours[:1])
        results = iter(computed([x for x in arrays if isinstance(x, Array)], **scheduling))
        arrays = [next(results) if isinstance(x, Array) else x for x in arrays]
    return list(dask.base.compute(*arrays, **scheduling) if any(map(is_dask_array, arrays)) else arrays)


def _replaced(nested: Any, replace: Any) -> Any:
    if isinstance(nested, Array) or is_dask_array(nested):
        return replace(nested)
    if is_xarray(nested):
        return with_converted_data(nested, replace)
    if isinstance(nested, dict):
        return {key: _replaced(value, replace) for key, value in nested.items()}
    if isinstance(nested, list | tuple):
        items = [_replaced(item, replace) for item in nested]
        return getattr(nested, "_make", type(nested))(items)
    return nested
