"""NumPy's functions that dask.array has too, and that ndfold runs itself."""

import re
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

import ndfold as nf
from ndfold.stages import insert

RNG = np.random.default_rng(0)
ARRAYS = {
    "m": RNG.normal(size=(5, 7)),
    "v": np.array([0, -1.5, 0.25, 2.5, 7, -0.0, 1], "f4"),
    "i": RNG.integers(-3, 4, (5, 7)).astype("i1"),
    "n": np.array([0, 0, 1, 2, 3, 0, 2]),
    "h": RNG.choice([-2.0, -0.0, 0.5, 1, np.inf, np.nan], (5, 7)),
    "t": RNG.normal(size=(2, 3, 4)),
}
CALLS = """
np.fix(m); np.fix(i); np.sinc(v); np.sinc(i); np.isreal(m * (1j * (i > 0))); np.iscomplex(m)
np.polyval([2.0, 0, 1], m); np.polyval(n, 2); np.ediff1d(m); np.ediff1d(i, to_end=i[0, :2], to_begin=i[0, 0])
np.trapezoid(m); np.trapezoid(m.T, v, axis=0); np.trapezoid(v, dx=0.5); np.trapezoid(m, m * 2, axis=0)
np.diag(m, -1); np.diag(v); np.diag(n > 0, 2); np.diag(v[:3], -2); np.block([[m, i], [v, v]])
np.block([v, 3]); np.block([[t, t], [t, t]]); np.block([[[v]], [[v]]]); np.insert(m, 2, 9.5)
np.insert(i, -1, 2.5, 0); np.insert(m, 1, v[:5], 1); np.insert(m, [1], i[:, :2], 1)
np.insert(v, [5, 0, 5, -7, 7], [1, 2, 3, 4, 5]); np.insert(m, slice(0, 5, 2), v, 0); np.insert(v, [], 1)
np.insert(np.tile(m, 2), np.arange(70)[::-1], np.arange(70)); np.rollaxis(t, 2); np.rollaxis(t, 0, 3)
np.rollaxis(t, 1, -1); np.choose(n, [v, 2, m, i]); np.choose(i, [1, 2], mode="wrap")
np.choose(i, m[:3], mode="clip"); np.ravel_multi_index((n, i + 3), (4, 7))
np.ravel_multi_index((n, i), (3, 2), ("clip", "wrap"), "F"); np.pad(m, (1, 2), "maximum", stat_length=2)
np.pad(i, 2, "mean"); np.pad(i, 1, "minimum"); np.searchsorted(np.sort(v), m)
np.searchsorted(n, i, "right", np.argsort(n)); np.searchsorted(v[:1], 3)
np.searchsorted(np.arange(-3, 3), h, "right"); np.searchsorted(np.sort(h[0]), h); np.searchsorted(n * 0, v)
np.isin(i, np.arange(99)); np.isin(h, h[0], invert=True); np.isin(i, n[:0]); np.isin(m * 1j, m[1] * 1j)
np.isin(n > 0, i)
np.union1d(n, i); np.digitize(h, np.linspace(-1, 1, 99)); np.digitize(i, np.arange(50, -50, -1), True)
np.digitize(h, [1, 0, 0]); np.interp(h, [-1, 0, 2], [5, 1, 3]); np.interp(i, np.sort(v[:5]), n[:5], -9, 9)
np.interp(v, [1], [2]); np.histogram2d(m[0], m[1])[0]; np.histogram2d(v, n, (3, 2))[1]
np.histogram2d(v, n, [-1, 0, 1, 3])[0]; np.histogram2d(v, v, 4, [[0, 2.5], [-1, 1]], True, n)[0]
np.histogramdd(m.T[:, :3], (2, 3, 4), density=True)[0]
np.histogramdd((i.ravel(), h.ravel()), [np.arange(-2, 3), np.linspace(-1, 1, 60) ** 3])[0]
np.histogramdd(v)[0]; np.cov(m, fweights=n); np.cov(m, aweights=abs(v) / 99)
np.cov(m, i, fweights=n, aweights=v * v, ddof=2); np.cov(v, aweights=n / 8, bias=True); np.pad(v, 3, "mean")
np.trapezoid(t[..., :2], dx=v[1:3], axis=1); np.trapezoid(m, dx=v[:4, None], axis=0); np.trapezoid(v, m)
np.trapezoid(t, m[:3, :4], axis=-2); np.insert(v, np.arange(7) > 4, 9); np.isin(i, n, kind="table")
i.argsort(0, kind="stable"); np.heaviside(h, 0.5); np.heaviside(v, 1); np.heaviside(i, m); np.modf(h * 1.5)[0]
np.modf(i)[1]; np.logaddexp2(m, m[::-1] * 999); np.logaddexp2(v, 2); np.logaddexp2(v - np.inf, -np.inf)
np.bitwise_count(i << 5); np.bitwise_count(n > 0); np.bitwise_count(n * -(7**21)); np.matvec(m, v)
np.vecmat(t[:, :, 0] * 1j, t); np.cov(m + 1j * i, fweights=n); np.corrcoef(m + 1j * i)
np.pad(m, (1, 3), "linear_ramp", end_values=(5, -4)); np.pad(v, (0, 2), "linear_ramp")
np.pad(i, 3, "linear_ramp", end_values=9); np.piecewise(m, [m < 0, m < -1], [1, 2, 3])
np.piecewise(n, n > 0, [7])
np.apply_over_axes(np.sum, t, [0, -1]); np.apply_over_axes(np.cumsum, m, 1); np.tril_indices_from(m, 1)[1]
np.interp(m, v[1:5], n[1:5], 8, 9, period=-3); np.interp(h, [-1, 0, 2], v[:3] + 1j * n[2:5], right=2j)
np.i0(m * 9); np.i0(v * 9); np.i0(i); np.diagflat(i[:2, :2], 1); np.dsplit(t, 2)[1]
np.linspace(m.min(), m.max(), 9); np.linspace(v, 3, 4, False); np.linspace(n[4], n, 5, dtype="i1")
np.vstack([m, i], dtype="f4"); np.hstack([n, n], dtype="i1", casting="unsafe"); np.copy(m, order="F")
np.zeros_like(m, order="C", subok=False); np.zeros(3, like=m); np.full((2, 1), 7, "i1", like=m)
np.arange(2, 9, 3, like=m); np.eye(2, 3, 1, like=m); np.asarray([1, 2], "f4", like=m); np.array(i, like=m)
np.histogram_bin_edges(m, 4); np.nan_to_num(h * 1, copy=False); np.cumsum(m, 1, out=m * 0)
np.intersect1d(n, i); np.intersect1d(h, v); np.setdiff1d(h, v); np.setdiff1d(v, n, True); np.setxor1d(n, i)
np.lexsort((v, n)); np.lexsort(i); np.lexsort((m, h, i), axis=0); np.lexsort((m, i * 1j, i > 0))
np.lexsort((n[:0], n[:0])); np.angle(m + 1j * i, True)
np.heaviside(i, 1, dtype="f4"); np.gcd(n, 6, out=n * 0 + 9, where=n > 0); np.lcm.outer(n, i)
np.divmod(i, 3, dtype="f8")[1]; np.logaddexp2(m, m, out=i * 0, casting="unsafe")
m.astype("f4", order="F"); np.vander(v); np.vander(i[0], 9, True); np.vander(m[0] * 1j, 3); np.vander(h[0], 2)
np.vander(v, 0); np.vander(n > 0, 1); np.trim_zeros(n); np.trim_zeros(np.pad(h[0], 2), "B")
np.trim_zeros(np.pad(i, 2)); np.trim_zeros(np.pad(t, 1), "f", (0, -1)); np.trim_zeros(m * 0, "f", 1)
np.trim_zeros(n[:0]); np.add.reduceat(m, [0, 2]); np.add.reduceat(i, [1, 2, 6], axis=-1)
np.add.reduceat(v, [0, 4, 1, 5, 5, 2]); np.add.reduceat(n > 0, [0, 3]); np.add.reduceat(m, [3], dtype="f4")
np.maximum.reduceat(h, [0, 3, 3, 4], 1); np.minimum.reduceat(i, [4, 0, 2]); np.fmax.reduceat(h, [0, 1, 3])
np.multiply.reduceat(t, [0, 2], 1); np.logical_or.reduceat(i, [1, 2]); np.add.reduceat(m, np.arange(0))
np.add.reduceat(m, [1, 3, 5], 1); np.minimum.reduceat(n, [4, 2, 0]); np.add.reduceat(v, [2, 2, 2])
np.add.reduceat(m[:, :0], [0, 1]); np.logical_xor.reduceat(n, [0, 3]); np.logaddexp.reduceat(m, [0, 4])
"""


