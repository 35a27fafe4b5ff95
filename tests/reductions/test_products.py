import numpy as np
import pytest
import threadpoolctl

import ndfold as nf

SHAPES = [
    ((7, 5), (5, 9)),
    ((5, 5), (5, 5)),
    ((5,), (5, 4)),
    ((3, 4, 5), (5,)),
    ((5,), (5,)),
    ((2, 3, 4, 5), (3, 5, 6)),
    ((2, 1, 4, 5), (3, 5, 6)),
    ((4, 1), (1, 6)),
    ((4, 0), (0, 6)),
    ((0, 4), (4, 6)),
]


@pytest.mark.parametrize("dtype", ["f4", "c16", "i8", "f2"])
@pytest.mark.parametrize("chunks", [None, 3])
def test_equals_numpys(dtype, chunks, backend):
    rng = np.random.default_rng(0)
    for shapes in SHAPES:
        a, b = (rng.integers(-9, 9, shape).astype(dtype) for shape in shapes)
        a = a * 1j if dtype == "c16" else a
        got = (nf.asarray(a, chunks) @ nf.asarray(b.T.copy(), chunks).T).compute()
        np.testing.assert_array_equal(got, (a @ b).astype("f4" if dtype == "f2" else dtype), strict=True)


def test_fuses_with_what_is_around_it():
    rng = np.random.default_rng(0)
    a, w, v = rng.random((3000, 40)), rng.random((40, 700)), rng.random((700, 40))
    x = nf.asarray(a)
    np.testing.assert_allclose(
        (nf.tanh(x @ w) @ v + x)[::-2, 1:].max(1), (np.tanh(a @ w) @ v + a)[::-2, 1:].max(1)
    )
    np.testing.assert_allclose((x - x.mean(0)).T @ (x - x.mean(0)), np.cov(a.T) * 2999, atol=1e-9)
    np.testing.assert_allclose(nf.ones((2, 40)) @ x.softmax(1).T, np.ones((2, 3000)))
    np.testing.assert_array_equal(nf.top_k(x @ w, 3)[1], np.argsort(-(a @ w))[:, :3])


def test_a_vast_product_is_never_held(no_compute):
    hidden, weights = (
        nf.random((10**5, 768), seed=0, dtype="f4"),
        nf.random((768, 50_257), seed=1, dtype="f4"),
    )
    logits = hidden @ weights
    for result in logits.logsumexp(-1), logits.softmax().max(), hidden.T @ hidden, nf.top_k(logits, 5)[1]:
        assert result.explain(scheduler="sync").peak_memory < 2**27


def test_booleans_stay_booleans():
    mask = np.eye(3, dtype=bool)
    np.testing.assert_array_equal(~(nf.asarray(mask) @ mask), ~(mask @ mask), strict=True)


def test_inner_lengths_must_agree():
    with pytest.raises(ValueError, match="inner lengths"):
        nf.ones((2, 3)) @ nf.ones((2, 3))


@pytest.mark.parametrize("chunks", [None, (700, -1), (700, 2)])
def test_covariances_far_from_zero_take_one_read(backend, tmp_path, chunks):
    near = np.random.default_rng(0).integers(-999, 999, (3000, 5)).cumsum(axis=1) + np.arange(3000)[:, None]
    np.save(tmp_path / "x.npy", near + 1e15)
    x = nf.open(tmp_path / "x.npy", chunks=chunks)
    for function in np.cov, np.corrcoef:
        lazy = function(x, rowvar=False)
        np.testing.assert_allclose(lazy.compute(), function(near, rowvar=False), rtol=1e-13)
        assert not lazy.explain().delegated
        assert lazy.explain().bytes_read == x.nbytes or chunks == (700, 2)


def test_blas_has_one_thread_in_tasks_and_gets_the_others_back(monkeypatch):
    def threads():
        return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}

    seen, matmul = set(), np.matmul
    monkeypatch.setattr(np, "matmul", lambda *args, **out: seen.update(threads()) or matmul(*args, **out))
    x = nf.asarray(np.ones((400, 8)), chunks=(100, -1))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        np.testing.assert_array_equal((x.T @ x).compute(), np.full((8, 8), 400.0))
        assert threads() == before
    assert seen <= {1} and len(seen) == len(before)


@pytest.mark.parametrize("job", [np.cov, lambda x: x @ x.T], ids=["cov", "a Gram matrix"])
def test_a_block_of_long_rows_has_many_of_them(tmp_path, backend, job):
    values = np.random.default_rng(0).normal(size=(12, 200_000))
    np.save(tmp_path / "x.npy", values)
    lazy = job(nf.open(tmp_path / "x.npy"))
    [made] = lazy.explain().passes
    assert made.block[:2] == (12, 12)
    np.testing.assert_allclose(lazy.compute(), job(values), rtol=1e-9)
