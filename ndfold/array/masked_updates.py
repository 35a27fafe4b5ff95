"""Recognising ``x[mask] = f(x[mask])``, which is a choice between `x` and ``f(x)`` and needs no positions."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from ndfold.forms.selections import may_raise
from ndfold.ir.indexing import Shape
from ndfold.ir.node import Expr, view
from ndfold.ir.ops import Op
from ndfold.ir.rearranging import arrays_in, with_leaves_changed

# For each selection that lives, its array and its mask. The selection itself may hold only the mask's values.
_ORIGINS: WeakKeyDictionary[Expr, tuple[Expr, Expr]] = WeakKeyDictionary()


def note_selection(selection: Expr, x: Expr, mask: Expr) -> None:
    """`mask` covers the leading axes of `x`."""
    is_new = selection.op is Op.COMPRESS or (selection.op is Op.REGROUP and selection.attr.listed)
    if is_new and not (x.sparse or mask.sparse):  # any other node may lie beneath them, and would never die
        _ORIGINS[selection] = x, mask


def everywhere(value: Expr, mask: Expr, shape: Shape) -> Expr | None:
    """If `value` is an elementwise formula of selections by `mask`: that formula of the whole arrays."""
    origins = {leaf: _ORIGINS.get(leaf) for leaf in arrays_in([value])}
    arrays = {leaf: found[0] for leaf, found in origins.items() if found and found[1] is mask}
    if not arrays or len(arrays) < len(origins) or any(x.shape != shape for x in arrays.values()):
        return None
    if may_raise([value], arrays):  # for an element that is not selected
        return None

    def widened(x: Expr) -> Expr:
        return arrays[x] if x in arrays else view(x.args[0], x.attr, shape)  # the rest are single numbers

    return with_leaves_changed([value], [], widened)[0]
