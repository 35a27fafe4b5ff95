import shutil
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import pytest

import ndfold as nf
from ndfold.cluster import configs, local, managed

ROOT = Path(__file__).parents[2]
NAMES = ["gpu", "kubernetes", "laptop", "slurm", "ssh", "ssh-gpu", "workstation"]
NEEDED = {"ssh": {"hosts": ["a"]}, "ssh-gpu": {"hosts": ["a"]}, "kubernetes": {"image": "ndfold"}}


@pytest.mark.parametrize("name", NAMES)
def test_each_named_config_is_valid(name, monkeypatch):
    monkeypatch.setattr(configs, "find_spec", lambda module: module)
    assert configs.load(name, NEEDED.get(name, {})).kind == {"laptop": "local", "workstation": "local"}.get(
        name, name
    )


def test_a_wheel_has_the_configs_and_import_leaves_distributed_alone(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "ndfold", source / "ndfold", symlinks=True, ignore=lambda *_: ["__pycache__"])
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    build = "from setuptools.build_meta import build_wheel; build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    show = (
        "import sys; from ndfold.cluster.configs import *;"
        "print(NAMED, load('laptop', {}).kind, 'distributed' in sys.modules, *names())"
    )
    folder, *rest = subprocess.check_output(
        [sys.executable, "-c", show], cwd=tmp_path / "site", text=True
    ).split()
    assert Path(folder).is_relative_to(tmp_path / "site")
    assert rest == ["local", "False", *NAMES]


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ("labtop", {}, "Did you mean 'laptop'"),
        ("missing.yaml", {}, "not a YAML file.*Choose from: gpu, kubernetes, laptop"),
        ("laptop", {"n_worker": 2}, "no key 'n_worker'. Did you mean 'n_workers'"),
        ("laptop", {"n_workers": "two"}, "n_workers must be a whole number"),
        ("laptop", {"memory_limit": "plenty"}, "Cannot start laptop.*plenty"),
        ("laptop", {"start_timeout": "soon"}, "start_timeout must be a time"),
        ("laptop", {"host": "127.0.0.2"}, "could run code there. Add security=True"),
        ("laptop", {"security": "yes"}, "security must be true, false or keys"),
        ("ssh", {}, "ssh needs hosts"),
        ("ssh", {"hosts": "127.0.0.1"}, "hosts must be a list"),
        ("kubernetes", {}, "kubernetes needs image"),
        ("127.0.0.1:1", {"n_workers": 2}, "no key 'n_workers'"),
    ],
)
def test_mistakes_are_named(source, overrides, message):
    with pytest.raises(nf.ClusterError, match=message):
        nf.cluster(source, **overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_workers: [2", "cannot be read as YAML"),
        ("n_workers: !!python/object/apply:os.getpid []", "cannot be read as YAML"),
        ("- 2", "must hold keys and values"),
        ("kind: distributed.LocalCluster", "no cluster kind 'distributed.LocalCluster'"),
        ("preload: this", "no key 'preload'"),
        ("worker_class: distributed.Worker", "no key 'worker_class'"),
    ],
)
def test_a_file_is_only_data(text, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(nf.ClusterError, match=f"mine.yaml.*{message}"):
        nf.cluster(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("name", "module", "package"),
    [
        ("gpu", "dask_cuda", r"ndfold\[cuda12\]"),
        ("slurm", "dask_jobqueue", r"ndfold\[slurm\]"),
    ],
)
def test_a_missing_package_is_named(name, module, package, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(nf.ClusterError, match=f"{name} needs {module}.*pip install '{package}"):
        nf.cluster(name)


def test_dask_cuda_is_asked_for_loopback(monkeypatch):
    monkeypatch.setitem(sys.modules, "dask_cuda", types.SimpleNamespace(LocalCUDACluster=dict))
    monkeypatch.setattr(configs, "find_spec", lambda module: module)
    asked = local.gpus(configs.load("gpu", {"dashboard_address": ":8787"}))
    assert (asked["host"], asked["dashboard_address"]) == ("127.0.0.1", "127.0.0.1:8787")
    assert asked["worker_class"] is local.ScriptNanny


def test_the_kubernetes_resource_has_no_outside_address():
    from distributed.cli import dask_scheduler, dask_worker

    with nf.options(threads=1):
        spec = managed.kubernetes_spec(configs.load("kubernetes", {"image": "mine:1", "n_workers": 3}))[
            "spec"
        ]
    assert spec["scheduler"]["service"]["type"] == "ClusterIP"
    assert spec["worker"]["replicas"] == 3
    for role, command in {"scheduler": dask_scheduler.main, "worker": dask_worker.main}.items():
        [container] = spec[role]["spec"]["containers"]
        assert (container["image"], container["args"][:2]) == ("mine:1", ["dask", role])
        parsed = command.make_context(role, container["args"][2:]).params
        assert parsed["dashboard_address"].startswith("127.0.0.1:")
        assert "httpGet" not in str(container)
    assert (parsed["nthreads"], parsed["memory_limit"]) == (1, "4GiB")
