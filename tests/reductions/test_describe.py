import numpy as np
import pytest
from reductions.comparing import random_values
from reductions.oracles import BF16, expected

import ndfold as nf
from ndfold.array.summaries import statistics


@pytest.mark.parametrize("dtype", ["bool", "int8", BF16, "float32", "float64", "complex64"], ids=str)
@pytest.mark.parametrize("axis", [None, 1])
def test_statistics_are_of_the_finite_values(backend, dtype, axis):
    x = random_values(np.random.default_rng(0), (3, 21), np.dtype(dtype))
    if x.dtype.kind not in "biu":
        x[0, :3], x[2] = [np.nan, np.inf, -np.inf], np.nan
    stats = nf.describe(nf.asarray(x, chunks=(2, 16)), axis)
    counted = {"count": np.ones(x.shape, bool), "nan": np.isnan(x), "inf": np.isinf(x), "zeros": x == 0}
    for name, mask in counted.items():
        np.testing.assert_array_equal(stats.pop(name), mask.sum(axis), name, strict=True)
    if x.dtype.kind == "c":
        assert np.isnan([stats.pop("min"), stats.pop("max")]).all()
    assert {"absmax", "mean", "std", "norm2"} <= set(stats)
    for name, actual in stats.items():
        assert expected(name, x, axis=axis, where=np.isfinite(x)).fault(actual) is None, name


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_an_empty_array(backend, dtype):
    answers = dict.fromkeys(["count", "nan", "inf", "zeros", "absmax", "norm2"], 0)
    answers |= dict.fromkeys(["min", "max", "mean", "std"], np.nan)
    np.testing.assert_equal(nf.describe(np.empty((0, 3), dtype)), answers)


def test_it_takes_one_read(no_compute):
    x = nf.asarray(np.zeros(10**6, "f4"))
    assert sum(each.bytes_read for each in nf.explain(*statistics(x).values()).passes) == x.nbytes
