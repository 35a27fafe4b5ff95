"""The numerical contract: inputs on which the plain formulas go wrong."""

import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from reductions.comparing import calls, check
from reductions.oracles import BF16, INTEGERS, PAIRS, POSITIONS

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS

SCALED = ["sum", "mean", "abssum", "absmean", "norm2", "var", "std", "argabsmax", "argabsmin"]
SCALED += ["euclidean_distance", "manhattan_distance"]


@pytest.fixture(params=[None, 2], ids=["one block", "merged"])
def chunks(request):
    return request.param


def test_named_hard_cases(backend, chunks):
    def lazy(values, dtype=None):
        return nf.asarray(np.array(values, dtype), chunks=chunks)

    cases = [
        (lazy([3e180, 4e180]).norm2(), 5e180),
        (lazy([3e-180, 4e-180]).norm2(), 5e-180),
        (lazy([1e200, 1e200, 1e-200, 1e-200]).prod(), 1),
        (lazy([300, 400], "f2").norm2(), 500),
        (lazy([1, 1e17, -1e17, 1]).sum(), 2),
        (lazy([0.0, -50]).logsumexp(), math.exp(-50)),
        (lazy([-np.inf] * 4).logsumexp(), -np.inf),
        (lazy([2, 2, -np.inf]).softmax_entropy(), math.log(2)),
        (lazy([-128, 5], "i1").absmax(), 128),
        (lazy([np.nan, np.nan, -np.inf, -np.inf]).argmax(skipna=True), 2),
        (nf.asarray([[0, 7], [7, 0]], chunks=(2, 1)).argmax(), 1),
    ]
    results, answers = zip(*cases, strict=True)
    np.testing.assert_allclose(nf.compute(*results), answers, rtol=1e-15)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_no_intermediate_leaves_the_range(backend, chunks, dtype):
    info = np.finfo(dtype)
    big, tiny = float(info.max), float(info.smallest_normal)
    scales = np.array([big, big**0.6, big**0.5, big**0.499, tiny**0.5, tiny**0.6, tiny, tiny / 2**10])
    turn = 1 + 0.9j if "complex" in dtype else 1
    x = np.outer(scales, [0.8, 0.9, -0.85, -0.7, 0]) * turn
    y = np.outer(scales, [0.7, 0.8, -0.9, -0.7, 0.1]) * turn
    real_only = [] if "complex" in dtype else ["cosine_similarity", "cosine_distance", "jaccard_distance"]
    check(SCALED + real_only, x.astype(dtype), y.astype(dtype), axis=1, chunks=chunks and (-1, chunks))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pairs_whose_terms_overflow(backend, chunks, dtype):
    big = float(np.finfo(dtype).max)
    x, y = np.array([[big, big, -big, 1], [0.75, 1, 1, 1]], dtype)
    check(["vecdot", "cosine_similarity"], x, y, chunks=chunks)
    check(["jaccard_distance"], x, -x, chunks=chunks)


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_products_pass_through_any_size(backend, chunks, dtype):
    info = np.finfo(dtype)
    big, tiny = float(info.max), float(info.smallest_subnormal)
    x = np.array([[big, big, tiny, tiny], [tiny, tiny, big, -big], [big, big, big, 0], [tiny, 0.5, 0.5, 8]])
    check(["prod"], (x * (1j if "complex" in dtype else 1)).astype(dtype), axis=1, chunks=chunks)


def test_complex_magnitudes_are_ranked_at_any_size(backend):
    x = np.array([[1e-323, 5e-324j, 1.5e-323], [0.9, 1j, 0], [1, 1.1j, 0.99], [np.inf, np.nan, 1]])
    check(["argabsmax", "argabsmin"], x, axis=1)


@pytest.mark.parametrize("dtype", [np.dtype("float16"), BF16], ids=str)
def test_narrow_floats_do_not_stall(backend, dtype):
    x = nf.asarray(np.full(100_000, 256, dtype))
    results = nf.compute(x.sum(), x.abssum(), x.mean(), x.vecdot(x), x.std(), x.manhattan_distance(-x))
    assert results == (256e5, 256e5, 256, 65536e5, 0, 512e5)
    assert {result.dtype for result in results} == {np.dtype("float32")}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("order", "CF")
