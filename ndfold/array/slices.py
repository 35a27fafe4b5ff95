"""What `groupby`, `rolling` and `cumulative` give: an array with a way to slice it, and every reduction."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any, Concatenate, Generic, TypeVar

from ndfold.array.order import Order
from ndfold.array.reductions import Reductions
from ndfold.reductions.apply import Form

ArrayT = TypeVar("ArrayT", bound=Reductions)

_OF_WHOLE_AXES = ("axis", "keepdims")  # the parameters that a form takes the place of


@cache
def _signature(reduction: Callable[..., Any]) -> inspect.Signature:
    parameters = inspect.signature(reduction).parameters.values()
    return inspect.Signature([each for each in parameters if each.name not in _OF_WHOLE_AXES])


def _method(reduction: Callable[..., Any]) -> Callable[Concatenate[Slices[ArrayT], ...], ArrayT]:
    def method(self: Slices[ArrayT], *args: Any, **kwargs: Any) -> Any:
        return self._reduced(reduction, *args, **kwargs)

    method.__name__, method.__qualname__ = reduction.__name__, f"Slices.{reduction.__name__}"
    method.__signature__ = _signature(reduction)  # type: ignore[attr-defined]
    summary = inspect.cleandoc(reduction.__doc__ or "").partition("\n\n")[0]
    method.__doc__ = (
        f"{summary}\n\nThe parameters are those of `ndfold.{reduction.__name__}`, but for the axes."
    )
    return method


class Slices(Generic[ArrayT]):
    """An array's groups, windows or prefixes, as `groupby`, `rolling` and `cumulative` give them.

    Call a reduction on it, as in ``x.rolling(3).mean()`` or ``nf.mean(x.rolling(3))``, to get a lazy array.
    Each takes its usual arguments, except `axis` and `keepdims`.
    """

    def __init__(self, array: ArrayT, form: Form, description: str) -> None:
        self._array, self._form, self._description = array.copy(), form, description

    def __repr__(self) -> str:
        return f"{self._array!r}.{self._description}"

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(f"{self!r} is not an array yet. Take a reduction of it, such as .mean().")

    def _reduced(self, reduction: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not hasattr(Slices, reduction.__name__) and reduction.__qualname__ != reduction.__name__:
            raise TypeError(f"{reduction.__name__} is no reduction, so it cannot take {self!r}.")
        if kwargs.get("axis", 0) is None:  # as NumPy's functions pass it
            del kwargs["axis"]
        try:
            given = _signature(reduction).bind(self._array, *args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{self._description}.{reduction.__name__}(): {error}.") from None
        return reduction(given.pop(next(iter(given))), **given, axis=self._form)

    bias = _method(Reductions.bias)
    sum = _method(Reductions.sum)
    prod = _method(Reductions.prod)
    mean = _method(Reductions.mean)
    absmean = _method(Reductions.absmean)
    abssum = _method(Reductions.abssum)
    norm1 = _method(Reductions.norm1)
    norm2 = _method(Reductions.norm2)
    min = _method(Reductions.min)
    max = _method(Reductions.max)
    absmin = _method(Reductions.absmin)
    absmax = _method(Reductions.absmax)
    normmax = _method(Reductions.normmax)
    argmin = _method(Reductions.argmin)
    argmax = _method(Reductions.argmax)
    argabsmin = _method(Reductions.argabsmin)
    argabsmax = _method(Reductions.argabsmax)
    var = _method(Reductions.var)
    std = _method(Reductions.std)
    logsumexp = _method(Reductions.logsumexp)
    softmax_entropy = _method(Reductions.softmax_entropy)
    entropy = _method(Reductions.entropy)
    shannon_entropy = _method(Reductions.shannon_entropy)
    log_entropy = _method(Reductions.log_entropy)
    any = _method(Reductions.any)
    all = _method(Reductions.all)
    count_nonzero = _method(Reductions.count_nonzero)
    match_condition = _method(Reductions.match_condition)
    first_index = _method(Reductions.first_index)
    last_index = _method(Reductions.last_index)
    vecdot = _method(Reductions.vecdot)
    euclidean_distance = _method(Reductions.euclidean_distance)
    manhattan_distance = _method(Reductions.manhattan_distance)
    cosine_similarity = _method(Reductions.cosine_similarity)
    cosine_distance = _method(Reductions.cosine_distance)
    jaccard_distance = _method(Reductions.jaccard_distance)
    hamming_distance = _method(Reductions.hamming_distance)
    median = _method(Order.median)
    quantile = _method(Order.quantile)
