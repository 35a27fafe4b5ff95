"""Discrete Fourier transforms, as in `numpy.fft`.

The results are lazy arrays, and dask.array computes the transforms.

>>> nf.fft.rfft([1.0, 0.0, -1.0, 0.0]).real.compute()
array([0., 2., 0.])
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from ndfold.api.creation import arange
from ndfold.api.elementwise import where
from ndfold.api.rearranging import roll
from ndfold.array import Array, ArrayLike, array_of
from ndfold.array.delegating import chunk_bytes, chunked_whole, from_delegate
from ndfold.ir import dtypes
from ndfold.ir.indexing import checked_axes, checked_axis

__all__ = [
    *("fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftn", "ifftn", "rfftn", "irfftn"),
    *("fft2", "ifft2", "rfft2", "irfft2", "fftfreq", "rfftfreq", "fftshift", "ifftshift"),
]

Norm = Literal["backward", "ortho", "forward"] | None
Lengths = Sequence[int] | None

_FROM_REAL = ("rfft", "ihfft", "rfftn", "rfft2")  # these keep half of the last axis
_TO_REAL = ("irfft", "hfft", "irfftn", "irfft2")


def _transformed(name: str, x: Array, lengths: Lengths, axes: Sequence[int], norm: Norm) -> Array:
    x = x.astype(dtypes.floating(x.dtype))
    if lengths is None:
        lengths = [x.shape[axis] for axis in axes]
        if name in _TO_REAL and axes:
            lengths[-1] = 2 * (lengths[-1] - 1)
    elif name[-1] in "n2":
        lengths = [x.shape[axis] if n == -1 else n for axis, n in zip(axes, lengths, strict=True)]
    if not axes or min(lengths) < 1:
        raise ValueError(f"{name} needs at least one axis and one point along each, not {tuple(lengths)}.")

    def numpy_call(sizes: Sequence[int]) -> Callable[..., Any]:
        where = {"s": sizes, "axes": axes} if name[-1] in "n2" else {"n": sizes[0], "axis": axes[0]}
        return partial(getattr(np.fft, name), **where, norm=norm)

    example = numpy_call([2] * len(axes))(np.ones((1,) * x.ndim, x.dtype))  # this also checks the arguments
    made = dict(zip(axes, lengths, strict=True))
    if name in _FROM_REAL:
        made[axes[-1]] = lengths[-1] // 2 + 1
    if not x.size:
        shape = tuple(made.get(axis, n) for axis, n in enumerate(x.shape))
        return array_of(np.broadcast_to(np.zeros((), example.dtype), shape))
    growth = math.prod(n / x.shape[axis] for axis, n in made.items()) * example.itemsize / x.dtype.itemsize
    given = chunked_whole(name, x, axes, growth)
    chunks = tuple((made[axis],) if axis in made else each for axis, each in enumerate(given.chunks))
    result = given.map_blocks(numpy_call(lengths), chunks=chunks, meta=example, token=name)
    return from_delegate(name, result, [x], chunk_bytes(given, result))


def _named(function: Callable[..., Array], name: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = "The function of this name in `numpy.fft`. The transformed axes must fit in memory."
    return function


def _along_one(name: str) -> Callable[..., Array]:
    def transform(x: ArrayLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Array:
        array = array_of(x)
        return _transformed(name, array, None if n is None else [n], [checked_axis(axis, array.ndim)], norm)

    return _named(transform, name)  # type: ignore[no-any-return]


def _along_several(name: str, default: Lengths = None) -> Callable[..., Array]:
    def transform(
        x: ArrayLike, /, s: Lengths = None, axes: Lengths = default, norm: Norm = "backward"
    ) -> Array:
        array = array_of(x)
        if axes is None:
            axes = range(-(array.ndim if s is None else len(s)), 0)
        if s is not None and len(s) != len(axes):
            raise ValueError(f"{name}: s={tuple(s)} needs one length for each of the axes {tuple(axes)}.")
        return _transformed(name, array, s, checked_axes(tuple(axes), array.ndim), norm)

    return _named(transform, name)  # type: ignore[no-any-return]


fft, ifft, rfft, irfft, hfft, ihfft = map(_along_one, ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"))
fftn, ifftn, rfftn, irfftn = map(_along_several, ("fftn", "ifftn", "rfftn", "irfftn"))
fft2, ifft2, rfft2, irfft2 = (_along_several(name, (-2, -1)) for name in ("fft2", "ifft2", "rfft2", "irfft2"))


def fftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Any = None) -> Array:
    """The frequency of each value that `fft` gives for `n` samples, `d` apart."""
    turns = arange(n)
    return _frequencies(where(turns < (n + 1) // 2, turns, turns - n), n, d, dtype, device)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: Any = None) -> Array:
    """The frequency of each value that `rfft` gives for `n` samples, `d` apart."""
    return _frequencies(arange(n // 2 + 1), n, d, dtype, device)


def _frequencies(turns: Array, n: int, d: float, dtype: DTypeLike | None, device: Any) -> Array:
    if not isinstance(n, int | np.integer) or n < 1 or not d:
        raise ValueError(f"n must be an integer of at least 1 and d other than 0, not {n!r} and {d!r}.")
    return (turns * (1.0 / (n * d))).astype(dtypes.F64 if dtype is None else dtype, device=device)


def fftshift(x: ArrayLike, /, axes: int | Lengths = None) -> Array:
    """A spectrum with its zero frequency moved to the middle."""
    return _shifted(array_of(x), axes, 1)


def ifftshift(x: ArrayLike, /, axes: int | Lengths = None) -> Array:
    """The inverse of `fftshift`."""
    return _shifted(array_of(x), axes, -1)


def _shifted(x: Array, axes: int | Lengths, direction: int) -> Array:
    chosen = checked_axes(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in chosen], chosen)
