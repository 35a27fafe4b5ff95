"""Saving an xarray Dataset or DataArray, so that no old coordinate ever labels new values."""

from __future__ import annotations

import sys
from typing import Any

from ndfold.array.base import expression
from ndfold.array.dataset_encoding import contents_of
from ndfold.execution import merging, saving
from ndfold.execution.chunks import Chunking
from ndfold.execution.computation import Computation
from ndfold.ir.node import Expr
from ndfold.storage.comparing import same_values
from ndfold.storage.formats import Groups, Members, cf, dispatch
from ndfold.storage.formats.text import Text
from ndfold.storage.location import Location
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored

# How xarray's writers store a DataArray that has no name, or that of one of its coordinates.
UNNAMED, _OWN_NAME = "__xarray_dataarray_variable__", "__xarray_dataarray_name__"


def save_dataset(
    x: Any,
    location: Location,
    overwrite: bool,
    replace: bool,
    name: str | None,
    chunking: Chunking,
    groups: Groups,
    scheduler: Any,
) -> None:
    is_array, kind = isinstance(x, sys.modules["xarray"].DataArray), dispatch.written_as(location)
    if name is not None and not is_array:
        raise ValueError("A Dataset's variables have their own names, so leave out name=.")
    if kind not in dispatch.WITH_ATTRIBUTES:
        named = {name: x} if is_array else x.data_vars
        values = saving.Contents({key: expression(each.data, share=True) for key, each in named.items()})
        return saving.save(values._replace(groups=groups), location, overwrite, replace, chunking, scheduler)
    dataset = _holding(x, name) if is_array else x

    def save(packs_lazily: bool) -> None:
        contents = contents_of(dataset, kind, packs_lazily)
        old = {} if replace else merging.members_of(location)
        is_whole = _takes_its_place(contents, old)
        if not is_whole:
            contents = _beside(contents, old, location, overwrite, scheduler)
        lengths = chunking.for_each_rank(contents.shapes)
        saving.save(contents, location, overwrite or replace, is_whole, lengths, scheduler)

    try:
        save(packs_lazily=True)
    except cf.PackingError:  # nothing was published
        save(packs_lazily=False)


def _holding(array: Any, name: str | None) -> Any:
    """A dataset from which `xarray.open_dataarray` gives the array."""
    name = array.name if name is None else name
    if name is not None and name not in array.coords and name not in array.dims:
        return array.to_dataset(name=name)
    return array.to_dataset(name=UNNAMED).assign_attrs({} if name is None else {_OWN_NAME: name})


def _labels(old: Members) -> set[str]:
    arrays = merging.described_in(old)
    return merging.labels({name: each.description for name, each in arrays.items()}) & arrays.keys()


def _takes_its_place(contents: saving.Contents, old: Members) -> bool:
    """Whether the new variables replace all the old ones, apart from coordinates that only those had."""
    if any(each.description.name is None for each in merging.described_in(old).values()):
        return True  # the store is one array
    data = old.keys() - _labels(old)
    return (data or old.keys()) <= contents.arrays.keys()


def _beside(
    contents: saving.Contents, old: Members, location: Location, overwrite: bool, scheduler: Any
) -> saving.Contents:
    """What to add to a container that keeps other variables. The coordinates that they share must agree."""
    stored = merging.described_in(old)
    shared: dict[str, Stored] = {}
    for name in _labels(old) & contents.arrays.keys():
        values = contents.arrays[name]
        if isinstance(values, Expr):
            [found] = Computation([values], [None], scheduler=scheduler).run()
            shared[name] = InMemory(found).described(contents.descriptions[name])
        elif isinstance(values, Text):
            shared[name] = values
    merging.check_compatible(contents, stored, shared, location.label, is_strict=True)
    kept = {name for name, each in shared.items() if same_values(each, stored[name])}
    return contents._replace(
        arrays={name: each for name, each in contents.arrays.items() if name not in kept},
        groups=merging.merged_attributes(location, contents.groups, overwrite),
    )
