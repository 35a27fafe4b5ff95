"""Lists of positions, masks, reshapes, joins and products of sparse arrays, as sources of their own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial

import numpy as np

from ndfold.ir.attributes import Load, Positions
from ndfold.ir.indexing import MAX_SIZE, along, axes_of
from ndfold.ir.node import Expr, node, view
from ndfold.ir.operations import indexed, source
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import take
from ndfold.ir.rewriting import nodes, rewrite, walk
from ndfold.reductions.products import MatMul
from ndfold.sparse.formula import Formula, analysed, is_constant, is_zero, value_of
from ndfold.sparse.slice_joins import as_listed
from ndfold.stages.stage import Intermediate
from ndfold.storage.sparse.entries import nothing
from ndfold.storage.sparse.products import Product
from ndfold.storage.sparse.selections import Concatenated, Part, Picked, Reshaped, Taken
from ndfold.storage.sparse.sources import Ordered, Sparse

# Given a load, an axis of its domain and positions along that, it gives the box that the load sees of them.
Taker = Callable[[Load, int, Positions], Expr]


class Computed(Sparse):
    """The entries of an expression, which only a point of replanning can give."""

    action = "computing"
    is_process_local = True

    def __init__(self, expr: Expr, formula: Formula) -> None:
        arrays = [array for array, _ in formula.operands]
        super().__init__(expr.shape, expr.dtype, value_of(formula.backgrounds[0]), arrays[0].label)
        self.expr, self._count = expr, sum(array.most_entries for array in arrays)
        self.source_bytes = sum(array.source_bytes or array.stored_bytes for array in arrays)

    @property
    def most_entries(self) -> int:
        return self._count


# It gives an array that has those entries, or None if they prove not to be sparse.
Keeper = Callable[[Computed], Sparse | None]
# Given two sparse matrices, it says whether their product is to be a sparse source.
Multiplies = Callable[[Expr, Expr], bool]


def with_selections(exprs: Sequence[Expr], keeper: Keeper, multiplies: Multiplies) -> list[Expr]:
    """Equal expressions, whose lists, reshapes, joins and products are sparse sources where they can be."""
    if not any(map(_selects, nodes(*exprs))):
        return list(exprs)
    taker, part = cache(_taken), cache(partial(_part, keeper=keeper))  # so that siblings share a source

    def rule(x: Expr, args: list[Expr]) -> Expr:
        x = x.with_args(args)
        if not _selects(x):
            return x
        if x.op is Op.CONCAT:
            found = _joined(x, part)
        elif x.op is Op.REDUCE:
            found = _multiplied(x, part, multiplies)
        elif x.attr.listed is None:
            found = _reshaped(x, part)
        elif len(x.attr.old) == len(x.args[0].shape) > 1:
            found = _picked(x, part)
        else:
            found = _listed(x, taker)
            found = _listed_of_result(x, keeper) if found is None else found
        return x if found is None else found

    # If `rule` did this, it would refer to itself, and that reference cycle would keep every source alive.
    def listing_first(x: Expr, args: list[Expr]) -> Expr:
        if x.op is Op.CONCAT and _selects(join := x.with_args(args)):
            listed = as_listed(join)
            return rule(x, args) if listed is None else rewrite([listed], rule)[0]
        return rule(x, args)

    return rewrite(exprs, listing_first)


def _selects(x: Expr) -> bool:
    if x.op is Op.REDUCE and isinstance(x.attr.reduction, MatMul):
        shape = x.args[0].shape
        return all(arg.sparse for arg in x.args) and len(shape) == 3 and min(shape[::2]) > 1 and shape[1] > 0
    if not x.sparse or x.op is not Op.REGROUP:
        return x.sparse and x.op is Op.CONCAT
    return len(x.attr.new) > 0 and (len(x.attr.old) in (1, len(x.args[0].shape)) or x.attr.listed is None)


def _stays_dense(x: Expr) -> bool:
    return any(e.op in (Op.DENSE, Op.WHOLE) for e in walk([x], lambda e: () if e.op is Op.REDUCE else e.args))


def _formula(x: Expr) -> Formula | None:
    """Its formula, if that is elementwise work on whole views of arrays, and one of them is sparse."""
    if _stays_dense(x):
        return None
    formula = analysed([x], lambda _: False)
    for each in nodes(*formula.values):
        if each.op is Op.LOAD:
            array, index_map = each.attr
            is_cut = any(p.axis is not None and len(p.window) != x.shape[p.axis] for p in index_map)
            if is_cut or (isinstance(array, Intermediate) and array.sparse):
                return None
        elif each.op is Op.FOLD or not (each.args or is_constant(each)):
            return None
    return formula if formula.operands else None


def _listed(x: Expr, taker: Taker) -> Expr | None:
    """The same formula, of the listed part of each array in it."""
    axis, formula = x.attr.start, _formula(x.args[0])
    if formula is None or formula.shape[axis] == 1 or len(x.attr.new) != 1:
        return None

    def rule(each: Expr, args: list[Expr]) -> Expr:
        if each.op is not Op.LOAD:
            return (
                node(each.op, tuple(args), each.dtype, each.attr, x.shape)
                if args
                else view(each, (), x.shape)
            )
        array, index_map = each.attr
        if axis not in axes_of(index_map):
            return view(_as_array(array), index_map, x.shape)
        taken = taker(each.attr, axis, x.attr.listed)
        placed = (along(p.axis or 0, range(n)) for p, n in zip(index_map, taken.shape, strict=True))
        return view(taken, tuple(placed), x.shape)

    return rewrite(formula.values, rule)[0]


def _listed_of_result(x: Expr, keeper: Keeper) -> Expr | None:
    """The listed part of an array that is computed first."""
    if (kept := _kept(x.args[0], keeper)) is None:
        return None
    axis, positions = x.attr.start, x.attr.listed.values.reshape(-1)
    taken = Taken(kept, list(map(range, kept.shape)), axis, positions)
    return _shaped_as(x, taken)


def _picked(x: Expr, part_of: Callable[[Expr], Part | None]) -> Expr | None:
    if (part := part_of(x.args[0])) is None:
        return None
    return _shaped_as(x, Picked(part, x.attr.listed.values.reshape(-1), x.dtype))


def _shaped_as(x: Expr, listed: Sparse) -> Expr:
    """The source of `x`, from one that has its list along a single axis."""
    start, _, new, _ = x.attr
    is_flat = len(new) == 1
    return source(listed if is_flat else Reshaped(Part.of(listed), start, (math.prod(new),), new, x.dtype))


def _taken(load: Load, axis: int, listed: Positions) -> Expr:
    array, index_map = load
    box, own = [p.source for p in index_map], [p.axis for p in index_map].index(axis)
    if isinstance(array, Sparse):
        return source(Taken(array, box, own, box[own].start + box[own].step * listed.values))
    part = tuple(along(k, span) for k, span in enumerate(box))
    return take(view(_as_array(array), part, tuple(map(len, box))), listed.values, own)


def _as_array(array: object) -> Expr:
    return array if isinstance(array, Expr) else source(array)


def _reshaped(x: Expr, part_of: Callable[[Expr], Part | None]) -> Expr | None:
    if math.prod(x.attr.old) > MAX_SIZE or (part := part_of(x.args[0])) is None:
        return None
    return source(Reshaped(part, x.attr.start, x.attr.old, x.attr.new, x.dtype))


def _joined(x: Expr, part_of: Callable[[Expr], Part | None]) -> Expr | None:
    """One source, if the parts are sparse or constant, and have the same fill value."""
    blanks = {arg: _blank(arg) for arg in x.args if not arg.sparse}
    if not all(blanks.values()):
        return None
    parts = [part for arg in x.args if (part := blanks.get(arg) or part_of(arg)) is not None]
    fills = [np.asarray(part.array.fill).astype(x.dtype) for part in parts]
    if len(parts) < len(x.args) or len({fill.tobytes() for fill in fills}) > 1:
        return None
    return source(Concatenated(parts, x.attr, x.shape, x.dtype, parts[0].array.fill))


def _blank(x: Expr) -> Part | None:
    """An array that is one number throughout, as a sparse one with no entries."""
    if any(not each.args and not is_constant(each) for each in nodes(x)):
        return None
    if not is_constant(fill := analysed([x], lambda _: False).backgrounds[0]):
        return None
    return Part.of(Ordered.from_entries(nothing(x.shape, x.dtype), x.shape, value_of(fill)))


def sides_of(product: Expr) -> list[Expr]:
    """Its arguments are a matrix broadcast along the last axis, and one along the first."""
    return list(map(indexed, product.args, [np.s_[:, :, 0], np.s_[0]]))


def _multiplied(x: Expr, part_of: Callable[[Expr], Part | None], multiplies: Multiplies) -> Expr | None:
    for side in (sides := sides_of(x)):
        formula = analysed([side], lambda _: False)
        if _stays_dense(side) or not formula.operands or not is_zero(formula.backgrounds[0]):
            return None
    if not multiplies(*sides) or (left := part_of(sides[0])) is None or (right := part_of(sides[1])) is None:
        return None
    return indexed(source(Product(left, right, x.dtype)), np.s_[:, None])


def _part(x: Expr, keeper: Keeper) -> Part | None:
    """`x` as a view of a sparse array, which is computed first if it is not one already."""
    if (formula := _formula(x)) is not None:
        [value], (array, index_map) = formula.values, formula.operands[0]
        if value.op is Op.CAST and np.can_cast(value.args[0].dtype, value.dtype):
            value = value.args[0]
        if value.op is Op.LOAD:
            return Part(array, index_map, x.shape)
    kept = _kept(x, keeper)
    return None if kept is None else Part.of(kept)


def _kept(x: Expr, keeper: Keeper) -> Sparse | None:
    if _stays_dense(x) or not (formula := analysed([x], lambda _: False)).operands:
        return None
    return keeper(Computed(x, formula)) if is_constant(formula.backgrounds[0]) else None
