"""Copy arrays into another format, chunk shape or dtype."""

from __future__ import annotations

import posixpath
import shlex
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.array import expression
from ndfold.cli import casting, combining, files, merging, models, stacks
from ndfold.cli.arguments import Parser, add_settings
from ndfold.cli.messages import in_flags
from ndfold.cli.terminal import note
from ndfold.errors import FormatError
from ndfold.execution.saving import Contents
from ndfold.ir.node import Expr
from ndfold.storage import matching
from ndfold.storage.comparing import agreed
from ndfold.storage.formats import (
    Detail,
    Groups,
    Opaque,
    OpaqueTensor,
    cf,
    compressed_sparse,
    dispatch,
    replacing,
)
from ndfold.storage.formats.dispatch import WITH_ATTRIBUTES
from ndfold.storage.formats.model_folder import Model
from ndfold.storage.formats.text import Text, TextError, without_numpy_times
from ndfold.storage.matching import Variables
from ndfold.storage.protocol import Description
from ndfold.storage.variables import Variable

_NAMED = 10  # members that a message lists
_POSITIONS = ("indices", "indptr", "shape")  # the members of a sparse matrix that say where its values are


_EPILOG = """\
The copy keeps the stored values, their packing, attributes, dimension names
and metadata, as far as the format of OUT can hold them. If the command is
interrupted, it leaves no partly written OUT.

examples:
  ndfold convert 'part*.npy' whole.zarr
  ndfold convert 'tas_*.nc' tas.zarr --chunks time=-1,lat=10
  ndfold convert fp32.safetensors bf16.safetensors --dtype bfloat16
"""


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s IN [IN ...] OUT [options]"
    parser.epilog = _EPILOG
    parser.add_argument("inputs", metavar="IN", nargs="+", help=files.INPUTS)
    parser.add_argument(
        "output",
        metavar="OUT",
        help=f"{files.OUTPUT}. If IN is a model's folder, any other name makes a new model folder.",
    )
    parser.add_argument("--name", metavar="NAME", help="copy only this array (default: everything in IN)")
    files.add_exclude(parser)
    parser.add_argument(
        "--dtype",
        type=files.dtype,
        help="cast to this dtype, and fail if a value does not fit. If IN has several arrays, only "
        "those of the same kind are cast, so bfloat16 leaves integers alone",
    )
    parser.add_argument(
        "--cast",
        metavar="NAME",
        action="append",
        default=[],
        help="apply --dtype only to this array, or to those that match this pattern (repeatable)",
    )
    files.add_opening(parser)
    files.add_saving(parser)
    add_settings(parser)


def run(args: Namespace) -> None:
    if args.cast and args.dtype is None:
        raise ValueError("--cast names the arrays that --dtype casts, so it needs --dtype.")
    if (model := models.source(args)) is not None:
        return _convert_model(args, model)
    kind = dispatch.written_as(files.output(args))
    if kind in WITH_ATTRIBUTES and args.name is args.out_name is None and combining.may_combine(args):
        _convert_dataset(args, kind)
    else:
        _convert(args, kind, _found(args))


def _convert_model(args: Namespace, model: Model) -> None:
    found = matching.variables([model.folder], detail=Detail.COPYING)
    arrays, others = _members(args, "safetensors", found, model.others)
    cast = _cast(args, arrays, others)
    with _copies(args, "safetensors", arrays, cast) as copies:
        models.write(args, model, {name: values for name, (values, _) in copies.items()} | others)


def _convert_dataset(args: Namespace, kind: str) -> None:
    """Files that lie end to end are copied as they are stored, which needs no xarray. Others are combined."""
    found: Variables | ValueError
    try:
        found = matching.variables(files.places(args, args.inputs), detail=Detail.COPYING)
        is_in_order = combining.lie_in_order(args, found)
    except ValueError as error:
        found, is_in_order = error, False
    if is_in_order and not isinstance(found, ValueError):
        return _convert(args, kind, found)
    try:
        dataset = combining.opened(args)
    except (ValueError, ImportError) as refusal:
        try:
            _members(args, kind, found := _found(args))
        except ValueError as error:
            problem = in_flags(refusal)
            if (other := in_flags(error)) != problem:
                problem += f" Nor can the files be joined in the order given: {other}"
            raise ValueError(problem) from None
        note(f"the files are joined in the order given, and not by their coordinates. {in_flags(refusal)}")
        return _convert(args, kind, found)
    combining.convert(args, dataset)


