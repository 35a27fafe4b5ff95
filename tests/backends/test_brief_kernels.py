"""Kernels for a few elements are compiled at a lower level, which must change no bit."""

import ml_dtypes
import numpy as np
import pytest

import ndfold as nf

FUNCTIONS = [np.exp, np.log, np.tanh, np.sin, np.sqrt, np.rint, lambda x: x * x + x, lambda x: x // 3]


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", ml_dtypes.bfloat16, "i4"])
def test_a_few_elements_get_the_bits_that_many_do(processor, dtype):
    values = np.random.default_rng(0).uniform(1, 9, 10_000).astype(dtype)
    together = nf.compute(*(f(nf.asarray(values)) for f in FUNCTIONS))
    for some in [slice(i, i + n) for n in (1, 5, 37) for i in range(12)]:
        apart = nf.compute(*(f(nf.asarray(values[some])) for f in FUNCTIONS))
        assert [each.tobytes() for each in apart] == [each[some].tobytes() for each in together]
