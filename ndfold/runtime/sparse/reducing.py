"""Reductions and matrix products of a formula, from its pattern alone."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.errors import MemoryLimitError
from ndfold.expr.dtypes import C128, F64, DType, is_exact
from ndfold.expr.indexing import MAX_SIZE, Shape, along
from ndfold.expr.node import Expr, view
from ndfold.expr.operations import source
from ndfold.expr.program import ENTRIES, SLICES
from ndfold.reductions.declaration import traced
from ndfold.runtime.sparse import tasks
from ndfold.runtime.sparse.formula import Formula, is_constant
from ndfold.runtime.sparse.passes import SparsePass
from ndfold.runtime.sparse.slices import Reducer, Slices
from ndfold.sizes import size_text
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.sparse.entries import Coordinates, Entries, canonical, concatenated, nothing
from ndfold.storage.sparse.sources import PAGE, Ordered

# A result is kept dense up to this many elements, or this many for each entry if that is more.
DENSE_RESULT = 2**24
DENSE_PER_ENTRY = 4


def reduction_order(formula: Formula, reduces: Sequence[Expr]) -> tuple[list[int], int]:
    """The kept axes and then the reduced, each as the first operand stores them; and how many are kept."""
    stored = [pick.axis for pick in formula.operands[0][1] if pick.axis is not None]
    kept, reduced = ([a for a in stored if (a in reduces[0].attr.axes) == side] for side in (False, True))
    return kept + (sorted(reduced) if any(traced(r).positional for r in reduces) else reduced), len(kept)


class Reductions:
    """Sibling `reduces`, whose arguments are the values of the pass's formula, one after another."""

    def __init__(self, walk: SparsePass, reduces: Sequence[Expr], kept: int) -> None:
        self._walk, self._reduces, self._kept = walk, reduces, kept
        formula, self.shape = walk.formula, walk.shape[:kept]
        values, backgrounds = (
            iter(walk.columns(formula.values, ENTRIES)),
            iter(walk.columns(formula.backgrounds, SLICES)),
        )
        inputs = [[[next(each) for _ in r.args] for r in reduces] for each in (values, backgrounds)]
        vast = math.prod(walk.shape[kept:]) > MAX_SIZE
        programs = [traced(r, vast) for r in reduces]
        if vast and any(each.positional for each in programs):
            raise OverflowError(f"A position in a slice of shape {walk.shape[kept:]} does not fit int64.")
        uniform = all(map(is_constant, formula.backgrounds))
        self._reducer = reducer = Reducer(walk.shape, kept, programs, inputs[0], inputs[1], uniform)
        self.task_bytes = walk.task_bytes(
            [reducer.fold, reducer.double, reducer.finish], math.prod(self.shape)
        )
        self.names = list(dict.fromkeys(r.attr.reduction.name for r in reduces))

        size, each = math.prod(self.shape), sum(r.dtype.itemsize for r in reduces)
        self._dense = not uniform or size <= max(DENSE_RESULT, DENSE_PER_ENTRY * walk.entries)
        self.result_bytes = min(size, walk.entries) * (each + 8 * kept) * 2 + self._dense * size * (each + 1)

    def run(self) -> list[Expr]:
        walk, reducer, backend = self._walk, self._reducer, self._walk.backend
        _check_result(self.result_bytes, walk)
        title = self.names[0] if len(self.names) == 1 else "reductions"
        done = [each for each in walk.run(title, partial(tasks.reduced, reducer), self.task_bytes) if each]
        found: list[tuple[Coordinates, list[Values]]] = [(keys, results) for keys, results, _ in done]
        with backend.site.workspace.scope(), np.errstate(all="ignore"):
            if done:
                ends = reducer.joined(backend, Slices.concatenated([each[2] for each in done]))
                found.append((ends.keys, reducer.finished(backend, ends, walk.dense)))
            stored = self._densely(found) if self._dense else self._sparsely(found)
        return [self._in_place_of(r, result) for r, result in zip(self._reduces, stored, strict=True)]

    def _without_entries(self, keys: Coordinates, count: int) -> list[Values]:
        return self._reducer.finished(self._walk.backend, self._reducer.empty(keys, count), self._walk.dense)

    def _densely(self, found: list[tuple[Coordinates, list[Values]]]) -> list[Stored]:
        # The leading axis gives a rank-0 result something to index.
        arrays, seen = (
            [np.empty((1, *self.shape), r.dtype) for r in self._reduces],
            np.zeros((1, *self.shape), bool),
        )
        for keys, results in found:
            place: Any = (0, *keys) if keys else slice(len(results[0]))
            seen[place] = True
            for array, result in zip(arrays, results, strict=True):
                array[place] = result
        if self._reducer.uniform and not seen.all():
            for array, fill in zip(arrays, self._without_entries((), 1), strict=True):
                np.copyto(array, fill[0], where=~seen)
        elif not self._reducer.uniform:
            for start in range(0, seen.size, PAGE):
                missing = start + np.flatnonzero(~seen.reshape(-1)[start : start + PAGE])
                results = self._without_entries(np.unravel_index(missing, seen.shape)[1:], len(missing))
                for array, result in zip(arrays, results, strict=True):
                    array.reshape(-1)[missing] = result
        return [InMemory(array.reshape(self.shape)) for array in arrays]

    def _sparsely(self, found: list[tuple[Coordinates, list[Values]]]) -> list[Stored]:
        made: list[Stored] = []
        for n, fill in enumerate(self._without_entries((), 1)):
            parts = [nothing(self.shape, fill.dtype), *(Entries(keys, results[n]) for keys, results in found)]
            made.append(Ordered.held(canonical(concatenated(parts), self.shape), self.shape, fill[0]))
        return made

    def _in_place_of(self, reduce: Expr, result: Stored) -> Expr:
        axes = self._walk.order[: self._kept]
        return view(
            source(result), tuple(along(axis, range(reduce.shape[axis])) for axis in axes), reduce.shape
        )


