"""Reductions over small windows and short stacks, which become elementwise work on views."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view as windows

import ndfold as nf

RNG = np.random.default_rng(0)
VALUES = np.where(RNG.random((400, 500)) < 0.01, np.nan, RNG.normal(size=(400, 500))).astype("f4")
KERNEL = RNG.normal(size=(3, 3)).astype("f4")

SHIFTED = {
    "a mean": lambda x: windows(x, (3, 3)).mean(axis=(2, 3)),
    "a convolution": lambda x: (windows(np.pad(x, 1), (3, 3)) * KERNEL).sum(axis=(2, 3), keepdims=True),
    "taps": lambda x: np.vecdot(windows(x, 3, axis=0), KERNEL[0]),
    "taps along rows": lambda x: np.vecdot(windows(x, 3, axis=1), KERNEL[0]),
    "without NaN": lambda x: np.nanmax(windows(x[::-1], 4, axis=1)[:, ::-2], axis=-1),
    "a mask": lambda x: (view := windows(x.T, 3, axis=0)).sum(axis=2, where=view > 0),
    "from the centre": lambda x: (windows(x, (3, 3)) > x[1:-1, 1:-1, None, None]).sum(axis=(2, 3)),
    "a stack": lambda x: np.stack([x, x[::-1] * 2, x[:, ::-1]]).mean(axis=0),
    "a weighted stack": lambda x: np.nansum(np.stack([x, -x[::-1], x], axis=-1) * KERNEL[0], axis=-1),
    "joined stacks": lambda x: np.concatenate([x.reshape(2, 200, 500), x[None, :200]]).max(axis=0),
    "positions in a stack": lambda x: np.stack([x, x[::-1]]).argmax(axis=0),
    "positions": lambda x: windows(x, 3, axis=1).argmax(axis=2),
    "a variance": lambda x: windows(x, 3, axis=1).var(axis=2),
    "float64 taps": lambda x: np.einsum("ijk,k", windows(x, 5, axis=0), np.hamming(5)),
    "taps by a product": lambda x: windows(x, 5, axis=1) @ np.hamming(5),
    "a vector times a stack": lambda x: KERNEL[0] @ np.stack([x, x[::-1], 2 * x], axis=1),
    "a transposed stack": lambda x: np.tensordot(KERNEL[0], np.stack([x, x[::-1], 2 * x]), 1),
}
OTHERS = {
    "computed values": lambda x: windows((x > 0).astype("u1"), 2, axis=0).sum(axis=2),
    "one axis of two": lambda x: windows(x, (2, 2)).max(axis=2),
    "across windows": lambda x: windows(x[:6], 3, axis=0).repeat(50, axis=1).sum(axis=0),
    "a median": lambda x: np.median(windows(x, 3, axis=1), axis=2),
}


@pytest.mark.parametrize("name", SHIFTED | OTHERS)
def test_as_numpy(tmp_path, backend, name):
    np.save(tmp_path / "x.npy", VALUES)
    job = (SHIFTED | OTHERS)[name]
    lazy, wanted = job(nf.open(tmp_path / "x.npy")), job(VALUES)
    np.testing.assert_allclose(lazy.compute(), wanted, atol=1e-5, strict=True)
    if name in SHIFTED:
        assert not any(each.reductions for each in lazy.explain().passes)


@pytest.mark.parametrize(
    ("elements", "job", "wanted"),
    [
        ([1, 1e17, -1e17, 1], lambda x: x.sum(0), 2),
        ([1e308, 1e308, -1e308], lambda x: x.sum(0), 1e308),
        ([3e180, 4e180], lambda x: x.norm2(0), 5e180),
        ([3e-180, 4e-180], lambda x: x.norm2(0), 5e-180),
        ([1e12 + 1, 1e12 + 3], lambda x: x.var(0), 1),
        ([2.0**900, 2.0**900, 2.0**-900, 2.0**-900], lambda x: x.prod(0), 1),
        ([2.0**600, -(2.0**600), 2.0**580], lambda x: x.vecdot(np.full((3, 1), 2.0**430), 0), 2.0**1010),
        ([np.nan, np.nan, -np.inf, -np.inf], lambda x: x.argmax(0, skipna=True), 2),
        ([0, -50.0], lambda x: x.logsumexp(0), np.exp(-50)),
    ],
)
def test_a_stack_keeps_the_promises_of_accuracy(backend, elements, job, wanted):
    lazy = job(nf.stack([nf.asarray(np.full(2**16, each, "f8")) for each in elements]))
    assert not any(each.reductions for each in lazy.explain().passes)
    np.testing.assert_allclose(lazy.compute(), wanted, rtol=1e-14)


def test_a_longer_filter_of_a_long_signal(tmp_path):
    signal, taps = RNG.normal(size=2**20 + 99).astype("f4"), np.hamming(33).astype("f4")
    np.save(tmp_path / "x.npy", signal)
    valid, same = (np.convolve(nf.open(tmp_path / "x.npy"), taps, mode) for mode in ("valid", "same"))
    assert not any(each.reductions for each in valid.explain().passes)
    np.testing.assert_allclose(valid.compute(), np.convolve(signal, taps, "valid"), atol=1e-5)
    np.testing.assert_allclose(same.compute(), np.convolve(signal, taps, "same"), atol=1e-5)


@pytest.mark.parametrize("x", [VALUES, VALUES[0]], ids=["rows", "a vector"])
def test_long_windows_along_the_last_axis_are_walked(x):
    lazy, view = windows(nf.asarray(x), 50, axis=-1), windows(x, 50, axis=-1)
    for job in np.nanmean, np.argmax, lambda w, axis: (w * w).sum(axis):
        np.testing.assert_allclose(job(lazy, axis=-1).compute(), job(view, axis=-1), atol=1e-4)
        assert not any(each.reductions for each in job(lazy, axis=-1).explain().passes)


def test_frames_that_lie_far_apart_are_whole_in_a_block():
    signal, taper = RNG.normal(size=2**21).astype("f4"), np.hanning(256).astype("f4")
    lazy = windows(nf.asarray(signal), 256)[::128] * taper
    assert lazy.explain().passes[0].block[-1] == 256
    np.testing.assert_array_equal(lazy.compute(), windows(signal, 256)[::128] * taper)
