"""Kernels for one element are compiled at a lower level, which must change no bit."""

import ml_dtypes
import numpy as np
import pytest

import ndfold as nf

FUNCTIONS = [np.exp, np.log, np.tanh, np.sin, np.sqrt, np.rint, lambda x: x * x + x, lambda x: x // 3]


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", ml_dtypes.bfloat16, "i4"])
def test_one_element_gets_the_bits_that_many_do(processor, dtype):
    values = np.random.default_rng(0).uniform(1, 9, 12).astype(dtype)
    together = nf.compute(*(f(nf.asarray(values)) for f in FUNCTIONS))
    for i in range(len(values)):
        alone = nf.compute(*(f(nf.asarray(values[i : i + 1])) for f in FUNCTIONS))
        assert [each.tobytes() for each in alone] == [each[i].tobytes() for each in together]
