"""The metadata of arrays and groups."""

from __future__ import annotations

import json
import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from ndfold.errors import FormatError
from ndfold.storage.formats.zarr.files import Files, below, files_at, join
from ndfold.storage.location import Location

Document = dict[str, Any]

V3, V2_ARRAY, V2_GROUP, V2_ATTRS, V2_CONSOLIDATED = "zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata"
OWN = ".ndfold"  # begins the name of whatever ndfold keeps inside a store
ID = "ndfold_id"  # an attribute, which differs for each save
# A file in an array: which save wrote every chunk, and within what lengths. An attribute would not
# do, because programs copy those to other arrays. xarray shows every attribute of a dataset's variable,
# so there this file alone holds the save's id and the dtypes of the attributes.
COMPLETE = "ndfold_complete"
COO = "ndfold_coo"  # an attribute of a group that is one sparse array
V2_DIMENSIONS = "_ARRAY_DIMENSIONS"


class Node(NamedTuple):
    file: str
    document: Document
    attrs: Document

    @property
    def version(self) -> int:
        return 3 if self.file == V3 else 2

    @property
    def is_array(self) -> bool:
        return self.file == V2_ARRAY or self.document.get("node_type") == "array" or self.is_sparse

    @property
    def is_sparse(self) -> bool:
        return COO in self.attrs

    @property
    def holds_no_numbers(self) -> bool:
        """Whether its dtype is one of text, times or records."""
        dtype = self.document.get("data_type", self.document.get("dtype"))
        return isinstance(dtype, dict | list) or bool(re.match(r"string|bytes|[<>|][MmOSUV]", str(dtype)))

    @property
    def dimensions(self) -> Any:
        """The names that xarray gives the axes, or None."""
        return self.document.get("dimension_names") if self.file == V3 else self.attrs.get(V2_DIMENSIONS)

    @property
    def xarray_attrs(self) -> Document:
        """The attributes, with the fill value of version 2, which xarray takes to mean a missing value."""
        fill = self.document.get("fill_value") if self.version == 2 and self.dimensions is not None else None
        return self.attrs if fill is None else self.attrs | {"_FillValue": fill}


def document_at(files: Files, key: str) -> Document | None:
    data = files.read(key)
    if data is None:
        return None
    try:
        document = json.loads(data)
        if isinstance(document, dict) and isinstance(document.get("attributes") or {}, dict):
            return document
        raise ValueError("it is not a JSON object of the expected kind")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{files.location.child(key).label} is damaged ({error}).") from None


def write_document(files: Files, key: str, document: Document) -> None:
    files.write(key, json.dumps(document, indent=2).encode())


def prefetch_nodes(files: Files, names: Iterable[str], version: int | None = None) -> None:
    """Begin to get the metadata of some nodes, which is most likely of this version."""
    own = [V3, COMPLETE, *([] if version == 3 else [V2_ARRAY, V2_ATTRS]), *([] if version else [V2_GROUP])]
    files.prefetch(join(name, file) for name in names for file in own)


def node_at(files: Files, name: str, needs_attrs: bool = True) -> Node | None:
    refusal = None
    for file in (V3, V2_ARRAY, V2_GROUP):
        try:
            document = document_at(files, key := join(name, file))
        except PermissionError as error:  # which is some servers' answer for a key that they do not have
            refusal = refusal or error
            continue
        if document is None:
            continue
        if refusal and not files.hides(key):
            break
        attrs = document.get("attributes")
        if file != V3:
            attrs = _optional(files, join(name, V2_ATTRS), key) if needs_attrs else None
        return Node(file, document, attrs or {})
    if refusal:
        raise refusal
    return None


def _optional(files: Files, key: str, present: str) -> Document | None:
    """A document that need not exist, beside the key `present`, which does."""
    try:
        return document_at(files, key)
    except PermissionError:
        if not files.hides(present):
            raise
        files.location.check_refusal_means_absent(key)
        return None


def mark_of(files: Files, node: Node) -> Document:
    """What ndfold recorded as it saved an array, which is nothing if another program wrote it."""
    if ID in node.attrs or node.dimensions is not None:
        # S3 refuses an absent key to those who may not list.
        with suppress(PermissionError, FormatError):
            if (mark := document_at(files, COMPLETE)) and mark.get(ID) == node.attrs.get(ID):
                return mark
    return {}


def is_complete(mark: Document, node: Node) -> bool:
    return bool(mark.get("lengths") == node.document["shape"])


def is_name(name: str) -> bool:
    """Whether a name stays inside its group, and clear of the files that describe one."""
    reserved = ("", ".", "..", V3, V2_ARRAY, V2_GROUP, V2_ATTRS, V2_CONSOLIDATED)
    return not any(part in reserved or part.startswith(OWN) for part in re.split(r"[/\\]", name))


def ancestors(name: str) -> list[str]:
    """The groups that hold a member, outermost first."""
    parts = name.split("/") if name else []
    return ["/".join(parts[:n]) for n in range(len(parts))]


def rooted(location: Location) -> tuple[Location, str]:
    """The store that a path such as ``run.zarr/a/b`` lies in, and its name there."""
    if location.is_web or location.is_archived:  # nothing is saved there, so the root does not matter
        return location, ""
    ends = [match.end() for match in re.finditer(r"\.zarr(?=/|$)", location.path, re.IGNORECASE)]
    for end in ends:
        name = location.path[end + 1 :]
        label = location.label.rstrip("/").removesuffix(f"/{name}") if name else location.label
        root = replace(location, path=location.path[:end], label=label)
        if end == ends[-1] or node_at(files_at(root), "") is not None:
            return root, name
    return location, ""


def register(files: Files, name: str, version: int, documents: dict[str, Document]) -> None:
    """Make the groups above an array, and set or drop its entry in their consolidated metadata."""
    groups = ancestors(name)
    for group in groups:
        if node_at(files, group) is None:
            empty = {"node_type": "group", "attributes": {}} if version == 3 else {}
            write_document(
                files, join(group, V3 if version == 3 else V2_GROUP), {"zarr_format": version, **empty}
            )
    for group in groups:
        _consolidate(files, group, name.removeprefix(group).lstrip("/"), version, documents)


def _consolidate(files: Files, group: str, name: str, version: int, documents: dict[str, Document]) -> None:
    key = join(group, V3 if version == 3 else V2_CONSOLIDATED)
    whole = document_at(files, key) or {}
    holder = whole.get("consolidated_metadata") if version == 3 else whole
    if not holder:
        return

    def entry(member: str, file: str) -> str:
        return join(member, posixpath.dirname(file)) if version == 3 else join(member, file)

    entries = holder["metadata"]
    for old in [each for each in entries if f"{each}/".startswith(f"{name}/")]:
        del entries[old]
    entries.update(
        {entry(name, file): each for file, each in documents.items() if not file.endswith(COMPLETE)}
    )
    for between in ancestors(name)[1:]:
        if (node := node_at(files, join(group, between))) is not None:
            inline = {"consolidated_metadata": {**holder, "metadata": {}}} if version == 3 else {}
            entries.setdefault(entry(between, node.file), node.document | inline)
    holder["metadata"] = by_depth(entries)
    write_document(files, key, whole)


def by_depth(entries: Document) -> Document:
    """Consolidated metadata in the order that zarr expects, with the members of each group together."""
    return {key: entries[key] for key in sorted(entries, key=lambda key: (key.count("/"), key))}


def label_of(files: Files, name: str) -> str:
    return below(files.location, name).label
