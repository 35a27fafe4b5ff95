"""Real ops that the CPU leaves to NumPy and a GPU cannot, written as NumPy computes them.

They are kept apart from `expansions.py`, where LLVM would find them and use them in place of NumPy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ndfold.backends.expansions import EXPANSIONS, logaddexp
from ndfold.backends.float_division import overshoots
from ndfold.ir.dtypes import BOOL, F32, NARROW, U16, U64, DType
from ndfold.ir.functions import equal, isnan, magnitude, maximum, minimum
from ndfold.ir.node import Expr, apply, bitcast, cast, const, where
from ndfold.ir.ops import COMPARISONS, UFUNCS, Op

Rule = Callable[..., Expr]

_remainder = partial(apply, Op.REMAINDER)


# Signed integers are divided by way of their magnitudes, since C leaves the lowest over -1 undefined.
def _signed_fmod(a: Expr, b: Expr) -> Expr:
    size = _remainder(magnitude(a), magnitude(b))
    return cast(where(a < 0, -size, size), a.dtype)


def _signed_remainder(a: Expr, b: Expr) -> Expr:
    rest = _signed_fmod(a, b)
    return where(overshoots(rest, b), rest + b, rest)


def _signed_floor_divide(a: Expr, b: Expr) -> Expr:
    size, is_inexact = magnitude(a) // magnitude(b), cast(_remainder(magnitude(a), magnitude(b)), BOOL)
    return cast(where((a ^ b) < 0, -(size + is_inexact), size), a.dtype)


def _integer_reciprocal(x: Expr) -> Expr:
    """At 0 NumPy converts an infinity, to an integer that depends on the processor."""
    with np.errstate(all="ignore"):
        at_zero = const(np.reciprocal(np.zeros(1, x.dtype))[0], x.dtype)
    return where(equal(x, 0), at_zero, where(equal(abs(x), 1), x, 0))


def _narrow_nextafter(x: Expr, goal: Expr) -> Expr:
    a, b, bits, goal_bits = cast(x, F32), cast(goal, F32), bitcast(x, U16), bitcast(goal, U16)
    stepped = where(equal(a, 0), goal_bits & 0x8000 | 1, where((a < b) ^ (a < 0), bits + 1, bits - 1))
    # Between the two zeros, NumPy's float16 and ml_dtypes' bfloat16 need not choose alike.
    takes_goal = np.signbit(np.nextafter(*np.array([0.0, -0.0], x.dtype)))
    moved = where(equal(a, b), goal_bits if takes_goal else bits, stepped)
    return bitcast(where(isnan(a), bits, where(isnan(b), goal_bits, moved)), x.dtype)


def _compare_mixed(op: Op, a: Expr, b: Expr) -> Expr:
    """An int64 and a uint64, in either order. Where one is negative, that settles it."""
    signed, settled = (a, UFUNCS[op](-1, 0)) if a.dtype.kind == "i" else (b, UFUNCS[op](0, -1))
    return where(signed < 0, bool(settled), apply(op, cast(a, U64), cast(b, U64)))


# By op and by what `kinds` gives. Unsigned division and the `fmod` of floats are the primitives.
_RULES: dict[tuple[Op, str], Rule] = {
    (Op.FLOOR_DIVIDE, "i"): _signed_floor_divide,
    (Op.REMAINDER, "i"): _signed_remainder,
    (Op.FMOD, "i"): _signed_fmod,
    (Op.FMOD, "u"): _remainder,
    (Op.LOGADDEXP, "f"): lambda a, b: logaddexp(a, b, may_widen=False),  # many cards are slow in float64
    (Op.NEXTAFTER, "narrow"): _narrow_nextafter,
    **{(Op.RECIPROCAL, kind): _integer_reciprocal for kind in "iu"},
    **{(Op.FMAX, kind): maximum for kind in "iub"},
    **{(Op.FMIN, kind): minimum for kind in "iub"},
    **{(op, order): partial(_compare_mixed, op) for op in COMPARISONS for order in ("iu", "ui")},
}


def kinds(takes: Sequence[DType]) -> str:
    """The key to a rule: "narrow", or the letter of each different kind among the arguments."""
    return "narrow" if takes[0] in NARROW else "".join(dict.fromkeys(dtype.kind for dtype in takes))


def device_rule(op: Op, takes: Sequence[DType]) -> Rule | None:
    """The expansion of an elementwise op, from here or from `expansions.py`."""
    key = kinds(takes)
    return _RULES.get((op, key)) or EXPANSIONS.get(op, {}).get(key)
