"""Arrays of other libraries: all of them inward, and dask.array outward too."""

from __future__ import annotations

import ctypes
import importlib
import itertools
import math
import os
import sys
import uuid
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import dask.base
import dask.config
import numpy as np
from dask.task_spec import Alias, DataNode, Task, TaskRef

from ndfold.devices import on_device
from ndfold.errors import ImplicitComputeError, MemoryLimitError
from ndfold.expr import dtypes, listing
from ndfold.expr.dtypes import DType
from ndfold.expr.indexing import (
    Box,
    Shape,
    as_slice,
    axes_of,
    checked_shape,
    dense_strides,
    volume,
)
from ndfold.expr.node import Expr, scalar, walk
from ndfold.expr.operations import indexed, source, transpose, with_grid
from ndfold.plan.jobs import Request
from ndfold.plan.passes import Pass
from ndfold.plan.planner import make_plan
from ndfold.plan.splitter import Split
from ndfold.runtime import clients
from ndfold.runtime.execute import Computation
from ndfold.runtime.graph import Graph
from ndfold.runtime.scheduler import current
from ndfold.runtime.selection import selected
from ndfold.runtime.sparse.resolver import looks_sparse
from ndfold.settings import Settings
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import Cuts, Lazy, cells, regular_cuts
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.interchange import from_foreign, is_foreign
from ndfold.storage.staging import tile_shape

DaskArray = Any  # dask.array is imported only when it is used, as that takes long
DASK_LABEL = "dask array"
CHUNK_BYTES = 2**26  # half of what dask.array aims at, since our tasks may have several results


def dask_array() -> Any:
    return importlib.import_module("dask.array")


def is_dask_array(data: object) -> bool:
    return isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ()))


def from_data(data: Any, owner: str) -> Expr:
    """Any library's array, or what `numpy.asarray` takes, as a source."""
    if isinstance(data, str | os.PathLike):
        raise TypeError(f"{owner}: {data!r} is not of a numeric dtype. To read a file, use nf.open.")
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError(
            f"{owner}: a mask would be lost. Pass x.filled(np.nan) with skipna=True, "
            "or x.data with where=~x.mask."
        )
    if is_foreign(data):
        stored, transposed = from_foreign(data)
        return transpose(source(stored), (1, 0)) if transposed else source(stored)
    if dask.base.is_dask_collection(data):
        return from_dask(data, owner)
    if hasattr(data, "__dlpack__") and not (isinstance(data, np.ndarray) or on_device(data)):
        return from_dlpack(data, owner)
    if on_device(data) and data.device.id != 0:
        raise ValueError(
            f"{owner} is on GPU {data.device.id}, and a process computes on its first visible GPU."
        )
    values = data if on_device(data) else np.asarray(data)
    if isinstance(data, np.generic):
        return scalar(data, dtypes.supported(values.dtype, owner))
    checked_shape(values.shape, owner)
    return source(InMemory(values, owner))


def from_dask(
    array: DaskArray,
    owner: str = "data",
    steps: tuple[str, ...] = ("the given graph",),
    working_bytes: int = 0,
    reread: bool = True,
) -> Expr:
    """A dask array as a source. Nothing runs, unless its chunks' sizes have to be found."""
    if not is_dask_array(array):
        raise TypeError(
            f"{owner}: a {type(array).__module__} collection would be loaded whole. "
            "Compute it first, or pass the array in it, such as a DataArray's .data."
        )
    if array.dtype.kind in "MmOSUT":
        raise TypeError(
            f"{owner}: a dask array of {array.dtype} is not of a numeric dtype, so it cannot be combined "
            "with an ndfold array. Convert that array, or the DataArray that holds it, with nf.to_dask."
        )
    dtype = dtypes.supported(array.dtype, owner)
    example = dask_array().utils.meta_from_array(array)
    _check_kind(example, owner)
    if any(math.isnan(n) for n in array.shape):
        if Settings.current().prevent_unpack:
            raise ImplicitComputeError(
                f"{owner}: finding the shape of this dask array would compute it, which prevent_unpack "
                "forbids. Call .compute_chunk_sizes() on it."
            )
        array = array.copy().compute_chunk_sizes()
    shape = checked_shape(array.shape, owner)
    if not math.prod(shape):
        return source(InMemory(np.empty(shape, dtype)))

    # Blocks follow equal chunks, so that each chunk has one user and is dropped after it.
    grain = tuple(int(max(lengths)) for lengths in array.chunks)
    cuts = regular_cuts(shape, grain)
    if array.chunks != _lengths(cuts):
        array = array.rechunk(_lengths(cuts), method="tasks")
    token = f"chunk-{uuid.uuid4().hex}"
    graph = _checked_graph(array, token, cuts, dtype, owner)
    # The tasks of a peer-to-peer rechunk find each other by name, so they cannot be renamed.
    named = any(isinstance(task, Task) and "shuffle" in type(task).__module__ for task in graph.values())
    return source(
        Lazy(
            token,
            shape,
            dtype,
            tuple(dtype.itemsize * stride for stride in dense_strides(shape)),
            cuts,
            graph,
            on_device(example),
            DASK_LABEL,
            None if grain == shape else grain,
            steps,
            working_bytes,
            reread and not named,
        )
    )


