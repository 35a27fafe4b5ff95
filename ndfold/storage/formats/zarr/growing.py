"""Making an array longer.

Readers ignore what lies past an array's shape, so the new rows are written first. The step that decides
is the replacement of the array's metadata. A record in the journal's folder has whoever comes next
finish the rest, or remove the rows of an append that was never decided.
"""

from __future__ import annotations

import itertools
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress

from ndfold.errors import FormatError
from ndfold.storage.formats.zarr import publishing
from ndfold.storage.formats.zarr.coding import layout_key, layout_of
from ndfold.storage.formats.zarr.files import LocalFiles, join
from ndfold.storage.formats.zarr.nodes import (
    COMPLETE,
    V2_CONSOLIDATED,
    V3,
    Document,
    Node,
    ancestors,
    document_at,
    is_complete,
    mark_of,
    node_at,
    write_document,
)
from ndfold.storage.location import Location
from ndfold.storage.locks import locked
from ndfold.system import flush, rename, with_slashes

RECORD = "append.json"


def lengthened(node: Node, length: int) -> Document:
    return node.document | {"shape": [length, *node.document["shape"][1:]]}


def grow(
    location: Location, journal: str, node: Node, length: int, fill: Callable[[], None], held: ExitStack
) -> None:
    """Give the array its new length once `fill` has written the rows. `held` gets the array's new lock."""
    files, records = LocalFiles(location, journal), _records(location, journal)
    for group, _ in _groups_above(location):
        if _consolidated(group, node) and not os.access(group.location.path, os.W_OK):
            raise PermissionError(f"{group.location.path} is read-only, and it records the array's shape.")
    document, old = lengthened(node, length), os.path.join(location.path, node.file)
    was_complete = is_complete(mark_of(files, node), node)
    write_document(records, node.file, document)  # which stays in the journal until the append is decided
    write_document(records, RECORD, {"shape": document["shape"], "complete": was_complete})
    fill()
    os.chmod(new := os.path.join(journal, node.file), stat.S_IMODE(os.stat(old).st_mode))
    held.enter_context(locked(new))  # the metadata is the array's lock
    for folder in journal, os.path.dirname(journal):
        flush(folder)
    rename(new, old, replace=True)
    flush(location.path)


def tidy(location: Location, journal: str) -> None:
    """Make all else agree with the array's metadata, if an append has left its record."""
    files, record = LocalFiles(location, journal), None
    with suppress(FormatError):
        record = document_at(_records(location, journal), RECORD)
    if record is None or (node := node_at(files, "")) is None:
        return
    # Another program may have changed the shape since, even to the one that was meant.
    if os.path.exists(os.path.join(journal, node.file)) or record["shape"] != node.document["shape"]:
        _remove_past_the_end(location, node, record["shape"][0])
    elif record["complete"] and (mark := mark_of(files, node)):
        write_document(files, COMPLETE, mark | {"lengths": record["shape"]})
    if groups := [(group, name) for group, name in _groups_above(location) if _consolidated(group, node)]:
        with publishing.editing_groups(location):
            for group, name in groups:
                _set_shape(LocalFiles(group.location, journal), name, node)


def _records(location: Location, journal: str) -> LocalFiles:
    return LocalFiles(Location(journal, location.label), journal)


def _remove_past_the_end(location: Location, node: Node, length: int) -> None:
    layout = layout_of(layout_key(node.document))
    rows = range(layout.grid[0], -(-length // layout.file.shape[0]))
    for key in map(layout.key, itertools.product(rows, *map(range, layout.grid[1:]))):
        with suppress(FileNotFoundError):
            os.unlink(join(location.path, key))
        for folder in reversed(ancestors(key)[1:]):
            with suppress(OSError):  # it is not empty
                os.rmdir(join(location.path, folder))


def _groups_above(location: Location) -> Iterator[tuple[LocalFiles, str]]:
    """Each group that holds an array, with the array's name in it."""
    path = location.path
    while path != (path := os.path.dirname(path)):
        group = LocalFiles(Location(path, path), "")
        if node_at(group, "", needs_attrs=False) is None:
            return
        yield group, with_slashes(os.path.relpath(location.path, path))


def _consolidated(group: LocalFiles, node: Node) -> tuple[str, Document, Document] | None:
    """The file that has a group's consolidated metadata, its document, and the entries in that."""
    file = V3 if node.version == 3 else V2_CONSOLIDATED
    whole = document_at(group, file) or {}
    holder = whole.get("consolidated_metadata") if node.version == 3 else whole
    return (file, whole, holder["metadata"]) if holder else None


def _set_shape(group: LocalFiles, name: str, node: Node) -> None:
    if (found := _consolidated(group, node)) is not None:
        file, whole, entries = found
        if entry := entries.get(name if node.version == 3 else join(name, node.file)):
            entry["shape"] = node.document["shape"]
            write_document(group, file, whole)
            flush(group.location.path)
