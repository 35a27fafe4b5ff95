"""8-bit floats, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf
from ndfold.backends.llvm.instructions import supports
from ndfold.ir.dtypes import F32, FLOAT8
from ndfold.ir.ops import UFUNCS, Op

pytestmark = pytest.mark.parametrize("dtype", sorted(FLOAT8, key=str), ids=str)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


def every_value(dtype):
    return np.arange(256, dtype=np.uint8).view(dtype)


def assert_same(actual, wanted, note=""):
    assert actual.dtype == wanted.dtype, note
    assert_array_equal(actual.astype("f8"), wanted.astype("f8"), note)


def test_widening_is_compiled_and_exact(backend, dtype):
    values = every_value(dtype)
    actual, wanted = nf.asarray(values).astype("f4").compute(), values.astype("f4")
    numbers = ~np.isnan(wanted)
    assert_same(actual, wanted)
    assert_array_equal(np.signbit(actual[numbers]), np.signbit(wanted[numbers]))
    assert supports(Op.CAST, (dtype,), F32)


def test_casts(backend, dtype):
    values = every_value(dtype)
    for other in "f8", "f2", ml_dtypes.bfloat16, bool, *FLOAT8:
        assert_same(nf.asarray(values).astype(other).compute(), values.astype("f4").astype(other), str(other))
    wide = np.concatenate([np.linspace(-500, 500, 4001), [1e-3, 1e-9, 6e4, 1e9, np.inf, np.nan]])
    for given in wide, wide.astype("f4"), np.arange(-600, 600), np.array([True, False]):
        assert_same(nf.asarray(given).astype(dtype).compute(), given.astype(dtype), str(given.dtype))


def test_elementwise(backend, dtype):
    a, b = every_value(dtype)[:, None], every_value(dtype)
    x, y = nf.asarray(a), nf.asarray(b)
    for op in "add", "subtract", "multiply", "divide", "maximum", "less", "equal":
        assert_same(UFUNCS[op](x, y).compute(), UFUNCS[op](a, b), op)
    for op in "negative", "absolute", "sqrt", "floor", "isnan", "isinf", "isfinite":
        assert_same(UFUNCS[op](y).compute(), UFUNCS[op](b), op)
    for other in 2, 0.3, np.ones(256, "f4"), np.ones(256, "f2"), np.ones(256, "i1"), np.ones(256, "i4"):
        assert_same((y * other).compute(), b * other, repr(other))
    assert_same(nf.where(x > y, x, y).compute(), np.where(a > b, a, b))


def test_reductions(backend, dtype):
    values = np.random.default_rng(0).uniform(0.25, 100, (37, 53)).astype(dtype)
    x, exact = nf.asarray(values, chunks=16), values.astype("f8")
    for axis in None, 0:
        sums = nf.compute(x.sum(axis), x.mean(axis), x.std(axis), x.norm2(axis), x.absmax(axis))
        wanted = (
            exact.sum(axis),
            exact.mean(axis),
            exact.std(axis),
            (exact**2).sum(axis) ** 0.5,
            exact.max(axis),
        )
        assert {each.dtype for each in sums} == {F32}
        assert_allclose(sums, wanted, rtol=1e-6)
        low, high, position = nf.compute(x.min(axis), x.max(axis), x.argmax(axis))
        assert_same(low, exact.min(axis).astype(dtype))
        assert_same(high, exact.max(axis).astype(dtype))
        assert_array_equal(position, exact.argmax(axis))


def test_what_is_skipped_needs_no_infinity_or_zero(backend, dtype):
    x = nf.asarray(np.array([[2, np.nan, 4], [np.nan] * 3]).astype(dtype))
    assert_same(x.max(axis=1, skipna=True).compute(), np.array([4, np.nan]).astype(dtype))
    assert_same(x.min(axis=1, skipna=True).compute(), np.array([2, np.nan]).astype(dtype))
    assert_same(x.sum(axis=1, skipna=True).compute(), np.float32([6, 0]))
    assert np.isnan(x.max().compute())
    assert nf.match_condition(x, "lt", 100_000).compute() == 2
    assert nf.match_condition(x, "gt", 0).compute() == 2
    assert nf.match_condition(x, "abs_lt", np.inf).compute() == 2
    summary = nf.describe(x)
    assert (summary["nan"], summary["inf"], summary["min"], summary["mean"]) == (4, 0, 2, 3)


def test_softmax_and_pairs(backend, dtype):
    x, exact = nf.asarray(np.array([1, 2, 4]).astype(dtype)), np.array([1.0, 2, 4])
    assert_allclose(nf.softmax(x).compute().astype("f8"), np.exp(exact) / np.exp(exact).sum(), rtol=1e-6)
    assert_same(nf.vecdot(x, x[::-1]).compute(), np.float32(12))
    assert_same(nf.manhattan_distance(x, x[::-1]).compute(), np.float32(6))


def test_on_a_cluster(client, dtype):
    values = np.array([[1, 2], [8, 4]]).astype(dtype)
    assert_same(nf.asarray(values).max(axis=0).compute(), values[1])


def test_a_number_beyond_the_range_compares_as_itself(dtype):
    x = nf.asarray([1, 2], dtype=dtype)
    assert all(nf.compute(*(each.all() for each in (x < 10**39, x > -1e9, x != 1e39, x < np.inf))))


def test_a_view_keeps_every_bit(dtype):
    codes = np.arange(256, dtype=np.uint8)
    small = nf.asarray(codes).view(dtype)
    assert small.compute().tobytes() == codes.tobytes()
    np.testing.assert_array_equal(small.view("u4").compute(), codes.view("u4"), strict=True)
