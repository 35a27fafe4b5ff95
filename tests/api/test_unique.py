"""`unique` by each of its routes, against NumPy."""

import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.api import distinct
from ndfold.plan import exchanges


def check(values, lazy=None, **options):
    expected = np.unique(values, True, True, True, **options)
    found = np.unique(nf.asarray(values) if lazy is None else lazy, True, True, True, **options)
    assert not nf.explain(*found).delegated
    for got, wanted in zip(nf.compute(*found), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr(distinct, "SAMPLE", 64)
    monkeypatch.setattr(distinct, "LEAST_TALLY", 16)


@pytest.mark.parametrize("equal_nan", [False, True])
@pytest.mark.parametrize("dtype", ["f2", "f8", "c8", "i8"])
def test_few_values_are_tallied(small_sample, dtype, equal_nan):
    choices = [0, 2**50, -7, 1] if dtype == "i8" else [0.0, -0.0, np.nan, np.inf, -7, 0.5]
    values = np.random.default_rng(0).choice(choices, (30, 70)).astype(dtype)
    values[-1, -1] = 3
    check(values, nf.asarray(values, (7, 32)), equal_nan=equal_nan)


@pytest.mark.parametrize("count", [15, 16, 17])
def test_a_tally_that_fills_up_gives_way_to_a_sort(small_sample, count):
    check(np.concatenate([np.zeros(100), np.arange(count) / 4]))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("zeros", [[-0.0, 0.0], [0.0, -0.0]])
def test_of_many_values_the_first_zero_gives_the_sign(small_sample, dtype, zeros):
    values = np.r_[np.arange(-99, 0), zeros, np.arange(1, 99)].astype(dtype)
    found, _ = np.unique(nf.asarray(values), return_index=True)
    assert found.compute().tobytes() == np.unique(values, return_index=True)[0].tobytes()


def test_a_broadcast_and_a_sparse_array(small_sample):
    check(np.full((40, 50), 2.5), nf.full((40, 50), 2.5))
    sparse = scipy.sparse.random_array((40, 50), density=0.1, rng=0).ceil()
    check(sparse.toarray(), nf.asarray(sparse))


def test_values_and_positions_come_from_one_sort(client, small_sample, monkeypatch):
    monkeypatch.setattr(exchanges, "SHORTEST_RUN", 400)
    monkeypatch.setattr(exchanges, "USUAL_SLICE", 4)
    values = np.random.default_rng(1).integers(0, 900, 1000) / 2
    check(values)
    monkeypatch.setattr(distinct, "KEPT_SHARE", 2**62)
    plan = nf.explain(*nf.unique_all(values)[:2], scheduler="sync")
    assert [getattr(each, "action", None) for each in plan.passes].count("merge") == 1


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4", "c16"])
def test_along_an_axis(dtype, axis):
    rng = np.random.default_rng(2)
    values = (rng.integers(-1, 2, (5, 3, 9)) * (rng.random((5, 3, 9)) < 0.2)).astype(dtype)
    check(values.take(rng.integers(0, values.shape[axis], 40), axis), axis=axis)


def test_slices_with_nan_and_with_nothing():
    values = np.array([[1, np.nan], [0.0, 2], [1, np.nan], [-0.0, 2], [1, np.inf], [np.nan, 0]])
    for each in values, values[:, 1], values[:0], values[:, :0], np.pad(values, ((0, 0), (40, 0))):
        check(each, axis=0)
    np.testing.assert_array_equal(np.unique(nf.asarray(values), axis=0).compute(), np.unique(values, axis=0))


def test_too_many_slices_are_refused():
    with nf.options(memory_limit="64MiB"), pytest.raises(nf.MemoryLimitError, match="slices"):
        np.unique(nf.zeros((10**8, 2)), axis=0)
