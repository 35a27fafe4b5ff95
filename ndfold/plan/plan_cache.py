"""Planning each form of computation once.

Passes depend on the sources' shapes, dtypes and layouts, and not on which data they hold. So a
loop over files, or a checkpoint's many tensors of one shape, needs one lowering.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from ndfold.backends.protocol import Backend
from ndfold.ir.dtypes import DType
from ndfold.ir.indexing import Shape
from ndfold.ir.listing import rebuilt
from ndfold.ir.node import Expr, node
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.plan.jobs import Product, Request, make_jobs
from ndfold.plan.passes import Pass, fuse
from ndfold.plan.union_find import UnionFind
from ndfold.storage.protocol import Stored

LARGEST = 2000  # nodes; larger expressions rarely recur, and would weigh on the cache


@dataclass(frozen=True)
class _Form(Stored):
    """All that planning asks of a source or a target."""

    number: int
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]
    storage_chunks: Shape | None
    on_device: bool
    write_elements: int

    @classmethod
    def of(cls, x: Stored, number: int = 0) -> _Form:
        return cls(number, x.shape, x.dtype, x.strides, x.storage_chunks, x.on_device, x.write_elements)


def make_passes(requests: Sequence[Request], backend: Backend) -> list[Pass]:
    """In an order in which they can run."""
    passes = [work for numbers in _connected(requests) for work in _passes(requests, numbers, backend)]
    return sorted(passes, key=lambda work: work.level)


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


def _passes(requests: Sequence[Request], numbers: list[int], backend: Backend) -> list[Pass]:
    chosen = [requests[n] for n in numbers]
    place = {x: i for i, x in enumerate(nodes(*(request.expr for request in chosen)))}
    stored = {x: _Form.of(x.attr, i) for x, i in place.items() if x.op is Op.SOURCE}
    listing = tuple(
        (x.op, tuple([place[arg] for arg in x.args]), x.dtype, stored.get(x, x.attr), x.shape) for x in place
    )
    wanted = tuple((place[r.expr], r.target and _Form.of(r.target)) for r in chosen)
    light = len(place) <= LARGEST and not any(x.op is Op.REGROUP and x.attr.listed for x in place)
    actual: dict[Any, Any] = {form: x.attr for x, form in stored.items()}

    def own(x: Any) -> Any:
        """Another group of the same form has the same earlier results, so these are set apart."""
        return node(x.op, (x,), x.dtype, numbers[0], x.shape) if isinstance(x, Expr) else actual.get(x, x)

    def products(made: list[Product]) -> list[Product]:
        return [p._replace(key=numbers[p.key] if isinstance(p.key, int) else own(p.key)) for p in made]

    return [
        replace(
            w, sources=list(map(own, w.sources)), direct=products(w.direct), finished=products(w.finished)
        )
        for w in (_template if light else _template.__wrapped__)(listing, wanted, backend)
    ]


@lru_cache(maxsize=64)
def _template(listing: Any, wanted: tuple[tuple[int, _Form | None], ...], backend: Backend) -> list[Pass]:
    built = rebuilt(listing)
    return fuse(make_jobs([Request(built[i], target) for i, target in wanted], backend))
