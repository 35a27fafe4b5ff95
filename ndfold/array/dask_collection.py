"""Dask's collection protocol, and what dask.array's functions expect of their argument.

Many of those functions convert it with ``to_dask_array``. The others take it for a dask array, and use its
name and keys. Those mean something else to xarray and to `dask.compute`, so the answer depends on who asks.
"""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from typing import Any, Self

import dask.base
import dask.threaded
import numpy as np
from numpy.typing import NDArray

from ndfold.array.chunking import Chunking, to_dask
from ndfold.array.computing import run
from ndfold.array.views import Views
from ndfold.interop import collection, xarray
from ndfold.interop.callers import asker
from ndfold.interop.collection import Collection
from ndfold.interop.dask_import import DaskArray
from ndfold.ir import listing
from ndfold.ir.operations import source
from ndfold.runtime.partitions import Partitioned


class DaskCollection(Views, Chunking):
    __slots__ = ()

    __dask_scheduler__ = staticmethod(dask.threaded.get)
    __dask_optimize__ = staticmethod(lambda graph, keys, **_: graph)
    to_dask_array = to_dask

    def __dask_graph__(self) -> Mapping[Any, Any]:
        check_asker(self, asker(2))  # the function that called `dask.is_dask_collection`
        # xarray loads its chunk manager, and then asks for an array's graph, before it stores that array.
        xarray.patch_store(DaskCollection, to_dask)
        graph = _collection_of(self).graph
        return graph if self._dask_proxy is None else {**graph, **self._dask_proxy[1].dask}

    def __dask_layers__(self) -> tuple[str]:
        """A new name for the graph. Dask would use the array's id, which outlasts a change of graph."""
        return (f"ndfold-{uuid.uuid4().hex}",)

    def __dask_keys__(self) -> list[Any]:
        return dask_proxy(self).__dask_keys__() if asker() else _collection_of(self).made.piece_keys()

    def __dask_postcompute__(self) -> tuple[Any, ...]:
        collected = _collection_of(self).made
        return collection.assembled, (collected.output, self.shape, collected.boxes())

    def __dask_postpersist__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), _collection_of(self).made)

    def __dask_tokenize__(self) -> str:
        return dask.base.tokenize(listing.fingerprint(self._expr))

    def visualize(self, filename: str | None = "mydask", **options: Any) -> Any:
        """Draw the task graph, as `dask.visualize` does. It needs Graphviz or ipycytoscape."""
        return dask.base.visualize(self, filename=filename, **options)

    @property
    def name(self) -> str:
        if not asker():  # xarray would name a DataArray after it
            raise AttributeError("An ndfold array has no name. Where a dask array is needed, use nf.to_dask.")
        return str(dask_proxy(self).name)

    @property
    def _meta(self) -> NDArray[Any]:
        return np.empty((0,) * self.ndim, self.dtype)

    def copy(self) -> Self:
        same = super().copy()
        return Reader(same) if asker() == "from_array" else same  # type: ignore[return-value]


def _collection_of(x: DaskCollection) -> Collection:
    key = x._expr, collection.circumstances()
    if x._collection is None or x._collection[0] != key:
        x._collection = key, collection.collection_of(x._expr)
    return x._collection[1]


def _rebuilt(
    graph: Mapping[Any, Any],
    kind: type[DaskCollection],
    made: Partitioned,
    rename: Mapping[str, str] | None = None,
) -> DaskCollection:
    return kind(source(made.persisted(graph, (rename or {}).get(made.name))))


def check_asker(x: DaskCollection, function: str | None) -> None:
    """Raise where dask.array would pass all of `x` to each block, or mistake a mask for positions."""
    if function == "normalize_arg" or (function == "check_index" and (x.dtype.kind == "b" or not x.ndim)):
        raise TypeError(
            "dask.array would misread an ndfold array here, as in da.map_blocks, an index or xarray's "
            "idxmax. Convert the array, or the DataArray that holds it, with nf.to_dask."
        )


def dask_proxy(x: DaskCollection) -> DaskArray:
    """The dask array whose name and keys `x` reports to dask.array. Its tasks join the graph of `x`."""
    if x._dask_proxy is None or x._dask_proxy[0] is not x._expr:
        x._dask_proxy = x._expr, to_dask(x)
    return x._dask_proxy[1]


class Reader:
    """An array whose slices are NumPy arrays, as `dask.array.from_array` needs."""

    def __init__(self, x: DaskCollection) -> None:
        self._x, self.shape, self.dtype, self.ndim, self.chunks = x, x.shape, x.dtype, x.ndim, x.chunks

    def __getitem__(self, key: Any) -> NDArray[Any]:
        return run([self._x[key]._expr], scheduler="sync")[0]
