"""Views, elementwise work, assignments and products, beside NumPy on the dense values."""

import numpy as np
import pytest

import ndfold as nf
from ndfold.sparse import planning
from tests.sparse.mirrors import assert_same, assert_sparse, mirrored, never_densified

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|divide by zero):RuntimeWarning")

U, V = np.linspace(1, 2, 6), np.linspace(-3, 4, 6)

SPARSE = {
    "function": lambda s, t: np.exp(s) - 3,
    "comparison": lambda s, t: s > 0,
    "cast": lambda s, t: (s * 9).astype("int16"),
    "reciprocal": lambda s, t: 1 / abs(s),
    "sum": lambda s, t: s + 2 * t,
    "product": lambda s, t: s * t,
    "quotient": lambda s, t: abs(s) / abs(t),
    "symmetric": lambda s, t: s + s.T,
    "differences": lambda s, t: s[1:] - s[:-1],
    "three": lambda s, t: np.maximum(s[::-1], t.T) + s,
    "dense factor": lambda s, t: s * np.outer(U, V),
    "scaled": lambda s, t: s * U[:, None] * V,
    "divided": lambda s, t: s / U[::-1],
    "sparse row": lambda s, t: s * t[3],
    "normalised": lambda s, t: s[-1:] / abs(s[-1:]).sum(axis=1, keepdims=True),
    "one element": lambda s, t: s[-1:, -1:],
    "no elements": lambda s, t: s[2:2],
}
DENSE = {
    "plus a vector": lambda s, t: s + V,
    "infinite factor": lambda s, t: s * np.where(V > 0, np.inf, V),
    "zero divisor": lambda s, t: abs(s) / (U - 1)[:, None],
    "empty rows normalised": lambda s, t: s / abs(s).sum(axis=1, keepdims=True),
    "centred": lambda s, t: s - s.mean(axis=0),
}


@pytest.fixture
def pair():
    rng = np.random.default_rng(0)
    return zip(mirrored(rng, (6, 6)), mirrored(rng, (6, 6), chunks=3), strict=True)


@pytest.mark.parametrize("name", SPARSE)
def test_what_stays_sparse(backend, pair, name):
    lazy, dense = (SPARSE[name](*each) for each in pair)
    assert_sparse(lazy, dense)
    assert_same(lazy.sum(axis=0).compute(), dense.sum(axis=0))


@pytest.mark.parametrize("name", DENSE)
def test_what_becomes_dense_is_still_right(pair, name):
    lazy, dense = (DENSE[name](*each) for each in pair)
    assert_same(lazy.compute(), dense)
    assert_same(lazy.persist().compute(), dense)
    for axis in (None, 0, 1):
        assert_same(lazy.sum(axis=axis).compute(), dense.sum(axis=axis))
    with pytest.raises(ValueError, match="no longer has one fill value"):
        lazy.to_scipy()


@pytest.mark.parametrize("slab", [4, 13])
def test_a_large_dense_factor_is_streamed(pair, monkeypatch, slab):
    monkeypatch.setattr(planning, "LARGEST_FULL_FACTOR", slab)
    (s, _), (dense, _), factor = *pair, np.outer(U, V)
    product = (s * factor + 1).to_sparse()
    assert (product.nnz, product.fill_value) == (np.count_nonzero(dense), 1)
    assert_same(product.todense(), dense * factor + 1)


def test_rows_normalised_around_the_empty_ones(pair):
    (s, _), (dense, _) = pair
    total, sums = abs(s).sum(axis=1, keepdims=True), abs(dense).sum(axis=1, keepdims=True)
    assert_sparse(s / nf.where(total == 0, 1, total), dense / np.where(sums == 0, 1, sums))


def random_key(rng, shape):
    key = []
    for n in shape:
        low, high = sorted(rng.integers(0, n + 1, 2).tolist())
        steps = slice(low, None, int(rng.integers(1, 4))), slice(high, None, -int(rng.integers(1, 3)))
        key.append([slice(None), slice(low, high), *steps, int(rng.integers(-n, n))][rng.integers(5)])
    key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


@pytest.mark.parametrize("seed", range(40))
def test_random_views(seed):
    rng = np.random.default_rng(seed)
    x, dense = mirrored(rng, tuple(rng.integers(1, 7, 1 + seed % 4).tolist()), fill=seed % 3, chunks=16)
    key = random_key(rng, x.shape)
    order = rng.permutation(dense[key].ndim).tolist()
    view, expected = x[key].transpose(order), dense[key].transpose(order)
    assert_sparse(view, expected)
    assert view.nnz == np.count_nonzero(expected != seed % 3)


@pytest.mark.parametrize("seed", range(20))
def test_random_assignments(seed):
    rng = np.random.default_rng(seed)
    x, dense = mirrored(rng, (4, 5, 3)[: 1 + seed % 3], fill=seed % 2, chunks=16)
    before = x.copy(), dense.copy()
    for _ in range(4):
        key = random_key(rng, x.shape)
        other, values = mirrored(rng, dense[key].shape, chunks=16)
        given, values = [(0, 0), (2.5, 2.5), (values, values), (other, values)][rng.integers(4)]
        if rng.random() < 0.5:
            x[key], dense[key] = given, values
        else:
            x[key] += given
            dense[key] += values
    assert_same(x.compute(), dense)
    assert x.is_sparse
    assert_same(x.to_sparse().todense(), dense)
    assert_same(x.sum(axis=0).compute(), dense.sum(axis=0))
    assert_sparse(*before)


