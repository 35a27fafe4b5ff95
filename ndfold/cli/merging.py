"""Converting into a container that exists, so that its old members and its new ones both stay right."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ndfold.errors import FormatError
from ndfold.expr.indexing import Shape
from ndfold.storage.comparing import same_values
from ndfold.storage.formats import Asked, Detail, Groups, Members, dispatch
from ndfold.storage.formats.units import text
from ndfold.storage.location import Location
from ndfold.storage.protocol import Description, Stored


def members_of(target: Location) -> Members:
    """A target that cannot be read has none here. The save then says what is in its way."""
    with suppress(FileNotFoundError, NotADirectoryError, FormatError):
        return dispatch.members(Asked(target, detail=Detail.JOINING))
    return {}


def arrays_in(members: Members) -> dict[str, Stored]:
    return {name: each for name, each in members.items() if isinstance(each, Stored)}


def group_around(target: Location) -> Location | None:
    """The group of a Zarr array that is named by its whole path, as in ``run.zarr/t``."""
    is_inside = (
        re.search(r"\.zarr/[^/]", target.label, re.IGNORECASE) and dispatch.written_as(target) == "zarr"
    )
    return (
        replace(
            target, path=posixpath.dirname(target.path), label=posixpath.dirname(target.label.rstrip("/"))
        )
        if is_inside
        else None
    )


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
        ours, theirs = _along(name, written), name if name in staying else _along(name, staying)
        own = coordinates.get(name) or coordinates.get(posixpath.basename(name))
        if ours is None or theirs is None or own is None:
            continue
        if not same_values(own, coordinate):
            raise ValueError(
                f"{label} has another {name!r} than the source, and both {ours!r} and its own {theirs!r} "
                "would lie along it. Pass --replace to replace all that it holds, or write elsewhere."
            )


def _along(coordinate: str, arrays: Mapping[str, Description]) -> str | None:
    """An array that the coordinate labels: one in its group or below, that names it or has its dimension."""
    group, slash, own = coordinate.rpartition("/")
    for name, said in arrays.items():
        labels = (*(said.dimensions or ()), *text(said.attrs.get("coordinates", "")).split())
        if name.startswith(group + slash) and own in labels:
            return name
    return None


def check_lengths(
    arrays: Mapping[str, Stored], written: Mapping[str, tuple[Description, Shape]], label: str
) -> None:
    """In one group a dimension has one length, or else xarray cannot open the group."""
    lengths = {
        (posixpath.dirname(name), dimension): length
        for name, each in arrays.items()
        if name not in written
        for dimension, length in zip(each.description.dimensions or (), each.shape, strict=False)
    }
    for name, (said, shape) in written.items():
        for dimension, length in zip(said.dimensions or (), shape, strict=False):
            if dimension and (old := lengths.get((posixpath.dirname(name), dimension), length)) != length:
                raise ValueError(
                    f"{label} has the dimension {dimension!r} with length {old:,}, and {name!r} has it with "
                    f"{length:,}. Write it into a group of its own, as with --out-name new/{name}."
                )


def merged(target: Location, groups: Mapping[str, dict[str, Any]], overwrite: bool) -> Groups:
    """The attributes of groups that keep some old members. With `overwrite`, the source's come first."""
    old = dispatch.groups(target) if groups else {}
    return {
        name: old.get(name, {}) | attrs if overwrite else attrs | old.get(name, {})
        for name, attrs in groups.items()
        if attrs or name not in old
    }
