"""Writing the metadata of groups."""

from __future__ import annotations

from collections.abc import Mapping

from ndfold.storage.formats.zarr.documents import Documents, of_group
from ndfold.storage.formats.zarr.files import Files, join
from ndfold.storage.formats.zarr.nodes import (
    COMPLETE,
    V2_CONSOLIDATED,
    V3,
    Document,
    ancestors,
    by_depth,
    document_at,
    node_at,
    write_document,
)


def is_consolidated(files: Files, name: str) -> bool:
    """Whether the group holds a copy of its members' metadata."""
    own = document_at(files, join(name, V3)) or {}
    return bool(own.get("consolidated_metadata")) or files.read(join(name, V2_CONSOLIDATED)) is not None


def tree(
    top: str, version: int, arrays: Mapping[str, Documents], attrs: Mapping[str, Document], consolidated: bool
) -> Documents:
    """The metadata of a whole group by file name within it, with its own last. `top` may be one array."""
    if top in arrays:
        return arrays[top]
    groups = {top, *attrs, *(group for name in arrays for group in ancestors(name) if len(group) > len(top))}
    nodes = {
        **arrays,
        **{name: of_group(version, attrs.get(name, {})) for name in sorted(groups, reverse=True)},
    }
    found = {
        join(name.removeprefix(top).lstrip("/"), file): document
        for name, documents in nodes.items()
        for file, document in documents.items()
    }
    if not consolidated:
        return found
    listed = by_depth({key: document for key, document in found.items() if not key.endswith(COMPLETE)})
    if version == 2:
        return {V2_CONSOLIDATED: {"zarr_consolidated_format": 1, "metadata": listed}} | found
    entries = {key.removesuffix(f"/{V3}"): _entry(found[key]) for key in listed if key != V3}
    return found | {V3: found[V3] | _inline(entries)}


def set_attributes(files: Files, name: str, attrs: Document) -> None:
    """Give a group exactly these attributes, also in consolidated metadata. It is made if need be."""
    top, node = node_at(files, ""), node_at(files, name)
    version = 3 if top is None else top.version
    documents = of_group(version, attrs)
    for file, document in documents.items():
        write_document(files, join(name, file), node.document | document if node and file == V3 else document)
    for group in (*ancestors(name), *([name] if version == 2 else [])):
        key = join(group, V3 if version == 3 else V2_CONSOLIDATED)
        within = name.removeprefix(group).lstrip("/")
        whole = document_at(files, key) or {}
        if not (holder := whole.get("consolidated_metadata") if version == 3 else whole):
            continue
        if version == 3:
            own = {within: _entry(documents[V3])}
        else:
            own = {join(within, file): document for file, document in documents.items()}
        holder["metadata"] = by_depth(holder["metadata"] | own)
        write_document(files, key, whole)


def _entry(document: Document) -> Document:
    """A node as consolidated metadata lists it, where a group's members stand beside it and not in it."""
    return document | _inline({}) if document["node_type"] == "group" else document


def _inline(entries: Document) -> Document:
    return {"consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": entries}}
