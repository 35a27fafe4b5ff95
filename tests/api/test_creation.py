from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse, stats

import ndfold as nf


@pytest.mark.parametrize("shape", [(), 0, 5, (2, 0, 3), [2, 3], np.array([3, 2])], ids=str)
@pytest.mark.parametrize("dtype", [None, bool, "u1", "f2", "bfloat16", "c8"])
def test_constants(backend, shape, dtype):
    got = nf.compute(nf.zeros(shape, dtype), nf.ones(shape, dtype), nf.full(shape, 7, dtype))
    want = np.zeros(shape, dtype), np.ones(shape, dtype), np.full(shape, 7, dtype)
    for pair in zip(got, want, strict=True):
        assert_array_equal(*pair, strict=True)


@pytest.mark.parametrize("value", [True, 2**63, -1.5, 1j, np.float16(2), [1, 2, 3]], ids=str)
def test_full_takes_its_dtype_from_the_value(value):
    assert_array_equal(nf.full((2, 3), value).compute(), np.full((2, 3), value), strict=True)


@pytest.mark.parametrize(
    "args",
    [
        (0,),
        (-3,),
        (41,),
        (3, 100, 7),
        (10, -30, -4),
        (5, 2),
        (2**63 - 5, 2**63 - 1),
        (-(2**63), 2**63 - 1, 2**62),
        (2**64 - 4, 2**64 - 1, 1, "u8"),
        (2.5,),
        (1, 1.3, 0.1),
        (0.3, -7.7, -0.13),
        (0, 1e-300, 1e300),
        (0, 40, 3, "f4"),
        (0, 40, 3, "u1"),
    ],
    ids=str,
)
def test_arange(backend, args):
    x, want = nf.arange(*args, chunks=7), np.arange(*args)
    assert_array_equal(x.compute(), want, strict=True)
    assert_array_equal(x[::-3].compute(), want[::-3], strict=True)


@pytest.mark.parametrize("stop", [np.array(3), nf.asarray([1, 3]).max()], ids=["numpy", "lazy"])
def test_arange_up_to_an_integer_array_gives_integers(stop):
    assert_array_equal(nf.arange(stop).compute(), np.arange(3), strict=True)


def test_a_slice_of_a_huge_arange(backend):
    assert nf.arange(2**62)[:: -(2**60) - 1].compute().tolist() == list(range(2**62)[:: -(2**60) - 1])


@pytest.mark.parametrize("ends", [(0, 1), (7.3, -2.1), (2, 2), (1j, 3), (np.float32(0.1), 9), (0, 2e-323)])
@pytest.mark.parametrize("endpoint", [True, False])
def test_linspace(backend, ends, endpoint):
    for num in 0, 1, 2, 37:
        got = nf.linspace(*ends, num, endpoint, chunks=8).compute()
        assert_array_equal(got, np.linspace(*ends, num, endpoint), strict=True)


def test_linspace_rounds_integers_down():
    assert_array_equal(nf.linspace(-3, 3, 9, dtype="i1").compute(), np.linspace(-3, 3, 9, dtype="i1"))


