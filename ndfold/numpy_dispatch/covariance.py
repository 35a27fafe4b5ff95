"""`numpy.cov` and `numpy.corrcoef`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ndfold.api import creation, elementwise, rearranging
from ndfold.array import Array, ArrayLike, as_lazy, expression
from ndfold.ir.dtypes import F64
from ndfold.ir.node import from_parts
from ndfold.ir.rearranging import materialized
from ndfold.numpy_dispatch.calling import checked
from ndfold.reductions.covariance import covariances


def _variables(given: ArrayLike, rowvar: bool) -> Array:
    """A row for each."""
    x = as_lazy(given)
    if x.ndim > 2:
        raise ValueError(f"cov takes a vector or a matrix, not shape {x.shape}.")
    return x.reshape(1, -1) if x.ndim < 2 else x if rowvar else x.T


def _weights(given: ArrayLike, name: str, count: int) -> Array:
    if given is None:
        return creation.ones(count)
    weights = as_lazy(given).astype(F64)
    if weights.shape != (count,):
        raise ValueError(
            f"cov: {name} must have one value for each of {count} observations, not {weights.shape}."
        )
    if name == "fweights":
        weights = checked(
            weights, weights == weights.round(), TypeError, "cov: fweights must be whole numbers."
        )
    return checked(weights, ~(weights < 0), ValueError, f"cov: {name} cannot be negative.")


def _covariances(x: Array, ddof: int, weights: Array | None = None) -> Array:
    """Those of complex variables follow from those of their parts."""
    if not x.size:
        return creation.full((len(x), len(x)), np.nan, np.promote_types(x.dtype, F64)).squeeze()
    parts = rearranging.concat([x.real, x.imag]) if x.dtype.kind == "c" else x
    found = covariances(expression(parts), ddof, None if weights is None else expression(weights))
    found = expression(Array(found).todense()) if found.sparse else found
    if parts is x:
        return Array(found).squeeze()
    blocks = Array(materialized(found)).reshape(2, len(x), 2, len(x))
    real, imag = blocks[0, :, 0] + blocks[1, :, 1], blocks[1, :, 0] - blocks[0, :, 1]
    return Array(from_parts(expression(real), expression(imag))).squeeze()


def cov(
    m: ArrayLike,
    /,
    y: ArrayLike = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    fweights: ArrayLike = None,
    aweights: ArrayLike = None,
    dtype: Any = None,
) -> Array:
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"ddof must be an integer, not {ddof}.")
    x = _variables(m, rowvar)
    if y is not None:
        other = _variables(y, True)  # NumPy leaves a single row of `y` as it is
        x = rearranging.concat([x, other if rowvar or len(other) == 1 else other.T])
    ddof = int(not bias if ddof is None else ddof)
    if fweights is None and aweights is None:
        result = _covariances(x, ddof)
    else:
        importance = _weights(aweights, "aweights", x.shape[1])
        weights = _weights(fweights, "fweights", x.shape[1]) * importance
        total = checked(weights.sum(), weights.any(), ZeroDivisionError, "cov: the weights sum to zero.")
        freedom = total - ddof * weights.vecdot(importance) / total
        scale = elementwise.where(freedom > 0, total / freedom, np.nan)
        result = _covariances(x, 0, weights) * scale
    return result if dtype is None else result.astype(dtype)


def corrcoef(x: ArrayLike, /, y: ArrayLike = None, rowvar: bool = True, dtype: Any = None) -> Array:
    found = cov(x, y, rowvar)
    if found.ndim:
        found = Array(materialized(expression(found)))  # so that its diagonal is not a second read
        deviations = elementwise.sqrt(found.diagonal().real)
        result = found / deviations[:, None] / deviations
        parts = [expression(part.clip(-1, 1)) for part in (result.real, result.imag)]
        result = Array(from_parts(*parts) if result.dtype.kind == "c" else parts[0])
    else:
        result = found / found
    return result if dtype is None else result.astype(dtype)
