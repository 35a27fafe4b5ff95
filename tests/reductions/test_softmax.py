import numpy as np
import pytest
import scipy.special
from reductions.oracles import BF16, mp, result_dtype

import ndfold as nf

nan, inf = np.nan, np.inf


@pytest.mark.parametrize("dtype", ["int8", "float16", BF16, "float32", "float64"], ids=str)
@pytest.mark.parametrize(("axis", "chunks"), [(-1, None), (0, None), ((0, 2), (2, 2, 8))])
def test_against_scipy(backend, dtype, axis, chunks):
    data = (np.random.default_rng(0).normal(size=(3, 4, 19)) * 2 + 100).astype(dtype)
    x, gives = nf.asarray(data, chunks=chunks), result_dtype("mean", data.dtype)
    bound = 1e-6 if gives == np.float32 else 1e-14
    probabilities, logarithms = nf.compute(x.softmax(axis), x.log_softmax(axis))
    assert probabilities.dtype == logarithms.dtype == gives
    np.testing.assert_allclose(probabilities, scipy.special.softmax(data.astype(float), axis), rtol=bound)
    wanted = scipy.special.log_softmax(data.astype(float), axis)
    np.testing.assert_allclose(logarithms, wanted, rtol=bound, atol=1e-15)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-6), ("float64", 1e-14)])
def test_the_most_likely_element_keeps_its_logarithm(backend, dtype, bound):
    result = nf.log_softmax(np.array([1000, 950], dtype)).compute()
    np.testing.assert_allclose(result, [float(-mp.log1p(mp.exp(-50))), -50], rtol=bound)


@pytest.mark.parametrize("chunks", [None, (-1, 1)])
def test_special_values_stay_in_their_slice(backend, chunks):
    data = [[1e308, -inf, 1e308], [-1e308, 1e308, 0], [nan, 1, 1], [inf, 1, 1], [-inf] * 3]
    x = nf.asarray(data, chunks=chunks)
    plain, skipped, logarithms = nf.compute(x.softmax(), x.softmax(skipna=True), x.log_softmax())
    np.testing.assert_array_equal(plain, [[0.5, 0, 0.5], [0, 1, 0], *[[nan] * 3] * 3])
    np.testing.assert_array_equal(skipped[2], [nan, 0.5, 0.5])
    np.testing.assert_allclose(
        logarithms[:2], [[-np.log(2), -inf, -np.log(2)], [-inf, 0, -1e308]], rtol=1e-15
    )
    assert np.isnan(logarithms[2:]).all()


@pytest.mark.parametrize("chunks", [None, (-1, 1)])
def test_excluded_elements_have_no_probability(backend, chunks):
    x = nf.asarray([[1, nan, 1], [1e300, 0, inf], [1, 2, 3]], chunks=chunks)
    where = np.array([[1, 0, 1], [0, 1, 0], [0, 0, 0]], bool)
    probabilities, logarithms = nf.compute(x.softmax(where=where), x.log_softmax(where=where))
    np.testing.assert_array_equal(probabilities, [[0.5, 0, 0.5], [0, 1, 0], [0, 0, 0]])
    np.testing.assert_allclose(np.exp(logarithms), probabilities, rtol=1e-15)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(backend, shape):
    assert nf.softmax(np.empty(shape)).compute().shape == shape


def test_complex_logits_are_refused(no_compute):
    with pytest.raises(TypeError, match="softmax is not defined for complex"):
        nf.log_softmax([1j])
