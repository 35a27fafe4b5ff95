"""Opening a blob with h5py, and the datasets whose values only the library can read.

The library sees a file only as a stream. So it takes no lock on it, shares nothing with the
user's own h5py objects, and reads only the version that was opened.
"""

from __future__ import annotations

import gc
import importlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import h5py

from ndfold.errors import FormatError
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Box, Shape, as_slice
from ndfold.storage.blobs import Blob, LocalFile
from ndfold.storage.protocol import Handle, Stored, Values, byte_strides
from ndfold.storage.remote.ahead import reading_ahead

T = TypeVar("T")

_METADATA_CACHE = 2**19  # counted as on disk
_OPEN_BYTES = 2**23  # an open file, with that cache as it is in memory
_SELECTION_BYTES = 2**13  # the library's record of each chunk that one read touches
_CHUNK_COPIES = 4  # the cached one, the compressed one, and the filters' input and output


@contextmanager
def translated(label: str) -> Iterator[None]:
    """Turn the many errors by which h5py reports damage into `FormatError`."""
    try:
        yield
    except (OSError, KeyError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        from_stream = isinstance(error, OSError) and (error.errno or type(error) is not OSError)
        from_remote_store = isinstance(error, OSError) and "://" in str(error)
        if from_stream or from_remote_store or isinstance(error, FormatError):
            raise
        raise FormatError(f"{label} is damaged or truncated. HDF5 says: {str(error)[:300]}") from None


class _NetworkGuard:
    """Pauses the garbage collector while h5py reads a remote file.

    h5py holds its lock while fsspec's thread fetches bytes. Were that thread to collect garbage
    that includes an h5py object, it would wait for the lock for ever.
    """

    _lock = threading.RLock()  # so that no thread resumes the collector during another's call

    @classmethod
    @contextmanager
    def around(cls, blob: Blob) -> Iterator[None]:
        with ExitStack() as stack:
            if not isinstance(blob, LocalFile):
                stack.enter_context(cls._lock)
                # The task's read-ahead may wait for another dataset's index, and so for this lock.
                stack.enter_context(reading_ahead((), 0))
                if gc.isenabled():
                    gc.disable()
                    stack.callback(gc.enable)
            yield


class _Stream:
    """A file for the library, which takes a chunk from `fetched` if that has the bytes at its offset."""

    def __init__(self, file: Any, fetched: Mapping[int, Values]) -> None:
        self._file, self._fetched = file, fetched
        self.read, self.seek, self.tell = file.read, file.seek, file.tell

    def readinto(self, buffer: Any) -> int:
        if (data := self._fetched.get(self.tell())) is None or len(data) != len(buffer):
            return int(self._file.readinto(buffer))
        memoryview(buffer).cast("B")[:] = data.data
        self.seek(len(data), os.SEEK_CUR)
        return len(data)


@contextmanager
def _file(blob: Blob, cached: int, fetched: Mapping[int, Values] = {}) -> Iterator[h5py.File]:
    with blob.stream(is_buffered=True) as stream:
        with translated(blob.label):
            file = h5py.File(_Stream(stream, fetched) if blob.is_remote else stream, "r", rdcc_nbytes=cached)
        with file:
            config = file.id.get_mdc_config()
            config.set_initial_size = True
            config.min_size = config.initial_size = config.max_size = _METADATA_CACHE
            file.id.set_mdc_config(config)
            yield file


@contextmanager
def opened(blob: Blob) -> Iterator[h5py.File]:
    """Open a file with no chunk cache, to read its structure."""
    with _NetworkGuard.around(blob), _file(blob, 0) as file, translated(blob.label):
        yield file


@cache
def _add_installed_filters() -> None:
    """Tell the library of the filters that the hdf5plugin and netCDF4 packages bring.

    Importing netCDF4 is not enough. It names its plugins in an environment variable, unless that
    is set already, and the library reads the variable only once.
    """
    with suppress(ImportError):
        importlib.import_module("hdf5plugin")  # which registers its filters
    netcdf = find_spec("netCDF4")
    # Some releases of the library stop searching at a folder that does not exist, as the default one may not.
    if netcdf and netcdf.origin and (plugins := Path(netcdf.origin).with_name("plugins")).is_dir():
        h5py.h5pl.prepend(bytes(plugins))


def check_filters(dataset: h5py.Dataset, label: str) -> None:
    properties = dataset.id.get_create_plist()
    for code, _, _, name in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            _add_installed_filters()
        if not h5py.h5z.filter_avail(code):
            known_as = f" ({name.decode(errors='replace')[:60]})" if name else ""
            raise FormatError(
                f"{label} needs HDF5 filter {code}{known_as}, which is not installed. "
                "The hdf5plugin package has the usual ones: install it here and on any workers."
            )


def has_plain_type(dataset: h5py.Dataset) -> bool:
    """Whether each value is stored just as NumPy would hold it."""
    return bool(dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype, logical=True))


