"""One read of a sparse file for several stages, such as the sums of its rows and those of its columns."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ndfold.backends.protocol import Backend
from ndfold.runtime.scheduler import Resources
from ndfold.stages.sparse.batches import Columns, Factors
from ndfold.stages.sparse.stage import Assemble, Sizes, SparseStage
from ndfold.stages.sparse.tasks import Work
from ndfold.stages.stage import Stage

MEMORY_SHARE = 2  # stages that share a read take at most this part of the memory limit


class _Pair(NamedTuple):
    """The work of two stages. The first has so many `factors`, and the second has the rest."""

    works: tuple[Work, Work]
    assembles: tuple[Assemble, Assemble]
    factors: int
    is_batchwise: bool  # the first work gives the same if it is called for each batch

    def _own(self, number: int) -> slice:
        return slice(self.factors, None) if number else slice(self.factors)

    def work(self, backend: Backend, some: Iterable[Columns]) -> Iterator[tuple[int, Any]]:
        """The first work takes each batch on its way to the second if it can, while that is in the cache."""
        found = list[tuple[int, Any]]()

        def run(number: int, batches: Iterable[Columns]) -> None:
            own = (columns.with_factors(self._own(number)) for columns in batches)
            found.extend([(number, result) for result in self.works[number](backend, own)])

        def passing() -> Iterator[Columns]:
            for batches in ([each] for each in some) if self.is_batchwise else [list(some)]:
                run(0, batches)
                yield from batches

        run(1, passing())
        return iter(found)

    def assemble(self, backend: Backend, factors: Factors, found: Iterator[tuple[int, Any]]) -> list[Any]:
        results, values = list(found), list[Any]()
        for number, assemble in enumerate(self.assembles):
            own = (result for owner, result in results if owner == number)
            values += assemble(backend, factors[self._own(number)], own)
        return values


def with_stage(stages: Sequence[Stage], new: SparseStage, resources: Resources) -> list[Stage]:
    """The stages and then a new one, which takes in any that reads the same files, if there is room."""
    for n, old in enumerate(stages if any(array.is_in_files for array, _ in new.operands) else ()):
        if isinstance(old, SparseStage) and _reading(old) == _reading(new) and not new.sorts:
            is_needed = any(x in old.outputs for later in (*stages[n + 1 :], new) for x in later.inputs)
            both = _together(old, new)
            if not is_needed and MEMORY_SHARE * both.memory(resources.threads) <= resources.memory_limit:
                return [*stages[:n], *stages[n + 1 :], both]
    return [*stages, new]


def _reading(stage: SparseStage) -> tuple[Any, ...]:
    """Where these are equal, so are the batches, and so no bit changes."""
    return stage.operands, stage.shape, stage.longest_span, stage.sizes.batch, stage.is_streamed


def _together(a: SparseStage, b: SparseStage) -> SparseStage:
    names = list(dict.fromkeys([*a.names, *b.names]))
    a, b = (a, b) if a.is_batchwise or not b.is_batchwise else (b, a)
    pair = _Pair((a.work, b.work), (a.assemble, b.assemble), len(a.factors), a.is_batchwise)
    pages = 0 if a.is_batchwise else a.longest_span
    span = pages * sum(min(x.page, x.most_entries) * x.entry_bytes for x, _ in a.operands)
    _, task, *others = map(sum, zip(a.sizes, b.sizes, strict=True))
    return replace(
        a,
        names=names,
        factors=[*a.factors, *b.factors],
        work=pair.work,
        sizes=Sizes(a.sizes.batch, task + span, *others),
        assemble=pair.assemble,
        outputs=[*a.outputs, *b.outputs],
        is_batchwise=a.is_batchwise and b.is_batchwise,
    )
