"""Dask's collection protocol, and what xarray expects of any array that has it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import dask.base
import dask.threaded
from numpy.typing import NDArray

from ndfold.array import Array, method
from ndfold.expr import listing
from ndfold.runtime import collection
from ndfold.runtime.collection import Collection
from ndfold.runtime.execute import Computation
from ndfold.storage.staging import tile_shape

CHUNK_BYTES = 2**25
MOST_CHUNKS = 2**16  # roughly; a sparse array can be so vast that a list of its chunks would not fit


def _collection(x: Array) -> Collection:
    key = x._expr, collection.circumstances()
    if x._cached is None or x._cached[0] != key:
        x._cached = key, Collection(x._expr, partial(_computed, x.copy()) if x._expr.sparse else None)
    return x._cached[1]


def _computed(x: Array) -> NDArray[Any]:
    return Computation([x._expr], [None], scheduler="sync").run()[0]


def _rebuilt(graph: Mapping[Any, Any], *described: Any, rename: Mapping[str, str] | None = None) -> Array:
    made, shape = described
    return Array(collection.persisted(graph, made, shape, rename))


@method
def __dask_graph__(x: Array) -> Mapping[Any, Any]:
    return _collection(x).graph


@method
def __dask_keys__(x: Array) -> list[Any]:
    return _collection(x).made.piece_keys()


@method
def __dask_postcompute__(x: Array) -> tuple[Any, ...]:
    made = _collection(x).made
    return collection.assembled, (made.output, x.shape, made.boxes())


@method
def __dask_postpersist__(x: Array) -> tuple[Any, ...]:
    return _rebuilt, (_collection(x).made, x.shape)


@method
def __dask_tokenize__(x: Array) -> str:
    return dask.base.tokenize(listing.fingerprint(x._expr))


def _chunks(x: Array) -> tuple[tuple[int, ...], ...]:
    """Chunks that suit a dask array of this shape and dtype. They say nothing of our own blocks."""
    tile = tile_shape(x.shape, None, range(x.ndim), max(CHUNK_BYTES // x.itemsize, x.size // MOST_CHUNKS))
    return tuple(
        tuple(min(length, n - start) for start in range(0, n, length)) if n else (0,)
        for n, length in zip(x.shape, tile, strict=True)
    )


@method
def rechunk(x: Array, chunks: Any = None, **_: Any) -> Array:
    """The same values, for code written for dask.array. The planner still chooses the blocks."""
    return x.copy()


method(property(_chunks), "chunks")  # type: ignore[type-var]
method(staticmethod(dask.threaded.get), "__dask_scheduler__")
method(staticmethod(lambda graph, keys, **_: graph), "__dask_optimize__")