def test_a_constant_does_not_drift(backend, dtype, order):
    data = np.full((200_000, 2), 288.15, dtype, order)
    x = nf.asarray(data)
    std, mean, bias = nf.compute(x.std(axis=0), x.mean(axis=0), x.bias(axis=0))
    np.testing.assert_array_equal([std, bias], 0)
    np.testing.assert_array_max_ulp(mean, data[0], 1)


@pytest.mark.parametrize(("dtype", "big"), [("float32", 2.0**40), ("float64", 1e17), ("complex128", 1e17j)])
@pytest.mark.parametrize("chunks", [None, 3, 17])
def test_sums_have_twice_the_precision(backend, dtype, big, chunks):
    x = nf.asarray(np.array([1, big, -big, 1] * 16, dtype) * np.sign(big), chunks=chunks)
    results = nf.compute(x.sum(), x.mean() * 64, x.bias(0), nf.vecdot(np.ones(64, dtype), x))
    assert results == (32 * np.sign(big),) * 4


@pytest.mark.parametrize("chunks", [None, 999])
@pytest.mark.parametrize("ascending", [False, True])
def test_variance_far_from_zero(backend, chunks, ascending):
    data = 1e12 + np.random.default_rng(0).normal(size=300_001)
    data = np.sort(data) if ascending else data
    units = ((data - 1e12) * 2**13).astype(int)  # floats near 1e12 are 2**-13 apart
    exact = Fraction(int((units**2).sum()) * len(data) - int(units.sum()) ** 2, len(data) ** 2 * 2**26)
    assert nf.asarray(data, chunks=chunks).var().compute() == pytest.approx(float(exact), rel=1e-14, abs=0)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_statistics_of_integers_beyond_float64(backend, chunks, dtype):
    info, steps = np.iinfo(dtype), np.array([0, 1, 2, 5, 3], dtype)
    rows = [info.max - steps, 2**62 + 700 + steps, info.min + steps, steps - 3, [info.min, *[info.max] * 4]]
    x, options = np.array(rows, dtype), {"axis": 1, "chunks": chunks and (-1, chunks)}
    check(["var", "std", "mean", "euclidean_distance"], x, x[:, ::-1], **options)
    check(["var"], x, where=np.arange(5) > 1, **options)
    assert nf.asarray(x[1], chunks=chunks).bias(2**62 + 701).compute() == 6


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_exp_and_log_bounds_at_every_scale(backend, chunks, dtype):
    rng = np.random.default_rng(0)
    scales = np.array([[1e-30], [1e-3], [1], [10], [1e3], [1e30]])
    logits = np.vstack([rng.normal(size=(6, 21)) * scales, [0] + [-50] * 20, 1e4 + rng.random(21)])
    options = {"axis": 1, "chunks": chunks and (-1, 8)}
    check(["logsumexp", "softmax_entropy"], logits.astype(dtype), **options)
    weights = np.vstack([rng.random((6, 21)) * scales, [1] + [1e-20] * 20, 1 - rng.random(21) / 1e5])
    wanted = [(name, {"normalize": n}) for name in ("entropy", "log_entropy") for n in (False, True)]
    check(wanted, weights.astype(dtype), **options)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_softmax_entropy_of_confident_logits(backend, chunks, dtype):
    rng = np.random.default_rng(0)
    x = rng.random((64, 3)) - np.array([0, 1, 1]) * (70 if dtype == "float32" else 600)
    check(["softmax_entropy", "logsumexp"], x.astype(dtype), axis=1, chunks=chunks and (-1, 1))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_the_ends_of_each_integer_range(backend, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([high, low, 5, low, high], dtype)
    check(["absmax", "absmin", "argabsmax", "absmean", "euclidean_distance"], x, x[[1, 0, 2, 4, 3]], chunks=2)


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("int64", [2**62] * 4),
        ("int64", [2**62, 2**62 - 1, 0]),
        ("int64", [2**62, 2**62, 0]),
        ("int64", [-(2**62), -(2**62), 0]),
        ("int64", [-(2**63), -1, 1]),
        ("int64", [-(2**63), -1, 0]),
        ("int64", [-(2**63), 1, 1]),
        ("int64", [2**63 - 1] * 3 + [-(2**63)] * 3),
        ("int64", [-(2**31), 2**32, 1]),
        ("int64", [2**31, 2**32, 1]),
        ("int64", [7**2 * 73 * 127, 337 * 92737, 649657]),  # the factors of 2**63 - 1
        ("uint64", [2**63, 2**63 - 1, 0]),
        ("uint64", [2**63, 2**63, 0]),
        ("uint64", [2**32 - 1, 2**32 + 1, 1]),
        ("uint64", [2**32, 2**32, 1]),
    ],
)
def test_integers_are_exact_or_raise(backend, chunks, dtype, values):
    x = np.array(values, dtype)
    check(["sum", "prod", "abssum", "mean", "vecdot"], x, np.ones_like(x), chunks=chunks)
    check(["manhattan_distance"], x, x[::-1], chunks=chunks)


