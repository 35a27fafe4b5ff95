"""The compiled tanh, erf, sin, powers, integer division and their like, against wider arithmetic."""

import ml_dtypes
import mpmath
import numpy as np
import pytest
from api.test_elementwise import assert_same, check_together, edges, pairs
from backends.test_exp_log import samples
from scipy.special import erf, erfc, expit

import ndfold as nf

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The largest error allowed, in units in the last place of the exact result.
ULPS = {np.tanh: 3, np.expm1: 2, np.sin: 2, np.cos: 2, expit: 3, erf: 2, np.tan: 3.5, np.exp2: 1.5}
ULPS |= dict.fromkeys([np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh], 3)
ULPS[erfc] = 5
ULPS |= dict.fromkeys([np.arcsin, np.arccos, np.arctan], 2.5)
WIDER = {"f4": np.float64, "f8": np.longdouble}
floats = pytest.mark.parametrize("dtype", WIDER)


def widened(x):
    wide = x.astype(WIDER[x.dtype.str[1:]])
    if np.finfo(wide.dtype).nmant <= np.finfo(x.dtype).nmant:
        pytest.skip("no wider float to compare with")
    return wide


def assert_within(ulps, actual, exact, name):
    rounded = exact.astype(actual.dtype)
    finite, zeros = np.isfinite(rounded), exact == 0
    np.testing.assert_array_equal(actual[~finite], rounded[~finite], name)
    np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(exact[zeros]), name)
    assert (abs(actual[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))).max() <= ulps, name


@floats
def test_the_whole_range(left_to_numpy, dtype):
    rng = np.random.default_rng(0)
    quarter_turns = rng.integers(2**23, size=2000) * (np.pi / 2)
    near = rng.uniform(-2, 2, 2000), np.log(np.finfo(dtype).max) + rng.uniform(-1, 1, 200)
    x = np.concatenate([samples(dtype, 5000), edges(np.dtype(dtype)), quarter_turns, *near], dtype=dtype)
    functions = [each for each in ULPS if dtype == "f4" or each not in (erf, erfc)]  # SciPy has none wider
    for function, actual in zip(functions, nf.compute(*(f(nf.asarray(x)) for f in functions)), strict=True):
        assert actual.dtype == dtype
        assert_within(ULPS[function], actual, function(widened(x)), function.__name__)
    assert not left_to_numpy


def test_float32_log10(left_to_numpy):
    x, powers = samples("f4", 5000), np.arange(-37, 39)
    assert_within(0.51, nf.log10(x).compute(), np.log10(widened(x)), "log10")
    np.testing.assert_array_equal(nf.log10((10.0**powers).astype("f4")).compute(), powers)
    assert not left_to_numpy


@floats
def test_exact_values(left_to_numpy, dtype):
    whole, one = np.arange(-149, 128, dtype=dtype), np.ones((), dtype)
    np.testing.assert_array_equal(nf.exp2(whole).compute(), np.ldexp(one, whole.astype(int)))
    assert nf.compute(4 * nf.arctan(one), 2 * nf.arcsin(one), nf.arccos(-one)) == (np.pi * one,) * 3


def test_float64_erf_against_mpmath(left_to_numpy):
    x = np.concatenate([np.random.default_rng(0).uniform(-6.5, 6.5, 300), np.geomspace(1e-320, 1, 50)])
    with mpmath.workprec(100):
        for given, actual in zip(x.tolist(), erf(nf.asarray(x)).compute().tolist(), strict=True):
            assert abs(actual - mpmath.erf(given)) <= ULPS[erf] * np.spacing(abs(actual)), given
    assert not left_to_numpy


@floats
def test_erfc_against_mpmath(left_to_numpy, dtype):
    x = np.concatenate(
        [np.random.default_rng(0).uniform(-7, 28, 900), np.geomspace(1e-20, 1, 50)], dtype=dtype
    )
    with mpmath.workprec(100):
        for given, actual in zip(x.tolist(), erfc(nf.asarray(x)).compute(), strict=True):
            assert abs(float(actual) - mpmath.erfc(given)) / float(np.spacing(actual)) <= ULPS[erfc], given
    assert erfc(nf.asarray(np.array([0, np.inf, -np.inf], dtype))).compute().tolist() == [1, 0, 2]
    assert not left_to_numpy


@floats
def test_scipys_functions_on_every_backend(backend, dtype):
    x = edges(np.dtype(dtype))
    got = nf.compute(erf(nf.asarray(x)), expit(nf.asarray(x)), erfc(nf.asarray(x)))
    assert_same(got[2], erfc(x), "exp")
    assert_same(got[0], erf(x), "exp")
    assert_same(got[1], expit(x.astype("f8")).astype(dtype), "exp")


