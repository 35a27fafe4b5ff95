"""Whether another library's write would touch a file that ndfold has yet to read."""

from __future__ import annotations

import gc
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ndfold.storage.location import Location
from ndfold.storage.other_stores import location_of_array
from ndfold.storage.protocol import ANY_FILE, Stored
from ndfold.storage.sliced import Sliced
from ndfold.system import with_slashes

ANYWHERE = "://"
_CONTAINERS = (dict, list, tuple, set, frozenset, partial)


def files_read(lazy: Any) -> set[str]:
    """The paths and URLs of the files and folders that ndfold would read for an expression or dask array.

    `ANYWHERE` is among them if it would read another library's array that does not say where it is.
    """
    found = set[str]()
    for item in _held(lazy):
        if isinstance(item, Stored) and (item.files or not isinstance(item, Sliced)):
            found.update(ANYWHERE if file == ANY_FILE else file for file in item.files)
        else:
            array = item.array if isinstance(item, Sliced) else item
            place = item if isinstance(item, Location) else location_of_array(array)
            found.add(ANYWHERE if place is None else _plain(place))
    return found


def _held(lazy: Any) -> Iterator[Any]:
    """The sources and locations within an expression or a dask array, and zarr's arrays beneath those.

    Dask fuses, copies and pickles tasks, and either library can take the other's arrays. So only a search
    of all that the two hold is sure to find every source.
    """
    seen, pending = set[tuple[int, bool]](), [(lazy, False)]
    while pending:
        item, is_ours = pending.pop()
        kind = type(item)
        library = str(kind.__module__).partition(".")[0]
        if is_ours and library == "zarr" and kind.__name__ == "Array":
            yield item
        is_searched = issubclass(kind, _CONTAINERS) or library in ("dask", "ndfold")
        if not (is_searched or (is_ours and library == "xarray")) or (id(item), is_ours) in seen:
            continue
        seen.add((id(item), is_ours))
        if kind is Location or issubclass(kind, Stored):
            yield item
        if kind is not Location:
            pending += [(each, is_ours or library == "ndfold") for each in gc.get_referents(item)]


def first_touched(written: Iterable[Location], read: set[str]) -> Location | None:
    """The first of those places that is one that is read, holds one, or lies in one."""
    if not (read := read - {ANYWHERE}):
        return None
    themselves = {name for path in read for name in _names(path)}
    holders = {name for path in read for folder in _folders_of(path) for name in _names(folder)}
    for place in written:
        own = _names(path := _plain(place))
        folders = {name for folder in _folders_of(path) for name in _names(folder)}
        if own & themselves or own & holders or folders & themselves:
            return place
    return None


def _plain(location: Location) -> str:
    """A path or a URL without caches, credentials or a query, and with one spelling of its protocol."""
    while location.inner is not None:
        location = location.inner
    path = re.sub("^(file|local)://", "", location.path)  # fsspec has two names for the local disk
    if (plain := Location.of(path)).is_local:
        return with_slashes(os.path.expanduser(path))
    return "://" + plain.label.partition("://")[2].strip("/")


def _folders_of(path: str) -> set[str]:
    """What holds a path, whether or not its links are followed."""
    paths = (
        {path} if path.startswith("://") else {with_slashes(os.path.abspath(path)), Location.of(path).path}
    )
    return {each[:end] for each in paths for end, letter in enumerate(each) if letter == "/" and end}


def _names(path: str) -> set[Any]:
    """What identifies a file: its path, and its inode, which its links share."""
    with suppress(OSError):
        status = os.stat(path)
        return {path, (status.st_dev, status.st_ino)}
    return {path}
