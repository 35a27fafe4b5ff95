"""The paths that only long rows take: whole iterations, panels, and the sample that centres a variance."""

import numpy as np
import pytest
import scipy.special

import ndfold as nf
from ndfold.backends.llvm import cache_blocking


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 9, -9, 0])
def test_one_odd_value_in_any_lane(processor, dtype, odd):
    values = np.random.default_rng(0).uniform(1, 2, (150, 150)).astype(dtype)
    np.fill_diagonal(values, odd)
    x = nf.asarray(values)
    for axis in 0, 1:
        got = nf.compute(
            x.max(axis), x.min(axis), x.absmax(axis), x.absmin(axis), (x > 1.5).count_nonzero(axis)
        )
        sizes = abs(values)
        wanted = (
            values.max(axis),
            values.min(axis),
            sizes.max(axis),
            sizes.min(axis),
            (values > 1.5).sum(axis),
        )
        np.testing.assert_equal(got, wanted)


def test_entropy_terms_over_the_whole_range(processor):
    rng = np.random.default_rng(0)
    anywhere = rng.integers(0, 0x7B000000, 4000, np.uint32).view("f4")
    special = [0, -0.0, 1, -1, -1e-45, 1e-45, np.inf, -np.inf, np.nan, 0.75, 1.5, 1 - 2**-24, 1 + 2**-23]
    terms = np.concatenate([anywhere, rng.uniform(0.3, 3, 4000), special]).astype("f4")
    for length in 64, 16:  # a whole iteration, and a masked vector
        got = nf.entropy(np.repeat(terms[:, None], length, 1), axis=1).compute()
        with np.errstate(all="ignore"):
            wanted = np.where(terms < 0, np.nan, scipy.special.entr(terms.astype("f8"))) * length
            np.testing.assert_allclose(got, wanted.astype("f4"), rtol=4e-7, atol=1.5e-45)


@pytest.mark.parametrize(("dtype", "lowest", "rtol"), [("f4", -110, 3e-7), ("f8", -750, 5e-16)])
def test_weights_down_to_where_they_vanish(processor, dtype, lowest, rtol):
    gaps = np.append(np.linspace(lowest, -40, 20_000), [-1e30, -np.inf]).astype(dtype)
    got = nf.softmax(np.stack([np.zeros_like(gaps), gaps], 1)).compute()[:, 1]
    np.testing.assert_allclose(got, np.exp(gaps), rtol=rtol, atol=np.finfo(dtype).smallest_subnormal)
    assert not got[-2:].any() and not got[:20].any()


@pytest.mark.parametrize("backend", ["llvm", "numpy"])
@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("first", [1, 1 / 16, 1 / 2**18])
def test_variance_when_the_first_values_are_unlike_the_rest(backend, axis, first):
    values = np.full(2**18, 1e7 + 1, "f4")
    values[: max(int(first * values.size), 1)] = 1e7 if first == 1 else -3e7
    values = values.reshape(512, 512)
    values = values.T.copy() if axis == 1 else values
    with nf.options(backend=backend):
        np.testing.assert_allclose(nf.var(values, axis).compute(), values.var(axis, "f8"), rtol=1e-7)


SEVERAL_LOOPS = {
    "logsumexp": lambda x: x.logsumexp(-1),
    "softmax": lambda x: x.softmax(),
    "positions": lambda x: (x + nf.arange(len(x))[:, None, None]).argmax((1, 2)),
    "a broadcast input": lambda x: ((x * x[0]).log_softmax() * x[1]).softmax(1),
    "beside columns": lambda x: (x.var(-1), x.sum(0), x.softmax_entropy(-1)),
    "narrow results": lambda x: ((x > x.mean(-1, keepdims=True)), (x - x.max(1, keepdims=True)).astype("f2")),
}


@pytest.mark.parametrize("job", SEVERAL_LOOPS)
@pytest.mark.parametrize("in_memory", [False, True])
def test_panels_change_no_result(job, in_memory, tmp_path, monkeypatch):
    values = np.random.default_rng(0).standard_normal((37, 5, 1100), np.float32)
    np.save(tmp_path / "x.npy", values)
    cut, moved = [], cache_blocking._moved
    monkeypatch.setattr(cache_blocking, "_moved", lambda *args: cut.append(args) or moved(*args))
    # Each kind of source has a shape of its own, so that neither finds the other's kernels bound.
    x = nf.asarray(values) if in_memory else nf.open(tmp_path / "x.npy")[1:]
    with nf.options(backend="llvm"):
        got = nf.compute(SEVERAL_LOOPS[job](x))[0]
    assert cut
    with nf.options(backend="numpy"):
        wanted = nf.compute(SEVERAL_LOOPS[job](x))[0]
    for a, b in zip(got, wanted, strict=True) if isinstance(got, tuple) else [(got, wanted)]:
        np.testing.assert_allclose(a, b, rtol=3e-5, atol=1e-7)
