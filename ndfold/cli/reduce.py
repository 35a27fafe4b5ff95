"""Reduce a tensor along axes, and print or save the result."""

from __future__ import annotations

import inspect
import math
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS
from ndfold.cli import files
from ndfold.cli.arguments import Parser, add_settings
from ndfold.expr.dtypes import F16, NARROW
from ndfold.reductions.conditions import CONDITIONS
from ndfold.storage.formats.dispatch import written_as
from ndfold.storage.location import Location

OPERATIONS: dict[str, Callable[..., Any]] = {
    **REDUCTIONS,
    "softmax": nf.softmax,
    "log_softmax": nf.log_softmax,
}


# argparse quotes the names of these three in its errors.
def number(text: str) -> float:
    """Integers stay integers, which keeps those beyond 2**53 exact."""
    with suppress(ValueError):
        return int(text)
    return float(text)


def axes(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


def condition(text: str) -> str:
    return {str(mode): name for mode, name in enumerate(CONDITIONS)}.get(text, text)


# An operation has a flag for each of these parameters that its function takes.
_FLAGS: dict[str, dict[str, Any]] = {
    "condition": {
        "type": condition,
        "choices": list(CONDITIONS),
        "required": True,
        "metavar": "CONDITION",
        "help": "%(choices)s; or ND4J's mode 0 to 15",
    },
    "value": {"type": number, "help": "what the condition compares with"},
    "eps": {"type": float, "help": "the absolute tolerance of eps_eq and eps_ne; default: %(default)s"},
    "mean": {"type": number, "help": "default: the mean of each slice"},
    "ddof": {"type": number, "help": "taken from the count before dividing; default: %(default)s"},
    "normalize": {"action": "store_true", "help": "scale each slice to sum to 1"},
    "keepdims": {"action": "store_true", "help": "keep the reduced axes, with length 1"},
    "skipna": {"action": "store_true", "help": "leave out NaN, which otherwise propagates"},
}


def configure(parser: Parser) -> None:
    parser.epilog = "'ndfold reduce NAME --help' lists the flags of a reduction."
    names = parser.add_subparsers(title="reductions", dest="operation", metavar="NAME", required=True)
    for name, function in sorted(OPERATIONS.items()):
        summary = (function.__doc__ or "").partition("\n\n")[0]
        _add_arguments(names.add_parser(name, help=summary, description=summary), inspect.signature(function))
    parser.set_defaults(run=run)


def _add_arguments(parser: Parser, signature: inspect.Signature) -> None:
    parameters = signature.parameters
    if "y" in parameters:
        parser.add_argument("inputs", metavar="FILE", nargs=1, help=files.INPUT)
    else:
        parser.add_argument("inputs", metavar="FILE", nargs="+", help=f"{files.INPUT}; several are joined")
    parser.add_argument("--name", metavar="TENSOR", help="which tensor, if the file holds several")
    if "y" in parameters:
        parser.add_argument("file2", metavar="FILE2", help="the second input, broadcast with the first")
        parser.add_argument("--name2", metavar="TENSOR", help="which tensor of FILE2; default: as --name")
    parser.add_argument(
        "--axis",
        metavar="N",
        type=axes,
        action="extend",
        help=f"repeat it or write 0,-1 for several; default: {parameters['axis'].default or 'all axes'}",
    )
    for name, flag in _FLAGS.items():
        if name in parameters:
            parser.add_argument(f"--{name}", default=parameters[name].default, **flag)
    parser.add_argument("-o", "--output", metavar="OUT", help=f"save instead of printing, to {files.OUTPUT}")
    files.add_opening(parser)
    files.add_saving(parser)
    add_settings(parser)


def run(args: Namespace) -> None:
    kind = None if args.output is None else written_as(Location.of(args.output))
    if kind is None and (args.out_name or args.chunks):
        raise ValueError("--out-name and --chunks describe a saved result, so -o is needed.")
    inputs = [files.one_array(args, args.inputs, args.name)]
    if "file2" in args:
        inputs.append(_second_input(args))
    keywords = {name: getattr(args, name) for name in _FLAGS if name in args}
    if args.axis is not None:
        keywords["axis"] = tuple(args.axis)
    with _naming_files(args, ValueError, TypeError, OverflowError):
        _check_axes(args.axis or [], max(x.ndim for x in inputs))
        result = OPERATIONS[args.operation](*inputs, **keywords)
    # Only safetensors can name bfloat16 and the 8-bit floats, and float32 holds them exactly.
    if result.dtype in NARROW - {F16} and kind != "safetensors":
        result = result.astype(np.float32)
    with _naming_files(args, OverflowError):
        if args.output is None:
            _print(result.compute())
        else:
            files.save(args, result, args.out_name)


def _second_input(args: Namespace) -> nf.Array:
    if args.name2 is not None:
        return files.one_array(args, [args.file2], args.name2)
    several = len(files.members(args, [args.file2])[0]) > 1
    if several and args.name is None:
        raise ValueError(f"{files.label([args.file2])} holds several arrays, so --name2 is needed.")
    return files.one_array(args, [args.file2], args.name if several else None)


def _check_axes(chosen: list[int], rank: int) -> None:
    for axis in chosen:
        if not -rank <= axis < rank:
            raise ValueError(f"--axis {axis} is out of range for an array of rank {rank}.")
    if len({axis % rank for axis in chosen}) < len(chosen):
        raise ValueError("--axis names the same axis twice.")


@contextmanager
def _naming_files(args: Namespace, *kinds: type[Exception]) -> Iterator[None]:
    """Errors about an array's shape or values do not know which file it came from."""
    try:
        yield
    except kinds as error:
        second = f" and {files.label([args.file2])}" if "file2" in args else ""
        raise ValueError(f"{files.label(args.inputs)}{second}: {error}") from error


def _print(values: Any) -> None:
    """Every value, as `numpy.loadtxt` reads them: a vector as a column, and otherwise a row to a line."""
    width = values.shape[-1] if values.ndim > 1 else 1
    lines = math.prod(values.shape[:-1]) if values.ndim > 1 else values.size
    for row in values.reshape(lines, width):
        print(" ".join(map(str, row)))
