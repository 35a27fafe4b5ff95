"""The keys of given ranks in every sliding window of some rows.

Unless windows are short, rows are cut into overlapping segments a few windows long, and each is sorted once.
A kernel, or else NumPy, then selects among its ranks, in a time that grows with the logarithm of its length.
"""

from __future__ import annotations

import array
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from ndfold.backends.llvm import LLVMBackend, jit
from ndfold.backends.llvm.window_selection import SelectionKernel
from ndfold.backends.workspace import ALIGNMENT
from ndfold.ir.indexing import Shape

Tile = NDArray[Any]
Selector = Callable[[Tile], list[Tile]]  # takes twice the rank in each window, and gives the keys beside that

BATCH = 2**16  # elements; temporaries of this size stay in the cache
SHORT_WINDOW = 7  # up to this length, a network of comparisons is quicker
SHORTEST_SEGMENT, WINDOWS_PER_SEGMENT = 128, 4
BYTES_PER_KEY = 112  # the most that a batch allocates, which is with 64-bit keys and no kernel


def select_in_windows(keys: Tile, twice: Tile, out: list[Tile], compiles: bool) -> None:
    """Put each window's keys of the ranks ``twice // 2`` and ``(twice + 1) // 2`` in `out`.

    Rows lie along the last axis. `twice` and `out` have an element for each window that lies within a row.
    """
    n = twice.shape[-1]
    is_short = keys.shape[-1] - n < SHORT_WINDOW
    # Several ranks may be wanted of the same keys, which are then sorted once.
    others = [wanted if own == 1 else 1 for own, wanted in zip(keys.shape, twice.shape[:-1], strict=False)]
    for rows in _batches(keys.shape[:-1], max(BATCH // keys.shape[-1], 1)):
        select = _by_network(keys[rows], n) if is_short else _by_segments(keys[rows], n, compiles)
        for index in np.ndindex(*others):
            at = tuple(slice(i, i + 1) if m > 1 else r for i, m, r in zip(index, others, rows, strict=True))
            for target, values in zip(out, select(twice[at]), strict=True):
                target[at] = values[..., :n]
        del select, values  # before the next batch allocates its own


def working_bytes(elements: int, length: int) -> int:
    """What `select_in_windows` allocates, for so many keys in rows of this length."""
    return BYTES_PER_KEY * max(min(BATCH, elements), length)


def _batches(shape: Shape, size: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of at most `size` elements, which cover an array."""
    lengths = [max(size // math.prod(shape[k + 1 :]), 1) for k in range(len(shape))]
    spans = ([slice(i, i + m) for i in range(0, n, m)] for n, m in zip(shape, lengths, strict=True))
    return itertools.product(*spans)


def _by_network(rows: Tile, n: int) -> Selector:
    """Sort all `n` windows of each row at once, by an odd-even transposition sort of the shifted rows."""
    rows = np.ascontiguousarray(rows)
    keys = [rows[..., i : i + n] for i in range(rows.shape[-1] - n + 1)]
    for turn in range(len(keys)):
        for i in range(turn % 2, len(keys) - 1, 2):
            keys[i : i + 2] = np.minimum(*keys[i : i + 2]), np.maximum(*keys[i : i + 2])

    def select(twice: Tile) -> list[Tile]:
        least, most = (int(each) for each in (twice.min(), twice.max()))
        found = []
        for upper in (0, 1):
            values = keys[(least + upper) // 2]
            for rank in range((least + upper) // 2 + 1, (most + upper) // 2 + 1):
                values = np.maximum(values, keys[rank] * (twice >= 2 * rank - upper))
            found.append(values)
        return found

    return select


def _by_segments(rows: Tile, n: int, compiles: bool) -> Selector:
    overlap = rows.shape[-1] - n
    count = -(-n // (max(WINDOWS_PER_SEGMENT * (overlap + 1), SHORTEST_SEGMENT) - overlap))
    step = -(-n // count)
    segments = sliding_window_view(_padded(rows, count * step + overlap), step + overlap, -1)[..., ::step, :]
    segments = np.ascontiguousarray(segments)
    order, select = (
        _order(segments),
        _by_kernel if compiles and not LLVMBackend().obstacle() else _by_wavelets,
    )
    return lambda twice: select(segments, order, overlap + 1, _padded(twice, count * step))


def _padded(rows: Tile, length: int) -> Tile:
    padded = np.empty((*rows.shape[:-1], length), rows.dtype)
    padded[..., : rows.shape[-1]], padded[..., rows.shape[-1] :] = rows, 0
    return padded


def _order(segments: Tile) -> Tile:
    """The positions that sort each segment. To sort keys with their positions is quicker than an argsort."""
    length, is_wide = segments.shape[-1], segments.itemsize == 8
    bits = length.bit_length()
    packed = segments >> bits if is_wide else segments.astype(np.uint64)
    packed <<= bits
    packed |= np.arange(length, dtype=np.uint64)
    packed.sort()
    packed &= 2**bits - 1
    order: Tile = packed.view(np.int64)
    if is_wide:  # the positions took the place of the keys' last bits, which now and then matter
        keys = segments.take(order + np.arange(0, order.size, length).reshape(*order.shape[:-1], 1))
        is_wrong = (keys[..., 1:] < keys[..., :-1]).any(-1)
        order[is_wrong] = np.argsort(segments[is_wrong])
    return order


def _by_kernel(segments: Tile, order: Tile, window: int, twice: Tile) -> list[Tile]:
    length = segments.shape[-1]
    kernel = SelectionKernel.of(length, 8 * segments.itemsize)
    found = [np.empty(twice.shape, segments.dtype) for _ in range(2)]
    edges = kernel.level_edges(length)
    ranks, tree = np.empty(length, np.int32), np.empty(edges[-1] + ALIGNMENT, np.uint8)
    bases = [x.ctypes.data for x in (order, segments, twice, *found, ranks, tree)]
    bases[-1] += -bases[-1] % ALIGNMENT
    call = kernel, [segments.size // length, length, window, *edges]
    jit.compiler().launch([call])(array.array("q", bases))
    return found


def _by_wavelets(segments: Tile, order: Tile, window: int, twice: Tile) -> list[Tile]:
    """A wavelet matrix: partition the ranks by each bit in turn, and follow each window to its side."""
    length = segments.shape[-1]
    first = np.arange(0, segments.size, length, dtype=np.int32)[:, None]
    positions = order.reshape(-1, length).astype(np.int32) + first
    starts = (first + np.arange(length - window + 1, dtype=np.int32)).reshape(twice.shape)
    found = []
    for k in (twice >> 1, (twice + 1) >> 1):
        ranks, zeros = np.empty(segments.size, np.int32), np.zeros(segments.size + 1, np.int32)
        ranks[positions] = np.arange(length, dtype=np.int32)
        start, stop = starts, starts + window
        for bit in reversed(range((length - 1).bit_length())):
            is_zero = ranks & (1 << bit) == 0
            np.cumsum(is_zero, out=zeros[1:])
            left, right = zeros.take(start), zeros.take(stop)
            is_past = k >= right - left
            k -= is_past * (right - left)
            start = left + is_past * (zeros[-1] + start - 2 * left)
            stop = right + is_past * (zeros[-1] + stop - 2 * right)
            ranks = np.concatenate([ranks.compress(is_zero), ranks.compress(~is_zero)])
        found.append(segments.take(positions.take(ranks.take(start) + starts // length * length)))
    return found
