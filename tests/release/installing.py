"""What is committed installs and runs, as a new user gets it. `make test-release` runs this."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import ndfold as nf

ROOT = Path(__file__).parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
FIRST_USE = """
import sys
from urllib.request import urlopen
import numpy as np, ndfold as nf

assert nf.__file__.startswith(sys.prefix)
nf.save(nf.random((2000, 1000), seed=0, dtype="float32"), "logits.npy")
x, values = nf.open("logits.npy"), np.load("logits.npy").astype("f8")
assert x.logsumexp(axis=-1).explain().backend == "llvm"
np.testing.assert_allclose(x.logsumexp(axis=-1).compute(), np.log(np.exp(values).sum(-1)), rtol=1e-6)

with nf.cluster("laptop") as client:
    nf.save((x - x.mean(axis=0)) / x.std(axis=0), "standard.zarr")
    for page in ("status", "ndfold", "ndfold/page.css", "ndfold/page.js", "ndfold/data.json", "metrics"):
        assert urlopen(client.dashboard_link.replace("status", page)).read()
standard = (values - values.mean(axis=0)) / values.std(axis=0)
np.testing.assert_allclose(nf.open("standard.zarr").compute(), standard, atol=1e-5)
"""
COMMANDS = [
    "info",
    "convert logits.npy model.safetensors",
    "describe model.safetensors --html report.html",
    "convert logits.npy logits.h5",
    "diff logits.npy logits.h5",
    "reduce var standard.zarr --cluster laptop",
]


def run(*command, cwd):
    done = subprocess.run(command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True)
    assert not done.returncode, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", ROOT, "clone", cwd=tmp_path)
    return tmp_path / "clone"


def test_make_demo(clone):
    assert "mean 0.0000 and std 1.0000" in run("make", "demo", cwd=clone)
    assert not run("git", "status", "--porcelain", cwd=clone)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install(source, clone, tmp_path):
    uv, programs = (sys.executable, "-m", "uv"), tmp_path / "venv/bin"
    if source == "wheel":
        run(*uv, "build", "--out-dir", tmp_path, cwd=clone)  # by way of a source distribution
    package = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{clone.as_uri()}"
    run(*uv, "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run(*uv, "pip", "install", "--python", programs / "python", package, cwd=tmp_path)

    (tmp_path / "first_use.py").write_text(FIRST_USE)
    run(programs / "python", "first_use.py", cwd=tmp_path)
    assert nf.__version__ in run(programs / "ndfold", "--version", cwd=tmp_path)
    for command in COMMANDS:
        run(programs / "ndfold", *command.split(), cwd=tmp_path)
