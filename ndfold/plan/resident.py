"""Data that is on a device already. It is used where it lies, in blocks as large as scratch memory allows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from ndfold.backends.schedule import InPlace
from ndfold.ir.indexing import IndexMap, Shape, axes_of, tile_strides
from ndfold.ir.node import Expr
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes, walk
from ndfold.plan.lowering import EARLIER
from ndfold.stages.lookup import suits_a_device
from ndfold.storage.protocol import Stored

_SMALL_SHARE = 16  # an array that is so many times smaller than the largest may come from the host


def is_resident(arrays: Iterable[Stored | Expr]) -> bool:
    """Whether a job with these inputs brings next to nothing from the host."""

    def beneath(x: Stored | Expr) -> Sequence[Stored | Expr]:
        if isinstance(x, Stored) or x.op in EARLIER or _is_made_on_host(x):
            return ()
        return [x.attr] if x.op is Op.SOURCE else x.args

    sizes = [
        (math.prod(x.shape) * x.dtype.itemsize, isinstance(x, Stored) and x.on_device)
        for x in walk(list(arrays), beneath)
        if isinstance(x, Stored) or _is_made_on_host(x)
    ]
    largest = max([size for size, _ in sizes], default=0)
    return all(on_device for size, on_device in sizes if size * _SMALL_SHARE >= largest)


def is_on_device(operands: Sequence[Expr]) -> bool:
    """As `is_resident`, but not for generated data and earlier results, which are wherever the backend is."""
    sources = (x.attr for x in nodes(*operands) if x.op is Op.SOURCE)
    return any(source.is_whole_on_device for source in sources) and is_resident(operands)


def _is_made_on_host(x: Expr) -> bool:
    if x.op is Op.LOOKUP:
        return not suits_a_device(x.args[0].shape)
    return x.op in (Op.COMPRESS, Op.INSERT) or (x.op is Op.REGROUP and x.attr.listed is not None)


def read_in_place(
    position: int, source: Stored, index_map: IndexMap, shape: Shape, block: Shape | None
) -> InPlace | None:
    """How to read a source where it lies, if that can be done. With no `block`, boxes have any shape."""
    strides = _strides(source, index_map, shape)
    if strides is None:
        return None
    return InPlace(position, () if block and _is_gapless(strides, index_map, block) else strides)


def written_in_place(
    position: int, target: Stored | None, index_map: IndexMap, shape: Shape, block: Shape
) -> InPlace | None:
    """The same, for an output. With no `target`, it goes to a new array on the device."""
    strides = (
        tile_strides(shape, axes_of(index_map)) if target is None else _strides(target, index_map, shape)
    )
    return (
        InPlace(position, ()) if strides and all(shape) and _is_gapless(strides, index_map, block) else None
    )


def _strides(array: Stored, index_map: IndexMap, shape: Shape) -> Shape | None:
    """Along each axis of the domain, in elements, if the array has a value for every position."""
    if not array.is_whole_on_device or not all(shape):
        return None
    found = [0] * len(shape)
    for (axis, source, window), stride in zip(index_map, array.strides, strict=True):
        if not source or stride % array.dtype.itemsize or (axis is not None and len(window) != shape[axis]):
            return None
        if axis is not None:
            found[axis] = source.step * stride // array.dtype.itemsize
    return tuple(found)


def _is_gapless(strides: Shape, index_map: IndexMap, block: Shape) -> bool:
    gapless = tile_strides(block, axes_of(index_map))
    return all(n == 1 or a == b for n, a, b in zip(block, strides, gapless, strict=True))
