"""Random sparse arrays beside their dense mirrors, and a guard against densifying."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from reductions.comparing import random_values

import ndfold as nf
from ndfold.storage.sparse.sources import _Densifying


def mirrored(rng, shape, dtype=float, fill=0, density=0.35, chunks=5):
    """A sparse array and its dense values. Its first slice is empty and its last full, if it has three."""
    dtype = np.dtype(dtype)
    stored = rng.random(shape) < density
    if len(shape) > 1 and shape[0] > 2:
        stored[0], stored[-1] = False, True
    dense = np.where(stored, random_values(rng, shape, dtype), np.array(fill).astype(dtype))
    indices = rng.permutation(np.argwhere(stored))
    return nf.coo(dense[tuple(indices.T)], indices, shape, fill, chunks=chunks), dense


def scattered(rng, shape, count, **options):
    """A sparse array of positive values, with those values and their indices."""
    indices = np.unique(rng.integers(0, shape, (count, len(shape))), axis=0)
    values = 0.5 + rng.random(len(indices))
    return nf.coo(values, indices, shape, **options), values, indices


@contextmanager
def never_densified():
    """Fails if the dense engine of this process reads more than a lone element of a sparse array."""
    read = _Densifying.read

    def guarded(handle, box, out):
        assert out.size == 1, "a sparse array was densified"
        read(handle, box, out)

    with mock.patch.object(_Densifying, "read", guarded):
        yield


def assert_same(actual, expected, rtol=1e-12):
    expected = np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=rtol)


def assert_sparse(x, expected):
    """It has these values, both when densified and when only its entries are computed."""
    assert_same(x.compute(), expected)
    assert x.is_sparse
    with never_densified():
        kept = x.persist()
    assert_same(kept.compute(), expected)
