"""Arrays from data in memory, and arrays that are generated where they are used."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from ndfold.array import Array, ArrayLike, expression
from ndfold.array.base import Chunks, ShapeLike, contains_lazy, operand, stacked
from ndfold.array.protocols import check_device
from ndfold.interop import intake
from ndfold.ir import dtypes
from ndfold.ir.dtypes import F32, F64, I64, U64
from ndfold.ir.functions import equal, log1p, sqrt
from ndfold.ir.indexing import MAX_SIZE, checked_shape
from ndfold.ir.node import Expr, apply, broadcast, cast, coerce, scalar, where
from ndfold.ir.operations import definite, positions, source, with_grid
from ndfold.ir.ops import Op
from ndfold.storage.memory import InMemory
from ndfold.storage.sliced import Sliced
from ndfold.storage.sparse.interchange import is_foreign


def asarray(
    data: ArrayLike,
    chunks: Chunks = None,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    copy: bool | None = None,
) -> Array:
    """Wrap data as a lazy array, without copying or reading it.

    Later changes to `data` show in later computations. Other functions take the values that an array
    in memory has when they are called, and so copy it.

    Parameters
    ----------
    data : array_like
        A NumPy, CuPy, sparse or Dask array, a memory map, a column of pyarrow or Polars, a number, or
        lists of those. Also any object with a shape, a dtype and slices, such as an array of zarr, h5py or
        netCDF4. That is read when it is computed on, and its masked floats become NaN.
    chunks : int or tuple of int, optional
        The shape of a block, with -1 for a whole axis. It is rarely worth choosing.
    dtype : dtype, optional
        Convert to this, lazily.
    device : {None, "cpu"}
    copy : bool, optional
        With True, later changes to `data` do not show: it is copied now, unless it is lazy.
        With False, what cannot be shared raises ValueError.

    Examples
    --------
    >>> nf.asarray([[1, 2], [3, 4]]).sum(axis=0).compute()
    array([4, 6])
    """
    check_device(device)
    wanted = None if dtype is None else dtypes.supported(dtype)
    listed = isinstance(data, list | tuple | int | float | complex)
    if contains_lazy(data):
        expr = stacked(data, wanted)
    else:
        expr = expression(intake.typed(data, wanted), share=not (copy and is_foreign(data)))
    if copy is False and (listed or (wanted is not None and wanted != expr.dtype)):
        raise ValueError("asarray: a list, a number or a change of dtype needs a copy. Leave out copy=False.")
    wanted = expr.dtype if wanted is None else wanted
    if isinstance(data, Array):
        if chunks is None and wanted == expr.dtype and not copy:
            return data
    elif copy and not listed and isinstance(expr.attr, InMemory):
        expr = source(InMemory(intake.copied(expr.attr.values)))
    elif copy and (isinstance(expr.attr, Sliced) or intake.is_arrow(data)):
        expr = expression(Array(expr).persist())
    return Array(with_grid(cast(expr, wanted), chunks))


def full(
    shape: ShapeLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    chunks: Chunks = None,
) -> Array:
    """An array of one value, which takes no memory.

    Examples
    --------
    >>> nf.full((2, 3), 1.5).sum().compute()
    np.float64(9.0)
    """
    check_device(device)
    value = operand(fill_value, "fill_value")
    value = definite(value) if dtype is None else coerce(value, dtypes.supported(dtype), Op.SCALAR)
    return Array(with_grid(broadcast(value, checked_shape(shape)), chunks))


def zeros(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: str | None = None, chunks: Chunks = None
) -> Array:
    """An array of zeros, float64 by default, which takes no memory.

    Examples
    --------
    >>> nf.zeros(2, "int8").compute()
    array([0, 0], dtype=int8)
    """
    return full(shape, 0.0, dtype, device=device, chunks=chunks)


def ones(
    shape: ShapeLike, dtype: DTypeLike | None = None, *, device: str | None = None, chunks: Chunks = None
) -> Array:
    """An array of ones, float64 by default, which takes no memory.

    Examples
    --------
    >>> nf.ones((10**6, 10**6))[5, :2].compute()
    array([1., 1.])
    """
    return full(shape, 1.0, dtype, device=device, chunks=chunks)


def full_like(
    x: ArrayLike,
    /,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    device: str | None = None,
) -> Array:
    """An array of one value, by default with the shape and the dtype of `x`, which is not read.

    Examples
    --------
    >>> nf.full_like([1, 2], 7).compute()
    array([7, 7])
    """
    like = expression(x, share=True)
    return full(
        like.shape if shape is None else shape,
        fill_value,
        like.dtype if dtype is None else dtype,
        device=device,
    )


def zeros_like(
    x: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    device: str | None = None,
) -> Array:
    """An array of zeros, by default with the shape and the dtype of `x`, which is not read.

    Examples
    --------
    >>> nf.zeros_like([1, 2]).compute()
    array([0, 0])
    """
    return full_like(x, 0, dtype, shape=shape, device=device)


def ones_like(
    x: ArrayLike,
    /,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    device: str | None = None,
) -> Array:
    """An array of ones, by default with the shape and the dtype of `x`, which is not read.

    Examples
    --------
    >>> nf.ones_like([1, 2]).compute()
    array([1, 1])
    """
    return full_like(x, 1, dtype, shape=shape, device=device)


# Zeros take no memory, so nothing is gained by leaving values unset.
empty, empty_like = zeros, zeros_like


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: str | None = None,
    chunks: Chunks = None,
) -> Array:
    """Values from `start`, `step` apart, up to but not including `stop`.

    They are computed in 64 bits and then converted to `dtype`, so float32 values do not drift.
    Integers that `dtype` cannot hold raise `OverflowError`.

    Examples
    --------
    >>> nf.arange(10, 0, -4).compute()
    array([10,  6,  2])
    """
    check_device(device)
    if stop is None:
        start, stop = 0, start
    start, stop, step = (x.item() if isinstance(x, Array | np.ndarray) else x for x in (start, stop, step))
    if not step or not all(math.isfinite(x) for x in (start, stop, step)):
        raise ValueError(f"arange needs finite bounds and a step other than 0, not {(start, stop, step)}.")
    wanted = None if dtype is None else dtypes.supported(dtype)
    if all(isinstance(x, int | np.integer) for x in (start, stop, step)):
        values = _integers(int(start), int(stop), int(step), wanted)
    else:
        values = _floats(float(start), float(stop), float(step))
    return Array(with_grid(values if wanted is None else cast(values, wanted), chunks))


def _integers(start: int, stop: int, step: int, wanted: dtypes.DType | None) -> Expr:
    length = max(-((start - stop) // step), 0)
    index = positions(checked_shape(length, "arange"))
    dtype = wanted if wanted is not None and wanted.kind in "iu" else I64
    low, high = dtypes.bounds(dtype)
    for end in (start, start + (length - 1) * step) if length else ():
        if not low <= end <= high:
            raise OverflowError(f"arange: {end} is out of bounds for {dtype}.")
    # Every value fits, so arithmetic that wraps at 64 bits ends at the right one.
    return cast(cast(index, U64) * scalar(step % 2**64, U64) + scalar(start % 2**64, U64), dtype)


def _floats(start: float, stop: float, step: float) -> Expr:
    steps = (stop - start) / step
    if steps > MAX_SIZE:
        raise ValueError(f"arange: {steps:.3g} values is more than the limit of {MAX_SIZE:,}.")
    length = max(math.ceil(steps), 1) if (stop > start if step > 0 else stop < start) else 0
    rounded = (start + step) - start if length > 1 else 0  # as NumPy does
    return cast(positions((length,)), F64) * scalar(rounded, F64) + scalar(start, F64)


def linspace(
    start: complex,
    stop: complex,
    num: int = 50,
    endpoint: bool = True,
    *,
    dtype: DTypeLike | None = None,
    device: str | None = None,
    chunks: Chunks = None,
) -> Array:
    """`num` evenly spaced values from `start` to `stop`, as `numpy.linspace` gives them.

    Examples
    --------
    >>> nf.linspace(0, 1, 3).compute()
    array([0. , 0.5, 1. ])
    """
    check_device(device)
    if any(isinstance(end, Array) or np.ndim(end) for end in (start, stop)):
        raise TypeError("linspace: start and stop must be numbers, not arrays.")
    for end in start, stop:
        intake.check_unmasked(end, "linspace")
    [num] = checked_shape([num], "num")
    index = positions((num,))
    wide = dtypes.floating(dtypes.supported(np.result_type(start, stop, 1.0), "start and stop"))
    first, last = scalar(start, wide), scalar(stop, wide)
    turns, span, parts = cast(index, wide), last - first, max(num - bool(endpoint), 1)
    with np.errstate(all="ignore"):
        step_underflows = np.subtract(stop, start, dtype=wide) / parts == 0
    count = scalar(parts, wide)
    values = (turns / count * span if step_underflows else turns * (span / count)) + first
    if endpoint and num > 1:
        values = where(equal(index, scalar(num - 1, I64)), last, values)
    wanted = wide if dtype is None else dtypes.supported(dtype)
    return Array(with_grid(cast(apply(Op.FLOOR, values) if wanted.kind in "iu" else values, wanted), chunks))


def random(
    shape: ShapeLike,
    *,
    seed: int | None = None,
    dtype: DTypeLike = "float64",
    distribution: Literal["uniform", "normal"] = "uniform",
    chunks: Chunks = None,
) -> Array:
    """Random floats, each a function of the seed and its position.

    So a second pass, a retry, a slice and any chunking all see the same numbers. They are for
    simulation and testing, not for secrets.

    Parameters
    ----------
    shape : int or tuple of int
    seed : int, optional
        By default, a new one is drawn when the array is made.
    dtype : dtype
        A real floating-point type.
    distribution : {"uniform", "normal"}
        Uniform on [0, 1), or standard normal.

    Examples
    --------
    >>> x = nf.random((1000, 1000), seed=7)
    >>> bool((x - x).any()), round(float(x.mean()), 2)
    (False, 0.5)
    """
    wanted = dtypes.supported(dtype, "random")
    if dtypes.kind(wanted) != "f":
        raise TypeError(f"random gives real floats, not {wanted}. Scale the result and use astype.")
    if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
        raise ValueError(f"seed must be None or an integer of at least 0, not {seed!r}.")
    index = cast(positions(checked_shape(shape)), U64)
    keys = [scalar(key, U64) for key in np.random.SeedSequence(seed).generate_state(2, np.uint64)]
    if distribution == "uniform":
        values = _uniform(index, keys[0], wanted)
    elif distribution == "normal":  # Box and Muller (1958)
        radius = sqrt(-2 * log1p(-_uniform(index, keys[0], F64)))
        wide = dtypes.floating(wanted)
        values = cast(radius, wide) * apply(Op.COS, 2 * math.pi * _uniform(index, keys[1], wide))
    else:
        raise ValueError(f"distribution must be 'uniform' or 'normal', not {distribution!r}.")
    return Array(with_grid(cast(values, wanted), chunks))


def _uniform(index: Expr, key: Expr, dtype: dtypes.DType) -> Expr:
    # SplitMix64 (Steele, Lea and Flood, 2014), which can jump to any position.
    z = index * 0x9E3779B97F4A7C15 + key
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    # No more bits than the dtype holds, so that nothing rounds up to 1.
    bits = dtypes.precision(dtype)
    whole = cast((z ^ (z >> 31)) >> (64 - bits), I64 if dtype == F64 else dtypes.I32)
    return cast(whole, F64 if dtype == F64 else F32) * 2.0**-bits
