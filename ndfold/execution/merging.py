"""Saving into a container that exists, so that its old members and its new ones both stay right."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ndfold.errors import FormatError, Message, Parameter
from ndfold.execution.saving import Contents
from ndfold.ir.indexing import Shape
from ndfold.storage.comparing import same_values
from ndfold.storage.formats import Detail, Groups, Members, OpenRequest, dispatch
from ndfold.storage.formats.text import TextError
from ndfold.storage.formats.units import text
from ndfold.storage.location import Location
from ndfold.storage.protocol import Description, Stored
from ndfold.storage.publish import already_exists


def members_of(target: Location) -> Members:
    """The target's members, or none if it cannot be read. The save then reports what is in its way."""
    with suppress(FileNotFoundError, NotADirectoryError, FormatError):
        return dispatch.members(OpenRequest(target, detail=Detail.JOINING))
    return {}


def described_in(members: Mapping[str, Any]) -> dict[str, Stored]:
    """The members that are arrays, of numbers or of text."""
    found = {name: each.text if isinstance(each, TextError) else each for name, each in members.items()}
    return {name: each for name, each in found.items() if isinstance(each, Stored)}


def labels(descriptions: Mapping[str, Description]) -> set[str]:
    """The names of the coordinates of dimensions, and those that arrays give as coordinates or bounds."""
    return {name for name, each in descriptions.items() if each.is_coordinate} | {
        posixpath.join(posixpath.dirname(name), other)
        for name, each in descriptions.items()
        for key in each.attrs.keys() & {"coordinates", "bounds", "climatology"}
        for other in text(each.attrs[key]).split()
    }


def check_compatible(
    contents: Contents,
    stored: Mapping[str, Stored],
    own: Mapping[str, Stored],
    label: str,
    is_strict: bool = False,
) -> None:
    """Check that new arrays, whose coordinates are among `own`, suit those that are `stored`.

    If `is_strict`, they may not lie along a stored coordinate that they lack.
    """
    written = {name: description for name, description in contents.descriptions.items() if name is not None}
    _check_coordinates(stored, written, own, label, is_strict)
    _check_lengths(
        stored, {name: (each, contents.arrays[name].shape) for name, each in written.items()}, label
    )


def _check_coordinates(
    arrays: Mapping[str, Stored],
    written: Mapping[str, Description],
    coordinates: Mapping[str, Stored],
    label: str,
    is_strict: bool,
) -> None:
    """Refuse to date or place an array wrongly.

    A coordinate among the target's `arrays` may label both a written array and one that stays. It must
    then equal the one among the source's `coordinates`.
    """
    staying = {name: each.description for name, each in arrays.items() if name not in written}
    for name, coordinate in arrays.items():
        ours, theirs = _array_along(name, written), name if name in staying else _array_along(name, staying)
        own = coordinates.get(name) or coordinates.get(posixpath.basename(name))
        if ours is None or theirs is None or (own is None and not is_strict):
            continue
        if own is None or not same_values(own, coordinate):
            problem = (
                f"{label} has another {name!r} than the source, and both {ours!r} and its own {theirs!r} "
                "would lie along it. Pass "
            )
            advice = " to replace all that it holds, or write elsewhere."
            raise ValueError(Message(problem, Parameter("replace", True), advice))


def _array_along(coordinate: str, arrays: Mapping[str, Description]) -> str | None:
    """An array that the coordinate labels: one in its group or below, that names it or has its dimension."""
    group, slash, own = coordinate.rpartition("/")
    for name, description in arrays.items():
        labels = (*(description.dimensions or ()), *text(description.attrs.get("coordinates", "")).split())
        if name.startswith(group + slash) and own in labels:
            return name
    return None


def _check_lengths(
    arrays: Mapping[str, Stored], written: Mapping[str, tuple[Description, Shape]], label: str
) -> None:
    """In one group a dimension has one length, or else xarray cannot open the group."""
    lengths = {
        (posixpath.dirname(name), dimension): length
        for name, each in arrays.items()
        if name not in written
        for dimension, length in zip(each.description.dimensions or (), each.shape, strict=False)
    }
    for name, (description, shape) in written.items():
        for dimension, length in zip(description.dimensions or (), shape, strict=False):
            if dimension and (old := lengths.get((posixpath.dirname(name), dimension), length)) != length:
                problem = (
                    f"{label} has the dimension {dimension!r} with length {old:,}, and {name!r} has it with "
                    f"{length:,}. Write it elsewhere, or pass "
                )
                raise ValueError(
                    Message(problem, Parameter("replace", True), " to replace all that it holds.")
                )


def merged_attributes(target: Location, groups: Mapping[str, dict[str, Any]], overwrite: bool) -> Groups:
    """The attributes of groups that keep some old members. With `overwrite`, the source's come first."""
    old = dispatch.groups(target) if groups else {}
    return {
        name: old.get(name, {}) | attrs if overwrite else attrs | old.get(name, {})
        for name, attrs in groups.items()
        if attrs or name not in old
    }


def with_metadata(target: Location, metadata: Mapping[str, str], overwrite: bool, replace: bool) -> Groups:
    """The groups of a safetensors file that is to have this metadata, beside any that it keeps."""
    if dispatch.written_as(target) != "safetensors":
        raise ValueError(f"{target.label}: only safetensors is saved with metadata, so leave that out.")
    if not isinstance(metadata, Mapping) or not all(
        isinstance(t, str) for pair in metadata.items() for t in pair
    ):
        raise TypeError(f"metadata must be a dict whose keys and values are text, not {metadata!r:.200}.")
    old = dispatch.groups(target).get("", {}) if not replace and members_of(target) else {}
    if not overwrite and (taken := [key for key, value in metadata.items() if old.get(key, value) != value]):
        raise already_exists(f"{target.label}: the metadata {taken[0]!r}")
    return {"": old | dict(metadata)}
