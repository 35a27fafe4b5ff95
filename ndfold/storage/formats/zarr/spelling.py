"""Members' names on a disk that ignores letter case, as those of macOS and Windows usually do."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ndfold.storage.formats.zarr.files import below, join
from ndfold.storage.formats.zarr.nodes import ancestors
from ndfold.storage.location import Location, naming
from ndfold.system import make_folder


def other_spelling(root: Location, name: str) -> str | None:
    """The member or group that a local store would give for `name`, though it is spelled otherwise."""
    if not (root.is_local and name):
        return None
    for group, part in zip(ancestors(name), name.split("/"), strict=True):
        folder = join(root.path, group)
        # The first look spares most disks a listing.
        is_doubtful = all(os.path.lexists(join(folder, each)) for each in (part.swapcase(), part))
        if is_doubtful and part not in (listed := os.listdir(folder)):
            return next((join(group, each) for each in listed if _folded(each) == _folded(part)), None)
    return None


def _folded(part: str) -> str:
    return part.casefold().rstrip(". ")  # Windows drops those


def check_names(root: Location, names: Iterable[str], scratch: str) -> None:
    """Refuse names that the store's disk cannot have, or cannot tell apart, by trying them in `scratch`."""
    make_folder(trial := join(scratch, "names"))
    folders = sorted({each for given in names for each in (*ancestors(given), given)} - {""})
    for name in folders:
        try:
            with naming(below(root, name).label):
                make_folder(join(trial, name))
        except FileExistsError:
            raise clash(root, name, other_spelling(Location(trial, trial), name) or "another name") from None
    for name in folders:  # Windows makes a folder under another name, if this one ends in a dot or a space
        if name.endswith((".", " ")) and (other := other_spelling(Location(trial, trial), name)):
            raise clash(root, name, other)


def clash(root: Location, name: str, other: str) -> ValueError:
    return ValueError(
        f"{root.label} is on a disk that cannot tell {name!r} from {other!r}. "
        "Rename one of them, or save to a single file, such as .nc or .safetensors."
    )