def lazy_arrays(chunks=None):
    return {"np": np, **{name: nf.asarray(x, chunks) for name, x in ARRAYS.items()}}


@pytest.mark.parametrize(
    "call", [each.strip() for line in CALLS.split("\n") for each in line.split(";") if each]
)
def test_agrees_with_numpy_and_is_not_delegated(call):
    reads_at_once = re.match(r"np\.(union|intersect|set|tril_indices|trim_zeros)", call)
    with nf.options(backend="numpy", prevent_unpack=not reads_at_once):
        lazy, wanted = eval(call, lazy_arrays(2)), eval(call, {"np": np, **ARRAYS})
        assert not lazy.explain().delegated
        found = lazy.compute(scheduler="sync")
    tolerance = 1e-6 if wanted.dtype == "f4" else 1e-12
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance, strict=True)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("np.choose(i, [1, 2])", ValueError, "from 0 to 1"),
        ("np.choose(m, [1, 2])", TypeError, "integer"),
        ("np.ravel_multi_index((n, n), (4, 3))", ValueError, "from 0 to 2"),
        ("np.insert(v, 8, 0)", IndexError, "out of bounds"),
        ("np.insert(i, 1, 300)", OverflowError, "out of bounds"),
        ("np.insert(i, 1, np.nan)", ValueError, "NaN"),
        ("np.ravel_multi_index((n, n), (2**40, 2**40))", ValueError, "elements"),
        ("np.ravel_multi_index((n, n), (0, 4), 'wrap')", ValueError, "elements"),
        ("np.interp(m, [0, 1], [1, 2], period=0)", ValueError, "period"),
        ("np.block([[m], m])", ValueError, "equally deep"),
        ("np.digitize(m, [0, 2, 1])", ValueError, "monotonic"),
        ("np.interp(m, [0, 1], [1])", ValueError, "one length"),
        ("np.histogram2d(v, m)[0]", ValueError, "one length"),
        ("np.histogram2d(h[0], h[1])[0]", ValueError, "not finite"),
        ("np.modf(m, out=(None, np.empty((5, 7))))", TypeError, "does not take out="),
        ("np.vander(m)", ValueError, "vector"),
        ("np.trim_zeros(n, 'x')", ValueError, "trim must"),
        ("np.add.reduceat(v, [0, 7])", IndexError, "from 0 to 6"),
        ("np.add.reduceat(v, [-1])", IndexError, "from 0 to 6"),
        ("np.add.reduceat(v, [0.5])", TypeError, "integers"),
        ("np.polyfit(v, m, 1)", TypeError, "as many rows"),
        ("np.polyfit(v, n, 1, w=n[:3])", TypeError, "one length"),
        ("np.polyfit(v, n, -1)", ValueError, "at least 0"),
        ("np.polyfit(v[:2], n[:2], 1, cov=True)", ValueError, "more than 2 points"),
        ("np.diag(t)", ValueError, "vector or a matrix"),
        ("np.cov(m, aweights=v)", ValueError, "negative"),
        ("np.cov(m, fweights=abs(v))", TypeError, "whole"),
        ("np.cov(m, aweights=v[:3])", ValueError, "each of 7"),
        ("np.cov(m, aweights=n * 0)", ZeroDivisionError, "sum to zero"),
    ],
)
def test_bad_arguments(call, error, words):
    with nf.options(backend="numpy"), pytest.raises(error, match=words):
        eval(call, lazy_arrays()).compute()


