"""Grouping things that links connect."""

from __future__ import annotations

from collections.abc import Hashable


class UnionFind:
    """A union-find structure."""

    def __init__(self) -> None:
        self._parents: dict[Hashable, Hashable] = {}

    def root(self, x: Hashable) -> Hashable:
        """The same for all that are connected."""
        while x in self._parents:
            parent = self._parents[x]
            self._parents[x] = self._parents.get(parent, parent)
            x = self._parents[x]
        return x

    def link(self, a: Hashable, b: Hashable) -> None:
        if (a := self.root(a)) != (b := self.root(b)):
            self._parents[a] = b
