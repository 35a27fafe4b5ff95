"""A Hugging Face model: a folder with its weights as safetensors, beside its configuration and tokenizer."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from ndfold.errors import FormatError
from ndfold.storage.blobs import Blob, blob_at
from ndfold.storage.drafts import work_folder
from ndfold.storage.formats import Groups, Members, OpenRequest, checkpoint, safetensors
from ndfold.storage.location import Location, hidden_beside, naming
from ndfold.storage.publish import already_exists, existing
from ndfold.system import flush, rename, with_slashes

_INDEX = ".index.json"
# The names that transformers, diffusers and PEFT look for, in their order.
WEIGHTS = tuple(
    f"{stem}.safetensors{end}"
    for stem in ("model", "diffusion_pytorch_model", "adapter_model")
    for end in ("", _INDEX)
)
_PICKLED = ("pytorch_model.bin", f"pytorch_model.bin{_INDEX}")
# The weights, in these formats and in others. A copy of those would not have been converted.
# A shard's number or a variant such as ".fp16" may follow. Any other ending is that of other weights.
_ALL_WEIGHTS = re.compile(
    r"(onnx|openvino|coreml|original)/.*|[^/]*\.(gguf|onnx|onnx_data|tflite)"
    r"|((diffusion_)?pytorch_|tf_|flax_|rust_|adapter_)?(model|consolidated)((\.|-\d)[^/]*)?"
    r"\.(safetensors|bin|pth|h5|msgpack|ot)(\.index(\.\w+)?\.json)?"
)
_CONFIG = "config.json"
CONFIGS = (_CONFIG, "adapter_config.json")
_DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers has used both


def weights_in(folder: Location) -> Location | None:
    """The file of a model's weights, or their index. None if the folder has neither."""
    return next((folder.child(name) for name in WEIGHTS if _has(folder, name)), None)


def holds_a_model(folder: Location) -> bool:
    return any(_has(folder, name) for name in (*WEIGHTS, *_PICKLED))


def _has(folder: Location, name: str) -> bool:
    place = folder.child(name)
    return os.path.lexists(place.path) if place.is_local else existing(place) is not None


def _weights(folder: Location) -> tuple[Any, Blob, Location]:
    """The module that reads a model's weights, their file, and where that is."""
    if (place := weights_in(folder)) is None:
        raise FormatError(
            f"{folder.label} has its weights only as a PyTorch pickle, which ndfold never loads. "
            "Fetch the model's safetensors files."
        )
    return checkpoint if place.name.endswith(_INDEX) else safetensors, blob_at(place), place


def members(request: OpenRequest) -> Members:
    module, blob, place = _weights(request.location)
    found: Members = module.members(blob, request._replace(location=place))
    return found


def groups(request: OpenRequest) -> Groups:
    module, blob, place = _weights(request.location)
    found: Groups = module.groups(blob, request._replace(location=place))
    return found


class Shard(NamedTuple):
    tensors: list[str]
    metadata: dict[str, Any]


class Model(NamedTuple):
    """What a model's folder holds. Files are named by their paths within it."""

    folder: Location
    weights: str
    listing: dict[str, Any] | None  # the index of its shards, if it has one
    shards: dict[str, Shard]
    others: list[str]  # the files that go along with the weights

    @classmethod
    def at(cls, folder: Location) -> Model:
        module, blob, place = _weights(folder)
        index = checkpoint.index_in(blob) if module is checkpoint else None
        shard_of, shards = dict[str, str]() if index is None else index["weight_map"], {}
        for name in [place.name] if index is None else dict.fromkeys(shard_of.values()):
            shard, request = checkpoint.shard_at(place, name), OpenRequest(folder.child(name))
            tensors = [
                each for each in safetensors.members(shard, request) if shard_of.get(each, name) == name
            ]
            shards[name] = Shard(tensors, safetensors.groups(shard, request)[""])
        others = [
            name
            for name in _files_in(folder)
            if name not in shards and not _repeats(name, place.name) and not _is_private(name)
        ]
        return cls(folder, place.name, index, shards, others)


def _repeats(name: str, weights: str) -> bool:
    """Whether a file has these weights in another form. An adapter beside its model has its own."""
    is_another = name.startswith("adapter_") and not weights.startswith("adapter_")
    return bool(_ALL_WEIGHTS.fullmatch(name)) and not is_another


def _is_private(name: str) -> bool:
    """Whether a file is what Git, a download or a write keeps for itself."""
    *folders, own = name.split("/")
    return own == ".git" or any(each.startswith(".") for each in folders)


