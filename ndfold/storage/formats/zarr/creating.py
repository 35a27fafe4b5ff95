"""New arrays: where they may go, and the metadata that they get."""

from __future__ import annotations

import json
import re
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.storage import MemoryStore

from ndfold.expr.dtypes import DType
from ndfold.storage.formats import WantedSparse, check_recordable, replacing
from ndfold.storage.formats.zarr import coo, publishing
from ndfold.storage.formats.zarr.arrays import Target
from ndfold.storage.formats.zarr.coding import described, layout_of
from ndfold.storage.formats.zarr.files import Files, files_at, join
from ndfold.storage.formats.zarr.nodes import (
    COMPLETE,
    COO,
    ID,
    OWN,
    V2_ARRAY,
    V2_DIMENSIONS,
    V3,
    Document,
    Node,
    ancestors,
    is_name,
    label_of,
    node_at,
    rooted,
)
from ndfold.storage.location import Location
from ndfold.storage.protocol import Stored, Wanted
from ndfold.storage.publish import already_exists

# Hidden files, metadata, chunks in either key encoding, and the library's unfinished writes.
_OF_AN_ARRAY = re.compile(rf"\..*|zarr\.json|{COMPLETE}|(c|\d+)(\.\d+)*|.*\.partial")


@contextmanager
def create(
    location: Location, arrays: Mapping[str | None, Wanted | WantedSparse], overwrite: bool
) -> Iterator[dict[str | None, Stored]]:
    root, inner = rooted(location)
    names = {given: join(inner, (given or "").strip("/")) for given in arrays}
    uses = Counter(names.values())
    for given, name in names.items():
        if (name or given) and not is_name(name):
            raise ValueError(f"{location.label}: {given or name!r} cannot be the name of a Zarr array.")
        if uses[name] > 1 or any(group in uses for group in ancestors(name)):
            raise ValueError(f"{location.label}: {name!r} would lie in or on another of the arrays.")
        check_recordable(arrays[given].dtype, location.label, "Zarr")
    publishing.recover(root)
    files = files_at(root)
    check = partial(_replaced, files, list(names.values()), overwrite)
    old, group = check(), node_at(files, "")
    kept = {
        name: _kept(old[name], arrays[given].dtype, label_of(files, name)) for given, name in names.items()
    }
    version = 3 if group is None else group.version
    plan = {
        name: _documents(wanted, name, version, old[name], kept[name]) if isinstance(wanted, Wanted) else {}
        for name, wanted in zip(names.values(), arrays.values(), strict=True)
    }
    with publishing.drafted(root, plan, check) as (drafts, scratch):
        for given, name in names.items():
            if isinstance(wanted := arrays[given], WantedSparse):  # its metadata waits for its count
                describe = partial(_documents, version=version, old=None, kept={})
                plan[name] = coo.written(wanted, drafts[name], scratch, describe, kept[name])
        yield {
            given: Target(
                drafts[name], described(plan[name][V3 if version == 3 else V2_ARRAY]), False, scratch
            )
            for given, name in names.items()
            if isinstance(arrays[given], Wanted)
        }


def _replaced(files: Files, names: list[str], overwrite: bool) -> dict[str, Node | None]:
    """The array that each new one replaces, if any. Nothing else may be in the way."""
    for group in sorted({group for name in names for group in ancestors(name)}):
        if (node := _node_or_nothing(files, group)) is not None and node.is_array:
            raise FileExistsError(f"{label_of(files, group)} is an array, so it cannot hold named arrays.")
    old = {name: _node_or_nothing(files, name) for name in names}
    for name, node in old.items():
        if node is not None and not node.is_array:
            raise FileExistsError(
                f"{label_of(files, name)} is a group. Say which array in it to save, by name=."
            )
        if node is not None and not overwrite:
            raise already_exists(label_of(files, name))
        if node is not None and (stranger := _stranger(files, name, node)):
            raise FileExistsError(
                f"{label_of(files, name)} holds {stranger!r}, which is no part of the array and would be "
                "lost with it. Move that out, or choose another name."
            )
    return old


def _kept(old: Node | None, dtype: DType, label: str) -> Document:
    """The attributes that pass to a new array from the one it replaces."""
    if old is None:
        return {}
    attrs = {key: value for key, value in old.xarray_attrs.items() if key not in (COO, V2_DIMENSIONS)}
    return {key: attrs[key] for key in replacing.kept(label, attrs, _dtype_of(old), dtype)}


def _dtype_of(node: Node) -> DType | None:
    with suppress(Exception):  # an array that cannot be read may still be replaced
        return layout_of(described(node.document)).dtype
    return None


def _stranger(files: Files, name: str, node: Node) -> str | None:
    own = [_OF_AN_ARRAY, *[coo.MEMBER] * node.is_sparse]
    return next((each for each in files.names(name) if not any(p.fullmatch(each) for p in own)), None)


def _node_or_nothing(files: Files, name: str) -> Node | None:
    if (node := node_at(files, name)) is not None:
        return node
    if files.read(name, 0, 1) is not None or any(not each.startswith(OWN) for each in files.names(name)):
        raise FileExistsError(
            f"{label_of(files, name)} exists and is no Zarr array, so ndfold will not replace it. "
            "Remove it, or choose another name."
        )
    return None


def _documents(
    wanted: Wanted, name: str, version: int, old: Node | None, kept: Document
) -> dict[str, Document]:
    """An array's metadata by file name, with the file that makes it an array last."""
    shape, dtype, _, chunks = wanted
    # The id tells two saves apart in a store that knows a file only by its content.
    attrs: Document = kept | {ID: uuid.uuid4().hex}
    # xarray refuses a whole group if one member's axes have no names.
    dimensions = [f"{name.rpartition('/')[2]}_dim_{k}" for k in range(len(shape))] if name else None
    if old is not None and old.dimensions and old.document.get("shape") == list(shape):
        dimensions = old.dimensions
    settings: dict[str, Any] = {"fill_value": np.nan if dtype.kind == "f" else None, "attributes": attrs}
    if version == 3:
        codec = {"name": "zstd", "configuration": {"level": 0, "checksum": True}}
        settings |= {"zarr_format": 3, "compressors": codec, "dimension_names": dimensions}
    else:
        if dimensions is not None:
            attrs[V2_DIMENSIONS] = dimensions
        settings["fill_value"] = attrs.pop("_FillValue", settings["fill_value"])
        settings |= {"zarr_format": 2, "compressors": {"id": "zstd", "level": 0}, "order": "C"}
    held: dict[str, Any] = {}
    zarr.create_array(MemoryStore(held), shape=shape, dtype=dtype, chunks=chunks, **settings)
    mark = {COMPLETE: {ID: attrs[ID], "lengths": list(shape)}}
    return mark | {file: json.loads(held[file].to_bytes()) for file in sorted(held, key=V2_ARRAY.__eq__)}
