"""Copy arrays into another format, chunk shape or dtype, in bounded memory."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.array import expression
from ndfold.cli import files
from ndfold.cli.arguments import Parser, add_settings
from ndfold.expr import dtypes
from ndfold.expr.node import require
from ndfold.storage.formats.dispatch import is_zarr_group, written_as
from ndfold.storage.location import Location


def configure(parser: Parser) -> None:
    parser.epilog = "Only values are copied, and no attributes. OUT appears whole or not at all."
    parser.add_argument("inputs", metavar="IN", nargs="+", help=f"{files.INPUT}; several are joined")
    parser.add_argument("output", metavar="OUT", help=files.OUTPUT)
    parser.add_argument("--name", metavar="NAME", help="copy this array only; default: every numeric one")
    parser.add_argument(
        "--dtype",
        type=files.dtype,
        help="cast, refusing values that do not fit; of several arrays, only those of its kind",
    )
    files.add_opening(parser)
    files.add_saving(parser)
    add_settings(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    output = Location.of(args.output, dict(args.out_storage_option or args.storage_option))
    kind = written_as(output)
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
        is_member = args.name is not None or output.path == Location.of(args.inputs[0]).path
        named = kind not in ("npy", "zarr") or (is_member and is_zarr_group(output))
        files.save(args, x, args.out_name or (name if named else None))


def _cast(arrays: dict[str, nf.Array], dtype: np.dtype[Any]) -> dict[str, nf.Array]:
    """Narrowing a checkpoint's weights should leave its indices and masks alone."""
    chosen = {name for name, x in arrays.items() if len(arrays) == 1 or _kind(x.dtype) == _kind(dtype)}
    if not chosen:
        raise ValueError(f"--dtype {dtype} is of another kind than every array. To cast one, pass --name.")
    return {name: _checked(x, dtype, name) if name in chosen else x for name, x in arrays.items()}


def _checked(x: nf.Array, dtype: np.dtype[Any], name: str) -> nf.Array:
    """`x` cast, with an error in the same pass where that does more than round."""
    result = x.astype(dtype)
    if dtype == x.dtype or (dtype not in dtypes.NARROW and np.can_cast(x.dtype, dtype)):
        return result
    message = f"{name!r} has values that do not fit in {dtype}. Choose a wider --dtype."
    return nf.Array(require(expression(_fits(x, dtype)), expression(result), ValueError, message))


def _fits(x: nf.Array, dtype: np.dtype[Any]) -> nf.Array:
    if x.dtype.kind == "c":
        part = dtypes.real(dtype)
        imaginary = _fits(x.imag, part) if dtype.kind == "c" else (x.imag == 0) | nf.isnan(x.real)
        return _fits(x.real, part) & imaginary
    if not dtypes.is_exact(dtype):
        wide, result = x.astype(dtypes.F64), x.astype(dtype).astype(dtypes.F64)
        return (nf.isnan(wide) == nf.isnan(result)) & (nf.isinf(wide) == nf.isinf(result))
    if dtype == dtypes.BOOL:
        return (x.astype(dtypes.F64) == 0) | (x.astype(dtypes.F64) == 1)
    low, high = dtypes.bounds(dtype)
    if dtypes.is_exact(x.dtype):
        least, most = dtypes.bounds(x.dtype)
        return (x >= max(int(low), int(least))) & (x <= min(int(high), int(most)))
    whole = nf.trunc(x.astype(dtypes.F64))
    return (whole >= float(low)) & (whole < float(high + 1))  # both are exact, which `high` may not be


def _kind(dtype: np.dtype[Any]) -> str:
    return dtypes.kind(dtype).replace("u", "i")
