"""Compute a sum, a mean or another reduction, and print or save it."""

from __future__ import annotations

import inspect
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS
from ndfold.array import Axis, expression
from ndfold.array.slices import Slices
from ndfold.cli import files, forms
from ndfold.cli.arguments import Parser, add_settings, fractions, number
from ndfold.cli.axes import Dimensions, axes, numbered
from ndfold.cli.messages import Wording, in_flags, worded_as
from ndfold.errors import Remedy
from ndfold.execution.chunks import Chunking
from ndfold.execution.saving import Contents
from ndfold.ir.dtypes import F16, NARROW
from ndfold.reductions.conditions import CONDITIONS
from ndfold.storage.formats.dispatch import written_as
from ndfold.storage.location import Location

_SAVING: Wording = {
    Remedy.SAVE_RESULT: "Write it to a file with -o instead.",
    Remedy.SAVE_SPARSE_RESULT: "Write them to a .zarr file with -o instead.",
}
_SECOND_INPUTS = {
    "y": "the second input, which is broadcast with the first.",
    "labels": "the right class of each slice, as integers.",
    "logits_q": "the logits to compare those of FILE with.",
}


def _quantile(
    x: nf.Array, q: tuple[float, ...], axis: Axis = None, keepdims: bool = False, skipna: bool = False
) -> nf.Array:
    """Exact quantiles, by NumPy's default method. Several lie along a new first axis."""
    axes: Any = {} if isinstance(x, Slices) else {"axis": axis, "keepdims": keepdims}
    return nf.quantile(x, q[0] if len(q) == 1 else q, skipna=skipna, **axes)


def _top_k(x: nf.Array, k: int, axis: int = -1, smallest: bool = False, indices: bool = False) -> nf.Array:
    """The k largest values along an axis, best first, or their positions."""
    values, positions = nf.top_k(x, k, axis, largest=not smallest)
    return positions if indices else values


OPERATIONS: dict[str, Callable[..., Any]] = {
    **REDUCTIONS,
    "softmax": nf.softmax,
    "log_softmax": nf.log_softmax,
    "median": nf.median,
    "quantile": _quantile,
    "top_k": _top_k,
    "cross_entropy": nf.cross_entropy,
    "kl_divergence": nf.kl_divergence,
}


# argparse quotes its name in an error.
def condition(text: str) -> str:
    return {str(mode): name for mode, name in enumerate(CONDITIONS)}.get(text, text)


# An operation has a flag for each of these parameters that its function takes.
_FLAGS: dict[str, dict[str, Any]] = {
    "condition": {
        "type": condition,
        "choices": list(CONDITIONS),
        "required": True,
        "metavar": "CONDITION",
        "help": "one of %(choices)s, or the number of ND4J's mode, from 0 to 15",
    },
    "value": {"type": number, "help": "the number that the condition compares with"},
    "eps": {"type": number, "help": "the absolute tolerance of eps_eq and eps_ne (default: %(default)s)"},
    "mean": {
        "type": number,
        "help": "the number to subtract from each value (default: the mean of each slice)",
    },
    "ddof": {
        "type": number,
        "help": "divide by the count minus this, so 1 is for a sample (default: %(default)s)",
    },
    "q": {
        "type": fractions,
        "required": True,
        "metavar": "Q,Q",
        "help": "the quantiles, each from 0 to 1, such as 0.5,0.99",
    },
    "k": {"type": int, "required": True, "metavar": "N", "help": "how many values to keep"},
    "smallest": {"action": "store_true", "help": "keep the smallest values instead of the largest"},
    "indices": {"action": "store_true", "help": "give the positions instead of the values"},
    "ignore_index": {"type": int, "metavar": "LABEL", "help": "a label that marks padding, whose loss is 0"},
    "normalize": {"action": "store_true", "help": "scale each slice to sum to 1"},
    "keepdims": {"action": "store_true", "help": "keep the reduced axes, with length 1"},
    "skipna": {"action": "store_true", "help": "leave out NaN values, which otherwise make the result NaN"},
}


_EPILOG = """\
Run 'ndfold reduce NAME --help' to see the options of one reduction.

examples:
  ndfold reduce mean table.npy --axis 0
  ndfold reduce logsumexp logits.npy --axis -1 -o totals.npy
  ndfold reduce mean embeddings.npy --by classes.npy -o centroids.npy
"""


def configure(parser: Parser) -> None:
    parser.epilog = _EPILOG
    names = parser.add_subparsers(title="reductions", dest="operation", metavar="NAME", required=True)
    for name, function in sorted(OPERATIONS.items()):
        summary = (function.__doc__ or "").partition("\n\n")[0]
        names.add_parser(name, help=summary, description=summary, configure=partial(_add_arguments, name))
    parser.set_defaults(run=run)


