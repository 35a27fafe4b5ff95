"""Copy arrays into another format, chunk shape or dtype, in bounded memory."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.cli import files
from ndfold.cli.arguments import Parser, add_settings
from ndfold.expr import dtypes
from ndfold.storage.formats.dispatch import written_as
from ndfold.storage.location import Location


def configure(parser: Parser) -> None:
    parser.epilog = "Only values are copied, and no attributes. OUT appears whole or not at all."
    parser.add_argument("inputs", metavar="IN", nargs="+", help=f"{files.INPUT}; several are joined")
    parser.add_argument("output", metavar="OUT", help=files.OUTPUT)
    parser.add_argument("--name", metavar="NAME", help="copy this array only; default: every numeric one")
    parser.add_argument(
        "--dtype",
        type=files.dtype,
        help="cast as NumPy's astype does; of several arrays, only those of its kind, such as the floats",
    )
    files.add_opening(parser)
    files.add_saving(parser)
    add_settings(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    kind = written_as(Location.of(args.output))
    arrays = files.chosen_arrays(args, args.inputs)
    if len(arrays) > 1 and (kind == "npy" or args.out_name is not None):
        holder = "a .npy file holds" if kind == "npy" else "--out-name names"
        raise ValueError(
            f"{files.label(args.inputs)} holds {len(arrays):,} arrays and {holder} one, so --name is needed. "
            f"It has: {', '.join(map(repr, list(arrays)[:20]))}{', and more' * (len(arrays) > 20)}."
        )
    if args.dtype is not None:
        arrays = _cast(arrays, args.dtype)
    if len(arrays) > 1:
        files.save(args, arrays, None)
    else:
        [(name, x)] = arrays.items()
        # A .npy file or a Zarr store can be the array itself, whereas the others must call it something.
        files.save(args, x, args.out_name or (None if kind in ("npy", "zarr") else name))


def _cast(arrays: dict[str, nf.Array], dtype: np.dtype[Any]) -> dict[str, nf.Array]:
    """Narrowing a checkpoint's weights should leave its indices and masks alone."""
    chosen = {name for name, x in arrays.items() if len(arrays) == 1 or _kind(x.dtype) == _kind(dtype)}
    if not chosen:
        raise ValueError(f"--dtype {dtype} is of another kind than every array. To cast one, pass --name.")
    return {name: x.astype(dtype) if name in chosen else x for name, x in arrays.items()}


def _kind(dtype: np.dtype[Any]) -> str:
    return dtypes.kind(dtype).replace("u", "i")