def _check_result(nbytes: int, walk: SparsePass) -> None:
    limit = walk.scheduler.resources.memory_limit
    if nbytes > limit:
        raise MemoryLimitError(
            f"Reducing this sparse array gives results of {size_text(nbytes)}, and memory_limit is "
            f"{size_text(limit)}. Raise the limit, or reduce a slice of it at a time."
        )


class Product:
    """A sparse matrix, whose background is zero, times a dense one. SciPy multiplies each part."""

    def __init__(self, walk: SparsePass, columns: int, dtype: DType) -> None:
        self._walk, self._dtype = walk, dtype
        self._program = Columnwise(walk.columns(walk.formula.values, ENTRIES), ENTRIES)
        self.shape: Shape = walk.formula.shape[0], columns
        self.names, self.task_bytes = ["matmul"], walk.task_bytes([self._program], PAGE)
        self.result_bytes = (
            (3 * self.shape[0] + walk.formula.shape[1]) * columns * (16 if dtype.kind != "f" else 8)
        )

    def run(self, matrix: Values) -> Expr:
        walk, dtype = self._walk, self._dtype
        _check_result(self.result_bytes, walk)
        # Beside wrapped integers goes a rounded copy, which shows whether they wrapped.
        wide = [dtype, F64] if is_exact(dtype) else [C128 if dtype.kind == "c" else F64]
        totals = [np.zeros(self.shape, each) for each in wide]
        matrices = [np.ascontiguousarray(matrix, each) for each in wide]
        with np.errstate(all="ignore"):
            for rows, products in walk.run(
                "matmul", partial(tasks.multiplied, self._program), self.task_bytes, *matrices
            ):
                for total, product in zip(totals, products, strict=True):
                    total[rows] += product
            if is_exact(dtype) and (abs(totals[1] - totals[0]) > 2.0**63).any():
                raise OverflowError(
                    f"An integer sum does not fit {dtype}. For a rounded result, use astype('float64') first."
                )
            return source(InMemory(totals[0].astype(dtype, copy=False)))
