"""Summary statistics of each tensor in a file, from one read."""

from __future__ import annotations

import json
import math
import os
from argparse import Namespace
from typing import Any

import ndfold as nf
from ndfold.api.describe import statistics
from ndfold.cli import files
from ndfold.cli.arguments import Parser, add_settings
from ndfold.cli.terminal import note, table
from ndfold.expr.indexing import MAX_SIZE
from ndfold.storage.location import natural

_COLUMNS = ("count", "nan", "inf", "zeros", "min", "max", "mean", "std", "norm2")
_SPARSE_COLUMNS = ("nnz", "density")
_ZARR_MARKS = ("zarr.json", ".zarray", ".zgroup")


def configure(parser: Parser) -> None:
    parser.epilog = (
        "min, max, mean, std and norm2 are of the finite values. nnz counts a sparse array's stored values."
    )
    parser.add_argument(
        "inputs", metavar="FILE", nargs="+", help=f"{files.INPUT}; several are joined; or a folder of files"
    )
    parser.add_argument("--name", metavar="TENSOR", help="describe this tensor only")
    parser.add_argument("--json", action="store_true", help="print JSON, with null for what has no value")
    files.add_opening(parser)
    add_settings(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    [first, *others] = args.inputs
    if not others and args.name is None and _is_plain_folder(first):
        tensors = _in_folder(args, first)
    else:
        tensors = files.chosen_arrays(args, args.inputs)
    [computed] = nf.compute({name: _statistics(x) for name, x in tensors.items()})
    records = {name: _record(x, computed[name]) for name, x in tensors.items()}
    print(_as_json(records) if args.json else _as_table(records))


def _statistics(x: nf.Array) -> dict[str, nf.Array]:
    return statistics(x) | ({"nonzero": nf.count_nonzero(x)} if math.prod(x.shape) > MAX_SIZE else {})


def _record(x: Any, computed: dict[str, Any]) -> dict[str, Any]:
    count, values = math.prod(x.shape), {key: value.item() for key, value in computed.items()}
    if "nonzero" in values:  # Python's integers are exact where NumPy's end
        values |= {"count": count, "zeros": count - values.pop("nonzero")}
    if x.is_sparse:
        nnz = x.nnz
        values |= {"nnz": nnz, "density": nnz / count if count else math.nan}
    return {"shape": x.shape, "dtype": x.dtype.name, **values}


def _is_plain_folder(path: str) -> bool:
    return os.path.isdir(path) and not any(os.path.exists(os.path.join(path, mark)) for mark in _ZARR_MARKS)


def _in_folder(args: Namespace, folder: str) -> dict[str, nf.Array]:
    """The arrays of each file or Zarr store directly in a folder, named after it."""
    tensors: dict[str, nf.Array] = {}
    for entry in sorted(os.listdir(folder), key=natural):
        path = os.path.join(folder, entry)
        # A checkpoint's index would repeat the tensors of its shards.
        if entry.startswith(".") or entry.endswith(".index.json") or _is_plain_folder(path):
            continue
        try:
            arrays, refused = files.members(args, [path])
        except (ValueError, OSError) as error:
            note(f"left out: {error}")
            continue
        for reason in refused:
            note(f"left out: {reason}")
        lone = list(arrays) == [os.path.splitext(entry.removesuffix(".gz"))[0]]
        tensors |= {entry if lone else f"{entry}/{name}": x for name, x in arrays.items()}
    if not tensors:
        raise ValueError(f"{folder} is a folder with no array files directly in it.")
    return tensors


def _as_json(records: dict[str, dict[str, Any]]) -> str:
    strict = {name: {key: _strict(value) for key, value in row.items()} for name, row in records.items()}
    return json.dumps(strict, indent=2, allow_nan=False)


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number."""
    if isinstance(value, complex):
        return {"real": _strict(value.real), "imag": _strict(value.imag)}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_table(records: dict[str, dict[str, Any]]) -> str:
    columns = _SPARSE_COLUMNS * any("nnz" in row for row in records.values()) + _COLUMNS
    rows = [
        [name, "x".join(map(str, row["shape"])) or "scalar", row["dtype"]]
        + [_cell(row.get(column, math.nan)) for column in columns]
        for name, row in records.items()
    ]
    return table([["name", "shape", "dtype", *columns], *rows], left=3)


def _cell(value: complex) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if math.isnan(value.real) else f"{value:.5g}"
