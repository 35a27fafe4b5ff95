"""To and from dask.array and DLPack."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import dask.base
from numpy.typing import DTypeLike

from ndfold.api.chunking import chunks_of, rechunk
from ndfold.api.creation import Chunks, asarray
from ndfold.api.delegating import array_of, chunk_bytes, fixed, taken_back
from ndfold.array import Array, ArrayLike, expression, method
from ndfold.devices import to_host
from ndfold.interop import dask_export, dask_import
from ndfold.ir.operations import checked_chunks
from ndfold.ir.ops import Op


@method
def to_dask(x: ArrayLike, chunks: Chunks = None) -> Any:
    """The array as a `dask.array.Array`, whose chunks our fused tasks compute.

    It is planned now, under the options in force, and then runs on any scheduler.

    Parameters
    ----------
    x : array_like, or xarray's DataArray or Dataset
        Of xarray's, a copy is made whose lazy variables are dask arrays, as ``to_zarr`` needs.
    chunks : int or tuple of int, optional
        Their shape, with -1 for a whole axis. By default they are ``x.chunks``.

    Examples
    --------
    >>> (nf.arange(6) * 2).to_dask(chunks=4).chunks
    ((4, 2),)
    """
    xarray = sys.modules.get("xarray")
    if xarray is not None and isinstance(x, xarray.DataArray | xarray.Dataset):
        copy = x.copy(deep=False)
        held = (
            copy.variables
            if isinstance(x, xarray.Dataset)
            else {None: copy.variable, **copy.coords.variables}
        )
        for variable in held.values():
            if dask.base.is_dask_collection(variable) and isinstance(variable.data, Array):
                variable.data = to_dask(variable.data, chunks)
                variable.encoding.pop("chunks", None)  # the source's, which a writer would insist on
        return copy
    expr = expression(x)
    if chunks is not None:
        return dask_export.to_dask(expr, checked_chunks(chunks, expr.shape))
    lengths = chunks_of(Array(expr))
    return dask_export.to_dask(expr, tuple(max(*each, 1) for each in lengths)).rechunk(
        lengths, method="tasks"
    )


def map_blocks(
    function: Callable[..., Any],
    *args: Any,
    block: Chunks = None,
    dtype: DTypeLike | None = None,
    **options: Any,
) -> Array:
    """Apply a function of NumPy arrays to each block, through `dask.array.map_blocks`.

    One computation calls the function once for each block, unless a worker is lost.

    Parameters
    ----------
    function : callable
    *args
        Lazy arrays, which are cut alike along the axes that they broadcast over, and other values,
        which are passed as they are.
    block : int or tuple of int, optional
        The shape of the blocks, with -1 for an axis that the function needs whole. By default they
        are the ``chunks`` of the largest array.
    dtype : dtype, optional
        Of the result. By default it is found by calling the function on tiny arrays.
    **options
        For Dask (``chunks``, ``drop_axis``, ``new_axis``), or else for the function.

    Examples
    --------
    >>> x = nf.asarray([[1.0, 2.0, 9.0], [4.0, 6.0, 5.0]])
    >>> nf.map_blocks(lambda b: b - np.median(b, axis=1, keepdims=True), x, block=(1, -1)).compute()
    array([[-1.,  0.,  7.],
           [-1.,  1.,  0.]])
    """
    if not callable(function):
        raise TypeError("map_blocks takes the function first and then the arrays.")
    arrays = {
        n: array_of(arg)
        for n, arg in enumerate(args)
        if isinstance(arg, Array) or dask_import.is_dask_array(arg)
    }
    if not arrays:
        raise TypeError("map_blocks needs at least one lazy array. Make one with nf.asarray.")
    lead = max(arrays.values(), key=lambda array: (array.ndim, array.size))
    chunks = chunks_of(lead if block is None else rechunk(lead, checked_chunks(block, lead.shape)))
    given = {}
    for n, array in arrays.items():
        trailing = range(lead.ndim - array.ndim, lead.ndim)
        alike = zip(trailing, array.shape, strict=True)
        given[n] = to_dask(rechunk(array, [chunks[k] if size == lead.shape[k] else -1 for k, size in alike]))
    for name, value in options.items():
        if isinstance(value, Array):
            raise TypeError(f"map_blocks: pass the lazy array {name} by position, or compute it first.")
    blocks = (given[n] if n in given else fixed(arg) for n, arg in enumerate(args))
    options = {name: fixed(value) for name, value in options.items()}
    result = dask_import.dask_array().map_blocks(function, *blocks, dtype=dtype, **options)
    back = taken_back("map_blocks", result, arrays.values(), chunk_bytes(*given.values(), result))
    return back if back.chunks == result.chunks or back.shape != result.shape else back.rechunk(result.chunks)


def _map_blocks_method(x: Array, function: Callable[..., Any], *args: Any, **options: Any) -> Array:
    """Apply a function to each block of this array. See `ndfold.map_blocks`."""
    return map_blocks(function, x, *args, **options)


def _visualize_method(x: Array, filename: str | None = "mydask", **options: Any) -> Any:
    """Draw the task graph, as `dask.visualize` does. It needs Graphviz or ipycytoscape."""
    return dask.base.visualize(x, filename=filename, **options)


method(_map_blocks_method, "map_blocks")
method(_visualize_method, "visualize")


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """Wrap a PyTorch, JAX or other DLPack array without copying it.

    A tensor that requires a gradient is detached. One on a GPU needs CuPy.

    Parameters
    ----------
    x : object with ``__dlpack__``
    device : optional
        Only None or "cpu", which brings an array on a GPU to the host.
    copy : bool, optional
        If true, later changes to `x` do not show.

    Examples
    --------
    >>> nf.from_dlpack(np.arange(4)).sum().compute()
    np.int64(6)
    """
    if device is not None and str(device) != "cpu":
        raise ValueError(f"device must be None or 'cpu', not {device!r}.")
    if isinstance(x, Array):
        return x.copy()
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"data: a {type(x).__name__} has no __dlpack__ method. Use nf.asarray.")
    expr = expression(x, share=True)
    if device is not None and getattr(expr.attr, "on_device", False):
        if copy is False:
            raise BufferError("An array on a GPU cannot come to the CPU without a copy.")
        return asarray(to_host(expr.attr.values))
    return asarray(expr.attr.values, copy=True) if copy and expr.op is Op.SOURCE else Array(expr)
