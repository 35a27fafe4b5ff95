"""A plan as a Dask graph."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef

from ndfold.expr.indexing import Box, Picks
from ndfold.expr.node import Expr
from ndfold.plan.jobs import Product
from ndfold.plan.passes import Pass
from ndfold.plan.planner import Plan
from ndfold.plan.splitter import MERGE_LEVELS, Split, elements_of, halves
from ndfold.runtime import tasks
from ndfold.runtime.access import footprint
from ndfold.runtime.gate import Gate
from ndfold.runtime.tasks import Output, Work
from ndfold.storage.mapped import as_file
from ndfold.storage.memory import InMemory
from ndfold.storage.pieces import Cuts, Persisted, cells
from ndfold.storage.protocol import Stored


class Collected(NamedTuple):
    """An array in the graph, whose piece ``(i, j, ...)`` has the key ``(name, i, j, ...)``."""

    name: str
    cuts: Cuts
    output: Output

    def piece_keys(self) -> list[tuple[Any, ...]]:
        return [(self.name, *index) for index, _ in cells(self.cuts)]

    def boxes(self) -> list[Box]:
        return [box for _, box in cells(self.cuts)]


class Graph:
    """`targets` holds, by number, the requests that tasks write themselves.

    Keys are new for each graph: arrays in memory and files may have changed since an equal
    expression was last computed.
    """

    def __init__(self, plan: Plan, targets: Mapping[int, Stored]) -> None:
        self.tasks: dict[Any, Any] = {}
        self.collected: dict[int, Collected] = {}
        self.writers: list[Any] = []  # the keys that must be computed for `targets` to be filled
        self.gate = Gate()
        self._plan, self._targets = plan, targets
        self._held: dict[Any, tuple[str, Cuts]] = {}  # the sources that come in pieces
        for work, split in plan.passes:
            self._add_pass(work, split)

    def _add(self, key: Any, function: Any, *args: Any) -> Any:
        self.tasks[key] = Task(key, function, *args)
        return key

    def _add_pass(self, fused: Pass, split: Split) -> None:
        routine, products, token = fused.routine, fused.direct + fused.finished, uuid.uuid4().hex
        label = (
            "elementwise" if not fused.names else fused.names[0] if len(fused.names) == 1 else "reductions"
        )
        outputs = [Output(p.picks, p.expr.dtype, self._targets.get(p.key)) for p in products]  # type: ignore[arg-type]
        sources = tuple(map(self._opened_by_tasks, fused.sources))
        direct = len(fused.direct)
        work = Work(routine, sources, tuple(outputs[:direct]), tuple(outputs[direct:]), self.gate)
        cuts = split.cuts()
        leaves = {span: index for index, span in cells(cuts)}
        collected = {
            number: Collected(f"{label}-result-{number}{token}", _cuts_of(output.picks, split, cuts), output)
            for number, output in enumerate(outputs)
            if output.target is None
        }
        merges = itertools.count()

        def publish(key: Any, span: Box, numbers: range) -> None:
            """Give keys of their own to the pieces that a task returns."""
            for number in numbers:
                if number in collected:
                    index = [
                        0 if p.axis is None else cuts[p.axis].index(span[p.axis].start)
                        for p in outputs[number].picks
                    ]
                    self._add((collected[number].name, *index), tasks.piece_of, TaskRef(key), number)

        def subtree(span: Box) -> Any:
            if span in leaves:
                key = (f"{label}-{'fold' if fused.names else 'map'}-{token}", *leaves[span])
                needed = self._pieces(fused, sources, elements_of(routine, span))
                self._add(key, tasks.fold_blocks, work, span, list(needed.values()), *map(TaskRef, needed))
                publish(key, span, range(direct))
                return key
            parts = [span]
            for _ in range(MERGE_LEVELS):
                parts = [
                    half for p in parts for half in (p not in leaves and halves(p, routine.merged)) or [p]
                ]
            below = [subtree(part) for part in parts]
            key = (f"{label}-merge-{token}", next(merges))
            if any(number < direct for number in collected):  # spare a merge the pieces beside the states
                below = [
                    self._add((f"{label}-state-{token}", next(merges)), tasks.without_pieces, TaskRef(k))
                    for k in below
                ]
            return self._add(key, tasks.merge_states, work, span, parts, *map(TaskRef, below))

        whole = [(0, n) if axis in routine.merged else cuts[axis] for axis, n in enumerate(routine.grid)]
        for _, span in cells(tuple(whole)):
            key = subtree(span)
            publish(key, span, range(direct, len(outputs)))
            if len(collected) < len(outputs):
                self.writers.append(key)
        for number, made in collected.items():
            self._register(products[number], made, f"{label}-join-{number}{token}")

    def _register(self, product: Product, made: Collected, name: str) -> None:
        if isinstance(product.key, int):
            self.collected[product.key] = made
            return
        shape = product.expr.shape
        self._add(
            (name, *[0] * len(shape)),
            tasks.join,
            made.output,
            shape,
            made.boxes(),
            *map(TaskRef, made.piece_keys()),
        )
        self._held[product.key] = name, tuple((0, n) for n in shape)

    def _opened_by_tasks(self, source: Stored | Expr) -> Stored | None:
        """What tasks open for a source, or None if it reaches them through the graph."""
        if isinstance(source, InMemory) and self._plan.resources.remote:
            file = as_file(source.values)
            if file is not None:
                return file
            self._held.setdefault(source, (f"array-{uuid.uuid4().hex}", source.cuts))
        elif isinstance(source, Persisted):
            self._held[source] = source.token, source.cuts
        elif not isinstance(source, Expr):
            return source
        return None

    def _pieces(self, fused: Pass, opened: Sequence[Stored | None], box: Box) -> dict[Any, tuple[int, Box]]:
        """The keys that a task over `box` depends on, each with its source and its place there."""
        needed = {}
        for number, picks in fused.routine.reads:
            if opened[number] is not None:
                continue
            source = fused.sources[number]
            name, cuts = self._held[source]
            for index, place in cells(cuts, footprint(picks, box, windowed=True)):
                key = (name, *index)
                needed[key] = number, place
                if key not in self.tasks:
                    self.tasks[key] = (
                        source.graph[key]
                        if isinstance(source, Persisted)
                        else DataNode(key, source.view(place))
                    )
        return needed


def _cuts_of(picks: Picks, split: Split, cuts: Cuts) -> Cuts:
    """Where tasks cut a product, in elements."""
    block, shape = split.routine.block, split.routine.shape
    return tuple(
        (0, 1) if axis is None else tuple(min(edge * block[axis], shape[axis]) for edge in cuts[axis])
        for axis, _, _ in picks
    )
