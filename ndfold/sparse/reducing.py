"""Reductions and matrix products of a formula, from its pattern alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from ndfold.backends.columns import Columnwise
from ndfold.ir.attributes import Affine
from ndfold.ir.dtypes import C128, F64, I64, DType, is_exact
from ndfold.ir.indexing import MAX_SIZE, Shape, along
from ndfold.ir.node import Expr, cast, node, view
from ndfold.ir.operations import source
from ndfold.ir.ops import Op
from ndfold.ir.program import ENTRIES, SLICES
from ndfold.plan.explain import SparseSummary
from ndfold.reductions.declaration import traced
from ndfold.sparse import tasks
from ndfold.sparse.batches import BATCH_SLICES
from ndfold.sparse.formula import Formula, is_constant
from ndfold.sparse.passes import Needs, SparsePass
from ndfold.sparse.slices import Reducer, Slices
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored, Values
from ndfold.storage.sparse.entries import Coordinates, Entries, canonical, concatenated, nothing
from ndfold.storage.sparse.sources import Ordered, Sparse

# A result is kept dense up to this many elements, or this many for each entry if that is more.
DENSE_RESULT = 2**22
DENSE_PER_ENTRY = 4
SPARSE_RESULT_COPIES = 4  # as gathered, as joined, and while it is sorted

Found = Iterator[tuple[Coordinates, list[Values]]]  # some slices, and each reduction's results for them


def reduction_order(formula: Formula, reduces: Sequence[Expr]) -> tuple[list[int], int]:
    """The kept axes and then the reduced, each as the first operand stores them; and how many are kept."""
    stored = [axis_map.axis for axis_map in formula.operands[0][1] if axis_map.axis is not None]
    kept, reduced = ([a for a in stored if (a in reduces[0].attr.axes) == side] for side in (False, True))
    return kept + (sorted(reduced) if any(traced(r).positional for r in reduces) else reduced), len(kept)


def gives_sparse(formula: Formula, size: int) -> bool:
    """Whether a reduction of it to so many elements is kept sparse."""
    entries = sum(array.most_entries for array, _ in formula.operands)
    return all(map(is_constant, formula.backgrounds)) and size > max(DENSE_RESULT, DENSE_PER_ENTRY * entries)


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
        self._names = list(dict.fromkeys(r.attr.reduction.name for r in reduces))

        size, each = math.prod(self.shape), sum(r.dtype.itemsize for r in reduces)
        self.dense = not gives_sparse(formula, size)
        returned = min(size, walk.entries) * (each + 8 * kept)
        self.needs = Needs(
            *walk.task([reducer.fold, reducer.double, reducer.finish], size),
            min(size, walk.part_entries) * (each + 8 * kept),
            returned,
            size * (each + 2) if self.dense else SPARSE_RESULT_COPIES * returned,
        )

    def summary(self) -> SparseSummary:
        return self._walk.summary(self._names, self.needs)

    def run(self) -> list[Expr]:
        self._walk.check(self.needs)
        with np.errstate(all="ignore"):
            stored = self._densely(self._found()) if self.dense else self._sparsely(self._found())
        return [self._in_place_of(r, result) for r, result in zip(self._reduces, stored, strict=True)]

    def supposed(self) -> list[Expr]:
        """For a plan that will not run: arrays like the results."""
        if self.dense:
            return [stand_in(r) for r in self._reduces]
        count = min(math.prod(self.shape), self._walk.entries)
        return [self._in_place_of(r, Placeholder(self.shape, r.dtype, count)) for r in self._reduces]

    def _found(self) -> Found:
        walk, reducer, pieces = self._walk, self._reducer, []
        title = self._names[0] if len(self._names) == 1 else "reductions"
        for keys, results, ends in walk.run(title, partial(tasks.reduced, reducer), self.needs):
            pieces.append(ends)
            yield keys, results
        if pieces:
            whole = reducer.joined(walk.backend, Slices.concatenated(pieces))
            yield whole.keys, reducer.finished(walk.backend, whole, walk.factors)

    def _without_entries(self, keys: Coordinates, count: int) -> list[Values]:
        return self._reducer.finished(
            self._walk.backend, self._reducer.empty(keys, count), self._walk.factors
        )

    def _densely(self, found: Found) -> list[Stored]:
        shape = self.shape or (1,)
        arrays, seen = [np.empty(shape, r.dtype) for r in self._reduces], np.zeros(shape, bool)
        for keys, results in found:
            place: Any = tuple(key.astype(np.intp) for key in keys) or slice(len(results[0]))
            seen[place] = True
            for array, result in zip(arrays, results, strict=True):
                array[place] = result
        if self._reducer.uniform and not seen.all():
            for array, fill in zip(arrays, self._without_entries((), 1), strict=True):
                np.copyto(array, fill[0], where=~seen)
        elif not self._reducer.uniform:
            for start in range(0, seen.size, BATCH_SLICES):
                missing = start + np.flatnonzero(~seen.reshape(-1)[start : start + BATCH_SLICES])
                results = self._without_entries(np.unravel_index(missing, shape), len(missing))
                for array, result in zip(arrays, results, strict=True):
                    array.reshape(-1)[missing] = result
        return [InMemory(array.reshape(self.shape)) for array in arrays]

    def _sparsely(self, found: Found) -> list[Stored]:
        made: list[Stored] = []
        listed = list(found)
        for n, fill in enumerate(self._without_entries((), 1)):
            parts = [
                nothing(self.shape, fill.dtype),
                *(Entries(keys, results[n]) for keys, results in listed),
            ]
            made.append(Ordered.held(canonical(concatenated(parts), self.shape), self.shape, fill[0]))
        return made

    def _in_place_of(self, reduce: Expr, result: Stored) -> Expr:
        axes = self._walk.order[: self._kept]
        return view(
            source(result), tuple(along(axis, range(reduce.shape[axis])) for axis in axes), reduce.shape
        )


def stand_in(reduce: Expr) -> Expr:
    """For a plan that will not run: something of a dense result's shape, which costs nothing to read."""
    steps = tuple((axis, 1) for axis in range(len(reduce.shape)))
    return cast(node(Op.INDEX, (), I64, Affine(0, steps), reduce.shape), reduce.dtype)