class LibraryDataset(Stored):
    """A dataset that is chunked, compact, unallocated or of a type that needs converting.

    Where `shape` goes past the dataset's own `extent`, the values are `fill`.
    """

    def __init__(
        self,
        dataset: h5py.Dataset,
        blob: Blob,
        path: bytes,
        shape: Shape,
        dtype: DType,
        fill: Any,
        label: str,
    ) -> None:
        self.blob, self.path, self.shape, self.dtype = blob, path, shape, dtype
        self.extent, self.storage_chunks, self.fill, self.label = dataset.shape, dataset.chunks, fill, label
        self.strides = byte_strides(shape, dtype)
        self.token, self.cached_chunks = (blob, path), 1
        self.chunk_bytes = math.prod(dataset.chunks) * dtype.itemsize if dataset.chunks else 0

    def inside(self, box: Box) -> Box:
        return tuple(range(r.start, min(r.stop, n), r.step) for r, n in zip(box, self.extent, strict=True))

    def handle_bytes(self, box_bytes: int) -> int:
        chunk = self.chunk_bytes
        selections = _SELECTION_BYTES * (box_bytes // chunk + 1) if chunk else 0
        fetched = self.blob.buffer_bytes(chunk or box_bytes) + self.blob.buffered_bytes
        return _OPEN_BYTES + _CHUNK_COPIES * chunk + selections + fetched + box_bytes

    def open(self) -> Handle:
        return OpenDataset(self)


class DatasetReader(Handle):
    _array: LibraryDataset

    def read(self, box: Box, out: Values) -> None:
        if (inside := self._array.inside(box)) != box:
            out[...] = self._array.fill
        if all(inside):
            place: Any = (*(slice(len(r)) for r in inside), ...)
            self.read_inside(inside, out[place])

    def read_inside(self, box: Box, out: Values) -> None:
        """Read a box that lies within the dataset's own extent."""
        raise NotImplementedError


class OpenDataset(DatasetReader):
    def __init__(self, array: LibraryDataset) -> None:
        self._array, self._fetched = array, dict[int, Values]()
        with _NetworkGuard.around(array.blob), ExitStack() as stack, translated(array.label):
            file = stack.enter_context(_file(array.blob, array.chunk_bytes, self._fetched))
            self._dataset = file[array.path]
            check_filters(self._dataset, array.label)
            self._closing = stack.pop_all()

    def close(self) -> None:
        self._closing.close()

    def call(self, function: Callable[[h5py.Dataset], T]) -> T:
        with _NetworkGuard.around(self._array.blob), translated(self._array.label):
            return function(self._dataset)

    def read_inside(self, box: Box, out: Values) -> None:
        out[...] = self.call(itemgetter(tuple(map(as_slice, box))))

    def chunk(self, place: tuple[slice, ...], offset: int, data: Values) -> Values:
        """The values of a chunk, whose bytes have been fetched from that offset."""
        self._fetched[offset] = data
        try:
            values: Values = self.call(itemgetter(place))
        finally:
            self._fetched.clear()
        return values
