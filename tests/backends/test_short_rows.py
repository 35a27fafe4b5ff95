"""Rows of a few elements, which a kernel takes either along each row or down each column."""

import ml_dtypes
import numpy as np
import pytest
from scipy.special import softmax

import ndfold as nf

WIDTHS = 2, 3, 4, 5, 7, 8, 9, 16, 17, 31, 63, 64, 65


@pytest.fixture(autouse=True)
def compiled():
    with nf.options(backend="llvm"):
        yield


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "f2", ml_dtypes.bfloat16, "f4", "f8", "c8"])
def test_a_row_or_a_column_is_broadcast(dtype):
    for width in WIDTHS:
        a = np.random.default_rng(width).integers(0, 9, (100_003 // width, width)).astype(dtype)
        x = nf.asarray(a)
        by_row, by_column = nf.compute(x * a[0], x * a[:, :1])
        np.testing.assert_array_equal(by_row, a * a[0], strict=True)
        np.testing.assert_array_equal(by_column, a * a[:, :1], strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("axis", [0, 1])
def test_reductions(dtype, axis):
    for width in WIDTHS:
        a = np.random.default_rng(width).standard_normal((100_003 // width, width)).astype(dtype)
        x, wide = nf.asarray(a), a.astype("f8")
        found = nf.compute(x.sum(axis), x.var(axis), x.max(axis), x.argmin(axis), x.softmax(axis))
        expected = wide.sum(axis), wide.var(axis), a.max(axis), a.argmin(axis), softmax(wide, axis)
        for pair in zip(found, expected, strict=True):
            np.testing.assert_allclose(*pair, rtol=1e-5)


@pytest.mark.parametrize("width", [10, 32, 64])
@pytest.mark.parametrize(
    "job", [lambda x: x.softmax(), lambda x: x.var(0), lambda x: x - np.ones(x.shape[1])]
)
def test_rows_of_ten_or_more_are_not_gathered(width, job):
    source = str(job(nf.asarray(np.ones((50_000, width), "f4"))).explain(source=True))
    assert "llvm.masked.load" in source
    assert "llvm.masked.gather" not in source and "llvm.masked.scatter" not in source


@pytest.mark.parametrize(("dtype", "is_gathered"), [("f4", False), ("f8", True)])
def test_a_long_fold_of_wide_values_does_not_follow_short_rows(dtype, is_gathered):
    a = np.random.default_rng(0).random((20_000, 5, 6)).astype(dtype)
    job = nf.asarray(a).sum((0, 2))
    assert ("llvm.masked.gather" in str(job.explain(source=True))) == is_gathered
    np.testing.assert_allclose(job.compute(), a.sum((0, 2), "f8"), rtol=1e-6)
