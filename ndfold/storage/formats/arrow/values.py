"""Arrow's columns as NumPy arrays: numbers, or lists of them that have equal lengths, at any depth."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ndfold.errors import FormatError
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape
from ndfold.storage.formats import NotNumericError, UnfitRowError, UnsupportedNumbersError
from ndfold.storage.formats.table_parts import unfit_null
from ndfold.storage.protocol import Values

_DTYPES = {pa.from_numpy_dtype(dtype): dtype for dtype in map(np.dtype, "?bhilBHILefd")}
LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
_SMALL_CHUNK = 2**15  # bytes, which are copied sooner than a chunk of them is planned for
_JOINED_CHUNKS = 256  # small ones at once. A column with no more chunks than this is left as it is


def stored_type(kind: pa.DataType) -> pa.DataType:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def is_list(kind: pa.DataType) -> bool:
    return type(kind) in LISTS  # a map is a subclass of a list


class Leaf(NamedTuple):
    """A column of a table or, if that has records, one of their fields, such as "audio.samples"."""

    name: str
    types: tuple[pa.DataType, ...]  # from the column's own down to that of the values
    nodes: tuple[int, ...]  # the place of each among all the table's types, taken depth first
    is_period: bool = False  # its integers stand for pandas's spans of time

    @property
    def is_null(self) -> bool:
        """Whether its type says that every row is null. pandas writes that type if it finds no value."""
        return pa.types.is_null(self.types[-1]) and not any(is_list(stored_type(t)) for t in self.types)


def leaves(fields: Iterable[pa.Field]) -> list[Leaf]:
    """The leaves of a table, in the order in which files hold them."""
    numbers = itertools.count()

    def below(above: Leaf, own: pa.Field) -> Iterator[Leaf]:
        leaf = Leaf(above.name, (*above.types, own.type), (*above.nodes, next(numbers)), _is_period(own))
        if not (kind := stored_type(own.type)).num_fields:
            yield leaf
        for field in map(kind.field, range(kind.num_fields)):
            name = leaf.name if isinstance(kind, LISTS) else f"{leaf.name}.{field.name}"
            yield from below(leaf._replace(name=name), field)

    return [leaf for field in fields for leaf in below(Leaf(field.name, (), ()), field)]


def _is_period(field: pa.Field) -> bool:
    """Until pandas has registered its types with pyarrow, only the metadata names them."""
    named = (field.metadata or {}).get(b"ARROW:extension:name")
    return named == b"pandas.period" or getattr(field.type, "extension_name", None) == "pandas.period"


class _Misfit(Exception):
    """Its arguments are the position of an item that no array can hold, and what is wrong with it."""


class RowFormat(NamedTuple):
    """What each row of a column must be."""

    label: str
    dtype: DType
    lengths: Shape  # of its lists, outermost first
    shape: Shape  # the same, unless it is a tensor, whose values are one list
    is_null: bool  # no row has a list to give the length

    @classmethod
    def of(cls, leaf: Leaf, parts: Iterable[pa.Array], label: str) -> RowFormat:
        """A list that may have any length takes that of the first. `parts` are read only to find that."""
        *containers, last = map(stored_type, types := leaf.types)
        if leaf.is_period:
            raise NotNumericError(f"{label} holds periods of time, which ndfold does not compute on.")
        if pa.types.is_null(last):
            held = "empty lists or nulls" if any(map(is_list, containers)) else "nulls"
            raise NotNumericError(f"{label} has no values but {held}, so it has no dtype.")
        is_plain = all(is_list(each) or isinstance(each, pa.StructType) for each in containers)
        is_tensor = isinstance(types[0], pa.FixedShapeTensorType)
        is_permuted = is_tensor and (order := types[0].permutation or []) != sorted(order)
        if (dtype := _DTYPES.get(last)) is None or not is_plain or is_permuted:
            is_number = (dtype is not None or pa.types.is_decimal(last)) and not any(
                map(pa.types.is_map, containers)
            )
            problem = f"{label} has the type {types[0]!s:.200}, which ndfold does not compute on."
            raise (UnsupportedNumbersError if is_number else NotNumericError)(problem)
        lengths = [getattr(each, "list_size", None) for each in containers if is_list(each)]
        rest = iter(parts)
        while None in lengths and (part := next(rest, None)) is not None:
            found = itertools.zip_longest(lengths, _first_lengths(part))
            lengths = [first if known is None else known for known, first in found]
        shape = tuple(n or 0 for n in lengths)
        return cls(label, dtype, shape, tuple(types[0].shape) if is_tensor else shape, lengths[:1] == [None])

    def values(self, rows: pa.Array, first: int) -> Values:
        """Some rows, of which the first has that number. They share their memory if they have no nulls."""
        try:
            return self._values(rows, self.lengths).reshape(len(rows), *self.shape)
        except _Misfit as misfit:
            row, problem = misfit.args
            raise UnfitRowError(f"{self.label}: row {first + row:,} has {problem}") from None

    def _values(self, items: pa.Array, lengths: Shape) -> Values:
        items = _unwrapped(items)
        is_valid = _numbers(items.is_valid()) if items.null_count else None
        if is_valid is not None and self.dtype.kind != "f":
            raise _Misfit(is_valid.argmin(), unfit_null(self.dtype))
        if not lengths:
            numbers = _numbers(items)
            return numbers if is_valid is None else np.where(is_valid, numbers, np.nan)
        places = range(len(items)) if is_valid is None else np.flatnonzero(is_valid)
        if not isinstance(items, pa.FixedSizeListArray) and len(items):
            found = np.diff(_numbers(items.offsets))[slice(None) if is_valid is None else is_valid]
            if (wrong := found != lengths[0]).any():
                problem = f"a list of length {found[wrong.argmax()]:,}, and the first has {lengths[0]:,}."
                raise _Misfit(places[wrong.argmax()], f"{problem} Pad or cut the lists to one length.")
        try:
            values = self._values(items.flatten(), lengths[1:]).reshape(len(places), *lengths)
        except _Misfit as misfit:
            raise _Misfit(places[misfit.args[0] // lengths[0]], misfit.args[1]) from None
        if is_valid is None:
            return values
        filled = np.full((len(items), *lengths), np.nan, self.dtype)
        filled[places] = values
        return filled


def _numbers(items: pa.Array) -> Values:
    """What lies in an array's buffer, also beneath nulls. `to_numpy` would import pandas, which is slow."""
    if not len(items):  # then it may have no buffer
        return np.empty(0, _DTYPES[items.type])
    data, start, count = items.buffers()[1], items.offset, len(items)
    if (dtype := _DTYPES[items.type]).kind != "b":
        return np.frombuffer(memoryview(data).toreadonly(), dtype, count, start * dtype.itemsize)
    packed = np.frombuffer(data, np.uint8)[start // 8 :]
    return np.unpackbits(packed, count=start % 8 + count, bitorder="little")[start % 8 :].view(dtype)


def _unwrapped(items: pa.Array) -> pa.Array:
    """What lies within extension types and records. A record here has only the field that is read."""
    while isinstance(items, pa.ExtensionArray | pa.StructArray):
        items = items.storage if isinstance(items, pa.ExtensionArray) else items.flatten()[0]
    return items


def _first_lengths(items: pa.Array) -> Iterator[int]:
    """The length of the first list that is not null, at each depth that has one."""
    while is_list((items := _unwrapped(items)).type) and items.null_count < len(items):
        yield items.value_lengths().drop_null()[0].as_py()
        items = items.flatten()


def from_column(column: object, owner: str) -> list[Values]:
    """The values of each chunk of a pyarrow or Polars column. There is at least one."""
    chunked = pa.chunked_array([column] if isinstance(column, pa.Array) else column)
    [leaf, *others] = leaves([pa.field("", chunked.type)])
    if others:
        raise TypeError(f"{owner} holds records of several fields. Pass one field.")
    try:
        rows = RowFormat.of(leaf, chunked.chunks, owner)
    except FormatError as error:
        raise TypeError(str(error)) from None
    chunks = chunked.chunks
    if len(chunks) > _JOINED_CHUNKS:
        chunks = list(_joined(chunks, math.prod(rows.shape) * rows.dtype.itemsize))
    firsts = itertools.accumulate(map(len, chunks), initial=0)
    return list(map(rows.values, chunks, firsts)) or [np.empty((0, *rows.shape), rows.dtype)]


def _joined(chunks: Iterable[pa.Array], row_bytes: int) -> Iterator[pa.Array]:
    """The chunks, with each run of small ones copied into fewer."""
    for is_small, run in itertools.groupby(chunks, lambda chunk: len(chunk) * row_bytes < _SMALL_CHUNK):
        while some := list(itertools.islice(run, _JOINED_CHUNKS if is_small else 1)):
            yield pa.concat_arrays(some) if len(some) > 1 else some[0]
