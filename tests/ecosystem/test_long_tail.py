import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import ndfold as nf
from ndfold.array.protocols import NUMPY_FUNCTIONS
from ndfold.numpy_dispatch.delegated import DELEGATED

RNG = np.random.default_rng(0)
TIES = RNG.choice([-2.0, -0.0, 0.0, 1.5, 7.0, np.inf, np.nan], (5, 7))
COUNTS = RNG.integers(-3, 4, (5, 7)).astype(np.int8)
REALS = RNG.normal(size=(5, 7))
CUBE = RNG.normal(size=(3, 4, 5)).astype(np.float32)
SQUARES = RNG.normal(size=(3, 4, 4))
POSITIVE = SQUARES @ SQUARES.mT + np.eye(4)
STEPS = np.array([1.0, 2, 2, 2, 5, 9, np.nan])
EMPTY = np.empty((0, 3))


@pytest.fixture(autouse=True)
def uncompiled():
    with nf.options(backend="numpy"):
        yield


def lazy(value):
    return nf.asarray(value, chunks=2) if isinstance(value, np.ndarray) else value


def assert_same(got, expected):
    if isinstance(expected, tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
        return
    assert isinstance(got, nf.Array)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    tolerance = 1e-5 if expected.dtype in (np.float32, np.complex64) else 1e-11
    np.testing.assert_allclose(got.compute(), expected, rtol=tolerance, atol=tolerance)


def case(function, *args, **options):
    return pytest.param(function, args, options, id=function.__name__)


CASES = [
    case(np.sort, TIES, 0),
    case(np.sort, COUNTS, axis=None),
    case(np.sort, EMPTY),
    case(np.argsort, TIES, kind="stable"),
    case(np.argsort, COUNTS, 0, stable=True),
    case(np.argsort, COUNTS, None, stable=True),
    case(np.searchsorted, STEPS, TIES, "right"),
    case(np.searchsorted, STEPS, 2),
    case(np.searchsorted, STEPS[:0], TIES),
    case(np.searchsorted, REALS[0], REALS, sorter=np.argsort(REALS[0])),
    case(np.unique, TIES, True, True, True),
    case(np.unique, TIES + 1j, return_inverse=True, return_counts=True),
    case(np.unique, EMPTY, return_inverse=True),
    case(np.unique, COUNTS > 0),
    case(np.unique, TIES, return_counts=True),
    case(np.union1d, TIES, STEPS),
    case(np.unique_counts, TIES),
    case(np.unique_counts, np.array([127, -128, 5, 127], "i1")),
    case(np.unique_counts, np.array([2**64 - 1, 2**64 - 9, 2**64 - 1], "u8")),
    case(np.unique_counts, np.array([2**62, -(2**63), 2**62])),
    case(np.unique_counts, EMPTY),
    case(np.unique_all, TIES),
    case(np.unique_all, np.array(3)),
    case(np.unique_counts, COUNTS),
    case(np.unique_inverse, COUNTS),
    case(np.unique_values, REALS),
    case(np.cumsum, COUNTS),
    case(np.cumsum, COUNTS > 0, 1),
    case(np.cumsum, CUBE, -2),
    case(np.cumsum, REALS * 3, 0, np.int16),
    case(np.cumsum, EMPTY),
    case(np.cumsum, np.array(2.0)),
    case(np.cumprod, REALS + 1j, 1),
    case(np.nancumsum, TIES, 0),
    case(np.nancumprod, np.where(REALS > 0, np.nan, REALS), axis=1),
    case(np.cumulative_sum, COUNTS, axis=1, include_initial=True),
    case(np.cumulative_prod, EMPTY, axis=0, include_initial=True),
    case(np.pad, REALS, 2, constant_values=7),
    case(np.pad, REALS, ((1, 4), (0, 3)), "reflect"),
    case(np.pad, REALS, 9, "reflect", reflect_type="even"),
    case(np.pad, REALS, (1, 2), "maximum", stat_length=2),
    case(np.pad, COUNTS, (2, 1), mode="edge"),
    case(np.pad, COUNTS, (5, 1), mode="wrap"),
    case(np.polyfit, REALS[0], REALS.T, 2),
    case(np.apply_along_axis, np.median, 0, REALS),
    case(np.apply_along_axis, np.roll, -1, COUNTS, shift=2),
    case(np.corrcoef, REALS),
    case(np.corrcoef, REALS[0], REALS[1]),
    case(np.corrcoef, REALS[0]),
    case(np.cov, REALS, rowvar=False),
    case(np.cov, COUNTS, COUNTS * 2, bias=True),
    case(np.cov, REALS.T, REALS[0], rowvar=False, ddof=2),
    case(np.cov, REALS[0]),
    case(np.cov, REALS + 1j * REALS[::-1]),
    case(np.cov, REALS, fweights=np.arange(REALS.shape[1])),
    case(np.diag, REALS[0], 1),
    case(np.digitize, REALS, [-1, 0, 1]),
    case(np.digitize, [0.5, 2], STEPS[:-1], right=True),
    case(np.ediff1d, REALS),
    case(np.isin, COUNTS, [1, -3]),
    case(np.union1d, COUNTS, [1, -3]),
    *(
        case(getattr(np.fft, name), CUBE, axis=1)
        for name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
    ),
    *(case(getattr(np.fft, kind + rank), CUBE) for kind in ("fft", "ifft", "rfft", "irfft") for rank in "n2"),
    case(np.fft.rfft, COUNTS, 12, 0, "ortho"),
    case(np.fft.irfftn, CUBE + 1j, (2, 7), (2, 0)),
    case(np.fft.fft, EMPTY),
    case(np.fft.fftshift, CUBE),
    case(np.fft.fftshift, EMPTY),
    case(np.fft.ifftshift, CUBE, axes=[0, 2]),
    *(case(np.linalg.norm, REALS, order) for order in (None, 1, -1, 2, -2, np.inf, -np.inf, "fro", "nuc")),
    *(case(np.linalg.norm, COUNTS, order, 1) for order in (None, 0, 1, 3, 0.5, np.inf, -np.inf)),
    case(np.linalg.norm, CUBE),
    case(np.linalg.norm, CUBE, 1, (2, 0), True),
    case(np.linalg.norm, EMPTY, np.inf, 0),
    case(np.linalg.vector_norm, CUBE + 1j, axis=(0, 2), ord=-3, keepdims=True),
    case(np.linalg.matrix_norm, CUBE, ord=np.inf, keepdims=True),
    *(case(getattr(np.linalg, name), SQUARES) for name in ("det", "slogdet", "inv", "matrix_transpose")),
    *(case(getattr(np.linalg, name), CUBE) for name in ("pinv", "qr", "svd", "svdvals", "diagonal", "trace")),
    *(case(getattr(np.linalg, name), POSITIVE) for name in ("cholesky", "eigh", "eigvalsh")),
    case(np.linalg.inv, np.empty((0, 2, 2))),
    case(np.linalg.qr, REALS.T, "complete"),
    case(np.linalg.svd, REALS, False),
    case(np.linalg.svd, REALS, compute_uv=False),
    case(np.linalg.solve, np.fliplr(np.eye(4)), np.arange(4)),  # its leading blocks are singular
    case(np.linalg.solve, SQUARES, CUBE[0]),
    case(np.linalg.matrix_rank, np.outer(REALS[0], REALS[1])),
    case(np.linalg.matrix_power, COUNTS[:, :5], 2),
    case(np.linalg.matrix_power, SQUARES, -2),
    case(np.linalg.lstsq, REALS, REALS[:, 0]),
    case(np.linalg.outer, REALS[0], REALS[1]),
    case(np.linalg.matmul, REALS, REALS.T),
    case(np.linalg.vecdot, REALS, REALS),
    case(np.linalg.vecdot, SQUARES[0], SQUARES[1, 0], axis=0),
    case(np.linalg.cross, CUBE, CUBE[:, ::-1], axis=0),
    case(np.linalg.tensordot, CUBE, CUBE[0]),
]


@pytest.mark.parametrize(("function", "args", "options"), CASES)
def test_the_table_gives_what_numpy_gives(function, args, options):
    with np.errstate(all="ignore"):
        expected = function(*args, **options)
    if function is np.unique_values:
        expected = np.sort(expected)
    got = NUMPY_FUNCTIONS[function](*map(lazy, args), **{key: lazy(each) for key, each in options.items()})
    assert_same(got, expected)


@pytest.mark.parametrize(("rows", "sides"), [(61, ()), (61, (2,)), (61, (9,)), (4, ()), (2, (2,))])
@pytest.mark.parametrize("dtype", ["f4", "c16", "i2"])
def test_least_squares(rows, sides, dtype):
    a, b = (RNG.normal(size=(rows, *more, 2)) @ [9, 9j if dtype == "c16" else 9] for more in ((3,), sides))
    a, b = a.astype(dtype), b.astype(dtype)
    found = nf.compute(*np.linalg.lstsq(nf.asarray(a, (12, 3)), b, rcond=None))
    for got, wanted in zip(found, np.linalg.lstsq(a, b), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5 if dtype == "f4" else 1e-11, strict=True)


def test_least_squares_of_dependent_columns():
    a, b = RNG.normal(size=(61, 2)) @ [[1, 0, 1], [0, 1, 1]], RNG.normal(size=61)
    solution, _, rank, _ = nf.compute(*np.linalg.lstsq(nf.asarray(a, (12, 3)), b))
    np.testing.assert_allclose(solution, np.linalg.lstsq(a, b)[0])
    assert rank == 2


def test_every_entry_of_the_table_has_a_case():
    assert {each.values[0] for each in CASES} >= set(DELEGATED)


def test_a_descending_sort_is_stable():
    values = np.nan_to_num(TIES, nan=9.0)
    order = np.argsort(-values, axis=0, stable=True)
    assert_same(nf.argsort(lazy(values), axis=0, descending=True), order)
    got = nf.sort(lazy(values), axis=0, descending=True).compute()
    assert got.tobytes() == np.take_along_axis(values, order, 0).tobytes()  # the zeros' signs too


def test_nan_sorts_last_in_bfloat16():
    got = nf.sort(np.array([2, np.nan, 1, 3, np.nan, 0], ml_dtypes.bfloat16)).compute()
    assert got.dtype == ml_dtypes.bfloat16
    np.testing.assert_array_equal(got.astype(float), [0, 1, 2, 3, np.nan, np.nan])


def test_running_sums_do_not_stall():
    assert nf.cumsum(nf.ones(4000, "float16"))[-1].compute() == 4000
    assert nf.cumsum(np.float32([2**24, 1, 1]))[-1].compute() == 2**24 + 2


@pytest.mark.parametrize("order", [2, 3, 0.5, -2])
def test_norms_do_not_overflow(order):
    got = nf.linalg.vector_norm([3e200, 4e200], ord=order).compute()
    assert got == pytest.approx(1e200 * np.linalg.norm([3, 4], order), rel=1e-14)


def test_frequencies():
    for n in (1, 6, 7):
        assert_same(nf.fft.fftfreq(n, d=0.1), np.fft.fftfreq(n, 0.1))
        assert_same(nf.fft.rfftfreq(n, d=0.1), np.fft.rfftfreq(n, 0.1))


def test_a_tall_matrix_is_factored_in_pieces():
    values = RNG.normal(size=(61, 3))
    x = nf.asarray(values, chunks=(12, 3))
    q, r = nf.compute(*nf.linalg.qr(x))
    u, s, vh = (each.compute() for each in nf.linalg.svd(x, full_matrices=False))
    for got, expected in [(q @ r, values), (q.T @ q, np.eye(3)), (np.triu(r), r), (u * s @ vh, values)]:
        np.testing.assert_allclose(got, expected, atol=1e-12)
    tall = nf.random((100_000, 4), seed=1)
    with nf.options(memory_limit="12MiB", threads=1):  # too little for the whole of it
        got = nf.linalg.svdvals(tall.T).compute()
    np.testing.assert_allclose(got, np.linalg.svdvals(tall.compute()))


@pytest.mark.parametrize("function", [nf.fft.fft, nf.linalg.inv])
def test_slices_that_do_not_fit_are_refused(function, no_compute):
    with nf.options(memory_limit="16MiB"), pytest.raises(nf.MemoryLimitError, match="whole slices"):
        function(nf.zeros((2**21, 2**21)))


def test_slices_that_fit_are_sorted_whatever_the_size_of_the_array():
    x = nf.random((512, 4096), seed=0, chunks=(512, 128))
    with nf.options(memory_limit="12MiB", threads=1):
        got = nf.sort(x, axis=0)[256].compute()
    np.testing.assert_array_equal(got, np.sort(x.compute(), axis=0)[256])


def test_unique_says_that_it_computes_and_keeps_to_the_limit():
    with nf.options(prevent_unpack=True), pytest.raises(nf.ImplicitComputeError, match="unique"):
        nf.unique_values(nf.arange(3))
    with nf.options(memory_limit="8MiB"), pytest.raises(nf.MemoryLimitError, match="memory_limit is 8"):
        nf.unique_values(nf.arange(300_000, chunks=50_000))


def test_explain_names_what_dask_array_does(no_compute):
    x = nf.random((100, 100))
    plan = (nf.fft.fft(nf.linalg.inv(nf.sort(x)) + 1) * 2).sum().explain()
    assert plan.delegated == ("inv", "fft")
    assert "dask.array   inv, fft" in repr(plan)
    assert nf.linalg.norm(x, 1).explain().delegated == ()


def test_it_runs_on_a_cluster(client):
    x = lazy(TIES)
    assert_same(nf.sort(x, axis=0), np.sort(TIES, axis=0))
    assert_same(tuple(nf.unique_all(x)), np.unique_all(TIES))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: nf.sort(x, axis=2), np.exceptions.AxisError, "axis 2"),
        (lambda x: nf.cumulative_sum(x), ValueError, "needs an axis"),
        (lambda x: nf.searchsorted(x, 1), ValueError, "vector"),
        (lambda x: nf.fft.fft(x, n=0), ValueError, "one point"),
        (lambda x: nf.linalg.inv(x), np.linalg.LinAlgError, "square"),
        (lambda x: nf.linalg.norm(x, 3), ValueError, "matrix norm"),
        (lambda x: np.unique(x, axis=2), np.exceptions.AxisError, "axis 2"),
        (lambda x: np.sort(x, order="name"), TypeError, "order="),
        (lambda x: np.partition(x, 7), ValueError, "out of bounds"),
        (lambda x: np.argpartition(x, 1.0), TypeError, "integers"),
        (lambda x: np.lexsort((x, x[0])), ValueError, "one shape"),
        (lambda x: np.linalg.lstsq(x, x[0]), np.linalg.LinAlgError, "as many rows"),
        (lambda x: nf.fft.fftfreq(3, device="cuda"), ValueError, "device"),
        (lambda x: np.pad(x, 1, "reflect", reflect_type="odd"), ValueError, "odd"),
    ],
)
def test_bad_arguments(call, error, words, no_compute):
    with pytest.raises(error, match=words):
        call(lazy(REALS))


