"""File formats, a module each, imported only when a file needs it. `dispatch.py` chooses.

A module has whichever of these its format allows:

    members(blob, asked) -> Members
        Reads headers only. Zarr, which is a folder, takes just `asked`.
    create(location, arrays: {name: Wanted}, overwrite) -> a context of {name: Stored}
        Targets to fill, which are published if the block ends well. A name may be None.
        Zarr also takes a `WantedSparse`, which it writes itself and gives no target for.
    destination(location, name) -> Destination
        An existing array, to be changed in place, once any earlier store into it is finished.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from ndfold.errors import FormatError
from ndfold.expr.dtypes import F16, NARROW, DType
from ndfold.expr.indexing import Shape
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored
from ndfold.storage.sparse.entries import Entries
from ndfold.storage.sparse.sources import Sparse

# A member that is no numeric array is the error that asking for it raises.
Members = dict[str, Stored | FormatError]


class Asked(NamedTuple):
    """With a `name`, a format may give just that member, if it has it."""

    location: Location
    name: str | None = None
    decode: bool = True


class WantedSparse(NamedTuple):
    """A sparse array that is about to be saved."""

    shape: Shape
    dtype: DType
    page: int
    entries: Callable[[], tuple[Sparse, Iterator[Entries]]]  # computes an array like it, and them in order


def check_recordable(dtype: DType, label: str, kind: str) -> None:
    """For a `kind` of file that has only NumPy's own dtypes."""
    if dtype in NARROW - {F16}:
        raise TypeError(
            f"{label}: {kind} cannot record the dtype {dtype}. Save x.astype('float32'), or use .safetensors."
        )
