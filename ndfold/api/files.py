"""Opening, saving and storing."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from numpy.typing import DTypeLike, NDArray

from ndfold.api.creation import Chunks, ShapeLike
from ndfold.api.sparse import todense
from ndfold.array import Array, ArrayLike, expression, method, operand, write_into
from ndfold.errors import FormatError
from ndfold.expr.node import Expr
from ndfold.expr.operations import source, with_grid
from ndfold.runtime import saving
from ndfold.storage.formats import Asked, dispatch, raw
from ndfold.storage.globs import matching
from ndfold.storage.joined import Joined
from ndfold.storage.location import Location, PathLike
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.joining import JoinedSparse
from ndfold.storage.sparse.sorting import Unordered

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
    """An array in a .npy, .npz, safetensors, Zarr, HDF5, NetCDF, ND4J, Matrix Market, FROSTT or raw file.

    Only headers are read, except that a FROSTT .tns file is scanned for its shape. These give a sparse
    array: .mtx files of coordinates and .tns files, either of which may end in .gz; the .npz files of
    SciPy and pydata/sparse; and a sparse array that `save` wrote to Zarr. All but the last are sorted
    when first computed on, in Dask's ``temporary-directory`` if they do not fit in memory.

    Parameters
    ----------
    path : str, Path, or a list of them
        A path or an fsspec URL. A glob is taken in natural order, and a list in its own.
    name : str, optional
        Which array, if the file holds several.
    axis : int
        The axis along which several files are joined.
    stack : bool
        Join them along a new axis instead.
    decode : bool
        Apply ``scale_factor``, ``add_offset``, ``_FillValue`` and ``missing_value``, as xarray does.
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
    parts = [
        dispatch.member(Asked(each, name, decode))
        if dtype is None
        else raw.array(each, dtype, shape, offset, order)
        for each in _locations(path, storage_options)
    ]
    return Array(with_grid(_joined(parts, axis, stack), chunks))


def open_all(path: Paths, *, decode: bool = True, storage_options: Options = None) -> dict[str, Array]:
    """Every numeric array in a file, by name. Only headers are read.

    The array of a format that holds just one is named after the file. Of several files, those
    with the same name are joined along their first axis. The parameters are `open`'s.

    Examples
    --------
    >>> np.savez("layer.npz", w=np.ones((2, 3)), b=np.zeros(3))
    >>> nf.open_all("layer.npz")
    {'w': ndfold.Array(shape=(2, 3), dtype=float64), 'b': ndfold.Array(shape=(3,), dtype=float64)}
    """
    arrays, refused = opened_and_refused(path, decode, storage_options)
    if refused and not arrays:
        raise refused[0]
    return arrays


def opened_and_refused(
    path: Paths, decode: bool, options: Options, axis: int = 0, stack: bool = False
) -> tuple[dict[str, Array], list[FormatError]]:
    """The arrays of a file or of several joined, and why each of the first's other members is none."""
    locations = _locations(path, options)
    files = [dispatch.members(Asked(location, None, decode)) for location in locations]
    names = [name for name, member in files[0].items() if isinstance(member, Stored)]
    # Files that hold one array each need not agree on its name.
    lone = all(sum(isinstance(member, Stored) for member in found.values()) == 1 for found in files)
    for found, location in zip(files, locations, strict=True):
        extra = {name for name, member in found.items() if isinstance(member, Stored)}.difference(names)
        if extra and not lone:
            raise ValueError(
                f"{location.label} has {min(extra)!r} and {locations[0].label} does not, "
                "so they cannot be joined."
            )
    arrays = {}
    for name in names:
        parts = [
            dispatch.picked(found, None if lone else name, location.label)
            for found, location in zip(files, locations, strict=True)
        ]
        arrays[name] = Array(_joined(parts, axis, stack))
    return arrays, [member for member in files[0].values() if isinstance(member, FormatError)]


def _locations(path: Paths, options: Options) -> list[Location]:
    is_one = isinstance(path, str | bytes | os.PathLike) or hasattr(path, "readline")
    given: list[Any] = list(path) if not is_one and isinstance(path, Iterable) else [path]
    if any(hasattr(each, "readline") for each in given):
        raise TypeError("Give a path or a URL, and not an open file: each task opens it for itself.")
    if not given:
        raise ValueError("The list of paths is empty.")
    return [
        location for each in given for location in matching(each, options) or [Location.of(each, options)]
    ]


def _joined(parts: list[Stored], axis: int, stack: bool) -> Expr:
    join = JoinedSparse if any(part.sparse for part in parts) else Joined
    stored = parts[0] if len(parts) == 1 and not stack else join(parts, axis, stack)
    expr = source(stored)
    return expression(todense(Array(expr))) if isinstance(stored, Unordered) and stored.dense else expr


@method
def save(
    x: ArrayLike | Mapping[str, ArrayLike],
    path: PathLike,
    overwrite: bool = False,
    *,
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
    arrays: Mapping[Any, ArrayLike] = x if isinstance(x, Mapping) else {name: x}
    if isinstance(x, Mapping) and (name is not None or not x or None in x):
        raise ValueError(
            "To save a dict, give it at least one array, each under a name, and leave out name=."
        )
    if not all(each is None or (isinstance(each, str) and each) for each in arrays):
        raise TypeError(
            f"An array's name must be text that is not empty, unlike one of {list(arrays)!r:.200}."
        )
    exprs = {each: expression(array) for each, array in arrays.items()}
    saving.save(exprs, Location.of(path, storage_options), overwrite, chunks, scheduler)


@method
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
    finished when the file is next opened.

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
        saving.store(operand(x), Location.of(target), name, region, scheduler)
    elif isinstance(target, Array) or type(target).__module__.startswith("zarr."):
        raise TypeError(
            "target must be a NumPy array or a path. To change a file, use nf.store(x, path, region=...). "
            "To change a lazy array, assign to it: x[...] = y."
        )
    else:
        write_into(operand(x), target, "target", region, scheduler=scheduler)
