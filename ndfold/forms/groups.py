"""Groups: each label's result is the reduction of the elements that have it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from ndfold.forms.monoids import monoid_of, operands_of
from ndfold.forms.segments import Labels, segmented
from ndfold.ir.attributes import Affine
from ndfold.ir.dtypes import I64
from ndfold.ir.indexing import Shape, dense_strides, volume
from ndfold.ir.node import Expr, broadcast, const, node
from ndfold.ir.operations import transpose
from ndfold.ir.ops import Op
from ndfold.reductions.apply import Form
from ndfold.reductions.declaration import Reduction


@dataclass(frozen=True, eq=False)
class Groups(Form):
    """`labels` has the lengths of `axes`, in their order. `known` holds its values, if they are in memory."""

    shape: Shape
    axes: tuple[int, ...]
    labels: Expr
    groups: int
    known: NDArray[Any] | None = field(repr=False)
    is_checked: bool = True  # every label is known to be -1 or that of a group

    def reduced(self, reduction: Reduction, inputs: Sequence[Expr], mask: Expr | None) -> Expr:
        monoid = monoid_of(
            reduction, inputs, mask is not None, volume(self.shape, self.axes), may_be_empty=True
        )
        axes = sorted(self.axes)
        steps = zip(axes, dense_strides(tuple(self.shape[k] for k in axes)), strict=True)
        operands = operands_of(inputs, mask, node(Op.INDEX, (), I64, Affine(0, tuple(steps)), self.shape))
        labels = Labels(self.labels, self.axes, self.groups, self.is_checked)
        kept = [n for k, n in enumerate(self.shape) if k not in self.axes]
        if not self.groups or 0 in kept:
            result = broadcast(const(0, monoid.dtype), (self.groups, *kept))
        else:
            result = segmented(monoid, operands, labels)
        return transpose(result, [*range(1, self.place + 1), 0, *range(self.place + 1, len(result.shape))])

    @property
    def place(self) -> int:
        """The result's axis of groups."""
        return self.axes[0] - sum(axis < self.axes[0] for axis in self.axes)
