"""The flags that say how to open a command's input and where to save its output."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

import ndfold as nf
from ndfold.api.files import arrays_of, locations
from ndfold.cli.arguments import Parser, storage_option
from ndfold.cli.axes import Dimensions, detail_for
from ndfold.cli.messages import in_flags, worded_as
from ndfold.cli.terminal import note
from ndfold.execution import saving
from ndfold.execution.chunks import Chunking
from ndfold.execution.saving import Contents
from ndfold.storage import matching
from ndfold.storage.formats import Detail, model_folder, raw
from ndfold.storage.formats.dispatch import is_zarr_node
from ndfold.storage.formats.tables import stem
from ndfold.storage.globs import natural
from ndfold.storage.location import Location
from ndfold.storage.variables import Variable

INPUT = (
    "the path or URL of a .npy, .npz, safetensors, Zarr, HDF5, NetCDF, Parquet, Arrow, ND4J, .mtx or .tns "
    "file, a model's folder, or a glob in quotes."
)
INPUTS = f"{INPUT} Several files are joined into one."
OUTPUT = "a path or URL that ends in .npy, .zarr, .nc, .h5, .hdf5 or .safetensors"


class Tensor(NamedTuple):
    x: nf.Array
    dimensions: Dimensions  # None also if no flag asks for them


# argparse quotes the names of these in its errors.
def dtype(text: str) -> np.dtype[Any]:
    return np.dtype(text)


def lengths(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.split("[,x]", text))


def chunks(text: str) -> int | tuple[int, ...] | dict[str, int]:
    """One length for every axis, one for each, or some by the names of dimensions."""
    if "=" in text:
        return {name: int(n) for name, _, n in (part.rpartition("=") for part in text.split(","))}
    return found[0] if len(found := lengths(text)) == 1 else found


def add_opening(parser: Parser) -> None:
    group = parser.add_argument_group("how to open")
    group.add_argument(
        "--join-axis", metavar="N", type=int, help="join several files along this axis (default: 0)"
    )
    group.add_argument("--stack", action="store_true", help="join several files along a new axis")
    group.add_argument(
        "--no-decode",
        dest="decode",
        action="store_false",
        help="use the values as they are stored: do not unpack them, or turn fill values into NaN",
    )
    group.add_argument(
        "--raw",
        metavar="DTYPE",
        type=dtype,
        help="read a raw binary file of this dtype, such as float32 or '>i2'",
    )
    group.add_argument(
        "--shape",
        metavar="N,N",
        type=lengths,
        help="the shape of a --raw file, in which one length may be -1 (default: one axis)",
    )
    group.add_argument("--offset", metavar="BYTES", type=int, help="where the values start in a --raw file")
    group.add_argument(
        "--order", choices=["C", "F"], help="whether a --raw file is in C or Fortran order (default: C)"
    )
    group.add_argument(
        "--storage-option",
        metavar="KEY=VALUE",
        type=storage_option,
        action="append",
        default=[],
        help="an fsspec option for a URL, such as anon=true. VALUE is JSON or text (repeatable)",
    )


def add_saving(parser: Parser) -> None:
    group = parser.add_argument_group("how to save")
    group.add_argument("--out-name", metavar="NAME", help="the name to give the array in OUT")
    group.add_argument(
        "--chunks",
        metavar="N,N",
        type=chunks,
        help="the shape of a chunk in Zarr or NetCDF, such as 100,-1 or time=-1,lat=10. A -1 stands for a "
        "whole axis",
    )
    group.add_argument(
        "--shards",
        metavar="N,N",
        type=chunks,
        help="put several Zarr chunks in each file, in shards of this shape. Write it as for --chunks",
    )
    group.add_argument(
        "--overwrite", action="store_true", help="replace the array if it exists, and keep OUT's other arrays"
    )
    group.add_argument(
        "--replace",
        action="store_true",
        help="replace all of OUT, which removes its other arrays and its attributes",
    )
    group.add_argument(
        "--out-storage-option",
        metavar="KEY=VALUE",
        type=storage_option,
        action="append",
        help="an fsspec option for OUT, if it needs others than --storage-option gives (repeatable)",
    )


def add_exclude(parser: Parser) -> None:
    parser.add_argument(
        "--exclude",
        metavar="NAME",
        action="append",
        default=[],
        help="leave out this array or group, or those that match a pattern such as 'head.*' (repeatable)",
    )


def matched(names: Iterable[str], pattern: str) -> list[str]:
    """The names that match a pattern. A group's name matches everything in the group."""
    return [name for name in names if f"{name}/".startswith(f"{pattern}/") or fnmatchcase(name, pattern)]


def excluded(args: Namespace, names: Collection[str]) -> set[str]:
    return {name for pattern in args.exclude for name in matched(names, pattern)}


def check_exclusions(args: Namespace, names: Collection[str]) -> None:
    for pattern in args.exclude:
        if not matched(names, pattern):
            raise ValueError(f"--exclude {pattern} matches no member of {label(args.inputs)}.")


