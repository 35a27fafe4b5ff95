"""An expression as a flat list. Pickle and Dask's tokenizer follow nesting by recursion."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ndfold.ir.node import Expr, node
from ndfold.ir.rewriting import nodes

Listing = list[tuple[Any, ...]]


def listed(root: Expr) -> Listing:
    """Each node's op, the positions of its arguments in the list, its dtype, attr and shape."""
    position = {expr: i for i, expr in enumerate(nodes(root))}
    return [(e.op, [position[arg] for arg in e.args], e.dtype, e.attr, e.shape) for e in position]


def rebuilt(listing: Iterable[tuple[Any, ...]]) -> list[Expr]:
    """Every node of a listing, in its order."""
    built: list[Expr] = []
    for op, args, *rest in listing:
        built.append(node(op, tuple(built[i] for i in args), *rest))
    return built


def restored(listing: Listing) -> Expr:
    return rebuilt(listing)[-1]


def fingerprint(root: Expr) -> Listing:
    """Plain values that are equal for equal expressions. A source stands as its token."""
    return [
        (op, args, str(dtype), repr(getattr(attr, "token", attr)), shape)
        for op, args, dtype, attr, shape in listed(root)
    ]
