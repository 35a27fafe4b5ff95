"""Telling which format a file is in, and finding an array in it."""

from __future__ import annotations

import importlib
import itertools
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from ndfold.errors import FormatError, SourceChangedError
from ndfold.storage.blobs import Blob, blob_at
from ndfold.storage.formats import (
    HDF5_SIGNATURE,
    Detail,
    Groups,
    Members,
    OpenRequest,
    SaveOptions,
    SparseArraySpec,
    compressed_sparse,
)
from ndfold.storage.formats.lookup import find_array
from ndfold.storage.journal import Destination
from ndfold.storage.location import Location
from ndfold.storage.protocol import ArraySpec, Stored
from ndfold.storage.remote import pinned

_HEAD_BYTES = 2048
_OPEN_TRIES = 20  # so that a file whose version never holds still is reported
_NPY = rb"\x93NUMPY|\x93NDFLD"
_SIGNATURES = {
    _NPY: "npy",
    rb".{4}\0{4}\{": "safetensors",  # the header's length may begin with any bytes
    rb"(|.{512}|.{1024})" + HDF5_SIGNATURE: "hdf5",
    rb"CDF[\x01\x02\x05]": "netcdf3",
    rb"PAR1": "arrow.parquet",
    rb"ARROW1|\xff{4}.{3}\0[\x04-\x40]\0{3}": "arrow.ipc",  # a stream begins with the header of its schema
    rb"PK(\x03\x04|\x05\x06)": "npz",
    rb"\0.(JAVACPP|HEAP|DIRECT|LONG_SHAPE|MIXED_DATA_TYPES)": "nd4j",
    rb"(?i)(\xef\xbb\xbf)?\s*%%?MatrixMarket": "matrix_market",
}
# What people most often have in place of an array file.
_MISTAKEN = {
    rb"version https://git-lfs": "a Git LFS pointer: fetch the real file with 'git lfs pull'",
    rb"\x80[\x02-\x05]": "a pickle, which ndfold never loads",
    rb"\x1f\x8b": "compressed with gzip: unpack it first",
    rb"PARE": "encrypted Parquet: decrypt it first",
    rb"FEA1": "in Feather's first version: write it again with pyarrow.feather",
    rb"\Z": "empty",
}
_TEXT = {".mtx": "matrix_market", ".tns": "frostt"}
_COMPRESSED = (".gz", ".bz2", ".xz")  # which may follow the suffix of a text file
_READ_BY_SUFFIX = {".safetensors": "safetensors", ".json": "checkpoint", **_TEXT}
_WRITTEN = {
    ".npy": "npy",
    ".zarr": "zarr",
    ".h5": "hdf5",
    ".hdf5": "hdf5",
    ".nc": "netcdf4",
    ".safetensors": "safetensors",
}
WITH_ATTRIBUTES = ("zarr", "hdf5", "netcdf4")  # the formats that are saved with dimensions and attributes
_READABLE = (
    "ndfold reads .npy, .npz, safetensors, Zarr, HDF5, NetCDF, Parquet, Arrow, ND4J, Matrix Market and "
    "FROSTT .tns files, and raw binary given its dtype and shape."
)
ZARR_METADATA = ("zarr.json", ".zarray", ".zgroup")


def _format(name: str, writing: bool = False) -> Any:
    """A format's module, imported only now because some need slow libraries. None imports this one."""
    if name == "zarr":
        name = "zarr.creating" if writing else "zarr.opening"
    return importlib.import_module(f"ndfold.storage.formats.{name}")


def _in_zarr(location: Location) -> bool:
    return re.search(r"\.zarr(/|$)", location.label, re.IGNORECASE) is not None


def is_zarr_node(folder: str) -> bool:
    return any(os.path.isfile(os.path.join(folder, file)) for file in ZARR_METADATA)


def _is_zarr_root(location: Location) -> bool:
    """Whether a whole store is there. Replacing a member alone would leave its group's metadata stale."""
    return (
        location.is_local and is_zarr_node(location.path) and not is_zarr_node(os.path.dirname(location.path))
    )


def _is_folder(location: Location) -> bool:
    """Whether a location is a folder, as far as can be told without a request."""
    if not location.is_local:
        return _in_zarr(location) and location.suffix != ".zip"
    if not os.path.exists(location.path):
        return _in_zarr(location)  # an interrupted save may have left it under another name
    return os.path.isdir(location.path)


def members(request: OpenRequest) -> Members:
    """The arrays in a file or a folder, by name. Only headers are read."""
    request = request._replace(location=pinned(request.location))
    name, blob, found = _members(request)
    # A copy of a whole file keeps the parts of its sparse matrices, so that their own library still reads it.
    is_copy = request.name is None and request.detail >= Detail.COPYING
    has_groups = name in (*WITH_ATTRIBUTES, "npz")  # a zip archive may hold a Zarr store
    if has_groups and not is_copy and compressed_sparse.candidates(found):
        return compressed_sparse.assembled(found, _groups(name, blob, request), request)
    return found


