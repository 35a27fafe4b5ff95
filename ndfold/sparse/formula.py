"""An expression over sparse arrays, split into its pattern and its background."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ndfold.backends.numpy.evaluate import constant
from ndfold.ir import dtypes
from ndfold.ir.attributes import Load
from ndfold.ir.dtypes import BOOL
from ndfold.ir.functions import isfinite
from ndfold.ir.indexing import Axes, Shape, axes_of
from ndfold.ir.node import Expr, apply, cast, node, scalar, view
from ndfold.ir.operations import source
from ndfold.ir.ops import Op
from ndfold.ir.program import Instruction
from ndfold.ir.rewriting import nodes
from ndfold.plan.layout import Layouts
from ndfold.plan.lowering import Lowering
from ndfold.storage.sparse.sources import Sparse

# The ops that give 0 for a 0 in these places, whatever the other operand is, or nearly.
_ANNIHILATED = {
    Op.MULTIPLY: (0, 1),
    Op.LOGICAL_AND: (0, 1),
    Op.BITWISE_AND: (0, 1),
    Op.DIVIDE: (0,),
    Op.FLOOR_DIVIDE: (0,),
}
# That 0 may stand for -0.0, which these ops tell from it in these places.
_SIGNED = {
    Op.DIVIDE: (1,),
    Op.FLOOR_DIVIDE: (1,),
    Op.RECIPROCAL: (0,),
    Op.POWER: (0,),
    Op.SIGNBIT: (0,),
    Op.COPYSIGN: (1,),
    Op.ARCTAN2: (0, 1),
}


@dataclass
class Formula:
    """Lowered `values`, which equal `backgrounds` wherever none of the `operands` has an entry."""

    shape: Shape
    values: list[Expr]
    backgrounds: list[Expr]
    operands: list[Load]
    supposes: bool  # the backgrounds depend on what was found of the data

    @property
    def loads(self) -> list[Expr]:
        """Those of the operands."""
        return [x for x in nodes(*self.values) if x.op is Op.LOAD and x.attr in self.operands]


def is_constant(x: Expr) -> bool:
    return x.op in (Op.CONST, Op.SCALAR)


def value_of(x: Expr) -> Any:
    return np.frombuffer(x.attr, x.dtype)[0]


def is_zero(x: Expr) -> bool:
    return is_constant(x) and not value_of(x)


def varying(x: Expr) -> Axes:
    """The axes along which a lowered expression varies."""
    found: set[int] = set()
    for leaf in nodes(x):
        if leaf.op is Op.LOAD:
            found |= axes_of(leaf.attr.index_map)
        elif leaf.op is Op.INDEX:
            found |= {axis for axis, _ in leaf.attr.steps}
    return frozenset(found)


def analysed(exprs: Sequence[Expr], finds_true: Callable[[Expr], bool]) -> Formula:
    """`finds_true` computes whether an expression may be true anywhere.

    A zero times an infinity is not zero, so only the data can say that a product stays sparse.
    """
    shape, asked = exprs[0].shape, []

    def any_true(condition: Expr) -> bool:
        asked.append(condition)
        return finds_true(condition)

    values = Lowering(shape, Layouts(), absorbing=False).lower(exprs)
    axes = frozenset(axis for axis, n in enumerate(shape) if n != 1)
    operands: list[Load] = []
    background: dict[Expr, Expr] = {}
    exact: dict[Expr, Expr] = {}  # the same, with nothing simplified
    for x in nodes(*values):
        # A sparse array that is broadcast has no entries of its own here, and is only a factor.
        if (
            x.op is Op.LOAD
            and isinstance(x.attr.array, Sparse)
            and shape
            and axes_of(x.attr.index_map) == axes
        ):
            operands.append(x.attr)
            background[x] = exact[x] = scalar(x.attr.array.fill, x.dtype)
            continue
        args = [background[arg] for arg in x.args]
        if tuple(args) == x.args and not (args and all(map(is_constant, args))):
            background[x] = exact[x] = x
            continue
        exact[x] = node(x.op, tuple(exact[arg] for arg in x.args), x.dtype, x.attr)
        for place in _signed_places(x.op, args):
            if _lost_its_sign(args[place], exact[x].args[place], shape, any_true):
                args[place] = exact[x].args[place]
        background[x] = _simplified(node(x.op, tuple(args), x.dtype, x.attr), shape, any_true)
    return Formula(shape, values, [background[x] for x in values], operands, bool(asked))


def _signed_places(op: Op, args: Sequence[Expr]) -> tuple[int, ...]:
    stays_zero = op is Op.POWER and is_constant(args[1]) and value_of(args[1]).real >= 0
    return () if stays_zero else _SIGNED.get(op, ())


def _lost_its_sign(simple: Expr, exact: Expr, shape: Shape, any_true: Callable[[Expr], bool]) -> bool:
    if not is_zero(simple) or dtypes.kind(simple.dtype) != "f":
        return False
    if all(x.args or is_constant(x) for x in nodes(exact)):  # no factor, so it was worked out exactly
        return False
    return not _never(apply(Op.SIGNBIT, exact) ^ apply(Op.SIGNBIT, simple), shape, any_true)


def _simplified(x: Expr, shape: Shape, any_true: Callable[[Expr], bool]) -> Expr:
    known = [value_of(arg) if is_constant(arg) else None for arg in x.args]
    if all(map(is_constant, x.args)):
        return scalar(constant(Instruction(x.op, (), x.dtype, x.attr), known), x.dtype)
    if x.op is Op.WHERE and known[0] is not None:
        return x.args[1 if known[0] else 2]
    if x.op is Op.WHERE and (x.args[1] is x.args[2] or (known[1] is not None and known[1] == known[2])):
        return x.args[1]
    if any(known[place] is not None and not known[place] for place in _ANNIHILATED.get(x.op, ())):
        return scalar(0, x.dtype) if _never(cast(x, BOOL), shape, any_true) else x
    return x


def of_a_product(pair: Sequence[Expr], shape: Shape, any_true: Callable[[Expr], bool]) -> list[Expr]:
    """Simpler backgrounds for two values that are only ever multiplied: both are zero if one is."""
    for zero, other in (pair, pair[::-1]):
        if is_zero(zero) and not is_constant(other) and _never(~isfinite(other), shape, any_true):
            return [scalar(0, each.dtype) for each in pair]
    return list(pair)


def _never(condition: Expr, shape: Shape, any_true: Callable[[Expr], bool]) -> bool:
    spanned = varying(condition)
    dense = raised(condition, tuple(n if axis in spanned else 1 for axis, n in enumerate(shape)))
    return dense is not None and not any_true(dense)


def raised(root: Expr, shape: Shape) -> Expr | None:
    """A lowered expression as an array again. An index map that an assignment cut short has no such form."""
    made: dict[Expr, Expr] = {}
    for x in nodes(root):
        if x.op is Op.LOAD:
            array, index_map = x.attr
            if any(p.axis is not None and len(p.window) != shape[p.axis] for p in index_map):
                return None
            made[x] = view(array if isinstance(array, Expr) else source(array), index_map, shape)
        elif is_constant(x):
            made[x] = view(x, (), shape)
        else:
            made[x] = node(x.op, tuple(made[arg] for arg in x.args), x.dtype, x.attr, shape)
    return made[root]
