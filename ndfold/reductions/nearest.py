"""The best few scores of rows against queries, without the other scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ndfold.ir.attributes import Metric, Search, Slot
from ndfold.ir.dtypes import I64, DType, is_exact
from ndfold.ir.functions import isnan
from ndfold.ir.node import Expr, const, node, where
from ndfold.ir.ops import LibraryName, Op
from ndfold.ir.program import Program, flatten, rebuild
from ndfold.reductions.declaration import State, Tile, library_call
from ndfold.reductions.order import TopK, key_of

PAIRS, FEATURES = frozenset({0}), frozenset({1})  # the axes of the block on which scores are computed


@dataclass(frozen=True)
class Nearest(TopK):
    """`TopK` of a `score` that orders rows as `metric` does. It reduces two axes: rows, and features.

    The score's arguments are a row and a query, and it folds `FEATURES`.
    """

    name = "nearest"
    metric: Metric
    score: Program
    nan_wins: bool  # as it does in a minimum or a maximum

    def fold(self, tile: Tile, data: Expr, queries: Expr, positions: Expr) -> State:  # type: ignore[override]
        reads = [node(Op.READ, (), data.dtype, Slot(n, PAIRS | FEATURES)) for n in (0, 1)]
        [score] = self.score.call(reads, rebuild)
        key = key_of(score) if self.largest else ~key_of(score)
        if not is_exact(score.dtype):
            least = const(1, key.dtype)  # this and its inverse are keys of NaN
            key = where(isnan(score), ~least if self.nan_wins else least, key)
        search = Search(self.metric, flatten([node(Op.OUTPUT, (key,), key.dtype, Slot(0, PAIRS))]))
        keys, found = library_call(
            LibraryName.NEAREST, [data, queries, positions], [key.dtype, I64], across=True, search=search
        )
        return State(keys=keys, positions=found, dtype=score.dtype)

    def whole_axes(self, reduced: Sequence[int]) -> Sequence[int]:
        return reduced[1:]

    def result_dtype(self, dtype: DType) -> DType:
        return super().result_dtype(self.score.instructions[-1].dtype)