def _found(args: Namespace) -> Variables:
    """The members of the input, or the one that --name gives."""
    if args.name is None:
        return files.variables(args, args.inputs, Detail.COPYING)
    try:
        return {args.name: files.variable(args, args.inputs, args.name, Detail.COPYING)}
    except (OpaqueTensor, TextError) as error:
        if len(files.places(args, args.inputs)) > 1:
            raise
        return {args.name: error}


def _convert(args: Namespace, kind: str, found: Variables) -> None:
    arrays, others = _members(args, kind, found)
    cast = _cast(args, arrays, others)
    groups = _groups(args, kind)
    names = _names(args, kind, [*arrays, *others], groups)
    values: dict[str | None, Expr | Opaque | Text] = {names[name]: each for name, each in others.items()}
    described = {name: each.description for name, each in values.items() if isinstance(each, Text)}
    # In place, an array that would not change is left as it is, with its compression and all.
    is_partial = bool(cast) and args.chunks is args.shards is None and not args.replace and _in_place(args)
    if is_partial:
        arrays = {name: each for name, each in arrays.items() if name in cast or names[name] != name}
    with _copies(args, kind, arrays, cast) as copies:
        for name, copy in copies.items():
            values[names[name]], described[names[name]] = copy
        contents, replace = Contents(values, described, {} if None in values else groups), args.replace
        if not replace:
            contents, replace = merging.fitted(args, kind, contents)
        files.write(args, contents, replace, files.chunking(args))


@contextmanager
def _copies(
    args: Namespace, kind: str, arrays: dict[str, Variable], cast: set[str]
) -> Iterator[dict[str, tuple[Expr | Opaque, Description]]]:
    """What to write for each array, within a block that names the array if its cast fails."""
    dtypes = {name: args.dtype if name in cast else None for name in arrays}
    # In place, nothing is read before the save begins, or a change in between would be lost.
    ready = stacks.as_bytes(arrays, dtypes) if kind == "safetensors" and not _in_place(args) else {}
    copies, unnamed = dict[str, tuple[Expr | Opaque, Description]](), {}
    for name, array in arrays.items():
        if name in ready:
            copies[name] = ready[name], array.description
        elif name in cast and casting.is_named_later(array):
            unnamed[name], _ = copies[name] = _copy(array, None, kind, args.decode, args.dtype)
        else:
            copies[name] = _copy(array, name, kind, args.decode, dtypes[name])
    with casting.naming(unnamed):
        yield copies


def _cast(args: Namespace, arrays: dict[str, Variable], others: dict[str, Opaque | Text]) -> set[str]:
    """The arrays to cast. Those that place a sparse matrix's values count only if --cast names them."""
    has_opaque = any(isinstance(each, Opaque) for each in others.values())
    matrices = compressed_sparse.candidates(arrays)
    kept = {posixpath.join(group, part) for group in matrices for part in _POSITIONS} - set(args.cast)
    arrays = {name: each for name, each in arrays.items() if name not in kept}
    return set() if args.dtype is None else casting.chosen(arrays, args.dtype, args.cast, has_opaque)


def _members(
    args: Namespace, kind: str, found: Variables, beside: Sequence[str] = ()
) -> tuple[dict[str, Variable], dict[str, Opaque | Text]]:
    """The arrays to copy, and the text and tensors that are copied as they are. Any other is refused.

    --exclude may also name the files that are copied `beside` them.
    """
    excluded, is_in_place = set(), args.name is None and not args.replace and _in_place(args)
    if args.name is None:
        found = found | {name: error for name, error in _other_files(args).items() if name not in found}
        files.check_exclusions(args, [*found, *beside])
        excluded = files.excluded(args, found)
    takes_text = kind in WITH_ATTRIBUTES and not (is_in_place and args.chunks is args.shards is None)
    arrays, others, refused = {}, dict[str, Opaque | Text](), {}
    for name, member in found.items():
        if name in excluded:
            continue
        if isinstance(member, Variable):
            arrays[name] = member
        elif isinstance(member, OpaqueTensor) and member.tensor is not None and kind == "safetensors":
            others[name] = member.tensor
        elif isinstance(member, TextError) and member.text is not None and takes_text:
            others[name] = member.text if kind == "zarr" else without_numpy_times(member.text)
        elif not isinstance(member, FormatError):  # the files disagree, which leaving it out would only hide
            raise member
        elif not is_in_place:  # there, it stays as it is
            refused[name] = member
    if refused:
        problem, more = in_flags(next(iter(refused.values()))), len(refused) - 1
        without = f"it and {more:,} more that cannot be copied" if more else "it"
        advice = f" To copy the other members without {without}, pass {_excluding(list(refused))}."
        raise ValueError(problem + advice if len(found) > 1 else problem)
    if not arrays and not others:
        raise ValueError(f"{files.label(args.inputs)} holds no arrays to copy.")
    _check_no_matrix_is_joined(args, arrays)
    return arrays, others


