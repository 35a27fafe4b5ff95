"""Dask's collection protocol, and what xarray expects of any array that has it."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from functools import partial
from typing import Any

import dask.base
import dask.threaded

from ndfold.api.dask_functions import asker, check_asker, computed_in_task, stand_in
from ndfold.api.xarray_writing import teach_xarray
from ndfold.array import Array, method
from ndfold.interop import collection
from ndfold.interop.collection import Collection
from ndfold.ir import listing
from ndfold.ir.indexing import Shape
from ndfold.runtime.graph import Collected


def _collection(x: Array) -> Collection:
    key = x._expr, collection.circumstances()
    if x._cached is None or x._cached[0] != key:
        x._cached = key, Collection(x._expr, partial(computed_in_task, x.copy()) if x._expr.sparse else None)
    return x._cached[1]


def _rebuilt(
    graph: Mapping[Any, Any], made: Collected, shape: Shape, rename: Mapping[str, str] | None = None
) -> Array:
    return Array(collection.persisted(graph, made, shape, rename))


@method
def __dask_graph__(x: Array) -> Mapping[Any, Any]:
    check_asker(x, asker(2))  # that is, of `dask.is_dask_collection`
    teach_xarray()
    graph = _collection(x).graph
    return graph if x._stand_in is None else {**graph, **x._stand_in[1].dask}


@method
def __dask_layers__(x: Array) -> tuple[str]:
    """A new name for the graph. Dask would use ``id(x)``, which stays the same when the graph does not."""
    return (f"ndfold-{uuid.uuid4().hex}",)


@method
def __dask_keys__(x: Array) -> list[Any]:
    return stand_in(x).__dask_keys__() if asker() else _collection(x).made.piece_keys()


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


method(staticmethod(dask.threaded.get), "__dask_scheduler__")
method(staticmethod(lambda graph, keys, **_: graph), "__dask_optimize__")
