from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from ndfold.cli.main import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def x(tmp_path, monkeypatch):
    """The values of x.npy, in a working folder that also holds y.npy and model.safetensors."""
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).random((3, 4, 5))
    np.save("x.npy", values)
    np.save("y.npy", np.arange(5.0))
    tensors = {
        "weight": np.array([[3, np.nan], [4, np.inf]], "float32"),
        "half": np.array([[1.5, -2], [0, 8]], ml_dtypes.bfloat16),
        "ids": np.array([2**53 + 1, 2**53]),
        "empty": np.zeros((0, 3), "float32"),
    }
    save_file(tensors, "model.safetensors")
    return values


@pytest.fixture
def ndfold(capsys):
    """Runs a command line in this process. Arguments are split at spaces."""

    def run(line):
        try:
            status = main([word for word in line.split(" ") if word])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run
