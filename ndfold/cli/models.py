"""Converting a model's folder into another, shard for shard."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Mapping

from ndfold.cli import files
from ndfold.cli.terminal import note
from ndfold.execution import saving
from ndfold.execution.saving import Contents
from ndfold.ir.node import Expr
from ndfold.storage.formats import Opaque, OpenRequest, dispatch, model_folder
from ndfold.storage.formats.model_folder import Model
from ndfold.storage.formats.text import Text
from ndfold.storage.remote import pinned

_LOADED_AS = ("float16", "bfloat16", "float32", "float64")  # the dtypes that a configuration can ask for
# Whoever ends OUT in one of these wants a file. A model's name may have any other, as "Llama-3.1" has.
_FILE_SUFFIXES = (".bin", ".ckpt", ".gguf", ".npz", ".onnx", ".parquet", ".pt", ".pth", ".safetensor", ".zip")


def source(args: Namespace) -> Model | None:
    """The model to convert, if IN is a model's folder and OUT asks for no other format."""
    if dispatch.asks_for(files.output(args)) or any(
        each is not None for each in (args.name, args.out_name, args.raw)
    ):
        return None
    folder, *others = map(pinned, files.places(args, args.inputs))
    if others or files.output(args).suffix in _FILE_SUFFIXES:
        return None
    if dispatch.format_of(folder) != "model_folder":
        dispatch.members(OpenRequest(folder))  # if IN does not open, that is the first thing to report
        return None
    model, inside = Model.at(folder), files.output(args).child("").path
    if not folder.child("").path.startswith(inside):  # then OUT may lie within IN, and is no part of it
        return model._replace(others=[n for n in model.others if not folder.child(n).path.startswith(inside)])
    return model


def write(args: Namespace, model: Model, tensors: Mapping[str, Expr | Opaque | Text]) -> None:
    excluded = files.excluded(args, model.others)
    model = model._replace(others=[name for name in model.others if name not in excluded])
    contents = {
        name: Contents(
            {each: tensors[each] for each in shard.tensors if each in tensors}, {}, {"": shard.metadata}
        )
        for name, shard in model.shards.items()
        if tensors.keys() & shard.tensors
    }
    dtype = str(args.dtype) if str(args.dtype) in _LOADED_AS and not args.cast else None
    is_here = os.path.isdir(path := files.output(args).path) and os.path.samefile(path, os.curdir)
    with model_folder.published(files.output(args), model.others, args.overwrite or args.replace) as draft:
        model_folder.copy_others(model, draft, dtype)
        for name, shard in contents.items():
            saving.save(shard, model_folder.made_room(draft, name), False, False, files.chunking(args), None)
        model_folder.write_index(model, contents, draft)
    if is_here:
        note("the current folder was replaced by a new one. To see its files, run: cd .")
