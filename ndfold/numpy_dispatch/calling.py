"""What the functions of this package share: NumPy's ways of passing arguments and giving results."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from ndfold.array import Array, expression
from ndfold.array.base import lazy_or_stored
from ndfold.errors import UnsupportedError
from ndfold.ir.node import broadcast, require
from ndfold.ir.operations import narrowed

Function = Callable[..., Any]

PYTHON_NUMBERS = (bool, int, float, complex)
_signature = cache(inspect.signature)  # finding them all in advance would slow the import


def as_numpy_calls(theirs: Function, ours: Function) -> Function:
    """`ours` under NumPy's signature: its leading arguments by position, and the others by name."""

    def call(*args: Any, **options: Any) -> Any:
        signature, taken = _signature(theirs), _signature(ours).parameters
        leading = sum(p.kind is p.POSITIONAL_ONLY for p in taken.values()) or 1
        given = list(signature.bind(*args, **options).arguments.items())
        named = {
            key: value for key, value in given[leading:] if value is not signature.parameters[key].default
        }
        named.pop("subok", None)  # a lazy array has no subclass to keep
        if "order" not in taken and named.get("order") in ("C", "F", "A", "K"):  # and no layout
            del named["order"]
        out = None if "out" in taken else named.pop("out", None)
        if unknown := named.keys() - taken.keys():
            raise UnsupportedError(f"numpy.{theirs.__name__} on a lazy array does not take {min(unknown)}=.")
        result = ours(*(value for _, value in given[:leading]), **named)
        return result if out is None else into(result, out)

    return call


def into(result: Array, out: Any) -> Any:
    """Like `lazy_or_stored`, but it also assigns to a lazy `out`, as NumPy's callers expect."""
    if not isinstance(out, Array):
        return lazy_or_stored(Array, expression(result), out)
    out._binding.rebind(broadcast(narrowed(expression(result), out.dtype, "out"), out.shape))
    return out


def checked(value: Array, condition: Array, error: type[Exception], message: str) -> Array:
    """`value`, which raises `error` when it is computed unless `condition` is true everywhere."""
    return Array(require(expression(condition), expression(value), error, message))