class Placeholder(Sparse):
    """A sparse result that has not been computed."""

    def __init__(self, shape: Shape, dtype: DType, count: int) -> None:
        super().__init__(shape, dtype, 0, "sparse result")
        self._count = count

    @property
    def most_entries(self) -> int:
        return self._count


class Product:
    """A sparse matrix, whose background is zero, times a dense one. SciPy multiplies each batch.

    Every worker needs all the rows of the dense one, so it gets as many columns at a time as fit.
    """

    def __init__(self, walk: SparsePass, columns: int, dtype: DType) -> None:
        self._walk, self._dtype = walk, dtype
        self._program = Columnwise(walk.columns(walk.formula.values, ENTRIES), ENTRIES)
        # Beside wrapped integers goes a rounded copy, which shows whether they wrapped.
        self._wide = [dtype, F64] if is_exact(dtype) else [C128 if dtype.kind == "c" else F64]
        (rows, inner), each = walk.formula.shape, sum(wide.itemsize for wide in self._wide)
        returned = min(rows, walk.part_entries) * each
        room = walk.scheduler.resources.memory_limit // 4
        self._width = width = max(min(columns, room // (inner * each + 3 * returned)), 1)
        self._shape = rows, columns
        self.needs = Needs(
            *walk.task([self._program], rows),
            returned * width,
            min(rows, walk.entries) * each * width,
            (rows + inner) * columns * dtype.itemsize + 2 * rows * width * each,
            inner * width * each,
        )

    def summary(self) -> SparseSummary:
        return self._walk.summary(["matmul"], self.needs, -(-self._shape[1] // self._width))

    def run(self, matrix: Callable[[], Values]) -> Expr:
        self._walk.check(self.needs)
        whole, result = matrix(), np.empty(self._shape, self._dtype)
        with np.errstate(all="ignore"):
            for start in range(0, self._shape[1], self._width):
                panel = np.s_[:, start : start + self._width]
                result[panel] = self._times(whole[panel])
        return source(InMemory(result))

    def _times(self, matrix: Values) -> Values:
        totals = [np.zeros((self._shape[0], matrix.shape[1]), wide) for wide in self._wide]
        matrices = [np.ascontiguousarray(matrix, wide) for wide in self._wide]
        work = partial(tasks.multiplied, self._program)
        for rows, products in self._walk.run("matmul", work, self.needs, *matrices):
            for total, product in zip(totals, products, strict=True):
                total[rows] += product
        if is_exact(self._dtype) and (abs(totals[1] - totals[0]) > 2.0**63).any():
            raise OverflowError(
                f"An integer sum does not fit {self._dtype}. "
                "For a rounded result, use astype('float64') first."
            )
        return totals[0]
