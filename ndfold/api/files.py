"""Opening, saving, storing and appending."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal

from numpy.typing import DTypeLike

from ndfold.array import Array
from ndfold.array.base import ArrayLike, Chunks, ShapeLike, expression
from ndfold.array.computing import save as save, store as store
from ndfold.errors import FormatError
from ndfold.execution import appending
from ndfold.execution.chunks import Chunking
from ndfold.interop.xarray import is_xarray
from ndfold.ir.operations import with_grid
from ndfold.storage import globs, matching
from ndfold.storage.formats import NotNumericError, raw
from ndfold.storage.location import Location, PathLike, together
from ndfold.storage.variables import Variable

Paths = PathLike | Sequence[PathLike]
Options = Mapping[str, Any] | None


def open(
    path: Paths,
    name: str | None = None,
    *,
    axis: int = 0,
    stack: bool = False,
    decode: bool = True,
    dtype: DTypeLike | None = None,
    shape: ShapeLike | None = None,
    offset: int | None = None,
    order: Literal["C", "F"] = "C",
    storage_options: Options = None,
    chunks: Chunks = None,
) -> Array:
    """An array in a file, in a model's folder, or in several files that are joined.

    The formats are .npy, .npz, safetensors, Zarr, HDF5, NetCDF, Parquet, Arrow, ND4J, Matrix Market, FROSTT
    and raw binary.

    Only headers are read, except that a FROSTT .tns file is scanned for its shape, short arrays of times
    are searched for NaT, and coordinates that joined files share are compared. These give a sparse
    array: .mtx files of coordinates and .tns files, either of which may be compressed; the .npz files of
    SciPy and pydata/sparse; the matrices of AnnData and 10x; and a sparse array that `save` wrote to Zarr.
    Text and .npz files are sorted when first computed on, in Dask's ``temporary-directory`` if they do not
    fit in memory.

    Parameters
    ----------
    path : str, Path, or a list of them
        A path or an fsspec URL. A glob is taken in natural order, and a list in its own.
    name : str, optional
        Which array or column, if the file holds several.
    axis : int
        The axis along which several files are joined.
    stack : bool
        Join them along a new axis instead.
    decode : bool
        Follow the CF conventions: unpack the values, and give NaN for those that are missing.
    dtype, shape, offset, order : optional
        A `dtype` reads the file as raw binary. One length of `shape` may be -1. Without an
        `offset`, in bytes, the array must fill the file.
    storage_options : dict, optional
        For fsspec: credentials, an endpoint and so on.
    chunks : int or tuple of int, optional
        The shape of a block. It is rarely worth choosing.

    Raises
    ------
    FormatError
        If the file is damaged, pickled, not numeric or in another format. A file that changes
        later raises `SourceChangedError` when it is read.

    Examples
    --------
    >>> np.save("part10.npy", [3, 4]); np.save("part2.npy", [1, 2])
    >>> nf.open("part*.npy").compute()
    array([1, 2, 3, 4])
    """
    if dtype is None and (shape is not None or offset is not None):
        raise ValueError("shape and offset describe raw binary, which also needs a dtype.")
    places = locations(path, storage_options)
    if dtype is None:
        found = matching.variable(places, name, axis, stack)
    else:
        found = Variable([raw.array(each, dtype, shape, offset, order) for each in places], axis, stack)
    return Array(with_grid(found.values(decode), chunks))


def open_all(
    path: Paths, *, exclude: str | Iterable[str] = (), decode: bool = True, storage_options: Options = None
) -> dict[str, Array]:
    """Every numeric array in a file, by name.

    The array of a format that holds just one is named after the file. Of several files, those
    with the same name are joined along their first axis, and one that all share, such as a latitude,
    is given once. A member that cannot be read raises, unless `exclude` has its name or a pattern for it,
    such as ``"*.blocks"``. The other parameters are `open`'s.

    Examples
    --------
    >>> np.savez("layer.npz", w=np.ones((2, 3)), b=np.zeros(3))
    >>> nf.open_all("layer.npz")
    {'w': ndfold.Array(shape=(2, 3), dtype=float64), 'b': ndfold.Array(shape=(3,), dtype=float64)}
    """
    found = matching.variables(locations(path, storage_options))
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    wanted = [name for name in found if not any(name == p or fnmatchcase(name, p) for p in patterns)]
    arrays, refused = arrays_of({name: found[name] for name in wanted}, decode)
    for error in refused.values():
        if not arrays or not isinstance(error, FormatError):
            raise error
    if unread := [name for name, error in refused.items() if not isinstance(error, NotNumericError)]:
        names = f"exclude={unread}" if len(unread) <= 10 else f"exclude= a pattern for all {len(unread):,}"
        raise FormatError(f"{refused[unread[0]]} To leave out what cannot be read, pass {names}.")
    return arrays


def append(
    batch: ArrayLike,
    path: PathLike,
    *,
    name: str | None = None,
    chunks: Chunks = None,
    shards: Chunks = None,
    scheduler: Any = None,
) -> None:
    """Add a batch along the first axis of a local .npy file or Zarr array, which is made if there is none.

    The cost is that of the batch, however long the array is. A kill leaves the array as it was before or
    after, and appends from several processes take turns. Arrays that were opened earlier must be opened
    again.

    Parameters
    ----------
    batch : array_like
        It has the array's dtype, and its shape past the first axis. It may read the array.
    path : str or Path
    name : str, optional
        Which array of a Zarr group.
    chunks, shards : int or tuple of int, optional
        As for `save`, if this call makes a Zarr array. They may be longer than the batch.
    scheduler : optional
        As for `compute`.

    Examples
    --------
    >>> for step in range(3):
    ...     nf.append(np.full((1, 2), step), "steps.npy")
    >>> np.load("steps.npy").tolist()
    [[0, 0], [1, 1], [2, 2]]
    """
    if isinstance(batch, str | os.PathLike) or not isinstance(path, str | bytes | os.PathLike):
        raise TypeError("append takes an array and then a path. To join two arrays, use nf.concat.")
    if is_xarray(batch):
        raise TypeError("append goes by position, and would ignore dimensions and coordinates. Pass x.data.")
    appending.append(
        expression(batch, "batch", share=True), Location.of(path), name, Chunking(chunks, shards), scheduler
    )


def arrays_of(found: matching.Variables, decode: bool) -> tuple[dict[str, Array], dict[str, ValueError]]:
    """The members that are arrays, and the reason why each of the others is none."""
    arrays, refused = {}, {}
    for name, member in found.items():
        if not isinstance(member, Variable):
            refused[name] = member
            continue
        try:
            arrays[name] = Array(member.values(decode))
        except FormatError as error:
            refused[name] = error
    return arrays, refused


def locations(path: Paths, options: Options, needs_order: bool = True) -> list[Location]:
    is_one = isinstance(path, str | bytes | os.PathLike) or hasattr(path, "readline")
    given: list[Any] = list(path) if not is_one and isinstance(path, Iterable) else [path]
    if any(hasattr(each, "readline") for each in given):
        raise TypeError("Give a path or a URL, and not an open file: each task opens it for itself.")
    if not given:
        raise ValueError("The list of paths is empty.")
    return together(location for each in given for location in globs.matching(each, options, needs_order))
