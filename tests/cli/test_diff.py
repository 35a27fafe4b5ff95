import json
import re
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan
from safetensors.numpy import save_file

import ndfold as nf

KEYS = ("status", "outside", "nonfinite", "max_diff", "rel_norm2", "cosine")
# A, B, and the figures that they give.
CASES = {
    "same places": ([3, nan, inf, -inf], [3, nan, inf, -inf], ("equal", 0, 0, 0, 0, 1)),
    "other places": ([3, nan, 1, inf, inf], [3, 1, nan, -inf, nan], ("differs", 0, 4, 0, 0, 1)),
    "beside a nan": ([3, 4, nan], [0, 4, nan], ("differs", 1, 0, 3, 0.75, 0.8)),
    "zeros": ([0.0, -0.0], [0.0, 0.0], ("equal", 0, 0, 0, 0, None)),
    "zeros in a": ([0.0, 0.0], [3.0, 4.0], ("differs", 2, 0, 4, 1, None)),
    "zeros in b": ([3.0, 4.0], [0.0, 0.0], ("differs", 2, 0, 4, None, None)),
    "empty": ([], [], ("equal", 0, 0, 0, 0, None)),
    "scalar": (2.0, -1.0, ("differs", 1, 0, 3, 3, -1)),
    "vast": ([1.5e308] * 4, [1.5e308] * 3 + [0.75e308], ("differs", 1, 0, 0.75e308, 13**-0.5, 3.5 / 13**0.5)),
    "opposite": ([1e308], [-1e308], ("differs", 1, 0, None, 2, -1)),
    "tiny": ([1e-320], [2e-320], ("differs", 1, 0, 1e-320, 0.5, 1)),
    "int64": ([2**62 + 1, -(2**63)], [2**62, -(2**63)], ("differs", 1, 0, 1, 2.0**-62 / 5**0.5, 1)),
    "int64 ends": ([2**63 - 1], [-(2**63)], ("differs", 1, 0, 2.0**64, 2, -1)),
    "signs": (np.uint64([2**63 - 1]), [2**63 - 2], ("differs", 1, 0, 1, 2.0**-63, 1)),
    "same bits": (np.uint64([2**64 - 1]), [-1], ("differs", 1, 0, 2.0**64, 2.0**64, -1)),
    "int and float": ([2**53 + 1, -1], [2.0**53, -1], ("differs", 1, 0, 1, 2.0**-53, 1)),
    "uint8": (np.uint8([1]), np.uint8([2]), ("differs", 1, 0, 1, 0.5, 1)),
    "bool": ([True, False], [True, True], ("differs", 1, 0, 1, 0.5**0.5, 0.5**0.5)),
    "fp8": (np.array([1.5, nan], ml_dtypes.float8_e4m3fn), np.float16([1.5, nan]), ("equal", 0, 0, 0, 0, 1)),
    "complex": (np.complex64([3 + 4j]), [3.0], ("differs", 1, 0, 4, 4 / 3, 0.6)),
}


def assert_figures(record, expected, name=""):
    status, *figures = (record[key] for key in KEYS)
    assert status == expected[0], name
    np.testing.assert_allclose(np.array(figures, float), np.array(expected[1:], float), 1e-13, err_msg=name)


def test_tensors_of_one_form_are_planned_together_and_keep_their_own_figures(ndfold, monkeypatch):
    cases = {f"{name} {copy}": case for name, case in CASES.items() for copy in range(3)}
    for side, file in enumerate(["a.safetensors", "b.safetensors"]):
        save_file({name: np.asarray(case[side]) for name, case in cases.items()}, file)
    planned, compute = [], nf.compute
    monkeypatch.setattr(nf, "compute", lambda *lazy: planned.append(len(lazy[0])) or compute(*lazy))
    records = json.loads(ndfold("diff a.safetensors b.safetensors --json").out)
    assert planned[0] < len(CASES)
    for name, (*_, expected) in cases.items():
        assert_figures(records[name], expected, name)


def test_arrays_of_one_form_may_have_different_units(ndfold):
    with h5py.File("a.h5", "w") as file:
        for units in "m", "s":
            file.create_dataset(units, data=[1.0, 2.0]).attrs["units"] = units
    assert ndfold("diff a.h5 a.h5").status == 0


def test_awkward_values(ndfold):
    for side, file in enumerate(["a.safetensors", "b.safetensors"]):
        nf.save({name: np.asarray(case[side]) for name, case in CASES.items()}, file)
    status, out, err = ndfold("diff a.safetensors b.safetensors --json")
    assert (status, err) == (1, "")
    for name, (*_, expected) in CASES.items():
        assert_figures(json.loads(out)[name], expected, name)


