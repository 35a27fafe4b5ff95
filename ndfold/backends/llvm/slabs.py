"""Having several sweeps take turns on a few rows, so that the later ones find them in the cache.

The dearest sweep fetches the next rows meanwhile, which hides the wait for memory behind its arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ndfold.backends.llvm.loops import LANES
from ndfold.backends.protocol import OFFSETS, Place
from ndfold.backends.schedule import Sweep, cost
from ndfold.expr.indexing import Shape, volume

SLAB = 2**15  # elements: two slabs of float32 fit any second-level cache
_MOST = 64  # in one block


class Turn(NamedTuple):
    sweep: Sweep
    shape: Shape
    places: dict[int, Place]
    fetch_next: bool = False


def in_slabs(sweeps: Sequence[Sweep], shape: Shape, places: dict[int, Place]) -> Iterator[Turn]:
    """Slabs are cut along the block's slowest axis, wherever neighbouring sweeps keep that axis."""
    axis = next((axis for axis, n in enumerate(shape) if n > 1 and OFFSETS not in places), -1)
    for keeps, group in itertools.groupby(sweeps, lambda sweep: axis in sweep.axes - sweep.reduced):
        run = list(group)
        sizes = [volume(shape, sweep.axes) for sweep in run]
        if not keeps or sum(size > SLAB for size in sizes) < 2:
            yield from (Turn(sweep, shape, places) for sweep in run)
            continue
        rows = max(SLAB * shape[axis] // max(sizes), -(-shape[axis] // _MOST))
        rows = rows // LANES * LANES or rows
        dearest = max(zip(sizes, run, strict=True), key=lambda each: each[0] * cost(each[1].body))[1]
        for first in range(0, shape[axis], rows):
            slab = (*shape[:axis], min(rows, shape[axis] - first), *shape[axis + 1 :])
            for sweep in run:
                yield Turn(sweep, slab, _moved(sweep, shape, places, axis, first), sweep is dearest)


def _moved(sweep: Sweep, shape: Shape, places: dict[int, Place], axis: int, rows: int) -> dict[int, Place]:
    steps = {~n: dict(index.attr[1]).get(axis, 0) for n, index in sweep.indices}
    dtypes = {i.attr: i.dtype for i in sweep.body if i.op == "tile"}
    dtypes |= {k: sweep.body[n].dtype for n, k in sweep.stores}
    for k, (n, axes) in enumerate(sweep.operands):
        steps[n] = volume(shape, axes - {axis}) * dtypes[k].itemsize * (axis in axes)
    return {key: Place(places[key].base, places[key].offset + rows * step) for key, step in steps.items()}
