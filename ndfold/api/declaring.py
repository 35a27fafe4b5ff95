"""Reductions that users declare."""

from __future__ import annotations

import dataclasses
import inspect
import re
import uuid
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import numpy as np

from ndfold.api.tracing import Tile, Value, unwrapped
from ndfold.array import Array, expression
from ndfold.array.base import lazy_or_stored
from ndfold.array.reductions import mask_of
from ndfold.array.slices import Slices
from ndfold.forms.views import reduced_along
from ndfold.ir import dtypes
from ndfold.ir.dtypes import DType
from ndfold.ir.functions import widened
from ndfold.ir.node import Expr
from ndfold.ir.operations import definite
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import walk
from ndfold.reductions import declaration

_OPTIONS = {"keepdims": False, "where": None, "skipna": False, "out": None}


class State(declaration.State):
    """What a reduction knows about some elements, as named fields. Two states add field by field.

    Examples
    --------
    >>> nf.State(total=3.0, count=2) + nf.State(total=1.0, count=1)
    State(total=4.0, count=3)
    """


class Reduction(declaration.Reduction):
    """The base class of your own reduction. The decorator `reduction` turns a subclass into a function.

    ``fold(self, tile, x, ...)`` gives the `State` of one tile, from ``tile.total``, ``tile.count``,
    ``tile.largest`` and ``tile.smallest`` of expressions of the inputs. ``merge(self, a, b)`` gives
    the state of two tiles together, in either order and also if one is empty; by default states
    add. ``finish(self, state)`` gives the result, and ``result_dtype(self, dtype)`` its dtype, by
    default a real float. Annotated attributes become keyword arguments.

    Examples
    --------
    >>> @nf.reduction
    ... class spread(nf.Reduction):
    ...     def fold(self, tile, x):
    ...         return nf.State(low=tile.smallest(x), high=tile.largest(x))
    ...     def merge(self, a, b):
    ...         return nf.State(low=np.minimum(a.low, b.low), high=np.maximum(a.high, b.high))
    ...     def finish(self, state):
    ...         return state.high - state.low
    >>> spread([[1, 9], [4, 2]], axis=0).compute()
    array([3., 7.])
    """

    # A subclass takes as many inputs as it likes, and computes on `Value`.
    fold: Callable[..., Any]
    finish: Callable[..., Any]


def reduction(declared: type[Reduction]) -> Callable[..., Any]:
    """A decorator that turns a subclass of `Reduction` into a function.

    The function takes the inputs of `fold`, and then ``axis``. Its keywords are the class's annotated
    attributes, ``keepdims``, ``where``, ``skipna`` and ``out``. It shares a read with other reductions,
    and runs wherever they do: on the CPU or a GPU, on a cluster, and on sparse arrays.

    Examples
    --------
    >>> @nf.reduction
    ... class power_mean(nf.Reduction):
    ...     p: float = 2
    ...     def fold(self, tile, x):
    ...         return nf.State(total=tile.total(x**self.p), n=tile.count())
    ...     def finish(self, state):
    ...         return (state.total / state.n) ** (1 / self.p)
    >>> power_mean([1, 7, np.nan], skipna=True).compute(), power_mean([1, 7], p=1).compute()
    (np.float64(5.0), np.float64(4.0))
    """
    if not (isinstance(declared, type) and issubclass(declared, Reduction)):
        raise TypeError(f"reduction takes a subclass of nf.Reduction, not {declared!r}.")
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", declared.__name__).lower()
    for needed in ("fold", "finish"):
        if getattr(declared, needed) is getattr(Reduction, needed):
            raise TypeError(f"{name} has no {needed} method. See help(nf.Reduction).")
    summary = declared.__doc__ or f"The reduction that {declared.__name__} declares."
    if "__dataclass_fields__" not in vars(declared):
        declared = dataclasses.dataclass(frozen=True, kw_only=True)(declared)
    inputs, signature = _signature(name, declared)
    identity = uuid.uuid4().hex  # a notebook may declare the same name again

    def function(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Slices):
            return args[0]._reduced(function, *args[1:], **kwargs)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{name}{signature}: {error}.") from None
        bound.apply_defaults()
        given = dict(bound.arguments)
        exprs = [expression(given.pop(each), each, share=given["out"] is not None) for each in inputs]
        axis, keepdims, where, skipna, out = map(given.pop, ("axis", *_OPTIONS))
        for key, value in given.items():
            if type(value).__hash__ is None:
                raise TypeError(
                    f"{name}: {key} is compiled in, so it cannot be a {type(value).__name__}. "
                    "Give a number or a tuple, or make it another input of fold."
                )
        adapted = _Adapted(declared(**given), name, f"{identity}{given!r}")
        mask = mask_of(exprs, where, skipna)
        result = reduced_along(adapted, exprs, mask, axis, keepdims)
        # Tracing now shows a wrong declaration here, and not at some later compute.
        declaration.traced_for(adapted, tuple(x.dtype for x in exprs), mask is not None)
        return lazy_or_stored(Array, result, out)

    function.__name__ = function.__qualname__ = name
    function.__doc__, function.__module__ = summary, declared.__module__
    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _signature(name: str, declared: type[Reduction]) -> tuple[list[str], inspect.Signature]:
    taken = list(inspect.signature(declared.fold).parameters.values())[2:]
    inputs = [each.name for each in taken]
    if not taken or any(each.kind > Parameter.POSITIONAL_OR_KEYWORD for each in taken):
        raise TypeError(f"{name}.fold must take self, a tile and each input by name: fold(self, tile, x).")
    own = {
        field.name: Parameter.empty if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(declared)
    }
    names = [*inputs, "axis", *own, *_OPTIONS]
    if repeated := {each for each in names if names.count(each) > 1}:
        raise TypeError(f"{name} would have two arguments called {min(repeated)}. Rename one.")
    return inputs, inspect.Signature(
        [
            *(Parameter(each, Parameter.POSITIONAL_OR_KEYWORD) for each in inputs),
            Parameter("axis", Parameter.POSITIONAL_OR_KEYWORD, default=None),
            *(
                Parameter(key, Parameter.KEYWORD_ONLY, default=value)
                for key, value in (own | _OPTIONS).items()
            ),
        ]
    )


