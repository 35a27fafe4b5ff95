"""The table of elementwise ops. Each one means what NumPy's ufunc of that name means."""

from __future__ import annotations

from functools import cache

import numpy as np

from ndfold.expr.dtypes import DType, supported

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")

_NAMES = """
    add subtract multiply divide floor_divide remainder fmod power negative positive reciprocal
    absolute sign square sqrt cbrt conjugate hypot copysign maximum minimum fmax fmin nextafter
    exp exp2 expm1 log log2 log10 log1p logaddexp floor ceil trunc rint deg2rad rad2deg
    sin cos tan arcsin arccos arctan arctan2 sinh cosh tanh arcsinh arccosh arctanh
    isnan isinf isfinite signbit logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
"""
UFUNCS: dict[str, np.ufunc] = {name: getattr(np, name) for name in (*_NAMES.split(), *COMPARISONS)}


@cache
def signature(op: str, operands: tuple[DType | str, ...]) -> tuple[tuple[DType, ...], DType]:
    """The dtypes that `op` takes and gives. An operand given by name is a Python scalar."""
    weak = {"int": int, "float": float, "complex": complex}
    types = [weak[o] if isinstance(o, str) else o for o in operands]
    try:
        *takes, gives = UFUNCS[op].resolve_dtypes((*types, None))
    except TypeError:
        raise TypeError(f"{op} is not defined for {' and '.join(map(str, operands))}.") from None
    return tuple(supported(dtype, op) for dtype in takes), supported(gives, op)
