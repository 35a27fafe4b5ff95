"""File formats, a module each, imported only when a file needs it. `dispatch.py` chooses.

A module has whichever of these its format allows:

    members(blob, asked) -> Members
        Reads headers only. Zarr, which is a folder, takes just `asked`.
    create(location, arrays: {name: Wanted}, overwrite) -> a context of {name: Stored}
        Targets to fill, which are published if the block ends well. A name may be None.
    destination(location, name) -> Destination
        An existing array, to be changed in place.
"""

from __future__ import annotations

from typing import NamedTuple

from ndfold.errors import FormatError
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored

# A member that is no numeric array is the error that asking for it raises.
Members = dict[str, Stored | FormatError]


class Asked(NamedTuple):
    """With a `name`, a format may give just that member, if it has it."""

    location: Location
    name: str | None = None
    decode: bool = True
