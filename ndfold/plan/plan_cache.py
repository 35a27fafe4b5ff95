"""Lowering each form of computation once.

Programs depend on the sources' shapes, dtypes and layouts, and not on which data those hold. So a loop
over files, or a checkpoint's many tensors of one shape, needs one lowering.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ndfold.backends.protocol import Backend
from ndfold.ir.attributes import Positions
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape
from ndfold.ir.listing import rebuilt
from ndfold.ir.node import Expr
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.plan.fusion import Fused, fused_jobs
from ndfold.plan.union_find import UnionFind
from ndfold.stages.map_reduce.stage import Output
from ndfold.stages.stage import Intermediate, Request
from ndfold.storage.memory import InMemory
from ndfold.storage.protocol import Stored

LARGEST = 2000  # nodes; larger expressions rarely recur, and would weigh on the cache


@dataclass(frozen=True)
class _Form(Stored):
    """All that lowering asks of a source, a list of positions or a target."""

    number: int
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    storage_chunks: Shape | None
    on_device: bool
    is_whole_on_device: bool
    in_memory: bool
    max_gap: int
    write_elements: int

    @classmethod
    def of(cls, x: Stored, is_local: bool, number: int = 0) -> _Form:
        layout = x.shape, x.dtype, x.strides, x.storage_chunks
        return cls(
            number,
            *layout,
            x.on_device,
            x.is_whole_on_device and is_local,
            x.in_memory,
            x.max_gap,
            x.write_elements,
        )


def fused_for(requests: Sequence[Request], backend: Backend, is_local: bool) -> list[Fused]:
    """The fused programs that `requests` take, in an order in which they can run.

    `is_local` says that the tasks will run in this process, and so be given these very arrays.
    """
    is_local = is_local and backend.memory_space.on_device
    return [each for numbers in _connected(requests) for each in _fused(requests, numbers, backend, is_local)]


def _connected(requests: Sequence[Request]) -> list[list[int]]:
    """The requests' numbers, grouped where data connects them. Generated data is all one."""
    if len(requests) == 1:
        return [[0]]
    connections, data = UnionFind(), set[Expr]()
    for x in nodes(*(request.expr for request in requests)):
        links = [None] if x.op is Op.INDEX else [arg for arg in x.args if arg in data]
        if links or x.op is Op.SOURCE:
            data.add(x)
        for link in links:
            connections.link(x, link)
    groups = defaultdict(list)
    for number, request in enumerate(requests):
        groups[connections.root(request.expr if request.expr in data else None)].append(number)
    return list(groups.values())


def _fused(requests: Sequence[Request], numbers: list[int], backend: Backend, is_local: bool) -> list[Fused]:
    chosen = [requests[n] for n in numbers]
    place = {x: i for i, x in enumerate(nodes(*[request.expr for request in chosen]))}
    actual: dict[Any, Any] = {}
    forms: dict[Any, _Form] = {}

    def form_of(data: Stored | Positions) -> _Form:
        if data not in forms:
            stored = InMemory(data.values) if isinstance(data, Positions) else data
            forms[data] = _Form.of(stored, is_local, len(forms))
            actual[forms[data]] = stored
        return forms[data]

    def without_data(x: Expr) -> Any:
        if x.op is Op.REGROUP and x.attr.listed:
            return x.attr._replace(listed=form_of(x.attr.listed))
        return form_of(x.attr) if x.op is Op.SOURCE else x.attr

    listing = tuple(
        [(x.op, tuple([place[arg] for arg in x.args]), x.dtype, without_data(x), x.shape) for x in place]
    )
    wanted = tuple(
        [
            (place[r.expr], *[x and _Form.of(x, is_local) for x in (r.target, r.staging)], r.stays_on_device)
            for r in chosen
        ]
    )

    def own(x: Any) -> Any:
        """What stands in this plan for an array of the cached one."""
        if isinstance(x, Intermediate) and x not in actual:
            actual[x] = copy(x)
        return actual.get(x, x)

    def outputs(made: Sequence[Output]) -> list[Output]:
        return [x._replace(key=numbers[x.key] if isinstance(x.key, int) else own(x.key)) for x in made]

    return [
        Fused(
            each.names, each.program, [*map(own, each.sources)], outputs(each.direct), outputs(each.finished)
        )
        for each in (_cached if len(place) <= LARGEST else _cached.__wrapped__)(listing, wanted, backend)
    ]


@lru_cache(maxsize=64)
def _cached(listing: Any, wanted: tuple[Any, ...], backend: Backend) -> list[Fused]:
    built = rebuilt(listing)
    requests = [Request(built[i], target, True, stays, staging) for i, target, staging, stays in wanted]
    return fused_jobs(requests, backend)
