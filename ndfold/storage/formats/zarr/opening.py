"""Finding the arrays in a store."""

from __future__ import annotations

import errno
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace

from ndfold.errors import FormatError, SourceChangedError
from ndfold.storage import journal
from ndfold.storage.blobs import Blob
from ndfold.storage.formats import Detail, Groups, Members, OpenRequest, folders
from ndfold.storage.formats.lookup import find_array
from ndfold.storage.formats.text import TextError
from ndfold.storage.formats.zarr import consolidated, coo, foreign, publishing, snapshots, text, zips
from ndfold.storage.formats.zarr.arrays import ZarrSource
from ndfold.storage.formats.zarr.attributes import TYPES, description
from ndfold.storage.formats.zarr.coding import layout_key, layout_of
from ndfold.storage.formats.zarr.files import Files, LocalFiles, files_at, join
from ndfold.storage.formats.zarr.members import array_names, group_names
from ndfold.storage.formats.zarr.nodes import (
    COMPLETE,
    V2_ATTRS,
    V2_CONSOLIDATED,
    Node,
    is_complete,
    is_name,
    mark_of,
    node_at,
    prefetch_nodes,
    rooted,
)
from ndfold.storage.formats.zarr.prefetching import PrefetchedFiles, files_to_open
from ndfold.storage.formats.zarr.spelling import other_spelling
from ndfold.storage.formats.zarr.storing import in_place, prepared
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored


def members(request: OpenRequest) -> Members:
    location, root = request.location, rooted(request.location)[0]
    if root.is_local and publishing.is_pending(root):
        publishing.recover(root)
    # Only a read checks a copy, and those who ask for more detail may use a description without one.
    name = (request.name or "").strip("/")
    takes_copies = not name and request.detail is Detail.DECODING
    while True:
        try:
            with _prefetched(location, name, takes_copies) as files:
                copies = consolidated.credible_copies(files) if takes_copies else {}
                files.prefetch(join(each, COMPLETE) for each in copies)
                found = _open_arrays(_candidates(files, name, location.stem, copies), location, copies)
                if found is not None and not _is_being_saved(files, root, len(found)):
                    return found
        except (FileNotFoundError, FormatError, SourceChangedError):
            if not publishing.is_pending(root):
                raise
        if publishing.is_pending(root):
            publishing.recover(root)


def _is_being_saved(files: Files, root: Location, arrays: int) -> bool:
    """Whether a save is unfinished, so that the arrays that were just opened may be from both sides of it.

    An earlier answer serves for one array, whose reads show a later save, and for those of one listing.
    """
    if isinstance(files, PrefetchedFiles) and files.location == root and (arrays == 1 or files.is_as_listed):
        return publishing.remote_record(files) is not None
    return publishing.is_pending(root)


def _prefetched(location: Location, name: str = "", takes_copies: bool = False) -> Files:
    """The files at a location, with all that could describe the member `name` on its way."""
    files, name = files_to_open(location), name if is_name(name) else ""
    prefetch_nodes(files, [name])
    if not name and (location.is_web or (takes_copies and files.lists_in_pages)):
        files.prefetch([V2_CONSOLIDATED])
    if name and not location.is_web:
        files.prefetch([publishing.REMOTE_PLAN])
    files.below(name).prefetch_listing()
    return files


def groups(request: OpenRequest) -> Groups:
    with _prefetched(request.location) as files:
        return _groups(files, request.name)


def other_files(location: Location) -> list[str]:
    """The paths of what a store holds beside Zarr. A web server's index has links that are no files."""
    with suppress(PermissionError):  # a store that may be read need not be listed
        return [] if location.is_web else list(foreign.in_store(files_at(location)))
    return []


def zipped_members(archive: Blob, request: OpenRequest) -> Members:
    location = request.location
    places = _candidates(zips.store_in(archive, location), request.name, location.stem.removesuffix(".zarr"))
    found = _open_arrays(places, location)
    assert found is not None, "an archive that has changed cannot be read at all"
    return found


def zipped_groups(archive: Blob, request: OpenRequest) -> Groups:
    return _groups(zips.store_in(archive, request.location), request.name)


def _is_compressed_matrix(node: Node) -> bool:
    """Whether a group is one of AnnData's matrices, which can be opened without a look at other members."""
    return node.attrs.get("encoding-type") in ("csr_matrix", "csc_matrix")


def _groups(files: Files, wanted: str | None) -> Groups:
    wanted = (wanted or "").strip("/")
    if is_name(wanted) and (node := node_at(files, wanted)) is not None and _is_compressed_matrix(node):
        return {wanted: dict(node.attrs)}
    if (root := node_at(files, "")) is not None and root.is_array:
        return {}
    nodes = {"": root} | {name: node_at(files, name) for name in group_names(files)}
    return {n: dict(description(node, n).attrs) for n, node in nodes.items() if node and not node.is_array}


def is_node(location: Location) -> bool:
    return node_at(files_at(location), "", needs_attrs=False) is not None


def is_group(location: Location) -> bool:
    return (node := node_at(files_at(location), "")) is not None and not node.is_array


