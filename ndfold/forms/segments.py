"""The reduction that merges each element's state into that of its label."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ndfold.errors import Message, Parameter
from ndfold.forms.monoids import Monoid, MonoidReduction
from ndfold.ir.indexing import along
from ndfold.ir.node import Expr, broadcast, require, view
from ndfold.ir.operations import indexed, operate, positions, squeeze, transpose
from ndfold.ir.ops import Op
from ndfold.reductions.apply import reduced
from ndfold.reductions.declaration import Segmented, Tile


class Labels(NamedTuple):
    """`values` has the lengths of `axes`, in their order. A label of -1 leaves an element out."""

    values: Expr
    axes: tuple[int, ...]
    groups: int
    are_checked: bool = True  # they are known to be from -1 up to `groups`


def segmented(monoid: Monoid, operands: Sequence[Expr], labels: Labels) -> Expr:
    """Each group's result. The groups lie along the first axis, and the axes that are kept follow."""
    values, axes, groups, are_checked = labels
    shape = (*operands[-1].shape, groups)
    placed = view(values, tuple(along(k, range(shape[k])) for k in axes), shape)
    numbers = positions((groups,))
    used = operands if monoid.is_positional else operands[:-1]
    given = [placed, broadcast(numbers, shape), *(indexed(x, (..., None)) for x in used)]
    reduction = Grouped(monoid, None if are_checked else groups)
    result = squeeze(reduced(reduction, given, None, axes, keepdims=True), axes)
    last = len(result.shape) - 1
    return transpose(result, [last, *range(last)])


@dataclass(frozen=True)
class Grouped(Segmented, MonoidReduction):
    """Its inputs are the labels, the number of each group, and the monoid's operands."""

    groups: int | None  # their number, if the labels have yet to be checked against it

    @property
    def name(self) -> str:  # type: ignore[override]
        return f"grouped_{self.monoid.name}"

    def fold(self, tile: Tile, *inputs: Expr, **_: Any) -> list[Expr]:
        labels, group, *operands = inputs
        given = [labels, group]
        if self.groups is not None:  # the segment ignores this argument, but waits for it
            low, high = tile.smallest(labels), tile.largest(labels)
            is_valid = operate(Op.GREATER_EQUAL, low, -1) & operate(Op.LESS, high, self.groups)
            given.append(require(is_valid, is_valid, ValueError, out_of_range("One is not", self.groups)))
        return self.monoid.walked(Op.SEGMENT, self.monoid.lifted(operands), given=given)


def out_of_range(found: str, groups: int | None) -> Message:
    span = "0 or more" if groups is None else f"below the number of groups, {groups}, and not negative"
    return Message(Parameter("labels"), f" must be {span}, or else -1 to leave an element out. {found}.")