def test_figures_are_numpys_from_one_read(ndfold, x):
    rounded = x.astype("float16")
    np.save("half.npy", rounded)
    with nf.options(verbose=True):
        _, out, err = ndfold("diff half.npy x.npy --json --rtol 1e-4 --atol 1e-5")
    assert re.findall(r"^passes +(\d+)", err, re.MULTILINE) == ["1"]
    a, b, norm = rounded.astype(float).ravel(), x.ravel(), np.linalg.norm
    outside = np.count_nonzero(~np.isclose(a, b, 1e-4, 1e-5))
    expected = ["differs", outside, 0, abs(a - b).max(), norm(a - b) / norm(b), a @ b / norm(a) / norm(b)]
    assert_figures(json.loads(out)["half / x"], expected)


@pytest.mark.parametrize(
    ("flags", "status"),
    [("", 1), ("--atol 0.9", 1), ("--atol 1", 0), ("--rtol 0.22", 1), ("--rtol 0.125 --atol 0.5", 0)],
)
def test_the_tolerance_is_relative_to_b(ndfold, flags, status):
    np.save("z.npy", [0.0, 1, 2, 3, 5])
    outcome = ndfold(f"diff z.npy y.npy {flags}")
    assert outcome.status == status and ["close", "differs"][status] in outcome.out


def test_missing_tensors_and_other_shapes_differ(ndfold):
    ones, odd = np.ones(2), "\x1b[2J" + "x" * 5000
    save_file({"kept": ones, "turned": ones[:, None], odd: ones}, "a.safetensors")
    np.savez("b.npz", kept=ones.astype("float32"), turned=ones[None], new=ones)
    status, out, _ = ndfold("diff a.safetensors b.npz")
    *lines, last = out.splitlines()
    rows = {name[:10]: rest for name, *rest in (re.split("  +", line) for line in lines)}
    assert (status, last) == (1, "Differing: 3 of 4 tensors")
    assert all(line.isprintable() and len(line) < 250 for line in lines)
    assert rows["kept"] == ["equal", "2", "float64 / float32", "0", "0", "0", "0", "1"]
    assert rows["turned"][:2] == ["shapes differ", "2x1 / 1x2"]
    assert (rows[r"\x1b[2Jxxx"][0], rows["new"][0]) == ("only in A", "only in B")
    assert ndfold("diff a.safetensors b.npz --name kept").status == 0
    assert ndfold("diff a.safetensors b.npz --name kept --name2 new").status == 0


@pytest.mark.parametrize(("file", "name"), [("c.zarr", None), ("c.h5", "group/values")])
def test_lone_arrays_need_not_share_a_name_or_a_format(ndfold, x, file, name):
    nf.save(x, file, name=name)
    assert ndfold(f"diff x.npy {file}").status == 0
    np.savez("two.npz", same=x, other=x + 1)
    assert [ndfold(f"diff {file} two.npz --name {each}").status for each in ("same", "other")] == [0, 1]


def test_vast_sparse_tensors(ndfold):
    Path("a.tns").write_text(f"{2**40} {2**40} 4\n1 1 3\n")
    Path("b.tns").write_text(f"{2**40} {2**40} 4\n")
    record = json.loads(ndfold("diff a.tns b.tns --json").out)["a / b"]
    assert_figures(record, ["differs", 1, 0, 3, 0.75, 0.8])


@pytest.mark.parametrize(
    ("line", "pattern"),
    [
        ("x.npy", "B"),
        ("x.npy missing.npy", "missing.npy: No such file"),
        ("cut.npy x.npy", "cut.npy is truncated"),
        ("x.npy x.npy --rtol -1", "--rtol"),
        ("x.npy x.npy --atol nan", "--atol"),
        ("x.npy x.npy --memory-limit plenty", "--memory-limit"),
        ("x.npy model.safetensors --name wte", "model.safetensors.*'wte'"),
        ("x.npy y.npy --name wte", "x.npy.*'wte'"),
        ("x.npy y.npy --name2 wte", "y.npy.*'wte'"),
        ("model.safetensors model.safetensors --name2 ids", "--name is needed"),
    ],
)
def test_trouble_has_status_2(ndfold, line, pattern):
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-8])
    status, out, err = ndfold(f"diff {line}")
    assert (status, out) == (2, "") and re.match(f"ndfold: .*{pattern}", err)
