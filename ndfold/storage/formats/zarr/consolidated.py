"""A group's copies of its arrays' metadata. They save a request for each array, but may be out of date."""

from __future__ import annotations

import hashlib
import json
import posixpath
from contextlib import suppress
from typing import Any

from ndfold.errors import FormatError
from ndfold.storage.formats.zarr.files import Files, join
from ndfold.storage.formats.zarr.nodes import (
    V2_ARRAY,
    V2_ATTRS,
    V2_CONSOLIDATED,
    V2_GROUP,
    V3,
    Document,
    Node,
    document_at,
    is_name,
    node_at,
)
from ndfold.storage.formats.zarr.prefetching import PrefetchedFiles

_INDENTS = (2, 4, None)  # with which libraries write JSON


def copies(files: Files) -> dict[str, Node]:
    """The arrays that a group's consolidated metadata describes, by name."""
    if (group := node_at(files, "")) is None:
        return {}
    nodes = {}
    if group.version == 3:
        entries = _entries(group.document.get("consolidated_metadata"))
        nodes = {name: Node(V3, entry, entry.get("attributes") or {}) for name, entry in entries.items()}
    else:
        with suppress(PermissionError):  # then only a listing can give the names
            for key, entry in (entries := _entries(document_at(files, V2_CONSOLIDATED))).items():
                name, file = posixpath.split(key)
                if file in (V2_ARRAY, V2_GROUP):
                    nodes[name] = Node(file, entry, entries.get(join(name, V2_ATTRS), {}))
    arrays = {name: node for name, node in nodes.items() if is_name(name) and node.is_array}
    return {name: node for name, node in arrays.items() if name.rpartition("/")[0] not in arrays}


def _entries(holder: Any) -> dict[str, Document]:
    entries = holder.get("metadata") if isinstance(holder, dict) else None
    pairs = entries.items() if isinstance(entries, dict) else ()
    return {key: entry for key, entry in pairs if isinstance(entry, dict)}


def credible_copies(files: Files) -> dict[str, Node]:
    """The copies that a listing bears out: each original is of their size, and no newer.

    One may still be wrong, so each task that reads its array first compares it with the `original`.
    """
    if not isinstance(files, PrefetchedFiles) or not files.is_as_listed:
        return {}
    holder = files.listed(V3) or files.listed(V2_CONSOLIDATED)
    if holder is None or not holder.modified:
        return {}

    def could_hold(key: str, document: Document) -> bool:
        if (version := files.listed(key)) is None:
            return not document
        sizes = (len(json.dumps(document, indent=indent)) for indent in _INDENTS)
        return version.modified <= holder.modified and version.size in sizes

    def is_credible(name: str, node: Node) -> bool:
        # These are not read as other arrays are, or not at all.
        if node.is_sparse or node.holds_no_numbers or not all(node.document.get("shape", [0])):
            return False
        has_attrs = node.version == 3 or could_hold(join(name, V2_ATTRS), node.attrs)
        return has_attrs and could_hold(join(name, node.file), node.document)

    with suppress(FormatError, TypeError):  # the originals may be sound
        return {name: node for name, node in copies(files).items() if is_credible(name, node)}
    return {}


def fingerprint(node: Node) -> bytes:
    """A value that is the same for a copy and its original."""
    return hashlib.sha256(json.dumps([node.document, node.attrs], sort_keys=True).encode()).digest()


def original(files: Files, file: str) -> Node | None:
    """An array's own metadata, given the file that holds it."""
    files.prefetch([file, *([V2_ATTRS] if file == V2_ARRAY else [])])
    if (document := document_at(files, file)) is None:
        return None
    attrs = document.get("attributes") if file == V3 else document_at(files, V2_ATTRS)
    return Node(file, document, attrs or {})
