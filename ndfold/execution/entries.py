"""The stored values of a sparse result, for a caller that wants them as they are."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ndfold.errors import MemoryLimitError, Message, Remedy
from ndfold.execution.planning import planner_for
from ndfold.execution.replanning import Replanner
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import MAX_SIZE
from ndfold.ir.node import Expr
from ndfold.runtime.scheduler import current, free_memory
from ndfold.settings import Settings
from ndfold.sizes import size_text
from ndfold.storage.protocol import Values
from ndfold.storage.sparse.copying import end_to_end
from ndfold.storage.sparse.entries import Entries, concatenated, flat, nothing
from ndfold.storage.sparse.rows import Rows
from ndfold.storage.sparse.sources import Sparse


def sparse_entries(expr: Expr, scheduler: Any = None) -> tuple[Sparse, Iterator[Entries]] | None:
    """An array like `expr` and its entries in order, as they are computed, if it has one fill value."""
    chosen = current(Settings.current(), scheduler)
    if not expr.sparse:
        return None
    return Replanner(planner_for([expr], chosen), chosen, [expr]).entries(expr)


def gathered(like: Sparse, batches: Iterator[Entries]) -> Entries:
    """All of them, in this process's memory, in arrays that nothing else uses."""
    parts, nbytes = list[Entries](), 0
    limit = Settings.current().memory_limit or free_memory()
    for batch in batches:
        parts.append(batch)
        if (nbytes := nbytes + 2 * batch.nbytes) > limit:  # joining them makes a copy
            raise MemoryLimitError(
                Message(
                    f"The stored values do not fit in the memory limit of {size_text(limit)}. ",
                    Remedy.SAVE_SPARSE_RESULT,
                )
            )
    coords, values = concatenated([part for part in parts if part.size] or [nothing(like.shape, like.dtype)])
    return Entries(tuple(map(_owned, coords)), _owned(values))


def _owned(column: Any) -> Any:
    """A source gives only views, which are copied. `Rows` may be shared, since no user gets hold of them."""
    return column if isinstance(column, Rows) or column.flags.owndata else end_to_end([column])


def first_positions(like: Sparse, batches: Iterator[Entries], distinct: Values) -> Values:
    """The flat position at which each of an array's ascending `distinct` values first is."""
    firsts, gap = np.full(len(distinct), MAX_SIZE, I64), 0  # no position before the gap lacks an entry

    def note(values: Values, positions: Values) -> None:
        # A complex NaN may come after the one that stands for them all.
        np.minimum.at(firsts, distinct.searchsorted(values).clip(max=len(distinct) - 1), positions)

    for coords, values in batches:
        positions = flat(coords, like.shape, len(values))
        order = values.argsort()  # so that the searches stay in the cache
        note(values.take(order), positions.take(order))
        gap += int(np.count_nonzero(positions == np.arange(gap, gap + len(values))))
    if gap < math.prod(like.shape):
        note(np.array([like.fill]), np.array([gap]))
    return firsts
