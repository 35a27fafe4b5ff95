"""Another library's open array, such as one of zarr, h5py, netCDF4 or tensorstore, read by slicing it."""

from __future__ import annotations

import pickle
import threading
import uuid
from contextlib import nullcontext
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from ndfold.errors import SourceChangedError
from ndfold.ir.dtypes import DType, supported
from ndfold.ir.indexing import Box, Shape, checked_shape
from ndfold.storage.memory import PIECE_BYTES
from ndfold.storage.pieces import Cuts, regular_cuts, tile_shape
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides

_THREAD_SAFE = ("zarr", "h5py", "tensorstore")
_REFERENCE_BYTES = 2**18  # an array whose pickle is longer holds its values, and not just where they are
_CHUNK_COPIES = 20  # zarr decodes ten chunks at once, and holds each both compressed and decoded


def is_sliceable(data: Any) -> bool:
    """Whether an object has a shape, a dtype and slices, and may not be in memory."""
    if isinstance(data, np.ndarray):
        return False
    if not (hasattr(type(data), "__getitem__") and hasattr(data, "shape") and hasattr(data, "dtype")):
        return False
    # Arrays that compute, as those of pandas do, are in memory. xarray knows whether its own are.
    computes = hasattr(type(data), "__array_ufunc__") or hasattr(type(data), "__array_interface__")
    return not (computes and getattr(data, "_in_memory", True))


class Sliced(Stored, Handle):
    """Another library's array as a source. Nothing is read until a task needs it, so it must stay open."""

    # Libraries that are not thread-safe read one array at a time. netCDF4 needs that even of different files.
    _read_lock = threading.RLock()

    def __init__(self, array: Any, owner: str = "data") -> None:
        if hasattr(array, "aszarr"):
            from ndfold.storage import tiff  # only now: zarr is slow to import

            array = tiff.pixels(array)
        self._library = type(array).__module__.partition(".")[0]
        self._array = array = _anchored(array) if self._library == "zarr" else array
        self.label, self.token = f"{self._library} {type(array).__name__}", uuid.uuid4().hex
        self.dtype = supported(_dtype(array), owner)
        self.shape = checked_shape(array.shape, owner)
        self.strides = byte_strides(self.shape, self.dtype)
        self.storage_chunks = _chunks(array, len(self.shape))
        # tensorstore counts positions from an origin, which a slice moves.
        self._origin = tuple(array.origin) if self._library == "tensorstore" else (0,) * len(self.shape)

    @property
    def array(self) -> Any:
        return self._array

    @cached_property
    def must_be_sent(self) -> bool:
        """Whether workers must be sent its values, because they cannot open it for themselves."""
        try:
            cloudpickle.dump(self._array, _ShortFile())
        except (pickle.PicklingError, TypeError, ValueError, NotImplementedError, OverflowError):
            return True
        store = getattr(self._array, "kvstore", None)  # tensorstore's, whose path may be this process's own
        return (
            store is not None
            and store.url.startswith(("memory:", "file:"))
            and not store.path.startswith("/")
        )

    @property
    def is_known(self) -> bool:
        """Whether its library is one whose arrays are often small, refilled, or closed soon after a call."""
        return self._library in (*_THREAD_SAFE, "netCDF4")

    @property
    def is_in_memory(self) -> bool:
        return type(getattr(self._array, "store", None)).__name__ == "MemoryStore"

    @cached_property
    def cuts(self) -> Cuts:
        """The pieces in which it is sent."""
        order, elements = range(len(self.shape)), PIECE_BYTES // self.dtype.itemsize
        return regular_cuts(self.shape, tile_shape(self.shape, self.storage_chunks, order, elements))

    @property
    def files(self) -> tuple[str, ...]:
        if self._library == "h5py":
            return (self._array.file.filename,)
        if self._library == "netCDF4":
            return (_dataset_of(self._array).filepath(),)
        folder = _folder_of(self._array) if self._library == "zarr" else None
        return () if folder is None else (str(folder),)

    def may_read(self, path: str) -> bool:
        return True

    def handle_bytes(self, box_bytes: int) -> int:
        """Room for the slice with its mask, and for the chunks that the library decodes for it."""
        chunk = int(np.prod(self.storage_chunks)) * self.dtype.itemsize if self.storage_chunks else 0
        return 2 * box_bytes + min(_CHUNK_COPIES * chunk, 2 * max(box_bytes, chunk))

    def open(self) -> Handle:
        return self

    def _check_still_there(self) -> None:
        """Raise if the file is gone. netCDF4 would read whichever it opened next, and zarr fill values."""
        if self._library == "netCDF4" and not _dataset_of(self._array).isopen():
            raise SourceChangedError(f"The file of the {self.label} was closed.")
        folder = _folder_of(self._array) if self._library == "zarr" else None
        if folder is not None and not folder.is_dir():
            raise SourceChangedError(f"{folder} was removed, or this worker cannot see it.")

    def read(self, box: Box, out: Values) -> None:
        key = tuple(slice(r[0] + at, r[-1] + at + 1, r.step) for r, at in zip(box, self._origin, strict=True))
        try:
            with nullcontext() if self._library in _THREAD_SAFE else self._read_lock:
                self._check_still_there()
                values = np.asanyarray(self._array[key or ...])
        except Exception as error:
            error.add_note(f"ndfold reads a {self.label} when it computes, so it must still be open then.")
            raise
        if values is np.ma.masked:  # a masked scalar has no dtype of its own
            values = np.ma.masked_all((), self.dtype)
        if values.shape != out.shape or not np.can_cast(values.dtype, self.dtype):
            raise ValueError(
                f"A slice of the {self.label} has shape {values.shape} and dtype {values.dtype}, where "
                f"{out.shape} and {self.dtype} were expected. Has the array changed?"
            )
        out[...] = values
        if np.ma.is_masked(values):
            if self.dtype.kind not in "fc":
                raise TypeError(
                    f"The {self.label} has masked values, and {self.dtype} has no NaN to stand for them. "
                    "Pass v[:].astype(float).filled(np.nan) or, if it has a _FillValue, use nf.open."
                )
            out[np.ma.getmaskarray(values)] = np.nan