def test_thousands_of_single_elements():
    rng, side = np.random.default_rng(1), 10**12
    x, model = nf.coo([7], [[0, 0]], (side, side)), {(0, 0): 7}
    for turn, (i, j) in enumerate((rng.integers(0, 30, (2000, 2)) * 10**10).tolist()):
        if turn % 4:
            x[i, j] = model[i, j] = turn % 5
        else:
            x[i, j] += 3
            model[i, j] = model.get((i, j), 0) + 3
    found = x.to_scipy()
    assert dict(zip(zip(*found.coords, strict=True), found.data, strict=True)) == {
        key: value for key, value in model.items() if value
    }
    assert (x[i, j].compute(), x[1, 1].compute()) == (model[i, j], 0)


def test_copies_are_edited_apart():
    x = nf.coo([1], [[0]], 4)
    x[1] = 2
    y = x.copy()
    x[2], y[3] = 3, 4
    assert_sparse(x, [1, 2, 3, 0])
    assert_sparse(y, [1, 2, 0, 4])


def test_todense_is_lazy_and_stays_dense(no_compute):
    x = nf.coo([1.0], [[0, 1]], (3, 3)).todense()
    x[0, 0] = 2
    assert not x.is_sparse
    assert not hasattr(x, "nnz")


@pytest.mark.parametrize("dtype", ["?", "i2", "u1", "f4", "f8", "c16"])
def test_matmul(dtype):
    rng = np.random.default_rng(2)
    s, dense = mirrored(rng, (5, 7), dtype)
    right, left = (mirrored(rng, shape, dtype, density=1)[1] for shape in [(7, 3), (4, 5)])
    products = [
        lambda s: s @ right,
        lambda s: s @ right[:, 0],
        lambda s: left @ s,
        lambda s: left[1] @ s,
        lambda s: s[-1] @ right,
        lambda s: s[::-1, 1:] @ right[1:],
    ]
    for product in products:
        with never_densified():
            actual = product(s).compute()
        assert actual.dtype == (bool if dtype == "?" else nf.vecdot(right, right).dtype)
        assert_same(actual, product(dense.astype(actual.dtype)), 1e-5 if dtype == "f4" else 1e-12)


def test_dot_products_with_a_vector(backend, pair):
    (s, t), (a, b) = pair
    with never_densified():
        results = nf.compute(nf.vecdot(s, V), nf.vecdot(V, s), nf.vecdot(s, t[-1]), s.norm2(axis=1))
    assert_same(np.array(results), [a @ V, a @ V, a @ b[-1], np.linalg.norm(a, axis=1)])


def test_matmul_of_other_operands(pair):
    (s, t), (a, b) = pair
    holed = np.where(b > 1, np.inf, b)
    assert_same((s @ t).compute(), a @ b)
    assert_same(((s + 1) @ b).compute(), (a + 1) @ b)
    assert_same((s[:, :1] @ b[-1:]).compute(), a[:, :1] @ b[-1:])
    assert_same((s[:, :0] @ b[:0]).compute(), np.zeros((6, 6)))
    assert_same((s @ holed).compute(), (a[:, :, None] * holed).sum(axis=1))
    assert_same((s @ np.full(6, np.nan)).compute(), np.full(6, np.nan))


@pytest.mark.parametrize("columns", [(), (2,)])
def test_an_integer_product_is_exact_or_raises(columns):
    s = nf.coo([2**62, 2**62 - 1], [[0, 0], [0, 2]], (2, 3), chunks=1)
    assert ((s @ np.ones((3, *columns), int)).compute()[0] == 2**63 - 1).all()
    with pytest.raises(OverflowError, match="does not fit int64"):
        (s @ np.full((3, *columns), 2)).compute()


def test_a_product_with_a_vector_is_compensated():
    s = nf.coo([1e16, 1.0, -1e16], [[0, 0], [0, 1], [0, 2]], (2, 4))
    assert_same((s @ np.ones(4)).compute(), [1.0, 0.0])


SIGNED = {
    "reciprocal": lambda x: x**-1,
    "divide": lambda x: U / -x,
    "floor_divide": lambda x: 1 // x,
    "power": lambda x: x**-3,
    "signbit": np.signbit,
    "copysign": lambda x: np.copysign(2.0, x),
    "arctan2": lambda x: np.arctan2(x, -1.0),
}


@pytest.mark.parametrize("name", SIGNED)
def test_a_zero_times_a_negative_factor_keeps_its_sign(name):
    s, dense = mirrored(np.random.default_rng(0), (6, 6))
    for factor in (V, V[:1]):
        assert_same(SIGNED[name](s * factor).sum(axis=0).compute(), SIGNED[name](dense * factor).sum(axis=0))


def test_zeros_whose_sign_is_known_or_unseen_stay_sparse():
    s, dense = mirrored(np.random.default_rng(0), (6, 6))
    assert_sparse(1 / (s * U), 1 / (dense * U))
    assert_sparse((s * V) ** 3 / U, (dense * V) ** 3 / U)
