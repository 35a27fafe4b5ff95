"""A checkpoint in several safetensors files, opened by the JSON index that says which holds what."""

from __future__ import annotations

import json
import re
from typing import Any

from ndfold.errors import FormatError
from ndfold.storage.blobs import Blob, blob_at
from ndfold.storage.formats import Groups, Members, OpenRequest, safetensors
from ndfold.storage.formats.lookup import find_name
from ndfold.storage.location import Location
from ndfold.storage.remote.waiting import for_each

MAX_INDEX = safetensors.MAX_HEADER  # it names the tensors that a header would
# What leads elsewhere in a path or a URL: a root, a home, a parent, a protocol, an escape or a query.
_LEAVES = re.compile(r"^[/~]|(^|/)\.\.(/|$)|[\\:%?#]")


def members(blob: Blob, request: OpenRequest) -> Members:
    shard_of = _weight_map(blob)
    names = list(shard_of) if request.name is None else [find_name(shard_of, request.name, blob.label)]
    needed = dict.fromkeys(shard_of[name] for name in names)
    found = for_each(
        lambda each: safetensors.members(shard_at(request.location, each), request),
        needed,
        [request.location],
    )
    shards = dict(zip(needed, found, strict=True))
    for name in names:
        if name not in shards[shard_of[name]]:
            raise FormatError(
                f"{blob.label} says that {name!r} is in {shard_of[name]}, which has no such tensor."
            )
    listed = {name: shards[shard_of[name]][name] for name in names}
    # Loaders take all that a shard holds, whether the index names it or not.
    return listed | {n: each for shard in shards.values() for n, each in shard.items() if n not in shard_of}


def groups(blob: Blob, request: OpenRequest) -> Groups:
    """The metadata of all the shards together."""
    shards = (
        shard_at(request.location, shard_name) for shard_name in dict.fromkeys(_weight_map(blob).values())
    )
    return {"": dict(pair for shard in shards for pair in safetensors.groups(shard, request)[""].items())}


def _weight_map(blob: Blob) -> dict[str, str]:
    return dict(index_in(blob)["weight_map"])


def index_in(blob: Blob) -> dict[str, Any]:
    refusal = f"{blob.label} is not the index of a checkpoint, such as model.safetensors.index.json"
    if blob.size > MAX_INDEX:
        raise FormatError(f"{refusal}: it is larger than the limit of {MAX_INDEX:,} bytes.")
    with blob.stream() as file:
        text = file.read(blob.size)
    try:
        index = json.loads(text, object_pairs_hook=safetensors.without_repeats)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{refusal}: its JSON is damaged ({error}).") from None
    match index:
        case {"weight_map": dict(shard_of)} if all(
            isinstance(shard_name, str) for shard_name in shard_of.values()
        ):
            return dict(index)
    raise FormatError(f'{refusal}: it has no "weight_map" from names of tensors to names of files.')


def shard_at(index: Location, name: str) -> Blob:
    owner = f"{index.label}: the shard {name[:200]!r}"
    if _LEAVES.search(name) or not name.isprintable():
        raise FormatError(f"{owner} is not a plain name within the index's folder.")
    location = index.sibling(name)
    if location.suffix in (".bin", ".pt", ".pth"):
        raise FormatError(
            f"{owner} is a PyTorch pickle, which ndfold never loads. Use the safetensors files."
        )
    try:
        return blob_at(location)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise FormatError(f"{owner} is missing. Fetch it into the index's folder.") from None