def _dataset_of(variable: Any) -> Any:
    group = variable.group()
    while group.parent is not None:
        group = group.parent
    return group


def _folder_of(array: Any) -> Path | None:
    """The folder of a zarr array, if its store is local."""
    root = getattr(getattr(array, "store", None), "root", None)
    return root / array.path if isinstance(root, Path) else None


def _anchored(array: Any) -> Any:
    """A zarr array by its absolute path. A worker would take a relative one from its own folder."""
    if (folder := _folder_of(array)) is None or folder.is_absolute():
        return array
    import zarr  # which has been imported, since this is its array

    return zarr.open_array(folder.absolute(), mode="r")


def _dtype(array: Any) -> DType:
    if hasattr(array, "set_auto_scale"):
        # netCDF4 names the stored dtype, and its slices may be unpacked. An empty one tells which.
        array = np.asanyarray(array[(slice(0),) * array.ndim or ...])
    found: DType = np.dtype(getattr(array.dtype, "numpy_dtype", array.dtype))
    return found


def _chunks(array: Any, rank: int) -> Shape | None:
    """The shape of an array's storage chunks, whatever its library calls them."""
    if hasattr(array, "chunk_layout"):
        found = array.chunk_layout.read_chunk.shape
    elif hasattr(array, "chunking"):
        found = array.chunking()
    else:
        found = getattr(array, "chunks", None) or getattr(array, "encoding", {}).get("chunksizes")
    is_shape = isinstance(found, tuple | list) and all(isinstance(n, Integral) and int(n) > 0 for n in found)
    return tuple(map(int, found)) if is_shape and len(found) == rank else None


class _ShortFile:
    """Stops a pickle that grows long, before it has copied much."""

    _left = _REFERENCE_BYTES

    def write(self, data: Any) -> None:
        self._left -= memoryview(data).nbytes
        if self._left < 0:
            raise OverflowError