@pytest.mark.parametrize("function", [erf, erfc, expit])
def test_scipys_dtypes(function, no_compute):
    for dtype in bool, "i1", "u2", "i8", "f2", ml_dtypes.bfloat16, "f4", "f8":
        x = np.ones(2, dtype)
        assert function(nf.asarray(x)).dtype == function(x).dtype


def test_huge_angles_in_folds_and_walks(left_to_numpy):
    data = np.random.default_rng(0).normal(size=(3, 77))
    mixed = np.where(data > 1, 1e30, data)
    x = nf.asarray(mixed)
    values, totals, prefixes = nf.compute(nf.sin(x), nf.sin(x).sum(1), nf.cos(x.cumulative(1).max()))
    np.testing.assert_array_equal(values[data <= 1], nf.sin(data).compute()[data <= 1])
    np.testing.assert_allclose(totals, np.sin(mixed).sum(1), atol=1e-13)
    np.testing.assert_allclose(prefixes, np.cos(np.maximum.accumulate(mixed, 1)), rtol=1e-15)


def test_float32_powers(left_to_numpy):
    x = samples("f4", 5000)
    y = (np.random.default_rng(0).uniform(-160, 140, len(x)) / np.log2(abs(x))).astype("f4")
    y[::2] = np.rint(y[::2])
    assert_within(0.6, nf.power(x, y).compute(), np.power(widened(x), widened(y)), "power")
    assert not left_to_numpy


@floats
def test_whole_powers(left_to_numpy, dtype):
    x = np.concatenate([samples(dtype, 2000), edges(np.dtype(dtype))])
    exponents = [1, 3, 4.0, np.int8(3), 5, 64, -2, -7]
    for n, actual in zip(exponents, nf.compute(*(nf.asarray(x) ** n for n in exponents)), strict=True):
        assert_within(2, actual, widened(x) ** n, f"** {n}")
    assert left_to_numpy == ({"power"} if dtype == "f8" else set())


def test_whole_powers_of_integers_wrap(left_to_numpy):
    check_together(("power", (edges(np.dtype(dtype)), n)) for dtype in ("i1", "u8") for n in (3, 6, 13))
    assert not left_to_numpy


@pytest.mark.parametrize("dtype", ["i2", "i4", "u4", "i8", "u8"])
def test_integer_division_is_exact(left_to_numpy, dtype):
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    a, b = np.frombuffer(rng.bytes(2 * 20_000 * dtype.itemsize), dtype).reshape(2, -1)
    b = b >> rng.integers(8 * dtype.itemsize, size=len(b), dtype=dtype)
    multiples, (edge_a, edge_b) = a - a % b, pairs(dtype, dtype)
    x, y = np.concatenate([a, multiples, multiples - 1, edge_a]), np.concatenate([b, b, b, edge_b])
    check_together([("floor_divide", (x, y)), ("remainder", (x, y))])
    assert left_to_numpy == ({"floor_divide"} if dtype.itemsize == 8 else set())


def vectors(dtype, count):
    """Pairs of any sizes, of like sizes, and of special values."""
    rng, anywhere = np.random.default_rng(0), samples(dtype, count)
    near = rng.normal(size=(2, 4 * count)).astype(dtype)
    return np.concatenate(
        [[anywhere, rng.permutation(anywhere)], near, pairs(*[np.dtype(dtype)] * 2)], axis=1
    )


@floats
def test_lengths_and_angles(processor, left_to_numpy, dtype):
    x, y = vectors(dtype, 5000)
    for function, ulps in (np.hypot, 1.5), (np.arctan2, 2.5):
        actual = function(nf.asarray(x), y).compute()
        assert_within(ulps, actual, function(widened(x), widened(y)), function.__name__)
    assert nf.hypot(np.array([5, 20], dtype), np.array([12, 21], dtype)).compute().tolist() == [13, 29]
    assert not left_to_numpy


@floats
def test_float_division_is_numpys(processor, left_to_numpy, dtype):
    x, y = vectors(dtype, 5000)
    multiples = y * np.random.default_rng(1).integers(2**24, size=len(y)).astype(dtype)
    x, y = np.concatenate([x, multiples, np.nextafter(multiples, 0)]), np.tile(y, 3)
    check_together((name, (x, y)) for name in ("fmod", "remainder", "floor_divide"))
    assert not left_to_numpy
