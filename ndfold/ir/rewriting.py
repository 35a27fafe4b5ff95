"""Traversing graphs, and the one driver through which every rewrite runs. Nothing here recurses."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any, TypeVar

from ndfold.ir.node import Expr

T = TypeVar("T", bound=Hashable)
V = TypeVar("V")

_arguments: Callable[[Any], Any] = attrgetter("args")


def walk(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable, once each, children first."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[Any, Any]] = [(None, iter(roots))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def nodes(*roots: Expr) -> list[Expr]:
    return walk(roots, _arguments)


def rewrite(
    roots: Sequence[T], rule: Callable[[T, list[V]], V], children: Callable[[T], Iterable[T]] = _arguments
) -> list[V]:
    """What `rule` makes of each root. It is given a node, and what it made of that node's children.

    Each node is visited once, however many others share it. `children` can stop the descent.
    """
    below: dict[T, Iterable[T]] = {}
    made: dict[T, V] = {}
    for each in walk(roots, lambda parent: below.setdefault(parent, children(parent))):
        made[each] = rule(each, [made[child] for child in below[each]])
    return [made[root] for root in roots]


def substituted(roots: Sequence[Expr], new: Mapping[Expr, Expr]) -> list[Expr]:
    """The expressions, with each key of `new` replaced by its value."""
    return rewrite(
        roots, lambda x, args: new[x] if x in new else x.with_args(args), lambda x: () if x in new else x.args
    )
