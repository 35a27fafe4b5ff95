"""Converting into a container that exists, so that its old members and its new ones both stay right."""

from __future__ import annotations

import posixpath
import re
from argparse import Namespace
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ndfold.cli import files
from ndfold.errors import FormatError
from ndfold.execution.saving import Contents
from ndfold.ir.indexing import Shape
from ndfold.storage.comparing import same_values
from ndfold.storage.formats import Detail, Groups, Members, OpenRequest, dispatch
from ndfold.storage.formats.units import text
from ndfold.storage.location import Location
from ndfold.storage.matching import arrays_in
from ndfold.storage.protocol import Description, Stored
from ndfold.storage.variables import Variable


def fitted(args: Namespace, kind: str, contents: Contents) -> tuple[Contents, bool]:
    """What to write into an output that may hold other members, and whether to replace all of it."""
    target = files.output(args)
    if None in contents.arrays:
        if kind == "zarr" and re.search(r"\.zarr/[^/]", target.label, re.IGNORECASE):  # as in run.zarr/t
            group = Location.of(posixpath.dirname(args.output.rstrip("/")), target.options)
            named = Contents({target.name: contents.arrays[None]}, {target.name: contents.descriptions[None]})
            _check_compatible(args, named, arrays_in(_members_of(group)), group.label)
        return contents, False
    stored = arrays_in(old := _members_of(target))
    # HDF5 ties datasets to their coordinates, which can therefore be replaced only with the whole file.
    tied = [name for name, each in stored.items() if kind == "hdf5" and each.description.dimensions]
    if not old or (old.keys() <= contents.arrays.keys() and args.name is None):
        return contents, bool(args.overwrite and tied and contents.groups)
    arrays, own = dict(contents.arrays), _check_compatible(args, contents, stored, target.label)
    for name in own.keys() & stored.keys() & arrays.keys():
        # A coordinate that is already there need not be replaced.
        can_stay = stored[name].description.is_coordinate and (name in tied or not args.overwrite)
        is_same = getattr(arrays[name], "dtype", None) == stored[name].dtype
        if can_stay and is_same and len(arrays) > 1 and same_values(own[name], stored[name]):
            del arrays[name]
    groups = _merged_attributes(target, contents.groups, args.overwrite and args.name is None)
    return contents._replace(arrays=arrays, groups=groups), False


def _members_of(target: Location) -> Members:
    """The target's members, or none if it cannot be read. The save then reports what is in its way."""
    with suppress(FileNotFoundError, NotADirectoryError, FormatError):
        return dispatch.members(OpenRequest(target, detail=Detail.JOINING))
    return {}


def _check_compatible(
    args: Namespace, contents: Contents, stored: Mapping[str, Stored], label: str
) -> dict[str, Stored]:
    """Check that new arrays suit the `stored` ones. Returns the source's arrays, if it had to open them."""
    if not any(each.description.dimensions is not None for each in stored.values()):
        return {}
    members = files.variables(args, args.inputs, Detail.JOINING).items()
    own = {name: each.stored for name, each in members if isinstance(each, Variable)}
    written = {name: description for name, description in contents.descriptions.items() if name is not None}
    _check_coordinates(stored, written, own, label)
    _check_lengths(
        stored,
        {name: (description, contents.arrays[name].shape) for name, description in written.items()},
        label,
    )
    return own


def _check_coordinates(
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
        ours, theirs = _array_along(name, written), name if name in staying else _array_along(name, staying)
        own = coordinates.get(name) or coordinates.get(posixpath.basename(name))
        if ours is None or theirs is None or own is None:
            continue
        if not same_values(own, coordinate):
            raise ValueError(
                f"{label} has another {name!r} than the source, and both {ours!r} and its own {theirs!r} "
                "would lie along it. Pass --replace to replace all that it holds, or write elsewhere."
            )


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
                raise ValueError(
                    f"{label} has the dimension {dimension!r} with length {old:,}, and {name!r} has it with "
                    f"{length:,}. Write it into a group of its own, as with --out-name new/{name}."
                )


def _merged_attributes(target: Location, groups: Mapping[str, dict[str, Any]], overwrite: bool) -> Groups:
    """The attributes of groups that keep some old members. With `overwrite`, the source's come first."""
    old = dispatch.groups(target) if groups else {}
    return {
        name: old.get(name, {}) | attrs if overwrite else attrs | old.get(name, {})
        for name, attrs in groups.items()
        if attrs or name not in old
    }
