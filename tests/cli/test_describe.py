import io
import json
import re

import numpy as np
import pytest
from dask.callbacks import Callback
from safetensors.numpy import save_file


def strict(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_figures_are_numpys(ndfold, x, backend):
    status, out, err = ndfold(f"describe x.npy --json --backend {backend} --memory-limit 64MiB")
    record = strict(out)["x"]
    assert (status, err, record.pop("shape"), record.pop("dtype")) == (0, "", [3, 4, 5], "float64")
    counts = {"count": 60, "nan": 0, "inf": 0, "zeros": 0}
    extremes = {"min": x.min(), "max": x.max(), "absmax": x.max()}
    moments = {"mean": x.mean(), "std": x.std(), "norm2": np.linalg.norm(x)}
    assert record == pytest.approx(counts | extremes | moments, rel=1e-13)


def test_table_has_an_aligned_row_per_tensor(ndfold):
    lines = ndfold("describe model.safetensors").out.splitlines()
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in lines}
    assert len(lines) == 5 and len(set(map(len, lines))) == 1
    assert rows["name"] == "shape dtype count nan inf zeros min max mean std norm2"
    assert rows["weight"] == "2x2 float32 4 1 1 0 3 4 3.5 0.5 5"
    assert rows["empty"] == "0x3 float32 0 0 0 0 - - - - 0"


def test_json_has_null_and_exact_integers(ndfold):
    records = strict(ndfold("describe model.safetensors --json").out)
    assert records["empty"]["mean"] is None
    assert records["ids"]["max"] == 2**53 + 1
    assert (records["half"]["dtype"], records["half"]["min"]) == ("bfloat16", -2)


@pytest.mark.parametrize(
    ("values", "key", "expected", "cell"),
    [
        ([1 + 2j, 3], "mean", {"real": 2, "imag": 1}, "2+1j"),
        ([1.5e308] * 4, "norm2", None, "inf"),
        (2.5, "shape", [], "scalar"),
        ([True, False], "mean", 0.5, "0.5"),
    ],
)
def test_unusual_values(ndfold, values, key, expected, cell):
    np.save("odd.npy", values)
    assert strict(ndfold("describe odd.npy --json").out)["odd"][key] == expected
    assert cell in ndfold("describe odd.npy").out.splitlines()[1].split()


def test_name_selects_one_tensor(ndfold):
    assert list(strict(ndfold("describe model.safetensors --name ids --json").out)) == ["ids"]


def test_all_tensors_share_one_computation(ndfold):
    graphs = []
    with Callback(start=graphs.append):
        assert ndfold("describe model.safetensors").status == 0
    assert len(graphs) == 1


def test_tensors_of_one_shape_keep_their_own_figures(ndfold, x):
    tensors = {"a": x[0], "b": x[1, 0], "c": np.where(x[2] > 0.5, np.nan, x[2]), "d": x[1], "e": x[2, 0]}
    np.savez("alike.npz", **tensors)
    records = strict(ndfold("describe alike.npz --json").out)
    assert list(records) == list(tensors)
    for name, values in tensors.items():
        found = [records[name][key] for key in ("count", "nan", "max", "std")]
        assert found == pytest.approx(
            [values.size, np.isnan(values).sum(), np.nanmax(values), np.nanstd(values)]
        )


def test_axis_gives_a_row_for_each_slice(ndfold, x):
    record = strict(ndfold("describe x.npy --axis 1 --json").out)["x"]
    assert (record["shape"], record["count"]) == ([3, 4, 5], 4)
    np.testing.assert_allclose(record["std"], x.std(1), rtol=1e-13)
    rows = [re.split("  +", line) for line in ndfold("describe x.npy --axis 0,-1").out.splitlines()[1:]]
    assert [row[:2] + row[8:9] for row in rows] == [
        [f"x[:, {n}, :]", "3x5", f"{x[:, n].max():.5g}"] for n in range(4)
    ]


def test_tensors_without_the_axis_are_left_out(ndfold):
    status, out, err = ndfold("describe model.safetensors --axis 1 --json")
    assert (status, sorted(strict(out))) == (0, ["empty", "half", "weight"])
    assert strict(out)["weight"]["inf"] == [0, 1]
    assert err == "ndfold: left out: ids: --axis 1 is out of range for an array of rank 1.\n"


def test_a_very_long_name_does_not_widen_the_table(ndfold):
    name = "first" + "x" * 50_000 + "last"
    save_file({name: np.ones(2), "short": np.ones(2)}, "names.safetensors")
    out = ndfold("describe names.safetensors").out
    assert max(map(len, out.splitlines())) < 200 and re.search(r"firstx+\.\.\.x+last ", out)
    assert name in strict(ndfold("describe names.safetensors --json").out)


def test_names_stay_text(ndfold):
    name = "é\x1b[2J\n\x9b\u202e"
    save_file({name: np.ones(2)}, "names.safetensors")
    assert ndfold("describe names.safetensors").out.splitlines()[1].startswith(r"é\x1b[2J\n\x9b\u202e ")
    out = ndfold("describe names.safetensors --json").out
    assert list(strict(out)) == [name] and out.replace("\n", "").isprintable()


def test_a_name_beyond_the_encoding_is_escaped(ndfold, monkeypatch):
    save_file({"Σ": np.ones(2)}, "names.safetensors")
    written = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written, "ascii"))
    assert ndfold("describe names.safetensors").status == 0
    assert rb"\u03a3" in written.getvalue()
