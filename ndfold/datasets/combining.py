"""One dataset from many files, in the order of their coordinates."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ndfold.array import Array
from ndfold.datasets.encodings import differently_coded, joined_metadata
from ndfold.datasets.parts import File, load, stored_in
from ndfold.datasets.reader import Reader, as_xarray_has_it, dropping, move_range_to_encoding
from ndfold.datasets.tiling import Place, Tiler, Tiling, conflict, nested
from ndfold.errors import Message, Remedy
from ndfold.ir.node import Expr
from ndfold.ir.operations import source
from ndfold.ir.rearranging import reshape
from ndfold.storage.joined import check_unrounded
from ndfold.storage.location import Location
from ndfold.storage.pieces import regular_cuts
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.remote.waiting import for_each
from ndfold.storage.variables import Variable, check_agreement, concatenated


def combined(locations: Sequence[Location], reader: Reader) -> Any:
    tiler = Tiler(for_each(lambda location: File(location, reader), locations, locations), reader)
    # Data come first, so that an error names what is missing by the variable and not by its coordinate.
    names = sorted(tiler.variables, key=lambda name: (name in tiler.coordinates, name in tiler.loaded))
    tilings = {name: tiler.tilings(tiler.variables[name]) for name in names}
    _check_lengths(tiling for each in tilings.values() for tiling in each)
    variables = {}
    for name, (tiling, *repeats) in tilings.items():
        variables[name] = _variable(tiling, name in tiler.loaded, reader)
        for repeat in repeats if name not in tiler.ordering else ():
            if not variables[name].equals(_variable(repeat, name in tiler.loaded, reader)):
                raise conflict(tiling.first, repeat.first)
    first = max((each[0] for each in tilings.values()), key=lambda each: len(each.parts)).first.file.outline
    ordered = {name: variables[name] for name in (*first.variables, *variables) if name in variables}
    coordinates = {name: ordered.pop(name) for name in list(ordered) if name in tiler.coordinates}
    dataset = reader.xarray.Dataset(ordered, coordinates, first.attrs)
    dataset.encoding = {key: value for key, value in first.encoding.items() if key != "source"}
    return dataset


def _check_lengths(tilings: Iterable[Tiling]) -> None:
    """Refuse a part that does not fill its place, or whose length is not that of another variable."""
    wholes: dict[str, tuple[int, str]] = {}
    for tiling in tilings:
        for place, part in tiling.parts.items():
            along = zip(tiling.dimensions, tiling.orders, place, tiling.shape_of(place), strict=True)
            for dimension, order, n, length in along:
                if order:
                    expected, other = order.spans[n].values.size, order.spans[n].label
                else:
                    expected, other = wholes.setdefault(dimension, (length, part.label))
                if length != expected:
                    problem = f"{part.label} has length {length:,} along {dimension!r}, and {other} has"
                    raise ValueError(
                        Message(f"{problem} {expected:,}. Leave it out with ", dropping(part.name), ".")
                    )


def _variable(tiling: Tiling, is_loaded: bool, reader: Reader) -> Any:
    parts = list(tiling.parts.values())
    first, other = parts[0].file.outline.variables[parts[0].name], differently_coded(parts)
    if other and not reader.decode and "units" not in first.encoding:
        raise ValueError(
            Message(
                f"{parts[0].label} and {other.label} differ in their dtype, units, packing or fill value, "
                "so their stored numbers cannot be joined. ",
                Remedy.DECODE,
            )
        )
    values: Array | Values
    if is_loaded:
        values = _loaded(tiling, reader)
    else:
        values = Array(_lazy(tiling, reader.decode))
        values = values if other else as_xarray_has_it(values, first)
        values = values.rechunk(_chunks(tiling)) if len(parts) > 1 else values
    variable = reader.xarray.Variable(tiling.dimensions, values, *joined_metadata(first, tiling, values))
    if reader.decode:
        move_range_to_encoding(variable)
    return variable


def _loaded(tiling: Tiling, reader: Reader) -> Values:
    load(list(tiling.parts.values()), reader)
    blocks = {at: np.broadcast_to(part.values, tiling.shape_of(at)) for at, part in tiling.parts.items()}
    values: Values = np.array(nested(blocks, np.concatenate))
    for part in tiling.parts.values():
        if values.dtype.kind == "f":
            check_unrounded(part.values, values.dtype, part.label)
    return values


def _lazy(tiling: Tiling, decode: bool) -> Expr:
    """Parts along the axis that has the most become one source, so the expression stays small."""
    check_agreement(stored_in(tiling.parts.values()))
    if not tiling.dimensions:
        return Variable(stored_in(tiling.parts.values())).values(decode)
    axis, rows = int(np.argmax(tiling.counts)), dict[Place, list[Place]]()
    for place in tiling.parts:
        rows.setdefault((*place[:axis], 0, *place[axis + 1 :]), []).append(place)
    blocks = {}
    for start, row in rows.items():
        joined = Variable(
            stored_in(tiling.parts[place] for place in row), max(axis - tiling.added, 0), axis < tiling.added
        )
        shape = [*tiling.shape_of(start)]
        shape[axis] = sum(tiling.shape_of(place)[axis] for place in row)
        blocks[start] = reshape(joined.values(decode), tuple(shape)), joined.stored.label
    return nested(blocks, lambda row, along: (concatenated(row, along), row[0][1]))[0]


def _chunks(tiling: Tiling) -> tuple[tuple[int, ...], ...]:
    """Chunks that end where files do. Within a file they are the stored ones, if it has any."""
    largest: Stored = max(stored_in(tiling.parts.values()), key=lambda each: each.nbytes)
    usual, chunks = Array(source(largest)).chunksize, []
    for axis, count in enumerate(tiling.counts[tiling.added :]):
        lengths = []
        for n in range(count):
            place = tuple(n if k == tiling.added + axis else 0 for k in range(len(tiling.counts)))
            [stored] = stored_in([tiling.parts[place]])
            step = max((stored.storage_chunks or usual)[axis], 1)
            lengths += [b - a for a, b in pairwise(regular_cuts((stored.shape[axis],), (step,))[0])]
        chunks.append(tuple(lengths) or (0,))
    return (*((1,) * count for count in tiling.counts[: tiling.added]), *chunks)
