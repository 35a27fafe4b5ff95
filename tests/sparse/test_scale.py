"""Time and memory follow the stored values, on shapes that could never be densified."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.backends.workspace import WORKSPACE
from ndfold.monitoring import meter
from ndfold.runtime.budgets import worker_budget
from ndfold.sparse import planning
from ndfold.storage.sparse.sources import Ordered
from tests.sparse.mirrors import assert_same, never_densified, scattered

SIDE = 10**6
U = np.linspace(1, 2, SIDE)


def normalised(s):
    total = s.sum(axis=1, keepdims=True)
    return s / nf.where(total == 0, 1, total)


def centred_norms(m):
    return np.sqrt((m * m).sum(axis=1) - m.sum(axis=1) ** 2 / SIDE)


# Each with its equal in SciPy.
PROGRAMS = {
    "row variance": (lambda s: s.var(axis=1), lambda m: centred_norms(m) ** 2 / SIDE),
    "row argmax": (lambda s: s.argmax(axis=1) > 0, lambda m: m.max(axis=1).toarray() > m[:, 0].toarray()),
    "column sums": (lambda s: s.sum(axis=0), lambda m: m.sum(axis=0)),
    "symmetric": (lambda s: (s + s.T).sum(axis=1), lambda m: (m + m.T).sum(axis=1)),
    "scaled": (lambda s: (s * U[:, None] * U).sum(axis=1), lambda m: U * (m @ U)),
    "centred": (lambda s: (s - s.mean(axis=1, keepdims=True)).norm2(axis=1), centred_norms),
    "normalised": (lambda s: normalised(s).sum(), lambda m: np.float64(np.count_nonzero(m.sum(axis=1)))),
    "vector product": (lambda s: s @ U, lambda m: m @ U),
    "matrix product": (lambda s: s @ U[:, None].repeat(2, 1), lambda m: m @ U[:, None].repeat(2, 1)),
}


@pytest.fixture(scope="module")
def large():
    rng, count = np.random.default_rng(0), 600_000
    made = scipy.sparse.csr_array((0.5 + rng.random(count), rng.integers(0, SIDE, (2, count))), (SIDE, SIDE))
    return nf.asarray(made), made


def computed_with_peak(lazy):
    WORKSPACE.release()  # so that the arena is counted
    tracemalloc.start()
    try:
        return lazy.compute(scheduler="sync"), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", PROGRAMS)
def test_common_programs_stay_under_the_explained_memory(large, name):
    lazy, reference = (program(x) for program, x in zip(PROGRAMS[name], large, strict=True))
    with nf.options(threads=1), never_densified():
        explained = lazy.explain()
        result, peak = computed_with_peak(lazy)
    assert_same(result, reference)
    assert "densifies" not in str(explained)
    assert peak <= explained.peak_memory < 256 * 2**20


def test_common_programs_fit_a_worker_of_400_mib(client, backend, large):
    if backend in ("cuda", "cupy"):
        pytest.skip("a worker for a GPU is larger, since it also holds pinned buffers")
    s = large[0]
    programs = {name: [program(s)] for name, (program, _) in PROGRAMS.items()}
    for name, lazy in (programs | {"describe": [s.min(), s.std(), s.norm2(), s.entropy()]}).items():
        with nf.options(memory_limit=worker_budget(400 * 2**20)):
            explained = nf.explain(*lazy)
        assert explained.refusal is None, name
        assert explained.peak_memory <= explained.memory_limit, name


def test_a_few_very_full_rows_are_shared_among_tasks():
    columns = np.arange(20_000) * 50
    s = nf.coo(1.0, np.stack([columns % 100 * 7, columns], axis=1), (SIDE, SIDE), chunks=1000)
    before = meter.snapshot()["tasks"]
    assert_same(s[: 51 * 7].sum(axis=1).compute()[::350], [10_000.0, 10_000.0])
    assert meter.snapshot()["tasks"] - before >= 20
    assert s.sum(axis=1).explain().passes[0].tasks == 20


def test_a_shape_past_int64(backend):
    side = 2**40
    s = nf.coo([3.0, -4.0], [[side - 1, 0, 5], [1, side - 1, 2]], (side,) * 3)
    with never_densified():
        results = nf.compute(s.sum(), s.norm2(), s.min(), s.mean(), s.var(), s.logsumexp(), s.count_nonzero())
        size = float(side) ** 3
        np.testing.assert_allclose(results, [-1, 5, -4, -1 / size, 25 / size, np.log(size), 2], rtol=1e-14)
        assert s.max(axis=2).sum().compute() == 3
        assert (s + s.transpose((2, 1, 0))).nnz == 4
        assert s[1, :, 2].argmin().compute() == side - 1
    assert s[-1, 0, 5].compute() == 3
    assert "densifies" not in str(s.max(axis=2).sum().explain())
    with pytest.raises(OverflowError, match="does not fit int64"):
        s.argmax().compute()
    with pytest.raises(OverflowError, match="does not fit int64"):
        (s.astype(int) + 1).sum().compute()


def test_rows_too_many_to_list_are_normalised():
    s, values, indices = scattered(np.random.default_rng(1), (10**12, 10**12), 50)
    with never_densified():
        scaled = normalised(s + s[:, ::-1]).to_scipy()
    assert_same(scaled.data, np.full(2 * len(values), 0.5))
    assert_same(scaled.coords[0], indices[:, 0].repeat(2))


def test_a_reduction_too_large_to_list_is_sparse(tmp_path):
    s = nf.coo([1.0, 2.0, 4.0], [[5, 0, 9], [5, 1, 9], [7, 1, 0]], (10**12, 2, 10**12))
    modes = s.sum(axis=1)
    assert (modes.is_sparse, modes.nnz, s.sum(axis=(0, 2)).is_sparse) == (True, 2, False)
    nf.save(modes.max(axis=1) * 2, tmp_path / "x.zarr")
    assert_same(nf.open(tmp_path / "x.zarr")[4:9].compute(), [0.0, 6, 0, 8, 0])


def test_densifying_that_only_the_data_shows_is_announced(monkeypatch):
    monkeypatch.setattr(planning, "LARGEST_CHECK", 5)
    s = nf.coo([1.0], [[0, 1]], (3, 3))
    with pytest.warns(UserWarning, match=r"max has to visit every element of sparse \(3, 3\)"):
        assert np.isnan((s / s.sum(axis=1, keepdims=True)).max().compute())


def test_each_page_is_read_once(monkeypatch):
    s, pages, read = (
        scattered(np.random.default_rng(3), (90, 90), 500, chunks=50)[0],
        [],
        Ordered.page_entries,
    )
    monkeypatch.setattr(Ordered, "page_entries", lambda self, page: pages.append(page) or read(self, page))
    s.sum(axis=1).compute()
    assert sorted(pages) == list(range(10))


def test_a_result_too_large_is_refused():
    s = scattered(np.random.default_rng(2), (10**7, 10**7), 5)[0]
    for lazy in (s, s + 1, s @ s.T):
        with pytest.raises(nf.MemoryLimitError):
            lazy.compute()


def test_explain_reads_nothing_and_says_what_densifies(no_compute, large):
    s = large[0][:1000, :1000]
    assert "sorted first" in str(s.argmax(axis=0).explain())
    assert "sorted first" not in str(s.sum(axis=0).explain())
    assert "sorted first" not in str(s.sum(axis=1).explain())
    assert "densifies a sparse array" in str((s + U[:1000]).max().explain())


def test_explain_gives_the_refusal(large):
    with nf.options(memory_limit="9MiB"):
        refusal = large[0].var().explain().refusal
        with pytest.raises(nf.MemoryLimitError, match="memory_limit is 9") as raised:
            large[0].var().compute()
    assert refusal == str(raised.value)


@pytest.mark.parametrize("dense", [True, False])
def test_a_cosine_search_follows_the_stored_values(dense):
    s = nf.coo([3.0, 4.0, 1e200], [[0, 0], [0, 9], [5, 9]], (SIDE, SIDE))
    query = (np.arange(SIDE) == 9) * 2e200 if dense else s[5]
    got = nf.compute(nf.cosine_similarity(s, query, axis=1), nf.cosine_distance(query, s, axis=-1))
    expected = np.full(SIDE, np.nan)
    expected[[0, 5]] = 0.8, 1
    np.testing.assert_allclose(got, [expected, 1 - expected], atol=1e-15)


def test_a_long_chain_of_products_stays_under_the_explained_memory(large):
    v, expected = nf.asarray(U), U
    for _ in range(16):
        v, expected = large[0] @ v, large[1] @ expected
    explained = v.explain(scheduler="sync")
    result, peak = computed_with_peak(v)
    assert_same(result, expected)
    assert peak <= explained.peak_memory < 16 * U.nbytes
