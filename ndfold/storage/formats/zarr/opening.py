"""Finding the arrays in a store."""

from __future__ import annotations

import errno
import os

from ndfold.errors import FormatError, SourceChangedError
from ndfold.storage import journal
from ndfold.storage.formats import Asked, Groups, Members, NotNumericError, dispatch
from ndfold.storage.formats.zarr import coo, publishing
from ndfold.storage.formats.zarr.arrays import Snapshot, Source
from ndfold.storage.formats.zarr.attributes import description
from ndfold.storage.formats.zarr.coding import described, layout_of
from ndfold.storage.formats.zarr.files import Files, below, files_at, moment
from ndfold.storage.formats.zarr.nodes import (
    Node,
    array_names,
    group_names,
    is_complete,
    is_name,
    node_at,
    rooted,
)
from ndfold.storage.formats.zarr.storing import in_place, prepared
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored


def members(asked: Asked) -> Members:
    location = asked.location
    while True:
        publishing.recover(root := rooted(location)[0])
        try:
            found = _as_they_are(_places(files_at(location), asked.name), location)
        except (FileNotFoundError, FormatError):
            if not publishing.is_pending(root):
                raise
        else:
            if found is not None and not publishing.is_pending(root):
                return found


def groups(asked: Asked) -> Groups:
    files = files_at(asked.location)
    nodes = ((name, node_at(files, name)) for name in ("", *group_names(files)))
    return {name: dict(description(node, name).attrs) for name, node in nodes if node and not node.is_array}


def is_group(location: Location) -> bool:
    return (node := node_at(files_at(location), "")) is not None and not node.is_array


def _as_they_are(places: dict[str, Location], group: Location) -> Members | None:
    """None if a writer got in the way."""
    found = Members()
    nodes: dict[str, tuple[Files, Node]] = {}
    for name, place in places.items():
        try:
            files = files_at(place)
            if (node := node_at(files, "")) is None:
                raise FormatError(f"{place.label} is listed in its group, but has no metadata.")
            if node.is_sparse:
                if (sparse := _sparse(files, node)) is None:
                    return None
                found[name] = sparse.described(description(node, None if place == group else name))
                continue
            _check(node, place.label)
            if place.is_local:
                journal.recover(in_place(place, node.file))
            nodes[name] = files, node
        except FormatError as error:
            found[name] = error
    stamps = {name: files.stamp(node.file) for name, (files, node) in nodes.items()}
    time = moment(max((stamp.changed for stamp in stamps.values() if stamp), default=0))
    for name, (files, node) in nodes.items():
        place, stamp = files.location, stamps[name]
        # Compared as text, since a NaN in an attribute equals nothing.
        if repr(node_at(files, "")) != repr(node) or (
            place.is_local and in_place(place, node.file).is_marked()
        ):
            return None
        if stamp is None:
            raise OSError(f"{place.label}: the server does not say which version of {node.file} it holds.")
        snapshot = Snapshot(node.file, stamp, files.stamp("") if place.is_local else None, time)
        source = Source(place, described(node.document), is_complete(files, node), snapshot)
        found[name] = source.described(description(node, None if place == group else name))
    return dict(sorted(found.items()))


def _sparse(files: Files, node: Node) -> Stored | None:
    """None if a writer got in the way. Each save gives the group a new id."""
    place = files.location
    try:
        found = _as_they_are({name: place.child(name) for name in coo.member_names(node, place.label)}, place)
        made = None if found is None else coo.opened(node, found, place.label)
    except (FormatError, SourceChangedError):
        if repr(node_at(files, "")) == repr(node):
            raise
        return None
    return made if repr(node_at(files, "")) == repr(node) else None


def _places(files: Files, name: str | None) -> dict[str, Location]:
    location, name = files.location, (name or "").strip("/")
    if is_name(name) and (node := node_at(files, name)) is not None and node.is_array:
        return {name: location.child(name)}
    if (node := node_at(files, "")) is None:
        if not any(is_name(each) for each in files.names("")) and not os.path.isdir(location.path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location.label)
        raise FormatError(
            f"{location.label} is a folder, but no Zarr array or group. "
            f"To join the files in it, give a pattern such as {location.child('*.npy').label}."
        )
    if node.is_array:
        return {location.stem: location}
    return {each: below(location, each) for each in array_names(files)}


def _check(node: Node, label: str) -> None:
    try:
        layout_of(described(node.document))
    except Exception as error:  # the library refuses metadata with many errors
        kind = NotNumericError if node.holds_no_numbers else FormatError
        raise kind(f"{label} is not a numeric Zarr array that can be read: {error!s:.300}") from None


def destination(location: Location, name: str | None) -> journal.Destination:
    source = dispatch.member(Asked(location, name))
    if source.sparse:
        raise ValueError(
            f"{source.label} is a sparse array, which store cannot change in place. "
            "Open it, assign to it, and save it with overwrite=True."
        )
    assert isinstance(source, Source)
    return prepared(source.location, source.snapshot.file)
