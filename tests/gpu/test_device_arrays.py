"""CuPy arrays as sources and as targets."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from reductions.oracles import BF16

import ndfold as nf
from ndfold.array import expression
from ndfold.devices import may_overlap, on_device

DATA = np.random.default_rng(0).integers(-100, 100, (37, 53))
VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.transpose(),
    "strided": lambda a: a[::-2, 1::3],
    "misaligned": lambda a: a.reshape(-1)[1:-3].reshape(19, 103),
}


@pytest.fixture(params=["cuda", "cupy", "llvm", "numpy"])
def any_backend(request, cupy):
    with nf.options(backend=request.param, element_threshold=500):
        yield


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["float16", BF16, "float32"], ids=str)
def test_views_as_sources(cupy, any_backend, view, dtype):
    data, x = VIEWS[view](DATA), nf.asarray(VIEWS[view](cupy.asarray(DATA.astype(dtype))), chunks=(10, -1))
    rows, columns, negated = nf.compute(x.sum(axis=1), x.max(axis=0), -x)
    assert_array_equal(rows, data.sum(axis=1).astype("f4"), strict=True)
    assert_array_equal(columns, data.max(axis=0).astype(dtype), strict=True)
    assert_array_equal(negated, (-data).astype(dtype), strict=True)


@pytest.mark.parametrize("view", VIEWS)
def test_views_as_targets(cupy, any_backend, view):
    want = DATA.astype("f4")
    z, values = cupy.asarray(want), np.arange(VIEWS[view](want).size, dtype="f4")
    values, target = values.reshape(VIEWS[view](want).shape), VIEWS[view](z)
    assert nf.add(nf.asarray(values, chunks=(10, -1)), 1, out=target) is target
    VIEWS[view](want)[...] = values + 1
    with cupy.cuda.Stream(non_blocking=True):  # which waits for no other
        assert_array_equal(z.get(), want)


@pytest.mark.parametrize(
    ("source", "target"),
    [(np.s_[:-1], np.s_[1:]), (np.s_[::-1], np.s_[:]), (np.s_[:300], np.s_[5:1205:4])],
    ids=["shifted", "reversed", "spread"],
)
def test_a_store_over_its_own_source(cupy, any_backend, source, target):
    want = np.arange(2000.0)
    z = cupy.asarray(want)
    nf.store(nf.asarray(z[source], chunks=256) * 2, z[target])
    want[target] = want[source] * 2
    assert_array_equal(z.get(), want)


def test_overlap_is_judged_as_numpy_judges_it(cupy):
    host = np.zeros((6, 8))
    device = cupy.asarray(host)
    keys = [np.s_[:3], np.s_[3:], np.s_[2::-1, ::-1], np.s_[:2:-1], np.s_[2, 7:], np.s_[3, :1], np.s_[4:4]]
    for a in keys:
        assert not may_overlap(device[a], host)
        for b in keys:
            assert may_overlap(device[a], device[b]) == np.may_share_memory(host[a], host[b]), (a, b)


def test_rank_zero_keeps_the_sign_of_a_zero(cupy, any_backend):
    z = cupy.asarray(np.array(5.0))
    assert nf.asarray(z).sum().compute() == 5
    nf.store(nf.asarray(z) * -0.0, z)
    assert z.get().tobytes() == np.float64(-0.0).tobytes()


def test_a_source_that_another_stream_is_still_writing(cupy, any_backend):
    z = cupy.asarray(np.zeros(1000), blocking=True)
    with cupy.cuda.Stream(non_blocking=True):
        z += 1
        assert nf.asarray(z).sum().compute() == 1000


def test_assignments_and_mixed_sources(cupy, any_backend):
    want, x = DATA.astype("f8"), nf.asarray(cupy.asarray(DATA.astype("f8")), chunks=16)
    x[3:20:2, 5:] += nf.asarray(cupy.asarray(np.arange(48.0))) + np.ones(48)
    want[3:20:2, 5:] += np.arange(48.0) + 1
    assert_array_equal(x.compute(), want)


def test_subnormals_are_kept(cupy, backend):
    units = np.arange(1, 200, dtype="u4")
    x = nf.asarray(cupy.asarray(units.view("f4")))
    results = nf.compute(x.sum(), x.max(), x.min(), x.mean(), (x * 3).sum())
    assert [result.view("u4") for result in results] == [units.sum(), 199, 1, 100, 3 * units.sum()]


def test_persist_gives_a_device_array(cupy, backend):
    kept = (nf.asarray(DATA) * 2).persist()
    assert on_device(expression(kept).attr.values)
    assert_array_equal(kept.sum(axis=0).compute(), 2 * DATA.sum(axis=0))


def test_a_device_array_is_saved(cupy, backend, tmp_path):
    nf.save(nf.asarray(cupy.asarray(DATA), chunks=16).T + 1, tmp_path / "x.npy")
    assert_array_equal(np.load(tmp_path / "x.npy"), DATA.T + 1)
