"""The compiled exp and logarithms, over the whole range of each float."""

import mpmath
import numpy as np
import pytest

import ndfold as nf

# The largest error allowed, in units in the last place of the exact result.
ULPS = {"exp": 1.5, "log": 1.5, "log2": 2, "log1p": 2}


def samples(dtype, count):
    """Every exponent of both signs, and more where the functions change regime."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(count * info.bits // 8), dtype)
    powers = np.ldexp(1.0, np.arange(info.minexp - info.nmant, info.maxexp))
    low, high = np.log(float(info.smallest_subnormal)), np.log(float(info.max))
    ends = np.array([low, low - np.log(2), high, np.log(info.tiny), 1, -1, 0.5**0.5, 2**0.5], dtype)
    steps = np.arange(-8, 9)[:, None]
    parts = [
        anywhere[np.isfinite(anywhere)],
        powers,
        -powers,
        rng.uniform(low - 2, high + 2, count),
        rng.uniform(-1, 2, count),
        rng.random(count // 10) * float(info.tiny),
        (ends + steps * np.spacing(ends)).ravel(),
        [info.max, -info.max],
    ]
    return np.concatenate(parts).astype(dtype)


@pytest.mark.parametrize("name", ULPS)
@pytest.mark.parametrize(("dtype", "wide"), [(np.float32, np.float64), (np.float64, np.longdouble)])
def test_the_whole_range(processor, left_to_numpy, name, dtype, wide):
    if np.finfo(wide).nmant <= np.finfo(dtype).nmant:
        pytest.skip("no wider float to compare with")
    x = samples(dtype, 100_000)
    actual = getattr(nf, name)(x).compute()
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(wide))
        rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite], strict=True)
    errors = abs(actual[finite] - exact[finite]) / np.spacing(abs(rounded[finite]))
    assert errors.max() <= ULPS[name], x[finite][errors.argmax()]
    assert not left_to_numpy


@pytest.mark.parametrize("name", ULPS)
def test_float64_against_mpmath(processor, name):
    x = np.random.default_rng(1).permutation(samples(np.float64, 2000))
    x = x[(abs(x) < 709) if name == "exp" else (x > 0)][:500]
    exact = (lambda v: mpmath.log(v, 2)) if name == "log2" else getattr(mpmath, name)
    with mpmath.workprec(100):
        for given, actual in zip(x.tolist(), getattr(nf, name)(x).compute().tolist(), strict=True):
            assert abs(actual - exact(given)) <= ULPS[name] * np.spacing(abs(actual)), given


@pytest.mark.parametrize("name", ULPS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values_are_exact(processor, name, dtype):
    exact = {"exp": [], "log": [1, -1], "log2": [1, -1, 8, 2.0**-149], "log1p": [-1, -2]}[name]
    x = np.array([np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, *exact], dtype)
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x)
    actual = getattr(nf, name)(x).compute()
    np.testing.assert_array_equal(actual, wanted, strict=True)
    np.testing.assert_array_equal(np.signbit(actual[wanted == 0]), np.signbit(wanted[wanted == 0]))