def _members(request: OpenRequest) -> tuple[str, Blob | None, Members]:
    tries = itertools.count(1)
    while True:
        try:
            name, blob = _recognized(request.location)
            module = _format(name)
            return name, blob, module.members(request) if blob is None else module.members(blob, request)
        except SourceChangedError:  # an append or a store may begin while a .npy header is being read
            if next(tries) == _OPEN_TRIES or not (request.location.is_local and _is_npy(request.location)):
                raise


def groups(location: Location) -> Groups:
    """The attributes of a file, under the name "", and of each group in it."""
    return _groups(*_recognized(location := pinned(location)), OpenRequest(location))


def _groups(name: str, blob: Blob | None, request: OpenRequest) -> Groups:
    if not hasattr(module := _format(name), "groups"):
        return {}
    found: Groups = module.groups(request) if blob is None else module.groups(blob, request)
    return found


def other_files(location: Location) -> list[str]:
    """The paths of the files in a Zarr store that belong to no member. Other formats have none."""
    if format_of(location) != "zarr":
        return []
    found: list[str] = _format("zarr").other_files(pinned(location))
    return found


def format_of(location: Location) -> str:
    """The name of a file's format."""
    return _recognized(pinned(location))[0]


def _recognized(location: Location) -> tuple[str, Blob | None]:
    """The name of the format, and the file unless it is a folder."""
    if _is_folder(location):
        return _folder_format(location), None
    try:
        return _file_format(location)
    except (ConnectionError, SourceChangedError):
        raise
    except (OSError, FormatError) as error:
        # For a folder, a web server gives an index page or any of several errors.
        if location.is_local or not (isinstance(error, IsADirectoryError) or _holds_zarr(location)):
            raise
        return _folder_format(location) if isinstance(error, IsADirectoryError) else "zarr", None


def _folder_format(location: Location) -> str:
    """Any folder that is no model's is left to Zarr, which says what it lacks."""
    is_zarr = _in_zarr(location) or (
        is_zarr_node(location.path) if location.is_local else _holds_zarr(location)
    )
    return "model_folder" if not is_zarr and _format("model_folder").holds_a_model(location) else "zarr"


def _holds_zarr(location: Location) -> bool:
    try:
        return bool(_format("zarr").is_node(location))
    except (ConnectionError, SourceChangedError):
        raise
    except (OSError, FormatError):
        return False


def _file_format(location: Location) -> tuple[str, Blob]:
    blob = blob_at(location)
    if location.name in ZARR_METADATA:
        raise FormatError(f"{location.label} is the metadata of a Zarr store. Open the folder that holds it.")
    with blob.stream() as file:
        head = file.read(_HEAD_BYTES)
    name = next((name for start, name in _SIGNATURES.items() if re.match(start, head, re.DOTALL)), None)
    if name is None and location.suffix in _COMPRESSED:
        name = _TEXT.get(os.path.splitext(location.stem)[1].lower())
    mistake = next((what for start, what in _MISTAKEN.items() if re.match(start, head)), None)
    name = name or (None if mistake else _READ_BY_SUFFIX.get(location.suffix))
    if name is None and not _has_user_block(blob):
        raise FormatError(f"{location.label} is {mistake or 'in an unknown format'}. {_READABLE}")
    return name or "hdf5", blob


def _has_user_block(blob: Blob) -> bool:
    """Whether HDF5's signature follows other bytes, as it may at any power of two from 512."""
    with blob.stream() as file:
        for power in range(9, blob.size.bit_length()):
            file.seek(2**power)
            if file.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE:
                return True
    return False


def member(request: OpenRequest) -> Stored:
    return find_array(members(request), request.name, request.location.label)


def asks_for(location: Location) -> str | None:
    """The format that a name asks for, if any."""
    is_zarr = _in_zarr(location) or _is_zarr_root(location)
    return _WRITTEN.get(location.suffix) or ("zarr" if is_zarr else None)


def written_as(location: Location) -> str:
    if (name := asks_for(location)) is None:
        raise ValueError(
            f"{location.label}: to say which format to save, end the name in {', '.join(_WRITTEN)}."
        )
    return name


def is_zarr_group(location: Location) -> bool:
    return written_as(location) == "zarr" and bool(_format("zarr").is_group(location))


def create(
    location: Location, arrays: Mapping[str | None, ArraySpec | SparseArraySpec], options: SaveOptions
) -> AbstractContextManager[dict[str | None, Stored]]:
    module = _format(written_as(location), writing=True)
    made: AbstractContextManager[Any] = module.create(location, arrays, options)
    return made


def destination(location: Location, name: str | None) -> Destination:
    if not location.is_local:
        raise ValueError(
            f"{location.label}: store needs a file system with locks. Use save for a remote store."
        )
    kind = "zarr" if _is_folder(location) else "npy" if _is_npy(location) else None
    if kind is None:
        member(OpenRequest(location, name))  # a missing or damaged file is the first thing to report
        raise ValueError(
            f"{location.label}: only a .npy file or a Zarr array can be appended to or stored into. "
            "Use save to copy the array to one of those, or to replace it whole."
        )
    found: Destination = _format(kind).destination(location, name)
    return found


def _is_npy(location: Location) -> bool:
    if not os.path.isfile(location.path):
        return False
    with open(location.path, "rb") as file:
        return re.match(_NPY, file.read(_HEAD_BYTES)) is not None
