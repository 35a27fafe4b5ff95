"""What ndfold imports is declared with a lower bound, and is imported only when it is used."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = [Requirement(text) for text in PROJECT["dependencies"]]
EXTRAS = {name: list(map(Requirement, texts)) for name, texts in PROJECT["optional-dependencies"].items()}
PACKAGE_OF = {"yaml": "pyyaml", "cupy": "cupy_cuda12x", "cupyx": "cupy_cuda12x"}
ONLY_FOR_TYPE_CHECKERS = {"typing_extensions"}
FOR_CLUSTERS = {"distributed", "bokeh", "prometheus_client", "cryptography", "tornado"}
FOR_URLS = {"aiohttp"}


def names(requirements):
    return {requirement.name.replace("-", "_") for requirement in requirements}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=name):
                yield name
            case ast.Call(func=ast.Attribute(attr="import_module"), args=[ast.Constant(value=name)]):
                yield name


def test_every_imported_package_is_declared():
    modules = {name.partition(".")[0] for path in (ROOT / "ndfold").rglob("*.py") for name in imported(path)}
    modules -= {"ndfold", *sys.stdlib_module_names, *ONLY_FOR_TYPE_CHECKERS}
    declared = names(REQUIRED).union(*(names(extra) for name, extra in EXTRAS.items() if name != "dev"))
    assert {PACKAGE_OF.get(module, module) for module in modules} - declared == set()


def test_a_plain_install_has_clusters_and_urls():
    assert names(REQUIRED) >= FOR_CLUSTERS | FOR_URLS
    assert EXTRAS["distributed"] == []


@pytest.mark.parametrize("group", ["required", *sorted(EXTRAS.keys() - {"dev", "cuda12", "cuda13"})])
def test_every_requirement_starts_with_a_lower_bound(group):
    """That is the form in which .ci/versions finds the releases to test."""
    texts = PROJECT["dependencies"] if group == "required" else PROJECT["optional-dependencies"][group]
    for text in texts:
        assert text.startswith((f"{Requirement(text).name}>=", "ndfold["))


def test_work_on_threads_imports_nothing_for_clusters_or_urls(tmp_path):
    script = """
import sys
import ndfold as nf
from ndfold.cli.main import main

x = nf.random((2000, 1000), seed=0)
for path in ("x.npy", "x.zarr", "x.h5", "x.safetensors"):
    nf.save(x, path)
    nf.compute(nf.open(path).var(axis=0), nf.median(nf.open(path)))
x.persist().sum().compute()
assert main(["describe", "x.npy"]) == 0
print(*sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    loaded = set(printed.splitlines()[-1].split())
    assert "dask.threaded" in loaded
    assert loaded & (FOR_CLUSTERS | FOR_URLS) == set()
