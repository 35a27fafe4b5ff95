"""The metadata that a new array gets: its own by default, or the layout of the array that it replaces."""

from __future__ import annotations

import json
import math
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import zarr
from zarr.codecs import TransposeCodec
from zarr.storage import MemoryStore, StorePath

from ndfold.ir.indexing import Shape
from ndfold.storage.formats import cf
from ndfold.storage.formats.text import STRINGS
from ndfold.storage.formats.zarr.attributes import TYPES, encoded, made_up_dimensions
from ndfold.storage.formats.zarr.nodes import (
    COMPLETE,
    ID,
    V2_ARRAY,
    V2_ATTRS,
    V2_DIMENSIONS,
    V2_GROUP,
    V3,
    Document,
    Node,
)
from ndfold.storage.protocol import ArraySpec

Documents = dict[str, Document]  # by file name, with the file that makes the folder a node last

_LOSSLESS = {"zstd", "blosc", "gzip", "zlib", "lz4", "bz2", "lzma", "crc32c"}
# An old array's files are kept in shape unless that would make very many small ones.
_MANY_FILES = 1000
_SMALL_FILE = 2**18


def of_group(version: int, attrs: Document) -> Documents:
    if version == 2:
        return {V2_ATTRS: attrs, V2_GROUP: {"zarr_format": 2}}
    return {V3: {"zarr_format": 3, "node_type": "group", "attributes": attrs}}


def of_array(
    wanted: ArraySpec,
    name: str,
    version: int,
    old: Node | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> Documents:
    shape, dtype, own = wanted.shape, wanted.dtype, dict(attrs or {})
    dimensions = _dimensions(wanted, name, old)
    zstd = {"name": "zstd", "configuration": {"level": 0, "checksum": True}}
    settings: dict[str, Any] = {
        "chunks": wanted.chunks,
        "compressors": zstd if version == 3 else {"id": "zstd", "level": 0},
        "fill_value": np.nan if dtype.kind == "f" else None,
        **({"dimension_names": dimensions} if version == 3 else {"order": "C"}),
        **({} if old is None or old.version != version else _layout(old, wanted, dimensions is not None)),
    }
    if wanted.shards is not None:
        settings |= {"chunks": wanted.chunks, "shards": wanted.shards}
    if (given := wanted.origin.given) is not None and (fill := cf.implied_fill(given, dtype)) is not None:
        settings["fill_value"] = fill
    if version == 2 and dimensions is not None:
        if (sentinels := cf.sentinels_in(own.pop("_FillValue", None))) and wanted.text is None:
            settings["fill_value"] = sentinels[0].astype(dtype)  # where xarray looks for it
        own[V2_DIMENSIONS] = dimensions
    # The id tells two saves apart in a store that knows a file only by its content.
    written, mark = encoded(own, name, dtype), dict[str, Any](lengths=list(shape))
    is_variable = given is not None and given.dimensions is not None
    if is_variable or dimensions not in (None, made_up_dimensions(name, len(shape))):
        mark |= {"save": uuid.uuid4().hex, TYPES: written.pop(TYPES, None)}
    else:
        mark[ID] = written[ID] = uuid.uuid4().hex
    contents: dict[str, Any] = {}
    store = MemoryStore(contents)
    settings |= {"dtype": str if dtype == STRINGS else dtype, "zarr_format": version}
    zarr.create_array(store, shape=shape, attributes=written, **settings)
    return {COMPLETE: mark} | {
        file: json.loads(contents[file].to_bytes()) for file in sorted(contents, key=V2_ARRAY.__eq__)
    }


def _dimensions(wanted: ArraySpec, name: str, old: Node | None) -> list[str] | None:
    """The names of a new array's axes. xarray opens a group only if all its arrays have them."""
    given, made_up = wanted.origin.given, made_up_dimensions(name, len(wanted.shape))
    if given is not None and given.dimensions is not None:
        return [own or other for own, other in zip(given.dimensions, made_up, strict=True)]
    needs_decoding = False
    if given is not None and (given.convention == "netcdf" or any(key in given.attrs for key in cf.DECODING)):
        if given.convention is None:  # those attributes were not applied before, and must not be now
            return None
        needs_decoding = True
    if old is not None and old.dimensions and old.document.get("shape") == list(wanted.shape):
        return list(old.dimensions)
    is_named = bool(name) and (old is None or old.dimensions is not None or old.is_sparse)
    return made_up if is_named or needs_decoding else None


def _layout(old: Node, wanted: ArraySpec, has_dimensions: bool) -> dict[str, Any]:
    """How the old array lies in its files, as far as that suits the new one and loses no bit."""
    array = None
    with suppress(Exception):  # an array that cannot be read may still be replaced
        array = zarr.Array.from_dict(StorePath(MemoryStore()), old.document)
    if array is None:
        return {}
    metadata: Any = array.metadata
    found: dict[str, Any] = {}
    if old.version == 2:
        found["chunk_key_encoding"] = {"name": "v2", "separator": metadata.dimension_separator}
        found["order"] = metadata.order
        names = [each.codec_id for each in array.compressors]  # type: ignore[union-attr]
        compressors: list[Any] = list(array.compressors)
    else:
        found["chunk_key_encoding"] = metadata.chunk_key_encoding
        compressors = [each.to_dict() for each in array.compressors]  # type: ignore[union-attr]
        names = [each["name"] for each in compressors]
        for each in compressors:
            if each["name"] == "blosc":
                each["configuration"]["typesize"] = wanted.dtype.itemsize
    if _LOSSLESS.issuperset(names):
        found["compressors"] = compressors or None
    # In version 2, xarray takes the fill value of an array with dimensions to mean a missing value.
    if array.dtype == wanted.dtype and (old.version == 3 or not has_dimensions):
        found["fill_value"] = array.fill_value
    if array.ndim == len(wanted.shape) > 0:
        found |= _files(array, wanted)
        if old.version == 3:
            found["filters"] = [each for each in array.filters if isinstance(each, TransposeCodec)]
    return found


def _files(old: zarr.Array[Any], wanted: ArraySpec) -> dict[str, Any]:
    """The old array's chunks and shards, if they suit. Shards grow to hold the user's chunks whole."""
    chunks = wanted.chunks if wanted.chunks_chosen else old.chunks
    file = chunks
    if old.shards is not None:
        file = tuple(-(-n // k) * k for n, k in zip(old.shards, chunks, strict=True))
    count, before = _count(wanted.shape, file), _count(old.shape, old.shards or old.chunks)
    if 0 in file or (
        count > max(_MANY_FILES, 2 * before) and math.prod(file) * wanted.dtype.itemsize < _SMALL_FILE
    ):
        return {}
    if old.shards is None:
        return {"chunks": chunks}
    sharding: Any = old.metadata.codecs[0]  # type: ignore[union-attr]
    return {"chunks": chunks, "shards": {"shape": file, "index_location": sharding.index_location}}


def _count(shape: Shape, file: Shape) -> int:
    return math.prod(-(-n // max(k, 1)) for n, k in zip(shape, file, strict=True))
