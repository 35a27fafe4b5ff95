"""NumPy's functions of floats' exponents and integers' divisors, and its Bessel function."""

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
import scipy.special
from api.test_elementwise import assert_same, edges, pairs

import ndfold as nf

pytestmark = pytest.mark.filterwarnings("ignore:::(?!ndfold).*")


def check(calls, *given):
    found, wanted = calls(*map(nf.asarray, given)), calls(*given)
    assert not nf.explain(*found).delegated
    for got, want in zip(nf.compute(*found), wanted, strict=True):
        assert_same(got, want)


@pytest.mark.parametrize(
    "dtype", [np.dtype(each) for each in ("f2", ml_dtypes.bfloat16, "f4", "f8")], ids=str
)
def test_exponents(backend, dtype):
    powers = np.array([-3000, -1075, -1074, -150, -149, -25, -1, 0, 3, 127, 276, 1024, 2097, 2**31 - 1], "i4")
    x, n = (each.ravel() for each in np.meshgrid(edges(dtype), powers))
    check(lambda x, n: [*np.frexp(x), np.spacing(x), np.ldexp(x, n), np.ldexp(x, -3)], x, n)


@pytest.mark.parametrize("dtype", ["i1", "u2", "i8", "u8"])
def test_divisors(backend, dtype):
    x, y = pairs(np.dtype(dtype), np.dtype(dtype))
    check(lambda x, y: [np.gcd(x, y), np.lcm(x, y), np.gcd(x, 12), np.frexp(x)[1]], x, y)


def test_divisors_of_a_sparse_array():
    x = scipy.sparse.csr_array(np.arange(-9, 21).reshape(5, 6) % 9 * 2)
    for function in np.gcd, np.lcm:
        np.testing.assert_array_equal(function(nf.asarray(x), 12).sum(1), function(x.toarray(), 12).sum(1))


@pytest.mark.parametrize(("dtype", "largest", "ulps"), [("f4", 91, 0.6), ("f8", 709, 12)])
def test_i0(dtype, largest, ulps):
    x = np.r_[np.linspace(-25, 25, 5001), np.linspace(25, largest, 999)].astype(dtype)
    wanted = scipy.special.i0(x.astype("f8"))
    np.testing.assert_allclose(np.i0(nf.asarray(x)).compute(), wanted, rtol=ulps * np.finfo(dtype).eps)