def _check_no_matrix_is_joined(args: Namespace, arrays: dict[str, Variable]) -> None:
    """A copy of whole files takes a sparse matrix as its three parts, which make no matrix end to end."""
    for group in compressed_sparse.candidates(arrays):
        if args.stack or len(arrays[posixpath.join(group, "indptr")].parts) > 1:
            name = group or files.places(args, args.inputs)[0].stem
            raise ValueError(
                f"{name!r} is a sparse matrix, whose data, indices and indptr cannot be joined one by one. "
                f"Convert it alone, with --name {shlex.quote(name)}."
            )


def _other_files(args: Namespace) -> dict[str, FormatError]:
    """What lies in a Zarr store beside its members, such as OME-Zarr's XML."""
    return {
        name: FormatError(f"{place.child(name).label} is no part of Zarr.")
        for place in ([] if args.raw is not None else files.places(args, args.inputs))
        for name in dispatch.other_files(place)
    }


def _excluding(names: list[str]) -> str:
    """The flags that leave these members out."""
    flags = " ".join(f"--exclude {shlex.quote(name)}" for name in names[:_NAMED])
    return flags if len(names) <= _NAMED else f"{flags}, and a pattern for {len(names) - _NAMED:,} more"


def _in_place(args: Namespace) -> bool:
    return [each.path for each in files.places(args, args.inputs)] == [files.output(args).path]


def _groups(args: Namespace, kind: str) -> Groups:
    """The input's groups, with the attributes that its files agree on. A lone array takes only metadata."""
    if args.raw is not None or kind == "npy" or (args.name is not None and kind != "safetensors"):
        return {}
    first, *others = map(dispatch.groups, files.places(args, args.inputs))
    found = {name: agreed([attrs, *(each.get(name, {}) for each in others)]) for name, attrs in first.items()}
    return {
        name: attrs
        for name, attrs in found.items()
        if not any(files.matched([name], p) for p in args.exclude)
    }


def _names(args: Namespace, kind: str, names: list[str], groups: Groups) -> dict[str, str | None]:
    """What each array is called in the output, where None makes it the whole .npy file or Zarr store."""
    if len(names) > 1:
        if kind == "npy" or args.out_name is not None:
            holder = "a .npy file holds" if kind == "npy" else "--out-name names"
            more = ", and more" if len(names) > 20 else ""
            raise ValueError(
                f"{files.label(args.inputs)} holds {len(names):,} arrays and {holder} one, so --name is "
                f"needed. It has: {', '.join(map(repr, names[:20]))}{more}."
            )
        return {name: name for name in names}
    [name] = names
    is_member = (args.name is not None or bool(groups)) and dispatch.is_zarr_group(files.output(args))
    is_named = kind not in ("npy", "zarr") or is_member or any(groups.values())
    return {name: args.out_name or (name if is_named else None)}


def _copy(
    array: Variable, name: str | None, kind: str, decode: bool, dtype: np.dtype[Any] | None
) -> tuple[Expr, Description]:
    """The values to write, and what to say about them.

    They stay as stored where the output can say what they mean, and are otherwise decoded.
    """
    description, stored = array.description, array.stored.dtype
    is_alike = len(array.parts) == 1 or array.is_uniform
    stays = dtype is None or dtype == stored
    if stays and kind in WITH_ATTRIBUTES and is_alike:
        return array.values(False), description
    keeps_sentinels = (
        dtype is not None
        and kind in WITH_ATTRIBUTES
        and is_alike
        and _sentinels_fit(description, stored, dtype)
    )
    values = array.values(decode and not keeps_sentinels)
    if dtype is not None:
        values = expression(casting.checked(nf.Array(values), dtype, name))
    attrs = replacing.after_cast(description.attrs, stored if keeps_sentinels else None, values.dtype)
    return values, description._replace(attrs=attrs, convention=description.convention and "cf")


def _sentinels_fit(description: Description, stored: np.dtype[Any], dtype: np.dtype[Any]) -> bool:
    """Whether integers can be cast to other integers as they are stored, and mean the same."""
    kept = replacing.after_cast(description.attrs, stored, dtype)
    are_integers = stored.kind in "iu" and dtype.kind in "iu" and cf.implied_fill(description, stored) is None
    return are_integers and all(key in kept for key in description.attrs.keys() & set(cf.DECODING))
