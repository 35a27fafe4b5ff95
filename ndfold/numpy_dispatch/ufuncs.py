"""NumPy's ufuncs on lazy arrays, and SciPy's erf, erfc and expit. Any other is left to dask.array."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ndfold.api import elementwise, linalg, reductions
from ndfold.api.creation import full
from ndfold.api.views import expand_dims
from ndfold.array import Array, ArrayLike, Axis, array_of, as_lazy, expression
from ndfold.array.elementwise import operands
from ndfold.array.protocols import NUMPY_UFUNCS, SPECIAL_UFUNCS
from ndfold.errors import UnsupportedError
from ndfold.forms.products import matrix_product
from ndfold.ir import functions, node
from ndfold.ir.dtypes import BOOL, F32, F64, DType, supported
from ndfold.ir.indexing import checked_axes
from ndfold.ir.node import Expr, Operand, coerce
from ndfold.ir.operations import definite, narrowed, operate
from ndfold.ir.ops import UFUNCS, Op
from ndfold.numpy_dispatch.calling import into
from ndfold.numpy_dispatch.composed_ufuncs import COMPOSED_UFUNCS
from ndfold.numpy_dispatch.stretches import reduced_at

# Ufuncs that are an op of the table, applied to the dtypes that they resolve.
_SAME_AS = {np.fabs: Op.ABSOLUTE, np.degrees: Op.RAD2DEG, np.radians: Op.DEG2RAD, np.float_power: Op.POWER}
_OPS = {ufunc: name for name, ufunc in UFUNCS.items()} | _SAME_AS
_REDUCTIONS: dict[np.ufunc, Callable[..., Array]] = {
    np.add: reductions.sum,
    np.multiply: reductions.prod,
    np.maximum: reductions.max,
    np.minimum: reductions.min,
    np.fmax: partial(reductions.max, skipna=True),
    np.fmin: partial(reductions.min, skipna=True),
    np.logical_and: reductions.all,
    np.logical_or: reductions.any,
    np.logical_xor: lambda *args, **more: reductions.count_nonzero(*args, **more) % 2 == 1,
    np.logaddexp: reductions.logsumexp,
    np.hypot: reductions.norm2,
}
_OF_BOOLEANS: dict[np.ufunc, np.ufunc] = {np.add: np.logical_or, np.multiply: np.logical_and}
_EXTREMES = (np.maximum, np.minimum, np.fmax, np.fmin)


def _resolved(
    ufunc: np.ufunc, given: list[Operand], dtype: Any = None, casting: Any = "same_kind"
) -> list[Expr]:
    """The operands in the dtypes that NumPy's loop takes."""
    types = [x.dtype if isinstance(x, Expr) else BOOL if type(x) is bool else type(x) for x in given]
    wanted = (*[None] * len(given), *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
    takes = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=wanted, casting=casting)
    return [coerce(x, supported(each), Op.SCALAR) for x, each in zip(given, takes, strict=False)]


def _called(ufunc: np.ufunc, given: list[Operand], dtype: Any, casting: Any) -> Any:
    """A lazy array, or a tuple of them."""
    if ufunc in COMPOSED_UFUNCS:
        return COMPOSED_UFUNCS[ufunc](*map(Array, _resolved(ufunc, given, dtype, casting)))
    if dtype is not None or ufunc in _SAME_AS:
        given = [*_resolved(ufunc, given, dtype, casting)]
    return Array(operate(_OPS[ufunc], *given))


def call(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: Any = "same_kind",
    order: Any = None,  # a lazy array has no layout, and no subclass to keep
    subok: Any = None,
) -> Any:
    found = _called(ufunc, operands(None if isinstance(out, Array) else out, *inputs), dtype, casting)
    if out is None:  # NumPy then leaves the values outside `where` unset
        return found
    result = expression(found)
    if casting == "unsafe":
        result = coerce(result, supported(out.dtype, "out"))
    if where is not True:
        [mask] = operands(None, where)
        result = node.where(
            definite(mask), narrowed(result, supported(out.dtype), "out"), expression(out, share=True)
        )
    return into(Array(result), out)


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


