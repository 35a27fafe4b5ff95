"""Searching among a few values, and looking up a few, fuse with the work around them."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf

VALUES = np.array([-np.inf, -1, 0, 0.1, 0.5, 1, 3, 200, np.inf, np.nan])


@pytest.mark.parametrize(
    "x", [VALUES, VALUES.astype("f4"), np.arange(250, dtype="u1")], ids=["f8", "f4", "u1"]
)
@pytest.mark.parametrize("few", [[0], [-1, 3, 3, 300], [0.1, 0.5, np.inf], [1, 0], [0, np.nan]], ids=str)
@pytest.mark.parametrize("flag", [False, True])
def test_as_numpy(x, few, flag):
    found = np.isin(nf.asarray(x), few, invert=flag), np.digitize(nf.asarray(x), few, right=flag)
    assert_array_equal(found[0].compute(), np.isin(x, few, invert=flag), strict=True)
    assert_array_equal(found[1].compute(), np.digitize(x, few, right=flag), strict=True)


def test_nothing_is_left_to_dask():
    x = nf.asarray(VALUES)
    assert not (np.isin(x, [1, 3]) + np.digitize(x, [0, 1])).explain().delegated


def test_a_long_lazy_index_into_a_small_table_stays_lazy():
    table, index = nf.asarray([10, 20, 30]), nf.arange(2**21) % 3
    with nf.options(prevent_unpack=True):
        found, beyond = table[index - 1], table[index + 1]
    assert_array_equal(found.compute(), np.resize([30, 10, 20], 2**21))
    with pytest.raises(IndexError, match="out of bounds"):
        beyond.compute()


@pytest.mark.parametrize("key", [np.ix_([3, 0, 3], [1, -1]), (slice(None), *np.ix_([2], [4, 0, 1]))], ids=str)
def test_every_combination_of_lists(key):
    values = np.arange(120).reshape(4, 5, 6)
    assert_array_equal(nf.asarray(values)[key].compute(), values[key], strict=True)
