"""Saving and storing. These functions make no array, so `Array` takes them as methods unchanged."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from ndfold.array.base import ArrayBase, ArrayLike, Chunks, expression, operand, write_into
from ndfold.execution import saving
from ndfold.storage.location import Location, PathLike

Options = Mapping[str, Any] | None


def save(
    x: ArrayLike | Mapping[str, ArrayLike],
    path: PathLike,
    overwrite: bool = False,
    *,
    replace: bool = False,
    name: str | None = None,
    chunks: Chunks | Mapping[str, Chunks] = None,
    storage_options: Options = None,
    scheduler: Any = None,
) -> None:
    """Compute an array of any size into a file, where it appears whole or not at all.

    Zarr keeps a sparse array sparse, as a group of sorted coordinates and values. The other formats,
    and ``x.todense()``, are written densely.

    Parameters
    ----------
    x : array_like, or a dict of them by name
        The dense ones of a dict are computed under one plan.
    path : str or Path
        It ends in .npy, .zarr, .h5, .hdf5 or .safetensors, and may be one of the sources of `x`.
        On a cluster, workers must see it at this path.
    overwrite : bool
        Whether an existing array may be replaced. Its descriptive attributes are kept, and so are a
        container's other members.
    replace : bool
        Replace a whole Zarr group, HDF5 file or safetensors file, so that it holds these arrays and
        nothing of the old one. It implies `overwrite`.
    name : str, optional
        The array's name in a container.
    chunks : int or tuple of int, optional
        The shape of Zarr's chunks, with -1 for a whole axis. With a dict of arrays, it may be a dict.
        For a sparse array, it is the number of stored values in a chunk.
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
    if isinstance(x, Mapping) and (name is not None or not x or None in x):
        raise ValueError(
            "To save a dict, give it at least one array, each under a name, and leave out name=."
        )
    if not isinstance(x, saving.Contents):
        arrays: Mapping[Any, ArrayLike] = x if isinstance(x, Mapping) else {name: x}
        x = saving.Contents({each: expression(array, share=True) for each, array in arrays.items()})
    saving.save(x, Location.of(path, storage_options), overwrite, replace, chunks, scheduler)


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
