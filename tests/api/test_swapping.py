import pickle
import random

import numpy as np
import pytest
import scipy.sparse

import ndfold as nf

VALUES = np.arange(24.0).reshape(8, 3)
KINDS = {
    "plain": lambda: nf.asarray(VALUES),
    "reshaped": lambda: nf.arange(24.0).reshape(8, 3),
    "transposed": lambda: nf.asarray(VALUES.T.copy()).T,
    "sliced": lambda: nf.asarray(np.tile(VALUES, (2, 1)))[8:],
    "real part": lambda: nf.asarray(VALUES + 1j).real,
    "sparse": lambda: nf.asarray(scipy.sparse.csr_array(VALUES)),
}


def assert_holds(x, expected):
    np.testing.assert_array_equal((x + np.zeros(x.shape)).compute(), expected)


@pytest.mark.filterwarnings("ignore:you are shuffling")
@pytest.mark.parametrize("generator", [np.random.default_rng, np.random.RandomState, random.Random])
@pytest.mark.parametrize("kind", KINDS)
def test_a_shuffle_in_place_is_refused_and_loses_no_row(kind, generator):
    x = KINDS[kind]()
    with pytest.raises(ValueError, match="permutation"):
        generator(0).shuffle(x)
    assert_holds(x, VALUES)


@pytest.mark.parametrize("kind", KINDS)
def test_a_refused_swap_keeps_earlier_assignments(kind):
    x, expected = KINDS[kind](), VALUES.copy()
    column = x[:, 0]
    x[5], expected[5] = x[6], expected[6]
    with pytest.raises(ValueError, match="Swapping"):
        x[:, 0], x[:, 2] = x[:, 2], x[:, 0]
    assert_holds(x, expected)
    assert_holds(column, expected[:, 0])


def swapped_by_lists(x):
    x[[0, 1]] = x[[1, 0]]


def swapped_by_a_copy(x):
    x[0], x[1] = x[1], x[0].copy()


def copied_there_and_back(x):
    x[0] = x[1]
    x[1] = x[0]


def changed_between_the_copies(x):
    row = x[0]
    x[0] = x[1]
    x[0] += 1
    x[1] = row


def swapped_elements(x):
    x[0, 0], x[1, 1] = x[1, 1], x[0, 0]


@pytest.mark.parametrize(
    "change",
    [
        swapped_by_lists,
        swapped_by_a_copy,
        copied_there_and_back,
        changed_between_the_copies,
        swapped_elements,
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_other_copies_between_rows_are_as_in_numpy(kind, change):
    x, expected = KINDS[kind](), VALUES.copy()
    change(x)
    change(expected)
    assert_holds(x, expected)


def test_an_array_can_be_pickled_after_a_copy_between_its_rows():
    x = nf.asarray(VALUES)
    x[0] = x[1]
    assert_holds(pickle.loads(pickle.dumps(x)), VALUES[[1, *range(1, 8)]])
