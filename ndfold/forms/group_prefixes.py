"""Prefixes within groups: each element's result is the reduction of those up to it that have its label.

The elements are put in the order of their labels, and scanned by a monoid that starts again at each group
(a segmented scan). Labels that come in one stretch each, as periods of time do, need no reordering.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ndfold.forms.monoids import Factor, Monoid, monoid_of, operands_of
from ndfold.forms.prefixes import Prefixes, scanned
from ndfold.forms.runs import positions_along
from ndfold.ir.dtypes import I32
from ndfold.ir.indexing import along
from ndfold.ir.node import Expr, cast, const, view, where
from ndfold.ir.operations import source
from ndfold.ir.program import arguments, flatten, rebuild, trace
from ndfold.ir.rearranging import take
from ndfold.ordering import stable_order
from ndfold.reductions.declaration import Reduction
from ndfold.storage.memory import InMemory


@dataclass(frozen=True, eq=False)
class GroupPrefixes(Prefixes):
    """`labels` has an integer for each position along the axis."""

    labels: NDArray[Any] = field(repr=False)

    def reduced(self, reduction: Reduction, inputs: Sequence[Expr], mask: Expr | None) -> Expr:
        if not math.prod(self.shape):
            return super().reduced(reduction, inputs, mask)
        shape, axis, labels = self.shape, self.axis, self.labels
        monoid = monoid_of(reduction, inputs, mask is not None, shape[axis])
        *operands, position = operands_of(inputs, mask, positions_along(shape, axis))
        is_scattered = _starts(labels).sum() > len(np.unique(labels))
        if is_scattered:
            order = np.argsort(labels, stable=True)
            operands, labels = [take(x, order, axis) for x in operands], labels[order]
        starts = view(source(InMemory(_starts(labels))), (along(axis, range(shape[axis])),), shape)
        monoid = _restarting(monoid, len(operands))
        [found] = scanned(
            monoid,
            [*operands, starts, position],
            axis,
            lambda state, exists: [monoid.finished(state, exists)],
        )
        return take(found, stable_order(order), axis) if is_scattered else found


def _starts(labels: NDArray[Any]) -> NDArray[np.bool_]:
    return np.insert(labels[1:] != labels[:-1], 0, True)


@lru_cache(maxsize=64)
def _restarting(monoid: Monoid, operand: int) -> Monoid:
    """The monoid that forgets all before an element at which a further `operand` is true.

    The last field of its state says whether it has met such an element.
    """
    [starts] = arguments([np.dtype(bool)], operand)
    lift = [*monoid.lift.evaluate(rebuild), cast(starts, I32)]

    def merged(*fields: Expr) -> list[Expr]:
        (*a, a_starts), (*b, b_starts) = fields[: len(lift)], fields[len(lift) :]
        both = zip(b, monoid.merged(a, b), strict=True)
        return [*(where(b_starts > 0, later, joined) for later, joined in both), a_starts | b_starts]

    factors = (Factor(0, len(lift), trace(merged, *[each.dtype for each in lift] * 2)),)
    identity = (*monoid.identity, *flatten([const(0, I32)]).instructions)
    return replace(monoid, fold=None, lift=flatten(lift), identity=identity, factors=factors)
