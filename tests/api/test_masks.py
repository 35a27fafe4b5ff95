"""Selecting by a large mask, which is counted in runs, against NumPy."""

import pickle

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.array import indexing
from ndfold.execution import masks
from ndfold.ir.ops import Op
from ndfold.ir.rewriting import nodes
from ndfold.stages import compress
from tests.plan.measuring import measured, needs_io_counters, write_all

DATA = np.random.default_rng(0).integers(100, size=(12, 50, 40)).astype("f4")
DATA[3:9] = 0  # a long gap
SELECTIONS = {
    "every axis": lambda x: x[x > 50],
    "nearly all": lambda x: x[x < 99],
    "few": lambda x: x[x > 97],
    "none": lambda x: x[x < 0],
    "rows": lambda x: x[x[:, :, 0] > 20],
    "last axes": lambda x: x[:, x[0] > 30],
    "middle axis": lambda x: x[::-1, x[0, :, 0] > 30, 3:],
    "beside an integer": lambda x: x[2, :, x[0, 0] > 30],
    "transposed": lambda x: x.T[x.T > 50],
    "formulas": lambda x: (x * 2)[(x > x.mean()) & (x[::-1] < x.max(axis=2, keepdims=True))],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], x.shape)[x > 50],
    "twice": lambda x: (y := x[x > 20])[y < 70],
    "numpy mask": lambda x: x[DATA % 3 == 1],
    "compress": lambda x: np.compress(x[0, :45, 0] > 30, x, axis=1),
    "extract": lambda x: np.extract(x % 3, x),
}


@pytest.fixture
def small(monkeypatch):
    """Small arrays have many runs and windows, and their masks are not kept."""
    monkeypatch.setattr(indexing, "SMALL_MASK", 0)
    monkeypatch.setattr(masks, "RUN", 64)
    monkeypatch.setattr(masks, "LARGEST_KEPT", 64)
    monkeypatch.setattr(compress, "WINDOW", 1500)
    monkeypatch.setattr(compress, "BATCH", 700)
    monkeypatch.setattr(compress, "SHORT_GAP", 200)


@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_and_their_slices_equal_numpys(name, small):
    want = SELECTIONS[name](DATA)
    with nf.options(backend="numpy"):
        got = SELECTIONS[name](nf.asarray(np.asfortranarray(DATA) if len(name) % 2 else DATA))
        for key in np.s_[...], np.s_[5::-2], np.s_[1::3], np.s_[::701], np.s_[..., -7:]:
            assert_array_equal(got[key].compute(), want[key], strict=True)


def test_a_selection_is_an_array_like_any_other(backend, small):
    x, want = nf.asarray(DATA, chunks=(5, 20, 40)), DATA[DATA > 50]
    got = pickle.loads(pickle.dumps(x[x > 50]))
    assert any(each.op is Op.COMPRESS for each in nodes(got._expr))
    assert nf.compute(got.sum(), got.argmax(), got.median()) == (want.sum(), want.argmax(), np.median(want))
    assert_array_equal(got.to_dask(1000).compute(), want)
    assert_array_equal(nf.concat([got[1:] - got[:-1], got]), np.r_[np.diff(want), want])


@pytest.mark.parametrize("dtype", ["?", ">i4", "c16"])
def test_other_dtypes(dtype, small):
    values = DATA.astype(dtype)
    assert_array_equal(nf.asarray(values)[DATA % 3 == 1][1::2].compute(), values[DATA % 3 == 1][1::2])


def test_a_small_selection_from_a_large_array_is_shared_out():
    x = nf.arange(2**25, dtype="i4")
    assert x[x & 1023 == 0].explain().passes[0].tasks > 1


def test_no_positions_are_held():
    x = nf.arange(6_000_000, dtype="i4")
    with nf.options(memory_limit="40MiB"):
        assert x[x & 3 != 0].sum().compute() == 3 * 6_000_000**2 // 8


