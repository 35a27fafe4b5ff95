"""`nearest`, and the spellings that become it, against every score in float64."""

import platform
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.backends.llvm import jit
from ndfold.backends.workspace import WORKSPACE

METRICS = ["cosine", "dot", "euclidean"]


def all_scores(data, queries, metric):
    x, q = data.astype("f8"), queries.astype("f8")[..., None, :]
    with np.errstate(all="ignore"):
        if metric == "euclidean":
            return np.sqrt(((x - q) ** 2).sum(-1))
        dots = (x * q).sum(-1)
        return dots if metric == "dot" else (dots / np.sqrt((x * x).sum(-1) * (q * q).sum(-1))).clip(-1, 1)


def check(data, queries, k, metric, chunks=None):
    lazy = nf.nearest(nf.asarray(data, chunks), queries, k, metric)
    scores, found = nf.compute(*lazy)
    with np.errstate(over="ignore"):
        every = all_scores(data, queries, metric).astype(scores.dtype)
    wanted = np.argsort(every if metric == "euclidean" else -every, stable=True)[..., :k]
    np.testing.assert_array_equal(found, wanted, strict=True)
    np.testing.assert_allclose(scores, np.take_along_axis(every, wanted, -1), rtol=1e-12)
    np.testing.assert_array_equal(lazy[1].compute(), wanted)


def searches(lazy):
    return any("nearest" in each.reductions for each in lazy.explain(backend="numpy").passes)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("k", "chunks"), [(1, None), (7, None), (1, (100, -1)), (7, (150, 5))])
def test_equals_a_sort_of_every_score(metric, k, chunks, backend):
    rng = np.random.default_rng(0)
    check(rng.standard_normal((601, 12), "f4"), rng.standard_normal((20, 12), "f4"), k, metric, chunks)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(
    ("rows", "queries", "k"),
    [
        ((300, 9), (9,), 3),
        ((300, 9), (2, 5, 9), 3),
        ((16, 16), (16, 16), 2),
        ((30, 9), (17_000, 9), 1),
        ((30, 9), (500, 9), 3),
        ((30, 4), (6, 4), 30),
        ((30, 4), (6, 4), 0),
        ((30, 4), (0, 4), 2),
        ((40, 5000), (5, 5000), 2),
    ],
)
def test_shapes(metric, rows, queries, k):
    rng = np.random.default_rng(1)
    check(np.asfortranarray(rng.random(rows, "f4")), rng.random(queries, "f4"), k, metric)


@pytest.mark.parametrize("dtype", ["f2", ml_dtypes.bfloat16, "f8", "u1", "i2", "i8"])
def test_dtypes(dtype):
    rng = np.random.default_rng(2)
    data, queries = (rng.integers(1, 250, (n, 12)).astype(dtype) for n in (400, 8))
    for metric in METRICS:
        check(data, queries, 4, metric, (150, -1))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("chunks", [None, (64, -1)])
def test_ties_nans_and_extremes(metric, chunks, backend):
    rng = np.random.default_rng(3)
    data, queries = (rng.integers(-2, 3, (n, 4)).astype("f4") for n in (500, 40))
    data[:30], data[30:60, 1], data[100:103, 0], queries[0], queries[1, 2] = 0, np.nan, np.inf, 0, np.nan
    data[200:210] *= 2.0**70
    data[300:310] *= 2.0**-80
    queries[2:5] *= np.array([[2.0**70], [2.0**-80], [np.float32(2**40)]], "f4")
    check(data, queries, 9, metric, chunks)
    check(data[:64], queries, 9, metric, chunks)  # with fewer numbers than k


def test_when_every_row_ties():
    check(np.ones((9000, 3), "f4"), np.ones((20, 3), "f4"), 5, "euclidean")
    check(np.ones((40, 7), "f4"), np.ones((5000, 7), "f4"), 1, "cosine")


@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e5), ("f8", 1e12)])
def test_far_from_the_origin(dtype, offset):
    rng = np.random.default_rng(4)
    data, queries = (rng.standard_normal((n, 16)) + offset for n in (2000, 30))
    check(data.astype(dtype), queries.astype(dtype), 5, "euclidean", (500, -1))
    data[::2] *= -1  # no one centre is near both clusters
    check(data.astype(dtype), queries.astype(dtype), 5, "euclidean", (500, -1))