def _accumulate(ufunc: np.ufunc, x: ArrayLike, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    given = as_lazy(x)
    wanted = _result_dtype(ufunc, given, dtype, out)
    if given.size:
        given = _reduction(ufunc, wanted)(given.astype(wanted).cumulative(axis))
    return into(given.astype(wanted), out)


def _reduceat(
    ufunc: np.ufunc, x: ArrayLike, indices: ArrayLike, axis: int = 0, dtype: Any = None, out: Any = None
) -> Any:
    given = as_lazy(x)
    wanted = _result_dtype(ufunc, given, dtype, out)
    return into(
        reduced_at(_reduction(ufunc, wanted), given.astype(wanted), indices, axis).astype(wanted), out
    )


def _result_dtype(ufunc: np.ufunc, x: Array, dtype: Any, out: Any) -> DType:
    """That of `accumulate`, and of `reduceat`."""
    dtype = out.dtype if dtype is None and out is not None else dtype
    return supported(ufunc.accumulate(np.empty(0, x.dtype), dtype=dtype).dtype, ufunc.__name__)


def _reduction(ufunc: np.ufunc, dtype: DType) -> Callable[..., Array]:
    return _REDUCTIONS[_OF_BOOLEANS.get(ufunc, ufunc) if dtype == BOOL else ufunc]


def _vecdot(x: ArrayLike, y: ArrayLike, axis: int = -1, keepdims: bool = False, out: Any = None) -> Any:
    result = linalg.vecdot(x, y, axis=axis)
    return into(expand_dims(result, axis) if keepdims else result, out)


def _matmul(x: ArrayLike, y: ArrayLike, out: Any = None) -> Any:
    return into(Array(matrix_product(*map(definite, operands(None, x, y)))), out)


def _outer(ufunc: np.ufunc, x: ArrayLike, y: ArrayLike, **options: Any) -> Any:
    a, b = array_of(x), array_of(y)
    return call(ufunc, expand_dims(a, range(a.ndim, a.ndim + b.ndim)), b, **options)


def _special(function: Callable[[Expr], Expr], ufunc: np.ufunc, x: ArrayLike, **options: Any) -> Array:
    given = expression(as_lazy(x))
    takes, _ = ufunc.resolve_dtypes((given.dtype, None))
    if options or takes not in (F32, F64):
        raise UnsupportedError(f"ndfold's own {ufunc.__name__} takes real numbers and no options.")
    return Array(function(node.cast(given, takes)))


SPECIAL_UFUNCS.update(
    erf=partial(_special, functions.erf),
    erfc=partial(_special, functions.erfc),
    expit=partial(_special, functions.logistic),
)
NUMPY_UFUNCS.update({(ufunc, "__call__"): partial(call, ufunc) for ufunc in (*_OPS, *COMPOSED_UFUNCS)})
NUMPY_UFUNCS.update({(ufunc, "outer"): partial(_outer, ufunc) for ufunc in (*_OPS, *COMPOSED_UFUNCS)})
NUMPY_UFUNCS.update({(ufunc, "reduce"): partial(reduce, ufunc) for ufunc in _REDUCTIONS})
# The first result of hypot's is the first element, and not its norm.
_ACCUMULATING = _REDUCTIONS.keys() - {np.hypot}
NUMPY_UFUNCS.update({(ufunc, "accumulate"): partial(_accumulate, ufunc) for ufunc in _ACCUMULATING})
NUMPY_UFUNCS.update({(ufunc, "reduceat"): partial(_reduceat, ufunc) for ufunc in _ACCUMULATING})
NUMPY_UFUNCS[np.matmul, "__call__"] = _matmul
NUMPY_UFUNCS[np.vecdot, "__call__"] = _vecdot