def _files_in(folder: Location) -> list[str]:
    if not folder.is_local:
        filesystem, root = folder.filesystem()
        with folder.reporting():
            names = [path.removeprefix(f"{root}/") for path in filesystem.find(root)]
        # An object store takes any key, and these would lead out of a folder.
        return sorted(name for name in names if not {"", ".", ".."} & set(name.split("/")))

    def fail(error: OSError) -> None:
        raise error

    walk = os.walk(folder.path, onerror=fail, followlinks=True)
    return sorted(
        with_slashes(os.path.relpath(os.path.join(top, name), folder.path))
        for top, _, own in walk
        for name in own
    )


def write_index(model: Model, shards: Collection[str], draft: Location) -> None:
    """Give the shards in a draft an index like the model's, with their own tensors and totals."""
    if model.listing is None:
        return
    entries = {shard: safetensors.entries(blob_at(draft.child(shard))) for shard in shards}
    shard_of = {name: shard for shard, tensors in entries.items() for name in tensors}
    tensors = [tensor for each in entries.values() for tensor in each.values()]
    about = dict(found) if isinstance(found := model.listing.get("metadata"), dict) else {}
    about["total_size"] = sum(tensor.nbytes for tensor in tensors)
    if "total_parameters" in about and shard_of.keys() < model.listing["weight_map"].keys():
        about["total_parameters"] = sum(math.prod(tensor.shape) for tensor in tensors)
    index = model.listing | {"metadata": about, "weight_map": dict(sorted(shard_of.items()))}
    _write_json(index, draft.child(model.weights))


def copy_others(model: Model, draft: Location, dtype: str | None) -> None:
    """Copy the files that go with the weights. The configuration is told of their new `dtype`, if any."""
    for name in model.others:
        blob, place = blob_at(model.folder.child(name)), made_room(draft, name)
        with blob.stream() as source:
            if name == _CONFIG and dtype is not None:
                try:
                    config = json.load(source)
                except ValueError as error:
                    raise FormatError(f"{blob.label} is damaged ({error}).") from None
                _write_json(_retyped(config, dtype), place)
                continue
            with naming(place.label), open(place.path, "xb") as copy:
                shutil.copyfileobj(source, copy, blob.staging_bytes)


def _retyped(config: Any, dtype: str) -> Any:
    """A configuration that names a new dtype, as do those of the models within it, such as "text_config"."""
    if not isinstance(config, Mapping):
        return config
    own = {key: dtype for key in _DTYPE_KEYS if isinstance(config.get(key), str)}
    within = {key: _retyped(each, dtype) for key, each in config.items() if key.endswith("_config")}
    return {**config, **own, **within}


def _write_json(document: Any, place: Location) -> None:
    with naming(place.label), open(place.path, "w", encoding="ascii", newline="\n") as file:
        file.write(json.dumps(document, indent=2) + "\n")


def made_room(draft: Location, name: str) -> Location:
    place = draft.child(name)
    os.makedirs(os.path.dirname(place.path), exist_ok=True)
    return place


@contextmanager
def published(target: Location, others: Collection[str], overwrite: bool) -> Iterator[Location]:
    """A folder in which to draft a model that has these other files. It appears when the block succeeds."""
    if not target.is_local:
        raise ValueError(
            f"{target.label}: a folder cannot appear whole in a remote store. Write it to a path instead."
        )
    _is_replaced(target, others, overwrite)
    with work_folder(target.path, target.label) as folder:
        os.mkdir(draft := os.path.join(folder, "draft"))
        yield Location(draft, target.label)
        for top, _, names in os.walk(draft):
            for path in (*(os.path.join(top, name) for name in names), top):
                flush(path)
        # The old model waits outside the work folder, which the next write would clear if this one is killed.
        aside = hidden_beside(target.path, f"{uuid.uuid4().hex[:8]}.old")
        with naming(target.label):
            try:
                if _is_replaced(target, others, overwrite):
                    shutil.copymode(target.path, draft)
                    rename(target.path, aside)
                with suppress(FileNotFoundError):
                    os.rmdir(target.path)  # Windows renames nothing onto a folder, even an empty one
                rename(draft, target.path)
            finally:
                if os.path.isdir(aside):
                    is_published = not os.path.isdir(draft)
                    rename(aside, os.path.join(folder, "old") if is_published else target.path)
        flush(os.path.dirname(target.path))


def _is_replaced(target: Location, others: Collection[str], overwrite: bool) -> bool:
    """Whether there is a model to replace. It raises unless that is allowed, and loses nothing else."""
    if not os.path.lexists(target.path) or (os.path.isdir(target.path) and not os.listdir(target.path)):
        return False
    if not os.path.isdir(target.path) or weights_in(target) is None:
        raise FileExistsError(f"{target.label} exists and is not a model's folder. Choose another name.")
    if not overwrite:
        raise already_exists(target.label)
    old = Model.at(target)
    if lost := sorted(set(_files_in(target)) - {*others, *old.shards, old.weights}):
        raise FileExistsError(
            f"{target.child(lost[0]).label} would be lost, since the new model has no such file. "
            "Move it away, or choose another folder."
        )
    return True
