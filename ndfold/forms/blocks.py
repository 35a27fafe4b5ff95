"""Blocks for a selection, which needs the whole of one axis at once and so little room is left beside it."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ndfold.ir.indexing import slowest_first, volume
from ndfold.ir.node import Expr
from ndfold.ir.operations import with_grid
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import exchanged
from ndfold.ir.rewriting import walk
from ndfold.plan.domain import LARGE_BLOCK
from ndfold.plan.layout import Layouts
from ndfold.plan.resident import is_resident

CHUNKED_BLOCK = 4 * LARGE_BLOCK  # stored chunks are decoded whole, so a larger block is worth its memory
SHORTEST_READ = 512  # elements of raw data
# Where no more than so many slices lie side by side, a block holds enough of each to transpose them quickly.
MOST_TRANSPOSED = 2**16


def with_slices_together(x: Expr, axes: Sequence[int], length: int) -> Expr:
    """`x`, exchanged if a block that holds `length` elements of a slice would read it in small bits."""
    layout, kept = Layouts().of(x), [k for k in range(len(x.shape)) if k not in axes]
    slowest = max((layout.strides[k] for k in axes if x.shape[k] > 1), default=0)
    beside = volume(x.shape, [k for k in kept if 0 < layout.strides[k] < slowest])
    spanned = math.prod(min(layout.storage_chunks[k], x.shape[k]) for k in kept)
    if spanned > 1:
        is_cut = length * spanned > max(CHUNKED_BLOCK, math.prod(layout.storage_chunks))
    else:
        is_cut = length * min(beside, SHORTEST_READ) > LARGE_BLOCK and beside > 1
    if not is_cut or not _has_data(x) or is_resident([x]):
        return x
    order = slowest_first(layout.strides)
    if (spanned if spanned > 1 else beside) <= MOST_TRANSPOSED:
        order = sorted(order, key=axes.__contains__)
    return exchanged(x, order)


def _has_data(x: Expr) -> bool:
    """Whether it reads dense data itself. What is generated, or was exchanged, can be had in any blocks."""
    found = walk([x], lambda each: () if each.op in (Op.REDUCE, Op.MATERIALIZE, Op.MERGE) else each.args)
    return any(each.op is Op.SOURCE and not each.sparse for each in found)


def in_blocks(x: Expr, whole: int, also: int | None = None) -> Expr:
    """`x` in blocks that hold one axis `whole`, then a stored chunk, and `also` another axis, as far as fits.

    A chunk that does not fit is cut, which leaves it to a shared read to decode it once.
    """
    layout, wanted = Layouts().of(x), SHORTEST_READ
    others = [k for k in reversed(slowest_first(layout.strides)) if k not in (whole, also)]
    least = {k: min(layout.chunks[k] or layout.storage_chunks[k], x.shape[k]) for k in others}
    for k in others if math.prod(least.values()) == 1 else ():
        if 0 < layout.strides[k] < layout.strides[whole]:
            least[k] = min(wanted, x.shape[k])
            wanted = -(-wanted // least[k])
    block = [n if k == whole else 1 for k, n in enumerate(x.shape)]
    for k, n in (least if also is None else least | {also: x.shape[also]}).items():
        parts = -(-n // max(CHUNKED_BLOCK // math.prod(block), 1))
        block[k] = -(-n // parts)
    for k in others:
        block[k] = min(block[k] * max(LARGE_BLOCK // math.prod(block), 1), x.shape[k])
    return with_grid(x, block)
