import numpy as np
import pytest

import ndfold as nf

FORMULAS = [
    lambda a, b: (a * b + 1j) / (a - 2.5) - (-b).conj(),
    lambda a, b: abs(a) + (1 / b).imag,
    lambda a, b: np.where((a != b) & np.isfinite(a), np.square(a), a.real),
    lambda a, b: a.astype("c16") + b.astype(bool) + a.astype("c8"),
]
LAYOUTS = [
    lambda a, b: (a, b),
    lambda a, b: (a[:, :3], b[:, :1]),
    lambda a, b: (a[:, :45], b[:45, :].T),
    lambda a, b: (a[0, 0], b[1, 1]),
]


def values(dtype, seed):
    return np.random.default_rng(seed).normal(size=(70, 140)).view("c16").astype(dtype)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
@pytest.mark.parametrize("number", range(len(FORMULAS)))
def test_complex_arithmetic_is_compiled(processor, left_to_numpy, dtype, number):
    a, b, formula = values(dtype, 0), values(dtype, 1), FORMULAS[number]
    for layout in LAYOUTS:
        got, want = formula(*layout(nf.asarray(a), nf.asarray(b))).compute(), formula(*layout(a, b))
        assert got.dtype == want.dtype
        np.testing.assert_allclose(got, want, *[16 * np.finfo(dtype).eps] * 2)
    assert not left_to_numpy


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_a_modulus_neither_overflows_nor_underflows(processor, dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal * 3, info.tiny, 1, -3, info.max / 2, np.inf, np.nan]
    z = np.array([complex(x, y) for x in sizes for y in sizes], dtype)
    np.testing.assert_allclose(abs(nf.asarray(z)).compute(), np.hypot(z.real, z.imag), rtol=2 * info.eps)


def test_complex_arithmetic_beside_folds_and_walks():
    a, b = values("c8", 0), values("c8", 1)
    x = nf.asarray(a) * b
    found = nf.compute(x.sum(axis=0), abs(x[:, :3]).max(axis=1), nf.cumsum(x, axis=1) * 2j)
    wanted = (a * b).sum(axis=0), abs(a * b)[:, :3].max(axis=1), np.cumsum(a * b, axis=1) * 2j
    for got, want in zip(found, wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("dtype", ["c8", "c16"])
def test_exp(left_to_numpy, dtype):
    info = np.finfo(dtype)
    reals = [0, -3, 0.5, -9000, np.log(info.max) + 0.25, 9000, np.inf, -np.inf, np.nan]
    angles = [0, 0.8, -2, 1e10, float(info.tiny), np.inf, np.nan]
    z = np.concatenate(
        [[complex(x, y) for x in reals for y in angles], values(dtype, 0).ravel()], dtype=dtype
    )
    with np.errstate(all="ignore"):
        got, want = nf.exp(z).compute(), np.exp(z)
    np.testing.assert_allclose(got.view(info.dtype), want.view(info.dtype), rtol=8 * info.eps)
    assert not left_to_numpy
