"""Lists of positions move down expressions, and give NumPy's values wherever they end."""

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view

import ndfold as nf
from ndfold.array import expression, indexing
from ndfold.execution import masks
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes

VALUES = np.random.default_rng(0).random((40, 24, 3))
STEPS = [
    lambda x, rng: x - x.mean(axis=int(rng.integers(x.ndim)), keepdims=True),
    lambda x, rng: x * rng.random(len(x)).reshape(-1, *[1] * (x.ndim - 1)),
    lambda x, rng: x[::-1] + x,
    lambda x, rng: x[len(x) // 8 :: rng.choice([1, -1, 2])],
    lambda x, rng: np.moveaxis(x, -1, 0),
    lambda x, rng: np.concatenate([x, 2 * x], int(rng.integers(x.ndim))),
    lambda x, rng: x.reshape(len(x), -1),
    lambda x, rng: x[::-1].reshape(-1, *x.shape[2:]),
    lambda x, rng: x[:, None] + np.arange(2).reshape(2, *[1] * (x.ndim - 1)),
    lambda x, rng: x.max(axis=-1, keepdims=True),
    lambda x, rng: np.sort(x, axis=-1) + np.median(x, axis=-1, keepdims=True),
    lambda x, rng: sliding_window_view(x, min(len(x), 3), axis=0),
    lambda x, rng: x[np.r_[True, rng.random(len(x) - 1) < 0.7]],
    lambda x, rng: x @ rng.random((x.shape[-1], 5)),
    lambda x, rng: np.cumsum(x, int(rng.integers(x.ndim))),
    lambda x, rng: np.argsort(np.round(x * 997), int(rng.integers(x.ndim)), stable=True) + x,
    lambda x, rng: assigned(x, (*[slice(None)] * int(rng.integers(x.ndim)), slice(None, None, -2))),
    lambda x, rng: assigned(x, (..., -1)),
    lambda x, rng: x[tuple(rng.integers(n, size=30) for n in x.shape[:2])],
]


def assigned(x, key):
    x = x.copy()
    x[key] = -x[key]
    return x


def taken(x, rng):
    axis = int(rng.integers(x.ndim))
    shape = [(2,), (3,), (1,), (2, 2), (x.shape[axis],)][rng.integers(5)]
    return np.take(x, rng.integers(x.shape[axis], size=shape), axis)


@pytest.mark.parametrize("seed", range(250))
def test_random_expressions(seed, monkeypatch):
    monkeypatch.setattr(indexing, "SMALL_MASK", 0)
    monkeypatch.setattr(masks, "RUN", 200)
    results = []
    for x in VALUES, nf.asarray(VALUES):
        rng = np.random.default_rng(seed)
        for _ in range(5):
            x = (taken if rng.random() < 0.25 else STEPS[rng.integers(len(STEPS))])(x, rng)
        results.append(taken(x, rng))
    with nf.options(backend="numpy"):
        np.testing.assert_allclose(results[1].compute(), results[0], atol=1e-10, strict=True)


@pytest.mark.parametrize(
    "job",
    [
        lambda x: x / np.linalg.norm(x, axis=1, keepdims=True),
        lambda x: x[3:] * np.arange(997.0)[:, None],
        lambda x: np.hstack([x, x**2]),
        lambda x: x[np.arange(1000) * 7 % 1000],
        lambda x: x[:, [5, 1]],
        lambda x: sliding_window_view(x, 4, axis=0),
        lambda x: x @ np.ones((64, 4)),
        lambda x: np.cumsum(x, axis=1),
        lambda x: np.take_along_axis(x, np.argsort(x, axis=1), axis=1),
        lambda x: np.gradient(x, axis=1),
        lambda x: nf.softmax(x) if isinstance(x, nf.Array) else scipy.special.softmax(x, axis=1),
    ],
)
def test_a_batch_of_rows_reads_only_those(tmp_path, job):
    np.save(tmp_path / "x.npy", values := np.random.default_rng(0).random((1000, 64)))
    batch = job(nf.open(tmp_path / "x.npy"))[[900, 4, 500]]
    np.testing.assert_allclose(batch.compute(), job(values)[[900, 4, 500]], rtol=1e-12)
    assert batch.explain().bytes_read < values.nbytes / 20
    of_rows = (x for x in nodes(expression(batch)) if x.op is Op.REGROUP and x.attr.start == 0)
    assert all(x.args[0].op in (Op.SOURCE, Op.VIEW) for x in of_rows)


def test_listed_rows_of_a_product_have_the_blocks_of_a_product_of_listed_rows():
    x, w, rows = nf.random((10**6, 512), seed=0), np.ones((512, 256)), np.arange(0, 10**6, 333)
    after, before = ((x * 2) @ w)[rows], (x * 2)[rows] @ w
    assert after.explain().passes[-1].block == before.explain().passes[-1].block


@pytest.mark.parametrize(
    "job",
    [
        lambda x, i, j: x[:, 1:, 2][i, j],
        lambda x, i, j: x.T[1, ::-1][j, i],
        lambda x, i, j: x[5:, :, ::2][i, j],
        lambda x, i, j: x[:, 3, 0][np.isin(np.arange(len(x)), i)],
    ],
)
def test_a_few_values_of_a_view_read_little_else(tmp_path, job, monkeypatch):
    monkeypatch.setattr(indexing, "SMALL_MASK", 0)
    rng = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", values := rng.random((4000, 100, 4), "f4"))
    i, j = rng.integers(3990, size=20), rng.integers(99, size=20)
    found = job(nf.open(tmp_path / "x.npy"), i, j)
    np.testing.assert_array_equal(found.compute(), job(values, i, j), strict=True)
    assert found.explain().bytes_read < values.nbytes / 20


def test_a_shuffle_of_joined_files_reads_them_once(tmp_path):
    np.save(tmp_path / "x.npy", values := np.random.default_rng(0).random((2**15, 128), "f4"))
    x, order = nf.open(tmp_path / "x.npy"), np.random.default_rng(0).permutation(2**16)
    shuffled = np.concatenate([x, -x])[order]
    assert shuffled.explain().bytes_read <= 2 * values.nbytes + order.nbytes
    np.testing.assert_array_equal(shuffled.compute(), np.concatenate([values, -values])[order])
