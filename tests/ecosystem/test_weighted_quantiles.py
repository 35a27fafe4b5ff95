"""`np.quantile` and its relatives with `weights`, against NumPy."""

import numpy as np
import pytest

import ndfold as nf

RNG = np.random.default_rng(0)
SHAPE = (4, 9, 5)
METHOD = {"method": "inverted_cdf"}


def assert_as_numpy(function, x, q, weights, **options):
    found = function(nf.asarray(x, 3), q, weights=weights, **METHOD, **options)
    assert not found.explain().delegated
    wanted = function(x, q, weights=weights, **METHOD, **options)
    np.testing.assert_array_equal(found.compute(), wanted, strict=True)


@pytest.mark.parametrize(
    ("axis", "weighted", "q"),
    [(None, SHAPE, [0, 0.3, 1]), (1, (9,), 0.5), (-1, SHAPE, [[0, 1], [0.25, 0.5]]), ((0, 2), (4, 5), [0.6])],
)
@pytest.mark.parametrize("dtypes", ["f4 f4", "f8 i8", "i1 u1"])
def test_axes_dtypes_ties_and_weights_of_zero(axis, weighted, q, dtypes):
    x, weights = RNG.integers(-9, 9, SHAPE), RNG.integers(0, 3, weighted)
    weights[..., 0] = 1
    x, weights = (each.astype(dtype) for each, dtype in zip((x, weights), dtypes.split(), strict=True))
    assert_as_numpy(np.quantile, x, q, weights, axis=axis, keepdims=axis == 1)


def test_nan_propagates_unless_it_is_skipped():
    x, weights = RNG.random((4, 6)), RNG.random((4, 6))
    x[1, 2] = x[2] = np.nan
    assert_as_numpy(np.percentile, x, [10, 90], weights, axis=1)
    with pytest.warns(RuntimeWarning, match="All-NaN"):
        assert_as_numpy(np.nanpercentile, x, [0, 50, 100], weights, axis=1)


def test_a_share_is_rounded_as_the_fraction_was():
    assert_as_numpy(np.quantile, np.arange(5.0), np.float32(0.4), np.ones(5))


def test_a_vector_that_is_sorted_in_runs(monkeypatch):
    monkeypatch.setattr("ndfold.plan.exchanges.SHORTEST_RUN", 400)
    x = RNG.normal(size=20_000)
    weights = RNG.random(len(x)) * (abs(x) < 1)
    found = np.quantile(nf.asarray(x, 999), q := np.linspace(0, 1, 11), weights=nf.asarray(weights), **METHOD)
    np.testing.assert_array_equal(found.compute(), np.quantile(x, q, weights=weights, **METHOD))


@pytest.mark.parametrize(
    ("weights", "method", "words"),
    [
        ([1, -1, 1], "inverted_cdf", "negative"),
        ([0, 0, 0], "inverted_cdf", "all 0"),
        ([1, np.nan, 1], "inverted_cdf", "not finite"),
        ([1, np.inf, 1], "inverted_cdf", "not finite"),
        ([1, 1], "inverted_cdf", "shape"),
        ([1, 1, 1], "linear", "inverted_cdf"),
    ],
)
def test_bad_weights(weights, method, words):
    with pytest.raises(ValueError, match=words):
        np.quantile(nf.arange(3.0), 0.5, weights=weights, method=method).compute()
