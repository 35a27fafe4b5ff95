"""Converting into a container that exists, so that its old members and its new ones both stay right."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ndfold.errors import FormatError
from ndfold.storage.formats import Asked, Detail, Groups, Members, dispatch
from ndfold.storage.location import Location
from ndfold.storage.protocol import Description, Stored
from ndfold.storage.variables import same_values


def members_of(target: Location) -> Members:
    """A target that cannot be read has none here. The save then says what is in its way."""
    with suppress(FileNotFoundError, NotADirectoryError, FormatError):
        return dispatch.members(Asked(target, detail=Detail.JOINING))
    return {}


def check_coordinates(
    arrays: Mapping[str, Stored],
    written: Mapping[str, Description],
    coordinates: Mapping[str, Stored],
    label: str,
) -> None:
    """Refuse to date or place an array wrongly.

    A coordinate among the target's `arrays` may label both a written array and one that stays. It must
    then equal the one among the source's `coordinates`.
    """
    staying = {name: each.description for name, each in arrays.items() if name not in written}
    for name, coordinate in arrays.items():
        if not coordinate.description.is_coordinate:
            continue
        ours, theirs = _along(name, written), _along(name, staying)
        own = coordinates.get(name) or coordinates.get(posixpath.basename(name))
        if ours is None or theirs is None or own is None:
            continue
        if not same_values(own, coordinate):
            raise ValueError(
                f"{label} has another {name!r} than the source, and both {ours!r} and its own {theirs!r} "
                "would lie along it. Pass --replace to replace all that it holds, or write elsewhere."
            )


def _along(coordinate: str, arrays: Mapping[str, Description]) -> str | None:
    """An array that the coordinate labels: one in its group or below, with a dimension of its name."""
    group, slash, dimension = coordinate.rpartition("/")
    inside = ((name, said) for name, said in arrays.items() if name.startswith(group + slash))
    return next((name for name, said in inside if dimension in (said.dimensions or ())), None)


def merged(target: Location, groups: Mapping[str, dict[str, Any]], overwrite: bool) -> Groups:
    """The attributes of groups that keep some old members. With `overwrite`, the source's come first."""
    old = dispatch.groups(target) if groups else {}
    return {
        name: old.get(name, {}) | attrs if overwrite else attrs | old.get(name, {})
        for name, attrs in groups.items()
        if attrs or name not in old
    }
