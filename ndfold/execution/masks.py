"""Counting a mask in runs, so that any part of what it selects can be found with no list of positions."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.execution.computation import Computation
from ndfold.forms.selections import rounds_alike
from ndfold.ir.dtypes import I64
from ndfold.ir.node import Expr
from ndfold.ir.operations import indexed, positions, source
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import compress, reshape, windows
from ndfold.ir.rewriting import substituted, walk
from ndfold.reductions.apply import reduced
from ndfold.reductions.conditions import CountNonzero
from ndfold.storage.memory import PIECE_BYTES, InMemory

RUN = 2**13  # elements of the array; a box of the result reads up to a run too much at each end
MOST_RUNS = PIECE_BYTES // I64.itemsize - 1  # the totals reach a worker in one piece
LARGEST_KEPT = 2**24  # in bytes: a mask, or the reductions in one, that is computed once and for all


class CountedMask(NamedTuple):
    """A flat mask, and how many rows it selects before each run of `run` rows, and in all."""

    mask: Expr
    totals: NDArray[np.int64]
    run: int

    @property
    def total(self) -> int:
        return int(self.totals[-1])

    def selected(self, x: Expr) -> Expr:
        return compress(x, self.mask, source(InMemory(self.totals)), self.run, self.total)

    def positions(self) -> NDArray[Any]:
        return _values(self.selected(positions(self.mask.shape)))[0]


def counted(mask: Expr, row: int, room: int) -> CountedMask:
    """Count a mask of rows that have `row` elements each. Up to `room` bytes of its values may be kept."""
    length, room = math.prod(mask.shape), min(room, LARGEST_KEPT)
    kept = [mask] if length <= room else _small_reductions(mask, room)
    if kept:
        known = (source(InMemory(np.asarray(values, order="C"))) for values in _values(*kept))
        [mask] = substituted([mask], dict(zip(kept, known, strict=True)))
    flat, run = reshape(mask, (length,)), run_length(length, row)
    whole, rest = divmod(length, run)
    parts = [_runs(flat, 0, whole, run), *([_runs(flat, whole * run, 1, rest)] if rest else [])]
    counts = _values(*(reduced(CountNonzero(), [x], None, 1, keepdims=False) for x in parts))
    return CountedMask(flat, np.cumsum(np.concatenate([[0], *counts])), run)


def run_length(length: int, row: int) -> int:
    """How many of `length` rows, of `row` elements each, are counted together."""
    return min(max(RUN // row, -(-length // MOST_RUNS)), length)


def _runs(mask: Expr, start: int, count: int, run: int) -> Expr:
    """Beneath windows, a mask is computed by the program that the selection will use, and so rounds alike."""
    if not rounds_alike(mask):
        return windows(mask, 0, count, run, start, step=run)
    return reshape(indexed(mask, slice(start, start + count * run)), (count, run))


def _small_reductions(mask: Expr, room: int) -> list[Expr]:
    """Such as the mean in ``x > x.mean()``, which every use of the selection would otherwise find again."""
    found = [x for x in walk([mask], lambda x: () if x.op is Op.REDUCE else x.args) if x.op is Op.REDUCE]
    return [x for x in found if math.prod(x.shape) * x.dtype.itemsize * len(found) <= room]


def _values(*exprs: Expr) -> list[NDArray[Any]]:
    return Computation(exprs, [None] * len(exprs)).run()
