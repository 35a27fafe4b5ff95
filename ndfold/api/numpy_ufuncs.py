"""NumPy's ufuncs on lazy arrays. What is not here raises TypeError, and loads nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ndfold.api import elementwise, reductions
from ndfold.api.creation import full
from ndfold.api.reductions import Axis
from ndfold.api.views import expand_dims, moveaxis
from ndfold.array import Array, ArrayLike, as_lazy, delivered, expression, goes_first, method
from ndfold.ir import node
from ndfold.ir.dtypes import BOOL, supported
from ndfold.ir.indexing import checked_axes
from ndfold.ir.node import Expr, Operand, broadcast, coerce
from ndfold.ir.operations import definite, narrowed, operate
from ndfold.ir.ops import UFUNCS, Op
from ndfold.reductions.products import matrix_product

# Ufuncs that are an op of the table, applied to the dtypes that they resolve.
_SAME_AS = {np.fabs: Op.ABSOLUTE, np.degrees: Op.RAD2DEG, np.radians: Op.DEG2RAD, np.float_power: Op.POWER}
_OPS = {ufunc: name for name, ufunc in UFUNCS.items()} | _SAME_AS
_REDUCTIONS: dict[np.ufunc, Callable[..., Array]] = {
    np.add: reductions.sum,
    np.multiply: reductions.prod,
    np.maximum: reductions.max,
    np.minimum: reductions.min,
    np.fmax: lambda x, axis, **more: reductions.max(x, axis, skipna=True, **more),
    np.fmin: lambda x, axis, **more: reductions.min(x, axis, skipna=True, **more),
    np.logical_and: reductions.all,
    np.logical_or: reductions.any,
    np.logical_xor: lambda x, axis, **more: reductions.count_nonzero(x, axis, **more) % 2 == 1,
    np.logaddexp: reductions.logsumexp,
    np.hypot: reductions.norm2,
}
_EXTREMES = (np.maximum, np.minimum, np.fmax, np.fmin)


def _called(ufunc: np.ufunc, given: list[Operand], dtype: Any, casting: Any) -> Expr:
    if dtype is not None or ufunc in _SAME_AS:
        types = [x.dtype if isinstance(x, Expr) else BOOL if type(x) is bool else type(x) for x in given]
        wanted = (*[None] * len(given), None if dtype is None else np.dtype(dtype))
        takes = ufunc.resolve_dtypes((*types, None), signature=wanted, casting=casting)
        given = [coerce(x, supported(each), Op.SCALAR) for x, each in zip(given, takes, strict=False)]
    return operate(_OPS[ufunc], *given)


def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
) -> Any:
    given = elementwise.operands(None if isinstance(out, Array) else out, *inputs)
    result = _called(ufunc, given, dtype, casting)
    if out is not None and casting == "unsafe":
        result = coerce(result, supported(out.dtype, "out"))
    if where is not True and out is not None:  # without `out`, NumPy leaves the other values unset
        [mask] = elementwise.operands(None, where)
        result = node.where(
            definite(mask), narrowed(result, supported(out.dtype), "out"), expression(out, share=True)
        )
    return into(Array(result), out)


def into(result: Array, out: Any) -> Any:
    """As `delivered`, except that a lazy `out` is assigned to, as NumPy's callers expect."""
    if not isinstance(out, Array):
        return delivered(expression(result), out)
    out._binding.rebind(broadcast(narrowed(expression(result), out.dtype, "out"), out.shape))
    return out


def reduce(
    ufunc: np.ufunc,
    x: ArrayLike,
    axis: Axis = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: ArrayLike = True,
    **more: Any,
) -> Any:
    given, mask = as_lazy(x), None if where is True else where
    if ufunc in (np.add, np.multiply):
        more["dtype"] = dtype
    elif dtype is not None:
        given = given.astype(dtype)
    axis = None if axis == 0 and not given.ndim else axis
    if initial is not None and ufunc in _EXTREMES:  # which have no identity of their own
        axes = checked_axes(axis, given.ndim)
        if not given.size:
            given = full([1 if k in axes else n for k, n in enumerate(given.shape)], initial, given.dtype)
        elif mask is not None:
            given = elementwise.where(mask, given, full((), initial, given.dtype))
        mask = None
    result = _REDUCTIONS[ufunc](given, axis, keepdims=keepdims, where=mask, **more)
    if initial is not None:
        result = ufunc(result, full((), initial, result.dtype))
    return into(result, out)


def vecdot(x: ArrayLike, y: ArrayLike, axis: int = -1, keepdims: bool = False, out: Any = None) -> Any:
    a, b = moveaxis(x, axis, -1), moveaxis(y, axis, -1)
    if a.shape[-1:] != b.shape[-1:]:
        raise ValueError(f"vecdot: vectors of shapes {a.shape[-1:]} and {b.shape[-1:]} differ in length.")
    result = reductions.vecdot(a, b)
    return into(expand_dims(result, axis) if keepdims else result, out)


def _matmul(x: ArrayLike, y: ArrayLike, out: Any = None) -> Any:
    return into(Array(matrix_product(*map(definite, elementwise.operands(None, x, y)))), out)


_WHOLE: dict[np.ufunc, Callable[..., Any]] = {np.matmul: _matmul, np.vecdot: vecdot}


@method
def __array_ufunc__(x: Array, ufunc: np.ufunc, how: str, /, *inputs: Any, **options: Any) -> Any:
    if any(map(goes_first, (*inputs, *options.get("out", ())))):
        return NotImplemented
    if ufunc is np.divmod and how == "__call__" and not options:
        return np.floor_divide(*inputs), np.remainder(*inputs)
    if "out" in options:
        options["out"] = options["out"][0]
    if how == "reduce" and ufunc in _REDUCTIONS:
        return reduce(ufunc, *inputs, **options)
    if how == "__call__" and ufunc in _WHOLE:
        return _WHOLE[ufunc](*inputs, **options)
    if how not in ("__call__", "outer") or ufunc not in _OPS:
        return NotImplemented
    if how == "outer":
        a, b = (Array(definite(each)) for each in elementwise.operands(None, *inputs))
        inputs = expand_dims(a, range(a.ndim, a.ndim + b.ndim)), b
    for layout in ("order", "subok"):  # a lazy array has neither
        options.pop(layout, None)
    return call(ufunc, *inputs, **options)