@dataclasses.dataclass(frozen=True)
class _Adapted(declaration.Reduction):
    """A user's declaration in the engine's own terms, with each step checked."""

    declared: Reduction = dataclasses.field(compare=False, repr=False)
    label: str
    identity: str

    def __post_init__(self) -> None:
        vars(self).update(
            name=self.label,
            takes_complex=self.declared.takes_complex,
            needs_elements=self.declared.needs_elements,
        )

    def result_dtype(self, dtype: DType) -> DType:
        return dtypes.supported(self.declared.result_dtype(dtype), f"{self.label}.result_dtype")

    def fold(self, tile: declaration.Tile, *inputs: Expr, **_: Any) -> State:
        # Squaring an int8 or a float16 would overflow, which nobody who wants a float means.
        exact = dtypes.is_exact(self.result_dtype(inputs[0].dtype))
        values = [Value(x if exact and x.dtype not in dtypes.NARROW else widened(x)) for x in inputs]
        folding = Tile(tile)
        fields = self._fields("fold", self.declared.fold(folding, *values))
        for key, field in fields.items():
            outside = walk([field], lambda expr: () if expr.op is Op.FOLD else expr.args)
            ops = {expr.op for expr in outside}
            if ops & {Op.ARGUMENT, Op.POSITION} or not ops & {Op.FOLD, Op.SIZE}:
                raise TypeError(
                    f"{self.label}.fold: the field {key} is not one value that comes from the whole tile. "
                    "Fold it with tile.total, tile.largest, tile.smallest or tile.count."
                )
            if type(self.declared).merge is Reduction.merge and field not in folding.additive:
                raise TypeError(
                    f"{self.label} needs a merge method. By default states add, and the field {key} "
                    "is not a plain total or count."
                )
        return State(**fields, **{_RESULT: self.result_dtype(inputs[0].dtype)})

    def merge(self, a: State, b: State) -> State:
        before = _wrapped(a)
        fields = self._fields("merge", self.declared.merge(_wrapped(a), _wrapped(b)))
        if fields.keys() != vars(before).keys():
            raise TypeError(
                f"{self.label}.merge gives the fields {sorted(fields)}, not fold's {sorted(vars(before))}."
            )
        for key, field in fields.items():
            if not np.can_cast(field.dtype, folded := getattr(before, key).dtype, "same_kind"):
                raise TypeError(
                    f"{self.label}.merge makes the field {key} {field.dtype}, and fold makes it {folded}. "
                    "Convert one of them with astype."
                )
        return State(**fields)

    def finish(self, state: State) -> Expr:
        result = self.declared.finish(_wrapped(state))
        if not isinstance(result, Value):
            raise TypeError(f"{self.label}.finish must return one value made from the state, not {result!r}.")
        if result.dtype.kind == "c" != (wanted := getattr(state, _RESULT)).kind:
            raise TypeError(
                f"{self.label}.finish gives {result.dtype}, and {wanted} would lose the imaginary part. "
                "Define result_dtype(self, dtype)."
            )
        return result.expr

    def _fields(self, step: str, state: Any) -> dict[str, Expr]:
        if not isinstance(state, declaration.State) or not vars(state):
            raise TypeError(f"{self.label}.{step} must return nf.State(name=value, ...), not {state!r}.")
        return {key: definite(unwrapped(field)) for key, field in vars(state).items()}


_RESULT = "result dtype"  # a plain field that no declaration can name


def _wrapped(state: State) -> State:
    return State(**{key: Value(field) for key, field in vars(state).items() if key != _RESULT})