def label(paths: Sequence[str]) -> str:
    """What a message calls the input, with no credentials."""
    first = Location.of(paths[0]).label
    return first if len(paths) == 1 else f"{first} and {len(paths) - 1:,} more"


def places(args: Namespace, paths: Sequence[str]) -> list[Location]:
    return locations(paths, dict(args.storage_option))


def variable(
    args: Namespace, paths: Sequence[str], name: str | None, detail: Detail = Detail.DECODING
) -> Variable:
    _check(args, paths)
    if args.raw is None:
        return matching.variable(places(args, paths), name, args.join_axis or 0, args.stack, detail)
    layout = args.raw, args.shape, args.offset, args.order or "C"
    parts = [raw.array(each, *layout) for each in places(args, paths)]
    return Variable(parts, args.join_axis or 0, args.stack)


def variables(args: Namespace, paths: Sequence[str], detail: Detail = Detail.DECODING) -> matching.Variables:
    """Every member by name, as an array or as the reason why it is none."""
    if args.raw is not None:
        return {Location.of(paths[0]).stem: variable(args, paths, None)}
    _check(args, paths)
    return matching.variables(places(args, paths), args.join_axis or 0, args.stack, detail)


def one_array(args: Namespace, paths: Sequence[str], name: str | None) -> Tensor:
    found = variable(args, paths, name, detail_for(args))
    return Tensor(nf.Array(found.values(args.decode)), found.description.dimensions)


def members(args: Namespace, paths: Sequence[str]) -> tuple[dict[str, Tensor], list[ValueError]]:
    """Every numeric array by name, and why each other member is none."""
    arrays, refused = arrays_of(found := variables(args, paths, detail_for(args)), args.decode)
    described = {name: each.description for name, each in found.items() if isinstance(each, Variable)}
    return {name: Tensor(x, described[name].dimensions) for name, x in arrays.items()}, list(refused.values())


def chosen_arrays(args: Namespace, paths: Sequence[str]) -> dict[str, Tensor]:
    """The array that --name asks for, or else all those of a file or a folder. Notes what is left out."""
    if args.name is not None:
        return {args.name: one_array(args, paths, args.name)}
    if (
        len(paths) == 1
        and _is_plain_folder(paths[0])
        and not (_is_model(paths[0]) or _is_table(args, paths[0]))
    ):
        return _in_folder(args, paths[0])
    arrays, refused = members(args, paths)
    if not arrays:
        raise refused[0] if refused else ValueError(f"{label(paths)} holds no arrays.")
    for error in refused:
        note(f"left out: {in_flags(error)}")
    return arrays


def _is_plain_folder(path: str) -> bool:
    return os.path.isdir(path) and not is_zarr_node(path)


def _is_model(path: str) -> bool:
    """Whether weights stand beside their configuration, and are not just one of a folder's array files."""
    has_config = any(os.path.exists(os.path.join(path, name)) for name in model_folder.CONFIGS)
    return has_config and model_folder.holds_a_model(Location.of(path))


def _is_table(args: Namespace, path: str) -> bool:
    """Whether a folder stands for the Parquet files in it."""
    return not os.path.isdir(places(args, [path])[0].path)


def _in_folder(args: Namespace, folder: str) -> dict[str, Tensor]:
    """The arrays of each file or Zarr store directly in a folder, named after it."""
    tensors: dict[str, Tensor] = {}
    for entry in sorted(os.listdir(folder), key=natural):
        path = os.path.join(folder, entry)
        # A checkpoint's index would repeat the tensors of its shards.
        if entry.startswith(".") or entry.endswith(".index.json") or _is_plain_folder(path):
            continue
        try:
            arrays, refused = members(args, [path])
        except (ValueError, OSError) as error:
            note(f"left out: {in_flags(error)}")
            continue
        for reason in refused:
            note(f"left out: {in_flags(reason)}")
        lone = list(arrays) == [stem(Location.of(entry)).removesuffix(".zarr")]
        tensors |= {entry if lone else f"{entry}/{name}": x for name, x in arrays.items()}
    if not tensors:
        raise ValueError(f"{folder} is a folder with no array files directly in it.")
    return tensors


def _check(args: Namespace, paths: Sequence[str]) -> None:
    if args.raw is None and (args.shape, args.offset, args.order) != (None, None, None):
        raise ValueError("--shape, --offset and --order describe raw binary, which also needs --raw DTYPE.")
    if list(paths) == sorted(paths) != sorted(paths, key=natural):
        note("files are joined in the order given. To have 2 come before 10, put the glob in quotes.")


def output(args: Namespace) -> Location:
    return Location.of(args.output, dict(args.out_storage_option or args.storage_option))


def chunking(args: Namespace) -> Chunking:
    return Chunking(args.chunks, args.shards)


def write(args: Namespace, contents: Contents, replace: bool, lengths: Chunking) -> None:
    asked = lengths.for_each_rank(contents.shapes)
    with worded_as({"name": "--out-name"}):
        saving.save(contents, output(args), args.overwrite or args.replace, replace, asked, None)