def test_importing_ndfold_leaves_the_heavy_libraries_alone():
    code = "import sys, ndfold; print(*{'dask.array', 'xarray', 'torch', 'pandas'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []


def test_storing_over_what_dask_array_reads():
    z = np.arange(4e6).reshape(2000, 2000)
    expected = z[::-1].copy()
    nf.store(nf.sort(nf.asarray(z, chunks=(100, -1)))[::-1], z)
    np.testing.assert_array_equal(z, expected)


@pytest.mark.parametrize("chunks", [1, None])
@pytest.mark.parametrize(
    ("name", "dtype", "fitting", "next_term"),
    [
        ("cumsum", "i8", [2**62, -(2**62), 2**62, 2**62 - 1], 1),
        ("cumsum", "i8", [-(2**62), -(2**62)], -1),
        ("cumsum", "u8", [2**63, 2**63 - 1], 1),
        ("cumsum", "i1", [100, 27], 1),
        ("cumprod", "i8", [-(2**31), 2**32], -1),
        ("cumprod", "u8", [2**32, 2**31], 2),
        ("cumprod", "i1", [-2, 64], 2),
    ],
)
def test_running_integers_are_exact_or_raise(name, dtype, fitting, next_term, chunks):
    function, values = getattr(nf, name), np.array([*fitting, next_term, 0], dtype)
    found = function(nf.asarray(values[:-2], chunks), dtype=dtype).compute()
    assert found.tolist() == getattr(np, name)(np.array(fitting, object)).tolist()
    with pytest.raises(OverflowError, match=f"{name.removeprefix('cum')}.* does not fit"):
        function(nf.asarray(values, chunks), dtype=dtype).compute()
