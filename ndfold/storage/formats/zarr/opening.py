"""Finding the arrays in a store, to read them or to change one in place."""

from __future__ import annotations

import base64
import errno
import os
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ndfold.errors import FormatError, SourceChangedError
from ndfold.expr.dtypes import DType
from ndfold.storage import journal
from ndfold.storage.formats import Asked, Members, cf, dispatch
from ndfold.storage.formats.zarr import coo, publishing
from ndfold.storage.formats.zarr.arrays import Snapshot, Source, Target
from ndfold.storage.formats.zarr.coding import described, layout_of
from ndfold.storage.formats.zarr.files import Files, below, files_at, moment
from ndfold.storage.formats.zarr.nodes import (
    COMPLETE,
    ID,
    OWN,
    Document,
    Node,
    array_names,
    document_at,
    is_name,
    node_at,
    rooted,
)
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored
from ndfold.storage.staging import Staged

_PACKING = (*cf.PACKING, "_Unsigned")


def members(asked: Asked) -> Members:
    location = asked.location
    while True:
        publishing.recover(root := rooted(location)[0])
        try:
            found = _as_they_are(_places(files_at(location), asked.name), asked.decode)
        except (FileNotFoundError, FormatError):
            if not publishing.is_pending(root):
                raise
        else:
            if found is not None and not publishing.is_pending(root):
                return found


def is_group(location: Location) -> bool:
    return (node := node_at(files_at(location), "")) is not None and not node.is_array


def _as_they_are(places: dict[str, Location], decode: bool) -> Members | None:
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
                found[name] = sparse
                continue
            _check(node, place.label)
            if place.is_local:
                journal.recover(_in_place(place, node.file))
            nodes[name] = files, node
        except FormatError as error:
            found[name] = error
    stamps = {name: files.stamp(node.file) for name, (files, node) in nodes.items()}
    time = moment(max((stamp.changed for stamp in stamps.values() if stamp), default=0))
    for name, (files, node) in nodes.items():
        place, stamp = files.location, stamps[name]
        # Compared as text, since a NaN in an attribute equals nothing.
        if repr(node_at(files, "")) != repr(node) or (
            place.is_local and _in_place(place, node.file).is_marked()
        ):
            return None
        if stamp is None:
            raise OSError(f"{place.label}: the server does not say which version of {node.file} it holds.")
        snapshot = Snapshot(node.file, stamp, files.stamp("") if place.is_local else None, time)
        source = Source(place, described(node.document), _is_complete(files, node), snapshot)
        try:
            found[name] = cf.decoded(source, _conventions(node, source)) if decode else source
        except FormatError as error:
            found[name] = error
    return dict(sorted(found.items()))


def _sparse(files: Files, node: Node) -> Stored | None:
    """None if a writer got in the way. Each save gives the group a new id."""
    place = files.location
    try:
        found = _as_they_are({name: place.child(name) for name in coo.member_names(node, place.label)}, False)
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
        raise FormatError(f"{label} is not a numeric Zarr array that can be read: {error!s:.300}") from None


def _is_complete(files: Files, node: Node) -> bool:
    # S3 refuses an absent key to those who may not list.
    with suppress(PermissionError, FormatError):
        mark = {ID: node.attrs.get(ID), "lengths": node.document["shape"]}
        return ID in node.attrs and document_at(files, COMPLETE) == mark
    return False


def _conventions(node: Node, source: Source) -> Document:
    """The CF attributes that xarray would see, or none if it did not write the array."""
    if node.dimensions is None and (node.version == 2 or source.shape):
        return {}
    attrs = dict(node.attrs)
    if node.version == 2 and node.document.get("fill_value") is not None:
        attrs["_FillValue"] = source.layout.fill
    elif "_FillValue" in attrs:
        try:
            attrs["_FillValue"] = _number(attrs["_FillValue"])
        except (ValueError, TypeError, struct.error):
            raise FormatError(
                f"{source.label}: its _FillValue is not a number. Pass decode=False for the stored values."
            ) from None
    return attrs


def _number(encoded: Any) -> Any:
    """xarray writes a float as its eight bytes in base 64, and a complex number as two of those."""
    if isinstance(encoded, list):
        return complex(*map(_number, encoded))
    if isinstance(encoded, str):
        return struct.unpack("<d", base64.b64decode(encoded))[0] if len(encoded) == 12 else float(encoded)
    return encoded


@dataclass(frozen=True)
class _InPlace(journal.Destination):
    location: Location

    def node(self) -> Node:
        if (node := node_at(files_at(self.location), "")) is None:
            raise FormatError(f"{self.label} was removed. Nothing was stored.")
        return node

    def target(self) -> Target:
        node = self.node()
        complete = _is_complete(files_at(self.location), node)
        return Target(self.location, described(node.document), complete, self.journal)

    def check_dtype(self, dtype: DType) -> None:
        cf.check_store(self.label, self.node().xarray_attrs, self.target().dtype, dtype)

    def versions(self, staged: Staged) -> dict[str, Any]:
        target, files = self.target(), files_at(self.location)
        keys = (target.layout.key(index) for index, *_ in target.pieces(staged.region))
        return {key: _version(files, key) for key in keys}

    def foreign(self, staged: Staged, versions: dict[str, Any]) -> str | None:
        target, files = self.target(), files_at(self.location)
        for box, values in staged.read(range(staged.tiles)):
            for index, within, place, _ in target.pieces(box):
                key = target.layout.key(index)
                if _version(files, key) != versions.get(key) and not target.holds(key, within, values[place]):
                    return str(key)
        return None


def _version(files: Files, key: str) -> list[int]:
    """Less the inode, so that an array can be moved to another disk with its journal."""
    return [] if (stamp := files.stamp(key)) is None else list(stamp.identity[1:])


def _in_place(location: Location, file: str) -> _InPlace:
    path = location.path
    return _InPlace(location.label, os.path.join(path, file), os.path.join(path, OWN, "journal"), location)


def destination(location: Location, name: str | None) -> journal.Destination:
    source = dispatch.member(Asked(location, name, decode=False))
    if source.sparse:
        raise ValueError(
            f"{source.label} is a sparse array, which store cannot change in place. "
            "Open it, assign to it, and save it with overwrite=True."
        )
    assert isinstance(source, Source)
    found = _in_place(source.location, source.snapshot.file)
    if packing := [each for each in _PACKING if each in _conventions(found.node(), source)]:
        raise ValueError(
            f"{source.label} is packed with {' and '.join(packing)}, which store does not apply. "
            "Use save, which writes the values as they are."
        )
    # Readers tell a deleted chunk by the time of the array's folder. So a store works one level
    # down, in a folder that stays, and whose making leaves that time as it was.
    path = source.location.path
    before = os.stat(path)
    with suppress(FileExistsError):
        os.mkdir(os.path.dirname(found.journal))
        with suppress(PermissionError):  # only an owner may set times
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return found
