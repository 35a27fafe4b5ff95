"""Assignments reach the arrays that they reach in NumPy, and no others."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.ir.rewriting import nodes

VIEWS = [
    lambda xp, x: x[1:],
    lambda xp, x: x[::-1],
    lambda xp, x: x[..., ::2],
    lambda xp, x: x[..., -2::-3],
    lambda xp, x: x[-1, ...],
    lambda xp, x: x[:, None],
    lambda xp, x: x[:1],
    lambda xp, x: x.T,
    lambda xp, x: x.real,
    lambda xp, x: x.squeeze(),
    lambda xp, x: xp.moveaxis(x, 0, -1),
    lambda xp, x: xp.flip(x, -1),
    lambda xp, x: x.reshape(-1),
    lambda xp, x: x.reshape(2, -1),
    lambda xp, x: x.reshape(-1, 3, order="F"),
    lambda xp, x: x.ravel(),
]
COPIES = [lambda x: x.copy(), lambda x: x.flatten(), lambda x: x + 0, lambda x: x[[0, -1]]]


def updates(x):
    return sum(each.op == "update" for each in nodes(x._expr))


@pytest.mark.parametrize("seed", range(40))
def test_random_views_and_writes(seed):
    rng, data = np.random.default_rng(seed), np.arange(48).reshape(4, 2, 6)
    pairs = [(nf.asarray(data), data.copy())]
    for step in range(14):
        lazy, mirror = pairs[rng.integers(len(pairs))]
        if not mirror.size or not mirror.ndim:
            lazy += 1
            mirror += 1
        elif step % 3 != 2:
            make = VIEWS[rng.integers(len(VIEWS))]
            if mirror.size % 6 == 0:
                pairs.append((make(nf, lazy), make(np, mirror)))
        elif rng.random() < 0.3:
            lazy *= 2
            mirror *= 2
        else:
            key = [np.s_[0], np.s_[1::2], np.s_[..., ::-2], [0, -1]][rng.integers(4)]
            new = rng.integers(100, 1000, mirror[key].shape)
            lazy[key] += new
            mirror[key] += new
    with nf.options(backend="numpy"):
        for got, (_, mirror) in zip(nf.compute(*(x for x, _ in pairs), scheduler="sync"), pairs, strict=True):
            assert_array_equal(got, mirror)
    assert_array_equal(data.ravel(), np.arange(48))


def test_the_usual_ways_to_write_through_a_view(backend):
    def program(x):
        column = x[:, 1]
        x[0][1] = 5
        x.T[2] = 3
        for row in x:
            row += 1
        x.reshape(-1)[3] = 9
        return x, column

    for got, want in zip(nf.compute(*program(nf.zeros((2, 3)))), program(np.zeros((2, 3))), strict=True):
        assert_array_equal(got, want)


@pytest.mark.parametrize("make", [*COPIES, lambda x: x.T.ravel(), lambda x: x[:, :2].reshape(-1)])
def test_what_numpy_copies_is_apart(make):
    x = nf.zeros((2, 3))
    before, other = make(x), make(x)
    other[...] = 1
    assert not x.any()
    x[...] = 2
    assert not before.any()


def test_an_element_is_a_snapshot():
    x = nf.arange(3)
    element, view = x[0], x[0, ...]
    x[0], x[2] = x[2], x[0]
    for each in x:
        each += 10
    assert (x.tolist(), int(element), int(view)) == ([2, 1, 0], 0, 2)


def test_the_parts_of_complex_values_are_views():
    x = nf.asarray(np.array([1 + 2j, 3 + 4j], "c8"))
    x.real[0] = 7
    x.imag[1:] = np.inf
    assert_array_equal(x.compute(), np.array([7 + 2j, complex(3, np.inf)], "c8"), strict=True)


def test_a_sparse_array_stays_sparse():
    x = nf.asarray(scipy.sparse.coo_array(([1.0], ([0], [0])), shape=(3, 10**12)))
    x[1][7] = 2
    x.T[9, 1:] = [3, 4]
    assert x.is_sparse and x.sum(axis=1).tolist() == [1, 5, 4]


def test_an_update_in_place_is_one_node(no_compute):
    x = nf.zeros((6, 6))
    x[1:3] += 1
    x.T[::2][1:] *= 2
    x[0][1] = 5
    assert updates(x) == 3


def test_long_chains():
    x, view = nf.zeros(4, int), nf.arange(4)
    root = view
    for i in range(5000):
        x[i % 2 :: 2] += 1
        view = view[::-1].reshape(2, 2).reshape(4) if i % 4 < 2 else view[::-1]
    root[0] = 7
    assert updates(x) == 5000
    with nf.options(backend="numpy"):
        assert x.tolist() == [2500] * 4 and sorted(view.tolist()) == [1, 2, 3, 7]


@pytest.mark.parametrize(
    "step",
    [
        lambda t, buffer: t.__iadd__(buffer),
        lambda t, buffer: t + buffer,
        lambda t, buffer: buffer + t,
        lambda t, buffer: np.maximum(t, buffer) + t,
        lambda t, buffer: t + t @ np.diag(buffer) + np.where(buffer > 1, t, buffer),
        lambda t, buffer: np.concatenate([t, buffer[:1]]),
        lambda t, buffer: np.dot(t + 1, buffer) + np.einsum("i,i->i", t, buffer) + np.outer(t, buffer)[0],
        lambda t, buffer: np.linalg.outer(t + 1, buffer)[0] + np.linalg.cross(t + 1, buffer),
        lambda t, buffer: t + (nf if isinstance(t, nf.Array) else np).matmul(t + 1, buffer),
        lambda t, buffer: np.vstack([t, buffer]),
        lambda t, buffer: t.__setitem__(int(buffer[0]), buffer[1:2].reshape(())) or t,
    ],
)
def test_a_reused_buffer(step):
    lazy, mirror, buffer = nf.zeros(3), np.zeros(3), np.empty(3)
    for i in range(3):
        buffer[:] = i, i + 1, i + 2
        lazy, mirror = step(lazy, buffer), step(mirror, buffer)
    buffer[:] = -1
    assert_array_equal(lazy.compute(), mirror)
