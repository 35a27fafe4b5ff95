"""The shape of a saved array's chunks and shards: as asked for, or else one that suits its source."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ndfold.errors import Message, Parameter
from ndfold.ir.indexing import Shape
from ndfold.ir.operations import checked_chunks
from ndfold.storage.pieces import tile_shape
from ndfold.storage.protocol import Description

CHUNK_BYTES = 2**22  # large enough to hide the cost of a file or a request, and quick to decode
KEPT_CHUNK_BYTES = range(2**18, 2**26)  # a source's chunks of such a size are kept


class Chunking(NamedTuple):
    """The arguments `chunks` and `shards` of a save."""

    chunks: Any = None
    shards: Any = None

    def for_each_rank(self, shapes: Mapping[str | None, Shape]) -> Chunking:
        """A dataset's arrays differ in rank, so a length for each axis is for those with as many axes."""
        return Chunking(*(_for_each_rank(asked, shapes, word) for word, asked in self._asdict().items()))

    def by_array(
        self, shapes: Mapping[str | None, Shape], descriptions: Mapping[str | None, Description]
    ) -> dict[str | None, Chunking]:
        chunks, shards = (
            _by_array(asked, shapes, descriptions, word) for word, asked in self._asdict().items()
        )
        return {name: Chunking(chunks.get(name), shards.get(name)) for name in shapes}

    def shapes(self, shape: Shape, itemsize: int, own: Shape, order: list[int]) -> tuple[Shape, Shape | None]:
        """One array's chunks and shards. The arguments are those of `chunk_shape`."""
        chunks = chunk_shape(self.chunks, shape, itemsize, own, order)
        if self.shards is None or not shape:
            return chunks, None
        asked = self.shards
        if isinstance(asked, dict):
            asked = [asked.get(axis, length) for axis, length in enumerate(chunks)]
        shards, lengths = list(_clipped(checked_chunks(asked, shape, "shards"), shape)), list(chunks)
        for axis, (shard, chunk) in enumerate(zip(shards, chunks, strict=True)):
            is_chosen = axis in self.chunks if isinstance(self.chunks, dict) else self.chunks is not None
            if shard >= shape[axis]:
                shards[axis] = -(-shard // chunk) * chunk
            elif not is_chosen:
                lengths[axis] = _nearest_divisor(shard, chunk)
            elif shard % chunk:
                problem = (
                    f" must hold whole chunks, but {shard:,} is no multiple of {chunk:,} along axis {axis}."
                )
                raise ValueError(Message(Parameter("shards"), problem))
        return tuple(lengths), tuple(shards)


def _nearest_divisor(n: int, wanted: int) -> int:
    divisors = (each for k in range(1, math.isqrt(n) + 1) if n % k == 0 for each in (k, n // k))
    return min(divisors, key=lambda each: max(each / wanted, wanted / each))


def _for_each_rank(chunks: Any, shapes: Mapping[str | None, Shape], word: str) -> Any:
    if not isinstance(chunks, tuple | list) or len(shapes) < 2:
        return chunks
    if suited := {name: chunks for name, shape in shapes.items() if len(shape) == len(chunks)}:
        return suited
    problem = f" has {len(chunks)} lengths, and no array has as many axes."
    raise ValueError(Message(Parameter(word), problem))


def _by_array(
    chunks: Any, shapes: Mapping[str | None, Shape], descriptions: Mapping[str | None, Description], word: str
) -> dict[str | None, Any]:
    """What `chunks` asks for each array. Lengths that it gives by dimension become a dict by axis.

    A dimension's coordinate is read whole, so such lengths leave it alone, as they do in xarray.
    """
    if not isinstance(chunks, Mapping):
        return dict.fromkeys(shapes, chunks)
    dimensions = {name for each in descriptions.values() for name in each.dimensions or () if name}
    if unknown := [key for key in chunks if key not in shapes and key not in dimensions]:
        known = f" or their dimensions, {', '.join(map(repr, sorted(dimensions)))}" if dimensions else ""
        problem = f" names {unknown[0]!r}, which is not among the arrays to save{known}."
        raise ValueError(Message(Parameter(word), problem))
    # A dimension has one length, so several are for the array of that name.
    found = {
        key: own for key, own in chunks.items() if key not in dimensions or isinstance(own, tuple | list)
    }
    lengths = {key: own for key, own in chunks.items() if key not in found}
    for name, description in descriptions.items():
        names = () if description.is_coordinate else description.dimensions or ()
        if by_axis := {axis: lengths[each] for axis, each in enumerate(names) if each in lengths}:
            found.setdefault(name, by_axis)
    return found


def chunk_shape(asked: Any, shape: Shape, itemsize: int, own: Shape, order: list[int]) -> Shape:
    """The chunks for an array whose source has the chunks `own`, and whose axes run slowest first in `order`.

    `asked` is None, lengths as `checked_chunks` takes them, or those of some axes in a dict.
    """
    if asked is not None and not isinstance(asked, dict):
        return _clipped(checked_chunks(asked, shape), shape)
    usual = _clipped(own, shape)
    if (size := math.prod(usual) * itemsize) not in KEPT_CHUNK_BYTES:
        usual = tile_shape(shape, usual if size < CHUNK_BYTES else None, order, CHUNK_BYTES // itemsize)
    if asked is None:
        return usual
    lengths = list(_clipped(checked_chunks([asked.get(k, n) for k, n in enumerate(usual)], shape), shape))
    # A whole axis of time beside whole maps would make one chunk of the array.
    while math.prod(lengths) * itemsize >= KEPT_CHUNK_BYTES.stop:
        if not (free := [axis for axis, n in enumerate(lengths) if axis not in asked and n > 1]):
            break
        longest = max(free, key=lengths.__getitem__)
        lengths[longest] = -(-lengths[longest] // 2)
    return tuple(lengths)


def _clipped(block: Shape, shape: Shape) -> Shape:
    return tuple(max(min(length, n), 1) for length, n in zip(block, shape, strict=True))
