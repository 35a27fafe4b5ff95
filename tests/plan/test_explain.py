"""`explain` is true of random programs: what they read, and the memory that they take."""

import os

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from scipy.ndimage import maximum_filter1d

import ndfold as nf
from tests.plan.measuring import FORMATS, measured, needs_io_counters, write_all, write_sparse

pytestmark = needs_io_counters
VALUES = np.random.default_rng(0).random((2048, 1536), "f4")
SEEDS = range(int(os.environ.get("NDFOLD_TEST_PROGRAMS", 40)))
KEPT_SEEDS = 194, 419  # a workspace that is idle during a shared read, and spilled pieces that cut rows
KEPT_FORM_SEED = 108  # chunks that a read takes whole, which push no other out of the cache
SLACK = 2**16  # in bytes, for a file's headers


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("explain"), VALUES)


def random_step(rng, shape):
    """A function of a matrix and its namespace, for NumPy and ndfold alike."""
    axis, (rows, columns) = int(rng.integers(2)), shape
    n = shape[axis]

    def along(key):
        return (slice(None), key) if axis else (key,)

    start, step, shift = int(rng.integers(n // 4 + 1)), int(rng.choice([1, 1, 2, 7, -1])), min(3, n - 1)
    positions = rng.integers(0, n, max(n // int(rng.choice([2, 30])), 1))
    mask = (rng.random(n) < rng.choice([0.1, 0.6])) | (np.arange(n) == 0)
    return [
        lambda x, xp: x[along(slice(start, None))][along(slice(None, None, step))],
        lambda x, xp: x[along(slice(shift, None))] + x[along(slice(None, n - shift))],
        lambda x, xp: x[along(slice(n // 2, None))] * x[along(slice(n - n // 2))],
        lambda x, xp: x[along(positions)],
        lambda x, xp: x[along(mask)],
        lambda x, xp: x - x.mean(axis=axis, keepdims=True),
        lambda x, xp: x * x[along(slice(1))],
        lambda x, xp: xp.concat([x[along(slice(start, None))] * 2, x[along(slice(start))]], axis=axis),
        lambda x, xp: (x + 1).reshape(columns, rows),
        lambda x, xp: x.T,
        lambda x, xp: xp.sqrt(abs(x)),
    ][rng.integers(11)]


def random_form(rng, shape):
    """Like `random_step`, for groups, windows and prefixes."""
    axis = int(rng.integers(2))
    n = shape[axis]
    window, count = (min(int(rng.choice(each)), n) for each in ([2, 30, 300], [2, 50, 700]))
    labels = rng.choice([np.arange(n) % count, np.arange(n) * count // n, rng.permutation(n) % count])

    def rolling(x, xp):
        if xp is nf:
            return x.rolling(window, axis, min_count=1).max()
        return maximum_filter1d(x, window, axis, mode="nearest", origin=(window - 1) // 2)

    def anomaly(x, xp):
        if xp is nf:
            return x - x.groupby(labels, axis).mean()[(slice(None),) * axis + (labels,)]
        return x - np.stack([x.compress(labels == k, axis).mean(axis) for k in range(count)], axis).take(
            labels, axis
        )

    return [rolling, anomaly, lambda x, xp: xp.cumsum(x, axis=axis) / n][rng.integers(3)]


def assert_close(result, expected):
    """Each float32 step rounds, and a sum adds up those errors."""
    np.testing.assert_allclose(result, expected, rtol=1e-3, atol=2e-3 + 1e-7 * VALUES.size / result.size)


def random_program(rng, x, has_forms=False):
    """A few siblings, each with its value from NumPy."""
    for _ in range(rng.choice([1, 1, 2, 4])):
        lazy, values = x, VALUES.astype("f8")
        kinds = [random_step] * rng.integers(2 if has_forms else 4) + [random_form] * has_forms
        for kind in rng.permutation(kinds) if has_forms else kinds:
            step = kind(rng, lazy.shape)
            lazy, values = step(lazy, nf), step(values, np)
        name, axis = rng.choice(["sum", "max", "var", ""]), [None, 0, 1][rng.integers(3)]
        yield [getattr(each, name)(axis=axis) if name else each for each in (lazy, values)]


@pytest.mark.parametrize(
    ("seed", "has_forms"),
    [
        *((n, False) for n in sorted({*SEEDS, *KEPT_SEEDS})),
        *((n, True) for n in (*SEEDS[::3], KEPT_FORM_SEED)),
    ],
)
def test_reads_and_memory_are_as_explained(files, seed, has_forms):
    rng = np.random.default_rng(seed)
    lazy, expected = zip(*random_program(rng, files[FORMATS[seed % len(FORMATS)]], has_forms), strict=True)
    with nf.options(
        memory_limit=rng.choice(["100MiB", "1GiB"]), element_threshold=int(rng.choice([2**19, 2**30]))
    ):
        explained = nf.explain(*lazy, scheduler="sync")
        if explained.refusal:
            with pytest.raises(nf.MemoryLimitError):
                nf.compute(*lazy, scheduler="sync")
            return
        results, read, peak = measured(*lazy, scheduler="sync")
    for result, values in zip(results, expected, strict=True):
        assert_close(result, values)
    assert explained.bytes_read == pytest.approx(read, rel=0.1, abs=SLACK)
    assert peak <= explained.peak_memory <= explained.memory_limit


@pytest.fixture(scope="module")
def matrices(tmp_path_factory):
    """Two sparse files, and their values."""
    folder, rng = tmp_path_factory.mktemp("sparse"), np.random.default_rng(0)
    values = [np.where(rng.random((1200, 1200)) < density, rng.random(1200), 0) for density in (0.08, 0.05)]
    coo = map(scipy.sparse.coo_array, values)
    return [write_sparse(folder / f"{n}.zarr", each, 2**13) for n, each in enumerate(coo)], values


def random_sparse_step(rng, n):
    """A function of a square matrix, and of another that is at least as large."""
    start, step, weights = int(rng.integers(n // 2)), int(rng.choice([1, 1, 3, -1])), rng.random(n)
    return [
        lambda x, y: x[start:, start:][::step, ::step],
        lambda x, y: x.T,
        lambda x, y: x + x.T,
        lambda x, y: x + y[:n, :n],
        lambda x, y: x * y[start, :n],
        lambda x, y: x * weights,
        lambda x, y: x - x.mean(axis=1, keepdims=True),
        lambda x, y: x + weights,
        lambda x, y: abs(x),
    ][rng.integers(9)]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 3])
def test_sparse_reads_and_memory_are_as_explained(matrices, seed):
    rng = np.random.default_rng([seed, 2])
    (lazy, other), (values, other_values) = matrices
    for _ in range(rng.integers(1, 4)):
        step = random_sparse_step(rng, len(values))
        lazy, values = step(lazy, other), step(values, other_values)
    name, axis, matrix = rng.choice(["sum", "var", "@", ""]), [None, 0, 1][rng.integers(3)], values[:, :3]
    lazy, values = (
        x @ matrix if name == "@" else getattr(x, name)(axis=axis) if name else x for x in (lazy, values)
    )
    explained = lazy.explain(scheduler="sync")
    [result], read, peak = measured(lazy, scheduler="sync")
    assert_close(result, values)
    assert explained.bytes_read == pytest.approx(read, rel=0.1, abs=SLACK)
    assert peak <= explained.peak_memory


@pytest.mark.parametrize(("name", "limit"), [("s.mtx", "1GiB"), ("s.npz", "1GiB"), ("s.npz", "12MiB")])
def test_sorting_a_file_is_explained(matrices, name, limit, tmp_path):
    path, matrix = tmp_path / name, scipy.sparse.coo_array(matrices[1][0])
    scipy.io.mmwrite(path, matrix) if name == "s.mtx" else scipy.sparse.save_npz(path, matrix, False)
    lazy, rehearsal = (nf.open(path).sum(axis=1) for _ in range(2))
    with nf.options(memory_limit=limit):
        explained = lazy.explain(scheduler="sync")
        _, read, peak = measured(lazy, rehearsal=[rehearsal], scheduler="sync")
    assert explained.bytes_read == pytest.approx(read, rel=0.1)
    assert peak <= explained.peak_memory
    assert "sorting" in str(explained) and "sorting" not in str(lazy.explain())


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_random_programs_are_saved_whole(files, seed, tmp_path):
    rng = np.random.default_rng([seed, 1])
    lazy, expected = zip(*random_program(rng, files[FORMATS[seed % len(FORMATS)]]), strict=True)
    arrays = {f"a{n}": each for n, each in enumerate(lazy)}
    chunks = {name: (-1, 16)[: each.ndim] for name, each in arrays.items()}
    nf.save(arrays, tmp_path / "out.zarr", chunks=chunks)
    for name, values in zip(arrays, expected, strict=True):
        assert_close(nf.open(tmp_path / "out.zarr", name=name).compute(), values)


@pytest.mark.parametrize("name", FORMATS)
def test_a_stage_with_many_small_blocks(files, name, monkeypatch):
    x = nf.asarray(
        files[name], chunks=(32, 96) if "tiles" in name else (128, 32) if name == "f.npy" else (2, -1)
    )
    lazy = (x[1:] - x[:-1]).max(axis=1)
    monkeypatch.setattr("ndfold.plan.sharing.SMALLEST_SOURCE", 2**40)
    explained, (_, read, _) = lazy.explain(scheduler="sync"), measured(lazy, scheduler="sync")
    assert explained.bytes_read == pytest.approx(read, rel=0.1)


@pytest.mark.parametrize("key", [np.s_[::50], np.s_[:100], np.s_[:, :100]], ids=["steps", "rows", "columns"])
def test_what_is_read_for_dask_array_is_counted(files, key):
    with nf.options(memory_limit="64MiB"):
        lazy = nf.fft.fft(files["c.npy"], axis=1)[key]
        explained, (_, read, _) = lazy.explain(), measured(lazy)
    assert explained.bytes_read == pytest.approx(read, rel=0.1)


def test_the_kernels_beneath_a_reshape_and_a_join_are_shown(files):
    x = files["c.npy"]
    for lazy in nf.concat([nf.sqrt(x), x]), nf.sqrt(x * x[::-1]).reshape(-1, 48):
        assert "sqrt" in "".join(lazy.sum().explain(backend="llvm", source=True).source)
