"""Computing an array: into memory or a file, to keep it, or to see what that will take.

`explain`, `save` and `store` make no array, so each is both the public function and the method.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ndfold.array.base import ArrayBase, ArrayLike, Chunks, check_unpacking, expression, operand, write_into
from ndfold.array.dask_fallback import falls_to_dask
from ndfold.array.dataset_saving import save_dataset
from ndfold.execution import merging, saving
from ndfold.execution.chunks import Chunking
from ndfold.execution.computation import Computation
from ndfold.execution.entries import gathered, sparse_entries
from ndfold.interop.dask_export import unboxed
from ndfold.interop.xarray import is_xarray
from ndfold.ir import operations
from ndfold.ir.node import Expr
from ndfold.plan.explain import Explanation
from ndfold.sparse.recognizing import looks_sparse
from ndfold.storage.location import Location, PathLike
from ndfold.storage.sparse.sources import Ordered


def computed(arrays: Iterable[ArrayBase], **scheduling: Any) -> list[Any]:
    """The arrays' values from one plan: NumPy arrays, or NumPy scalars at rank 0."""
    return [unboxed(values) for values in run([x._expr for x in arrays], **scheduling)]


def run(exprs: Sequence[Expr], **scheduling: Any) -> list[NDArray[Any]]:
    return Computation(exprs, [None] * len(exprs), **scheduling).run()


def explain(
    *arrays: ArrayBase, backend: str | None = None, source: bool = False, scheduler: Any = None
) -> Explanation:
    """Show the passes, tasks, bytes read and peak memory that computing the arrays together would take.

    It reads nothing. Print the result, or use its attributes.

    Parameters
    ----------
    *arrays : Array
    backend : str, optional
        Plan for this backend, even if it cannot run here.
    source : bool
        Include the generated kernels.
    scheduler : optional
        As for `compute`.

    Examples
    --------
    >>> x = nf.random((10**6, 10**4))
    >>> len(nf.explain(x.mean(), x.std()).passes), len((x - x.mean(axis=0)).norm2().explain().passes)
    (1, 2)
    """
    if not arrays:
        raise TypeError("explain needs at least one array.")
    exprs = [expression(x) for x in arrays]
    return Computation(exprs, [None] * len(exprs), supposing=backend, scheduler=scheduler).explain(source)


