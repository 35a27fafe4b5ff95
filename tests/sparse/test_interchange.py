"""Making sparse arrays from indices and from other libraries' arrays, and handing them back."""

import numpy as np
import pytest
import scipy.sparse
import sparse

import ndfold as nf
from tests.sparse.mirrors import assert_same, assert_sparse, mirrored, never_densified

DENSE = mirrored(np.random.default_rng(0), (4, 5))[1]


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_scipy_inputs(layout, kind):
    given = getattr(scipy.sparse, f"{layout}_{kind}")(DENSE)
    assert_sparse(nf.asarray(given), DENSE)
    assert_same(nf.asarray(given).to_scipy(layout).toarray(), DENSE)


def test_a_reduction_takes_a_scipy_array_directly():
    with never_densified():
        assert_same(nf.sum(scipy.sparse.csr_array([[0, 2], [3, 0]]), axis=1).compute(), [2, 3])


@pytest.mark.parametrize("make", [scipy.sparse.csr_array, scipy.sparse.csc_array])
def test_unsorted_and_repeated_scipy_indices_are_summed_in_a_copy(make):
    given = make(([1, 2, 4, 8], [2, 0, 2, 1], [0, 3, 3, 4]), (3, 3))
    x = nf.asarray(given)
    assert (x.nnz, given.indices.tolist()) == (3, [2, 0, 2, 1])
    assert_sparse(x, given.toarray())


@pytest.mark.parametrize("layout", ["coo", "gcxs", "dok"])
def test_pydata_inputs_keep_their_fill_value(layout):
    dense = mirrored(np.random.default_rng(1), (3, 4, 2), fill=1.5)[1]
    x = nf.asarray(sparse.COO.from_numpy(dense, fill_value=1.5).asformat(layout))
    assert_sparse(x, dense)
    assert (x * 2).to_sparse().fill_value == 3
    assert_same((x * 2).to_sparse().todense(), dense * 2)
    with pytest.raises(ValueError, match=r"this one is 1\.5\. Use to_sparse"):
        x.to_scipy()


@pytest.mark.parametrize("dtype", ["i1", "i4", "u4", "i8", "u8", ">i8"])
def test_duplicates_are_summed_whatever_the_index_dtype(dtype):
    x = nf.coo([1, 2, 4, 8], np.array([[1, 2], [0, 1], [1, 2], [1, 0]], dtype), (2, 3))
    assert x.nnz == 3
    assert_sparse(x, [[0, 2, 0], [8, 0, 5]])


def test_duplicates_neither_stall_nor_wrap():
    assert_sparse(nf.coo(np.float16(1), [[0]] * 4096, 2), np.float16([4096, 0]))
    assert_sparse(nf.coo(np.int8([100, 100, -100]), [0, 0, 0], 2), np.int8([100, 0]))
    assert_sparse(nf.coo(True, [1, 1], 2), [False, True])
    with pytest.raises(OverflowError, match="does not fit int8"):
        nf.coo(np.int8([100, 100]), [0, 0], 2)


def test_a_stored_zero_counts_until_an_operation_drops_it():
    x = nf.coo([0.0, 1.0], [0, 1], 3)
    assert (x.nnz, (x * 2).nnz) == (2, 1)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2], [[0, 0], [1, 3]], (2, 3)), IndexError, r"entry 1, at \(1, 3\), is out of bounds"),
        (([1, 2], [[0, -1], [2, 0]], (2, 3)), IndexError, r"entry 0, at \(0, -1\)"),
        (([1], [[2**32, 0]], (2, 3)), IndexError, r"entry 0, at \(4294967296, 0\)"),
        (([1], [[0.5]], 2), TypeError, "indices must be integers"),
        (([1, 2, 3], [[0, 1, 1], [0, 1, 2]], (2, 3)), ValueError, "Transpose it"),
        (([1, 2], [[0, 0]], (2, 3)), ValueError, "a row for each of the values"),
        (([1], [0], 2, np.nan), ValueError, "fill_value must be one number that int64 can hold"),
        (([1.0], [0], 2, 1j), ValueError, "fill_value"),
        (([1.0], [0], 2, [1, 2]), ValueError, "fill_value"),
        (([1], [0], -2), ValueError, "shape"),
        (([], [], ()), ValueError, "axis"),
    ],
)
def test_bad_arguments_are_named(no_compute, arguments, error, message):
    with pytest.raises(error, match=message):
        nf.coo(*arguments)


def test_a_dense_array_has_no_stored_values():
    with pytest.raises(ValueError, match="to_sparse needs a sparse array"):
        nf.to_sparse(np.ones(3))
