"""The quantiles, histograms and outliers of `ndfold describe`."""

import io
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from dask.callbacks import Callback
from numpy.testing import assert_allclose, assert_array_equal

import ndfold as nf

Q = [0, 0.25, 0.5, 0.9]
NORMAL = np.random.default_rng(1).normal(size=(30, 7))
AWKWARD = {
    "empty": np.zeros((0, 3), "float32"),
    "scalar": np.array(2.5),
    "constant": np.full(9, -3, "float32"),
    "vast constant": np.full(9, 1e300),
    "all nan": np.full(9, np.nan, "float32"),
    "some nan": np.array([1, np.nan, 4, np.inf, -np.inf, 2, 2], "float32"),
    "wide": np.array([-1.7e308, 0, 1.7e308, 1e308, 3]),
    "narrow": np.array([1, 1 + 2**-52, 1]),
    "spike": np.append(NORMAL, [1e6, -500]).astype("float32"),
    "bool": NORMAL > 1,
    "int8": np.array([-128, 127, 0, 5], "int8"),
    "uint64": np.array([2**64 - 1, 0, 2**63, 7], "uint64"),
    "complex": np.array([3 + 4j, -1, np.nan, 3e38 + 3e38j, 2j, 1], "complex64"),
    "fp8": NORMAL.astype(ml_dtypes.float8_e4m3fn),
}


def check(record, values, index=()):
    """Against NumPy, on the finite values."""
    values = abs(values.astype(complex)) if values.dtype.kind == "c" else values.astype(float)
    values = values[np.isfinite(values)]
    quantiles = np.array(list(record["quantiles"].values()), float)[:, *index]
    counts, edges = (np.array(record["histogram"][key], float)[index] for key in ("counts", "edges"))
    outliers = np.array(record["outliers"]["count"])[index]
    if not values.size:
        assert np.isnan(quantiles).all() and not counts.any() and not outliers
        return
    assert_allclose(quantiles, np.quantile(values, Q), rtol=1e-6)
    margin = 0.5 * (values.min() == values.max())
    assert (edges[0], edges[-1]) == (values.min() - margin, values.max() + margin)
    assert_allclose(edges / 4, np.linspace(edges[0] / 4, edges[-1] / 4, 81), atol=1e-15 * abs(edges).max())
    assert_array_equal(counts, np.histogram(values, edges)[0])
    lower, upper = map(float, np.quantile(values, [0.25, 0.75]))
    far = (values < lower - 20 * (upper - lower)) | (values > upper + 20 * (upper - lower))
    assert outliers == far.sum() * (upper > lower)


def everything(ndfold, line):
    status, out, err = ndfold(f"describe {line} --json --html out.html --quantiles {','.join(map(str, Q))}")
    assert (status, err) == (0, "")
    return json.loads(out)


def test_awkward_tensors_in_two_computations(ndfold):
    nf.save(AWKWARD, "awkward.safetensors")
    graphs = []
    with Callback(start=graphs.append):
        records = everything(ndfold, "awkward.safetensors --backend numpy")
    assert len(graphs) == 2
    for name, values in AWKWARD.items():
        check(records[name], values)
    assert records["spike"]["outliers"]["count"] == 2
    assert Path("out.html").read_text().count("<article>") == len(AWKWARD)


@pytest.mark.parametrize("axis", [0, 1])
def test_each_slice_has_its_own_distribution(ndfold, axis):
    values = NORMAL.astype("float32") * np.arange(7, dtype="float32")
    values[:, 1], values[2, 1], values[3, 2:5] = np.nan, np.inf, [-np.inf, 1e4, np.inf]
    np.save("table.npy", values)
    record = everything(ndfold, f"table.npy --axis {axis}")["table"]
    for index, each in enumerate(np.moveaxis(values, axis, -1)):
        check(record, each, (index,))


@pytest.mark.parametrize(("fill", "factor"), [(0, 1), (0.25, 1), (np.nan, 1), (900, 1), (0, 1j)])
def test_sparse_tensors_count_their_fill(ndfold, fill, factor):
    stored = np.append(NORMAL[:, 0], [np.nan, 1e3]) * factor
    sparse = nf.coo(stored, np.arange(32), 36, fill)
    nf.save(sparse, "s.zarr")
    check(everything(ndfold, "s.zarr --backend numpy")["s"], sparse.compute())


def test_a_vast_sparse_tensor_is_not_densified(ndfold):
    Path("s.tns").write_text(f"{2**40} {2**40} 2 3\n1 1 1 -4\n")
    record = everything(ndfold, "s.tns")["s"]
    assert list(record["quantiles"].values()) == [-4, 0, 0, 0]
    assert [n for n in record["histogram"]["counts"] if n] == [1, 2**81 - 2, 1]

    status, out, err = ndfold("describe s.tns --axis 0,1 --quantiles 0.5 --histogram --html axis.html")
    assert status == 0 and "left out: the distribution of s" in err
    assert [line.split()[-2:] for line in out.splitlines()[1:]] == [["-", "-"]] * 2
    assert f"{2**80 - 1:,}" in out and "Left out" in Path("axis.html").read_text()


def test_the_table(ndfold, monkeypatch):
    np.save("steps.npy", np.repeat([0, 1, 10, 20], [100, 50, 1, 25]))
    header, row = ndfold("describe steps.npy --histogram --quantiles").out.splitlines()
    assert header.split()[-6:] == ["p1", "p25", "p50", "p75", "p99", "histogram"]
    assert row[-20:] == "█▄        ▁        ▂" and row[:-20].split()[-5:] == ["0", "0", "0", "1", "20"]

    written = io.BytesIO()
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(written, "ascii", newline="\n"))
    assert ndfold("describe steps.npy --histogram --html out.html").status == 0
    assert written.getvalue().endswith(rb"\u2588\u2584        \u2581        \u2582" + b"\n")
