"""Assembling the results of sparse reductions and products from what each partition gave."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ndfold.backends.protocol import Backend
from ndfold.ir.dtypes import DType, is_exact
from ndfold.ir.indexing import Shape
from ndfold.stages.sparse.batches import BATCH_SLICES, Factors
from ndfold.stages.sparse.slices import Reducer, Slices
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.entries import Coordinates, Entries, as_index, canonical, concatenated, nothing
from ndfold.storage.sparse.products import check_unwrapped
from ndfold.storage.sparse.sources import Ordered

# From each run of slices: the keys of the whole ones, each reduction's results for those, and the states of
# those at the ends of batches.
Found = Iterator[tuple[Coordinates, list[Values], Slices]]


def dense_results(reducer: Reducer, backend: Backend, factors: Factors, found: Found) -> list[Values]:
    kept = reducer.shape[: reducer.kept]
    shape = kept or (1,)
    arrays, seen = [np.empty(shape, dtype) for dtype in reducer.finish.dtypes], np.zeros(shape, bool)
    for keys, results in _finished(reducer, backend, factors, found):
        place: Any = as_index(keys[0]) if len(keys) == 1 else keys or slice(len(results[0]))
        place = place.astype(np.intp) if isinstance(place, np.ndarray) else place  # once, for all its uses
        seen[place] = True
        for array, result in zip(arrays, results, strict=True):
            array[place] = result
    if reducer.uniform and not seen.all():
        for array, fill in zip(arrays, reducer.finished(backend, reducer.empty((), 1), factors), strict=True):
            np.copyto(array, fill[0], where=~seen)
    elif not reducer.uniform:
        for start in range(0, seen.size, BATCH_SLICES):
            missing = start + np.flatnonzero(~seen.reshape(-1)[start : start + BATCH_SLICES])
            empty = reducer.empty(np.unravel_index(missing, shape), len(missing))
            for array, result in zip(arrays, reducer.finished(backend, empty, factors), strict=True):
                array.reshape(-1)[missing] = result
    return [array.reshape(kept) for array in arrays]


def sparse_results(reducer: Reducer, backend: Backend, factors: Factors, found: Found) -> list[Ordered]:
    shape, listed, made = reducer.shape[: reducer.kept], list(_finished(reducer, backend, factors, found)), []
    for n, fill in enumerate(reducer.finished(backend, reducer.empty((), 1), factors)):
        parts = [nothing(shape, fill.dtype), *(Entries(keys, results[n]) for keys, results in listed)]
        made.append(Ordered.from_entries(canonical(concatenated(parts), shape), shape, fill[0]))
    return made


def _finished(
    reducer: Reducer, backend: Backend, factors: Factors, found: Found
) -> Iterator[tuple[Coordinates, list[Values]]]:
    """Slices with their results. Those that span partitions come last."""
    pieces = []
    for keys, results, ends in found:
        pieces.append(ends)
        yield keys, results
    if pieces:
        whole = reducer.joined(backend, Slices.concatenated(pieces))
        yield whole.keys, reducer.finished(backend, whole, factors)


def product_result(
    shape: Shape,
    dtype: DType,
    wide: Sequence[DType],
    backend: Backend,
    factors: Factors,
    found: Iterator[tuple[Values | slice, list[Values]]],
) -> list[Values]:
    """Products are added in the `wide` dtypes. For integers, the second shows if the first wrapped."""
    totals = [np.zeros(shape, each) for each in wide]
    for rows, products in found:
        for total, product in zip(totals, products, strict=True):
            if isinstance(rows, slice):
                total += product
            else:  # only the first row can have a part in an earlier product
                earlier, whole_row = total[rows[0]].copy(), f"V{total[0].nbytes}"
                total.view(whole_row)[:, 0][as_index(rows)] = product.view(whole_row)[:, 0]
                total[rows[0]] += earlier
    if is_exact(dtype):
        check_unwrapped(totals[1] - totals[0], dtype)
    return [totals[0].astype(dtype, copy=False)]
