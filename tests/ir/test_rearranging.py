"""Reshapes, joins, lists of positions, products and order statistics, at random, beside a NumPy mirror."""

import math

import numpy as np
import pytest
import zarr

import ndfold as nf
from ndfold.array import expression
from ndfold.ir import rearranging


def reshape(x, shape):
    return nf.Array(rearranging.reshape(expression(x), shape))


def concat(parts, axis):
    return nf.Array(rearranging.concat([expression(x) for x in parts], axis))


def take(x, indices, axis):
    return nf.Array(rearranging.take(expression(x), np.asarray(indices), axis))


def factored(size, rng):
    shape = []
    for _ in range(rng.integers(0, 4)):
        shape.append(int(rng.choice([n for n in range(1, size + 1) if not size % n])))
        size //= shape[-1]
    return tuple(rng.permutation([*shape, size]).tolist())


def start(rng, folder):
    mirror = rng.permutation(360).reshape(factored(360, rng)).astype(float)
    match rng.integers(5):
        case 0:
            np.save(folder / "x.npy", np.asarray(mirror, order=rng.choice(["C", "F"])))
            return nf.open(folder / "x.npy"), mirror
        case 1:
            chunks = tuple(-(-n // int(rng.integers(1, 4))) for n in mirror.shape)
            zarr.create_array(folder / "x.zarr", data=mirror, chunks=chunks)
            return nf.open(folder / "x.zarr"), mirror
        case 2:
            return reshape(nf.arange(360.0), mirror.shape), np.arange(360.0).reshape(mirror.shape)
    return nf.asarray(mirror), mirror


def step(x, mirror, rng):
    axis = int(rng.integers(mirror.ndim))
    match rng.integers(15):
        case 0 | 1:
            shape = factored(mirror.size, rng)
            return reshape(x, shape), mirror.reshape(shape)
        case 2:
            indices = rng.integers(mirror.shape[axis], size=rng.integers(1, 4, rng.integers(1, 3)))
            return take(x, indices, axis), mirror.take(indices, axis)
        case 3:
            key = (*[slice(None)] * axis, slice(None, None, -2))
            return concat([x[key], x + 1], axis), np.concatenate([mirror[key], mirror + 1], axis)
        case 4:
            key = tuple(slice(None, None, int(rng.choice([1, 1, 2, -1, -3]))) for _ in mirror.shape)
            return x[key], mirror[key]
        case 5:
            order = rng.permutation(mirror.ndim).tolist()
            return x.transpose(order), mirror.transpose(order)
        case 6:
            return x - x.max(axis, keepdims=True) * 2, mirror - mirror.max(axis, keepdims=True) * 2
        case 7:
            return nf.asarray(x, chunks=[-(-n // int(rng.integers(1, 4))) for n in mirror.shape]), mirror
        case 8:
            k = int(rng.integers(mirror.shape[axis])) + 1
            return x.top_k(k, axis, largest=False)[0], np.sort(mirror, axis).take(range(k), axis)
        case 9:
            return x.quantile([1, 0], axis), np.quantile(mirror, [1, 0], axis)
        case 10:
            weights = rng.integers(-2, 3, (mirror.shape[-1], rng.integers(1, 9))).astype(float)
            return x @ weights, mirror @ weights
        case 11:
            edges = np.arange(-50, 400, 45)
            return x.histogram(edges)[0].astype(float), np.histogram(mirror, edges)[0].astype(float)
        case 12:
            places = rng.integers(mirror.shape[axis], size=mirror.shape)
            return nf.take_along_axis(x, places, axis), np.take_along_axis(mirror, places, axis)
        case 13:
            key = tuple(slice(int(rng.integers(n)) + 1) for n in mirror.shape)
            return x[key], mirror[key]
    x, mirror = x.copy(), mirror.copy()
    x[::2] *= 3
    mirror[::2] *= 3
    return x, mirror


def check(seed, folder):
    rng = np.random.default_rng(seed)
    x, mirror = start(rng, folder)
    for _ in range(rng.integers(2, 7)):
        x, mirror = step(x, mirror, rng)
    with nf.options(element_threshold=100):
        whole, total = nf.compute(x, x.sum(0))
    np.testing.assert_array_equal(whole, mirror, strict=True)
    np.testing.assert_array_equal(total, mirror.sum(0))


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed, backend, tmp_path):
    check(seed, tmp_path)


def test_on_a_cluster(client, tmp_path_factory):
    for seed in range(100, 110):
        check(seed, tmp_path_factory.mktemp("x"))


def test_large_blocks_of_a_transposed_file(tmp_path):
    mirror = np.arange(1500 * 2000, dtype="f4").reshape(1500, 2000)
    np.save(tmp_path / "x.npy", mirror)
    x, rows = nf.open(tmp_path / "x.npy"), np.random.default_rng(0).integers(1500, size=700)
    for shape in [(-1,), (100, -1), (-1, 3)]:
        expected = mirror.T.reshape(shape)
        np.testing.assert_array_equal(reshape(x.T, expected.shape).max(0).compute(), expected.max(0))
        np.testing.assert_array_equal(reshape(x.T, expected.shape)[..., 1::2], expected[..., 1::2])
    np.testing.assert_array_equal(take(x, rows, 0), mirror[rows])
    np.testing.assert_array_equal(take(x, rows, 1), mirror[:, rows])


def test_memory_and_passes_do_not_grow(no_compute):
    def plan(rows):
        x = nf.random((rows, 1000), seed=0)
        return reshape(concat([x.T * 2, x.T], 1), (rows, 2000)).norm2().explain(scheduler="sync")

    small, large = plan(10**4), plan(10**7)
    assert len(large.passes) == 1
    assert large.peak_memory < 1.1 * small.peak_memory


@pytest.mark.parametrize("shift", ["slices", "joins"])
def test_a_loop_of_shifted_views_takes_linear_work(shift):
    def smoothed(u, join):
        if shift == "joins":
            return (u + join([u[1:], u[:1]], 0) + join([u[-1:], u[:-1]], 0)) / 3
        u = u.copy()
        u[1:-1] = (u[2:] + u[:-2]) / 2
        return u

    mirror = np.random.default_rng(0).random(250_000)
    x = nf.asarray(mirror)
    for _ in range(60):
        x, mirror = smoothed(x, concat), smoothed(mirror, np.concatenate)
    with nf.options(memory_limit="64MiB"):
        np.testing.assert_array_equal(x.compute(), mirror)


def test_feeds_nest_to_any_depth():
    x = nf.arange(7)
    for _ in range(300):
        x = concat([x[1:], x[:1]], 0) + 1
    np.testing.assert_array_equal(x, np.roll(np.arange(7), -300) + 300)


def test_shapes_that_do_not_suit_are_refused(no_compute):
    with pytest.raises(ValueError, match="Cannot reshape 6 elements"):
        reshape(nf.ones(6), (4,))
    with pytest.raises(ValueError, match="cannot be joined"):
        concat([nf.ones((2, 3)), nf.ones((3, 2))], 0)
    with pytest.raises(IndexError, match="out of bounds"):
        take(nf.ones(3), [3], 0)
    assert math.prod(reshape(nf.ones((0, 3)), (5, 0)).shape) == 0
