import numpy as np
import pytest
from scipy.special import log_softmax, rel_entr, softmax

import ndfold as nf


def logits(seed, dtype):
    rng = np.random.default_rng(seed)
    return np.where(np.arange(50) % 7 == 3, -np.inf, rng.standard_normal((4, 6, 50)) * 5).astype(dtype)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-6), ("f8", 1e-13), ("f2", 1e-6)])
@pytest.mark.parametrize("chunks", [None, (3, 4, 7)])
def test_against_scipy(dtype, tolerance, chunks, backend):
    p, q, labels = logits(0, dtype), logits(1, dtype), np.arange(24).reshape(4, 6)
    x, y, (p, q) = nf.asarray(p, chunks), nf.asarray(q, chunks), (p.astype("f8"), q.astype("f8"))
    expected = -np.take_along_axis(log_softmax(p, -1), labels[..., None], -1)[..., 0]
    np.testing.assert_allclose(nf.cross_entropy(x, labels), expected, rtol=tolerance)
    np.testing.assert_allclose(nf.cross_entropy(x.T, labels.T, axis=0), expected.T, rtol=tolerance)
    expected = rel_entr(softmax(p, -1), softmax(q, -1)).sum(-1)
    np.testing.assert_allclose(nf.kl_divergence(x, y), expected, rtol=tolerance)


def test_small_losses_keep_their_digits():
    assert nf.cross_entropy(np.float32([50, 0]), 0).compute() == pytest.approx(np.exp(-50), rel=1e-6, abs=0)
    close = nf.kl_divergence(np.float32([0, 0]), np.float32([0, 2**-12])).compute()
    assert close == pytest.approx(2**-27, rel=1e-6, abs=0)


def test_masks():
    p, q = [[0, -np.inf], [0, -2000], [-np.inf, -np.inf]], [[0, -np.inf], [0, -np.inf], [0, 0]]
    np.testing.assert_array_equal(nf.kl_divergence(p, q), [0, np.inf, np.nan])
    np.testing.assert_array_equal(nf.cross_entropy(p, [1, -100, 0], ignore_index=-100), [np.inf, 0, np.nan])


def test_one_read(no_compute):
    x, y = (nf.random((10**5, 50_257), seed=seed, dtype="f4") for seed in (0, 1))
    assert len(nf.cross_entropy(x, nf.zeros(10**5, "i8")).explain(scheduler="sync").passes) == 1
    assert len(nf.kl_divergence(x, y).explain(scheduler="sync").passes) == 1


def test_bad_labels():
    with pytest.raises(IndexError, match="ignore_index"):
        nf.cross_entropy([[1.0, 2.0]], [-100]).compute()
    with pytest.raises(ValueError, match=r"need \(1,\)"):
        nf.cross_entropy([[1.0, 2.0]], [0, 1])
    with pytest.raises(TypeError, match="integers"):
        nf.cross_entropy([[1.0, 2.0]], [0.0])