def save(
    x: ArrayLike | Mapping[str, ArrayLike],
    path: PathLike,
    overwrite: bool = False,
    *,
    replace: bool = False,
    name: str | None = None,
    chunks: Chunks | Mapping[str, Chunks] = None,
    shards: Chunks | Mapping[str, Chunks] = None,
    metadata: Mapping[str, str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    scheduler: Any = None,
) -> None:
    """Compute an array or a dataset of any size into a file, where it appears whole or not at all.

    Zarr keeps a sparse array sparse, as a group of sorted coordinates and values. The other formats,
    and ``x.todense()``, are written densely.

    Parameters
    ----------
    x : array_like, a dict of them by name, xarray.Dataset or xarray.DataArray
        The dense ones of a dict or a dataset are computed under one plan. xarray's objects keep their
        coordinates and attributes in Zarr, NetCDF and HDF5.
    path : str or Path
        It ends in .npy, .zarr, .nc, .h5, .hdf5 or .safetensors, and may be one of the sources of `x`.
        On a cluster, workers must see it at this path.
    overwrite : bool
        Whether an existing array may be replaced. Its descriptive attributes are kept, and so are a
        container's other members. A dataset's coordinates must then agree with theirs.
    replace : bool
        Replace a whole Zarr group or NetCDF, HDF5 or safetensors file, so that it holds these arrays
        and nothing of the old one. It implies `overwrite`.
    name : str, optional
        The array's name in a container.
    chunks : int, tuple of int, or dict, optional
        The shape of the chunks of Zarr or NetCDF, with -1 for a whole axis. A dict gives each array's
        by its name, or lengths by a dataset's dimensions, as in ``{"time": -1, "lat": 10}``.
        For a sparse array, it is the number of stored values in a chunk.
    shards : int, tuple of int, or dict, optional
        The shape of each file of Zarr, which then holds several chunks. It is given as `chunks` is, and
        is a multiple of that.
    metadata : dict of str, optional
        For the header of a safetensors file, such as ``{"format": "pt"}``. A file that exists keeps its
        other keys, unless `replace` is given.
    storage_options : dict, optional
        For fsspec, if `path` is a URL.
    scheduler : optional
        As for `compute`.

    Examples
    --------
    >>> nf.save(nf.arange(4) * 2, "doubled.npy")
    >>> np.load("doubled.npy")
    array([0, 2, 4, 6])
    """
    if isinstance(x, str | os.PathLike):
        raise TypeError("save takes the array first and then the path: nf.save(x, path).")
    location, chunking = Location.of(path, storage_options), Chunking(chunks, shards)
    groups = {} if metadata is None else merging.with_metadata(location, metadata, overwrite, replace)
    if is_xarray(x):
        return save_dataset(x, location, overwrite, replace, name, chunking, groups, scheduler)
    if isinstance(x, Mapping) and (name is not None or not x or None in x):
        raise ValueError(
            "To save a dict, give it at least one array, each under a name, and leave out name=."
        )
    arrays: Mapping[Any, ArrayLike] = x if isinstance(x, Mapping) else {name: x}
    contents = saving.Contents({each: expression(array, share=True) for each, array in arrays.items()})
    saving.save(
        contents._replace(groups=groups), location, overwrite or replace, replace, chunking, scheduler
    )


def store(
    x: ArrayLike,
    target: NDArray[Any] | PathLike,
    region: Any = None,
    *,
    name: str | None = None,
    scheduler: Any = None,
) -> None:
    """Compute into an existing NumPy array, .npy file or Zarr array, with any offsets and steps.

    `x` is broadcast to the region. If it reads the target, the new values are all computed
    before any is written, which gives NumPy's result. A store into a file that is interrupted is
    finished when the file is next opened. If `x` reads a file that another process has stored into
    since it was opened, `SourceChangedError` is raised and nothing is written.

    Parameters
    ----------
    x : array_like
        Into memory it is cast as for a ufunc's ``out=``. Into a file, by NumPy's "safe" rule.
    target : numpy.ndarray, str or Path
    region : index, optional
        Integers and slices, such as ``np.s_[10:20, ::2]``. By default, all of the target.
    name : str, optional
        Which array of a Zarr group.
    scheduler : optional
        As for `compute`.

    Examples
    --------
    >>> z = np.arange(6)
    >>> x = nf.asarray(z)
    >>> nf.store(x[0::2] + x[3:], z[1::2])
    >>> z
    array([0, 3, 2, 6, 4, 9])
    """
    if isinstance(target, str | os.PathLike):
        saving.store(operand(x, share=True), Location.of(target), name, region, scheduler)
    elif isinstance(target, ArrayBase) or type(target).__module__.startswith("zarr."):
        raise TypeError(
            "target must be a NumPy array or a path. To change a file, use nf.store(x, path, region=...). "
            "To change a lazy array, assign to it: x[...] = y."
        )
    else:
        write_into(operand(x, share=True), target, "target", region, scheduler=scheduler)


class Computing(ArrayBase):
    explain = explain
    save = save
    store = store

    @falls_to_dask
    def compute(self, *, scheduler: Any = None, num_workers: int | None = None) -> Any:
        """Compute the array, as a NumPy array or, if it has no axes, a scalar. See `ndfold.compute`."""
        return computed([self], scheduler=scheduler, num_workers=num_workers)[0]

    @falls_to_dask
    def persist(self, *, scheduler: Any = None) -> Self:
        """Compute the array and keep its values in this process, on the workers, or on a GPU with room."""
        if looks_sparse(self._expr) and (found := sparse_entries(self._expr, scheduler)):
            return type(self)(
                operations.source(Ordered.from_entries(gathered(*found), self.shape, found[0].fill))
            )
        return type(self)(
            Computation([self._expr], [None], stays_on_device=True, scheduler=scheduler).persist()[0]
        )

    # Conversions, which compute

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A lazy array cannot become a NumPy array without a copy.")
        check_unpacking(self)
        return np.asarray(run([self._expr])[0], dtype)

    def item(self) -> Any:
        """Compute an array of one element, and give it as a Python number."""
        if self.size != 1:
            raise ValueError(
                f"An array of shape {self.shape} is not one value. Reduce it, as with any() or all()."
            )
        return np.asarray(self).item()

    def tolist(self) -> Any:
        """Compute the array, as nested lists of Python numbers."""
        return np.asarray(self).tolist()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"Only an integer array of rank 0 is an index, not {self!r}.")
        return int(self)

    def __round__(self, ndigits: int | None = None) -> Any:
        if self.shape:
            raise TypeError(f"round() takes one value, not shape {self.shape}. Use x.round().")
        return round(self.item(), ndigits)

    def __format__(self, spec: str) -> str:
        if spec and self.shape:
            raise TypeError(f"The format {spec!r} takes one value, not shape {self.shape}.")
        return format(self.item(), spec) if spec else repr(self)
