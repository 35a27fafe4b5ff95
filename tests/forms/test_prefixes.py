"""What is particular to prefixes: long axes, accuracy, and filling."""

import math

import numpy as np
import pytest

import ndfold as nf
from ndfold.forms import monoids


@pytest.mark.parametrize(("shape", "axis"), [((5_000_001,), 0), ((1500, 1100), 0), ((19, 70_000), 1)])
def test_long_axes(tmp_path, shape, axis):
    x = np.random.default_rng(0).integers(-99, 100, shape, "i2")
    np.save(tmp_path / "x.npy", x)
    lazy = nf.open(tmp_path / "x.npy")
    sums, peaks = nf.compute(lazy.cumsum(axis), lazy.cumulative(axis).max())
    np.testing.assert_array_equal(sums, x.cumsum(axis), strict=True)
    np.testing.assert_array_equal(peaks, np.maximum.accumulate(x, axis), strict=True)
    assert not lazy.cumsum(axis).explain().delegated


@pytest.mark.parametrize("chunks", [None, 7])
def test_a_running_sum_has_the_accuracy_of_a_sum(backend, chunks):
    x = np.array([1, 1e17, -1e17, 1, 1e308, 1e308, -1e308, -1e308] * 9)
    wanted = [math.fsum(x[:n] / 4) * 4 for n in range(1, len(x) + 1)]
    np.testing.assert_allclose(nf.asarray(x, chunks=chunks).cumsum().compute()[:4], [1, 1e17, 1, 2], rtol=0)
    np.testing.assert_array_equal(np.isinf(nf.asarray(x, chunks=chunks).cumsum().compute()), np.isinf(wanted))
    product = nf.asarray([2.0**900, 2.0**900, 2.0**-900, 2.0**-900] * 5, chunks=chunks).cumprod().compute()
    np.testing.assert_array_equal(product[:4], product[-4:])
    np.testing.assert_array_equal(product[:4], [2.0**900, np.inf, 2.0**900, 1])


def test_float32_does_not_stall():
    assert nf.ones(2**25, "float32").cumsum()[-1].compute() == 2**25


@pytest.mark.parametrize("chunks", [None, 4])
def test_only_the_array_itself_can_overflow(backend, chunks):
    x = nf.asarray([0] * 8 + [2**62], chunks=chunks)
    assert x.cumsum().compute()[-1] == 2**62
    with pytest.raises(OverflowError):
        nf.concat([x, x]).cumsum().compute()


def test_a_slice_too_long_for_one_tile_merges_declared_states(monkeypatch):
    monkeypatch.setattr(monoids, "LARGEST_TILE", 4)
    x = np.arange(30) * 2**55
    lazy = nf.asarray(x, chunks=8)
    np.testing.assert_array_equal(lazy[:20].cumsum().compute(), x[:20].cumsum())
    np.testing.assert_allclose(lazy.cumulative().mean().compute(), x.cumsum(dtype=float) / np.arange(1, 31))


def filled(x, limit):
    result = x.copy()
    for i, j in np.argwhere(x != x):
        near = [v for v in x[max(i - (len(x) if limit is None else limit), 0) : i, j] if v == v]
        result[i, j] = near[-1] if near else np.nan
    return result


@pytest.mark.parametrize("dtype", ["f2", "f4", "c16"])
@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("chunks", [None, 8])
def test_filling(backend, dtype, limit, chunks):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(70, 9)) * (1 + 2j if dtype == "c16" else 1)).astype(dtype)
    x[rng.random(x.shape) < 0.6], x[20:50, 0], x[3, 3] = np.nan, np.nan, -np.inf
    lazy, across = nf.asarray(x, chunks=chunks), nf.asarray(x.T.copy(), chunks=chunks)
    forward, backward = nf.compute(nf.ffill(lazy, limit=limit), nf.bfill(across, 1, limit))
    np.testing.assert_array_equal(forward, filled(x, limit), strict=True)
    np.testing.assert_array_equal(backward.T, filled(x[::-1], limit)[::-1], strict=True)


def test_integers_have_nothing_to_fill():
    np.testing.assert_array_equal(nf.ffill([3, 0, 1]).compute(), [3, 0, 1], strict=True)


@pytest.mark.parametrize("step", [3, -7, 1000, 2**16 + 1])
def test_every_so_many_prefixes_of_a_long_axis(backend, step):
    values = np.random.default_rng(0).integers(-9, 9, (1_200_000 if backend == "llvm" else 70_000, 2))
    for given in values, values[:, 0]:
        got = nf.asarray(given).cumsum(0)[5:][::step].compute()
        np.testing.assert_array_equal(got, given.cumsum(0)[5:][::step])
