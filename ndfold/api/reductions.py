"""Each reduction as a function and a method. There is one signature for each kind of argument."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from numbers import Real
from typing import Any

from ndfold.api.elementwise import Out
from ndfold.array import ArrayLike, delivered, expression, method, operand
from ndfold.expr.dtypes import C128, F64, is_exact
from ndfold.expr.node import Expr, Operand, broadcast, cast, coerce, common_dtype
from ndfold.reductions import conditions, entropies, extremes, moments, pairs, sums
from ndfold.reductions.apply import included, reduced
from ndfold.reductions.declaration import Reduction

Axis = int | tuple[int, ...] | None

# Every public reduction by name.
REDUCTIONS: dict[str, Callable[..., Any]] = {}

_PARAMETERS = {
    "x": "x : array_like",
    "y": "y : array_like\n    Broadcast with `x`.",
    "condition": "condition : str or int\n    A name, or ND4J's mode 0 to 15: "
    + ", ".join(conditions.CONDITIONS)
    + ".",
    "value": "value : array_like, optional\n    What the condition compares with.",
    "eps": "eps : float\n    The absolute tolerance of eps_eq and eps_ne.",
    "mean": "mean : array_like, optional\n    Broadcast to `x`. By default, the mean of each slice.",
    "axis": "axis : None, int or tuple of int\n    The axes to reduce. None is all of them.",
    "ddof": "ddof : float\n    Taken from the count before dividing.",
    "normalize": "normalize : bool\n    Scale each slice to sum to 1, in the same pass.",
    "keepdims": "keepdims : bool\n    Keep the reduced axes, with length 1.",
    "where": "where : array_like of bool, optional\n    Which elements count.",
    "skipna": "skipna : bool\n    Leave out NaN, which otherwise propagates.",
    "out": "out : numpy.ndarray, optional\n    Compute now, into this array, and return it.",
}


def _published(
    function: Callable[..., Any], declaration: type[Reduction], name: str | None = None
) -> Callable[..., Any]:
    """Name a function, document it from its declaration, and make it a method."""
    function.__name__ = function.__qualname__ = name or declaration.name
    summary, example = inspect.cleandoc(declaration.__doc__ or "").split("\n\n")
    parameters = "\n".join(_PARAMETERS[each] for each in inspect.signature(function).parameters)
    function.__doc__ = f"{summary}\n\nParameters\n----------\n{parameters}\n\nExamples\n--------\n{example}\n"
    REDUCTIONS[function.__name__] = function
    return method(function)


def mask_of(inputs: list[Expr], where: ArrayLike, skipna: bool) -> Expr | None:
    return included(inputs, None if where is None or where is True else expression(where, "where"), skipna)


def _apply(
    reduction: Reduction,
    inputs: list[Expr],
    axis: Axis,
    keepdims: bool,
    where: ArrayLike,
    skipna: bool,
    out: Out,
) -> Any:
    return delivered(reduced(reduction, inputs, mask_of(inputs, where, skipna), axis, keepdims), out)


def _plain(declaration: type[Reduction], name: str | None = None) -> Callable[..., Any]:
    def function(
        x: ArrayLike,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        where: ArrayLike = None,
        skipna: bool = False,
        out: Out = None,
    ) -> Any:
        return _apply(declaration(), [expression(x)], axis, keepdims, where, skipna, out)

    return _published(function, declaration, name)


def _spread(declaration: type[moments.Var]) -> Callable[..., Any]:
    def function(
        x: ArrayLike,
        axis: Axis = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        where: ArrayLike = None,
        skipna: bool = False,
        out: Out = None,
    ) -> Any:
        if not isinstance(ddof, Real):
            raise TypeError(f"ddof must be a number, not {ddof!r}.")
        return _apply(declaration(float(ddof)), [expression(x)], axis, keepdims, where, skipna, out)

    return _published(function, declaration)


def _entropy(declaration: type[entropies.Entropy]) -> Callable[..., Any]:
    def function(
        x: ArrayLike,
        axis: Axis = None,
        *,
        normalize: bool = False,
        keepdims: bool = False,
        where: ArrayLike = None,
        skipna: bool = False,
        out: Out = None,
    ) -> Any:
        return _apply(declaration(bool(normalize)), [expression(x)], axis, keepdims, where, skipna, out)

    return _published(function, declaration)


def _conditional(declaration: type[Reduction]) -> Callable[..., Any]:
    def function(
        x: ArrayLike,
        condition: str | int,
        value: ArrayLike = None,
        eps: float = 1e-5,
        *,
        axis: Axis = None,
        keepdims: bool = False,
        where: ArrayLike = None,
        skipna: bool = False,
        out: Out = None,
    ) -> Any:
        data = expression(x)
        met = conditions.matches(
            data, condition, None if value is None else operand(value, "value"), float(eps)
        )
        mask = mask_of([broadcast(data, met.shape)], where, skipna)
        return delivered(reduced(declaration(), [met], mask, axis, keepdims), out)

    return _published(function, declaration)


def _pair(declaration: type[Reduction], default_axis: Axis = None) -> Callable[..., Any]:
    def function(
        x: ArrayLike,
        y: ArrayLike,
        axis: Axis = default_axis,
        *,
        keepdims: bool = False,
        where: ArrayLike = None,
        skipna: bool = False,
        out: Out = None,
    ) -> Any:
        given: list[Operand] = [operand(x), operand(y, "y")]
        inputs = [coerce(each, common_dtype(*given), "scalar") for each in given]
        return _apply(declaration(), inputs, axis, keepdims, where, skipna, out)

    return _published(function, declaration)


def bias(
    x: ArrayLike,
    mean: ArrayLike = None,
    *,
    axis: Axis = None,
    keepdims: bool = False,
    where: ArrayLike = None,
    skipna: bool = False,
    out: Out = None,
) -> Any:
    inputs = [expression(x)]
    if mean is not None:
        centre, is_complex = expression(mean, "mean"), inputs[0].dtype.kind == "c"
        if centre.dtype.kind == "c" and not is_complex:
            raise TypeError(f"bias: the mean of {inputs[0].dtype} values cannot be complex.")
        if is_complex or not is_exact(centre.dtype):
            centre = cast(centre, C128 if is_complex else F64)
        inputs.append(broadcast(centre, inputs[0].shape))
    return _apply(sums.Bias(), inputs, axis, keepdims, where, skipna, out)


_published(bias, sums.Bias)

sum = _plain(sums.Sum)
prod = _plain(sums.Prod)
mean = _plain(sums.Mean)
absmean = _plain(sums.AbsMean)
abssum = _plain(sums.AbsSum)
norm1 = _plain(sums.AbsSum, "norm1")
norm2 = _plain(sums.Norm2)
min = _plain(extremes.Min)
max = _plain(extremes.Max)
absmin = _plain(extremes.AbsMin)
absmax = _plain(extremes.AbsMax)
normmax = _plain(extremes.AbsMax, "normmax")
argmin = _plain(extremes.ArgMin)
argmax = _plain(extremes.ArgMax)
argabsmin = _plain(extremes.ArgAbsMin)
argabsmax = _plain(extremes.ArgAbsMax)
var = _spread(moments.Var)
std = _spread(moments.Std)
logsumexp = _plain(entropies.LogSumExp)
softmax_entropy = _plain(entropies.SoftmaxEntropy)
entropy = _entropy(entropies.Entropy)
shannon_entropy = _entropy(entropies.ShannonEntropy)
log_entropy = _entropy(entropies.LogEntropy)
any = _plain(conditions.AnyTrue)
all = _plain(conditions.AllTrue)
count_nonzero = _plain(conditions.CountNonzero)
match_condition = _conditional(conditions.MatchCondition)
first_index = _conditional(conditions.FirstIndex)
last_index = _conditional(conditions.LastIndex)
vecdot = _pair(pairs.VecDot, default_axis=-1)
euclidean_distance = _pair(pairs.EuclideanDistance)
manhattan_distance = _pair(pairs.ManhattanDistance)
cosine_similarity = _pair(pairs.CosineSimilarity)
cosine_distance = _pair(pairs.CosineDistance)
jaccard_distance = _pair(pairs.JaccardDistance)
hamming_distance = _pair(pairs.HammingDistance)
