"""Compare two files tensor by tensor, in one read."""

from __future__ import annotations

import math
from argparse import ArgumentTypeError, Namespace
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.cli import files
from ndfold.cli.arguments import Parser, add_settings
from ndfold.cli.formatting import cell, counted, shape_text, strict_json
from ndfold.cli.terminal import shortened, table
from ndfold.expr.dtypes import is_exact

Pair = tuple[nf.Array | None, nf.Array | None]
Record = dict[str, Any]

_AGREED = ("equal", "close")
_FIGURES = ("outside", "nonfinite", "max_diff", "rel_norm2", "cosine")
_SHRINK = 2.0**-80  # enough to keep finite the norm of 2**150 values


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not a finite number of 0 or more")
    return float(text)


def configure(parser: Parser) -> None:
    parser.epilog = (
        "Values agree if |a - b| <= atol + rtol * |b|, or are both NaN, or are the same infinity. "
        "The exit status is 0 if all agree, 1 if any differ or a tensor is missing, and 2 for trouble."
    )
    parser.add_argument("a", metavar="A", help=files.INPUT)
    parser.add_argument("b", metavar="B", help="the reference, in any of those forms")
    parser.add_argument("--name", metavar="TENSOR", help="compare this tensor only")
    parser.add_argument("--name2", metavar="TENSOR", help="what B calls it; default: as --name")
    parser.add_argument("--rtol", type=tolerance, default=0.0, help="the relative tolerance; default: 0")
    parser.add_argument("--atol", type=tolerance, default=0.0, help="the absolute tolerance; default: 0")
    parser.add_argument("--json", action="store_true", help="print JSON, with null for what has no value")
    files.add_opening(parser)
    add_settings(parser)
    parser.set_defaults(run=run, trouble=2)


def run(args: Namespace) -> int:
    pairs = _pairs(args)
    comparable = {
        name: (a, b)
        for name, (a, b) in pairs.items()
        if a is not None and b is not None and a.shape == b.shape
    }
    [found] = nf.compute(
        {name: _tallies(*pair, args.rtol, args.atol) | _norms(*pair) for name, pair in comparable.items()}
    )
    # The ratio of two norms may be ordinary although either is beyond float64.
    vast = [name for name, each in found.items() if math.isinf(sum(_sizes(each["norms"])))]
    [shrunk] = nf.compute({name: _norms(*comparable[name], _SHRINK) for name in vast})
    records = {
        name: _record(*pair, found[name] | shrunk.get(name, {}) if name in found else None)
        for name, pair in pairs.items()
    }
    print(strict_json(records) if args.json else _as_table(records))
    return int(any(record["status"] not in _AGREED for record in records.values()))


def _pairs(args: Namespace) -> dict[str, Pair]:
    """Tensors are paired by name, except that two which are each alone need not share one."""
    a, b = _chosen(args, args.a, args.name), _chosen(args, args.b, args.name2 or args.name)
    # --name says nothing of a file that holds one array, so long as it applies to the other.
    if args.name is not None and args.name not in a and (args.name2 or args.name not in b):
        files.one_array(args, [args.a], args.name)
    if args.name2 is not None and args.name2 not in b:
        files.one_array(args, [args.b], args.name2)
    if len(a) == len(b) == 1:
        return {_both(*a, *b): (*a.values(), *b.values())}  # type: ignore[dict-item]
    if args.name2 is not None:
        raise ValueError(f"{files.label([args.a])} holds several arrays, so --name is needed with --name2.")
    return {name: (a.get(name), b.get(name)) for name in a | b}


def _chosen(args: Namespace, path: str, name: str | None) -> dict[str, nf.Array]:
    if name is None:
        return files.all_arrays(args, [path])
    arrays, _ = files.members(args, [path])
    return arrays if len(arrays) == 1 else {name: files.one_array(args, [path], name)}


def _wide(x: nf.Array) -> nf.Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _gap(a: nf.Array, b: nf.Array) -> nf.Array:
    """``a - b``, which is 0 only for equal values, whatever their dtypes."""
    (a_high, *a_low), (b_high, *b_low) = _split(a), _split(b)
    return a_high - b_high + (sum(a_low) - sum(b_low)) if a_low or b_low else a_high - b_high


