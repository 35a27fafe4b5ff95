"""NumPy code gives NumPy's results on lazy arrays, and computes nothing until it is asked to."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf

RNG = np.random.default_rng(0)
ARRAYS = {
    "m": RNG.normal(size=(3, 4)),
    "v": RNG.normal(size=4),
    "t": RNG.normal(size=(2, 3, 4)),
    "i": RNG.integers(-99, 99, (3, 4)),
    "z": RNG.normal(size=(3, 4)) + 1j * RNG.normal(size=(3, 4)),
    "h": np.array([[1, np.nan, 3, -2], [np.nan, 5, 0, 5], [7, 1, np.nan, 2]]),
}
CALLS = """
np.sum(m); np.sum(m, 0, np.float32); np.sum(i, axis=1, dtype="i2", keepdims=True); np.prod(m, 1, initial=2)
np.sum(m, where=m > 0); np.amax(m, 0); np.amin(i); np.max(i, 1, where=i > 90, initial=-5); np.ptp(m, 0)
np.max(m[:0], axis=0, initial=3); np.argmax(m, 1); np.argmin(m, keepdims=True); np.all(i); np.any(i > 90, 0)
np.mean(i, dtype="f4"); np.std(m, 1, None, None, 1); np.var(z, correction=1); np.var(z, dtype="c16")
np.count_nonzero(i > 0, 1); m.sum(dtype="f4"); np.nansum(h, 1); np.nanprod(h); np.nanmean(h, 0)
np.nanstd(h, ddof=1); np.nanvar(h, 1); np.nanmax(h, 0); np.nanmin(h); np.nanargmax(h, 1); np.nanargmin(h)
np.median(m, 1); np.nanmedian(h, 0); np.quantile(m, [0.1, 0.5], 0); np.percentile(i, 30)
np.nanquantile(h, 0.4, axis=1, keepdims=True); np.nanpercentile(h, [25, 75]); np.histogram(m, 3, (-1, 1))
np.lib.stride_tricks.sliding_window_view(m, 2, axis=1); np.lib.stride_tricks.sliding_window_view(m, (2, 3))
np.average(m); np.average(i, 1, returned=True); np.average(m, 1, v**2, True); np.average(i, weights=i**2)
np.average(t, (2, 0), t[:, 0].T ** 2, keepdims=True); np.average(z, weights=z); np.linalg.norm(m, 1)
np.add.reduce(m); np.maximum.reduce(m, 1); np.fmin.reduce(h, None); np.logical_xor.reduce(i > 0)
np.logaddexp.reduce(m, 1); np.hypot.reduce(v); np.multiply.reduce(i, dtype=float); np.logical_or.reduce(i)
np.subtract.outer(m, v); np.add(i, 1, dtype="f4"); np.less(m, v, dtype=bool); np.divmod(i, 7); np.fabs(i)
np.degrees(m); np.float_power(i, 2); np.matmul(t, m.T); np.vecdot(z, z); np.vecdot(m, m[:, 0], axis=0)
np.where(m > 0, m, 0); np.clip(m, -0.5, 0.5); np.clip(i, max=3); np.round(m, 2); np.around(i, -1); z.round(1)
np.real(z); np.imag(z); np.angle(z); z.conj(); np.nan_to_num(h, nan=9); np.isposinf(m); np.copy(m)
np.isclose(h, h + 1e-9); np.isclose(h, h, equal_nan=True); np.isclose(i, 3, atol=50); np.isclose(1.0, m, 1)
np.astype(m, "i1"); np.zeros_like(i); np.ones_like(m, bool); np.full_like(i, 2.5, shape=2)
np.reshape(t, (4, -1)); t.reshape(6, 4, order="F"); np.ravel(m.T); t.flatten("F"); np.squeeze(m[None, :, :1])
np.transpose(t, (1, 0, 2)); np.swapaxes(t, 0, 2); np.moveaxis(t, (0, 1), (2, 0)); np.matrix_transpose(t)
np.expand_dims(m, (0, 3)); np.flip(t, (0, 2)); np.flipud(m); np.fliplr(m); np.unstack(m, axis=1)
np.broadcast_to(v, (2, 4)); np.broadcast_arrays(v, t); np.atleast_1d(v[0]); np.atleast_2d(v, m)
np.concatenate([m, i]); np.concatenate((m, v), None); np.concatenate([m, m], axis=-1, dtype="f4")
np.stack([m, i], -1); np.hstack([v, v[0]]); np.hstack([m, m]); np.vstack([v, m]); np.column_stack([v, m.T])
np.append(m, [1, 2]); np.split(m, 2, 1); np.split(m, [1, 5]); np.array_split(v, 3)
np.roll(m, 5); np.roll(t, (1, -2, 1), (0, 2, 2)); np.tile(v, (2, 1, 2)); np.tile(t, 2); np.tile(m, (0, 1))
np.repeat(m, 2); m.repeat(3, 0); np.repeat(m, [1, 0, 2, 1], -1); np.take(m, [[0, -1]], 1); np.take(t, 7)
np.diff(m); np.diff(i, 2, 0, prepend=0, append=i); np.diff(i > 0); np.diff(v, 9)
np.take_along_axis(m, i % 4, 1)
np.pad(m, 1); np.pad(i, ((0, 2), (1, 0)), constant_values=7); np.pad(m, (2, 9), "reflect")
np.pad(m, 5, "wrap")
np.pad(m, 2, "edge"); np.pad(m[:1], 7, "symmetric"); np.pad(m[:1], 2, "reflect")
np.tril(t, 1); np.triu(i, -1); np.tril(v); np.diagonal(t, 1, 2, 0); m.diagonal(-1); m.diagonal(9)
np.trace(i, 1); t.trace(0, 1, 2); m.sum(0, np.float32); m.var(1, "f4"); np.median(m, overwrite_input=True)
np.quantile(m.astype("f4"), 0.3); np.nanpercentile(h.astype("f4"), 30, overwrite_input=True)
np.quantile(m.astype("f4"), [0.3]); np.dstack([m, i]); np.dstack([v, v]); np.atleast_3d(v[0], v, m, t)
np.hsplit(m, 2); np.hsplit(v, [1]); np.vsplit(m, 3); np.rot90(m); np.rot90(t, -1, (2, 0)); np.rot90(m, 2)
np.select([m > 1, m > 0], [i, 2]); np.select([m > 0], [m.astype("f4")], 1.5)
np.select([m > 0, m < 0], [1, 2])
np.delete(m, [0, -1], 1); np.delete(t, slice(1, 9, 2)); np.delete(m, 1, 0); np.delete(v, [])
np.take(m, [-5, 9], 1, mode="wrap"); np.take(m, [-5, 99], mode="clip"); np.linalg.tensordot(t, m)
np.linalg.cross(t, i, axis=-2); np.pad(m, (1, 2), "median"); np.pad(i, 2, "median", stat_length=2)
np.unravel_index(i % 24, (2, 3, 4)); np.unravel_index(i % 24, (6, 4), "F")
np.meshgrid(v, m[:, 0], v[:2]); np.meshgrid(v, i, indexing="ij", sparse=True)
np.dot(m, v); np.dot(t, t.mT); m.dot(2); np.inner(t, m); np.outer(v, i); np.vdot(z, z); np.dot(i > 0, i.T > 0)
np.tensordot(t, m); np.tensordot(t, t, ([0, 2], [0, 2])); np.tensordot(v, z, 0); np.dot(z[0], z[1])
np.einsum("ij,kj", m, z); np.einsum("...ij,...j->...i", t, v); np.einsum("bij,bkj->kbi", t, t)
np.einsum("ji", m); np.moveaxis(t, np.array([0, 1]), range(1, 3)); np.fft.fftshift(t, np.array([0, 2]))
np.isclose(z + np.inf, z + np.inf); m.argsort(None)
np.einsum("ii", i[:, 1:]); np.einsum("iji->j", t[..., :2]); np.einsum("ab,b,cab->c", m, v, t)
np.einsum("ij,kj->ik", m, m[:, :1]); np.einsum("ij,ij->", i, i); np.einsum("i,j->j", v, v); np.cumsum(m, 1)
"""
LAZY_CALLS = [call.strip() for line in CALLS.strip().splitlines() for call in line.split(";")]


def lazy_arrays():
    return {name: nf.asarray(values) for name, values in ARRAYS.items()}


def listed(result):
    return list(result) if isinstance(result, list | tuple) else [result]


@pytest.mark.parametrize("call", LAZY_CALLS)
def test_stays_lazy_and_agrees(call):
    with nf.options(backend="numpy", prevent_unpack=True):
        lazy, wanted = listed(eval(call, {"np": np, **lazy_arrays()})), eval(call, {"np": np, **ARRAYS})
        assert all(isinstance(x, nf.Array) for x in lazy)
        for got, want in zip(nf.compute(*lazy, scheduler="sync"), listed(wanted), strict=True):
            assert_allclose(got, want, rtol=1e-6 if want.dtype == "f4" else 1e-12, atol=1e-14, strict=True)


@pytest.mark.parametrize(
    "call",
    [
        *("np.shape(t)", "np.ndim(t)", "np.size(t, 1)", "np.result_type(i, 1.0)", "np.iscomplexobj(z)"),
        *("np.allclose(m, m + 1e-12)", "np.allclose(h, h)", "np.array_equal(h, h, equal_nan=True)"),
        *("np.array_equal(m, v)", "np.nonzero(i > 0)", "np.where(i > 0)", "np.argwhere(t > 0)"),
        *("np.flatnonzero(m > 0)", "np.empty_like(i).shape", "np.can_cast(i, 'f4')"),
        *("np.bincount(i.ravel() % 7)", "np.bincount(i[0] % 3, i[1], 9)", "np.bincount(i[0, :0])"),
        "np.bincount(i[0] > 0)",
    ],
)
def test_answers_that_are_not_lazy(call):
    [got] = nf.compute(eval(call, {"np": np, **lazy_arrays()}))
    assert_array_equal(got, eval(call, {"np": np, **ARRAYS}), strict=True)


def test_nan_functions_and_average_share_one_read(no_compute):
    x = nf.random((10**5, 10**4), seed=0)
    for results in [np.nanmean(x, 1), np.nanstd(x, 1), np.nanmax(x, 1)], [np.average(x, 1, x * x)]:
        assert len(nf.explain(*results, scheduler="sync").passes) == 1


ACCUMULATED = "add multiply maximum minimum fmax fmin logical_and logical_or logical_xor logaddexp"


@pytest.mark.parametrize("name", ACCUMULATED.split())
def test_accumulate(name):
    ufunc, values = getattr(np, name), np.array([[np.nan, 1, -2], [3, 0, 0.5], [1, np.nan, 4]], "f4")
    cases = [(values, {}), (values, {"axis": -1}), (values[:0], {}), (values > 0, {"axis": 1})]
    cases += [
        (np.array([3, -1, 0, 5], "i2"), {}),
        (values, {"dtype": "f8" if "logical" not in name else "?"}),
    ]
    for x, options in cases + [(values > 0, {"dtype": "?"})] * (name != "logaddexp"):
        with nf.options(backend="numpy"), np.errstate(invalid="ignore"):
            got, want = ufunc.accumulate(nf.asarray(x), **options), ufunc.accumulate(x, **options)
            assert_allclose(got.compute(), want, rtol=2e-3 if want.dtype == "f2" else 1e-6, strict=True)


def test_out():
    x, buffer = nf.arange(4.0), np.full(4, 9.0)
    assert np.add(x, 1, out=buffer, where=x > 1) is buffer and buffer.tolist() == [9, 9, 3, 4]
    buffer += x
    assert buffer.tolist() == [9, 10, 5, 7]
    assert np.multiply(x[1:], 2, out=x[1:]).shape == (3,) and x.tolist() == [0, 2, 4, 6]
    assert np.sum(x, out=np.zeros(())) == 12


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("np.roots(v)", TypeError, "numpy.roots has no lazy form"),
        ("np.add.at(m, 0, 1)", TypeError, "'at'"),
        ("np.subtract.reduceat(m, [0, 2])", TypeError, "no lazy form. Use groupby"),
        ("np.subtract.reduce(m)", TypeError, "reduce"),
        ("np.frexp(m, out=(m, m))", TypeError, "frexp"),
        ("np.take(m, [0], mode='fold')", ValueError, "mode must"),
        ("np.linalg.cross(m, m)", ValueError, "length 3"),
        ("np.bincount(v)", TypeError, "integers"),
        ("np.quantile(m, 0.5, method='lowest')", ValueError, "'lowest'"),
        ("np.add(m, 1, dtype='i8')", TypeError, "cast"),
        ("np.average(m, weights=v)", ValueError, "weights of shape"),
        ("np.split(v, 3)", ValueError, "equal parts"),
        ("np.vecdot(m, m[:, :1])", ValueError, "differ in length"),
        ("np.vdot(v, v[:1])", ValueError, "Cannot reshape"),
        ("np.concatenate([m, t])", ValueError, "cannot be joined"),
        ("np.stack([m, v])", ValueError, "one shape"),
        ("m.reshape(5, -1)", ValueError, "12 elements"),
        ("m.reshape(-1, -1)", ValueError, "12 elements"),
        ("m.T.reshape(12, copy=False)", ValueError, "no view"),
        ("np.squeeze(m, 0)", ValueError, "length 1"),
        ("np.repeat(v, -1)", ValueError, "negative"),
        ("np.tensordot(m, m, 1)", ValueError, "do not match"),
        ("np.einsum('i', m)", ValueError, "rank 2"),
        ("np.einsum('ij->k', m)", ValueError, "result"),
        ("m.std(ddof=1, correction=1)", ValueError, "only one"),
        ("m.sum(axes=1)", TypeError, r"sum\(\).*axes"),
    ],
)
def test_refusals_load_nothing(call, error, message, no_compute):
    with pytest.raises(error, match=message):
        eval(call, {"np": np, **lazy_arrays()})


@pytest.mark.parametrize(
    ("make", "error"),
    [
        (lambda: np.nanargmax(nf.full(3, np.nan)), ValueError),
        (lambda: np.average(nf.ones(2), weights=[1, -1]), ZeroDivisionError),
        (lambda: np.sum(nf.full(3, 100), dtype="i1"), OverflowError),
    ],
)
def test_errors_that_depend_on_values_come_with_them(make, error):
    lazy = make()
    with pytest.raises(error):
        lazy.compute()


def test_a_wrapper_of_arrays_goes_first(no_compute):
    xr = pytest.importorskip("xarray")
    x, labelled = nf.ones(3), xr.DataArray(np.arange(3.0), dims="a")
    for result in x + labelled, np.add(x, labelled):
        assert result.dims == ("a",) and isinstance(result.data, nf.Array)


@pytest.mark.parametrize(
    "program",
    [
        lambda xr, d: d.roll(a=1).shift(b=-1),
        lambda xr, d: d.reindex(b=[3, 9]),
        lambda xr, d: xr.ones_like(d) + d,
        lambda xr, d: d.isin([5, 7]),
        lambda xr, d: d.stack(c=("b", "a")),
    ],
)
def test_what_xarray_expects_of_a_dask_collection(program):
    xr = pytest.importorskip("xarray")
    eager = xr.DataArray(ARRAYS["h"], {"b": range(4)}, ("a", "b"))
    with nf.options(backend="numpy"):
        with nf.options(prevent_unpack=True):
            lazy = program(xr, eager.copy(data=nf.asarray(eager.data)))
        assert isinstance(lazy.data, nf.Array)
        xr.testing.assert_identical(lazy.compute(), program(xr, eager))


@pytest.mark.parametrize("shape", [(), (0, 3), (10**4, 10**4), (10**9, 10**9)])
def test_chunks_cover_the_shape(shape):
    chunks = nf.ones(shape).chunks
    assert tuple(map(sum, chunks)) == shape and sum(map(len, chunks)) < 10**6


def test_axes_as_an_array_or_a_range():
    values = np.arange(24).reshape(2, 3, 4)
    for call in (
        lambda x: np.transpose(x, np.argsort([2, 0, 1])),
        lambda x: np.flip(x, range(2)),
        lambda x: np.tensordot(x, x, (range(1, 3), np.arange(1, 3))),
    ):
        np.testing.assert_array_equal(call(nf.asarray(values)).compute(), call(values))
