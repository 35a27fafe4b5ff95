"""Conversions of float16 and bfloat16, for every bit pattern and every rounding boundary."""

import ml_dtypes
import numpy as np
import pytest

import ndfold as nf

pytestmark = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


def assert_converts(x, dtype, rounded=None):
    actual = nf.asarray(x).astype(dtype).compute()
    with np.errstate(all="ignore"):
        wanted, bits = (x if rounded is None else rounded).astype(dtype), f"u{actual.itemsize}"
        nan = np.isnan(wanted)
        np.testing.assert_array_equal(np.isnan(actual), nan)
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual.view(bits)[~nan], wanted.view(bits)[~nan])


def around_boundaries(dtype, wide):
    """Each value, each point halfway between two, and the neighbours of those in `wide`."""
    with np.errstate(all="ignore"):
        values = every_value(dtype).astype(np.float64)
    values = np.append(np.unique(abs(values[np.isfinite(values)])), 2.0 ** ml_dtypes.finfo(dtype).maxexp)
    points = np.concatenate([values[:-1], (values[1:] + values[:-1]) / 2, [np.inf, np.nan]]).astype(wide)
    points = np.concatenate([points, np.nextafter(points, wide(0)), np.nextafter(points, wide(np.inf))])
    return np.concatenate([points, -points])


@pytest.mark.parametrize("wide", [np.float32, np.float64])
def test_widening(processor, left_to_numpy, dtype, wide):
    assert_converts(every_value(dtype), wide)
    assert not left_to_numpy


def test_rounding_from_float32(processor, left_to_numpy, dtype):
    anything = np.frombuffer(np.random.default_rng(0).bytes(2**20), np.float32)
    barely_nan = np.array([0x7F800001, 0xFF800001, 0x7FFFFFFF, 0xFFFFFFFF], np.uint32).view(np.float32)
    assert_converts(np.concatenate([around_boundaries(dtype, np.float32), anything, barely_nan]), dtype)
    assert not left_to_numpy


def test_rounding_from_float64(backend, dtype):
    x, info = around_boundaries(dtype, np.float64), ml_dtypes.finfo(dtype)
    # Rounded here, since ml_dtypes before 0.7 goes by way of float32 and so rounds twice.
    power = np.maximum(np.frexp(x)[1] - 1, info.minexp) - info.nmant
    with np.errstate(all="ignore"):
        rounded = np.ldexp(np.rint(np.ldexp(x, -power)), power)
    assert_converts(x, dtype, rounded)


def test_arithmetic_rounds_after_every_op(processor, dtype):
    a, b = np.random.default_rng(0).normal(size=(2, 1001)).astype(dtype)
    x, y = nf.asarray(a), nf.asarray(b)
    np.testing.assert_array_equal((x * y + x).compute(), a * b + a, strict=True)