def _split(x: nf.Array) -> list[nf.Array]:
    """Floats that add up to `x` exactly. A 64-bit integer has 11 bits more than a float64 holds."""
    if not is_exact(x.dtype) or x.dtype.itemsize < 8:
        return [_wide(x)]
    low = nf.where(abs(_wide(x)) >= 2.0**53, x & (2**11 - 1), 0)
    return [_wide(x - low), _wide(low)]


def _tallies(a: nf.Array, b: nf.Array, rtol: float, atol: float) -> dict[str, Any]:
    gap, x, y = _gap(a, b), _wide(a), _wide(b)
    finite = nf.isfinite(x) & nf.isfinite(y)
    matched = (x == y) | (nf.isnan(x) & nf.isnan(y))
    return {
        "outside": nf.count_nonzero(finite & (abs(gap) > (atol + abs(rtol * y) if rtol else atol))),
        "nonfinite": nf.count_nonzero(~finite & ~matched),
        "max_diff": nf.absmax(nf.where(finite, gap, 0)),
    }


def _norms(a: nf.Array, b: nf.Array, scale: float = 1) -> dict[str, Any]:
    """Of the difference, and of each side with their cosine. Complex values have two such parts."""
    x, y = _wide(a), _wide(b)
    finite = nf.isfinite(x) & nf.isfinite(y)
    gap, x, y = (_gap(a, b), x, y) if scale == 1 else (x * scale - y * scale, x * scale, y * scale)
    gap, x, y = (nf.where(finite, each, 0) for each in (gap, x, y))
    parts = [(x.real, y.real), (x.imag, y.imag)] if "c" in (x.dtype.kind, y.dtype.kind) else [(x, y)]
    each = [(nf.norm2(p), nf.norm2(q), nf.cosine_similarity(p, q)) for p, q in parts]
    return {"norms": (nf.norm2(gap), each)}


def _sizes(norms: Any) -> tuple[float, float, float]:
    """The norms of the difference, of A and of B."""
    gap, parts = norms
    return float(gap), math.hypot(*(part[0] for part in parts)), math.hypot(*(part[1] for part in parts))


def _record(a: nf.Array | None, b: nf.Array | None, found: dict[str, Any] | None) -> Record:
    sides = {
        side: None if x is None else {"shape": x.shape, "dtype": x.dtype.name}
        for side, x in (("a", a), ("b", b))
    }
    if found is None:
        status = "only in A" if b is None else "only in B" if a is None else "shapes differ"
        return {"status": status, **sides, **dict.fromkeys(_FIGURES, math.nan)}
    outside, nonfinite, largest = (found[key].item() for key in ("outside", "nonfinite", "max_diff"))
    gap, size_a, size_b = _sizes(found["norms"])
    shares = [c * (p / size_a) * (q / size_b) for p, q, c in found["norms"][1] if p and q]
    return {
        "status": "differs" if outside or nonfinite else "close" if largest else "equal",
        **sides,
        "outside": outside,
        "nonfinite": nonfinite,
        "max_diff": largest,
        "rel_norm2": gap / size_b if size_b else math.inf if gap else 0.0,
        "cosine": min(max(float(sum(shares)), -1.0), 1.0) if size_a and size_b else math.nan,
    }


def _both(*texts: str) -> str:
    return " / ".join(dict.fromkeys(texts))


def _as_table(records: dict[str, Record]) -> str:
    lines = [["name", "status", "shape", "dtype", *_FIGURES]]
    for name, record in records.items():
        sides = [record[side] for side in "ab" if record[side]]
        shape, dtype = _both(*(shape_text(s["shape"]) for s in sides)), _both(*(s["dtype"] for s in sides))
        # A cosine's news is in how far it falls short of 1.
        figures = [cell(record[key], 10 if key == "cosine" else 5) for key in _FIGURES]
        lines.append([shortened(name), record["status"], shape, dtype, *figures])
    differing = sum(record["status"] not in _AGREED for record in records.values())
    return f"{table(lines, left=4)}\nDiffering: {differing:,} of {counted(len(records), 'tensor')}"
