"""Index arithmetic, against lists."""

import itertools
import random

import numpy as np
import pytest

from ndfold.ir.indexing import as_slice, broadcast_shapes, compose, indices_in, locate, subscript, take

RANGES = [
    range(start, start + step * length, step)
    for start in (0, 1, 5, 12)
    for step in (-6, -4, -3, -1, 1, 2, 3, 4, 6)
    for length in (0, 1, 2, 5, 9)
]


def test_locate_take_and_indices_in():
    for positions, wanted in itertools.product(RANGES, repeat=2):
        hits = locate(positions, wanted)
        assert list(hits) == [i for i, p in enumerate(positions) if p in wanted]
        members = take(positions, hits)
        assert list(members) == list(positions)[as_slice(hits)] == [positions[i] for i in hits]
        if members:
            assert list(indices_in(wanted, members)) == [wanted.index(m) for m in members]


def test_locate_does_not_walk_the_ranges():
    assert locate(range(1, 2**62, 3), range(0, 2**62, 5))[:2] == range(3, 13, 5)


def seen_through(data, index_map, shape):
    result = np.empty(shape, data.dtype)
    for at in np.ndindex(shape):
        result[at] = data[tuple(p.source[0 if p.axis is None else at[p.axis]] for p in index_map)]
    return result


def random_key(rng, shape):
    ends = [None] * 9 + [-(10**30), -7, -3, -1, 0, 1, 2, 4, 10**30]
    parts = [
        rng.randrange(-n, n)
        if n and rng.random() < 0.2
        else slice(rng.choice(ends), rng.choice(ends), rng.choice([None, 1, -1, 2, -2, 3, 10**30]))
        for n in shape
    ]
    parts.insert(rng.randint(0, len(parts)), None)
    parts.insert(rng.randint(0, len(parts)), ...)
    return tuple(parts)


def test_subscripts_and_their_composition():
    rng, data = random.Random(0), np.arange(210).reshape(5, 6, 7)
    for _ in range(1000):
        first = random_key(rng, data.shape)
        inner, shape = subscript(first, data.shape)
        np.testing.assert_array_equal(seen_through(data, inner, shape), data[first], strict=True)
        second = random_key(rng, shape)
        outer, shape = subscript(second, shape)
        got = seen_through(data, compose(inner, outer), shape)
        np.testing.assert_array_equal(got, data[first][second], strict=True)


def test_broadcast_shapes():
    shapes = [shape for rank in range(3) for shape in itertools.product(range(4), repeat=rank)]
    for pair in itertools.product(shapes, repeat=2):
        try:
            want = np.broadcast_shapes(*pair)
        except ValueError:
            with pytest.raises(ValueError, match="do not broadcast"):
                broadcast_shapes(pair)
        else:
            assert broadcast_shapes(pair) == want