def _open_arrays(
    places: dict[str, Files], group: Location, copies: Mapping[str, Node] = {}
) -> Members | None:
    """Open the array at each place, or give None if a writer changed one meanwhile.

    The `copies` stand for their arrays' own metadata.
    """
    found = Members()
    nodes: dict[str, Node] = {}
    texts: dict[str, text.ZarrText] = {}  # the remote ones, which are recorded as numbers are
    for name, files in places.items():
        place, node = files.location, None
        try:
            if (node := copies.get(name) or node_at(files, "")) is None:
                raise FormatError(f"{place.label} is listed in its group, but has no metadata.")
            if node.is_sparse:
                if (sparse := _sparse(files, node)) is None:
                    return None
                found[name] = sparse.described(description(node, None if place == group else name))
                continue
            _check(node, files, None if place == group else name)
            if isinstance(files, LocalFiles):
                journal.recover(in_place(place, node.file))
            nodes[name] = node
        except FormatError as error:
            found[name] = error
            if (
                isinstance(files, PrefetchedFiles)
                and node
                and isinstance(own := getattr(error, "text", None), text.ZarrText)
            ):
                nodes[name], texts[name] = node, own
    keys = {
        name: layout_key(text.of_stand_in(node.document) if name in texts else node.document)
        for name, node in nodes.items()
    }
    taken = snapshots.take_snapshots(
        {
            name: (places[name], node.file, layout_of(keys[name]))
            for name, node in nodes.items()
            if not isinstance(places[name], zips.ZippedFiles)
        }
    )
    # Each read checks the version of an array's main file, but not that of its attributes.
    for name in taken:
        places[name].refresh(nodes[name].file, [V2_ATTRS] if nodes[name].version == 2 else [])
    for name, node in nodes.items():
        files, place = places[name], places[name].location
        snapshot = files.folder if isinstance(files, zips.ZippedFiles) else taken[name]
        if name in taken and name not in copies and _has_changed(files, node):
            return None
        if snapshot is None:
            raise OSError(f"{place.label}: the server does not say which version of {node.file} it holds.")
        if name in copies and isinstance(snapshot, snapshots.Snapshot):
            snapshot = replace(snapshot, copied=consolidated.fingerprint(node))
        mark = mark_of(files, node)
        source = ZarrSource(place, keys[name], is_complete(mark, node), snapshot)
        if name in texts:
            texts[name].stand_in = source
        else:
            found[name] = source.described(
                description(node, None if place == group else name, mark.get(TYPES))
            )
    return dict(sorted(found.items()))


def _has_changed(files: Files, node: Node) -> bool:
    # Compared as text, since a NaN in an attribute equals nothing.
    return repr(node_at(files, "")) != repr(node) or (
        isinstance(files, LocalFiles) and in_place(files.location, node.file).is_marked()
    )


def _sparse(files: Files, node: Node) -> Stored | None:
    """Open a sparse array, or give None if a save, which renews the group's id, replaced it meanwhile."""
    place = files.location

    def is_unchanged() -> bool:
        files.refresh(node.file, [node.file, *([V2_ATTRS] if node.version == 2 else [])])
        return repr(node_at(files, "")) == repr(node)

    try:
        prefetch_nodes(files, names := coo.member_names(node, place.label), node.version)
        found = _open_arrays({name: files.below(name) for name in names}, place)
        made = None if found is None else coo.opened(node, found, place.label)
    except (FormatError, SourceChangedError):
        if is_unchanged():
            raise
        return None
    return made if is_unchanged() else None


def _candidates(files: Files, name: str | None, stem: str, copied: Collection[str] = ()) -> dict[str, Files]:
    """The files of each array that may be meant. A store that is one array is named `stem`."""
    location, name = files.location, (name or "").strip("/")
    if is_name(name) and not other_spelling(location, name):
        try:
            if (node := node_at(files, name)) is not None and node.is_array:
                return {name: files.below(name)}
            if node is not None and _is_compressed_matrix(node):
                return {
                    f"{name}/{part}": files.below(f"{name}/{part}") for part in ("data", "indices", "indptr")
                }
        except PermissionError:
            if name != stem:
                raise
    if (node := node_at(files, "")) is None:
        if not (names := list(filter(is_name, files.names("")))) and not os.path.isdir(location.path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location.label)
        raise folders.refusal(location, names)
    if node.is_array:
        return {stem: files}
    return {each: files.below(each) for each in array_names(files, copied)}


def _check(node: Node, files: Files, name: str | None) -> None:
    try:
        layout_of(layout_key(node.document))
    except Exception as error:  # the library refuses metadata with many errors
        problem = f"{files.location.label} is not a numeric Zarr array that can be read: {error!s:.300}"
        if not node.holds_no_numbers:
            raise FormatError(problem) from None
        found = None
        with suppress(Exception):
            found = text.opened(files, node.document)
        raise TextError(problem, found and found.described(description(node, name))) from None


def destination(location: Location, name: str | None) -> journal.Destination:
    source = find_array(members(OpenRequest(location, name)), name, location.label)
    if source.sparse:
        raise ValueError(
            f"{source.label} is a sparse array, which store cannot change in place. "
            "Open it, assign to it, and save it with overwrite=True."
        )
    assert isinstance(source, ZarrSource) and isinstance(source.snapshot, snapshots.Snapshot)
    return prepared(source.location, source.snapshot.file)
