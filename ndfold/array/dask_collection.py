"""An array is a dask array to those who ask for one.

Its name, chunks, keys and graph are those of one `Export`, so dask.array's functions can build on them.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
from dask import threaded
from dask.base import tokenize, visualize
from dask.highlevelgraph import HighLevelGraph
from numpy.typing import NDArray

from ndfold.array.chunking import Chunking
from ndfold.interop import dask_export
from ndfold.ir import listing
from ndfold.ir.operations import source
from ndfold.runtime.partitions import Partitioned

# What a dask array has and ours does not. Each is that of the dask array with the same tasks.
ONLY_IN_DASK = {
    *("A", "argtopk", "blocks", "choose", "compute_chunk_sizes", "moment", "partitions", "shuffle", "topk"),
    *("to_backend", "to_dask_dataframe", "to_delayed", "to_hdf5", "to_svg", "to_tiledb", "to_zarr", "view"),
    *("_elemwise", "_key_array"),
}


class DaskCollection(Chunking):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` looks at after the type: once dask.array is loaded, a subclass of its array.

        To inherit from that array outright would make every worker and command import dask.array.
        """
        theirs = getattr(sys.modules.get("dask.array"), "Array", None)
        return type(self) if theirs is None else _subclass(type(self), theirs)  # type: ignore[arg-type]

    if not TYPE_CHECKING:  # or type checkers would accept any name

        def __getattr__(self, name: str) -> Any:
            if name in ONLY_IN_DASK:
                return getattr(self._export.array(), name)
            return object.__getattribute__(self, name)

    @property
    def name(self) -> str:
        """The array's name in Dask, with which the keys of its chunks start."""
        return self._export.name

    _name, _chunks = name, Chunking.chunks  # read-only, so that dask.array cannot seem to assign to an array

    @property
    def dask(self) -> HighLevelGraph:
        """The Dask graph that computes the array's chunks."""
        return self.__dask_graph__()

    @property
    def _meta(self) -> NDArray[Any]:
        return np.empty((0,) * self.ndim, self.dtype)

    __dask_scheduler__ = staticmethod(threaded.get)

    def __dask_graph__(self) -> HighLevelGraph:
        return dask_export.DeferredGraph(self._export)

    def __dask_layers__(self) -> tuple[str]:
        return (self.name,)

    def __dask_keys__(self) -> list[Any]:
        return self._export.keys

    def __dask_optimize__(self, graph: HighLevelGraph, keys: Any, **_: Any) -> HighLevelGraph:
        """The graph as it is. Dask calls this when it is about to compute or persist the whole array."""
        self._export.check_room()
        return graph

    def __dask_postcompute__(self) -> tuple[Any, ...]:
        return dask_export.assembled, (self._export.planned.made,)

    def __dask_postpersist__(self) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self._export.planned.made)

    def __dask_tokenize__(self) -> str:
        return tokenize(listing.fingerprint(self._expr), self.chunks)

    def visualize(self, filename: str | None = "mydask", **options: Any) -> Any:
        """Draw the task graph, as `dask.visualize` does. It needs Graphviz or ipycytoscape."""
        return visualize(self, filename=filename, **options)


@cache
def _subclass(ours: type, theirs: type) -> type:
    return type(ours.__name__, (ours, theirs), {"__module__": ours.__module__, "__doc__": ours.__doc__})


def _rebuilt(
    graph: Mapping[Any, Any],
    kind: type[DaskCollection],
    made: Partitioned,
    rename: Mapping[str, str] | None = None,
) -> DaskCollection:
    return kind(source(made.persisted(graph, (rename or {}).get(made.name))))
