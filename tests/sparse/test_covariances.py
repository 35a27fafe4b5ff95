"""Covariances of sparse variables cost their stored values, unless that would lose accuracy."""

import dask
import numpy as np
import pytest

import ndfold as nf
from tests.sparse.mirrors import assert_same, mirrored, scattered


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "?", "c16"])
@pytest.mark.parametrize("options", [{}, {"rowvar": False}, {"ddof": 0}, {"aweights": np.arange(30.0)}])
def test_they_equal_numpys(dtype, options):
    s, dense = mirrored(np.random.default_rng(0), (12, 30), dtype, chunks=64)
    lazy = np.cov(s, **options)
    assert not lazy.is_sparse
    for found in lazy.compute(), dask.compute(lazy)[0]:
        assert_same(found, np.cov(dense, **options), 1e-9)


def test_observations_that_are_not_stored_cost_nothing():
    count = 10**12
    s, values, indices = scattered(np.random.default_rng(1), (100, 100), 900)
    dense = np.zeros((100, 100))
    dense[tuple(indices.T)] = values
    s = nf.coo(values, indices, (count, 100))
    sums = dense.sum(axis=0)
    expected = (dense.T @ dense - np.outer(sums, sums) / count) / (count - 1)
    np.testing.assert_allclose(np.cov(s.T).compute(), expected, rtol=1e-12)
    deviations = np.sqrt(expected.diagonal())
    np.testing.assert_allclose(np.corrcoef(s.T).compute(), expected / np.outer(deviations, deviations), 1e-12)


@pytest.mark.parametrize("offset", [1e9, 1e155, np.nan, np.inf])
def test_a_mean_that_outweighs_the_spread(offset):
    dense = mirrored(np.random.default_rng(2), (4, 16))[1].round()
    dense[1] += offset
    s = nf.coo(dense[dense != 0], np.argwhere(dense != 0), dense.shape)
    assert_same(np.cov(s).compute(), np.cov(nf.asarray(dense)).compute())
