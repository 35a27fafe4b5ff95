"""Show the statistics and distribution of each tensor in a file."""

from __future__ import annotations

import math
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path

import ndfold as nf
from ndfold.cli import files, report
from ndfold.cli.arguments import Parser, add_settings, fractions
from ndfold.cli.axes import axes, numbered
from ndfold.cli.distributions import DistributionOptions
from ndfold.cli.figures import Row, TensorSummary, described, listed
from ndfold.cli.formatting import cell, percentile, shape_text, strict_json
from ndfold.cli.terminal import note, shortened, sparkline, table
from ndfold.ir.indexing import Axes, volume
from ndfold.storage.formats import UnfitRowError
from ndfold.storage.location import Location
from ndfold.storage.publish import published

_COLUMNS = ("count", "nan", "inf", "zeros", "min", "max", "mean", "std", "norm2")
_SPARSE_COLUMNS = ("nnz", "density")
_QUANTILES = (0.01, 0.25, 0.5, 0.75, 0.99)
_BINS, _PAGE_BINS = 20, 80  # the first divides the second
_MAX_SLICES, _MAX_PAGE_SLICES = 250_000, 10_000  # each is a row to format, or a chart to draw


_EPILOG = """\
The min, max, mean, std and norm2 are those of the finite values. nnz is the
number of values that a sparse array stores. For complex values, the quantiles
and the histogram are those of the magnitudes.

examples:
  ndfold describe model.safetensors --histogram
  ndfold describe table.npy --axis 0 --quantiles 0.5,0.99
  ndfold describe model.safetensors --html report.html
"""


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s FILE [FILE ...] [options]"
    parser.epilog = _EPILOG
    parser.add_argument(
        "inputs",
        metavar="FILE",
        nargs="+",
        help=f"{files.INPUTS} Any other folder is described file by file.",
    )
    parser.add_argument("--name", metavar="TENSOR", help="describe only this tensor")
    parser.add_argument(
        "--axis",
        metavar="N",
        type=axes,
        action="extend",
        help="summarise along only this axis or named dimension, so 0 describes each column of a matrix. "
        "Write 0,1 for several",
    )
    parser.add_argument(
        "--quantiles",
        metavar="Q,Q",
        type=fractions,
        nargs="?",
        const=_QUANTILES,
        default=(),
        help=f"add exact quantiles, each from 0 to 1 (default: {','.join(map(str, _QUANTILES))})",
    )
    parser.add_argument("--histogram", action="store_true", help="add a small histogram, from min to max")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument("--html", metavar="OUT", help="also write a report with charts to this .html file")
    parser.add_argument("--overwrite", action="store_true", help="replace the --html file if it exists")
    files.add_opening(parser)
    add_settings(parser)


def run(args: Namespace) -> None:
    page = None if args.html is None else Location.of(args.html, dict(args.storage_option))
    if page is not None and page.suffix not in (".html", ".htm"):
        raise ValueError(f"--html names the page to write, which must end in .html, unlike {page.label}.")
    opened, chosen = files.chosen_arrays(args, args.inputs), None
    if args.axis is not None:
        chosen = _axes_of_each(opened, args.axis, _MAX_PAGE_SLICES if page else _MAX_SLICES)
    tensors = {name: opened[name].x for name in chosen or opened}
    if page is None:
        options = DistributionOptions(args.quantiles, _BINS if args.histogram else 0)
    else:
        options = DistributionOptions(args.quantiles or _QUANTILES, _PAGE_BINS, outliers=True)
    with nullcontext() if page is None else published(page, args.overwrite) as draft:
        found = _described(tensors, chosen, options)
        if draft is not None:
            Path(draft).write_text(report.page(files.label(args.inputs), _rows(found)), encoding="utf-8")
    print(_as_json(found) if args.json else _as_table(_rows(found), args.quantiles, args.histogram))


def _described(
    tensors: dict[str, nf.Array], chosen: dict[str, Axes] | None, options: DistributionOptions
) -> dict[str, TensorSummary]:
    """Only reading a table's column shows whether an array can hold it. If one fails, each is taken alone."""
    try:
        return described(tensors, chosen, options)
    except UnfitRowError:
        if len(tensors) == 1:
            raise
    found, refused = dict[str, TensorSummary](), []
    for name, x in tensors.items():
        try:
            found |= described({name: x}, chosen, options)
        except UnfitRowError as error:
            refused.append(str(error))
    if not found:
        raise UnfitRowError(refused[0])
    for reason in refused:
        note(f"left out: {reason}")
    return found


def _axes_of_each(tensors: dict[str, files.Tensor], chosen: list[int | str], limit: int) -> dict[str, Axes]:
    """The chosen axes of each tensor that has them. A checkpoint's matrices have one that its biases lack."""
    kept, refused = {}, []
    for name, (x, dimensions) in tensors.items():
        try:
            kept[name] = frozenset(axis % x.ndim for axis in numbered(chosen, x.ndim, dimensions))
        except ValueError as error:
            refused.append(f"{shortened(name)}: {error}")
    if not kept:
        raise ValueError(refused[0])
    slices = sum(volume(x.shape, set(range(x.ndim)) - kept[n]) for n, (x, _) in tensors.items() if n in kept)
    if slices > limit:
        raise ValueError(
            f"--axis leaves {slices:,} slices to describe, and the limit is {limit:,}. "
            "Name more axes, or save each figure with 'ndfold reduce'."
        )
    for reason in refused:
        note(f"left out: {reason}")
    return kept


def _rows(found: dict[str, TensorSummary]) -> list[Row]:
    return [row for name, each in found.items() for row in each.rows(name)]


def _as_json(found: dict[str, TensorSummary]) -> str:
    return strict_json(
        {
            name: {"shape": each.x.shape, "dtype": each.x.dtype.name, **listed(each.figures)}
            for name, each in found.items()
        }
    )


def _as_table(rows: list[Row], quantiles: tuple[float, ...], histogram: bool) -> str:
    columns = _SPARSE_COLUMNS + _COLUMNS if any("nnz" in row.figures for row in rows) else _COLUMNS
    lines = [["name", "shape", "dtype", *columns, *map(percentile, quantiles)]]
    if histogram:
        lines[0].append("histogram")
    for name, shape, dtype, figures in rows:
        values = [figures.get(column, math.nan) for column in columns]
        values += [figures.get("quantiles", {}).get(str(q), math.nan) for q in quantiles]
        lines.append([shortened(name), shape_text(shape), dtype, *map(cell, values)])
        if histogram:
            counts = figures["histogram"]["counts"] if "histogram" in figures else []
            lines[-1].append(sparkline(counts, _BINS) if any(counts) else "-")
    return table(lines, left=3)