def test_rows_that_lie_far_apart_are_read_alone(tmp_path):
    np.save(tmp_path / "x.npy", values := np.arange(2**21, dtype="i4").reshape(-1, 16))
    chosen = nf.open(tmp_path / "x.npy")[nf.arange(2**17) % 5000 == 7]
    assert chosen.explain().bytes_read < values.nbytes / 100
    assert_array_equal(chosen.compute(), values[7::5000])


def test_a_mask_that_changed_after_it_was_counted_is_an_error(small):
    x = nf.asarray(values := DATA.copy())
    chosen = x[x > 50]
    values[0] = 99
    with pytest.raises(nf.SourceChangedError, match="when it was counted"):
        chosen.compute()


def test_a_random_dask_array_has_one_value_for_the_count_and_the_selection(small):
    x = nf.asarray(da.ones(5000, chunks=1000).map_blocks(lambda b: np.random.default_rng().random(len(b))))
    assert x[x > 0.5].min().compute() > 0.5


@needs_io_counters
@pytest.mark.parametrize("name", ["c.npy", "f.npy", "tiles.zarr"])
def test_reads_and_memory_are_as_explained(name, tmp_path, monkeypatch):
    monkeypatch.setattr(masks, "LARGEST_KEPT", 0)
    values = np.random.default_rng(2).random((2048, 2048), "f4")
    x = write_all(tmp_path, values)[name]
    total = x[x > 0.3].max()
    plan, ([found], read, peak) = total.explain(), measured(total)
    assert found == values.max() and peak <= plan.peak_memory
    assert read == pytest.approx(plan.bytes_read, rel=0.05) and read < 1.2 * values.nbytes


def test_on_a_cluster(client, monkeypatch):
    monkeypatch.setattr(masks, "LARGEST_KEPT", 0)
    values = np.random.default_rng(1).random((600, 1000))
    for x in nf.asarray(values), nf.asarray(da.from_array(values, (200, 500))):
        with nf.options(element_threshold=2**16):
            assert_array_equal(x[x > 0.9].compute(), values[values > 0.9])


IN_PLACE = {
    "a mean": lambda x: x[x > 50].mean(),
    "a formula": lambda x: ((x[x > 50] - x[x > 50].mean()) ** 2).sum(keepdims=True),
    "columns": lambda x: (x[x[:, :, 0] > 20] * DATA[0, 0]).min(axis=0),
    "beside NaN": lambda x: np.nanstd(np.sqrt(x - 9)[x < 70]),
    "beside infinities": lambda x: (1 / x)[x != 0].sum(),
    "two selections": lambda x: (x[x > 50] * x[::-1][x > 50]).max(),
}
GATHERED = {
    "positions": lambda x: x[x > 50].argmin(),
    "a median": lambda x: np.median(x[x > 50]),
    "rows": lambda x: x[x[:, :, 0] > 20].sum(axis=1),
    "another mask": lambda x: (x[x > 50] * x[::-1][x[::-1] > 50]).sum(),
    "beside a vector": lambda x: ((y := x[x > 50]) * np.arange(len(y))).sum(),
    "a mask that may round": lambda x: x[np.log1p(x) > 3].sum(),
    "a power that may raise": lambda x: (2 ** (x.astype(int) - 95)[x > 94]).sum(),
    "long gaps": lambda x: x[(x > 50) & (np.arange(12) < 2)[:, None, None]].sum(),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", IN_PLACE | GATHERED)
def test_a_reduction_gathers_only_if_it_must(small, name):
    data, job = np.where(DATA == 0, DATA[:, ::-1][[0, 1, 2] * 4], DATA), (IN_PLACE | GATHERED)[name]
    lazy = job(nf.asarray(data))
    np.testing.assert_allclose(lazy.compute(), job(data), rtol=1e-6, strict=True)
    assert any(x.op is Op.COMPRESS for x in nodes(lazy._expr)) == (name in GATHERED)
