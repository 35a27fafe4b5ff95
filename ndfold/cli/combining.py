"""Converting the files of one dataset, where they cannot simply be put end to end in the order given."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

import numpy as np

import ndfold as nf
from ndfold.api.files import locations
from ndfold.cli import casting, files
from ndfold.errors import FormatError
from ndfold.execution.merging import described_in, labels
from ndfold.storage import matching
from ndfold.storage.comparing import agreed
from ndfold.storage.formats import Detail, dispatch
from ndfold.storage.location import Location
from ndfold.storage.protocol import Description, blank
from ndfold.storage.variables import Variable


def _places(args: Namespace) -> list[Location]:
    return locations(args.inputs, dict(args.storage_option), needs_order=False)


def _described(place: Location) -> dict[str, Description]:
    found = described_in(matching.listed(place, Detail.JOINING))
    return {name: each.description for name, each in found.items()}


def may_combine(args: Namespace) -> bool:
    """Whether the input is several files with coordinates, and no flag says how to join them."""
    if args.raw is not None or args.stack or args.join_axis is not None or len(places := _places(args)) < 2:
        return False
    first = _described(places[0])
    has_dimensions = all(each.dimensions is not None and "/" not in name for name, each in first.items())
    return has_dimensions and bool(labels(first) or any(not each.dimensions for each in first.values()))


def lie_in_order(args: Namespace, found: matching.Variables) -> bool:
    """Whether every member was joined, and each joined coordinate only rises or only falls."""
    excluded = files.excluded(args, found)
    for name, member in found.items():
        if not isinstance(member, Variable):
            if name not in excluded or not isinstance(member, FormatError):
                return False
        elif len(member.parts) > 1 and member.description.is_coordinate:
            values = nf.Array(member.values()).compute()
            if not ((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()):
                return False
    return True


def opened(args: Namespace) -> Any:
    """The files as one xarray dataset, in the order of their coordinates."""
    places = _places(args)
    groups = [dispatch.groups(place) for place in places]
    for place, own in zip(places, groups, strict=True):
        others = [*filter(None, own), *dispatch.other_files(place)]
        if lost := set(others) - files.excluded(args, others):
            raise ValueError(f"{place.label} also holds {min(lost)!r}, which --exclude must leave out.")
    # Coordinates that are left out still decide where each file belongs.
    first = _described(places[0])
    unread = files.excluded(args, first) - labels(first)
    dataset = nf.open_dataset(
        args.inputs,
        decode=args.decode,
        storage_options=dict(args.storage_option) or None,
        drop_variables=sorted(unread),
    )
    files.check_exclusions(args, [*first, *dataset.variables, *groups[0], *dispatch.other_files(places[0])])
    shared = agreed([each.get("", {}) for each in groups])
    contradicted = groups[0].get("", {}).keys() - shared.keys()
    dataset.attrs = {key: value for key, value in dataset.attrs.items() if key not in contradicted}
    return dataset.drop_vars(files.excluded(args, dataset.variables))


def convert(args: Namespace, dataset: Any) -> None:
    if args.dtype is not None:
        numbers = {
            name: Variable([blank(name, each.dtype, Description(name, each.dims, each.attrs, "cf"))])
            for name, each in dataset.variables.items()
            if each.dtype.kind in "biufc" and (args.cast or name not in _labels(dataset))
        }
        for name in casting.chosen(numbers, args.dtype, args.cast, False):
            dataset[name] = _cast(dataset[name].variable, args.dtype, name)
    options = files.output(args).options
    nf.save(
        dataset,
        args.output,
        args.overwrite,
        replace=args.replace,
        chunks=args.chunks,
        shards=args.shards,
        storage_options=options,
    )


def _labels(dataset: Any) -> set[str]:
    described = {name: Description(name, each.dims, each.attrs) for name, each in dataset.variables.items()}
    return labels(described) | set(dataset.coords)


def _cast(variable: Any, dtype: np.dtype[Any], name: str) -> Any:
    values = casting.checked(nf.asarray(variable.data), dtype, name)
    return variable.to_base_variable().copy(data=values).drop_encoding()