def test_an_integer_dot_product_does_not_wrap(backend):
    check(["vecdot"], np.array([2**32, 1]), np.array([2**32, 1]))
    check(["vecdot"], np.full(3, -(2**31), "i4"), np.full(3, -(2**31), "i4"))


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("axis", [None, (0, 2)])
def test_ties_go_to_the_lowest_index_in_c_order(backend, order, axis):
    x = np.asarray(np.random.default_rng(4).choice([-1.0, 0, 1], (3, 4, 19), p=[0.1, 0.8, 0.1]), order=order)
    check(sorted(POSITIONS), x, axis=axis, chunks=(2, 1, 7))


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_an_emptied_slice_spoils_no_other(backend, dtype):
    x, y = np.random.default_rng(5).integers(1, 9, (2, 216, 3)).astype(dtype)
    where = np.arange(x.size).reshape(x.shape) % 7 > 3
    check(calls(REDUCTIONS), x, y, axis=1, where=where, chunks=(-1, 2))


def test_bits_do_not_depend_on_thresholds_or_threads(backend):
    x = nf.asarray(np.random.default_rng(6).random((216, 30)), chunks=(50, 2))
    results = [
        REDUCTIONS[name](*[x, x[::-1]][: 1 + (name in PAIRS)], axis=1, **parameters)
        for name, parameters in calls(REDUCTIONS)
    ]
    seen = set()
    for elements, slices, workers in [(10**9, 8, 1), (1, 10**6, 2), (700, 1, 3)]:
        with nf.options(element_threshold=elements, tad_threshold=slices):
            seen.add(b"".join(result.tobytes() for result in nf.compute(*results, num_workers=workers)))
    assert len(seen) == 1


@pytest.mark.parametrize("sign", [1, -1])
def test_an_infinity_times_a_tiny_value_stays_infinite(backend, sign):
    assert nf.vecdot([sign * np.inf, 2.0], [1e-300, 3.0]).compute() == sign * np.inf
    assert np.isnan(nf.vecdot([np.inf, -np.inf], [1e-300, 1e-300]).compute())


@pytest.mark.parametrize("chunks", [None, 700])
def test_subnormal_products_keep_their_bits(backend, chunks):
    def array(value, last):
        return nf.asarray(np.append(np.full(2**14, value), last), chunks=chunks)

    with mpmath.workprec(100):
        tiny, a, b = map(mpmath.mpf, (1e-313, 1e-155, 3e-157))
        entropy, dot = float(-(2**14) * tiny * mpmath.log(tiny)), float(2**14 * a * b)
    assert nf.entropy(array(1e-313, 1)).compute() == pytest.approx(entropy, rel=1e-14, abs=0)
    assert nf.vecdot(array(1e-155, 1e300), array(3e-157, 0)).compute() == pytest.approx(dot, rel=1e-15, abs=0)
    cancelling = nf.vecdot(array(1e-155j, 1e140 + 1e140j), array(3e-157j, 1e140 - 1e140j)).compute()
    assert cancelling.imag == pytest.approx(-2e280) and cancelling.real == pytest.approx(dot, rel=1e-9, abs=0)
