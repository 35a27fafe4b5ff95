"""The flags that have `ndfold reduce` work over groups, windows or prefixes."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import ndfold as nf
from ndfold.array import expression
from ndfold.array.slices import Slices
from ndfold.cli import files
from ndfold.cli.arguments import Parser
from ndfold.cli.messages import Wording
from ndfold.ir.node import require

WORDING: Wording = {"labels": "--by"}
LARGEST_LOADED = 2**22  # labels; those in memory let a plan read only the rows of some groups at a time
_NEEDS = {"by_name": "by", "groups": "by", "center": "window", "min_count": "window"}


def add_flags(parser: Parser) -> None:
    group = parser.add_argument_group(
        "groups, windows and prefixes", "These work along --axis, which is then 0 by default."
    )
    form = group.add_mutually_exclusive_group()
    form.add_argument(
        "--by",
        metavar="LABELS",
        help="give a result for each label in this file. Labels are integers from 0, and a -1 or a missing "
        "value leaves an element out",
    )
    form.add_argument(
        "--window", metavar="N", type=int, help="give a result for each sliding window of N elements"
    )
    form.add_argument(
        "--cumulative", action="store_true", help="give a running result, of all the elements up to each one"
    )
    group.add_argument("--by-name", metavar="TENSOR", help="the tensor to use, if LABELS holds several")
    group.add_argument(
        "--groups",
        metavar="N",
        type=int,
        help="the number of groups for --by (default: the largest label plus one)",
    )
    group.add_argument(
        "--center",
        action="store_true",
        help="put each element in the middle of its window, and not at the end",
    )
    group.add_argument(
        "--min-count",
        metavar="N",
        type=int,
        help="give NaN for a window with fewer values than this (default: the window's length)",
    )


def _is_given(args: Namespace, name: str) -> bool:
    value = getattr(args, name, None)
    return value is not None and value is not False


def chosen_flag(args: Namespace) -> str | None:
    """The flag that chooses a form, if one does. It raises if other flags do not go with that."""
    for name, needed in _NEEDS.items():
        if _is_given(args, name) and not _is_given(args, needed):
            raise ValueError(f"--{name.replace('_', '-')} goes with --{needed}, which is missing.")
    flag = next((f"--{name}" for name in ("by", "window", "cumulative") if _is_given(args, name)), None)
    if flag and _is_given(args, "keepdims"):
        raise ValueError(f"--keepdims does not go with {flag}, whose result has the axis already.")
    if flag not in (None, "--by") and len(args.axis or []) > 1:
        raise ValueError(f"{flag} works along one axis, and --axis names {len(args.axis)}.")
    return flag


def opened_labels(args: Namespace) -> nf.Array:
    """The labels of --by, as integers. The flags that lay out or join the input do not apply."""
    plain = {"raw": None, "shape": None, "offset": None, "order": None, "join_axis": 0, "stack": False}
    own = Namespace(**vars(args) | plain)
    if args.by_name is None and len(files.members(own, [args.by])[0]) > 1:
        raise ValueError(f"{files.label([args.by])} holds several arrays, so --by-name is needed.")
    labels = files.one_array(own, [args.by], args.by_name).x
    if nf.isdtype(labels.dtype, "complex floating"):
        raise ValueError(f"--by must be integers, not {labels.dtype}.")
    if nf.isdtype(labels.dtype, "real floating"):  # as are the integers of a file that marks missing ones
        labels = nf.where(nf.isnan(labels), -1, labels.astype(nf.float64))
        is_whole = (labels == nf.floor(labels)) & (abs(labels) < 2**53)
        problem = f"--by must be integers, and {files.label([args.by])} has other numbers."
        labels = nf.Array(require(expression(is_whole), expression(labels), ValueError, problem)).astype(
            nf.int64
        )
    return labels


def slices_of(x: nf.Array, args: Namespace, labels: nf.Array | None) -> Slices[nf.Array]:
    """Without --axis, labels of several axes are for as many leading axes."""
    if not x.ndim:
        raise ValueError(f"{chosen_flag(args)} needs an axis, and the array has none.")
    if labels is not None:
        axes = tuple(args.axis or range(min(max(labels.ndim, 1), x.ndim)))
        given: Any = labels.compute() if labels.size <= LARGEST_LOADED else labels
        return x.groupby(given, axes if len(axes) > 1 else axes[0], args.groups)
    [axis] = args.axis or [0]
    return (
        x.cumulative(axis) if args.cumulative else x.rolling(args.window, axis, args.center, args.min_count)
    )
