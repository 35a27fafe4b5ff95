import inspect
import io
from pathlib import Path

import numpy as np
import pytest
from scipy import special, stats

import ndfold as nf
from ndfold.api.reductions import REDUCTIONS


@pytest.mark.parametrize("name", [*REDUCTIONS, "softmax", "log_softmax"])
def test_every_operation_saves_what_the_library_computes(ndfold, x, name):
    function, extra, arguments = getattr(nf, name), "", ()
    if "y" in inspect.signature(function).parameters:
        extra, arguments = "y.npy", (np.load("y.npy"),)
    if "condition" in inspect.signature(function).parameters:
        extra, arguments = "--condition gt --value 0.5", ("gt", 0.5)
    assert ndfold(f"reduce {name} x.npy {extra} --axis -1 -o out.npy") == (0, "", "")
    expected = function(nf.open("x.npy"), *arguments, axis=-1).compute()
    np.testing.assert_array_equal(np.load("out.npy"), expected, strict=True)


@pytest.mark.parametrize(
    ("line", "reference"),
    [
        ("sum x.npy", np.sum),
        ("sum x.npy --axis 0 --axis -1", lambda x: x.sum((0, -1))),
        ("sum --axis -1,0 x.npy", lambda x: x.sum((0, -1))),
        ("var x.npy --axis 1 --ddof 1 --backend numpy", lambda x: x.var(1, ddof=1)),
        ("entropy x.npy --axis 0 --normalize", stats.entropy),
        ("softmax x.npy", lambda x: special.softmax(x, -1).reshape(12, 5)),
        ("bias x.npy --mean -1e-1", lambda x: (x + 0.1).sum()),
        ("match_condition x.npy --condition 3 --value -inf", np.size),
        ("match_condition x.npy --condition eps_eq --value 1 --eps 0.5", lambda x: (x > 0.5).sum()),
        ("vecdot x.npy y.npy", lambda x: x @ np.arange(5)),
        ("median x.npy", np.median),
        ("quantile x.npy --q 0.3 --axis 1", lambda x: np.quantile(x, 0.3, 1)),
        ("quantile x.npy --q 0.1,1 --axis 0,2", lambda x: np.quantile(x, [0.1, 1], (0, 2))),
        ("top_k x.npy --k 2", lambda x: -np.sort(-x)[..., :2].reshape(12, 2)),
        ("top_k x.npy --k 1 --axis 0 --smallest --indices", lambda x: x.argmin(0)),
        (
            "kl_divergence x.npy y.npy",
            lambda x: stats.entropy(special.softmax(x, -1), special.softmax(np.arange(5.0)), axis=-1),
        ),
    ],
)
def test_printed_values(ndfold, x, line, reference):
    status, out, err = ndfold(f"reduce {line}")
    assert (status, err) == (0, "")
    np.testing.assert_allclose(np.loadtxt(io.StringIO(out)), reference(x), rtol=1e-13)


@pytest.mark.parametrize(
    ("line", "printed"),
    [
        ("min model.safetensors --name weight", "nan\n"),
        ("min model.safetensors --name weight --skipna", "3.0\n"),
        ("first_index model.safetensors --name ids --condition lt --value 9007199254740993", "1\n"),
        ("sum model.safetensors --name empty --axis 1", ""),
        ("manhattan_distance model.safetensors model.safetensors --name half", "0.0\n"),
        ("hamming_distance model.safetensors model.safetensors --name half --name2 ids", "1.0\n"),
    ],
)
def test_tensors_of_a_checkpoint(ndfold, line, printed):
    assert ndfold(f"reduce {line}") == (0, printed, "")


@pytest.mark.parametrize(
    ("values", "flags"),
    [
        ([2**53, 2**53 + 1], "--condition eq --value 9007199254740993"),
        ([2**53, 2**53 + 1], "--condition eq --value 9007199254740993.0"),
        ([2**53, 2**53 + 1], "--condition eq --value 9.007199254740993e15"),
        ([-(2**53), -(2**53) - 1], "--condition eq --value -9007199254740993"),
        ([10**18 + 1, 10**18], "--condition eq --value 1e18"),
        ([2**64 - 2, 2**64 - 1], "--condition eq --value 18446744073709551615.0"),
        ([2**53 + 2, 2**53 + 1], "--condition eps_eq --value 0 --eps 9007199254740993"),
        ([2**53 + 1, 2**53 + 2], "--condition eps_ne --value 0 --eps 9007199254740993"),
        ([8, 10], "--condition eq --value 010"),
        ([2, 3], "--condition gt --value 2.5"),
        ([3.0, 1.5], "--condition eps_eq --value 1 --eps 1"),
        ([0.0, 1e18], "--condition eq --value 1e18"),
        ([0.0, 1e300], "--condition eq --value 1e300"),
        ([0.0, -np.inf], "--condition eq --value -Inf"),
    ],
)
def test_a_number_in_a_flag_keeps_every_digit(ndfold, values, flags):
    """Only the second value meets each condition."""
    np.save("values.npy", values)
    assert ndfold(f"reduce first_index values.npy {flags}") == (0, "1\n", "")


def test_cross_entropy_takes_a_file_of_labels(ndfold, x):
    np.save("labels.npy", [[0, 2, 1, -100, 3]] * 3)
    assert ndfold("reduce cross_entropy x.npy labels.npy --axis 1 --ignore-index -100 -o out.npy").status == 0
    expected = -special.log_softmax(x, 1)[:, [0, 2, 1, 0, 3], range(5)] * [1, 1, 1, 0, 1]
    np.testing.assert_allclose(np.load("out.npy"), expected, rtol=1e-13)


def test_a_long_result_is_printed_whole(ndfold):
    np.save("long.npy", np.arange(2000)[:, None])
    assert ndfold("reduce max long.npy --axis 1").out.split() == [str(n) for n in range(2000)]


def test_bfloat16_is_saved_as_float32(ndfold):
    assert ndfold("reduce max model.safetensors --name half --axis 1 --keepdims -o out.npy").status == 0
    np.testing.assert_array_equal(np.load("out.npy"), np.float32([[1.5], [8]]), strict=True)


def test_replacing_a_file_needs_overwrite(ndfold, x):
    assert ndfold("reduce max x.npy --axis 0 -o x.npy").status == 1
    np.testing.assert_array_equal(np.load("x.npy"), x)
    assert ndfold("reduce max x.npy --axis 0 -o x.npy --overwrite").status == 0
    np.testing.assert_array_equal(np.load("x.npy"), x.max(0))


def test_booleans_print_as_loadtxt_reads_them(ndfold):
    np.save("flags.npy", [[0, 0], [0, 3]])
    _, printed, _ = ndfold("reduce any flags.npy --axis 0")
    assert np.loadtxt(io.StringIO(printed)).tolist() == [0, 1]


def test_a_target_with_several_arrays_asks_for_its_own_flag(ndfold, x):
    nf.save({"a": [1], "b": [2]}, "both.safetensors")
    status, _, error = ndfold("reduce sum x.npy -o both.safetensors --overwrite")
    assert status and "--out-name is needed" in error


@pytest.mark.parametrize(
    ("line", "expected"),
    [("median", [0]), ("quantile --q 0,1", [-2, 3]), ("top_k --k 2", [[0, 0], [3, 0]])],
)
def test_order_statistics_of_a_sparse_array_too_large_to_visit(ndfold, line, expected):
    Path("vast.tns").write_text(f"1 1 -2\n2 {2**40} 3\n")
    printed = ndfold(f"reduce {line} vast.tns").out
    assert np.loadtxt(io.StringIO(printed), ndmin=1).tolist() == expected
