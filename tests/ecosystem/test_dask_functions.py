"""Code written for dask.array gives the same results when only the line that opens the data changes."""

import pickle
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.special
import zarr

import ndfold as nf

VALUES = np.random.default_rng(0).normal(size=(12, 10))


@pytest.fixture
def both(tmp_path):
    zarr.create_array(path := tmp_path / "z.zarr", data=VALUES, chunks=(5, 4))
    with nf.options(backend="numpy"), dask.config.set(scheduler="sync"):
        yield nf.open(path), da.from_zarr(path)


def centred(block):
    return block - block.mean(0)


@pytest.mark.parametrize(
    "program",
    [
        *("z", "z.T * 2", "z - z.mean(0)", "z[:, 3]", "z.rechunk({0: -1})", "z.rechunk(7).rechunk({-1: 3})"),
        *("abs(z.rechunk((-1, None))) + 1", "z.rechunk(((1, 7, 4), 6)).T", "z.rechunk('auto')"),
        *("z[3:]", "z[1:11:3, ::-1]", "z[10:0:-4, 5:]", "np.concatenate([z[3:], z])", "z[4:6].T + 1"),
        *("z.rechunk(-1).map_blocks(abs)", "z.rechunk(((1, 7, 4), 6)).map_blocks(abs)"),
    ],
)
def test_chunks_are_those_of_dask_array(program, both):
    ours, theirs = (eval(program, {"z": z, "np": np}) for z in both)
    assert ours.chunks == ours.to_dask().chunks == pickle.loads(pickle.dumps(ours)).chunks == theirs.chunks
    assert (ours.numblocks, ours.chunksize) == (theirs.numblocks, theirs.chunksize)
    got, wanted = (x.map_blocks(centred, dtype=float).compute() for x in (ours, theirs))
    np.testing.assert_allclose(got, wanted, atol=1e-14)


def test_chunks_given_on_opening_and_chunks_that_we_choose():
    assert (nf.asarray(VALUES, chunks=(-1, 6)) + 1).to_dask().chunks == ((12,), (6, 4))
    with nf.options(memory_limit="64MiB"):
        x = nf.random((3000, 2000))
        assert x.chunks == x.to_dask().chunks and x.npartitions > 1


def test_a_rechunk_leaves_other_plans_alone(no_compute):
    x = nf.random((10**5, 10**4), seed=0)
    with nf.options(memory_limit="64MiB"):
        assert str((x.rechunk(-1) + 1).sum(0).explain()) == str((x + 1).sum(0).explain())


CALLS = """
asarray(z); zeros_like(z); full_like(z, 2); mean(z, axis=0); sum(z); std(z, axis=1); nanmax(z)
nanmean(z, axis=0); any(z > 2); median(z, axis=0); argmax(z, axis=0); nanargmin(z); cumsum(z, axis=0)
dot(z, z.T); matmul(z, z.T); einsum("ij,kj", z, z); exp(z); where(z > 0, z, 0); clip(z, 0, 1); isnan(z)
concatenate([z, z]); stack([z, z]); reshape(z, (-1,)); reshape(z, (3, 4, 10)); ravel(z); transpose(z)
diff(z); roll(z, 1, 0); flip(z, 0); tril(z); take(z, [3, 1], axis=0); pad(z, 1); topk(z, 2); unique(z)
histogram(z, 4, (-1, 1))[0]; average(z, 0); cov(z); linalg.norm(z); rechunk(z, 3)
broadcast_to(z, (2, 12, 10)); apply_along_axis(np.sum, 0, z); percentile(z[0], 50)
coarsen(np.sum, z, {0: 2}); nanstd(z); prod(z, axis=0); argmin(z); cumprod(z, axis=1)
fft.fft(z.rechunk({1: -1})); cumsum(z); squeeze(z[:1]); count_nonzero(z)
arange(12)[z.argmax(0)]; nancumsum(z, 1); outer(z, z)
cumsum(z, 0, method="blelloch"); map_blocks(np.sort, z); map_overlap(np.flipud, z, depth={0: 1}, boundary=0)
diag(z); repeat(z, 2, 0); quantile(z, 0.3, 0); linalg.svd(z.rechunk({1: -1}))[1]; arange(12)[z[:, 0] > 0]
arange(12)[z[:, 0].argmax()]; ma.filled(da.ma.masked_less(z, 0) + z, 7); insert(z, 2, 0, 1); block([[z], [z]])
"""


@pytest.mark.parametrize("call", CALLS.strip().replace("\n", "; ").split("; "))
def test_functions_of_dask_array(call, both):
    names = {"da": da, "np": np}
    got = eval(f"da.{call}", {**names, "z": both[0]}).compute()
    wanted = eval(f"da.{call}", {**names, "z": both[1]}).compute()
    assert isinstance(got, np.ndarray | np.generic)
    np.testing.assert_allclose(got, wanted, atol=1e-13, strict=True)


@pytest.mark.parametrize(
    "program",
    [
        *("z.blocks[1, 1:]", "z.topk(2)", "z.moment(3)", "z.view('i8')", "z.to_delayed()[1, 0]"),
        *("z.sum(0, split_every=2)", "z.std(0, None, True)", "z.reshape(-1, merge_chunks=False)"),
        *("z.astype('i8').astype('M8[D]')", "(z > 0) * np.timedelta64(3, 's')", "np.where(z > 0, 'a', 'b')"),
        *("scipy.special.erfcx(z)", "z.map_blocks(lambda b: b.astype(str))"),
        "scipy.special.erf(z * 1j)",
        "np.histogram2d(z[0], z[1], [np.arange(3)] * 2)[0]",
    ],
)
def test_what_only_dask_array_has_is_left_to_it(program, both):
    with nf.options(prevent_unpack=True):
        got, wanted = (eval(program, {"z": z, "np": np, "scipy": scipy}) for z in both)
    np.testing.assert_array_equal(got.compute(), wanted.compute(), strict=True)


def test_storing_through_dask_array(both):
    targets = np.zeros((2, *VALUES.shape))
    da.store(both[0], targets[0])
    da.store(both[0][3:], targets[1], regions=np.s_[3:,])
    targets[1, :3] = VALUES[:3]
    np.testing.assert_array_equal(targets, [VALUES, VALUES])


def test_it_is_a_dask_array_without_being_planned(both, monkeypatch):
    monkeypatch.setattr("ndfold.interop.dask_export.planned", None)
    z = both[0] + 1
    assert isinstance(z, da.Array) and dask.is_dask_collection(z)
    assert z.__dask_keys__()[2][1] == (z.name, 2, 1)
    assert {"blocks", "norm2"} <= set(dir(z))


def test_dask_array_is_imported_only_by_those_who_use_it():
    script = """
import sys, dask, ndfold as nf
x = nf.arange(5)
assert dask.compute((x - x.mean()).norm1()) == (6,) and "dask.array" not in sys.modules
import dask.array as da
assert isinstance(x, da.Array) and da.diag(x).trace().compute() == 10
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_array_that_stood_in_is_still_a_collection_and_follows_assignments(both):
    z = both[0]
    before = da.argmax(z, axis=0)
    np.testing.assert_array_equal(dask.compute(z)[0], VALUES)
    z[3] = 9
    np.testing.assert_array_equal(dask.compute(before, da.argmax(z, axis=0)), [VALUES.argmax(0), [3] * 10])