@pytest.mark.parametrize("starts", [[3], [1, 2, 40, 41, 90], [50, 7, 7, 99, 0]])
def test_the_stretches_of_a_long_axis_need_no_list_of_labels(starts, monkeypatch):
    monkeypatch.setattr("ndfold.numpy_dispatch.stretches.MOST_LISTED", 0)
    values = np.random.default_rng(0).integers(100, size=(2, 100))
    found = np.add.reduceat(nf.asarray(values), starts, axis=1)
    np.testing.assert_array_equal(found.compute(), np.add.reduceat(values, starts, axis=1), strict=True)


@pytest.mark.parametrize(
    "call", ["np.choose(n, np.arange(4).astype('M8[D]'))", "np.pad(m * 1j, 1, 'maximum')"]
)
def test_other_dtypes_are_left_to_dask(call):
    np.testing.assert_array_equal(eval(call, lazy_arrays()).compute(), eval(call, {"np": np, **ARRAYS}))


@pytest.mark.parametrize(
    "call",
    [
        "[np.polyfit(v, n, 2)]",
        "[np.polyfit(np.arange(5) + 2000, m, 1, w=m[:, 0])]",
        "np.polyfit(n, m.T, 2, full=True)",
        "np.polyfit(m[0], v, 2, w=n + 1, cov=True)",
        "np.polyfit(m[0], i.T, 1, cov=True)",
        "np.polyfit(m[0], m.T, 3, cov='unscaled')",
    ],
)
def test_polynomial_fits(call):
    with nf.options(backend="numpy", prevent_unpack=True):
        found = nf.compute(*eval(call, lazy_arrays(3)))
    for got, wanted in zip(found, eval(call, {"np": np, **ARRAYS}), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("window", [50, 10**6])
def test_insertions_at_many_places(axis, window, monkeypatch):
    monkeypatch.setattr(insert, "WINDOW", window)
    x, places = RNG.random((90, 90)), np.r_[90, 0, 0, RNG.integers(-90, 90, 300)]
    new = RNG.random((len(places), 1) if axis == 0 else len(places))
    found = np.insert(nf.asarray(x, 40) * 2, places, nf.asarray(new), axis)
    wanted = np.insert(x * 2, places, new, axis)
    for key in ..., np.s_[::-7], np.s_[..., 5::3], -1:
        np.testing.assert_array_equal(found[key].compute(), wanted[key])


def test_insertions_into_a_file_and_a_sparse_array_on_a_cluster(client, tmp_path):
    x, places = RNG.random((90, 9)) * (RNG.random((90, 9)) < 0.1), np.arange(0, 90, 4)
    np.save(tmp_path / "x.npy", x)
    for given in nf.open(tmp_path / "x.npy"), nf.asarray(scipy.sparse.csr_array(x)):
        np.testing.assert_array_equal(np.insert(given, places, 7, 0).compute(), np.insert(x, places, 7, 0))


@pytest.mark.parametrize("count", [100, 10**4])
def test_an_insertion_does_not_list_a_long_axis(count):
    tracemalloc.start()
    try:
        found = np.insert(nf.arange(10**7), np.arange(count) * 7, -1)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(found[7:10].compute(), [6, -1, 7])


def test_tables_of_many_blocks_and_sparse_values(backend):
    table, x = np.sort(RNG.integers(0, 10**9, 5000)), RNG.integers(0, 10**9, (40, 50))
    x[::3] = table[:700].reshape(14, 50)
    cut = nf.asarray(table, 999)
    np.testing.assert_array_equal(np.searchsorted(cut, x, "right"), np.searchsorted(table, x, "right"))
    np.testing.assert_array_equal(np.isin(nf.asarray(x), cut).sum(1), np.isin(x, table).sum(1))
    np.testing.assert_array_equal(np.interp(nf.asarray(x), cut, cut * 2), np.interp(x, table, table * 2))
    sparse = nf.asarray(scipy.sparse.csr_array(x * (x % 2)))
    np.testing.assert_array_equal(np.isin(sparse, table).compute(), np.isin(x * (x % 2), table))


@pytest.mark.parametrize("dtypes", ["f4 f8", "f8 i2", "i8 u1", "u8 i8", "i1 i8", "c8 f8"])
def test_long_tables_of_another_dtype(dtypes, monkeypatch):
    monkeypatch.setattr("ndfold.backends.tables.BATCH", 100)
    table, x = (RNG.integers(-50, 50, 900).astype(each) for each in dtypes.split())
    for each in table, x:
        each[::7] = np.iinfo(each.dtype).max if each.dtype.kind in "iu" else np.nan
    table.sort()
    for side in "left", "right":
        found = np.searchsorted(nf.asarray(table, 300), x, side)
        np.testing.assert_array_equal(found.compute(), np.searchsorted(table, x, side))
    members = set(table.tolist())
    assert nf.isin(x, nf.asarray(table)).compute().tolist() == [each in members for each in x.tolist()]


def test_isin_tells_signed_from_unsigned_integers_exactly():
    x, values = nf.asarray(np.array([1, 2**57, 2**57 + 1, 2**64 - 1], "u8")), np.arange(-40, 40) * 2**57 + 1
    assert nf.isin(x, values).compute().tolist() == [True, False, True, False]
    assert not nf.isin(x, values[:39]).any()
    ends = nf.asarray(np.array([-(2**63), 2**63 - 1, 2**63 - 2, 0]))
    assert nf.isin(ends, nf.asarray([-(2**63)])).compute().tolist() == [True, False, False, False]
    assert nf.isin(x, nf.asarray(np.array([2**64 - 1], "u8"))).compute().tolist() == [False] * 3 + [True]


@pytest.mark.parametrize(("dtype", "sought"), [("f4", "f8"), ("i2", "u1"), ("i8", "f4")])
def test_a_few_values_are_found_in_a_small_part_of_a_file(dtype, sought, tmp_path, backend):
    table = np.sort(RNG.integers(-999, 999, 2**21 + 5)).astype(dtype)
    x = np.array(
        [[0, 1, 200], [255, 7, 7]] if sought == "u1" else [[-1e4, -999, 0.5], [-0.0, 998, np.nan]], sought
    )
    if dtype == "f4":
        table[-(10**5) :] = np.nan
    np.save(tmp_path / "x.npy", table)
    for side in "left", "right":
        found = np.searchsorted(nf.open(tmp_path / "x.npy"), x, side)
        np.testing.assert_array_equal(found.compute(), np.searchsorted(table, x, side), strict=True)
    assert found.explain().bytes_read < table.nbytes // 8
