"""File formats, a module each, imported only when a file needs it. `dispatch.py` chooses.

A module has whichever of these its format allows:

    members(blob, request) -> Members
        Reads headers only. Zarr and a model, which are folders, take just `request`.
        The values are as stored.
    groups(blob, request) -> Groups
        The attributes of the file itself, under the name "", and of each group in it.
        Given a name, it may leave out the other groups.
    create(location, arrays: {name: ArraySpec}, options) -> a context of {name: Stored}
        Targets to fill, which are published if the block ends well. A name may be None.
        Zarr also takes a `SparseArraySpec`, which it writes itself and gives no target for.
        Likewise safetensors takes an `Opaque`, and Zarr and HDF5 an `ArraySpec` that has `text`.
    destination(location, name) -> Destination
        An existing array, to be changed in place, once any earlier store into it is finished.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ndfold.errors import FormatError, Message, Remedy
from ndfold.ir.dtypes import F16, NARROW, DType
from ndfold.ir.indexing import Shape
from ndfold.storage.location import Location
from ndfold.storage.protocol import Origin, Stored
from ndfold.storage.sparse.entries import Entries
from ndfold.storage.sparse.sources import Sparse

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"

# A member that is no numeric array is the error that asking for it raises.
Members = dict[str, Stored | FormatError]
Groups = dict[str, dict[str, Any]]


class NotNumericError(FormatError):
    """A member is sound, but holds text or something else that is not numbers."""


class UnsupportedNumbersError(FormatError):
    """A member is sound and holds numbers, but of a dtype that cannot be computed on."""


class UnfitRowError(FormatError):
    """A column is sound, but has a row that no array can hold: a ragged one, or a null among integers."""


def dtype_refusal(dtype: DType, message: str) -> FormatError:
    """The error for a member whose dtype is not supported."""
    return UnsupportedNumbersError(message) if dtype.kind in "iufc" else NotNumericError(message)


class Opaque(NamedTuple):
    """A tensor whose dtype only its format knows. Its bytes can still be copied and compared."""

    code: str
    shape: Shape
    content: Stored  # a vector of its bytes


class OpaqueTensor(FormatError):
    """The error for opening an `Opaque` tensor. It carries the tensor, for callers that copy its bytes."""

    def __init__(self, message: str, tensor: Opaque | None = None) -> None:
        super().__init__(message)
        self.tensor = tensor


class Detail(IntEnum):
    """How much of each array's description is needed. In HDF5, more takes longer to read."""

    DECODING = 0  # the attributes of the CF conventions
    JOINING = 1  # and the names of the dimensions
    COPYING = 2  # and all the other attributes


class OpenRequest(NamedTuple):
    """What a format is asked to open. Given a `name`, the format may return just that member."""

    location: Location
    name: str | None = None
    detail: Detail = Detail.DECODING


class SparseArraySpec(NamedTuple):
    """A sparse array that is about to be saved."""

    shape: Shape
    dtype: DType
    page: int
    entries: Callable[[], tuple[Sparse, Iterator[Entries]]]  # computes an array like it, and them in order
    origin: Origin = Origin()


class SaveOptions(NamedTuple):
    """What a save may do to the file that is already there."""

    overwrite: bool = False  # replace the arrays that have the same names
    replace: bool = False  # replace the whole container, with its other members and its attributes
    groups: Mapping[str, dict[str, Any]] = {}  # give the groups of these names exactly these attributes
    reads_target: bool = False  # the values depend on that file, so it must not change before the save ends


def check_recordable(dtype: DType, label: str, kind: str) -> None:
    """Refuse a dtype that NumPy itself lacks, for a `kind` of file that can record only NumPy's."""
    if dtype in NARROW - {F16}:
        raise TypeError(Message(f"{label}: {kind} cannot record the dtype {dtype}. ", Remedy.SAVE_AS_FLOAT32))


def json_value(value: Any, owner: str) -> Any:
    """An attribute in Python's own types. An array of one value becomes that value, as in netCDF4."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufSUO":
        return json_value(value.item() if value.size == 1 else value.tolist(), owner)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, list | tuple):
        return [json_value(each, owner) for each in value]
    if value is None or isinstance(value, str | int | float | dict):
        return value
    if getattr(value, "shape", ()) is None:  # HDF5's attribute with no value, which is netCDF's empty text
        return ""
    raise TypeError(f"{owner} is a {type(value).__name__}, which this format cannot hold.")