def _add_arguments(operation: str, parser: Parser) -> None:
    signature = inspect.signature(OPERATIONS[operation])
    parameters = signature.parameters
    second = next((meaning for name, meaning in _SECOND_INPUTS.items() if name in parameters), None)
    flags = {name: flag for name, flag in _FLAGS.items() if name in parameters}
    required = "".join(f" --{name} {flag['metavar']}" for name, flag in flags.items() if "required" in flag)
    parser.usage = f"%(prog)s FILE {'FILE2' if second else '[FILE ...]'}{required} [options]"
    if second:
        parser.add_argument("inputs", metavar="FILE", nargs=1, help=files.INPUT)
    else:
        parser.add_argument("inputs", metavar="FILE", nargs="+", help=files.INPUTS)
    parser.add_argument("--name", metavar="TENSOR", help="the tensor to use, if FILE holds several")
    if second:
        parser.add_argument("file2", metavar="FILE2", help=second)
        parser.add_argument(
            "--name2", metavar="TENSOR", help="the tensor to use in FILE2, if it differs from --name"
        )
    several = "" if _has_one_axis(signature) else ". Write 0,-1 for several"
    default = parameters["axis"].default or "all axes"
    axis_help = f"the axis to work along, as a number or a dimension's name{several} (default: {default})"
    parser.add_argument("--axis", metavar="N", type=axes, action="extend", help=axis_help)
    for name, flag in flags.items():
        parser.add_argument(f"--{name.replace('_', '-')}", default=parameters[name].default, **flag)
    parser.add_argument(
        "-o", "--output", metavar="OUT", help=f"save the result instead of printing it. OUT is {files.OUTPUT}"
    )
    if hasattr(Slices, operation):
        forms.add_flags(parser)
    files.add_opening(parser)
    files.add_saving(parser)
    add_settings(parser)


def _has_one_axis(signature: inspect.Signature) -> bool:
    return bool(signature.parameters["axis"].annotation == "int")


def run(args: Namespace) -> None:
    kind = None if args.output is None else written_as(Location.of(args.output))
    if kind is None and (args.out_name or args.chunks or args.shards):
        raise ValueError("--out-name, --chunks and --shards describe a saved result, so -o is needed.")
    form = forms.chosen_flag(args)
    x, dimensions = files.one_array(args, args.inputs, args.name)
    inputs = [x]
    if "file2" in args:
        inputs.append(_second_input(args))
    rank = max(each.ndim for each in inputs)
    if args.axis is not None:
        with _naming_files(args, ValueError):
            args.axis = numbered(args.axis, rank, dimensions)
    labels = forms.opened_labels(args) if form == "--by" else None
    keywords = {name: getattr(args, name) for name in _FLAGS if name in args}
    if form:
        keywords.pop("keepdims", None)
    elif args.axis is not None:
        single = _has_one_axis(inspect.signature(OPERATIONS[args.operation]))
        if single and len(args.axis) > 1:
            raise ValueError(f"{args.operation} works along one axis, and --axis names {len(args.axis)}.")
        keywords["axis"] = args.axis[0] if single else tuple(args.axis)
    with _naming_files(args, ValueError, TypeError, OverflowError, IndexError), worded_as(forms.WORDING):
        first = forms.slices_of(inputs[0], args, labels) if form else inputs[0]
        result = OPERATIONS[args.operation](first, *inputs[1:], **keywords)
    # Only safetensors can name bfloat16 and the 8-bit floats, and float32 holds them exactly.
    if result.dtype in NARROW - {F16} and kind != "safetensors":
        result = result.astype(np.float32)

    def by_axis(lengths: Any, flag: str) -> Any:
        if not isinstance(lengths, dict):
            return lengths
        left = _dimensions_left(args, dimensions, rank, result.ndim, labels)
        axes = numbered(list(lengths), result.ndim, left, flag)
        return {args.out_name: dict(zip(axes, lengths.values(), strict=True))}

    chunks = Chunking(by_axis(args.chunks, "--chunks"), by_axis(args.shards, "--shards"))
    with _naming_files(args, OverflowError, IndexError), worded_as(forms.WORDING):
        if args.output is None:
            with worded_as({**_SAVING, **forms.WORDING}):
                _print(result.compute())
        else:
            files.write(args, Contents({args.out_name: expression(result)}), args.replace, chunks)


def _dimensions_left(
    args: Namespace, dimensions: Dimensions, rank: int, result_rank: int, labels: nf.Array | None
) -> Dimensions:
    """The names of the result's last axes. The axis of the groups has none, nor that of several quantiles."""
    names = (None,) * (rank - len(dimensions or ())) + (dimensions or ())
    if labels is None and result_rank - (len(getattr(args, "q", ())) > 1) == rank:
        return names
    if labels is None and not args.axis:  # it worked along the last axis, or all of them
        return names[:-1] if result_rank == rank - 1 and "q" not in args else None
    gone = sorted(axis % rank for axis in args.axis or range(0 if labels is None else labels.ndim))
    kept = [name for axis, name in enumerate(names) if axis not in gone]
    return tuple(kept) if labels is None else (*kept[: gone[0]], None, *kept[gone[0] :])


def _second_input(args: Namespace) -> nf.Array:
    if args.name2 is not None:
        return files.one_array(args, [args.file2], args.name2).x
    several = len(files.members(args, [args.file2])[0]) > 1
    if several and args.name is None:
        raise ValueError(f"{files.label([args.file2])} holds several arrays, so --name2 is needed.")
    return files.one_array(args, [args.file2], args.name if several else None).x


@contextmanager
def _naming_files(args: Namespace, *kinds: type[Exception]) -> Iterator[None]:
    """Put the input's name before an error about its shape or values, which does not know the file."""
    try:
        yield
    except kinds as error:
        second = f" and {files.label([args.file2])}" if "file2" in args else ""
        raise ValueError(f"{files.label(args.inputs)}{second}: {in_flags(error)}") from error


def _print(values: Any) -> None:
    """Every value, as `numpy.loadtxt` reads them: a vector as a column, and otherwise a row to a line."""
    width = values.shape[-1] if values.ndim > 1 else 1
    lines = math.prod(values.shape[:-1]) if values.ndim > 1 else values.size
    for row in (values.astype(np.uint8) if values.dtype == bool else values).reshape(lines, width):
        print(" ".join(map(str, row)))