def _lengths(cuts: Cuts) -> tuple[Shape, ...]:
    return tuple(tuple(b - a for a, b in itertools.pairwise(edges)) for edges in cuts)


def _checked_graph(array: DaskArray, token: str, cuts: Cuts, dtype: DType, owner: str) -> dict[Any, Any]:
    """The tasks that `array` needs, and for each chunk one that holds it to what was declared."""
    given = array.__dask_graph__()
    with dask.config.set({"optimization.fuse.active": True}):  # that also makes every task a `Task`
        graph = dict(array.__dask_optimize__(given, array.__dask_keys__()))
    roots = []
    for index, box in cells(cuts):
        key, chunk = (token, *index), (array.name, *index)
        if isinstance(graph.get(chunk), Alias):
            chunk = graph[chunk].target
        graph[key] = Task(key, _checked, TaskRef(chunk), tuple(map(len, box)), dtype, owner)
        roots.append(key)
    needed = walk(roots, lambda key: graph[key].dependencies if key in graph else ())
    # Optimising leaves futures out, and a cluster keeps their values only while they are referred to.
    futures = dict(given) if any(key not in graph for key in needed) else {}
    return {key: graph.get(key, futures.get(key)) for key in needed if key in graph or key in futures}


def _check_kind(chunk: Any, owner: str) -> None:
    if isinstance(chunk, np.ma.MaskedArray):
        raise TypeError(
            f"{owner}: the dask array has masked chunks, and their mask would be lost. "
            "Pass da.ma.filled(x, np.nan) with skipna=True."
        )
    if not (isinstance(chunk, np.ndarray | np.generic | int | float | complex) or on_device(chunk)):
        raise TypeError(
            f"{owner}: the dask array has chunks of type {type(chunk).__module__}.{type(chunk).__name__}. "
            "Make them NumPy or CuPy arrays with its map_blocks, or give a whole sparse array to nf.asarray."
        )


def _checked(chunk: Any, shape: Shape, dtype: DType, owner: str) -> Values:
    _check_kind(chunk, owner)
    values: Values = chunk if on_device(chunk) else np.asarray(chunk)
    if values.shape != shape or not np.can_cast(values.dtype, dtype, "same_kind"):
        raise ValueError(
            f"{owner}: a chunk has shape {values.shape} and dtype {values.dtype}, but {shape} and {dtype} "
            "were declared. Give map_blocks the right chunks= and dtype=."
        )
    return values.astype(dtype, copy=False)


def to_dask(expr: Expr, chunk: Shape | None = None) -> DaskArray:
    """A dask array in equal chunks, of the shape `chunk` or of the largest piece of our own plan."""
    if looks_sparse(expr):
        raise TypeError("This needs a dense array, and the array is sparse. Call .todense() on it first.")
    if not math.prod(expr.shape):
        return dask_array().empty(expr.shape, dtype=expr.dtype, chunks=-1)
    name, cuts, tasks = (_sparse_pieces if expr.sparse else _pieces)(expr, chunk)
    array = dask_array().Array(tasks, name, _lengths(cuts), meta=np.empty((0,) * len(cuts), expr.dtype))
    return array.rechunk(chunk or array.chunksize, method="tasks")  # Zarr's writers want equal chunks


