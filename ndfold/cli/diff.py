"""Compare two files, tensor by tensor."""

from __future__ import annotations

import math
from argparse import ArgumentTypeError, Namespace
from typing import Any

import ndfold as nf
from ndfold.cli import files, stacks
from ndfold.cli.arguments import Parser, add_settings
from ndfold.cli.differences import Difference, Operand, sizes
from ndfold.cli.formatting import cell, shape_text, strict_json
from ndfold.cli.terminal import note, shortened, table
from ndfold.ir.operations import source
from ndfold.sizes import counted
from ndfold.storage.comparing import disagreement
from ndfold.storage.formats import Detail, Opaque, OpaqueTensor
from ndfold.storage.matching import Variables
from ndfold.storage.variables import Variable

Side = Variable | ValueError | None  # an array, the reason why it is none, or absent
Pair = tuple[Side, Side]
Comparison = dict[str, Any]

_AGREED = ("equal", "close")
_FIGURES = ("outside", "nonfinite", "max_diff", "rel_norm2", "cosine")
_SHRINK = 2.0**-80  # enough to keep finite the norm of 2**150 values


def tolerance(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise ArgumentTypeError(f"{text} is not a finite number of 0 or more")
    return float(text)


_EPILOG = """\
Two values agree if |a - b| <= atol + rtol * |b|, if both are NaN, or if they
are the same infinity. The exit status is 0 if all tensors agree, 1 if any
differ, are missing or cannot be compared, and 2 after an error.

examples:
  ndfold diff bf16.safetensors fp32.safetensors --rtol 0.004
  ndfold diff result.npy expected.zarr --atol 1e-6
"""


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s A B [options]"
    parser.epilog = _EPILOG
    parser.add_argument("a", metavar="A", help=files.INPUT)
    parser.add_argument("b", metavar="B", help="the reference to compare it with, in any of those forms.")
    parser.add_argument("--name", metavar="TENSOR", help="compare only this tensor")
    parser.add_argument(
        "--name2", metavar="TENSOR", help="that tensor's name in B, if it differs from --name"
    )
    files.add_exclude(parser)
    parser.add_argument("--rtol", type=tolerance, default=0.0, help="the relative tolerance (default: 0)")
    parser.add_argument("--atol", type=tolerance, default=0.0, help="the absolute tolerance (default: 0)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    files.add_opening(parser)
    add_settings(parser)
    parser.set_defaults(trouble=2)


def run(args: Namespace) -> int:
    pairs = _pairs(args)
    verdicts = {name: _verdict(*pair) for name, pair in pairs.items()}
    compared = {name: pair for name, pair in pairs.items() if verdicts[name] is None}
    tensors = {
        name: (a, b)
        for name, (a, b) in compared.items()
        if isinstance(a, Variable) and isinstance(b, Variable)
    }
    contents = {name: _differing_bytes(*pair) for name, pair in compared.items() if name not in tensors}
    groups = stacks.alike(tensors)
    lazy = (_difference([tensors[name] for name in group], args.decode) for group in groups)
    computed, unequal = nf.compute(
        [each.tallies(args.rtol, args.atol) | each.norms() for each in lazy], contents
    )
    found = stacks.by_name(groups, computed)
    # The ratio of two norms may be ordinary although either is beyond float64.
    vast = [name for name, each in found.items() if math.isinf(sum(sizes(each["norms"])))]
    [shrunk] = nf.compute({name: _difference([tensors[name]], args.decode).norms(_SHRINK) for name in vast})
    verdicts |= {name: "differs" if differs else "equal" for name, differs in unequal.items()}
    records = {}
    for name, (a, b) in pairs.items():
        figures = (
            _figures(found[name] | shrunk.get(name, {})) if name in found else {"status": verdicts[name]}
        )
        sides = {"a": _side(a, args.decode), "b": _side(b, args.decode)}
        records[name] = {"status": None, **sides, **dict.fromkeys(_FIGURES, math.nan), **figures}
    print(strict_json(records) if args.json else _as_table(records))
    return int(any(record["status"] not in _AGREED for record in records.values()))


def _difference(pairs: list[tuple[Variable, Variable]], decode: bool) -> Difference:
    """That of one pair, or of several that are stacked, whose figures then have a value for each."""
    is_stack, sides = len(pairs) > 1, zip(*pairs, strict=True)
    a, b = (Operand.of(stacks.stacked(side) if is_stack else side[0], decode) for side in sides)
    return Difference(a, b, tuple(range(1, a.values.ndim)) if is_stack else None)


def _pairs(args: Namespace) -> dict[str, Pair]:
    """Members are paired by name, except that two arrays which are each alone need not share one."""
    a, b = _chosen(args, args.a, args.name), _chosen(args, args.b, args.name2 or args.name)
    # --name says nothing of a file that holds one array, so long as it applies to the other.
    if args.name is not None and args.name not in a and (args.name2 or args.name not in b):
        files.variable(args, [args.a], args.name)
    if args.name2 is not None and args.name2 not in b:
        files.variable(args, [args.b], args.name2)
    pairs: dict[str, Pair] = {}
    are_alone = len(_arrays(a)) == len(_arrays(b)) == 1
    for found in a, b:
        for name in {each for pattern in args.exclude for each in files.matched(found, pattern)}:
            del found[name]
    if not a and not b:
        raise ValueError("--exclude leaves nothing to compare.")
    if are_alone and (ours := _arrays(a)) and (theirs := _arrays(b)):
        pairs[_both(*ours, *theirs)] = a.pop(*ours), b.pop(*theirs)
    elif args.name2 is not None:
        raise ValueError(f"{files.label([args.a])} holds several arrays, so --name is needed with --name2.")
    for name in a | b:
        pairs[f"{name} (not an array)" if name in pairs else name] = a.get(name), b.get(name)
    return pairs


def _chosen(args: Namespace, path: str, name: str | None) -> Variables:
    found = files.variables(args, [path], detail=Detail.JOINING)
    if name is not None:
        if name in _arrays(found):
            return {name: found[name]}
        if len(arrays := _arrays(found)) == 1 and name not in found:
            return {each: found[each] for each in arrays}
        return {name: files.variable(args, [path], name, detail=Detail.JOINING)}
    if not _arrays(found) and not any(map(_opaque, found.values())):
        raise next(iter(found.values()), ValueError(f"{files.label([path])} holds no arrays."))  # type: ignore[misc]
    return found


def _arrays(found: Variables) -> list[str]:
    return [name for name, member in found.items() if isinstance(member, Variable) or _opaque(member)]


def _opaque(member: Side) -> Opaque | None:
    return member.tensor if isinstance(member, OpaqueTensor) else None


def _verdict(a: Side, b: Side) -> str | None:
    """The status of a pair whose values are not compared, or None for one whose values are."""
    if a is None or b is None:
        return "only in A" if b is None else "only in B"
    if isinstance(a, Variable) and isinstance(b, Variable):
        if a.stored.shape != b.stored.shape:
            return "shapes differ"
        found = disagreement(a.description, b.description)
        return found and f"{found[0]} differ"
    ours, theirs = _opaque(a), _opaque(b)
    if ours is not None and theirs is not None and ours.code == theirs.code:
        is_alike = (ours.shape, ours.content.shape) == (theirs.shape, theirs.content.shape)
        return None if is_alike else "shapes differ"
    note(f"not compared: {b if isinstance(a, Variable) else a}")
    return "not compared"


def _differing_bytes(*pair: Side) -> nf.Array:
    ours, theirs = (nf.Array(source(tensor.content)) for each in pair if (tensor := _opaque(each)))
    return (ours != theirs).any()


def _side(member: Side, decode: bool) -> Comparison | None:
    if isinstance(member, Variable):
        return {"shape": member.stored.shape, "dtype": member.values(decode).dtype.name}
    if (tensor := _opaque(member)) is not None:
        return {"shape": tensor.shape, "dtype": tensor.code}
    return None if member is None else {"shape": None, "dtype": None}


def _figures(found: dict[str, Any]) -> Comparison:
    outside, nonfinite, largest = (found[key].item() for key in ("outside", "nonfinite", "max_diff"))
    gap, size_a, size_b = sizes(found["norms"])
    shares = [c * (p / size_a) * (q / size_b) for p, q, c in found["norms"][1] if p and q]
    return {
        "status": "differs" if outside or nonfinite else "close" if largest else "equal",
        "outside": outside,
        "nonfinite": nonfinite,
        "max_diff": largest,
        "rel_norm2": gap / size_b if size_b else math.inf if gap else 0.0,
        "cosine": min(max(float(sum(shares)), -1.0), 1.0) if size_a and size_b else math.nan,
    }


def _both(*texts: str) -> str:
    return " / ".join(dict.fromkeys(texts))


def _as_table(records: dict[str, Comparison]) -> str:
    lines = [["name", "status", "shape", "dtype", *_FIGURES]]
    for name, record in records.items():
        sides = [record[side] for side in "ab" if record[side] and record[side]["dtype"]]
        shape, dtype = _both(*(shape_text(s["shape"]) for s in sides)), _both(*(s["dtype"] for s in sides))
        # A cosine gets more digits, since what matters is how far it falls short of 1.
        figures = [cell(record[key], 10 if key == "cosine" else 5) for key in _FIGURES]
        lines.append([shortened(name), record["status"], shape, dtype, *figures])
    differing = sum(record["status"] not in _AGREED for record in records.values())
    return f"{table(lines, left=4)}\nDiffering: {differing:,} of {counted(len(records), 'tensor')}"
