"""Sums, distances and products in which every implicit value has a term of its own."""

import math
from fractions import Fraction
from unittest import mock

import dask
import numpy as np
import pytest

import ndfold as nf
from ndfold.sparse import backgrounds
from tests.sparse.mirrors import assert_same, mirrored, never_densified, scattered
from tests.sparse.test_reductions import check

DISTANCES = ["euclidean_distance", "manhattan_distance", "hamming_distance", "jaccard_distance"]
SUMS = ["sum", "mean", "norm2", "norm1", "absmean"]


def sparse_of(dense):
    return nf.coo(dense[dense != 0], np.argwhere(dense != 0), dense.shape, chunks=7)


@pytest.fixture(autouse=True)
def uncompiled():
    with nf.options(backend="numpy"):
        yield


@pytest.mark.parametrize(("dtype", "axis"), [("f8", 1), ("f4", 0), ("i2", 1), ("u1", None)])
def test_distances_to_one_vector(dtype, axis):
    rng = np.random.default_rng(0)
    s, dense = mirrored(rng, (6, 9), dtype, chunks=16)
    vector = dense[:, 3:4] if axis == 0 else dense[-1]
    check(
        DISTANCES, (abs(s), abs(dense)), (abs(vector), np.broadcast_to(abs(vector), dense.shape)), axis=axis
    )


@pytest.mark.parametrize("skipna", [False, True])
def test_sums_about_a_vector_and_under_a_mask(skipna):
    rng = np.random.default_rng(1)
    (s, dense), vector = mirrored(rng, (5, 9), fill=2, chunks=16), rng.normal(size=9)
    vector[4], mask = np.nan if skipna else 0, rng.random(9) < 0.7
    check(
        SUMS,
        (s - vector, dense - vector),
        axis=1,
        where=(mask, np.broadcast_to(mask, dense.shape)),
        skipna=skipna,
    )


@pytest.mark.parametrize("sizes", [[1e12, 1, 1e-3], [1e200, 1e-200, 3], [1e-310, 1e-320, 0]])
def test_nothing_cancels_beside_large_values(sizes):
    vector = np.repeat(sizes, 2) * np.random.default_rng(2).uniform(1, 2, 6)
    dense = np.array([vector * (np.arange(6) < n) for n in range(7)])
    with never_densified(), nf.options(backend="llvm" if sizes[0] == 1e12 else "numpy"):
        lazy = nf.euclidean_distance(sparse_of(dense), vector, axis=1), (sparse_of(dense) - vector).norm1(1)
        euclidean, manhattan = nf.compute(*lazy)
    np.testing.assert_allclose(euclidean, np.hypot.reduce(dense - vector, axis=1), 1e-15, 1e-323)
    np.testing.assert_allclose(manhattan, abs(dense - vector).sum(axis=1), 1e-15)
    assert euclidean[-1] == 0


def test_a_sum_keeps_twice_the_precision():
    s = nf.coo([1.0, 1e17], [[0, 0], [0, 1]], (2, 3))
    with never_densified():
        assert (s + np.array([0, 0, -1e17])).sum(axis=1).compute().tolist() == [1, -1e17]


def test_nan_and_infinities_keep_their_meaning():
    dense = np.array([[0, 0, 1.0], [np.inf, 0, 0], [1, 2, 0], [np.nan, 1, 1], [0, 5, 0]])
    with never_densified(), np.errstate(invalid="ignore"):
        for vector in np.array([[np.inf, 1, 1], [np.inf, -np.inf, 1], [1, np.nan, 0]]):
            s, gaps = sparse_of(dense), dense - vector
            assert_same(nf.euclidean_distance(s, vector, axis=1).compute(), np.sqrt((gaps**2).sum(axis=1)))
            assert_same((s @ vector).compute(), (dense * vector).sum(axis=1))
            assert_same(((s - vector) @ np.ones((3, 2))).compute(), gaps @ np.ones((3, 2)))


def test_centred_products():
    rng = np.random.default_rng(3)
    (s, dense), q, tall = mirrored(rng, (9, 30), chunks=32), rng.normal(size=(30, 3)), rng.normal(size=(9, 2))
    for program in [
        lambda x: (x - x.mean(axis=0)) @ q,
        lambda x: (x - dense.mean(axis=0)) @ q[:, 0],
        lambda x: ((x - dense.mean(axis=0)) / (1 + dense.std(axis=0))) @ q,
        lambda x: (x - dense.mean(axis=0)).T @ tall,
        lambda x: tall.T @ (1 - x),
    ]:
        with never_densified():
            assert_same(program(s).compute(), program(dense))
    with never_densified():
        assert_same(dask.compute((s - dense[-1]) @ q)[0], (dense - dense[-1]) @ q)


def test_a_centred_product_does_not_cancel_where_a_column_is_far_from_zero():
    rng = np.random.default_rng(4)
    dense, q = mirrored(rng, (8, 6))[1], rng.normal(size=(6, 2))
    dense[:, 2] = 1e13 + rng.normal(size=8)
    mean, exact = dense.mean(axis=0), np.vectorize(Fraction)
    with never_densified():
        result = ((sparse_of(dense) - mean) @ q).compute()
    assert_same(result, ((exact(dense) - exact(mean)) @ exact(q)).astype(float), 1e-14)


def test_they_cost_only_the_entries():
    rng, side = np.random.default_rng(5), 2 * 10**5
    (s, values, indices), vector = scattered(rng, (side, side), 50), rng.random(side)
    lazy = nf.euclidean_distance(s, vector, axis=1), (s - vector) @ np.ones((side, 2))
    assert "densifies" not in str(nf.explain(*lazy))
    distances, products = nf.compute(*lazy, nf.manhattan_distance(s, s[indices[0, 0]], axis=1))[:2]
    changes = np.bincount(indices[:, 0], values * (values - 2 * vector[indices[:, 1]]), side)
    assert_same(distances, np.sqrt(vector @ vector + changes))
    assert_same(products[:, 1], np.bincount(indices[:, 0], values, side) - vector.sum())


@pytest.mark.parametrize(("backend", "size"), [("llvm", 1.0), ("numpy", 1e-50), ("numpy", 1e50)])
def test_short_rows_are_as_accurate_by_their_excess(backend, size):
    rng = np.random.default_rng(9)
    vector, dense = size * rng.uniform(1, 2, 64), np.zeros((8, 64))
    dense[1:, 5:8] = size * rng.normal(size=(7, 3))
    dense[1, 5:8], dense[2:6, 5] = vector[5:8], [1e300, -1e-300, np.inf, np.nan]
    s, mask = sparse_of(dense), np.arange(64) != 6
    with (
        never_densified(),
        nf.options(backend=backend),
        mock.patch.object(backgrounds, "implicit_total") as exact,
    ):
        found = nf.compute(
            nf.euclidean_distance(s, vector, axis=1),
            nf.manhattan_distance(s, vector, axis=1, where=mask),
            ((s - vector) ** 2).mean(axis=1),
        )
    assert not exact.called
    with np.errstate(over="ignore"):
        gaps = dense - vector
        expected = [[math.hypot(*row) for row in gaps], [*map(math.fsum, abs(gaps[:, mask]))]]
        expected.append([math.fsum(row) / 64 for row in gaps**2])
    np.testing.assert_allclose(found, expected, 1e-15)
