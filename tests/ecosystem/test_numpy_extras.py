"""NumPy's functions of signals and bits, those that change an array, and einsum of mixed dtypes."""

import itertools

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf

RNG = np.random.default_rng(0)
M, T = RNG.normal(size=(7, 3)), RNG.integers(256, size=(3, 3, 11)).astype("u1")


@pytest.fixture(autouse=True)
def _without_compiling():
    with nf.options(backend="numpy"):
        yield


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
@pytest.mark.parametrize("function", [np.convolve, np.correlate])
def test_convolving(function, mode):
    signal = RNG.normal(size=6) + 1j * RNG.normal(size=6)
    pairs = [(signal[:n], signal[::-1][:m]) for n, m in itertools.product([1, 4, 5], [1, 2, 5, 6])]
    pairs += [(M[:, 0], [np.inf, 1, 2]), (T[0, 0].astype(int), [1, -2]), (M[:, 0] > 0, M[0] > 0), (M[0], [2])]
    got = nf.compute(*(function(nf.asarray(a), v, mode) for a, v in pairs))
    for each, (a, v) in zip(got, pairs, strict=True):
        assert_allclose(each, function(a, v, mode), rtol=1e-13, strict=True)


LAZY = """
np.unwrap(m * 4); np.unwrap(m * 4, 5, 0); np.unwrap(m.astype("f4") * 90, period=100); np.unwrap(m[:1], axis=0)
np.unwrap(t.astype(int), period=8); np.unwrap(t.astype(int), period=7); np.cross(m, m[::-1])
np.cross(m.T, m.T[::-1], axis=0); np.kron(m, t); np.kron(m[0], 2); np.resize(m, (5, 5)); np.resize(m[:0], 3)
np.resize(t, 4); np.packbits(t > 99); np.packbits(t % 3, 1, bitorder="little")
np.packbits(t[..., :8] > 9, -1); np.unpackbits(t)
np.unpackbits(t, 1, 27, "little"); np.unpackbits(t, axis=0, count=-3)
"""
CHANGING = """
np.fill_diagonal(m, 0); np.fill_diagonal(m, [1, 2], wrap=True); np.fill_diagonal(m.T, m[1])
np.fill_diagonal(t[..., :3], 7); np.copyto(m, m[::-1]); np.copyto(m, 2, where=m > 0)
np.copyto(t[0], m[:3, :1] ** 2, "unsafe"); np.putmask(m, m > 0, m**2); np.putmask(t, t > 99, [1, 2])
np.putmask(m, m < 0, 0); np.put_along_axis(m, m.argmax(1, keepdims=True), 9, 1)
np.put_along_axis(m, np.array([[0, 6, 2]]), -m[:1], 0)
"""


def calls(text):
    return [call.strip() for line in text.strip().splitlines() for call in line.split(";")]


@pytest.mark.parametrize("call", calls(LAZY))
def test_stays_lazy_and_agrees(call):
    with nf.options(prevent_unpack=True):
        got = eval(call, {"np": np, "m": nf.asarray(M), "t": nf.asarray(T)})
    assert_allclose(got.compute(), eval(call, {"np": np, "m": M, "t": T}), rtol=1e-6, strict=True)


@pytest.mark.parametrize("call", calls(CHANGING))
def test_changes_its_argument(call):
    ours, theirs = ({"m": new(M), "t": new(T)} for new in (nf.asarray, np.array))
    for arrays in ours, theirs:
        assert eval(call, {"np": np, **arrays}) is None
    for name in ours:
        assert_array_equal(ours[name].compute(), theirs[name], strict=True)


def test_copyto_fills_a_numpy_array():
    np.copyto(target := M.copy(), -nf.asarray(M), where=M > 0)
    assert_array_equal(target, -abs(M))


@pytest.mark.parametrize(
    "call",
    [
        *("np.convolve(m, [1])", "np.convolve(m[0], [])", "np.correlate(m[0], [1], 'all')", "np.packbits(m)"),
        *("np.unpackbits(t.astype(int))", "np.fill_diagonal(t, 0)", "np.copyto(t, m[0, 0])"),
        *("np.copyto(t, 300)", "np.putmask(m, m[0] > 0, 1)", "np.put_along_axis(m, m, 0, 0)"),
    ],
)
def test_refuses_what_numpy_refuses(call):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError)) as theirs:
        eval(call, {"np": np, "m": M.copy(), "t": T.copy()})
    with pytest.raises(theirs.type):
        eval(call, {"np": np, "m": nf.asarray(M), "t": nf.asarray(T)})


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8"])
def test_einsum_does_not_round_a_sum_on_the_way(dtype):
    x, weights = nf.asarray(np.float32([[1e8, 1], [-1e8, 1]])), np.ones(2, dtype)
    assert_array_equal(np.einsum("ij,i->", x, weights).compute(), np.array(2, dtype), strict=True)


def test_a_weighted_mean_keeps_float64():
    x = xr.DataArray(nf.asarray(np.float32([[1e8, 1], [-1e8, 1]])), dims=("lat", "lon"))
    assert x.weighted(xr.DataArray(np.ones(2), dims="lat")).mean().values == 0.5


@pytest.mark.parametrize("subscripts", ["ij,i,i->", "ij,ij,ij->j", "ij,k->", "ij,j,k->ik"])
def test_einsum_of_mixed_dtypes(subscripts):
    shapes = [(3,) * len(each) for each in subscripts.partition("-")[0].split(",")]
    for dtypes in (
        ("i1", "i1", "i1"),
        ("u1", "i1", "?"),
        ("f2", "f2", "f2"),
        ("f4", "f4", "f8"),
        ("?", "f4", "i2"),
    ):
        arrays = [RNG.uniform(90, 120, shape).astype(t) for shape, t in zip(shapes, dtypes, strict=False)]
        got = nf.einsum(subscripts, *arrays).compute()
        assert got.dtype == nf.sum(np.ones(1, np.result_type(*arrays))).dtype
        exact = np.einsum(subscripts, *(x.astype("f8") for x in arrays))
        assert_allclose(got, exact, rtol=2e-7 if got.dtype == "f4" else 1e-15)


@pytest.mark.parametrize("mode", ["valid", "same", "full"])
@pytest.mark.parametrize(("dtype", "length", "count"), [("f4", 700, 50), ("c16", 51, 500), ("f8", 60, 60)])
def test_long_filters(mode, dtype, length, count, backend, monkeypatch):
    monkeypatch.setattr("ndfold.numpy_dispatch.signals.SHORTEST_RUN", 16)
    monkeypatch.setattr("ndfold.numpy_dispatch.signals.RUN_PER_TAP", 0)
    rng = np.random.default_rng(0)
    x, y = ((rng.random((n, 2)) @ [1, 1j if dtype == "c16" else 1]).astype(dtype) for n in (length, count))
    x[3] = np.nan if dtype == "f4" else np.inf if dtype == "f8" else 0
    for function in np.convolve, np.correlate:
        found = function(nf.asarray(x), nf.asarray(y), mode)
        np.testing.assert_allclose(found.compute(), function(x, y, mode), rtol=1e-6, strict=True)
