"""What nodes carry beside their arguments. `verify.py` lists which op has which, at each level."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ndfold.ir.indexing import Axes, IndexMap, Shape
from ndfold.ir.ops import FoldName, LibraryName


class Affine(NamedTuple):
    """``offset + Σ step * position``, over the pairs (axis, step) in `steps`."""

    offset: int
    steps: tuple[tuple[int, int], ...]


class Failure(NamedTuple):
    """What a `REQUIRE` raises."""

    error: type[Exception]
    message: str


class Positions:
    """A list of positions that no one else can change. It is neither hashed nor compared by value."""

    def __init__(self, values: NDArray[Any]) -> None:
        self.values = np.array(values, np.int64, order="C")
        self.token = np.random.SeedSequence().entropy

    def __repr__(self) -> str:
        return f"Positions({self.token})"


class Regroup(NamedTuple):
    """The axes from `start`, with lengths `old`, become `new`.

    The flat position p among the new ones shows the flat position ``listed[p]``, or p, among the old.
    """

    start: int
    old: Shape
    new: Shape
    listed: Positions | None = None


class Merge(NamedTuple):
    spacing: int  # how far apart the samples of a run are
    column: int  # the argument whose values it gives


class Windows(NamedTuple):
    """`axis` becomes two, and position (i, j) along those shows ``start + i * step + j``.

    Beyond either end it shows some value that the array has.
    """

    axis: int
    start: int
    step: int


class Walk(NamedTuple):
    """One `part` of the state that a walk along `axes` gives."""

    combine: Any  # a `Program` from the parts of an earlier state and of a later one
    identity: tuple[Any, ...]  # a constant `Instruction` for each part
    part: int
    axes: Axes = frozenset()
    reverse: bool = False
    before: int = 0  # how far a window reaches
    after: int = 0
    skips_ends: bool = False  # where a window passes an end, its state may be anything
    across: Axes = frozenset()  # the axis of a segment's groups
    fields: tuple[int, ...] = ()  # of the outgoing state, into which a segment merges its parts
    groups: int = 0  # of a segment, in all its blocks together


class Reduce(NamedTuple):
    """A declared reduction along `axes`. If `masked`, the node's last argument is the mask."""

    reduction: Any
    axes: tuple[int, ...]
    masked: bool


class Load(NamedTuple):
    """`array` is stored data, or the node of an array that another stage makes."""

    array: Any
    index_map: IndexMap


class Slot(NamedTuple):
    """Which input, output or field of a program this is, and the axes along which it varies."""

    number: Any
    axes: Axes


class StateField(NamedTuple):
    """A field of one of the two states that are merged."""

    side: int
    number: int
    axes: Axes


class FoldPart(NamedTuple):
    """One part of the fold `name` of `folds.py`. Only formulas and programs know the `axes`."""

    name: FoldName
    axes: Axes
    part: int


Metric = Literal["cosine", "dot", "euclidean"]


class Search(NamedTuple):
    """How `NEAREST` compares rows with queries: roughly by `metric`, and then exactly."""

    metric: Metric
    keys: Any  # a `Program` that reads some rows and a query for each, and gives the keys of their scores


class LibraryPart(NamedTuple):
    """One part of the result of the operation `name` of `backends/library.py`.

    It removes the `folded` axes, and its result has the axis in `across`, where ranks or bins lie.
    """

    name: LibraryName
    folded: Axes
    across: Axes
    part: int
    search: Search | None = None


class DeclaredLibraryPart(NamedTuple):
    """A `LibraryPart` in a declaration, where the axes are known only by their roles."""

    name: LibraryName
    folded: Literal["slice", "across"] | None
    across: bool
    part: int
    search: Search | None
