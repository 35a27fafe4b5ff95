"""Summary statistics of each tensor in a file, from one read."""

from __future__ import annotations

import json
import math
from argparse import Namespace
from typing import Any

import ndfold as nf
from ndfold.api.describe import statistics
from ndfold.cli.arguments import Parser, add_settings
from ndfold.cli.terminal import progress, table

_COLUMNS = ("count", "nan", "inf", "zeros", "min", "max", "mean", "std", "norm2")


def configure(parser: Parser) -> None:
    parser.epilog = "min, max, mean, std and norm2 are of the finite values."
    parser.add_argument("file", metavar="FILE", help="a .npy or .safetensors file")
    parser.add_argument("--name", metavar="TENSOR", help="describe this tensor only")
    parser.add_argument("--json", action="store_true", help="print JSON, with null for what has no value")
    add_settings(parser)
    parser.set_defaults(run=run)


def run(args: Namespace) -> None:
    tensors = nf.open_all(args.file) if args.name is None else {args.name: nf.open(args.file, args.name)}
    with progress("describe"):
        [computed] = nf.compute({name: statistics(x) for name, x in tensors.items()})
    records = {
        name: {"shape": x.shape, "dtype": x.dtype.name}
        | {key: value.item() for key, value in computed[name].items()}
        for name, x in tensors.items()
    }
    print(_as_json(records) if args.json else _as_table(records))


def _as_json(records: dict[str, dict[str, Any]]) -> str:
    strict = {name: {key: _strict(value) for key, value in row.items()} for name, row in records.items()}
    return json.dumps(strict, indent=2, allow_nan=False)


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinity or complex number."""
    if isinstance(value, complex):
        return {"real": _strict(value.real), "imag": _strict(value.imag)}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _as_table(records: dict[str, dict[str, Any]]) -> str:
    rows = [
        [name, "x".join(map(str, row["shape"])) or "scalar", row["dtype"], *(_cell(row[c]) for c in _COLUMNS)]
        for name, row in records.items()
    ]
    return table([["name", "shape", "dtype", *_COLUMNS], *rows], left=3)


def _cell(value: complex) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if math.isnan(value.real) else f"{value:.5g}"