@pytest.mark.parametrize("distribution", ["uniform", "normal"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_random_depends_only_on_seed_and_position(backend, distribution, dtype):
    def make(seed=5, chunks=None):
        return nf.random((23, 41), seed=seed, dtype=dtype, distribution=distribution, chunks=chunks)

    whole = make().compute()
    assert whole.dtype == dtype
    with nf.options(element_threshold=50):
        assert_array_equal(make(chunks=(4, 7)).compute(), whole)
    assert_array_equal(make().T[::-3, 2::5].compute(), whole.T[::-3, 2::5])
    assert make()[7, 9].compute() == whole[7, 9]
    assert not (make(6).compute() == whole).any()


def test_random_without_a_seed_is_fixed_when_made():
    x = nf.random(9)
    assert_array_equal(x.compute(), x.compute())
    assert not (x == nf.random(9)).any()


@pytest.mark.parametrize(("distribution", "law"), [("uniform", "uniform"), ("normal", "norm")])
def test_random_follows_its_law(backend, distribution, law):
    x, y = nf.compute(*(nf.random(50_000, seed=seed, distribution=distribution) for seed in (1, 2)))
    assert stats.kstest(x, law).pvalue > 1e-3
    assert stats.pearsonr(x[1:], x[:-1]).pvalue > 1e-3
    assert stats.pearsonr(x, y).pvalue > 1e-3


@pytest.mark.parametrize("dtype", ["f2", "bfloat16", "f4"])
def test_uniform_never_rounds_up_to_one(dtype):
    x = nf.random(50_000, seed=0, dtype=dtype).compute()
    assert x.dtype == dtype
    assert 0 <= x.min() < 0.01 and 0.99 < x.max() < 1


def test_lists_of_lazy_arrays_are_joined():
    x = nf.arange(3)
    with nf.options(prevent_unpack=True):
        joined, typed = nf.asarray([[x.sum(), 0.5], x[1:]]), nf.asarray((x, x), dtype="i1")
    assert joined.tolist() == [[3, 0.5], [1, 2]]
    assert (typed.dtype, typed.tolist()) == ("i1", [[0, 1, 2]] * 2)


@pytest.mark.parametrize("kind", [sparse.coo_array, sparse.csr_array, sparse.csc_array])
def test_asarray_copies_a_sparse_array_if_asked(kind):
    matrix = kind(np.eye(2))
    x = nf.asarray(matrix, copy=True)
    matrix.data[:] = 5
    assert_array_equal(x.compute(), np.eye(2))


def test_asarray_does_not_copy():
    data = np.zeros(3)
    x = nf.asarray(data)
    data[1] = 4
    result = x.compute()
    assert result.tolist() == [0, 4, 0] and not np.shares_memory(result, data)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: nf.zeros((2, -1)), ValueError, "negative length"),
        (lambda: nf.zeros(2.5), TypeError, "shape"),
        (lambda: nf.zeros((True, 2)), TypeError, "shape"),
        (lambda: nf.zeros((1,) * 33), ValueError, "limit of 32"),
        (lambda: nf.zeros((2**40, 2**40)), ValueError, "limit"),
        (lambda: nf.zeros(2, "U3"), TypeError, "dtype"),
        (lambda: nf.zeros(2, chunks=0), ValueError, "chunks"),
        (lambda: nf.zeros(2, chunks=(1, 1)), ValueError, "chunks"),
        (lambda: nf.full(2, "a"), TypeError, "fill_value"),
        (lambda: nf.full(2, 300, "i1"), OverflowError, "300"),
        (lambda: nf.full(2, [1, 2, 3]), ValueError, "broadcast"),
        (lambda: nf.arange(0, 5, 0), ValueError, "step"),
        (lambda: nf.arange(np.inf), ValueError, "finite"),
        (lambda: nf.arange(-1e308, 1e308, 1e-9), ValueError, "arange.*limit"),
        (lambda: nf.arange(300, dtype="i1"), OverflowError, "299.*int8"),
        (lambda: nf.linspace(0, 1, -1), ValueError, "num"),
        (lambda: nf.linspace(0, 1, 2.5), TypeError, "num"),
        (lambda: nf.linspace(np.zeros(2), 1), TypeError, "start"),
        (lambda: nf.random(2, dtype="i4"), TypeError, "real floats"),
        (lambda: nf.random(2, seed=-1), ValueError, "seed"),
        (lambda: nf.random(3, 4), TypeError, "1 positional argument"),
        (lambda: nf.asarray("t.npy"), TypeError, "nf.open"),
        (lambda: nf.asarray(Path("t.npy")), TypeError, "nf.open"),
        (lambda: nf.random(2, distribution="beta"), ValueError, "distribution"),
        (lambda: nf.asarray(["a"]), TypeError, "dtype"),
        (lambda: nf.asarray([None]), TypeError, "object"),
        (lambda: nf.asarray(np.zeros(2, "M8[s]")), TypeError, "datetime"),
        (lambda: nf.asarray(np.ma.array([1], mask=[1])), TypeError, "mask"),
        (lambda: nf.ones(2) + [nf.ones(2)], TypeError, "lazy arrays"),  # noqa: RUF005
        (lambda: nf.asarray([nf.ones(2), 1]), ValueError, r"shapes \(2,\) and \(\)"),
    ],
)
def test_bad_arguments(make, error, message, no_compute):
    with pytest.raises(error, match=message):
        make()
