"""Sparse files on the command line, joined, and on a cluster."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ndfold as nf
from ndfold.cli.main import main

A, B = np.array([[0, 3, 0], [0, 0, -4]]), np.array([[0.5, 0, 0], [0, 0, 2]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.mtx").write_text("%%MatrixMarket matrix coordinate integer general\n2 3 2\n2 3 -4\n1 2 3\n")
    Path("b.tns").write_text("1 1 0.5\n2 3 2\n")
    np.save("c.npy", B)


@pytest.fixture
def ndfold(capsys):
    def run(line):
        assert not main(line.split()), capsys.readouterr().err
        return capsys.readouterr().out

    return run


def test_describe_shows_nnz_and_density(ndfold):
    record = json.loads(ndfold("describe a.mtx --json"))["a"]
    assert [record[key] for key in ("nnz", "density", "zeros", "min", "norm2")] == [2, 1 / 3, 4, -4, 5]
    assert [line.split()[3:5] for line in ndfold("describe .").splitlines()] == [
        ["nnz", "density"],
        ["2", "0.33333"],
        ["2", "0.33333"],
        ["-", "-"],
    ]
    assert "nnz" not in ndfold("describe c.npy")


def test_describe_past_64_bits(ndfold):
    Path("x.tns").write_text(f"{2**40} {2**40} {2**40} 3\n1 1 1 -4\n")
    record = json.loads(ndfold("describe x.tns --json"))["x"]
    assert (record["count"], record["zeros"], record["density"]) == (2**120, 2**120 - 2, 2.0**-119)
    assert (record["mean"], record["norm2"], record["nan"]) == (-(2.0**-120), 5, 0)
    assert f"{2**120:,}" in ndfold("describe x.tns")


def test_reduce_and_convert(ndfold):
    ndfold("convert a.mtx a.zarr --dtype float32")
    ndfold("convert a.mtx a.npy")
    assert nf.open("a.zarr").is_sparse
    assert_array_equal(nf.open("a.zarr").compute(), A.astype("float32"), strict=True)
    assert_array_equal(np.load("a.npy"), A)
    assert ndfold("reduce max a.mtx --axis 1").split() == ["3", "0"]
    assert ndfold("reduce min a.zarr --axis 1").split() == ["0.0", "-4.0"]


@pytest.mark.parametrize(("axis", "stack"), [(0, False), (-1, False), (0, True), (2, True)])
def test_joining(axis, stack):
    nf.save(nf.open("a.mtx") * 2, "a.zarr", chunks=1)
    x = nf.open(["a.mtx", "b.tns", "a.zarr"], axis=axis, stack=stack)
    assert x.is_sparse
    assert_array_equal(x.compute(), (np.stack if stack else np.concatenate)([A, B, A * 2], axis), strict=True)


def test_what_cannot_be_joined_or_stored_into():
    nf.save(nf.open("a.mtx") + 1, "filled.zarr")
    nf.save(nf.open("a.mtx").T, "turned.zarr")
    for other, message in {"c.npy": "is not", "filled.zarr": "fill value 1", "turned.zarr": "shape"}.items():
        with pytest.raises(ValueError, match=f"{other} .*{message}.*cannot be joined"):
            nf.open(["a.mtx", other])
    with pytest.raises(ValueError, match="Use save"):
        nf.store(1, "a.mtx")


def test_on_a_cluster(client, tmp_path):
    nf.save(nf.open("a.mtx") * 2, "a.zarr", chunks=1)
    assert_array_equal(nf.open("a.zarr").sum(axis=0).compute(), A.sum(axis=0) * 2)
    assert_array_equal((nf.open("a.zarr") + nf.open("c.npy")).compute(), A * 2 + B)