def test_differences_that_float32_products_cannot_see():
    rng = np.random.default_rng(5)
    data = rng.standard_normal(32) + 1e-9 * rng.standard_normal((300, 32))
    for metric in METRICS:
        check(data, rng.standard_normal((6, 32)), 3, metric)


@pytest.mark.parametrize("metric", METRICS)
def test_where_float32_products_underflow_or_overflow(metric):
    rng = np.random.default_rng(12)
    for scale in 1e-22, 1e-16, 1e-15, 1e14, 1e15, 10.0 ** rng.integers(-19, -13, (240, 1)):
        rows = rng.standard_normal((240, 4)) * scale
        check(rows[:200], rows[200:], 2, metric, (64, -1))


def test_scores_do_not_overflow():
    data, queries = np.arange(400.0).reshape(20, 20), np.arange(80.0).reshape(4, 20) * 5.25
    for scale in 2.0**900, 2.0**-900:
        scores, found = nf.compute(*nf.nearest(data * scale, queries * scale, 1, "euclidean"))
        np.testing.assert_array_equal(found[:, 0], all_scores(data, queries, "euclidean").argmin(1))
        np.testing.assert_allclose(scores[:, 0] / scale, all_scores(data, queries, "euclidean").min(1))


SPELLINGS = [
    lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(1),
    lambda x, c: ((x[:, None] - c) ** 2).mean(2).min(1),
    lambda x, c: np.sqrt(((c[:, None] - x[None]) ** 2).sum(-1)).argmin(0),
    lambda x, c: (-np.linalg.norm(x[:, None] - c, axis=-1)).argmax(-1),
    lambda x, c: np.square(x[:, :, None] - c.T).sum(1)[::-2, 3:].argmin(1),
    lambda x, c: (x[:, None] * c).sum(-1).max(1),
    lambda x, c: (x @ c.T).argmax(1),
    lambda x, c: (c @ x.T).argmax(1, keepdims=True),
    lambda x, c: (x.reshape(3, 50, 6) @ c.T).argmax(-1)[1:, ::3] + 1,
    lambda x, c: (x @ c.T).argmax(1).reshape(10, 15).T,  # which a virtual source computes
]


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("has_nan", [False, True])
def test_numpys_spellings_search(spelling, has_nan):
    rng = np.random.default_rng(6)
    x, centres = rng.integers(-9, 9, (150, 6)).astype("f4"), rng.integers(-9, 9, (70, 6)).astype("f4")
    if has_nan:
        x[7, 1] = centres[[5, 9], 2] = np.nan
    lazy = spelling(nf.asarray(x), nf.asarray(centres))
    np.testing.assert_allclose(lazy.compute(), spelling(x, centres), rtol=1e-6, strict=True)
    assert searches(lazy) or spelling is SPELLINGS[-1]


@pytest.mark.parametrize(
    "spelling",
    [
        lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmax(1),
        lambda x, c: ((x[:, None] - c) ** 2).sum(-1).argmin(),
        lambda x, c: ((x[:, None] + c) ** 2).sum(-1).argmin(1),
        lambda x, c: (-(x @ c.T)).argmax(1),
        lambda x, c: (x.reshape(5, 30, 6) @ c[:20].reshape(5, 6, 4)).argmax(-1),
        lambda x, c: ((x[:, None] - c * x[:, None]) ** 2).sum(-1).argmin(1),
    ],
)
def test_other_selections_are_left_alone(spelling):
    rng = np.random.default_rng(7)
    x, centres = rng.integers(-9, 9, (150, 6)).astype("f4"), rng.integers(-9, 9, (70, 6)).astype("f4")
    lazy = spelling(nf.asarray(x), nf.asarray(centres))
    np.testing.assert_array_equal(lazy.compute(), spelling(x, centres))
    assert not searches(lazy)


@pytest.mark.parametrize("metric", METRICS)
def test_sparse_data(metric):
    rng = np.random.default_rng(8)
    data, queries = scipy.sparse.random_array((200, 30), density=0.2, rng=rng), rng.random((5, 30))
    every = all_scores(data.toarray(), queries, metric)
    found = nf.nearest(nf.asarray(data), queries, 3, metric)[1].compute()
    np.testing.assert_array_equal(found, np.argsort(every if metric == "euclidean" else -every)[:, :3])


