"""Having several sweeps take turns on a few rows, so that the later ones find them in the cache.

The dearest sweep fetches the next rows meanwhile, which hides the wait for memory behind its arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ndfold.backends.fused_loop import FusedLoop, cost
from ndfold.backends.llvm.loops import LANES
from ndfold.backends.protocol import OFFSETS, Address
from ndfold.ir.indexing import Shape, volume
from ndfold.ir.ops import Op

SLAB = 2**15  # elements: two slabs of float32 fit any second-level cache
_MOST = 64  # in one block


class Turn(NamedTuple):
    fused_loop: FusedLoop
    shape: Shape
    places: dict[int, Address]
    fetch_next: bool = False


def in_slabs(fused_loops: Sequence[FusedLoop], shape: Shape, places: dict[int, Address]) -> Iterator[Turn]:
    """Slabs are cut along the block's slowest axis, wherever neighbouring sweeps keep that axis."""
    axis = next((axis for axis, n in enumerate(shape) if n > 1 and OFFSETS not in places), -1)
    for keeps, group in itertools.groupby(
        fused_loops, lambda fused_loop: axis in fused_loop.axes - fused_loop.reduced
    ):
        run = list(group)
        sizes = [volume(shape, fused_loop.axes) for fused_loop in run]
        if not keeps or sum(size > SLAB for size in sizes) < 2:
            yield from (Turn(fused_loop, shape, places) for fused_loop in run)
            continue
        rows = max(SLAB * shape[axis] // max(sizes), -(-shape[axis] // _MOST))
        rows = rows // LANES * LANES or rows
        dearest = max(zip(sizes, run, strict=True), key=lambda each: each[0] * cost(each[1].body))[1]
        for first in range(0, shape[axis], rows):
            slab = (*shape[:axis], min(rows, shape[axis] - first), *shape[axis + 1 :])
            for fused_loop in run:
                yield Turn(
                    fused_loop, slab, _moved(fused_loop, shape, places, axis, first), fused_loop is dearest
                )


def _moved(
    fused_loop: FusedLoop, shape: Shape, places: dict[int, Address], axis: int, rows: int
) -> dict[int, Address]:
    steps = {~n: dict(index.attr.steps).get(axis, 0) for n, index in fused_loop.indices}
    dtypes = {i.attr: i.dtype for i in fused_loop.body if i.op is Op.TILE}
    dtypes |= {k: fused_loop.body[n].dtype for n, k in fused_loop.stores}
    for k, (n, axes) in enumerate(fused_loop.operands):
        steps[n] = volume(shape, axes - {axis}) * dtypes[k].itemsize * (axis in axes)
    return {key: Address(places[key].base, places[key].offset + rows * step) for key, step in steps.items()}