def _pieces(expr: Expr, chunk: Shape | None) -> tuple[str, Cuts, Mapping[Any, Any]]:
    settings = Settings.current()
    scheduler = current(settings)
    if scheduler.client is not None:
        clients.check(scheduler.client)
    # Any scheduler may run it, so nothing stays behind in this process. Its pieces are never all
    # held at once, which to the planner is as if countless workers shared them.
    resources = scheduler.resources._replace(workers=2**64, remote=True)
    plan = make_plan([Request(with_grid(expr, chunk))], settings, resources, *selected(scheduler, [expr]))
    if plan.refusal:
        raise MemoryLimitError(plan.refusal)
    most = CHUNK_BYTES // expr.dtype.itemsize if chunk is None else math.prod(chunk)
    graph = Graph(replace(plan, passes=[(w, _finer(w, split, most)) for w, split in plan.passes]), {})
    if plan.threads == resources.threads:
        graph.gate.limit = None
    return graph.collected[0].name, graph.collected[0].cuts, graph.tasks


def _finer(work: Pass, split: Split, elements: int) -> Split:
    """`split`, halved until a task's piece of the result has at most so many elements, or one block."""
    for product in work.direct + work.finished:
        axes = axes_of(product.picks)
        while isinstance(product.key, int) and volume(split.extent, axes) > elements:
            finer = split.halved(sorted(axes))
            if finer is None:
                break
            split = finer
    return split


def _sparse_pieces(expr: Expr, chunk: Shape | None) -> tuple[str, Cuts, Mapping[Any, Any]]:
    """Sparse work has no graph until part of it has run, so each task plans its own piece."""
    chunk = chunk or tile_shape(expr.shape, None, range(len(expr.shape)), CHUNK_BYTES // expr.dtype.itemsize)
    name, cuts = f"sparse-{uuid.uuid4().hex}", regular_cuts(expr.shape, chunk)
    tasks: dict[Any, Any] = {name: DataNode(name, listing.listed(expr))}
    for index, box in cells(cuts):
        tasks[name, *index] = Task((name, *index), _piece, TaskRef(name), box)
    return name, cuts, tasks


def _piece(listed: listing.Listing, box: Box) -> Values:
    part = indexed(listing.restored(listed), tuple(map(as_slice, box)))
    return Computation([part], [None], scheduler="sync").run()[0]


# From dlpack.h: device types, the type codes that NumPy lacks, and where a tensor's code lies.
_CUDA_DEVICES = (2, 13)
_UNSIGNED = 1
_NARROW_CODES = {
    4: dtypes.BF16,
    10: dtypes.E4M3,
    11: dtypes.E4M3FNUZ,
    12: dtypes.E5M2,
    13: dtypes.E5M2FNUZ,
    14: dtypes.E8M0,
}
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports a narrow float as unsigned integers of its width, and notes which it was."""

    def __init__(self, exporter: Any) -> None:
        self._exporter = exporter
        self.narrow: DType | None = None

    def __dlpack_device__(self) -> Any:
        return self._exporter.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._exporter.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_address(capsule, name) + _CODE_OFFSETS[name])
        self.narrow = _NARROW_CODES.get(code.value)
        if self.narrow is not None:
            code.value = _UNSIGNED
        return capsule


def from_dlpack(data: Any, owner: str = "data") -> Expr:
    """The memory of a PyTorch, JAX or other DLPack array as a source, with no copy."""
    if not hasattr(data, "__dlpack__"):
        raise TypeError(f"{owner}: a {type(data).__name__} has no __dlpack__ method. Use nf.asarray.")
    if hasattr(data, "resolve_neg"):  # PyTorch's
        data = data.detach().resolve_conj().resolve_neg()  # DLPack has no gradient and no pending sign
    exporter = _Relabelled(data)
    try:
        device, number = data.__dlpack_device__() if hasattr(data, "__dlpack_device__") else (None, 0)
        if device in _CUDA_DEVICES and number:
            raise ValueError(f"it is on GPU {number}, and a process computes on its first visible GPU")
        values = (importlib.import_module("cupy") if device in _CUDA_DEVICES else np).from_dlpack(exporter)
    except ImportError as error:
        raise TypeError(
            f"{owner} is on a GPU, which needs CuPy. Install ndfold[cuda12] or ndfold[cuda13], "
            "or move it to the CPU."
        ) from error
    except (BufferError, RuntimeError, ValueError) as error:
        raise BufferError(
            f"{owner} cannot be shared through DLPack ({error}). Make it a dense array on the CPU first."
        ) from error
    checked_shape(values.shape, owner)
    return source(InMemory(values if exporter.narrow is None else values.view(exporter.narrow), owner))
