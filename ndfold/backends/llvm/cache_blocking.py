"""Running several fused loops on one panel of rows at a time, so that the later ones find it in the cache.

The costliest loop prefetches the next panel, which hides the wait for memory behind its arithmetic.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ndfold.backends.fused_loop import FusedLoop, cost, tile_inputs
from ndfold.backends.llvm.loop_nest import LANES, SCATTERED
from ndfold.backends.protocol import OFFSETS, Address
from ndfold.ir.indexing import Shape, volume

PANEL_ELEMENTS = 2**15  # two panels of float32 fit any second-level cache
_MAX_PANELS = 64  # in one block


class PanelRun(NamedTuple):
    """One fused loop on one panel, or on the whole block."""

    fused_loop: FusedLoop
    shape: Shape
    addresses: dict[int, Address]
    fetch_next: bool = False


def in_panels(
    fused_loops: Sequence[FusedLoop], shape: Shape, addresses: dict[int, Address]
) -> Iterator[PanelRun]:
    """Panels are cut along the block's slowest axis, wherever neighbouring fused loops keep that axis."""
    axis = next((axis for axis, n in enumerate(shape) if n > 1 and OFFSETS not in addresses), -1)
    # Rows of a few elements are taken a column at a time, so even one fused loop makes several passes.
    passes = shape[-1] if shape and 1 < shape[-1] < SCATTERED else 1
    for keeps, group in itertools.groupby(fused_loops, lambda each: axis in each.axes - each.reduced):
        run = list(group)
        sizes = [volume(shape, fused_loop.axes) for fused_loop in run]
        if not keeps or passes * sum(size > PANEL_ELEMENTS for size in sizes) < 2:
            yield from (PanelRun(fused_loop, shape, addresses) for fused_loop in run)
            continue
        rows = max(PANEL_ELEMENTS * shape[axis] // max(sizes), -(-shape[axis] // _MAX_PANELS))
        rows = rows // LANES * LANES or (LANES if any(each.walks for each in run) else rows)
        costliest = max(zip(sizes, run, strict=True), key=lambda each: each[0] * cost(each[1].body))[1]
        for first in range(0, shape[axis], rows):
            panel = (*shape[:axis], min(rows, shape[axis] - first), *shape[axis + 1 :])
            for fused_loop in run:
                moved = _moved(fused_loop, shape, addresses, axis, first)
                yield PanelRun(fused_loop, panel, moved, fused_loop is costliest)


def _moved(
    fused_loop: FusedLoop, shape: Shape, addresses: dict[int, Address], axis: int, rows: int
) -> dict[int, Address]:
    steps = {~n: dict(index.attr.steps).get(axis, 0) for n, index in fused_loop.indices}
    dtypes = dict(tile_inputs(fused_loop.body))
    dtypes |= {k: fused_loop.body[n].dtype for n, k in fused_loop.stores}
    given = dict(fused_loop.strides)
    for k, (n, axes) in enumerate(fused_loop.operands):
        step = given[n][axis] if n in given else volume(shape, axes - {axis})
        steps[n] = step * dtypes[k].itemsize if axis in axes else 0
    return addresses | {
        key: Address(addresses[key].base, addresses[key].offset + rows * step) for key, step in steps.items()
    }