@pytest.mark.parametrize("queries", [1, 500, 5000])
def test_one_read_in_bounded_memory(queries, tmp_path, no_compute):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "f4", (2**20, 256))
    data, asked = nf.open(tmp_path / "x.npy"), np.ones((queries, 256), "f4")
    with nf.options(memory_limit="512MiB"):
        plan = nf.explain(*nf.nearest(data, asked), backend="numpy", scheduler="sync")
    assert plan.bytes_read <= data.nbytes + asked.nbytes
    assert plan.peak_memory <= 2**29


@pytest.mark.parametrize(("features", "queries", "k"), [(256, 300, 10), (4, 40, 3), (64, 20_000, 1)])
@pytest.mark.parametrize("all_tie", [False, True])
def test_measured_memory_is_under_the_plans_figure(features, queries, k, all_tie):
    rng = np.random.default_rng(9)
    data = rng.random((32 if k == 1 else 2**17 // features, features), "f4") * (not all_tie)
    lazy = nf.nearest(np.asfortranarray(data), rng.random((queries, features), "f4"), k, "euclidean")
    nf.compute(*lazy, scheduler="sync")  # which compiles
    WORKSPACE.release()
    spills = WORKSPACE.statistics.spills
    tracemalloc.start()
    try:
        nf.compute(*lazy, scheduler="sync")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= nf.explain(*lazy, scheduler="sync").peak_memory
    assert WORKSPACE.statistics.spills == spills


@pytest.mark.parametrize("features", [3, 12, 100, 700])
def test_copies_of_a_row_tie_wherever_they_are(features):
    rng = np.random.default_rng(13)
    data, queries = rng.standard_normal((700, features)), rng.standard_normal((9, features))
    data[rng.permutation(700)[:300]] = queries.mean(0)
    found = nf.nearest(nf.asarray(data, (333, -1)), queries, 150, "euclidean")[1].compute()
    np.testing.assert_array_equal(found, all_scores(data, queries, "euclidean").argsort(stable=True)[:, :150])


@pytest.mark.parametrize("metric", METRICS)
def test_every_value_rounds_the_same_way_in_the_screen(metric, backend):
    """Equal values have equal errors, which is as near to the bound as rounding comes."""
    rng = np.random.default_rng(14)
    data, queries = (1 + 2e-3 * rng.standard_normal((n, 1)) * (np.arange(300) % 2) for n in (2100, 70))
    data[::2] *= -1
    check(data, queries, 3, metric)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs x86-64 code")
def test_the_screen_with_narrow_registers(monkeypatch):
    baseline = jit.Compiler("x86-64", "")
    monkeypatch.setattr(jit, "compiler", lambda: baseline)
    rng = np.random.default_rng(15)
    check(rng.random((301, 37), "f4"), rng.random((70, 37), "f4"), 5, "euclidean")


def test_tasks_change_no_bit_and_a_step_of_k_means_takes_one_read():
    rng = np.random.default_rng(10)
    values, centres = rng.standard_normal((3000, 16)), rng.standard_normal((20, 16))
    x = nf.asarray(values, (100, -1))
    whole = nf.compute(*nf.nearest(x, centres, 5))
    with nf.options(element_threshold=50_000):
        np.testing.assert_array_equal(nf.compute(*nf.nearest(x, centres, 5)), whole)
    means = x.groupby(nf.nearest(centres, x, 1, "euclidean")[1][:, 0], groups=20).mean()
    labels = all_scores(centres, values, "euclidean").argmin(1)
    np.testing.assert_allclose(means.compute(), [values[labels == n].mean(0) for n in range(20)])
    assert len(means.explain(backend="numpy").passes) == 1


def test_on_a_cluster(client):
    rng = np.random.default_rng(11)
    with nf.options(element_threshold=50_000):
        check(rng.random((900, 12), "f4"), rng.random((20, 12), "f4"), 3, "cosine", (100, -1))


def test_bad_arguments():
    data = nf.ones((5, 3))
    for error, text, given in [
        (ValueError, "metric must be", (data, np.ones(3), 1, "l2")),
        (ValueError, "rows of a matrix", (data[0], np.ones(3))),
        (ValueError, "last axis must too", (data, np.ones((3, 1)), 1)),
        (ValueError, "from 0 to 5", (data, np.ones(3))),
        (TypeError, "real numbers", (data, np.ones(3) * 1j, 1, "dot")),
    ]:
        with pytest.raises(error, match=text):
            nf.nearest(*given)
